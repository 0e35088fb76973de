"""Read the GEMMs of a PyTorch profiler trace. It is streamed, since a trace can be gigabytes."""

import codecs
import itertools
from collections.abc import Iterator, Mapping
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

from mlp_select import limits
from mlp_select.data.notes import ReadLog
from mlp_select.errors import InputError
from mlp_select.files.text import open_stream
from mlp_select.hipblaslt.call import Call
from mlp_select.workloads.torch_operators import FIRST_OPERAND, Input, operator_call

_LINEAR = "aten::linear"
_NAMES = (*FIRST_OPERAND, _LINEAR)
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


def _gemm_operators(path: Path) -> Iterator[tuple[_Operator, bool]]:
    """Yield each operator that ran a GEMM, and whether aten::linear called it."""
    linear: dict[str, _Operator] = {}  # The last on each thread.
    held: dict[str, tuple[_Operator, bool]] = {}  # The next on its thread may replace it.
    for event in _events(path):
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
    found = shapeless = without_transposes = 0
    for operator, in_linear in _gemm_operators(path):
        if call := _operator_call(operator.name, operator.inputs, in_linear=in_linear):
            found += 1
            without_transposes += not call.problem.transposes
            yield call
        else:
            shapeless += 1
    if not found:
        lacking = "shapes" if shapeless else f"operator such as {', '.join(FIRST_OPERAND)}"
        raise InputError(
            f"the trace has no {lacking}; record it with torch.profiler.profile(record_shapes=True)"
            ", with the CPU among the activities"
        )
    log.add("no_shapes", count=shapeless)
    log.add("no_strides", count=without_transposes)
