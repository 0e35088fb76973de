"""Logic files, which are the source from which hipBLASLt's build makes its library.

A logic file is built for a device, a schedule and a version of Tensile. Any kind is read, in the
list layout or the mapping layout. Picks try the tables of shipped files in the order in which a
build would. The kind that is written holds a network.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mlp_select.errors import InputError, first_few, option, quote, raise_faults
from mlp_select.files.yaml_files import dump_yaml
from mlp_select.model.network import Layer
from mlp_select.model.selector import Selector
from mlp_select.problems.constraints import unchecked_by_tensile
from mlp_select.problems.kernel import Kernel, Source, with_distinct_names
from mlp_select.problems.predicates import can_run
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.problems.sizes import INT32_MAX, Size, as_int32
from mlp_select.rocm import matching
from mlp_select.rocm.matching import Pick, PickFunction
from mlp_select.rocm.mlp_classification import (
    LIBRARY_TYPE,
    decode_network,
    encode_node,
    logit_order,
    node_faults,
)
from mlp_select.rocm.mlp_classification import LIBRARY_TYPE as MLP
from mlp_select.rocm.solutions import (
    is_classic,
    kernels_of,
    problem_of,
    rule_from_parameters,
    version_in,
)
from mlp_select.rocm.types import operands

T = TypeVar("T")

_SCHEDULES = {
    "gfx906": "vega20",
    "gfx908": "arcturus",
    "gfx90a": "aldebaran",
    "gfx942": "aquavanjaram",
}
# These are the names in hipBLASLt's own logic files. They matter only on gfx950. There, rows
# with a chip id are tried first, so a file with another name would never answer.
_DEVICE_NAMES = {"gfx950": ("Device 75a0",)}
_ANY_DEVICE = ("Device 0049", "Device 0050")
_VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+")
_ARCHITECTURE = re.compile(r"gfx[0-9a-f]{3,4}(?:-strict)?")


def _agreed(values: Iterable[T], unknown: T) -> T:
    known = set(values) - {unknown}
    return known.pop() if len(known) == 1 else unknown


def _device_of(kernels: Sequence[Kernel]) -> Device:
    """Return the device, as far as the kernels' files agree on it."""
    devices = {kernel.source.device for kernel in kernels}
    return Device(
        _agreed((x.architecture for x in devices), ""),
        cu_count=_agreed((x.cu_count for x in devices), None),
        names=_agreed((x.names for x in devices), ()),
    )


def build_target(device: Device, kernels: Sequence[Kernel]) -> Source:
    """Complete `device` from the kernels' files, and take the latest of their Tensile versions."""
    if not _ARCHITECTURE.fullmatch(device.architecture):  # A table may call its GPU anything.
        device = replace(device, architecture="")
    device |= _device_of(kernels)
    versions = [x.source.version for x in kernels if _VERSION.fullmatch(x.source.version)]
    latest = max(versions, key=lambda version: [int(x) for x in version.split(".")], default="")
    schedule = _agreed((kernel.source.schedule for kernel in kernels), "")
    usual = _SCHEDULES.get(device.architecture, device.architecture)
    return Source(latest, schedule or usual, device)


def device_names(device: Device) -> tuple[str, ...]:
    """Return the `DeviceNames` to write. Newer builds refuse a logic file without them."""
    return device.names or _DEVICE_NAMES.get(device.architecture, _ANY_DEVICE)


@dataclass(frozen=True)
class Target:
    """What a user says about the device and the build. None leaves it to the data."""

    architecture: str | None = None
    cu_count: int | None = None
    device_names: Sequence[str] | None = None
    tensile_version: str | None = None

    def __post_init__(self) -> None:
        if self.cu_count is not None and self.cu_count < 1:
            raise InputError(f"{option('cu_count')} must be at least 1, found {self.cu_count}")
        for name, pattern, example in (
            ("architecture", _ARCHITECTURE, "gfx942"),
            ("tensile_version", _VERSION, "4.33.0"),
        ):
            if (text := getattr(self, name)) is not None and not pattern.fullmatch(text):
                raise InputError(f"{option(name)} must look like {example}, found {quote(text)}")

    def problem(self, problem: Problem, kernels: Sequence[Kernel]) -> Problem:
        """Return `problem` on the target's device, which these kernels must be for."""
        device = problem.device | _device_of(kernels)
        found = build_target(device, kernels).device.architecture
        if found and self.architecture not in (None, found):
            raise InputError(
                f"{option('architecture')} is {self.architecture}, "
                f"but the solutions are for {found}"
            )
        names = self.device_names or ()
        names = (names,) if isinstance(names, str) else tuple(names)
        given = Device(self.architecture or "", cu_count=self.cu_count, names=names)
        return replace(problem, device=given | device)

    def kernels(self, kernels: Sequence[Kernel]) -> tuple[Kernel, ...]:
        """Return the kernels as if written by the target's version of Tensile."""
        if (version := self.tensile_version) is None:
            return tuple(kernels)
        return tuple(replace(x, source=replace(x.source, version=version)) for x in kernels)


PROVENANCE = "MlpSelect"  # This is our own top-level key, which Tensile ignores.

_WITHOUT_TABLE = ("FreeSize", "Prediction", MLP)
_SOURCE_KEYS = ("MinimumRequiredVersion", "ScheduleName", "ArchitectureName", "DeviceNames")
# These are the mapping layout's names for the items of the list layout.
_LIST_KEYS = (
    *_SOURCE_KEYS,
    *("ProblemType", "Solutions", "IndexOrder", "ExactLogic", "RangeLogic", "TileSelection"),
    *("PerfMetric", "LibraryType", "DefaultSolution"),
)
_LEAST_ITEMS = _LIST_KEYS.index("ExactLogic") + 1


class SizeRange(NamedTuple):
    """A row of a `Range` table. Both ends are included."""

    low: Size
    high: Size
    winner: int  # A position in `Logic.kernels`.


class Logic(NamedTuple):
    """What a logic file holds."""

    kind: str  # Equality, GridBased, Range, FreeSize, Prediction, MLPClassification, or empty.
    problem: Problem
    kernels: tuple[Kernel, ...]
    sizes: list[list[int]]  # The rows of an Equality or GridBased table.
    winners: list[int]  # Each size's position in `kernels`.
    ranges: list[SizeRange]


def _source(version: Any, schedule: Any, architecture: Any, devices: Any, cu_count: Any) -> Source:
    if cu_count is not None and (type(cu_count) is not int or cu_count < 1):
        raise InputError(f"CUCount must be a whole number or null, found {quote(cu_count)}")
    names = tuple(map(str, devices)) if isinstance(devices, list) else ()
    texts = (str(text or "") for text in (version, schedule, architecture))
    version, schedule, architecture = texts
    return Source(version, schedule, Device(architecture, cu_count=cu_count, names=names))


def _kernels(document: dict[str, Any], path: str) -> tuple[Kernel, ...]:
    """Return the solutions, each with the file's defaults and problem type, as Tensile does."""
    solutions, defaults = document.get("Solutions"), document.get("DefaultSolution") or {}
    if not isinstance(solutions, list) or not solutions:
        raise InputError(f"{path} must be a list of solutions, found {quote(solutions)}")
    if not isinstance(defaults, dict):
        raise InputError(f"DefaultSolution must be a mapping, found {quote(defaults)}")
    version, schedule, architecture, names = map(document.get, _SOURCE_KEYS)
    cu_count = document.get("CUCount")
    if isinstance(architecture, dict):
        cu_count = architecture.get("CUCount")
        architecture = architecture.get("Architecture")
    typed = {"ProblemType": document.get("ProblemType")}
    whole = [defaults | x | typed if isinstance(x, dict) else x for x in solutions]
    return kernels_of(whole, _source(version, schedule, architecture, names, cu_count), path)


def is_list_logic(document: Any) -> bool:
    """Return whether a document is a logic file in the older layout, which is a list."""
    return isinstance(document, list) and len(document) > 2 and isinstance(document[1], str)


def _is_mapping_logic(document: Any) -> bool:
    return isinstance(document, dict) and ("LibraryType" in document or "Solutions" in document)


def is_logic(document: Any) -> bool:
    """Return whether a document is a logic file, of either layout and any kind."""
    return is_list_logic(document) or _is_mapping_logic(document)


def is_mlp_logic(document: Any) -> bool:
    """Return whether a document is a logic file that holds a network, or is meant to."""
    if not _is_mapping_logic(document):
        return False
    library = document.get("Library")
    return document.get("LibraryType") == MLP or (isinstance(library, dict) and "mlp" in library)


def _as_mapping(items: list[Any]) -> dict[str, Any]:
    if len(items) < _LEAST_ITEMS:
        raise InputError(
            f"a logic file has at least {_LEAST_ITEMS} items, found {len(items)}; is it cut off?"
        )
    return dict(zip(_LIST_KEYS, [version_in(items), *items[1:]], strict=False))


def _entries(rows: Any, kernels: int, path: str) -> list[tuple[list[int], int]]:
    """Return the key and the winner of each row of a table."""
    entries = []
    for position, row in enumerate(rows if isinstance(rows, list) else []):
        match row:
            case [[_, _, _, *_] as key, [int(winner), *_]] if 0 <= winner < kernels and all(
                isinstance(number, int) for number in key
            ):
                entries.append((key, winner))
            case _:
                raise InputError(
                    f"{path}[{position}] must be [[M, N, batch, K], [solution, value]], "
                    f"with a solution from 0 to {kernels - 1}"
                )
    return entries


def _size(key: list[int]) -> list[int]:
    """Return a key's size. It may lack the batch, and leading dimensions may follow it."""
    return [*key[:2], 1, key[2]] if len(key) in (3, 7) else key[:4]


def _range(key: list[int], winner: int, path: str) -> SizeRange:
    """Return the range of a key, in which -1 leaves an end open."""
    if len(key) != 8:
        raise InputError(f"{path}: a range has 8 numbers, found {len(key)}")
    m, n, batch, k = (max(least, 1) for least in key[::2])
    low = (m, n, batch, k)
    m, n, batch, k = (INT32_MAX if most < 0 else min(most, INT32_MAX) for most in key[1::2])
    return SizeRange(low, (m, n, batch, k), winner)


def read_logic(document: Any) -> Logic:
    """Return what the parsed YAML of a logic file holds, in either layout."""
    if not is_logic(document):
        raise InputError("not a logic file")
    solutions_path, table_path = "Solutions", "ExactLogic"
    if is_list_logic(document):
        document, solutions_path, table_path = _as_mapping(document), "item 5", "item 7"
    kind, rows = str(document.get("LibraryType") or ""), document.get("ExactLogic")
    if kind == "Matching" and isinstance(library := document.get("Library"), dict):
        kind, rows = str(library.get("distance") or ""), library.get("table", rows)
    kernels = _kernels(document, solutions_path)
    if kind == MLP:
        kernels = _with_provenance(kernels, document.get(PROVENANCE))
    entries = [] if kind in _WITHOUT_TABLE else _entries(rows, len(kernels), table_path)
    # The name of a hand-written kernel does not give the family, so another kernel is preferred.
    problem = problem_of(next((x for x in kernels if x.name.startswith("Ci")), kernels[0]))
    if kind == "Range":
        ranges = [_range(*entry, f"{table_path}[{i}]") for i, entry in enumerate(entries)]
        return Logic(kind, problem, kernels, [], [], ranges)
    sizes, winners = [_size(key) for key, _ in entries], [winner for _, winner in entries]
    return Logic(kind, problem, kernels, sizes, winners, [])


def _with_provenance(kernels: tuple[Kernel, ...], provenance: Any) -> tuple[Kernel, ...]:
    """Restore the names and rules that we noted, for kernels that have not been edited since."""

    def restored(kernel: Kernel, noted: Any) -> Kernel:
        match noted:
            case {"Identity": kernel.identity, "Name": str(name), **rest}:
                if rest.get("SynchronizerLimit") is False:
                    kernel = replace(kernel, rule=kernel.rule._replace(max_synchronised_tiles=0))
                return replace(kernel, name=name)
        return kernel

    match provenance:
        case {"Kernels": list(notes)} if len(notes) == len(kernels):
            kernels = tuple(map(restored, kernels, notes))
    return with_distinct_names(kernels)


def mlp_logic_kernels(document: dict[str, Any]) -> tuple[Kernel, ...]:
    """Return the kernels of a logic file that holds a network."""
    return _with_provenance(_kernels(document, "Solutions"), document.get(PROVENANCE))


def decode_logic(document: dict[str, Any]) -> Selector:
    """Return the selector in a logic file.

    A solution's index is its position in the file, and its `SolutionIndex` names its logit.
    """
    if (kind := document.get("LibraryType")) != MLP:
        raise InputError(f"LibraryType must be {MLP}, found {quote(kind)}")
    kernels = mlp_logic_kernels(document)
    library: Any = document.get("Library")
    match library:
        case {"table": [int(start), int(count)]} if (
            start >= 0 and 0 < count <= len(kernels) - start
        ):
            positions = list(range(start, start + count))
        case _:
            raise InputError(
                f"Library.table must be [start, count] within the {len(kernels)} Solutions"
            )
    raise_faults(node_faults({**library, "table": positions}, path="Library.", built=True))
    order = logit_order(
        [document["Solutions"][i].get("SolutionIndex") for i in positions],
        [f"Solutions[{i}].SolutionIndex" for i in positions],
    )
    table = tuple(positions[i] for i in order)
    solutions = tuple(kernels[i] for i in table)
    network = decode_network(library["mlp"])
    return Selector(network, solutions, table, problem=problem_of(solutions[0]))


_KINDS_IN_ORDER = ("Equality", "Range", "Prediction", "GridBased", "FreeSize")


def _kind(logic: Logic) -> str:
    return logic.kind or "GridBased"  # Older files name no kind, and answer for every size.


def _priority(logic: Logic) -> tuple[bool, int]:
    """Return a key that sorts a file for a CU count before one for the whole architecture."""
    kind = _kind(logic)
    rank = _KINDS_IN_ORDER.index(kind) if kind in _KINDS_IN_ORDER else len(_KINDS_IN_ORDER)
    return logic.problem.device.cu_count is None, rank


class LogicLookup:
    """The logic files of one problem type. Their solutions are numbered on, file after file."""

    def __init__(self, logics: Sequence[Logic]) -> None:
        self._logics = logics
        self.by_index: dict[int, Kernel] = {}
        pickers = []
        for logic in sorted(logics, key=_priority):
            first = len(self.by_index)
            self.by_index.update(enumerate(logic.kernels, start=first))
            pickers.append(self._picker(logic, first))
        self._pick = matching.first_answer(pickers)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return LogicLookup, (self._logics,)

    def kernel(self, index: int) -> Kernel:
        """Return the solution with this index."""
        return self.by_index[index]

    def pick(self, size: Sequence[int]) -> Pick:
        """Return the solution index, -1 if there is none, or None if it cannot be known."""
        m, n, batch, k = as_int32(np.asarray(size)).tolist()
        return self._pick((m, n, batch, k))

    def _can_run(self, index: int, size: Size) -> bool:
        return bool(can_run(self.by_index[index].rule, size))

    def _picker(self, logic: Logic, first: int) -> PickFunction:
        keys, winners = logic.sizes, logic.winners
        if logic.ranges:
            keys = [np.column_stack([x.low, x.high]).ravel().tolist() for x in logic.ranges]
            winners = [x.winner for x in logic.ranges]
        indices = [first + winner for winner in winners]
        return matching.table_picker(_kind(logic), keys, indices, self._can_run)


_NAME_KEYS = ("SolutionNameMin", "KernelNameMin", "CustomKernelName")


def is_retyped(text: str) -> bool:
    """Return whether Tensile's loader reads this text as a number or a boolean, even in quotes."""
    try:
        float(text)
    except ValueError:
        return text.lower() in ("true", "false", "yes", "no")
    return True


def export_errors(selector: Selector) -> list[str]:
    """Return why no logic file can be written for this selector, and what would help."""
    kernels = selector.solutions
    if bare := [kernel.name for kernel in kernels if kernel.parameters is None]:
        return [
            f"the parameters of {len(bare)} of {len(kernels)} kernels are unknown "
            f"({first_few(map(quote, bare), 1)}); "
            f"pass {option('solutions')} with their solutions or logic file"
        ]
    solutions = [kernel.parameters or {} for kernel in kernels]
    target = build_target(selector.device, kernels)
    found = unchecked_by_tensile(selector.constraints, kernels)
    if not target.device.architecture:
        found.append(f"the solutions name no single architecture; pass {option('architecture')}")
    if not target.version:
        found.append(f"the solutions give no Tensile version; pass {option('tensile_version')}")
    if len({operands(solution["ProblemType"]) for solution in solutions}) > 1:
        found.append(f"the solutions differ in problem type; choose with {option('problem_type')}")
    names = [solution.get(key, "") for solution in solutions for key in _NAME_KEYS]
    names += [target.schedule, *target.device.names, *(kernel.name for kernel in kernels)]
    found += [
        f"Tensile's loader would not read the name {name!r} as text; "
        f"rename it, or leave it out with {option('exclude')}"
        for name in dict.fromkeys(map(str, names))
        if is_retyped(name)
    ]
    return found


def export_warnings(selector: Selector) -> list[str]:
    """Return what the user should know before building this selector's logic file."""
    kernels = selector.solutions
    solutions = [kernel.parameters or {} for kernel in kernels]
    target, found = build_target(selector.device, kernels), []
    if any(map(is_classic, solutions)):
        found.append(
            "these are classic Tensile solutions, which are not for hipBLASLt; "
            "tune with TensileLite to get a logic file that it builds"
        )
    if len({kernel.source.version for kernel in kernels}) > 1:
        found.append(
            f"the solutions come from several Tensile versions; build with {target.version}"
        )
    if any(x["ProblemType"] != solutions[0]["ProblemType"] for x in solutions):
        found.append(
            "the solutions' ProblemType mappings differ in detail; all get the first one's"
        )
    if target.device.architecture == "gfx950" and "75a" not in " ".join(
        device_names(target.device)
    ):
        found.append(
            "on gfx950 the stock library answers before a file whose DeviceNames has no chip id; "
            f"pass {option('device_names', 'Device 75a0')}"
        )
    if target.device.cu_count is None:
        found.append(
            f"without {option('cu_count')} the network serves every {target.device.architecture} "
            "device, but an ordinary library for a device's exact CU count answers before it"
        )
    return found


def _in_runtime_order(selector: Selector) -> Selector:
    """Return a selector with the same picks, in which logit i scores solution i."""
    order = np.argsort(selector.table)
    dense = Layer(*(np.asarray(x)[..., order] for x in selector.network.dense))
    return selector.replace(
        network=selector.network._replace(dense=dense),
        solutions=tuple(selector.solutions[i] for i in order),
        table=(),
    )


def _provenance(kernel: Kernel) -> dict[str, Any]:
    parameters = kernel.parameters or {}
    derived = rule_from_parameters(parameters, operands(parameters["ProblemType"]))
    lifted = derived.max_synchronised_tiles and not kernel.rule.max_synchronised_tiles
    noted = {"Name": kernel.name, "Identity": kernel.identity}
    return {**noted, "SynchronizerLimit": False} if lifted else noted


def encode_logic(selector: Selector) -> bytes:
    """Return the content of a selector's logic file."""
    raise_faults(export_errors(selector))
    selector = _in_runtime_order(selector)
    node, target = encode_node(selector), build_target(selector.device, selector.solutions)
    solutions = [kernel.parameters or {} for kernel in selector.solutions]
    problem_type = solutions[0]["ProblemType"]
    return dump_yaml(
        {
            "MinimumRequiredVersion": target.version,
            "LibraryType": LIBRARY_TYPE,
            "PerfMetric": "ExperimentalMLP",
            "ScheduleName": target.schedule,
            "ArchitectureName": target.device.architecture,
            "DeviceNames": device_names(target.device),
            "CUCount": target.device.cu_count,
            "ProblemType": problem_type,
            "Library": {
                "problemFeatures": node["problemFeatures"],
                "mlp": node["mlp"],
                "table": [0, len(solutions)],
            },
            "Solutions": [
                {**solution, "ProblemType": problem_type, "SolutionIndex": position}
                for position, solution in enumerate(solutions)
            ],
            PROVENANCE: {"Kernels": list(map(_provenance, selector.solutions))},
        }
    )
