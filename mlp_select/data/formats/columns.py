"""What each column of a table is for, and the problem type that a row's cells state.

A column's name suggests its `Role`, and `roles.py` tests that against the cells. A `Tool` first
translates the table of another program into the names that docs/inputs.md lists. This module
imports neither pandas nor pyarrow, since `select` uses it.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from mlp_select.data.formats.csv_text import is_blank, is_tensile_header
from mlp_select.data.formats.units import is_main_measurement, is_measurement, words_of
from mlp_select.data.rivals import PRECISION_KEYS
from mlp_select.data.sources import ReadOptions, names_in, names_option
from mlp_select.errors import InputError, first_few, option, quote
from mlp_select.files.text import key, whole
from mlp_select.problems import epilogue
from mlp_select.problems.elements import element_type, is_known, labels_in, type_label
from mlp_select.problems.kernel import is_shape_parameter
from mlp_select.problems.problem_type import Device, Problem, plain_architecture
from mlp_select.rocm.call import COUNT_KEYS, call_problem, labelled_problem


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


KERNEL_ROLES = (Role.NAME, Role.INDEX, Role.SETTING)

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


def needed_fields(
    header: Sequence[str], dims: Sequence[str] = (), times: Sequence[str] = ()
) -> tuple[int, int]:
    """Count the fields up to the problem and the kernel, and up to the measurement too."""
    keys = list(map(key, header))
    m, n, _, k = SIZE_KEYS
    name = next((name for name in NAME_KEYS if name in keys), None)
    wanted = {name, *(map(key, dims) if dims else (*m, *n, *k, "sizei", "sizej", "sizel"))}
    named = 1 + max((i for i, own in enumerate(keys) if own in wanted), default=0)
    is_time = (lambda x: key(x) in map(key, times)) if times else is_main_measurement
    return named, max(named, *(1 + i for i, name in enumerate(header) if is_time(name)), 0)


_LISTED_COLUMNS = 40  # A message lists no more columns than this.


@dataclass(frozen=True)
class Layout:
    """The role of each column, and the columns of the problem's dimensions in their order."""

    roles: tuple[Role, ...]
    size: tuple[int | None, ...]  # A GEMM's batch may have no column.
    dims: tuple[str, ...] = ()  # These are the names of the dimensions, unless they are a GEMM's.
    stated: frozenset[int] = frozenset()  # The user says that these columns tell kernels apart.

    def of(self, *roles: Role) -> list[int]:
        """Return the columns that have one of these roles."""
        return [i for i, role in enumerate(self.roles) if role in roles]

    def with_role(self, columns: Sequence[int], role: Role) -> "Layout":
        """Return the layout in which these columns have another role."""
        own = set(columns)
        return replace(self, roles=tuple(role if i in own else x for i, x in enumerate(self.roles)))

    def with_times(self, columns: Sequence[int]) -> "Layout":
        """Return the layout in which these columns, and no others, are the measurements."""
        others = self.with_role(self.of(Role.MEASUREMENT), Role.IGNORED)
        return others.with_role(columns, Role.MEASUREMENT)


def named_column(header: Sequence[str], name: str) -> int:
    """Return the column that a user names, exactly or else in any letter case and punctuation."""
    found = column(header, [name]) if name in header else column([*map(key, header)], [key(name)])
    if found is None:
        listed = first_few(map(quote, header), _LISTED_COLUMNS)
        raise InputError(f"no column {quote(name)} among {listed}")
    return found


def _flagged_columns(header: Sequence[str], flag: str, names: Sequence[str]) -> list[int]:
    try:
        columns = [named_column(header, name) for name in names]
    except InputError as error:
        raise InputError(f"{option(flag)}: {error}") from None
    if flag != "kernel_columns" and len(set(columns)) < len(columns):
        raise InputError(f"{option(flag)}: a column is named twice")
    return columns


def _no_sizes(header: Sequence[str]) -> InputError:
    """Return the error for a table without m, n and k, with the `dims` that it seems to have."""
    message = f"expected the columns m, n and k, found {first_few(map(quote, header), 20)}"
    if not any(map(is_measurement, header)):
        return InputError(message)
    roles = (Role.SIZE, Role.PROBLEM, Role.UNKNOWN)
    likely = [
        name for name in header if role_of(name) in roles and key(name) not in ("gpu", "arch")
    ]
    return InputError(
        f"{message}. If these are timings of other kernels than GEMMs, name the columns that "
        f"describe the problem, as in {names_option('dims', likely or ['length', 'dtype'])}. The "
        "other columns then identify the kernel"
    )


def layout_of(
    header: Sequence[str], options: ReadOptions, holds_types: Callable[[int], bool]
) -> Layout:
    """Find the roles by name. A column that holds nothing but data types is part of the problem."""
    keys, roles = list(map(key, header)), list(map(role_of, header))
    size: Sequence[int | None]
    if dims := options.dimensions:
        size = _flagged_columns(header, "dims", dims)
    elif has_sizes(keys):
        size = [column(keys, names) for names in SIZE_KEYS]
    else:
        raise _no_sizes(header)
    for name in NAME_KEYS:
        column(keys, [name])  # This refuses two columns of that name.
    has_time = any(is_main_measurement(x) for i, x in enumerate(header) if i not in size)
    for i, role in enumerate(roles):
        if i in size:
            roles[i] = Role.SIZE
        elif options.pools(header[i]):
            roles[i] = Role.IGNORED
        elif role is Role.SIZE:
            roles[i] = Role.UNKNOWN
        elif role is Role.MEASUREMENT and has_time and keys[i].endswith("rate"):
            roles[i] = role if is_main_measurement(header[i]) else Role.UNKNOWN  # A dilation rate.
        elif role is Role.UNKNOWN and holds_types(i):
            roles[i] = Role.PROBLEM
    kernels = _flagged_columns(header, "kernel_columns", names_in(options.kernel_columns))
    times = _flagged_columns(header, "time_column", options.time_columns(header))
    for flag, columns in (("kernel_columns", kernels), ("time_column", times)):
        if taken := [header[i] for i in columns if roles[i] is Role.SIZE]:
            raise InputError(f"{option(flag)}: {quote(taken[0])} is part of the size")
    if both := [header[i] for i in times if i in kernels or options.pools(header[i])]:
        raise InputError(f"{option('time_column')}: {quote(both[0])} is given another role too")
    for i in (i for i in kernels if roles[i] not in (Role.NAME, Role.INDEX)):
        roles[i] = Role.SETTING
    layout = Layout(tuple(roles), tuple(size), dims, frozenset(kernels))
    return layout.with_times(times) if times else layout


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


class Tool(NamedTuple):
    """The translation of one tool's table. Columns are given by their `key`."""

    name: str = ""
    renamed: Mapping[str, str] = {}
    dropped: Collection[str] = ()
    rewritten: Collection[str] = ()  # `rewrite` makes new cells of those in these columns.
    rewrite: Callable[[dict[str, str]], dict[str, str]] = dict
    is_swapped: bool = False  # Its M and N are exchanged.
    naming: Collection[str] = ()  # These rewritten columns are about the kernel, not the problem.

    def kept(self, header: Sequence[str]) -> dict[int, str]:
        """Return the new name of each column that is neither dropped nor rewritten."""
        keys, gone = list(map(key, header)), {*self.dropped, *self.rewritten}
        return {i: self.renamed.get(x, header[i]) for i, x in enumerate(keys) if x not in gone}

    def read_by_rewrite(self, header: Sequence[str]) -> dict[int, str]:
        """Return the key of each column that `rewrite` takes."""
        return {i: key(name) for i, name in enumerate(header) if key(name) in self.rewritten}


_CUTLASS_TRANSPOSES = {"column": "N", "col": "N", "n": "N", "row": "T", "t": "T", "": ""}
_CLUSTER_KEYS = ("clusterm", "clustern", "clusterk")
# In `_128x256x64_2x1x1_` the cluster follows the tile. 0x0x1 leaves it to the launch.
_FIXED_CLUSTER = re.compile(r"_\d+x\d+x\d+_([1-9]\d?)x([1-9]\d?)x([1-9]\d?)(?!\d)")


def _cutlass_cells(cells: dict[str, str]) -> dict[str, str]:
    """Translate a row of CUTLASS's profiler. An operand is like `f16:column`."""
    new, words = {"kernel": cells["operation"]}, []
    # The profiler may report 1, 1, 1 for a kernel whose cluster is compiled in.
    fixed = _FIXED_CLUSTER.search(cells["operation"])
    for position, name in enumerate(_CLUSTER_KEYS, start=1):
        if fixed or name in cells:
            new[f"cluster_{name[-1]}"] = fixed[position] if fixed else cells[name]
    for operand in "abcd":
        text = cells.get(operand) or (cells.get("c", "") if operand == "d" else "")  # Old: no D.
        element, _, layout = text.lower().partition(":")
        if not element and layout:
            raise InputError(f"{operand.upper()} must be like f16:column, found {quote(text)}")
        new["out_type" if operand == "d" else f"{operand}_type"] = element.replace("void", "")
        if operand in "ab" and layout in _CUTLASS_TRANSPOSES:
            new[f"trans_{operand}"] = _CUTLASS_TRANSPOSES[layout]
        elif operand != "c" and _CUTLASS_TRANSPOSES.get(layout, "T") not in ("N", ""):
            words.append(f"layout-{operand}={layout}")
    kinds = (cells.get(x, "").lower() for x in ("gemmkind", "operationkind"))
    words += [f"kind={kind}" for kind in kinds if kind not in ("", "gemm", "universal")]
    return new | {"epilogue": "+".join(words) or "plain"}


_CUTLASS = Tool(
    "CUTLASS profiler",
    renamed={"runtime": "time_ms"},
    # These are the row's number, what the kernel's name fixes, and a rate that counts the epilogue.
    dropped=(
        *("problem", "opclass", "mincc", "maxcc", "gflops"),
        *(f"{part}{dimension}" for part in ("warps", "inst") for dimension in "mnk"),
    ),
    rewritten=(*"abcd", "gemmkind", "operationkind", "operation", *_CLUSTER_KEYS),
    rewrite=_cutlass_cells,
    naming=("operation", *_CLUSTER_KEYS),
)
_AITER_TIMES = {"us": "us", "soltimes": "us", "soltimems": "ms"}


def _aiter_cells(cells: dict[str, str]) -> dict[str, str]:
    """Translate a row of aiter's bf16 tables. The weight, N by K, is hipBLASLt's A."""
    scaled, shuffled = cells.get("scaleab", ""), cells.get("bpreshuffle", "")
    call = {"transposes": "TN", "scaleA": scaled, "scaleB": scaled, "swizzle_a": shuffled}
    if "solidx" not in cells:
        return call
    library, index = cells.get("libtype", "hipblaslt"), cells["solidx"]
    name = "" if is_blank(cells.get("kernelname", "")) else cells["kernelname"]
    if library.lower() == "hipblaslt":  # Several solutions share a `kernelName`, if it is given.
        return call | {"kernel": name, "solution_index": index}
    if library.lower() not in ("asm", "flydsl") or not name:  # Their index is only a counter.
        name = f"{name or library} {index.removesuffix('.0')}".strip()
    return call | {"kernel": name, "libtype": library}


def tool_of(header: Sequence[str]) -> Tool:
    """Recognise the tool that wrote a table. A plain table needs no translation.

    aiter's bf16 tables name hipBLASLt's solutions, so they become what hipBLASLt sees. Its other
    tables keep their sizes, since their untuned lists cannot be told from any other `M,N,K`.
    """
    keys = list(map(key, header))
    if is_tensile_header(keys):
        sizes = zip(tensile_size_columns(keys), ("m", "n", "batch", "k"), strict=True)
        renamed = {keys[i]: name for i, name in sizes if i is not None}
        metadata = {key(name) for name in header if is_tensile_metadata(name)}
        return Tool("Tensile", renamed, metadata - set(renamed))
    if {"operation", "runtime"} <= set(keys) and {"disposition", "operationkind"} & set(keys):
        return _CUTLASS
    # aiter's `tflops` has two decimals, which small sizes do not reach.
    aiter = Tool("aiter", _AITER_TIMES, ["tflops"] if _AITER_TIMES.keys() & keys else [])
    if "solidx" in keys or {"outdtype", "scaleab"} <= set(keys):
        kernel = ("libtype", "solidx", "kernelname") if "solidx" in keys else ()
        return aiter._replace(
            renamed=_AITER_TIMES | {"m": "n", "n": "m"},
            rewritten=("scaleab", "bpreshuffle", *kernel),
            rewrite=_aiter_cells,
            is_swapped=True,
            naming=kernel,
        )
    return aiter if {"kernelid", "splitk", "us"} <= set(keys) else Tool()


_METADATA = re.compile(
    r"|gflops|gflopspercu|size[i-z]|ld[abcd]|totalflops|tilespercu|totalgranularity|unnamed\d+"
    r"|winner(gflops|gflopspercu|timeus|idx|name|freq|power|temperature)"
)


def is_tensile_metadata(name: str) -> bool:
    """Return whether a column describes the row, in any of the layouts that Tensile has had."""
    return bool(_METADATA.fullmatch(key(name) or name))


def tensile_size_columns(keys: Sequence[str]) -> list[int | None]:
    """Return the columns of (M, N, batch, K). With three sizes, the problem has no batch."""
    indices = sorted(x for x in keys if re.fullmatch("size[i-z]", x))
    if indices not in (["sizei", "sizej", "sizek"], ["sizei", "sizej", "sizek", "sizel"]):
        raise InputError(
            f"a GEMM has the columns SizeI to SizeK or SizeL, found {len(indices)} sizes"
        )
    m, n, *batch, k = map(keys.index, indices)
    return [m, n, batch[0] if batch else None, k]
