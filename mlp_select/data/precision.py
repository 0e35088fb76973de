"""Keeping apart the kernels that compute at a lower precision than their rivals.

A kernel that rounds fp32 inputs to fp16 is the fastest at every size, and gives another result.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from mlp_select.data.long_table import LongTable
from mlp_select.files.text import key
from mlp_select.problems import epilogue
from mlp_select.problems.elements import element_type, labels_in
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Problem

_SWITCHES = {"allowtf32": "tf32", "usetf32": "tf32", "tf32": "tf32"}
_SWITCHES |= {"fastaccum": "fast-accum", "usefastaccum": "fast-accum"}
_MODE_KEYS = ("inputprecision", "float32precision")
_ACCUMULATOR_KEYS = ("acctype", "accdtype", "accumdtype")
PRECISION_KEYS = (*_SWITCHES, *_MODE_KEYS)  # These are the settings that choose a precision.

# CUTLASS writes the type that it rounds to before `gemm`, as in s1688f16gemm.
_ROUNDING_IN_NAME = re.compile(r"(?<=\d)(b?f16|tf32)(?=gemm)|(?<![a-z])[tx]f32(?!x\d)")
_ACCUMULATOR_IN_NAME = {"fast-accum": re.compile("fast_?accum"), "fp16": re.compile(r"_h\d+gemm")}


def reduced_precision(kernel: Kernel, types: str, exempt: Collection[str] = ()) -> str:
    """Return a word for how a kernel lowers the precision of these data types, or "".

    `exempt` has the keys of settings by which the user wants kernels to compete.
    """
    if kernel.name.startswith("Cij"):  # Tensile's problem type states the precision.
        return ""
    rounding, accumulator, name = set(), set(), kernel.key.name.lower()
    if found := _ROUNDING_IN_NAME.search(name):
        rounding.add(element_type(found[0]).label.replace("xf32", "tf32"))
    accumulator |= {word for word, pattern in _ACCUMULATOR_IN_NAME.items() if pattern.search(name)}
    for setting, value in kernel.settings.items():
        own, text = key(setting), str(value).strip("'\"").lower()
        if own in exempt:
            continue
        if own in _SWITCHES and text in epilogue.ON:
            (rounding if _SWITCHES[own] == "tf32" else accumulator).add(_SWITCHES[own])
        elif own in _MODE_KEYS and text not in ("ieee", "none"):
            rounding.add(key(text))
        elif own in _ACCUMULATOR_KEYS and element_type(text).bytes == 2:
            accumulator.add(element_type(text).label)
    is_fp32 = labels_in(types)[0] in ("", "fp32", "complex64")  # Narrower inputs are not rounded.
    words = [f"math={x}" for x in sorted(rounding) if is_fp32]
    return "+".join(words + [f"accumulate={x}" for x in sorted(accumulator)])


def split_by_precision(
    problem: Problem, tables: Sequence[LongTable], exempt: Collection[str]
) -> dict[Problem, list[LongTable]]:
    """Return the tables of one problem type by precision, with the full precision first."""
    words = [
        np.array([reduced_precision(x, problem.types, exempt) for x in raw.kernels], object)
        for raw in tables
    ]
    distinct = sorted({word for own in words for word in own})
    if len(distinct) < 2 or any(raw.are_rivals for raw in tables):
        return {problem: list(tables)}
    groups = {}
    for word in distinct:
        label = epilogue.label([*problem.epilogue.split("+"), *word.split("+")])
        parts = (
            raw.where((own == word)[raw.columns]) for raw, own in zip(tables, words, strict=True)
        )
        groups[replace(problem, epilogue=label)] = [part for part in parts if len(part.sizes)]
    return {own: parts for own, parts in groups.items() if parts}
