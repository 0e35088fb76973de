"""Wide and long CSVs: their layouts, and the ways in which people save them."""

import gzip

import pytest
from samples import LAYOUT_B, cells_of, notes_of, wide_csv, wide_text

import mlp_select as ms

WINNER = ["WinnerGFlops", "WinnerTimeUS", "WinnerIdx", "WinnerName"]
A, B = (4096, 128, 2, 64), (64, 32, 1, 16)
ROWS = [(A, [1200.5, -1]), (B, [0, 1.125])]
CELLS = {(A, "x"): 1200.5, (A, "y"): -1, (B, "x"): 0, (B, "y"): 1.125}
WIDE = wide_text(["x", "y"], ROWS, ["TotalFlops"]).replace(", ", ",").replace("9000000000.0", "9")
LONG = "m,n,batch,k,kernel,gflops\n" + "".join(
    f"{','.join(map(str, size))},{name},{value}\n" for (size, name), value in CELLS.items()
)


def read(tmp_path, text, **options):
    (tmp_path / "data.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return ms.read_benchmarks(tmp_path / "data.csv", **options)


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


def each_cell(change):
    return each_line(lambda line: ",".join(map(change, line.split(","))))


def header_case(change):
    return lambda text: (
        ",".join(x if x in ("x", "y") else change(x) for x in text.split("\n")[0].split(","))
        + text[text.index("\n") :]
    )


SAVED_AS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "quoted decimal commas": each_cell(lambda x: f'"{x.replace(".", ",")}"'),
    "thousands": lambda text: text.replace("4096", '"4,096"').replace("1200.5", '"1,200.5"'),
    "german thousands": lambda text: (
        text.replace(",", ";").replace(".", ",").replace("4096", "4.096")
    ),
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "title": lambda text: 'Run "7, of May\n,,,\n\n' + text,
    "empty rows": lambda text: text.replace("\n", "\n\n,,,,,\n"),
    "upper case": header_case(str.upper),
    "lower case": header_case(str.lower),
    "float sizes": lambda text: text.replace("4096", "4096.0"),
    "padding": each_cell(lambda x: f"  {x} "),
    "remarks": each_line(lambda line: line + (",checked" if line[0].isdigit() else ",Remarks")),
    "margins": each_line(lambda line: f",{line},,"),
    "reversed columns": each_line(lambda line: ",".join(line.split(",")[::-1])),
    "no last line end": str.rstrip,
}


@pytest.mark.parametrize("text", [WIDE, LONG], ids=["wide", "long"])
@pytest.mark.parametrize("way", SAVED_AS)
def test_files_as_people_save_them(tmp_path, text, way):
    assert cells_of(read(tmp_path, SAVED_AS[way](text))) == CELLS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LONG.encode("utf-16"), "not UTF-8"),
        ('m,n,k,kernel,gflops\n1,1,1,a,"1,234"\n', "line 2: '1,234' could have a decimal mark"),
        (
            "m;n;k;kernel;gflops\n1;1;1;a;1,5\n2;1;1;a;1.5\n",
            "line 3: '1.5' is not a number with the file's decimal mark",
        ),
        (LONG.replace("1200.5", "1200,5"), "line 2: 7 fields under a header of 6"),
        (LONG.replace("4096", "4.10E+03"), "line 2: '4.10E+03' may have been rounded"),
        (LONG.replace("4096", "40.5"), "line 2: expected a whole number"),
        (WIDE.replace("1.125", "fast"), "line 3: column 'y': expected a number, found 'fast'"),
        (LONG.replace("gflops", "time"), "has no unit; pass `unit`"),
        (LONG.replace("gflops", "colour"), "no column holds a time or a rate"),
        ("m,n,k,kernel,fwd_us,bwd_us\n1,1,1,a,1,2\n", "could each be the measurement"),
        ("m,M,n,k,kernel,us\n1,1,1,1,a,1\n", "two columns are named m"),
        ('"x,SizeI,SizeJ,SizeK\n' + "0" * 50 + '"\n', "found 0 sizes"),
        ("a,b\n1,2\n", "not a benchmark file"),
        (wide_text(["a"], [((1, 2, 3, 4, 5), [1])]), "found 5 sizes"),
        (wide_text(["Cijk_Aikl_Bjkl_S_MT8x8x8"], [(A, [1])]), "general contraction"),
    ],
)
def test_what_cannot_be_read_names_the_file_and_the_cause(tmp_path, text, message):
    with pytest.raises(ms.InputError) as error:
        read(tmp_path, text)
    assert "data.csv: " in str(error.value)
    assert message in str(error.value)


@pytest.mark.parametrize(
    "metadata",
    [
        ["TotalFlops"],
        LAYOUT_B,
        LAYOUT_B + WINNER,
        [*LAYOUT_B, "TilesPerCu", "TotalGranularity", *WINNER],
        [*LAYOUT_B[:4], "WinnerFreq", *WINNER, "TotalFlops", "WinnerPower", "WinnerTemperature"],
    ],
)
def test_every_wide_layout(tmp_path, metadata):
    assert cells_of(read(tmp_path, wide_text(["x", "y"], ROWS, metadata))) == CELLS


def test_three_size_columns_are_unbatched(tmp_path):
    assert read(
        tmp_path, wide_text(["Cij_Aik_Bkj_S_MT8x8x8"], [((5, 6, 7), [1])])
    ).sizes.tolist() == [[5, 6, 1, 7]]


@pytest.mark.parametrize(
    ("header", "value", "unit"),
    [
        ("time_us", 1000, None),
        ("Time (µs)", 1000, None),
        ("latency [ms]", 1, None),
        ("timeMs", 1, None),
        ("seconds", 0.001, None),
        ("duration_ns", 1e6, None),
        ("TFLOP/s", 2, None),
        ("GFlops", 2000, None),
        ("time", 1, "ms"),
        ("rate", 2, "TFLOPS"),
        ("std_us,time_us", "3,1000", None),
        ("us,gflops", "1000,2000", None),
    ],
)
def test_units(tmp_path, header, value, unit):
    benchmarks = read(tmp_path, f"M,N,K,Kernel,{header}\n1000,1000,1000,a,{value}\n", unit=unit)
    assert benchmarks.speed.tolist() == [[pytest.approx(2000)]]


def test_a_flag_cannot_contradict_the_header(tmp_path):
    with pytest.raises(ms.InputError, match="`unit` ms does not fit the column 'gflops'"):
        read(tmp_path, LONG, unit="ms")


def test_a_long_csv_never_pools_its_problem_types(tmp_path):
    text = "m,n,k,transA,transB,kernel,gflops\n1,1,1,N,N,a,5\n1,1,1,T,N,a,7\n"
    with pytest.raises(ms.InputError, match="mixes 2 problem types"):
        read(tmp_path, text)
    assert read(tmp_path, text, problem_type="tn").speed.tolist() == [[7]]


def test_compressed(tmp_path):
    (tmp_path / "data.csv.gz").write_bytes(gzip.compress(WIDE.encode()))
    assert cells_of(ms.read_benchmarks(tmp_path)) == CELLS


@pytest.mark.parametrize("text", [WIDE, LONG], ids=["wide", "long"])
def test_a_cut_last_row_is_dropped(tmp_path, text):
    benchmarks = read(tmp_path, text + "7,99,9")
    assert (cells_of(benchmarks), notes_of(benchmarks)) == (CELLS, {"cut_row": 1})


@pytest.mark.parametrize(
    "text",
    [
        wide_text(["x", "y"], [(A, [2500, 2400])]),
        "m,n,batch,k,kernel,gflops\n4096,128,2,64,x,2500\n4096,128,2,64,y,2400\n",
    ],
)
def test_a_cut_last_number_is_dropped(tmp_path, text):
    benchmarks = read(tmp_path, text[:-2])
    assert (cells_of(benchmarks), notes_of(benchmarks)) == ({(A, "x"): 2500}, {"cut_number": 1})


@pytest.mark.parametrize("cut", ["", "7", "7,99,9"])
def test_appended_runs_have_their_own_columns(tmp_path, cut):
    benchmarks = read(
        tmp_path, WIDE + cut + wide_text(["z", "x"], [(B, [2, 3])]).replace(", ", ",")
    )
    assert cells_of(benchmarks) == {**CELLS, (B, "z"): 2, (B, "x"): 3}
    assert notes_of(benchmarks)["repeated_header"] == 1
    assert ms.read_workload(tmp_path / "data.csv").calls.tolist() == [1, 2]


def test_an_appended_long_run(tmp_path):
    benchmarks = read(tmp_path, LONG + "kernel,m,n,k,tflops\nz,64,32,16,0.002\n")
    assert (cells_of(benchmarks), notes_of(benchmarks)) == (
        {**CELLS, (B, "z"): 2},
        {"repeated_header": 1},
    )


def test_values_that_are_no_measurement(tmp_path):
    names = list("abcdefghi")
    benchmarks = read(
        tmp_path, wide_text(names, [(A, [5, 0, -1, -3, "nan", "-nan", "inf", "1e99", ""])])
    )
    assert cells_of(benchmarks) == {(A, "a"): 5, (A, "b"): 0, (A, "c"): -1}
    assert notes_of(benchmarks) == {"not_finite": 4, "negative": 1}


def test_a_time_of_zero_is_not_infinitely_fast(tmp_path):
    benchmarks = read(
        tmp_path,
        "m,n,k,kernel,us\n1000,1000,1000,a,1000\n1000,1000,1000,b,0\n1000,1000,1000,c,-1\n",
    )
    assert benchmarks.speed.tolist() == [[2000, 0, -1]]


def test_sizes_that_are_dropped(tmp_path):
    sizes = [
        (0, 1, 1, 1),
        (4, -4, 1, 1),
        (2**21, 2**21, 1, 2**21),
        (10**30, 1, 1, 1),
        (2**21, 2**21, 1, 2**20),
    ]
    benchmarks = read(
        tmp_path, wide_text(["x"], [*((size, [1]) for size in sizes), (A, [-1]), (B, [0])])
    )
    assert benchmarks.sizes.tolist() == [list(sizes[-1])]
    assert notes_of(benchmarks) == {"bad_dimension": 2, "too_large": 2, "no_kernel_ran": 2}


def test_two_columns_of_one_name_stay_apart(tmp_path):
    benchmarks = ms.read_benchmarks(wide_csv(tmp_path / "a.csv", ["x", "x"], [(A, [1, 2])]))
    assert (cells_of(benchmarks), notes_of(benchmarks)) == (
        {(A, "x"): 1, (A, "x#2"): 2},
        {"repeated_name": 1},
    )
