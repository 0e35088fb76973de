"""Reading a PyTorch profiler trace as the hipBLASLt calls that its matrix operators make.

The trace is streamed, since it can be gigabytes.
"""

import codecs
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

from mlp_select import limits
from mlp_select.data.notes import ReadLog
from mlp_select.errors import InputError
from mlp_select.files.text import open_stream
from mlp_select.problems.elements import bench_spelling, is_known
from mlp_select.rocm.call import Call, call_problem, call_size

# The position of `a` among each operator's inputs; `b` follows it. Operators such as aten::linear
# and aten::matmul are not here, because they call one of these.
FIRST_OPERAND = {
    "aten::mm": 0,
    "aten::bmm": 0,
    "aten::_scaled_mm": 0,
    "aten::_scaled_mm_v2": 0,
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


def _scaled_arguments(name: str, inputs: Sequence[Input]) -> dict[str, str]:
    a, b, scale_a, scale_b, bias, _, out = inputs[:7]
    if name.endswith("_v2"):  # Each scale is a list, and a recipe and a swizzle follow it.
        a, b, scale_a, _, _, scale_b, _, _, bias, out = inputs[:10]
    elif scale_b.type in ("", "Scalar"):  # Up to PyTorch 2.4 the scales came last.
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
    inputs = [*inputs, *[Input()] * 10]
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
    elif in_linear or name.startswith("aten::_scaled_mm"):
        arguments |= {"transa": "T", "transb": "N"}
    if name.startswith("aten::_scaled_mm"):
        arguments |= _scaled_arguments(name, inputs)
    elif FIRST_OPERAND[name]:
        arguments |= _addend_arguments(name, inputs)
    return Call(call_problem(arguments), call_size(arguments), arguments=arguments)


_LINEAR = "aten::linear"
_NAMES = (*FIRST_OPERAND, _LINEAR)
_GRAPH_LAUNCHES = ("cudaGraphLaunch", "hipGraphLaunch", "cuGraphLaunch")
_CATEGORIES = ("cpu_op", "Operator")  # The second is the name up to PyTorch 1.9.
# The parser's memory grows with the square of the depth. A real trace nests about six deep.
_MOST_UNCLOSED_BRACKETS = 2000

_operator_call = lru_cache(maxsize=1 << 14)(operator_call)


class _Limited:
    """A stream that refuses to go past the limits on a trace."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._count = stream, 0

    def read(self, size: int) -> bytes:
        chunk = self._stream.read(size)
        self._count += len(chunk)
        limits.check(self._count, limits.TRACE_BYTES, "bytes in a trace")
        unclosed = sum(map(chunk.count, b"[{")) - sum(map(chunk.count, b"]}"))
        limits.check(unclosed, _MOST_UNCLOSED_BRACKETS, "levels of nesting")
        return chunk


class _Operator(NamedTuple):
    name: str
    inputs: tuple[Input, ...]
    start: Decimal | int
    end: Decimal | int

    def encloses(self, other: "_Operator") -> bool:
        return self.start <= other.start and other.end <= self.end

    def is_cast_to(self, other: "_Operator") -> bool:
        """Return whether autocast turned this operator into `other`, which then did the work."""
        before, after = ([(x.dims, x.type) for x in own.inputs] for own in (self, other))
        has_same_dims = [dims for dims, _ in before] == [dims for dims, _ in after]
        return (
            self.name == other.name and has_same_dims and before != after and self.encloses(other)
        )


def _events(path: Path) -> Iterator[Any]:
    """Yield the events one at a time. A trace is a list of them, or has one in `traceEvents`."""
    import ijson

    with open_stream(path, limits.TRACE_BYTES) as stream:
        start = stream.read(1024)
        text = start.removeprefix(codecs.BOM_UTF8)
        stream.seek(len(start) - len(text))
        prefix = "item" if text.lstrip().startswith(b"[") else "traceEvents.item"
        try:
            yield from ijson.items(_Limited(stream), prefix)
        except (ijson.JSONError, ArithmeticError) as error:
            cause = str(error).partition("\n")[0][:100]
            raise InputError(f"the trace is cut short or is not valid JSON: {cause}") from None


def _numbers(value: object) -> tuple[int, ...]:
    """Return a tensor's shape or strides. For a list of tensors they are those of the first."""
    value = value[0] if isinstance(value, list) and value and isinstance(value[0], list) else value
    is_shape = isinstance(value, list) and all(type(x) is int for x in value)
    return tuple(value) if is_shape else ()  # type: ignore[arg-type]


def _operator(event: Mapping[str, Any]) -> _Operator:
    arguments = event["args"] if isinstance(event.get("args"), dict) else {}
    names = ("Input Dims", "Input Strides", "Input type", "Concrete Inputs")
    lists = (own if isinstance(own := arguments.get(name), list) else [] for name in names)
    inputs = tuple(
        Input(_numbers(dims), _numbers(strides), str(kind or ""), str(value or ""))
        for dims, strides, kind, value in itertools.zip_longest(*lists)
    )
    start, length = (
        x if isinstance(x := event.get(y), Decimal | int) else 0 for y in ("ts", "dur")
    )
    return _Operator(event["name"], inputs, start, start + length)


def _gemm_operators(events: Iterable[Any]) -> Iterator[tuple[_Operator, bool]]:
    """Yield each operator that ran a GEMM, and whether aten::linear called it."""
    linear: dict[str, _Operator] = {}  # The last on each thread.
    held: dict[str, tuple[_Operator, bool]] = {}  # The next on its thread may replace it.
    for event in events:
        is_wanted = isinstance(event, dict) and event.get("name") in _NAMES
        if not is_wanted or event.get("cat") not in _CATEGORIES:
            continue
        operator, thread = _operator(event), f"{event.get('pid')} {event.get('tid')}"
        if operator.name == _LINEAR:
            linear[thread] = operator
            continue
        if thread in held and not held[thread][0].is_cast_to(operator):
            yield held[thread]
        held[thread] = operator, thread in linear and linear[thread].encloses(operator)
    yield from held.values()


def trace_calls(path: Path, log: ReadLog) -> Iterator[Call]:
    """Yield a call for each matrix multiplication, in the forward and the backward pass."""
    found = shapeless = without_transposes = replays = 0

    def counted() -> Iterator[Any]:
        nonlocal replays
        for event in _events(path):
            replays += isinstance(event, dict) and event.get("name") in _GRAPH_LAUNCHES
            yield event

    for operator, in_linear in _gemm_operators(counted()):
        if call := _operator_call(operator.name, operator.inputs, in_linear=in_linear):
            found += 1
            without_transposes += not call.problem.transposes
            yield call
        else:
            shapeless += 1
    hidden = (
        f"the trace has {replays:,} replays of captured graphs, and shows none of their GEMMs. Add "
        "the model's config.json, or record with graphs off (--enforce-eager in vLLM)"
    )
    if replays and not (found or shapeless):
        raise InputError(hidden)
    log.add("replayed_graphs", count=replays, detail=hidden)
    if not found:
        lacking = "shapes" if shapeless else f"operator such as {', '.join(FIRST_OPERAND)}"
        raise InputError(
            f"the trace has no {lacking}; record it with torch.profiler.profile(record_shapes=True)"
            ", with the CPU among the activities"
        )
    log.add("no_shapes", count=shapeless)
    log.add("no_strides", count=without_transposes)
