"""The job of `select`: picks as plain data, with the reasons for them on request."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mlp_select.errors import InputError, option
from mlp_select.gemm.problem import Problem
from mlp_select.inference.selector import Selector
from mlp_select.store.folder import is_selector_folder, load_folder
from mlp_select.workflows.select.network import Pick, network_picks
from mlp_select.workflows.select.request import read_request

log = logging.getLogger(__name__)

_EXPLAINED = 4  # kernels that are ranked in an explanation


@dataclass(frozen=True)
class SelectOptions:
    top: int | None = None
    explain: bool = False
    problem_type: str | None = None
    gpu: str | None = None
    workspace: int | str | None = None  # that callers give an installed library


class Selection(NamedTuple):
    picks: list[Pick]
    ranks: int  # how many kernels were to be ranked
    of_a_build: bool  # whether `index` is a solution index of an installed library


def _of_selector(selector: Selector, arguments: Sequence[str], options: SelectOptions) -> Selection:
    if options.workspace is not None:
        raise InputError(f"{option('workspace')} is only for an installed library")
    sizes, _ = read_request(arguments, selector.problem, options.problem_type)
    ranks = max(options.top or _EXPLAINED, 2) if options.explain else options.top or 0
    picks = network_picks(selector, sizes, ranks or 1, options.explain)
    return Selection(picks, min(ranks, len(selector.kernels)), of_a_build=False)


def _warn_of_ranks(options: SelectOptions) -> None:
    if options.explain or (options.top or 1) > 1:
        log.warning(
            "a library's tables have no runners-up and no scores, so only its pick is shown"
        )


def select(path: Path, arguments: Sequence[str], options: SelectOptions) -> Selection:
    """What `mlp-select select` does. `arguments` are sizes, or files of them."""
    if is_selector_folder(path):
        return _of_selector(load_folder(path, parameters=False), arguments, options)
    # The usual case above is over sooner than these are imported.
    from mlp_select.store.library import Library
    from mlp_select.store.loading import load
    from mlp_select.tensile.stock.folder import is_library_folder
    from mlp_select.workflows.select.library import installed_picks, library_pick

    if is_library_folder(path):
        _warn_of_ranks(options)
        request = read_request(arguments, Problem(), options.problem_type)
        picks = installed_picks(path, request, options.problem_type, options.gpu, options.workspace)
        return Selection(picks, 0, of_a_build=True)
    selector = load(path, problem_type=options.problem_type, gpu=options.gpu)
    if not isinstance(selector, Library) or options.workspace is not None:
        return _of_selector(selector, arguments, options)
    _warn_of_ranks(options)
    sizes, _ = read_request(arguments, selector.problem, options.problem_type)
    return Selection([library_pick(selector, x) for x in sizes.tolist()], 0, of_a_build=False)
