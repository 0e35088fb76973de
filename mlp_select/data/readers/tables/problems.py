"""The problem type and the device that a row's cells state."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from mlp_select.data.readers.csv_text import is_blank
from mlp_select.data.readers.tables.header import (
    ARGUMENT_OF,
    CU_KEYS,
    GPU_KEYS,
    LABEL_KEYS,
    TRANSPOSES_KEYS,
)
from mlp_select.errors import InputError, quote
from mlp_select.files.text import key, whole
from mlp_select.problems import epilogue
from mlp_select.problems.elements import element_type, is_known, labels_in, type_label
from mlp_select.problems.problem_type import Device, Problem, plain_architecture
from mlp_select.rocm.call import call_problem, labelled_problem

_OPERAND_ARGUMENTS = {"transa", "transb", "a_type", "b_type", "c_type", "d_type", "precision"}
_ARGUMENTS = set(ARGUMENT_OF.values())
_OWN_KEYS = {*GPU_KEYS, *CU_KEYS, *LABEL_KEYS, "problemtype"}
_TRANSPOSE_OF = {
    **dict.fromkeys(("n", "no", "false", "0", "0.0", "col", "column", "colmajor"), "N"),
    **dict.fromkeys(("t", "yes", "true", "1", "1.0", "row", "rowmajor"), "T"),
    "c": "C",
}


def _device(cells: Mapping[str, str]) -> Device:
    """Return the device. Of several names for the GPU, one like gfx942 is the architecture."""
    given = (cells[x] for x in GPU_KEYS if x != "gpumodel" and not is_blank(cells.get(x, "")))
    names = sorted(map(plain_architecture, given), key=lambda name: not name.startswith("gfx"))
    architecture, *others = dict.fromkeys(names or [""])
    model = " ".join(filter(None, (cells.get("gpumodel"), *others)))
    counts = (whole(cells[x]) for x in CU_KEYS if not is_blank(cells.get(x, "")))
    if not 0 <= (cu_count := next(counts, 0)) < 2**31:
        raise InputError(f"{cu_count} is no count of compute units")
    return Device(architecture, model, cu_count or None, revision=cells.get("revision", ""))


def _labelled(text: str) -> Problem | None:
    """Return the problem type in a label such as `TN bf16 bias`, or None for other words."""
    with suppress(InputError):
        problem = labelled_problem(text)
        return problem if problem.transposes or problem.types or text == "unknown" else None
    return None


def states_type(name: str, cell: str) -> bool:
    """Return whether a cell is a data type or, under `problem_type`, a problem type's label."""
    return is_known(cell) or (key(name) == "problemtype" and _labelled(cell) is not None)


def _transpose(text: str) -> str:
    return _TRANSPOSE_OF.get(re.sub(r"[\s_-]", "", text.lower()), text.upper())


def _types(call: Mapping[str, str]) -> dict[str, str]:
    """Return the types of A, B and D. One that is not given is like those that are."""
    default = call.get("precision") or call.get("a_type") or call.get("b_type", "")
    out = call.get("d_type") or call.get("precision") or call.get("c_type") or default
    a, b = call.get("a_type", default or out), call.get("b_type", default or out)
    return {"a_type": a, "b_type": b, "d_type": out}


def _slot(name: str, text: str) -> str | None:
    """Return the argument of the call, or the field of `Problem`, that a cell states, if any."""
    own = key(name)
    if re.fullmatch(r"d[\W_]type", name, re.IGNORECASE):  # This name has the same key as `dtype`.
        return "d_type"
    if own == "type":
        return "precision"
    if own in TRANSPOSES_KEYS:
        return "transposes" if re.fullmatch("[NTC]{2}", text.upper()) else None
    return ARGUMENT_OF.get(own, own if own in _OWN_KEYS else None)


def _sorted_out(named: Sequence[tuple[str, str]]) -> tuple[dict[str, str], list[str]]:
    """Return the cells by what they state, and the others as details for the epilogue."""
    cells: dict[str, str] = {}
    details = []
    for name, text in named:
        slot = _slot(name, text)
        if slot is not None and is_blank(cells.get(slot, "")):
            cells[slot] = text
        elif not is_blank(text):
            value = re.sub(r"[\s+]+", "-", element_type(text).label)
            if slot is None or value != element_type(cells[slot]).label:
                details.append(f"{key(name)}={value}")
    return cells, details


def stated_problem(named: Sequence[tuple[str, str]]) -> Problem:
    """Return the problem type that pairs of a column's name and its cell state.

    The epilogue stays unknown unless some column is about it.
    """
    cells, details = _sorted_out(named)
    labelled = _labelled(cells.get("problemtype", "")) or Problem()
    call = {slot: text for slot, text in cells.items() if slot in _ARGUMENTS}
    has_epilogue = bool(call.keys() - _OPERAND_ARGUMENTS or cells.get("epilogue"))
    call = {name: text for name, text in call.items() if not is_blank(text)}
    call |= _types(call) | {x: _transpose(call[x]) for x in ("transa", "transb") if x in call}
    problem = call_problem(call)
    if types := cells.get("types"):
        if types.count(">") > 1 or types.count("*") > 1:
            raise InputError(f"types must be like bf16 or fp16*fp8>fp32, found {quote(types)}")
        problem = replace(problem, types=type_label(*labels_in(types)))
    listed = (x for x in re.split(r"[\s+,]+", cells.get("epilogue", "")) if x.lower() != "none")
    own = [word if "=" in word else word.lower() for word in listed]
    label = epilogue.label([*problem.epilogue.split("+"), *own, *details])
    return labelled | replace(
        problem,
        transposes=cells.get("transposes", problem.transposes).upper(),
        epilogue=label if has_epilogue or label != epilogue.PLAIN else "",
        device=_device(cells),
    )
