"""`mlp-select tune` and `check` over an install, with the simulated hipblaslt-bench.

The program runs inside this process and on a fake clock. Only the first test trains a network.
"""

import csv
import datetime
import html
import json
import math
import shutil
from collections import Counter
from pathlib import Path

import pytest
import simulated_tuning as simulated
import stock
from simulated_tuning import SIZES, call, true_speedups, write_sizes

import mlp_select as ms

CALLS = Counter(SIZES + SIZES[:1] * 9)
NOT_STOCK = set(stock.ALL) - {101}  # Solution 101 is the stock pick at these sizes.
MODEL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "float16"}
MODEL |= {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
MODEL |= {"num_hidden_layers": 3, "vocab_size": 640}


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    gpu = simulated.machine_in(tmp_path, monkeypatch)
    Path("calls.log").write_text("".join(map(call, CALLS.elements())))
    return gpu


@pytest.fixture
def tune(cli, gpu, monkeypatch):
    simulated.without_training(monkeypatch)
    return lambda *more, on="calls.log": cli("tune", on, "-o", "out", "--max-timings", 40, *more)


def timings(name="timings.csv"):
    return list(csv.DictReader(Path("out", name).read_text().splitlines()))


def picks(gpu, library="out/library", sizes=SIZES, **call):
    return [gpu.pick(library, size, **call) for size in sizes]


def checks(gpu):
    """Return how many timings have gone through a library that is on trial."""
    return sum("unchecked" in x["library"] for x in gpu.log)


def contents(folder):
    return {x: x.read_bytes() for x in Path(folder).rglob("*") if x.is_file()}


def test_from_a_log_to_a_faster_library_despite_bad_kernels(cli, gpu, tiny):
    gpu.hang, gpu.crash, gpu.wrong, gpu.flattered = [106], [2], [102], [105]
    gpu.lies = {108: 1e-3}
    # The time of the call that cannot be tuned is a guess, which must not fill the interval.
    Path("calls.log").write_text(Path("calls.log").read_text() * 10)
    Path("more.log").write_text(call(SIZES[0], transposes="TT"))
    options = "-c", tiny, "--max-timings", 90, "--iterations", 7, "--json"
    result = cli("tune", "calls.log", "more.log", "-o", "out", *options).json
    assert result["line"] == f"export HIPBLASLT_TENSILE_LIBPATH={Path('out/library').absolute()}"
    tuned, other = result["problems"]
    faults = {x["index"]: x["why"] for x in tuned["left_out"]}
    assert faults == {106: "timed_out", 2: "crashed", 102: "wrong"}
    assert (other["tuned"], "has no kernels" in other["reason"]) == (False, True)

    for row in tuned["sizes"]:
        for side, library in (("before", "rocm"), ("after", "out/library")):
            assert row[side]["index"] == gpu.pick(library, row["size"]) not in faults
        assert row["speedup"] > 0.98
    truth, (low, high) = true_speedups(gpu, CALLS)[0], result["timed"]["interval"]
    assert 1.2 < low < truth < high < 1.02 * low

    unseen = {tuple(x["size"]) for x in tuned["sizes"] if x["unseen"]}
    taught = (x for x in timings() if x["stage"] not in ("before", "after"))
    assert unseen
    assert not unseen & {tuple(int(x[y]) for y in ("m", "n", "batch", "k")) for x in taught}
    page = Path(result["report"]).read_text()
    assert f"<h1>Ship it: the workload&#39;s kernels run {result['timed']['speedup']:.2f} t" in page
    assert (page.count("<svg"), "M=4096, K=4096" in page, "iterations 7" in page) == (2, True, True)
    assert "impossible times were ignored" in page
    assert len(ms.read_benchmarks("out/timings.csv").sizes) > 20
    assert not any(x.is_symlink() or "unchecked" in x.name for x in Path("out").rglob("*"))


def test_what_is_slower_goes_back_to_stock_and_stays_there_in_a_later_deploy(tune, cli, gpu):
    gpu.slow_in_use = NOT_STOCK
    result = tune("--json").json
    (problem,) = result["problems"]
    assert (problem["handed_back"] > 0, problem["network"]) == (True, False)
    assert min(row["speedup"] for row in problem["sizes"]) > 0.98
    assert "There is no reason to ship it" in Path(result["report"]).read_text()
    assert cli("deploy", "out/selectors", "-o", "again").code == 0
    sizes = [(m, n + more, 1, k) for m, n, _, k in SIZES for more in (0, 5)]
    assert picks(gpu, "rocm", sizes) == picks(gpu, sizes=sizes) == picks(gpu, "again", sizes)


def test_a_gpu_that_slows_down_does_not_turn_a_loss_into_a_gain(tune, gpu):
    def seconds(index, size):
        return math.prod(size) * 1e-13 * (1 if index == 101 else 1.1 if checks(gpu) else 0.9)

    gpu.true_time, gpu.drift = seconds, lambda *_: 1.2 if checks(gpu) > 45 else 1
    assert tune("--json").json["timed"]["speedup"] == pytest.approx(1, abs=0.01)
    assert picks(gpu) == picks(gpu, "rocm")


def test_the_same_command_goes_on_after_an_interruption(tune, gpu, monkeypatch):
    gpu.stop_after = 330
    stopped = tune()
    assert (stopped.code, "the same command goes on" in stopped.err) == (130, True)
    kept = Path("out/timings.csv").read_bytes()
    assert 0 < sum(x["stage"] == "search" for x in timings()) < 40
    result = tune()
    assert "left] going on from" in result.err
    assert result.out.splitlines()[-1].startswith("export HIPBLASLT_TENSILE_LIBPATH=")
    assert Path("out/timings.csv").read_bytes().startswith(kept)
    pairs = [(x["m"], x["n"], x["solution_index"]) for x in timings() if x["stage"] == "search"]
    assert len(set(pairs)) == len(pairs) == 40

    monkeypatch.setenv("HIPBLASLT_TENSILE_LIBPATH", str(Path("out/library").absolute()))
    assert tune("--dry-run", "--json").json["library"].startswith(str(Path("rocm").absolute()))


def test_an_interrupted_check_leaves_the_last_checked_result(tune, gpu):
    gpu.slow_in_use = NOT_STOCK
    tune()
    done, kept = checks(gpu), contents("out")

    def interrupt(*_):
        if checks(gpu) > done + 3:
            raise KeyboardInterrupt
        return 1

    gpu.drift = interrupt
    assert tune().code == 130
    now = contents("out")
    assert {x.name for x in now if now[x] != kept.get(x)} <= {"timings.csv", "progress.json"}


@pytest.mark.parametrize("is_from_an_earlier_release", [False, True])
def test_another_workload_adds_to_the_folder(tune, gpu, is_from_an_earlier_release):
    tune()
    first = picks(gpu)
    if is_from_an_earlier_release:
        Path("out/workload.csv").unlink()
    Path("other.log").write_text(call((2048, 16, 1, 8192), more="--bias_vector") + call(SIZES[0]))
    result = tune("--json", "--rotating", 64, on="other.log").json
    assert "another setting for rotating" in result["notes"][0]
    assert picks(gpu) == first != picks(gpu, "rocm")
    assert [len(x["other_sizes"]) for x in result["problems"]] == [0, 5]
    assert (result["coverage"]["sizes"], result["timed"]["sizes"]) == (2, 2)


def test_a_type_that_is_not_chosen_does_not_get_slower(tune, gpu):
    biased = (4096, 216, 1, 4096)
    gpu.true_time = lambda index, size: (
        1e-3 if size == biased and index != 101 else 1e-4 if index == 101 else 5e-5
    )
    Path("calls.log").write_text("".join(map(call, SIZES)) + call(biased, more="--bias_vector"))
    result = tune("--problem-type", "NN fp16 plain", "--json").json
    assert (result["timed"]["sizes"], result["problems"][0]["network"]) == (6, True)
    assert picks(gpu, sizes=[biased], bias=True) == [101]


def test_sizes_that_the_budget_cannot_check_keep_the_stock_pick(tune, gpu):
    calls = {(m, n, 1, 8192): 1 for m in (1280, 7168) for n in range(8, 648, 8)}
    options = {"on": write_sizes("many.csv", calls)}
    plan = tune("--budget", "60s", "--dry-run", "--json", **options).json["coverage"]
    result = tune("--budget", "60s", "--json", **options).json
    covered = result["coverage"]
    assert (plan["sizes"], covered["sizes"], plan["checked"]["share"] < 0.7) == (160, 160, True)
    checked = {tuple(x["size"]) for x in result["problems"][0]["sizes"] if not x["unseen"]}
    others = [size for size in calls if size not in checked]
    assert len(others) == covered["left_alone"]["sizes"] > 100
    assert picks(gpu, sizes=others) == picks(gpu, "rocm", others)
    work = {size: gpu.true_seconds("rocm", size) for size in calls}
    share = sum(map(work.get, checked)) / sum(work.values())
    assert covered["checked"]["share"] == pytest.approx(share, abs=0.08)
    low, high = result["timed"]["interval"]
    assert 1 < low < true_speedups(gpu, calls)[0] < high


def test_each_size_gets_nearly_the_best_of_the_deployed_kernels(tmp_path, monkeypatch):
    gpu = simulated.machine_in(tmp_path, monkeypatch, change=simulated.with_many_tiles)
    simulated.without_training(monkeypatch)
    calls = {(7168, n, 1, 8192): 80 for n in range(8, 264, 8)}
    ms.tune_workload(write_sizes("sizes.csv", calls), "out", max_timings=200)
    assert simulated.gap_to_the_deployed_kernels(gpu, calls) < 1.03


def test_with_nothing_to_compare_there_is_no_line(tune, gpu):
    def seconds(index, size):
        return 1e300 if checks(gpu) else 1e-4 + index * 1e-7

    gpu.true_time = seconds
    result = tune()
    assert (result.code != 0, "export" in result.out) == (True, False)
    assert not Path("out/library").exists()

    Path("calls.log").write_text(call(SIZES[0], transposes="TT"))
    result = tune("--restart")
    assert (result.code, result.out, "has no kernels" in result.err) == (2, "", True)


def test_a_size_that_stock_cannot_run_keeps_its_pick_and_has_no_weight(tune, gpu):
    gpu.refuse, lacking = [2], stock.IN_EXACT
    result = tune("--json", on=write_sizes("sizes.csv", {**CALLS, lacking: 100})).json
    assert result["coverage"]["left_alone"] == {"sizes": 1, "share": 0}
    assert result["timed"]["speedup"] == pytest.approx(true_speedups(gpu, CALLS)[0], rel=0.01)
    assert picks(gpu, sizes=[lacking]) == [2]


def test_an_impossible_stock_time_does_not_take_the_budget_of_the_other_sizes(tune, gpu):
    def lie_once(count, _):
        rows = timings()
        return 1e290 if len(rows) == 3 and rows[0]["stage"] == "stock" else 1

    gpu.drift = lie_once
    with Path("calls.log").open("a") as log:
        log.write(call(SIZES[2], more="--bias_vector"))
    result = tune("--budget", "2m", "--json").json
    assert max(float(x["time_us"]) for x in timings()) > 1e200
    assert [x["tuned"] for x in result["problems"]] == [True, True]


def test_a_bench_that_goes_quiet_in_the_check_is_an_error(tune, gpu):
    def go_quiet(count, _):
        if checks(gpu):
            gpu.quiet_after = count
        return 1

    gpu.drift = go_quiet
    result = tune()
    assert (result.code, result.out, Path("out/library").exists()) == (2, "", False)
    gpu.drift, gpu.quiet_after = None, math.inf
    assert tune("--json").json["timed"]["speedup"] > 1.2


@pytest.mark.parametrize("change", ["revision", "model", "files"])
def test_another_gpu_or_build_is_noticed(tune, gpu, change):
    gpu.stop_after = 330
    tune()
    kept, gpu.stop_after = timings(), 100
    if change == "files":
        Path(f"rocm/lib/hipblaslt/library/gfx942/{stock.GRID}.co").write_bytes(b"upgraded")
    else:
        setattr(gpu, change, "MI325X")
    result = tune()
    assert (result.code, "--restart" in result.err, timings()) == (2, True, kept)
    assert tune("--restart").code == 130
    assert timings("timings-1.csv") == kept != timings()


def test_an_earlier_builds_folder_guides_the_search_but_is_not_reported(tune, gpu, monkeypatch):
    tune()
    Path("out").rename("old")
    gpu.revision, gpu.slow, priors = "5e6f7a8b", 2.0, []

    def fit(benchmarks, config, *, prior, progress):
        priors.append(prior)
        return simulated.untrained(benchmarks)

    monkeypatch.setattr("mlp_select.tuning.job.fitting.fit", fit)
    result = tune("--from", "old", "--json").json
    assert [x.problem.device.revision for x in priors] == ["1a2b3c4d"]
    assert {x["revision"] for x in timings()} == {result["build"]} == {"5e6f7a8b"}
    assert ms.read_benchmarks("out").prior.speed.size == priors[0].speed.size
    assert "nowhere" in tune("--from", "nowhere", "--dry-run").err


def test_the_budget_is_kept_and_shared_by_the_problem_types(tune, gpu):
    gpu.timing_seconds = 0.5
    with Path("calls.log").open("a") as log:
        log.write(call(SIZES[2], more="--bias_vector"))
    result = tune("--budget", "10m", "--max-timings", 10_000, "--json").json
    assert [x["tuned"] for x in result["problems"]] == [True, True]
    searched = Counter(x["epilogue"] for x in timings() if x["stage"] == "search")
    assert searched["plain"] > searched["bias"] > 30
    assert 400 < result["seconds"] < 660


def test_on_several_gpus_a_size_is_compared_on_one(tune, gpu):
    gpu.gpus = [{}, {"slow": 1.04}, {}]
    result = tune("--devices", "0,1,2", "--json").json
    assert result["timed"]["speedup"] == pytest.approx(true_speedups(gpu, CALLS)[0], rel=0.02)
    first = next(i for i, x in enumerate(gpu.log) if "unchecked" in x["library"])
    used = {(x["size"], x["gpu"]) for x in gpu.log[first:] if x["size"] in SIZES}
    assert (len(used), len({number for _, number in used}) > 1) == (len(SIZES), True)


@pytest.fixture
def serving_gpu(tmp_path, monkeypatch):
    """Return a GPU that has kernels for linear layers, and write the config of a small model."""

    def serve_linear_layers(documents):
        operations = documents["top"]["library"]["rows"][0]["library"]["map"]
        linear, plain = (f"Contraction_l_{x}_Bljk_Cijk_Dijk" for x in ("Alik", "Ailk"))
        operations[linear] = operations[plain]

    gpu = simulated.machine_in(tmp_path, monkeypatch, change=serve_linear_layers)
    simulated.without_training(monkeypatch)
    Path("config.json").write_text(json.dumps(MODEL))
    return gpu


def test_no_gain_is_counted_where_vllm_runs_its_own_kernels(cli, serving_gpu):
    start = "tune", "config.json", "--max-timings", 40, "--json"
    result = cli(*start, "-o", "out", "--tokens", "2,200").json
    (problem,) = result["problems"]
    rows = [x for x in problem["sizes"] if x["calls"]], problem["other_sizes"]
    counts = [{x["size"][1] for x in own} for own in rows]
    assert (counts, [x["tokens"] for x in result["steps"]]) == ([{200}, {2}], [200])
    again = cli("check", "out", "config.json", "--tokens", "2,200", "--json").json
    assert [x["tokens"] for x in again["steps"]] == [200]
    assert [x["tokens"] for x in cli("check", "out", "--json").json["steps"]] == [200]
    refused = cli(*start, "-o", "other", "--tokens", "1,4")
    assert (refused.code, "kernels of its own" in refused.err) == (2, True)


def test_tune_says_first_if_most_of_the_model_runs_elsewhere(cli, serving_gpu):
    quantized = MODEL | {"_name_or_path": "<small>", "quantization_config": {"quant_method": "awq"}}
    Path("config.json").write_text(json.dumps(quantized))
    start = "tune", "config.json", "-o", "out", "--tp", 2, "--tokens", "8,200", "--max-timings", 20
    caveat = "Most of this model's work does not go through hipBLASLt."
    for result in (cli(*start, "--dry-run"), cli(*start)):
        assert result.out.startswith(caveat)
    page = html.unescape(raw := Path("out/report.html").read_text()).partition("<body>")[2]
    assert page.index(caveat) < page.index("<h2>") and "<small>" not in raw
    for fact in ("<small> (LlamaForCausalLM)", "--tp 2", datetime.date.today().isoformat()):
        assert fact in page


def test_a_models_config_gives_the_time_saved_for_each_step(cli, serving_gpu):
    gpu = serving_gpu
    options = "--tp", 2, "--tokens", "8,200", "--max-timings", 40, "--json"
    result = cli("tune", "config.json", "-o", "out", *options).json
    layers = {(1536, 1024): 3, (1024, 512): 3, (4096, 1024): 3, (1024, 2048): 3, (320, 1024): 1}
    assert [x["tokens"] for x in result["steps"]] == [8, 200]
    for key, library in (("before_us", "rocm"), ("after_us", "out/library")):
        times = {x: gpu.true_seconds(library, (x[0], 8, 1, x[1]), transposes="TN") for x in layers}
        truth = 1e6 * sum(times[x] * layers[x] for x in layers)
        assert result["steps"][0][key] == pytest.approx(truth, rel=0.01)
    assert "for each step of the model" in Path(result["report"]).read_text()


def test_check_times_a_folder_again_and_changes_nothing(tune, cli, gpu):
    tuned = tune("--json").json
    shutil.move("out", "moved")
    kept = contents("moved")
    again = cli("check", "moved", "--min-speedup", 1.1, "--json").json
    assert again["timed"]["speedup"] == pytest.approx(tuned["timed"]["speedup"], rel=0.01)
    assert cli("check", "moved", "--min-speedup", 50).code == 1

    new = {(4096, 24, 1, 4096): 1}
    result = ms.check_tuned("moved/library", write_sizes("new.csv", new))
    assert result.speedup == pytest.approx(true_speedups(gpu, new, "moved")[0], rel=0.01)
    gpu.slow_in_use = NOT_STOCK
    slower = cli("check", "moved", "--min-speedup", 1)
    assert (slower.code, "Do not ship it" in slower.out, contents("moved")) == (1, True, kept)

    gpu.slow_in_use = []
    Path("moved/workload.csv").unlink()  # An earlier release did not write it.
    assert cli("check", "moved", "--json").json["timed"]["sizes"] == len(SIZES)
    Path(f"rocm/lib/hipblaslt/library/gfx942/{stock.GRID}.co").write_bytes(b"upgraded")
    stale = cli("check", "moved")
    assert (stale.code, "is stale" in stale.err) == (2, True)
    assert "no such folder" in cli("check", "out").err


def test_a_dry_run_needs_no_program_and_writes_nothing(tune):
    Path("rocm/bin/hipblaslt-bench").unlink()
    assert "hipblaslt-benchmarks" in tune().err
    shutil.rmtree("out", ignore_errors=True)
    with Path("calls.log").open("a") as log:
        log.write(call(SIZES[-1], transposes="TT") * 50)
    plan, lacking = tune("--dry-run", "--json").json["problems"]
    assert [plan[x] for x in ("sizes", "calls", "varies", "kernels")] == [6, 15, "N", 11]
    assert (plan["guessed_share"], lacking["seconds"], bool(lacking["reason"])) == (1, 0, True)
    Path("calls.log").write_text("64 64 64\n")
    assert "NN fp16 plain" in tune("--dry-run", "--problem-type", "NN fp16").out
    assert not Path("out").exists()


def test_a_size_list_needs_a_problem_type(tune):
    Path("calls.log").write_text("64 64 64\n")
    result = tune()
    assert (result.code, "--problem-type" in result.err) == (2, True)


def test_a_folder_of_others_and_an_old_install_are_refused_before_any_timing(tune):
    Path("out").mkdir()
    Path("out/report.html").write_text("mine")
    assert "tune did not write it" in tune().err
    Path("out/report.html").unlink()
    Path("rocm/.info").mkdir()
    Path("rocm/.info/version").write_text("6.4.2")
    assert "needs ROCm 7.0" in tune().err
    assert timings() == []


def test_over_the_golden_library(tune, gpu, shared):
    install = shared / "golden/stock/library"
    log = (call(x, b="f8_fnuz_r", more="--scaleA 1 --scaleB 1") for x in SIZES)
    Path("calls.log").write_text("".join(log))
    result = tune("--library", install, "--max-timings", 200, "--json").json
    kind = {"types": ("f16_r", "f8_fnuz_r", "f16_r", "f16_r"), "scale": 1}
    times = [
        [gpu.true_seconds(x, size, **kind) for x in (install, "out/library")] for size in SIZES
    ]
    speedups = [before / after for before, after in times]
    assert min(speedups) > 0.98
    assert max(speedups) > 1.1
    assert result["timed"]["worst"] == pytest.approx(min(speedups), abs=0.02)


@pytest.mark.parametrize("seed", range(len(simulated.FAULTS)), ids=simulated.FAULTS)
def test_on_a_faulty_gpu_no_size_gets_slower_and_the_truth_is_in_the_interval(
    seed, tmp_path, monkeypatch
):
    verdict = simulated.run_on_a_faulty_gpu(seed, tmp_path, monkeypatch, sizes=6)
    assert verdict.true_worst > 0.97
    assert verdict.is_covered
