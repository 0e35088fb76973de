"""The command `mlp-select deploy`."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mlp_select.cli import flags, output
from mlp_select.limits import MIB

if TYPE_CHECKING:
    from mlp_select.exporters.deploy.job import SelectorResult

log = logging.getLogger(__name__)


def _print(entry: SelectorResult) -> None:
    print(f"{entry.selector}, for {entry.problem}:")
    if not entry.deployed:
        print(f"  Skipped: {entry.reason}.")
        return
    gain = entry.gain
    print(
        f"  {entry.exact_entries:,} exact entries, and a network over {entry.kernels} kernels "
        f"in {entry.network_rows} rows of {entry.shard}."
    )
    if gain.measured_speedup is not None:
        print(
            f"  Measured sizes: expect {gain.measured_speedup:.2f} times the speed of the stock "
            f"picks, from the total time at {gain.measured_sizes:,} sizes."
        )
    if gain.held_out_sizes:
        print(
            f"  Other sizes: expect a score of {gain.held_out_efficiency:.3f}, against the stock "
            f"picks' {gain.stock_efficiency:.3f}, from {gain.held_out_sizes:,} held-out sizes."
        )
    if gain.measured_speedup is None and not gain.held_out_sizes:
        print("  The stock picks were not timed, so the change is unknown.")


def deploy(
    selectors: Annotated[
        list[Path], Argument(help="Selector folders, or the folder that `train --all` wrote.")
    ],
    path: Annotated[Path, Option("--output", "-o", help="The library folder to write.")],
    library: Annotated[
        Path | None,
        Option(help="The install's library folder. [default: below ROCM_PATH, or PyTorch's]"),
    ] = None,
    workspace: Annotated[
        str | None,
        Option(
            help="The least workspace that any caller gives: bytes, or as 64MiB. "
            "[default: 32MiB, or what the selectors' callers give if that is less]"
        ),
    ] = None,
    gpu: Annotated[
        str | None, Option(help="Such as 'gfx942 304cu', if the selectors do not say or differ.")
    ] = None,
    check: Annotated[
        bool, Option(help="Skip a selector that is no better than stock on held-out sizes.")
    ] = True,
    force: Annotated[
        bool, Option("--force", help="Allow a folder that holds other files.")
    ] = False,
    link: Annotated[
        bool, Option("--link", help="Link to the install's files. Smaller, but it cannot be moved.")
    ] = False,
    json: flags.Json = False,
) -> None:
    """Write a copy of an installed library that picks with the networks."""
    from mlp_select.exporters.deploy.job import deploy

    deployment = deploy(
        selectors,
        path,
        library=library,
        workspace=workspace,
        gpu=gpu,
        check=check,
        force=force,
        link=link,
    )
    for entry in deployment.entries:
        for note in entry.notes:
            log.warning("%s: %s", entry.selector, note)
    if json:
        output.print_json(deployment.to_dict())
        return
    for entry in deployment.entries:
        _print(entry)
    if any(entry.deployed for entry in deployment.entries):
        least = deployment.least_workspace / MIB
        print(f"\nEvery caller must give {least:g} MiB of workspace or more.")
        print(f"Wrote {path}. To use it:\n\n{deployment.line}")
    else:
        print(f"\nNothing was deployed: {path} picks just as the install does.")
