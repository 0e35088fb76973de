"""`deploy`, for selectors and an install that are given by their paths."""

from mlp_select.exporters.deploy.job import deploy_selectors
from mlp_select.exporters.deploy.result import Deployment
from mlp_select.files.text import PathLike
from mlp_select.gemm.workspace import LEAST_WORKSPACE, as_bytes
from mlp_select.store.loading import Selectors, load_all
from mlp_select.tensile.stock import StockLibrary, find_library, open_library


def _install(library: PathLike | StockLibrary | None) -> StockLibrary:
    if library is None:
        return find_library().source
    return (library if isinstance(library, StockLibrary) else open_library(library)).source


def deploy(
    selectors: Selectors,
    output: PathLike,
    *,
    library: PathLike | None = None,
    workspace: int | str = LEAST_WORKSPACE,
    gpu: str | None = None,
    check: bool = True,
    force: bool = False,
) -> Deployment:
    """Write a copy of an installed library that picks with these selectors, and needs no rebuild.

    `selectors` are selectors, their folders, or folders of those. `library` is the install's
    folder, which is otherwise found as hipBLASLt finds it, and is never written to. `workspace` is
    the least that any caller gives; no added row launches a kernel that needs more. `gpu` says what
    the selectors do not. With `check`, a selector that is no better than stock on its held-out
    sizes is skipped. `force` allows an `output` that holds other files.

    A measured size gets its best kernel, a size near the measured ones the network's pick, and any
    other size the stock pick::

        benchmarks = ms.read_benchmarks("bench.log", library="/opt/rocm")
        deployment = ms.deploy(ms.train(benchmarks).selector, "tuned", library="/opt/rocm")
        print(deployment.line)
    """
    return deploy_selectors(
        load_all(selectors),
        output,
        _install(library),
        workspace=as_bytes(workspace),
        gpu=gpu,
        check=check,
        force=force,
    )
