"""Keeping a selector to the kernels that may be deployed.

Those have given a right result, if the backend can check one. None of them has given a wrong one or
brought the program down, for any problem type.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from mlp_select.data.benchmarks import UNTRIED
from mlp_select.data.packing import pack_timings, unpack_timings
from mlp_select.model.network import Layer
from mlp_select.problems.kernel import KernelKey
from mlp_select.tuning.campaign import as_size
from mlp_select.tuning.job.fitting import FittedType
from mlp_select.tuning.job.tasks import TypeTask
from mlp_select.tuning.verify import unsound, verified

_AS_FAST = 0.99  # A kernel with this share of the stock pick's speed may take its place.


def sound_kernels(task: TypeTask) -> set[KernelKey]:
    """Return the kernels that a task's selector may pick, by all timings so far."""
    file, timer = task.file, task.timer
    passed = verified(task.campaign.timings) if timer.verifies else {x.key for x in timer.kernels}
    return passed - unsound([x for problem in file.problems for x in file.of(problem)]).keys()


def restricted(fitted: FittedType, kept: Collection[KernelKey]) -> FittedType:
    """Return the type with only these kernels in its selector, or with none if none is left.

    The others also leave the selector's timings, from which `deploy` and the exports take picks.
    """
    if (selector := fitted.selector) is None:
        return fitted
    if not (columns := [i for i, kernel in enumerate(selector.solutions) if kernel.key in kept]):
        return fitted._replace(selector=None)
    network, provenance, losers = selector.network, selector.provenance, set()
    if timings := unpack_timings(provenance.packed_timings, selector.space):
        whole = timings.benchmarks
        is_kept = np.array([kernel.key in kept for kernel in whole.solutions])
        part = replace(whole, speed=np.where(is_kept, whole.speed, UNTRIED))
        stock = 0 if whole.baseline is None else np.nan_to_num(whole.baseline)
        losers = set(map(as_size, whole.sizes[part.best < _AS_FAST * stock]))
        provenance = replace(provenance, packed_timings=pack_timings(part.take(part.best > 0)))
    dense = Layer(*(np.asarray(x)[..., columns] for x in network.dense))
    kernels = tuple(selector.solutions[i] for i in columns)
    network = network._replace(dense=dense)
    selector = replace(
        selector, network=network, solutions=kernels, table=(), provenance=provenance
    )
    return fitted._replace(selector=selector, keep_stock=losers)
