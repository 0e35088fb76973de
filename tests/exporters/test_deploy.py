"""Deploying into a made-up install, with simulated timings."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import samples
import stock
from hypothesis import given, settings
from hypothesis import strategies as st
from stock import ALL, EXACT, GRID, IN_EXACT, MIB, PROBLEM, best

import mlp_select as ms
from mlp_select.data.library import with_library
from mlp_select.exporters.deploy.patch import probe_copy
from mlp_select.exporters.deploy.placement import Overrides, with_overrides
from mlp_select.exporters.deploy.tiers import trusted_boxes
from mlp_select.rocm.stock.folder import open_library
from mlp_select.rocm.stock.lookup import find_kernels

SIZES = stock.measured_sizes()
CONFIG = samples.TINY.replace(steps=400)


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    return stock.install(tmp_path_factory.mktemp("rocm") / "library")


@pytest.fixture(scope="module")
def selector(install):
    return ms.train(with_library(stock.timings(SIZES), open_library(install)), CONFIG).selector


@pytest.fixture(scope="module")
def deployed(selector, install, tmp_path_factory):
    return ms.deploy(selector, tmp_path_factory.mktemp("deployed") / "new", library=install)


def picker(folder, problem=PROBLEM, workspace=128 * MIB):
    return open_library(folder).lookup(problem, workspace=workspace).pick


def contents(folder):
    return {x.name: (x.read_bytes(), x.stat().st_mtime_ns) for x in folder.iterdir()}


def test_training_keeps_to_one_shard_and_scores_beside_stock(selector):
    assert {kernel.index for kernel in selector.solutions} <= set(range(100, 109))
    assert "library_default" in selector.provenance.scores["held_out"]["scores"]


def test_a_measured_size_gets_its_best_kernel_in_whichever_shard(deployed, install):
    assert list(map(picker(deployed.libpath), SIZES)) == list(map(best, SIZES))
    assert {1, 2} & set(map(best, SIZES))
    assert picker(install)(IN_EXACT) == 2 != best(IN_EXACT)


def test_the_rows_keep_to_the_alignments_that_the_timings_showed(selector, install, tmp_path):
    unseen = sorted(set(stock.measured_sizes(seed=1)) - set(SIZES))
    favourite = np.bincount(selector.pick(unseen))[2:].argmax() + 2  # It is no fallback.
    index, name = selector.solutions[favourite].index, selector.kernels[favourite]
    odd = [(m + 1, *rest) for m, *rest in unseen]
    picks = []
    for alignments in ((), [(name, "m", 8)]):
        own = selector.replace(alignments=alignments)
        pick = picker(ms.deploy(own, tmp_path / "new", library=install, force=True).libpath)
        picks.append([index in map(pick, sizes) for sizes in (unseen, odd)])
    assert picks == [[True, True], [True, False]]


def test_other_sizes_get_the_network_and_far_ones_the_stock_pick(deployed, install):
    ours, theirs = picker(deployed.libpath), picker(install)

    def efficiency(pick, size):
        return stock.seconds(ALL[best(size)], size) / stock.seconds(ALL[pick(size)], size)

    unseen = sorted(set(stock.measured_sizes(seed=1)) - set(SIZES))
    now, before = (np.mean([efficiency(pick, x) for x in unseen]) for pick in (ours, theirs))
    assert now > max(before + 0.1, 0.85)
    gain = deployed.entries[0].gain
    assert (gain.held_out_efficiency, gain.stock_efficiency) == pytest.approx(
        (now, before), abs=0.1
    )
    assert gain.measured_speedup > 1.1
    for far in ((8, 512, 1, 512), (512, 9000, 1, 512), (512, 512, 2, 512), (512, 512, 1, 9000)):
        assert not stock.added_rows_answer(stock.read(deployed.libpath / f"{GRID}.dat"), far, 1, 0)
        assert ours(far) == theirs(far)


@pytest.fixture(scope="module", params=[0, 12 * MIB, 32 * MIB])
def patched(request, selector, install, tmp_path_factory):
    folder = tmp_path_factory.mktemp("patched")
    ranged = samples.with_ranges(selector)
    boxes = tuple(box._replace(low=(2000, 1, 1, 1)) for box in ranged.ranges.boxes[:1])
    ranges = replace(
        ranged.ranges, boxes=boxes, linear1=ranged.ranges.linear1[:1], res=ranged.ranges.res[:1]
    )
    ms.deploy(
        ranged.replace(ranges=ranges), folder, library=install, workspace=request.param, check=False
    )
    return stock.read(folder / f"{GRID}.dat"), picker(folder), request.param


DIMENSION = st.integers(1, 7000) | st.builds(
    lambda power, off: max(2**power + off, 1), st.integers(0, 13), st.integers(-1, 1)
)


@settings(max_examples=100)
@given(st.tuples(DIMENSION, DIMENSION, st.sampled_from([1, 1, 1, 3]), DIMENSION))
def test_any_number_of_solutions_is_safe_within_the_workspace(patched, size):
    shard, pick, limit = patched
    for count in (1000, 3, 1):
        found = stock.added_rows_answer(shard, size, count, limit)
    assert not found or size in SIZES or found == [pick(size)]


def test_the_corner_of_every_row_is_within_the_workspace(patched):
    shard, _, limit = patched
    networks = [x for x in shard["library"]["rows"] if "mlp" in x["library"]]
    assert networks
    for row in networks:
        corner = [x["value"]["max"] - 1 for x in row["predicate"]["value"][:4]]
        assert max(stock.workspace(ALL[i], corner) for i in row["library"]["table"]) <= limit
    splits = {
        ALL[i]["sizeMapping"]["globalSplitU"] for x in networks for i in x["library"]["table"]
    }
    assert (max(splits) > 1) == (limit > 0)


def test_a_range_gets_its_own_biases(selector, install, tmp_path):
    ranged = samples.with_ranges(selector)
    boxes = (ranged.ranges.boxes[0]._replace(low=(1000, 1, 1, 1)), ranged.ranges.boxes[1])
    strong = {name: 10 * getattr(ranged.ranges, name) for name in ("linear1", "res")}
    ranged = ranged.replace(ranges=replace(ranged.ranges, boxes=boxes, **strong))
    ms.deploy(ranged, tmp_path, library=install, workspace="128MiB", check=False)
    sizes = [x for x in stock.measured_sizes(seed=2) if x not in SIZES and x[0] >= 1000]
    picks = np.array(list(map(picker(tmp_path), sizes)))
    own, plain = (
        np.array([x.solutions[i].index for i in np.asarray(x.top_k(sizes, 1))[:, 0]])
        for x in (ranged, selector)
    )
    differs = own != plain
    assert differs.sum() > 10
    assert np.mean(picks[differs] == own[differs]) > 0.75


@pytest.mark.parametrize("newer", [False, True])
def test_the_folder(cli, selector, tmp_path, newer):
    root = stock.install(tmp_path / "rocm/lib/hipblaslt/library", newer=newer)
    source, new = root / "gfx942" if newer else root, tmp_path / "my new"
    ms.save(selector, tmp_path / "all/one")
    before = contents(source)
    result = cli("deploy", tmp_path / "all", "--library", tmp_path / "rocm", "-o", new)
    assert f"export HIPBLASLT_TENSILE_LIBPATH='{new}'" in result.out
    assert "times the speed of the stock picks" in result.out
    assert contents(source) == before
    assert not any(x.is_symlink() for x in new.iterdir())
    changed = (x for x, (content, _) in contents(new).items() if content != before.get(x, [0])[0])
    own = {name.partition(".")[0] for name in changed}
    assert own == {EXACT, GRID, "mlp-select-deployment"}
    assert {x.name for x in new.iterdir()} > set(before)
    rows = stock.read(new / f"{GRID}.dat")["library"]["rows"]
    assert rows[-1:] == stock.shards()[GRID]["library"]["rows"]
    assert list(map(picker(new), SIZES)) == list(map(best, SIZES))

    (new / "notes.txt").write_text("mine")
    first = {name: content for name, (content, _) in contents(new).items()}
    for library, output in ((root, new), (new, new), (new, tmp_path / "second")):
        assert cli("deploy", tmp_path / "all/one", "--library", library, "-o", output).code == 0
        assert stock.read(output / f"{GRID}.dat")["library"]["rows"] == rows
    assert (new / "notes.txt").read_bytes() == first["notes.txt"]


def test_inspect_says_when_an_upgrade_has_made_it_stale(cli, selector, tmp_path):
    root, new = stock.install(tmp_path / "library"), tmp_path / "new"
    ms.deploy(selector, new, library=root)
    assert "has not changed" in cli("inspect", new).out
    (root / f"{GRID}.co").write_bytes(b"other code")
    assert f"changed in {root}: {GRID}.co" in cli("inspect", new).out
    result = cli("inspect", new, "--json")
    assert (result.code, json.loads(result.out)["stale"]) == (1, True)
    assert "stale" in cli("select", new, "64x64x64", "--problem-type", "NN").err
    shutil.rmtree(root)
    assert f"{root} is gone" in cli("inspect", new).out


def test_from_a_log_to_a_library_on_the_command_line(cli, install, tiny, tmp_path):
    log = stock.bench_log(tmp_path / "bench.log", stock.timings(SIZES))
    assert cli("train", log, "--library", install, "-c", tiny, "-o", tmp_path / "s").code == 0
    assert cli("deploy", tmp_path / "s", "--library", install, "-o", tmp_path / "new").code == 0
    assert list(map(picker(tmp_path / "new"), SIZES)) == list(map(best, SIZES))
    before, after = (
        cli("evaluate", x, log, "--json").json["scores"]["selector"]["mean"]
        for x in (install, tmp_path / "new")
    )
    assert before < 0.8 < 0.99 < after
    against = cli("evaluate", tmp_path / "s", log, "--against", install, "--json").json["against"]
    assert against["old_mean"] == pytest.approx(before)
    assert against["new_mean"] > 0.85


def test_the_script(script, selector, install, tmp_path):
    ms.save(selector, tmp_path / "s")
    arguments = [tmp_path / "s", "--library", install, "-o", tmp_path / "new"]
    assert "export HIPBLASLT_TENSILE_LIBPATH=" in script("export/to_stock_rocm.py", *arguments).out
    assert list(map(picker(tmp_path / "new"), SIZES)) == list(map(best, SIZES))


def test_what_is_not_ours_is_never_written(cli, selector, install, tmp_path, monkeypatch):
    ms.save(selector, tmp_path / "s")
    other = stock.install(tmp_path / "other")
    for output, message in (
        (install, "never written to"),
        (install / "below", "never written to"),
        (install.parent, "never written to"),
        (other, "we did not deploy"),
        (tmp_path / "s/card.yaml", "not a folder"),
    ):
        assert (
            message
            in cli("deploy", tmp_path / "s", "--library", install, "-o", output, "--force").err
        )
    assert (
        "--force" in cli("deploy", tmp_path / "s", "--library", install, "-o", tmp_path / "s").err
    )

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert cli("deploy", tmp_path / "s", "--library", install, "-o", tmp_path / "new").code == 2
    assert sorted(x.name for x in tmp_path.iterdir()) == ["other", "s"]


def renumber(documents):
    for item in documents[GRID]["solutions"]:
        item["index"] += 1
    for entry in documents[GRID]["library"]["rows"][0]["library"]["table"]:
        entry["index"] += 1


def test_another_build_is_matched_by_certain_names_or_refused(selector, tmp_path):
    def rename(documents):
        for item in documents[GRID]["solutions"]:
            item["name"] += "_NEW1"

    with pytest.raises(ms.InputError, match="not in the library by index and name"):
        ms.deploy(
            selector, tmp_path / "a", library=stock.install(tmp_path / "renamed", change=rename)
        )
    assert not (tmp_path / "a").exists()

    few = {i: x for i, x in ALL.items() if i not in (101, 107)}
    selector = ms.train(stock.timings(SIZES, few), CONFIG).selector
    moved = stock.install(tmp_path / "moved", change=renumber)
    (entry,) = ms.deploy(selector, tmp_path / "b", library=moved, check=False).entries
    assert "matched by their names" in entry.notes[0]
    sizes = [x for x in SIZES if best(x) in few and best(x) > 99]
    assert list(map(picker(tmp_path / "b"), sizes)) == [best(x) + 1 for x in sizes]


def old_predicates(documents):
    term = {"type": "SynchronizerSizeCheck", "value": [16, 16, 1, 1, 64]}
    documents[GRID]["solutions"][0]["problemPredicate"]["value"].append(term)


@pytest.mark.parametrize("sign", ["rocm-6.4.2", ".info", "predicates"])
def test_an_install_before_rocm_7_is_skipped(selector, tmp_path, sign):
    root = tmp_path / sign.replace(".info", "rocm")
    stock.install(
        root / "lib/hipblaslt/library", change=old_predicates if sign == "predicates" else None
    )
    if sign == ".info":
        (root / ".info").mkdir()
        (root / ".info/version").write_text("6.4.2-120\n")
    (entry,) = ms.deploy(selector, tmp_path / "new", library=root).entries
    assert "needs ROCm 7.0" in entry.reason
    assert stock.read(tmp_path / f"new/{GRID}.dat")["library"] == stock.shards()[GRID]["library"]


def test_a_selector_that_is_no_better_than_stock_is_skipped(cli, install, tmp_path):
    timings, stock_pick = stock.timings(SIZES), picker(install)
    speed = timings.speed.copy()
    for row, size in enumerate(SIZES):
        speed[row, list(ALL).index(stock_pick(size))] = 2 * timings.best[row]
    ms.train(replace(timings, speed=speed), CONFIG).save(tmp_path / "s")
    arguments = ["deploy", tmp_path / "s", "--library", install, "-o", tmp_path / "new"]
    result = cli(*arguments)
    assert "no better than the stock picks" in result.out
    assert "export" not in result.out
    assert stock.read(tmp_path / f"new/{GRID}.dat")["library"] == stock.shards()[GRID]["library"]
    assert cli(*arguments, "--no-check", "--json").json["entries"][0]["deployed"]


def test_two_problem_types_share_a_shard(selector, install, tmp_path):
    biased = replace(PROBLEM, epilogue="bias")
    few = {i: ALL[i] for i in (100, 104, 107)}
    other = ms.fit(with_library(stock.timings(SIZES, few, biased), open_library(install)), CONFIG)
    entries = ms.deploy([other, selector, selector], tmp_path, library=install).entries
    assert [x.deployed for x in entries] == [True, True, False]
    assert "cannot tell its calls" in entries[2].reason
    assert list(map(picker(tmp_path), SIZES)) == list(map(best, SIZES))
    shard, picks = stock.read(tmp_path / f"{GRID}.dat"), set()
    for size in stock.measured_sizes(40, seed=3):
        for bias in (False, True):
            stock.added_rows_answer(shard, size, 1000, 32 * MIB, bias)
        picks |= {*stock.added_rows_answer(shard, size, 1, 32 * MIB, bias=True)}
    assert len(picks) > 1
    assert picks <= set(few)


def test_a_kernel_whose_workspace_has_no_bound_is_left_out(selector, tmp_path):
    first, second = changed = sorted(kernel.index for kernel in selector.solutions)[-2:]

    def unbounded(documents):
        mappings = {x["index"]: x["sizeMapping"] for x in documents[GRID]["solutions"]}
        mappings[first].update(globalSplitU=-1)
        mappings[second].update(globalSplitU=-1)

    library = stock.install(tmp_path / "library", change=unbounded)
    (entry,) = ms.deploy(selector, tmp_path / "new", library=library, check=False).entries
    assert "2 of its kernels may need more" in entry.notes[0]
    ours = stock.read(tmp_path / f"new/{GRID}.dat")["library"]["rows"][:-1]
    assert not {*changed} & {index for x in ours[1:] for index in x["library"]["table"]}
    assert not {*changed} & {x["index"] for x in ours[0]["library"]["table"]}


def origami(documents):
    documents[GRID]["library"] = stock.shards()[stock.OTHER]["library"]


@pytest.mark.parametrize("change", [None, origami])
def test_hand_backs_and_chosen_kernels_survive_saving_and_deploying(selector, tmp_path, change):
    library, new = stock.install(tmp_path / "library", change=change), tmp_path / "new"
    before, back = picker(library), [IN_EXACT, *SIZES[70:75]]
    chosen, foreign = (8000, 8, 1, 64), SIZES[3]
    exact = {
        chosen: ms.Kernel(ALL[104]["name"], index=104),
        (16, 16, 1, 4096): ms.Kernel(ALL[107]["name"], index=107),
        foreign: ms.Kernel("Cijk_of_no_library", index=999),
        back[1]: ms.Kernel(ALL[100]["name"], index=100),
    }
    ms.save(with_overrides(selector, Overrides(back, exact=exact)), tmp_path / "s")
    (entry,) = ms.deploy(tmp_path / "s", new, library=library, check=False).entries
    stays = [*back, foreign, chosen]  # Solution 104 splits K in four, and needs K >= 128.
    assert list(map(picker(new), stays)) == list(map(before, stays))
    assert "at 2 sizes the kernel that tune chose cannot be used" in entry.notes[-1]
    assert picker(new)((16, 16, 1, 4096)) == 107
    assert picker(new)(SIZES[0]) == best(SIZES[0], 76 * MIB)

    without_network = with_overrides(selector, Overrides(exact_only=True))
    ms.deploy(without_network, new, library=library, check=False)
    assert picker(new)((600, 600, 1, 600)) == before((600, 600, 1, 600))


def test_a_tuned_selector_without_its_hand_backs_is_warned_of(selector, install, tmp_path, caplog):
    ms.save(selector, tmp_path / "selectors/one")
    for output, warns in (("library", False), ("again", True)):
        ms.deploy(tmp_path / "selectors", tmp_path / output, library=install)
        assert ("does not record which sizes" in caplog.text) == warns


def test_a_hand_back_does_not_fall_through_to_another_selector(selector, tmp_path):
    library = stock.install(tmp_path / "library", change=origami)
    biased = selector.replace(problem=replace(selector.problem, epilogue="bias"))
    plain = with_overrides(selector, Overrides(SIZES[70:75]))
    ms.deploy([biased, plain], tmp_path / "new", library=library, check=False)
    assert set(map(picker(tmp_path / "new"), SIZES[70:75])) == {None}


def test_our_entries_answer_under_the_prediction_library(deployed, install, monkeypatch):
    shard = stock.read(deployed.libpath / f"{GRID}.dat")
    for size in (x for x in SIZES if best(x) >= 100):
        assert stock.added_rows_answer(shard, size, 1, 32 * MIB, prediction=True) == [best(size)]
    monkeypatch.setenv("TENSILE_PREDICTION_LIB", "1")
    assert picker(install)(IN_EXACT) == 101


def test_tunes_entries_use_pytorchs_workspace_and_the_network_is_safe_with_less(
    selector, install, tmp_path
):
    size = (1536, 2048, 1, 4096)
    assert 32 * MIB < stock.workspace(ALL[108], size) < 76 * MIB
    chosen = Overrides(exact={size: ms.Kernel(ALL[108]["name"], index=108)})
    ms.deploy(with_overrides(selector, chosen), tmp_path, library=install)
    shard = stock.read(tmp_path / f"{GRID}.dat")
    assert stock.added_rows_answer(shard, size, 1, 76 * MIB) == [108]
    for other in (size, *stock.measured_sizes(40, seed=4)):
        stock.added_rows_answer(shard, other, 1000, 32 * MIB)


@pytest.mark.parametrize("mapping", [{"streamK": 3}, {"tileProcessingStrategy": "StreamK"}])
def test_stream_k_runs_with_any_workspace(selector, tmp_path, mapping):
    def stream_k(documents):
        for item in documents[GRID]["solutions"]:
            if item["sizeMapping"]["globalSplitU"] == 1:
                item["sizeMapping"].update(mapping)

    library = stock.install(tmp_path / "library", change=stream_k)
    result = ms.deploy(selector, tmp_path / "new", library=library, workspace=0, check=False)
    assert "may be slower than it was timed" in result.entries[0].notes[0]
    picks = list(map(picker(tmp_path / "new", workspace=0), SIZES))
    assert picks == [stock.best(size, 0) for size in SIZES]
    lookup = open_library(library).lookup(PROBLEM, workspace=32 * MIB)
    assert [lookup.is_starved(x, (512, 512, 1, 512)) for x in (102, 103, 108)] == [0, 1, 0]


@pytest.mark.parametrize("is_known", [True, False])
def test_newer_predicates_do_not_stop_a_timed_kernel(selector, deployed, tmp_path, is_known):
    terms = [
        {"type": "UseGateResidual", "value": False},
        {"type": "GateResidualDataTypeWhiteList", "value": []},
        {"type": "FusedGemmA2A" if is_known else "UseNextYearsEpilogue", "value": False},
    ]

    def newer(documents):
        for item in (*documents[EXACT]["solutions"], *documents[GRID]["solutions"]):
            item["problemPredicate"]["value"] += terms

    library = stock.install(tmp_path / "library", change=newer)
    (entry,) = ms.deploy(selector, tmp_path / "new", library=library).entries
    assert entry.exact_entries == len(SIZES)
    assert entry.network_rows
    assert ("UseNextYearsEpilogue" in str(entry.notes)) != is_known
    assert entry.notes[-1] == deployed.entries[0].notes[-1]
    assert picker(library)(IN_EXACT) == (2 if is_known else None)


def test_an_index_does_not_tell_namesakes_apart_in_another_build(selector, tmp_path):
    def reordered(documents):
        """101 and 107 share a name, and change places. So do two others, which shows it."""
        moves = {101: 107, 107: 101, 104: 105, 105: 104}
        for item in documents[GRID]["solutions"]:
            item["index"] = moves.get(item["index"], item["index"])

    lookup = open_library(stock.install(tmp_path / "a", change=reordered)).lookup(PROBLEM)
    kernels = [ms.Kernel(f"{ALL[i]['name']}#{i}", index=i) for i in (101, 104, 100)]
    assert find_kernels(kernels, lookup, trust_indices=True).indices == [None, 105, 100]


def test_a_probe_overrides_any_shard(install, tmp_path):
    library, entries = open_library(install), {IN_EXACT: 103, (64, 64, 1, 64): 1}
    probe_copy(library, library.lookup(PROBLEM), entries, tmp_path)
    assert list(map(picker(tmp_path), entries)) == [103, 1]


def test_a_gap_between_clusters_is_not_trusted():
    small = [(m, n, 1, 64) for m in (16, 32, 64) for n in (16, 32, 64)]
    boxes = trusted_boxes(np.array([*small, *(np.array(small) * [256, 256, 1, 1])]))

    def trusted(*size):
        return any(box.holds(size) for box in boxes)

    assert trusted(48, 90, 1, 64)
    assert trusted(5000, 9000, 1, 80)
    assert not trusted(512, 512, 1, 64)
    assert not trusted(16, 8192, 1, 64)


def test_the_real_library(shared, tmp_path):
    """Real kernels and predicates, simulated timings."""
    library = open_library(shared / "golden/stock/library")
    problem = replace(PROBLEM, types="fp16*fp8>fp16", epilogue="scaled")
    lookup = library.lookup(problem)
    name = lookup.shard_names[1]
    solutions = lookup.shard(name).solutions
    timings = with_library(stock.timings(SIZES, solutions, problem), library)
    selector = ms.train(timings, CONFIG).selector
    assert ms.deploy(selector, tmp_path, library=library.root).entries[0].deployed
    shard, pick = stock.read(tmp_path / f"{name}.dat"), picker(tmp_path, problem, 32 * MIB)
    answered = 0
    for size in (*stock.measured_sizes(60, seed=5), *samples.random_sizes(60).tolist()):
        stock.added_rows_answer(shard, size, 1000, 32 * MIB)
        if found := stock.added_rows_answer(shard, size, 1, 32 * MIB):
            answered += 1
            assert found == [pick(size)]
    assert answered > 55
