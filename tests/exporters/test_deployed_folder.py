"""A deployed folder travels, and is checked by content wherever it lands."""

import os
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
import stock
from stock import EXACT, GRID, IN_EXACT, PROBLEM

import mlp_select as ms
from mlp_select.exporters.deploy.patch import replaceable_files, write_deployment
from mlp_select.rocm.stock.folder import MANIFEST, find_library, installs, open_library, staleness

MANIFESTS = Path(__file__).parent / "manifests"
RECORDED = "/opt/rocm/lib/hipblaslt/library"
OTHER_GPU = "TensileLibrary_grid_gfx90a.co"


@pytest.fixture(autouse=True)
def no_rocm(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "no-rocm"))
    monkeypatch.setattr("sys.path", [x for x in sys.path if not Path(x, "torch").exists()])
    for name in ("HIPBLASLT_TENSILE_LIBPATH", "VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)


def deploy(root, output, link=False):
    install = open_library(root)
    replaces = replaceable_files(output, install, force=False)
    name = install.path_of("gfx942", GRID).name
    patched = {name: install.shard("gfx942", GRID).patched(stock.rows(), {})}
    write_deployment(output, install, "gfx942", patched, link=link, replaces=replaces, details={})
    return output


def changes(folder, install=None, **options):
    return "; ".join(staleness(open_library(folder), install and open_library(install), **options))


def tamper(path):
    """Change the content, but neither the length nor the time."""
    before = path.stat()
    path.write_bytes(path.read_bytes()[::-1])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("newer", [False, True])
def test_it_works_on_a_node_with_the_same_rocm_elsewhere(cli, tmp_path, monkeypatch, newer):
    root = stock.install(tmp_path / "first/rocm/lib/hipblaslt/library", newer=newer)
    (root / OTHER_GPU).write_bytes(b"code")
    deploy(root, tmp_path / "first/tuned")
    with tarfile.open(tmp_path / "tuned.tar", "w") as archive:
        archive.add(tmp_path / "first/tuned", "tuned")
    shutil.rmtree(tmp_path / "first")
    with tarfile.open(tmp_path / "tuned.tar") as archive:
        archive.extractall(tmp_path / "second", filter="data")
    folder = tmp_path / "second/tuned"
    assert not (folder / OTHER_GPU).exists()
    assert open_library(folder).lookup(PROBLEM).pick(IN_EXACT) == 2
    assert "is gone" in changes(folder)

    moved = stock.install(tmp_path / "rocm-7.1/lib/hipblaslt/library", newer=newer)
    assert not changes(folder, moved)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm-7.1"))
    assert f"export HIPBLASLT_TENSILE_LIBPATH={folder}\n" in cli("inspect", folder).out
    assert open_library(folder).source.root == tmp_path / "rocm-7.1"
    tamper(next(moved.rglob(f"{EXACT}.co")))
    assert f": {EXACT}.co" in changes(folder)
    assert not changes(folder, quick=True)
    assert "stale" in " ".join(cli("inspect", folder).out.lower().splitlines()[:3])


@pytest.mark.parametrize("link", [False, True])
def test_times_do_not_count_and_content_does(tmp_path, link):
    root = stock.install(tmp_path / "library")
    folder = deploy(root, tmp_path / "new", link)
    for path in root.iterdir():
        os.utime(path, (0, 0))
    assert not changes(folder)
    assert (folder / f"{GRID}.co").is_symlink() == link
    tamper(folder / f"{GRID}.dat")
    (folder / f"{EXACT}.co").unlink()
    assert changes(folder) == f"missing in {folder}: {EXACT}.co; changed in {folder}: {GRID}.dat"
    (root / OTHER_GPU).write_bytes(b"code")
    for is_linked in (True, False):
        assert not changes(deploy(root, folder, is_linked))
        assert (folder / OTHER_GPU).is_symlink() == is_linked


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_of_the_manifest_opens(tmp_path, version):
    root = stock.install(tmp_path / "library")
    folder = deploy(root, tmp_path / "new", link=version == 1)
    text = (MANIFESTS / f"version-{version}.yaml").read_text()
    (folder / MANIFEST).write_text(text.replace(RECORDED, str(root)))
    assert not changes(folder)
    tamper(root / f"{GRID}.dat")
    assert changes(folder) == f"changed in {root}: {GRID}.dat"


def test_the_install_behind_a_folder_of_links_is_never_written(tmp_path):
    real = stock.install(tmp_path / "real", newer=True)
    (tmp_path / "links").mkdir()
    for path in (real / "gfx942").iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    for output in (real / "gfx942/tuned", real / "tuned", real):
        with pytest.raises(ms.InputError, match="never written to"):
            deploy(tmp_path / "links", output)
    assert not changes(deploy(tmp_path / "links", tmp_path / "new"), real)


def test_the_copies_in_wheels_are_found(tmp_path, monkeypatch):
    packages = tmp_path / "venv/lib/python3.12/site-packages"
    for name in ("torch", "_rocm_sdk_libraries_gfx94X_dcgpu"):
        stock.install(packages / name / "lib/hipblaslt/library")
    with pytest.raises(ms.InputError, match="found no hipBLASLt library"):
        find_library()
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "venv"))
    monkeypatch.syspath_prepend(packages)
    assert find_library().root == packages / "torch"
    stock.install(tmp_path / "no-rocm/lib/hipblaslt/library")
    assert [x.root.name[:9] for x in installs()] == ["no-rocm", "torch", "_rocm_sdk"]
