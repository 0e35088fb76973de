"""The files of aiter, CUTLASS's profiler, Triton's autotuner and `tune`."""

import json

import numpy as np
import pytest
from samples import cells_of, notes_of

import mlp_select as ms

AITER_KEY = "M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle"
AITER_CALL = "10,1000,100,True,torch.bfloat16,torch.float32,False,False"
AITER = (
    f"gfx,cu_num,{AITER_KEY},libtype,solidx,splitK,us,kernelName,err_ratio,tflops,bw\n"
    + "".join(
        f"gfx942,304,{AITER_CALL},{candidate},0.0,1\n"
        for candidate in (
            "hipblaslt,11,0,4,Cijk_Alik_Bljk_BSS_BH_MT32x16x64,0.0",
            "hipblaslt,12,0,2,,0.0",
            "hipblaslt,13,0,1,Null,0.3",
            "asm,1,2,8,gemm_32x64x16,0.0",
            "asm,2,4,inf,gemm_32x64x16,Null",
            "skinny,2,0,-1,,0.0",
        )
    )
)
CUTLASS = (
    "Problem,Provider,OperationKind,Operation,Disposition,Status,gemm_kind,m,n,k,A,B,C,D,alpha,"
    "beta,split_k_slices,batch_count,accum,cta_m,cta_n,cta_k,cluster_m,Flops,Runtime,GB/s,GFLOPs\n"
) + "".join(
    f"1,CUTLASS,gemm,{name},{outcome},universal,1000,10,100,fe4m3:row,fe4m3:column,bf16:{layout},"
    f"bf16:{layout},1,0,{split},2,f32,128,64,32,,1,{time},1,1\n"
    for name, outcome, layout, split, time in (
        ("x", "passed,success", "column", 1, 0.004),
        ("x", "not_verified,success", "column", 2, 0.002),
        ("y", "incorrect,success", "column", 1, 0.001),
        ("z", "failed,error_not_supported", "column", 1, ""),
        ("w", "passed,success", "row", 1, 0.001),
    )
)
TUNE = (
    "gpu,model,cu_count,revision,transposes,types,epilogue,m,n,batch,k,kernel,solution_index,"
    "time_us,stage,status\n"
) + "".join(
    f"gfx942,MI300X,304,abc,TN,bf16,bias,{m},10,1,100,{row}\n"
    for m, row in (
        (1000, "a,1,4,stock,ok"),
        (1000, "a,2,2,search,ok"),
        (1000, "b,3,1,search,ok"),
        (1000, "c,4,-1,search,cannot_run"),
        (7, ",,-1,stock,cannot_run"),
        (8, "a,2,1,verify,ok"),
        (8, "b,3,-1,verify,wrong"),
        (9, "a,2,1,after,ok"),
    )
)


def triton_file(key, times):
    fixed = {"num_warps": 4, "maxnreg": None, "pre_hook": None}
    configs = [{"kwargs": {"BLOCK_M": 32 << i, "EVEN": True}, **fixed} for i in range(len(times))]
    timings = [[config, [time, 0.0, 9.0]] for config, time in zip(configs, times, strict=True)]
    return json.dumps({"key": [*key, *["torch.float16"] * 3], "configs_timings": timings})


def write(tmp_path, text, name="data.csv"):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    return tmp_path / name


def test_aiters_profile_is_what_hipblaslt_sees(tmp_path):
    untuned = write(tmp_path, f"{AITER_KEY}\n{AITER_CALL}\n", "untuned.csv")
    benchmarks = ms.read_benchmarks(write(tmp_path, AITER), workload=untuned)
    assert str(benchmarks.problem) == "problem type 'TN bf16>fp32 bias' on GPU 'gfx942 304cu'"
    assert (benchmarks.sizes.tolist(), benchmarks.calls.tolist()) == ([[1000, 10, 1, 100]], [1])
    assert benchmarks.speed.tolist() == [[500, 1000, -1, 250, -1, -1]]
    assert [x.index for x in benchmarks.solutions] == [11, 12, 13, None, None, None]
    assert [benchmarks.solutions[i].shape[:2] for i in (0, 3)] == [(32, 16), (64, 32)]
    assert notes_of(benchmarks) == {"swapped": 7, "wrong_result": 1}


def test_aiters_tuned_file_is_winners(tmp_path):
    header, first, second, *_ = AITER.splitlines(keepends=True)
    tuned = ms.read_benchmarks(write(tmp_path, header + first + second.replace(",10,", ",20,")))
    assert (tuned.kind, tuned.sizes[:, 1].tolist()) == ("winners", [10, 20])


def test_an_error_names_the_column_as_aiter_does(tmp_path):
    with pytest.raises(ms.InputError, match=r"line 2: .* \(column 'N'\)"):
        ms.read_benchmarks(write(tmp_path, AITER.replace(",1000,", ",x,")))


def test_cutlass(tmp_path):
    with pytest.raises(ms.InputError, match=r"mixes 2(?s:.*)layout-d=row"):
        ms.read_benchmarks(write(tmp_path, CUTLASS))
    benchmarks = ms.read_benchmarks(tmp_path, problem_type="TN fp8>bf16 plain")
    assert (benchmarks.sizes.tolist(), benchmarks.speed.tolist()) == (
        [[1000, 10, 2, 100]],
        [[1000, 2000, -1, -1]],
    )
    assert benchmarks.solutions[1].shape[:4] == (128, 64, 32, 2)
    assert notes_of(benchmarks) == {"wrong_result": 1}


@pytest.mark.parametrize("cut", ["", "gfx942,MI3", TUNE.splitlines()[2][:-1]])
def test_the_timings_file_of_tune(tmp_path, cut):
    benchmarks = ms.read_benchmarks(write(tmp_path, TUNE + cut))
    size = (1000, 10, 1, 100)
    speeds = {"a#2": 1000, "b": -1, "c": -1, "a#1": 500}
    assert cells_of(benchmarks) == {(size, name): x for name, x in speeds.items()}
    assert benchmarks.baseline.tolist() == [500]
    assert benchmarks.device == ms.Device("gfx942", "MI300X", 304, revision="abc")
    assert notes_of(benchmarks).get("cut_row", 0) == bool(cut)


def test_tritons_cache(tmp_path):
    write(tmp_path, triton_file([1000, 10, 100], [0.002, np.inf]), "A/mm.autotune.json")
    write(tmp_path, triton_file([2000, 10, 100], [0.002, 0.001]), "B/mm.autotune.json")
    write(tmp_path, "{}", "B/__grp__mm.json")
    benchmarks = ms.read_benchmarks(tmp_path)
    assert benchmarks.speed.tolist() == [[1000, -1], [2000, 4000]]
    assert benchmarks.kernels[1] == "BLOCK_M=64,EVEN=True,num_warps=4"
    assert (benchmarks.solutions[1].shape.tile_m, benchmarks.problem.types) == (64, "fp16")
    assert notes_of(benchmarks) == {"key_assumed": 2}
    assert ms.read_benchmarks(tmp_path, triton_key="N,K,M").sizes[0].tolist() == [100, 1000, 1, 10]


def test_further_fields_of_tritons_key(tmp_path):
    for flag in (True, False):
        write(tmp_path, triton_file([8, 8, 8, flag], [1]), f"{flag}/mm.autotune.json")
    with pytest.raises(ms.InputError, match=r"starts with 4 values.*`triton_key`"):
        ms.read_benchmarks(tmp_path)
    with pytest.raises(ms.InputError, match="mixes 2 problem types"):
        ms.read_benchmarks(tmp_path, triton_key="M,N,K,RELU")
    assert ms.read_benchmarks(tmp_path, triton_key="M,N,K,_").speed.shape == (1, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (triton_file([1, 1, 1], [1])[:-9], "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("{}", "not Triton's autotune cache"),
        (triton_file([1, "x", 1], [1]), "the key's n must be a whole number"),
        (triton_file([1, 1, 1], ["fast"]), r"configs_timings\[0\]: expected a config"),
    ],
    ids=range(5),
)
def test_a_bad_cache_file(tmp_path, text, message):
    with pytest.raises(ms.InputError, match=f"autotune.json: {message}"):
        ms.read_benchmarks(write(tmp_path, text, "mm.autotune.json"))
