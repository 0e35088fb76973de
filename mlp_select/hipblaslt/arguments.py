"""The arguments of one hipBLASLt call, by their names in lower case, to its size and problem."""

from collections.abc import Iterator, Mapping

from mlp_select.data.readers.csv_text import whole
from mlp_select.errors import InputError, within
from mlp_select.gemm import epilogue
from mlp_select.gemm.elements import element_type, type_label
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import Size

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
# Later modes are block scales of other sizes or layouts.
_SCALE_MODES = {"0": "", "1": "scaled", "2": "scaled-vector", "3": "scaled-block"}
_SCALE_SPELLINGS = {"true": "1", "s": "1", "scalar": "1", "v": "2", "vector": "2", "block": "3"}

# All that `call_problem` reads.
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
    batch = _dimension(call, "batch_count") if "batch_count" in call else 1
    return _dimension(call, "m"), _dimension(call, "n"), batch, _dimension(call, "k")


def _scale_words(call: Mapping[str, str]) -> Iterator[str]:
    given = (call.get(f"scale{operand}", "").lower() for operand in "ab")
    a, b = ("0" if x in epilogue.OFF else _SCALE_SPELLINGS.get(x, x) for x in given)
    yield from (_SCALE_MODES.get(mode, "scaled-block") for mode in (a, b))
    if a != b or a not in _SCALE_MODES:
        yield f"scales={a}/{b}"


def _type_words(call: Mapping[str, str], a: str, b: str, out: str) -> Iterator[str]:
    yield epilogue.compute_word(element_type(call.get("compute_type")).label, a, out)
    if out and (c := element_type(call.get("c_type")).label) not in ("", out):
        yield f"c-type={c}"
    math = [element_type(call.get(f"compute_input_type{x}")) for x in "ab"]
    if all(x.letters for x in math) and [x.label for x in math] != [a, b]:
        yield f"math={math[0].label}"


def call_problem(call: Mapping[str, str]) -> Problem:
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
