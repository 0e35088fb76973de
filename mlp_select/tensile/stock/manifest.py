"""The manifest of a deployed folder, which records the install that the folder was made from."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mlp_select.errors import InputError, within
from mlp_select.files.yaml_reader import read_yaml
from mlp_select.files.yaml_writer import dump_yaml

MANIFEST = "mlp-select-deployment.yaml"
FORMAT_VERSION = 2

_ARCHITECTURE = re.compile(r"gfx[0-9a-f]+")

# A file's `bytes` and `sha256`. Version 1 has a digest only for the files that the patch rested on,
# and nothing at all for the patched files. A subfolder has neither.
FileState = Mapping[str, Any]


class Manifest(NamedTuple):
    """What a deployed folder records about itself."""

    library: Path  # Where the install was, with links such as /opt/rocm left unresolved.
    architecture: str  # The GPU that the folder serves. It is empty in version 1.
    files: Mapping[str, FileState]  # The install's files, by name.
    patched: Mapping[str, FileState]  # The files that the folder has in place of the install's.
    details: Mapping[str, Any]  # The workspace, and what became of each selector.


def is_for(name: str, architecture: str) -> bool:
    """Return whether a GPU needs a library's file, which it does unless the name is of another."""
    named = _ARCHITECTURE.findall(name)
    return not (named and architecture) or architecture.partition("-")[0] in named


def encode_manifest(manifest: Manifest) -> bytes:
    """Return the content of the manifest's file."""
    fields = {**manifest._asdict(), "library": str(manifest.library)}
    return dump_yaml({"format_version": FORMAT_VERSION, **fields})


def _are_states(files: Mapping[Any, Any]) -> bool:
    return all(
        isinstance(name, str) and Path(name).name == name and isinstance(state, dict)
        for name, state in files.items()
    )


def read_manifest(folder: Path) -> Manifest | None:
    """Return the folder's manifest, or None if it is not a deployed folder."""
    if not (folder / MANIFEST).is_file():
        return None
    with within(folder / MANIFEST):
        match read_yaml(folder / MANIFEST):
            case {"format_version": int(version)} if version > FORMAT_VERSION:
                raise InputError("is from a later release; upgrade mlp-select")
            case {
                "library": str(library),
                "patched": list() | dict() as patched,
                "details": dict(details),
                "files": dict(files),
                **rest,
            }:
                if isinstance(patched, list):  # Version 1 lists only the names.
                    patched = {str(name): {} for name in patched}
                if _are_states(files) and _are_states(patched):
                    architecture = str(rest.get("architecture", ""))
                    return Manifest(Path(library), architecture, files, patched, details)
        raise InputError("is damaged; remove the folder and deploy again")
