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

from typer import Exit, Option

from mlp_select.cli import flags, output
from mlp_select.files.table import Table

log = logging.getLogger(__name__)

_INTERRUPTED = 130


def _clock(seconds: float) -> str:
    minutes, rest = divmod(max(round(seconds), 0), 60)
    return f"{minutes}:{rest:02}"


@contextmanager
def _status() -> Iterator[Callable[[str, float], None]]:
    """Print a line for each step, and on a terminal a clock below them."""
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
    """Let a job scheduler's SIGTERM end the run as Ctrl-C does, and say how to go on."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        print(f"stopped; the same command goes on from {timings}", file=sys.stderr)
        raise Exit(_INTERRUPTED) from None
    finally:
        signal.signal(signal.SIGTERM, previous)


def _print_plan(plan: Mapping[str, Any]) -> None:
    from mlp_select.tuning.job import report

    if caveat := report.caveat(plan):
        print(f"{caveat}\n")
    print(f"Program: {plan['program'] or 'not found'}")
    if plan["library"]:
        print(f"Library: {plan['library']}")
    print(f"Settings: {report.settings_line(plan)}")
    print(f"Budget: {_clock(plan['budget'])}\n")
    header = ("problem type", "calls", "sizes", "share", "checked", "varies", "around", "unseen")
    rows = [
        (
            *(x["problem_type"], f"{x['calls']:,}", x["sizes"], report.percent(x["guessed_share"])),
            *(x["checked_sizes"], x["varies"] or "", x["sizes_around"], x["unseen_sizes"]),
            *(x["kernels"] or "?", _clock(x["seconds"])),
        )
        for x in plan["problems"]
    ]
    output.print_table(Table((*header, "kernels", "time"), rows))
    print(f"\n{report.coverage(plan)}")
    print("These are guesses. A run measures the times and its own pace, and goes by those.")


def print_result(result: Mapping[str, Any]) -> None:
    """Print the figures, the remarks and the verdict of `tune` or `check`."""
    from mlp_select.tuning.job import report

    if caveat := report.caveat(result):
        print(f"{caveat}\n")
    if (table := report.summary_table(result)).rows:
        output.print_table(table)
        print()
    print(report.coverage(result))
    for remark in report.remarks(result):
        print(f"{remark}.")
    print(report.verdict(result))


def _print_tuned(result: Mapping[str, Any]) -> None:
    print_result(result)
    if result["report"]:
        print(f"Each size is in {result['report']}.")
    if result["line"]:
        print(f"\nTo use the new library:\n\n{result['line']}")
    else:
        for problem in (x for x in result["problems"] if x["tuned"] and x["selector"]):
            print(f"Wrote the selector {problem['selector']}.")


def keep_jax_off_the_gpu() -> None:
    """Train on the CPU, since on the GPU JAX would take most of the memory that timing needs."""
    import jax

    jax.config.update("jax_platforms", "cpu")


@flags.with_groups(options={**flags.MODEL, **flags.BENCH})
def tune(
    sources: flags.Sources,
    folder: Annotated[Path, Option("--output", "-o", help="The folder to write, or to go on in.")],
    options: dict[str, Any],
    budget: Annotated[str, Option(help="How long the run may take, as 90s, 30m or 2h.")] = "30m",
    max_timings: Annotated[
        int | None, Option(min=1, help="End the search after this many timings.")
    ] = None,
    prior: Annotated[
        Path | None,
        Option(
            "--from",
            help="Start from another build's or GPU's tuned folder, timings, winners or selector.",
        ),
    ] = None,
    library: Annotated[
        Path | None, Option(help="The install's library folder. [default: below ROCM_PATH]")
    ] = None,
    workspace: Annotated[
        str | None,
        Option(
            help="The least workspace that any caller gives: bytes, or as 64MiB. "
            "[default: the least in the logs, or else PyTorch's]"
        ),
    ] = None,
    command: Annotated[
        str | None,
        Option(
            help="A program that times your own kernels. It reads lines `M N batch K KERNEL`, and "
            "prints each again with the seconds after it, or -1."
        ),
    ] = None,
    kernels: Annotated[
        Path | None,
        Option(
            help="For --command: a YAML file with a list of values for each setting or a list of "
            "configs, or a text file with a kernel's name on each line."
        ),
    ] = None,
    constraints: flags.Constraints = None,
    dims: Annotated[
        str | None,
        Option(
            help="For --command: the workload's columns that describe a problem, such as "
            "seq_len,heads,dtype. The program gets them in place of M N batch K."
        ),
    ] = None,
    problem_type: Annotated[
        str | None, Option(help="Tune only this one, such as 'TN bf16'. A size list needs it.")
    ] = None,
    vary: Annotated[
        str | None, Option(help="The token count: M, N, batch or K. [default: from the workload]")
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
    keep_jax_off_the_gpu()

    from mlp_select.data.timings import TIMINGS
    from mlp_select.tuning.job.tune import plan_tuning, tune_workload

    options |= flags.given(budget=budget, max_timings=max_timings, prior=prior, restart=restart)
    options |= flags.given(library=library, workspace=workspace, problem_type=problem_type)
    options |= flags.given(command=command, kernels=kernels, dims=dims, vary=vary, config=config)
    options |= flags.given(constraints=constraints)
    if dry_run:
        result = plan_tuning(sources, **options)
        for text in filter(None, (*result["missing"], *(x["reason"] for x in result["problems"]))):
            log.warning("%s", text)
    else:
        with _resumable(folder / TIMINGS), _status() as say:
            result = tune_workload(sources, folder, progress=say, **options).to_dict()
    if json:
        output.print_json(result)
    else:
        (_print_plan if dry_run else _print_tuned)(result)
    if not dry_run and not (result["timed"] and any(x["tuned"] for x in result["problems"])):
        raise Exit(1)
