"""`train`, `evaluate` and the report for problems that are no GEMMs."""

import itertools

import pandas as pd
import pytest
from samples import TINY

import mlp_select as ms

DTYPE, HALF = "<b>$dtype$", "<i>half"
DIMS = ["seq_len", DTYPE]
CONFIG = TINY.replace(steps=200)


def timings(dtypes=(HALF, "float"), lengths=range(0, 960, 16)):
    """The wide tile wins for long sequences of halves, and cannot run floats."""
    rows = []
    for length, dtype in itertools.product(lengths, dtypes):
        rows.append((length, dtype, 32, 10 + length / 10))
        if dtype == HALF:
            rows.append((length, dtype, 128, 20 + length / 100))
    return pd.DataFrame(rows, columns=[*DIMS, "BLOCK_M", "time_us"])


@pytest.fixture(scope="module")
def trained():
    return ms.train(ms.read_benchmarks(timings(), dims=DIMS), CONFIG)


def test_held_out_problems_are_scored_beside_the_baselines_that_apply(trained):
    scores = trained.held_out.scores
    assert set(scores) == {"selector", "best_single", "nearest"}
    assert scores["selector"].mean > 0.97 > 0.85 > scores["best_single"].mean
    assert scores["nearest"].cannot_run + scores["nearest"].untried == 0
    assert trained.ceiling == 1 and not any("runtime" in x for x in trained.warnings)


def test_a_table_with_other_categories_is_scored_by_their_names(trained):
    only_floats = ms.read_benchmarks(timings(["float"], [1, 16]), dims=DIMS[::-1])
    evaluation = ms.evaluate(trained.selector, only_floats)
    assert evaluation.efficiency.tolist() == [1, 1]
    assert evaluation.trained_on.tolist() == [False, True]


def test_an_unknown_category_gets_no_pick(trained):
    table = ms.read_benchmarks(timings(["double", "float"], [16]), dims=DIMS)
    evaluation = ms.evaluate(trained.selector, table)
    assert evaluation.scores["selector"].cannot_run == 1
    assert [x["size"] for x in evaluation.worst_sizes(5)] == [[16, "double"]]


def test_other_dimensions_are_refused(trained):
    with pytest.raises(ms.InputError, match=r"seq_len.*M, N, batch, K"):
        ms.evaluate(trained.selector, ms.simulate(5, 2))


def test_the_report_draws_the_named_dimensions_as_text(trained):
    page = ms.render_report(trained.selector, trained.held_out)
    assert ">seq_len</text>" in page and ">&lt;b&gt;$dtype$</text>" in page
    assert "<b>" not in page and "<i>" not in page and "clamp" not in page


def test_the_command_reads_a_table_by_the_selectors_dimensions(trained, cli, tmp_path):
    trained.save(tmp_path / "selector")
    timings(lengths=[16, 904]).to_csv(tmp_path / "new.csv", index=False)
    arguments = ("evaluate", tmp_path / "selector", tmp_path / "new.csv")
    result = cli(*arguments, "--against", tmp_path / "selector", "--json").json
    assert result["dimensions"] == DIMS and result["scores"]["selector"]["mean"] == 1
    assert sorted(result["trained_on_sizes"]) == [[16, HALF], [16, "float"]]
    assert cli(*arguments).code == 0


def test_a_table_comes_back_from_its_frame():
    table = ms.read_benchmarks(timings(), dims=DIMS)
    again = ms.read_benchmarks(table.to_frame(), dims=DIMS)
    assert (again.space, again.kernels) == (table.space, table.kernels)
    assert again.speed == pytest.approx(table.speed, nan_ok=True)
