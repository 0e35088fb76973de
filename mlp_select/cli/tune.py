"""`mlp-select tune`."""

from __future__ import annotations

import logging
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from mlp_select.cli import flags, output

log = logging.getLogger(__name__)

_INTERRUPTED = 130


def _clock(seconds: float) -> str:
    minutes, rest = divmod(max(round(seconds), 0), 60)
    return f"{minutes}:{rest:02}"


@contextmanager
def _status() -> Iterator[Callable[[str, float], None]]:
    """A line for each step, and on a terminal a clock below them."""
    from rich.console import Console
    from rich.live import Live

    console, end = Console(stderr=True, markup=False, highlight=False, soft_wrap=True), 0.0

    def say(text: str, left: float) -> None:
        nonlocal end
        end = time.monotonic() + left
        console.print(f"[{_clock(left)} left] {text.removeprefix('unknown: ')}", emoji=False)

    def clock() -> str:
        return f"{_clock(end - time.monotonic())} left" if end > time.monotonic() else ""

    with Live(console=console, get_renderable=clock, transient=True, redirect_stdout=False):
        yield say


@contextmanager
def _resumable(timings: Path) -> Iterator[None]:
    """A job scheduler's SIGTERM ends the benchmark too, as Ctrl-C does."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        print(f"stopped; the same command goes on from {timings}", file=sys.stderr)
        raise Exit(_INTERRUPTED) from None
    finally:
        signal.signal(signal.SIGTERM, previous)


def _print_plan(plan: Mapping[str, Any]) -> None:
    print(f"Program: {plan['program'] or 'not found'}")
    if plan["library"]:
        print(f"Library: {plan['library']}")
    print(f"Budget: {_clock(plan['budget'])}\n")
    header = ("problem type", "calls", "sizes", "share", "varies", "around", "unseen", "kernels")
    rows = [
        (
            *(x["problem_type"], f"{x['calls']:,}", x["sizes"], f"{x['guessed_share']:.0%}"),
            *(x["varies"], x["sizes_around"], x["unseen_sizes"], x["kernels"] or "?"),
            _clock(x["seconds"]),
        )
        for x in plan["problems"]
    ]
    output.print_table((*header, "time"), rows)
    print("\nThe shares of time are guesses. A run measures them, and divides the budget by those.")


def _print_result(result: Mapping[str, Any]) -> None:
    from mlp_select.report import tune as report

    if rows := list(report.summary_rows(result)):
        output.print_table(report.HEADER, rows, left=(0, 1))
        print(f"{report.KEY}.\n")
    for remark in report.remarks(result):
        print(f"{remark}.")
    print(f"{report.verdict(result)} Each size is in {result['report']}.")
    if result["line"]:
        print(f"\nTo use the new library:\n\n{result['line']}")
    else:
        for problem in (x for x in result["problems"] if x["tuned"]):
            print(f"Wrote the selector {problem['selector']}.")


def tune(
    workload: Annotated[Path, Argument(help="A call log, profile, TunableOp CSV or size list.")],
    folder: Annotated[Path, Option("--output", "-o", help="The folder to write, or to go on in.")],
    budget: Annotated[str, Option(help="How long to time kernels, as 90s, 30m or 2h.")] = "30m",
    max_timings: Annotated[
        int | None, Option(min=1, help="End the search after this many timings.")
    ] = None,
    bench: Annotated[
        Path | None, Option(help="hipblaslt-bench. [default: on PATH, or below ROCM_PATH]")
    ] = None,
    library: Annotated[
        Path | None, Option(help="The install's library folder. [default: below ROCM_PATH]")
    ] = None,
    workspace: Annotated[
        str, Option(help="The least workspace that any caller gives: bytes, or as 64MiB.")
    ] = "32MiB",
    command: Annotated[
        str | None,
        Option(
            help="A program that times your own kernels. It reads lines `M N batch K KERNEL`, and "
            "prints each again with the seconds after it, or -1."
        ),
    ] = None,
    kernels: Annotated[
        Path | None, Option(help="For --command: a file with a kernel's name on each line.")
    ] = None,
    problem_type: Annotated[
        str | None, Option(help="Tune only this one, such as 'TN bf16'. A size list needs it.")
    ] = None,
    gpu: Annotated[
        str | None, Option(help="What the program does not say, such as 38cu for a partition.")
    ] = None,
    vary: Annotated[
        str | None, Option(help="The token count: M, N, batch or K. [default: from the workload]")
    ] = None,
    timeout: Annotated[
        str | None, Option(help="How long one timing may take. [default: from the pace so far]")
    ] = None,
    config: Annotated[
        str | None, Option("--config", "-c", help="For training: a YAML file or a preset.")
    ] = None,
    restart: Annotated[
        bool, Option("--restart", help="Set the folder's timings aside, and start again.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan, and run nothing.")] = False,
    json: flags.Json = False,
) -> None:
    """Time kernels on this GPU for a workload, train, deploy, and check the result."""
    import jax

    jax.config.update("jax_platforms", "cpu")  # on the GPU, JAX would take most of its memory

    from mlp_select.gemm.workspace import as_bytes
    from mlp_select.training.config import Config, load_config
    from mlp_select.tuning.job.folder import TIMINGS
    from mlp_select.tuning.job.plan import TuneOptions, as_seconds, plan
    from mlp_select.tuning.job.workload import tune_workload

    options = TuneOptions(
        budget=as_seconds("budget", budget),
        max_timings=max_timings,
        timeout=None if timeout is None else as_seconds("timeout", timeout),
        bench=bench,
        library=library,
        workspace=as_bytes(workspace),
        command=command,
        kernels=kernels,
        problem_type=problem_type,
        gpu=gpu,
        vary=vary,
        restart=restart,
        config=load_config(config) if config else Config(),
    )
    if dry_run:
        result = plan(workload, options)
        for text in filter(None, (*result["missing"], *(x["reason"] for x in result["problems"]))):
            log.warning("%s", text)
    else:
        with _resumable(folder / TIMINGS), _status() as say:
            result = tune_workload(workload, folder, options, say).to_dict()
    if json:
        output.print_json(result)
    else:
        (_print_plan if dry_run else _print_result)(result)
