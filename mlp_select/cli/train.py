"""`mlp-select train`."""

import json as jsonlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlp_select.cli import output
from mlp_select.cli.arguments import read_data
from mlp_select.errors import InputError
from mlp_select.evaluation.result import SELECTOR
from mlp_select.inference.metadata import Metadata
from mlp_select.report.tables import score_tables
from mlp_select.store.folder import LOGIC, replaceable_files
from mlp_select.store.loading import load
from mlp_select.tensile.logic_writer import export_errors, export_warnings, retarget
from mlp_select.training.config import Config, load_config
from mlp_select.training.fit import provenance_entries
from mlp_select.workflows.train import Trained, train

log = logging.getLogger(__name__)


def _with_entries(metadata: Metadata, entries: Sequence[str]) -> Metadata:
    """A value is read as JSON where it can be, unless its type is string."""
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


def _print(trained: Trained, folder: Path) -> None:
    if trained.held_out is None:
        print("No sizes were held out, so there is no figure for unseen sizes.\n")
    else:
        output.print_scores(score_tables(trained.held_out))
    selector, measured = trained.selector, trained.measured
    score = measured.scores[SELECTOR]
    figures = (
        f"agreement {score.agreement:.3f}"
        if score.mean is None
        else f"mean {score.mean:.3f}, worst {score.worst:.3f}"
    )
    print(
        f"The shipped model, on all {len(measured.trained_on):,} measured sizes, which it was "
        f"trained on: {figures}.\nTensile's clamp puts the ceiling at {trained.ceiling:.3f}.\n"
        f"Wrote {folder}: {len(selector.kernels)} of {len(measured.benchmarks.kernels):,} kernels, "
        f"{selector.network.macs:,} multiply-adds."
    )
    if missing := export_errors(selector.solutions):
        print(f"No {LOGIC}: {'; '.join(missing)}. `mlp-select export` then writes one.")
    else:
        print(output.HOW_TO_ENABLE.format(path=folder / LOGIC))


def run(
    data: Sequence[str],
    folder: Path,
    preset: str | None,
    settings: Mapping[str, Any],
    reading: Mapping[str, Any],
    target: Mapping[str, Any],
    init_path: Path | None,
    entries: Sequence[str],
    *,
    force: bool,
    json: bool,
) -> None:
    # Whatever can be refused is refused before the training, not after it.
    config = (load_config(preset) if preset else Config()).replace(**settings)
    replaceable_files(folder, force=force)
    choice = {name: reading.get(name) for name in ("problem_type", "gpu")}
    init = load(init_path, **choice) if init_path else None
    benchmarks = read_data(data, reading)
    retarget(benchmarks.solutions, **target)
    metadata = _with_entries(provenance_entries(benchmarks, config, init), entries)

    with output.progress_bar("Training") as progress:
        trained = train(benchmarks, config, init=init, progress=progress)
    kernels = retarget(trained.selector.solutions, **target)
    missing = export_errors(kernels)
    trained = replace(
        trained,
        selector=trained.selector.replace(solutions=kernels, metadata=metadata),
        warnings=(*trained.warnings, *(() if missing else export_warnings(kernels))),
    )
    trained.save(folder, force=force)

    for warning in trained.warnings:
        log.warning("%s", warning)
    if not json:
        return _print(trained, folder)
    return output.print_json(
        {
            "folder": str(folder),
            "kernels": len(kernels),
            "macs": trained.selector.network.macs,
            **trained.selector.provenance.scores,
            "logic": None if missing else str(folder / LOGIC),
            "logic_needs": missing,
            "warnings": trained.warnings,
        }
    )
