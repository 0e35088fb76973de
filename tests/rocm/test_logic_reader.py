"""Logic files of both layouts and every kind, and the problem type that they state."""

import pytest
import samples
from samples import cells_of, list_logic, notes_of, problem_type, solution, write_yaml

import mlp_select as ms
from mlp_select.rocm.logic_file import SizeRange, read_logic
from mlp_select.rocm.types import built_problem, name_prefix, problem_of_prefix

A, B = (8, 8, 1, 8), (16, 8, 1, 8)
TWO = samples.SOLUTIONS[2:4]


def mapping_logic(kind, table):
    defaults = {
        name: x for name, x in TWO[0].items() if name != "ProblemType" and TWO[1][name] == x
    }
    own = [{x: y for x, y in each.items() if x not in (*defaults, "ProblemType")} for each in TWO]
    return {
        "MinimumRequiredVersion": "4.33.0",
        "ArchitectureName": "gfx942",
        "ProblemType": problem_type(),
        "DefaultSolution": defaults,
        "Solutions": own,
        "ExactLogic": table,
        "LibraryType": kind,
    }


def test_both_layouts_give_the_same(tmp_path, cli):
    listed = list_logic(TWO, [(A, 1), (B, 0)])
    mapped = write_yaml(tmp_path / "mapped.yaml", mapping_logic("GridBased", listed[7]))
    first, second = map(ms.read_benchmarks, (write_yaml(tmp_path / "list.yaml", listed), mapped))
    assert (
        cells_of(first) == cells_of(second) == {(A, samples.NAMES[3]): 1, (B, samples.NAMES[2]): 1}
    )
    assert [x.identity for x in first.solutions] == [x.identity for x in second.solutions]
    assert cli("inspect", mapped, "--json").json["files"][0]["format"] == "GridBased logic file"


@pytest.mark.parametrize("kind", ["Range", "FreeSize", "Prediction"])
def test_kinds_without_sizes_lend_their_solutions(tmp_path, kind):
    table = [[[1, 64, 1, -1, 1, 1, 8, 8], [1, 0.0]]] if kind == "Range" else None
    write_yaml(tmp_path / "logic.yaml", document := mapping_logic(kind, table))
    samples.wide_csv(tmp_path / "run.csv", samples.NAMES[2:4], [(A, [1, 2])])
    benchmarks = ms.read_benchmarks(tmp_path)
    assert benchmarks.sizes.tolist() == [list(A)]
    assert [x.parameters["DepthU"] for x in benchmarks.solutions] == [32, 32]
    assert notes_of(benchmarks).get("ranges_unused", 0) == (kind == "Range")
    expected = [SizeRange((1, 1, 1, 8), (64, 2**31 - 1, 1, 8), 1)] if table else []
    assert read_logic(document).ranges == expected


def test_the_problem_type_decides_and_not_the_names(tmp_path):
    renamed = solution(32, SolutionNameMin=f"{samples.FAMILY}_UserArgs_MT32x32x32")
    write_yaml(tmp_path / "equality.yaml", list_logic([renamed], [(A, 0)], "Equality"))
    write_yaml(tmp_path / "grid.yaml", list_logic(TWO, [(B, 0)]))
    assert ms.read_benchmarks(tmp_path).speed.shape == (2, 3)
    with_bias = list_logic(TWO, [(B, 1)])
    with_bias[4] = problem_type(UseBias=1)
    write_yaml(tmp_path / "bias.yaml", with_bias)
    with pytest.raises(ms.InputError, match="mixes 2 problem types"):
        ms.read_benchmarks(tmp_path)
    biased = ms.read_benchmarks(tmp_path, problem_type="bias")
    assert [x.parameters["ProblemType"]["UseBias"] for x in biased.solutions] == [1, 1]
    assert ms.read_benchmarks(tmp_path, problem_type="plain").speed.shape == (2, 3)


@pytest.mark.parametrize(
    ("code", "letters", "types"),
    [(14, "B8F8HS", "bf8*fp8>fp16"), (17, "F8B8HS", "fp8*bf8>fp16"), (21, "F4HS", "fp4>fp16")],
)
def test_codes_and_names_give_the_same_types(code, letters, types):
    named = problem_of_prefix(name_prefix(f"Cijk_Ailk_Bljk_{letters}_BH_MT16x16x32"))
    assert built_problem(problem_type(DataType=code)).types == named.types == types


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"Solutions": None}, "Solutions must be a list"),
        ({"DefaultSolution": [1]}, "DefaultSolution must be a mapping"),
        ({"ExactLogic": [[[1, 1, 1, 1], [2, 0]]]}, r"ExactLogic\[0\] must be"),
        ({"LibraryType": "Range"}, "a range has 8 numbers, found 4"),
    ],
)
def test_faults_name_their_place(change, message):
    with pytest.raises(ms.InputError, match=message):
        read_logic(mapping_logic("Equality", [[list(A), [0, 0.0]]]) | change)
