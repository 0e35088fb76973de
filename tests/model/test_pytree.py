"""A selector under JAX's transformations: what is traced again, and what comes through."""

import copy
import dataclasses

import jax
import numpy as np
import pytest
from samples import random_selector, with_ranges

import mlp_select as ms
from mlp_select.model.selector import Provenance

SIZE = np.array([64, 64, 1, 64])


def variants():
    """Return selectors that differ only in what no computation needs."""
    selector = with_ranges(random_selector())
    return [
        selector.replace(metadata=ms.Metadata({"rack": i}), provenance=Provenance(scores={"a": i}))
        for i in range(3)
    ]


def test_other_metadata_or_provenance_is_not_traced_again_but_other_kernels_are():
    traces = []

    @jax.jit
    def pick(selector, size):
        traces.append(selector.kernels)
        return selector.pick(size)

    for selector in variants():
        assert pick(selector, SIZE) == selector.pick(SIZE)
    assert len(traces) == 1
    pick(selector.replace(solutions=selector.solutions[::-1]), SIZE)
    assert traces[1:] == [selector.kernels[::-1]]


@pytest.mark.parametrize(
    "function",
    [
        jax.jit(lambda selector: selector),
        jax.jit(jax.grad(lambda selector: selector.logits(SIZE)[0])),
        lambda selector: jax.tree.map(np.negative, selector),
        copy.deepcopy,
    ],
)
def test_a_selector_that_comes_back_has_its_own_metadata_and_provenance(function):
    results = list(map(function, variants()))
    assert [x.metadata.read("rack", "s64") for x in results] == [0, 1, 2]
    assert [x.provenance.scores["a"] for x in results] == [0, 1, 2]


def test_a_trace_that_reads_the_metadata_is_not_reused_for_other_metadata():
    rack = jax.jit(lambda selector: selector.metadata.read("rack", "s64"))
    assert [rack(selector) for selector in variants()] == [0, 1, 2]


def test_the_leaves_are_the_weights_under_their_own_names():
    selector = variants()[0]
    leaves = {jax.tree_util.keystr(x): y for x, y in jax.tree.leaves_with_path(selector)}
    assert len(leaves) == 2 + 2 * len(selector.network.layers) + 2
    assert leaves[".contents.network.dense.bias"] is selector.network.dense.bias
    assert leaves[".contents.ranges.contents.res"] is selector.ranges.res


def test_a_selector_is_a_dataclass_that_compares_by_identity():
    selector = random_selector()
    other = dataclasses.replace(selector, table=(3, 2, 1, 0))
    assert (other.table, other.network) == ((3, 2, 1, 0), selector.network)
    assert len({selector, selector, other, selector.replace()}) == 3
    assert not hasattr(selector, "missing")


def test_a_selector_is_one_value_to_a_format_string():
    selector = random_selector()
    assert "%s" % selector == str(selector)  # noqa: UP031
