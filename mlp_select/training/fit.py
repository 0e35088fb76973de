"""`fit` fits a teacher, chooses the kernels, and trains the network to imitate the teacher."""

import importlib.metadata
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlp_select import __version__
from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.long_table import comparable
from mlp_select.data.packing import has_a_use, pack_timings, unpack_timings
from mlp_select.data.screening import exclude, is_excluded
from mlp_select.model.metadata import Metadata
from mlp_select.model.selector import Provenance, Selector, pack_sizes, require_network
from mlp_select.problems.alignments import Alignment, alignments_of, are_aligned, hidden_by_clamp
from mlp_select.problems.constraints import Constraints, applicable, as_constraints, may_run
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.sizes import find_rows
from mlp_select.problems.space import GEMM, Space
from mlp_select.problems.workspace import WORKSPACE_ENTRY
from mlp_select.surrogate.blas import one_blas_thread
from mlp_select.surrogate.targets import Targets, targets_for
from mlp_select.surrogate.teacher import Teacher, fit_teacher
from mlp_select.surrogate.transfer import fit_prior
from mlp_select.training import distillation, fine_tuning, kernel_subset, size_ranges
from mlp_select.training.clamp_guard import guarded_dimensions, with_guard
from mlp_select.training.config import Config
from mlp_select.training.distillation import TrainingSet
from mlp_select.training.encoder import encoder_plans
from mlp_select.training.loop import INVALID, Loss, Optimisation
from mlp_select.training.scaler import fit_scaler
from mlp_select.training.student import (
    Start,
    Student,
    budgets_to_try,
    inherited_network,
    mask_logits,
    new_network,
    train_student,
)

# More than these gained nothing measurable on any table in docs/benchmarks.md.
_SAMPLES_FOR_A_SIZE = 150
_STEPS_FOR_A_SIZE = 6
_LEAST_STEPS = 400
# Each tree of a forest sees only some thousands of problems, so in a larger table its labels blur
# what the network could learn from the measurements. Past this many problems it labels fewer, and
# the weights decay less.
_LARGE_TABLE = 8000
_MOST_STEPS = 5000
_MOST_STEPS_WITH_NAMED_DIMENSIONS = 3000
# A winner is one fact for each problem, where timings are one for each kernel. On the gfx90a logic
# file, the full effort takes seven times as long for about 0.01 more agreement.
_WINNERS_EFFORT = 1 / 3  # Share of the trees and of the samples.
_MOST_STEPS_FOR_WINNERS = 1400

# Tensile ignores the runner-up, but other callers fall back to it. Learning the whole order also
# shows where kernels do not apply, which improves the first pick on both tables of convolutions.
_RANKING_WEIGHT = 1.0
# `deploy` reads speeds off a GEMM's logits, so it gets little of that, and only with constraints.
_RANKING_WEIGHT_FOR_GEMMS = 0.1
# A network that ends further than this below its teacher is too small. On the real GEMM tables a
# small one loses up to 0.006, and on the simulated ones, where tiles rule, over 0.02.
_MOST_LOST = 0.01
_ROUNDS_TO_JUDGE = 10  # Shorter training says nothing about the size.
_FINE_TUNING_RATE = 0.3  # Share of the learning rate, so that the old weights are not lost.

PRIOR_USED = "prior_used"  # This entry of the metadata says whether the timings bore a prior out.


class _Distilled(NamedTuple):
    kernels: tuple[Kernel, ...]
    training_set: TrainingSet
    known_sizes: np.ndarray  # The problems that were measured, here or in a trusted prior.
    alignments: tuple[Alignment, ...]
    uses_prior: bool
    cu_count: int | None  # It is None if counts of tiles and waves are of no use.


def _effort(benchmarks: Benchmarks) -> float:
    return 1 if benchmarks.kind == "timings" else _WINNERS_EFFORT


def _need_for_help(benchmarks: Benchmarks) -> float:
    """Return 1 for most tables, and less for one that is large enough to teach by itself."""
    return min(_LARGE_TABLE / len(benchmarks.sizes), 1)


def _teacher(
    benchmarks: Benchmarks,
    targets: Targets,
    kernels: list[Kernel],
    config: Config,
    prior: Benchmarks | None,
    rng: np.random.Generator,
) -> tuple[Teacher | None, np.ndarray]:
    """Fit a teacher if one is wanted. Also return the prior's problems, if it is trusted."""
    if not config.samples or len(kernels) == 1:
        return None, benchmarks.sizes[:0]
    trees = math.ceil(config.trees * _effort(benchmarks))
    earlier = None
    if prior is not None:
        earlier = fit_prior(prior, kernels, benchmarks.space, trees, rng, targets)
    if earlier and benchmarks.kind == "timings":
        earlier = earlier.shifted_to(targets, rng)
    teacher = fit_teacher(
        targets,
        kernels,
        timed=benchmarks.kind == "timings",
        cu_count=benchmarks.device.cu_count or (earlier.cu_count if earlier else None),
        trees=trees,
        rng=rng,
        prior=earlier.slowdown if earlier else None,
        constraints=benchmarks.constraints,
    )
    return teacher, earlier.sizes if earlier and teacher.trusts_prior else benchmarks.sizes[:0]


def _alignments(
    targets: Targets, kernels: Sequence[Kernel], init: Selector | None
) -> list[Alignment]:
    """Return what the kernels were seen to need, now or by `init` if no timing refutes that."""
    found, space = [], targets.space
    for kernel, ran, failed in zip(kernels, targets.known.T, targets.failed.T, strict=True):
        sizes = targets.sizes[ran]
        for own in (x for x in (init.alignments if init else ()) if x.kernel == kernel.name):
            if not (sizes[:, space.names.index(own.dimension)] % own.multiple).any():
                found.append(own)
        found += alignments_of(kernel.name, sizes, targets.sizes[failed], space)
    return list(dict.fromkeys(found))


def _distil(
    benchmarks: Benchmarks,
    config: Config,
    init: Selector | None,
    prior: Benchmarks | None,
    rng: np.random.Generator,
) -> _Distilled:
    """Choose the kernels, and label problems with the efficiency of each."""
    if init is not None and config.keep_kernels:
        benchmarks = fine_tuning.with_kernels_of(init, benchmarks, config)
    columns = kernel_subset.teacher_columns(benchmarks, config, init)
    targets, kernels = targets_for(benchmarks, columns), [benchmarks.solutions[i] for i in columns]
    teacher, prior_sizes = _teacher(benchmarks, targets, kernels, config, prior, rng)
    known_sizes = np.concatenate([benchmarks.sizes, prior_sizes])

    chosen, pinned = kernel_subset.choose_kernels(
        benchmarks, columns, teacher, prior_sizes, config, init, rng
    )
    targets, kernels = targets.of_kernels(chosen), [kernels[i] for i in chosen]
    alignments = _alignments(targets, kernels, init)
    if teacher is None:
        labelled = distillation.measured(targets)
    else:
        most = math.ceil(config.samples * _effort(benchmarks))
        if not teacher.blend.model:
            most = math.ceil(most * _need_for_help(benchmarks) ** 2)
        samples = min(most, _SAMPLES_FOR_A_SIZE * len(known_sizes))
        labelled = distillation.distilled(teacher, chosen, samples, prior_sizes, rng)
    if init is not None:
        labelled = distillation.with_rehearsal(labelled, known_sizes, kernels, init, config, rng)
    names, dimensions = [kernel.name for kernel in kernels], list(labelled.sizes.T[:, :, None])
    aligned = are_aligned(alignments, targets.space, names, dimensions)
    labelled = labelled._replace(efficiency=labelled.efficiency * aligned)

    used = np.union1d(np.arange(pinned), labelled.efficiency.argmax(axis=1))
    used_names = {names[i] for i in used}
    return _Distilled(
        tuple(kernels[i] for i in used),
        labelled._replace(efficiency=labelled.efficiency[:, used]),
        known_sizes,
        tuple(x for x in alignments if x.kernel in used_names),
        bool(len(prior_sizes)),
        teacher.cu_count if teacher else None,
    )


def _most_steps(benchmarks: Benchmarks, problems: int) -> int:
    most = _MOST_STEPS if benchmarks.space.is_gemm else _MOST_STEPS_WITH_NAMED_DIMENSIONS
    most = most if benchmarks.kind == "timings" else _MOST_STEPS_FOR_WINNERS
    return min(max(_STEPS_FOR_A_SIZE * problems, _LEAST_STEPS), most)


def _ranking_weight(benchmarks: Benchmarks) -> float:
    if not benchmarks.space.is_gemm:
        return _RANKING_WEIGHT
    return _RANKING_WEIGHT_FOR_GEMMS if benchmarks.constraints else 0


def _train(
    benchmarks: Benchmarks,
    distilled: _Distilled,
    start: Start,
    optimisation: Optimisation,
    rng: np.random.Generator,
) -> Student:
    """Train the network `start`, with its size ranges."""
    kernels, training_set, _, alignments, *_ = distilled
    config, space = optimisation.config, benchmarks.space
    can_shift = space.is_gemm and config.ranges and len(start.network.blocks) > start.frozen
    names = [kernel.name for kernel in kernels]
    # A pick takes no invalid kernel, so the network need not learn to avoid one. But Tensile knows
    # no constraint, so its network must, wherever it can see them.
    sizes = training_set.sizes
    invalid = ~are_aligned(alignments, space, names, list(sizes.T[:, :, None]))
    if space.is_gemm:
        invalid = invalid & hidden_by_clamp(alignments, space, names, sizes)
    elif benchmarks.constraints:
        invalid = invalid | ~may_run(benchmarks.constraints, space, kernels, sizes)
    is_guarded = bool(guarded_dimensions(alignments, space))
    boxes = size_ranges.choose_boxes(training_set, rng, is_guarded) if can_shift else ()
    efficiency = np.where(invalid, INVALID, training_set.efficiency)
    training_set, withheld = size_ranges.withhold(
        training_set._replace(efficiency=efficiency), boxes, rng
    )
    network, ranges, curve = train_student(start, training_set, space, boxes, optimisation, rng)
    network = mask_logits(network, is_excluded(kernels, benchmarks.excluded))
    ranges = ranges and size_ranges.keep_useful(ranges, network, withheld, is_guarded)
    if is_guarded:
        network, ranges = with_guard(network, ranges, alignments, names)
    return Student(network, ranges, curve)


def _starts(
    benchmarks: Benchmarks,
    distilled: _Distilled,
    init: Selector | None,
    config: Config,
    rng: np.random.Generator,
) -> Iterator[Start]:
    """Yield the networks to try, from the smallest up."""
    kernels, training_set, known_sizes, alignments, _, cu_count = distilled
    if init is not None:
        yield inherited_network(init, kernels, config)
        return
    every_plan = encoder_plans(known_sizes, training_set, kernels, cu_count, rng)
    plans = list(every_plan) if benchmarks.space.is_gemm else []
    scaler = fit_scaler(benchmarks.sizes, benchmarks.space)
    spare = len(guarded_dimensions(alignments, benchmarks.space))
    for macs in budgets_to_try(config, len(known_sizes), plans):
        yield new_network(scaler, plans, training_set, config, macs, spare)


def constrained(benchmarks: Benchmarks, stated: Constraints, init: Selector | None) -> Benchmarks:
    """Return the sizes that have a winner under their own constraints, and under the others."""
    inherited = () if init is None else require_network(init).constraints
    inherited = applicable(inherited, benchmarks.space, benchmarks.solutions)
    return comparable(benchmarks, [*inherited, *as_constraints(stated)])


def fit(
    benchmarks: Benchmarks,
    config: Config | None = None,
    *,
    constraints: Constraints = (),
    init: Selector | None = None,
    prior: Benchmarks | None = None,
    loss: Loss | None = None,
    progress: Callable[[float], None] | None = None,
) -> Selector:
    """Train a selector on all of `benchmarks`.

    The same data and seed give the same weights, whatever the number of cores.

    Args:
        benchmarks: Timings or winners, of GEMMs or of problems with named dimensions.
        config: The size of the network and the settings of training.
        constraints: Expressions over the dimensions and the kernels' settings, such as
            "n % block == 0". The selector stores them, with those of `benchmarks` and of `init`,
            and picks no kernel where one is false. It keeps the kernels that they make necessary.
        init: A selector to fine-tune. Its weights are the start, and its shape is kept.
        prior: Timings or winners of another GPU or build. Its kernels are matched by name or
            settings. It counts as far as `benchmarks` bears it out, and is not stored. By default
            it is the one that `benchmarks` was timed with.
        loss: A function `(logits, efficiency, progress)` that replaces the lost-speed loss. It
            takes two arrays `[rows, kernels]` and a number from 0 to 1, and returns `[rows]`.
        progress: A function that is called with the share of the steps that are done.

    Returns:
        The selector.

    Raises:
        InputError: No winner follows from the data, `init` or `prior` does not fit it, a
            constraint is not valid, or the network cannot meet the limits of `config`.
        TrainingError: Training diverged.

    >>> import mlp_select as ms
    >>> speed = [[90, 30], [80, 40], [40, 80], [30, 90]]
    >>> sizes = [[m, 256, 1, 256] for m in (16, 32, 2048, 4096)]
    >>> selector = ms.fit(ms.Benchmarks(sizes, speed, ["small", "large"]), ms.Config(max_macs=3000))
    >>> selector.select(20, 256, 256), selector.select(3000, 256, 256)
    ('small', 'large')
    """
    config, benchmarks = config or Config(), constrained(benchmarks, constraints, init)
    prior, report = prior or benchmarks.prior, progress or (lambda _: None)
    if init is not None:
        benchmarks, init = fine_tuning.reconciled(benchmarks, init)
        benchmarks = replace(benchmarks, constraints=(*benchmarks.constraints, *init.constraints))
    teacher_rng, student_rng = np.random.default_rng(config.seed).spawn(2)
    with one_blas_thread():
        distilled = _distil(benchmarks, config, init, prior, teacher_rng)
        optimisation = Optimisation(
            config.replace(
                learning_rate=config.learning_rate * (_FINE_TUNING_RATE if init else 1),
                weight_decay=config.weight_decay * _need_for_help(benchmarks),
            ),
            _most_steps(benchmarks, len(distilled.known_sizes)),
            loss,
            _ranking_weight(benchmarks),
            report,
        )
        for start in _starts(benchmarks, distilled, init, config, student_rng):
            student = _train(benchmarks, distilled, start, optimisation, student_rng)
            if student.curve[-1] <= _MOST_LOST or len(student.curve) < _ROUNDS_TO_JUDGE:
                break
            optimisation = optimisation._replace(
                progress=lambda _: report(1)
            )  # It never goes back.

    kernels = distilled.kernels
    masked = np.flatnonzero(is_excluded(kernels, benchmarks.excluded))
    metadata = provenance_entries(benchmarks, config, init)
    if prior is not None:
        metadata = metadata.set(PRIOR_USED, distilled.uses_prior)
    return Selector(
        student.network,
        kernels,
        table=init.table if init and config.keep_kernels else (),
        problem=benchmarks.problem,
        metadata=metadata,
        provenance=replace(
            measurements_of(benchmarks, init),
            config=config.model_dump(mode="json"),
            curve=student.curve,
            loss="" if loss is None else getattr(loss, "__name__", type(loss).__name__),
            encoder_blocks=start.frozen,
            masked=tuple(kernels[i].name for i in masked),
        ),
        ranges=student.ranges,
        space=benchmarks.space,
        constraints=applicable(benchmarks.constraints, benchmarks.space, kernels),
        alignments=distilled.alignments,
    )


def prior_used(selector: Selector) -> bool | None:
    """Return whether a prior counted in a selector's fit, or None if none was given."""
    entry = selector.metadata.get(PRIOR_USED)
    return None if entry is None else bool(entry.value)


_LIBRARIES = ("jax", "flax", "optax", "scikit-learn", "numpy")


def provenance_entries(benchmarks: Benchmarks, config: Config, init: Selector | None) -> Metadata:
    """Return the metadata of a fit, with the user's own entries from a fine-tuned selector."""
    entries: dict[str, object] = {"seed": config.seed, "simulated": benchmarks.simulated}
    entries |= {"fine_tuned": init is not None, "version.mlp-select": __version__}
    entries |= {f"version.{name}": importlib.metadata.version(name) for name in _LIBRARIES}
    if benchmarks.workspace is not None:
        entries[WORKSPACE_ENTRY] = benchmarks.workspace
    paths = {Path(file).absolute(): digest for file, digest in benchmarks.files.items()}
    root = os.path.commonpath([path.parent for path in paths]) if paths else ""
    entries |= {f"sha256.{path.relative_to(root).as_posix()}": paths[path] for path in paths}
    inherited = {
        x: entry
        for x, entry in (init.metadata if init else {}).items()
        if x not in (*entries, PRIOR_USED)
    }
    return Metadata({**entries, **inherited})


def _with_earlier_timings(benchmarks: Benchmarks, init: Selector) -> Benchmarks:
    """Add the timings of `init`, except at sizes that were measured again."""
    earlier = unpack_timings(init.provenance.packed_timings, init.space)
    if earlier is None or earlier.benchmarks.kind != benchmarks.kind:
        return benchmarks
    only_then = earlier.benchmarks.take(find_rows(earlier.benchmarks.sizes, benchmarks.sizes) < 0)
    # Cards of earlier releases state the build only for the selector, and not for its timings.
    revision = only_then.device.revision or init.device.revision
    only_then = replace(only_then, problem=only_then.problem.on(revision=revision))
    return benchmarks.join(exclude(only_then, benchmarks.excluded))


def measurements_of(benchmarks: Benchmarks, init: Selector | None) -> Provenance:
    """Return the sizes and timings of this data, and those of the selector that is fine-tuned."""
    dimensions = len(benchmarks.space.dimensions)
    before = init.provenance if init else Provenance(dimensions=dimensions)
    measured = np.unique(np.concatenate([benchmarks.sizes, before.sizes]), axis=0)
    failed = np.unique(np.concatenate([benchmarks.failed_sizes, before.failed_sizes]), axis=0)
    timings = _with_earlier_timings(benchmarks, init) if init else benchmarks
    return Provenance(
        packed_sizes=pack_sizes(measured),
        packed_failed_sizes=pack_sizes(failed[find_rows(failed, measured) < 0]),
        packed_timings=pack_timings(timings) if has_a_use(timings) else b"",
        dimensions=dimensions,
    )


def with_held_out(
    provenance: Provenance, sizes: np.ndarray, efficiency: np.ndarray, space: Space = GEMM
) -> Provenance:
    """Record the efficiency that training reached at `sizes` while they were held out."""
    if (timings := unpack_timings(provenance.packed_timings, space)) is None:
        return provenance
    held_out = np.append(efficiency, np.float64("nan"))[find_rows(timings.benchmarks.sizes, sizes)]
    return replace(provenance, packed_timings=pack_timings(timings.benchmarks, held_out))
