"""The hipBLASLt call that one of PyTorch's matrix operators makes.

PyTorch is row-major and BLAS is column-major, so `a[r, k] @ b[k, c]` runs as M = c and N = r,
with `b` as the first operand.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mlp_select.gemm.elements import bench_spelling, is_known
from mlp_select.hipblaslt.arguments import call_problem, call_size
from mlp_select.hipblaslt.call import Call

# The position of `a` among each operator's inputs; `b` follows it. Operators such as aten::linear
# and aten::matmul are not here, because they call one of these.
FIRST_OPERAND = {
    "aten::mm": 0,
    "aten::bmm": 0,
    "aten::_scaled_mm": 0,
    "aten::addmm": 1,
    "aten::baddbmm": 1,
}
# A trace records a dtype argument as its number in c10::ScalarType.
_SCALAR_TYPES = {"5": "Half", "6": "float", "15": "BFloat16"}
_SCALAR_TYPES |= {"23": "Float8_e5m2", "24": "Float8_e4m3fn"}
_SCALAR_TYPES |= {"25": "Float8_e5m2fnuz", "26": "Float8_e4m3fnuz"}


class Input(NamedTuple):
    """One input of an operator, as a trace records it."""

    dims: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()  # Empty in traces of older versions.
    type: str = ""
    value: str = ""  # The value of an input that is not a tensor.


def _layout(matrix: Input) -> tuple[str, int, int]:
    """Return the transpose, leading dimension and batch stride with which BLAS gets a matrix."""
    (rows, columns), (down, across) = matrix.dims[-2:], matrix.strides[-2:]
    is_batched = len(matrix.dims) == 3
    batch_stride = matrix.strides[0] if is_batched else 0
    is_contiguous = (across == 1 or columns == 1) and (down == columns or rows == 1)
    if is_contiguous and not is_batched:
        return "N", columns, 0
    if across == 1 and down >= columns:
        return "N", down, batch_stride
    if down == 1 and across >= rows:
        return "T", across, batch_stride
    return "N", columns, rows * columns * is_batched  # PyTorch makes a contiguous copy.


def _layout_arguments(a: Input, b: Input) -> dict[str, str]:
    rows, columns = a.dims[-2], b.dims[-1]
    arguments: dict[str, object] = {"ldc": columns, "ldd": columns}
    strides = dict.fromkeys(("stride_c", "stride_d"), rows * columns)
    for name, matrix in (("a", b), ("b", a)):
        transpose, leading, strides[f"stride_{name}"] = _layout(matrix)
        arguments |= {f"trans{name}": transpose, f"ld{name}": leading}
    if len(a.dims) == 3:
        arguments |= strides
    return {name: str(value) for name, value in arguments.items()}


def _scale_mode(scale: Input, length: int) -> str:
    """Return hipBLASLt's mode for one scale in all, one for each row, or one for each block."""
    count = math.prod(scale.dims)
    return "1" if count == 1 else "2" if count == length else "3"


def _scaled_arguments(inputs: Sequence[Input]) -> dict[str, str]:
    a, b, scale_a, scale_b, bias, _, out = inputs[:7]
    if scale_b.type in ("", "Scalar"):  # Up to PyTorch 2.4 the scales came last.
        a, b, bias, out, scale_a, scale_b = inputs[:6]
    out_type = bench_spelling(_SCALAR_TYPES.get(out.value) or bias.type or "BFloat16")
    arguments = {"c_type": out_type, "d_type": out_type}
    arguments["scalea"] = _scale_mode(scale_b, b.dims[-1])
    arguments["scaleb"] = _scale_mode(scale_a, a.dims[-2])
    if bias.dims:
        arguments |= {"bias_vector": "true", "bias_type": bench_spelling(bias.type)}
    return arguments


def _addend_arguments(name: str, inputs: Sequence[Input]) -> dict[str, str]:
    """PyTorch fuses a vector as the bias. Anything else is the matrix C, scaled by beta."""
    addend, _, b, beta = inputs[:4]
    is_one = beta.value in ("", "1", "1.", "1.0")
    if name == "aten::addmm" and is_one and addend.dims in (b.dims[-1:], (1, b.dims[-1])):
        return {"bias_vector": "true", "bias_type": bench_spelling(addend.type)}
    return {"beta": "0" if beta.value in ("0", "0.", "0.0") else "1"}


def operator_call(name: str, inputs: Sequence[Input], *, in_linear: bool) -> Call | None:
    """Return the operator's call, or None if the inputs are not two matrices that multiply.

    Without strides the transposes are unknown, unless the operator is `in_linear`, which is to
    say that aten::linear called it.
    """
    inputs = [*inputs, *[Input()] * 7]
    a, b = inputs[FIRST_OPERAND[name] :][:2]
    if len(a.dims) not in (2, 3) or len(b.dims) != len(a.dims) or a.dims[-1] != b.dims[-2]:
        return None
    size = {
        "m": b.dims[-1],
        "n": a.dims[-2],
        "k": a.dims[-1],
        "batch_count": math.prod(a.dims[:-2]),
    }
    arguments = {dimension: str(value) for dimension, value in size.items()}
    if is_known(a.type) and is_known(b.type):
        own = bench_spelling(a.type)
        arguments |= {"a_type": bench_spelling(b.type), "b_type": own, "c_type": own, "d_type": own}
    if len(a.strides) == len(b.strides) == len(a.dims):
        arguments |= _layout_arguments(a, b)
    elif in_linear or name == "aten::_scaled_mm":
        arguments |= {"transa": "T", "transb": "N"}
    if name == "aten::_scaled_mm":
        arguments |= _scaled_arguments(inputs)
    elif FIRST_OPERAND[name]:
        arguments |= _addend_arguments(name, inputs)
    return Call(call_problem(arguments), call_size(arguments), arguments=arguments)
