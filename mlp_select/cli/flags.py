"""Flags that several commands share."""

from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

if TYPE_CHECKING:
    from mlp_select.workflows.reading import ReadOptions

TARGET = ("architecture", "cu_count", "device_names", "tensile_version")

DATA_HELP = "Benchmark files, folders or globs; or `simulated`, or `simulated:SIZESxKERNELS`."
Data = Annotated[list[str], Argument(help=DATA_HELP)]
SelectorPath = Annotated[
    Path, Argument(help="A selector folder, or a library, logic or runtime file.")
]
Unit = Annotated[
    str | None,
    Option(help="For a table whose header has none: s, ms, us, ns, mflops, gflops or tflops."),
]
ProblemType = Annotated[
    str | None, Option(help="Which problem type, if there are several, such as 'TN bf16'.")
]
Gpu = Annotated[str | None, Option(help="Which GPU, if there are several, such as gfx942.")]
Exclude = Annotated[
    list[str] | None,
    Option(help="A kernel to leave out, a pattern, or a file of them. Repeatable."),
]
Solutions = Annotated[
    list[str] | None, Option(help="A file or folder with kernels' parameters. Repeatable.")
]
KernelColumns = Annotated[
    list[str] | None,
    Option(help="A table's columns that tell kernels apart, such as BLOCK_M,num_warps."),
]
TritonKey = Annotated[
    str | None,
    Option(help="The fields of the key in Triton's cache, such as M,N,K; _ passes over one."),
]
Library = Annotated[
    Path | None,
    Option(help="An installed library, for the shapes and size conditions of a log's kernels."),
]
Workload = Annotated[Path | None, Option(help="A call log, profile, TunableOp CSV or size list.")]
Architecture = Annotated[str | None, Option(help="Such as gfx942, if the solutions name none.")]
CuCount = Annotated[
    int | None,
    Option(
        help="Serve only devices with this many compute units. Without it, an ordinary "
        "library for a device's exact count answers first."
    ),
]
DeviceNames = Annotated[
    list[str] | None,
    Option(
        "--device-name",
        "--device-names",
        help="For the logic file's DeviceNames, such as 'Device 75a0'. Repeatable.",
    ),
]
TensileVersion = Annotated[str | None, Option(help="As x.y.z, if the solutions give none.")]
Force = Annotated[bool, Option("--force", help="Replace an earlier output.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def given(context: Context, names: Iterable[str]) -> dict[str, Any]:
    """Those of the command's flags that have one of these names, and were given."""
    values = {name: context.params.get(name) for name in names}
    return {name: value for name, value in values.items() if value not in (None, (), [])}


def read_options(context: Context) -> "ReadOptions":
    from mlp_select.workflows.reading import ReadOptions

    return ReadOptions(**given(context, (field.name for field in fields(ReadOptions))))
