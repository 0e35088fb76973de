"""Check what a caller gives a `Tuner`: kernels, times, and problems with ever new categories."""

import math
import numbers
from collections.abc import Mapping, Sequence

import numpy as np

from mlp_select import limits
from mlp_select.data.timings.csv_format import Record, space_of
from mlp_select.errors import InputError, option, quote, within
from mlp_select.gemm.kernels import Kernel, with_distinct_names
from mlp_select.space.columns import values_of
from mlp_select.space.dimension import Dimension
from mlp_select.space.space import GEMM, Space

Values = Sequence[object] | Mapping[str, object] | np.ndarray  # One problem, as a caller gives it.


def as_kernels(kernels: Sequence[str | Kernel]) -> tuple[Kernel, ...]:
    """Return each distinct kernel once, with names that tell them apart."""
    given = [] if isinstance(kernels, str) or not np.iterable(kernels) else list(kernels)
    if not given or not all(isinstance(x, Kernel) or (isinstance(x, str) and x) for x in given):
        raise InputError(f"{option('kernels')} must be a list of names, found {quote(kernels)}")
    limits.check(len(given), limits.KERNELS, "kernels")
    built = (Kernel(str(x)) if isinstance(x, str) else x for x in given)
    return with_distinct_names(list({(x.key, x.identity): x for x in built}.values()))


def as_seconds(seconds: object) -> float:
    """Return a time as a float, which is infinite if the kernel cannot run."""
    if seconds is None:
        return math.inf
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise InputError(
            "a time must be a number of seconds above 0, or None if the kernel cannot run, "
            f"found {quote(seconds)}"
        )
    return float(seconds)


def _padded(dimension: Dimension) -> Dimension:
    """Return a dimension with as many categories as the next power of two, and at least four."""
    if not dimension.categories:
        return dimension
    count = min(max(2 ** math.ceil(math.log2(len(dimension.categories))), 4), limits.CATEGORIES)
    return Dimension(dimension.name, tuple(f"#{i}" for i in range(count)))


class GrowingSpace:
    """A space that gains categories as problems bring them. Earlier codes stay valid."""

    def __init__(self, dims: Sequence[str] | Space | None, prior: Space | None) -> None:
        if isinstance(dims, str) or not (dims is None or isinstance(dims, Space | Sequence)):
            raise InputError(f"{option('dims')} must be a list of names, found {quote(dims)}")
        self._is_typed = dims is None or isinstance(dims, Space) or prior is not None
        if dims is None or isinstance(dims, Space):
            space = dims or prior or GEMM
        elif prior and prior.is_gemm and tuple(str(x).lower() for x in dims) == GEMM.names:
            space = GEMM
        else:
            space = Space(tuple(map(Dimension, dims)))
            if prior is not None:
                known = {x.name.casefold(): x.categories for x in prior.dimensions}
                space = Space(tuple(Dimension(x, known.get(x.casefold(), ())) for x in dims))
        self.with_room = space  # It has spare categories, and so changes seldom.
        with within("the prior"):
            self._become(space | prior if prior else space)

    def _become(self, space: Space) -> None:
        self.current = space
        if (
            padded := Space(tuple(map(_padded, space.dimensions)), space.is_gemm)
        ) != self.with_room:
            self.with_room = padded

    def settle(self, records: Sequence[Record]) -> None:
        """Let stored timings say which dimensions are whole numbers, if nothing else has."""
        if records and not self._is_typed:
            self._become(space_of(self.current.names, records))
            self._is_typed = True

    def row(self, problem: Values) -> tuple[int, ...]:
        """Encode one problem, and add any category that is new."""
        given = problem.tolist() if isinstance(problem, np.ndarray) else problem
        if self.current.is_gemm:
            return self.current.row(given)
        values = values_of(given, self.current.names, {})
        if self._is_typed and self.current.has(values):
            return self.current.row(values)
        if self._is_typed:
            pairs = zip(self.current.dimensions, values, strict=True)
            found = (Dimension(x.name, (str(y),) if x.categories else ()) for x, y in pairs)
            space = self.current | Space(tuple(found))
        else:
            space = Space(tuple(map(Dimension.typed, self.current.names, ([x] for x in values))))
        row = space.row(values)
        self._become(space)
        self._is_typed = True
        return row
