"""Fine-tuning and priors: what another build or GPU may and may not hand on."""

from dataclasses import replace

import numpy as np
import pytest
import stock
from samples import TINY

import mlp_select as ms
from mlp_select.data.packing import unpack_timings

NAMES = ("Cijk_Alik_Bljk_BBS_BH_MT32x32x32_GSU1", "Cijk_Alik_Bljk_BBS_BH_MT256x256x32_GSU1")
QUICK = TINY.replace(steps=1, samples=0, max_macs=3000)


def of_build(revision, indices, values_of_m, names=NAMES):
    return ms.Benchmarks(
        [[m, 256, 1, 256] for m in values_of_m],
        [[90, 30][:: 1 if m < 500 else -1][: len(names)] for m in values_of_m],
        [ms.Kernel(name, index=index) for name, index in zip(names, indices, strict=True)],
        problem=ms.Problem("TN", "bf16", device=ms.Device("gfx942", revision=revision)),
    )


@pytest.mark.parametrize("keep_kernels", [False, True])
@pytest.mark.parametrize(
    ("before", "revision", "indices", "expected", "is_same_build"),
    [
        ("aaaa111", "bbbb222", (77, 88), ("bbbb222", [77, 88]), False),
        ("aaaa111", "bbbb222", (20, 10), ("bbbb222", [20, 10]), False),
        ("aaaa111", "bbbb222", (None, None), ("bbbb222", [None, None]), False),
        ("aaaa111", "", (77, 88), ("", [77, 88]), False),
        ("", "bbbb222", (None, None), ("bbbb222", [None, None]), False),
        ("aaaa111", "aaaa111", (10, 20), ("aaaa111", [10, 20]), True),
        ("aaaa111", "", (None, None), ("aaaa111", [10, 20]), True),
    ],
)
def test_indices_and_timings_stay_within_their_build(
    before, revision, indices, expected, is_same_build, keep_kernels
):
    old = ms.fit(of_build(before, (10, 20), (16, 32, 2048, 4096)), QUICK)
    data = of_build(revision, indices, (16, 64, 1024, 4096))
    new = ms.fit(data, QUICK.replace(keep_kernels=keep_kernels), init=old)
    by_name = {kernel.name: kernel.index for kernel in new.solutions}
    assert (new.device.revision, [by_name[name] for name in NAMES]) == expected
    timings = unpack_timings(new.provenance.packed_timings).benchmarks
    assert (32 in timings.sizes[:, 0]) == is_same_build
    assert [kernel.index for kernel in timings.solutions] == expected[1]


def test_a_kept_kernel_that_the_new_build_did_not_time_loses_its_index():
    old = ms.fit(of_build("aaaa111", (10, 20), (16, 4096)), QUICK)
    data = of_build("bbbb222", (77,), (16, 64), NAMES[:1])
    new = ms.fit(data, QUICK.replace(keep_kernels=True), init=old)
    assert {x.name: x.index for x in new.solutions} == {NAMES[0]: 77, NAMES[1]: None}


@pytest.fixture(scope="module")
def two_gpus():
    """Return a table, and a prior in which each of its nameless kernels differs a little."""
    table = ms.simulate(400, 12)
    table = replace(table, solutions=tuple(f"Cijk_{i}" for i in range(12)))
    factors = np.exp(np.random.default_rng(0).normal(0, 0.03, 12))
    prior = replace(table, speed=np.where(table.speed > 0, 3 * table.speed * factors, table.speed))
    return table, prior.take(slice(12, 300))


def test_a_prior_helps_as_far_as_the_timings_bear_it_out_and_is_not_stored(two_gpus):
    table, prior = two_gpus
    few, unseen = table.take(slice(12)), table.take(slice(300, None))
    winners = replace(prior, speed=np.where(prior.efficiency == 1, 1, np.nan), kind="winners")
    shuffled = replace(prior, speed=np.roll(prior.speed, 5, axis=1))
    config = TINY.replace(max_macs=7000)

    def score(prior):  # With twelve sizes, one seed's score is off by up to 0.03.
        selectors = (ms.fit(few, config.replace(seed=seed), prior=prior) for seed in range(3))
        return np.mean([ms.evaluate(x, unseen, baselines=False).efficiency for x in selectors])

    cold, warm, from_winners, misled = map(score, (None, prior, winners, shuffled))
    assert warm > cold + 0.04
    assert from_winners > cold
    assert misled > cold - 0.02
    provenance = ms.fit(few, config, prior=prior).provenance
    stored = unpack_timings(provenance.packed_timings).benchmarks
    assert len(provenance.sizes) == 12
    assert np.array_equal(stored.speed, few.speed)


def test_a_prior_without_a_kernel_in_common_is_reported(two_gpus, caplog):
    few = two_gpus[0].take(slice(12))
    ms.fit(few, QUICK.replace(samples=100), prior=ms.simulate(10, 3))
    assert "the prior is not used" in caplog.text


@pytest.mark.parametrize(("revision", "is_same"), [("1a2b3c4", True), ("1a2b3c5", False)])
def test_a_shortened_hash_is_the_same_build(tmp_path, revision, is_same):
    logs = [
        stock.bench_log(tmp_path / f"{name}.log", stock.timings([size]), revision=name)
        for name, size in (("1a2b3c4d", (64, 64, 1, 640)), (revision, (512, 64, 1, 640)))
    ]
    notes = " ".join(map(str, ms.read_benchmarks(logs).notes))
    assert ("builds" not in notes) == is_same
