"""PyTorch's TunableOp CSV: a winner for each size, or only the sizes if they are untuned."""

import re
from collections.abc import Iterator
from pathlib import Path

from mlp_select.data.raw_table import UNNAMED, Cell, ReadLog
from mlp_select.data.readers.csv_text import split
from mlp_select.errors import InputError, quote, within
from mlp_select.files.text import read_lines
from mlp_select.gemm.device import Device
from mlp_select.gemm.problem import Problem
from mlp_select.tensile.types import element_type

LINE = re.compile(r"^(?:Validator,|\w*TunableOp_\w+,)", re.MULTILINE)
_OPERATOR = re.compile(r"(\w*TunableOp)_(\w+)_([NT]{2})")
_NUMBER = r"(-?\d{1,30})"
_PARAMETERS = re.compile(rf"[nt]{{2}}_{_NUMBER}_{_NUMBER}_{_NUMBER}(?:_B_{_NUMBER})?(?:_\w*)?")


def tunableop_cells(path: Path, log: ReadLog) -> Iterator[Cell]:
    """m and n are column-major already. The winners' names hold only within one build."""
    validators: dict[str, str] = {}
    for row in split(read_lines(path), ","):
        first, second, third, *rest = (cell.strip() for cell in [*row.cells, "", ""])
        if first == "Validator":
            validators[second] = third
            continue
        operator, parameters = _OPERATOR.fullmatch(first), _PARAMETERS.fullmatch(second)
        if not row.ended and not (operator and parameters and (any(rest) or "_ld_" in second)):
            log.add("cut_row", row.line)
            continue
        if not operator or not parameters:
            with within(f"line {row.line}"):
                raise InputError(f"expected an operator and tn_<m>_<n>_<k>, found {quote(second)}")
        m, n, k, batch = (int(x or 1) for x in parameters.groups())
        problem = Problem(
            transposes=operator[3],
            types=element_type(operator[2]).label,
            family=first,
            device=Device(validators.get("GCN_ARCH_NAME", "").partition(":")[0]),
            build="+".join(
                filter(None, map(validators.get, ("HIPBLASLT_VERSION", "ROCBLAS_VERSION")))
            ),
        )
        if log.admits((m, n, batch, k), row.line):
            yield Cell(problem, (m, n, batch, k), third if any(rest) else UNNAMED, 1.0)
