"""The command `mlp-select train`."""

from __future__ import annotations

import json as jsonlib
import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from mlp_select.cli import flags, output
from mlp_select.cli.inspect import print_results
from mlp_select.errors import InputError

if TYPE_CHECKING:
    from mlp_select.model.metadata import Metadata
    from mlp_select.training.config import Config
    from mlp_select.training.train import Trained

log = logging.getLogger(__name__)


def _with_entries(metadata: Metadata, entries: Sequence[str]) -> Metadata:
    """Add the entries of `--meta`. A value is read as JSON if it can be, or else as text."""
    for entry in entries:
        left, equals, text = entry.partition("=")
        name, _, type = left.partition(":")
        if not equals:
            raise InputError(f"--meta {entry}: expected NAME=VALUE or NAME:TYPE=VALUE")
        listed = f"[{text}]" if type.endswith("[]") and not text.startswith("[") else text
        try:
            value = text if type == "string" else jsonlib.loads(listed, parse_constant=str)
        except ValueError:
            value = text
        try:
            metadata = metadata.set(name, value, type or None)
        except TypeError as error:
            raise InputError(f"--meta {error}") from None
    return metadata


def _how_to_deploy(folder: Path, library: Path | None) -> str:
    words = ["mlp-select", "deploy", str(folder), *(["--library", str(library)] if library else [])]
    return f"To use it with the installed library: {shlex.join(words)} -o NEW"


def _print(trained: Trained, folder: Path, library: Path | None) -> None:
    from mlp_select.evaluation.tables import score_tables, verdict

    if trained.held_out is None:
        print("No sizes were held out, so there is no figure for unseen sizes.\n")
    else:
        print(f"{verdict(trained.selector, trained.held_out)}\n")
        output.print_scores(score_tables(trained.held_out))
    selector, measured = trained.selector, trained.measured
    score = measured.scores["selector"]
    figures = (
        f"agreement {score.agreement:.3f}"
        if score.mean is None
        else f"mean {score.mean:.3f}, worst {score.worst:.3f}"
    )
    print(
        f"The shipped model, on all {len(measured.trained_on):,} measured sizes, which it was "
        f"trained on: {figures}."
    )
    if round(trained.ceiling, 3) < 1:
        print(f"Without size ranges, Tensile's clamp puts the ceiling at {trained.ceiling:.3f}.")
    ranges = f", {len(selector.ranges.boxes)} size ranges" if selector.ranges else ""
    print(
        f"Wrote {folder}: {len(selector.kernels)} of {len(measured.benchmarks.kernels):,} kernels, "
        f"{selector.network.macs:,} multiply-adds{ranges}."
    )
    if not selector.space.is_gemm:
        print(f"To pick with it: {shlex.join(['mlp-select', 'select', str(folder)])} PROBLEMS.csv")
    elif trained.logic_needs and any(kernel.index is not None for kernel in selector.solutions):
        print(_how_to_deploy(folder, library))
    elif missing := trained.logic_needs:
        print(f"No logic.yaml: {'; '.join(missing)}. `mlp-select export` then writes one.")
    else:
        print(output.HOW_TO_ENABLE.format(path=folder / "logic.yaml"))


def _train_all(
    context: Context, data: Sequence[str], folder: Path, config: Config, meta: Sequence[str]
) -> None:
    from mlp_select.data.notes import warn_about
    from mlp_select.model.metadata import Metadata
    from mlp_select.rocm.logic_file import Target
    from mlp_select.storage.folder import INDEX
    from mlp_select.training.train_all import Recipe, train_each

    if context.params["init"]:
        raise InputError("--init fine-tunes one selector, so it cannot go with --all")
    target = Target(**flags.given(context, flags.TARGET))
    recipe = Recipe(config, target, _with_entries(Metadata(), meta))
    options, run = flags.read_options(context), flags.given(context, ("force", "jobs", "old"))
    with output.progress_bar("Training") as progress:
        trained = train_each(data, folder, options, recipe, progress=progress, **run)
    if trained.simulated:
        log.warning("this data is simulated, and describes no real GPU")
    warn_about(trained.notes)
    if context.params["json"]:
        output.print_json({"folder": str(folder), **trained.to_dict()})
    else:
        print_results(trained.results)
        print(f"Wrote {folder / INDEX}, with a verdict on each selector and a link to its report.")
        if any(result.has_indices and not result.has_logic for result in trained.results):
            print(_how_to_deploy(folder, context.params["library"]))
    if not trained.folders:
        raise InputError("no problem type could be trained")


@flags.with_read_flags
def train(
    context: Context,
    data: flags.Data,
    path: Annotated[Path, Option("--output", "-o", help="The selector folder to write.")],
    all_types: Annotated[
        bool,
        Option("--all", help="Write a selector folder for each problem type, below the output."),
    ] = False,
    jobs: Annotated[
        int | None, Option(help="With --all, the types to train at once. [default: by the cores]")
    ] = None,
    config: Annotated[
        str | None,
        Option("--config", "-c", help="A YAML file, or a preset: default, fast, small or large."),
    ] = None,
    blocks: Annotated[
        str | None, Option(help="Exactly these blocks, as HIDDENxOUT,...; or none.")
    ] = None,
    encoder: Annotated[
        bool | None,
        Option(help="Start with the fixed encoder blocks. On unless --blocks is given."),
    ] = None,
    ranges: Annotated[
        bool | None, Option(help="Tell apart sizes past Tensile's clamp. On by default.")
    ] = None,
    max_macs: Annotated[
        int | None, Option(help="Multiply-adds for each pick. [default: 30000]")
    ] = None,
    max_kernels: Annotated[int | None, Option(help="Keep at most this many kernels.")] = None,
    keep_kernels: Annotated[
        bool | None, Option(help="Drop no kernel; with --init, keep its kernels and their order.")
    ] = None,
    require_parameters: Annotated[
        bool | None,
        Option(help="If only some kernels have parameters, use only those. On by default."),
    ] = None,
    steps: Annotated[int | None, Option(help="Optimiser steps.")] = None,
    batch_size: Annotated[int | None, Option(help="Sizes in each step.")] = None,
    learning_rate: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    samples: Annotated[
        int | None, Option(help="Unmeasured sizes that the teacher labels; 0 for none.")
    ] = None,
    seed: Annotated[int | None, Option(help="The same seed gives the same bytes.")] = None,
    holdout: Annotated[
        float | None, Option(help="The share of sizes to score on; 0 for none. [default: 0.2]")
    ] = None,
    folds: Annotated[
        int | None, Option(help="Cross-validate instead, with this many folds.")
    ] = None,
    init: Annotated[Path | None, Option(help="A selector to fine-tune.")] = None,
    old: Annotated[
        str | None,
        Option(
            "--from", help="Timings, winners or a selector of another GPU or build, as a prior."
        ),
    ] = None,
    meta: Annotated[
        list[str] | None, Option(help="A card entry, NAME=VALUE or NAME:TYPE=VALUE. Repeatable.")
    ] = None,
    workload: flags.Workload = None,
    architecture: flags.Architecture = None,
    cu_count: flags.CuCount = None,
    device_names: flags.DeviceNames = None,
    tensile_version: flags.TensileVersion = None,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Fit, score on held-out sizes, and write a selector folder."""
    from mlp_select.evaluation.job import with_dimensions_of
    from mlp_select.storage.folder import replaceable_files
    from mlp_select.storage.loading import load
    from mlp_select.training.config import Config, load_config
    from mlp_select.training.fit import provenance_entries
    from mlp_select.training.priors import read_prior
    from mlp_select.training.train import train

    # Whatever can be refused is refused before the training, not after it.
    settings = load_config(config) if config else Config()
    settings = settings.replace(**flags.given(context, Config.model_fields))
    if all_types:
        _train_all(context, data, path, settings, meta or [])
        return
    if jobs is not None:
        raise InputError("--jobs trains several problem types at once, so it needs --all")
    replaceable_files(path, force=force)
    options = flags.read_options(context)
    start = load(init, problem_type=options.problem_type, gpu=options.gpu) if init else None
    options = with_dimensions_of(start, options) if start else options
    benchmarks = output.read_and_warn(data, options)
    prior = read_prior(old, benchmarks, options) if old else None
    metadata = _with_entries(provenance_entries(benchmarks, settings, start), meta or [])
    target = flags.given(context, flags.TARGET)
    with output.progress_bar("Training") as progress:
        trained = train(
            benchmarks,
            settings,
            init=start,
            prior=prior,
            progress=progress,
            metadata=metadata,
            **target,
        )
    trained.save(path, force=force)

    for warning in trained.warnings:
        log.warning("%s", warning)
    if json:
        output.print_json(trained.to_dict(path))
    else:
        _print(trained, path, context.params["library"])
