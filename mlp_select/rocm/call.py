"""One GEMM call of a program, and the three ways in which it is written.

Its arguments are text, by their names in lower case, as `hipblaslt-bench` takes them. The list that
`hipblaslt-bench --yaml` takes has an entry for each call. A call's problem type is also written as
a few words, such as `TN bf16 bias`.
"""

import re
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

from mlp_select.errors import InputError, option, quote, within
from mlp_select.files.text import whole
from mlp_select.problems import epilogue
from mlp_select.problems.elements import (
    bench_spelling,
    element_type,
    is_known,
    labels_in,
    type_label,
)
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.sizes import Size

# The names that a table may give to its column of call counts, as `fields.key` spells them.
COUNT_KEYS = (
    *("calls", "callcount", "count", "weight", "numcalls", "ncalls", "occurrences"),
    *("counts", "frequency"),
)


class Call(NamedTuple):
    """A GEMM that a program calls, and how often it does so."""

    problem: Problem
    size: Size
    number: float = 1
    # The call as hipblaslt-bench takes it: text, by lower-case names. Empty if it was not logged.
    arguments: Mapping[str, str] = MappingProxyType({})
    line: int = 0  # Where its file states it, for messages.
    layer: str = ""  # The layer of a model that makes the call, if that is known.
    per_step: int = 0  # How often one step of that model makes the call, or 0 if unknown.

    @property
    def leading_dimensions(self) -> tuple[int, int, int]:
        """Those of A, B and C. One that is missing or too small is that of a packed matrix."""
        m, n, _, k = self.size
        a, b = self.problem.transposes[:1], self.problem.transposes[1:]
        packed = {"lda": m if a == "N" else k, "ldb": k if b == "N" else n, "ldc": m}
        given = {name: self.arguments.get(name, "") for name in packed}
        lda, ldb, ldc = (
            max(int(given[name][:18]) if given[name].isdecimal() else 0, least)
            for name, least in packed.items()
        )
        return lda, ldb, ldc

    @property
    def is_packed(self) -> bool:
        """Whether no matrix is a slice of a larger one."""
        return self.leading_dimensions == self._replace(arguments={}).leading_dimensions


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
    a, b, out = (bench_spelling(x, problem.device.architecture) for x in labels_in(problem.types))
    words = problem.epilogue.split("+")
    c = next(
        (
            bench_spelling(x[7:], problem.device.architecture)
            for x in words
            if x.startswith("c-type=")
        ),
        out,
    )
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


_TYPES = re.compile(r"\w+(?:\*\w+)?(?:>\w+)?", re.ASCII)
_EPILOGUE_WORD = re.compile(r"[a-z][\w=/.-]*", re.ASCII)


def computation(problem: Problem) -> Problem:
    """Return what a call computes, without the device, the build or the operator that made it."""
    return Problem(problem.transposes, problem.types, epilogue=problem.epilogue)


def _is_epilogue_word(word: str) -> bool:
    """Return whether the word is "plain", or a common feature such as a bias or an activation."""
    return epilogue.serves(word, epilogue.PLAIN)


def labelled_problem(label: str) -> Problem:
    """Parse the `type_label` of a `computation`.

    >>> labelled_problem("tn F8>BF16 scaled bias").type_label
    'TN fp8>bf16 bias+scaled'
    """
    words = [x for x in re.split(r"[\s,]+", label.lower()) if x not in ("", "unknown")]
    transposes = words.pop(0).upper() if words and re.fullmatch("[ntc]{2}", words[0]) else ""
    types = ""
    if words and _TYPES.fullmatch(words[0]) and not _is_epilogue_word(words[0]):
        names = labels_in(words[0])
        if is_known(names[0]) or len(words) > 1:
            types, words = type_label(*names), words[1:]
    words = [part for word in words for part in word.split("+")]
    is_stated = transposes or types or all(map(_is_epilogue_word, words))
    if not (is_stated and all(map(_EPILOGUE_WORD.fullmatch, words))):
        raise InputError(
            "a problem type is the transposes, the data types and the epilogue, such as "
            f"'TN bf16 bias'; found {quote(label)}"
        )
    return Problem(transposes, types, epilogue=epilogue.label(words) if words else "")


Entry = dict[str, str | int | float | bool]

# Only these keys are taken from a log. The rest of a logged call is about timing it, or unknown.
_NAMES = (
    *("a_type", "b_type", "c_type", "d_type", "compute_type", "scale_type"),
    *("bias_type", "bias_source", "aux_type", "activation_type"),
    *("compute_input_typeA", "compute_input_typeB"),
)
_NUMBERS = ("alpha", "beta", "activation_arg1", "activation_arg2")
_ENTRY_SWITCHES = (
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
    for name in _ENTRY_SWITCHES:
        value = call.get(name.lower(), call.get(name.lower().replace("_", ""), ""))
        if value.lower() not in epilogue.OFF:
            entry[name] = True
    for name in ("scaleA", "scaleB"):
        if mode := int(_checked(name, scale_mode(call.get(name.lower(), "")), r"\d{1,4}")):
            entry[name] = mode
    return entry | _layout(logged) if layout else entry
