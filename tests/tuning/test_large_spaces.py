"""Grids, constraints and limits in `Tuner`, `tune`, `fit` and the commands."""

import itertools
import json
import math
import sys
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import samples
import stock
import yaml

import mlp_select as ms

GRID = {"block": [1, 16, 64, 256], "warps": [2, 4, 8], "order": ["row", "col"]}
RULES = ["n % block == 0", "block * warps <= 1024"]
LENGTHS = sorted({64 * int(x) for x in np.geomspace(1, 4000, 60)} | {48, 80, 1040})
PROBLEMS = [(n,) for n in LENGTHS]


def is_valid(n, settings):
    return n % settings["block"] == 0 and settings["block"] * settings["warps"] <= 1024


def seconds(n, settings):
    """A simulated kernel. A longer problem wants a larger block and more warps."""
    block, warps = settings["block"], settings["warps"]
    cost = block / 8 + warps + n / block / warps**0.5
    return 1e-6 * cost * (1.2 if settings["order"] == "col" else 1)


class Measure:
    def __init__(self):
        self.asked = []

    def __call__(self, problem, name):
        self.asked.append((problem, name))
        settings = ms.Kernel(name).settings
        assert is_valid(*problem, settings)
        return seconds(*problem, settings)


def configs_of(grid):
    return [dict(zip(grid, x, strict=True)) for x in itertools.product(*grid.values())]


def drive(tuner, problem, time_of, count=1):
    batches = []
    while names := tuner.ask(problem, count=count):
        batches.append(names)
        for name in names:
            tuner.tell(problem, name, time_of(tuner.config(name)))
    return batches


@pytest.mark.parametrize("kernels", [GRID, configs_of(GRID)], ids=["grid", "list"])
def test_a_tuner_asks_for_valid_configs_alone(kernels):
    tuner = ms.Tuner(kernels, dims=["n"], constraints=RULES, tolerance=0)
    for n in (48, 4096, 7):
        asked = [tuner.config(x) for (x,) in drive(tuner, (n,), lambda x, n=n: seconds(n, x))]
        valid = [x for x in configs_of(GRID) if is_valid(n, x)]
        assert sorted(asked, key=str) == sorted(valid, key=str)
        assert tuner.settings((n,)) == min(valid, key=lambda x, n=n: seconds(n, x))
    assert tuner.benchmarks().constraints == tuple(RULES)


def test_where_nothing_is_valid_nothing_is_asked_for_or_picked():
    tuner = ms.Tuner({"block": [16, 64]}, dims=["n"], constraints="n % block == 0")
    tuner.tell((7,), "block=16", 1e-3)
    assert (tuner.ask((7,)), tuner.best((7,))) == ([], None)
    with pytest.raises(ms.InputError, match="no kernel can run"):
        tuner.settings((7,))


def test_settings_come_back_as_they_were_given(tmp_path):
    values = {
        "dtype": [np.float32, np.int8],
        "tile": [(8, 16)],
        "mode": "a, b=c",
        "on": [None, 0.5],
    }
    for _ in range(2):
        tuner = ms.Tuner(values, dims=["n"], tolerance=0, timings=tmp_path)
        asked = drive(tuner, (8,), lambda x: 1.0 + (x["dtype"] is np.float32) + (x["on"] is None))
        assert tuner.settings((8,)) == {
            "dtype": np.int8,
            "tile": (8, 16),
            "mode": "a, b=c",
            "on": 0.5,
        }
    assert not asked


LARGE = {f"s{i}": [1, 2, 4, 8, 16, 32, 64, 128, 256, 512] for i in range(6)}


def bowl(settings):
    return 1e-4 * (
        1 + sum((math.log2(x) - i - 2) ** 2 for i, x in enumerate(settings.values())) / 20
    )


@pytest.mark.parametrize("count", [1, 16])
def test_the_best_of_a_million_configs_is_neared_in_few_timings(count):
    tuner = ms.Tuner(LARGE, dims=["n"], max_timings=100, tolerance=0)
    batches = drive(tuner, (8,), bowl, count)
    assert [len(x) for x in batches[:-1]] == [count] * (len(batches) - 1)
    assert len({name for names in batches for name in names}) == 100
    assert bowl(tuner.settings((8,))) < 1.11e-4  # The best of 100 random ones takes 1.5e-4.


def test_a_larger_tolerance_ends_the_search_sooner():
    grid = dict(list(LARGE.items())[:3])
    few, many = (
        len(drive(ms.Tuner(grid, dims=["n"], tolerance=x), (8,), bowl)) for x in (0.3, 0.001)
    )
    assert few < many < 300


def test_failures_count_against_max_timings():
    tuner = ms.Tuner(GRID, dims=["n"], max_timings=5)
    assert sum(map(len, drive(tuner, (8,), lambda _: None, count=3))) == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kernels": LARGE | {"more": [1, 2]}}, "more than 1,000,000 configs"),
        ({"kernels": {"block": range(10**12)}}, "more than 1,000,000 configs"),
        ({"kernels": {"block": []}}, "block has no values"),
        ({"kernels": {"a b": [1]}}, "needs a name such as"),
        ({"kernels": {"block": [1, "1"]}}, "cannot tell apart"),
        ({"kernels": [{"block": 1}, "name"]}, "must be a list of names"),
        ({"constraints": ["block > 999"]}, "no kernel meets"),
        ({"constraints": [lambda x: True]}, "must be texts"),
        ({"max_timings": 0}, "max_timings"),
        ({"tolerance": 1}, "tolerance"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ms.InputError, match=message):
        ms.Tuner(**{"kernels": GRID, "dims": ["n"]} | arguments)


def test_lifting_a_constraint_opens_a_search_again(tmp_path):
    def best(constraints):
        tuner = ms.Tuner(GRID, dims=["n"], constraints=constraints, timings=tmp_path)
        drive(tuner, (2**16,), lambda x: seconds(2**16, x))
        return tuner.settings((2**16,))["block"]

    assert best(["block <= 16"]) == 16
    assert ms.read_benchmarks(tmp_path).constraints == ("block <= 16",)
    assert [best(["block <= 256"]), best(["block <= 16"])] == [256, 16]


@pytest.fixture(scope="module")
def result():
    options = {"dims": ["n"], "constraints": RULES, "config": samples.TINY, "max_timings": 400}
    return ms.tune(measure := Measure(), PROBLEMS, GRID, **options), measure


def test_tune_times_no_invalid_pair_and_its_selector_picks_none(result, tmp_path):
    tuned, measure = result
    assert len(set(measure.asked)) == len(measure.asked) <= 400
    ms.save(tuned.selector, tmp_path)
    selector = ms.load(tmp_path)
    assert selector.constraints == tuple(RULES)
    for n in (*range(1, 300), *LENGTHS):  # No length of the workload needs the block of 1.
        assert is_valid(n, selector.settings(n=n))


def test_the_score_is_near_the_truth(result):
    tuned, _ = result
    score, everywhere = tuned.score, [x for x in configs_of(GRID) if x["block"] <= 16]
    picked = np.log([seconds(n, tuned.selector.settings(n=n)) for n in LENGTHS]).mean()
    single = min(np.log([seconds(n, x) for n in LENGTHS]).mean() for x in everywhere)
    assert score.held_out and not score.failures and not score.single_failures
    assert 1 < score.interval[0] <= math.exp(single - picked) <= score.interval[1]


def test_noise_alone_gives_no_gain():
    rng, sizes = np.random.default_rng(0), [(n,) for n in range(1, 241)]
    options = {"dims": ["n"], "config": samples.TINY, "max_timings": 900}
    score = ms.tune(lambda *_: rng.lognormal(0, 0.2), sizes, {"x": range(8)}, **options).score
    assert score.problems == 13 and score.interval[0] <= 1


def test_a_resumed_call_has_the_same_score_and_a_small_one_says_that_it_is_flattered(tmp_path):
    options = {"dims": ["n"], "constraints": RULES, "config": samples.TINY, "max_timings": 150}
    first = ms.tune(Measure(), PROBLEMS, GRID, timings=tmp_path / "timings.csv", **options)
    again = ms.tune(idle := Measure(), PROBLEMS, GRID, timings=tmp_path / "timings.csv", **options)
    assert first.score.held_out and not idle.asked
    assert again.score.speedup == pytest.approx(first.score.speedup)
    assert not ms.tune(Measure(), PROBLEMS[:9], GRID, **options).score.held_out


def test_a_budget_of_time_bounds_the_timings(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def measure(problem, name):
        clock[0] += 2
        return seconds(*problem, ms.Kernel(name).settings)

    for budget, limit in [("5m", 300), (9, 9)]:
        clock[0] = 0
        ms.tune(measure, PROBLEMS, GRID, dims=["n"], budget=budget, config=samples.TINY)
        assert limit <= clock[0] <= limit + 4


def test_tune_searches_a_million_configs():
    def measure(problem, name):
        settings = ms.Kernel(name).settings
        assert problem[0] % settings["s5"] == 0
        return bowl(settings)

    options = {"dims": ["n"], "constraints": "n % s5 == 0", "config": samples.TINY}
    selector = ms.tune(
        measure, [(256,), (1024,), (4096,)], LARGE, max_timings=300, **options
    ).selector
    assert bowl(selector.settings(n=1024)) < 1.16e-4
    assert selector.settings(n=7)["s5"] == 1


@pytest.fixture
def frame():
    rows = [{"n": n, **x, "seconds": seconds(n, x)} for n in LENGTHS for x in configs_of(GRID)]
    return pd.DataFrame(rows)


def test_fit_keeps_what_the_constraints_make_necessary(frame):
    table = ms.read_benchmarks(frame, dims=["n"])
    rules = ["n >= 48 or block == 1", "n < 48 or block > 1"]
    selector = ms.fit(table, samples.TINY.replace(max_kernels=2), constraints=rules)
    assert [selector.settings(n=n)["block"] > 1 for n in (47, 48)] == [False, True]
    assert ms.fit(table, samples.TINY, init=selector).constraints == tuple(rules)
    with pytest.raises(ms.InputError, match="make 2 kernels necessary"):
        ms.fit(table, samples.TINY.replace(max_kernels=1), constraints=rules)
    with pytest.raises(ms.InputError, match="no pair that was timed meets"):
        ms.fit(table, constraints="n < 0")


def test_train_scores_against_the_best_valid_kernel(cli, frame, tiny, tmp_path):
    frame.to_csv(path := tmp_path / "table.csv", index=False)
    options = "--dims", "n", "-c", tiny, "-o", tmp_path / "out", "--json"
    trained = cli(
        "train", path, "--constraint", "n % block == 0", "--constraint", "1 < block < 99", *options
    ).json
    assert trained["held_out"]["scores"]["selector"]["mean"] > 0.9
    picks = cli("select", tmp_path / "out", "n=80", "n=7", "--json").json
    assert (picks[0]["settings"]["block"], picks[1]["kernel"]) == (16, None)
    assert "no kernel meets the selector's constraints" in picks[1]["warnings"]
    refused = cli("train", path, "--constraint", "len(n)", *options, "--force")
    assert refused.code and "'len(n)' calls a function" in refused.err


PROGRAM = """
import sys
for line in sys.stdin:
    n, name = line.split()
    x = dict(pair.split("=") for pair in name.split(","))
    n, block = int(n), int(x["block"])
    open("asked", "a").write(f"{n % block}\\n")
    print(line.strip(), 1e-6 * (block / 8 + n / block) * int(x["warps"]), flush=True)
"""


@pytest.mark.parametrize("kernels", [GRID, configs_of(GRID)], ids=["grid", "list"])
def test_a_command_takes_a_grid_and_its_folder_picks(cli, kernels, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "grid.yaml").write_text(yaml.safe_dump(kernels, sort_keys=False))
    (tmp_path / "bench.py").write_text(PROGRAM)
    (tmp_path / "problems.csv").write_text("n\n48\n80\n4096\n65536\n")
    run = "tune", "problems.csv", "--dims", "n", "--kernels", "grid.yaml", "-c", tiny, "--json"
    run += "--command", f"{sys.executable} -S bench.py", "--constraint", "n % block == 0"
    assert cli(*run, "-o", "out").json["timed"]["speedup"] > 2
    assert set((tmp_path / "asked").read_text().split()) == {"0"}
    assert cli("select", "out", "n=7", "--json").json[0]["settings"]["block"] == 1
    assert cli("export", "out", "-o", "pick.h").code == 0
    assert cli("train", "out", "-o", "again", "-c", tiny, "--json").json["constraints"] == [run[-1]]
    (problem,) = cli(*run, "-o", "next", "--from", "out").json["problems"]
    assert problem["prior_used"] is True
    pairs = cli("suggest", "problems.csv", *run[2:6], *run[-2:], "--json").json
    assert len(pairs) == 20 and not any(x["problem"]["n"] % x["settings"]["block"] for x in pairs)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("grid.yaml", "block: [16, 64\n", "grid.yaml: line 2: not valid YAML"),
        ("grid.yaml", "", "grid.yaml: expected a list of values"),
        ("grid.yaml", "grid:\n  block: [1]\n", "'grid' needs a list of values"),
        ("grid.txt", "block: [16, 64]\n", "must end in .yaml"),
    ],
)
def test_a_bad_file_of_kernels_is_named(cli, name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    (tmp_path / "sizes.txt").write_text("64 64 64\n")
    result = cli("suggest", tmp_path / "sizes.txt", "--kernels", tmp_path / name)
    assert result.code and message in result.err


def test_tensile_gets_the_network_alone_and_no_constraint_that_it_cannot_check(
    tuned, tmp_path, caplog
):
    selector = tuned.replace(constraints=["m % tile_m == 0"])
    ms.save(selector, tmp_path / "with")
    ms.save(tuned, tmp_path / "without")
    libraries = [(tmp_path / x / "library.yaml").read_bytes() for x in ("with", "without")]
    assert libraries[0] == libraries[1] and not (tmp_path / "with/logic.yaml").exists()
    assert not ms.load(tmp_path / "with/library.yaml").constraints
    ms.export(selector, tmp_path / "library.yaml")
    assert "can pick against the constraints" in caplog.text
    install = stock.install(tmp_path / "install")
    for refused in (
        lambda: ms.export_logic(selector, tmp_path / "logic.yaml"),
        lambda: ms.deploy(selector, tmp_path / "new", library=install),
        lambda: ms.export_runtime(selector, tmp_path / "new.dat", into=tmp_path / "built.dat"),
    ):
        with pytest.raises(ms.InputError, match="cannot check the constraint 'm % tile_m == 0'"):
            refused()


def test_a_constraint_that_the_kernels_own_conditions_imply_is_exported(tuned, tmp_path):
    kernels = tuple(
        replace(x, rule=x.rule._replace(multiple=(1, 1, 1, 16))) for x in tuned.solutions
    )
    selector = tuned.replace(solutions=kernels, constraints=["k % 8 == 0 and tile_m > 1"])
    ms.export_logic(selector, tmp_path / "logic.yaml")
    assert ms.load(tmp_path / "logic.yaml").table == tuned.table
    with pytest.raises(ms.InputError, match="cannot check"):
        ms.export_logic(selector.replace(constraints=["k % 32 == 0"]), tmp_path / "other.yaml")


def test_train_says_whether_the_prior_was_used(cli, tiny, tmp_path):
    table = ms.simulate(60, 8)
    table.to_frame().to_csv(tmp_path / "same.csv", index=False)
    table.to_frame().assign(
        kernel=lambda x: "k" + x.kernel.astype("category").cat.codes.astype(str)
    ).to_csv(tmp_path / "other.csv", index=False)
    options = "train", tmp_path / "same.csv", "-c", tiny, "-o", tmp_path / "out", "--force"
    assert "The prior was used" in cli(*options, "--from", tmp_path / "same.csv").out
    assert "The prior was not used" in cli(*options, "--from", tmp_path / "other.csv").out
    assert json.loads(cli(*options, "--json").out)["prior_used"] is None


def test_on_the_real_convolution_the_search_stops_near_the_best(shared):
    found = []
    for _, table in pd.read_csv(shared / "data/large-spaces/convolution.csv").groupby("gpu"):
        configs = table.drop(columns=["gpu", "ms"]).to_dict("records")
        times = {
            (*x.values(),): t / 1e3 if t > 0 else None
            for x, t in zip(configs, table.ms, strict=True)
        }
        for seed in range(3):
            tuner = ms.Tuner(configs, dims=["n"], seed=seed)
            drive(tuner, (1,), lambda x, times=times: times[*x.values()])
            found.append(table.ms.min() / 1e3 / times[*tuner.settings((1,)).values()])
    assert np.mean(found) > 0.93 and min(found) > 0.6
