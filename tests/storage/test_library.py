"""Installed libraries and shipped logic files, in a selector's place."""

import csv
import dataclasses
import io
import pickle
import shutil
import zlib
from dataclasses import replace

import msgpack
import numpy as np
import pytest
import samples
import stock
from samples import NAMES, SOLUTIONS, list_logic, write_yaml
from stock import ALL, EXACT, GRID, IN_EXACT, OTHER

import mlp_select as ms
from mlp_select.rocm.stock.folder import open_library

NN = ("--problem-type", "NN fp16")


@pytest.fixture(scope="module", params=[False, True], ids=["flat", "by GPU, zlib, blob"])
def install(request, tmp_path_factory):
    return stock.install(tmp_path_factory.mktemp("rocm") / "library", newer=request.param)


def indices(result):
    return [pick["index"] for pick in result.json]


def test_select_gives_the_index_that_the_runtime_would(cli, install):
    sizes = ("512x512x512", "60x60x64", "4000x4000x64", "1024x1024x8192")
    assert indices(cli("select", install, *sizes, *NN, "--json")) == [2, 100, 101, 104]
    assert cli("select", install, sizes[0], *NN).out == f"512x512x1x512  2  {ALL[2]['name']}\n"
    (row,) = csv.DictReader(io.StringIO(cli("select", install, sizes[0], *NN, "--csv").out))
    assert (row["index"], row["kernel"]) == ("2", ALL[2]["name"])
    # The split kernel needs 16 MiB there.
    assert indices(cli("select", install, sizes[3], *NN, "--workspace", "8M", "--json")) == [101]


def test_a_library_picks_from_python(install):
    library = ms.load(install, problem_type="nn half", gpu="gfx942:sramecc+:xnack- 304cu")
    assert library.pick([[IN_EXACT], [(60, 60, 1, 64)]]).tolist() == [[2], [100]]
    assert library.top_k(IN_EXACT, 2).tolist() == [2, -1]
    assert library.select(512, 512, 512) == ALL[2]["name"]
    assert library.table == tuple(ALL)
    assert library.name([2, 100]) == [ALL[2]["name"], ALL[100]["name"]]


def test_a_library_is_an_ordinary_value_that_is_refused_where_a_network_is_needed(
    install, tmp_path
):
    library = ms.load(install, problem_type="nn half", gpu="gfx942 304cu")
    assert not isinstance(library, ms.Selector)
    assert not hasattr(library, "network")
    tagged = library.replace(metadata=ms.Metadata({"rack": 7}))
    for copy in (tagged, pickle.loads(pickle.dumps(tagged)), dataclasses.replace(tagged)):
        assert (copy.metadata.read("rack", "s64"), copy.pick(IN_EXACT)) == (7, 2)
    assert (library.kernels[library.table.index(2)], library.device.cu_count) == (
        library.name(2),
        304,
    )
    with pytest.raises(ms.InputError, match="is no network"):
        ms.save(library, tmp_path / "selector")
    for use in (
        lambda: ms.fit(ms.simulate(10, 3), init=library),
        lambda: ms.deploy(library, tmp_path / "deployed", library=install),
        lambda: ms.export(library, tmp_path / "picks.h"),
        lambda: ms.export_logic(library, tmp_path / "logic.yaml"),
        lambda: ms.triton_pruner(library),
    ):
        with pytest.raises(ms.InputError, match="is no network"):
            use()


def test_a_row_that_cannot_be_evaluated_is_not_guessed(cli, install):
    result = cli("select", install, "64x64x64", "--problem-type", "TN", "--json")
    assert (result.json[0]["index"], result.json[0]["status"]) == (None, "unknown")
    assert "Origami" in result.err
    library = ms.load(install, problem_type="TN")
    assert library.picks([IN_EXACT]) == [None]
    with pytest.raises(ms.InputError, match=r"at 512x512x1x512 .* Origami"):
        library.pick([IN_EXACT])


def test_each_call_of_a_log_goes_by_its_own_type(cli, install, tmp_path):
    lines = [stock.call(IN_EXACT, transposes=x) for x in ("NN", "TN", "TT")]
    (tmp_path / "calls.log").write_text("".join(lines))
    picks = cli("select", install, tmp_path / "calls.log", "--json").json
    assert [x["status"] for x in picks] == ["ok", "unknown", "none"]


def test_only_the_shards_that_are_needed_are_loaded(install):
    library = open_library(install)
    lookup = library.lookup(stock.PROBLEM)
    for size, shards in ((IN_EXACT, {EXACT}), ((64, 64, 1, 64), {EXACT, GRID})):
        lookup.pick(size)
        assert {path.name.partition(".")[0] for path in library.loaded[1:]} == shards


def test_inspect(cli, install):
    summary = cli("inspect", install, "--json").json
    assert {x["shard"]: x["kernels"] for x in summary["shards"]} == {EXACT: 2, GRID: 9, OTHER: 1}
    assert (summary["devices"], summary["kernels"]) == (["gfx942"], 12)
    assert summary["problem_types"] == ["NN fp16 bias", "TN fp16 bias"]
    assert f"  107  {ALL[107]['name']}" in cli("inspect", install, *NN).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "--problem-type 'NN fp16'"),
        (("--problem-type", "NT fp16"), "has no kernels for the problem type 'NT fp16'"),
        (("--problem-type", "NN fp16 turbo"), "'turbo' is not a transpose"),
        ((*NN, "--gpu", "gfx90a"), "has no kernels for gfx90a"),
        ((*NN, "--workspace", "lots"), "--workspace must be bytes"),
    ],
)
def test_what_is_asked_for_must_be_there(cli, install, arguments, message):
    assert message in cli("select", install, "1x1x1", *arguments).err


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-9],
        lambda content: b"",
        lambda content: msgpack.packb([1]),
        lambda content: zlib.compress(msgpack.packb({"solutions": [], "library": {"type": 1}})),
        lambda content: zlib.compress(msgpack.packb({"format_version": 3})),
    ],
)
def test_a_damaged_shard_is_named(cli, tmp_path, damage):
    root = stock.install(tmp_path / "library", newer=True)
    shard = root / f"gfx942/{EXACT}.dat.zlib"
    shard.write_bytes(damage(shard.read_bytes()))
    result = cli("select", root, "512x512x512", *NN, "--json")
    assert (result.code, shard.name in result.err) == (2, True)


def test_a_row_for_a_cu_count_needs_that_count(cli, tmp_path):
    def for_80(documents):
        (row,) = documents["top"]["library"]["rows"]
        both = [row["predicate"]["value"], {"type": "CUCount", "value": 80}]
        gpu = {"type": "AMDGPU", "value": {"type": "And", "value": both}}
        own = msgpack.unpackb(msgpack.packb(row["library"]))
        del own["map"]["Contraction_l_Ailk_Bljk_Cijk_Dijk"]["rows"][0]
        documents["top"]["library"]["rows"].insert(0, stock.row(gpu, own))

    root = stock.install(tmp_path / "library", change=for_80)
    results = [
        cli("select", root, "512x512x512", *NN, "--gpu", gpu, "--json")
        for gpu in ("gfx942 80cu", "gfx942 MI300X", "gfx942")
    ]
    assert list(map(indices, results)) == [[101], [2], [2]]
    assert ["--gpu 'gfx942 80cu'" in x.err for x in results] == [False, False, True]


def test_data_that_has_only_indices_compares_with_an_install(install):
    sizes = stock.measured_sizes(20)
    named = stock.timings(sizes)
    kernels = [ms.Kernel(f"Gemm_Hipblaslt_{x.index}", index=x.index) for x in named.solutions]
    library = ms.load(install, problem_type="NN")
    picked = [list(ALL).index(index) for index in library.picks(sizes)]
    comparison = ms.compare(library, install, replace(named, solutions=kernels))
    assert comparison.old_mean == pytest.approx(named.efficiency[range(len(sizes)), picked].mean())


@pytest.fixture
def logic(tmp_path):
    """The files' names sort against the order in which the runtime tries them."""
    (folder := tmp_path / "logic").mkdir()
    grid = [((64, 64, 1, 64), 2), ((512, 512, 1, 64), 0)]
    write_yaml(folder / "a.yaml", list_logic(SOLUTIONS, grid))
    write_yaml(folder / "b.yaml", list_logic(SOLUTIONS[::-1], [((64, 64, 1, 64), 1)], "Equality"))
    return folder


def kernels(result):
    return [pick["kernel"] for pick in result.json]


def test_logic_files_answer_equality_first(cli, logic):
    sizes = ("64x64x64", "60x60x64", "500x500x64", "--json")
    assert kernels(cli("select", logic, *sizes)) == [NAMES[3], NAMES[2], NAMES[0]]
    assert kernels(cli("select", logic / "a.yaml", *sizes)) == [NAMES[2], NAMES[2], NAMES[0]]
    assert kernels(cli("select", logic / "b.yaml", *sizes)) == [NAMES[3], None, None]
    write_yaml(logic / "c.yaml", list_logic(SOLUTIONS, [], "Prediction"))
    assert [x["status"] for x in cli("select", logic, *sizes).json] == ["ok", "unknown", "unknown"]


def test_a_range_is_tried_before_the_grid(cli, logic):
    ranges = [((1, 100, 50, -1, 1, 1, 1, 64), 4)]
    write_yaml(logic / "c.yaml", list_logic(SOLUTIONS, ranges, "Range"))
    result = cli("select", logic, "64x64x64", "100x9000x64", "101x60x64", "--json")
    assert kernels(result) == [NAMES[3], NAMES[4], NAMES[0]]


def test_one_of_several_types_and_cu_counts_is_chosen(cli, logic):
    other = list_logic(SOLUTIONS, [((64, 64, 1, 64), 4)])
    other[2] = {"Architecture": "gfx942", "CUCount": 80}
    write_yaml(logic / "80.yaml", other)
    other[2], other[4] = "gfx942", samples.problem_type(TransposeA=1, TLUA=False)
    write_yaml(logic / "tn.yaml", other)
    assert "holds 2 problem types" in cli("select", logic, "64x64x64").err
    for gpu, name in (("gfx942 304cu", NAMES[3]), ("gfx942 80cu", NAMES[4])):
        assert kernels(cli("select", logic, "64x64x64", *NN, "--gpu", gpu, "--json")) == [name]


def test_against_a_folder_of_logic_files(logic):
    sizes = [(64, 64, 1, 64), (60, 60, 1, 64)]
    table = ms.Benchmarks(sizes, [[5, 10], [10, 5]], NAMES[2:4], problem=ms.Problem("NN"))
    grid = ms.load(logic / "a.yaml")
    assert [x["slowdown"] for x in ms.compare(grid, logic, table).slower] == [0.5]
    exact = ms.compare(grid, logic / "b.yaml", table)
    assert (exact.old_mean, exact.new_mean, exact.unknown) == (1, 0.5, 1)


def test_against_winners_a_pick_is_different_not_slower(cli, logic):
    arguments = ["evaluate", logic / "a.yaml", logic / "b.yaml", "--against", logic]
    result = cli(*arguments, "--max-slowdown", 0.05)
    assert (result.code, "different at 1 sizes" in result.out) == (0, True)
    assert "slower" not in result.out
    assert "no speeds to check" in result.err
    against = cli(*arguments, "--json").json["against"]
    different = {"size": [64, 64, 1, 64], "old": NAMES[3], "new": NAMES[2], "winner": NAMES[3]}
    assert (against["slower"], against["different"]) == ([], [different])


def test_one_selector_of_a_folder_is_chosen(cli, tmp_path):
    for transposes, count in (("NN", 3), ("TN", 4)):
        selector = samples.random_selector(count).replace(problem=ms.Problem(transposes, "fp16"))
        ms.save(selector, tmp_path / transposes)
    assert len(ms.load(tmp_path, problem_type="TN").kernels) == 4
    assert "--problem-type 'NN fp16'" in cli("select", tmp_path, "1x1x1").err


@pytest.mark.parametrize(
    ("file", "column", "problem_type"),
    [
        ("picks-nn.csv", "stock", "NN fp16*fp8>fp16"),
        ("picks-nn.csv", "patched", "NN fp16*fp8>fp16 scaled"),
        ("picks-tn.csv", "stock", "TN fp16"),
    ],
)
def test_every_pick_of_the_real_runtime(shared, tmp_path, file, column, problem_type):
    golden = shared / "golden/stock"
    for folder in ("library", "patched")[: 1 + (column == "patched")]:
        for path in (golden / folder).iterdir():
            shutil.copyfile(path, tmp_path / path.name)
    rows = np.genfromtxt(golden / file, np.int64, delimiter=",", names=True)
    sizes = np.column_stack([rows[name] for name in ("m", "n", "batch", "k")])
    library = ms.load(tmp_path, problem_type=problem_type, gpu="gfx942")
    assert library.picks(sizes) == rows[column].tolist()
