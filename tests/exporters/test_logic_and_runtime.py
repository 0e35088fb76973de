import zlib
from dataclasses import replace

import exported
import msgpack
import numpy as np
import pytest
import reference
import samples
import yaml
from samples import NAMES, SOLUTIONS, random_selector, random_sizes, runtime_document, write_yaml

import mlp_select as ms
from mlp_select import Kernel
from mlp_select.problems.kernel import Source
from mlp_select.rocm.mlp_classification import encode_node
from mlp_select.rocm.solutions import kernel_of

SIZES = random_sizes(300)


def selector_of(solutions, source=Source("4.33.0")):  # noqa: B008
    return random_selector(len(solutions)).replace(
        solutions=tuple(kernel_of(x, source) for x in solutions)
    )


def names_picked(selector):
    return [selector.name(index) for index in selector.pick(SIZES).tolist()]


def test_a_written_logic_file_keeps_every_rule_and_the_picks(tuned, folder):
    logic = reference.check_logic_file((folder / "logic.yaml").read_text(), SOLUTIONS)
    assert (logic["ArchitectureName"], logic["ScheduleName"], logic["CUCount"]) == (
        "gfx942",
        "aquavanjaram",
        None,
    )
    assert [x["SolutionNameMin"] for x in logic["Solutions"]] == list(tuned.kernels)
    assert names_picked(ms.load(folder / "logic.yaml")) == names_picked(tuned)


def test_export_later_from_a_selector_plus_solutions(tmp_path, cli):
    ms.save(
        random_selector(2).replace(solutions=(Kernel(NAMES[2]), Kernel(NAMES[0]))), tmp_path / "s"
    )
    assert not (tmp_path / "s/logic.yaml").exists()
    assert "pass --solutions" in cli("export", tmp_path / "s", "-o", tmp_path / "l.yaml").err
    solutions = samples.solutions_file(tmp_path / "solutions.yaml", SOLUTIONS)
    result = cli(
        "export",
        tmp_path / "s",
        "-o",
        tmp_path / "l.yaml",
        "--solutions",
        solutions,
        "--cu-count",
        304,
    )
    assert "TENSILE_SOLUTION_SELECTION_METHOD=1" in result.out
    assert "1 kernels reject some sizes" in result.err
    logic = reference.check_logic_file((tmp_path / "l.yaml").read_text(), SOLUTIONS)
    assert logic["CUCount"] == 304
    assert [x["SolutionNameMin"] for x in logic["Solutions"]] == [NAMES[2], NAMES[0]]
    assert (
        "--force"
        in cli("export", tmp_path / "s", "-o", tmp_path / "l.yaml", "--solutions", solutions).err
    )


@pytest.mark.parametrize(
    ("isa", "flags", "names"),
    [
        ([9, 5, 0], [], ["Device 75a0"]),
        ([9, 5, 0], ["--device-name", "Device 75a3"], ["Device 75a3"]),
        ([9, 4, 2], [], ["Device 0049", "Device 0050"]),
    ],
)
def test_a_logic_file_always_names_its_devices(cli, tmp_path, isa, flags, names):
    ms.save(selector_of([samples.solution(ISA=isa)]), tmp_path / "s")
    assert cli("export", tmp_path / "s", "-o", tmp_path / "l.yaml", *flags).code == 0
    assert yaml.safe_load((tmp_path / "l.yaml").read_text())["DeviceNames"] == names


def test_what_the_input_lacks_is_never_guessed(tmp_path):
    selector = selector_of([samples.solution(ISA=[0, 0, 0])], Source())
    with pytest.raises(ms.InputError, match=r"(?s)`architecture`.*`tensile_version`"):
        ms.export_logic(selector, tmp_path / "l.yaml")
    ms.export_logic(selector, tmp_path / "l.yaml", architecture="gfx90a", tensile_version="4.33.0")
    assert yaml.safe_load((tmp_path / "l.yaml").read_text())["ScheduleName"] == "aldebaran"
    with pytest.raises(ms.InputError, match="the solutions are for gfx942"):
        ms.export_logic(selector_of(SOLUTIONS), tmp_path / "m.yaml", architecture="gfx950")


def test_cautions(tmp_path, caplog):
    ms.export_logic(selector_of([samples.solution(PersistentKernel=0)]), tmp_path / "l.yaml")
    assert "classic Tensile solutions, which are not for hipBLASLt" in caplog.text
    assert "without `cu_count`" in caplog.text


@pytest.mark.parametrize("name", ["no", "YES", "1e5", "17", "nan", "1_000"])
def test_a_name_that_tensile_would_retype_is_refused(tmp_path, name):
    with pytest.raises(ms.InputError, match="would not read the name"):
        ms.export_logic(selector_of([samples.solution(SolutionNameMin=name)]), tmp_path / "l.yaml")
    assert not list(tmp_path.iterdir())


def test_a_foreign_logic_file_maps_logits_by_solution_index(tmp_path):
    ms.export_logic(selector_of(SOLUTIONS), tmp_path / "ours.yaml")
    logic = yaml.safe_load((tmp_path / "ours.yaml").read_text())
    del logic["MlpSelect"]
    logic["Library"].update(mlp=samples.constant_node([0, 9, 1], range(3))["mlp"], table=[1, 3])
    for position, logit in ((1, 2), (2, 0), (3, 1)):
        logic["Solutions"][position]["SolutionIndex"] = logit
    foreign = ms.load(write_yaml(tmp_path / "foreign.yaml", logic))
    assert (foreign.table, foreign.select(64, 64, 64)) == ((2, 3, 1), NAMES[3])
    ms.export_logic(foreign, tmp_path / "again.yaml")
    reference.check_logic_file((tmp_path / "again.yaml").read_text(), SOLUTIONS)
    assert names_picked(ms.load(tmp_path / "again.yaml")) == names_picked(foreign)

    logic["Solutions"][2]["SolutionIndex"] = 7
    with pytest.raises(ms.InputError, match=r"Solutions\[2\].SolutionIndex must be a logit"):
        ms.load(write_yaml(tmp_path / "foreign.yaml", logic))
    logic["Library"]["table"] = [3, 3]
    with pytest.raises(ms.InputError, match=r"Library\.table"):
        ms.load(write_yaml(tmp_path / "foreign.yaml", logic))


def test_a_lifted_synchroniser_limit_survives_the_logic_file(tmp_path):
    tight = samples.solution(
        split=2, GlobalSplitUAlgorithm="MultipleBufferSingleKernel", MIWaveTile=[64, 64]
    )
    samples.solutions_file(tmp_path / "run.yaml", [tight])
    benchmarks = ms.read_benchmarks(
        samples.wide_csv(tmp_path / "run.csv", ["k"], [((1024, 1024, 1, 64), [5])])
    )
    assert samples.notes_of(benchmarks) == {"limit_lifted": 1}
    ms.export_logic(random_selector(1).replace(solutions=benchmarks.solutions), tmp_path / "l.yaml")
    assert ms.load(tmp_path / "l.yaml").select(1024, 1024, 64) == "k"


CODECS = {
    ".dat": (msgpack.packb, msgpack.unpackb),
    ".dat.zlib": (
        lambda x: zlib.compress(msgpack.packb(x)),
        lambda x: msgpack.unpackb(zlib.decompress(x)),
    ),
    ".yaml": (lambda x: yaml.safe_dump(x).encode(), yaml.safe_load),
}


@pytest.mark.parametrize("ending", CODECS)
def test_only_the_network_of_a_runtime_file_is_replaced(tmp_path, ending):
    dump, parse = CODECS[ending]
    document = runtime_document(
        samples.constant_node([0, 1, 2], [4, 5, 6]), ["a", "no", "c"], logit_of=[2, 0, 1]
    )
    built, copy = tmp_path / f"built{ending}", tmp_path / f"copy{ending}"
    built.write_bytes(dump(document))
    old = ms.load(built)
    assert (old.kernels, old.pick([1, 1, 1, 1])) == (("no", "c", "a"), 4)

    new = old.replace(network=random_selector(3).network)
    ms.export_runtime(new, copy, into=built)
    document["library"]["rows"][0]["library"]["mlp"] = encode_node(new)["mlp"]
    assert parse(copy.read_bytes()) == document
    assert np.array_equal(ms.load(copy).pick(SIZES), new.pick(SIZES))

    renamed = (replace(new.solutions[0], name="other"), *new.solutions[1:])
    for other in (
        new.replace(solutions=new.solutions[::-1]),
        new.replace(solutions=renamed),
        random_selector(2),
    ):
        with pytest.raises(ms.InputError, match="the kernels differ"):
            ms.export_runtime(other, tmp_path / f"refused{ending}", into=built)
    assert not (tmp_path / f"refused{ending}").exists()


def test_runtime_faults(tmp_path):
    def load(change):
        document = runtime_document(samples.constant_node([0, 1], [4, 5]), ["a", "b"])
        change(document, document["library"]["rows"][0]["library"])
        with pytest.raises(ms.InputError) as error:
            ms.load(write_yaml(tmp_path / "r.yaml", document))
        return str(error.value)

    assert "library.table[1] must be the index of a known solution" in load(
        lambda x, _: x["solutions"].pop()
    )
    assert "solutions[0].libraryLogicIndex" in load(
        lambda x, _: x["solutions"][0].pop("libraryLogicIndex")
    )
    assert "repeats 1" in load(lambda x, _: x["solutions"][0].update(libraryLogicIndex=1))
    assert "problemFeatures must list" in load(lambda _, node: node.pop("problemFeatures"))
    assert "X_ExperimentalMLP" in load(
        lambda _, node: node.update(type="Placeholder", value="X_ExperimentalMLP")
    )


def test_one_of_several_networks_is_chosen_by_problem_type(tmp_path):
    first, second = (runtime_document(samples.constant_node([0], [i]), [f"k{i}"]) for i in (0, 1))
    for document, transposed in ((first, False), (second, True)):
        document["solutions"][0]["problemType"] = {"transA": transposed}
    first["solutions"] += second["solutions"]
    first["library"]["rows"] += second["library"]["rows"]
    path = write_yaml(tmp_path / "r.yaml", first)
    with pytest.raises(ms.InputError, match="holds 2 networks"):
        ms.load(path)
    assert ms.load(path, problem_type="TN").kernels == ("k1",)


@pytest.mark.parametrize(
    "arguments", [["lib.yaml", "--to", "library"], ["library.yaml"]], ids=["by --to", "by name"]
)
def test_the_library_is_the_one_in_the_selectors_folder(cli, folder, tmp_path, arguments):
    path = tmp_path / arguments[0]
    result = cli("export", folder, "-o", path, *arguments[1:], "--json")
    assert result.json["format"] == "library"
    assert path.read_bytes() == (folder / "library.yaml").read_bytes()
    sizes, plain = samples.random_sizes(50), ms.load(folder).replace(ranges=None)
    assert ms.load(path).logits(sizes).tolist() == plain.logits(sizes).tolist()
    assert "exists already" in cli("export", folder, "-o", path, *arguments[1:]).err


def test_a_library_says_what_it_leaves_out_and_is_offered_where_a_logic_file_fails(cli, tmp_path):
    ms.save(samples.with_ranges(samples.random_selector()), folder := tmp_path / "selector")
    refusal = cli("export", folder, "-o", tmp_path / "lib.yaml")
    assert refusal.code == 2 and "--to 'library'" in refusal.err and "library.yaml" in refusal.err
    assert "size ranges" in cli("export", folder, "-o", tmp_path / "x", "--to", "library").err
    with pytest.raises(ms.InputError, match="needs a selector of GEMM sizes"):
        ms.export(exported.named(), tmp_path / "named.yaml", to="library")
    assert not (tmp_path / "named.yaml").exists()
