"""Client logs, hipblaslt-bench output, TunableOp files and workloads."""

import numpy as np
import pytest
from samples import NAMES, cells_of, notes_of, wide_csv

import mlp_select as ms

A, B = (128, 64, 2, 32), (16, 16, 1, 16)
CLIENT = """\
# Detected GPU 0 with ISA: gfx942
run,problem-progress,solution-progress,problem-sizes,solution,validation,time-us,gflops,end
0,0/1,0/3,Solution Skipped (slow or doing restoration): slow
0,0/1,1/3,"(128,64,2,32)",good,PASSED,1,50,x
0,0/1,2/3,"(128,64,2,32)",wrong,FAILED,1,99,x
chatter
0,1/1,1/3,"(16,16,16)",good,NO_CHECK,1,7,x
0,1/1,2/3,"(16,16,16)",wrong,DID_NOT_SATISFY_ASSERTS,,,x
0,1/1,3/3,"(16,16,16)",cut,PASSED,1,1"""
TUNABLEOP = """\
Validator,GCN_ARCH_NAME,gfx942:sramecc+
GemmTunableOp_Half_TN,tn_128_64_32_B_2_ld_1_1_1,Gemm_Rocblas_-9,0.5
GemmTunableOp_Half_TN,tn_16_16_16,Default,0.1
GemmTunableOp_Half_TN,tn_16_16_16,Default,0.2
"""
CALL = (
    "hipblaslt-bench -m {} -n {} --batch_count {}  -k {} --bias_vector --alpha -1 "
    "--transA {t} --transB N --a_type f16_r --b_type f16_r --d_type f16_r\n"
)


def bench(size, speed, name):
    return (
        "[0]:transA,transB,m,n,batch_count,k,d_type,hipblaslt-Gflops,us,CPU-Gflops\n"
        f"    N,N,{','.join(map(str, size))},f16_r,{speed},10.,9999\n"
        f"    --Solution index: 7\n    --Solution name:  {name}\n    --kernel name: code\n"
    )


def write(tmp_path, text, name="run.log"):
    (tmp_path / name).write_text(text)
    return tmp_path / name


def test_client_log(tmp_path):
    benchmarks = ms.read_benchmarks(write(tmp_path, CLIENT))
    assert cells_of(benchmarks) == {
        (A, "slow"): 0,
        (A, "good"): 50,
        (A, "wrong"): -1,
        (B, "good"): 7,
        (B, "wrong"): -1,
    }
    assert (benchmarks.kind, benchmarks.problem.device.architecture, notes_of(benchmarks)) == (
        "timings",
        "gfx942",
        {"cut_row": 1},
    )


def test_bench_output_with_several_solutions(tmp_path):
    text = (
        bench(A, 10, "x")
        + bench(A, 20, "y")
        + bench(A, 30, "y")
        + "Winner: \n"
        + bench(A, 30, "y")
        + bench(B, 5, "x")
    )
    benchmarks = ms.read_benchmarks(write(tmp_path, text))
    assert cells_of(benchmarks) == {(A, "x"): 10, (A, "y"): 25}
    assert notes_of(benchmarks) == {"winner_repeat": 1, "repeats": 1, "baseline": 1}


def test_one_kernel_for_each_size_is_a_baseline(tmp_path):
    benchmarks = ms.read_benchmarks(write(tmp_path, bench(A, 10, "x") + bench(B, 5, "y")))
    assert benchmarks.kind == "baseline"
    with pytest.raises(ms.InputError, match="not proof of a winner"):
        ms.fit(benchmarks)
    wide_csv(tmp_path / "tuned.csv", NAMES[:2], [(A, [40, 20]), ((1, 1, 1, 1), [1, 1])])
    both = ms.read_benchmarks(tmp_path)
    assert both.kernels == tuple(NAMES[:2])
    np.testing.assert_array_equal(both.baseline, [10, np.nan])


def test_tunableop_is_winners_and_a_workload(tmp_path):
    path = write(tmp_path, TUNABLEOP, "results.csv")
    benchmarks = ms.read_benchmarks(path)
    assert cells_of(benchmarks) == {(A, "Gemm_Rocblas_-9"): 1, (B, "Default"): 1}
    assert (benchmarks.kind, benchmarks.problem.device.architecture, benchmarks.problem.types) == (
        "winners",
        "gfx942",
        "fp16",
    )
    assert ms.read_workload(path).calls.tolist() == [1, 2]
    untuned = write(tmp_path, "GemmTunableOp_float_NN,nn_16_16_16_ld_1_1_1\n", "untuned.csv")
    assert ms.read_workload(untuned).sizes.tolist() == [list(B)]
    with pytest.raises(ms.InputError, match="`workload`"):
        ms.read_benchmarks(untuned)


@pytest.mark.parametrize(
    "text",
    [
        CALL.format(*A, t="N") * 3 + "noise\n" + CALL.format(*B, t="N"),
        "- { function: matmul, M: 128, N: 64, K: 32, : , : , batch_count: 2, call_count: 3 }\n"
        "- { function: matmul, M: 16, N: 16, K: 16, call_count: 1 }\n",
        "\ufeffSizes of May\r\nK;M;N;Batch;Calls\r\n\r\n32;128,0;64;2;3\r\n16;16;16;;1\r\n",
        "My sizes\n# from the profile\n128 64 2 32\n128x64x2x32\n\n"
        "- Exact: [128, 64, 2, 32, 1, 1, 1, 1]\n16, 16.0, 16",
        "m=128 n=64 k=32 batch=2\n" * 3 + '"16";"16";"16"\n',
        "K M N batch\n" + "32 128 64 2\n" * 3 + "16 16 16 1\n",
    ],
    ids=["call log", "profile", "csv", "list", "named", "own order"],
)
def test_workloads(tmp_path, text):
    workload = ms.read_workload(write(tmp_path, text))
    assert (workload.sizes.tolist(), workload.calls.tolist()) == ([list(A), list(B)], [3, 1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2 3\n4 5\n", "line 2: a size is M,N,K"),
        ("4,096 64 64\n", "thousands separators"),
        ("hello\n", "no sizes found"),
        ("0 1 1\n", "zero or negative"),
    ],
)
def test_bad_size_lists(tmp_path, text, message):
    with pytest.raises(ms.InputError, match=message):
        ms.read_workload(write(tmp_path, text))


def test_calls_weight_the_measured_sizes_of_the_same_problem_type(tmp_path):
    data = wide_csv(tmp_path / "a.csv", NAMES[:1], [(A, [1]), (B, [1])])
    calls = CALL.format(*A, t="N") * 2 + CALL.format(*B, t="T") + CALL.format(9, 9, 1, 9, t="N")
    benchmarks = ms.read_benchmarks(data, workload=write(tmp_path, calls))
    assert benchmarks.calls.tolist() == [2, 0]
    assert notes_of(benchmarks) == {"other_problem_calls": 1, "unmeasured_calls": 1}
    assert ms.read_workload(tmp_path / "run.log", problem_type="TN").sizes.tolist() == [list(B)]
    with pytest.raises(ms.InputError, match="nothing to weight"):
        ms.read_benchmarks(data, workload=write(tmp_path, "9 9 9\n"))
