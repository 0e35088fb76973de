"""ONNX values with Python's operators, so that the features and predicates have one definition."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike
from onnx import NodeProto, TensorProto, helper, numpy_helper

_VERDICTS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


class Graph:
    """The nodes and constants so far."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def _name(self, value: object) -> str:
        if isinstance(value, Value):
            return value.name
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def add(
        self,
        operator: str,
        *inputs: object,
        dtype: DTypeLike,
        name: str | None = None,
        **attributes: int | Sequence[int],
    ) -> "Value":
        """A node with one output of `dtype`. An input is a `Value`, or becomes a constant."""
        name = name or f"{operator}_{len(self.nodes)}"
        node = helper.make_node(operator, list(map(self._name, inputs)), [name])
        node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
        self.nodes.append(node)
        return Value(self, name, dtype)


def _binary(operator: str, *, reflected: bool = False) -> Callable[["Value", object], "Value"]:
    def method(self: "Value", other: object) -> "Value":
        operands = (self.like(other), self) if reflected else (self, self.like(other))
        dtype = np.bool_ if operator in _VERDICTS else self.dtype
        return self.graph.add(operator, *operands, dtype=dtype)

    return method


class Value:
    """A tensor of a graph. Numbers and arrays that it meets take its type."""

    __array_ufunc__ = None  # NumPy then leaves `array | value` to `__ror__`

    def __init__(self, graph: Graph, name: str, dtype: DTypeLike) -> None:
        self.graph, self.name, self.dtype = graph, name, np.dtype(dtype)

    def like(self, other: object) -> "Value | np.ndarray":
        return other if isinstance(other, Value) else np.asarray(other, self.dtype)

    def apply(self, operator: str, *inputs: object, **attributes: int | Sequence[int]) -> "Value":
        """An operator that takes this value first, and keeps its type."""
        return self.graph.add(operator, self, *inputs, dtype=self.dtype, name=None, **attributes)

    def astype(self, dtype: DTypeLike) -> "Value":
        to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.graph.add("Cast", self, dtype=dtype, to=to)

    def where(self, condition: "Value", otherwise: object) -> "Value":
        return self.graph.add("Where", condition, self, self.like(otherwise), dtype=self.dtype)

    def columns(self, positions: Sequence[int] | np.ndarray) -> "Value":
        return self.apply("Gather", np.asarray(positions, np.int64), axis=1)

    def argmax(self) -> "Value":
        """Of each row, `[rows, 1]`. The first of equals wins."""
        return self.graph.add("ArgMax", self, dtype=np.int64, axis=1)

    def floor(self) -> "Value":
        return self.apply("Floor")

    def log(self) -> "Value":
        return self.apply("Log")

    __add__ = __radd__ = _binary("Add")
    __sub__ = _binary("Sub")
    __mul__ = __rmul__ = _binary("Mul")
    __truediv__ = __floordiv__ = _binary("Div")  # it truncates integers, and none is negative
    __rfloordiv__ = _binary("Div", reflected=True)
    __mod__ = _binary("Mod")
    __and__ = __rand__ = _binary("And")
    __or__ = __ror__ = _binary("Or")
    __eq__ = _binary("Equal")  # type: ignore[assignment]
    __gt__ = _binary("Greater")
    __ge__ = _binary("GreaterOrEqual")
    __lt__ = _binary("Less")
    __le__ = _binary("LessOrEqual")
