"""Print the summary of an installed or a deployed library."""

from typing import Any

from mlp_select.cli import output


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


def print_library(summary: dict[str, Any]) -> None:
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
        output.print_table(("GPU", "problem type", "kernels", "shard"), rows, left=(0, 1, 3))
    if "solutions" in summary:
        print("\nThe kernels that serve this problem type, by solution index:")
        for solution in summary["solutions"]:
            print(f"  {solution['index']}  {solution['name']}")
    elif rows:
        print("With --gpu and --problem-type, it lists that type's kernels.")
    if summary["deployment"]:
        _print_deployment(summary["deployment"])
