"""The deployed folder: the patched shards, the install's other files, and a manifest.

A throwaway copy of an install, with which `tune` makes the library itself launch a solution.
"""

import hashlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from mlp_select.errors import InputError, option
from mlp_select.exporters.deploy.patch import Patch
from mlp_select.files.atomic import CopyOf, check_folder, resolved, write_folder
from mlp_select.files.packed import ZLIB
from mlp_select.problems.sizes import Size
from mlp_select.rocm.stock.folder import (
    MANIFEST,
    FileState,
    Manifest,
    StockLibrary,
    encode_manifest,
    is_for,
    read_manifest,
)
from mlp_select.rocm.stock.lookup import Lookup


def _real_folders(install: StockLibrary) -> set[Path]:
    """Return the folders that really hold the install, which may be named through links."""
    named = {install.root, *install.folders.values()}
    linked = (x for folder in install.folders.values() for x in folder.iterdir() if x.is_symlink())
    real = {folder.resolve() for folder in named} | {resolved(x).parent for x in linked}
    return real | {folder.parent for folder in real if folder.name.startswith("gfx")}


def replaceable_files(output: Path, install: StockLibrary, *, force: bool) -> set[str]:
    """Return the names that an earlier deployment left in `output`.

    Raises:
        InputError: `output` overlaps the install, or holds files that are not ours.
    """
    check_folder(output)
    target = resolved(output)
    for folder in sorted(_real_folders(install)):
        if target.is_relative_to(folder) or folder.is_relative_to(target):
            raise InputError(
                f"{output}: overlaps the install {folder}, which is never written to; "
                "name a folder elsewhere"
            )
    if not output.exists():
        return set()
    if manifest := read_manifest(output):
        # A folder of links also has those to other GPUs' files, which the manifest does not list.
        others = (x for x in output.iterdir() if not is_for(x.name, manifest.architecture))
        return {MANIFEST, *manifest.files, *(x.name for x in others if x.is_symlink())}
    if any(output.rglob("TensileLibrary*")):
        raise InputError(f"{output}: holds a library that we did not deploy; name another folder")
    if not force and any(output.iterdir()):
        raise InputError(
            f"{output}: holds other files; pass {option('force', True)} to deploy beside them"
        )
    return set()


def _manifest(
    install: StockLibrary,
    architecture: str,
    patched: Mapping[str, bytes],
    details: Mapping[str, object],
) -> Manifest:
    def state(path: Path) -> FileState:
        if not path.is_file():
            return {}
        return {"bytes": path.stat().st_size, "sha256": install.digest(path)}

    source = install.folders[architecture]
    return Manifest(
        Path(os.path.abspath(source)),  # noqa: PTH100 (An upgrade may point a link in it elsewhere.)
        architecture,
        {x.name: state(x) for x in sorted(source.iterdir()) if is_for(x.name, architecture)},
        {
            name: {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
            for name, content in sorted(patched.items())
        },
        dict(details),
    )


def write_deployment(
    output: Path,
    install: StockLibrary,
    architecture: str,
    patched: Mapping[str, bytes],
    *,
    link: bool,
    replaces: Collection[str],
    details: Mapping[str, object],
) -> None:
    """Write the deployed folder, whole or not at all.

    Args:
        output: The folder to write.
        install: The library that it is a copy of.
        architecture: The GPU that it serves.
        patched: The new content of the shards that change, by file name.
        link: Whether to link to all of the install's other files, and not to copy this GPU's.
        replaces: What `replaceable_files` returned.
        details: What the manifest records about the selectors.
    """
    files: dict[str, bytes | Path | CopyOf] = {
        path.name: path if link else CopyOf(path)
        for path in sorted(install.folders[architecture].resolve().iterdir())
        if link or is_for(path.name, architecture)
    }
    for name in patched:
        files.pop(name.removesuffix(ZLIB), None)  # The loader would ignore an uncompressed twin.
    files.update(patched)
    files[MANIFEST] = encode_manifest(_manifest(install, architecture, patched, details))
    if output.exists() and (
        taken := {x.name for x in output.iterdir()} & files.keys() - {*replaces}
    ):
        raise InputError(f"{output}: holds a {min(taken)} that we did not write; move it away")
    write_folder(output, files, replaces=replaces)


def probe_copy(
    install: StockLibrary, lookup: Lookup, entries: Mapping[Size, int], folder: Path
) -> None:
    """Write a folder of links to the install, in which each of these sizes gets this solution.

    The entries are added just as `deploy` adds them. Each solution must be in an open shard.
    """
    patch = Patch()
    patch.add_exact(lookup, {size: (index, 0.0) for size, index in entries.items()}, guards=())
    write_deployment(
        folder,
        install,
        lookup.call.device.architecture,
        patch.contents(),
        link=True,
        replaces=replaceable_files(folder, install, force=False),
        details={},
    )
