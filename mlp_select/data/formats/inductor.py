"""The `AUTOTUNE` blocks that PyTorch's Inductor prints under max-autotune.

    AUTOTUNE mm(96x2560, 2560x1536)
    strides: [2560, 1], [1, 2560]
    dtypes: torch.bfloat16, torch.bfloat16
      triton_mm_3 0.0180 ms 100.0% BLOCK_K=32, BLOCK_M=32, BLOCK_N=64, num_stages=3, num_warps=4
      mm 0.0200 ms 90.0%

M and N stay PyTorch's, since those are what BLOCK_M and BLOCK_N divide.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from mlp_select import limits
from mlp_select.data.benchmarks import CANNOT_RUN
from mlp_select.data.formats.reader import (
    Cell,
    Contents,
    Probe,
    UnusableBenchmarks,
    refused_as,
    tables_of_cells,
)
from mlp_select.data.notes import ReadLog
from mlp_select.data.rivals import reduced_precision
from mlp_select.errors import InputError, first_few
from mlp_select.files.text import read_lines, without_colours
from mlp_select.problems import epilogue
from mlp_select.problems.elements import element_type, type_label
from mlp_select.problems.kernel import Kernel, split_name
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.space import GEMM

BLOCK = re.compile(r"AUTOTUNE ([\w.]+)\(([\dx, ]*)\)")

# The earliest releases print `s` after the time, though it is in milliseconds there too.
_CHOICE = re.compile(
    r"(?<![\w.])([\w.]+) +(inf|\d+\.\d+) ?m?s +(?:[\d.na]+%|<DIVIDED BY ZERO ERROR>)(.*)"
)
_PROCESS = re.compile(r"\[(?:rank|default) ?\d+\]|\bpid=\d+|^\s*\d+: ")
_COUNTER = re.compile(r"_\d+$")  # Inductor numbers the templates that it renders, across blocks.
# These arguments of a template follow from the call, so they are not settings of a kernel.
_OF_THE_CALL = re.compile(
    r"EVEN_\w|ALLOW_TF32|USE_FAST_ACCUM|\w+_(TYPE|PRECISION|ROW_MAJOR)|NUM_SMS|GROUPS|UNROLL"
    r"|(KERNEL|PADDING|STRIDE|GQA|HAS|IS|OUTPUT|SPARSE|SAFE|ROWS|BLOCKS)_\w+|\w+_HEAD_DIM\w*"
    r"|BLOCK_DMODEL|SM_SCALE|PRESCALE_QK|WRITE_DQ"
)
# This has the position of A among the inputs of each matrix product. B follows it.
_FIRST_OPERAND = {"mm": 0, "bmm": 0, "int_mm": 0, "scaled_mm": 0, "mixed_mm": 0}
_FIRST_OPERAND |= {"addmm": 1, "baddbmm": 1}
_AXES = {"d": "depth", "h": "height", "w": "width"}


@dataclass
class _Block:
    """The choices that Inductor timed for one call, fastest first."""

    operator: str
    shapes: list[list[int]]
    line: int
    strides: list[list[str]] = field(default_factory=list)
    types: list[str] = field(default_factory=list)
    choices: list[tuple[Kernel, float]] = field(default_factory=list)  # With their milliseconds.
    arguments: dict[str, object] = field(default_factory=dict)  # Those that `_OF_THE_CALL` matches.

    def add(self, name: str, milliseconds: float, description: str, line: int) -> None:
        rest, settings = split_name(description.strip())
        if _COUNTER.search(name) and name.startswith("triton") and not settings:
            raise InputError(
                f"line {line}: this Inductor does not print the config of {name}, whose number "
                "changes from block to block; run with a newer PyTorch"
            )
        self.arguments |= {x: settings.pop(x) for x in list(settings) if _OF_THE_CALL.fullmatch(x)}
        name = " ".join(filter(None, (_COUNTER.sub("", name), *rest.strip(", ").split()[:1])))
        self.choices.append((Kernel(name, settings=settings), milliseconds))


def _blocks(probe: Probe, log: ReadLog) -> Iterator[_Block]:
    """Yield the blocks. Those of several processes may be mixed, if each line names its process."""
    current: dict[str, _Block] = {}
    known: set[tuple[str, ...]] = set()  # A line with no end is whole if it has these arguments.
    for number, line in enumerate(map(without_colours, read_lines(probe.path)), start=1):
        process = found[0] if (found := _PROCESS.search(line, 0, 200)) else ""
        block = current.get(process)
        if "AUTOTUNE" in line:  # A block ends at the next one, or at the line with its total time.
            yield from [current.pop(process)] if block else []
            if found := BLOCK.search(line):
                shapes = [re.findall(r"\d{1,18}", x) for x in found[2].split(",")]
                current[process] = _Block(found[1], [list(map(int, x)) for x in shapes], number)
        elif block and (text := line.partition("strides: ")[2]):
            block.strides = [x.replace(" ", "").split(",") for x in re.findall(r"\[(.*?)\]", text)]
        elif block and (text := line.partition("dtypes: ")[2]):
            block.types = [element_type(x).label for x in text.split(",")]
        elif block and (found := _CHOICE.search(line)):
            is_in_order = not block.choices or float(found[2]) >= block.choices[-1][1]
            arguments = (_COUNTER.sub("", found[1]), *re.findall(r"\w+(?==\S)", found[3]))
            if is_in_order and (
                line.endswith("\n") or arguments in known or not _COUNTER.search(found[1])
            ):
                known.add(arguments)
                block.add(found[1], float(found[2]), found[3], number)
            else:  # Its settings may be cut, or it belongs to the block of another process.
                log.add("cut_row", number)
    yield from current.values()


def _dimensions(block: _Block) -> dict[str, int] | None:
    """Return the call's dimensions by name. A matrix product has the names of `GEMM`."""
    first = _FIRST_OPERAND.get(block.operator, 0)
    match block.operator, block.shapes[first:]:
        case name, [[*batch, m, k], [*_, same_k, n], *_] if name in _FIRST_OPERAND and k == same_k:
            return {"m": m, "n": n, "batch": math.prod(batch), "k": k}
        case "convolution", [[batch, channels, *image], [filters, _, *window], *_]:
            axes = list(_AXES)[-len(image) :]
            stated = ["groups", *(f"{x}_{axis}" for x in ("stride", "padding") for axis in axes)]
            values = [block.arguments.get(name.upper()) for name in stated]
            names = ["batch", "channels", *map(_AXES.get, axes), "filters"]
            names += [*(f"filter_{axis}" for axis in axes), *stated]
            values = [batch, channels, *image, filters, *window, *values]
            is_whole = len(names) == len(values) and all(type(x) is int for x in values)
            return dict(zip(names, values, strict=True)) if is_whole else None  # type: ignore[arg-type]
        case "flex_attention" | "flex_attention_backward", [[b, h, q, d], [_, kv_h, kv, _], *_]:
            return {
                "batch": b,
                "heads": h,
                "kv_heads": kv_h,
                "seq_len": q,
                "kv_len": kv,
                "head_dim": d,
            }
    axes_of = {f"input{i}_{j}": x for i, own in enumerate(block.shapes) for j, x in enumerate(own)}
    return axes_of if 0 < len(axes_of) <= limits.DIMENSIONS else None


def _problem(block: _Block, names: Sequence[str]) -> Problem:
    """Return the problem type. The precision that Inductor chose holds for the whole block."""
    first = _FIRST_OPERAND.get(block.operator, 0)
    a, b = [*block.types[first:], "", ""][:2]
    types = type_label(a, b or a, "int32" if a == "int8" else a)
    words = reduced_precision(Kernel("call", settings=block.arguments), types).split("+")
    family = block.operator
    if tuple(names) == GEMM.names:
        layouts = ["row" if x[-1] == "1" else "column" for x in block.strides[first : first + 2]]
        words += ["bias" * first, f"layout={'/'.join(layouts)}" if layouts else ""]
    elif family == "convolution":
        family += f"{len(block.shapes[0]) - 2}d"
        words += ["channels-last" for x in block.strides[:1] if x[1:2] == ["1"] != x[-1:]]
    elif names[0].startswith("input"):
        words.append(f"ranks={'/'.join(str(len(x)) for x in block.shapes)}")
    return Problem("", types, family, epilogue.label(words), "per-device")


@refused_as(UnusableBenchmarks)
def read_log(probe: Probe, log: ReadLog) -> Contents:
    """Read every block. Each operator is a problem type, with dimensions of its own."""
    cells: dict[tuple[str, ...], list[Cell]] = defaultdict(list)
    left_out: dict[str, None] = {}
    for block in (x for x in _blocks(probe, log) if x.choices):
        if (dimensions := _dimensions(block)) is None:
            left_out[block.operator] = None
            continue
        names, size = tuple(dimensions), tuple(dimensions.values())
        dims = () if names == GEMM.names else names
        if dims or log.admits(size, block.line):
            problem, work = _problem(block, names), 1 if dims else 2e-9 * math.prod(size)
            for kernel, time in block.choices:
                speed = CANNOT_RUN if time == math.inf else 1e3 * work / time if time else math.nan
                cells[dims].append(Cell(problem, size, kernel, speed))
    log.add("other_kernels", count=len(left_out), detail=first_few(left_out))
    if not cells:
        raise InputError("Inductor's AUTOTUNE blocks in it list no timings; save stderr in full")
    return Contents(
        [x for dims in cells for x in tables_of_cells(cells[dims], "timings", log, dims)]
    )
