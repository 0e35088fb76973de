"""The work of `mlp-select select`: picks as plain data, with the reasons for them on request."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlp_select.errors import InputError, option
from mlp_select.gemm.problem import Problem
from mlp_select.inference.selector import Selector
from mlp_select.space.space import GEMM, Space
from mlp_select.store.folder import is_selector_folder, load_folder
from mlp_select.workflows.select.network import PickRecord, network_picks
from mlp_select.workflows.select.request import read_named_problems, read_sizes

log = logging.getLogger(__name__)

_EXPLAINED = 4  # An explanation ranks this many kernels, unless `top` says otherwise.


@dataclass(frozen=True)
class SelectOptions:
    """The flags of `select`. `workspace` is what callers give an installed library."""

    top: int | None = None
    explain: bool = False
    problem_type: str | None = None
    gpu: str | None = None
    workspace: int | str | None = None


class Selection(NamedTuple):
    """A pick for each problem that was asked for, in order."""

    picks: list[PickRecord]
    ranks: int = 0  # How many kernels were to be ranked.
    of_a_build: bool = False  # Whether `index` is a solution index of an installed library.
    space: Space = GEMM


def _problems(selector: Selector, arguments: Sequence[str], options: SelectOptions) -> np.ndarray:
    if selector.space.is_gemm:
        return read_sizes(arguments, selector.problem, options.problem_type).sizes
    return read_named_problems(arguments, selector.space)


def _of_selector(selector: Selector, arguments: Sequence[str], options: SelectOptions) -> Selection:
    ranks = max(options.top or _EXPLAINED, 2) if options.explain else options.top or 0
    problems = _problems(selector, arguments, options)
    picks = network_picks(selector, problems, ranks or 1, options.explain)
    return Selection(picks, min(ranks, len(selector.kernels)), space=selector.space)


def _refuse_workspace(options: SelectOptions) -> None:
    if options.workspace is not None:
        raise InputError(f"{option('workspace')} is only for an installed library")


def _warn_of_ranks(options: SelectOptions) -> None:
    if options.explain or (options.top or 1) > 1:
        log.warning(
            "a library's tables have no runners-up and no scores, so only its pick is shown"
        )


def select(path: Path, arguments: Sequence[str], options: SelectOptions) -> Selection:
    """Pick with whatever `path` holds. `arguments` are typed problems, or files of them."""
    if is_selector_folder(path):
        _refuse_workspace(options)
        return _of_selector(load_folder(path, parameters=False), arguments, options)
    # The usual case above is over sooner than these are imported.
    from mlp_select.store.library import Library
    from mlp_select.store.loading import load_for
    from mlp_select.tensile.stock.folder import is_library_folder
    from mlp_select.workflows.select.library import installed_picks, library_pick

    if is_library_folder(path):
        _warn_of_ranks(options)
        request = read_sizes(arguments, Problem(), options.problem_type)
        picks = installed_picks(path, request, options.problem_type, options.gpu, options.workspace)
        return Selection(picks, of_a_build=True)
    picker = load_for(path, None, problem_type=options.problem_type, gpu=options.gpu)
    _refuse_workspace(options)
    if not isinstance(picker, Library):
        return _of_selector(picker, arguments, options)
    _warn_of_ranks(options)
    sizes = read_sizes(arguments, picker.problem, options.problem_type).sizes
    return Selection([library_pick(picker, size) for size in sizes.tolist()])
