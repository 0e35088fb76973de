import itertools
from dataclasses import replace

import numpy as np
import pytest
from samples import TINY

import mlp_select as ms
from mlp_select.data.packing import unpack_timings
from mlp_select.training.distillation import TrainingSet
from mlp_select.training.size_ranges import MOST_BOXES, choose_boxes

NAMES = ("Cijk_near", "Cijk_far")
SIZES = np.array([[m, n, 1, 64] for m in range(4096, 131_072, 4096) for n in (64, 128, 256, 512)])
TABLE = ms.Benchmarks(SIZES, np.where(SIZES[:, :1] < 60_000, [9, 5], [5, 9]), NAMES)


@pytest.fixture(scope="module")
def trained():
    return ms.train(TABLE, TINY)


def test_ranges_tell_apart_what_the_clamp_makes_equal(trained, tmp_path):
    trained.save(tmp_path / "s")
    ranged, plain = ms.load(tmp_path / "s"), ms.load(tmp_path / "s").replace(ranges=None)
    assert [ranged.select(m, 128, 64) for m in (28_672, 128_256)] == list(NAMES)
    assert plain.select(28_672, 128, 64) == plain.select(128_256, 128, 64)
    assert trained.to_dict(tmp_path)["ranges"] == len(ranged.ranges.boxes)


def test_scores_say_which_is_which(trained):
    for evaluation in (trained.held_out, trained.measured):
        assert evaluation.scores["selector"].mean > 0.95 > evaluation.scores["without_ranges"].mean
    assert trained.measured.scores["without_ranges"].mean <= trained.ceiling + 1e-6
    assert "hold the network without them" in ms.render_report(trained.selector, trained.held_out)


def test_held_out_sizes_score_the_ranges_but_do_not_choose_them(trained, monkeypatch):
    monkeypatch.setattr("mlp_select.training.train.fit", lambda *_, **__: trained.selector)
    result = ms.train(replace(TABLE, speed=TABLE.speed[:, ::-1]))
    scores = ms.evaluate(result.selector, result.held_out.benchmarks).efficiency
    assert result.selector.ranges is not None
    assert scores.mean() < result.held_out.scores["without_ranges"].mean
    assert np.array_equal(result.held_out.efficiency, scores)
    _, stored = unpack_timings(result.selector.provenance.packed_timings)
    assert np.nanmean(stored) == pytest.approx(scores.mean(), abs=1e-3)


def test_boxes_are_few_disjoint_and_only_where_they_gain():
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 200_000, (4000, 4)) * [1, 1, 0, 0] + [0, 0, 1, 64]
    winners = (sizes[:, 0] // 25_000 + sizes[:, 1] // 25_000) % 16
    rows = TrainingSet(sizes, np.eye(16, dtype="f")[winners], np.full(4000, 1 / 4000))
    boxes = choose_boxes(rows, rng, cover_all=False)
    assert MOST_BOXES // 2 < len(boxes) <= MOST_BOXES
    assert not any(a.intersection(b) for a, b in itertools.combinations(boxes, 2))
    assert (
        choose_boxes(rows._replace(efficiency=np.eye(16, dtype="f")[0 * winners]), rng, False) == ()
    )


@pytest.mark.parametrize("dimension", [0, 1, 3])
def test_past_the_clamp_no_kernel_is_picked_that_needs_an_aligned_size(dimension):
    small = [*range(1024, 16_000, 1024), *range(1001, 16_000, 1024)]
    lengths = np.repeat([*small, *range(20_480, 131_072, 4096)], 4)
    sizes = np.tile([[x, x, 1, x] for x in (64, 128, 256, 512)], (len(lengths) // 4, 1))
    sizes[:, dimension] = lengths
    speed = np.where(lengths[:, None] % 8, [10, -1], [10, 11])
    selector = ms.fit(ms.Benchmarks(sizes, speed, ("general", "aligned")), TINY.replace(steps=600))
    asked = np.tile([128, 128, 1, 128], (4, 1))
    asked[:, dimension] = [4096, 4097, 30_001, 100_001]
    for x in (selector, selector.replace(ranges=None)):
        assert [x.name(i) for i in x.pick(asked)] == ["aligned", *["general"] * 3]
