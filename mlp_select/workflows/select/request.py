"""Reading the problems that `select` is asked about, as they are typed or from files."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlp_select.data.readers.size_list import parse_size
from mlp_select.errors import InputError, option, quote
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import as_sizes
from mlp_select.space.space import Space

log = logging.getLogger(__name__)


class Request(NamedTuple):
    """GEMM sizes, each with its problem type as far as its file tells."""

    sizes: np.ndarray
    problems: Sequence[Problem]
    workspace: int | None = None  # The least that a log states.


def _is_file(argument: str) -> bool:
    return os.path.exists(argument)  # noqa: PTH110 (Path.exists raises on a name that is too long)


def _request(argument: str, problem: Problem, problem_type: str | None) -> Request:
    if not _is_file(argument):
        try:
            return Request(as_sizes([parse_size(argument)]), [Problem()])
        except InputError as error:
            raise InputError(f"{argument}: neither a file nor a size: {error}") from None
    # The readers of files take longer to import than a pick takes.
    from mlp_select.data.notes import warn_about
    from mlp_select.workloads.workload import read_rows

    workload = read_rows(argument, problem_type=problem_type)
    warn_about(workload.notes)
    if others := int((~workload.fits(problem)).sum()):
        log.warning(
            "%s: %d sizes are not of the selector's %s; see %s",
            argument,
            others,
            problem,
            option("problem_type"),
        )
    return Request(workload.sizes, workload.problems, workload.least_workspace())


def read_sizes(arguments: Sequence[str], problem: Problem, problem_type: str | None) -> Request:
    """Return the GEMM sizes that the arguments spell out, or that the files they name hold."""
    if all(re.fullmatch(r"(\w+=)?\d+,?", argument) for argument in arguments):
        arguments = [" ".join(arguments)]  # This is one size, typed with spaces.
    parts = [_request(argument, problem, problem_type) for argument in arguments]
    problems = [own for part in parts for own in part.problems]
    workspace = min((x.workspace for x in parts if x.workspace is not None), default=None)
    return Request(np.concatenate([part.sizes for part in parts]), problems, workspace)


def _typed_values(text: str, space: Space) -> dict[str, str] | list[str]:
    """Split `a=1,b=x` into values by name, or `1,x` into values in the order of the dimensions."""
    if "=" not in text:
        return text.split(",")
    # A category may hold a comma or a space, so only one that a name follows separates.
    names = "|".join(map(re.escape, space.names))
    pairs = re.split(rf"[,;]\s*(?=[^,;=]+=)|\s+(?=(?i:{names})\s*=)", text.strip(" ,;"))
    values: dict[str, str] = {}
    for name, _, value in (pair.partition("=") for pair in pairs):
        if (name := name.strip()) in values:
            raise InputError(f"the dimension {quote(name)} is given twice")
        values[name] = value.strip(" ,;")
    return values


def _named_problems(argument: str, space: Space) -> np.ndarray:
    if _is_file(argument):
        from mlp_select.data.readers.calls import read_problems

        return read_problems(Path(argument), space)
    try:
        return np.array([space.row(_typed_values(argument, space))], np.int64)
    except InputError as error:
        cause = "" if "=" in argument else "neither a file nor a problem such as name=value: "
        raise InputError(f"{argument}: {cause}{error}") from None


def read_named_problems(arguments: Sequence[str], space: Space) -> np.ndarray:
    """Return the encoded problems that the arguments spell out, or that their files hold."""
    if len(space.names) > 1 and all(x.count("=") == 1 and not _is_file(x) for x in arguments):
        arguments = [",".join(x.strip(" ,;") for x in arguments)]  # One problem, typed with spaces.
    return np.concatenate([_named_problems(argument, space) for argument in arguments])
