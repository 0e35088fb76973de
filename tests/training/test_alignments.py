"""An alignment that the table shows binds every pick, also past Tensile's clamp."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import samples

import mlp_select as ms

CONFIG = ms.Config(steps=400, samples=5000, trees=12)
LENGTHS = np.array([1000, 1001, 1004, 16384, 16385, 32000, 50257, 50260, 128256, 2**30 + 1])
PROBES = np.array([[m, 512, 1, 1024] for m in LENGTHS])
EXPECTED = ["general" if m % 8 else "aligned" for m in LENGTHS]


def table(most_octave=17):
    rng = np.random.default_rng(0)
    m = (2 ** rng.uniform(6, most_octave, 300)).astype(int) // 8 * 8 + (np.arange(300) % 20 == 0)
    sizes = [[x, 64 + 8 * i, 1, 1024] for i, x in enumerate(m)]
    speed = np.column_stack([np.where(m % 8, -1, 100), np.full(300, 50), np.full(300, 40)])
    return ms.Benchmarks(sizes, speed, ["aligned", "general", "other"])


@pytest.fixture(scope="module")
def selector():
    return ms.fit(table(), CONFIG)


def test_every_way_to_pick_takes_the_fast_kernel_just_where_it_runs(selector, tmp_path):
    ms.save(selector, tmp_path / "s")
    loaded = ms.load(tmp_path / "s")
    assert loaded.alignments == (("aligned", "m", 8),)
    assert [loaded.select(m, 512, 1024) for m in LENGTHS.tolist()] == EXPECTED
    assert loaded.name(jax.jit(loaded.pick)(PROBES)) == loaded.name(loaded.pick(PROBES)) == EXPECTED
    assert "aligned" not in loaded.ranking(50257, 512, 1024)
    assert loaded.kernels.index("aligned") not in loaded.top_k([50257, 512, 1, 1024], 3)


@pytest.mark.parametrize("most_octave", [12, 17])
def test_tensiles_network_avoids_the_kernel_past_the_clamp(most_octave, tmp_path):
    selector = ms.fit(table(most_octave), CONFIG)
    ms.export(selector, tmp_path / "library.yaml", to="library")
    plain, fast = ms.load(tmp_path / "library.yaml"), selector.kernels.index("aligned")
    assert plain.pick([[m, 512, 1, 1024] for m in (1000, 1001)]).tolist() == [fast, 0]
    sizes = np.random.default_rng(0).integers((2048, 1, 1, 1), 30_000, (5000, 4)) * (8, 1, 1, 1)
    assert fast not in plain.pick(sizes) and selector.select(128_256, 512, 1024) == "aligned"
    assert selector.network.macs <= 12_000


def test_fine_tuning_keeps_an_alignment_until_a_timing_refutes_it(selector):
    whole, config = table(), CONFIG.replace(steps=20, samples=500)
    aligned = whole.take(whole.sizes[:, 0] % 8 == 0)
    tuned = ms.fit(aligned, config, init=selector)
    assert (tuned.alignments, tuned.network.widths) == (
        selector.alignments,
        selector.network.widths,
    )
    mended = replace(whole, speed=np.where(whole.speed < 0, 100, whole.speed))
    assert ms.fit(mended, config, init=selector).alignments == ()


def learnt(lengths, fails):
    space, lengths = ms.Space.of(["n"], [(1,)]), np.array(lengths)
    speed = np.column_stack([np.where(fails(lengths), -1, 2), np.ones(len(lengths))])
    table = ms.Benchmarks(lengths[:, None], speed, ["fast", "safe"], space=space)
    return [x.multiple for x in ms.fit(table, samples.TINY.replace(samples=0, steps=1)).alignments]


def test_only_failures_that_follow_an_alignment_teach_one():
    steps, rng = np.arange(16, 3200, 16), np.random.default_rng(0)
    assert learnt(steps, lambda n: n % 48 > 0) == [48]
    assert learnt([*range(256, 9000, 256), 1001, 3001], lambda n: n % 2 > 0) == [16]
    assert learnt(2 ** np.arange(20), lambda n: n < 128) == []  # It needs a least size instead.
    assert learnt([*steps, 1001], lambda n: (rng.random(len(n)) < 0.5) | (n == 1001)) == []
    assert learnt(steps, lambda n: n < 0) == []
