"""Carry what another GPU or build has measured over to the teacher of this one.

The prior gets a teacher of its own. That teacher's predictions become one more input of the new
kernel model and one more part of the blend, so the new timings decide how much of them to use.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlp_select.data.benchmarks import Benchmarks
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.space import Space
from mlp_select.surrogate import sampling
from mlp_select.surrogate.absence import with_inapplicable
from mlp_select.surrogate.fit_teacher import fit_teacher
from mlp_select.surrogate.pair_inputs import HOPELESS
from mlp_select.surrogate.prior import aligned, is_borne_out
from mlp_select.surrogate.targets import Targets, targets_for
from mlp_select.surrogate.teacher import Teacher
from mlp_select.surrogate.wave_shift import shifted

log = logging.getLogger(__name__)

_MOST_KERNELS = 128  # Only the prior's best kernels are modelled, because each costs time.


class PriorTeacher(NamedTuple):
    """A teacher that was fitted to a prior, for some of the kernels here."""

    teacher: Teacher
    positions: np.ndarray  # The column in `teacher` of each kernel here, or -1.
    sizes: np.ndarray  # The prior's problems that are valid in the space here.
    cu_count: int | None = None  # The number of compute units here, if the prior has revealed it.

    def shifted_to(self, targets: Targets, rng: np.random.Generator) -> "PriorTeacher":
        """Return this teacher with its waves moved to where the timings here have them."""
        teacher, cu_count = shifted(self.teacher, self.positions, targets, rng)
        return self._replace(teacher=teacher, cu_count=cu_count)

    def slowdown(self, sizes: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the log of each pair's time over the best time. This is a `Slowdown`.

        A kernel that the prior does not know gets the value of a typical one.
        """
        first, inverse = sampling.distinct(sizes)
        expected = self.teacher.label(sizes[first], np.arange(len(self.teacher.kernels)))
        expected /= expected.max(axis=1, keepdims=True).clip(min=1e-9)
        logs = np.minimum(-np.log(expected.clip(min=1e-9)), HOPELESS)
        with_typical = np.column_stack([logs, logs.mean(axis=1)])
        return with_typical[inverse[:, None], self.positions[columns]]


def fit_prior(
    prior: Benchmarks,
    kernels: Sequence[Kernel],
    space: Space,
    trees: int,
    rng: np.random.Generator,
    here: Targets | None = None,
) -> PriorTeacher | None:
    """Fit a teacher to what `prior` says about `kernels`.

    Return None if it says nothing, or if the winners among the measurements `here` refute it.
    """
    table = aligned(prior, kernels, space)
    if not len(table.sizes):
        return None
    if here is not None and not is_borne_out(table, here.sizes, here.efficiency.argmax(axis=1)):
        log.warning("the prior is not used: it expects little of the kernels that win here")
        return None
    merit = (table.efficiency**4).sum(axis=0)
    columns = np.sort(np.argsort(-merit, kind="stable")[: min(_MOST_KERNELS, (merit > 0).sum())])
    teacher = fit_teacher(
        with_inapplicable(targets_for(table, columns), rng),
        [kernels[i] for i in columns],
        timed=table.kind == "timings",
        cu_count=prior.device.cu_count,
        trees=trees,
        rng=rng,
    )
    positions = np.full(len(kernels), -1)
    positions[columns] = np.arange(len(columns))
    return PriorTeacher(teacher, positions, table.sizes[space.is_valid(table.sizes)])
