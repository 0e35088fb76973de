"""A call as an entry of the list that `hipblaslt-bench --yaml` takes."""

import re
from collections.abc import Mapping

from mlp_select.errors import InputError, option, quote
from mlp_select.gemm import epilogue
from mlp_select.gemm.elements import element_type
from mlp_select.gemm.problem import Problem
from mlp_select.hipblaslt.arguments import LAYOUT, is_compute_word, operand_arguments, scale_mode

Entry = dict[str, str | int | float | bool]

# Only these keys are taken from a log. The rest of a logged call is about timing it, or unknown.
_NAMES = (
    *("a_type", "b_type", "c_type", "d_type", "compute_type", "scale_type"),
    *("bias_type", "bias_source", "aux_type", "activation_type"),
    *("compute_input_typeA", "compute_input_typeB"),
)
_NUMBERS = ("alpha", "beta", "activation_arg1", "activation_arg2")
_SWITCHES = (
    *("bias_vector", "gradient", "use_e", "scaleAlpha_vector", "scaleC", "scaleD", "amaxD"),
    *("swizzle_a", "swizzle_b"),
)
_NUMBER = r"[-+]?(\d{1,9}\.?|\.\d)\d*(e[-+]?\d\d?)?"
_UNSET_TYPES = ("non-supported", "invalid")  # How a log spells a type that the call did not set.

# The words of an epilogue that determine their arguments without a log.
_ARGUMENTS_OF_WORD = {
    "bias": {"bias_vector": "1"},
    "scaled": {"scalea": "1", "scaleb": "1"},
    "scaled-vector": {"scalea": "2", "scaleb": "2"},
    **{name: {"activation_type": name} for name in ("relu", "gelu", "swish")},
}


def _epilogue_arguments(problem: Problem, out: str) -> dict[str, str]:
    """Return the arguments that the problem's epilogue stands for, where no call was logged."""
    call = {"bias_type": out if element_type(out).bytes > 1 else "f32_r"}
    for word in sorted(epilogue.words(problem.epilogue)):
        if word in _ARGUMENTS_OF_WORD:
            call |= _ARGUMENTS_OF_WORD[word]
        elif not is_compute_word(word):
            raise InputError(
                f"'{word}' needs a log of the calls; {option('problem_type')} cannot say enough"
            )
    if modes := re.search(r"scales=(\d+)/(\d+)", problem.epilogue):
        call |= {"scalea": modes[1], "scaleb": modes[2]}
    return call


def _checked(name: str, value: str, pattern: str) -> str:
    if not re.fullmatch(pattern, value, re.ASCII):
        raise InputError(f"a logged call has the {name} {quote(value)}, which is not valid")
    return value


def _layout(logged: Mapping[str, str]) -> Entry:
    """Return the logged strides. A batch stride of 0 shares a matrix; no leading dimension is 0."""
    values = {x: int(_checked(x, logged[x], r"\d{1,18}")) for x in LAYOUT if x in logged}
    return {name: value for name, value in values.items() if value or name.startswith("stride")}


def bench_entry(problem: Problem, logged: Mapping[str, str], *, layout: bool) -> Entry:
    """Return the keys that say what is computed. The size and the timing are the caller's to add.

    `logged` holds the call's arguments, and is empty if only its problem type is known. With
    `layout` the entry has the logged leading dimensions and strides, which hold only at the
    logged size.
    """
    if "grouped" in epilogue.words(problem.epilogue):
        raise InputError("a grouped GEMM has many sizes in one call, and is not tuned")
    call = {**logged, **operand_arguments(problem, logged)}
    if not {"transa", "d_type"} <= logged.keys():
        call = _epilogue_arguments(problem, call["d_type"]) | call
    entry: Entry = {"function": "matmul"}
    for name in ("transA", "transB"):
        entry[name] = _checked(name, call[name.lower()], "[NTC]")
    for name in _NAMES:
        if (value := call.get(name.lower())) and not value.lower().startswith(_UNSET_TYPES):
            entry[name] = _checked(name, value, r"\w{1,40}").lower()
    entry |= {x: float(_checked(x, call[x], _NUMBER)) for x in _NUMBERS if x in call}
    compute = call["compute_type"]
    entry["compute_type"] = "c_" + re.sub(r"^f32_(b?f16)_r$", r"f32_fast_\1_r", compute)
    entry.setdefault("scale_type", compute if compute in ("f64_r", "i32_r") else "f32_r")
    for name in _SWITCHES:
        value = call.get(name.lower(), call.get(name.lower().replace("_", ""), ""))
        if value.lower() not in epilogue.OFF:
            entry[name] = True
    for name in ("scaleA", "scaleB"):
        if mode := int(_checked(name, scale_mode(call.get(name.lower(), "")), r"\d{1,4}")):
            entry[name] = mode
    return entry | _layout(logged) if layout else entry
