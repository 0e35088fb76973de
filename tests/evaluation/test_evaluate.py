import re
from dataclasses import replace

import numpy as np
import pytest
import samples
from samples import NAMES, SOLUTIONS, constant_node

import mlp_select as ms
from mlp_select import Kernel
from mlp_select.evaluation.scores import clamp_ceiling
from mlp_select.model.selector import Provenance, pack_sizes
from mlp_select.problems.predicates import Rule
from mlp_select.rocm.matching import gridbased_picks
from mlp_select.rocm.mlp_classification import decode_node

SIZES = np.array([[10 * i, 10, 1, 10] for i in range(1, 6)])
TABLE = ms.Benchmarks(SIZES, [[8, 8], [4, 8], [-1, 8], [0, 8], [np.nan, 8]], ("a", "b"))


def ranking(*names, seen=()):
    """A selector that always ranks these kernels in this order."""
    selector = decode_node(constant_node(range(len(names), 0, -1), range(len(names))))
    return selector.replace(
        solutions=tuple(map(Kernel, names)), provenance=Provenance(packed_sizes=pack_sizes(seen))
    )


def test_every_figure_on_a_table_worked_by_hand():
    evaluation = ms.evaluate(ranking("a", "b"), TABLE)
    score = evaluation.scores["selector"]
    assert evaluation.efficiency.tolist() == [1, 0.5, 0, 0, 0]
    assert (score.mean, score.p10, score.worst, score.agreement) == (0.375, 0, 0, 0.25)
    assert score.bounds == (0.3, 0.5)
    assert (score.cannot_run, score.skipped, score.untried) == (1, 1, 1)
    assert (score.geometric_mean, score.time_ratio) == pytest.approx((0.5**0.5, 5 / 3))
    assert score.top_k == {1: 0.375, 3: 1, 5: 1}
    assert score.intervals["mean"][0] < 0.3 < score.intervals["mean"][1]
    assert evaluation.scores["best_single"].mean == 1
    assert [x["status"] for x in evaluation.worst_sizes(9)] == [
        "cannot_run",
        "skipped",
        "ok",
        "untried",
    ]


def test_quantiles_are_numpys():
    benchmarks = ms.simulate(77, 2)
    evaluation = ms.evaluate(ranking(benchmarks.kernels[0]), benchmarks)
    score = evaluation.scores["selector"]
    assert [score.p10, score.p1] == pytest.approx(np.quantile(evaluation.efficiency, [0.1, 0.01]))


def test_calls_the_library_default_and_trained_rows():
    table = replace(
        TABLE, calls=np.array([1, 3, 0, 0, 0]), baseline=np.array([2, np.nan, 4, np.nan, np.nan])
    )
    evaluation = ms.evaluate(ranking("a", seen=SIZES[:1]), table)
    assert evaluation.scores_by_calls["selector"].mean == 0.625
    assert evaluation.scores["library_default"].mean == 0.375
    assert evaluation.trained_on.tolist() == [True, False, False, False, False]
    assert evaluation.unseen_scores["selector"].bounds == (0.125, 0.375)


def test_a_pick_past_the_workspace_limit_cannot_run():
    selector = ranking("b").replace(solutions=(Kernel("b", rule=Rule(max_outputs=200)),))
    assert ms.evaluate(selector, TABLE).scores["selector"].cannot_run == 3


def test_winner_only_data_gives_agreement_and_no_speed():
    winners = ms.Benchmarks(SIZES[:2], [[1, np.nan], [np.nan, 1]], ("a", "b"), kind="winners")
    evaluation = ms.evaluate(ranking("a"), winners)
    assert (evaluation.scores["selector"].agreement, evaluation.scores["selector"].mean) == (
        0.5,
        None,
    )
    assert "lost speed cannot be known" in ms.render_report(ranking("a"), evaluation)


def test_data_of_other_kernels_is_refused():
    with pytest.raises(ms.InputError, match="none of the kernels"):
        ms.evaluate(ranking("z"), TABLE)


def test_the_clamp_ceiling():
    sizes = [[20_000, 1, 1, 1], [30_000, 1, 1, 1], [5, 1, 1, 1]]
    assert clamp_ceiling(
        ms.Benchmarks(sizes, [[10, 7], [4, 10], [1, 2]], ("a", "b"))
    ) == pytest.approx(2.7 / 3)


@pytest.mark.parametrize(
    ("size", "row"),
    [
        ((65, 1, 1, 100), 3),  # M rounds up, not to the nearest
        ((64, 64, 1, 150), 1),  # the larger K wins a tie
        ((64, 64, 1, 149), 0),
        ((64, 65, 1, 100), 2),
        ((999, 999, 1, 9), 4),  # past the grid
        ((40, 30, 2, 100), 3),  # the batch folds into the larger of M and N
        ((30, 40, 2, 100), 2),
        ((64, 100, 1, 7), 3),  # the group is unusable, so the following rows answer
        ((999, 999, 1, 7), 3),  # the table runs out, so it goes backwards
    ],
)
def test_the_gridbased_rule(size, row):
    grid = np.array(
        [
            [64, 64, 1, 100],
            [64, 64, 1, 200],
            [64, 128, 1, 100],
            [256, 64, 1, 100],
            [256, 128, 1, 100],
        ]
    )
    kernels = [Kernel(str(i), rule=Rule(low=(1, 1, 1, 8 if i in (2, 4) else 1))) for i in range(5)]
    assert gridbased_picks(grid[::-1], np.arange(5)[::-1], kernels, np.array([size])).tolist() == [
        row
    ]


def test_a_batched_grid_row_is_tried_before_folding():
    grid = np.array([[64, 64, 4, 64], [64, 256, 1, 64]])
    assert gridbased_picks(grid, np.arange(2), [Kernel("a"), Kernel("b")], grid[:1]).tolist() == [0]


def test_held_out_sizes_are_never_trained_on(monkeypatch):
    def fit(train, config, **options):
        seen.append(set(map(tuple, train.sizes.tolist())))
        return ranking(*train.kernels)

    seen, benchmarks = [], ms.simulate(120, 3)
    monkeypatch.setattr("mlp_select.training.cross_validation.fit", fit)
    monkeypatch.setattr("mlp_select.training.train.fit", fit)
    evaluation = ms.cross_validate(benchmarks, folds=4)
    assert all(
        sum(tuple(size) in sizes for sizes in seen) == 3 for size in benchmarks.sizes.tolist()
    )
    assert np.array_equal(
        evaluation.efficiency,
        ms.evaluate(ranking(*benchmarks.kernels), benchmarks).efficiency,
    )
    held_out = set(map(tuple, ms.train(benchmarks).held_out.benchmarks.sizes.tolist()))
    assert (12 < len(held_out) < 36, len(held_out & seen[-2]), len(seen[-1])) == (True, 0, 120)


def test_compare_with_a_selector_and_a_gridbased_file(tmp_path):
    comparison = ms.compare(ranking("a"), ranking("b"), TABLE)
    assert [x["slowdown"] for x in comparison.slower] == [1, 1, 1, 0.5]
    back = ms.compare(ranking("b"), ranking("a"), TABLE)
    assert (back.faster, back.unknown, back.worst_slowdown) == (3, 1, 0)

    table = ms.Benchmarks(SIZES[:2], [[10, 6], [6, 10]], tuple(NAMES[2:4]))
    rows = [(SIZES[0].tolist(), 2), (SIZES[1].tolist(), 3)]
    grid = samples.write_yaml(tmp_path / "grid.yaml", samples.list_logic(SOLUTIONS, rows))
    (slower,) = ms.compare(ranking(NAMES[2]), grid, table).slower
    assert (slower["size"], slower["old"], slower["slowdown"]) == ([20, 10, 1, 10], NAMES[3], 0.4)


def test_the_report_is_offline_and_names_stay_text():
    name = "<script>alert(1)</script>"
    selector = ranking(name).replace(provenance=Provenance(curve=(0.2, 0.1)))
    html = ms.render_report(
        selector, ms.evaluate(selector, replace(TABLE, solutions=(name, "$b"))), ["<b>"]
    )
    assert "&lt;script&gt;alert(1)" in html
    assert not re.search(r"<script|<b>|https?://|<link|<img", html)
    assert html.count("<svg") == 5


def test_suggest_covers_what_is_unmeasured_and_follows_calls():
    selector = ranking("a", "b", seen=SIZES)
    invented = ms.suggest(selector, 10).tolist()
    assert len({*map(tuple, invented), *map(tuple, SIZES.tolist())}) == 15
    near, far, also_far = [21, 10, 1, 10], [4000, 4000, 1, 4000], [4016, 4000, 1, 4000]
    candidates = [SIZES[0], near, far, also_far]
    assert ms.suggest(selector, 9, candidates=candidates).tolist() in (
        [far, near, also_far],
        [also_far, near, far],
    )
    assert ms.suggest(selector, 1, candidates=candidates, calls=[1, 10**6, 1, 1]).tolist() == [near]
    with pytest.raises(ms.InputError, match="no measured sizes"):
        ms.suggest(ranking("a"))
