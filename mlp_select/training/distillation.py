"""The sizes that the network trains on, each with an efficiency for every kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlp_select.gemm.kernels import Kernel, match
from mlp_select.gemm.predicates import can_run_table
from mlp_select.inference.selector import Selector
from mlp_select.surrogate import sampling
from mlp_select.surrogate.targets import Targets
from mlp_select.surrogate.teacher import Teacher
from mlp_select.training.config import Config

# Chosen on the A100 and the simulated tables, with checks on the others.
_LEAST_MEASURED_SHARE = 0.1  # of the draws
_ANYWHERE_SHARE = 0.04  # of the samples, so that picks stay sane far from the measurements
_REALIGNED_SHARE = 0.06  # and so that a table of round sizes also serves the odd ones between them
_GUESS_DISCOUNT = 0.97  # at a measured size, a guess beats a timing only by more than the noise
_NOISE_DISCOUNT = 0.95  # how much less a measured size counts if the table is all noise
# These were set by judgement.
_WORKSPACE_SHARE = 0.1  # of the samples. The runtime checks no workspace, so the network must
_REHEARSAL_SHARE = 0.3  # of the draws in fine-tuning
_REHEARSAL_OCTAVES = 1.5  # this far from new measurements, the old network is still the teacher
_LEAST_REHEARSED = 1000


class TrainingSet(NamedTuple):
    sizes: np.ndarray
    efficiency: np.ndarray  # [rows, kernels]
    weights: np.ndarray  # [rows]: how often each is drawn

    def take(self, rows: np.ndarray) -> "TrainingSet":
        return TrainingSet(*(values[rows] for values in self))

    def join(self, other: "TrainingSet") -> "TrainingSet":
        return TrainingSet(*map(np.concatenate, zip(self, other, strict=True)))


def measured(targets: Targets) -> TrainingSet:
    """The measurements alone. A kernel that was not tried counts as slow."""
    return TrainingSet(targets.sizes, targets.efficiency, targets.weights)


def _samples(
    teacher: Teacher, columns: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """A dimension that never varies in the data stays as it is, unless a size rule can see it."""
    targets = teacher.targets
    sizes = sampling.near(targets.sizes, targets.weights, count, rng)
    restricted = not all(teacher.kernels[i].rule.is_general for i in columns)
    varying = (np.ptp(targets.sizes, axis=0) > 0) | restricted
    far = int(count * _ANYWHERE_SHARE)
    sizes[:far] = sampling.anywhere(sizes[:far], varying, rng)
    odd = slice(far, far + int(count * _REALIGNED_SHARE))
    sizes[odd] = sampling.realigned(sizes[odd], targets.sizes, rng)
    if limits := sorted({teacher.kernels[i].rule.max_outputs for i in columns} - {0}):
        edge = slice(odd.stop, odd.stop + int(count * _WORKSPACE_SHARE))
        like = sampling.anywhere(sizes[edge], varying, rng)
        sizes[edge] = sampling.around_limits(like, limits, rng)
    return sizes


def distilled(
    teacher: Teacher, columns: np.ndarray, samples: int, rng: np.random.Generator
) -> TrainingSet:
    """The measurements, with the teacher filling their gaps, and `samples` sizes that it labels."""
    targets = teacher.targets.of_kernels(columns)
    rows = len(targets.sizes)
    drawn = np.concatenate([targets.sizes, _samples(teacher, columns, samples, rng)])
    first, inverse = sampling.distinct(drawn)
    sizes, own, untried = drawn[first], inverse[:rows], targets.untried
    asked = first >= rows
    asked[own[untried.any(axis=1)]] = True
    efficiency = np.zeros((len(sizes), len(columns)), np.float32)
    if asked.any():
        efficiency[asked] = teacher.label(sizes[asked], columns)
    efficiency[own] = np.where(untried, _GUESS_DISCOUNT * efficiency[own], targets.efficiency)
    # A sample can be a measured size. The noisier the table, the less that should count, or the
    # network learns the noise by heart and applies it to the sizes in between.
    noise = _NOISE_DISCOUNT * teacher.blend.overall
    each_sample = np.where(first[inverse[rows:]] < rows, 1 - noise, 1)
    share = max(_LEAST_MEASURED_SHARE * (1 - noise), rows / len(drawn))
    each_sample *= (1 - share) / each_sample.sum()
    weights = np.bincount(inverse, np.concatenate([share * targets.weights, each_sample]))
    return TrainingSet(sizes, efficiency, weights)


def with_rehearsal(
    fresh: TrainingSet,
    measured_sizes: np.ndarray,
    kernels: Sequence[Kernel],
    old: Selector,
    config: Config,
    rng: np.random.Generator,
) -> TrainingSet:
    """With the old network's own ranking, at sizes about which new measurements say nothing."""
    count = max(int(config.samples * _REHEARSAL_SHARE), _LEAST_REHEARSED)
    if len(seen := old.provenance.sizes):
        sizes = sampling.near(seen, np.ones(len(seen)), count, rng)
    else:
        sizes = sampling.anywhere(rng.choice(measured_sizes, count), np.ones(4, bool), rng)
    sizes = sizes[sampling.distance(sizes, measured_sizes) > _REHEARSAL_OCTAVES]
    positions = match(kernels, old.solutions)
    runs = can_run_table([kernel.rule for kernel in kernels], sizes) & (positions >= 0)
    logits = np.where(runs, np.asarray(old.logits(sizes))[:, positions], -1e9)
    efficiency = 1 + config.temperature * (logits - logits.max(axis=1, keepdims=True))
    weights = np.full(len(sizes), _REHEARSAL_SHARE / (1 - _REHEARSAL_SHARE) / count)
    rehearsal = TrainingSet(sizes, (efficiency.clip(min=0) * runs).astype(np.float32), weights)
    near = sampling.distance(fresh.sizes, measured_sizes) <= _REHEARSAL_OCTAVES
    return fresh.take(near).join(rehearsal)
