"""The result of an evaluation: each picker's outcomes on the same sizes, and their scores."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mlp_select.data.benchmarks import Benchmarks, Rows
from mlp_select.evaluation.outcomes import Outcomes
from mlp_select.evaluation.scores import Score, score, share_past_clamp

SELECTOR, PLAIN, LIBRARY_DEFAULT = "selector", "without_ranges", "library_default"
TITLES = {
    SELECTOR: "this selector",
    PLAIN: "without size ranges",
    "best_single": "best single kernel",
    "nearest": "nearest neighbour",
    "gridbased": "GridBased rule",
    LIBRARY_DEFAULT: "library's own pick",
}


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """How good a selector's picks are on some sizes, beside those of the baselines.

    `scores` has a `Score` for "selector" and for each baseline. If the selector has size ranges,
    "selector" uses them, as `pick` and `deploy` do, and "without_ranges" is the plain network that
    `library.yaml` and a logic file hold.

    Attributes:
        benchmarks: The sizes that were scored, with their timings.
        outcomes: Each picker's kernel, speed and efficiency at each size.
        trained_on: For each size, whether the selector saw it in training.
        method: How the sizes were kept from training, in words.
    """

    benchmarks: Benchmarks
    outcomes: Mapping[str, Outcomes]
    trained_on: np.ndarray
    method: str

    def _scores(self, weights: np.ndarray) -> dict[str, Score]:
        scores = {}
        for name, picks in self.outcomes.items():
            own = weights * (picks.speed > 0) if name == LIBRARY_DEFAULT else weights
            if own.any():
                scores[name] = score(self.benchmarks, picks, own)
        return scores

    @cached_property
    def scores(self) -> dict[str, Score]:
        """The scores with every size counted once."""
        return self._scores(np.ones(len(self.trained_on)))

    @cached_property
    def scores_by_calls(self) -> dict[str, Score]:
        """The scores weighted by a workload's calls. They are empty without a workload."""
        return {} if self.benchmarks.calls is None else self._scores(self.benchmarks.calls)

    @cached_property
    def unseen_scores(self) -> dict[str, Score]:
        """The scores on the sizes that training did not see, if it saw some but not all."""
        return self._scores(1.0 * ~self.trained_on) if self.trained_on.any() else {}

    @property
    def efficiency(self) -> np.ndarray:
        """The selector's efficiency at each of `benchmarks.sizes`."""
        return self.outcomes[SELECTOR].efficiency

    def lead_over(self, baseline: str, rows: Rows = slice(None)) -> tuple[float, float]:
        """Return the selector's lead in mean efficiency, and its paired standard error."""
        lead = (self.efficiency - self.outcomes[baseline].efficiency)[rows]
        return float(lead.mean()), float(lead.std() / max(len(lead) - 1, 1) ** 0.5)

    def worst_sizes(self, count: int) -> list[dict[str, Any]]:
        """Return the sizes that lose the most, each with the picked and the best kernel."""
        rows = np.argsort(self.efficiency, kind="stable")[:count]
        worst, picks = self.benchmarks.take(rows), self.outcomes[SELECTOR]
        timed = worst.kind == "timings"
        return [
            {
                "size": list(worst.space.decode(self.benchmarks.sizes[row])),
                "efficiency": float(picks.efficiency[row]) if timed else None,
                "status": str(status),
                "picked": picks.kernel[row],
                "best": worst.kernels[best],
                "trained_on": bool(self.trained_on[row]),
            }
            for row, status, best in zip(rows, picks.status[rows], worst.winners, strict=True)
            if picks.efficiency[row] < 1
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return the figures as plain data, ready for JSON or YAML."""

        def plain(score: Score) -> dict[str, Any]:
            figures = asdict(score)
            figures["top_k"] = {str(k): value for k, value in score.top_k.items()}
            figures["intervals"] = {name: list(ends) for name, ends in score.intervals.items()}
            return figures

        tables = ("scores", "scores_by_calls", "unseen_scores")
        return {
            "method": self.method,
            "data": self.benchmarks.kind,
            "simulated": self.benchmarks.simulated,
            "sizes": len(self.trained_on),
            "trained_on": int(self.trained_on.sum()),
            "past_clamp": share_past_clamp(self.benchmarks.sizes, self.benchmarks.space),
            "dimensions": list(self.benchmarks.space.names),
            **{x: {name: plain(y) for name, y in getattr(self, x).items()} for x in tables},
        }

    def __repr__(self) -> str:
        return f"Evaluation({len(self.trained_on)} sizes, {self.method})"
