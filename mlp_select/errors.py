"""The errors that a user can cause. The command line prints them without a traceback."""

import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_AS_FLAGS = ContextVar("as_flags", default=False)


class InputError(ValueError):
    """A file, size or option cannot be used. The message gives the place and the cause."""


class TrainingError(RuntimeError):
    """Training diverged, so there is no network to return."""


@contextmanager
def within(place: object) -> Iterator[None]:
    """Start each line of an `InputError` raised in the block with `place`, unless indented."""
    try:
        yield
    except InputError as error:
        lines = (x if x.startswith("  ") else f"{place}: {x}" for x in str(error).splitlines())
        raise type(error)("\n".join(lines)) from None


@contextmanager
def naming_flags() -> Iterator[None]:
    """Within the block, `option` spells arguments as the command line's flags."""
    token = _AS_FLAGS.set(True)
    try:
        yield
    finally:
        _AS_FLAGS.reset(token)


def names_flags() -> bool:
    """Return whether `naming_flags` is in force, so that a worker process can do the same."""
    return _AS_FLAGS.get()


def option(name: str, value: object = None) -> str:
    """Spell an argument and its value as the caller would: as a flag, or as a keyword.

    >>> option("cu_count"), option("force", True)
    ('`cu_count`', 'force=True')
    >>> with naming_flags():
    ...     option("cu_count"), option("force", True), option("gpu", "gfx942")
    ('--cu-count', '--force', "--gpu 'gfx942'")
    """
    if not _AS_FLAGS.get():
        return f"`{name}`" if value is None else f"{name}={value!r}"
    flag = name.replace("_", "-")
    if value is None or value is True:
        return f"--{flag}"
    if value is False:
        return f"--no-{flag}"
    text = shlex.quote(str(value))
    return f"--{flag} '{text}'" if text == value else f"--{flag} {text}"


def command(on_command_line: str, in_python: str) -> str:
    """Name a job as the caller would: as a command, or as a function."""
    return f"`{on_command_line if _AS_FLAGS.get() else in_python}`"


def raise_faults(faults: Iterable[str]) -> None:
    """Raise one `InputError` that lists every fault, if there is any."""
    if message := "\n".join(faults):
        raise InputError(message)


def quote(value: object, width: int = 60) -> str:
    """Quote a value for a message, on one line and cut to `width`."""
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else f"a list of {len(value)}"
    text = "nothing" if value is None else repr(value)
    return text if len(text) <= width else f"{text[: width - 3]}..."


def first_few(items: Iterable[object], most: int = 3) -> str:
    """List the first few of `items`, and say how many more there are."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest
