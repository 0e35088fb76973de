"""Pick from shipped logic files, trying their tables in the order in which a build would."""

from collections.abc import Sequence

import numpy as np

from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.predicates import can_run
from mlp_select.gemm.sizes import Size, as_int32
from mlp_select.tensile import matching
from mlp_select.tensile.logic_reader import Logic
from mlp_select.tensile.matching import Pick, PickFunction

_KINDS_IN_ORDER = ("Equality", "Range", "Prediction", "GridBased", "FreeSize")


def _kind(logic: Logic) -> str:
    return logic.kind or "GridBased"  # Older files name no kind, and answer for every size.


def _priority(logic: Logic) -> tuple[bool, int]:
    """Return a key that sorts a file for a CU count before one for the whole architecture."""
    kind = _kind(logic)
    rank = _KINDS_IN_ORDER.index(kind) if kind in _KINDS_IN_ORDER else len(_KINDS_IN_ORDER)
    return logic.problem.device.cu_count is None, rank


class LogicLookup:
    """The logic files of one problem type. Their solutions are numbered on, file after file."""

    def __init__(self, logics: Sequence[Logic]) -> None:
        self._logics = logics
        self.by_index: dict[int, Kernel] = {}
        pickers = []
        for logic in sorted(logics, key=_priority):
            first = len(self.by_index)
            self.by_index.update(enumerate(logic.kernels, start=first))
            pickers.append(self._picker(logic, first))
        self._pick = matching.first_answer(pickers)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return LogicLookup, (self._logics,)

    def kernel(self, index: int) -> Kernel:
        """Return the solution with this index."""
        return self.by_index[index]

    def pick(self, size: Sequence[int]) -> Pick:
        """Return the solution index, -1 if there is none, or None if it cannot be known."""
        m, n, batch, k = as_int32(np.asarray(size)).tolist()
        return self._pick((m, n, batch, k))

    def _can_run(self, index: int, size: Size) -> bool:
        return bool(can_run(self.by_index[index].rule, size))

    def _picker(self, logic: Logic, first: int) -> PickFunction:
        keys, winners = logic.sizes, logic.winners
        if logic.ranges:
            keys = [np.column_stack([x.low, x.high]).ravel().tolist() for x in logic.ranges]
            winners = [x.winner for x in logic.ranges]
        indices = [first + winner for winner in winners]
        return matching.table_picker(_kind(logic), keys, indices, self._can_run)
