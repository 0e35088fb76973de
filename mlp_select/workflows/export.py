"""The job of `export`: one file for another program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlp_select.data.discovery import Paths
from mlp_select.errors import InputError, option, quote
from mlp_select.exporters.c_header import encode_c
from mlp_select.exporters.logic import export_logic
from mlp_select.exporters.onnx_model import encode_onnx
from mlp_select.exporters.runtime import export_runtime
from mlp_select.files.atomic import check_file, write_file
from mlp_select.files.text import PathLike
from mlp_select.gemm.workspace import LEAST_WORKSPACE, as_bytes
from mlp_select.inference.selector import Selector
from mlp_select.store.loading import Selectors, load_all
from mlp_select.workflows.export_sizes import choosers, override_file, tunableop_file
from mlp_select.workloads.workload import Workload

_FOR_SIZES = {"workload", "library", "workspace"}
# Each format, with the options that it takes.
FORMATS = {
    "logic": {"solutions", "architecture", "cu_count", "device_names", "tensile_version"},
    "runtime": {"into"},
    "override": {*_FOR_SIZES, "revision"},
    "tunableop": {*_FOR_SIZES, "validators"},
    "c": {"prefix"},
    "onnx": set(),
}
_BY_ENDING = {".h": "c", ".hpp": "c", ".onnx": "onnx"}


@dataclass(frozen=True)
class Exported:
    """The result of `export`.

    An override or TunableOp file has `rows` that name a solution, and `left` calls that stay with
    the library's own choice.
    """

    file: Path
    format: str
    kernels: int
    rows: int | None = None
    left: int | None = None

    def to_dict(self) -> dict[str, Any]:
        known = {name: value for name, value in vars(self).items() if value is not None}
        return {**known, "file": str(self.file)}


def _format(to: str | None, path: Path, given: Mapping[str, object]) -> str:
    implied = "runtime" if "into" in given else _BY_ENDING.get(path.suffix.lower(), "logic")
    name = (to or implied).strip().lower()
    if name not in FORMATS:
        raise InputError(f"{option('to')} must be one of {', '.join(FORMATS)}, found {quote(to)}")
    if foreign := sorted(given.keys() - FORMATS[name]):
        if name == "runtime":
            raise InputError(
                f"{option('into')} changes only the network, so {option(foreign[0])} does not apply"
            )
        owners = " or ".join(option("to", x) for x in FORMATS if foreign[0] in FORMATS[x])
        raise InputError(f"{option(foreign[0])} is for {owners}, not for {option('to', name)}")
    if name == "runtime" and "into" not in given:
        raise InputError(
            f"a runtime file is a copy of a built one; name that with {option('into')}"
        )
    return name


def _only(selectors: Sequence[tuple[str, Selector]], name: str) -> Selector:
    if len(selectors) > 1:
        raise InputError(
            f"{option('to', name)} takes one selector, and there are {len(selectors)}; "
            f"name one, such as {selectors[0][0]}"
        )
    return selectors[0][1]


def export(
    selector: Selectors,
    path: PathLike,
    *,
    to: str | None = None,
    into: PathLike | None = None,
    workload: PathLike | Workload | None = None,
    validators: PathLike | None = None,
    revision: str | None = None,
    library: PathLike | None = None,
    workspace: int | str | None = None,
    prefix: str | None = None,
    solutions: Paths | None = None,
    architecture: str | None = None,
    cu_count: int | None = None,
    device_names: Sequence[str] | None = None,
    tensile_version: str | None = None,
    force: bool = False,
) -> Exported:
    """Write one file for another program. `to` names the format, or else the file's ending does.

    - "c" and "onnx" hold the whole selector. `prefix` starts the C names.
    - "logic" is for a hipBLASLt build, with the options of `export_logic`.
    - "runtime" is a copy of the built file `into`, with this network in it.
    - "override" and "tunableop" name solutions for the exact sizes of `workload`, or else for the
      measured ones. They take several selectors, or a folder of them. `library` is the install,
      against which each solution is checked, and `workspace` the least that callers give.
      "override" names the build's `revision`, if the selector does not know it. "tunableop" copies
      the Validator lines of the file `validators`, or else of the workload.

    >>> import tempfile
    >>> import mlp_select as ms
    >>> selector = ms.fit(ms.simulate(40, 4), ms.load_config("fast").replace(steps=20))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     ms.export(selector, f"{folder}/gemm_pick.h", prefix="gemm").format
    'c'
    """
    path = Path(path)
    options = {
        "solutions": solutions or None,
        "architecture": architecture,
        "cu_count": cu_count,
        "device_names": device_names,
        "tensile_version": tensile_version,
        "into": into,
        "workload": workload,
        "validators": validators,
        "revision": revision,
        "library": library,
        "workspace": workspace,
        "prefix": prefix,
    }
    given: dict[str, Any] = {key: x for key, x in options.items() if x is not None}
    name = _format(to, path, given)
    check_file(path, force=force)
    selectors = load_all(selector)
    kernels = sum(len(own.kernels) for _, own in selectors)

    if name in ("override", "tunableop"):
        limit = as_bytes(LEAST_WORKSPACE if workspace is None else workspace)
        if name == "override":
            encoded = override_file(choosers(selectors, library, limit), workload, revision)
        else:  # PyTorch refuses a kernel that needs all of its workspace
            offered = choosers(selectors, library, max(limit - 1, 0))
            encoded = tunableop_file(offered, workload, validators)
        write_file(path, encoded.content, force=force)
        return Exported(path, name, kernels, encoded.rows, encoded.left)

    only = _only(selectors, name)
    if name == "c":
        write_file(path, encode_c(only, **given), force=force)
    elif name == "onnx":
        write_file(path, encode_onnx(only), force=force)
    elif into is not None:
        export_runtime(only, path, into=into, force=force)
    else:
        export_logic(only, path, force=force, **given)
    return Exported(path, name, kernels)
