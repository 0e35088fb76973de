from dataclasses import replace

import numpy as np
import pytest

import mlp_select as ms
from mlp_select.problems import sampling
from mlp_select.surrogate.targets import targets_for
from mlp_select.surrogate.teacher import BLENDS, fit_teacher, preferred
from mlp_select.training import loop

TABLE = ms.simulate(400, 24)
TRAIN, TEST = TABLE.take(slice(200)), TABLE.take(slice(200, None))


def teacher_of(benchmarks, cu_count=None):
    targets = targets_for(benchmarks, np.arange(len(benchmarks.kernels)))
    options = {"timed": True, "cu_count": cu_count, "trees": 24, "rng": np.random.default_rng(0)}
    return fit_teacher(targets, benchmarks.solutions, **options)


def mean_on_unseen_sizes(teacher):
    picks = teacher.label(TEST.sizes, np.arange(len(TEST.kernels))).argmax(axis=1)
    return TEST.efficiency[np.arange(len(picks)), picks].mean()


def test_shapes_help_and_the_compute_units_are_found():
    teacher = teacher_of(TRAIN)
    nameless = teacher_of(replace(TRAIN, solutions=tuple(f"k{i}" for i in range(24))))
    assert teacher.cu_count == 104
    assert mean_on_unseen_sizes(teacher) > mean_on_unseen_sizes(nameless) + 0.01 > 0.9


def test_a_sparse_table_does_not_flatter_the_kernel_that_was_always_tried():
    tried = np.random.default_rng(0).random(TRAIN.speed.shape) < 0.15
    tried[:, 0] = True
    sparse = replace(TRAIN, speed=np.where(tried, TRAIN.speed, np.nan))
    teacher, truth = teacher_of(sparse, 104), TRAIN.efficiency[:, 0].mean()
    assert sparse.efficiency[:, 0].mean() > truth + 0.1
    assert teacher.targets.efficiency[:, 0].mean() == pytest.approx(truth, abs=0.05)
    assert mean_on_unseen_sizes(teacher) > 0.9


def test_on_pure_noise_it_is_the_best_single_kernel():
    speed = np.exp(np.random.default_rng(0).normal(0, 0.05, (200, 6))) * [1, 1, 1.04, 1, 1, 1]
    teacher = teacher_of(ms.Benchmarks(TRAIN.sizes, speed, TRAIN.solutions[:6]))
    assert (teacher.label(TEST.sizes, np.arange(6)).argmax(axis=1) == 2).mean() > 0.95


@pytest.mark.parametrize(
    ("lead", "error", "chosen"), [(0.005, 0.004, 0), (0.005, 0.001, 4), (0.03, 0.02, 4)]
)
def test_a_lead_over_the_best_single_kernel_must_be_large_or_clear(lead, error, chosen):
    scores = np.full((len(BLENDS), 100), 0.7)
    scores[4] += lead + 10 * error * (-1) ** np.arange(100)
    assert preferred(scores) == BLENDS[chosen]


def test_samples_keep_the_range_and_the_alignment_of_the_measured_sizes():
    sizes = TRAIN.sizes * [64, 1, 1, 1]
    drawn = sampling.near(sizes, np.ones(200), 2000, np.random.default_rng(0))
    assert ((drawn >= sizes.min(axis=0)) & (drawn <= sizes.max(axis=0))).all()
    assert not (drawn[:, 0] % 64).any()
    first, inverse = sampling.distinct(drawn)
    assert np.array_equal(drawn[first], np.unique(drawn, axis=0))
    assert np.array_equal(drawn[first][inverse], drawn)


def test_training_is_cut_short_only_when_the_loss_has_settled():
    assert loop.shortened(8000, [0.1, 0.05, 0.03, 0.02]) == 8000
    assert loop.shortened(8000, [0.1, 0.003, 0.003, 0.003]) == 1200
    assert loop.shortened(8000, [0.1, 0.01, 0.01, 0.01]) == 8000  # perhaps only a pause
    assert loop.shortened(8000, [0.1, *[0.01] * 11]) == 3600
    rates = loop.rate_shares(np.array([399, 1199]), 1200)
    assert rates == pytest.approx([1, 0], abs=0.002)


@pytest.mark.parametrize("refuses", [True, False])
def test_a_limit_on_large_tiles_is_carried_to_a_dimension_that_never_showed_it(refuses):
    sizes = np.array([[m, n, 1, 256] for m in (256, 1024, 4096) for n in range(16, 272, 8)])
    tiles = np.array([(16, 16), (64, 64), (128, 128)])
    kernels = [f"BLOCK_M={m},BLOCK_N={n},BLOCK_K=32" for m, n in tiles]
    too_large = (tiles >= 2 * sizes[:, None, :2]).any(axis=2)
    teacher = teacher_of(
        ms.Benchmarks(sizes, np.where(refuses & too_large, -1, [5, 7, 9]), kernels)
    )
    labels = teacher.label(np.array([[m, 256, 1, 256] for m in (16, 48, 72)]), np.arange(3))
    assert (labels > 0.3).sum(axis=1).tolist() == ([1, 2, 3] if refuses else [3, 3, 3])
