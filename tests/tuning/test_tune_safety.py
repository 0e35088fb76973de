"""What `tune` refuses to ship, and what `check` refuses to pass, on the simulated bench."""

import csv
import json
import math
import re
import shlex
import sys
import time
from pathlib import Path

import pytest
import simulated_tuning as simulated
import stock
import yaml
from simulated_tuning import SIZES, call, traced_call, true_speedups, write_sizes
from stock import MIB

import mlp_select as ms

CALLS = dict.fromkeys(SIZES, 1)
WIDE = {(4096, n, 1, 1024): 1 for n in (1024, 2048, 4096, 8192)}


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    simulated.without_training(monkeypatch)
    return simulated.machine_in(tmp_path, monkeypatch)


def tune(calls=CALLS, output="out", **options):
    workload = calls if isinstance(calls, str) else write_sizes("sizes.csv", calls)
    return ms.tune_workload(workload, output, **{"max_timings": 40, **options})


def timings():
    return list(csv.DictReader(Path("out/timings.csv").read_text().splitlines()))


def near(calls):
    """Return sizes of the same layers: at many token counts, and all that the run has timed."""
    tokens = [*range(1, 64), *range(64, 17_000, 97), *(int(x["n"]) for x in timings())]
    return sorted({(m, n, 1, k) for m, _, _, k in calls for n in tokens})


def new_picks(gpu, calls, library="out/library"):
    pairs = ((gpu.pick(library, size), gpu.pick("rocm", size)) for size in near(calls))
    return {ours for ours, theirs in pairs if ours != theirs}


def checked(gpu):
    return {x["index"] for x in gpu.log if x["norm_check"]}


def test_a_wrong_kernel_is_found_though_it_cannot_run_the_heaviest_size(gpu):
    calls = {(768, 8192, 1, 50257): 9, (8192, 8192, 1, 768): 1}
    gpu.wrong, gpu.true_time = [103], lambda index, size: {103: 1e-4, 102: 2e-4}.get(index, 3e-4)
    (problem,) = tune(calls).to_dict()["problems"]
    assert [(x["index"], x["why"]) for x in problem["left_out"]] == [(103, "wrong")]
    assert 102 in new_picks(gpu, calls) <= checked(gpu) - {103}


def test_every_new_pick_of_a_trained_network_was_checked(tmp_path, monkeypatch, cli, tiny):
    gpu = simulated.machine_in(tmp_path, monkeypatch, change=simulated.with_many_tiles)
    gpu.wrong, calls = list(range(1000, 1072, 3)), {**CALLS, (1001, 300, 1, 4097): 1}
    tune(calls, max_timings=300, config=tiny)
    assert cli("deploy", "out/selectors", "-o", "again", "--workspace", "1MiB").code == 0
    for library in ("out/library", "again"):
        picks = new_picks(gpu, calls, library)
        assert len(picks) > 3
        assert picks <= checked(gpu) - set(gpu.wrong)


@pytest.mark.parametrize(("k", "is_deployed"), [(1024, True), (32768, False)])
def test_a_kernel_that_runs_only_large_sizes_is_checked_there_or_not_deployed(gpu, k, is_deployed):
    gpu.refuse_below = {103: 4096}
    gpu.true_time = lambda index, size: {103: 1e-4, 102: 2e-4}.get(index, 3e-4)
    calls = {(8192, 8192, 1, k): 1}
    result = tune(calls)
    assert gpu.pick("out/library", *calls) == (103 if is_deployed else 102)
    assert (103 in checked(gpu), 103 in new_picks(gpu, calls)) == (is_deployed, is_deployed)
    assert ("103 could not be checked" in result.report.read_text()) != is_deployed


def test_if_no_result_is_right_or_none_is_checked_nothing_is_shipped(gpu, cli):
    arguments = "tune", write_sizes("sizes.csv", CALLS), "-o", "out", "--max-timings", 40
    gpu.checks_results = False
    result = cli(*arguments)
    assert (result.code, "prints no norm_error" in result.err, len(gpu.log) < 20) == (2, True, True)
    gpu.checks_results, gpu.wrong = True, list(stock.ALL)
    result = cli(*arguments)
    assert (result.code, "nothing to ship" in result.out) == (1, True)
    assert not Path("out/library").exists()


@pytest.mark.parametrize("seed", range(8))
def test_every_crash_is_recorded_and_a_kernel_that_ran_at_two_is_left_out(gpu, seed):
    gpu.seed, gpu.flaky = seed, {102: 0.04, 103: 0.01}
    result = tune(WIDE, max_timings=60)
    (problem,) = result.to_dict()["problems"]
    recorded = [int(x["solution_index"]) for x in timings() if x["status"] == "crashed"]
    assert sorted(recorded) == sorted(x["index"] for x in problem["crashes"]) == sorted(gpu.crashes)
    twice = {x for x in gpu.crashes if gpu.crashes.count(x) > 1}
    assert {x["index"] for x in problem["left_out"]} == twice
    assert not twice & new_picks(gpu, WIDE)
    assert ("crashed" in result.report.read_text()) == bool(gpu.crashes)


def test_a_kernel_that_starts_to_crash_in_the_check_is_left_out_at_every_size(gpu):
    tune(WIDE, "sound")
    favourite, gpu.log[:] = gpu.pick("sound", (4096, 3000, 1, 1024)), []

    def break_on_trial(*_):
        gpu.flaky = {favourite: 0.3} if any("unchecked" in x["library"] for x in gpu.log) else {}
        return 1

    gpu.drift = break_on_trial
    assert tune(WIDE).line
    assert favourite not in new_picks(gpu, WIDE) | {101}
    assert sum(x["status"] == "crashed" for x in timings()) == len(gpu.crashes)


def test_the_crashes_of_a_command_count_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    simulated.without_training(monkeypatch)
    Path("kernels.txt").write_text("slow\nflaky\n")
    Path("time.py").write_text(
        "import os, sys\n"
        "for line in sys.stdin.read().splitlines():\n"
        "    if 'flaky' in line:\n"
        "        with open('runs', 'a') as runs:\n"
        "            if runs.write('.') and runs.tell() in (3, 9):\n"
        "                sys.exit(1)\n"
        "    print(line, 1e-5 if 'flaky' in line else 2e-5)\n"
    )
    result = tune(command=shlex.join([sys.executable, "-IS", "time.py"]), kernels="kernels.txt")
    (problem,) = result.to_dict()["problems"]
    assert [x["kernel"] for x in problem["crashes"]] == ["flaky", "flaky"]
    assert ms.load(problem["selector"]).kernels == ("slow",)


def failing(gpu, library, sizes, workspace):
    return [x for x in sizes if gpu.true_seconds(library, x, workspace=workspace) is None]


def test_the_least_logged_workspace_holds_for_later_runs_and_deploys(gpu, cli):
    sizes = [(4096, n, 1, 4096) for n in (1, 8, 16, 200)]
    gpu.true_time = lambda index, size: {108: 1e-4, 102: 2e-4}.get(index, 3e-4)  # 108 splits K.
    Path("calls.log").write_text(
        "".join(traced_call(x, 64 * MIB) for x in sizes * 2) + traced_call(sizes[1], MIB)
    )
    result = tune("calls.log")
    assert result.settings["workspace_bytes"] == result.to_dict()["least_workspace"] == MIB
    assert "must give 1 MiB of workspace" in result.report.read_text()
    assert ms.check_tuned("out").settings["workspace_bytes"] == MIB
    tune({(4096, 24, 1, 4096): 1})
    assert cli("deploy", "out/selectors", "-o", "again").code == 0
    for library in ("out/library", "again"):
        assert not failing(gpu, library, near(sizes), MIB)

    assert "give 1 MiB" in tune("calls.log", "large", workspace="76MiB").notes[0]
    broken = failing(gpu, "large", near(sizes), MIB)
    Path("broken.log").write_text(traced_call(broken[0], MIB) + traced_call(sizes[-1], MIB))
    gate = cli("check", "large", "broken.log")
    assert (gate.code, "no longer run" in gate.err) == (1, True)


def test_a_loss_at_an_unseen_size_is_taken_out_with_the_sizes_around_it(gpu, monkeypatch):
    monkeypatch.setattr("mlp_select.tuning.job.budget.UNSEEN", 24)
    calls, losing = {(4096, n, 1, 4096): 1 for n in (64, 2048)}, range(0)

    def seconds(index, size):
        is_library = bool(gpu.log) and size[1] in losing and size[1] not in searched
        return 1e-3 if index == 101 else 5e-3 if is_library else 4e-4 + index * 1e-8

    gpu.true_time, searched = seconds, set()
    rows = tune(calls, "first").to_dict()["problems"][0]["sizes"]
    searched = {x["size"][1] for x in gpu.log if x["algo_method"] == 2}
    unseen = sorted(x["size"][1] for x in rows if x["unseen"] and x["speedup"] > 2)
    middle = len(unseen) // 2
    losing = range(unseen[middle - 1] + 1, unseen[middle + 1])
    (problem,) = tune(calls).to_dict()["problems"]
    assert (problem["network"], problem["unseen"]["worst"] < 0.3) == (True, True)
    speedups = true_speedups(gpu, {(4096, n, 1, 4096): 1 for n in (*losing, *range(8, 2048, 9))})[1]
    assert min(speedups) == 1
    assert sum(x > 2 for x in speedups) > 100


@pytest.mark.parametrize(
    ("budget", "machine"),
    [
        (10, {}),
        (60, {"noise": 0.05}),
        (60, {"timing_seconds": 0.5}),
        (120, {"start_seconds": 5, "noise": 0.05}),
        (200, {"slow_in_use": [102, 105], "noise": 0.02}),
    ],
)
def test_a_budget_is_kept_within_a_fifth_or_refused_with_one_that_is(gpu, cli, budget, machine):
    vars(gpu).update(machine)
    sizes = write_sizes("sizes.csv", {(7168, n, 1, 8192): 1 for n in range(8, 328, 8)})
    result = cli("tune", sizes, "-o", "out", "--budget", budget, "--json")
    if result.code:
        assert {x["stage"] for x in timings()} == {"stock"}
        least = int(re.search(r"least that will do is --budget '(\d+)s'", result.err)[1])
        assert cli("tune", sizes, "-o", "short", "--budget", 0.7 * least).code == 2
        budget, result = least, cli("tune", sizes, "-o", "new", "--budget", least, "--json")
    assert result.json["line"]
    assert 0.6 * budget < result.json["seconds"] < 1.2 * budget


def test_with_no_time_to_measure_again_a_late_loser_still_goes_back_to_stock(gpu):
    loser = SIZES[-1]

    def seconds(index, size):
        is_late = sum("unchecked" in x["library"] and x["size"] == loser for x in gpu.log) > 4
        return 1e-3 if index == 101 else 2e-3 if is_late and size == loser else 5e-4

    gpu.true_time = seconds
    result = tune(budget=62)
    assert (gpu.pick("out/library", loser), result.seconds < 1.2 * 62) == (101, True)
    assert result.interval[0] < true_speedups(gpu, CALLS)[0] < result.interval[1]


@pytest.mark.parametrize("fault", ["refuse", "crash"])
def test_a_run_in_which_no_stock_pick_runs_stops_early(gpu, fault):
    setattr(gpu, fault, [101])
    with pytest.raises(ms.InputError, match="nothing to compare"):
        tune({(4096, n, 1, 1024): 1 for n in range(128, 4096, 16)}, max_timings=None)
    assert time.monotonic() < 120


def test_nothing_from_before_a_restart_is_used(gpu, cli):
    gpu.true_time = lambda index, size: 1e-5 if index == 100 else 1e-3 + index * 1e-6
    Path("calls.log").write_text(call(SIZES[0]) + call(SIZES[0], more="--bias_vector"))
    tune("calls.log")
    gpu.true_time = lambda index, size: 1e-2 if index == 100 else 1e-3 + index * 1e-6
    tune({SIZES[0]: 1}, restart=True)
    table = ms.read_benchmarks("out")
    assert 100 not in {table.solutions[column].index for column in table.winners}
    assert [len(list(Path("out", x).iterdir())) for x in ("selectors", "selectors-1")] == [1, 2]

    # An earlier release left the selectors where they were.
    (biased,) = Path("out/selectors-1").glob("*bias*")
    biased.rename(Path("out/selectors", biased.name))
    assert len(cli("deploy", "out/selectors", "-o", "again", "--json").json["entries"]) == 1


@pytest.mark.parametrize("is_from_an_earlier_release", [False, True])
def test_check_times_with_the_folders_own_settings(gpu, is_from_an_earlier_release):
    tuned = tune(rotating=0, iterations=50, initialization="hpl", workspace="16MiB")
    if is_from_an_earlier_release:
        path = Path("out/library/mlp-select-deployment.yaml")
        manifest = yaml.safe_load(path.read_text())
        del manifest["details"]["timed_with"]
        path.write_text(yaml.safe_dump(manifest))
    else:
        Path("out/progress.json").unlink()
    assert ms.check_tuned("out").settings == tuned.settings
    assert ms.check_tuned("out", iterations=9).settings == {**tuned.settings, "iterations": 9}


@pytest.mark.parametrize(
    ("factor", "failure"),
    [
        (lambda size: 1, None),
        (lambda size: 1.1, "slower than with the stock library"),
        (lambda size: 3 if size == SIZES[0] else 0.5, "less than half speed"),
    ],
)
def test_check_fails_a_library_that_is_clearly_slower(gpu, cli, factor, failure):
    tune()
    gpu.true_time = lambda index, size: 1e-4 * (1 if index == 101 else factor(size))
    gate = cli("check", "out", "--json")
    result = json.loads(gate.out)
    assert (gate.code, result["passed"]) == ((1, False) if failure else (0, True))
    assert ms.check_tuned("out").passed == result["passed"]
    assert [failure in x for x in result["failures"]] == [True] * bool(failure)
    assert cli("check", "out", "--min-speedup", 0.8).code == 0


@pytest.mark.parametrize("fault", ["wrong", "flaky"])
def test_check_fails_a_pick_that_is_wrong_or_crashes(gpu, cli, fault):
    tune()
    index = gpu.pick("out/library", SIZES[-1])
    setattr(gpu, fault, {index: 0.4})
    gate = cli("check", "out", "--min-speedup", 0.1)
    assert (gate.code, "Do not ship it" in gate.out) == (1, True)
    assert f"solution {index} " in gate.out


def test_work_that_cannot_be_timed_counts_as_not_checked_and_as_no_faster(gpu, cli):
    tuned = tune({SIZES[-1]: 3})
    Path("calls.log").write_text(call(SIZES[-1]) * 3 + call(SIZES[-1], transposes="TT"))
    result = cli("check", "out", "calls.log", "--json").json
    assert result["coverage"]["checked"]["share"] == pytest.approx(0.75)
    assert result["timed"]["speedup"] == pytest.approx(4 / (3 / tuned.speedup + 1), rel=0.01)
    assert re.search("with care.*25% of the work was not", cli("check", "out", "calls.log").out)


def test_no_periodic_disturbance_keeps_step_with_the_check(gpu):
    tune({SIZES[-1]: 1})
    gpu.true_time, misses, orders = lambda index, size: 1e-4, 0, set()
    for phase in range(24):  # A round takes 2.1 s, and the GPU's speed swings every three rounds.
        start = time.monotonic() + 6.3 * phase / 24
        gpu.drift = lambda _, now, x=start: 1.2 + math.sin(math.tau * (now - x) / 6.3) / 5
        gpu.log.clear()
        result = ms.check_tuned("out")
        misses += not result.interval[0] <= 1 <= result.interval[1]
        sides = ["/out/" in x["library"] for x in gpu.log if not x["norm_check"]]
        orders.add(tuple(sides[-12:]))
    assert (misses <= 2, len(orders) > 10) == (True, True)


def test_a_variable_that_hides_the_tuning_is_named(tmp_path, monkeypatch):
    def with_stream_k_rows(documents):
        rows = documents["top"]["library"]["rows"][0]["library"]["map"]
        other = {"type": "Placeholder", "value": stock.OTHER}
        rows["Contraction_l_Ailk_Bljk_Cijk_Dijk"]["rows"].insert(
            0, stock.row("ExperimentalStreamK", other)
        )

    simulated.without_training(monkeypatch)
    simulated.machine_in(tmp_path, monkeypatch, change=with_stream_k_rows)
    assert "TENSILE_SOLUTION_SELECTION_METHOD=2" in " ".join(tune().notes)
    monkeypatch.setenv("TENSILE_SOLUTION_SELECTION_METHOD", "2")
    result = ms.check_tuned("out")
    assert "TENSILE_SOLUTION_SELECTION_METHOD=2" in result.notes[0]
    assert result.speedup == pytest.approx(1, abs=0.01)
