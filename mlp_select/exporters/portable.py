"""A selector as the C and ONNX exports need it: checked, without unused units, and in NumPy."""

from typing import NamedTuple

import numpy as np

from mlp_select.model.network import Network, Ranges, without_unused_units
from mlp_select.model.selector import Selector
from mlp_select.problems.predicates import ANY_SIZE, Rule
from mlp_select.storage.folder import network_to_write


class Portable(NamedTuple):
    """The numbers that an export holds."""

    network: Network
    ranges: Ranges | None
    rules: list[Rule]  # The distinct size conditions of the kernels.
    rule_of: np.ndarray  # For each logit, the position of its kernel's rule in `rules`.


def portable(selector: Selector) -> Portable:
    """Return a selector's numbers. Raise `InputError` for one that could not be saved either."""
    network, ranges = without_unused_units(network_to_write(selector), selector.ranges)
    rules = (x.rule if selector.space.is_gemm else ANY_SIZE for x in selector.solutions)
    positions: dict[Rule, int] = {}
    rule_of = [positions.setdefault(rule, len(positions)) for rule in rules]
    return Portable(network, ranges, list(positions), np.array(rule_of))
