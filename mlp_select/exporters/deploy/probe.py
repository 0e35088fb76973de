"""A throwaway copy of an install, with which `tune` makes the library itself launch a solution."""

from collections.abc import Mapping
from pathlib import Path

from mlp_select.exporters.deploy.folder import replaceable_files, write_deployment
from mlp_select.exporters.deploy.patch import Patch
from mlp_select.gemm.sizes import Size
from mlp_select.tensile.stock import Lookup, StockLibrary


def probe_copy(
    install: StockLibrary, lookup: Lookup, entries: Mapping[Size, int], folder: Path
) -> None:
    """Write a folder of links to the install, in which each of these sizes gets this solution.

    The entries are added just as `deploy` adds them. Each solution must be in an open shard.
    """
    patch = Patch()
    patch.add_exact(lookup, {size: (index, 0.0) for size, index in entries.items()}, guards=())
    write_deployment(
        folder,
        install,
        lookup.call.device.architecture,
        patch.contents(),
        link=True,
        replaces=replaceable_files(folder, install, force=False),
        details={},
    )
