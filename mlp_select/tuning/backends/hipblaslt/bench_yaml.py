"""The list that `hipblaslt-bench --yaml` takes. Flags do not apply, so each entry says all."""

import math
import re
from collections.abc import Mapping

import yaml

from mlp_select.data.timings.timing import Pair, Stage
from mlp_select.errors import InputError, option, quote
from mlp_select.gemm import epilogue
from mlp_select.gemm.elements import bench_spelling, element_type, labels_in
from mlp_select.gemm.problem import Problem

Entry = dict[str, str | int | float | bool]

# Only these are taken from a log. The rest of a logged call is about timing it, or unknown to us.
_NAMES = (
    *("transA", "transB", "a_type", "b_type", "c_type", "d_type", "compute_type", "scale_type"),
    *("bias_type", "bias_source", "aux_type", "activation_type"),
    *("compute_input_typeA", "compute_input_typeB"),
)
_NUMBERS = ("alpha", "beta", "activation_arg1", "activation_arg2")
_SWITCHES = (
    *("bias_vector", "gradient", "use_e", "scaleAlpha_vector", "scaleC", "scaleD", "amaxD"),
    *("swizzle_a", "swizzle_b"),
)
_SCALES = ("scaleA", "scaleB")
_LAYOUT = ("lda", "ldb", "ldc", "ldd", "stride_a", "stride_b", "stride_c", "stride_d")

_SCALE_MODES = {"true": 1, "s": 1, "scalar": 1, "v": 2, "vector": 2, "block": 3}
_ARGUMENTS_OF_WORD = {
    "bias": {"bias_vector": "1"},
    "scaled": {"scalea": "1", "scaleb": "1"},
    "scaled-vector": {"scalea": "2", "scaleb": "2"},
    "xf32": {"compute_type": "xf32_r"},
    **{name: {"activation_type": name} for name in ("relu", "gelu", "swish")},
}

# A timing should last this long, on a GPU of about this speed. It then takes less than the set-up.
_SECONDS = {"search": 0.01, "verify": 0.01}
_CAREFUL_SECONDS, _FLOPS = 0.03, 3e14
_LEAST_RUNS, _MOST_RUNS = 3, 300
_ROTATING_MIB = 512  # above any GPU's cache, as in hipBLASLt's own tuning


def _arguments_of(problem: Problem) -> dict[str, str]:
    """For a workload that lists only sizes."""
    a, b, out = (bench_spelling(x, problem.gpu) for x in labels_in(problem.types))
    call = {"transa": problem.transposes[0], "transb": problem.transposes[1]}
    call |= {"a_type": a, "b_type": b, "c_type": out, "d_type": out}
    call["compute_type"] = {"f64_r": "f64_r", "i8_r": "i32_r"}.get(a, "f32_r")
    call["bias_type"] = out if element_type(out).bytes > 1 else "f32_r"
    for word in epilogue.words(problem.epilogue):
        if word not in _ARGUMENTS_OF_WORD:
            raise InputError(
                f"'{word}' needs a log of the calls; {option('problem_type')} cannot say enough"
            )
        call |= _ARGUMENTS_OF_WORD[word]
    return call


def _checked(name: str, value: str, pattern: str) -> str:
    if not re.fullmatch(pattern, value, re.ASCII):
        raise InputError(f"a logged call has the {name} {quote(value)}, which is not valid")
    return value


def call_entry(problem: Problem, logged: Mapping[str, str]) -> Entry:
    """The keys that say what is computed, from a call's arguments by their names in lower case."""
    if "grouped" in epilogue.words(problem.epilogue):
        raise InputError("a grouped GEMM has many sizes in one call, and is not tuned")
    call = dict(logged)
    if not {"transa", "d_type"} <= call.keys():
        call = _arguments_of(problem) | call
    defaults = dict.fromkeys(("a_type", "b_type", "c_type"), call["d_type"])
    call = {"transb": "N", "compute_type": "f32_r", **defaults, **call}
    given = {x: call[x.lower()] for x in (*_NAMES, *_NUMBERS) if x.lower() in call}
    entry: Entry = {"function": "matmul"}
    for name, value in given.items():
        if name in _NUMBERS:
            entry[name] = float(_checked(name, value, r"[-+]?(\d{1,9}\.?|\.\d)\d*(e[-+]?\d\d?)?"))
        elif not value.lower().startswith(("non-supported", "invalid")):  # a type that is not set
            entry[name] = _checked(name, value, r"\w{1,40}").lower()
    entry["transA"], entry["transB"] = call["transa"].upper(), call["transb"].upper()
    compute = str(entry["compute_type"]).removeprefix("c_")
    entry["compute_type"] = "c_" + re.sub(r"^f32_(b?f16)_r$", r"f32_fast_\1_r", compute)
    entry.setdefault("scale_type", compute if compute in ("f64_r", "i32_r") else "f32_r")
    for name in (*_SWITCHES, *_SCALES):
        value = call.get(name.lower(), call.get(name.lower().replace("_", ""), "")).lower()
        if value not in epilogue.OFF and name in _SCALES:
            entry[name] = _SCALE_MODES.get(value) or int(_checked(name, value, r"\d{1,4}"))
        elif value not in epilogue.OFF:
            entry[name] = True
    return entry


def layout_entry(logged: Mapping[str, str]) -> Entry:
    """Leading dimensions and strides, which hold only at the logged size. 0 means packed."""
    values = {x: int(_checked(x, logged[x], r"\d{1,18}")) for x in _LAYOUT if x in logged}
    return {name: value for name, value in values.items() if value}


def timing_entry(pair: Pair, stage: Stage, workspace: int) -> Entry:
    """The keys that say which size and solution to time, and how."""
    m, n, batch, k = pair.size
    runs = _SECONDS.get(stage, _CAREFUL_SECONDS) * _FLOPS / (2 * math.prod(pair.size))
    runs = int(min(max(runs, _LEAST_RUNS), _MOST_RUNS))
    entry: Entry = {"M": m, "N": n, "K": k, "batch_count": batch}
    if pair.kernel is None or pair.kernel.index is None:
        entry |= {"algo_method": 0, "requested_solution_num": 1}
    else:
        entry |= {"algo_method": 2, "solution_index": pair.kernel.index}
    entry |= {"print_kernel_info": True, "user_allocated_workspace": workspace}
    entry |= {"iters": runs, "cold_iters": runs // 3 + 1, "rotating": _ROTATING_MIB}
    entry |= {"use_gpu_timer": True, "initialization": "trig_float"}
    if stage == "verify":  # small whole numbers, so that the order of a sum does not matter
        entry |= {"norm_check": 1, "allclose_check": 1, "initialization": "rand_int"}
        entry["norm_check_assert"] = False
    return entry


def as_yaml(entries: list[Entry]) -> str:
    """One entry on each line, as in hipBLASLt's own profiles."""
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return yaml.dump(entries, Dumper=dumper, default_flow_style=None, sort_keys=False, width=10_000)
