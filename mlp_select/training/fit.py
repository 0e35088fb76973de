"""`fit`: fit a teacher, choose the kernels, and train the network to imitate the teacher."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from mlp_select.data.benchmarks import Benchmarks, comparable
from mlp_select.data.screening import is_excluded
from mlp_select.gemm.kernels import Kernel
from mlp_select.inference.selector import Selector
from mlp_select.network.flax_module import MLPNet
from mlp_select.surrogate.targets import targets_for
from mlp_select.surrogate.teacher import fit_teacher
from mlp_select.training import architecture, distillation, kernel_subset, size_ranges
from mlp_select.training.config import Config
from mlp_select.training.distillation import TrainingSet
from mlp_select.training.encoder_plans import encoder_plans
from mlp_select.training.losses import Loss
from mlp_select.training.provenance import measurements_of, provenance_entries
from mlp_select.training.scaler import fit_scaler
from mlp_select.training.student import train_student

# Past these, more gained nothing measurable on any table in docs/quality.md.
_SAMPLES_FOR_A_SIZE = 150
_MOST_STEPS, _LEAST_STEPS, _STEPS_FOR_A_SIZE = 5000, 400, 6
_FINE_TUNING_RATE = 0.3  # of the learning rate
# A winner is one fact for each size, where timings are one for each kernel. On the gfx90a logic
# file, the full effort takes seven times as long for about 0.01 more agreement.
_WINNERS_EFFORT = 1 / 3  # of the trees and of the samples
_MOST_STEPS_FOR_WINNERS = 1400


class _Distilled(NamedTuple):
    kernels: tuple[Kernel, ...]
    training_set: TrainingSet
    cu_count: int | None  # None if counts of tiles and waves are of no use


def _distil(
    benchmarks: Benchmarks, config: Config, init: Selector | None, rng: np.random.Generator
) -> _Distilled:
    """Choose the kernels, and label sizes with each one's efficiency."""
    if init is not None and config.keep_kernels:
        benchmarks = kernel_subset.with_kernels_of(init, benchmarks, config)
    taught = kernel_subset.taught_columns(benchmarks, config, init)
    timed = benchmarks.kind == "timings"
    effort = 1 if timed else _WINNERS_EFFORT
    targets, teacher = targets_for(benchmarks, taught), None
    if config.samples and len(taught) > 1:
        teacher = fit_teacher(
            targets,
            [benchmarks.solutions[i] for i in taught],
            timed=timed,
            cu_count=benchmarks.device.cu_count,
            trees=math.ceil(config.trees * effort),
            rng=rng,
        )
    chosen, pinned = kernel_subset.choose_kernels(benchmarks, taught, teacher, config, init, rng)
    kernels = tuple(benchmarks.solutions[i] for i in taught[chosen])
    if teacher is None:
        training_set = distillation.measured(targets.of_kernels(chosen))
    else:
        samples = min(
            math.ceil(config.samples * effort), _SAMPLES_FOR_A_SIZE * len(benchmarks.sizes)
        )
        training_set = distillation.distilled(teacher, chosen, samples, rng)
    if init is not None:
        training_set = distillation.with_rehearsal(
            training_set, benchmarks.sizes, kernels, init, config, rng
        )
    busy = np.union1d(np.arange(pinned), training_set.efficiency.argmax(axis=1))
    return _Distilled(
        tuple(kernels[i] for i in busy),
        training_set._replace(efficiency=training_set.efficiency[:, busy]),
        teacher.cu_count if teacher else None,
    )


def _most_steps(benchmarks: Benchmarks) -> int:
    most = _MOST_STEPS if benchmarks.kind == "timings" else _MOST_STEPS_FOR_WINNERS
    return min(max(_STEPS_FOR_A_SIZE * len(benchmarks.sizes), _LEAST_STEPS), most)


def fit(
    benchmarks: Benchmarks,
    config: Config | None = None,
    *,
    init: Selector | None = None,
    loss: Loss | None = None,
    progress: Callable[[float], None] | None = None,
) -> Selector:
    """Train a selector on all of `benchmarks`. The same seed gives the same weights.

    `init` is a selector to fine-tune. `loss(logits, efficiency, progress)` replaces the lost-speed
    loss: it takes two arrays `[rows, kernels]` and a number from 0 to 1, and gives `[rows]`.
    `progress` is called with the share of the steps that are done.

    >>> import mlp_select as ms
    >>> speed = [[90, 30], [80, 40], [40, 80], [30, 90]]
    >>> sizes = [[m, 256, 1, 256] for m in (16, 32, 2048, 4096)]
    >>> selector = ms.fit(ms.Benchmarks(sizes, speed, ["small", "large"]), ms.Config(max_macs=3000))
    >>> selector.select(20, 256, 256), selector.select(3000, 256, 256)
    ('small', 'large')
    """
    config = config or Config()
    benchmarks = comparable(benchmarks)
    if init is not None:
        benchmarks = kernel_subset.with_known_kernels(benchmarks, init)
    teacher_rng, student_rng = np.random.default_rng(config.seed).spawn(2)
    kernels, training_set, cu_count = _distil(benchmarks, config, init, teacher_rng)

    if init is None:
        scaler = fit_scaler(benchmarks.sizes)
        plans = encoder_plans(benchmarks.sizes, training_set, kernels, cu_count, teacher_rng)
        network, frozen = architecture.new_network(scaler, plans, training_set, config)
    else:
        network, frozen = architecture.inherited_network(init, kernels, config)
    can_shift = config.ranges and len(network.blocks) > frozen
    boxes = size_ranges.choose_boxes(training_set, teacher_rng) if can_shift else ()
    training_set, withheld = size_ranges.withhold(training_set, boxes, teacher_rng)

    model = MLPNet(network)
    rate = config.learning_rate * (_FINE_TUNING_RATE if init else 1)
    ranges, curve = train_student(
        model,
        training_set,
        config.replace(learning_rate=rate),
        frozen=frozen,
        boxes=boxes,
        is_new=init is None,
        most_steps=_most_steps(benchmarks),
        loss=loss,
        progress=progress or (lambda _: None),
        rng=student_rng,
    )

    excluded = is_excluded(kernels, benchmarks.excluded)  # only `keep_kernels` leaves any
    network = architecture.mask_logits(jax.device_get(model.weights()), excluded)
    return Selector(
        network,
        kernels,
        table=init.table if init and config.keep_kernels else (),
        problem=benchmarks.problem,
        metadata=provenance_entries(benchmarks, config, init),
        provenance=replace(
            measurements_of(benchmarks, init),
            config=config.model_dump(mode="json"),
            curve=curve,
            loss="" if loss is None else getattr(loss, "__name__", type(loss).__name__),
            encoder_blocks=frozen,
            masked=tuple(x.name for x, masked in zip(kernels, excluded, strict=True) if masked),
        ),
        ranges=ranges and size_ranges.gainful(ranges, network, withheld),
    )
