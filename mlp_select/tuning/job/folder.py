"""The folder that `tune` writes, and how a run finds out where the last one stopped."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlp_select.data.packing import prior_path
from mlp_select.data.timings import (
    RANKING_STAGES,
    SELECTORS,
    TIMINGS,
    WORKLOAD,
    Changed,
    Timing,
    set_aside,
    was_restarted,
)
from mlp_select.errors import InputError, names_flags, option
from mlp_select.files.atomic import check_folder, exclusive, write_file
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.space import Space
from mlp_select.tuning.backends.backend import Timer
from mlp_select.tuning.candidates import CalledSize, Calls, as_workload, by_problem
from mlp_select.tuning.timings_file import TimingsFile, open_timings
from mlp_select.workloads.workload import read_workload
from mlp_select.workloads.workload_file import write_workload

log = logging.getLogger(__name__)

PROGRESS = "progress.json"
REPORT = "report.html"
LIBRARY = "library"
TRIAL = ".unchecked-library"  # A library is checked here, and written to LIBRARY once it passes.


class BudgetLog:
    """`progress.json`: how much of the budget has gone, on which library and with what settings."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._state: dict[str, Any] = {"library": None, "seconds": {}, "finished": {}}
        self._state["settings"] = {}
        if path.exists():
            try:
                stored = json.loads(path.read_text())
                self._state["library"] = stored["library"]
                self._state["seconds"] = {x: float(y) for x, y in stored["seconds"].items()}
                self._state["finished"] = dict(stored["finished"])
                self._state["settings"] = dict(stored.get("settings", {}))
            except (ValueError, LookupError, TypeError, AttributeError):
                raise InputError(f"{path}: damaged; remove it, which loses no timing") from None

    def _save(self) -> None:
        write_file(self._path, json.dumps(self._state, indent=2).encode(), force=True)

    @property
    def settings(self) -> Mapping[str, Any]:
        """How the last run took its timings."""
        return self._state["settings"]

    @staticmethod
    def key(calls: Calls, timer: Timer) -> str:
        """Return the name of a search. One with other sizes or kernels has a budget of its own."""
        sizes = sorted(map(list, calls.counted))
        digest = hashlib.sha256(repr((sizes, timer.kernels.names(), *timer.constraints)).encode())
        return f"{calls.problem.key}_{digest.hexdigest()[:8]}"

    def on_library(self, digest: str | None, timings: TimingsFile) -> None:
        """Record the library that is timed, and refuse one that differs from the last run's."""
        if len(timings) and self._state["library"] not in (None, digest):
            raise Changed("the library's files have changed since the timings so far were taken")
        self._state["library"] = digest
        self._save()

    def on_settings(self, settings: Mapping[str, Any]) -> list[str]:
        """Record how timings are taken, and return a note on each change since the last run."""
        earlier, self._state["settings"] = self._state["settings"], dict(settings)
        return [
            f"The last run had another setting for {name.replace('_', ' ')}: {earlier[name]}. Its "
            "timings still guide the picks, but the figures here are from this run"
            for name, value in settings.items()
            if earlier.get(name, value) != value
        ]

    def seconds(self, key: str) -> float:
        return self._state["seconds"].get(key, 0.0)

    def is_finished(self, key: str, limits: list[float]) -> bool:
        """Return whether a search has come to its end under these same limits."""
        return self._state["finished"].get(key) == limits

    def record(self, key: str, seconds: float, finished: list[float] | None = None) -> None:
        self._state["seconds"][key] = round(seconds, 2)
        self._state["finished"][key] = finished
        self._save()


def _set_aside(folder: Path) -> None:
    """Rename the timings and all that came of them, so that a run starts from nothing."""
    (folder / PROGRESS).unlink(missing_ok=True)
    prior_path(folder / TIMINGS).unlink(missing_ok=True)  # It is a copy of another folder's data.
    # The timings go last, so that the same command finishes this after a kill.
    if kept := set_aside(folder, (WORKLOAD, SELECTORS, TIMINGS)).get(WORKLOAD):
        log.warning("the tuning of the sizes in %s is dropped, unless this run has them", kept)


@contextmanager
def opened(folder: Path, space: Space, *, restart: bool) -> Iterator[tuple[TimingsFile, BudgetLog]]:
    """Open the folder for this run alone. `restart` sets its timings aside under another name."""
    check_folder(folder)
    is_ours = (folder / TIMINGS).exists() or was_restarted(folder)
    names = (REPORT, SELECTORS, LIBRARY, PROGRESS, WORKLOAD)
    if not is_ours and (taken := [name for name in names if (folder / name).exists()]):
        raise InputError(
            f"{folder}: has {taken[0]} but no {TIMINGS}, so tune did not write it; "
            "name another folder"
        )
    try:
        with exclusive(folder):
            if is_ours and restart:
                _set_aside(folder)
            with open_timings(folder / TIMINGS, space) as timings:
                if not len(timings):
                    (folder / PROGRESS).unlink(missing_ok=True)
                yield timings, BudgetLog(folder / PROGRESS)
    except Changed as error:
        raise InputError(
            f"{folder}: {error}. Name another folder, and start from these timings with "
            f"{option('from' if names_flags() else 'prior', str(folder))}; or pass "
            f"{option('restart', True)} to set them aside and start again"
        ) from None


def checked_calls(timings: Mapping[Problem, Sequence[Timing]]) -> list[Calls]:
    """Return the workload that these timings were taken for, with one call of each size.

    Its sizes are those that the check has timed, less the unseen ones, which nothing else has.
    """
    types = []
    for problem, own in timings.items():
        seen = {x.size for x in own if x.stage in RANKING_STAGES}
        before = {x.size: x.seconds for x in own if x.stage == "before" and x.seconds}
        sizes = [(x, CalledSize(1, before[x], is_counted=False)) for x in before if x in seen]
        types += [Calls.of(problem, sizes)] if sizes else []
    return types


def earlier_calls(folder: Path, timings: TimingsFile) -> list[Calls]:
    """Return the workloads that the folder has been tuned for, with no size counted."""
    if (folder / WORKLOAD).exists():
        return by_problem(read_workload(folder / WORKLOAD), is_counted=False)
    # A folder from an earlier release, or one for named dimensions, has only its timings.
    return checked_calls({problem: timings.of(problem) for problem in timings.problems})


def store_calls(folder: Path, types: Iterable[Calls]) -> None:
    """Keep the workloads in the folder, for `check` and for a run with another workload."""
    workload = as_workload(types)
    # A logged solution index holds only for the library that the program ran with that day.
    arguments = (
        {x: y for x, y in own.items() if x != "solution_index"} for own in workload.arguments
    )
    workload = replace(workload, calls=workload.calls.clip(min=1), arguments=tuple(arguments))
    write_workload(workload, folder / WORKLOAD, force=True)
