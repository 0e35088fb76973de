"""The command `mlp-select inspect`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit

from mlp_select.cli import flags, output
from mlp_select.files.table import Table

if TYPE_CHECKING:
    from mlp_select.evaluation.inspection import Summary
    from mlp_select.storage.folder import TypeResult


def _print_deployment(deployment: dict[str, Any]) -> None:
    print(
        f"\nDeployed from {deployment['library']}, with {len(deployment['patched'])} files changed."
    )
    for entry in deployment.get("entries", ()):
        state = "deployed" if entry.get("deployed") else f"skipped: {entry.get('reason')}"
        print(f"  '{entry.get('problem_type')}' on '{entry.get('gpu')}': {state}")
    if deployment["only_unsafe"]:
        print("The install has not changed, but the folder is unsafe, so do not use it:")
        print(*(f"  {change}" for change in deployment["changes"]), sep="\n")
    elif deployment["stale"]:
        print("It is stale, so do not use it; deploy again. Since then:")
        print(*(f"  {change}" for change in deployment["changes"]), sep="\n")
    else:
        print("The folder is whole, and the install has not changed since. To use it:")
        print(f"\n{deployment['line']}")


def _print_library(summary: dict[str, Any]) -> None:
    """Print what `summarise_library` returned."""
    print(
        f"A hipBLASLt library with {summary['kernels']:,} kernels in {len(summary['shards'])} "
        f"shards, for {', '.join(summary['devices']) or 'no such GPU or problem type'}."
    )
    rows = [
        (
            x["gpu"],
            x["problem_type"],
            "missing" if x["kernels"] is None else x["kernels"],
            x["shard"],
        )
        for x in summary["shards"]
    ]
    if rows:
        output.print_table(Table(("GPU", "problem type", "kernels", "shard"), rows, left=(0, 1, 3)))
    if "solutions" in summary:
        print("\nThe kernels that serve this problem type, by solution index:")
        for solution in summary["solutions"]:
            print(f"  {solution['index']}  {solution['name']}")
    elif rows:
        print("With --gpu and --problem-type, it lists that type's kernels.")
    if summary["deployment"]:
        _print_deployment(summary["deployment"])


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
        output.print_table(Table(header, rows, left=(0, 1)))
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
    output.print_table(Table(("problem type", "sizes"), [*summary["problem_types"].items()]))


def print_results(results: Sequence[TypeResult]) -> None:
    """Print a row for each problem type of `train --all`."""
    from mlp_select.evaluation.templates import results_table, tally

    output.print_table(results_table(results))
    print(f"Scores are on held-out sizes. {tally(results)}")
    for result in (x for x in results if x.status == "failed"):
        print(f"'{result.problem_type}' on '{result.gpu}' failed: {result.remark}")


def _print_selectors(summary: Summary) -> None:
    from mlp_select.storage.folder import TypeResult

    print_results([TypeResult(**result) for result in summary["results"]])


def _print_summary(summary: Summary) -> None:
    from mlp_select.data.notes import Note

    printers = {
        "selector": _print_selector,
        "selectors": _print_selectors,
        "library": _print_library,
        "benchmarks": _print_benchmarks,
        "workload": _print_workload,
    }
    printers[summary["kind"]](summary)
    if notes := summary.get("notes"):
        print("\nDropped or doubtful:", *(f"  {Note(**note)}" for note in notes), sep="\n")


@flags.with_groups(reading=flags.READING)
def inspect(
    files: Annotated[list[str], Argument(help=f"A selector or a workload. Or: {flags.DATA_HELP}")],
    reading: dict[str, Any],
    json: flags.Json = False,
) -> None:
    """Validate and describe a selector, a library, a workload or benchmark files.

    The exit status is 1 for a deployed library that is stale or unsafe.
    """
    from mlp_select.evaluation.inspection import summarise

    summary = summarise(files, **reading)
    (output.print_json if json else _print_summary)(summary)
    if summary.get("stale"):
        raise Exit(1)
