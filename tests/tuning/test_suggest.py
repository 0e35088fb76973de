"""`suggest` for problems with named dimensions, and what it makes of earlier timings."""

import csv
import shlex

import numpy as np
import pytest

import mlp_select as ms
from mlp_select.tuning.suggest import suggest_pairs

DIMS = "n,mask"
PROBLEMS = [(n, mask) for n in (0, 16, 64, 256, 1024, 4096) for mask in ("none", "sliding window")]
KERNELS = ["BLOCK=16", "BLOCK=64", "BLOCK=256"]


def seconds(n, mask, name):
    block = int(name[6:])
    return 1e-6 * (n // block + 1) * (block + 40) * len(mask)


def write(path, header, rows):
    with path.open("w", newline="") as stream:
        csv.writer(stream).writerows([header.split(","), *rows])
    return path


@pytest.fixture
def table(tmp_path):
    rows = [(*x, name, 1e6 * seconds(*x, name)) for x in PROBLEMS[:8] for name in KERNELS]
    return write(tmp_path / "table.csv", f"{DIMS},kernel,time_us", rows)


def test_a_table_or_a_selector_gets_unmeasured_problems_of_its_space(cli, table, tmp_path):
    timed = ms.read_benchmarks(table, dims=DIMS.split(","))
    chosen = ms.suggest(timed, 9, candidates=PROBLEMS)
    assert sorted(map(timed.space.decode, chosen)) == PROBLEMS[8:]

    ms.save(ms.fit(timed, ms.Config(samples=0, steps=20, max_macs=2000)), tmp_path / "selector")
    header, *rows = csv.reader(cli("suggest", tmp_path / "selector", "-n", 5).out.splitlines())
    invented = {(int(n), mask) for n, mask in rows}
    assert (header, len(invented - set(PROBLEMS[:8]))) == (["n", "mask"], 5)
    wanted = write(tmp_path / "wanted.csv", "mask,n", [("none", 16), ("none", 900)])
    result = cli("suggest", tmp_path / "selector", "--workload", wanted, "--json")
    assert result.json == [{"n": 900, "mask": "none"}]
    pairs = cli("suggest", tmp_path / "selector", "--data", table, "--workload", wanted, "--json")
    assert {x["problem"]["n"] for x in pairs.json} == {900}
    assert sorted(x["settings"]["BLOCK"] for x in pairs.json) == [16, 64, 256]


def test_pairs_of_named_problems_are_lines_for_the_users_program(cli, table, tmp_path):
    problems = write(tmp_path / "problems.csv", DIMS, [*PROBLEMS, (8, "=causal")])
    (tmp_path / "kernels.txt").write_text("\n".join([*KERNELS, "BLOCK=32"]))
    options = problems, "--dims", DIMS, "-n", 99
    assert '8,"\'=causal"' in cli("suggest", *options).out.splitlines()
    lines = cli("suggest", *options, "--kernels", tmp_path / "kernels.txt", "--data", table).out
    asked = [(int(n), mask, name) for n, mask, name in map(shlex.split, lines.splitlines())]
    every = {(*x, name) for x in (*PROBLEMS, (8, "=causal")) for name in (*KERNELS, "BLOCK=32")}
    assert sorted(asked) == sorted(every - {(*x, name) for x in PROBLEMS[:8] for name in KERNELS})


def test_pairs_favour_the_kernels_that_have_done_well():
    sizes = [[m, 64, 1, 64] for m in range(64, 1024, 64)]
    speed = np.tile([100.0, 97, 95, *[20] * 8, 0], (len(sizes), 1))
    timed = ms.Benchmarks(sizes, speed, [f"k{i}" for i in range(12)])
    pairs = suggest_pairs(12, timed=timed, kernels=(), workload=None)
    assert len(set(pairs)) == 12
    assert np.mean([pair.kernel.name in ("k0", "k1", "k2") for pair in pairs]) > 0.8
