"""The deployed folder: the patched shards, links to all other files, and a manifest."""

from collections.abc import Collection, Mapping
from pathlib import Path

from mlp_select.errors import InputError, option
from mlp_select.files.atomic import check_folder, resolved, write_folder
from mlp_select.files.packed import ZLIB
from mlp_select.tensile.stock import StockLibrary
from mlp_select.tensile.stock.manifest import MANIFEST, encode_manifest, read_manifest


def replaceable_files(output: Path, install: StockLibrary, *, force: bool) -> set[str]:
    """What an earlier deployment left in `output`. Raises `InputError` if it may not be written."""
    check_folder(output)
    for folder in (install.root, *install.folders.values()):
        target, own = resolved(output), folder.resolve()
        if target.is_relative_to(own) or own.is_relative_to(target):
            raise InputError(
                f"{output}: overlaps the install {folder}, which is never written to; "
                "name a folder elsewhere"
            )
    if not output.exists():
        return set()
    if manifest := read_manifest(output):
        return {MANIFEST, *manifest.files}
    if any(output.rglob("TensileLibrary*")):
        raise InputError(f"{output}: holds a library that we did not deploy; name another folder")
    if not force and any(output.iterdir()):
        raise InputError(
            f"{output}: holds other files; pass {option('force', True)} to deploy beside them"
        )
    return set()


def write_deployment(
    output: Path,
    source: Path,
    patched: Mapping[str, bytes],
    *,
    read: Collection[str],
    replaces: Collection[str],
    details: Mapping[str, object],
) -> None:
    """`source` directly holds the library's files, and `read` names those that were relied on."""
    files: dict[str, bytes | Path] = {x.name: x for x in sorted(source.resolve().iterdir())}
    for name in patched:
        files.pop(name.removesuffix(ZLIB), None)  # a plain twin would only mislead
    files.update(patched)
    files[MANIFEST] = encode_manifest(source, patched, {*read, *patched}, details)
    if output.exists() and (
        taken := {x.name for x in output.iterdir()} & files.keys() - {*replaces}
    ):
        raise InputError(f"{output}: holds a {min(taken)} that we did not write; move it away")
    write_folder(output, files, replaces=replaces)
