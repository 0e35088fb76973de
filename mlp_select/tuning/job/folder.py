"""The folder that `tune` writes, and how a run finds out where the last one stopped."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlp_select.errors import InputError, option
from mlp_select.files.atomic import check_folder, write_file
from mlp_select.tuning.campaign import Campaign
from mlp_select.tuning.timings_file import Changed, TimingsFile, open_timings

TIMINGS, PROGRESS, REPORT = "timings.csv", "progress.json", "report.html"
SELECTORS, LIBRARY = "selectors", "library"


class Progress:
    """What the timings cannot tell: how much of the budget has gone, and on which library."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._state: dict[str, Any] = {"library": None, "seconds": {}, "finished": {}}
        if path.exists():
            try:
                stored = json.loads(path.read_text())
                self._state["library"] = stored["library"]
                self._state["seconds"] = {x: float(y) for x, y in stored["seconds"].items()}
                self._state["finished"] = dict(stored["finished"])
            except (ValueError, LookupError, TypeError, AttributeError):
                raise InputError(f"{path}: damaged; remove it, which loses no timing") from None

    def _save(self) -> None:
        write_file(self._path, json.dumps(self._state, indent=2).encode(), force=True)

    @staticmethod
    def _key(campaign: Campaign) -> str:
        """Other sizes or kernels are another task, with a budget of its own."""
        sizes = sorted(campaign.sizes[: campaign.called].tolist())
        digest = hashlib.sha256(repr((sizes, [x.name for x in campaign.kernels])).encode())
        return f"{campaign.problem.key}_{digest.hexdigest()[:8]}"

    def on_library(self, fingerprint: str, timings: TimingsFile) -> None:
        if len(timings) and self._state["library"] not in (None, fingerprint):
            raise Changed("the library's files have changed since the timings so far were taken")
        self._state["library"] = fingerprint
        self._save()

    def seconds(self, campaign: Campaign) -> float:
        return self._state["seconds"].get(self._key(campaign), 0.0)

    def is_finished(self, campaign: Campaign, limits: list[float]) -> bool:
        """Whether the campaign has come to its end under these same limits."""
        return self._state["finished"].get(self._key(campaign)) == limits

    def record(
        self, campaign: Campaign, seconds: float, finished: list[float] | None = None
    ) -> None:
        self._state["seconds"][self._key(campaign)] = round(seconds, 2)
        self._state["finished"][self._key(campaign)] = finished
        self._save()


@contextmanager
def opened(folder: Path, *, restart: bool) -> Iterator[tuple[TimingsFile, Progress]]:
    """`restart` sets the earlier timings aside under another name."""
    check_folder(folder)
    if not (folder / TIMINGS).exists():
        if taken := [x for x in (REPORT, SELECTORS, LIBRARY, PROGRESS) if (folder / x).exists()]:
            raise InputError(
                f"{folder}: has {taken[0]} but no {TIMINGS}, so tune did not write it; "
                "name another folder"
            )
    elif restart:
        with open_timings(folder / TIMINGS):  # so that no other run has it
            names = (folder / f"timings-{number}.csv" for number in itertools.count(1))
            (folder / PROGRESS).unlink(missing_ok=True)
            (folder / TIMINGS).rename(next(name for name in names if not name.exists()))
    try:
        with open_timings(folder / TIMINGS) as timings:
            if not len(timings):
                (folder / PROGRESS).unlink(missing_ok=True)
            yield timings, Progress(folder / PROGRESS)
    except Changed as error:
        raise InputError(
            f"{folder}: {error}. Name another folder, or pass {option('restart', True)} to set "
            "those timings aside and start again"
        ) from None
