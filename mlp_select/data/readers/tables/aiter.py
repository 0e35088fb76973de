"""aiter's tuned, profile and untuned GEMM tables.

The bf16 ones name hipBLASLt's solutions, so they are turned into what hipBLASLt sees. The others
keep their sizes, since their untuned lists are a plain `M,N,K` that cannot be told from any other.
"""

from dataclasses import dataclass, replace

import numpy as np

from mlp_select.data.notes import ReadLog
from mlp_select.data.readers.csv_text import is_blank
from mlp_select.data.readers.tables.table import Column, Numbers, Table, TextColumn

_HIPBLASLT = "hipblaslt"
_LAUNCHED_BY_NAME = ("asm", "flydsl")  # their `solidx` is a counter that varies with the options


@dataclass(frozen=True)
class _Times:
    """A column of times in which infinity is a failure."""

    column: Column
    numbers: Numbers

    def encoded(self) -> TextColumn:
        return self.column.encoded()

    def floats(self) -> Numbers:
        values = self.numbers.values
        return self.numbers._replace(values=np.where(np.isposinf(values), -1.0, values))

    def varies(self) -> bool:
        return self.column.varies()

    def first(self) -> str:
        return self.column.first()


def has_hipblaslt_view(table: Table) -> bool:
    keys = set(table.keys)
    return "solidx" in keys or {"outdtype", "scaleab"} <= keys


def is_aiter(table: Table) -> bool:
    return has_hipblaslt_view(table) or {"kernelid", "splitk", "us"} <= set(table.keys)


def _candidate(cells: dict[str, str]) -> dict[str, str]:
    """`kernelName` names only hipBLASLt's code, and may be empty, so the index is the identity."""
    library, index = cells.get("libtype", _HIPBLASLT), cells["solidx"]
    name = "" if is_blank(cells.get("kernelname", "")) else cells["kernelname"]
    if library.lower() == _HIPBLASLT:
        return {"kernel": name, "solution_index": index}
    if library.lower() in _LAUNCHED_BY_NAME and name:
        return {"kernel": name, "libtype": library}
    return {"kernel": f"{name or library} {index.removesuffix('.0')}".strip(), "libtype": library}


def _call(cells: dict[str, str]) -> dict[str, str]:
    """The weight, N by K, is hipBLASLt's A."""
    scaled = cells.get("scaleab", "")
    shuffled = cells.get("bpreshuffle", "")
    return {"transposes": "TN", "scaleA": scaled, "scaleB": scaled, "swizzle_a": shuffled}


def from_aiter(table: Table, log: ReadLog) -> Table:
    if "us" in table.keys:  # `tflops` has two decimals, which small sizes do not reach
        table = table.without({"tflops"})
        i = table.keys.index("us")
        times = _Times(table.columns[i], table.numbers(i))
        table = replace(table, columns=[*table.columns[:i], times, *table.columns[i + 1 :]])
    if not has_hipblaslt_view(table):
        return table
    log.add("swapped", count=len(table))
    table = table.renamed({"m": "n", "n": "m"}).rewritten({"scaleab", "bpreshuffle"}, _call)
    if "solidx" in table.keys:
        table = table.rewritten({"libtype", "solidx", "kernelname"}, _candidate)
    return table
