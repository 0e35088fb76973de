"""Finding a library's files, in either layout, and loading only those that are needed."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from mlp_select.errors import InputError, first_few, option
from mlp_select.files.packed import ZLIB
from mlp_select.files.text import PathLike
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.workspace import BENCH_WORKSPACE
from mlp_select.tensile.stock.call import calls_for
from mlp_select.tensile.stock.lookup import Lookup
from mlp_select.tensile.stock.manifest import Manifest, read_manifest
from mlp_select.tensile.stock.shard import Shard

LIBPATH = "HIPBLASLT_TENSILE_LIBPATH"

_TOP_FILE = re.compile(r"TensileLibrary_lazy_(gfx[0-9a-f]+)\.dat(?:\.zlib)?")
_BELOW_A_ROOT = ("", "library", "hipblaslt/library", "lib/hipblaslt/library")


class NoSuchProblem(InputError):
    """A library has no kernels for a problem type or a device."""


def top_name(architecture: str) -> str:
    return f"TensileLibrary_lazy_{architecture}"


def _file_of(folder: Path, stem: str) -> Path:
    """As the loader does, this prefers the compressed file."""
    compressed = folder / f"{stem}.dat{ZLIB}"
    return compressed if compressed.exists() else folder / f"{stem}.dat"


def _folders(root: Path) -> dict[str, Path]:
    """For each architecture, the folder that directly holds its files."""
    for library in (root / below for below in _BELOW_A_ROOT):
        paths = [
            *library.glob("TensileLibrary_lazy_*"),
            *library.glob("gfx*/TensileLibrary_lazy_*"),
        ]
        found = {name[1]: path.parent for path in paths if (name := _TOP_FILE.fullmatch(path.name))}
        if found:
            return dict(sorted(found.items()))
    return {}


def is_library_folder(path: Path) -> bool:
    return path.is_dir() and bool(_folders(path))


class StockLibrary:
    """An install's library folder, or a deployed copy of one."""

    def __init__(self, root: Path, folders: Mapping[str, Path]) -> None:
        self.root = root
        self.folders = folders  # by architecture; each is what HIPBLASLT_TENSILE_LIBPATH must name
        self.manifest: Manifest | None = read_manifest(next(iter(folders.values())))
        self._shards: dict[Path, Shard] = {}

    @property
    def source(self) -> "StockLibrary":
        """The install that this was deployed from, or else this."""
        if self.manifest is None:
            return self
        if not is_library_folder(self.manifest.library):
            raise InputError(
                f"{self.root} was deployed from {self.manifest.library}, which is gone; "
                f"name the install with {option('library')}"
            )
        return open_library(self.manifest.library)

    @property
    def loaded(self) -> tuple[Path, ...]:
        """The files that have been read so far."""
        return tuple(self._shards)

    def architecture(self, wanted: str) -> str:
        """`wanted`, if the library serves it. It may be empty if the library serves only one."""
        if not wanted and len(self.folders) == 1:
            return next(iter(self.folders))
        if wanted not in self.folders:
            fault = f"has no kernels for {wanted}" if wanted else "serves several GPUs"
            hint = "" if wanted else f"; choose with {option('gpu')}"
            raise NoSuchProblem(f"{self.root} {fault}: it has {first_few(self.folders, 20)}{hint}")
        return wanted

    def path_of(self, architecture: str, name: str) -> Path:
        """The file of the shard that a `Placeholder` names."""
        if Path(name).name != name:
            raise InputError(f"{self.root}: the shard name {name!r} is not a file's name")
        return _file_of(self.folders[architecture], name)

    def shard(self, architecture: str, name: str) -> Shard:
        path = self.path_of(architecture, name)
        if path not in self._shards:
            self._shards[path] = Shard(path)
        return self._shards[path]

    def top(self, architecture: str) -> Shard:
        """The top of the selection tree, whose leaves name the shards."""
        return self.shard(architecture, top_name(architecture))

    def fingerprint(self, architecture: str) -> str:
        """A digest of the top file and of every file's name and length, to notice an upgrade."""
        top = self.top(architecture).path
        files = sorted((x.name, x.stat().st_size) for x in top.parent.iterdir() if x.is_file())
        return hashlib.sha256(top.read_bytes() + repr(files).encode()).hexdigest()[:16]

    def lookup(self, problem: Problem, *, workspace: int = BENCH_WORKSPACE) -> Lookup:
        """The library as calls of one problem type meet it, when they give this much workspace.

        A device whose CU count is unknown meets only the rows that name none.
        """
        architecture = self.architecture(problem.gpu)
        problem = replace(problem, device=replace(problem.device, architecture=architecture))
        for call in calls_for(problem):
            top = self.top(architecture)
            lookup = Lookup(call, top, lambda name: self.shard(architecture, name), workspace)
            if lookup.shard_names:
                return lookup
        raise NoSuchProblem(
            f"{self.root} has no kernels for the {problem}; `inspect` lists its own"
        )


def open_library(folder: PathLike) -> StockLibrary:
    """The library in a folder, in its subfolder for each architecture, or below a ROCm root."""
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise InputError(f"{root}: no such folder")
    if not (folders := _folders(root)):
        raise InputError(
            f"{root}: not a hipBLASLt library folder, since it has no TensileLibrary_lazy_<gfx>.dat"
        )
    return StockLibrary(root, folders)


def find_library() -> StockLibrary:
    """The library that hipBLASLt would load here."""
    if named := os.environ.get(LIBPATH):
        return open_library(named)
    root = Path(os.environ.get("ROCM_PATH") or "/opt/rocm")
    if not is_library_folder(root):
        raise InputError(
            f"found no hipBLASLt library below {root}; set ROCM_PATH, or name the folder that "
            f"holds TensileLibrary_lazy_<gfx>.dat with {option('library')}"
        )
    return open_library(root)
