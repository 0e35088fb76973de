"""The flags that several commands share."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

if TYPE_CHECKING:
    from mlp_select.data.sources import ReadOptions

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
Dims = Annotated[
    str | None,
    Option(
        help="For other kernels than GEMMs: the columns that describe a problem, such as "
        "batch,seq_len,dtype. The other columns identify the kernel."
    ),
]
Pool = Annotated[
    list[str] | None,
    Option(
        help="Columns whose rows count as repeats, even if they change the winner. `precision` "
        "lets kernels of different precisions compete."
    ),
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

# These flags fill `ReadOptions`. A command that takes a workload declares that flag itself.
_READ_FLAGS = {
    "dims": Dims,
    "unit": Unit,
    "problem_type": ProblemType,
    "gpu": Gpu,
    "exclude": Exclude,
    "solutions": Solutions,
    "library": Library,
    "kernel_columns": KernelColumns,
    "triton_key": TritonKey,
    "pool": Pool,
}


def with_read_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags of reading. It gets their values from `read_options(context)`."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        command(**{name: x for name, x in arguments.items() if name not in _READ_FLAGS})

    # Typer takes the flags from the signature and their types from the annotations.
    own = inspect.signature(command, eval_str=True)
    keyword = inspect.Parameter.KEYWORD_ONLY
    added = (
        inspect.Parameter(x, keyword, default=None, annotation=y) for x, y in _READ_FLAGS.items()
    )
    run.__signature__ = own.replace(parameters=[*own.parameters.values(), *added])  # type: ignore[attr-defined]
    run.__annotations__ = command.__annotations__ | _READ_FLAGS
    return run


def given(context: Context, names: Iterable[str]) -> dict[str, Any]:
    """Return the values of the flags that have one of these names and were given."""
    values = {name: context.params.get(name) for name in names}
    return {name: value for name, value in values.items() if value not in (None, (), [])}


def read_options(context: Context) -> "ReadOptions":
    """Return what the command's flags say about reading."""
    from mlp_select.data.sources import ReadOptions

    return ReadOptions(**given(context, (field.name for field in fields(ReadOptions))))
