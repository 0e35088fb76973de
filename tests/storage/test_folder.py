"""The selector folder: whole or not at all, and nothing of the user's lost."""

import os
import shutil
import signal

import pytest
import samples
import yaml
from samples import random_selector, random_sizes

import mlp_select as ms
from mlp_select import Kernel
from mlp_select.files import atomic
from mlp_select.storage.folder import load_folder

# The command runs once for each fault, in a child that works in the folder of that name.
INTERRUPTED = """
import os, resource, signal, sys
import mlp_select.training.train  # once for all the children
from mlp_select.cli import main
sys.dont_write_bytecode = True
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
for fault in ("SIGKILL", "SIGINT", "full"):
    if os.fork() == 0:
        os.chdir(fault)
        if fault == "full":
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        else:
            os.fsync = lambda _: signal.raise_signal(getattr(signal, fault))
        main()
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def test_a_folder_round_trips_whole(tuned, folder, tmp_path):
    loaded = ms.load(folder)
    for field in ("solutions", "table", "problem", "metadata", "provenance"):
        assert getattr(loaded, field) == getattr(tuned, field)
    ms.save(loaded, tmp_path / "again")
    assert contents(tmp_path / "again") == contents(folder)


def test_picks_need_no_logic_file(tuned, folder, caplog):
    sizes = random_sizes(200)
    (folder / "logic.yaml").write_text("[")
    assert ms.load(folder / "library.yaml").pick(sizes).tolist() == tuned.pick(sizes).tolist()
    assert "It is ignored" in caplog.text


def test_the_logic_file_is_not_read_when_no_parameters_are_wanted(tuned, folder, caplog):
    (folder / "logic.yaml").write_text("[")
    loaded = load_folder(folder, parameters=False)
    assert [x.rule for x in loaded.solutions] == [x.rule for x in tuned.solutions]
    assert not caplog.text


def test_force_is_needed_and_keeps_other_files(folder):
    (folder / "notes").mkdir()
    (folder / "notes/library.yaml").write_text("mine")
    (folder / "link").symlink_to("nowhere")
    before = contents(folder)
    with pytest.raises(ms.InputError, match="force=True"):
        ms.save(random_selector(), folder)
    assert contents(folder) == before
    ms.save(random_selector(), folder, force=True)
    assert sorted(path.name for path in folder.iterdir()) == [
        "card.yaml",
        "library.yaml",
        "link",
        "notes",
    ]
    assert (folder / "notes/library.yaml").read_text() == "mine"
    assert ms.load(folder).kernels[0] == "kernel 0"
    assert [path.name for path in folder.parent.iterdir()] == ["selector"]


def test_force_never_replaces_a_file_that_we_did_not_write(folder, tmp_path):
    (folder / "report.html").write_text("mine")
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/library.yaml").write_text("mine")
    for target in (
        folder,
        tmp_path / "theirs",
        folder / "report.html",
        folder / "report.html/below",
    ):
        before = contents(tmp_path)
        with pytest.raises(ms.InputError):
            ms.save(random_selector(), target, force=True, report="ours")
        assert contents(tmp_path) == before


def test_the_working_directory_is_not_swapped_away(folder, monkeypatch):
    monkeypatch.chdir(folder)
    with pytest.raises(ms.InputError, match="working directory"):
        ms.save(random_selector(), ".", force=True)


def test_replacing_where_there_is_no_atomic_swap(folder, monkeypatch):
    monkeypatch.setattr(atomic.sys, "platform", "darwin")
    ms.save(random_selector(), folder, force=True)
    assert ms.load(folder).kernels[0] == "kernel 0"
    assert [path.name for path in folder.parent.iterdir()] == ["selector"]


@pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")
@pytest.mark.parametrize("command", ["train", "export"])
def test_an_interruption_leaves_the_previous_output_whole(python, folder, tiny, command):
    before = contents(folder)
    copies = {
        fault: shutil.copytree(folder, folder.parent / fault / "old")
        for fault in ("SIGKILL", "SIGINT", "full")
    }
    arguments = {
        "train": ["train", "simulated:5x2", "-o", "old", "-c", tiny, "--holdout", 0],
        "export": ["export", "old", "-o", "old/logic.yaml", "--cu-count", 8],
    }
    result = python("-c", INTERRUPTED, *arguments[command], "--force", cwd=folder.parent)
    assert list(map(int, result.out.split())) == [-signal.SIGKILL, 130, 2]
    assert "Traceback" not in result.err
    assert f"error: {copies['full']}" in result.err
    for fault, copy in copies.items():
        after = contents(copy)
        assert {name: after[name] for name in before} == before
        assert fault == "SIGKILL" or not list(copy.parent.rglob("*.tmp"))


def test_a_changed_library_is_reported(folder, caplog):
    library = yaml.safe_load((folder / "library.yaml").read_text())
    library["mlp"]["dense"]["bias"][0] += 1
    (folder / "library.yaml").write_text(yaml.safe_dump(library))
    with pytest.raises(
        ms.InputError, match=r"library\.yaml: does not match the hash in card\.yaml"
    ):
        ms.load(folder)
    assert ms.load(folder / "library.yaml").kernels[0] == "solution 0"
    assert "does not match" in caplog.text
    library["table"][1] = 99
    (folder / "library.yaml").write_text(yaml.safe_dump(library))
    with pytest.raises(ms.InputError, match=r"table\[1\] must be the index of a known solution"):
        ms.load(folder)


def test_other_line_ends_are_no_change(tuned, folder):
    for path in folder.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert ms.load(folder).kernels == tuned.kernels


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 5}, "from a later release"),
        ({"kernels": ["one"]}, "kernels has 1 entries"),
        ({"kernels": [False]}, "kernels[0]"),
        ({"metadata": {"seed": {"type": "s64", "value": "x"}}}, "metadata.seed"),
        ({"files": None}, "files must be a list, found nothing"),
        ({"device": {"cu_count": "many"}}, "device.cu_count must be a whole number"),
        ({"solutions": [{}]}, "solutions[0].index is missing"),
        ({"solutions": [{"index": 0, "odd": 1}]}, "unknown key solutions[0].odd"),
        ({"solutions": [{"index": 0, "tile": [8]}]}, "solutions[0].tile must be a list of 2"),
        ({"solutions": [{"index": 0, "tile": [8, 0]}]}, "solutions[0].tile[1] must be a whole"),
        ({"solutions": [{"index": 0, "intensity": [-1, 0]}]}, "intensity[0] must be a number"),
        ({"training_curve": ["x"]}, "training_curve[0] must be a number"),
        ({"scores": {1: 2}}, "a key of scores must be text"),
        ({"ranges": {"block": 0, "boxes": []}}, "ranges does not fit block 0"),
        ({"timings": "abc"}, "timings must be base64"),
        ({"measured_sizes": "1 2 3"}, "measured_sizes"),
    ],
)
def test_card_faults(folder, change, message):
    card = yaml.safe_load((folder / "card.yaml").read_text())
    (folder / "card.yaml").write_text(yaml.safe_dump({**card, **change}))
    with pytest.raises(ms.InputError) as error:
        ms.load(folder)
    assert "card.yaml: " in str(error.value)
    assert message in str(error.value)


def test_names_stay_text_in_the_card(tmp_path):
    names = (
        "<script>",
        "=1+1",
        "no",
        "1e5",
        "null",
        "On",
        "0x10",
        "2026-01-01",
        "a: b #c",
        "*x",
        "é\n",
    )
    ms.save(
        random_selector(len(names)).replace(solutions=tuple(map(Kernel, names))), tmp_path / "s"
    )
    assert ms.load(tmp_path / "s").kernels == names
    assert yaml.safe_load((tmp_path / "s/card.yaml").read_bytes())["kernels"] == list(names)


def test_a_link_that_loops_and_a_folder_of_other_files_are_named_as_such(cli, folder, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    for target in (tmp_path / "loop", tmp_path / "loop/below.yaml"):
        assert "form a loop" in cli("train", "simulated", "-o", target).err
    assert "form a loop" in cli("export", folder, "-o", target).err
    assert "holds other files, no selector" in cli("train", "simulated", "-o", tmp_path).err


def test_a_library_file_picks_as_tensile_would_wherever_it_lies(tmp_path):
    selector, sizes = samples.with_ranges(samples.random_selector()), samples.random_sizes(300)
    ms.save(selector, tmp_path / "selector")
    (tmp_path / "copy.yaml").write_bytes((tmp_path / "selector/library.yaml").read_bytes())
    beside, copy = (ms.load(tmp_path / x) for x in ("selector/library.yaml", "copy.yaml"))
    assert beside.kernels == selector.kernels
    assert beside.pick(sizes).tolist() == copy.pick(sizes).tolist() != selector.pick(sizes).tolist()
