"""How the tables of other tools are turned into the columns that `header` knows."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from mlp_select.data.readers import wide_csv
from mlp_select.data.readers.csv_text import is_blank
from mlp_select.errors import InputError, quote
from mlp_select.files.text import key


class Tool(NamedTuple):
    """The translation of one tool's table. Columns are given by their `key`."""

    name: str = ""
    renamed: Mapping[str, str] = {}
    dropped: Collection[str] = ()
    rewritten: Collection[str] = ()  # `rewrite` makes new cells of those in these columns.
    rewrite: Callable[[dict[str, str]], dict[str, str]] = dict
    is_swapped: bool = False  # Its M and N are exchanged.

    def kept(self, header: Sequence[str]) -> dict[int, str]:
        """Return the new name of each column that is neither dropped nor rewritten."""
        keys, gone = list(map(key, header)), {*self.dropped, *self.rewritten}
        return {i: self.renamed.get(x, header[i]) for i, x in enumerate(keys) if x not in gone}

    def read_by_rewrite(self, header: Sequence[str]) -> dict[int, str]:
        """Return the key of each column that `rewrite` takes."""
        return {i: key(name) for i, name in enumerate(header) if key(name) in self.rewritten}


_TRANSPOSE_OF = {"column": "N", "col": "N", "n": "N", "row": "T", "t": "T", "": ""}
_CLUSTER_KEYS = ("clusterm", "clustern", "clusterk")
# In `_128x256x64_2x1x1_` the cluster follows the tile. 0x0x1 leaves it to the launch.
_FIXED_CLUSTER = re.compile(r"_\d+x\d+x\d+_([1-9]\d?)x([1-9]\d?)x([1-9]\d?)(?!\d)")


def _cutlass_cells(cells: dict[str, str]) -> dict[str, str]:
    """Translate a row of CUTLASS's profiler. An operand is like `f16:column`."""
    new, words = {"kernel": cells["operation"]}, []
    # The profiler may report 1, 1, 1 for a kernel whose cluster is compiled in.
    fixed = _FIXED_CLUSTER.search(cells["operation"])
    for position, name in enumerate(_CLUSTER_KEYS, start=1):
        if fixed or name in cells:
            new[f"cluster_{name[-1]}"] = fixed[position] if fixed else cells[name]
    for operand in "abcd":
        text = cells.get(operand) or (cells.get("c", "") if operand == "d" else "")  # Old: no D.
        element, _, layout = text.lower().partition(":")
        if not element and layout:
            raise InputError(f"{operand.upper()} must be like f16:column, found {quote(text)}")
        new["out_type" if operand == "d" else f"{operand}_type"] = element.replace("void", "")
        if operand in "ab" and layout in _TRANSPOSE_OF:
            new[f"trans_{operand}"] = _TRANSPOSE_OF[layout]
        elif operand != "c" and _TRANSPOSE_OF.get(layout, "T") not in ("N", ""):
            words.append(f"layout-{operand}={layout}")
    kinds = (cells.get(x, "").lower() for x in ("gemmkind", "operationkind"))
    words += [f"kind={kind}" for kind in kinds if kind not in ("", "gemm", "universal")]
    return new | {"epilogue": "+".join(words) or "plain"}


_CUTLASS = Tool(
    "CUTLASS profiler",
    renamed={"runtime": "time_ms"},
    # These are the row's number, what the kernel's name fixes, and a rate that counts the epilogue.
    dropped=(
        *("problem", "opclass", "mincc", "maxcc", "gflops"),
        *(f"{part}{dimension}" for part in ("warps", "inst") for dimension in "mnk"),
    ),
    rewritten=(*"abcd", "gemmkind", "operationkind", "operation", *_CLUSTER_KEYS),
    rewrite=_cutlass_cells,
)
_AITER_TIMES = {"us": "us", "soltimes": "us", "soltimems": "ms"}


def _aiter_cells(cells: dict[str, str]) -> dict[str, str]:
    """Translate a row of aiter's bf16 tables. The weight, N by K, is hipBLASLt's A."""
    scaled, shuffled = cells.get("scaleab", ""), cells.get("bpreshuffle", "")
    call = {"transposes": "TN", "scaleA": scaled, "scaleB": scaled, "swizzle_a": shuffled}
    if "solidx" not in cells:
        return call
    library, index = cells.get("libtype", "hipblaslt"), cells["solidx"]
    name = "" if is_blank(cells.get("kernelname", "")) else cells["kernelname"]
    if library.lower() == "hipblaslt":  # Several solutions share a `kernelName`, if it is given.
        return call | {"kernel": name, "solution_index": index}
    if library.lower() not in ("asm", "flydsl") or not name:  # Their index is only a counter.
        name = f"{name or library} {index.removesuffix('.0')}".strip()
    return call | {"kernel": name, "libtype": library}


def tool_of(header: Sequence[str]) -> Tool:
    """Recognise the tool that wrote a table. A plain table needs no translation.

    aiter's bf16 tables name hipBLASLt's solutions, so they become what hipBLASLt sees. Its other
    tables keep their sizes, since their untuned lists cannot be told from any other `M,N,K`.
    """
    keys = list(map(key, header))
    if wide_csv.is_header(keys):
        sizes = zip(wide_csv.size_columns(keys), ("m", "n", "batch", "k"), strict=True)
        renamed = {keys[i]: name for i, name in sizes if i is not None}
        metadata = {key(name) for name in header if wide_csv.is_metadata(name)}
        return Tool("Tensile", renamed, metadata - set(renamed))
    if {"operation", "runtime"} <= set(keys) and {"disposition", "operationkind"} & set(keys):
        return _CUTLASS
    # aiter's `tflops` has two decimals, which small sizes do not reach.
    aiter = Tool("aiter", _AITER_TIMES, ["tflops"] if _AITER_TIMES.keys() & keys else [])
    if "solidx" in keys or {"outdtype", "scaleab"} <= set(keys):
        kernel = ("libtype", "solidx", "kernelname") if "solidx" in keys else ()
        return aiter._replace(
            renamed=_AITER_TIMES | {"m": "n", "n": "m"},
            rewritten=("scaleab", "bpreshuffle", *kernel),
            rewrite=_aiter_cells,
            is_swapped=True,
        )
    return aiter if {"kernelid", "splitk", "us"} <= set(keys) else Tool()
