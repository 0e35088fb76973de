"""`export`: write a selector in the format of another program."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlp_select.errors import InputError, option, quote
from mlp_select.exporters.c_header import encode_c
from mlp_select.exporters.library import encode_library, export_runtime
from mlp_select.exporters.logic import export_logic
from mlp_select.exporters.onnx_model import encode_onnx
from mlp_select.exporters.override import override_file
from mlp_select.exporters.tunableop import tunableop_file
from mlp_select.exporters.vllm import export_vllm
from mlp_select.files.atomic import check_file, write_file
from mlp_select.files.text import PathLike
from mlp_select.model.selector import Selector
from mlp_select.storage.folder import LIBRARY
from mlp_select.storage.loading import Selectors, load_all

_FOR_SIZES = ("workload", "library", "workspace")
# The options that each format takes.
_OPTIONS = {
    "library": (),
    "logic": ("solutions", "architecture", "cu_count", "device_names", "tensile_version"),
    "runtime": ("into",),
    "override": (*_FOR_SIZES, "revision"),
    "tunableop": (*_FOR_SIZES, "validators"),
    "vllm": ("shapes", "workload", "tp", "device_names"),
    "c": ("prefix",),
    "onnx": (),
}
_ANY_OPTION = {name for names in _OPTIONS.values() for name in names}
_PURPOSES = {
    "library": "the network as Tensile's MLPClassification library; a selector folder has it too, "
    "as library.yaml",
    "logic": "a logic file for a hipBLASLt build; it needs the kernels' Tensile parameters",
    "runtime": "a copy of a built library file, with this network in it",
    "override": "hipBLASLt's override file, for a workload's exact sizes",
    "tunableop": "PyTorch's TunableOp file, for a workload's exact sizes",
    "vllm": "a folder of tuned files for vLLM's experts kernel",
    "c": "a C header",
    "onnx": "an ONNX model",
}
_BY_ENDING = {".h": "c", ".hpp": "c", ".onnx": "onnx"}


@dataclass(frozen=True)
class Exported:
    """The result of `export`.

    Attributes:
        file: The file that was written, or the folder for vLLM.
        format: Its format, as `to` names it.
        kernels: The number of kernels in the selectors.
        rows: The rows of an override or TunableOp file that name a solution, or vLLM's entries.
        left: The calls that such a file leaves to the library's own choice.
        files: The names of vLLM's files.
        predicted: For each of those files that has predictions, their token counts.
    """

    file: Path
    format: str
    kernels: int
    rows: int | None = None
    left: int | None = None
    files: tuple[str, ...] | None = None
    predicted: Mapping[str, Sequence[int]] | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain data, without the fields that its format does not have."""
        known = {name: value for name, value in vars(self).items() if value is not None}
        return {**known, "file": str(self.file)}


def _choices() -> str:
    return "\n".join(f"  {option('to', name)}: {purpose}" for name, purpose in _PURPOSES.items())


def _inferred(path: Path, given: Collection[str]) -> str:
    """Return the format that the options and the file's ending leave, or name the choices."""
    ending = path.suffix.lower()
    if "into" in given:
        return "runtime"
    if ending in _BY_ENDING:
        return _BY_ENDING[ending]
    if path.name.lower() == LIBRARY and not given:
        return "library"
    fitting = [name for name, options in _OPTIONS.items() if set(given) <= set(options)]
    if "logic" in fitting:  # A logic file may have any name.
        return "logic"
    if len(fitting) == 1:
        return fitting[0]
    raise InputError(f"{path}: its name does not tell the format; choose one of\n{_choices()}")


def _check_options(name: str, given: Collection[str]) -> None:
    if name not in _OPTIONS:
        raise InputError(f"{option('to')} must be one of these, found {quote(name)}:\n{_choices()}")
    if foreign := sorted(set(given) - set(_OPTIONS[name])):
        if name == "runtime":
            raise InputError(
                f"{option('into')} changes only the network, so {option(foreign[0])} does not apply"
            )
        owners = " or ".join(option("to", x) for x in _OPTIONS if foreign[0] in _OPTIONS[x])
        raise InputError(f"{option(foreign[0])} is for {owners}, not for {option('to', name)}")
    if name == "runtime" and "into" not in given:
        raise InputError(
            f"a runtime file is a copy of a built one; name that with {option('into')}"
        )


def _only(selectors: Sequence[tuple[str, Selector]], name: str) -> Selector:
    if len(selectors) > 1:
        raise InputError(
            f"{option('to', name)} takes one selector, and there are {len(selectors)}; "
            f"name one, such as {selectors[0][0]}"
        )
    return selectors[0][1]


def _export(
    selectors: Sequence[tuple[str, Selector]],
    path: Path,
    name: str,
    given: Mapping[str, Any],
    force: bool,
) -> Exported:
    kernels = sum(len(own.kernels) for _, own in selectors)
    match name:
        case "vllm":
            entries, predicted = export_vllm(selectors, path, force=force, **given)
            return Exported(
                path, name, kernels, sum(entries.values()), None, (*entries,), predicted
            )
        case "override" | "tunableop":
            encoded = (override_file if name == "override" else tunableop_file)(selectors, **given)
            write_file(path, encoded.content, force=force)
            return Exported(path, name, kernels, encoded.rows, encoded.left)
        case "library":
            write_file(path, encode_library(_only(selectors, name)), force=force)
        case "c":
            write_file(path, encode_c(_only(selectors, name), **given), force=force)
        case "onnx":
            write_file(path, encode_onnx(_only(selectors, name)), force=force)
        case "runtime":
            export_runtime(_only(selectors, name), path, force=force, **given)
        case "logic":
            export_logic(_only(selectors, name), path, force=force, **given)
    return Exported(path, name, kernels)


def export(
    selector: Selectors,
    path: PathLike,
    *,
    to: str | None = None,
    force: bool = False,
    **options: Any,
) -> Exported:
    """Write a selector in the format of another program.

    Args:
        selector: A selector or its folder. "override", "tunableop" and "vllm" also take several,
            or a folder of them.
        path: The file to write, or the folder for "vllm".
        to: "library", "logic", "runtime", "override", "tunableop", "vllm", "c" or "onnx". By
            default the other options or the file's name tell it.
        force: Whether to replace an existing file, or an existing entry in vLLM's files.
        **options: Those of the keywords below that the format takes.

    Keyword Args:
        into: For "runtime", the built file to copy with this network in it.
        workload: For "override" and "tunableop", the calls to write rows for; by default the
            measured ones. Winners in such a file are kept. For "vllm", a model's `config.json`.
        validators: For "tunableop", a result file of the target machine, whose Validator lines
            and winners are copied. By default they are the workload's.
        revision: For "override", hipBLASLt's git revision, if the selector does not know it.
        library: The install against which each row's solution is checked.
        workspace: The least workspace that any caller gives. The default is 32 MiB, or less if
            a log or the selector states less.
        prefix: For "c", what the names start with.
        solutions: For "logic", as in `export_logic`. So are `architecture`, `cu_count` and
            `tensile_version`.
        device_names: For "logic", as in `export_logic`. For "vllm", the GPUs' names as vLLM
            reports them, if they are not the selector's.
        shapes: For "vllm", the (experts, intermediate size) pairs to write files for. Without
            these or a `workload`, there is a file for each measured shape.
        tp: For "vllm", the tensor-parallel ranks that the model in `workload` is split over.

    Returns:
        What was written.

    Raises:
        InputError: The format is unclear, an option is not for it, or it cannot hold the selector.

    >>> import tempfile
    >>> import mlp_select as ms
    >>> selector = ms.fit(ms.simulate(40, 4), ms.load_config("fast").replace(steps=20))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     ms.export(selector, f"{folder}/gemm_pick.h", prefix="gemm").format
    'c'
    """
    if unknown := options.keys() - _ANY_OPTION:
        raise TypeError(f"export() got an unexpected keyword argument {min(unknown)!r}")
    options["solutions"] = options.get("solutions") or None
    given = {key: value for key, value in options.items() if value is not None}
    path = Path(path)
    name = to.strip().lower() if to else _inferred(path, given)
    _check_options(name, given)
    if name != "vllm":
        check_file(path, force=force)
    selectors = load_all(selector)
    try:
        return _export(selectors, path, name, given, force)
    except InputError as error:
        if to or given or name != "logic":
            raise
        raise InputError(
            f"{error}\n{path} was taken for a logic file. The formats are:\n{_choices()}"
        ) from None
