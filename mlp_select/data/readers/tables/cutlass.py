"""The CSV of CUTLASS's profiler. Its m and n are those of the output, as in BLAS."""

from mlp_select.data.readers.tables.table import Table
from mlp_select.errors import InputError, quote

_TRANSPOSE_OF = {"column": "N", "col": "N", "n": "N", "row": "T", "t": "T", "": ""}
_PLAIN_KINDS = ("", "gemm", "universal")
_CALL_KEYS = ("a", "b", "c", "d", "gemmkind", "operationkind")
# A row's number; what the kernel's name fixes; and the rate, which counts the epilogue's work too.
_DROPPED = (
    *("problem", "opclass", "mincc", "maxcc", "gflops"),
    *(f"{part}{dimension}" for part in ("warps", "inst") for dimension in "mnk"),
)


def is_cutlass(table: Table) -> bool:
    return {"operation", "disposition", "runtime"} <= set(table.keys)


def _call(cells: dict[str, str]) -> dict[str, str]:
    """An operand is like `f16:column`. Older versions have no D."""
    call, words = {}, []
    for operand in "abcd":
        text = cells.get(operand) or (cells.get("c", "") if operand == "d" else "")
        element, _, layout = text.lower().partition(":")
        if not element and layout:
            raise InputError(f"{operand.upper()} must be like f16:column, found {quote(text)}")
        call["out_type" if operand == "d" else f"{operand}_type"] = element.replace("void", "")
        if operand in "ab" and layout in _TRANSPOSE_OF:
            call[f"trans_{operand}"] = _TRANSPOSE_OF[layout]
        elif operand != "c" and _TRANSPOSE_OF.get(layout, "T") not in ("N", ""):
            words.append(f"layout-{operand}={layout}")
    kinds = (cells.get(x, "").lower() for x in ("gemmkind", "operationkind"))
    words += [f"kind={kind}" for kind in kinds if kind not in _PLAIN_KINDS]
    return call | {"epilogue": "+".join(words) or "plain"}


def from_cutlass(table: Table) -> Table:
    table = table.without(_DROPPED).renamed({"operation": "kernel", "runtime": "time_ms"})
    return table.rewritten(_CALL_KEYS, _call)
