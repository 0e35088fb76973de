"""Find a library's files, in either layout, and load only those that are needed."""

import hashlib
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from mlp_select.errors import InputError, first_few, option
from mlp_select.files.packed import ZLIB
from mlp_select.files.text import PathLike, sha256
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.workspace import BENCH_WORKSPACE
from mlp_select.tensile.stock.call import calls_for
from mlp_select.tensile.stock.lookup import Lookup
from mlp_select.tensile.stock.manifest import Manifest, read_manifest
from mlp_select.tensile.stock.shard import Shard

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
        architecture = self.architecture(problem.gpu)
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
