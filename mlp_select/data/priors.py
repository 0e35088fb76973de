"""Choosing a prior: the timings or winners of another GPU or build, for the same problem type."""

from collections.abc import Sequence
from dataclasses import replace

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.gemm.device import Device
from mlp_select.gemm.problem import Problem


def _type_alone(problem: Problem) -> Problem:
    return replace(problem, device=Device(), build="", unit="")


def prior_for(priors: Sequence[Benchmarks], problem: Problem) -> Benchmarks | None:
    """Return the prior that suits `problem` best, or None if all are of other problem types.

    The same epilogue counts first, then the same architecture and model, then the number of sizes.
    """
    own = _type_alone(replace(problem, epilogue=""))
    fitting = [x for x in priors if own.is_compatible(_type_alone(x.problem))]

    def fitness(prior: Benchmarks) -> tuple[int, ...]:
        other = prior.problem
        is_same_type = _type_alone(problem).is_compatible(_type_alone(other))
        return (
            is_same_type,
            other.gpu == problem.gpu,
            other.model == problem.model,
            len(prior.sizes),
        )

    return max(fitting, key=fitness, default=None)
