"""A shard is a file with the solutions of one problem type, and the rows that pick among them.

A row may hold a network only in an install that can load one, which ROCm can from version 7.0.
"""

import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlp_select.errors import InputError, within
from mlp_select.files.packed import pack, read_packed, unpack
from mlp_select.problems.kernel import Kernel, KernelShape, shape_of
from mlp_select.problems.workspace import UNBOUNDED, Workspace, workspace_of
from mlp_select.rocm.predicates import problem_terms, rule_from_runtime
from mlp_select.rocm.runtime_file import operands_of

Node = dict[str, Any]

# A file with `format_version: 2` has these keys in place of `solutions`.
_BLOB = "solutions_blob"
_BLOB_INDEX = "solutions_index"
_PACKED_TABLE = "table_bin"
_MALFORMED = (TypeError, ValueError, LookupError, AttributeError, RecursionError, struct.error)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the errors of walking a malformed file into an `InputError`. There is no schema."""
    with within(path):
        try:
            yield
        except InputError:
            raise
        except _MALFORMED as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(f"not a library file as TensileLite writes them: {cause}") from None


def _triples(numbers: list[int]) -> Iterator[tuple[int, int, int]]:
    return zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True)


def _solutions(document: Node) -> dict[int, Node]:
    if document.get("format_version", 1) not in (1, 2):
        raise InputError(f"format_version {document['format_version']} is not one that we know")
    if _BLOB not in document:
        return {int(solution["index"]): solution for solution in document["solutions"]}
    blob = document[_BLOB]
    places = _triples(document[_BLOB_INDEX])
    return {int(index): unpack(blob[start : start + length]) for index, start, length in places}


def entries_of(table: Node) -> list[Node]:
    """Return the entries of a table of sizes. A packed one has five 32-bit numbers for each."""
    if _PACKED_TABLE not in table:
        return table["table"]
    records = struct.iter_unpack("<5i", table[_PACKED_TABLE])
    return [{"key": key, "index": index, "speed": 0.0} for *key, index in records]


def with_entries(table: Node, entries: list[Node]) -> Node:
    """Return a table of sizes with other entries, which are never packed."""
    kept = {key: value for key, value in table.items() if key not in (_PACKED_TABLE, "table_count")}
    return {**kept, "table": entries}


def shape_in(solution: Node) -> KernelShape:
    """Return how a built solution divides a GEMM."""
    mapping = solution.get("sizeMapping", {})
    tile_m, tile_n, *_ = mapping.get("macroTile", (None, None))
    shape = shape_of({**mapping, "MacroTile0": tile_m, "MacroTile1": tile_n})
    if (strategy := mapping.get("tileProcessingStrategy")) is not None:  # It replaced `streamK`.
        return shape._replace(stream_k=int(strategy not in ("None", 0)))
    return shape


def workspace_in(solution: Node) -> Workspace:
    """Return the workspace that a built solution needs.

    No bound is known for a bias gradient, an `amaxD`, or a split that is chosen at run time.
    """
    mapping, problem = solution.get("sizeMapping", {}), solution.get("problemType", {})
    if problem.get("outputAmaxD") or (problem.get("useGradient") and problem.get("useBias")):
        return UNBOUNDED
    if mapping.get("globalSplitU", 1) == 0:
        return Workspace()
    return workspace_of(shape_in(solution), element_bytes=mapping.get("workspaceSizePerElemC", 4))


class Shard:
    """A loaded shard. It can hold 10,000 solutions, so each becomes a `Kernel` only on demand."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            self._document: Node = read_packed(path)
            self.solutions = _solutions(self._document)
            self.library: Node = self._document["library"]
            if not isinstance(self.library["type"], str):
                raise TypeError("the type of its library is no name")
        self._kernels: dict[int, Kernel] = {}

    def name_of(self, index: int) -> str:
        """Return a solution's name."""
        return str(self.solutions[index].get("name") or f"solution {index}")

    def kernel(self, index: int) -> Kernel:
        """Return a solution as a kernel, under a name that other solutions may share."""
        if index not in self._kernels:
            solution = self.solutions[index]
            with reading(self.path), within(f"solution {index}"):
                rule = rule_from_runtime(solution, operands_of(solution))
                shape = shape_in(solution)
            self._kernels[index] = Kernel(self.name_of(index), rule=rule, shape=shape, index=index)
        return self._kernels[index]

    def patched(self, library: Node, logits: Mapping[int, int]) -> bytes:
        """Return the file in its own layout, with a new tree and with these solutions' logits."""
        solutions = [
            {**solution, "libraryLogicIndex": logits[index]} if index in logits else solution
            for index, solution in self.solutions.items()
        ]
        if _BLOB not in self._document:
            document = {**self._document, "solutions": solutions, "library": library}
            return pack(document, self.path.name)
        blob, places = bytearray(), []
        for index, solution in zip(self.solutions, solutions, strict=True):
            packed = pack(solution, "")
            places += [index, len(blob), len(packed)]
            blob += packed
        document = {**self._document, _BLOB: bytes(blob), _BLOB_INDEX: places, "library": library}
        return pack(document, self.path.name)


_FIRST_ROCM = 7
_LEVELS = 4  # The root of an install is at most this far above library/<gfx>.


def _in_install(folder: Path) -> Iterator[str]:
    for parent in folder.resolve().parents[:_LEVELS]:
        stamp = parent / ".info/version"
        text = f"rocm-{stamp.read_text(errors='replace')}" if stamp.is_file() else parent.name
        if version := re.match(r"rocm-(\d+)\.\d+", text):
            if int(version[1]) < _FIRST_ROCM:
                yield f"it is ROCm {version[0].removeprefix('rocm-')}"
            return


def _in_shard(shard: Shard) -> Iterator[str]:
    for solution in shard.solutions.values():
        if "libraryLogicIndex" not in solution:
            yield "its solutions have no libraryLogicIndex"
        for term in problem_terms(solution):
            if term["type"] == "SynchronizerSizeCheck" and len(term["value"]) == 5:
                yield "its predicates are those of ROCm 6"


def too_old(shard: Shard) -> str | None:
    """Return the sign that this shard's install cannot load a network, or None if there is none."""
    with reading(shard.path):
        return next(_in_install(shard.path.parent), None) or next(_in_shard(shard), None)
