"""`mlp-select export`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mlp_select.cli import flags, output

if TYPE_CHECKING:
    from mlp_select.exporters.export import Exported

_ADVICE = {
    "library": "It is Tensile's MLPClassification library, which `ms.load` reads.\n"
    "A hipBLASLt build takes --to logic instead, and an installed library `mlp-select deploy`.",
    "logic": output.HOW_TO_ENABLE,
    "runtime": "Put it in the place of the original in a copy of the library folder, point\n"
    "HIPBLASLT_TENSILE_LIBPATH there, and run with TENSILE_SOLUTION_SELECTION_METHOD=1.",
    "override": "To use it:\n\nexport HIPBLASLT_TUNING_OVERRIDE_FILE={path}",
    "tunableop": "PyTorch puts the device's number into the name, so copy the file to {first}\n"
    "and so on, once for each device. Then:\n\n"
    "export PYTORCH_TUNABLEOP_ENABLED=1 PYTORCH_TUNABLEOP_TUNING=0\n"
    "export PYTORCH_TUNABLEOP_FILENAME={path}",
    "vllm": "To use them:\n\nexport VLLM_TUNED_CONFIG_FOLDER={path}",
    "c": "Include it in C99 or C++, and link with -lm.",
    "onnx": "It takes int64 `sizes`, a row for each problem, and gives `pick` and `logits`.",
}


# Each format takes some of these.
_OPTIONS: flags.Group = {
    "into": Annotated[
        Path | None, Option(help="A built runtime file to copy, with only its network replaced.")
    ],
    "workload": Annotated[
        Path | None,
        Option(
            help="The calls to write rows for; for vllm, a model's config.json. [default: the "
            "measured sizes]"
        ),
    ],
    "validators": Annotated[
        Path | None,
        Option(help="A TunableOp result file of the target machine. [default: the workload]"),
    ],
    "revision": Annotated[
        str | None, Option(help="hipBLASLt's git version, if the selector does not know it.")
    ],
    "library": Annotated[
        Path | None, Option(help="The install, against which each row's solution is checked.")
    ],
    "workspace": Annotated[
        str | None,
        Option(
            help="The least workspace that any caller gives. [default: 32MiB, or less if logged]"
        ),
    ],
    "shapes": Annotated[
        list[str] | None,
        Option(help="For vllm: experts x intermediate sizes to write, such as 8x3584,64x1280."),
    ],
    "tp": Annotated[
        int | None, Option(help="For vllm: the ranks that the workload's model is split over.")
    ],
    "prefix": Annotated[
        str | None, Option(help="What the C names start with. [default: mlp_select]")
    ],
    "solutions": flags.Solutions,
}


def _summary(exported: Exported) -> str:
    if exported.files is not None:
        predicted = exported.predicted or {}
        lines = [f"  {name}: {len(counts)} predicted" for name, counts in predicted.items()]
        count = sum(map(len, predicted.values()))
        verdict = f"{count:,} are predictions that were never timed; predictions.jsonl lists them:"
        start = f"Wrote {exported.file}, with {len(exported.files):,} files and {exported.rows:,}"
        return "\n".join(
            [f"{start} entries. {verdict if count else 'None is a prediction.'}", *lines]
        )
    if exported.rows is None:
        return f"Wrote {exported.file}, with {exported.kernels} kernels."
    return (
        f"Wrote {exported.file}, with a solution for {exported.rows:,} sizes; "
        f"{exported.left:,} more stay with the library's own choice."
    )


@flags.with_groups(options={**_OPTIONS, **flags.TARGET})
def export(
    selector: Annotated[
        Path, Argument(help="A selector. For override, tunableop and vllm, also a folder of them.")
    ],
    path: Annotated[Path, Option("--output", "-o", help="The file to write; for vllm, a folder.")],
    options: dict[str, Any],
    to: Annotated[
        str | None,
        Option(
            help="library, logic, runtime, override, tunableop, vllm, c or onnx. [default: by the "
            "other flags, or the file's name]"
        ),
    ] = None,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Write a selector for Tensile, hipBLASLt, PyTorch, vLLM, C or ONNX."""
    from mlp_select.exporters.export import export

    exported = export(selector, path, to=to, force=force, **options)
    if json:
        output.print_json(exported.to_dict())
        return
    first = f"{path.stem}0{path.suffix}"
    print(_summary(exported))
    print(_ADVICE[exported.format].format(path=shlex.quote(str(path.absolute())), first=first))
