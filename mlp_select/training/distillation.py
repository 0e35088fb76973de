"""The problems that the network trains on, each with an efficiency for every kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlp_select.model.pick import implied_efficiency
from mlp_select.model.selector import Selector
from mlp_select.problems import sampling
from mlp_select.problems.constraints import may_run
from mlp_select.problems.kernel import Kernel, match
from mlp_select.surrogate.targets import Targets
from mlp_select.surrogate.teacher import Teacher
from mlp_select.training.config import Config

# These were chosen on the A100 and the simulated tables, with checks on the others.
_LEAST_MEASURED_SHARE = 0.1  # Share of the draws that are measured problems.
_ANYWHERE_SHARE = 0.04  # Share of samples far from the measurements, so picks stay sane there.
_REALIGNED_SHARE = 0.06  # Share of samples with odd sizes, which a table of round ones lacks.
_BETWEEN_SHARE = 0.3  # Share of samples between measured problems, with named dimensions.
_GUESS_DISCOUNT = 0.97  # On a measured problem, a guess must beat a timing by more than the noise.
_NOISE_DISCOUNT = 0.95  # A measured problem counts this much less if the table is all noise.

# These were set by judgement.
_FAR_OCTAVES = 3  # In a space without a clamp, the far samples move by up to this much.
_WORKSPACE_SHARE = 0.1  # Share of samples around a workspace limit, which the runtime ignores.
_LESS_ALIGNED_SHARE = 0.2  # Share of samples that teach what to pick if the best is not valid.
_PRIOR_SHARE = 0.5  # The most samples that lie around the problems of a trusted prior.
_REHEARSAL_SHARE = 0.3  # Share of the draws in fine-tuning that the old network labels.
_REHEARSAL_OCTAVES = 1.5  # The old network labels problems this far from all new measurements.
_LEAST_REHEARSED = 1000


class TrainingSet(NamedTuple):
    """Problems with a label for each kernel."""

    sizes: np.ndarray
    efficiency: np.ndarray  # [rows, kernels]
    weights: np.ndarray  # [rows]: how often each problem is drawn.

    def take(self, rows: np.ndarray) -> "TrainingSet":
        """Return some of the rows."""
        return TrainingSet(*(values[rows] for values in self))

    def join(self, other: "TrainingSet") -> "TrainingSet":
        """Return these rows followed by those of `other`."""
        return TrainingSet(*map(np.concatenate, zip(self, other, strict=True)))


def measured(targets: Targets) -> TrainingSet:
    """Return the measurements alone, in which a kernel that was not tried counts as slow."""
    return TrainingSet(targets.sizes, targets.efficiency, targets.weights)


def _samples(
    teacher: Teacher,
    columns: np.ndarray,
    count: int,
    prior_sizes: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Invent problems. A dimension that never varies stays as it is, unless a rule can see it."""
    targets, others = teacher.targets, len(prior_sizes)
    share = _PRIOR_SHARE * others / (others + len(targets.sizes))
    centres = np.concatenate([targets.sizes, prior_sizes])
    weights = np.append((1 - share) * targets.weights, np.full(others, share / max(others, 1)))
    sizes = sampling.near(centres, weights, count, rng, targets.space)
    restricted = bool(teacher.constraints) or not all(
        teacher.kernels[i].rule.is_general for i in columns
    )
    varying = (np.ptp(centres, axis=0) > 0) | restricted
    far = int(count * _ANYWHERE_SHARE)
    if not targets.space.is_gemm:
        moved = sampling.moved(sizes[:far], _FAR_OCTAVES, rng, targets.space)
        sizes[:far] = np.where(varying, moved, sizes[:far])
        gaps = slice(count - int(count * _BETWEEN_SHARE), count)
        sizes[gaps] = sampling.between(sizes[gaps], centres, rng, targets.space)
        if teacher.constraints:
            odd = slice(far, far + int(count * _LESS_ALIGNED_SHARE))
            sizes[odd] = sampling.less_aligned(sizes[odd], rng, targets.space)
        return sizes
    sizes[:far] = sampling.anywhere(sizes[:far], varying, rng)
    odd = slice(far, far + int(count * _REALIGNED_SHARE))
    sizes[odd] = sampling.realigned(sizes[odd], centres, rng)
    if limits := sorted({teacher.kernels[i].rule.max_outputs for i in columns} - {0}):
        edge = slice(odd.stop, odd.stop + int(count * _WORKSPACE_SHARE))
        like = sampling.anywhere(sizes[edge], varying, rng)
        sizes[edge] = sampling.around_limits(like, limits, rng)
    return sampling.misaligned_past_clamp(sizes, centres, rng)


def distilled(
    teacher: Teacher,
    columns: np.ndarray,
    samples: int,
    prior_sizes: np.ndarray,
    rng: np.random.Generator,
) -> TrainingSet:
    """Return the measurements with their gaps filled, and `samples` problems with labels.

    The samples lie around the measured problems, and around `prior_sizes`.
    """
    targets = teacher.targets.of_kernels(columns)
    rows = len(targets.sizes)
    drawn = np.concatenate([targets.sizes, _samples(teacher, columns, samples, prior_sizes, rng)])
    first, inverse = sampling.distinct(drawn)
    sizes, own, untried = drawn[first], inverse[:rows], targets.untried
    asked = first >= rows
    asked[own[untried.any(axis=1)]] = True
    efficiency = np.zeros((len(sizes), len(columns)), np.float32)
    if asked.any():
        efficiency[asked] = teacher.label(sizes[asked], columns)
    efficiency[own] = np.where(untried, _GUESS_DISCOUNT * efficiency[own], targets.efficiency)
    # A sample can be a measured problem. The noisier the table, the less that should count, or the
    # network learns the noise by heart and applies it to the problems in between.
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
    """Add the old network's own ranking, on problems about which new measurements say nothing."""
    count, space = max(int(config.samples * _REHEARSAL_SHARE), _LEAST_REHEARSED), old.space
    if len(seen := old.provenance.sizes):
        sizes = sampling.near(seen, np.ones(len(seen)), count, rng, space)
    elif space.is_gemm:
        sizes = sampling.anywhere(rng.choice(measured_sizes, count), np.ones(4, bool), rng)
    else:
        sizes = sampling.moved(rng.choice(measured_sizes, count), 2 * _FAR_OCTAVES, rng, space)

    def is_far(sizes: np.ndarray) -> np.ndarray:
        return sampling.distance(sizes, measured_sizes, space) > _REHEARSAL_OCTAVES

    sizes, positions = sizes[is_far(sizes)], match(kernels, old.solutions)
    runs = may_run(old.constraints, space, kernels, sizes) & (positions >= 0)
    logits = np.asarray(old.logits(sizes))[:, positions]
    efficiency = implied_efficiency(logits, runs, config.temperature).astype(np.float32)
    weights = np.full(len(sizes), _REHEARSAL_SHARE / (1 - _REHEARSAL_SHARE) / count)
    rehearsal = TrainingSet(sizes, efficiency, weights)
    return fresh.take(~is_far(fresh.sizes)).join(rehearsal)
