"""What is held out, and what a score says where picks were not timed."""

import json
from dataclasses import replace

import numpy as np
import pytest
import samples

import mlp_select as ms
from mlp_select.evaluation.folds import folds_of
from mlp_select.evaluation.verdict import verdict
from mlp_select.rocm.mlp_classification import decode_node

QUICK = samples.TINY.replace(samples=0, steps=1)
SIZES = np.array([[64 << i, 64 << j, 1, 64 << k] for i, j, k in np.ndindex(5, 5, 4)])


def flat(sizes, **options):
    return ms.Benchmarks(sizes, np.ones((len(sizes), 2)), ["a", "b"], **options)


def fold_by_problem(table, seed=0):
    folds = folds_of(table, 5, seed)
    return {table.space.decode(x): i for i, rows in enumerate(folds) for x in table.sizes[rows]}


def always(name):
    return decode_node(samples.constant_node([1], [0])).replace(solutions=(ms.Kernel(name),))


@pytest.mark.parametrize("step", [(1, 0, 0, 0), (0, 0, 1, 0), (0, 2, 0, 2)])
def test_near_duplicates_stay_on_one_side(step):
    table = flat(np.concatenate([SIZES + i * np.array(step) for i in range(5)]))
    held = set(map(tuple, ms.train(table, QUICK).held_out.benchmarks.sizes.tolist()))
    is_held = np.reshape([tuple(x) in held for x in table.sizes.tolist()], (5, -1))
    assert (is_held == is_held[0]).all() and 10 < is_held[0].sum() < 30


def test_a_few_clusters_are_cross_validated_and_count_as_few():
    table = flat(np.concatenate([SIZES[:20] + np.array([i, 0, 0, 0]) for i in range(8)]))
    held_out = ms.train(table, QUICK).held_out
    few = ms.evaluate(always("a"), flat(SIZES[:20])).scores["selector"]
    assert held_out.method == "5-fold cross-validation"
    low = held_out.scores["selector"].intervals["mean"][0]
    assert low == pytest.approx(few.intervals["mean"][0])


def test_a_sweep_is_not_held_out_whole():
    sizes = [[m, 64, 1, 64] for m in range(1, 2000)]
    assert min(map(len, folds_of(flat(sizes), 5, 0))) > 20


def test_a_problem_keeps_its_fold_when_rows_or_categories_are_added():
    small, grown = (fold_by_problem(flat(x)) for x in (SIZES[::2], SIZES[::-1]))
    assert small.items() <= grown.items() and grown != fold_by_problem(flat(SIZES), seed=1)

    def named(dtypes):
        problems = [(2**i, dtype) for i in range(4, 30) for dtype in dtypes]
        space = ms.Space.of(["n", "dtype"], problems)
        return fold_by_problem(flat(space.encode(problems), space=space))

    assert named(["fp16", "fp32"]).items() <= named(["bf16", "fp16", "fp32"]).items()


@pytest.mark.parametrize("rows", [2, 3, 7])
def test_even_one_cluster_has_two_folds(rows):
    assert len(folds_of(flat([[512 + i, 8, 1, 8] for i in range(rows)]), 5, 0)) >= 2


def test_vllms_files_are_held_out_whole_and_copying_one_is_a_rival(tmp_path):
    for experts, size in np.ndindex(4, 3):
        entries = {4**i: {"BLOCK_SIZE_M": 16 << i} for i in range(5)}
        name = f"E={8 << experts},N={256 << size},device_name=X.json"
        (tmp_path / name).write_text(json.dumps(entries))
    table = ms.read_benchmarks(tmp_path)
    assert len({(x[:2], fold) for x, fold in fold_by_problem(table).items()}) == 12
    trained = ms.train(table, QUICK)
    assert "100.0% for the nearest neighbour" in verdict(trained.selector, trained.held_out)


def sparse(first, second):
    speed = np.column_stack([np.resize(first, 100), np.resize(second, 100), np.full(100, 1)])
    return ms.Benchmarks(SIZES, speed, ["a", "b", "c"])


def test_an_untimed_pick_is_unknown():
    evaluation = ms.evaluate(always("a"), sparse([8, 8, -1, np.nan], 10))
    score = evaluation.scores["selector"]
    assert (score.mean, score.untried, score.cannot_run) == (pytest.approx(1.6 / 3), 25, 25)
    assert score.bounds == pytest.approx((0.4, 0.65)) and score.worst == 0
    low, high = score.intervals["mean"]
    assert 0.3 < low < 0.4 and 0.65 < high < 0.75
    assert evaluation.to_dict()["scores"]["selector"]["bounds"] == list(score.bounds)
    assert "0.400 to 0.650" in ms.render_report(always("a"), evaluation)


@pytest.mark.parametrize(
    ("ours", "stock", "start"),
    [
        ([10, np.nan], 9.9, "No verdict, since too many picks were not timed"),
        ([np.nan], 5, "No verdict, since too many picks were not timed"),
        ([10] * 9 + [np.nan], 5, "Deploy only after timing the picks that are untried"),
        ([2] * 9 + [np.nan], 9, "Do not deploy"),
        ([10] * 99 + [np.nan], 5, "Deploy: on 100 sizes the picks reach 99.0% to 100.0%"),
    ],
)
def test_the_verdict_holds_whatever_the_gaps_hide(ours, stock, start):
    table = replace(sparse(ours, 10), baseline=np.full(100, stock))
    assert verdict(always("a"), ms.evaluate(always("a"), table)).startswith(start)


def test_a_rival_is_not_beaten_by_its_gaps():
    """The kernel `b` is as fast as ours wherever it was timed."""
    selector, table = always("a"), sparse(10, [10, np.nan, np.nan])
    evaluation = ms.evaluate(selector, table, baselines=False)
    rival = ms.evaluate(always("b"), table, baselines=False).outcomes["selector"]
    evaluation = replace(evaluation, outcomes={**evaluation.outcomes, "best_single": rival})
    assert evaluation.lead_over("best_single") == (0, 0)
    said = verdict(selector, evaluation)
    assert said.startswith("No verdict") and "34.0% to 100.0% for the best single kernel" in said


def test_the_interval_allows_for_rare_bad_picks_that_a_sample_lacks():
    rng, inside = np.random.default_rng(0), 0
    for _ in range(20):
        speed = np.column_stack([np.where(rng.random(40) < 0.04, -1, 10), np.full(40, 5)])
        table = ms.Benchmarks(SIZES[:40], speed, ["a", "b"])
        score = ms.evaluate(always("a"), table, baselines=False).scores["selector"]
        inside += score.intervals["mean"][0] <= 0.96 <= score.intervals["mean"][1]
    assert inside >= 19
