"""A selector as the exporters for other runtimes want it: checked, trimmed and in NumPy."""

from typing import NamedTuple

import numpy as np

from mlp_select.errors import InputError
from mlp_select.gemm.predicates import Rule
from mlp_select.inference.selector import Selector
from mlp_select.network.ranges import Ranges
from mlp_select.network.sparsity import without_unused_units
from mlp_select.network.weights import Network
from mlp_select.tensile.library import decode_network, encode_node


class Portable(NamedTuple):
    network: Network
    ranges: Ranges | None
    rules: list[Rule]  # the distinct ones
    rule_of: np.ndarray  # for each logit, its position in `rules`


def portable(selector: Selector) -> Portable:
    """Raises `InputError` for a selector that could not be saved either."""
    checked = decode_network(encode_node(selector)["mlp"])
    network, ranges = without_unused_units(checked, selector.ranges)
    if ranges is not None and not np.isfinite(np.hstack([ranges.linear1, ranges.res])).all():
        raise InputError(
            "the selector cannot be written: its ranges have biases that are not finite"
        )
    positions: dict[Rule, int] = {}
    rule_of = [positions.setdefault(x.rule, len(positions)) for x in selector.solutions]
    return Portable(network, ranges, list(positions), np.array(rule_of))
