"""The statistics of the check, and the choice of the rival, on made-up timings."""

import math
import random

import numpy as np
import pytest
from simulated_tuning import campaign_of

import mlp_select as ms
from mlp_select.data.timings import Timing
from mlp_select.tuning.campaign import Budget
from mlp_select.tuning.finalists import best_single_kernel
from mlp_select.tuning.job.final_check import loses, margin, network_loses
from mlp_select.tuning.job.report import verdict
from mlp_select.tuning.paired import Compared, Side, time_rounds, total
from mlp_select.tuning.search import search
from mlp_select.tuning.verify import verify_winners

A, B = ms.Kernel("a"), ms.Kernel("b")


def measured(speedup, disturb, *, sizes=5, rounds=8, block=16, seed=0):
    """Return the total when the n-th timing, in the i-th process, takes `disturb(n, i)` longer."""
    counts = [0, 0]

    def time(problem, pairs, stage):
        counts[1] += 1
        for size, kernel in pairs:
            counts[0] += 1
            seconds = size[0] / (speedup if stage == "after" else 1) * disturb(*counts)
            yield Timing(size, kernel, stage, "ok", seconds)

    rows = [Compared(ms.Problem(), (i + 1,), before=Side(A), after=Side(B)) for i in range(sizes)]
    return total(time_rounds(rows, rounds, time, block, random.Random(seed)))


@pytest.mark.parametrize("factor", [1.3, 1 / 1.3])
@pytest.mark.parametrize("block", [2, 16])
def test_equal_kernels_stay_equal_whenever_the_gpu_changes_speed(factor, block):
    for moment in range(60):
        whole = measured(1, lambda n, _, moment=moment: factor if n > moment else 1, block=block)
        assert whole.speedup == pytest.approx(1, abs=0.001)


@pytest.mark.parametrize("period", range(2, 9))
def test_the_interval_covers_under_any_periodic_disturbance(period):
    proofs = 0
    for seed in range(200):
        slow = [1.3 if (i + seed) % period < period / 2 else 1 for i in range(17)]
        low, high = measured(1, lambda _, i, slow=slow: slow[i], sizes=1, seed=seed).interval
        proofs += not low <= 1 <= high
    assert proofs <= 10


def test_a_steady_drift_cancels():
    assert measured(1, lambda n, _: 1 + n / 200).speedup == pytest.approx(1, abs=0.03)


def test_the_interval_covers_under_noise_that_whole_processes_share():
    covered = 0
    for seed in range(200):
        rng = random.Random(seed)
        levels = [rng.lognormvariate(0, 0.05) for _ in range(17)]
        low, high = measured(1.2, lambda _, i, x=levels: x[i], sizes=1, seed=seed).interval
        covered += low <= 1.2 <= high
    assert 188 <= covered < 200


def compared(after, *, kernel=B, spread=0.0):
    noise = np.array([1 - spread, 1, 1 + spread])
    seconds = tuple(after * noise) if after else (math.nan,) * 3
    return Compared(
        ms.Problem(), (1,), before=Side(A, A, (1, 1, 1)), after=Side(B, kernel, seconds)
    )


@pytest.mark.parametrize(
    ("row", "is_loss"),
    [
        (compared(1.02), True),
        (compared(1.02, spread=0.04), False),
        (compared(1.05, spread=0.04), True),
        (compared(1.005), False),
        (compared(1.5, kernel=A), False),
        (compared(None), True),
    ],
)
def test_a_loss_means_another_kernel_and_more_than_the_noise(row, is_loss):
    assert loses(row, margin([row])) == is_loss


@pytest.mark.parametrize(
    ("times", "fails"),
    [([0.7, 0.7, 1.2], False), ([0.7, 0.7, 2], True), ([0.1, 0.1, None], True), ([1, 1], False)],
)
def test_one_bad_unseen_size_outweighs_small_gains(times, fails):
    assert network_loses(list(map(compared, times)), 0.01) == fails


def campaign_over(seconds, factor=lambda stage: 1):
    """`seconds` is `[sizes, kernels]`, with NaN where a kernel cannot run."""
    kernels = tuple(ms.Kernel(f"k{i}") for i in range(seconds.shape[1]))

    def run(pairs, stage):
        for size, kernel in pairs:
            time = seconds[size[0] - 1, int(kernel.name[1:])] * factor(stage)
            yield Timing(size, kernel, stage, *(("ok", time) if time > 0 else ("cannot_run",)))

    sizes = np.array([[i + 1, 64, 1, 64] for i in range(len(seconds))])
    return campaign_of(sizes, kernels, run, called=len(sizes))


@pytest.mark.parametrize("seed", range(10))
def test_the_rival_takes_the_least_total_time_though_the_gpu_slows_down(seed):
    rng = np.random.default_rng(seed)
    seconds = 10 ** rng.uniform(-5, -3, (12, 1)) * rng.uniform(1, 2, (12, 10))
    seconds[rng.random(seconds.shape) < 0.03] = np.nan
    calls, count, moment = rng.integers(1, 50, 12), iter(range(10**6)), rng.integers(150)
    campaign = campaign_over(seconds, lambda _: 1.3 if next(count) > moment else 1)
    campaign.time(
        [
            (x, y)
            for x in map(tuple, campaign.candidates.sizes.tolist())
            for y in campaign.timer.kernels[:3]
        ],
        "search",
    )
    rival = best_single_kernel(campaign, calls, Budget())
    assert campaign.timer.kernels.index(rival) == np.nanargmin(calls @ seconds)


@pytest.mark.parametrize("size", [[4096, 4096, 1, 4096], [256, 128, 1, 1024]])
def test_a_result_check_that_fails_for_all_bans_no_kernel_but_passes_none(size):
    kernels = tuple(ms.Kernel(f"k{i}", index=i) for i in range(1, 5))

    def run(pairs, stage):
        for own, kernel in pairs:
            kernel = kernel or kernels[-1]
            status = ("wrong",) if stage == "verify" else ("ok", kernel.index * 1e-5)
            yield Timing(own, kernel, stage, *status)

    campaign = campaign_of([size], kernels, run, called=1, has_stock=True)
    search(campaign, Budget(timings=8))
    assert not len(verify_winners(campaign).sizes)
    assert "verify" in {x.stage for x in campaign.timings}
    assert len(campaign.table().benchmarks.kernels) == 4


@pytest.mark.parametrize(
    ("speedup", "interval", "worst", "advice"),
    [
        (1.2, [1.18, 1.22], 1, "Ship it:"),
        (1.2, [1.18, 1.22], 0.6, "Ship it with care"),
        (1.2, [1.18, 1.22], 0.4, "Do not ship it as it is"),
        (1.2, [0.9, 1.4], 1, "Time it again"),
        (1.02, [0.99, 1.03], 1, "There is no reason"),
        (0.9, [0.88, 0.92], 0.8, "Do not ship it"),
    ],
)
def test_the_verdict_claims_a_gain_only_if_the_interval_does(speedup, interval, worst, advice):
    timed = {"speedup": speedup, "interval": interval, "worst": worst}
    result = {
        "timed": timed,
        "unseen": None,
        "baseline": "stock",
        "line": "export ...",
        "problems": [{"tuned": True, "sizes": [], "faulty_picks": 0}],
    }
    assert verdict(result).startswith(advice)
