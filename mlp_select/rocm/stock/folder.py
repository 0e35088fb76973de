"""A library's folder: its files in either layout, what they hold, and whether it is stale.

Only the files that are needed are loaded. A listing takes the top of the tree and the first bytes
of each shard.

A deployed folder is good only with the build that it was made from, which its manifest records.
Paths and times of files change whenever an install is unpacked or a container is built, so the two
are compared by content.
"""

import hashlib
import os
import re
import shlex
import sys
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import msgpack

from mlp_select.errors import InputError, first_few, option, within
from mlp_select.files.packed import ZLIB, pack, packed_bytes
from mlp_select.files.text import PathLike, sha256
from mlp_select.files.yaml_files import dump_yaml, read_yaml
from mlp_select.problems.elements import element_type, type_label
from mlp_select.problems.epilogue import label
from mlp_select.problems.problem_type import MOST_LISTED, Device, Problem, listing
from mlp_select.problems.workspace import BENCH_WORKSPACE
from mlp_select.rocm.predicates import Predicate, terms
from mlp_select.rocm.stock.conditions import calls_for, features_of
from mlp_select.rocm.stock.lookup import Lookup
from mlp_select.rocm.stock.shard import Node, Shard, reading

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


LIBPATH = "HIPBLASLT_TENSILE_LIBPATH"

_TOP_FILE = re.compile(r"TensileLibrary_lazy_(gfx[0-9a-f]+(?:-[a-z]+)?)\.dat(?:\.zlib)?")
_BELOW_A_ROOT = ("", "library", "hipblaslt/library", "lib/hipblaslt/library")
# Python packages that carry their own hipBLASLt: PyTorch's ROCm wheels, and ROCm's.
_PACKAGES = ("torch", "_rocm_sdk_libraries*")


class NoSuchProblem(InputError):
    """A library has no kernels for a problem type or a device."""


def export_line(folder: Path) -> str:
    """Return the shell command that makes hipBLASLt load this folder."""
    return f"export {LIBPATH}={shlex.quote(str(folder.absolute()))}"


def top_name(architecture: str) -> str:
    """Return the name, without its ending, of the file that holds the top of the tree."""
    return f"TensileLibrary_lazy_{architecture}"


def _file_of(folder: Path, stem: str) -> Path:
    """Return the compressed file if there is one, as the loader does, or else the plain one."""
    compressed = folder / f"{stem}.dat{ZLIB}"
    return compressed if compressed.exists() else folder / f"{stem}.dat"


def _folders(root: Path) -> dict[str, Path]:
    """Return for each architecture the folder that directly holds its files."""
    for library in (root / below for below in _BELOW_A_ROOT):
        # The files of gfx1250v0 are named like those of gfx1250, which goes last here and wins.
        in_subfolders = sorted(library.glob("gfx*/TensileLibrary_lazy_*"), reverse=True)
        paths = [*library.glob("TensileLibrary_lazy_*"), *in_subfolders]
        found = {name[1]: path.parent for path in paths if (name := _TOP_FILE.fullmatch(path.name))}
        if found:
            return dict(sorted(found.items()))
    return {}


def is_library_folder(path: Path) -> bool:
    """Return whether `open_library` finds a library in this folder."""
    return path.is_dir() and bool(_folders(path))


class StockLibrary:
    """An install's library folder, or a deployed copy of one."""

    def __init__(self, root: Path, folders: Mapping[str, Path]) -> None:
        self.root = root
        self.folders = folders  # For each architecture, the folder that LIBPATH must name.
        self.manifest: Manifest | None = read_manifest(next(iter(folders.values())))
        self._shards: dict[Path, Shard] = {}
        self._digests: dict[Path, str] = {}

    @property
    def possible_sources(self) -> list["StockLibrary"]:
        """The install at the path that this was deployed from, or else those on this machine."""
        if self.manifest is None:
            return [self]
        recorded = self.manifest.library
        found = [open_library(recorded)] if is_library_folder(recorded) else installs()
        return [x for x in found if x.manifest is None]

    @property
    def source(self) -> "StockLibrary":
        """The install that this was deployed from, wherever that now is, or else this."""
        if self.manifest is None:
            return self
        if not (candidates := self.possible_sources):
            raise InputError(
                f"{self.root} was deployed from {self.manifest.library}, which is gone; "
                f"name the install with {option('library')}"
            )
        return max(candidates, key=self._has_top_of)

    def _has_top_of(self, other: "StockLibrary") -> bool:
        """Return whether two libraries have the same top file, which deploying never changes."""
        shared = self.folders.keys() & other.folders.keys()
        tops = ([x.path_of(name, top_name(name)) for x in (self, other)] for name in shared)
        return any(own.exists() and sha256(own) == sha256(theirs) for own, theirs in tops)

    @property
    def loaded(self) -> tuple[Path, ...]:
        """The files that have been read so far."""
        return tuple(self._shards)

    def digest(self, path: Path) -> str:
        """Return the SHA-256 of one of the library's files, reading each file only once."""
        if path not in self._digests:
            self._digests[path] = sha256(path)
        return self._digests[path]

    def architecture(self, wanted: str) -> str:
        """Return `wanted` if the library serves it. It may be empty if the library serves one."""
        if not wanted and len(self.folders) == 1:
            return next(iter(self.folders))
        if wanted not in self.folders:
            fault = f"has no kernels for {wanted}" if wanted else "serves several GPUs"
            hint = "" if wanted else f"; choose with {option('gpu')}"
            raise NoSuchProblem(f"{self.root} {fault}: it has {first_few(self.folders, 20)}{hint}")
        return wanted

    def path_of(self, architecture: str, name: str) -> Path:
        """Return the file of the shard that a `Placeholder` names."""
        if Path(name).name != name:
            raise InputError(f"{self.root}: the shard name {name!r} is not a file's name")
        return _file_of(self.folders[architecture], name)

    def shard(self, architecture: str, name: str) -> Shard:
        """Return a shard, loading it the first time."""
        path = self.path_of(architecture, name)
        if path not in self._shards:
            self._shards[path] = Shard(path)
        return self._shards[path]

    def top(self, architecture: str) -> Shard:
        """Return the top of the selection tree, whose leaves name the shards."""
        return self.shard(architecture, top_name(architecture))

    def fingerprint(self, architecture: str) -> str:
        """Return a digest of the top file and all names and lengths, to notice an upgrade."""
        top = self.top(architecture).path
        files = sorted((x.name, x.stat().st_size) for x in top.parent.iterdir() if x.is_file())
        return hashlib.sha256(top.read_bytes() + repr(files).encode()).hexdigest()[:16]

    def lookup(self, problem: Problem, *, workspace: int = BENCH_WORKSPACE) -> Lookup:
        """Return the library as calls of one problem type meet it, given this much workspace.

        A device whose CU count is unknown meets only the rows that name none.
        """
        architecture = self.architecture(problem.device.architecture)
        problem = replace(problem, device=replace(problem.device, architecture=architecture))
        for call in calls_for(problem):
            top = self.top(architecture)
            lookup = Lookup(call, top, partial(self.shard, architecture), workspace)
            if lookup.shard_names:
                return lookup
        raise NoSuchProblem(
            f"{self.root} has no kernels for the {problem}; `inspect` lists its own"
        )


def open_library(folder: PathLike) -> StockLibrary:
    """Open the library in a folder, in its subfolder for each GPU, or below a ROCm root."""
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise InputError(f"{root}: no such folder")
    if not (folders := _folders(root)):
        raise InputError(
            f"{root}: not a hipBLASLt library folder, since it has no TensileLibrary_lazy_<gfx>.dat"
        )
    return StockLibrary(root, folders)


def _rocm_root() -> Path:
    return Path(os.environ.get("ROCM_PATH") or "/opt/rocm")


def _package_roots() -> Iterator[Path]:
    """Yield the packages of this Python and of the active environment, without importing them."""
    folders = [Path(entry) for entry in sys.path]
    for prefix in filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX"))):
        folders += Path(prefix).glob("lib/python3*/site-packages")
    for folder in folders:
        for package in _PACKAGES:
            yield from sorted(folder.glob(package))


def installs() -> list[StockLibrary]:
    """Return the libraries on this machine: the one in LIBPATH, ROCm's, and those in wheels."""
    named = [Path(path).expanduser() for path in [os.environ.get(LIBPATH)] if path]
    found: dict[Path, StockLibrary] = {}
    for root in filter(is_library_folder, [*named, _rocm_root(), *_package_roots()]):
        library = open_library(root)
        found.setdefault(next(iter(library.folders.values())).resolve(), library)
    return list(found.values())


def find_library() -> StockLibrary:
    """Return the library that LIBPATH names, or else the first of `installs`."""
    if named := os.environ.get(LIBPATH):
        return open_library(named)
    if not (found := installs()):
        raise InputError(
            f"found no hipBLASLt library below {_rocm_root()} or in PyTorch's wheel; set "
            f"ROCM_PATH, or name the folder that holds TensileLibrary_lazy_<gfx>.dat with "
            f"{option('library')}"
        )
    return found[0]


_HEAD_BYTES = 4096


class ShardEntry(NamedTuple):
    """A shard, and the problem type that leads to it."""

    problem: Problem  # Its epilogue is what the shard is built with. Calls may use less of it.
    shard: str


def _values(predicate: Predicate) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for term in terms(predicate):
        alternatives = term["value"] if term["type"] == "Or" else [term]
        values |= {x["type"]: x.get("value") for x in reversed(alternatives)}
    return values


def _placeholders(node: Node, values: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each shard's name, with the values of the predicates on the way to it."""
    if node["type"] == "Placeholder":
        yield str(node["value"]), values
    for operation, child in node.get("map", {}).items():
        yield from _placeholders(child, {**values, "operation": operation})
    for row in node.get("rows", ()):
        yield from _placeholders(row["library"], values | _values(row["predicate"]))


def _problem(architecture: str, values: dict[str, Any]) -> Problem:
    operation = values.get("operation", "")
    transposes = ("T" if "_Alik" in operation else "N") + ("T" if "_Bjlk" in operation else "N")
    a, b, _, out, *inputs = (element_type(x).label for x in values.get("TypesEqual", [""] * 4))
    features = features_of(values)
    if a == b and inputs and inputs[0] != a:
        features.append(f"f32_{inputs[0]}")
    chip = values.get("PciChipId", values.get("PciChipID"))
    names = () if chip is None else (f"Device {chip:04x}",)
    device = Device(architecture, cu_count=values.get("CUCount"), names=names)
    epilogue = label(features)
    return Problem(transposes, type_label(a, b, out), epilogue=epilogue, device=device)


def entries(library: StockLibrary, architecture: str) -> list[ShardEntry]:
    """Return the shards that the library has for an architecture, without loading them."""
    top = library.top(architecture)
    with reading(top.path):
        found = _placeholders(top.library, {})
        return list(dict.fromkeys(ShardEntry(_problem(architecture, x), name) for name, x in found))


def count_solutions(path: Path) -> int:
    """Count a shard's solutions. In the usual layout the first bytes of the file tell."""
    with suppress(OSError, ValueError, zlib.error, msgpack.OutOfData), path.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
        unpacker = msgpack.Unpacker()
        unpacker.feed(zlib.decompressobj().decompress(head) if path.suffix == ZLIB else head)
        if unpacker.read_map_header() and unpacker.unpack() == "solutions":
            return int(unpacker.read_array_header())
    return len(Shard(path).solutions)


def completed(problem: Problem, library: StockLibrary) -> Problem:
    """Fill in the problem's transposes and types, if the library leaves only one choice."""
    if problem.transposes and problem.types:
        return problem
    architecture = library.architecture(problem.device.architecture)
    wanted, device = Problem(problem.transposes, problem.types), Device(architecture)
    offered = {
        Problem(x.transposes, x.types, device=device)
        for x, _ in entries(library, architecture)
        if wanted.agrees_with(x)
    }
    if len(offered) != 1:
        choices = f":\n{listing(sorted(offered)[:MOST_LISTED])}" if offered else ""
        raise InputError(
            f"{library.root} has {len(offered)} such problem types. Name the transposes and the "
            f"types with {option('problem_type')}; `inspect` lists them all{choices}"
        )
    return problem | offered.pop()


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
