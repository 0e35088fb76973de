import jax
import numpy as np
import pytest
from samples import TINY

import mlp_select as ms
from mlp_select.surrogate.forests import with_inapplicable
from mlp_select.surrogate.targets import targets_for

SPACE = ms.Space.of(["length", "padding", "dtype"], [(1, 0, "fp16"), (1, 0, "fp32")])
KERNELS = ("general", "long", "half_only")
CONFIG = TINY.replace(max_macs=7000)


def table(count, seed=0):
    """`half_only` is the fastest, but is listed only for fp16 without padding."""
    rng = np.random.default_rng(seed)
    columns = [2 ** rng.uniform(0, 12, count), rng.integers(3, size=count), rng.random(count) < 0.5]
    rows = np.unique(np.stack(columns, axis=1).astype(int), axis=0)
    speed = [
        [60, 80 if length > 200 else 30, 100 if (padding, dtype) == (0, 0) else np.nan]
        for length, padding, dtype in rows.tolist()
    ]
    return ms.Benchmarks(rows, speed, KERNELS, space=SPACE)


def with_speed(benchmarks, speed, **options):
    return ms.Benchmarks(benchmarks.sizes, speed, KERNELS, space=SPACE, **options)


def thinned(benchmarks, share):
    tried = np.random.default_rng(0).random(benchmarks.speed.shape) < share
    sparse = with_speed(benchmarks, np.where(tried, benchmarks.speed, np.nan))
    return sparse.take(sparse.best > 0)


def efficiency(selector, benchmarks):
    columns = np.array([KERNELS.index(name) for name in selector.kernels])
    picks = columns[np.asarray(selector.pick(benchmarks.sizes))]
    return benchmarks.efficiency[np.arange(len(picks)), picks]


@pytest.fixture(scope="module")
def selector():
    return ms.fit(table(400), CONFIG)


def test_it_learns_where_a_kernel_applies(selector):
    scores = efficiency(selector, table(400, seed=1))
    assert scores.min() > 0
    assert scores.mean() > 0.99
    assert (selector.provenance.encoder_blocks, selector.ranges) == (0, None)


def test_a_slow_kernel_ranks_before_one_that_does_not_apply(selector):
    assert list(selector.ranking(length=9, padding=2, dtype="fp32")) == list(KERNELS)
    assert selector.ranking(length=3000, padding=1, dtype="fp16")[-1] == "half_only"


def test_gaps_count_as_failures_only_where_they_follow_from_the_problem():
    def failed(benchmarks):
        targets = targets_for(benchmarks, np.arange(3))
        return with_inapplicable(targets, np.random.default_rng(0)).failed

    listed = table(600)
    assert np.array_equal(failed(listed), np.isnan(listed.speed))
    complete = with_speed(listed, np.nan_to_num(listed.speed, nan=10))
    assert not any(failed(thinned(complete, share)).any() for share in (0.3, 0.9))
    both = thinned(listed, 0.8)
    applies = (both.sizes[:, 1:] == 0).all(axis=1)
    assert failed(both)[~applies, 2].mean() > 0.9
    assert failed(both)[applies].mean() < 0.03


def test_winners_alone_can_be_fitted():
    timed = table(300)
    winners = with_speed(timed, np.where(timed.efficiency == 1, 1, np.nan), kind="winners")
    assert efficiency(ms.fit(winners, CONFIG), table(300, seed=1)).mean() > 0.98


def test_the_module_takes_the_selectors_space(selector):
    rows = table(20).sizes
    model = ms.MLPNet(selector.network, selector.space)
    np.testing.assert_allclose(jax.jit(lambda x: model(x))(rows), selector.logits(rows), atol=1e-3)
    with pytest.raises(ms.InputError, match=r"selector\.space"):
        ms.MLPNet(selector.network)(rows)


def test_fine_tuning_keeps_the_space_and_what_it_knew(selector):
    space = ms.Space.of(["dtype", "length", "padding"], [("fp32", 1, 0)])
    rows = [[0, length, 2] for length in (1, 2, 3)]
    data = ms.Benchmarks(rows, [[10, 90, 5]] * 3, KERNELS, space=space)
    new = ms.fit(data, CONFIG, init=selector)
    assert new.space == SPACE
    assert new.select(length=2, padding=2, dtype="fp32") == "long"
    assert new.select(length=500, padding=0, dtype="fp16") == "half_only"
    with pytest.raises(ms.InputError, match="dimensions"):
        ms.fit(ms.simulate(5, 2), CONFIG, init=selector)


def test_the_script(script, tiny, tmp_path):
    table(120).to_frame().to_csv(tmp_path / "data.csv", index=False)
    options = ["--dims", "length,padding,dtype", "-o", tmp_path / "out", "--config", tiny]
    result = script("train/named_dimensions.py", tmp_path / "data.csv", *options)
    assert "selector     mean" in result.out
    assert ms.load(tmp_path / "out").space == SPACE


@pytest.mark.parametrize(
    "problems",
    [
        [(0,)],
        [(x,) for x in (0, 1, 2, 3, 100, 2**20, 2**31 - 2, 2**31 - 1)],
        [(a, b) for a in "abc" for b in "xyz"],
    ],
    ids=["one problem", "the whole range", "only categories"],
)
def test_unusual_spaces(problems):
    space = ms.Space.of(["first", "second"][: len(problems[0])], problems)
    rows = space.rows(problems)
    speed = np.where(rows[:, :1] > 1, [[1, 2, np.nan]], [[2, 1, 3]])
    benchmarks = ms.Benchmarks(rows, speed, KERNELS, space=space)
    assert efficiency(ms.fit(benchmarks, CONFIG, prior=benchmarks), benchmarks).min() == 1
