"""ONNX values that behave like NumPy arrays.

With these, the features, the forward pass, the size conditions and the pick rule that serve NumPy
and JAX also write an ONNX graph.
"""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import NodeProto, TensorProto, helper, numpy_helper

from mlp_select.model.network import Ops

_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


class Graph:
    """The nodes and constants that have been written so far."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def _name(self, value: object) -> str:
        if isinstance(value, GraphValue):
            return value.name
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def add(
        self, operator: str, *inputs: object, dtype: DTypeLike, name: str = "", **attributes: Any
    ) -> "GraphValue":
        """Add a node with one output of `dtype`. An input that is an array becomes a constant."""
        name = name or f"{operator}_{len(self.nodes)}"
        names = list(map(self._name, inputs))
        self.nodes.append(helper.make_node(operator, names, [name], **attributes))
        return GraphValue(self, name, dtype)


def _binary(operator: str, *, reflected: bool = False) -> Callable[[Any, object], "GraphValue"]:
    def method(self: "GraphValue", other: object) -> "GraphValue":
        operands = (self.like(other), self) if reflected else (self, self.like(other))
        dtype = np.bool_ if operator in _COMPARISONS else self.dtype
        return self.graph.add(operator, *operands, dtype=dtype)

    return method


class GraphValue:
    """A tensor of a graph. The numbers and arrays that it meets take its type."""

    __array_ufunc__ = None  # This makes NumPy leave `array | value` to `__ror__`.

    def __init__(self, graph: Graph, name: str, dtype: DTypeLike) -> None:
        self.graph, self.name, self.dtype = graph, name, np.dtype(dtype)

    def like(self, other: object) -> "GraphValue | np.ndarray":
        """Return a number or an array in this value's type."""
        return other if isinstance(other, GraphValue) else np.asarray(other, self.dtype)

    def apply(self, operator: str, *inputs: object, **attributes: Any) -> "GraphValue":
        """Apply an operator that takes this value first and keeps its type."""
        return self.graph.add(operator, self, *inputs, dtype=self.dtype, **attributes)

    def astype(self, dtype: DTypeLike) -> "GraphValue":
        to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.graph.add("Cast", self, dtype=dtype, to=to)

    def __neg__(self) -> "GraphValue":
        return self.apply("Neg")

    def __abs__(self) -> "GraphValue":
        return self.apply("Abs")

    def __invert__(self) -> "GraphValue":
        return self.apply("Not")

    def __ne__(self, other: object) -> "GraphValue":  # type: ignore[override]
        return ~(self == other)

    def __and__(self, other: object) -> "GraphValue":
        return self.apply("And" if self.dtype == np.bool_ else "BitwiseAnd", self.like(other))

    __rand__ = __and__
    __add__ = __radd__ = _binary("Add")
    __sub__ = _binary("Sub")
    __rsub__ = _binary("Sub", reflected=True)
    __mul__ = __rmul__ = _binary("Mul")
    __truediv__ = __floordiv__ = _binary("Div")  # It truncates, which no caller minds.
    __rfloordiv__ = _binary("Div", reflected=True)
    __mod__ = _binary("Mod")
    __rmod__ = _binary("Mod", reflected=True)
    __or__ = __ror__ = _binary("Or")
    __eq__ = _binary("Equal")  # type: ignore[assignment]
    __gt__ = _binary("Greater")
    __ge__ = _binary("GreaterOrEqual")
    __lt__ = _binary("Less")
    __le__ = _binary("LessOrEqual")


def _argmax(x: GraphValue, axis: int, keepdims: bool) -> GraphValue:
    numbers = x.astype(np.float32) if x.dtype == np.bool_ else x
    return x.graph.add("ArgMax", numbers, dtype=np.int64, axis=axis, keepdims=int(keepdims))


def _take(x: GraphValue | np.ndarray, positions: Any, axis: int) -> GraphValue:
    """Gather from a value, or look a value up in a constant array of whole numbers."""
    if isinstance(x, GraphValue):
        return x.apply("Gather", np.asarray(positions, np.int64), axis=axis)
    return positions.graph.add("Gather", np.int64(x), positions, dtype=np.int64, axis=axis)


def _where(condition: GraphValue, x: GraphValue, otherwise: object) -> GraphValue:
    return x.graph.add("Where", condition, x, x.like(otherwise), dtype=x.dtype)


def _stack(columns: Sequence[GraphValue]) -> GraphValue:
    return columns[0].apply("Concat", *columns[1:], axis=1)


# The functions of NumPy that the shared code calls. A dimension or a feature is `[rows, 1]`.
XP = SimpleNamespace(
    argmax=_argmax,
    float32=lambda x: x.astype(np.float32),
    int32=lambda x: x,  # The problems are in int32 already.
    floor=lambda x: x.apply("Floor"),
    log=lambda x: x.apply("Log"),
    log2=lambda x: x.apply("Log") / math.log(2),
    maximum=lambda x, y: x.apply("Max", x.like(y)),
    minimum=lambda x, y: x.apply("Min", x.like(y)),
    take=_take,
    take_along_axis=lambda x, positions, axis: x.apply("GatherElements", positions, axis=axis),
    where=_where,
)

ONNX = Ops(
    XP,
    stack=_stack,
    matmul=lambda x, kernel: x.apply("MatMul", x.like(kernel)),
    broadcast=lambda vector, _: vector,
    relu=lambda x: x.apply("Relu"),
)
