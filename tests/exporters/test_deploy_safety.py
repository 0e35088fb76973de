"""A deployed folder under the simulated runtime, in builds and settings that are hard on it."""

import shutil

import pytest
import samples
import stock
import yaml
from simulated_bench import Machine
from simulated_library import OutOfBounds
from simulated_tuning import traced_call
from stock import ALL, EXACT, GRID, IN_EXACT, MIB, best

import mlp_select as ms

SIZES = stock.measured_sizes()
OTHERS = stock.measured_sizes(60, seed=5)
GPU = Machine()
TYPE = "--problem-type", "NN fp16", "--gpu", "gfx942 304cu"


@pytest.fixture(scope="module")
def selector(tmp_path_factory):
    library = stock.install(tmp_path_factory.mktemp("rocm") / "library")
    log = stock.bench_log(library.parent / "bench.log", stock.timings(SIZES))
    return ms.train(ms.read_benchmarks(log, library=library), samples.TINY).selector


@pytest.fixture
def deploy(selector, tmp_path, monkeypatch):
    """Deploy into `new` from the install `stock`, which `change` has changed."""
    monkeypatch.chdir(tmp_path)

    def deploy(change=None, **options):
        library = stock.install(tmp_path / "stock", change=change)
        return ms.deploy(selector, "new", library=library, check=False, **options).entries[0]

    return deploy


def test_no_table_is_emptied_and_no_solution_leaves_the_list(deploy):
    taken = [size for size in SIZES if best(size) >= 100][:2]

    def only_our_sizes(documents):
        table = stock.table("Equality", zip(taken, (1, 2), strict=True))
        documents[EXACT]["library"] = stock.rows(stock.row("EqualityMatching", table))

    deploy(only_our_sizes)
    assert [GPU.pick("new", size) for size in taken] == list(map(best, taken))
    assert all(GPU.pick("new", size) for size in OTHERS)
    assert GPU.all_solutions("new", IN_EXACT) >= GPU.all_solutions("stock", IN_EXACT) >= {1, 2}


def test_an_earlier_releases_folder_with_an_empty_table_is_failed(cli, root, tmp_path):
    install = stock.install(tmp_path / "library")
    old = shutil.copytree(install, tmp_path / "old")
    shutil.copytree(root / "tests/fixtures/format-2/deployed", old, dirs_exist_ok=True)
    manifest = yaml.safe_load((path := old / "mlp-select-deployment.yaml").read_text())
    path.write_text(yaml.safe_dump(manifest | {"library": str(install)}))
    shard = stock.read(old / f"{EXACT}.dat")
    assert [] in [row["library"]["table"] for row in shard["library"]["rows"]]
    with pytest.raises(OutOfBounds):
        GPU.pick(old, (7, 7, 1, 7))
    (tmp_path / "sizes.txt").write_text("64 64 64\n")
    inspected, checked = cli("inspect", old), cli("check", old, tmp_path / "sizes.txt", *TYPE)
    assert (inspected.code, "empty table" in inspected.out) == (1, True)
    assert (checked.code > 0, "deploy again" in checked.err) == (True, True)


def with_stream_k(documents):
    for item in documents[GRID]["solutions"]:
        if item["index"] in (102, 103):  # These need 19 and 38 MiB.
            item["sizeMapping"]["streamK"] = 3


@pytest.mark.parametrize("workspace", [None, 1, 20])
def test_stream_k_fits_in_builds_that_cannot_do_without_its_workspace(deploy, workspace):
    deploy(with_stream_k, workspace=workspace and workspace * MIB)
    strict, given = Machine(strict_stream_k=True), (workspace or 32) * MIB
    assert all(strict.true_seconds("new", x, workspace=given) for x in (*SIZES, *OTHERS))


def test_select_says_when_a_pick_cannot_run(deploy, cli, tmp_path):
    deploy()
    failing = [GPU.true_seconds("new", size, workspace=0) is None for size in OTHERS]
    sizes = ["x".join(map(str, size)) for size in OTHERS]
    picks = cli("select", "new", *sizes, *TYPE, "--workspace", 0, "--json").json
    assert any(failing)
    assert [x["status"] == "cannot_run" for x in picks] == failing
    (tmp_path / "calls.log").write_text(traced_call(OTHERS[failing.index(True)], 0))
    assert "(cannot run)" in cli("select", "new", "calls.log", "--gpu", "gfx942 304cu").out


def test_a_workloads_logged_workspace_reaches_deploy(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    library = stock.install(tmp_path / "stock")
    log = stock.bench_log(tmp_path / "bench.log", stock.timings(SIZES))
    (tmp_path / "calls.log").write_text("".join(traced_call(size, 4096) for size in SIZES))
    options = "--workload", "calls.log", "--library", library, "-c", tiny
    assert cli("train", log, "-o", "selector", *options).code == 0
    assert ms.deploy("selector", "new", library=library, check=False).least_workspace == 4096
    assert all(GPU.true_seconds("new", size, workspace=4096) for size in (*SIZES, *OTHERS))


def test_a_stock_range_lets_our_sizes_pass_and_the_gain_is_the_true_one(deploy):
    def with_ranges(documents):
        keys = [((1, -1, 1, 256, 1, -1, 1, -1), 2), ((1, -1, 2, 512, 1, -1, 1, -1), 1)]
        row = stock.row("RangeMatching", stock.table("Range", keys))
        documents[EXACT]["library"]["rows"].append(row)

    entry = deploy(with_ranges)
    assert [GPU.pick("new", size) for size in SIZES] == list(map(best, SIZES))
    assert "table of ranges" in " ".join(entry.notes)
    before, after = (
        [stock.seconds(ALL[GPU.pick(library, x)], x) for x in SIZES] for library in ("stock", "new")
    )
    assert entry.gain.measured_speedup == pytest.approx(sum(before) / sum(after), rel=0.001)
    for library in ("stock", "new"):
        picks = ms.load(library, problem_type="NN fp16", gpu="gfx942 304cu").picks(OTHERS)
        assert list(picks) == [GPU.pick(library, size) for size in OTHERS]


def test_select_follows_the_variable_that_asks_for_stream_k_rows(deploy, cli, monkeypatch):
    def with_stream_k_rows(documents):
        rows = documents["top"]["library"]["rows"][0]["library"]["map"]
        row = stock.row("ExperimentalStreamK", {"type": "Placeholder", "value": "streamed"})
        rows["Contraction_l_Ailk_Bljk_Cijk_Dijk"]["rows"].insert(0, row)
        table = stock.table("GridBased", [((64, 64, 1, 64), 300)])
        documents["streamed"] = {"solutions": [stock.solution(300, (64, 64))], "library": table}

    assert "TENSILE_SOLUTION_SELECTION_METHOD=2" in " ".join(deploy(with_stream_k_rows).notes)
    for method in (0, 2):
        monkeypatch.setenv("TENSILE_SOLUTION_SELECTION_METHOD", str(method))
        (pick,) = cli("select", "new", "512x512x512", *TYPE, "--json").json
        assert pick["index"] == GPU.pick("new", IN_EXACT, selection_method=method)
    assert pick["index"] == 300


def test_of_entries_with_one_key_only_the_first_is_tried(tmp_path):
    size = (4, 512, 1, 512)  # Solution 102 needs a larger M.

    def with_a_repeated_key(documents):
        table = stock.table("Equality", [(size, 102), (size, 105)])
        documents[GRID]["library"]["rows"].insert(0, stock.row("EqualityMatching", table))

    install = stock.install(tmp_path / "stock", change=with_a_repeated_key)
    library = ms.load(install, problem_type="NN fp16", gpu="gfx942 304cu")
    assert library.pick(size) == GPU.pick(install, size) != 105


def test_a_library_answers_as_a_selector_does(tmp_path):
    library = ms.load(stock.install(tmp_path / "x"), problem_type="NN fp16", gpu="gfx942 304cu")
    assert library.ranking(512, 512, 512) == [library.select(512, 512, 512)] == [ALL[2]["name"]]
    assert library.settings(512, 512, 512) == dict(ms.Kernel(ALL[2]["name"]).settings)
