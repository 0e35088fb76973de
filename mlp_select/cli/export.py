"""`mlp-select export`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlp_select.cli import output
from mlp_select.errors import InputError
from mlp_select.exporters.logic import export_logic
from mlp_select.exporters.runtime import export_runtime
from mlp_select.store.loading import load


def run(
    path: Path,
    file: Path,
    into: Path | None,
    options: Mapping[str, Any],
    *,
    force: bool,
    json: bool,
) -> None:
    if into and options:
        raise InputError(
            f"--into changes only the network, so --{min(options).replace('_', '-')} does not apply"
        )
    selector = load(path)
    if into:
        export_runtime(selector, file, into=into, force=force)
        advice = f"Put it in the place of {into.name} in a copy of the library folder, point\n"
        advice += (
            "HIPBLASLT_TENSILE_LIBPATH there, and run with TENSILE_SOLUTION_SELECTION_METHOD=1."
        )
    else:
        export_logic(selector, file, force=force, **options)
        advice = output.HOW_TO_ENABLE.format(path=file)
    if json:
        output.print_json({"file": str(file), "kernels": len(selector.kernels)})
    else:
        print(f"Wrote {file}, with {len(selector.kernels)} kernels.\n{advice}")
