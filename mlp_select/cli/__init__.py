"""The command line's arguments. The work is imported per command, so that `--help` is quick."""

import logging
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from mlp_select import __version__
from mlp_select.errors import InputError, TrainingError

app = typer.Typer(
    help="Train the MLP that TensileLite and hipBLASLt use to pick a GEMM kernel.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_DATA_HELP = "Benchmark files, folders or globs; or `simulated`, or `simulated:SIZESxKERNELS`."
Data = Annotated[list[str], Argument(help=_DATA_HELP)]
SelectorPath = Annotated[
    Path, Argument(help="A selector folder, or a library, logic or runtime file.")
]
Unit = Annotated[
    str | None,
    Option(help="For a long CSV whose header has none: s, ms, us, ns, mflops, gflops or tflops."),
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
Workload = Annotated[Path | None, Option(help="A call log, profile, TunableOp CSV or size list.")]
Architecture = Annotated[str | None, Option(help="Such as gfx942, if the solutions name none.")]
CuCount = Annotated[
    int | None,
    Option(
        help="Serve only devices with this many compute units. Without it, an ordinary "
        "library for a device's exact count answers first."
    ),
]
TensileVersion = Annotated[str | None, Option(help="As x.y.z, if the solutions give none.")]
Force = Annotated[bool, Option("--force", help="Replace an earlier output.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"mlp-select {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


@app.command()
def train(
    data: Data,
    output: Annotated[Path, Option("--output", "-o", help="The selector folder to write.")],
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
    meta: Annotated[
        list[str] | None, Option(help="A card entry, NAME=VALUE or NAME:TYPE=VALUE. Repeatable.")
    ] = None,
    unit: Unit = None,
    problem_type: ProblemType = None,
    gpu: Gpu = None,
    exclude: Exclude = None,
    solutions: Solutions = None,
    workload: Workload = None,
    architecture: Architecture = None,
    cu_count: CuCount = None,
    tensile_version: TensileVersion = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Fit, score on held-out sizes, and write a selector folder."""
    from mlp_select.cli.train import run

    settings = _given(
        blocks=blocks, encoder=encoder, max_macs=max_macs, max_kernels=max_kernels,
        keep_kernels=keep_kernels, require_parameters=require_parameters, steps=steps,
        batch_size=batch_size, learning_rate=learning_rate, samples=samples, seed=seed,
        holdout=holdout, folds=folds,
    )  # fmt: skip
    reading = _given(
        unit=unit,
        problem_type=problem_type,
        gpu=gpu,
        exclude=exclude,
        solutions=solutions,
        workload=workload,
    )
    target = _given(architecture=architecture, cu_count=cu_count, version=tensile_version)
    run(data, output, config, settings, reading, target, init, meta or [], force=force, json=json)


@app.command()
def select(
    selector: SelectorPath,
    sizes: Annotated[
        list[str], Argument(help="MxNxK, MxNxBATCHxK, m=..,n=..,k=.., or files of sizes.")
    ],
    top: Annotated[
        int | None, Option(min=1, help="Also rank this many kernels that can run each size.")
    ] = None,
    explain: Annotated[
        bool, Option("--explain", help="Show runners-up, margin and nearest measured sizes.")
    ] = False,
    problem_type: ProblemType = None,
    gpu: Gpu = None,
    csv: Annotated[bool, Option("--csv", help="Print the result as CSV.")] = False,
    json: Json = False,
) -> None:
    """Show the kernel that the runtime would launch for each size."""
    from mlp_select.cli.select import run

    run(selector, sizes, top, problem_type, gpu, explain=explain, csv=csv, json=json)


@app.command()
def evaluate(
    selector: SelectorPath,
    data: Data,
    folds: Annotated[
        int | None,
        Option(min=2, help="Cross-validate the selector's config instead, with this many folds."),
    ] = None,
    against: Annotated[
        Path | None, Option(help="An older selector, or a GridBased logic file.")
    ] = None,
    max_slowdown: Annotated[
        float | None,
        Option(
            min=0,
            max=1,
            help="With --against, exit with 1 if any size loses more than this share of its speed.",
        ),
    ] = None,
    report: Annotated[Path | None, Option(help="Also write an HTML report.")] = None,
    unit: Unit = None,
    problem_type: ProblemType = None,
    gpu: Gpu = None,
    exclude: Exclude = None,
    solutions: Solutions = None,
    workload: Workload = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Score a selector against measurements and baselines."""
    from mlp_select.cli.evaluate import run

    reading = _given(
        unit=unit,
        problem_type=problem_type,
        gpu=gpu,
        exclude=exclude,
        solutions=solutions,
        workload=workload,
    )
    if not run(
        selector, data, reading, folds, against, max_slowdown, report, force=force, json=json
    ):
        raise typer.Exit(1)


@app.command()
def export(
    selector: SelectorPath,
    output: Annotated[Path, Option("--output", "-o", help="The file to write.")],
    into: Annotated[
        Path | None, Option(help="A built runtime file to copy, with only its network replaced.")
    ] = None,
    solutions: Solutions = None,
    architecture: Architecture = None,
    cu_count: CuCount = None,
    tensile_version: TensileVersion = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Write a logic file, or a built runtime file with a new network."""
    from mlp_select.cli.export import run

    options = _given(
        solutions=solutions,
        architecture=architecture,
        cu_count=cu_count,
        tensile_version=tensile_version,
    )
    run(selector, output, into, options, force=force, json=json)


@app.command()
def inspect(
    files: Annotated[list[str], Argument(help=f"A selector or a workload. Or: {_DATA_HELP}")],
    unit: Unit = None,
    problem_type: ProblemType = None,
    gpu: Gpu = None,
    exclude: Exclude = None,
    solutions: Solutions = None,
    json: Json = False,
) -> None:
    """Validate and describe a selector or benchmark files."""
    from mlp_select.cli.inspect import run

    run(
        files,
        _given(unit=unit, problem_type=problem_type, gpu=gpu, exclude=exclude, solutions=solutions),
        json=json,
    )


@app.command()
def suggest(
    selector: SelectorPath,
    count: Annotated[int, Option("--count", "-n", min=1, help="How many sizes.")] = 20,
    workload: Workload = None,
    problem_type: ProblemType = None,
    gpu: Gpu = None,
    json: Json = False,
) -> None:
    """Name the sizes most worth benchmarking next, as a Tensile config takes them."""
    from mlp_select.cli.suggest import run

    run(selector, count, workload, problem_type, gpu, json=json)


def main() -> None:
    """Exit with 0, with 1 if a size exceeds `--max-slowdown`, or with 2 after an error."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    logging.getLogger("mlp_select").handlers = [handler]
    logging.getLogger("mlp_select").propagate = False
    try:
        app(prog_name="mlp-select")
    except (InputError, TrainingError) as error:
        message = str(error)
    except OSError as error:
        message = ": ".join(
            map(os.fspath, filter(None, (error.filename, error.strerror or str(error))))
        )
    except MemoryError:
        message = "out of memory"
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)
