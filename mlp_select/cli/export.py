"""`mlp-select export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from mlp_select.cli import flags, output
from mlp_select.errors import InputError


def export(
    context: Context,
    selector: flags.SelectorPath,
    path: Annotated[Path, Option("--output", "-o", help="The file to write.")],
    into: Annotated[
        Path | None, Option(help="A built runtime file to copy, with only its network replaced.")
    ] = None,
    solutions: flags.Solutions = None,
    architecture: flags.Architecture = None,
    cu_count: flags.CuCount = None,
    device_names: flags.DeviceNames = None,
    tensile_version: flags.TensileVersion = None,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Write a logic file, or a built runtime file with a new network."""
    from mlp_select.exporters.logic import export_logic
    from mlp_select.exporters.runtime import export_runtime
    from mlp_select.store.loading import load

    options = flags.given(context, ("solutions", *flags.TARGET))
    if into and options:
        raise InputError(
            f"--into changes only the network, so --{min(options).replace('_', '-')} does not apply"
        )
    loaded = load(selector)
    if into:
        export_runtime(loaded, path, into=into, force=force)
        advice = f"Put it in the place of {into.name} in a copy of the library folder, point\n"
        advice += (
            "HIPBLASLT_TENSILE_LIBPATH there, and run with TENSILE_SOLUTION_SELECTION_METHOD=1."
        )
    else:
        export_logic(loaded, path, force=force, **options)
        advice = output.HOW_TO_ENABLE.format(path=path)
    if json:
        output.print_json({"file": str(path), "kernels": len(loaded.kernels)})
    else:
        print(f"Wrote {path}, with {len(loaded.kernels)} kernels.\n{advice}")
