"""Read logic files, in the list layout or the mapping layout, of any kind."""

from dataclasses import replace
from typing import Any, NamedTuple

from mlp_select.errors import InputError, quote, raise_faults
from mlp_select.gemm.device import Device
from mlp_select.gemm.kernels import Kernel, Source, with_distinct_names
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import INT32_MAX, Size
from mlp_select.inference.selector import Selector
from mlp_select.tensile.library import decode_network, logit_order
from mlp_select.tensile.solutions import kernels_of, problem_of, version_in
from mlp_select.tensile.validation import LIBRARY_TYPE as MLP
from mlp_select.tensile.validation import node_faults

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
