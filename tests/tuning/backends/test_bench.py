"""The hipblaslt-bench runner, against the simulated program in a process of its own."""

import pytest
import simulated_bench
import yaml

import mlp_select as ms
from mlp_select.tuning.backends.hipblaslt.bench import find_bench
from mlp_select.tuning.backends.hipblaslt.bench_yaml import as_yaml, call_entry, layout_entry

SIZE = (640, 48, 1, 1000)
LOGGED = (
    "hipblaslt-bench --api_method c -m 640 -n 48 -k 320 --lda 384 --ldb 320 --stride_a 0 "
    "--alpha 1.000000 --beta 0.000000 --transA T --transB N --batch_count 1 --scaleA 1 --scaleB 1 "
    "--bias_vector --bias_source d --a_type f8_fnuz_r --b_type f8_fnuz_r --c_type bf16_r "
    "--d_type bf16_r --scale_type f32_r --bias_type bf16_r --compute_type f32_r "
    "--algo_method index --solution_index 5 --activation_type relu --iters 1000"
)


def entry_of(line, tmp_path):
    (tmp_path / "calls.log").write_text(line + "\n")
    workload = ms.read_workload(tmp_path / "calls.log")
    (problem,), (arguments,) = workload.problems, workload.arguments
    return yaml.safe_load(as_yaml([call_entry(problem, arguments) | layout_entry(arguments)]))[0]


def test_a_logged_call_is_timed_as_it_was_made(tmp_path):
    assert entry_of(LOGGED, tmp_path) == yaml.safe_load(
        "{function: matmul, transA: T, transB: N, a_type: f8_fnuz_r, b_type: f8_fnuz_r, "
        "c_type: bf16_r, d_type: bf16_r, compute_type: c_f32_r, scale_type: f32_r, alpha: 1, "
        "beta: 0, scaleA: 1, scaleB: 1, bias_vector: true, bias_source: d, bias_type: bf16_r, "
        "activation_type: relu, lda: 384, ldb: 320}"
    )


@pytest.mark.parametrize("value", ["bf16_r", "relu", "384", "1.000000"])
def test_only_plain_values_of_a_log_reach_the_program(value, tmp_path):
    with pytest.raises(ms.InputError):
        entry_of(LOGGED.replace(value, "$(reboot)"), tmp_path)


def test_a_problem_type_alone_gives_a_call():
    problem = ms.Problem("NN", "fp16*fp8>fp16", epilogue="scaled", device=ms.Device("gfx942"))
    expected = {"a_type": "f16_r", "b_type": "f8_fnuz_r", "compute_type": "c_f32_r", "scaleB": 1}
    assert call_entry(problem, {}).items() >= expected.items()


def test_the_program_is_found_on_the_path_or_in_the_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    with pytest.raises(ms.InputError, match=r"Install .* hipblaslt-benchmarks"):
        find_bench(None)
    for folder in ("rocm/bin", "bin"):
        program = simulated_bench.program(tmp_path / folder / "hipblaslt-bench")
        assert find_bench(None) == program
    with pytest.raises(ms.InputError, match="is not a program"):
        find_bench(tmp_path / "missing")
