"""A prior's waves move to the GPU that the new timings come from."""

import numpy as np
import pytest

import mlp_select as ms
from mlp_select.surrogate.targets import targets_for
from mlp_select.surrogate.transfer import fit_prior

TILES = np.array([(64, 64), (64, 128), (128, 128), (128, 256), (256, 256)])
NAMES = [f"gemm_MT{m}x{n}x32" for m, n in TILES]


def table(cu_count, rows, seed):
    """Time is the number of waves, times what one tile takes."""
    rng = np.random.default_rng(seed)
    sizes = np.unique(64 * rng.integers([4, 4, 1, 8], [64, 64, 2, 64], (rows, 4)), axis=0)
    sizes[:, 2] = 1
    m, n, _, k = sizes.T[..., None]
    waves = np.ceil(np.ceil(m / TILES[:, 0]) * np.ceil(n / TILES[:, 1]) / cu_count)
    seconds = waves * k * (TILES.prod(axis=1) + 60 * TILES.sum(axis=1)) * 1e-12 + 2e-6
    speed = 2e-9 * m * n * k / seconds * rng.lognormal(0, 0.01, seconds.shape)
    return ms.Benchmarks(sizes, speed, NAMES)


@pytest.fixture(scope="module")
def prior():
    old = table(80, 150, seed=0)
    return fit_prior(old, old.solutions, old.space, 4, np.random.default_rng(0))


def test_a_few_timings_reveal_the_count_and_mend_the_priors_picks(prior):
    few, unseen = table(120, 25, seed=1), table(120, 200, seed=2)
    moved = prior.shifted_to(targets_for(few, np.arange(5)), np.random.default_rng(0))

    def lost_speed(teacher):
        picks = teacher.slowdown(unseen.sizes, np.arange(5)[None]).argmin(axis=1)
        return 1 - unseen.efficiency[np.arange(len(picks)), picks].mean()

    assert moved.cu_count == 120
    assert lost_speed(moved) < lost_speed(prior) / 2


def test_timings_without_waves_leave_the_prior_as_it_is(prior):
    sizes = table(120, 25, seed=1).sizes
    noise = ms.Benchmarks(sizes, np.random.default_rng(0).lognormal(9, 0.1, (25, 5)), NAMES)
    kept = prior.shifted_to(targets_for(noise, np.arange(5)), np.random.default_rng(0))
    assert (kept.cu_count, kept.teacher.cu_count) == (None, 80)
