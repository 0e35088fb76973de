"""The flags that several commands share.

A group of flags is declared once here. `with_groups` adds groups to a command, which then gets the
flags that were given as one mapping, ready to pass on as keywords.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

DATA_HELP = "Benchmark files, folders or globs; or `simulated`, or `simulated:SIZESxKERNELS`."
Data = Annotated[list[str], Argument(help=DATA_HELP)]
SelectorPath = Annotated[
    Path, Argument(help="A selector folder, or a library, logic or runtime file.")
]
ProblemType = Annotated[
    str | None, Option(help="Which problem type, if there are several, such as 'TN bf16'.")
]
Gpu = Annotated[str | None, Option(help="Which GPU, if there are several, such as gfx942.")]
Solutions = Annotated[
    list[str] | None, Option(help="A file or folder with kernels' parameters. Repeatable.")
]
Dims = Annotated[
    str | None,
    Option(
        help="For other kernels than GEMMs: the columns that describe a problem, such as "
        "batch,seq_len,dtype. The other columns identify the kernel."
    ),
]
Constraints = Annotated[
    list[str] | None,
    Option(
        "--constraint",
        help="What must hold of a problem and a kernel's settings, such as 'n % block == 0'. "
        "Repeatable.",
    ),
]
Workload = Annotated[Path | None, Option(help="A call log, profile, TunableOp CSV or size list.")]
Force = Annotated[bool, Option("--force", help="Replace an earlier output.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]

Sources = Annotated[
    list[str],
    Argument(
        help="hipBLASLt logs (calls.%i.log names every process's), PyTorch traces, a model's "
        "config.json, TunableOp files or lists of sizes, in any mix."
    ),
]

Group = Mapping[str, Any]  # The annotation of each flag, by the name of its keyword.

# These are the options of `read_benchmarks`, but for the workload.
READING: Group = {
    "dims": Dims,
    "unit": Annotated[
        str | None,
        Option(help="For a table whose header has none: s, ms, us, ns, mflops, gflops or tflops."),
    ],
    "time_column": Annotated[
        list[str] | None,
        Option(help="A table's column of times or rates. If several are named, each is a kernel."),
    ],
    "problem_type": ProblemType,
    "gpu": Gpu,
    "exclude": Annotated[
        list[str] | None,
        Option(help="A kernel to leave out, a pattern, or a file of them. Repeatable."),
    ],
    "solutions": Solutions,
    "library": Annotated[
        Path | None,
        Option(help="An installed library, for the shapes and size conditions of a log's kernels."),
    ],
    "kernel_columns": Annotated[
        list[str] | None,
        Option(help="A table's columns that tell kernels apart, such as BLOCK_M,num_warps."),
    ],
    "triton_key": Annotated[
        str | None,
        Option(help="The fields of the key in Triton's cache, such as M,N,K; _ passes over one."),
    ],
    "pool": Annotated[
        list[str] | None,
        Option(
            help="Columns whose rows count as repeats, even if they change the winner. `precision` "
            "lets kernels of different precisions compete, and `files` pools files that disagree."
        ),
    ],
}
# These say what a logic file is built for.
TARGET: Group = {
    "architecture": Annotated[
        str | None, Option(help="Such as gfx942, if the solutions name none.")
    ],
    "cu_count": Annotated[
        int | None,
        Option(
            help="Serve only devices with this many compute units. Without it, an ordinary "
            "library for a device's exact count answers first."
        ),
    ],
    "device_names": Annotated[
        list[str] | None,
        Option(
            "--device-name",
            help="For the logic file's DeviceNames, such as 'Device 75a0'. Repeatable.",
        ),
    ],
    "tensile_version": Annotated[str | None, Option(help="As x.y.z, if the solutions give none.")],
}
# These are the options of `read_workload`.
MODEL: Group = {
    "tp": Annotated[
        int | None,
        Option(help="The tensor-parallel ranks that a model's config is split over. [default: 1]"),
    ],
    "tokens": Annotated[
        str | None,
        Option(
            help="The token counts for a model's config, such as 1,2,4. [default: the batch sizes "
            "that vLLM captures, and a spread of prefill sizes]"
        ),
    ],
    "decode_weight": Annotated[
        float | None,
        Option(
            help="Count each call of up to 512 tokens this many times. A log understates decode, "
            "since a replayed graph makes no hipBLASLt call."
        ),
    ],
}
# These say how `tune` and `check` take their timings.
BENCH: Group = {
    "devices": Annotated[
        str | None, Option(help="The GPUs to time on, such as 0,1,2,3. They must be alike.")
    ],
    "bench": Annotated[
        Path | None, Option(help="hipblaslt-bench. [default: on PATH, or below ROCM_PATH]")
    ],
    "rotating": Annotated[
        int | None,
        Option(help="The MiB of operands that the bench rotates through, to miss the cache."),
    ],
    "iterations": Annotated[
        int | None, Option(help="The calls that the bench averages for a timing.")
    ],
    "initialization": Annotated[
        str | None, Option(help="The operands' values, such as trig_float, hpl or rand_int.")
    ],
    "match_log": Annotated[
        bool | None, Option(help="Stop if the stock picks are not those in the log. On by default.")
    ],
    "gpu": Annotated[
        str | None, Option(help="What the program does not say, such as 38cu for a partition.")
    ],
    "timeout": Annotated[
        str | None, Option(help="How long one timing may take. [default: from the pace so far]")
    ],
}


def given(**values: Any) -> dict[str, Any]:
    """Return the values of the flags that were given."""
    return {name: value for name, value in values.items() if value not in (None, (), [])}


def with_groups(**groups: Group) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the flags of each group, in place of its parameter of the group's name."""
    flags = {name: annotation for own in groups.values() for name, annotation in own.items()}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def run(**arguments: Any) -> None:
            for parameter, own in groups.items():
                arguments[parameter] = given(**{name: arguments.pop(name) for name in own})
            command(**arguments)

        # Typer takes the flags from the signature, and their types from the annotations.
        parameters = inspect.signature(command, eval_str=True).parameters.values()
        keyword = inspect.Parameter.KEYWORD_ONLY
        added = (inspect.Parameter(x, keyword, default=None, annotation=flags[x]) for x in flags)
        kept = [x for x in parameters if x.name not in groups]
        run.__signature__ = inspect.Signature([*kept, *added])  # type: ignore[attr-defined]
        run.__annotations__ = {x.name: x.annotation for x in kept} | flags
        return run

    return decorate
