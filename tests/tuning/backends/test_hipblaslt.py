"""The hipBLASLt backend, against the simulated bench."""

import tempfile
from collections import defaultdict
from pathlib import Path

import pytest
import simulated_bench
import simulated_tuning
import stock
import yaml

import mlp_select as ms
from mlp_select.data.timings import Pair
from mlp_select.tuning.backends.backend import Unsupported
from mlp_select.tuning.backends.hipblaslt.program import BenchSettings, Entries, as_yaml, find_bench
from mlp_select.tuning.backends.options import BackendOptions
from mlp_select.tuning.backends.process import ProgramFails
from mlp_select.tuning.job.options import choose_backend

SIZES = [(m, n, 1, k) for m, k in ((4096, 4096), (1024, 512)) for n in (2048, 200, 64, 8)]
LOG = "".join(map(stock.call, SIZES))
BENCH, LIBRARY = Path("rocm/bin/hipblaslt-bench"), Path("rocm/lib/hipblaslt/library")
LOGGED = (
    "hipblaslt-bench --api_method c -m 640 -n 48 -k 320 --lda 384 --ldb 320 --stride_a 0 "
    "--alpha 1.000000 --beta 0.000000 --transA T --transB N --batch_count 4 --scaleA 1 --scaleB 1 "
    "--bias_vector --bias_source d --a_type f8_fnuz_r --b_type f8_fnuz_r --c_type bf16_r "
    "--d_type bf16_r --scale_type f32_r --bias_type bf16_r --compute_type f32_r "
    "--algo_method index --solution_index 5 --activation_type relu --iters 1000"
)


@pytest.fixture(autouse=True)
def rocm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    for name in ("HIPBLASLT_TENSILE_LIBPATH", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    stock.install(LIBRARY)
    simulated_bench.program(BENCH)


@pytest.fixture
def gpu(monkeypatch):
    return simulated_bench.in_this_process(monkeypatch, fake_clock=True, noise=0)


def read(log):
    Path("calls.log").write_text(log)
    workload = ms.read_workload("calls.log")
    sizes = map(tuple, workload.sizes.tolist())
    return workload.problems[0], dict(zip(sizes, workload.arguments, strict=True))


def start(log=LOG, **options):
    backend, devices = choose_backend(BackendOptions(**options)), []
    backend.start(devices.append)
    problem, logged = read(log)
    backend.device = devices[-1]
    return backend, backend.timer(*backend.problems([problem]), logged)


def pairs(timer, indices, sizes=SIZES[:1]):
    return [Pair(x, y) for x in sizes for y in timer.kernels if y.index in indices]


def entry_of(line, stage="search"):
    problem, logged = read(line + "\n")
    entry = Entries(problem, logged, BenchSettings(0)).timing(Pair(*logged), stage)
    return yaml.safe_load(as_yaml([entry]))[0]


def test_a_logged_call_is_timed_as_it_was_made():
    expected = yaml.safe_load(
        "{function: matmul, transA: T, transB: N, a_type: f8_fnuz_r, b_type: f8_fnuz_r, "
        "c_type: bf16_r, d_type: bf16_r, compute_type: c_f32_r, scale_type: f32_r, alpha: 1, "
        "beta: 0, scaleA: 1, scaleB: 1, bias_vector: true, bias_source: d, bias_type: bf16_r, "
        "activation_type: relu, lda: 384, ldb: 320, stride_a: 0, stride_b: 15360, algo_method: 0}"
    )
    assert entry_of(LOGGED).items() >= expected.items()


@pytest.mark.parametrize("value", ["bf16_r", "relu", "384", "1.000000"])
def test_only_plain_values_of_a_log_reach_the_program(value):
    with pytest.raises(ms.InputError):
        entry_of(LOGGED.replace(value, "$(reboot)"))


def test_a_problem_type_alone_gives_a_call():
    problem = ms.Problem("NN", "fp16*fp8>fp16", epilogue="scaled", device=ms.Device("gfx942"))
    expected = {"a_type": "f16_r", "b_type": "f8_fnuz_r", "compute_type": "c_f32_r", "scaleB": 1}
    assert Entries(problem, {}, BenchSettings(0)).call(SIZES[0]).items() >= expected.items()


def test_block_scaled_results_are_checked_with_values_that_every_build_takes():
    assert entry_of(LOGGED, "verify")["initialization"] == "rand_int"
    assert entry_of(LOGGED.replace("--scaleA 1", "--scaleA 3"), "verify")["initialization"] == "hpl"


def test_the_program_is_found_on_the_path_or_in_the_install(tmp_path, monkeypatch):
    assert find_bench(None) == BENCH.absolute()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert find_bench(simulated_bench.program(tmp_path / "bin" / BENCH.name)) == find_bench(None)
    with pytest.raises(ms.InputError, match="is not a program"):
        find_bench(tmp_path / "missing")
    monkeypatch.setenv("PATH", "")
    BENCH.unlink()
    with pytest.raises(ms.InputError, match=r"Install .* hipblaslt-benchmarks"):
        find_bench(None)


def test_a_real_process_with_all_its_traps_and_no_system_pyyaml(tmp_path, monkeypatch):
    (tmp_path / "a b").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "a b"))
    monkeypatch.setenv("HIPBLASLT_TUNING_FILE", str(tmp_path / "winners.txt"))
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    faults = {"crash": [104], "wrong": [102], "refuse": [103], "system_yaml": False}
    simulated_bench.program(BENCH, noise=0, **faults)
    with pytest.raises(ProgramFails, match="install the package python3-yaml"):
        start()
    simulated_bench.program(BENCH, noise=0, generator=True, **faults)
    backend, timer = start(stock.call(size := (640, 48, 1, 1000)))
    timings = timer.run(pairs(timer, (100, 101, 102, 103, 104, 107), [size]), "verify")
    timings = {x.kernel.index: x for x in timings}
    assert {index: x.status for index, x in timings.items()} == {
        **{100: "ok", 101: "ok", 102: "wrong", 104: "crashed"},
        **{103: "cannot_run", 107: "cannot_run"},
    }
    expected = simulated_bench.Machine().true_seconds(LIBRARY, size, 101)
    assert timings[101].seconds == pytest.approx(expected, rel=1e-4)
    assert backend.device == ms.Device("gfx942", "MI300X", revision="1a2b3c4d")


def test_a_bench_that_finds_no_solution_for_anything_is_an_error(gpu):
    _, timer = start()
    gpu.quiet_after, kept = gpu.counts[0] + 3, []
    with pytest.raises(ProgramFails, match=r"no longer does(.|\n)*NO solution found"):
        kept.extend(timer.run(pairs(timer, (100, 101), SIZES), "search"))
    assert [x.status for x in kept] == ["ok"] * 3
    with pytest.raises(Unsupported, match="runs none of its calls"):
        start()


def test_the_settings_reach_every_timing_and_the_report(gpu):
    backend, timer = start(rotating=0, iterations=50, initialization="HPL")
    list(timer.run(pairs(timer, (100, 101)), "confirm"))
    timed = [x for x in gpu.log[1:] if not x["norm_check"]]
    assert {(x["rotating"], x["iters"], x["initialization"]) for x in timed} == {(0, 50, "hpl")}
    shown = {"rotating_mib": 0, "iterations": 50, "initialization": "hpl"}
    assert backend.settings.items() >= shown.items()


def test_a_call_that_the_bench_changes_is_not_tuned(gpu):
    log = stock.call((256, 64, 8, 512), "--stride_a 0 --stride_b 64")
    start(log)
    assert {(x["stride_a"], x["stride_b"]) for x in gpu.log if x["batch_count"] == 8} == {(0, 64)}
    gpu.ignores_any_stride = True
    with pytest.raises(Unsupported, match="stride_a 131072 instead of 0"):
        start(log)


def log_from(library, gpu, **call):
    picks = (gpu.pick(library, size, **call) for size in SIZES)
    flags = (f"--algo_method index --solution_index {x}" for x in picks)
    return "".join(map(stock.call, SIZES, flags))


def renumber(documents):
    for name in (stock.EXACT, stock.GRID):
        for item in (*documents[name]["solutions"], *documents[name]["library"]["rows"]):
            for entry in item["library"]["table"] if "library" in item else [item]:
                entry["index"] += 1000


def test_a_log_from_another_copy_of_hipblaslt_stops_the_run(gpu, tmp_path, monkeypatch):
    assert not start(log_from(LIBRARY, gpu))[0].notes
    assert not start(log_from(LIBRARY, gpu, workspace=0))[0].notes
    wheel = stock.install(tmp_path / "site/torch/lib/hipblaslt/library", change=renumber)
    (tmp_path / "site/torch/__init__.py").touch()
    log = log_from(wheel, gpu)
    with pytest.raises(ms.InputError, match=r"do not match the log.*PyTorch's wheels"):
        start(log)
    monkeypatch.syspath_prepend(tmp_path / "site")
    with pytest.raises(ms.InputError, match=r"matches another copy.*torch/lib"):
        start(log)
    start(log, library=wheel)
    start(log, match_log=False)
    (note,) = start(log.splitlines(True)[0] + "".join(log_from(LIBRARY, gpu).splitlines(True)[1:]))[
        0
    ].notes
    assert "the log has solution 1101" in note


def test_a_list_of_sizes_passes_the_trial(gpu):
    _, timer = start("640 48 320\n64 64 64\n", problem_type="NN fp16")
    assert (timer.problem.type_label, timer.has_stock) == ("NN fp16 plain", True)


def test_a_library_with_no_pick_at_the_workloads_sizes_passes_the_trial(gpu):
    def only_exact_entries(documents):
        documents[stock.GRID]["library"] = stock.rows()

    _, timer = start(library=stock.install(Path("exact"), change=only_exact_entries))
    assert [x.status for x in timer.run([Pair(SIZES[0])], "stock")] == ["cannot_run"]


def test_a_patched_copy_that_is_not_loaded_stops_the_run(gpu):
    gpu.fixed_library = LIBRARY
    with pytest.raises(ms.InputError, match=r"has no effect.*HIPBLASLT_TENSILE_LIBPATH"):
        start()


def test_the_trial_outlasts_bad_kernels(gpu):
    gpu.hang, gpu.crash, gpu.refuse = [100], [102], [103, 104]
    assert not start()[0].notes


def test_a_stock_pick_that_is_not_among_our_kernels_stops_the_run(gpu):
    def shard_for_80_cus(documents):
        documents["cu80"] = documents.pop(stock.OTHER)
        node = {"type": "Placeholder", "value": "cu80"}
        documents["top"]["library"]["rows"].insert(
            0, stock.row({"type": "CUCount", "value": 80}, node)
        )

    gpu.name, gpu.cu_count = "AMD Radeon Graphics", 80
    library = stock.install(Path("partitioned"), change=shard_for_80_cus)
    with pytest.raises(ms.InputError, match=r"solution 200, which is not among.*MI308X"):
        start(library=library)
    gpu.name = "AMD Instinct MI300X VF"
    assert [x.index for x in start(library=library, gpu="MI308X")[1].kernels] == [200]


@pytest.mark.parametrize("ignores_workspace", [False, True])
def test_stream_k_is_timed_with_the_workspace_that_it_will_get(gpu, ignores_workspace):
    def add_stream_k(documents):
        documents[stock.GRID]["solutions"] += [
            stock.solution(index, (256, 256), streamK=3) for index in (110, 111)
        ]

    gpu.ignores_workspace = ignores_workspace
    library, sizes = stock.install(Path("streamed"), change=add_stream_k), SIZES[:2]
    for workspace in (32 * stock.MIB, 76 * stock.MIB):
        _, timer = start(library=library, workspace=workspace)
        timings = list(timer.run(pairs(timer, (101, 110, 111), sizes), "search"))
        assert len(timings) == 6
        for size, kernel, _, _, seconds in timings:
            true = gpu.true_seconds(library, size, kernel.index, workspace=workspace)
            assert seconds == pytest.approx(true, rel=1e-4)
        gpu.refuse = [100]  # The control for this refusal must be one that runs by index.
        assert next(timer.run(pairs(timer, (100,)), "search")).status == "cannot_run"
        gpu.refuse = []


def gpus_by_size(log):
    found = defaultdict(set)
    for row in log:
        found[row["size"]].add(row["gpu"])
    return found


def test_four_gpus_share_the_work_and_each_size_stays_on_one(gpu):
    gpu.gpus = [{"slow": x} for x in (1, 1.02, 0.98, 1.04)]
    backend, timer = start(devices="0-3")
    list(timer.run([Pair(x) for x in SIZES], "stock"))
    gpu.log.clear()
    assert len(list(timer.run(pairs(timer, (100, 101), SIZES), "search"))) == 16
    assert [sum(x["gpu"] == i for x in gpu.log) for i in range(4)] == [4] * 4
    list(timer.run(pairs(timer, (102,), SIZES[::-2]), "confirm"))
    assert {len(x) for x in gpus_by_size(gpu.log).values()} == {1}
    assert (backend.workers, backend.notes) == (4, [])


@pytest.mark.parametrize(
    "fault", [{"slow": 1.2}, {"slow": 0.5}, {"quiet_after": 0}, {"crash_after": 0}, None]
)
@pytest.mark.parametrize("position", [0, 2])
def test_a_gpu_that_fails_or_stands_out_is_dropped(gpu, fault, position):
    gpu.noise, gpu.gpus = 0.02, [{}] * 4
    devices = [0, 1, 2, 3]
    if fault is None:
        devices[position] = 9
    else:
        gpu.gpus[position] = fault
    backend, timer = start(devices=devices)
    for size, kernel, _, _, seconds in timer.run(pairs(timer, (100, 101), SIZES), "search"):
        assert seconds == pytest.approx(gpu.true_seconds(LIBRARY, size, kernel.index), rel=0.1)
    (note,) = backend.notes
    assert (backend.workers, note.split(":")[0]) == (3, f"GPU {devices[position]} was dropped")


def test_noise_alone_drops_no_gpu(gpu):
    gpu.noise, gpu.gpus = 0.08, [{}] * 4
    backend, timer = start(devices="0-3")
    for _ in range(20):
        gpu.clocks[0] += 1000
        list(timer.run(pairs(timer, (100, 101, 102)), "search"))
    assert backend.workers == 4


def test_a_gpu_that_fails_midway_loses_no_timing_and_mixes_no_comparison(gpu):
    gpu.gpus = [{}, {}, {}]
    backend, timer = start(devices="0-2")
    backend._libpath, asked = LIBRARY, pairs(timer, (100, 101), SIZES)
    list(timer.run(asked[:1], "search"))
    gpu.gpus[1] = {"quiet_after": gpu.counts[1] + 3}
    assert sorted(map(str, (Pair(*x[:2]) for x in timer.run(asked, "search")))) == sorted(
        map(str, asked)
    )

    assert len(list(timer.run([Pair(x) for x in SIZES], "before"))) == 8
    gpu_of = {x["size"]: x["gpu"] for x in gpu.log[-8:]}
    gpu.gpus[2] = {"crash_after": 0}
    after = [x.size for x in timer.run([Pair(x) for x in SIZES], "after")]
    assert after == [x for x in SIZES if gpu_of[x] == 0]
    gpu.crash_after = 0
    with pytest.raises(ProgramFails, match="GPU 0: what ran before"):
        list(timer.run(asked, "search"))


@pytest.mark.parametrize("other", [{"model": "MI308X"}, {"architecture": "gfx950"}])
def test_unlike_gpus_are_refused(gpu, other):
    gpu.gpus = [{}, {}, other]
    with pytest.raises(ms.InputError, match=r"of one kind(.|\n)*GPU 2: "):
        start(devices="0-2")


def test_the_flags_reach_the_gpus_and_the_report(gpu, cli, monkeypatch):
    simulated_tuning.without_training(monkeypatch)
    gpu.gpus = [{}, {"slow": 1.04}, {"slow": 1.5}, {}]
    Path("calls.log").write_text(LOG)
    flags = "--devices 0,1,2,3 --rotating 77 --iterations 55 --initialization hpl --max-timings 60"
    result = cli("tune", "calls.log", "-o", "out", "--json", *flags.split()).json
    page = Path(result["report"]).read_text()
    assert all(x in page for x in ("GPU 2 was dropped", "77", "55", "hpl"))
    assert {(x["rotating"], x["iters"]) for x in gpu.log if x["M"] != 128} == {(77, 55)}
    true, _ = simulated_tuning.true_speedups(gpu, dict.fromkeys(SIZES, 1))
    assert result["timed"]["speedup"] == pytest.approx(true, rel=0.01)
