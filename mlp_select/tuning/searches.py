"""Which kernels a `Tuner` has weighed for each problem, so that a later run knows what is new.

The timings cannot tell, since most kernels are weighed and never timed. So a folder of timings has
a subfolder with a file for each process. Each line is JSON, and either lists some kernels' `names`
under a `digest`, or gives a `problem` and the digest of the kernels that its search ended `among`.
A search that has only begun is among none. Losing any of this costs some timings, and nothing else.
"""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from mlp_select.space.dimension import Value
from mlp_select.tuning.timings_folder import OwnFile

log = logging.getLogger(__name__)

SEARCHES = "searches"


def _key(problem: Mapping[str, Value]) -> frozenset[tuple[str, str]]:
    return frozenset((name.casefold(), str(value)) for name, value in problem.items())


class Searches:
    """The searches of earlier runs, and the record of this run's. Kernels go by their columns."""

    def __init__(self, timings: Path, names: Sequence[str]) -> None:
        self._folder, self._names = timings / SEARCHES, np.array(names, object)
        self._own = OwnFile(self._folder, "{}.jsonl")
        self._lists: dict[str, np.ndarray] = {}  # A mask of the columns, by digest.
        self._weighed: dict[frozenset[tuple[str, str]], np.ndarray] = {}
        self._ended: set[frozenset[tuple[str, str]]] = set()
        searches = [entry for path in self._folder.glob("*.jsonl") for entry in self._read(path)]
        self._none = np.zeros(len(names), bool)
        for key, digest in searches:
            self._weighed[key] = self._weighed.get(key, self._none) | self._mask(digest)
            self._ended.update([key] if digest else [])
        self._anywhere = np.any([self._none, *self._lists.values()], axis=0)
        self._is_first_run = not self._ended

    def _mask(self, digest: str) -> np.ndarray:
        return self._lists.get(digest, self._none)

    def _read(self, path: Path) -> list[tuple[frozenset[tuple[str, str]], str]]:
        """Take in a file's lists of kernels, and return its searches."""
        searches = []
        *lines, _cut_short = path.read_bytes().split(b"\n")
        for number, line in enumerate(lines, start=1):
            try:
                if "names" in (entry := json.loads(line)):
                    listed = set(entry["names"])
                    self._lists[entry["digest"]] = np.array([x in listed for x in self._names])
                else:
                    searches.append((_key(entry["problem"]), str(entry["among"])))
            except (ValueError, TypeError, LookupError, AttributeError):
                log.warning("%s: line %d is damaged, so it is passed over", path, number)
        return searches

    def added(self, problem: Mapping[str, Value], allowed: np.ndarray) -> np.ndarray:
        """Return the `allowed` columns that earlier runs did not have for this problem.

        If no search of the problem has ended, these are the ones that they had for none.
        """
        if (key := _key(problem)) in self._ended:
            return allowed[~self._weighed[key][allowed]]
        return allowed[:0] if self._is_first_run else allowed[~self._anywhere[allowed]]

    def is_unfinished(self, problem: Mapping[str, Value]) -> bool:
        """Return whether a search of the problem has begun, and none has ended."""
        return (key := _key(problem)) in self._weighed and key not in self._ended

    def begin(self, problem: Mapping[str, Value]) -> None:
        """Record that a timing of the problem is asked for."""
        if (key := _key(problem)) not in self._weighed:
            self._weighed[key] = self._none
            self._write({"problem": problem, "among": ""})

    def end(self, problem: Mapping[str, Value], allowed: np.ndarray) -> None:
        """Record that no more timings of the problem are needed, among the `allowed` columns."""
        key, mask = _key(problem), self._none.copy()
        mask[allowed] = True
        weighed = self._weighed.get(key, self._none)
        if key in self._ended and weighed[allowed].all():
            return
        self._weighed[key], self._anywhere = weighed | mask, self._anywhere | mask
        self._ended.add(key)
        digest = next((x for x, own in self._lists.items() if (own == mask).all()), "")
        if not digest:
            names = self._names[allowed].tolist()
            digest = hashlib.sha256(json.dumps(names).encode()).hexdigest()[:16]
            self._lists[digest] = mask
            self._write({"digest": digest, "names": names})
        self._write({"problem": problem, "among": digest})

    def _write(self, entry: Mapping[str, object]) -> None:
        with suppress(OSError):  # A folder that may only be read still serves.
            self._folder.mkdir(exist_ok=True)
            self._own.append(json.dumps(entry).encode() + b"\n")
