"""`deploy`, for selectors and an install that are given by their paths."""

import logging
from pathlib import Path

from mlp_select.errors import first_few, option, within
from mlp_select.exporters.deploy.job import deploy_selectors
from mlp_select.exporters.deploy.result import Deployment
from mlp_select.files.text import PathLike
from mlp_select.gemm.workspace import as_bytes
from mlp_select.inference.picker import require_gemm
from mlp_select.inference.selector import Selector
from mlp_select.store.loading import Selectors, load_all
from mlp_select.tensile.stock import StockLibrary, find_library, installs, open_library
from mlp_select.tensile.stock.manifest import MANIFEST

log = logging.getLogger(__name__)


def _install(library: PathLike | StockLibrary | None) -> StockLibrary:
    if library is not None:
        return (library if isinstance(library, StockLibrary) else open_library(library)).source
    found = find_library()
    if found.manifest is None and (others := [x.root for x in installs()[1:] if not x.manifest]):
        log.warning(
            "deploying from %s, but there is another hipBLASLt in %s. PyTorch loads the one in its "
            "own wheel; name the one that your program loads with %s",
            found.root,
            first_few(others),
            option("library"),
        )
    return found.source


def _warn_of_lost_hand_backs(named: list[tuple[str, Selector]]) -> None:
    """Warn of selectors from an earlier release's `tune`, which did not record its hand-backs."""
    for name, selector in named:
        folder = Path(name).absolute().parent
        is_from_tune = (
            folder.name == "selectors" and (folder.parent / "library" / MANIFEST).exists()
        )
        if is_from_tune and not selector.provenance.overrides:
            log.warning(
                "%s does not record which sizes tune handed back to stock, so those may get slower "
                "kernels here. Run tune on %s again to record them",
                name,
                folder.parent,
            )


def deploy(
    selectors: Selectors,
    output: PathLike,
    *,
    library: PathLike | None = None,
    workspace: int | str | None = None,
    gpu: str | None = None,
    check: bool = True,
    force: bool = False,
    link: bool = False,
) -> Deployment:
    """Write a copy of an installed library that picks with these selectors, and needs no rebuild.

    In the copy, a measured size gets its best kernel, a size near the measured ones gets the
    network's pick, and any other size gets the stock pick. Sizes that `tune` handed back to stock
    stay with stock.

    Args:
        selectors: Selectors, their folders, or folders of those.
        output: The folder to write.
        library: The install's folder, which is never written to. By default it is looked for in
            `HIPBLASLT_TENSILE_LIBPATH`, below `ROCM_PATH`, and in PyTorch's wheel.
        workspace: The least workspace that any caller gives, in bytes or as text such as "64MiB".
            The default is 32 MiB, or less if the selectors record that their callers give less.
            Exact entries may use all that those are recorded to give.
        gpu: The GPU, such as "gfx942 304cu", if the selectors do not say or differ.
        check: Whether to skip a selector that is no better than stock on its held-out sizes.
        force: Whether `output` may hold other files.
        link: Whether to link to the install's unchanged files and not copy them. That saves space,
            but the folder then works only where the install has the same path.

    Returns:
        The folder, the shell `line` that switches it on, and what became of each selector.

    Raises:
        InputError: No selector is for this library, or `output` may not be written.

    Example::

        benchmarks = ms.read_benchmarks("bench.log", library="/opt/rocm")
        deployment = ms.deploy(ms.train(benchmarks).selector, "tuned", library="/opt/rocm")
        print(deployment.line)
    """
    named = load_all(selectors)
    # Another space is refused before the install is looked for, which may not even be there.
    if not any(selector.space.is_gemm for _, selector in named):
        with within(named[0][0]):
            require_gemm(named[0][1], "deploying")
    _warn_of_lost_hand_backs(named)
    return deploy_selectors(
        named,
        output,
        _install(library),
        workspace=None if workspace is None else as_bytes(workspace),
        gpu=gpu,
        check=check,
        force=force,
        link=link,
    )
