"""Our own files come back as they were written, and a kill loses at most the line being written."""

import itertools
import os
import shutil
import tempfile
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from samples import TINY

import mlp_select as ms

TRAPS = ["0.1", "007", "1,000", "1e3", "1e-05", "12", "-3", "nan", "inf", "None", "NA", "", "A"]
TRAPS += ["=SUM(A1)", "'quoted", '"', "a\nb", "a\rb", "a\tb", "a;b", "µ\u00a0s", "#", "a#b=1"]
TRAPS += ["{}", "\\n", "a"]
TEXT = st.sampled_from(TRAPS) | st.text(st.characters(exclude_categories=["Cs"]), max_size=6)
# A category has no space at its ends, and these two words are truth values.
CATEGORIES = TEXT.map(str.strip).filter(lambda x: x.lower() not in ("true", "false"))
NAMES = st.sampled_from(["m", "n", "batch", "k", "kernel", "gpu", "status", "time_us", "=x", "a b"])
COLUMNS = st.sampled_from([st.integers(0, 2**31 - 1), st.booleans(), CATEGORIES])
GEMM_ORDERS = st.permutations(["m", "n", "batch", "k"])


@st.composite
def searches(draw):
    """Return the names of dimensions, some problems, and the names of kernels."""
    dims = draw(GEMM_ORDERS | st.lists(NAMES, min_size=1, max_size=4, unique=True))
    problems = st.tuples(*(draw(COLUMNS) for _ in dims))
    kernels = st.lists(TEXT.filter(str.strip), min_size=2, max_size=3, unique=True)
    return dims, draw(st.lists(problems, min_size=1, max_size=4, unique=True)), draw(kernels)


def cells(table):
    return {
        (table.space.decode(table.sizes[row]), name): pytest.approx(table.speed[row, column])
        for row in range(len(table.sizes))
        for column, name in enumerate(table.kernels)
    }


@settings(max_examples=150)
@given(searches())
@example((["batch", "m", "n", "k"], [(2, 64, 8, 512)], ["a", "b"]))
@example((["scale"], [("0.1",), ("007",), ("7",)], ["=a", " b"]))
def test_any_names_categories_and_order_of_dimensions_come_back(search):
    dims, problems, kernels = search
    with tempfile.TemporaryDirectory() as folder:
        first = ms.Tuner(kernels, dims=dims, timings=folder)
        for number, (problem, kernel) in enumerate(itertools.product(problems, kernels)):
            first.tell(problem, kernel, (1 + number * 7 % 11) / 1024)
        written = cells(first.benchmarks())
        assert {problem for problem, _ in written} == set(problems)
        assert cells(ms.Tuner(kernels, dims=dims, timings=folder).benchmarks()) == written
        assert cells(ms.read_benchmarks(folder)) == written
        backwards = ms.Tuner(kernels, dims=dims[::-1], timings=folder)
        assert [backwards.best(x[::-1]) for x in problems] == list(map(first.best, problems))


def test_tune_resumes_and_its_selector_keeps_such_names(tmp_path):
    dims, kernels, asked = ["batch", "m", "n", "k"], ["=a", "1e3 "], []
    problems = [(1, 64, 8, x) for x in TRAPS]

    def measure(problem, kernel):
        asked.append(problem)
        return 1e-3 * (1 + (TRAPS.index(problem[3]) + kernels.index(kernel)) % 2)

    options = {"dims": dims, "timings": tmp_path / "timings.csv", "config": TINY}
    first, again = (ms.tune(measure, problems, kernels, **options) for _ in range(2))
    assert len(asked) == 2 * len(problems)
    assert cells(again.benchmarks) == cells(first.benchmarks)
    ms.save(again.selector, tmp_path / "selector")
    loaded = ms.load(tmp_path / "selector")
    assert (loaded.space, loaded.kernels) == (first.selector.space, first.selector.kernels)


PROBLEMS = [(128, "é"), (4096, "0.5")]


def tuner(folder):
    return ms.Tuner(["a", "µ"], dims=["n", "mask"], timings=folder)


def test_a_tuners_file_that_is_cut_anywhere_keeps_its_whole_lines(tmp_path):
    first = tuner(tmp_path)
    for problem, kernel in itertools.product(PROBLEMS, "aµ"):
        first.tell(problem, kernel, 1e-3)
    (path,) = tmp_path.glob("*.csv")
    whole = path.read_bytes()
    for end in range(whole.index(b"\n") - 3, len(whole) + 1):
        path.write_bytes(whole[:end])
        lines = max(whole[:end].count(b"\n") - 1, 0)
        assert (tuner(tmp_path).benchmarks().speed > 0).sum() == lines


def test_a_line_of_garbage_in_a_shared_folder_is_passed_over(tmp_path, caplog):
    first = tuner(tmp_path)
    first.tell(PROBLEMS[0], "a", 2e-3)
    (path,) = tmp_path.glob("*.csv")
    with path.open("ab") as stream:
        stream.write(b'\x00\xff"garbage\n')
    first.tell(PROBLEMS[0], "µ", 1e-3)
    assert tuner(tmp_path).best(PROBLEMS[0]) == "µ"
    assert "line 3 is damaged" in caplog.text


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_kill_while_the_file_is_written_anew_loses_nothing(tmp_path, monkeypatch, step):
    path, asked = tmp_path / "timings.csv", []

    def tune():
        sizes = [[64, 64, 1, 64], [512, 64, 1, 64]]
        ms.tune(lambda *x: asked.append(x) or 1e-3, sizes, ["a", "b"], timings=path, config=TINY)

    def die(*_):
        raise KeyboardInterrupt

    tune()
    pd.read_csv(path).to_csv(path, sep=";", index=False)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, step, die)
        tune()
    tune()
    assert len(asked) == 4


def test_a_tuners_folder_of_an_earlier_release_opens_whole(root, tmp_path):
    folder = shutil.copytree(root / "tests/fixtures/format-3/tuner", Path(tmp_path, "timings"))
    kernels = ["BLOCK=16", "BLOCK=64", "plain"]
    resumed = ms.Tuner(kernels, dims=["seq_len", "mask", "causal"], timings=folder)
    speeds = {(128, "sliding window", True): (1e5, 5e4, -1)}
    speeds[4096, "=full", False] = (1 / 9e-4, 1 / 3e-4, 2e3)
    expected = {(x, y): speed for x in speeds for y, speed in zip(kernels, speeds[x], strict=True)}
    assert cells(resumed.benchmarks()) == expected == cells(ms.read_benchmarks(folder))
    assert [resumed.ask(problem) for problem in speeds] == [[], []]
