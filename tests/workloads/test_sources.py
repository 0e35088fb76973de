"""Several sources in one workload, and `mlp-select workload`."""

import csv
import json

import pandas as pd
import pytest

import mlp_select as ms
from mlp_select.workloads.workload import read_rows

MODEL = {"model_type": "qwen2", "hidden_size": 256, "intermediate_size": 704, "dtype": "bfloat16"}
MODEL |= {"num_hidden_layers": 3, "num_attention_heads": 8, "vocab_size": 1000}


def call(tokens, more=""):
    return f"hipblaslt-bench -m 256 -n {tokens} -k 704 --transA T --transB N -r bf16_r {more}\n"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A model, the logs of two workers, and the empty log of the server's front end."""
    monkeypatch.chdir(tmp_path)
    for name, text in {
        "model/config.json": json.dumps(MODEL),
        "model/merges.txt": "1 2 3\n",
        "logs/calls.100.log": "",
        "logs/calls.101.log": call(1) + call(2) + call(8) + call(4000) * 2,
        "logs/calls.102.log": call(8, "--ldb 2112 --solution_index 77") * 3 + call(4000),
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)


def calls_by_tokens(workload):
    return dict(zip(workload.sizes[:, 1].tolist(), workload.calls.tolist(), strict=True))


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize(
    "source",
    [
        "logs/calls.%i.log",
        "logs/*.log",
        "logs",
        [f"logs/calls.{x}.log" for x in (100, 101, 102)],
        ["logs", "logs/calls.101.log"],
    ],
)
def test_each_workers_log_counts_once(source):
    assert calls_by_tokens(ms.read_workload(source)) == {1: 1, 2: 1, 8: 4, 4000: 3}


@pytest.mark.usefixtures("server")
def test_a_foreign_file_is_an_error_only_if_it_is_named(tmp_path):
    (tmp_path / "logs/server.log").write_text("INFO started\n")
    assert "skipped_file" in [note.kind for note in ms.read_workload("logs").notes]
    for source in (["logs/calls.101.log", "logs/server.log"], "logs/calls.100.log", []):
        with pytest.raises(ms.InputError, match="no sizes found"):
            ms.read_workload(source)


@pytest.mark.usefixtures("server")
def test_sources_mix():
    sizes = pd.DataFrame({"m": [5], "n": 6, "k": 7})
    workload = ms.read_workload(["model", ms.read_workload("logs"), sizes], tokens=[8])
    row = workload.layers.index("down")
    assert (workload.calls[row], workload.calls_per_step[row]) == (7, 3)
    assert workload.arguments[row]["ldb"] == "2112"
    assert len(workload.sizes) == 5 + 3 + 1
    with pytest.raises(ms.InputError, match=r"`tp` applies to a model's config\.json"):
        ms.read_workload("logs", tp=2)


@pytest.mark.usefixtures("server")
def test_decode_can_be_weighted(cli):
    weighted = ms.read_workload("logs", decode_weight=50)
    assert calls_by_tokens(weighted) == {1: 50, 2: 50, 8: 200, 4000: 3}
    assert "decode" not in " ".join(map(str, weighted.notes))
    assert "decode_weight=" in " ".join(map(str, ms.read_workload("logs").notes))
    assert "--decode-weight" in cli("workload", "logs/calls.102.log").err
    assert "decode" not in cli("workload", "model").err
    for weight in ("0", "nan", "-1"):
        assert "must be above 0" in cli("workload", "logs", "--decode-weight", weight).err


@pytest.mark.usefixtures("server")
def test_the_table_and_the_csv_start_with_the_most_work(cli):
    options = ["model/config.json", "--tp", 2, "--tokens", "4,4096"]
    rows = list(csv.reader(cli("workload", *options, "--csv").out.splitlines()))
    assert rows[:2] == [
        ["problem_type", "m", "n", "batch", "k", "calls"],
        ["TN bf16 plain", "704", "4096", "1", "256", "3"],
    ]
    first = cli("workload", *options).out.splitlines()[2].split()
    assert first[1:] == ["TN", "bf16", "plain", "704", "4096", "1", "256", "3", "gate_up"]
    summary = cli("workload", *options, "--json").json
    shares = [row["share"] for row in summary["rows"]]
    assert shares == sorted(shares, reverse=True)
    assert (sum(shares), summary["sizes"]) == (pytest.approx(1), len(rows) - 1)


def contents(workload):
    return [call._replace(line=0) for call in workload.distinct_calls()]


@pytest.mark.usefixtures("server")
def test_what_is_written_reads_back_the_same(cli, tmp_path):
    (tmp_path / "sizes.txt").write_text("5x6x7\n")
    sources = ["model", "logs", "sizes.txt"]
    assert cli("workload", *sources, "--tokens", "8,16", "-o", "all.csv").code == 0
    original = ms.read_workload(sources, tokens="8,16")
    assert contents(ms.read_workload("all.csv")) == contents(original)
    assert ms.read_workload("all.csv").arguments == original.arguments
    pd.read_csv("all.csv").assign(remark="x").to_csv("saved.csv", sep=";", index=False)
    assert contents(ms.read_workload("saved.csv")) == contents(original)
    assert "--force" in cli("workload", "model", "-o", "all.csv").err
    assert "name it .csv" in cli("workload", "model", "-o", "all.parquet").err

    (tmp_path / "plain.csv").write_text(cli("workload", "all.csv", "--csv").out)
    plain = ms.read_workload("plain.csv")
    assert {x[:3] for x in contents(plain)} == {
        (problem, tuple(size), calls)
        for problem, size, calls in zip(
            original.problems, original.sizes.tolist(), original.calls, strict=True
        )
    }


@pytest.mark.usefixtures("server")
def test_an_edited_size_loses_the_strides_of_the_old_one(cli, tmp_path):
    cli("workload", "logs/calls.102.log", "-o", "all.csv")
    (tmp_path / "all.csv").write_text((tmp_path / "all.csv").read_text().replace(",8,", ",9,"))
    workload = ms.read_workload("all.csv")
    assert (workload.sizes[0, 1], workload.arguments[0]) == (9, {})
    assert workload.problems[0].type_label == "TN bf16 plain"


@pytest.mark.usefixtures("server")
def test_a_tables_rows_can_be_kept_in_step(tmp_path):
    (tmp_path / "a.csv").write_text("m,n,k\n1,2,3\n4,5,6\n1,2,3\n")
    assert read_rows("a.csv").sizes[:, 0].tolist() == [1, 4, 1]
    assert len(read_rows("logs/calls.102.log").sizes) == 2
    (tmp_path / "a.csv").write_text("m,n,k\n1,2,3\n0,5,6\n1,2,3\n")
    with pytest.raises(ms.InputError, match="line 3"):
        read_rows("a.csv")
