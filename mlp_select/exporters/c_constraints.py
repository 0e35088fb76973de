"""A selector's constraints as C statements.

Values that behave like NumPy arrays write a statement for each operation, so the evaluation that
serves NumPy, JAX and ONNX also writes the C. None of the user's text gets into it.
"""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from mlp_select.problems.constraints import Validity

_TYPES = {"b": "int", "i": "int64_t", "f": "float"}


class Code(NamedTuple):
    """The body of a C function of `kernel` and `size`, which says whether that pair is valid."""

    tables: list[list[int]]  # The table `i` is named `c<i>`, and has a number for each kernel.
    statements: list[str]


class _Value:
    """A variable of the function. The numbers and arrays that it meets take its type."""

    __array_ufunc__ = None  # This makes NumPy leave `array | value` to `__ror__`.

    def __init__(self, code: Code, expression: str, dtype: DTypeLike) -> None:
        self._code, self._dtype, self._name = code, np.dtype(dtype), f"t{len(code.statements)}"
        declared = _TYPES[self._dtype.kind]
        code.statements.append(f"const {declared} {self._name} = ({declared})({expression});")

    def __str__(self) -> str:
        return self._name

    def _operand(self, other: Any) -> "_Value":
        if isinstance(other, _Value):
            return other
        numbers = np.ravel(other).astype(np.int64).tolist()
        if len(set(numbers)) == 1:
            return _Value(self._code, f"{numbers[0]}LL", self._dtype)
        self._code.tables.append(numbers)
        return _Value(self._code, f"c{len(self._code.tables) - 1}[kernel]", self._dtype)

    @staticmethod
    def _binary(form: str, *, is_test: bool = False) -> Callable[[Any, object], Any]:
        def method(self: "_Value", other: object) -> "_Value":
            expression = form.format(self, self._operand(other))
            return _Value(self._code, expression, bool if is_test else self._dtype)

        return method

    def astype(self, dtype: DTypeLike) -> "_Value":
        return _Value(self._code, self._name, dtype)

    def __neg__(self) -> "_Value":
        return _Value(self._code, f"-{self}", self._dtype)

    def __abs__(self) -> "_Value":
        return _Value(self._code, f"{self} < 0 ? -{self} : {self}", self._dtype)

    def __invert__(self) -> "_Value":
        return _Value(self._code, f"!{self}", bool)

    __add__ = __radd__ = _binary("{0} + {1}")
    __sub__ = _binary("{0} - {1}")
    __rsub__ = _binary("{1} - {0}")
    __mul__ = __rmul__ = _binary("{0} * {1}")
    __floordiv__ = _binary("{0} / {1}")  # A constraint divides only where no rest is left.
    __rfloordiv__ = _binary("{1} / {0}")
    __mod__ = _binary("({0} % {1} + {1}) % {1}")  # As in Python, a rest has the divisor's sign.
    __rmod__ = _binary("({1} % {0} + {0}) % {0}")
    __and__ = __rand__ = _binary("{0} & {1}")
    __or__ = __ror__ = _binary("{0} | {1}")
    __eq__ = _binary("{0} == {1}", is_test=True)
    __ne__ = _binary("{0} != {1}", is_test=True)
    __lt__ = _binary("{0} < {1}", is_test=True)
    __le__ = _binary("{0} <= {1}", is_test=True)
    __gt__ = _binary("{0} > {1}", is_test=True)
    __ge__ = _binary("{0} >= {1}", is_test=True)


def constraint_code(validity: Validity) -> Code:
    """Return the code that checks the constraints. Its last statement returns the verdict."""
    code = Code([], [])
    dimensions = [_Value(code, f"size[{i}]", np.int64) for i in range(len(validity.space.names))]
    verdict = validity(dimensions)
    uses = Counter(re.findall(r"\bt\d+", " ".join([*code.statements, str(verdict)])))
    unused = [name for name, count in uses.items() if count == 1]  # A compiler would warn of these.
    code.statements.extend(
        [*(f"(void){name};" for name in ["kernel", *unused]), f"return {verdict};"]
    )
    return code
