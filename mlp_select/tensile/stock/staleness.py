"""Check a deployed folder, and the install beside it, by content.

A deployed folder is good only with the build that it was made from. Paths and times of files change
whenever an install is unpacked or a container is built, so they are never compared.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from mlp_select.errors import InputError, first_few, option
from mlp_select.files.packed import ZLIB, pack, packed_bytes
from mlp_select.files.text import sha256
from mlp_select.tensile.stock.folder import StockLibrary, top_name
from mlp_select.tensile.stock.manifest import FileState, Manifest, is_for

_EMPTY_TABLE = pack("table", "") + pack([], "")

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


def emptied(deployed: StockLibrary, install: StockLibrary | None = None) -> list[str]:
    """Return a message if deploying has left a table with no entries, as earlier releases could."""
    if (manifest := deployed.manifest) is None:
        return []
    architecture = manifest.architecture or next(iter(deployed.folders))
    sources = deployed.possible_sources if install is None else [install.source]

    def count(library: StockLibrary, name: str) -> int:
        # Searching the bytes is many times faster than parsing a shard.
        path = library.folders.get(architecture, library.root) / name
        with suppress(InputError):  # `_damage` and `_install_changes` tell of such a file.
            return packed_bytes(path).count(_EMPTY_TABLE)
        return 0

    names = [
        name
        for name in manifest.patched
        if (own := count(deployed, name)) and all(own > count(x, name) for x in sources)
    ]
    if not names:
        return []
    return [f"{first_few(names)} has an empty table, which crashes hipBLASLt; deploy again"]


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
    folder = deployed.folders.get(architecture, deployed.root)
    return changes + _damage(manifest, folder, differs) + emptied(deployed, install)
