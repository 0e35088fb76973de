"""`mlp-select tune` over an install, with the simulated hipblaslt-bench.

The program runs inside this process here, for speed. test_bench.py starts it as a real one.
"""

import csv
from collections import Counter
from pathlib import Path

import pytest
import simulated_bench
import stock

import mlp_select as ms
from mlp_select.tensile.stock import open_library

SIZES = [(m, n, 1, k) for m, k in ((1024, 512), (4096, 4096)) for n in (8, 200, 2048)]


def call(size, *, b="f16_r", transposes="NN", more=""):
    m, n, _, k = size
    return (
        f"hipblaslt-bench -m {m} -n {n} -k {k} --transA {transposes[0]} --transB {transposes[1]} "
        f"--a_type f16_r --b_type {b} --c_type f16_r --d_type f16_r --compute_type f32_r {more}\n"
    )


@pytest.fixture
def gpu(monkeypatch):
    return simulated_bench.in_this_process(monkeypatch)


@pytest.fixture
def tune(cli, gpu, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    monkeypatch.delenv("HIPBLASLT_TENSILE_LIBPATH", raising=False)
    stock.install(tmp_path / "rocm/lib/hipblaslt/library", newer=True)
    simulated_bench.program(tmp_path / "rocm/bin/hipblaslt-bench")
    Path("calls.log").write_text("".join(map(call, SIZES)) + call(SIZES[0]) * 9)
    return lambda *more: cli(
        "tune", "calls.log", "-o", "out", "-c", tiny, "--max-timings", 90, *more
    )


def lookups(problem=stock.PROBLEM, install="rocm"):
    folders = install, "out/library"
    return [open_library(x).lookup(problem, workspace=32 * stock.MIB) for x in folders]


def true_seconds(lookup, size, index=None):
    return simulated_bench.seconds(lookup.kernel(index or lookup.pick(size)), size)


def timings(name="timings.csv"):
    return list(csv.DictReader(Path("out", name).read_text().splitlines()))


def test_from_a_log_to_a_faster_library_despite_bad_kernels(tune, gpu):
    gpu.hang, gpu.crash, gpu.wrong, gpu.flattered = [106], [2], [102], [105]
    with Path("calls.log").open("a") as log:
        log.write(call(SIZES[0], transposes="TT"))
    result = tune("--json").json
    assert result["line"] == f"export HIPBLASLT_TENSILE_LIBPATH={Path('out/library').absolute()}"
    tuned, other = result["problems"]
    faults = {x["index"]: x["why"] for x in tuned["left_out"]}
    assert faults == {106: "timed_out", 2: "crashed", 102: "wrong"}
    assert (other["tuned"], "has no kernels" in other["reason"]) == (False, True)

    before, after = lookups()
    for row in tuned["sizes"]:
        for side, lookup in (("before", before), ("after", after)):
            assert row[side]["index"] == lookup.pick(row["size"]) not in faults
        assert row["speedup"] > 0.98
    calls = Counter(SIZES + SIZES[:1] * 9)
    totals = [sum(n * true_seconds(x, y) for y, n in calls.items()) for x in (before, after)]
    assert result["timed"]["speedup"] == pytest.approx(totals[0] / totals[1], rel=0.01)
    assert totals[0] > 1.2 * totals[1]

    unseen = {tuple(x["size"]) for x in tuned["sizes"] if x["unseen"]}
    taught = (x for x in timings() if x["stage"] not in ("before", "after"))
    assert unseen
    assert not unseen & {tuple(int(x[y]) for y in ("m", "n", "batch", "k")) for x in taught}
    assert f"{result['timed']['speedup']:.2f} times as fast" in Path(result["report"]).read_text()
    assert len(ms.read_benchmarks("out/timings.csv").sizes) > 20


def test_what_is_slower_in_the_new_library_goes_back_to_stock(tune, gpu):
    gpu.slow_in_use = set(stock.ALL) - {101}  # which is the stock pick at these sizes
    (problem,) = tune("--json").json["problems"]
    assert problem["handed_back"] > 0
    assert not problem["network"]
    before, after = lookups()
    sizes = [(m, n + more, 1, k) for m, n, _, k in SIZES for more in (0, 5)]
    assert list(map(after.pick, sizes)) == list(map(before.pick, sizes))
    assert min(row["speedup"] for row in problem["sizes"]) > 0.98


def test_the_same_command_goes_on_after_an_interruption(tune, gpu, monkeypatch):
    gpu.stop_after = 400
    stopped = tune()
    assert (stopped.code, "the same command goes on" in stopped.err) == (130, True)
    kept = Path("out/timings.csv").read_bytes()
    assert 20 < sum(x["stage"] == "search" for x in timings()) < 90
    result = tune()
    assert "left] going on from" in result.err
    assert result.out.splitlines()[-1].startswith("export HIPBLASLT_TENSILE_LIBPATH=")
    assert Path("out/timings.csv").read_bytes().startswith(kept)
    pairs = [(x["m"], x["n"], x["solution_index"]) for x in timings() if x["stage"] == "search"]
    assert len(set(pairs)) == len(pairs) == 90

    monkeypatch.setenv("HIPBLASLT_TENSILE_LIBPATH", str(Path("out/library").absolute()))
    assert tune("--dry-run", "--json").json["library"].startswith(str(Path("rocm").absolute()))


@pytest.mark.parametrize("change", ["revision", "model", "files"])
def test_another_gpu_or_build_is_noticed(tune, gpu, change):
    gpu.stop_after = 60
    tune()
    kept, gpu.stop_after = timings(), 30
    if change == "files":
        Path(f"rocm/lib/hipblaslt/library/gfx942/{stock.GRID}.co").write_bytes(b"upgraded")
    else:
        setattr(gpu, change, "MI325X")
    result = tune()
    assert (result.code, "--restart" in result.err, timings()) == (2, True, kept)
    assert tune("--restart").code == 130
    assert timings("timings-1.csv") == kept != timings()


def test_the_budget_is_kept_and_shared_by_the_problem_types(tune, monkeypatch):
    """On a clock that only the simulated program moves: a second for each timing."""
    clock, block = [0], simulated_bench._block

    def slow_block(*arguments):
        clock[0] += 1
        return block(*arguments)

    monkeypatch.setattr(simulated_bench, "_block", slow_block)
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    with Path("calls.log").open("a") as log:
        log.write(call(SIZES[-1], more="--bias_vector"))
    result = tune("--budget", "10m", "--max-timings", 10_000, "--json").json
    assert [x["tuned"] for x in result["problems"]] == [True, True]
    searched = Counter(x["epilogue"] for x in timings() if x["stage"] == "search")
    assert searched["plain"] > searched["bias"] > 30
    assert 500 < result["seconds"] < 650


def test_a_dry_run_needs_no_program_and_writes_nothing(tune):
    Path("rocm/bin/hipblaslt-bench").unlink()
    assert "hipblaslt-benchmarks" in tune().err
    (plan,) = tune("--dry-run", "--json").json["problems"]
    assert [plan[x] for x in ("sizes", "calls", "varies", "kernels")] == [6, 15, "N", 11]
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


def test_over_the_golden_library(tune, shared):
    install = shared / "golden/stock/library"
    log = (call(x, b="f8_fnuz_r", more="--scaleA 1 --scaleB 1") for x in SIZES)
    Path("calls.log").write_text("".join(log))
    result = tune("--library", install, "--max-timings", 200, "--json").json
    problem = ms.Problem("NN", "fp16*fp8>fp16", epilogue="scaled", device=stock.PROBLEM.device)
    before, after = lookups(problem, install)
    speedups = [true_seconds(before, x) / true_seconds(after, x) for x in SIZES]
    assert min(speedups) > 0.98
    assert max(speedups) > 1.1
    assert result["timed"]["worst"] == pytest.approx(min(speedups), abs=0.02)
