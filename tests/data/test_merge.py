"""Several files to one table."""

import numpy as np
import pytest
import samples
import yaml
from samples import FAMILY, NAMES, SOLUTIONS, cells_of, notes_of, solution, solutions_file, wide_csv

import mlp_select as ms
from mlp_select.files.yaml_files import parse_yaml
from mlp_select.rocm.solutions import _items_by_entry, parse_list

A, B = (64, 64, 1, 64), (128, 64, 1, 64)


def run(folder, name, solutions, cells, size=A):
    solutions_file(folder / f"{name}.yaml", solutions)
    return wide_csv(
        folder / f"{name}.csv", [x["SolutionNameMin"] for x in solutions], [(size, cells)]
    )


def test_repeats_take_the_median_of_the_timings(tmp_path):
    wide_csv(tmp_path / "a.csv", list("vwxy"), [(A, [10, 10, 0, 10]), (A, [20, 0, 0, -1])])
    wide_csv(tmp_path / "b.csv", list("wvz"), [(A, [30, 90, 7]), (B, [1, 2, 3])])
    for paths in (
        tmp_path,
        f"{tmp_path}/*.csv",
        [tmp_path / "b.csv", tmp_path / "a.csv", tmp_path],
    ):
        benchmarks = ms.read_benchmarks(paths)
        assert [cells_of(benchmarks)[A, name] for name in "vwxyz"] == [20, 20, 0, -1, 7]
        assert (B, "x") not in cells_of(benchmarks)
        assert notes_of(benchmarks) == {"repeats": 2, "conflict": 1}


def test_a_tuning_folder(tuning):
    benchmarks = ms.read_benchmarks(tuning)
    expected = {
        (size, name): x
        for size, cells in samples.tuning_rows()
        for name, x in zip(NAMES, cells, strict=True)
    }
    assert cells_of(benchmarks) == expected
    assert [x.parameters for x in benchmarks.solutions] == SOLUTIONS
    assert str(benchmarks.problem) == f"problem type 'NN fp16 {FAMILY}' on GPU 'gfx942'"
    assert notes_of(benchmarks) == {"empty_file": 1}


def test_parameters_not_names_are_the_identity(tmp_path):
    run(
        tmp_path,
        "a",
        [solution(SolutionNameMin="same"), solution(32, SolutionNameMin="old")],
        [1, 2],
    )
    run(
        tmp_path,
        "b",
        [solution(32, SolutionNameMin="new"), solution(SolutionNameMin="same", DepthU=64)],
        [3, 4],
        B,
    )
    benchmarks = ms.read_benchmarks(tmp_path)
    assert [name.partition("#")[0] for name in benchmarks.kernels] == ["same", "new", "same"]
    np.testing.assert_array_equal(benchmarks.speed, [[1, 2, np.nan], [np.nan, 3, 4]])
    assert len(set(benchmarks.kernels)) == 3
    assert notes_of(benchmarks) == {"repeated_name": 1}


def test_a_csv_without_solutions_joins_by_name(tmp_path):
    run(tmp_path, "a", SOLUTIONS[:1], [1])
    wide_csv(tmp_path / "b.csv", [NAMES[1], NAMES[0], "Custom_kernel"], [(B, [2, 3, 4])])
    benchmarks = ms.read_benchmarks(tmp_path)
    assert benchmarks.speed[:, 0].tolist() == [1, 3]
    assert [x.parameters is not None for x in benchmarks.solutions] == [True, False, False]
    assert notes_of(benchmarks) == {"gpu_assumed": 1, "short_names": 1}


@pytest.mark.parametrize(
    ("solutions", "message"),
    [(SOLUTIONS[:1], "2 kernel columns, but 1 solutions"), (SOLUTIONS[2:4], "different runs")],
)
def test_a_pair_that_does_not_fit_is_refused(tmp_path, solutions, message):
    path = run(tmp_path, "bad", SOLUTIONS[:2], [1, 2])
    solutions_file(tmp_path / "bad.yaml", solutions)
    with pytest.raises(ms.InputError, match=message):
        ms.read_benchmarks(path)
    run(tmp_path, "good", SOLUTIONS[:2], [3, 4], B)
    benchmarks = ms.read_benchmarks(tmp_path)
    assert benchmarks.speed.tolist() == [[3, 4]]
    assert message in str(benchmarks.notes[0])


def test_a_folder_may_hold_other_files(tmp_path):
    run(tmp_path, "a", SOLUTIONS[:1], [1])
    (tmp_path / "config.yaml").write_text("GlobalParameters: {}\n")
    (tmp_path / "broken.yaml").write_text("- {a: [1,\n")
    (tmp_path / "notes.txt").write_text("remember the milk\n")
    (tmp_path / "latin.log").write_bytes(b"caf\xe9\n")
    (tmp_path / "cut.csv").write_text("GFlops, SizeI, SizeJ, SizeK, SizeL, LDD")
    assert notes_of(ms.read_benchmarks(tmp_path)) == {"skipped_file": 4, "cut_row": 1}


def test_problem_types_gpus_and_units_are_never_pooled(tmp_path):
    run(tmp_path, "a", [solution()], [1])
    run(tmp_path, "b", [solution(ISA=[9, 5, 0])], [2])
    wide_csv(tmp_path / "c.csv", ["Cijk_Alik_Bljk_SB_MT8x8x8"], [(A, [3])])
    wide_csv(tmp_path / "d.csv", ["Cijk_Alik_Bljk_SB_MT8x8x8"], [(A, [4])], first="GFlopsPerCU")
    wide_csv(tmp_path / "e.csv", ["triton"], [(A, [5])])
    with pytest.raises(ms.InputError, match="mixes 5 problem types or GPUs") as error:
        ms.read_benchmarks(tmp_path)
    offered = [line.split("'")[1::2] for line in str(error.value).splitlines()[1:]]
    speeds = [ms.read_benchmarks(tmp_path, problem_type=x, gpu=y).speed.item() for x, y in offered]
    assert sorted(speeds) == [1, 2, 3, 4, 5]
    assert ms.read_benchmarks(tmp_path, gpu="gfx950").speed.item() == 2
    with pytest.raises(ms.InputError, match="no data has that problem type"):
        ms.read_benchmarks(tmp_path, problem_type="TT")


def test_exclusion_by_name_pattern_and_file(tuning, tmp_path):
    (tmp_path / "bad.txt").write_text(f"# wrong results\n{NAMES[0]}\n\n*_GSU8\nnobody\n")
    benchmarks = ms.read_benchmarks(tuning, exclude=[tmp_path / "bad.txt", NAMES[4]])
    assert benchmarks.kernels == tuple(NAMES[2:4])
    assert benchmarks.best.max() == 800
    assert (notes_of(benchmarks)["excluded"], notes_of(benchmarks)["not_excluded"]) == (3, 1)
    with pytest.raises(ms.InputError, match="no such file"):
        ms.read_benchmarks(tuning, exclude="missing.txt")
    with pytest.raises(ms.InputError, match="no measurements found"):
        ms.read_benchmarks(tuning, exclude="*")


def test_impossibly_fast_timings(tmp_path):
    rows = [((64 + i, 64, 1, 64), [10 * i, 9 * i, 8 * i, 500 * i]) for i in range(1, 21)]
    rows[0][1][1] = 99
    benchmarks = ms.read_benchmarks(wide_csv(tmp_path / "a.csv", ["a", "b", "c", "broken"], rows))
    assert np.isnan(benchmarks.speed[1:, 3]).all()
    assert notes_of(benchmarks)["impossibly_fast"] >= 19
    assert "broken" in str(benchmarks.notes[0])

    benchmarks = ms.read_benchmarks(wide_csv(tmp_path / "a.csv", ["a", "b"], [(A, [10, 100])]))
    assert (benchmarks.best.item(), notes_of(benchmarks)) == (100, {"suspiciously_fast": 1})
    assert notes_of(ms.read_benchmarks(wide_csv(tmp_path / "a.csv", ["a"], [(A, [1e12])]))) == {
        "faster_than_any_gpu": 1
    }


def test_a_logic_file_is_winner_only_data(tmp_path):
    rows = [((*A, 1, 1, 1, 1), 2), (B, 0)]
    path = samples.write_yaml(tmp_path / "logic.yaml", samples.list_logic(SOLUTIONS, rows))
    benchmarks = ms.read_benchmarks(path)
    assert (benchmarks.kind, cells_of(benchmarks)) == (
        "winners",
        {(A, NAMES[2]): 1, (B, NAMES[0]): 1},
    )
    wide_csv(tmp_path / "timed.csv", NAMES[:2], [(A, [5, 6])])
    both = ms.read_benchmarks(tmp_path)
    assert (both.kind, notes_of(both)["winners_unused"]) == ("timings", 2)
    assert all(kernel.parameters for kernel in both.solutions)


@pytest.mark.parametrize("style", [None, False])
def test_the_fast_path_for_solutions_equals_the_whole_parse(style):
    shared = [1, [2, 3]]
    document = [
        {"MinimumRequiredVersion": "4.33.0"},
        *(solution(x, Shared=shared, Text="a\n\n- b") for x in (16, 32)),
    ]
    text = yaml.safe_dump(document, default_flow_style=style)
    assert "*id001" in text
    assert _items_by_entry(text) == parse_yaml(text) == document
    assert parse_list(yaml.safe_dump(document, indent=4)) == document


def test_a_missing_path(tmp_path):
    with pytest.raises(ms.InputError, match="no such file or folder"):
        ms.read_benchmarks(tmp_path / "nothing*.csv")
