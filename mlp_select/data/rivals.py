"""Keeping apart the kernels and the files that are no rivals, though no column says so.

A kernel that rounds its inputs, or takes narrower ones, is the fastest at every size and gives
another result. Files that disagree about the same thing are of two versions, or of two GPUs.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mlp_select.data.long_table import LongTable
from mlp_select.files.text import key
from mlp_select.problems import epilogue
from mlp_select.problems.elements import element_type, is_known, labels_in
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Problem

Parts = dict[Problem, list[LongTable]]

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


def _split(problem: Problem, tables: Sequence[LongTable], words: Sequence[Sequence[str]]) -> Parts:
    """Make a problem type of each epilogue word. `words` has one for each kernel of each table."""
    distinct = sorted({word for own in words for word in own})
    if len(distinct) < 2 or any(raw.are_rivals for raw in tables):
        return {problem: list(tables)}
    groups = {}
    for word in distinct:
        label = epilogue.label([*problem.epilogue.split("+"), *word.split("+")])
        masks = (np.array(own, object) == word for own in words)
        parts = (raw.where(x[raw.columns]) for raw, x in zip(tables, masks, strict=True))
        groups[replace(problem, epilogue=label)] = [part for part in parts if len(part.sizes)]
    return {own: parts for own, parts in groups.items() if parts}


def split_by_precision(
    problem: Problem, tables: Sequence[LongTable], exempt: Collection[str]
) -> Parts:
    """Return the tables of one problem type by precision, with the full precision first."""
    words = [[reduced_precision(x, problem.types, exempt) for x in raw.kernels] for raw in tables]
    return _split(problem, tables, words)


# A name states the type of the operands, unless it says that this is the accumulator's or output's.
_TYPE_IN_NAME = re.compile(
    r"(?<![a-z])(?<!acc_)(?<!accum_)(?<!out_)"
    r"(a\d\d?w\d\d?|w\d\d?a\d\d?|(?:mx|nv)?fp(?:4|6|8|16|32|64)|bf16|int[48])"
    r"(?!\d|_?acc|_?out)"
)
_LAYOUT_IN_NAME = re.compile("blockscale|preshuffle")  # Such a kernel takes other arguments.
_SAME_TYPE = {"a4w4": "fp4", "mxfp4": "fp4", "a8w8": "fp8"}


def _types_in(name: str) -> list[str]:
    """Return the types that a name states, the narrowest first. A wider one is the output's."""
    found = dict.fromkeys(_TYPE_IN_NAME.findall(name.lower()))
    return sorted(found, key=lambda word: min(map(int, re.findall(r"\d+", word))))


def _one_spelling(word: str) -> str:
    word = re.sub(r"^(w\d+)(a\d+)$", r"\2\1", word)
    return _SAME_TYPE.get(word, word)


def _places(tables: Sequence[LongTable]) -> list[Path]:
    """Return each table's path, without the folders that all of them share."""
    paths = [None if raw.path is None else raw.path.absolute() for raw in tables]
    top = os.path.commonpath([path.parent for path in paths if path] or [Path()])
    return [path.relative_to(top) if path else Path() for path in paths]


def _kernel_types(raw: LongTable, place: Path, stated: Collection[str]) -> list[str]:
    """Return the type of each kernel by its file's name or its own, or "" if those do not tell."""

    def narrowest(name: str) -> str:
        word = next(iter(_types_in(name)), "")
        return "" if _one_spelling(word) in stated else word

    if len(set(map(_one_spelling, _types_in(str(place))))) == 1 and narrowest(str(place)):
        return [narrowest(str(place))] * len(raw.kernels)
    words = [narrowest(kernel.key.name) for kernel in raw.kernels]
    is_one_type = len(set(map(_one_spelling, filter(None, words)))) == 1
    return [max(words)] * len(words) if is_one_type else words


def split_by_type(problem: Problem, tables: Sequence[LongTable]) -> Parts:
    """Return the tables of one problem type by the operands that names state, if those differ."""
    categories = (x for dimension in tables[0].space.dimensions for x in dimension.categories)
    if any(is_known(x) or _types_in(x) for x in categories):  # The type is one of the dimensions.
        return {problem: list(tables)}
    spellings: dict[str, str] = {}
    words = []
    for raw, place in zip(tables, _places(tables), strict=True):
        own = [""] * len(raw.kernels)
        if raw.roles.columns and not raw.problem.family:
            own = _kernel_types(raw, place, labels_in(problem.types) if problem.types else ())
        layouts = sorted(set(_LAYOUT_IN_NAME.findall(str(place).lower())))
        own = [spellings.setdefault(_one_spelling(word), word) for word in own]
        words.append([f"operands={'-'.join([word, *layouts])}" if word else "" for word in own])
    if len({word for own in words for word in own if word}) < 2:
        return {problem: list(tables)}
    return _split(problem, tables, words)


_SAMPLED_SIZES = 200
_CELLS_TO_JUDGE_BY = 10
_OTHER_MACHINE = 1.5  # Noise does not make most timings of one kernel differ by this factor.


def _winners_disagree(tables: Sequence[LongTable]) -> bool:
    """Return whether files of one name have different winners for a problem, and no times."""
    seen: dict[object, set[object]] = {}
    for raw in (x for x in tables if x.kind == "winners" and not x.timed and x.path):
        assert raw.path is not None
        winners = defaultdict(set)
        for row, column, _ in zip(*raw.entries(raw.speed > 0), strict=True):
            winners[raw.path.name, *raw.sizes[row].tolist()].add(raw.kernels[column].key)
        if any(seen.setdefault(place, own) != own for place, own in winners.items()):
            return True
    return False


def _timings_disagree(tables: Sequence[LongTable]) -> bool:
    """Return whether some file's timings are far from those that earlier files have of them.

    Files with columns that are not understood are left to the test of those columns.
    """
    timed = [x for x in tables if (x.kind == "timings" or x.timed) and x.unknown is None]
    if len(timed) < 2:
        return False
    sizes, uses = np.unique(np.concatenate([x.sizes for x in timed]), axis=0, return_counts=True)
    shared = set(map(tuple, sizes[uses > 1][:: 1 + (uses > 1).sum() // _SAMPLED_SIZES].tolist()))
    seen: dict[object, float] = {}
    for raw in timed if shared else ():
        rows = list(map(tuple, raw.sizes.tolist()))
        mask = np.array([row in shared for row in rows], bool)[raw.rows] & (raw.speed > 0)
        entries = zip(*(x.tolist() for x in raw.entries(mask)), strict=True)
        own = {(rows[row], raw.kernels[column].key): speed for row, column, speed in entries}
        gaps = np.abs(np.log([speed / seen[cell] for cell, speed in own.items() if cell in seen]))
        if len(gaps) >= _CELLS_TO_JUDGE_BY and np.median(gaps) > np.log(_OTHER_MACHINE):
            return True
        seen = own | seen
    return False


def split_by_file(problem: Problem, tables: Sequence[LongTable]) -> Parts:
    """Return the tables of one problem type by their folder, or else file, if they disagree.

    Only tables and vLLM's files are judged. Other formats state their GPU and their build.
    """
    judged = [x for x in tables if x.path and (x.roles.columns or x.problem.family == "fused_moe")]
    if len(judged) < len(tables) or not (_winners_disagree(tables) or _timings_disagree(tables)):
        return {problem: list(tables)}
    places = _places(tables)
    is_one_folder = len({place.parent for place in places}) == 1
    parts: Parts = defaultdict(list)
    for raw, place in zip(tables, places, strict=True):
        name = place.name if is_one_folder else place.parent.as_posix()
        parts[replace(problem, build=re.sub(r"\s+", "_", name))].append(raw)
    return dict(parts)


def _without_settings(raw: LongTable, names: Collection[str]) -> LongTable:
    def stripped(kernel: Kernel) -> Kernel:
        settings = {x: value for x, value in kernel.settings.items() if x not in names}
        name = "" if kernel.name == str(kernel.settings) else kernel.name
        return replace(kernel, name=name, settings=settings)

    columns = {x: "unused" if x in names else role for x, role in raw.roles.columns.items()}
    roles = raw.roles._replace(columns=columns)
    return replace(raw, kernels=tuple(map(stripped, raw.kernels)), roles=roles)


def without_file_labels(tables: Sequence[LongTable]) -> tuple[list[LongTable], list[str]]:
    """Take the columns out of the kernels that only label each file's problems, and name them.

    Such a column has one value in a file, and files with different values share no problem.
    """
    labels = []
    for name in sorted(set().union(*(raw.roles.guessed for raw in tables))):
        values = [{kernel.settings.get(name) for kernel in raw.kernels} for raw in tables]
        is_constant = all(len(own) == 1 for own in values)
        if (
            not is_constant
            or len(set().union(*values)) < 2
            or any(len(x.kernels) < 2 for x in tables)
        ):
            continue
        value_at: dict[tuple[int, ...], object] = {}
        pairs = zip(tables, values, strict=True)
        sizes = ((tuple(size), own) for raw, own in pairs for size in raw.sizes.tolist())
        if all(value_at.setdefault(size, own) == own for size, own in sizes):
            labels.append(name)
    return [_without_settings(raw, labels) if labels else raw for raw in tables], labels
