"""The arguments of one hipBLASLt call: the size and problem that they state, and the reverse.

Arguments are text, by their names in lower case, as `hipblaslt-bench` takes them.
"""

import re
from collections.abc import Iterator, Mapping

from mlp_select.errors import InputError, within
from mlp_select.files.fields import whole
from mlp_select.gemm import epilogue
from mlp_select.gemm.elements import bench_spelling, element_type, labels_in, type_label
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import Size

# Each argument that is on or off, and the word of the epilogue that it switches on.
_SWITCHES = {
    "bias_vector": "bias",
    "grouped_gemm": "grouped",
    "gradient": "gradient",
    "scalec": "scaled-cd",
    "scaled": "scaled-cd",
    "scalealpha_vector": "scaled-alpha",
    "amaxd": "amax",
    "use_e": "aux",
    "swizzle_a": "swizzle-a",
    "swizzlea": "swizzle-a",
    "swizzle_b": "swizzle-b",
    "swizzleb": "swizzle-b",
}
# How A or B is scaled, by the number of the mode. Higher modes are block scales of other layouts.
SCALE_WORDS = {"0": "", "1": "scaled", "2": "scaled-vector", "3": "scaled-block"}
_SCALE_SPELLINGS = {"true": "1", "s": "1", "scalar": "1", "v": "2", "vector": "2", "block": "3"}
_USUAL_COMPUTE = {"f64_r": "f64_r", "i8_r": "i32_r"}  # By the type of A. Others use f32_r.
_COMPUTE_WORD = re.compile(r"xf32|fp16|f32_(?:fast_)?b?f16")

# The leading dimensions and batch strides. They hold only at the size that was logged.
LAYOUT = ("lda", "ldb", "ldc", "ldd", "stride_a", "stride_b", "stride_c", "stride_d")

WORKSPACE = "workspace"

# Every argument that `call_problem` reads.
PROBLEM_ARGUMENTS = (
    *("transa", "transb", "a_type", "b_type", "c_type", "d_type", "compute_type"),
    *("scalea", "scaleb", "activation_type", "compute_input_typea", "compute_input_typeb"),
    *_SWITCHES,
)


def _dimension(call: Mapping[str, str], name: str) -> int:
    if name not in call:
        raise InputError(f"no value for {name}")
    if call[name].isdecimal():
        return whole(call[name])
    with within(name):
        return whole(call[name])


def call_size(call: Mapping[str, str]) -> Size:
    """Return the call's (M, N, batch, K)."""
    batch = _dimension(call, "batch_count") if "batch_count" in call else 1
    return _dimension(call, "m"), _dimension(call, "n"), batch, _dimension(call, "k")


def scale_mode(text: str) -> str:
    """Return the number of a scale mode, which some releases log as a word. "0" is no scaling."""
    text = text.lower()
    return "0" if text in epilogue.OFF else _SCALE_SPELLINGS.get(text, text)


def logged_index(call: Mapping[str, str]) -> int | None:
    """Return the index of the solution that ran the call, if its log names one."""
    text = call.get("solution_index", "")
    return int(text) if text.isdecimal() and len(text) < 10 else None


def logged_workspace(call: Mapping[str, str]) -> int | None:
    """Return the bytes of workspace that the caller gave, if its log states them."""
    text = call.get(WORKSPACE, "")
    return int(text) if text.isdecimal() and len(text) < 19 else None


def _scale_words(call: Mapping[str, str]) -> Iterator[str]:
    a, b = (scale_mode(call.get(f"scale{operand}", "")) for operand in "ab")
    yield from (SCALE_WORDS.get(mode, "scaled-block") for mode in (a, b))
    if a != b or a not in SCALE_WORDS:
        yield f"scales={a}/{b}"


def _type_words(call: Mapping[str, str], a: str, b: str, out: str) -> Iterator[str]:
    yield epilogue.compute_word(element_type(call.get("compute_type")).label, a, out)
    if out and (c := element_type(call.get("c_type")).label) not in ("", out):
        yield f"c-type={c}"
    math = [element_type(call.get(f"compute_input_type{x}")) for x in "ab"]
    if all(x.letters for x in math) and [x.label for x in math] != [a, b]:
        yield f"math={math[0].label}"


def call_problem(call: Mapping[str, str]) -> Problem:
    """Return the call's transposes, data types and epilogue."""
    out = call.get("d_type", "")
    a, b, out = (element_type(call.get(f"{x}_type", out)).label for x in "abd")
    words = [word for x, word in _SWITCHES.items() if call.get(x, "").lower() not in epilogue.OFF]
    words += [*_scale_words(call), *_type_words(call, a, b, out)]
    if (activation := call.get("activation_type", "").lower()) not in epilogue.OFF:
        words.append(activation)
    transposes = ""
    if "transa" in call or "transb" in call:
        transposes = (call.get("transa", "N") + call.get("transb", "N")).upper()
    return Problem(transposes, type_label(a, b, out), epilogue=epilogue.label(words))


def operand_arguments(problem: Problem, logged: Mapping[str, str]) -> dict[str, str]:
    """Return the transposes and the five types of a call, as the bench's flags spell them.

    What was `logged` goes first, since a problem does not tell the two 8-bit encodings apart.

    >>> operand_arguments(Problem("TN", "fp32", epilogue="xf32"), {})["compute_type"]
    'xf32_r'
    """
    a, b, out = (bench_spelling(x, problem.gpu) for x in labels_in(problem.types))
    words = problem.epilogue.split("+")
    c = next((bench_spelling(x[7:], problem.gpu) for x in words if x.startswith("c-type=")), out)
    stated = (bench_spelling(word) for word in words if _COMPUTE_WORD.fullmatch(word))
    compute = next(stated, _USUAL_COMPUTE.get(a, "f32_r"))
    usual = {"a_type": a, "b_type": b, "c_type": c, "d_type": out, "compute_type": compute}
    if "d_type" in logged:  # A log leaves out the types that equal the output's.
        usual |= dict.fromkeys(("a_type", "b_type", "c_type"), logged["d_type"])
    types = {name: logged.get(name, default).lower() for name, default in usual.items()}
    # Profiles spell the compute type as YAML does: c_f32_fast_bf16_r for the flag's f32_bf16_r.
    types["compute_type"] = types["compute_type"].removeprefix("c_").replace("_fast", "")
    return {"transa": problem.transposes[:1], "transb": problem.transposes[1:], **types}


def is_compute_word(word: str) -> bool:
    """Return whether a word of an epilogue names the compute type."""
    return bool(_COMPUTE_WORD.fullmatch(word))
