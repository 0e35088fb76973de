"""Files that look like something else: indices beside times, short rows, and foreign files."""

import numpy as np
import pandas as pd
import pytest
from data.formats.test_other_tools import triton_file
from samples import NAMES, cells_of, notes_of, wide_text

import mlp_select as ms

A, B = (100, 200, 1, 50), (10, 20, 1, 5)
GOOD = "m,n,k,kernel,gflops\n100,200,50,a,9\n100,200,50,b,5\n"


@pytest.fixture
def path(tmp_path):
    def write(content, name="data.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "column",
    ["best_idx", "TileID", "iters", "num_launches", "time_rank", "speedup", "pick"],
)
def test_no_index_or_count_is_read_as_a_time(path, column):
    text = f"m,n,k,x,{column},y\n100,200,50,1.25,7001,2.5\n10,20,5,0.5,7002,0.25\n"
    table = ms.read_benchmarks(path(text), unit="us")
    assert table.kernels == ("x", "y")
    assert repr(column) in str(table.notes[0])


def test_whole_numbers_beside_named_times_are_no_times(path):
    table = ms.read_benchmarks(path("m,n,k,x_us,grid,y_us\n100,200,50,1,3,2\n"))
    assert cells_of(table) == {(A, "x_us"): 2000, (A, "y_us"): 1000}


def test_whole_numbers_are_times_if_they_follow_the_others():
    m = 2 ** np.arange(1, 13)
    rows = {"m": m, "n": 1, "k": 1, "x": m / 7, "y": m * 30, "pick": m % 5 + 1, "winner": "x"}
    assert ms.read_benchmarks(
        pd.DataFrame(rows).rename(columns={"x": "x_us"}), unit="us"
    ).kernels == ("x_us", "y")


def test_a_row_number_beside_tensiles_columns_is_no_kernel(path):
    table = ms.read_benchmarks(path(wide_text([NAMES[0], "Row ID"], [(A, [5, 900])])))
    assert (table.kernels, notes_of(table)) == ((NAMES[0],), {"not_times": 1})


def test_a_column_beside_a_time_says_whose_time_it_is(path):
    text = (
        "m,n,k,calls,old_solution_idx,old_us,new time (us),new_kernel\n"
        "100,200,50,3,11.0,2,1,tile_a\n10,20,5,9,12,0.002,0.001,tile_a\n"
    )
    table = ms.read_benchmarks(path(text))
    speeds = {(A, "solution 11"): 1000, (B, "solution 12"): 1000}
    assert cells_of(table) == speeds | {(A, "tile_a"): 2000, (B, "tile_a"): 2000}
    assert table.solutions[0].index == 11


@pytest.mark.parametrize(
    ("columns", "cells", "kernels"),
    [
        ("old_us,new_us,old/new", "4.5,2.5,1.8", ("old_us", "new_us")),
        ("old,old_sol,best_time,best_idx,hits", "4.5,7,2.5,8,3", ("solution 7", "solution 8")),
    ],
)
def test_tables_of_before_and_after(path, columns, cells, kernels):
    assert (
        ms.read_benchmarks(path(f"m,n,k,{columns}\n1,1,1,{cells}\n"), unit="us").kernels == kernels
    )


def test_an_index_beside_several_times_leaves_two_readings(path):
    table = path("m,n,k,old_us,new_us,solution_idx\n1,1,1,4.5,2.5,7\n")
    with pytest.raises(ms.InputError, match=r"If 'new_us' is the time: time_column=\['new_us'\]"):
        ms.read_benchmarks(table)
    assert ms.read_benchmarks(table, time_column="new_us").solutions[0].index == 7


def test_a_problem_type_column_counts_only_if_it_holds_labels():
    rows = pd.DataFrame({"m": [1, 2], "n": 1, "k": 1, "problem_type": ["TN bf16 bias", "unknown"]})
    assert [x.type_label for x in ms.read_workload(rows).problems] == ["TN bf16 bias", "unknown"]
    layers = rows.assign(problem_type=["qkv", "mlp"], kernel="a", us=1)
    assert notes_of(ms.read_benchmarks(layers)) == {"unused_column": 1}


def cutlass(*rows, element="f32"):
    header = "Operation,Disposition,m,n,k,A,B,C,cluster_m,cluster_n,cluster_k,Runtime\n"
    types = f"{element}:column," * 3
    return header + "".join(
        f"{name},passed,{m},8,8,{types}{cluster},1\n" for name, m, cluster in rows
    )


def test_a_cluster_in_the_name_goes_before_the_columns(path):
    fixed, free = "gemm_64x64x32_2x1x1_0_tnn", "gemm_64x64x32_0x0x1_0_tnn"
    rows = [(x, m, cluster) for x in (fixed, free) for m, cluster in ((8, "2,1,1"), (9, "1,1,1"))]
    table = ms.read_benchmarks(path(cutlass(*rows)))
    assert [x.settings["cluster_m"] for x in table.solutions] == [2, 2, 1]


@pytest.mark.parametrize(
    ("text", "label"),
    [
        (cutlass(("simt_sgemm", 8, ",,"), ("tensorop_s1688bf16gemm_64x64", 8, ",,")), "math=bf16"),
        (cutlass(("simt_sgemm", 8, ",,"), ("s64x128x8tf32gemm_f32", 8, ",,")), "math=tf32"),
        (
            cutlass(("gemm", 8, ",,"), ("gemm_fp8_fastaccum", 8, ",,"), element="fe4m3"),
            "fast-accum",
        ),
        (GOOD.replace(",b,", ",xmma_gemm_tf32,"), "math=tf32"),
        ("m,n,k,kernel,allow_tf32,us\n1,1,1,a,0,2\n1,1,1,a,1,1\n", "math=tf32"),
        ("m,n,k,input_precision,us\n1,1,1,ieee,2\n1,1,1,tf32x3,1\n", "math=tf32x3"),
    ],
    ids=range(6),
)
def test_kernels_of_another_precision_are_no_rivals_unless_the_user_says_so(path, text, label):
    with pytest.raises(ms.InputError, match=rf"mixes 2(?s:.*){label}(?s:.*)pool=\['precision'\]"):
        ms.read_benchmarks(path(text))
    assert len(ms.read_benchmarks(path(text), problem_type="plain").kernels) == 1
    assert len(ms.read_benchmarks(path(text), pool="precision").kernels) == 2


def test_inputs_that_are_narrow_already_are_not_rounded(path):
    text = "m,n,k,dtype,ALLOW_TF32,us\n1,1,1,fp16,False,2\n1,1,1,fp16,True,1\n"
    assert len(ms.read_benchmarks(path(text)).kernels) == 2
    fp32 = path(text.replace("fp16", "fp32"))
    assert len(ms.read_benchmarks(fp32, kernel_columns="allow_tf32").kernels) == 2


@pytest.mark.parametrize(("column", "time"), [("soltimes", 2), ("soltimems", 0.002)])
def test_the_times_of_aiters_older_tables(path, column, time):
    rows = "".join(f"200,100,50,{x},{time}\n" for x in ("rocblas,-7", "hipblaslt,7"))
    table = ms.read_benchmarks(path(f"M,N,K,libtype,solidx,{column}\n{rows}"))
    assert cells_of(table) == {(A, "rocblas -7"): 1000, (A, "solution 7"): 1000}


@pytest.mark.parametrize("end", ["\n", ""])
def test_rows_may_leave_out_columns_that_do_not_apply(path, end):
    text = "m,n,k,kernel,gflops,splitK,remark\n100,200,50,a,9\n100,200,50,b,5,4\n100,200,50,c,7"
    table = ms.read_benchmarks(path(text + end))
    assert (table.speed.tolist(), notes_of(table)["short_row"]) == ([[9, 5, 7]], 3)
    assert ms.read_workload(path("m,n,k,calls\n100,200,50\n10,20,5,4\n")).calls.tolist() == [1, 4]


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ("100,200,50,c\n", "cut_row"),
        ("100,200,50,c,8,o", "cut_row"),
        ("100,200,50,c,8", "cut_number"),
    ],
)
def test_a_row_that_is_really_cut_is_still_dropped(path, row, note):
    text = "m,n,k,kernel,gflops,status,remark\n100,200,50,a,90\n100,200,50,b,50,ok,\n"
    table = ms.read_benchmarks(path(text + row))
    assert (table.kernels, notes_of(table)[note]) == (("a", "b"), 1)


def test_rows_that_leave_out_an_unknown_column_are_named(path):
    text = "m,n,k,kernel,splitK,us\n1,1,1,a,3.5\n1,1,1,b,4,2.5\n2,1,1,a,7.5\n"
    with pytest.raises(ms.InputError, match=r"line 2: .* too few to reach the column 'us'"):
        ms.read_benchmarks(path(text))
    untimed = ms.read_benchmarks(path(text.replace(",3.5", "").replace(",7.5", "")))
    assert notes_of(untimed) == {"cut_row": 2}


def test_a_remark_after_some_of_tensiles_rows(path):
    header, first, second = wide_text(NAMES[:2], [(A, [1, 2]), (B, [3, 4])]).splitlines()
    table = ms.read_benchmarks(path(f"{header}, Remark\n{first}\n{second}, again\n"))
    assert table.speed.tolist() == [[1, 2], [3, 4]]


FOREIGN = {
    "scale.autotune.json": triton_file([64], [1]),
    "text.autotune.json": triton_file(["a", "b", "c"], [1]),
    "cut.autotune.json": '{"key": [1, 2',
    "binary.csv": b"\xff\xfe\x00",
    "losses.csv": "step,loss,time_s\n1,0.5,3\n",
    "summary.csv": "m,n,k,kernel,fwd_us,bwd_us\n1,1,1,a,1,2\n",
    "untimed.csv": "m,n,k,kernel,registers\n1,1,1,a,128\n",
    "twice.csv": "m,M,n,k,kernel,us\n1,1,1,1,a,1\n",
    "contraction.csv": wide_text(["Cijk_Aikl_Bjkl_S_MT8x8x8"], [(A, [1])]),
    "broken.parquet": "PAR1",
    "other.parquet": pd.DataFrame({"a": [1]}).to_parquet(),
    "other_bench.log": "function,transA,transB,m,n,k,speed\ngemm,N,N,1,1,1,5\n",
    "client.log": "run,problem-progress,solution-progress,other\n",
}


@pytest.mark.parametrize("name", FOREIGN)
def test_a_foreign_file_does_not_stop_the_read_but_is_an_error_by_itself(path, tmp_path, cli, name):
    path(FOREIGN[name], name)
    result = cli("inspect", tmp_path)
    assert (result.code, "no measurements found" in result.err, name in result.err) == (
        2,
        True,
        True,
    )
    path(GOOD)
    table = ms.read_benchmarks(tmp_path)
    assert [(x.kind, x.file) for x in table.notes] == [("skipped_file", str(tmp_path / name))]


def test_a_fault_in_real_data_still_stops_the_read(path, tmp_path):
    path(GOOD, "good.csv"), path(GOOD.replace(",5\n", ",fast\n"))
    with pytest.raises(ms.InputError, match=r"data\.csv: line 3: expected a number"):
        ms.read_benchmarks(tmp_path)


@pytest.mark.parametrize("text", ["m,n,k,kernel,us\n", "m,n,k,kernel,us\n1,1\n0,1,1,a,1\n"])
def test_reading_nothing_is_an_error(path, cli, text):
    result = cli("inspect", path(text))
    assert (result.code, "no measurements found" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("name", "text", "remedy"),
    [
        ("mm.json", '{"hash": "0a", "num_warps": 4}', "cache_results=True"),
        (
            "gfx942.fdb.txt",
            "3-8-8-3x3-4-8-8-1-1x1-1x1-1x1-0-NCHW-FP32-F=Direct:0.1,0\n",
            "Save a CSV",
        ),
        ("stats.csv", '"Name","Calls","TotalDurationNs"\n"gemm",2,500\n', "no sizes. Save a CSV"),
        ("run.xls", "x", "save it as CSV"),
    ],
)
def test_a_file_that_we_know_but_cannot_use_says_how_to_make_one(path, cli, name, text, remedy):
    assert remedy in cli("inspect", path(text, name)).err


def test_the_timings_of_several_processes_are_one_table(path, tmp_path):
    header = "gpu,model,cu_count,revision,transposes,types,epilogue,length,kernel,solution_index,"
    header += "time_us,stage,status\n"
    path(header + ",,,,,,,8,a,,1,search,ok\n,,,,,,,8,b,,5,search,ok\n", "first.csv")
    path(header + ",,,,,,,8,a,,10,confirm,ok\n,,,,,,,8,b,,5,confirm,ok\n", "second.csv")
    table = ms.read_benchmarks(tmp_path)
    assert (table.space.names, table.efficiency.tolist()) == (("length",), [[0.5, 1]])
    assert len(table.files) == 2
