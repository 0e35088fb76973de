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
        f"Deployed from {deployment['library']}, with {len(deployment['patched'])} files changed."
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
    """Print what `summarise_library` returned. Whether it may be used comes first."""
    if summary["deployment"]:
        _print_deployment(summary["deployment"])
        print()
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


_MOST_FILES = 20  # With more files than this, a row stands for all those of one format.
_MOST_TABLES = 5  # With more problem types than this, each gets only a row.
_MOST_NOTES = 3  # No more notes of one kind than this are printed.


def _print_files(files: Sequence[Summary]) -> None:
    def figures(file: Summary) -> list[int]:
        return [file["sizes"], file["kernels"], *list(file["cells"].values())[:3]]

    rows = [(x["path"], x["format"], *figures(x)) for x in files]
    footer = ""
    if len(rows) > _MOST_FILES:
        rows, footer = [], "--json lists every file"
        for name in dict.fromkeys(x["format"] for x in files):
            own = [figures(x) for x in files if x["format"] == name]
            sizes, _, *cells = map(sum, zip(*own, strict=True))
            rows.append((f"{len(own):,} files", name, sizes, "", *cells))
    header = ("file", "format", "sizes", "kernels", "valid", "skipped", "cannot run")
    output.print_table(Table(header, rows, left=(0, 1), footer=footer))


def _print_table(table: Summary) -> None:
    counts = table["cells"].items()
    cells = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts)
    problems = f"sizes, {table['past_clamp']:.0%} of them past Tensile's clamp"
    if table["dimensions"]:
        problems = f"problems with the dimensions {_dimensions(table)}"
    print(
        f"\nProblem type '{table['problem_type']}' on GPU '{table['gpu']}': "
        f"{'simulated ' * table['simulated']}{_MEANINGS[table['data']]}\n"
        f"  {table['sizes']:,} {problems}\n"
        f"  {table['kernels']:,} kernels: {table['measured_kernels']:,} measured, "
        f"{table['kernels_with_parameters']:,} with parameters, "
        f"{table['general_kernels']:,} general\n"
        f"  cells: {cells}"
    )


def _print_benchmarks(summary: Summary) -> None:
    from mlp_select.data.benchmarks import Roles

    if summary["files"]:
        _print_files(summary["files"])
    roles = (str(Roles(x["columns"], x["unit"] or "")) for x in summary["files"] if x["columns"])
    for line in list(dict.fromkeys(roles))[:_MOST_FILES]:
        print(f"Columns: {line}.")
    if len(tables := summary["tables"]) <= _MOST_TABLES:
        for table in tables:
            _print_table(table)
        return
    rows = [(x["problem_type"], x["gpu"], x["data"], x["sizes"], x["kernels"]) for x in tables]
    header = ("problem type", "GPU", "data", "sizes", "kernels")
    print()
    output.print_table(Table(header, rows, left=(0, 1, 2)))
    print("With --problem-type and --gpu, it says more about one.")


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
    if notes := [Note(**note) for note in summary.get("notes", ())]:
        print("\nDropped or doubtful:")
    for kind in dict.fromkeys(note.kind for note in notes):
        own = [note for note in notes if note.kind == kind]
        print(*(f"  {note}" for note in own[:_MOST_NOTES]), sep="\n")
        if more := len(own[_MOST_NOTES:]):
            print(f"  and likewise in {more:,} more, which --json lists")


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
