"""What `mlp-select tune` has measured, as values and as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from mlp_select.data.timings.timing import Timing
from mlp_select.gemm.device import Device
from mlp_select.gemm.problem import Problem
from mlp_select.tuning.check import Compared, Side
from mlp_select.tuning.job.folder import REPORT, TIMINGS
from mlp_select.workflows.deploy import Deployment


def _side(side: Side | None) -> dict[str, Any] | None:
    if side is None:
        return None
    return {
        "us": side.seconds and side.seconds * 1e6,
        "kernel": side.kernel and side.kernel.name,
        "index": side.kernel and side.kernel.index,
    }


def _summary(rows: Sequence[Compared]) -> dict[str, Any] | None:
    """A workload's sizes add up by their calls. Unseen sizes have none, and count alike."""
    timed = [(x.calls, x.before.seconds, x.after.seconds) for x in rows if x.speedup]
    both = [(calls, before, after) for calls, before, after in timed if before and after]
    if not both:
        return None
    speedups = [before / after for _, before, after in both]
    total_before, total_after = (1e6 * sum((x[0] or 1) * x[i] for x in both) for i in (1, 2))
    return {
        "sizes": len(both),
        "before_us": total_before,
        "after_us": total_after,
        "speedup": total_before / total_after if rows[0].calls else geometric_mean(speedups),
        "worst": min(speedups),
    }


@dataclass(frozen=True)
class Outcome:
    """What became of one problem type."""

    problem: Problem
    reason: str | None = None  # why it keeps the stock picks
    selector: Path | None = None
    network: bool = False  # whether sizes that were not timed get the network's pick
    timings: int = 0
    left_out: tuple[Timing, ...] = ()  # the fault of each kernel that was left out
    rows: tuple[Compared, ...] = ()

    @property
    def timed(self) -> list[Compared]:
        return [row for row in self.rows if row.calls]

    @property
    def unseen(self) -> list[Compared]:
        """They stand for all other sizes, which cannot be handed back one by one.

        So as long as the network is in use, they count as it first picked for them.
        """
        rows = [row for row in self.rows if not row.calls]
        return [x._replace(after=x.handed_back or x.after) for x in rows] if self.network else rows

    def to_dict(self) -> dict[str, Any]:
        return {
            "problem_type": self.problem.type_label,
            "tuned": self.reason is None,
            "reason": self.reason,
            "selector": self.selector and str(self.selector),
            "network": self.network,
            "timings": self.timings,
            "left_out": [
                {"kernel": x.kernel.name, "index": x.kernel.index, "why": x.status, "size": x.size}
                for x in self.left_out
                if x.kernel
            ],
            "timed": _summary(self.timed),
            "unseen": _summary(self.unseen),
            "handed_back": sum(row.handed_back is not None for row in self.rows),
            "sizes": [
                {
                    "size": row.size,
                    "unseen": not row.calls,
                    "calls": int(row.calls),
                    "before": _side(row.before),
                    "after": _side(row.after),
                    "speedup": row.speedup,
                    "handed_back": _side(row.handed_back),
                }
                for row in self.rows
            ],
        }


@dataclass(frozen=True)
class Tuning:
    folder: Path
    device: Device
    baseline: str  # what "before" is
    outcomes: tuple[Outcome, ...]
    deployment: Deployment | None
    seconds: float

    def to_dict(self) -> dict[str, Any]:
        return {
            "folder": str(self.folder),
            "timings_file": str(self.folder / TIMINGS),
            "report": str(self.folder / REPORT),
            "libpath": self.deployment and str(self.deployment.libpath),
            "line": self.deployment and self.deployment.line,
            "gpu": self.device.label,
            "build": self.device.revision or None,
            "baseline": self.baseline,
            "seconds": round(self.seconds, 1),
            "timed": _summary([row for x in self.outcomes for row in x.timed]),
            "unseen": _summary([row for x in self.outcomes for row in x.unseen]),
            "problems": [outcome.to_dict() for outcome in self.outcomes],
        }
