"""`mlp-select export`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from mlp_select.cli import flags, output

_OPTIONS = ("to", "into", "workload", "validators", "revision", "library", "workspace", "prefix")
_ADVICE = {
    "logic": output.HOW_TO_ENABLE,
    "runtime": "Put it in the place of the original in a copy of the library folder, point\n"
    "HIPBLASLT_TENSILE_LIBPATH there, and run with TENSILE_SOLUTION_SELECTION_METHOD=1.",
    "override": "To use it:\n\nexport HIPBLASLT_TUNING_OVERRIDE_FILE={path}",
    "tunableop": "PyTorch puts the device's number into the name, so copy the file to {first}\n"
    "and so on, once for each device. Then:\n\n"
    "export PYTORCH_TUNABLEOP_ENABLED=1 PYTORCH_TUNABLEOP_TUNING=0\n"
    "export PYTORCH_TUNABLEOP_FILENAME={path}",
    "c": "Include it in C99 or C++, and link with -lm.",
    "onnx": "It takes int64 `sizes` [rows, (M, N, batch, K)], and gives `pick` and `logits`.",
}


def export(
    context: Context,
    selector: Annotated[
        Path, Argument(help="A selector. For override and tunableop, also a folder of them.")
    ],
    path: Annotated[Path, Option("--output", "-o", help="The file to write.")],
    to: Annotated[
        str | None,
        Option(help="logic, runtime, override, tunableop, c or onnx. [default: by the ending]"),
    ] = None,
    into: Annotated[
        Path | None, Option(help="A built runtime file to copy, with only its network replaced.")
    ] = None,
    workload: Annotated[
        Path | None, Option(help="The calls to write rows for. [default: the measured sizes]")
    ] = None,
    validators: Annotated[
        Path | None,
        Option(help="A TunableOp result file of the target machine. [default: the workload]"),
    ] = None,
    revision: Annotated[
        str | None, Option(help="hipBLASLt's git version, if the selector does not know it.")
    ] = None,
    library: Annotated[
        Path | None, Option(help="The install, against which each row's solution is checked.")
    ] = None,
    workspace: Annotated[
        str | None, Option(help="The least workspace that any caller gives. [default: 32MiB]")
    ] = None,
    prefix: Annotated[
        str | None, Option(help="What the C names start with. [default: mlp_select]")
    ] = None,
    solutions: flags.Solutions = None,
    architecture: flags.Architecture = None,
    cu_count: flags.CuCount = None,
    device_names: flags.DeviceNames = None,
    tensile_version: flags.TensileVersion = None,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Write one file for hipBLASLt, PyTorch, C or ONNX."""
    from mlp_select.workflows.export import export

    options = flags.given(context, (*_OPTIONS, "solutions", *flags.TARGET))
    exported = export(selector, path, force=force, **options)
    if json:
        output.print_json(exported.to_dict())
        return
    if exported.rows is None:
        print(f"Wrote {path}, with {exported.kernels} kernels.")
    else:
        print(
            f"Wrote {path}, with a solution for {exported.rows:,} sizes; "
            f"{exported.left:,} more stay with the library's own choice."
        )
    first = path.with_stem(f"{path.stem}0").name
    print(_ADVICE[exported.format].format(path=shlex.quote(str(path.absolute())), first=first))
