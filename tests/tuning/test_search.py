"""Which sizes and kernels the search times."""

import threading
from collections import Counter
from dataclasses import replace

import numpy as np
from simulated_tuning import campaign_of

import mlp_select as ms
from mlp_select.data.timings import Timing
from mlp_select.surrogate.targets import targets_for
from mlp_select.surrogate.transfer import fit_prior
from mlp_select.tuning.campaign import Budget
from mlp_select.tuning.candidates import around, by_problem, candidates_for
from mlp_select.tuning.policy import Batch
from mlp_select.tuning.search import search

TRUTH = ms.simulate(60, 40)
ROW_OF = {tuple(size): row for row, size in enumerate(TRUTH.sizes.tolist())}


def simulated(size, name):
    speed = TRUTH.speed[ROW_OF[size], TRUTH.kernels.index(name)]
    return 2e-9 * np.prod(size, dtype=float) / speed if speed > 0 else None


def campaign_for(sizes, kernels, measure, **options):
    def run(pairs, stage):
        for size, kernel in pairs:
            seconds = measure(size, kernel.name)
            yield Timing(size, kernel, stage, "ok" if seconds else "cannot_run", seconds)

    kernels = tuple(ms.Kernel(x) if isinstance(x, str) else x for x in kernels)
    return campaign_of(sizes, kernels, run, **options)


def lost_speed(asked):
    """Return how far the best of the simulated pairs `asked` is behind the best of all."""
    return 1 - (TRUTH.efficiency * asked).max(axis=1)[asked.any(axis=1)].mean()


def asked_by(campaign):
    return ~np.isnan(campaign.table().benchmarks.speed)


def test_it_finds_faster_kernels_than_chance_and_asks_for_no_pair_twice():
    search(campaign := campaign_for(TRUTH.sizes, TRUTH.solutions, simulated), Budget(timings=200))
    search(campaign, Budget(timings=300))
    assert len({x[:2] for x in campaign.timings}) == len(campaign.timings) == 300
    asked = asked_by(campaign)
    assert lost_speed(asked) < lost_speed(np.random.default_rng(0).permuted(asked, axis=1)) / 3


def test_a_prior_finds_the_winners_sooner():
    cold = campaign_for(TRUTH.sizes, TRUTH.solutions, simulated)
    warm = campaign_for(TRUTH.sizes, TRUTH.solutions, simulated, prior=TRUTH)
    for campaign in (cold, warm):
        search(campaign, Budget(timings=64))
    assert lost_speed(asked_by(warm)) < min(0.02, lost_speed(asked_by(cold)) / 3)


def test_several_gpus_get_larger_batches_that_are_planned_while_they_work(monkeypatch):
    planned, batches, choose = threading.Semaphore(0), [], ms.Tuner.ask_batch

    def announced(*arguments, **options):
        planned.release()
        return choose(*arguments, **options)

    def run(pairs, stage):
        batches.append(pairs)
        if len(batches) == 1:
            assert planned.acquire() and planned.acquire(timeout=60)
        yield from campaign.timer.run(pairs, stage)

    monkeypatch.setattr(ms.Tuner, "ask_batch", announced)
    campaign = campaign_for(TRUTH.sizes, TRUTH.solutions, simulated)
    search(
        replace(campaign, timer=campaign.timer._replace(run=run)), Budget(timings=1100), workers=4
    )
    assert len({x[:2] for x in campaign.timings}) == len(campaign.timings) > 500
    for batch in batches[:3]:
        assert len(batch) == 128
        assert max(Counter(x.size for x in batch).values()) <= len(batch) / 4


def test_it_keeps_to_the_leading_group_and_ends_when_nothing_is_gained():
    sizes = [[m, 64, 1, 64] for m in range(1, 301)]
    groups = {f"{group}{i}": group for group in "ab" for i in range(4)}
    seconds = {"a": 1.001, "b": 1}
    campaign = campaign_for(sizes, groups, lambda size, name: seconds[name[0]], shards=groups)
    search(campaign, Budget(timings=2000))
    assert len(campaign.timings) < 1500
    assert {x.kernel.name[0] for x in campaign.timings[-100:]} == {"b"}


def test_a_winner_is_tried_at_the_next_token_counts_however_slow_it_is_elsewhere():
    sizes = [[7168, n, 1, 8192] for n in range(8, 264, 8)]

    def measure(size, name):
        return {"odd": 79e-6 if size[1] >= 200 else 900e-6, "usual": 125e-6}.get(name, 200e-6)

    campaign = campaign_for(sizes, ["usual", "odd", *"abcdefgh"], measure, called=len(sizes))
    odd = ms.Kernel("odd")
    for size in map(tuple, (*sizes[:24], sizes[27])):
        campaign.file.append(ms.Problem(), Timing(size, odd, "search", "ok", measure(size, "odd")))
    search(campaign, Budget(timings=220))
    table = campaign.benchmarks()
    assert [table.kernels[x] for x in table.winners] == ["usual"] * 24 + ["odd"] * 8


def test_it_searches_named_dimensions():
    problems = [(n, dtype) for n in (0, 16, 100, 512, 4096) for dtype in ("fp8", "fp16")]
    space = ms.Space.of(["n", "dtype"], problems)

    def measure(size, name):
        return 1 + abs(int(name[2:]) - {"fp8": 2, "fp16": 7}[space.decode(size)[1]]) / 4

    kernels = [f"B={i}" for i in range(1, 13)]
    search(
        campaign := campaign_for(space.rows(problems), kernels, measure, space=space),
        Budget(timings=70),
    )
    table = campaign.benchmarks()
    assert [table.kernels[x] for x in table.winners] == ["B=2", "B=7"] * 5


def test_only_the_token_count_varies_and_unseen_sizes_are_no_candidates():
    layers = np.array([[m, n, 1, k] for m, k in ((4096, 4096), (6144, 1024)) for n in (8, 512)])
    workload = ms.Workload(layers, np.array([1.0, 1, 1, 50]), (ms.Problem("TN", "bf16"),) * 4)
    found = candidates_for(*by_problem(workload))
    assert (found.dimension, found.demand.argmax()) == ("N", 0)
    assert found.sizes[0].tolist() == [6144, 512, 1, 1024]
    both = np.concatenate([found.sizes, found.unseen])
    assert len(np.unique(both, axis=0)) == len(both) > 200
    assert {(m, batch, k) for m, _, batch, k in both.tolist()} == {(4096, 1, 4096), (6144, 1, 1024)}
    assert both[:, 1].min() < 8 < 512 < both[:, 1].max() <= 1024


def test_in_attention_both_token_dimensions_move_together():
    sizes = around(np.array([[200, 200, 32, 64]]), np.ones(1), "N", 20, np.random.default_rng(0))
    assert Counter(m == n != 200 for m, n, _, _ in sizes.tolist()) == {True: 20}


def test_few_timings_go_to_fewer_kernels_if_those_can_fail(monkeypatch):
    sizes = [[m, 64, 1, 64] for m in range(1, 101)]

    def measure(size, name):
        return None if size[0] % 3 == int(name) % 5 else 1 + int(name) / 500

    def tried_at_the_end():
        search(campaign := campaign_for(sizes, map(str, range(100)), measure), Budget(timings=120))
        return len({x.kernel for x in campaign.timings[-60:]})

    narrowed = tried_at_the_end()
    monkeypatch.setattr("mlp_select.tuning.search._OPEN_SHARE", 1)
    assert narrowed < 0.8 * tried_at_the_end()


def test_a_prior_that_the_winners_refute_is_dropped(caplog):
    shuffled = replace(TRUTH, speed=np.random.default_rng(0).permutation(TRUTH.speed, axis=1))

    def is_kept(prior, table):
        tuner = ms.Tuner(TRUTH.solutions, prior=prior)
        tuner.ask_batch(table, Batch(1, [], 1, np.isnan(table.speed)), np.random.default_rng(0))
        return tuner.has_prior

    assert is_kept(TRUTH, TRUTH) and is_kept(shuffled, TRUTH.take(slice(3)))
    assert not is_kept(shuffled, TRUTH)
    here, rng = targets_for(TRUTH, np.arange(40)), np.random.default_rng(0)
    assert fit_prior(shuffled, TRUTH.solutions, TRUTH.space, 3, rng, here) is None
    assert "the prior is not used" in caplog.text
