import sys
from concurrent.futures import ThreadPoolExecutor

import exported
import numpy as np
import pytest
import reference
from samples import random_selector, random_sizes

from mlp_select.model.pick import SingleForward
from mlp_select.problems.sizes import as_int32


def logits_one_by_one(selector, sizes):
    single = SingleForward(selector.network, selector.space, selector.ranges)
    return np.array([single.logits(size) for size in as_int32(sizes).tolist()])


@pytest.mark.parametrize("name", ["trained", "foreign", "sparse", "blockless", "constant"])
def test_one_size_gets_the_logits_of_a_batch(tuned, name):
    selector, sizes = exported.selectors(tuned)[name], exported.sizes()[:300]
    expected = selector.in_numpy.logits(sizes)
    np.testing.assert_allclose(logits_one_by_one(selector, sizes), expected, rtol=1e-4, atol=1e-4)


def test_a_mean_far_larger_than_its_scale_costs_no_precision():
    selector, sizes = random_selector(), random_sizes(50)
    sizes[:, 3] = 16_001
    selector.network.mean[2], selector.network.scale[2] = 16_001, 0.003
    features = np.array([reference.features(size) for size in sizes.tolist()])
    expected = reference.network_logits(selector.network, features)
    np.testing.assert_allclose(logits_one_by_one(selector, sizes), expected, atol=1e-4)


def test_threads_that_share_a_selector_do_not_disturb_each_other():
    selector = random_selector(20, blocks=((64, 64), (64, 64)))
    sizes = random_sizes(500)[:, [0, 1, 3]].tolist()
    expected = [selector.select(*size) for size in sizes]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda _: [selector.select(*x) for x in sizes], range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert len(set(expected)) > 2
    assert found == [expected] * 4


def test_a_ranking_leaves_out_the_kernels_that_cannot_run_the_size():
    selector = exported.foreign()
    sizes = exported.sizes()[:100]
    for (m, n, batch, k), top in zip(sizes, selector.in_numpy.top_k(sizes, 8), strict=True):
        assert selector.ranking(m, n, k, batch=batch) == [selector.name(i) for i in top if i >= 0]
