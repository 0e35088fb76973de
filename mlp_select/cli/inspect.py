"""The command `mlp-select inspect`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit

from mlp_select.cli import flags, output
from mlp_select.cli.inspect_library import print_library

if TYPE_CHECKING:
    from mlp_select.store.summary import TypeResult
    from mlp_select.workflows.inspect import Summary

_MEANINGS = {
    "timings": "timings",
    "winners": "winners only, so lost speed cannot be known",
    "baseline": "one kernel timed for each size: a baseline, not proof of a winner",
}


def _dimensions(summary: Summary) -> str:
    named = summary["dimensions"].items()
    return ", ".join(f"{name} ({' | '.join(own)})" if own else name for name, own in named)


def _print_selector(summary: Summary) -> None:
    blocks = ", ".join(f"{hidden}x{out}" for hidden, out in summary["blocks"]) or "none"
    print(
        f"A valid selector for problem type '{summary['problem_type']}' "
        f"on GPU '{summary['gpu']}'.\n"
        f"Blocks: {blocks}; {summary['macs']:,} multiply-adds.\n"
        f"Measured sizes on record: {summary['sizes']:,}."
    )
    if summary["dimensions"]:
        print(f"Dimensions: {_dimensions(summary)}.")
    match summary["scores"]:
        case {"held_out": {"scores": {"selector": {"mean": float(mean), "p10": float(p10)}}}}:
            print(f"Held-out efficiency: mean {mean:.3f}, P10 {p10:.3f}.")
        case {"held_out": {"scores": {"selector": {"agreement": float(agreement)}}}}:
            print(f"Held-out agreement with the winner: {agreement:.3f}.")
    print(
        f"{summary['kernels']} kernels, "
        f"{summary['kernels_with_size_conditions']} with known size conditions:"
    )
    for position, name in enumerate(summary["kernel_names"]):
        print(f"  {position}  {name}")
    print("Metadata:" if summary["metadata"] else "No metadata.")
    for name, entry in summary["metadata"].items():
        print(f"  {name}: {entry['type']} = {entry['value']!r}")


def _print_benchmarks(summary: Summary) -> None:
    rows = [
        (x["path"], x["format"], x["sizes"], x["kernels"], *list(x["cells"].values())[:3])
        for x in summary["files"]
    ]
    if rows:
        header = ("file", "format", "sizes", "kernels", "valid", "skipped", "cannot run")
        output.print_table(header, rows, left=(0, 1))
    for x in summary["tables"]:
        cells = ", ".join(
            f"{count:,} {name.replace('_', ' ')}" for name, count in x["cells"].items()
        )
        problems = f"sizes, {x['past_clamp']:.0%} of them past Tensile's clamp"
        if x["dimensions"]:
            problems = f"problems with the dimensions {_dimensions(x)}"
        print(
            f"\nProblem type '{x['problem_type']}' on GPU '{x['gpu']}': "
            f"{'simulated ' * x['simulated']}{_MEANINGS[x['data']]}\n"
            f"  {x['sizes']:,} {problems}\n"
            f"  {x['kernels']:,} kernels: {x['measured_kernels']:,} measured, "
            f"{x['kernels_with_parameters']:,} with parameters, {x['general_kernels']:,} general\n"
            f"  cells: {cells}"
        )


def _print_workload(summary: Summary) -> None:
    print(
        f"A workload of {summary['sizes']:,} sizes and {summary['calls']:,} calls, with no timings."
    )
    output.print_table(("problem type", "sizes"), summary["problem_types"].items())


def print_results(results: Sequence[TypeResult]) -> None:
    """Print a row for each problem type of `train --all`."""
    from mlp_select.report.index import HEADER, cells, tally

    output.print_table(HEADER, map(cells, results), left=(0, 1, 2))
    print(f"Scores are on held-out sizes. {tally(results)}")
    for result in (x for x in results if x.status == "failed"):
        print(f"'{result.problem_type}' on '{result.gpu}' failed: {result.remark}")


def _print_selectors(summary: Summary) -> None:
    from mlp_select.store.summary import TypeResult

    print_results([TypeResult(**result) for result in summary["results"]])


def _print_summary(summary: Summary) -> None:
    from mlp_select.data.notes import Note

    printers = {
        "selector": _print_selector,
        "selectors": _print_selectors,
        "library": print_library,
        "benchmarks": _print_benchmarks,
        "workload": _print_workload,
    }
    printers[summary["kind"]](summary)
    if notes := summary.get("notes"):
        print("\nDropped or doubtful:", *(f"  {Note(**note)}" for note in notes), sep="\n")


@flags.with_read_flags
def inspect(
    context: Context,
    files: Annotated[list[str], Argument(help=f"A selector or a workload. Or: {flags.DATA_HELP}")],
    json: flags.Json = False,
) -> None:
    """Validate and describe a selector, a library, a workload or benchmark files.

    The exit status is 1 for a deployed library that is stale or unsafe.
    """
    from mlp_select.workflows.inspect import summarise

    summary = summarise(files, flags.read_options(context))
    (output.print_json if json else _print_summary)(summary)
    if summary.get("stale"):
        raise Exit(1)
