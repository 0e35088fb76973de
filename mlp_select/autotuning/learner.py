"""A `Tuner` that never stops the program which it tunes."""

import logging
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from numbers import Number
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from mlp_select.errors import InputError
from mlp_select.gemm.device import Device
from mlp_select.gemm.kernels import Kernel, KernelKey
from mlp_select.tuning.tuner import Tuner

log = logging.getLogger(__name__)

T = TypeVar("T")

_FLAT_TUPLE = re.compile(r"\([\w ,.-]*\)")


def _setting(value: object) -> object:
    """Return a config's value in a form that comes back unchanged from a kernel's name."""
    value = getattr(value, "value", value)  # This unwraps a `tl.constexpr` or an enum.
    if value is None or isinstance(value, Number) or _FLAT_TUPLE.fullmatch(str(value)):
        return value
    return quote(str(value), safe="<>/")


def _hook_name(hook: Any) -> str:
    """Return a name for a config's hook that is the same in the next run, if its code is."""
    name = getattr(hook, "__name__", type(hook).__name__)
    if name != "<lambda>":
        return name
    code = hook.__code__
    constants = [x for x in code.co_consts if isinstance(x, Number | str)]
    return f"lambda_{zlib.crc32(repr((code.co_code, code.co_names, constants)).encode()):x}"


def kernels_of(configs: Iterable[Any]) -> list[Kernel]:
    """Return each `triton.Config` as a kernel. Unequal ones that read alike are numbered."""
    namesakes: dict[KernelKey, list[Any]] = defaultdict(list)
    kernels = []
    for config in configs:
        settings = {name: _setting(x) for name, x in config.all_kwargs().items()}
        if config.pre_hook is not None:
            settings["pre_hook"] = _hook_name(config.pre_hook)
        alike = namesakes[(kernel := Kernel(settings=settings)).key]
        if (content := (config.all_kwargs(), config.pre_hook)) not in alike:
            alike.append(content)
        number = alike.index(content)
        kernels.append(Kernel(settings={**settings, "namesake": number}) if number else kernel)
    return kernels


class Learner:
    """The tuner of one Triton kernel on one GPU.

    It takes in configs that a pruning function makes up. If its folder cannot be read or written,
    or a key has more categories than a space can hold, it warns and starts afresh in memory.
    """

    def __init__(self, dims: Sequence[str], device: Device, folder: Path | None) -> None:
        self._dims, self._device, self.folder = dims, device, folder
        self._kernels: dict[str, Kernel] = {}
        self._tuner: Tuner | None = None

    def add(self, kernels: Iterable[Kernel]) -> None:
        """Make these kernels known, if they are not yet."""
        if new := {x.name: x for x in kernels if x.name not in self._kernels}:
            self._kernels |= new
            self._tuner = None

    def _attempt(self, action: Callable[[Tuner], T]) -> T:
        if self._tuner is None:
            kernels = list(self._kernels.values())
            self._tuner = Tuner(kernels, dims=self._dims, timings=self.folder, device=self._device)
        return action(self._tuner)

    def call(self, action: Callable[[Tuner], T]) -> T:
        """Return what `action` returns for the tuner."""
        try:
            return self._attempt(action)
        except (OSError, InputError) as error:
            log.warning("autotune goes on without its earlier timings, and keeps none: %s", error)
            self.folder = self._tuner = None
            return self._attempt(action)
