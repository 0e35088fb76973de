"""Check a deployed folder, and the install beside it, by content.

A deployed folder is good only with the build that it was made from. Paths and times of files change
whenever an install is unpacked or a container is built, so they are never compared.
"""

from collections.abc import Callable, Collection, Mapping
from functools import cache
from pathlib import Path

from mlp_select.errors import first_few, option
from mlp_select.files.packed import ZLIB
from mlp_select.files.text import sha256
from mlp_select.tensile.stock.folder import StockLibrary, top_name
from mlp_select.tensile.stock.manifest import FileState, Manifest, is_for

_Differs = Callable[[Path, FileState], bool]


def _comparison(hashed: Collection[str] | None) -> _Differs:
    """Return a test of a file against its record. It reads only `hashed` files, or all for None."""
    digest = cache(sha256)  # A link and the file behind it are read once.

    def differs(path: Path, recorded: FileState) -> bool:
        if "bytes" in recorded and not (
            path.is_file() and path.stat().st_size == recorded["bytes"]
        ):
            return True
        is_hashed = "sha256" in recorded and (hashed is None or path.name in hashed)
        return is_hashed and digest(path.resolve()) != recorded["sha256"]

    return differs


def _described(folder: Path, changes: Mapping[str, Collection[str]]) -> list[str]:
    return [f"{how} in {folder}: {first_few(sorted(x))}" for how, x in changes.items() if x]


def _install_changes(manifest: Manifest, folder: Path, differs: _Differs) -> list[str]:
    now = {x.name for x in folder.iterdir() if is_for(x.name, manifest.architecture)}
    then = set(manifest.files)
    changed = {name for name in now & then if differs(folder / name, manifest.files[name])}
    return _described(folder, {"gone": then - now, "new": now - then, "changed": changed})


def _damage(manifest: Manifest, folder: Path, differs: _Differs) -> list[str]:
    twins = {name.removesuffix(ZLIB) for name in manifest.patched}
    files = {name: x for name, x in manifest.files.items() if name not in twins}
    files |= manifest.patched
    missing = {name for name in files if not (folder / name).exists()}
    changed = {name for name in files.keys() - missing if differs(folder / name, files[name])}
    return _described(folder, {"missing": missing, "changed": changed})


def staleness(
    deployed: StockLibrary, install: StockLibrary | None = None, *, quick: bool = False
) -> list[str]:
    """Return the reasons not to use a deployed folder. There are none for a plain install.

    Args:
        deployed: The deployed folder, wherever it now lies.
        install: The install that it will run beside. By default that is the one at the recorded
            path or, if nothing is there, any on this machine.
        quick: Whether to compare most files by their lengths alone, so as not to read gigabytes.
    """
    if (manifest := deployed.manifest) is None:
        return []
    tops = [f"{top_name(x)}.dat{ending}" for x in deployed.folders for ending in ("", ZLIB)]
    differs = _comparison({*tops, *manifest.patched} if quick else None)
    architecture = manifest.architecture or next(iter(deployed.folders))

    def changes_in(library: StockLibrary) -> list[str]:
        if architecture not in library.folders:
            return [f"{library.root} has no kernels for {architecture}"]
        return _install_changes(manifest, library.folders[architecture], differs)

    candidates = deployed.possible_sources if install is None else [install.source]
    gone = f"{manifest.library} is gone; if it has moved, name it with {option('library')}"
    changes = min(map(changes_in, candidates), key=bool, default=[gone])
    return changes + _damage(manifest, deployed.folders.get(architecture, deployed.root), differs)
