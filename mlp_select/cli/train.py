"""The command `mlp-select train`."""

from __future__ import annotations

import json as jsonlib
import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from mlp_select.cli import flags, output
from mlp_select.cli.inspect import print_results
from mlp_select.errors import InputError

if TYPE_CHECKING:
    from mlp_select.training.train import Trained
    from mlp_select.training.train_all import TrainedAll

log = logging.getLogger(__name__)

# These flags override the keys of the config.
_SETTINGS: flags.Group = {
    "blocks": Annotated[
        str | None, Option(help="Exactly these blocks, as HIDDENxOUT,...; or none.")
    ],
    "encoder": Annotated[
        bool | None,
        Option(help="Start with the fixed encoder blocks. On unless --blocks is given."),
    ],
    "ranges": Annotated[
        bool | None, Option(help="Tell apart sizes past Tensile's clamp. On by default.")
    ],
    "max_macs": Annotated[int | None, Option(help="Multiply-adds for each pick. [default: 30000]")],
    "max_kernels": Annotated[int | None, Option(help="Keep at most this many kernels.")],
    "keep_kernels": Annotated[
        bool | None, Option(help="Drop no kernel; with --init, keep its kernels and their order.")
    ],
    "require_parameters": Annotated[
        bool | None,
        Option(help="If only some kernels have parameters, use only those. On by default."),
    ],
    "steps": Annotated[int | None, Option(help="Optimiser steps.")],
    "batch_size": Annotated[int | None, Option(help="Sizes in each step.")],
    "learning_rate": Annotated[float | None, Option(help="The peak learning rate.")],
    "samples": Annotated[
        int | None, Option(help="Unmeasured sizes that the teacher labels; 0 for none.")
    ],
    "seed": Annotated[int | None, Option(help="The same seed gives the same bytes.")],
    "holdout": Annotated[
        float | None, Option(help="The share of sizes to score on; 0 for none. [default: 0.2]")
    ],
    "folds": Annotated[int | None, Option(help="Cross-validate instead, with this many folds.")],
}


def _entries(typed: Sequence[str]) -> dict[str, object]:
    """Parse the entries of `--meta`. A value is read as JSON if it can be, or else as text."""
    from mlp_select.model.metadata import Entry, Metadata

    entries: dict[str, object] = {}
    for entry in typed:
        left, equals, text = entry.partition("=")
        name, _, type = left.partition(":")
        if not equals:
            raise InputError(f"--meta {entry}: expected NAME=VALUE or NAME:TYPE=VALUE")
        listed = f"[{text}]" if type.endswith("[]") and not text.startswith("[") else text
        try:
            value = text if type == "string" else jsonlib.loads(listed, parse_constant=str)
        except ValueError:
            value = text
        own = {name: Entry(type, value) if type else value}
        try:
            Metadata(entries).update(own)
        except TypeError as error:
            raise InputError(f"--meta {error}") from None
        entries |= own
    return entries


def _how_to_deploy(folder: Path, library: Path | None) -> str:
    words = ["mlp-select", "deploy", str(folder), *(["--library", str(library)] if library else [])]
    return f"To use it with the installed library: {shlex.join(words)} -o NEW"


def _print(trained: Trained, folder: Path, library: Path | None) -> None:
    from mlp_select.evaluation.tables import score_tables
    from mlp_select.evaluation.verdict import is_no_better, verdict
    from mlp_select.training.priors import prior_remark

    if roles := str(trained.measured.benchmarks.roles):
        print(f"Columns: {roles}.\n")
    if trained.held_out is None:
        print("No sizes were held out, so there is no figure for unseen sizes.\n")
    else:
        print(f"{verdict(trained.selector, trained.held_out)}\n")
        output.print_tables(score_tables(trained.held_out))
    if trained.prior_used is not None:
        print(f"{prior_remark(trained.prior_used)}.")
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
    if trained.held_out is not None and is_no_better(trained.held_out):
        print("Its report.html shows where the picks lose.")
    elif not selector.space.is_gemm:
        print(f"To pick with it: {shlex.join(['mlp-select', 'select', str(folder)])} PROBLEMS.csv")
    elif trained.logic_needs and any(kernel.index is not None for kernel in selector.solutions):
        print(_how_to_deploy(folder, library))
    elif missing := trained.logic_needs:
        print(f"No logic.yaml: {'; '.join(missing)}. `mlp-select export` then writes one.")
    else:
        print(output.HOW_TO_ENABLE.format(path=folder / "logic.yaml"))


def _print_all(trained: TrainedAll, library: Path | None) -> None:
    from mlp_select.storage.folder import INDEX

    if roles := str(trained.roles):
        print(f"Columns: {roles}.\n")
    print_results(trained.results)
    index = trained.folder / INDEX
    print(f"Wrote {index}, with a verdict on each selector and a link to its report.")
    if any(result.has_indices and not result.has_logic for result in trained.results):
        print(_how_to_deploy(trained.folder, library))


@flags.with_groups(settings=_SETTINGS, options={**flags.TARGET, **flags.READING})
def train(
    data: flags.Data,
    path: Annotated[Path, Option("--output", "-o", help="The selector folder to write.")],
    settings: dict[str, Any],
    options: dict[str, Any],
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
    init: Annotated[Path | None, Option(help="A selector to fine-tune.")] = None,
    prior: Annotated[
        str | None,
        Option(
            "--from", help="Timings, winners or a selector of another GPU or build, as a prior."
        ),
    ] = None,
    meta: Annotated[
        list[str] | None, Option(help="A card entry, NAME=VALUE or NAME:TYPE=VALUE. Repeatable.")
    ] = None,
    constraints: flags.Constraints = None,
    workload: flags.Workload = None,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Fit, score on held-out sizes, and write a selector folder."""
    from mlp_select.data.read import warn_about_data
    from mlp_select.training.config import Config, load_config
    from mlp_select.training.train import train_folder

    if all_types and init:
        raise InputError("--init fine-tunes one selector, so it cannot go with --all")
    if jobs is not None and not all_types:
        raise InputError("--jobs trains several problem types at once, so it needs --all")
    recipe = (load_config(config) if config else Config()).replace(**settings)
    options |= flags.given(workload=workload, prior=prior, constraints=constraints, force=force)
    options["metadata"] = _entries(meta or [])

    if all_types:
        from mlp_select.training.train_all import train_all

        with output.progress_bar("Training") as progress:
            every = train_all(data, path, recipe, jobs=jobs, progress=progress, **options)
        warn_about_data(every.notes, simulated=every.simulated)
        if json:
            output.print_json({"folder": str(path), **every.to_dict()})
        else:
            _print_all(every, options.get("library"))
        if not every.folders:
            raise InputError("no problem type could be trained")
        return

    with output.progress_bar("Training") as progress:
        trained = train_folder(data, path, recipe, init=init, progress=progress, **options)
    for warning in trained.warnings:
        log.warning("%s", warning)
    if json:
        output.print_json(trained.to_dict(path))
    else:
        _print(trained, path, options.get("library"))
