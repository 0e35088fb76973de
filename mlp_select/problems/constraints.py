"""Constraints: expressions over a problem's dimensions and a kernel's settings that must be true.

A constraint is text, such as "length % block == 0". It is parsed with `ast` and never run as code.
It means what it would in Python, except that whole numbers end at 2^62. The evaluation uses only
operators, so one definition serves NumPy, JAX, ONNX and C.

A constraint has no value where it divides by zero, passes that limit, or does sums with a category.
Such a pair is not valid, and a caller that can raise an error does.
"""

import ast
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from mlp_select import limits
from mlp_select.errors import InputError, first_few, option, quote
from mlp_select.problems.alignments import Alignment, are_aligned
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.kernel_list import ABSENT, Column, Grid, KernelList
from mlp_select.problems.predicates import Number, Rule, can_run_table
from mlp_select.problems.sizes import INT32_MAX, as_int32
from mlp_select.problems.space import GEMM, Space

Constraints = str | Iterable[str]

_LARGEST = 2**62  # This leaves room in 64 bits for the rounding of the check against it.
_FOLDED = INT32_MAX - 0xFFFF  # `as_int32` folds larger GEMM sizes into the numbers from here up.
_CELLS_AT_ONCE = 1 << 21
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_COMPARISONS = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_ALLOWED = (
    *(ast.BoolOp, ast.And, ast.Or, ast.UnaryOp, ast.Not, ast.USub, ast.UAdd, ast.Name, ast.Load),
    *(ast.BinOp, *_ARITHMETIC, ast.FloorDiv, ast.Mod, ast.Compare, *_COMPARISONS, ast.Constant),
)
_GRAMMAR = (
    "it may hold names, whole numbers, quoted categories, + - * // %, comparisons, and, or and not"
)


def _error(text: str, cause: str) -> InputError:
    return InputError(f"the constraint {quote(text, limits.CONSTRAINT_CHARACTERS)} {cause}")


def _is_whole(value: object) -> bool:
    return isinstance(value, int) and abs(value) < _LARGEST


def _depth(node: ast.AST) -> int:
    return 1 + max(map(_depth, ast.iter_child_nodes(node)), default=0)


@lru_cache(maxsize=256)
def _parse(text: str) -> ast.expr:
    if len(text) > limits.CONSTRAINT_CHARACTERS:
        raise _error(text[:40], f"goes on past {limits.CONSTRAINT_CHARACTERS:,} characters")
    try:
        tree = ast.parse(" ".join(text.splitlines()), mode="eval").body
        is_too_deep = _depth(tree) > limits.NESTING
    except (SyntaxError, ValueError):
        raise _error(text, f"is not an expression; {_GRAMMAR}") from None
    except (RecursionError, MemoryError):
        is_too_deep = True
    if is_too_deep:
        raise _error(text, f"is nested more than {limits.NESTING} deep")
    for node in ast.walk(tree):
        match node:
            case ast.Call():
                raise _error(text, f"calls a function; {_GRAMMAR}")
            case ast.BinOp(op=ast.FloorDiv() | ast.Mod(), right=ast.Constant(value=0)):
                raise _error(text, "divides by zero")
            case ast.Constant(value=value) if not (_is_whole(value) or isinstance(value, str)):
                raise _error(text, f"has the value {value!r}; {_GRAMMAR}")
            case _ if not isinstance(node, _ALLOWED):
                raise _error(text, f"has an operator that is not allowed; {_GRAMMAR}")
    return tree


def _names(tree: ast.AST) -> list[str]:
    return list(dict.fromkeys(x.id for x in ast.walk(tree) if isinstance(x, ast.Name)))


def as_constraints(given: Constraints | None) -> tuple[str, ...]:
    """Return the distinct constraints, once each is known to be an expression that is allowed."""
    listed = [given] if isinstance(given, str) else () if given is None else given
    texts = list(listed) if np.iterable(listed) else [listed]
    if others := [x for x in texts if not isinstance(x, str)]:
        raise InputError(
            f"{option('constraints')} must be texts such as 'n % block == 0', "
            f"found {quote(others[0])}"
        )
    distinct = tuple(dict.fromkeys(str(text).strip() for text in texts))
    limits.check(len(distinct), limits.CONSTRAINTS, "constraints")
    for text in distinct:
        _parse(text)
    return distinct


def _meaning(name: str, dimensions: Sequence[str], settings: Iterable[str]) -> int | str | None:
    """Return the position of the dimension or the name of the setting that a name stands for."""
    known: list[tuple[str, int | str]] = [(x, i) for i, x in enumerate(dimensions)]
    known += [(x, x) for x in settings]
    exact = (meaning for x, meaning in known if x == name)
    return next(exact, next((y for x, y in known if x.casefold() == name.casefold()), None))


def check_names(constraints: Sequence[str], space: Space, kernels: KernelList) -> None:
    """Refuse a constraint with a name that is neither a dimension nor a setting, or is both."""
    for text in constraints:
        for name in _names(_parse(text)):
            if name in space.names and name in kernels.settings:
                raise _error(text, f"names {name}, which is both a dimension and a setting")
            if _meaning(name, space.names, kernels.settings) is None:
                raise _error(
                    text,
                    f"names {name}, which is unknown; the dimensions are {', '.join(space.names)}, "
                    f"and the settings {first_few(kernels.settings, 30) or 'none'}",
                )


def applicable(
    constraints: Sequence[str], space: Space, kernels: Sequence[Kernel]
) -> tuple[str, ...]:
    """Leave out the constraints on a setting that none of these kernels has."""
    settings = KernelList(kernels).settings if constraints else {}
    return tuple(
        text
        for text in constraints
        if all(_meaning(x, space.names, settings) is not None for x in _names(_parse(text)))
    )


def of_settings_alone(constraints: Sequence[str], space: Space) -> tuple[str, ...]:
    """Return the constraints that name no dimension."""
    dimensions = {name.casefold() for name in space.names}
    return tuple(
        x for x in constraints if dimensions.isdisjoint(map(str.casefold, _names(_parse(x))))
    )


def numbers_in(constraints: Sequence[str]) -> list[int]:
    """Return the whole numbers that the constraints state."""
    nodes = (node for text in constraints for node in ast.walk(_parse(text)))
    values = (node.value for node in nodes if isinstance(node, ast.Constant))
    return sorted({int(value) for value in values if isinstance(value, int)})


class _Whole(NamedTuple):
    """Whole numbers in 64 bits. A truth value is 0 or 1."""

    value: Number
    bound: int  # None of them is further from 0.


class _Choice(NamedTuple):
    """A setting, a category or a quoted text: for each pair, one of a few values."""

    values: Sequence[Any]
    codes: Number

    def look_up(self, table: Sequence[int]) -> Number:
        if isinstance(self.codes, np.ndarray | int):
            return np.array([*table, 0], np.int64)[self.codes]
        terms = (_as_number(self.codes == i) * x for i, x in enumerate(table) if x)
        return sum(terms, np.int64(0))


def _as_number(truth: Number) -> Number:
    return truth.astype(np.int64)


def _same_text(first: _Choice, second: _Choice) -> Number:
    """Return where two choices read alike. Letter case counts only if it tells values apart."""
    texts = [[str(value).strip() for value in x.values] for x in (first, second)]
    if all(len({text.casefold() for text in own}) == len(set(own)) for own in texts):
        texts = [[text.casefold() for text in own] for own in texts]
    number_of = {text: i for i, text in enumerate(sorted({*texts[0]} & {*texts[1]}), start=2)}
    # Texts that only one side has become 0 on the first side, and 1 on the second.
    left = first.look_up([number_of.get(text, 0) for text in texts[0]])
    return left == second.look_up([number_of.get(text, 1) for text in texts[1]])


class _Evaluation:
    """One constraint on many pairs. `reached` marks those at which Python would come to a node."""

    def __init__(
        self, text: str, space: Space, settings: Mapping[str, Column], problem: Sequence[Number]
    ) -> None:
        self._text, self._space, self._settings, self._problem = text, space, settings, problem
        self.faults: list[tuple[Number, str]] = []  # Where it has no value, and why.

    def holds(self, tree: ast.expr) -> Number:
        """Return where it is true. It is so for a kernel that lacks a setting which it names."""
        applies: Number = np.True_
        for name in _names(tree):
            if (meaning := _meaning(name, self._space.names, self._settings)) is None:
                return np.True_
            if isinstance(meaning, str) and (self._settings[meaning].codes == ABSENT).any():
                applies = applies & (self._settings[meaning].codes[None] != ABSENT)
        truth = self._number(tree, applies).value != 0
        return truth if applies is np.True_ else truth | ~applies

    def _fault(self, where: Number, reached: Number, cause: str) -> None:
        if not isinstance(where, np.ndarray | np.bool_) or where.any():
            self.faults.append((where & reached, cause))

    def _choice(self, node: ast.expr) -> _Choice | None:
        """Return a constant, a setting or a category as a choice, and anything else as None."""
        if isinstance(node, ast.Constant):
            return _Choice([node.value], 0)
        if not isinstance(node, ast.Name):
            return None
        meaning = _meaning(node.id, self._space.names, self._settings)
        if not isinstance(meaning, int):
            column = self._settings[str(meaning)]
            return _Choice(column.values, column.codes[None])
        dimension = self._space.dimensions[meaning]
        values = list(map(dimension.decode, range(len(dimension.categories))))
        return _Choice(values, self._problem[meaning]) if values else None

    def _number(self, node: ast.expr, reached: Number) -> _Whole:
        if (choice := self._choice(node)) is not None:
            numbers = [int(x) if _is_whole(x) else 0 for x in choice.values]
            is_other = choice.look_up([not _is_whole(x) for x in choice.values]) != 0
            cause = f"uses {ast.unparse(node)} as a whole number, which it is not"
            self._fault(is_other, reached, cause)
            return _Whole(choice.look_up(numbers), max(map(abs, numbers)))
        match node:
            case ast.Name(id=name):
                value = self._problem[_meaning(name, self._space.names, ())]  # type: ignore[index]
                if self._space.is_gemm:
                    self._fault(value >= _FOLDED, reached, f"takes no {name} from {_FOLDED:,} up")
                return _Whole(value, INT32_MAX)
            case ast.UnaryOp(op=ast.Not()):
                return _Whole(_as_number(self._number(node.operand, reached).value == 0), 1)
            case ast.UnaryOp(op=sign):
                value, bound = self._number(node.operand, reached)
                return _Whole(-value if isinstance(sign, ast.USub) else value, bound)
            case ast.BinOp():
                operands = (self._number(x, reached) for x in (node.left, node.right))
                return self._arithmetic(type(node.op), *operands, reached=reached)
            case ast.BoolOp():
                return self._logic(node, reached)
        assert isinstance(node, ast.Compare)
        truth: Number = np.True_
        for left, comparison, right in zip(
            [node.left, *node.comparators], node.ops, node.comparators, strict=False
        ):
            own = self._compare(left, _COMPARISONS[type(comparison)], right, reached & truth)
            truth = own if truth is np.True_ else truth & own
        return _Whole(_as_number(truth), 1)

    def _arithmetic(self, kind: type, left: _Whole, right: _Whole, *, reached: Number) -> _Whole:
        if kind not in _ARITHMETIC:
            self._fault(is_zero := right.value == 0, reached, "divides by zero")
            divisor = right.value + _as_number(is_zero)
            rest = left.value % divisor
            if kind is ast.Mod:
                return _Whole(rest, right.bound)
            # No rest is left, so it does not matter which way a division rounds.
            return _Whole((left.value - rest) // divisor, left.bound)
        apply = _ARITHMETIC[kind]
        bound = left.bound * right.bound if kind is ast.Mult else left.bound + right.bound
        if bound <= _LARGEST:
            return _Whole(apply(left.value, right.value), bound)
        rough = apply(left.value.astype(np.float32), right.value.astype(np.float32))
        fits = abs(rough) < np.float32(_LARGEST)
        self._fault(~fits, reached, "comes to a number past 2^62")
        return _Whole(apply(*(x.value * _as_number(fits) for x in (left, right))), _LARGEST)

    def _logic(self, node: ast.BoolOp, reached: Number) -> _Whole:
        """Return the first operand that settles an `and` or an `or`, or else the last."""
        value, bound = self._number(node.values[0], reached)
        for operand in node.values[1:]:
            goes_on = value != 0 if isinstance(node.op, ast.And) else value == 0
            own = self._number(operand, reached & goes_on)
            later = _as_number(goes_on) * own.value
            value = later if isinstance(node.op, ast.And) else value + later
            bound = max(bound, own.bound)
        return _Whole(value, bound)

    def _compare(
        self, left: ast.expr, compare: Callable[..., Number], right: ast.expr, reached: Number
    ) -> Number:
        first, second = self._choice(left), self._choice(right)
        is_equality = compare in (operator.eq, operator.ne)
        values = [*first.values, *second.values] if first and second else []
        if is_equality and first and second and not all(map(_is_whole, values)):
            is_same = _same_text(first, second)
            return is_same if compare is operator.eq else ~is_same
        return compare(self._number(left, reached).value, self._number(right, reached).value)


def _verdicts(
    constraints: Sequence[str], space: Space, kernels: KernelList, problem: Sequence[Number]
) -> Iterator[tuple[str, Number, list[tuple[Number, str]]]]:
    """Yield each constraint, where it is true, and where it has no value and why."""
    for text in constraints:
        evaluation = _Evaluation(text, space, kernels.settings, problem)
        yield text, evaluation.holds(_parse(text)), evaluation.faults


def is_valid(
    constraints: Sequence[str], space: Space, kernels: KernelList, problem: Sequence[Number]
) -> Number:
    """Return whether each pair meets all constraints, in a shape that broadcasts to the pairs.

    `problem` has an int64 array `[rows, 1]` for each dimension, or a value that acts like one.
    """
    valid: Number = np.ones((1, len(kernels)), bool)
    for _, holds, faults in _verdicts(constraints, space, kernels, problem):
        valid = reduce(operator.and_, (~where for where, _ in faults), valid & holds)
    return valid


def _checked(
    constraints: Sequence[str], space: Space, kernels: KernelList, rows: np.ndarray
) -> np.ndarray:
    """Do what `is_valid` does, but raise for a fault at a pair that nothing else rules out."""
    valid, found = np.ones((len(rows), len(kernels)), bool), []
    for text, holds, faults in _verdicts(constraints, space, kernels, list(rows.T[:, :, None])):
        valid &= reduce(operator.or_, (where for where, _ in faults), holds)
        found += [(text, *fault) for fault in faults]
    for text, where, cause in found:
        if (counts := where & valid).any():
            row, column = np.unravel_index(counts.argmax(), counts.shape)
            size = "" if of_settings_alone([text], space) else f" at {space.label(rows[row])}"
            raise _error(text, f"{cause}, for {quote(kernels[int(column)].name, 200)}{size}")
    return valid


def valid_table(
    constraints: Sequence[str],
    space: Space,
    kernels: Sequence[Kernel],
    sizes: np.ndarray,
    *,
    invented: bool = False,
) -> np.ndarray:
    """Return whether each pair meets all constraints, as `[sizes, kernels]`.

    Raises:
        InputError: A constraint has no value at a pair. If the sizes are `invented` ones, and not
            the user's, such a pair is only not valid.

    >>> from mlp_select.problems.kernel_list import as_kernels
    >>> space, kernels = Space.of(["n"], [(1,)]), as_kernels({"block": [16, 64]})
    >>> valid_table(["n % block == 0"], space, kernels, np.array([[48], [128]])).tolist()
    [[True, False], [True, True]]
    """
    valid = np.ones((len(sizes), len(kernels)), bool)
    if not constraints or not valid.size:
        return valid
    listed = kernels if isinstance(kernels, KernelList) else KernelList(kernels)
    rows, step = as_int32(sizes).astype(np.int64), max(_CELLS_AT_ONCE // len(kernels), 1)
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        valid[start : start + step] = (
            is_valid(constraints, space, listed, list(part.T[:, :, None]))
            if invented
            else _checked(constraints, space, listed, part)
        )
    return valid


@dataclass(frozen=True)
class Validity:
    """A selector's constraints and alignments, with the space and the kernels they speak of."""

    constraints: tuple[str, ...]
    alignments: tuple[Alignment, ...]
    space: Space
    kernels: tuple[Kernel, ...] = field(hash=False)

    @cached_property
    def _listed(self) -> KernelList:
        return KernelList(self.kernels)

    @cached_property
    def multiples(self) -> list[list[tuple[int, int]]]:
        """For each kernel, the positions of the dimensions that it needs aligned, and to what."""
        names, by_kernel = self.space.names, defaultdict(list)
        for kernel, dimension, multiple in self.alignments:
            by_kernel[kernel].append((names.index(dimension), multiple))
        return [by_kernel[kernel.name] for kernel in self.kernels]

    def __call__(self, dimensions: Sequence[Number]) -> Number:
        """Return whether each pair is valid, for an array `[rows, 1]` of each dimension."""
        names = [kernel.name for kernel in self.kernels]
        valid = are_aligned(self.alignments, self.space, names, dimensions) & (dimensions[0] >= 0)
        if not self.constraints:
            return valid
        problem = [x.astype(np.int64) for x in dimensions]
        return is_valid(self.constraints, self.space, self._listed, problem) & valid

    def is_plainly_valid(self, kernel: int, problem: Sequence[int]) -> bool:
        """Return whether one pair is aligned, and there is no constraint to evaluate."""
        return not self.constraints and not any(problem[i] % x for i, x in self.multiples[kernel])

    def __str__(self) -> str:
        stated = (quote(text, 200) for text in self.constraints)
        return first_few([*stated, *(quote(str(x), 200) for x in self.alignments)])

    def check(self, problems: np.ndarray) -> None:
        """Raise an `InputError` if a constraint has no value at one of these problems."""
        valid_table(self.constraints, self.space, self._listed, problems)


def may_run(
    constraints: Sequence[str], space: Space, kernels: Sequence[Kernel], sizes: np.ndarray
) -> np.ndarray:
    """Return whether both its rule and the constraints let a kernel run, as `[sizes, kernels]`."""
    valid = valid_table(constraints, space, kernels, sizes, invented=True)
    if isinstance(kernels, Grid):  # A config has no rule, and there may be a million of them.
        return valid
    return valid & can_run_table([kernel.rule for kernel in kernels], sizes)


def possible(constraints: Sequence[str], space: Space, kernels: KernelList) -> np.ndarray:
    """Check a user's constraints, and return whether each kernel meets those on settings alone.

    Raises:
        InputError: A constraint has an unknown name or no value, or no kernel meets them.
    """
    check_names(constraints, space, kernels)
    own, anywhere = of_settings_alone(constraints, space), np.ones((1, len(space.names)), np.int64)
    if not (valid := valid_table(own, space, kernels, anywhere)[0]).any():
        raise InputError(f"no kernel meets the constraints {first_few(quote(x, 200) for x in own)}")
    return valid


def _follows(node: ast.expr, rule: Rule, space: Space, kernel: KernelList) -> bool:
    """Return whether an expression is true at every GEMM size that a kernel's rule accepts."""

    def dimensions_in(part: ast.expr) -> list[int]:
        meanings = (_meaning(name, space.names, kernel.settings) for name in _names(part))
        return [meaning for meaning in meanings if isinstance(meaning, int)]

    def is_dimension(part: ast.expr) -> bool:
        return isinstance(part, ast.Name) and bool(dimensions_in(part))

    def holds_at(*sizes: Sequence[int]) -> bool:
        rows = np.minimum(sizes, _FOLDED - 1)
        return bool(valid_table([ast.unparse(node)], space, kernel, rows, invented=True).all())

    match node:
        case _ if not dimensions_in(node):
            return holds_at(rule.low)
        case ast.BoolOp(op=kind, values=parts):
            verdicts = (_follows(part, rule, space, kernel) for part in parts)
            return all(verdicts) if isinstance(kind, ast.And) else any(verdicts)
        case ast.Compare(ast.BinOp(size, ast.Mod(), step), [ast.Eq()], [ast.Constant(value=0)]):
            return is_dimension(size) and not dimensions_in(step) and holds_at(rule.multiple)
        case ast.Compare(left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()], [right]):
            size, limit = (left, right) if is_dimension(left) else (right, left)
            return is_dimension(size) and not dimensions_in(limit) and holds_at(rule.low, rule.high)
    return False


def unchecked_by_tensile(constraints: Sequence[str], kernels: Sequence[Kernel]) -> list[str]:
    """Return a message on each constraint that a kernel could break where its own rule accepts.

    Tensile's runtime checks only those rules, which can hold a size to a range or to a multiple.
    """
    return [
        f"Tensile's runtime cannot check the constraint {quote(text, limits.CONSTRAINT_CHARACTERS)}"
        f", so it could pick against it; leave out the kernels that need it with "
        f"{option('exclude')}, or export with {option('to', 'c')} or {option('to', 'onnx')}"
        for text in constraints
        if not all(_follows(_parse(text), x.rule, GEMM, KernelList([x])) for x in kernels)
    ]
