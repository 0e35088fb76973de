"""The result of `deploy`."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlp_select.exporters.deploy.gain import Gain
from mlp_select.gemm.problem import Problem
from mlp_select.tensile.stock.folder import LIBPATH


@dataclass(frozen=True)
class SelectorResult:
    """What became of one selector."""

    selector: str
    problem: Problem
    reason: str | None = None  # why it was skipped
    shard: str | None = None
    exact_entries: int = 0
    kernels: int = 0  # of its network
    network_rows: int = 0
    gain: Gain = field(default_factory=Gain)
    notes: tuple[str, ...] = ()

    @property
    def deployed(self) -> bool:
        return self.reason is None

    def to_dict(self) -> dict[str, Any]:
        return {
            "selector": self.selector,
            "problem_type": self.problem.type_label,
            "gpu": self.problem.gpu_label,
            "deployed": self.deployed,
            "reason": self.reason,
            "shard": self.shard,
            "exact_entries": self.exact_entries,
            "kernels": self.kernels,
            "network_rows": self.network_rows,
            **self.gain._asdict(),
            "notes": list(self.notes),
        }


@dataclass(frozen=True)
class Deployment:
    """The result of `deploy`: the folder, the `line` that switches it on, and its `entries`.

    There is an entry for each selector. It says whether that was `deployed`, or else the `reason`;
    `to_dict()` adds the expected change against the stock picks.
    """

    libpath: Path
    library: Path  # the install that it was made from
    workspace: int
    entries: tuple[SelectorResult, ...]

    @property
    def line(self) -> str:
        return f"export {LIBPATH}={shlex.quote(str(self.libpath))}"

    def to_dict(self) -> dict[str, Any]:
        return {
            "libpath": str(self.libpath),
            "line": self.line,
            "library": str(self.library),
            "workspace": self.workspace,
            "entries": [entry.to_dict() for entry in self.entries],
        }
