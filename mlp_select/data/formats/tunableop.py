"""Read PyTorch's TunableOp files: a winner for each call, or a list of untuned calls."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mlp_select.data.benchmarks import StridedWinner
from mlp_select.data.formats.reader import Cell, kernel_name, tables_of_cells
from mlp_select.data.long_table import UNNAMED, LongTable
from mlp_select.data.notes import ReadLog
from mlp_select.errors import InputError, quote, within
from mlp_select.files.text import PathLike, read_lines, split
from mlp_select.problems.elements import bench_spelling, element_type
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Device, Problem, plain_architecture
from mlp_select.problems.sizes import Size
from mlp_select.rocm.call import Call, call_problem

DEFAULT = "Default"  # The name of the path that PyTorch takes without tuning.

_OPERATOR = re.compile(r"([A-Za-z]{0,40}TunableOp)_([\w:<>]{1,200})_([NTC]{2})")
LINE = re.compile(rf'(?<![\w:])"?(?:Validator|{_OPERATOR.pattern})"? *(?P<separator>[,;\t])')
_IN_ANY_CASE = re.compile(rf"{_OPERATOR.pattern}\"? *[,;\t]", re.IGNORECASE)
_NUMBER = r"(-?\d{1,30})"
_PARAMETERS = re.compile(rf"[ntc]{{2}}_{_NUMBER}_{_NUMBER}_{_NUMBER}(?:_B_{_NUMBER})?(_[\w:<>]*)?")
_LEADING = re.compile(r"_ld_(\d+)_(\d+)_(\d+)")
_ONE_TYPE = re.compile(r"Float\d_e\dm\d[a-z]*(?:_x\d)?|[^_]+")  # Some names have underscores.
_TAIL = "BLAS_PARAMS"
_INDEXED = re.compile(r"Gemm_Hipblaslt_(?:[NT]{2}_)?(\d{1,18})")


class TunableRow(NamedTuple):
    """One row. PyTorch finds it by comparing the operator and the signature as text."""

    operator: str  # Such as GemmTunableOp_Half_TN.
    signature: str  # Such as tn_64_32_16_ld_16_16_64.
    call: Call
    winner: str  # Empty in a list of untuned calls.
    time: str = ""  # In milliseconds, as written. It may be empty.


class TunableFile(NamedTuple):
    """A whole file. Its validators name the versions that PyTorch must have to accept it."""

    validators: dict[str, str]
    rows: list[TunableRow]


def _arguments(operator: re.Match[str], size: Size, rest: str) -> dict[str, str]:
    """Translate an operator, and the `rest` of its signature, into hipblaslt-bench's arguments."""
    kind, types, transposes = operator.groups()
    names = _ONE_TYPE.findall(types)
    if len(names) != 3:
        names = ["float" if types == "tf32" else types] * 3
    a, b, out = map(bench_spelling, names)
    call = dict(zip(("m", "n", "batch_count", "k"), map(str, size), strict=True))
    call |= {"transa": transposes[0], "transb": transposes[1]}
    call |= {"a_type": a, "b_type": b, "c_type": out, "d_type": out}
    usual = out if element_type(out).bytes > 4 else "f32_r"
    call["compute_type"] = "xf32_r" if types == "tf32" else usual
    if leading := _LEADING.search(rest):
        call |= {"lda": leading[1], "ldb": leading[2], "ldc": leading[3], "ldd": leading[3]}
    if kind.startswith("Scaled"):
        call["scalea"] = call["scaleb"] = "2" if "_rw_1" in rest else "1"
    bias = rest.partition("_bias_")[2]
    if "Bias" in kind or bias not in ("", "None"):
        call |= {"bias_vector": "true", "bias_type": bench_spelling(bias) if bias else out}
    return call


def _problem(operator: str, call: Mapping[str, str], validators: Mapping[str, str]) -> Problem:
    """Return the row's problem. It includes the builds, since winners' names hold only in those."""
    hipblaslt = validators.get("HIPBLASLT_VERSION", "")
    architecture = plain_architecture(validators.get("GCN_ARCH_NAME", ""))
    return call_problem(call) | Problem(
        family=operator,
        build="+".join(filter(None, (hipblaslt, validators.get("ROCBLAS_VERSION")))),
        device=Device(architecture, revision=hipblaslt.partition("-")[2]),
    )


def _fields(path: Path) -> Iterator[tuple[int, list[str], bool]]:
    """Yield each line's number, its cells without a prefix or tail, and whether it is ended."""
    started = False
    for number, line in enumerate(read_lines(path), start=1):
        if found := LINE.search(line):
            own, tail, _ = line[found.start() :].partition(_TAIL)
            cells = next(split(iter([own.rstrip('"') if tail else own]), found["separator"])).cells
            yield number, [cell.strip() for cell in cells], bool(tail) or line.endswith("\n")
            started = True
        elif _IN_ANY_CASE.search(line) or ("TunableOp" in line and started and line.endswith("\n")):
            raise InputError(f"line {number}: expected an operator, found {quote(line.strip())}")
        elif line.strip(" \t\n,;") and started and not line.endswith("\n"):
            yield number, [line], False


def read_tunableop(path: PathLike, log: ReadLog | None = None) -> TunableFile:
    """Read a result file or a list of untuned calls. Their M and N are hipBLASLt's already."""
    log, found = log or ReadLog(), TunableFile({}, [])
    for number, cells, is_ended in _fields(Path(path)):
        first, second, winner, time = [*cells, "", "", ""][:4]
        if first == "Validator":
            found.validators[second] = winner
            continue
        operator, parameters = _OPERATOR.fullmatch(first), _PARAMETERS.fullmatch(second)
        previous = found.rows[-1].winner if found.rows else ""
        is_whole = len(cells) > 3 or (_LEADING.search(second) and len(winner) >= len(previous))
        if not is_ended and not (operator and parameters and is_whole):
            log.add("cut_row", number)
            continue
        if not operator or not parameters:
            with within(f"line {number}"):
                raise InputError(f"expected an operator and tn_<m>_<n>_<k>, found {quote(second)}")
        m, n, k, batch = (int(x or 1) for x in parameters.groups()[:4])
        if log.admits(size := (m, n, batch, k), number):
            arguments = _arguments(operator, size, parameters[5] or "")
            call = Call(_problem(first, arguments, found.validators), size, 1, arguments, number)
            name = kernel_name(winner, log, number)
            found.rows.append(TunableRow(first, second, call, name, time))
    return found


def winner_kernel(name: str) -> Kernel:
    """Return the kernel that a winner's name stands for. Only hipBLASLt's have an index."""
    found = _INDEXED.fullmatch(name)
    return Kernel(name, index=int(found[1]) if found else None)


def tunableop_winners(path: Path, log: ReadLog) -> list[LongTable]:
    """Return a result file's winners. A list of untuned calls has none.

    A table has one row for a size, so it also lists each winner with its leading dimensions.
    """
    rows = read_tunableop(path, log).rows
    cells, by_strides = [], defaultdict(list)
    for call, name in ((row.call, row.winner) for row in rows if row.winner != UNNAMED):
        cells.append(Cell(call.problem, call.size, winner_kernel(name), 1))
        by_strides[call.problem].append(StridedWinner(call.size, call.leading_dimensions, name))
    if cells:
        log.add("unnamed_kernel", count=len(rows) - len(cells))
    tables = tables_of_cells(cells, "winners", log)
    return [replace(table, strided_winners=tuple(by_strides[table.problem])) for table in tables]
