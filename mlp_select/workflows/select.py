"""Picks as plain data, with the reasons for them on request."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mlp_select.data.notes import warn_about
from mlp_select.data.readers.size_list import parse_size
from mlp_select.data.workload import read_workload
from mlp_select.errors import InputError, option
from mlp_select.gemm.predicates import can_run, passes
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import DIMENSIONS, as_int32, as_sizes, clamp
from mlp_select.inference.pick_rule import NONE
from mlp_select.inference.selector import Selector, logit_positions

log = logging.getLogger(__name__)

_NEAREST = 3


def _sizes_in(argument: str, problem: Problem, problem_type: str | None) -> np.ndarray:
    if not os.path.exists(argument):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        try:
            return as_sizes([parse_size(argument)])
        except InputError as error:
            raise InputError(f"{argument}: neither a file nor a size: {error}") from None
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
    return workload.sizes


def read_sizes(arguments: Sequence[str], problem: Problem, problem_type: str | None) -> np.ndarray:
    """The sizes `[rows, 4]` that are typed out, or are in the files that are named."""
    if all(re.fullmatch(r"(\w+=)?\d+,?", argument) for argument in arguments):
        arguments = [" ".join(arguments)]  # one size, typed with spaces
    return np.concatenate([_sizes_in(argument, problem, problem_type) for argument in arguments])


def _range_warnings(size: np.ndarray, measured: np.ndarray) -> Iterator[str]:
    if len(measured):
        for name, x, low, high in zip(
            DIMENSIONS, size, measured.min(0), measured.max(0), strict=True
        ):
            if not low <= x <= high:
                yield f"{name} = {x} is outside the measured range, {low} to {high}"
    if (seen := clamp(size[None])[0]).tolist() != size.tolist():
        yield f"past Tensile's clamp: the network sees {'x'.join(map(str, seen))}"


def _explanation(
    selector: Selector, size: np.ndarray, logits: np.ndarray, ranked: np.ndarray
) -> dict[str, Any]:
    measured = selector.provenance.sizes
    octaves = np.linalg.norm(np.log2(measured) - np.log2(size), axis=1)
    nearest = np.argsort(octaves, kind="stable")[:_NEAREST]
    warnings = list(_range_warnings(size, measured))
    if not passes(selector.solutions[logits.argmax()].rule, as_int32(size).tolist()):
        warnings.append("the top score's kernel rejects this size, so the runtime falls back")
    return {
        "logits": logits[ranked].tolist(),
        "margin": float(logits[ranked[0]] - logits[ranked[1]]) if len(ranked) > 1 else None,
        "nearest": [{"size": measured[i].tolist(), "octaves": float(octaves[i])} for i in nearest],
        "warnings": warnings,
    }


def describe_picks(
    selector: Selector, sizes: np.ndarray, top: int, *, explain: bool
) -> list[dict[str, Any]]:
    """For each size the kernel that the runtime launches, and the best `top` that can run it."""
    picks = logit_positions(selector, selector.pick(sizes)).tolist()
    rankings = logit_positions(selector, selector.top_k(sizes, top))
    logits = np.asarray(selector.logits(sizes)) if explain else None
    described = []
    for i, (size, pick) in enumerate(zip(as_int32(sizes).tolist(), picks, strict=True)):
        ranked = rankings[i][rankings[i] != NONE]
        entry: dict[str, Any] = {
            "size": sizes[i].tolist(),
            "kernel": None if pick == NONE else selector.kernels[pick],
            "index": None if pick == NONE else selector.table[pick],
            "ranked": [selector.kernels[position] for position in ranked],
            "warnings": [],
        }
        if logits is not None:
            entry |= _explanation(selector, sizes[i], logits[i], ranked)
        if pick == NONE:
            entry["warnings"].append("no kernel accepts this size; the runtime reads out of bounds")
        elif pick not in ranked and not can_run(selector.solutions[pick].rule, size):
            entry["warnings"].append("the pick needs more than the 128 MiB workspace limit")
        described.append(entry)
    return described
