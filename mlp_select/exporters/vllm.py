"""Write the tuned files of vLLM's fused experts kernel from a selector.

What the folder already holds is kept.
"""

import itertools
import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlp_select.data.formats import vllm
from mlp_select.data.formats.vllm import (
    DIMENSIONS,
    DOWN,
    FAMILY,
    PREDICTIONS,
    UNQUANTIZED,
    Entry,
    FileName,
    TunedFile,
)
from mlp_select.data.long_table import without_invalid
from mlp_select.data.packing import unpack_timings
from mlp_select.errors import InputError, first_few, option, quote, within
from mlp_select.files.atomic import write_file
from mlp_select.files.text import PathLike, key
from mlp_select.model.selector import Selector
from mlp_select.problems.constraints import valid_table
from mlp_select.problems.elements import element_type
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Problem
from mlp_select.workloads.model_config import Experts, routed_experts
from mlp_select.workloads.quantization import Scheme

# The token counts at which vLLM's own tuner, benchmark_moe.py, tunes.
TOKEN_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)

# A prediction is a kernel that ran at one of this many nearest measured problems. They are about
# the two adjacent token counts of the three most similar shapes.
_NEIGHBOURS = 6

# What a user's own table may call each dimension, as `key` spells it.
_NAMES = {
    "experts": ("e", "experts", "numexperts", "nexperts", "numlocalexperts"),
    "intermediate": ("n", "intermediate", "intermediatesize", "moeintermediatesize"),
    "tokens": ("m", "tokens", "numtokens", "ntokens", "tokencount", "batch", "batchsize"),
    "device": ("device", "devicename", "gpu"),
    "dtype": ("dtype",),
    "block_shape": ("blockshape",),
}
_ROLE_OF = {name: role for role, names in _NAMES.items() for name in names}
_REQUIRED = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M")
_OPTIONAL = ("SPLIT_K", "num_warps", "num_stages", "num_ctas", "maxnreg")
_ROCM_ONLY = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")
_SPELLING = {name.lower(): name for name in (*_REQUIRED, *_OPTIONAL, *_ROCM_ONLY)}
# vLLM's word for a data type, by our label. A quantised type such as int8_w8a16 is its own word.
_DTYPES = dict.fromkeys(("", "none", "auto", "bf16", "fp16"), UNQUANTIZED)
_DTYPES |= {"fp32": "float32", "fp8": "fp8_w8a8", "fp8>bf16": "fp8_w8a8", "fp8>fp16": "fp8_w8a8"}

Shape = tuple[int, int]  # The number of experts, and one expert's intermediate size on one rank.


class TunedEntry(NamedTuple):
    """The settings for one token count of one file."""

    file: FileName
    tokens: int
    settings: Entry
    is_measured: bool  # They won a timing of this shape and count on this device.


class Wanted(NamedTuple):
    """The files that are asked for: those of one shape and, for a model, of its type."""

    shape: Shape
    dtype: str | None = None
    details: tuple[str, ...] = ()

    def has_type_of(self, file: FileName) -> bool:
        details = tuple(x for x in file.details if x != DOWN)
        return self.dtype is None or (self.dtype, self.details) == (file.dtype, details)

    def takes(self, file: FileName) -> bool:
        return self.shape == (file.experts, file.intermediate) and self.has_type_of(file)


_LEAST_BLOCK = 32  # vLLM splits a block of scales no finer than this.


def _file_of_model(experts: Experts, scheme: Scheme) -> Wanted:
    """Return the file that vLLM looks for, when its Triton kernel runs these experts."""
    shape = (experts.number, experts.intermediate)
    if not scheme.weights:
        return Wanted(shape, UNQUANTIZED)
    if scheme.weights in ("int4", "int8") and not scheme.activations:
        return Wanted(shape, f"{scheme.weights}_w{scheme.weights[-1]}a16")
    if not scheme.is_fp8 or (scheme.weight_scale == "block" and not scheme.block):
        raise InputError(
            f"its experts have {scheme}, for which vLLM reads no tuned file of this kind"
        )
    if not scheme.block:
        return Wanted(shape, "fp8_w8a8")
    # Where a rank's part ends within a block, vLLM takes smaller blocks.
    rows, columns = scheme.block
    if experts.intermediate % rows or (experts.is_split and experts.intermediate % columns):
        rows = columns = math.gcd(rows, columns, experts.intermediate, experts.hidden)
        if rows < _LEAST_BLOCK:
            raise InputError(
                f"vLLM cannot split its blocks of scales over these ranks; lower {option('tp')}"
            )
    return Wanted(shape, "fp8_w8a8", (f"block_shape=[{rows},{columns}]",))


def _dimension_of(selector: Selector) -> dict[str, str]:
    """Return the name of the selector's dimension for each role that it has."""
    roles = {_ROLE_OF.get(key(name), ""): name for name in reversed(selector.space.names)}
    if selector.space.is_gemm or not roles.keys() >= set(DIMENSIONS):
        raise InputError(
            f"vLLM's files are by {', '.join(DIMENSIONS)} (or E, N and M), but this selector picks "
            f"by {selector.space}; train on a folder of vLLM's files, or on timings with those dims"
        )
    return roles


def _settings(kernel: Kernel, problem: Problem) -> Entry:
    """Return a kernel's settings in vLLM's spelling and order. vLLM passes each to the kernel."""
    named = {_SPELLING.get(x.lower(), x): y for x, y in kernel.settings.items() if y is not None}
    if problem.family != FAMILY:  # What came from vLLM's own files suits it.
        if lacking := [name for name in _REQUIRED if name not in named]:
            raise InputError(f"the kernel {quote(kernel.name)} has no {', '.join(lacking)}")
        if unknown := named.keys() - _SPELLING.values():
            raise InputError(
                f"vLLM's kernel has no setting {first_few(map(quote, sorted(unknown)))}"
            )
    return {name: named[name] for name in _SPELLING.values() if name in named} | named


# vLLM names these GPUs from a table of its own. The keys are PyTorch's names, as `key` spells them.
_AMD_NAMES = {
    "instinctmi300xvf": "AMD_Instinct_MI300X",
    "instinctmi300xhfvf": "AMD_Instinct_MI300X_HF",
    "instinctmi325xvf": "AMD_Instinct_MI325X",
    "radeonrx7900xtx": "AMD_Radeon_RX7900XTX",
    "radeonrx9070xt": "AMD_Radeon_RX9070XT",
    "radeonaipror9700": "AMD_Radeon_R9700",
    "radeon890mgraphics": "AMD_Radeon_890M",
    "radeon8060sgraphics": "AMD_Radeon_8060S",
}
_ASK_VLLM = "what vllm.platforms.current_platform.get_device_name() gives"


def _device_name(name: str) -> str:
    """Return a GPU's name as vLLM puts it into a file's name. All H200s share their files."""
    name = re.sub(r"[\s/]+", "_", name.strip())
    if not re.fullmatch(r"[\w().+-]{1,120}", name) or name.startswith("gfx"):
        raise InputError(f"{quote(name)} is no device name; pass {_ASK_VLLM}")
    name = f"AMD_Instinct_{name}" if re.fullmatch(r"MI\d+[A-Z]?(_[HV]F)*", name) else name
    name = _AMD_NAMES.get(key(name).removeprefix("amd"), name)
    return "NVIDIA_H200" if "H200" in name.split("_") else name


def _timed_device(problem: Problem, stated: object) -> str:
    """Return the name of the GPU that was timed, or "" if only its architecture is known."""
    device = problem.device
    is_named = device.architecture and not device.architecture.startswith("gfx")
    name = str(stated or (device.architecture if is_named else device.model))
    return _device_name(name) if name and not name.startswith("gfx") else ""


def _file_name(problem: Problem, values: Mapping[str, Any]) -> FileName:
    """Return the name for one problem, whose values are given by role. The device may be ""."""
    stated = str(values.get("dtype", problem.types))
    dtype = _DTYPES.get(element_type(stated).label, stated)
    if (
        not re.fullmatch(rf"{UNQUANTIZED}|float32|\w*w\d+a\d+\w*", dtype)
        and problem.family != FAMILY
    ):
        raise InputError(f"vLLM has no files for the type {quote(dtype)}; it has such as fp8_w8a8")
    details = [x for x in problem.epilogue.split("+") if problem.family == FAMILY and x != "plain"]
    if len(block := re.findall(r"[1-9]\d*", str(values.get("block_shape", "")))) == 2:
        details.insert(0, f"block_shape=[{block[0]},{block[1]}]")
    device = _timed_device(problem, values.get("device"))
    return FileName(values["experts"], values["intermediate"], device, dtype, tuple(details))


def _named_for(file: FileName, device_name: str | None) -> tuple[FileName, bool]:
    """Return the name for the device that the user asks for, and whether that one was timed."""
    if device_name is None and not file.device:
        raise InputError(
            f"the selector does not know its GPU's name; pass {option('device_names')} with "
            + _ASK_VLLM
        )
    device = file.device if device_name is None else _device_name(device_name)
    is_timed = set(file.device.lower().split("_")) - {""} <= set(device.lower().split("_"))
    named = file._replace(device=device)
    if "/" in str(named) or FileName.parse(str(named)) != named:
        raise InputError(f"{quote(str(named), 200)} is no name that vLLM looks for")
    return named, is_timed


def _position(file: FileName, tokens: int) -> np.ndarray:
    """Return a problem's place among others. The tokens for each expert matter most to a tile."""
    per_expert = max(tokens, 1) / max(file.experts, 1)
    return np.log2([per_expert, max(tokens, 1), max(file.intermediate, 1)]) * [2, 1, 1]


def _predicted(selector: Selector, problem: Mapping[str, object], near: Sequence[Kernel]) -> Kernel:
    """Return the network's favourite among kernels that ran nearby, or else the first of those.

    Most winners in vLLM's files win only once, so the network alone can pick one from far away.
    """
    kernels = {kernel.name: kernel for kernel in near}
    ranked = (kernels[name] for name in selector.ranking(**problem) if name in kernels)
    rows, space = selector.space.rows([problem]), selector.space
    valid = compress(near, valid_table(selector.constraints, space, near, rows)[0])
    if (kernel := next(chain(ranked, valid), None)) is None:
        raise InputError(f"at {space.label(rows[0])}, no kernel that ran nearby is valid")
    return kernel


def vllm_entries(
    selector: Selector, wanted: Sequence[Wanted], device_name: str | None
) -> Iterator[TunedEntry]:
    """Yield the entries of the wanted files, or of every measured one if none is wanted."""
    dimension_of, space = _dimension_of(selector), selector.space
    if (packed := unpack_timings(selector.provenance.packed_timings, space)) is None:
        raise InputError(f"its kernels lack vLLM's settings, such as {', '.join(_REQUIRED)}")
    timings = without_invalid(packed.benchmarks, selector.constraints)
    in_shape = {dimension_of[role] for role in DIMENSIONS}
    # Files that differ only in shape are of one kind. A context holds the further dimensions.
    context_of: dict[FileName, dict[str, Any]] = {}
    # For each kind, the position of every measured problem, and its kernels with the best first.
    ran: dict[FileName, list[tuple[np.ndarray, list[Kernel]]]] = defaultdict(list)
    measured = set()
    for row, speeds in zip(timings.sizes, timings.speed, strict=True):
        problem = dict(zip(space.names, space.decode(row), strict=True))
        values = {role: problem[name] for role, name in dimension_of.items()}
        file, is_timed = _named_for(_file_name(selector.problem, values), device_name)
        kind = file._replace(experts=0, intermediate=0)
        context = {name: value for name, value in problem.items() if name not in in_shape}
        context_of.setdefault(kind, context)
        earlier = context_of.setdefault(file, context)
        if differing := [name for name in context if context[name] != earlier[name]]:
            raise InputError(
                f"{file} cannot hold winners for several values of {quote(differing[0])}, since "
                "vLLM's names do not state it; train on the timings of one value"
            )
        tokens = int(values["tokens"])
        order = np.argsort(-speeds, kind="stable")[: np.count_nonzero(speeds > 0)]
        if kernels := [timings.solutions[column] for column in order]:
            ran[kind].append((_position(file, tokens), kernels))
            measured.add(file)
            settings = _settings(kernels[0], selector.problem)
            if not wanted or any(own.takes(file) for own in wanted):
                yield TunedEntry(file, tokens, settings, is_timed)
    for (kind, known), own, tokens in itertools.product(ran.items(), wanted, TOKEN_COUNTS):
        file = kind._replace(experts=own.shape[0], intermediate=own.shape[1])
        if own.takes(file) and file not in measured:
            distances = np.abs([place for place, _ in known] - _position(file, tokens)).sum(axis=1)
            nearest = np.argsort(distances, kind="stable")[:_NEIGHBOURS]
            asked = zip(DIMENSIONS, (*own.shape, tokens), strict=True)
            problem = context_of[kind] | {dimension_of[role]: value for role, value in asked}
            kernel = _predicted(selector, problem, [x for i in nearest for x in known[i][1]])
            yield TunedEntry(file, tokens, _settings(kernel, selector.problem), False)


log = logging.getLogger(__name__)

Shapes = str | Iterable[str | Sequence[int]]

_SHAPE = re.compile(r"(?:E=)?([1-9]\d{0,8}) *(?:x|, *N=) *([1-9]\d{0,8})", re.IGNORECASE)


class Written(NamedTuple):
    """The files that an export is about, as they now stand in the folder."""

    entries: dict[str, int]  # How many token counts each file has.
    predicted: dict[str, list[int]]  # The counts whose settings are predictions, by file.


def _shapes(shapes: Shapes) -> list[Shape]:
    """Parse shapes such as `8x3584,64x1280` or `E=8,N=3584`, or pairs of numbers."""
    items = [shapes] if isinstance(shapes, str) else shapes
    text = " ".join("x".join(map(str, x)) if isinstance(x, tuple | list) else str(x) for x in items)
    if not _SHAPE.search(text) or _SHAPE.sub("", text).strip(" ,;"):
        raise InputError(
            f"{option('shapes')} takes experts x intermediate size, such as 8x3584,64x1280; "
            f"found {quote(text)}"
        )
    return [(int(experts), int(size)) for experts, size in _SHAPE.findall(text)]


def _files_of_model(workload: PathLike | None, tp: int | None) -> list[Wanted]:
    if workload is None:
        if tp is not None:
            raise InputError(f"{option('tp')} needs a model's config.json as {option('workload')}")
        return []
    if not isinstance(workload, str | Path):
        raise InputError(f"for vLLM, {option('workload')} is the path of a model's config.json")
    path = Path(workload, "config.json") if Path(workload).is_dir() else Path(workload)
    with within(path):
        experts = routed_experts(path, 1 if tp is None else tp)
        return list(dict.fromkeys(_file_of_model(experts, scheme) for scheme in experts.schemes))


def _check_entries(by_file: Mapping[str, Sequence[TunedEntry]], of_model: Sequence[Wanted]) -> None:
    """Refuse to leave out a file that the model needs, or to choose between rival winners."""
    files = [entries[0].file for entries in by_file.values()]
    for own in (own for own in of_model if not any(map(own.takes, files))):
        file = FileName(*own.shape, "...", own.dtype or UNQUANTIZED, own.details)
        kind = " ".join((file.dtype, *file.details))
        raise InputError(
            f"the model's experts are of the type '{kind}', so vLLM looks for {file}. No selector "
            f"here is of that type; train one with {option('problem_type', kind)}"
        )
    for name, entries in by_file.items():
        winners: dict[int, Entry] = {}
        for x in (x for x in entries if x.is_measured):
            if winners.setdefault(x.tokens, x.settings) != x.settings:
                raise InputError(
                    f"the selectors have different winners for {name}, as those of two versions "
                    "of Triton do; export one of them"
                )


def _read(path: Path) -> tuple[TunedFile, set[int]]:
    """Return an existing file, or an empty one, and the token counts that are predictions."""
    with within(path):
        tuned = vllm.read_tuned_file(path) if path.exists() else TunedFile({})
        return tuned, vllm.predicted_counts(path, tuned)


def _merged(
    old: TunedFile, was_predicted: set[int], entries: Sequence[TunedEntry], force: bool
) -> tuple[TunedFile, set[int]]:
    """Return a file with our entries added, and the token counts that are then predictions.

    The user's own entries stay, unless `force` lets a measured one replace them. vLLM takes the
    nearest count, so a prediction beside them would displace them too, and none is added.
    """
    theirs = {tokens: x for tokens, x in old.entries.items() if tokens not in was_predicted}
    measured = {x.tokens: x.settings for x in entries if x.is_measured}
    guessed = {x.tokens: x.settings for x in entries if not (x.is_measured or theirs)}
    known = theirs | measured if force else measured | theirs
    merged = old.entries | guessed | known
    return old._replace(entries=merged), merged.keys() - known.keys()


def _write_predictions(folder: Path, files: Iterable[tuple[str, TunedFile, set[int]]]) -> None:
    lines = (vllm.prediction_line(x, n, own.entries[n]) for x, own, ns in files for n in sorted(ns))
    if content := "".join(dict.fromkeys(lines)).encode():
        write_file(folder / PREDICTIONS, content, force=True)
    else:
        (folder / PREDICTIONS).unlink(missing_ok=True)


def _write(folder: Path, by_file: Mapping[str, Sequence[TunedEntry]], force: bool) -> Written:
    old = {name: _read(folder / name) for name in by_file}
    new = {name: _merged(*old[name], entries, force) for name, entries in by_file.items()}
    listed = filter(
        vllm.is_vllm_file, folder.glob("*.json") if (folder / PREDICTIONS).exists() else ()
    )
    others = {path.name: _read(path) for path in sorted(listed) if path.name not in by_file}
    final = [(name, *state) for name, state in (others | new).items()]
    # Whenever this is interrupted, every prediction in the folder must be listed as one.
    _write_predictions(folder, [*((name, *state) for name, state in old.items()), *final])
    for name, (tuned, _) in new.items():
        if tuned != old[name][0]:
            write_file(folder / name, tuned.encode(), force=True)
    _write_predictions(folder, final)
    entries = (entry for own in by_file.values() for entry in own if entry.is_measured)
    if kept := sum(new[str(x.file)][0].entries[x.tokens] != x.settings for x in entries):
        log.warning(
            "%d entries in the folder differ from the measured winners, and are kept; pass %s to "
            "replace them",
            kept,
            option("force", True),
        )
    return Written(
        {name: len(tuned.entries) for name, (tuned, _) in new.items()},
        {name: sorted(counts) for name, (_, counts) in new.items() if counts},
    )


def export_vllm(
    selectors: Sequence[tuple[str, Selector]],
    folder: Path,
    *,
    force: bool,
    shapes: Shapes | None = None,
    workload: PathLike | None = None,
    tp: int | None = None,
    device_names: Sequence[str] | None = None,
) -> Written:
    """Write the files of `shapes` and of the model in `workload`, or else each measured one."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: exists and is not a folder")
    of_model = _files_of_model(workload, tp)
    # Beside a model, a further shape is of the model's type too.
    listed = itertools.product(
        of_model or [Wanted((0, 0))], _shapes(shapes) if shapes is not None else ()
    )
    wanted = [*(own._replace(shape=shape) for own, shape in listed), *of_model]
    named = [device_names] if isinstance(device_names, str) else device_names or ()
    devices: list[str | None] = [*named] or [None]
    by_file: dict[str, list[TunedEntry]] = defaultdict(list)
    for name, selector in selectors:
        with within(name):
            for device in devices:
                for entry in vllm_entries(selector, wanted, device):
                    by_file[str(entry.file)].append(entry)
    for name, entries in by_file.items():  # Another GPU's selector must not dilute measurements.
        by_file[name] = [entry for entry in entries if entry.is_measured] or entries
    _check_entries(by_file, of_model)
    return _write(folder, by_file, force)
