"""The problem type and the device that a row's cells state."""

import re
from collections.abc import Mapping
from dataclasses import replace

from mlp_select.data.readers.arguments import call_problem
from mlp_select.data.readers.csv_text import is_blank, whole
from mlp_select.data.readers.tables.header import ARGUMENT_OF, CU_KEYS, GPU_KEYS, TRANSPOSES_KEYS
from mlp_select.errors import InputError, quote
from mlp_select.gemm import epilogue
from mlp_select.gemm.device import Device
from mlp_select.gemm.elements import element_type, labels_in, type_label
from mlp_select.gemm.labels import plain_architecture
from mlp_select.gemm.problem import Problem

_OPERAND_ARGUMENTS = {"transa", "transb", "a_type", "b_type", "c_type", "d_type", "precision"}
_KNOWN_KEYS = {*ARGUMENT_OF, *TRANSPOSES_KEYS, *GPU_KEYS, *CU_KEYS, "types", "epilogue", "revision"}
_TRANSPOSE_OF = {
    **dict.fromkeys(("n", "no", "false", "0", "0.0", "col", "column", "colmajor"), "N"),
    **dict.fromkeys(("t", "yes", "true", "1", "1.0", "row", "rowmajor"), "T"),
    "c": "C",
}


def _device(cells: Mapping[str, str]) -> Device:
    """Of several columns that name the GPU, the one like gfx942 is the architecture."""
    given = (cells[x] for x in GPU_KEYS if x != "gpumodel" and not is_blank(cells.get(x, "")))
    names = sorted(map(plain_architecture, given), key=lambda name: not name.startswith("gfx"))
    architecture, *others = dict.fromkeys(names or [""])
    model = " ".join(filter(None, (cells.get("gpumodel"), *others)))
    counts = (whole(cells[x]) for x in CU_KEYS if not is_blank(cells.get(x, "")))
    if not 0 <= (cu_count := next(counts, 0)) < 2**31:
        raise InputError(f"{cu_count} is no count of compute units")
    return Device(architecture, model, cu_count or None, revision=cells.get("revision", ""))


def _transpose(text: str) -> str:
    return _TRANSPOSE_OF.get(re.sub(r"[\s_-]", "", text.lower()), text.upper())


def _types(call: Mapping[str, str]) -> dict[str, str]:
    """A type that is not given is taken to be like those that are."""
    default = call.get("precision") or call.get("a_type") or call.get("b_type", "")
    out = call.get("d_type") or call.get("precision") or call.get("c_type") or default
    a, b = call.get("a_type", default or out), call.get("b_type", default or out)
    return {"a_type": a, "b_type": b, "d_type": out}


def _details(cells: Mapping[str, str]) -> list[str]:
    """The columns that change what is computed in a way that has no word of its own."""
    given = {x: text for x, text in cells.items() if x not in _KNOWN_KEYS and not is_blank(text)}
    values = (re.sub(r"[\s+]+", "-", element_type(text).label) for text in given.values())
    return [f"{name}={value}" for name, value in zip(given, values, strict=True)]


def stated_problem(cells: Mapping[str, str]) -> Problem:
    """`cells` are by key. The epilogue is unknown unless some column is about it."""
    cells = {("dtype" if name == "type" else name): text for name, text in cells.items()}
    call = {ARGUMENT_OF[x]: text for x, text in cells.items() if x in ARGUMENT_OF}
    has_epilogue = bool(call.keys() - _OPERAND_ARGUMENTS or cells.get("epilogue"))
    call = {name: text for name, text in call.items() if not is_blank(text)}
    call |= _types(call) | {x: _transpose(call[x]) for x in ("transa", "transb") if x in call}
    problem = call_problem(call)
    if types := cells.get("types"):
        if types.count(">") > 1 or types.count("*") > 1:
            raise InputError(f"types must be like bf16 or fp16*fp8>fp32, found {quote(types)}")
        problem = replace(problem, types=type_label(*labels_in(types)))
    transposes = next((cells[x].upper() for x in TRANSPOSES_KEYS if cells.get(x)), "")
    listed = (x for x in re.split(r"[\s+,]+", cells.get("epilogue", "")) if x.lower() != "none")
    own = [word if "=" in word else word.lower() for word in listed]
    label = epilogue.label([*problem.epilogue.split("+"), *own, *_details(cells)])
    return replace(
        problem,
        transposes=problem.transposes or transposes,
        epilogue=label if has_epilogue or label != epilogue.PLAIN else "",
        device=_device(cells),
    )
