"""What `tune` or `check` has measured, as values and as plain data."""

import datetime
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import geometric_mean
from typing import Any, Literal

import numpy as np

from mlp_select.data.timings import TIMINGS, Timing
from mlp_select.errors import option
from mlp_select.exporters.deploy.job import Deployment
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Device
from mlp_select.problems.sizes import DIMENSIONS
from mlp_select.problems.space import Space
from mlp_select.tuning.candidates import CalledSize, Calls, Row
from mlp_select.tuning.job.options import Subject
from mlp_select.tuning.job.report import HALF_SPEED, LEAST_GAIN
from mlp_select.tuning.paired import Compared, Side, total
from mlp_select.workloads.workload import guessed_seconds

_MICRO = 1e6


@dataclass(frozen=True)
class TunedType:
    """What became of one problem type."""

    calls: Calls
    reason: str | None = None  # This says why it keeps the stock picks.
    is_supported: bool = True  # Whether the backend can time it. If not, its time is a guess.
    selector: Path | None = None
    network: bool = False  # Whether sizes that were not timed get the network's pick.
    dimension: str | None = None  # This one is the token count.
    timings: int = 0
    searched: Collection[Row] = ()
    left_out: Sequence[Timing] = ()  # These are the faults of the kernels that were left out.
    crashes: Sequence[Timing] = ()  # There is one for each time that the program crashed or hung.
    unverified: Sequence[Kernel] = ()  # These would be picked, but have no check of their result.
    rows: Sequence[Compared] = ()
    handed_back: Mapping[Row, Compared] = field(default_factory=dict)
    prior_used: bool | None = None  # Whether the timings bore a prior out. It is None without one.

    @cached_property
    def timed(self) -> list[Compared]:
        """The workload's sizes that could be compared."""
        return [row for row in self.rows if row.role == "workload" and row.speedup]

    @property
    def unseen(self) -> list[Compared]:
        """The unseen sizes, which stand for all other sizes.

        Those cannot be handed back one by one. So as long as the network is in use, an unseen size
        counts as it was before it was handed back.
        """
        rows = [row for row in self.rows if row.role == "unseen"]
        rows = [self.handed_back.get(row.size, row) for row in rows] if self.network else rows
        return [row for row in rows if row.speedup]

    @cached_property
    def work(self) -> dict[Row, float]:
        """The time of each size's calls before tuning. It is estimated where it was not timed."""
        calls = self.calls.with_seconds({row.size: row.seconds[0] or 0 for row in self.timed})
        # A call that fails with the stock library takes none of the workload's GEMM time.
        failing = {x.size for x in self.rows if x.before.is_given_up and not x.before.ran}
        return {size: x.work * (size not in failing) for size, x in calls.counted.items()}

    @property
    def left_alone(self) -> set[Row]:
        return self.work.keys() - {row.size for row in self.timed}

    @property
    def faulty_picks(self) -> list[Compared]:
        """The sizes whose new kernel has given a wrong result, or brought the program down."""
        faulty = {x.kernel.key for x in self.left_out if x.kernel}
        return [x for x in self.rows if x.changed and (x.after.has_fault or x.after.key in faulty)]


def with_untimed(
    timed: Sequence[TunedType], untimed: Sequence[tuple[Calls, str]]
) -> list[TunedType]:
    """Add the types that could not be timed, with their guessed times scaled to this GPU."""
    rows = [row for x in timed for row in x.timed]
    guesses = guessed_seconds(np.array([row.size for row in rows])) if untimed and rows else ()
    guessed = sum(row.calls * x for row, x in zip(rows, guesses, strict=False))
    factor = sum(row.calls * (row.seconds[0] or 0) for row in rows) / guessed if guessed else 1

    def scaled(calls: Calls) -> Calls:
        return calls.with_seconds({size: factor * x.seconds for size, x in calls.by_size.items()})

    return [*timed, *(TunedType(scaled(x), why, is_supported=False) for x, why in untimed)]


def _totals(types: Sequence[TunedType]) -> dict[str, Any]:
    """Return the figures for the workload, for the unseen sizes, and for how much they cover."""
    timed, unseen = ([row for x in types for row in getattr(x, y)] for y in ("timed", "unseen"))
    all_work = sum(sum(x.work.values()) for x in types)

    def part(sizes: Sequence[Collection[Row]]) -> dict[str, Any]:
        work = [x.work[size] for x, own in zip(types, sizes, strict=True) for size in own]
        return {"sizes": len(work), "share": round(sum(work) / (all_work or 1), 9)}

    coverage = {
        "sizes": sum(len(x.work) for x in types),
        "searched": part([x.work.keys() & x.searched for x in types]),
        "checked": part([[row.size for row in x.timed] for x in types]),
        "left_alone": part([x.left_alone for x in types]),
    }
    figures: dict[str, Any] = {"timed": None, "unseen": None, "coverage": coverage}
    left_alone = sum(x.work[size] for x in types for size in x.left_alone)
    guessed = sum(sum(x.work.values()) for x in types if not x.is_supported)
    if whole := total(timed, left_alone, min(guessed, left_alone)):
        figures["timed"] = {
            **_figures(timed, whole.before, whole.after),
            "speedup": whole.speedup,
            "interval": list(whole.interval),
        }
    if unseen:
        before, after = (sum(row.seconds[side] or 0 for row in unseen) for side in (0, 1))
        speedup = geometric_mean(row.speedup or 1 for row in unseen)
        figures["unseen"] = {**_figures(unseen, before, after), "speedup": speedup}
    return figures


def _steps(types: Sequence[TunedType]) -> list[dict[str, Any]]:
    """Return the GEMM time at each token count.

    That is the time of one step where a model's config tells the calls in a step, and otherwise
    that of all the workload's calls.
    """
    per_step = any(x.calls_per_step for own in types for x in own.calls.counted.values())
    times: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for result in (x for x in types if x.dimension and x.is_supported):
        speedups = {row.size: row.speedup or 1 for row in result.timed}
        for size, called in result.calls.counted.items():
            before = result.work[size] * (called.calls_per_step / called.calls if per_step else 1)
            tokens = size[DIMENSIONS.index("N" if called.layer else result.dimension or "N")]
            times[tokens] += before * _MICRO * np.array([1, 1 / speedups.get(size, 1)])
    return [
        {"tokens": tokens, "per_step": per_step, "before_us": before, "after_us": after}
        for tokens, (before, after) in sorted((x, y.tolist()) for x, y in times.items())
        if before
    ]


def _figures(rows: Sequence[Compared], before: float, after: float) -> dict[str, Any]:
    return {
        "sizes": len(rows),
        "before_us": before * _MICRO,
        "after_us": after * _MICRO,
        "worst": min(row.speedup or 1 for row in rows),
    }


def _kernel(kernel: Kernel | None) -> dict[str, Any]:
    return {"kernel": kernel and kernel.name, "index": kernel and kernel.index}


def _side(side: Side, seconds: float | None) -> dict[str, Any]:
    return {"us": seconds and seconds * _MICRO, **_kernel(side.kernel)}


def _row(row: Compared, result: TunedType, space: Space) -> dict[str, Any]:
    called, lost = (
        result.calls.by_size.get(row.size, CalledSize(0, 0)),
        result.handed_back.get(row.size),
    )
    return {
        "size": space.decode(row.size),
        "label": space.label(row.size),
        "unseen": row.role == "unseen",
        "calls": round(called.calls),
        "layer": called.layer or None,
        "calls_per_step": called.calls_per_step or None,
        "before": _side(row.before, row.seconds[0]),
        "after": _side(row.after, row.seconds[1]),
        "speedup": row.speedup,
        "interval": row.interval and list(row.interval),
        "handed_back": lost and {**_side(lost.after, lost.seconds[1]), "speedup": lost.speedup},
    }


def _fault(timing: Timing, space: Space) -> dict[str, Any]:
    place = {"size": space.decode(timing.size), "label": space.label(timing.size)}
    return {**_kernel(timing.kernel), "why": timing.status, **place}


def _problem(result: TunedType, space: Space) -> dict[str, Any]:
    return {
        "problem_type": result.calls.problem.type_label,
        "tuned": result.reason is None,
        "reason": result.reason,
        "selector": result.selector and str(result.selector),
        "network": result.network,
        "varies": result.dimension,
        "timings": result.timings,
        "prior_used": result.prior_used,
        "left_out": [_fault(x, space) for x in result.left_out],
        "crashes": [_fault(x, space) for x in result.crashes],
        "unverified": list(map(_kernel, result.unverified)),
        "faulty_picks": len(result.faulty_picks),
        **_totals([result]),
        "handed_back": len(result.handed_back),
        "sizes": [_row(x, result, space) for x in result.rows if x.role != "other"],
        "other_sizes": [_row(x, result, space) for x in result.rows if x.role == "other"],
    }


@dataclass(frozen=True)
class TunedWorkload:
    """The result of `tune_workload` and of `check_tuned`.

    `speedup`, `interval`, `passed` and `line` answer the usual questions. `to_dict()` has every
    figure, as `--json` prints it.
    """

    folder: Path
    device: Device
    space: Space
    baseline: str  # This says in words what "before" is.
    types: Sequence[TunedType]
    settings: Mapping[str, Any]
    notes: Sequence[str]
    seconds: float
    subject: Subject
    deployment: Deployment | None = None
    report: Path | None = None
    job: Literal["tune", "check"] = "tune"
    date: datetime.date = field(default_factory=datetime.date.today)

    @cached_property
    def _whole(self) -> dict[str, Any]:
        return _totals(self.types)

    @property
    def speedup(self) -> float | None:
        """How many times as fast the workload's calls run, or None if nothing was compared."""
        return self._whole["timed"] and self._whole["timed"]["speedup"]

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% confidence interval of `speedup`."""
        return self._whole["timed"] and tuple(self._whole["timed"]["interval"])

    @property
    def line(self) -> str | None:
        """The shell line that switches the new library on, or None if this run wrote none."""
        return None if self.deployment is None else self.deployment.line

    @property
    def failing(self) -> list[Row]:
        """The sizes that ran before tuning, and do not run after it."""
        return [x.size for own in self.types for x in own.rows if x.before.ran and not x.after.ran]

    def failures(self, min_speedup: float | None = None) -> list[str]:
        """Return why the result should not be used. There is no reason if it has passed.

        Without `min_speedup`, it is too slow if the timed sizes clearly lose as a whole, or if one
        clearly runs at less than half speed.
        """
        timed = [row for x in self.types for row in x.timed]
        counts = {
            "no longer run": len(self.failing),
            "get a kernel that is wrong or crashes": sum(len(x.faulty_picks) for x in self.types),
        }
        if min_speedup is None:
            highs = (row.interval[1] for row in timed if row.changed and row.interval)
            counts["run at less than half speed"] = sum(x < HALF_SPEED for x in highs)
        found = [f"{count:,} of the sizes {what}" for what, count in counts.items() if count]
        if self.speedup is None or (whole := total(timed)) is None:
            return [*found, "nothing could be compared"]
        if min_speedup is None and whole.interval[1] < 1 / LEAST_GAIN:
            found.append(f"the workload is slower than with {self.baseline}")
        if min_speedup is not None and self.speedup < min_speedup:
            found.append(f"the speed-up is below {option('min_speedup')} {min_speedup:g}")
        return found

    @property
    def passed(self) -> bool:
        """Whether there are no `failures`, which is when `mlp-select check` exits with 0."""
        return not self.failures()

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain data. docs/formats.md explains the keys."""
        rivals = (row.before.asked for x in self.types for row in x.rows)
        return {
            "job": self.job,
            **self.subject._asdict(),
            "date": self.date.isoformat(),
            "folder": str(self.folder),
            "timings_file": str(self.folder / TIMINGS),
            "report": self.report and str(self.report),
            "libpath": self.deployment and str(self.deployment.libpath),
            "line": self.line,
            "least_workspace": self.deployment and self.deployment.least_workspace,
            "gpu": self.device.label,
            "build": self.device.revision or None,
            "baseline": self.baseline,
            "baseline_kernel": _kernel(next(rivals, None))["kernel"],
            "settings": dict(self.settings),
            "notes": list(self.notes),
            "seconds": round(self.seconds, 1),
            **self._whole,
            "steps": _steps(self.types),
            "problems": [_problem(x, self.space) for x in self.types],
        }
