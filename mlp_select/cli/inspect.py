"""`mlp-select inspect`."""

from collections.abc import Mapping, Sequence
from typing import Any

from mlp_select.cli import output
from mlp_select.cli.arguments import simulated_data
from mlp_select.data.benchmarks import Note
from mlp_select.workflows.inspect import Summary, summarise, summarise_tables

_MEANINGS = {
    "timings": "timings",
    "winners": "winners only, so lost speed cannot be known",
    "baseline": "one kernel timed for each size: a baseline, not proof of a winner",
}


def _print_selector(summary: Summary) -> None:
    blocks = ", ".join(f"{hidden}x{out}" for hidden, out in summary["blocks"]) or "none"
    print(
        f"A valid selector for problem type '{summary['problem_type']}' "
        f"on GPU '{summary['gpu']}'.\n"
        f"Blocks: {blocks}; {summary['macs']:,} multiply-adds.\n"
        f"Measured sizes on record: {summary['sizes']:,}."
    )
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
        print(
            f"\nProblem type '{x['problem_type']}' on GPU '{x['gpu']}': "
            f"{'simulated ' * x['simulated']}{_MEANINGS[x['data']]}\n"
            f"  {x['sizes']:,} sizes, {x['past_clamp']:.0%} of them past Tensile's clamp\n"
            f"  {x['kernels']:,} kernels: {x['measured_kernels']:,} measured, "
            f"{x['kernels_with_parameters']:,} with parameters, {x['general_kernels']:,} general\n"
            f"  cells: {cells}"
        )


def _print_workload(summary: Summary) -> None:
    print(
        f"A workload of {summary['sizes']:,} sizes and {summary['calls']:,} calls, with no timings."
    )
    output.print_table(("problem type", "sizes"), summary["problem_types"].items())


def run(paths: Sequence[str], options: Mapping[str, Any], *, json: bool) -> None:
    simulated = simulated_data(paths)
    summary = summarise(paths, **options) if simulated is None else summarise_tables([simulated])
    if json:
        return output.print_json(summary)
    printers = {
        "selector": _print_selector,
        "benchmarks": _print_benchmarks,
        "workload": _print_workload,
    }
    printers[summary["kind"]](summary)
    if notes := summary.get("notes"):
        print("\nDropped or doubtful:", *(f"  {Note(**note)}" for note in notes), sep="\n")
    return None
