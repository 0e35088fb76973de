"""What is timed next, and what is made of the timings."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import mlp_select as ms
from mlp_select.data.timings.table import cautious_speed, table_of
from mlp_select.data.timings.timing import Timing
from mlp_select.tuning.around import around
from mlp_select.tuning.backends.function import function_runner
from mlp_select.tuning.campaign import Campaign
from mlp_select.tuning.candidates import by_problem, candidates_for
from mlp_select.tuning.check import Compared, Side, noise, slower, unseen_got_slower
from mlp_select.tuning.search import search
from mlp_select.tuning.timings_file import TimingsFile

LAYERS = np.array([[m, n, 1, k] for m, k in ((4096, 4096), (6144, 1024)) for n in (8, 512)])
A, B, C = map(ms.Kernel, "abc")


def campaign_for(sizes, kernels, measure):
    demand, run = np.ones(len(sizes)), function_runner(measure)
    return Campaign(ms.Problem(), tuple(kernels), sizes, demand, run, TimingsFile())


def test_the_search_finds_faster_kernels_than_chance_and_asks_for_no_pair_twice():
    truth = ms.simulate(60, 40)
    rows = {tuple(size): row for row, size in enumerate(truth.sizes.tolist())}

    def measure(size, kernel):
        speed = truth.speed[rows[size], truth.kernels.index(kernel)]
        return np.prod(size, dtype=float) / speed if speed > 0 else None

    search(campaign := campaign_for(truth.sizes, truth.solutions, measure), max_timings=300)
    assert len({x[:2] for x in campaign.timings}) == len(campaign.timings) == 300
    asked = ~np.isnan(campaign.table().benchmarks.speed)
    by_chance = np.random.default_rng(0).permuted(asked, axis=1)
    ours, theirs = (
        (truth.efficiency * x).max(axis=1)[asked.any(axis=1)] for x in (asked, by_chance)
    )
    assert 1 - ours.mean() < (1 - theirs.mean()) / 2


def test_the_search_keeps_to_the_leading_shard_and_ends_when_nothing_is_gained():
    sizes = np.array([[m, 64, 1, 64] for m in range(1, 301)])
    kernels = [ms.Kernel(f"{shard}{i}") for shard in "ab" for i in range(4)]
    campaign = campaign_for(sizes, kernels, lambda size, name: {"a": 1.001, "b": 1}[name[0]])
    search(
        campaign := replace(campaign, shards={x.name: x.name[0] for x in kernels}), max_timings=2000
    )
    assert len(campaign.timings) < 1500
    assert {x.kernel.name[0] for x in campaign.timings[-100:]} == {"b"}


def test_few_timings_go_to_fewer_kernels_if_those_can_fail(monkeypatch):
    sizes = np.array([[m, 64, 1, 64] for m in range(1, 101)])
    kernels = [ms.Kernel(str(i)) for i in range(100)]

    def measure(size, name):
        return None if size[0] % 3 == int(name) % 5 else 1 + int(name) / 1000

    def tried_at_the_end():
        search(campaign := campaign_for(sizes, kernels, measure), max_timings=160)
        return len({x.kernel for x in campaign.timings[-60:]})

    narrowed = tried_at_the_end()
    monkeypatch.setattr("mlp_select.tuning.search._LEADERS_BONUS", 0)
    assert narrowed < 0.8 * tried_at_the_end()


def test_only_the_token_count_varies_and_unseen_sizes_are_no_candidates():
    workload = ms.Workload(LAYERS, np.array([1.0, 1, 1, 50]), (ms.Problem("TN", "bf16"),) * 4)
    sizes, demand, unseen, dimension = candidates_for(*by_problem(workload))
    assert (dimension, sizes[0].tolist(), demand.argmax()) == ("N", [6144, 512, 1, 1024], 0)
    both = np.concatenate([sizes, unseen])
    assert len(np.unique(both, axis=0)) == len(both) > 200
    assert {(m, batch, k) for m, _, batch, k in both.tolist()} == {(4096, 1, 4096), (6144, 1, 1024)}
    assert both[:, 1].min() < 8 < 512 < both[:, 1].max() <= 1024


def test_in_attention_both_token_dimensions_move_together():
    sizes = around(np.array([[200, 200, 32, 64]]), np.ones(1), "N", 20, np.random.default_rng(0))
    assert Counter(m == n != 200 for m, n, _, _ in sizes.tolist()) == {True: 20}


def table(*timings):
    records = [
        Timing(tuple(LAYERS[row].tolist()), kernel, stage, *(("ok", x) if x else ("crashed",)))
        for row, kernel, stage, x in timings
    ]
    return table_of(records, LAYERS, np.ones(4), (A, B, C), ms.Problem())


def test_a_confirmed_time_corrects_that_kernel_at_other_sizes_too():
    searched = [(row, x, "search", y) for row in (0, 1) for x, y in ((A, 1), (B, 1.5), (C, 3))]
    confirmed = [(0, x, "confirm", y) for x, y in ((A, 2), (B, 1.5), (C, 3))]
    efficiency = table(*searched, *confirmed).benchmarks.efficiency
    np.testing.assert_allclose(efficiency[:2], [[0.75, 1, 0.5]] * 2, rtol=1e-5)


@pytest.mark.parametrize(("seconds", "winner"), [(0.95, 0), (0.5, 1)])
def test_an_unconfirmed_kernel_needs_a_clear_lead(seconds, winner):
    speed = cautious_speed(table((0, A, "confirm", 1), (0, B, "search", seconds)))
    assert np.nanargmax(speed[0]) == winner


def test_a_crash_is_the_kernels_fault_only_where_another_ran():
    found = table((0, A, "search", 1), (0, B, "search", None), (1, C, "search", None))
    assert (found.benchmarks.kernels, found.fatal.tolist()) == (("a", "c"), [0, 1, 0, 0])


def compared(after, *, calls=1, kernel=B, spread=0.0):
    repeats = np.array([1 - spread, 1, 1 + spread])
    sides = Side(A, tuple(repeats)), Side(kernel, tuple(after * repeats) if after else ())
    return Compared((1, 1, 1, 1), calls, *sides)


@pytest.mark.parametrize(
    ("row", "is_slower"),
    [
        (compared(1.05), True),
        (compared(1.05, spread=0.1), False),
        (compared(1.005), False),
        (compared(1.5, kernel=A), False),
        (compared(None), True),
    ],
)
def test_slower_means_another_kernel_and_beyond_the_noise(row, is_slower):
    assert bool(slower([row], noise([row]))) == is_slower


@pytest.mark.parametrize(
    ("times", "fails"),
    [([0.7, 0.7, 1.2], False), ([0.7, 0.7, 2], True), ([0.1, 0.1, None], True), ([1, 1], False)],
)
def test_one_bad_unseen_size_outweighs_small_gains(times, fails):
    assert unseen_got_slower([compared(x, calls=0) for x in times], 0.01) == fails
