"""Reading logic files: those with an MLP, and the list layout with a table of winners."""

from dataclasses import replace
from typing import Any, NamedTuple

from mlp_select.errors import InputError, quote, raise_faults
from mlp_select.gemm.device import Device
from mlp_select.gemm.kernels import Kernel, Source, with_distinct_names
from mlp_select.inference.selector import Selector
from mlp_select.tensile.library import decode_network, logit_order
from mlp_select.tensile.solutions import kernels_of, problem_of, version_in
from mlp_select.tensile.validation import LIBRARY_TYPE, node_faults

PROVENANCE = "MlpSelect"  # our top-level key, which Tensile ignores


class WinnerTable(NamedTuple):
    kind: str  # GridBased or Equality; empty in old files
    kernels: tuple[Kernel, ...]
    sizes: list[list[int]]
    winners: list[int]  # positions in `kernels`


def _source(version: Any, schedule: Any, architecture: Any, devices: Any, cu_count: Any) -> Source:
    if cu_count is not None and (type(cu_count) is not int or cu_count < 1):
        raise InputError(f"CUCount must be a whole number or null, found {quote(cu_count)}")
    names = tuple(map(str, devices)) if isinstance(devices, list) else ()
    texts = (str(text or "") for text in (version, schedule, architecture))
    version, schedule, architecture = texts
    return Source(version, schedule, Device(architecture, cu_count=cu_count, names=names))


def _kernels(solutions: Any, problem_type: Any, source: Source, path: str) -> tuple[Kernel, ...]:
    """Each solution gets the file's problem type, as in Tensile's newer parsers."""
    if not isinstance(solutions, list) or not solutions:
        raise InputError(f"{path} must be a list of solutions, found {quote(solutions)}")
    typed = [{**x, "ProblemType": problem_type} if isinstance(x, dict) else x for x in solutions]
    return kernels_of(typed, source, path)


def is_list_logic(document: Any) -> bool:
    return isinstance(document, list) and len(document) > 2 and isinstance(document[1], str)


def winner_table(document: list[Any]) -> WinnerTable:
    """From a logic file in the list layout."""
    if len(document) < 8:
        raise InputError(
            f"a logic file has at least 8 items, found {len(document)}; is it cut off?"
        )
    _, schedule, device, device_names, problem_type, solutions, _, rows = document[:8]
    cu_count = None
    if isinstance(device, dict):
        cu_count, device = device.get("CUCount"), device.get("Architecture")
    source = _source(version_in(document), schedule, device, device_names, cu_count)
    kernels = _kernels(solutions, problem_type, source, "item 5")
    table = WinnerTable(str(document[11] or "") if len(document) > 11 else "", kernels, [], [])
    for position, row in enumerate(rows if isinstance(rows, list) else []):
        match row:
            case [[int(), int(), int(), *_] as key, [int(winner), *_]] if 0 <= winner < len(
                kernels
            ) and all(isinstance(x, int) for x in key):
                unbatched = len(key) in (3, 7)
                table.sizes.append([*key[:2], 1, key[2]] if unbatched else key[:4])
                table.winners.append(winner)
            case _:
                raise InputError(
                    f"item 7[{position}] must be [[M, N, batch, K], [solution, value]], "
                    f"with a solution from 0 to {len(kernels) - 1}"
                )
    return table


def is_mlp_logic(document: Any) -> bool:
    return isinstance(document, dict) and ("LibraryType" in document or "Solutions" in document)


def _with_provenance(kernels: tuple[Kernel, ...], provenance: Any) -> tuple[Kernel, ...]:
    """What we noted about our own kernels, where edits have not moved or changed them."""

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
    keys = ("MinimumRequiredVersion", "ScheduleName", "ArchitectureName", "DeviceNames", "CUCount")
    source = _source(*map(document.get, keys))
    kernels = _kernels(document.get("Solutions"), document.get("ProblemType"), source, "Solutions")
    return _with_provenance(kernels, document.get(PROVENANCE))


def decode_logic(document: dict[str, Any]) -> Selector:
    """A solution's index is its position in the file, and `SolutionIndex` names its logit."""
    if (kind := document.get("LibraryType")) != LIBRARY_TYPE:
        raise InputError(f"LibraryType must be {LIBRARY_TYPE}, found {quote(kind)}")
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
