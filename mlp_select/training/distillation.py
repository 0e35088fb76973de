"""The sizes that the network trains on, each with an efficiency for every kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlp_select.gemm.kernels import Kernel, match
from mlp_select.gemm.predicates import can_run_table
from mlp_select.inference.selector import Selector
from mlp_select.training import sampling, teacher
from mlp_select.training.config import Config
from mlp_select.training.targets import Targets

_LEAST_MEASURED_SHARE = 0.1  # of the draws
_ANYWHERE_SHARE = 0.04  # of the samples, so that picks stay sane far from the measurements
_REHEARSAL_SHARE = 0.3  # of the draws in fine-tuning
_REHEARSAL_OCTAVES = 1.5  # this far from new measurements, the old network is still the teacher


class Labelled(NamedTuple):
    sizes: np.ndarray
    efficiency: np.ndarray  # [rows, kernels]
    weights: np.ndarray


def _joined(*parts: Labelled) -> Labelled:
    return Labelled(*map(np.concatenate, zip(*parts, strict=True)))


def _samples(
    targets: Targets, restricted: bool, count: int, rng: np.random.Generator
) -> np.ndarray:
    """A dimension that never varies in the data stays as it is, unless a size rule can see it."""
    sizes = sampling.near(targets.sizes, targets.weights, count, rng)
    varying = (np.ptp(targets.sizes, axis=0) > 0) | restricted
    far = int(count * _ANYWHERE_SHARE)
    sizes[:far] = sampling.anywhere(sizes[:far], varying, rng)
    return sizes


def _distilled(
    targets: Targets, restricted: bool, config: Config, rng: np.random.Generator
) -> Labelled:
    """The measurements, with the teacher filling their gaps and labelling the samples."""
    rows = len(targets.sizes)
    drawn = np.concatenate([targets.sizes, _samples(targets, restricted, config.samples, rng)])
    sizes, first, inverse = np.unique(drawn, axis=0, return_index=True, return_inverse=True)
    untried, asked = targets.untried, first >= rows
    asked[inverse[:rows][untried.any(axis=1)]] = True
    efficiency = np.zeros((len(sizes), targets.efficiency.shape[1]), np.float32)
    efficiency[asked], shrinkage = teacher.label(targets, sizes[asked], config.trees, rng)
    # A sample can be a measured size. The noisier the table, the less that should count, or the
    # network learns the noise by heart and applies it to the sizes in between.
    each_sample = np.where(first[inverse[rows:]] < rows, 1 - 0.95 * shrinkage, 1)
    share = max(_LEAST_MEASURED_SHARE, rows / len(drawn))
    each_sample *= (1 - share) / each_sample.sum()
    weights = np.bincount(inverse, np.concatenate([share * targets.weights, each_sample]))
    # At a measured size, a guess must not beat a timing.
    guessed = 0.9 * efficiency[inverse[:rows]] * targets.efficiency.max(axis=1, keepdims=True)
    efficiency[inverse[:rows]] = np.where(untried, guessed, targets.efficiency)
    return Labelled(sizes, efficiency, weights)


def _rehearsal(
    old: Selector,
    kernels: Sequence[Kernel],
    measured: np.ndarray,
    config: Config,
    rng: np.random.Generator,
) -> Labelled:
    """The old network's own ranking, at sizes about which the new measurements say nothing."""
    count, seen = max(config.samples // 3, 1000), old.provenance.sizes
    if len(seen):
        sizes = sampling.near(seen, np.ones(len(seen)), count, rng)
    else:
        sizes = sampling.anywhere(rng.choice(measured, count), np.ones(4, bool), rng)
    sizes = sizes[sampling.distance(sizes, measured) > _REHEARSAL_OCTAVES]
    positions = match(kernels, old.solutions)
    logits = np.asarray(old.logits(sizes))[:, positions]
    logits = np.where(
        can_run_table([x.rule for x in kernels], sizes) & (positions >= 0), logits, -1e9
    )
    efficiency = 1 + config.temperature * (logits - logits.max(axis=1, keepdims=True))
    weights = np.full(len(sizes), _REHEARSAL_SHARE / (1 - _REHEARSAL_SHARE) / count)
    return Labelled(sizes, efficiency.clip(min=0).astype(np.float32), weights)


def labelled_sizes(
    targets: Targets,
    kernels: Sequence[Kernel],
    config: Config,
    old: Selector | None,
    rng: np.random.Generator,
) -> Labelled:
    """A kernel has efficiency 0 wherever its rule or the workspace limit rejects the size."""
    labelled = Labelled(targets.sizes, targets.efficiency, targets.weights)
    if config.samples and len(kernels) > 1:
        restricted = not all(kernel.rule.is_general for kernel in kernels)
        labelled = _distilled(targets, restricted, config, rng)
    if old is not None:
        rehearsal = _rehearsal(old, kernels, targets.sizes, config, rng)
        stale = sampling.distance(labelled.sizes, targets.sizes) > _REHEARSAL_OCTAVES
        labelled = _joined(Labelled(*(values[~stale] for values in labelled)), rehearsal)
    allowed = can_run_table([kernel.rule for kernel in kernels], labelled.sizes)
    return labelled._replace(efficiency=labelled.efficiency * allowed)
