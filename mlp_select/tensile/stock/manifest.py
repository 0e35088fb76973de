"""What a deployed folder records of the install that it was made from."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mlp_select.errors import InputError, first_few, within
from mlp_select.files.text import sha256
from mlp_select.files.yaml_reader import read_yaml
from mlp_select.files.yaml_writer import dump_yaml

MANIFEST = "mlp-select-deployment.yaml"
FORMAT_VERSION = 1


class Manifest(NamedTuple):
    library: Path  # as it was named: an upgrade may point a link in it, like /opt/rocm, elsewhere
    resolved: Path  # where the links of the deployed folder lead
    files: Mapping[str, Mapping[str, Any]]  # the install's: bytes, modified, and perhaps sha256
    patched: Sequence[str]
    details: Mapping[str, Any]  # the workspace, and what became of each selector


def _state(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    status = path.stat()
    return {"bytes": status.st_size, "modified": status.st_mtime_ns}


def encode_manifest(
    library: Path, patched: Collection[str], hashed: Collection[str], details: Mapping[str, Any]
) -> bytes:
    """An install is gigabytes, so only the files that the patch rests on are `hashed`."""
    files = {path.name: _state(path) for path in sorted(library.iterdir())}
    for name in hashed:
        files[name]["sha256"] = sha256(library / name)
    return dump_yaml(
        {
            "format_version": FORMAT_VERSION,
            "library": os.path.abspath(library),  # noqa: PTH100 (links must stay as they are)
            "resolved": str(library.resolve()),
            "patched": sorted(patched),
            "details": dict(details),
            "files": files,
        }
    )


def read_manifest(folder: Path) -> Manifest | None:
    """None if the folder is not one that we deployed."""
    if not (folder / MANIFEST).is_file():
        return None
    with within(folder / MANIFEST):
        match read_yaml(folder / MANIFEST):
            case {"format_version": int(version)} if version > FORMAT_VERSION:
                raise InputError("is from a later release; upgrade mlp-select")
            case {
                "library": str(library),
                "resolved": str(resolved),
                "patched": list(patched),
                "details": dict(details),
                "files": dict(files),
            } if all(isinstance(state, dict) for state in files.values()):
                return Manifest(Path(library), Path(resolved), files, patched, details)
        raise InputError("is damaged; remove the folder and deploy again")


def _has_changed(path: Path, recorded: Mapping[str, Any]) -> bool:
    if "sha256" in recorded:
        return not path.is_file() or sha256(path) != recorded["sha256"]
    return _state(path) != recorded


def staleness(manifest: Manifest) -> list[str]:
    """How the install has changed since. Empty if the deployed folder is still good."""
    library = manifest.library
    if not library.is_dir():
        return [f"{library} is gone"]
    if library.resolve() != manifest.resolved:
        return [f"{library} now leads to {library.resolve()}, not to {manifest.resolved}"]
    now, then = {path.name for path in library.iterdir()}, set(manifest.files)
    changes = {
        "gone": then - now,
        "new": now - then,
        "changed": {x for x in now & then if _has_changed(library / x, manifest.files[x])},
    }
    return [
        f"{how} in {library}: {first_few(sorted(map(str, names)))}"
        for how, names in changes.items()
        if names
    ]
