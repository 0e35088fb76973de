"""One GEMM call of a program."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import Size

# The names that a table may give to its column of call counts, as `fields.key` spells them.
COUNT_KEYS = (
    *("calls", "callcount", "count", "weight", "numcalls", "ncalls", "occurrences"),
    *("counts", "frequency"),
)


class Call(NamedTuple):
    """A GEMM that a program calls, and how often it does so."""

    problem: Problem
    size: Size
    number: float = 1
    # The call as hipblaslt-bench takes it: text, by lower-case names. Empty if it was not logged.
    arguments: Mapping[str, str] = MappingProxyType({})
    line: int = 0  # Where its file states it, for messages.
    layer: str = ""  # The layer of a model that makes the call, if that is known.
    per_step: int = 0  # How often one step of that model makes the call, or 0 if unknown.

    @property
    def leading_dimensions(self) -> tuple[int, int, int]:
        """Those of A, B and C. One that is missing or too small is that of a packed matrix."""
        m, n, _, k = self.size
        a, b = self.problem.transposes[:1], self.problem.transposes[1:]
        packed = {"lda": m if a == "N" else k, "ldb": k if b == "N" else n, "ldc": m}
        given = {name: self.arguments.get(name, "") for name in packed}
        lda, ldb, ldc = (
            max(int(given[name][:18]) if given[name].isdecimal() else 0, least)
            for name, least in packed.items()
        )
        return lda, ldb, ldc

    @property
    def is_packed(self) -> bool:
        """Whether no matrix is a slice of a larger one."""
        return self.leading_dimensions == self._replace(arguments={}).leading_dimensions
