"""Picking for one problem, in NumPy. A call into JAX would cost more than the whole network."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlp_select.errors import InputError
from mlp_select.gemm.predicates import ANY_SIZE, Rule, can_run, passes, stack
from mlp_select.gemm.sizes import INT32_MAX, as_int32
from mlp_select.inference.pick_rule import NONE, pick_positions, runtime_order
from mlp_select.network.ranges import Ranges
from mlp_select.network.single_forward import SingleForward
from mlp_select.network.weights import Network
from mlp_select.space.space import Space


def encode_arguments(
    space: Space, m: Any, n: Any, k: Any, batch: Any, others: dict[str, Any]
) -> Sequence[int]:
    """Return the arguments of `Selector.select` as an encoded problem, in ints within int32."""
    count = 1 if batch is None else batch
    # The usual call for a GEMM skips `space.row`, which would take as long as the network.
    if (
        type(m) is type(n) is type(k) is type(count) is int
        and 0 < m <= INT32_MAX
        and 0 < n <= INT32_MAX
        and 0 < k <= INT32_MAX
        and 0 < count <= INT32_MAX
        and space.is_gemm
        and not others
    ):
        return m, n, count, k
    given = {"m": m, "n": n, "k": k, "batch": batch}
    row = space.row({name: value for name, value in given.items() if value is not None} | others)
    return as_int32(np.array(row)).tolist() if space.is_gemm else row


def _accepts(rule: Rule, size: Sequence[int]) -> bool:
    # With NumPy's integers the intensity is computed in float32, as it is on every other path.
    numbers = list(np.array(size, np.int32)) if any(rule.intensity) else size
    return rule == ANY_SIZE or passes(rule, numbers)


class SinglePicker:
    """A selector's picks for one encoded problem. `rules` is empty if no kernel has conditions."""

    def __init__(
        self,
        network: Network,
        space: Space,
        ranges: Ranges | None,
        rules: Sequence[Rule],
        table: Sequence[int],
    ) -> None:
        self._logits = SingleForward(network, space, ranges).logits
        self._space, self._rules, self._order = space, rules, runtime_order(table)
        self._stacked_rules = stack(rules or [ANY_SIZE] * len(table))

    def position(self, problem: Sequence[int]) -> int:
        """Return the position of the logit that is picked."""
        logits = self._logits(problem)
        top = int(logits.argmax())
        if not self._rules or _accepts(self._rules[top], problem):
            return top
        accepts = passes(self._stacked_rules, list(np.array(problem, np.int32)))
        position = pick_positions(logits[None], accepts[None], self._order).item()
        if position == NONE:
            raise InputError(f"no kernel accepts the size {self._space.label(problem)}")
        return position

    def ranking(self, problem: Sequence[int]) -> list[int]:
        """Return the positions of the kernels that can run the problem, best first."""
        positions = np.argsort(-self._logits(problem), kind="stable")
        if self._rules:
            runs = can_run(self._stacked_rules, list(np.array(problem, np.int32)))
            positions = positions[runs[positions]]
        return positions.tolist()
