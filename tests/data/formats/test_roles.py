"""Each column's role: what is stated stands, then the shape of the data decides, then names."""

import itertools
import json
import shlex

import numpy as np
import pandas as pd
import pytest
from samples import notes_of

import mlp_select as ms

LENGTHS = [64 * (i + 1) for i in range(12)]


def grid(lengths=LENGTHS, repeats=1, **settings):
    """Time every combination of the settings at every length, with 1% of noise."""
    settings = settings or {"backend": ["flash", "vendor", "naive"]}
    rng, rows = np.random.default_rng(0), []
    for length, values in itertools.product(lengths, itertools.product(*settings.values())):
        time = length * rng.uniform(0.01, 0.03)
        row = {"length": length, **dict(zip(settings, values, strict=True))}
        rows += [row | {"time_ms": time * rng.lognormal(0, 0.01)} for _ in range(repeats)]
    return pd.DataFrame(rows)


def as_gemm(rows):
    return rows.rename(columns={"length": "m"}).assign(n=64, k=64)


def read(rows, **options):
    return ms.read_benchmarks(rows, dims=["length"], **options)


def saved(rows, path):
    path.parent.mkdir(exist_ok=True)
    rows.to_csv(path, index=False)
    return path


def offered(result):
    """Return the flags of each reading that a refusal lists."""
    assert result.code == 2
    return [shlex.split(line.rpartition(": ")[2]) for line in result.err.splitlines()[1:]]


def test_every_column_has_one_role_in_inspect_and_train(tmp_path, cli, tiny):
    rows = as_gemm(grid()).assign(dtype="bf16", gpu="gfx942", seed=1, status="ok", colour="red")
    path = saved(rows, tmp_path / "t.csv")
    roles = dict.fromkeys("mnk", "dimension") | {"backend": "kernel", "time_ms": "time"}
    roles |= {"dtype": "problem type", "gpu": "device", "seed": "run", "status": "outcome"}
    roles |= {"colour": "unused"}
    train = ["train", path, "-o", tmp_path / "s", "-c", tiny, "--holdout", 0, "--force"]
    summary = cli("inspect", path, "--json").json
    for result in (summary, *summary["files"], *summary["tables"], cli(*train, "--json").json):
        assert (result["columns"], result["unit"]) == (roles, "ms")
    line = (
        "Columns: dimension m, n, k; kernel backend; time time_ms (in ms); problem type dtype; "
        "device gpu; run seed; outcome status; unused colour.\n"
    )
    assert line in cli("inspect", path).out and line in cli(*train).out


def test_a_tools_columns_keep_their_own_names():
    rows = pd.DataFrame({"M": 8, "N": 16, "K": 32, "solidx": [1, 2], "soltimems": [2, 1]})
    roles = ms.read_benchmarks(rows.assign(scaleAB=False, tflops=0)).roles
    assert roles.columns == dict.fromkeys("MNK", "dimension") | {
        "solidx": "kernel",
        "soltimems": "time",
        "scaleAB": "problem type",
        "tflops": "unused",
    }
    assert roles.unit == "ms"


@pytest.mark.parametrize("name", ["case", "name", "variant", "block_size", "hidden"])
@pytest.mark.parametrize("values", [["chat", "code", "long"], [16, 32, 64]])
def test_a_label_of_the_problem_is_no_part_of_a_kernel(name, values):
    rows = grid().assign(**{name: lambda x: np.take(values, x.length // 64 % 3)})
    for table in (read(rows), ms.read_benchmarks(as_gemm(rows))):
        assert (table.kernels, table.roles.columns[name]) == (
            ("flash", "vendor", "naive"),
            "unused",
        )
        assert f"'{name}'" in table.notes[0].text
    assert len(read(rows, kernel_columns=[name]).kernels) == 9


def test_a_label_of_each_file_is_none_either_unless_the_files_share_problems(tmp_path, cli):
    saved(grid(LENGTHS[:6]).assign(suite="small"), tmp_path / "a.csv")
    saved(grid(LENGTHS[6:]).assign(suite="large"), tmp_path / "b.csv")
    summary = cli("inspect", tmp_path, "--dims", "length", "--json").json
    assert (summary["kernels"], summary["files"][0]["columns"]["suite"]) == (3, "unused")
    saved(grid(LENGTHS[4:]).assign(suite="large"), tmp_path / "b.csv")
    assert len(read(tmp_path).kernels) == 6


READINGS = {
    "percent": lambda rng, n: [f"{x / 10}%" for x in rng.integers(0, 4, n)],
    "fraction": lambda rng, n: rng.choice([0, 0.001, 0.002], n),
    "whole": lambda rng, n: rng.integers(60, 64, n),
    "word": lambda rng, n: rng.choice(["cool", "warm", "hot"], n),
}


@pytest.mark.parametrize("repeats", [1, 2])
@pytest.mark.parametrize("kind", READINGS)
def test_what_was_measured_is_no_part_of_a_kernel(kind, repeats):
    rows, rng = grid(repeats=repeats, lanes=[2, 4], order=["row", "col"]), np.random.default_rng(1)
    rows = rows.assign(one=READINGS[kind](rng, len(rows)), other=READINGS[kind](rng, len(rows)))
    table = read(rows)
    assert (len(table.kernels), table.roles.named("unused")) == (4, ["one", "other"])


def test_a_tuners_winners_keep_their_settings_but_not_their_errors():
    rows = pd.DataFrame({"length": LENGTHS, "us": 5.5, "fused": [0, 1] * 6, "share": 0.25})
    rows = rows.assign(
        kernelName2=lambda x: "tile" + x.length.astype(str), diff1=["0.1%", "0%", "0.4%"] * 4
    )
    table = read(rows)
    assert (table.kind, table.roles.named("kernel")) == (
        "winners",
        ["fused", "share", "kernelName2"],
    )


@pytest.mark.parametrize("seed", range(10))
def test_a_random_search_keeps_all_its_settings(seed):
    every = grid(backend=["a", "b"], lanes=[1, 2, 4], order=["row", "col"], depth=[8, 16, 32, 64])
    rows = every.groupby("length").sample(5, random_state=seed).assign(trial=[*range(5)] * 12)
    assert read(rows).roles.named("kernel") == ["backend", "lanes", "order", "depth"]


def with_statistics(names, factors=(0.97, 1, 1.05), rows=None):
    rows = grid(engine=["fused", "eager"]) if rows is None else rows
    columns = {name: rows.time_ms * factor for name, factor in zip(names, factors, strict=True)}
    return rows.drop(columns="time_ms").assign(**columns)


@pytest.mark.parametrize(
    "names",
    [
        ["y_20", "y_50", "y_80"],
        ["p10_ms", "p50_ms", "p99_ms"],
        ["q0.25", "q0.5", "q0.75"],
        ["min_ms", "mean_ms", "max_ms"],
        ["mean (ms)", "median (ms)", "std (ms)"],
        ["lo", "mid", "hi"],
        ["cost-min", "cost", "cost-max"],
        ["25%", "50%", "75%"],
    ],
    ids=lambda names: names[1],
)
def test_statistics_of_one_measurement_are_no_rivals(names):
    rows, expected = with_statistics(names), read(grid(engine=["fused", "eager"]))
    for table in (
        read(rows, unit="ms"),
        read(rows.rename(columns={"engine": "kernel"}), unit="ms"),
    ):
        assert (table.speed.tolist(), table.roles.named("time")) == (
            expected.speed.tolist(),
            [names[1]],
        )


def test_a_wide_table_has_one_column_for_each_kernel():
    rows = grid().pivot(index="length", columns="backend", values="time_ms").reset_index()
    kernels = ["flash", "naive", "vendor"]
    rows = rows.assign(
        best=rows[kernels].min(axis=1),
        flash_std=0.01,
        naive_min=rows.naive * 0.9,
        naive_p99=rows.naive * 2,
    )
    table = read(rows, unit="ms")
    assert (list(table.kernels), notes_of(table)) == (kernels, {"statistics": 4})
    both_units = pd.DataFrame(
        {"m": [64, 128], "n": 8, "k": 8, "a_us": 2.5, "a_tflops": 1.5, "b_tflops": 2.5}
    )
    assert ms.read_benchmarks(both_units).kernels == ("a_tflops", "b_tflops")


def test_kernels_with_numbers_in_their_names_stay_rivals():
    rows = pd.DataFrame(
        {"length": [1, 2, 3], "t25": [1.5, 3.5, 1.5], "t50": 2.5, "t75": [3.5, 1.5, 4.5]}
    )
    assert read(rows, unit="ms").kernels == ("t25", "t50", "t75")


def test_two_readings_are_refused_and_the_flags_of_each_work(tmp_path, cli):
    path = saved(with_statistics(["warm", "usual", "cold"]), tmp_path / "t.csv")
    start = ["inspect", path, "--dims", "length", "--unit", "ms", "--json"]
    found = [cli(*start, *flags).json for flags in offered(cli(*start))]
    assert [(x["sizes"], x["kernels"]) for x in found] == [(12, 2)] * 3 + [(24, 3), (12, 3)]

    path = saved(as_gemm(with_statistics(["fwd_us", "bwd_us", "all_us"], rows=grid())), path)
    found = [cli("inspect", path, "--json", *flags).json for flags in offered(cli("inspect", path))]
    assert [x["kernels"] for x in found] == [3, 3, 3, 9]

    path = saved(as_gemm(grid(engine=["fused", "eager"])), path)
    (flags,) = offered(cli("inspect", path))
    assert cli("inspect", path, "--json", *flags).json["kernels"] == 2


def test_the_flags_for_a_column_that_changes_the_winner_work_on_a_wide_table(tmp_path, cli):
    rows = as_gemm(grid(mode=["x", "y"]))
    rows = rows.assign(a_ms=rows.time_ms, b_ms=rows.time_ms * np.where(rows["mode"] == "x", 3, 0.3))
    path = saved(rows.drop(columns="time_ms"), tmp_path / "t.csv")
    refusal = cli("train", path, "-o", tmp_path / "s")
    found = [cli("inspect", path, "--json", *flags).json for flags in offered(refusal)]
    assert [(x["sizes"], x["kernels"]) for x in found] == [(24, 2), (12, 4), (12, 2)]


@pytest.mark.parametrize("name", ["min_ms", "cost, total", "iterations", "errRatio", "p99"])
def test_a_stated_time_is_never_second_guessed(tmp_path, name):
    rows = as_gemm(grid()).assign(gflops=7.5, **{name: [3, 1, 2] * 12})
    for source in (rows, saved(rows, tmp_path / "t.csv")):
        table = ms.read_benchmarks(source, time_column=name, unit="us")
        assert (set(table.winners), table.speed[0, 1]) == ({1}, pytest.approx(2 * 64**3 / 1e3))
    with pytest.raises(ms.InputError, match="`time_column`: no column 'nope'"):
        ms.read_benchmarks(rows, time_column="nope")


def test_a_column_of_units_is_heeded():
    rows = pd.DataFrame({"length": 1, "kernel": [*"abca"], "value": [2, 500, -1, 64]})
    table = read(rows.assign(metric_unit=["ms", "us", "us", "MB"]))
    assert (table.speed.tolist(), notes_of(table)) == ([[500, 2000, -1]], {"other_unit": 1})


def winners(names, lengths=LENGTHS):
    rows = pd.DataFrame({"M": lengths, "N": 64, "K": 64, "us": 2.5, "splitK": 0})
    return rows.assign(kernelId=np.arange(len(rows)) % 2, kernelName=np.resize(names, len(rows)))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("a4w4_tuned.csv", "xy"), ("a8w8_tuned.csv", "xy")),
        (("a8w8_tuned.csv", "xy"), ("a8w8_blockscale_tuned.csv", "zw")),
        (("a.csv", ["gemm_bf16_Fp4_32", "ck"]), ("b.csv", ["w8a8_32", "w8a8_64"])),
        (("fp16/t.csv", "xy"), ("bf16/t.csv", "xy")),
    ],
)
def test_files_of_different_types_are_not_pooled(tmp_path, cli, first, second):
    for name, kernels in (first, second):
        saved(winners([*kernels]), tmp_path / name)
    summary = cli("inspect", tmp_path, "--json").json
    assert [(x["sizes"], x["kernels"]) for x in summary["tables"]] == [(12, 2), (12, 2)]
    for table in summary["tables"]:
        assert len(ms.read_benchmarks(tmp_path, problem_type=table["problem_type"]).kernels) == 2
    assert "--pool precision" in cli("train", tmp_path, "-o", tmp_path / "s").err
    assert len(ms.read_benchmarks(tmp_path, pool="precision").sizes) == 12


@pytest.mark.parametrize(
    "kernels", [["fp8_a", "a8w8_b", "plain"], ["fp16_a", "b_fp32_acc", "c_out_fp32"]]
)
def test_kernels_of_one_type_stay_rivals(kernels):
    assert list(read(grid(kernel=kernels)).kernels) == kernels


def test_files_that_disagree_are_not_pooled(tmp_path, cli):
    for name, factor in (("first", 1), ("again", 1.1)):
        saved(grid().assign(time_ms=lambda x, by=factor: x.time_ms * by), tmp_path / f"{name}.csv")
    assert notes_of(read(tmp_path)) == {"repeats": 36}
    saved(grid().assign(time_ms=lambda x: x.time_ms * 3), tmp_path / "again.csv")
    with pytest.raises(ms.InputError, match=r"disagree(?s:.*)pool=\['files'\]"):
        read(tmp_path)
    assert read(tmp_path, problem_type="first.csv").speed.tolist() == read(grid()).speed.tolist()
    assert len(read(tmp_path, pool="files").sizes) == 12


def test_two_versions_of_one_tuned_file_are_a_table_each(tmp_path):
    for folder, rows in (("old", 16), ("new", 32)):
        (tmp_path / folder).mkdir()
        entries = {str(tokens): {"BLOCK_SIZE_M": rows} for tokens in (1, 8)}
        (tmp_path / folder / "E=8,N=64,device_name=X.json").write_text(json.dumps(entries))
    assert ms.read_benchmarks(tmp_path, problem_type="new").kernels == ("BLOCK_SIZE_M=32",)
    with pytest.raises(ms.InputError, match="mixes 2"):
        ms.read_benchmarks(tmp_path)


def test_rows_with_a_rival_in_another_file_count_and_the_faster_one_wins():
    def lone(names, time, lengths):
        return pd.DataFrame(
            {"length": lengths, "kernel": np.resize(names, len(lengths)), "ms": time}
        )

    first, second = lone([*"ab"], 2, [1, 2, 3, 4, 5, 6]), lone([*"cd"], 1, [5, 6, 7, 8, 9, 10])
    table = read([grid(), first, second])
    assert (len(table.sizes), np.count_nonzero(table.speed > 0)) == (14, 40)
    table = read([first, second])
    assert (table.kind, np.count_nonzero(table.speed > 0)) == ("winners", 10)
    assert [table.kernels[i] for i in table.winners[4:6]] == ["c", "d"]


def test_an_unused_column_does_not_settle_the_decimal_mark(tmp_path):
    text = "m;n;k;kernel;time_us;drift\n1;1;1;a;{};0.0\n1;1;1;b;1.000;0,0\n"
    (path := tmp_path / "t.csv").write_text(text.format("900"))
    with pytest.raises(ms.InputError, match=r"line 3: '1\.000' could have a decimal mark"):
        ms.read_benchmarks(path)
    path.write_text(text.format("900,5"))
    assert ms.read_benchmarks(path).winners.tolist() == [0]


def test_rates_come_back_from_a_frame_as_rates():
    table = read(pd.DataFrame({"length": 1, "kernel": [*"ab"], "tflops": [100, 50]}))
    assert table.to_frame()["gflops"].tolist() == [100_000, 50_000]
    assert read(table.to_frame()).speed.tolist() == table.speed.tolist()
    with pytest.raises(ms.InputError, match="times cannot join a table of rates"):
        table.join(read(grid()))


def test_a_vast_table_with_few_timings_is_refused_before_it_is_made():
    lengths = np.repeat(np.arange(9000), 2)
    kernels = [f"k{x}" for x in (lengths + np.tile([0, 1], 9000)) % 9000]
    with pytest.raises(ms.InputError, match="9,000 sizes by 9,000 kernels have only 18,000"):
        read(pd.DataFrame({"length": lengths, "kernel": kernels, "ms": 1.5}))


def test_a_file_that_is_known_but_of_no_use_is_named_so(tmp_path, cli):
    name = "N=64,K=128,device_name=X,dtype=fp8_w8a8,block_shape=[128,128].json"
    (tmp_path / name).write_text('{"1": {"BLOCK_SIZE_M": 16}}')
    for path in (tmp_path, tmp_path / name):
        result = cli("inspect", path)
        assert (result.code, "files for its block-scaled GEMM" in result.err) == (2, True)
