"""`fit`: choose the kernels, label sizes with a teacher, and train the network on them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mlp_select.data.benchmarks import Benchmarks, comparable
from mlp_select.data.screening import is_excluded
from mlp_select.errors import InputError, option
from mlp_select.gemm.kernels import Kernel, match
from mlp_select.inference.batched import over_sizes
from mlp_select.inference.selector import Selector
from mlp_select.network.features import FEATURES
from mlp_select.network.weights import Layer, Network, count_macs, embed
from mlp_select.training import architecture
from mlp_select.training.config import Config
from mlp_select.training.distillation import Labelled, labelled_sizes
from mlp_select.training.encoder import constructed_blocks
from mlp_select.training.kernel_subset import choose_kernels, with_known_kernels
from mlp_select.training.loop import Lessons, train_head
from mlp_select.training.losses import Loss
from mlp_select.training.provenance import measurements_of, provenance_entries
from mlp_select.training.targets import targets_for

FEW_SIZES = 100
_STEPS, _STEPS_FOR_FEW_SIZES = 8000, 2000
_FINE_TUNING_RATE = 0.3  # of the learning rate


def _without_idle(
    kernels: tuple[Kernel, ...], labelled: Labelled, pinned: int
) -> tuple[tuple[Kernel, ...], Labelled]:
    """Drop the kernels that are the best at none of the sizes."""
    kept = np.union1d(np.arange(min(pinned, len(kernels))), labelled.efficiency.argmax(axis=1))
    return tuple(kernels[i] for i in kept), labelled._replace(
        efficiency=labelled.efficiency[:, kept]
    )


def _start(
    benchmarks: Benchmarks,
    kernels: tuple[Kernel, ...],
    labelled: Labelled,
    config: Config,
    init: Selector | None,
) -> tuple[Network, Network]:
    """The fixed part and the head. A new head starts out picking the best single kernel."""
    if init is None:
        fixed, head = architecture.new_network(benchmarks.sizes, len(kernels), config)
        mean = labelled.weights @ labelled.efficiency / labelled.weights.sum()
        bias = (4 * (mean - mean.max())).astype(np.float32)
        return fixed, head._replace(dense=Layer(head.dense.kernel, bias))
    if config.blocks is not None or config.encoder is not None:
        raise InputError(
            f"{option('init')} keeps its network's shape; blocks and encoder cannot be set"
        )
    fixed_blocks = init.provenance.encoder_blocks
    masked = np.isin(init.kernels, init.provenance.masked)
    if fixed_blocks is None:  # a foreign file, or an old card
        fixed_blocks = constructed_blocks(init.network)
        masked |= architecture.masked_logits(init.network)
    logits = match(kernels, init.solutions)
    logits[masked[logits]] = -1
    fixed, head = architecture.split_network(init.network, fixed_blocks, logits)
    macs = count_macs(FEATURES, init.network.widths, len(kernels))
    if config.max_macs is not None and macs > config.max_macs:
        raise InputError(
            f"{option('init')} needs {macs:,} multiply-adds, above {option('max_macs')}"
        )
    return fixed, head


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
    """
    config = config or Config()
    benchmarks = comparable(benchmarks)
    if init is not None:
        benchmarks = with_known_kernels(benchmarks, init)
    label_rng, batch_rng = np.random.default_rng(config.seed).spawn(2)

    kernels, columns, pinned = choose_kernels(benchmarks, config, init)
    targets = targets_for(benchmarks, kernels, columns)
    labelled = labelled_sizes(targets, kernels, config, init, label_rng)
    kernels, labelled = _without_idle(kernels, labelled, pinned)

    fixed, head = _start(benchmarks, kernels, labelled, config, init)
    inputs = np.asarray(over_sizes(embed, fixed, labelled.sizes))
    rate = config.learning_rate * (_FINE_TUNING_RATE if init else 1)
    head, curve = train_head(
        architecture.standardised(head, inputs, trained=init is not None),
        Lessons(inputs, labelled.efficiency, labelled.weights),
        config.replace(learning_rate=rate),
        config.steps or (_STEPS if len(benchmarks.sizes) >= FEW_SIZES else _STEPS_FOR_FEW_SIZES),
        loss=loss,
        progress=progress or (lambda _: None),
        rng=batch_rng,
    )

    excluded = is_excluded(kernels, benchmarks.excluded)  # only `keep_kernels` leaves any
    return Selector(
        architecture.mask_logits(architecture.fold_scaler(fixed, head), excluded),
        kernels,
        table=init.table if init and config.keep_kernels else (),
        problem=benchmarks.problem,
        metadata=provenance_entries(benchmarks, config, init),
        provenance=replace(
            measurements_of(benchmarks, init),
            config=config.model_dump(mode="json"),
            curve=curve,
            loss="" if loss is None else getattr(loss, "__name__", type(loss).__name__),
            encoder_blocks=len(fixed.blocks),
            masked=tuple(x.name for x, masked in zip(kernels, excluded, strict=True) if masked),
        ),
    )
