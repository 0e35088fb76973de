"""Rows that differ in a column which we do not understand: repeats, or other problems?"""

import shlex

import numpy as np
import pandas as pd
import pytest
from samples import notes_of

import mlp_select as ms


def timings(column, values, effect=lambda *_: 1, *, sizes=60, kernels=6, noise=0.02, seed=0):
    """Simulate kernels that are a few percent apart, times `effect(m, kernel, value)`."""
    rng = np.random.default_rng(seed)
    rows = []
    for m, n in np.ceil(2 ** rng.uniform(4, 12, (sizes, 2))).astype(int).tolist():
        for kernel, base in enumerate(rng.uniform(100, 110, kernels)):
            times = (base * effect(m, kernel, x) * rng.lognormal(0, noise) for x in values)
            rows += [(m, n, 64, f"k{kernel}", *pair) for pair in zip(values, times, strict=True)]
    return pd.DataFrame(rows, columns=["M", "N", "K", "kernel", column, "time_us"])


def favours_one(by):
    return lambda m, kernel, value: 1 / by if kernel == (value == 64) else 1


DECIDING = {
    "a large effect": timings("num_experts", [8, 64], favours_one(1.5)),
    "a small effect": timings("num_experts", [8, 64], favours_one(1.12)),
    "in loud noise": timings("num_experts", [8, 64], favours_one(1.4), noise=0.1),
    "one size": timings("num_experts", [8, 64], favours_one(1.5), sizes=1),
    "by size": timings("num_experts", [8, 64], lambda m, k, x: 0.8 if k == (m * x > 4000) else 1),
    "with no pattern": timings("num_experts", [8, 64], noise=0.6),
    "by failing": timings("num_experts", [8, 64], lambda m, k, x: 0.5 if k == 0 else 1).pipe(
        lambda x: x.assign(time_us=x.time_us.mask((x.kernel == "k0") & (x.num_experts == 64), -1))
    ),
}


@pytest.mark.parametrize("case", DECIDING)
def test_a_column_that_changes_the_winner_is_refused(case):
    with pytest.raises(ms.InputError, match=r"'num_experts' varies(?s:.*)'K', 'num_experts'\]"):
        ms.read_benchmarks(DECIDING[case])


@pytest.mark.parametrize(
    "rows",
    [
        timings("lap", range(5), kernels=12),
        timings("lap", range(3), noise=0.08),
        timings("lap", range(2), sizes=3, noise=0.01),
        timings("lap", range(3), lambda m, k, x: 3 if hash((m, k, x)) % 20 == 0 else 1),
        timings("clock", [1, 2], lambda m, k, x: x),
        timings("run_id", [8, 64], favours_one(1.5)),
        timings("Timestamp", [8, 64], favours_one(1.5)),
        timings("watts", [1, 2]).assign(watts=lambda x: np.arange(len(x)) / 7),
    ],
    ids=["noise", "loud", "few sizes", "outliers", "all alike", "run", "timestamp", "unique"],
)
def test_repeats_still_pool(rows):
    assert notes_of(ms.read_benchmarks(rows)).keys() == {"unused_column", "repeats"}


def test_each_way_in_the_message_works_and_files_are_compared_too(tmp_path, cli):
    for value, rows in DECIDING["a large effect"].assign(lap=1).groupby("num_experts"):
        rows.to_csv(tmp_path / f"{value}.csv", index=False)
    result = cli("train", tmp_path, "-o", tmp_path / "selector")
    assert (result.code, "'lap'" in result.err) == (2, False)
    assert "changes_winner" in [x["kind"] for x in cli("inspect", tmp_path, "--json").json["notes"]]
    ways = [shlex.split(line.partition(": ")[2]) for line in result.err.splitlines()[1:]]
    assert ways[0] == ["--dims", "M,N,K,num_experts"]
    summaries = [cli("inspect", tmp_path, *way, "--json").json for way in ways]
    assert [(x["sizes"], x["kernels"]) for x in summaries] == [(120, 6), (60, 12), (60, 6)]
    assert {note["kind"] for x in summaries for note in x["notes"]} == {"repeats"}


def test_a_dimension_that_dims_leaves_out_is_not_taken_for_a_setting():
    rows = DECIDING["a large effect"].rename(columns={"num_experts": "batch"})
    with pytest.raises(ms.InputError, match=r"dims=\['M', 'N', 'batch'\]"):
        ms.read_benchmarks(rows, dims="M,N")
