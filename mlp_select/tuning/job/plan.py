"""What a run of `tune` would do. A dry run works it out without starting a program."""

from collections.abc import Sequence
from typing import Any

from mlp_select.tuning.backends.backend import Backend
from mlp_select.tuning.candidates import Calls, candidates_for
from mlp_select.tuning.job.budget import Pace, budget_shares, checked_counts, covered_sizes
from mlp_select.tuning.job.options import TuneOptions
from mlp_select.tuning.job.tasks import completed, named_by


def plan(types: Sequence[Calls], backend: Backend, options: TuneOptions) -> dict[str, Any]:
    """Return the plan as plain data. Its times are guesses, which a run replaces by timings."""
    setup, pace = backend.setup(), Pace()
    types, skipped = completed(named_by(backend, [x for x in types if x.counted]), backend)
    covered = covered_sizes(types, pace.affordable(options.budget, len(types)))
    work = [float(calls.work.sum()) for calls in types]
    shares = budget_shares(work, options.budget)
    seconds = pace.search_seconds(options.budget, checked_counts(types, covered, shares))

    def entry(calls: Calls, checked: Sequence[Any] = (), share: float = 0) -> dict[str, Any]:
        candidates = candidates_for(calls, options.vary, options.config.seed, space=options.space)
        own = sum(calls.by_size[size].work for size in checked) / calls.work.sum()
        return {
            "problem_type": calls.problem.type_label,
            "sizes": len(calls.sizes),
            "calls": round(sum(x.calls for x in calls.by_size.values())),
            "guessed_share": 0.0,
            "checked_sizes": len(checked),
            "checked_share": float(own),
            "varies": candidates.dimension,
            "sizes_around": (len(candidates.sizes) - candidates.called) * bool(share),
            "unseen_sizes": len(
                candidates.unseen[: pace.unseen(options.budget, len(types)) if share else 0]
            ),
            "kernels": None,
            "seconds": share * seconds,
            "reason": None,
        }

    problems: list[dict[str, Any]] = [
        entry(calls, sizes if share else (), share)
        | {
            "guessed_share": own / sum(work),
            "kernels": len(backend.kernels(calls.problem)[1]) or None,
        }
        for calls, sizes, own, share in zip(types, covered, work, shares.tolist(), strict=True)
    ]
    problems += [
        entry(calls) | {"reason": f"{calls.problem.type_label}: {why}"} for calls, why in skipped
    ]
    checked = {
        "sizes": sum(x["checked_sizes"] for x in problems),
        "share": min(sum(x["checked_share"] * x["guessed_share"] for x in problems), 1.0),
    }
    sizes = sum(x["sizes"] for x in problems)
    return {
        "program": setup.program,
        "library": setup.library,
        "budget": options.budget,
        "settings": dict(backend.settings),
        "missing": list(setup.missing),
        "coverage": {
            "sizes": sizes,
            "searched": checked,
            "checked": checked,
            "left_alone": {"sizes": sizes - checked["sizes"], "share": 1 - checked["share"]},
        },
        "problems": problems,
    }
