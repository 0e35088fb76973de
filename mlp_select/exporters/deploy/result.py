"""The result of `deploy`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlp_select.exporters.deploy.gain import Gain
from mlp_select.gemm.problem import Problem
from mlp_select.tensile.stock.folder import export_line


@dataclass(frozen=True)
class SelectorResult:
    """What `deploy` did with one selector.

    Attributes:
        selector: The selector's folder, or its position among those given.
        problem: Its problem type and GPU.
        reason: Why it was skipped, or None if it was deployed.
        shard: The shard that holds its network.
        exact_entries: How many sizes got a fixed kernel.
        kernels: How many kernels its network picks among.
        network_rows: How many rows of the shard hold the network.
        gain: The expected change against the stock picks.
        notes: What the user should know, such as kernels that were left out.
    """

    selector: str
    problem: Problem
    reason: str | None = None
    shard: str | None = None
    exact_entries: int = 0
    kernels: int = 0
    network_rows: int = 0
    gain: Gain = field(default_factory=Gain)
    notes: tuple[str, ...] = ()

    @property
    def deployed(self) -> bool:
        """Whether the selector is in the folder."""
        return self.reason is None

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain data, for JSON."""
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
    """The result of `deploy`.

    Attributes:
        libpath: The folder that was written.
        library: The folder of the install that it was made from.
        workspace: The bytes of workspace that the exact entries were chosen for.
        entries: For each selector, whether it was `deployed`, or else the `reason`, and its `gain`.
        least_workspace: The bytes of workspace that every caller must give.
    """

    libpath: Path
    library: Path
    workspace: int
    entries: tuple[SelectorResult, ...]
    least_workspace: int = 0

    @property
    def line(self) -> str:
        """The shell command that makes hipBLASLt load the folder."""
        return export_line(self.libpath)

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain data, for JSON."""
        return {
            "libpath": str(self.libpath),
            "line": self.line,
            "library": str(self.library),
            "workspace": self.workspace,
            "least_workspace": self.least_workspace,
            "entries": [entry.to_dict() for entry in self.entries],
        }
