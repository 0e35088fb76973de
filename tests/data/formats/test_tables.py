"""Long and plain wide tables: what each column is for, and every medium that holds one."""

import hashlib
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from samples import NAMES, cells_of, notes_of, wide_text

import mlp_select as ms
from mlp_select.data.formats import arrow_table
from mlp_select.data.read import Dataset
from mlp_select.data.sources import ReadOptions

A, B = (100, 200, 1, 50), (10, 20, 1, 5)
CONFIGS = """\
m,n,k,kernel,BLOCK_M,BLOCK_N,num_warps,unroll,gflops
100,200,50,mm,64,32,4,1,10
100,200,50,mm,64,32,4,2,30
100,200,50,mm,128,32,8,1,20
100,200,50,vendor,,,,,15
"""


@pytest.fixture
def path(tmp_path):
    def write(text, name="data.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def tables(source, **options):
    dataset = Dataset(source, ReadOptions(**options))
    return [dataset.table(problem) for problem in dataset.problems()]


def two_rows(column, first, second, kernels="ab"):
    a, b = kernels
    return f"m,n,k,kernel,gflops,{column}\n100,200,50,{a},9,{first}\n100,200,50,{b},5,{second}\n"


@pytest.mark.parametrize(
    ("column", "first", "second", "labels"),
    [
        ("q_dtype_w", "torch.int8", "torch.float8_e5m2", ["bf8", "int8"]),
        ("type", "fp16", "bf16", ["bf16", "fp16"]),
        ("scale_format", "e4m3", "f32", ["scaleformat=fp32", "scaleformat=fp8"]),
        ("quant_mode", "per token", "block", ["quantmode=block", "quantmode=per-token"]),
        ("a_type,b_type,d_type", "f8,f8,bf16", "f8,f8,f32", ["fp8>bf16", "fp8>fp32"]),
        ("dtype,d_type", "f16,f32", "bf16,f32", ["bf16>fp32", "fp16>fp32"]),
        ("dtype,precision", "f32,high", "f32,float", ["fp32 plain", "fp32 precision=high"]),
        ("dtype", "float8_e4m3fn", "f8_fnuz_r", ["fp8 encoding=fnuz", "fp8 encoding=ocp"]),
        ("layout", "rcr", "rrr", ["layout=rcr", "layout=rrr"]),
        ("layout", "tn", "NN", ["NN", "TN"]),
        ("trans_a,trans_b", "True,False", "0,1", ["NT", "TN"]),
        ("bias", "True", "False", ["bias", "plain"]),
        ("activation", "GELU", "", ["gelu", "plain"]),
        ("epilogue", "relu+bias", "none", ["bias+relu", "plain"]),
    ],
)
def test_what_is_computed_separates_problem_types(path, column, first, second, labels):
    found = tables(path(two_rows(column, first, second, "aa")))
    assert [x.problem.type_label for x in found] == labels


@pytest.mark.parametrize(
    ("column", "first", "second", "labels"),
    [
        ("gfx,cu_num", "gfx942,80", "gfx942,304", ["gfx942 304cu", "gfx942 80cu"]),
        ("gpu,arch", "X,gfx90a:xnack-", "Y,gfx90a", ["gfx90a X", "gfx90a Y"]),
    ],
)
def test_where_it_is_computed_separates_devices(path, column, first, second, labels):
    found = tables(path(two_rows(column, first, second, "aa")))
    assert [x.problem.gpu_label for x in found] == labels


@pytest.mark.parametrize(
    ("column", "names"),
    [
        ("splitK", ("a#splitK=1", "a#splitK=2")),
        ("kernelId", ("a#kernelId=1", "a#kernelId=2")),
        ("solution_index", ("a#1", "a#2")),
        ("waves_per_eu", ("a#waves_per_eu=1", "a#waves_per_eu=2")),
    ],
)
def test_the_launch_separates_kernels(path, column, names):
    benchmarks = ms.read_benchmarks(path(two_rows(column, 1, "2.0", "aa")))
    assert (benchmarks.kernels, benchmarks.speed.tolist()) == (names, [[9, 5]])


def test_a_split_beside_an_index_is_a_launch_that_no_library_makes(path):
    benchmarks = ms.read_benchmarks(path(two_rows("solution_index,split_k", "7,0", "7,4", "aa")))
    assert [(x.index, x.launch) for x in benchmarks.solutions] == [(7, ""), (7, "splitK=4")]


@pytest.mark.parametrize(
    ("column", "wrong", "right"),
    [
        ("errRatio", 0.051, 0.05),
        ("norm_error", "-nan", ""),
        ("status", "Timed out", "OK"),
        ("status", "2 errors", "no errors"),
        ("status", "not ok", "0 failed"),
        ("passed", "False", "True"),
        ("failed", 1, 0),
        ("error", "bad launch", ""),
        ("validation", "FAILED", "NO_CHECK"),
    ],
)
def test_a_wrong_result_never_wins(path, column, wrong, right):
    benchmarks = ms.read_benchmarks(path(two_rows(column, wrong, right)))
    assert (benchmarks.speed.tolist(), notes_of(benchmarks)) == ([[-1, 5]], {"wrong_result": 1})


@pytest.mark.parametrize("column", ["colour", "lda", "status", "model"])
def test_no_column_that_varies_is_dropped_without_a_word(path, column):
    (note,) = ms.read_benchmarks(path(two_rows(column, 0, 1))).notes
    assert (note.kind, f"'{column}'" in note.text) == ("unused_column", True)
    assert not ms.read_benchmarks(path(two_rows(column, 1, 1))).notes


def test_config_columns_give_the_kernel_and_its_shape(path, cli):
    benchmarks = ms.read_benchmarks(path(CONFIGS))
    assert (len(benchmarks.kernels), notes_of(benchmarks)) == (
        3,
        {"unused_column": 1, "repeats": 1},
    )
    named = ms.read_benchmarks(path(CONFIGS), kernel_columns=["block_m", "unroll"])
    assert named.kernels[named.winners[0]] == "mm#BLOCK_M=64,BLOCK_N=32,num_warps=4,unroll=2"
    assert named.solutions[2].shape == ms.KernelShape(128, 32, warps=8)
    assert (named.kernels[3], named.notes) == ("vendor", ())
    assert (
        cli("inspect", path(CONFIGS), "--kernel-columns", "unroll", "--json").json["kernels"] == 4
    )
    with pytest.raises(ms.InputError, match="line 1: `kernel_columns`: no column 'BLOCK_Q'"):
        ms.read_benchmarks(path(CONFIGS), kernel_columns="unroll,BLOCK_Q")


def test_the_order_of_config_columns_makes_no_second_kernel():
    frame = pd.read_csv(io.StringIO(CONFIGS))
    assert len(ms.read_benchmarks([frame, frame[frame.columns[::-1]]]).kernels) == 3


def test_a_last_number_with_decimals_is_not_cut(path):
    assert ms.read_benchmarks(path("m,n,k,kernel,us\n1,1,1,a,9.5\n1,1,1,b,2.5")).winners == [1]


def test_a_list_of_named_sizes_is_a_workload(path, cli):
    assert cli("inspect", path("name,m,n,k\nqkv,1,2,3\n"), "--json").json["kind"] == "workload"


def test_a_type_reads_the_same_whatever_stands_before_it():
    frame = pd.read_csv(io.StringIO(CONFIGS))
    both = pd.concat([frame[::-1].assign(dtype="fp16"), frame.assign(dtype="bf16")])
    assert (
        ms.read_benchmarks(both, problem_type="bf16").kernels == ms.read_benchmarks(frame).kernels
    )


def test_a_kernel_with_no_usable_time_does_not_make_the_other_a_tuners_winner(path):
    assert ms.read_benchmarks(path("m,n,k,kernel,us\n1,1,1,a,nan\n1,1,1,b,2\n")).kind == "timings"


def test_unknown_config_columns_are_asked_for(path, cli):
    result = cli("inspect", path("m,n,k,unroll,lanes,time_us\n1,1,1,2,2,5\n"))
    assert "no column names the kernel" in result.err and "--kernel-columns" in result.err


def test_one_row_for_each_size_is_winners_unless_other_files_rival_it(path, tmp_path):
    header = "m,n,k,kernel,gflops\n"
    first = ms.read_benchmarks(path(header + "100,200,50,a,9\n10,20,5,b,5\n"))
    assert (first.kind, cells_of(first)) == ("winners", {(A, "a"): 1, (B, "b"): 1})
    path(header + "100,200,50,b,3\n10,20,5,a,4\n", "other.csv")
    both = ms.read_benchmarks(tmp_path)
    assert (both.kind, both.speed.tolist()) == ("timings", [[9, 3], [4, 5]])


@pytest.mark.parametrize(
    "text",
    [
        "m,n,k,kernel,gflops\n1,1,1,big tile,9\n2,1,1,big\u00a0tile\u200b,5\n",
        wide_text(["big tile"], [(A, [9])]) + wide_text(["big\u00a0tile"], [(B, [5])]),
    ],
)
def test_odd_spaces_make_no_second_kernel(path, text):
    benchmarks = ms.read_benchmarks(path(text))
    assert (benchmarks.kernels, notes_of(benchmarks)["odd_spaces"]) == (("big tile",), 1)


def test_a_plain_wide_table_needs_a_unit(path, cli):
    source = path("M,N,K,dtype,x,y\n100,200,50,f16,1,2\n10,20,5,f16,,-1\n")
    assert "seem to be kernels, but have no unit; pass --unit" in cli("inspect", source).err
    benchmarks = ms.read_benchmarks(source, unit="us")
    assert cells_of(benchmarks) == {(A, "x"): 2000, (A, "y"): 1000}
    assert (benchmarks.problem.types, benchmarks.failed_sizes.tolist()) == ("fp16", [list(B)])
    stated = ms.read_benchmarks(path("m,n,k,x (us),y_ms\n100,200,50,1,0.002\n"))
    assert stated.speed.tolist() == [[2000, 1000]]


def test_a_bad_cell_of_a_size_list_is_named(path, cli):
    result = cli("inspect", path("m,n,k,calls\n1,2,3,4\n1,,3,4\n"))
    assert "line 3: expected a whole number, found '' (column 'n')" in result.err
    assert "line 3: a size is" in cli("inspect", path("1 2 3\n4 5 6\n7 8\n", "sizes.txt")).err


def test_tensile_names_give_the_problem_type_of_the_kernels_beside_them(path):
    benchmarks = ms.read_benchmarks(path(two_rows("gpu", "gfx942", "gfx942", (NAMES[0], "own"))))
    assert (benchmarks.problem.types, benchmarks.speed.tolist()) == ("fp16", [[9, 5]])


def parquet(frame, tmp_path):
    frame.to_parquet(tmp_path / "data.parquet")
    return tmp_path


MEDIA = {
    "frame": lambda frame, _: frame,
    "arrow": lambda frame, _: pa.table(frame),
    "parquet": parquet,
    "halves": lambda frame, _: [frame[:2], pa.table(frame[2:])],
    "index": lambda frame, _: frame.set_index(["m", "kernel"]),
    "categories": lambda frame, _: pd.concat([frame.assign(m=0), frame]).astype("category")[4:],
    "text": lambda frame, _: frame.astype(object).map(lambda x: "" if x != x else str(x)),
    "mixed": lambda frame, _: frame.assign(gflops=["10", 30, 20.0, 15]),
    "empty row": lambda frame, _: frame.reindex([0, 9, 1, 2, 3]),
}


@pytest.mark.parametrize("medium", MEDIA)
def test_every_medium_gives_what_the_csv_gives(path, tmp_path, medium):
    source = MEDIA[medium](pd.read_csv(io.StringIO(CONFIGS)), tmp_path)
    ours = ms.read_benchmarks(source, kernel_columns="unroll")
    expected = ms.read_benchmarks(path(CONFIGS), kernel_columns="unroll")
    assert (ours.solutions, cells_of(ours), ours.notes) == (
        expected.solutions,
        cells_of(expected),
        (),
    )


def test_tensiles_csv_as_a_frame():
    frame = pd.read_csv(io.StringIO(wide_text(NAMES[:2], [(A, [9, -1]), (B, [0, 5])])))
    benchmarks = ms.read_benchmarks(frame)
    assert (benchmarks.kernels, benchmarks.speed.tolist()) == (tuple(NAMES[:2]), [[9, -1], [0, 5]])
    assert benchmarks.problem.types == "fp16"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (pd.DataFrame({"a": [1]}), "the DataFrame: the header: expected the columns m, n and k"),
        (pd.DataFrame({"m": [1, 1.5], "n": 1, "k": 1, "kernel": "a", "us": 1}), "row 1: .*'m'"),
        (pd.DataFrame({"m": [1], "n": 1, "k": 1, "kernel": None, "us": 1}), "has no name"),
        (pd.DataFrame(), "no measurements found"),
        (np.zeros((2, 2)), "expected a path, a DataFrame or an Arrow table"),
    ],
)
def test_bad_frames(source, message):
    with pytest.raises(ms.InputError, match=message):
        ms.read_benchmarks(source)


def test_a_damaged_parquet_file(path):
    with pytest.raises(ms.InputError, match=r"x\.parquet: not a Parquet file"):
        ms.read_benchmarks(path("PAR1 and nothing more", "x.parquet"))


def test_a_frame_as_the_workload(path):
    calls = pd.DataFrame({"M": [100, 100], "N": 200, "K": 50, "dtype": "half", "calls": [3, 4]})
    assert ms.read_workload(calls).problems == (ms.Problem(types="fp16"),)
    assert ms.read_benchmarks(path(CONFIGS), workload=calls).calls.tolist() == [7]


@pytest.mark.parametrize("kind", ["timings", "winners"])
def test_to_frame_is_read_back(kind):
    device = ms.Device("gfx942", "MI300X", 304, revision="0012")
    problem = ms.Problem("TN", "fp8>bf16", "", "bias+scales=1/0", "per-device", device=device)
    kernels = [ms.Kernel("a", index=7), ms.Kernel("a#wgm=2", index=7, launch="wgm=2"), "b"]
    speed = [[5, np.nan, 0], [-1, 2, 3], [-1, -1, np.nan]]
    if kind == "winners":
        speed = np.where(np.eye(3), 1, np.nan)
    given = ms.Benchmarks([A, B, (1, 2, 3, 4)], speed, kernels, problem=problem, kind=kind).join()
    read = ms.read_benchmarks(given.to_frame())
    assert (cells_of(read), set(read.solutions)) == (cells_of(given), set(given.solutions))
    assert (read.problem, read.kind) == (problem, kind)
    assert read.failed_sizes.tolist() == given.failed_sizes.tolist()


@pytest.mark.parametrize(
    ("change", "is_regular"),
    [
        (lambda text: text, True),
        (lambda text: "A title\n\n" + text.replace("\n", "\r\n\r\n"), True),
        (lambda text: text.replace(",", "\t").replace("30", "Null"), True),
        (lambda text: text + ",,,,,,,,\n0,1,1,mm,1,1,1,1,nan\n10,20,5,mm,1,1,1,1,inf\n", True),
        (lambda text: text + "100,20", True),
        (lambda text: text[:-2], True),
        (lambda text: text + "100,20\n" + text, False),
        (lambda text: text.replace(",mm", ', "mm"'), False),
        (lambda text: text.replace("30", '"3,000.5"'), False),
    ],
)
def test_a_csv_reads_the_same_as_written_and_once_tidied(path, monkeypatch, change, is_regular):
    source, parse, results = path(change(CONFIGS)), arrow_table._as_written, []
    monkeypatch.setattr(
        arrow_table, "_as_written", lambda *x: results.append(parse(*x)) or results[0]
    )
    as_written = ms.read_benchmarks(source)
    monkeypatch.setattr(arrow_table, "_as_written", lambda *_: None)
    tidied = ms.read_benchmarks(source)
    assert (cells_of(as_written), as_written.notes) == (cells_of(tidied), tidied.notes)
    assert (results[0] is not None) == is_regular


def test_a_long_table_records_its_files_digest(tmp_path):
    (path := tmp_path / "run.csv").write_text("m,n,k,kernel,us\n1,2,3,a,4\n1,2,3,b,5\n")
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    assert dict(ms.read_benchmarks(path).files) == {str(path): digest}
