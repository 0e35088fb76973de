"""Tables whose problems have named dimensions."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from samples import notes_of, wide_text

import mlp_select as ms
from mlp_select.data.formats.calls import read_named_calls, read_problems

DIMS = ["length", "pad", "dtype", "causal"]
TABLE = """\
length,pad,dtype,causal,BLOCK_S,drop_rate,order,use_tma,time_us
4096,0,fp16,True,64,0.5,row,True,8
4096,0,fp16,True,128,0.25,column,False,4
64,3,bf16,False,64,0.5,row,True,2.5
64,3,bf16,False,128,0.25,column,False,-1
"""
FIRST = "BLOCK_S=64,drop_rate=0.5,order=row,use_tma=True"
SECOND = "BLOCK_S=128,drop_rate=0.25,order=column,use_tma=False"
CELLS = {
    ((4096, 0, "fp16", True), FIRST): 125_000,
    ((4096, 0, "fp16", True), SECOND): 250_000,
    ((64, 3, "bf16", False), FIRST): 400_000,
    ((64, 3, "bf16", False), SECOND): -1,
}


@pytest.fixture
def path(tmp_path):
    def write(text, name="data.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def frame(text=TABLE):
    return pd.read_csv(io.StringIO(text))


def cells_of(table):
    return {
        (table.space.decode(size), name): value
        for size, row in zip(table.sizes, table.speed.tolist(), strict=True)
        for name, value in zip(table.kernels, row, strict=True)
        if not np.isnan(value)
    }


def parquet(path):
    frame().to_parquet(file := path("").with_suffix(".parquet"))
    return file


SOURCES = {
    "csv": lambda path: path(TABLE),
    "frame": lambda _: frame(),
    "arrow": lambda _: pa.table(frame()),
    "parquet": parquet,
    "categories": lambda _: frame().astype("category"),
    "a category in each": lambda path: [frame()[2:].iloc[:, ::-1], path(frame()[:2].to_csv())],
    "spreadsheet": lambda path: path(
        "Run of May;;\n\n"
        + TABLE.replace(",", ";").replace(".", ",").replace("True", "TRUE").replace("96", "96,0")
    ),
    "upper case": lambda path: path(TABLE.replace("length,pad", "Length , PAD")),
    "appended": lambda path: path(
        frame()[:1].to_csv(index=False) + frame()[1:].to_csv(index=False)
    ),
}


@pytest.mark.parametrize("source", SOURCES)
def test_the_other_columns_identify_the_kernel(path, source):
    table = ms.read_benchmarks(SOURCES[source](path), dims=DIMS)
    assert cells_of(table) == CELLS
    assert [x.categories for x in table.space.dimensions] == [
        (),
        (),
        ("bf16", "fp16"),
        ("False", "True"),
    ]
    settings = table.solutions[table.kernels.index(FIRST)].settings
    assert list(map(type, settings.values())) == [int, float, str, bool]


def test_a_selectors_space_and_the_flag_name_the_same_dimensions(path, cli):
    table = ms.read_benchmarks(path(TABLE), dims=",".join(DIMS))
    assert cells_of(ms.read_benchmarks(path(TABLE), dims=table.space)) == CELLS
    (summary,) = cli("inspect", path(TABLE), "--dims", ",".join(DIMS), "--json").json["tables"]
    assert (summary["sizes"], summary["dimensions"]["dtype"]) == (2, ["bf16", "fp16"])
    assert "pad, dtype (bf16 | fp16)" in cli("inspect", path(TABLE), "--dims", ",".join(DIMS)).out


def test_what_describes_a_run_makes_no_kernel():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        [(s, unroll, run) for s in range(30) for unroll in (1, 2) for run in (0, 1)],
        columns=["s", "unroll", "run"],
    )
    rows = rows.assign(
        ms=rng.uniform(1, 2, 120),
        std_ms=rng.random(120),
        watts=rng.random(120),
        layer_name="layer" + rows.s.astype(str),
        when="2025-05-01T10:00:0" + rows.run.astype(str),
        gpu="gfx942",
        status="ok",
        Remarks="fine",
    )
    table = ms.read_benchmarks(rows, dims=["s"])
    assert (table.kernels, table.problem.device.architecture) == (
        ("unroll=1", "unroll=2"),
        "gfx942",
    )
    assert notes_of(table) == {"unused_column": 4, "repeats": 60}


def test_a_wide_table_and_a_table_of_rates():
    wide = ms.read_benchmarks(pd.DataFrame({"n": [0, 5], "a_ms": [1, 4], "b_ms": 2}), dims="n")
    assert (wide.kernels, wide.speed.tolist()) == (("a_ms", "b_ms"), [[1000, 500], [250, 500]])
    rates = pd.DataFrame({"n": 0, "kernel": ["a_ms", "b_ms"], "tflops": [1, 2]})
    assert ms.read_benchmarks(rates, dims="n").winners.tolist() == [1]
    with pytest.raises(ms.InputError, match="times cannot join a table of rates"):
        ms.read_benchmarks([rates, rates.rename(columns={"tflops": "ms"})], dims="n")


def test_a_time_goes_before_a_rate_and_words_make_a_category():
    rows = pd.DataFrame({"window": ["none", 128], "kernel": "a", "tflops": 7, "ms_per_iter": 2})
    table = ms.read_benchmarks(rows.rename(columns={"ms_per_iter": "ms"}), dims="window")
    assert (table.speed.tolist(), notes_of(table)) == ([[500], [500]], {"mixed_dimension": 1})
    assert ms.read_benchmarks(rows.drop(columns="tflops"), dims="window").speed[0, 0] == 500


def test_columns_of_any_type_in_a_frame():
    odd = {
        "when": pd.Timestamp("2025-05-01"),
        "span": pd.period_range("2025", periods=4, freq="D"),
        "half": np.float16(1),
        "tile": [(1, 2)] * 4,
        "nothing": None,
        "level": pd.Categorical([1, 1, None, None]),
    }
    table = ms.read_benchmarks(frame().assign(**odd), dims=DIMS, pool="span,level")
    assert (table.speed.shape, table.solutions[0].settings["half"]) == ((2, 2), 1)


def test_an_algorithm_may_be_a_hundred_times_faster():
    rows = [
        (n, name, time * (n + 1)) for n in range(20) for name, time in (("fft", 1), ("naive", 900))
    ]
    table = ms.read_benchmarks(pd.DataFrame(rows, columns=["n", "kernel", "us"]), dims="n")
    assert (table.notes, set(table.winners)) == ((), {0})


def test_a_dimension_may_have_any_name(path):
    table = ms.read_benchmarks(path('"<a, b>",kernel,us\n1,x,2\n'), dims=["<a, b>"])
    assert table.space.names == ("<a, b>",)


def test_data_types_outside_dims_are_problem_types():
    with pytest.raises(ms.InputError, match=r"mixes 2(?s:.*)add the column .* to `dims`"):
        ms.read_benchmarks(frame(), dims="length,pad,causal")


def test_thirty_two_dimensions_and_no_more():
    rows = np.random.default_rng(0).integers(0, 2**31, (300, 33))
    wide = pd.DataFrame(rows).add_prefix("d").assign(a_us=1, b_us=2)
    table = ms.read_benchmarks(wide.drop(columns="d32"), dims=wide.columns[:32])
    assert table.sizes.tolist() == rows[:, :32].tolist()
    with pytest.raises(ms.InputError, match="`dims`: more than 32 dimensions"):
        ms.read_benchmarks(wide, dims=wide.columns[:33])


@pytest.mark.parametrize(
    ("text", "dims", "message"),
    [
        (TABLE, "length,pda", "line 1: `dims`: no column 'pda' among 'length', 'pad'"),
        (TABLE, "length,length", "'length' is named twice"),
        (
            TABLE.replace("64,3", "64,1.5"),
            DIMS,
            "line 4: the dimension 'pad' must be a whole number",
        ),
        (TABLE.replace("64,3", "64,-3"), DIMS, "from 0 to 2147483647, found -3"),
        (TABLE.replace("4096", "4294967296"), DIMS, "line 2: the dimension 'length'"),
        (TABLE.replace("bf16", ""), DIMS, "line 4: the dimension 'dtype' must be one of 'fp16'"),
        (
            "n,kernel,us\n" + "".join(f"{x},a,1\n" for x in [*range(9), "1O"]),
            "n",
            "line 11: .*'1O'",
        ),
        (TABLE.replace("64,3", "64,#DIV/0!"), DIMS, "line 4: the dimension 'pad' must be a whole"),
        ("n,pad,us\n1,2,3\n", "n,pad", "no column names the kernel"),
        (wide_text(["a"], [((1, 1, 1, 1), [1])]), "length", "no column 'length'"),
    ],
    ids=range(10),
)
def test_bad_dimensions(path, text, dims, message):
    with pytest.raises(ms.InputError, match=message):
        ms.read_benchmarks(path(text), dims=dims)


def test_without_dims_the_message_suggests_them(path, cli):
    text = "channels,height,batch,dtype,kernel,BLOCK_M,run,ms\n3,224,8,fp16,direct,64,1,0.5\n"
    result = cli("inspect", path(text))
    assert (result.code, "--dims channels,height,batch,dtype." in result.err) == (2, True)
    with pytest.raises(ms.InputError, match=r"dims=\['channels', 'height', 'batch', 'dtype'\]"):
        ms.read_benchmarks(frame(text))


def test_problems_are_read_in_order_with_their_repeats(path):
    space = ms.read_benchmarks(frame(), dims=DIMS).space
    text = "Dtype;note;causal;pad;length;calls\n"
    text += "FP16;x;true;0;8;5\nbf16;;False;1;9;\nfp16;;True;0;8;1\n"
    assert read_problems(path(text), space).tolist() == [[8, 0, 1, 1], [9, 1, 0, 0], [8, 0, 1, 1]]
    found, rows, calls = read_named_calls(path(text.replace("FP", "fp")), ",".join(DIMS))
    assert (found, rows[1].tolist(), calls.tolist()) == (space, [9, 1, 0, 0], [5, 1, 1])
    for old, new, message in (
        ("bf16", "fp8", "line 3: the dimension 'dtype' must be one of 'bf16', 'fp16', found 'fp8'"),
        ("pad", "pda", "line 1: no column 'pad' .* the dimensions are length, pad, dtype, causal"),
        (";1;9;", "", "line 3: the row lacks a dimension"),
    ):
        with pytest.raises(ms.InputError, match=message):
            read_problems(path(text.replace(old, new)), space)


def test_tables_of_sizes_are_read_without_pandas_or_pyarrow(path, python):
    code = (
        "import sys, pathlib, mlp_select as ms; from mlp_select.data.formats import calls; "
        "ms.read_workload(file := pathlib.Path(sys.argv[1])); calls.read_named_calls(file, 'm,n'); "
        "print(*sys.modules)"
    )
    loaded = python("-c", code, path("m,n,k,dtype\n1,2,3,fp16\n")).out.split()
    assert not {"pandas", "pyarrow", "jax"} & set(loaded)
