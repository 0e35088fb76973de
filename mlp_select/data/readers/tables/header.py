"""What each column of a table is for, by its name. docs/inputs.md lists the names."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache

from mlp_select.data.precision import PRECISION_KEYS
from mlp_select.data.readers.tables.units import is_measurement, words_of
from mlp_select.errors import InputError
from mlp_select.files.text import key
from mlp_select.problems.settings import is_shape_parameter
from mlp_select.rocm.call import COUNT_KEYS


class Role(Enum):
    """What a column is for."""

    SIZE = auto()  # It is a dimension of the problem.
    PROBLEM = auto()  # It says what is computed, or on which device.
    NAME = auto()  # It names the kernel.
    INDEX = auto()  # It is the kernel's solution index in one build.
    SETTING = auto()  # It says how the kernel is built or launched.
    MEASUREMENT = auto()  # It is a time or a rate.
    VERDICT = auto()  # It says whether the run went well.
    ERROR = auto()  # It says how wrong the result was.
    COUNT = auto()  # It counts calls.
    POOLED = auto()  # No kernel is chosen by it: a stride, a run number or a timestamp.
    IGNORED = auto()  # It follows from the other columns, as a bandwidth does.
    UNKNOWN = auto()


SIZE_KEYS = (
    ("m", "sizem"),
    ("n", "sizen"),
    ("batch", "batchcount", "batchsize", "b"),
    ("k", "sizek"),
)
# Of these columns, the first that a table has names the kernel.
NAME_KEYS = (
    *("solution", "solutionname", "kernel", "kernelname", "kernelid", "config", "name"),
    *("configname", "configid", "algo", "algorithm", "algoid", "impl", "implementation"),
    *("variant", "kerneltype", "libtype", "provider", "backend", "library"),
    *("algoidx", "algoindex", "kernelidx", "kernelindex", "configidx", "solutionid", "solid"),
)
INDEX_KEYS = ("solutionindex", "soulutionindex", "solutionidx")
GPU_KEYS = (
    *("gpu", "arch", "device", "gfx", "architecture", "gcnarchname", "gpuarch"),
    *("gpumodel", "gpuname", "devicename"),
)
CU_KEYS = ("cucount", "cunum", "cus", "numcu", "numcus", "smcount", "numsms")
# The arguments of hipblaslt-bench that `call_problem` reads, and the keys that give each.
_ARGUMENT_KEYS = {
    "transa": "transa transposea atrans opa layouta alayout",
    "transb": "transb transposeb btrans opb layoutb blayout",
    "a_type": "atype adtype dtypea typea qdtypea",
    "b_type": "btype bdtype dtypeb typeb qdtypew wdtype weightdtype",
    "c_type": "ctype cdtype dtypec typec",
    "d_type": "outdtype outputdtype dtypeout outtype outputtype ddtype",
    "precision": "dtype datatype precision indtype inputdtype dtypein intype inputtype",
    "compute_type": "computetype computedtype accum acctype accdtype accumdtype",
    "activation_type": "activation activationtype act acttype",
    "bias_vector": "bias biasvector usebias hasbias withbias",
    "scalea": "scalea",
    "scaleb": "scaleb",
    "scalec": "scalec",
    "scaled": "scaled",
    "scalealpha_vector": "scalealphavector",
    "amaxd": "amaxd",
    "use_e": "usee",
    "gradient": "gradient",
    "grouped_gemm": "groupedgemm grouped",
    "swizzle_a": "swizzlea",
    "swizzle_b": "swizzleb bpreshuffle preshuffle",
}
ARGUMENT_OF = {own: name for name, keys in _ARGUMENT_KEYS.items() for own in keys.split()}
LABEL_KEYS = ("types", "epilogue", "revision")  # This package writes these.
TRANSPOSES_KEYS = ("transposes", "transpose", "trans", "layout")
# A true value marks a good run under one of `PASS_KEYS`, and a bad one under `FAIL_KEYS`.
PASS_KEYS = ("passed", "pass", "correct", "iscorrect", "valid", "isvalid", "ok", "success")
FAIL_KEYS = ("failed", "fail", "incorrect", "wrong", "error")
_STATUS_KEYS = (
    *("status", "disposition", "validation", "verification", "verify", "verified", "check"),
    "correctness",
)
_LAUNCH_KEYS = (
    *("launch", "wgm", "workgroupmapping", "groupm", "groupsizem", "numctas", "maxnreg", "kpack"),
    *("wavespereu", "matrixinstrnonkdim", "splitkmode", "rasterorder", "swizzlesize", "usepdl"),
    *("clusterm", "clustern", "clusterk", "evenk", "tile", "tileshape", "tilesize", "blocksize"),
    *PRECISION_KEYS,
)
_KEYS = {
    Role.SIZE: [name for names in SIZE_KEYS for name in names],
    Role.NAME: NAME_KEYS,
    Role.INDEX: INDEX_KEYS,
    Role.PROBLEM: (*ARGUMENT_OF, *TRANSPOSES_KEYS, *GPU_KEYS, *CU_KEYS, *LABEL_KEYS),
    Role.SETTING: _LAUNCH_KEYS,
    Role.VERDICT: (*_STATUS_KEYS, *PASS_KEYS, *FAIL_KEYS),
    Role.COUNT: COUNT_KEYS,
}
_ROLE_OF = {own: role for role, keys in _KEYS.items() for own in keys}
_PATTERNS = {
    Role.ERROR: r"(max|mean)?(err(or)?ratio|normerr(or)?|rel(ative)?err(or)?|mismatchratio)",
    Role.POOLED: (
        r"ld[a-e]|stride[a-e]|alpha|beta|id|index|seed|pid|host(name)?|date(time)?|.*timestamp.*"
        r"|(run|rep|repeat|repetition|replicate|trial|iter|iteration|round|attempt|sample)"
        r"(id|idx|index|no|nr|num|number)?|(start|end)(ed)?(at|time)[mun]?s?|(created|measured)at"
    ),
    Role.IGNORED: (
        r"|unnamed\d+|indexlevel\d+|bw|bandwidth.*|.*[gt]i?bp?s|bytes|(total)?flops(byte)?"
    ),
}
_WORDS_OF_A_TYPE = {"dtype", "quant", "quantization", "sparsity"}


@lru_cache(maxsize=1024)
def role_of(name: str) -> Role:
    """Return what a column is for, as far as its name tells."""
    if (own := key(name)) in _ROLE_OF:
        return _ROLE_OF[own]
    for role, pattern in _PATTERNS.items():
        if re.fullmatch(pattern, own):
            return role
    if is_shape_parameter(name) or re.fullmatch("(block|tile)(size)?s", own):  # That s is no unit.
        return Role.SETTING
    if is_measurement(name):
        return Role.MEASUREMENT
    is_of_a_type = _WORDS_OF_A_TYPE.intersection(words_of(name)) and not re.search(r"\d", name)
    return Role.PROBLEM if is_of_a_type else Role.UNKNOWN


def column(keys: Sequence[str], names: Sequence[str]) -> int | None:
    """Return the column with the first of `names` that the header has."""
    for name in names:
        if keys.count(name) > 1:
            raise InputError(f"two columns are named {name}")
        if name in keys:
            return keys.index(name)
    return None


def has_sizes(keys: Sequence[str]) -> bool:
    """Return whether a header has the columns m, n and k."""
    m, n, _, k = (any(name in keys for name in names) for names in SIZE_KEYS)
    return m and n and k
