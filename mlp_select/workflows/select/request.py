"""The sizes that picks are asked for."""

import logging
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlp_select.data.readers.size_list import parse_size
from mlp_select.errors import InputError, option
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import as_sizes

log = logging.getLogger(__name__)


class Request(NamedTuple):
    sizes: np.ndarray
    problems: Sequence[Problem]  # of each size, as far as its file tells


def _request(argument: str, problem: Problem, problem_type: str | None) -> Request:
    if not os.path.exists(argument):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        try:
            return Request(as_sizes([parse_size(argument)]), [Problem()])
        except InputError as error:
            raise InputError(f"{argument}: neither a file nor a size: {error}") from None
    # The readers of files take longer to import than a pick takes.
    from mlp_select.data.notes import warn_about
    from mlp_select.workloads.workload import read_workload

    workload = read_workload(argument, problem_type=problem_type)
    warn_about(workload.notes)
    if others := int((~workload.fits(problem)).sum()):
        log.warning(
            "%s: %d sizes are not of the selector's %s; see %s",
            argument,
            others,
            problem,
            option("problem_type"),
        )
    return Request(workload.sizes, workload.problems)


def read_request(arguments: Sequence[str], problem: Problem, problem_type: str | None) -> Request:
    """The sizes that are typed out, or are in the files that are named."""
    if all(re.fullmatch(r"(\w+=)?\d+,?", argument) for argument in arguments):
        arguments = [" ".join(arguments)]  # one size, typed with spaces
    parts = [_request(argument, problem, problem_type) for argument in arguments]
    problems = [own for part in parts for own in part.problems]
    return Request(np.concatenate([part.sizes for part in parts]), problems)
