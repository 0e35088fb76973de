"""`card.yaml`, which holds everything about a selector but its network.

docs/formats.md says what its keys mean. They are checked with `files/checks.py`, since `load` would
take two thirds longer with pydantic.
"""

import base64
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import combinations
from typing import Annotated, Any, NamedTuple

import numpy as np

from mlp_select import limits
from mlp_select.errors import InputError, quote, within
from mlp_select.files.checks import (
    Check,
    anything,
    boolean,
    items,
    number,
    optional,
    real,
    record,
    text,
    values,
    whole,
)
from mlp_select.files.yaml_files import dump_yaml, plain_scalar
from mlp_select.model.metadata import Metadata, check_metadata
from mlp_select.model.network import Box, Network, Ranges
from mlp_select.model.selector import Provenance, Selector, pack_sizes
from mlp_select.problems.alignments import Alignment
from mlp_select.problems.kernel import Kernel, KernelShape, Source, parse_settings
from mlp_select.problems.predicates import ANY_SIZE, Rule
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.problems.sizes import INT32_MAX, Size
from mlp_select.problems.space import GEMM, Dimension, Space
from mlp_select.rocm.mlp_classification import decode_vector, encode_vector

_FLOAT32_MAX = 3e38


class StoredRange(NamedTuple):
    """A box of sizes, and the biases that it adds."""

    low: Size
    high: Size
    linear1: tuple[float, ...]
    res: tuple[float, ...]


class StoredRanges(NamedTuple):
    """The boxes, and the block whose biases they change."""

    block: int
    boxes: tuple[StoredRange, ...]


_limit = whole(0, INT32_MAX)
_count = whole(1, INT32_MAX)
_amount = real(0, INT32_MAX)
_size = items(_count, 4)
_weights = items(real(-_FLOAT32_MAX, _FLOAT32_MAX))

_device = record(
    Device,
    {
        "architecture": text,
        "model": text,
        "cu_count": optional(_limit),
        "names": items(text),
        "revision": text,
    },
)
_problem = record(
    Problem,
    {x.name: boolean if x.type is bool else text for x in fields(Problem) if x.name != "device"},
)
_range = record(
    StoredRange,
    {"low": _size, "high": _size, "linear1": _weights, "res": _weights},
    required=StoredRange._fields,
)
_ranges = record(
    StoredRanges, {"block": _limit, "boxes": items(_range)}, required=StoredRanges._fields
)
_dimensions: Check[tuple[dict[str, Any], ...]] = items(
    record(dict, {"name": text, "categories": items(text)}, required=("name",), closed=True)
)


def _space(value: object, path: str) -> Space:
    stored = _dimensions(value, path)
    with within(path):
        return Space(tuple(Dimension(**dimension) for dimension in stored))


def _setting(value: object, path: str) -> object:
    if not isinstance(value, bool | int | float | str | None):
        raise InputError(f"{path} must be a number, a truth value or text, found {quote(value)}")
    return value


check_solution: Check[dict[str, Any]] = record(
    dict,
    {
        "index": _limit,
        "identity": text,
        "build_index": optional(_limit),
        "launch": text,
        "config": text,  # Format 2 held the settings as text.
        "settings": values(_setting),
        "shape": record(KernelShape, dict.fromkeys(KernelShape._fields, _limit)),
        "source": record(Source, {"version": text, "schedule": text, "device": _device}),
        "low": _size,
        "high": items(_limit, 4),
        "multiple": _size,
        "tile": items(_count, 2),
        "max_tiles": _limit,
        "max_synchronised_tiles": _limit,
        "max_outputs": _limit,
        "intensity": items(_amount, 2),
        "element_bytes": items(_amount, 3),
    },
    required=("index",),
    closed=True,  # A size condition that was passed over could let a kernel fail.
)


_ALIGNMENT_KEYS: dict[str, Check[Any]] = {"kernel": text, "dimension": text, "multiple": _count}
_alignment = record(Alignment, _ALIGNMENT_KEYS, required=Alignment._fields, closed=True)


@dataclass(frozen=True, kw_only=True)
class Card:
    """The content of a card. Each key is annotated with its check."""

    files: Annotated[tuple[str, ...], items(text)]
    kernels: Annotated[tuple[str, ...], items(text)]
    solutions: Annotated[tuple[dict[str, Any], ...], items(check_solution)]
    library_sha256: Annotated[str, text] = ""
    weights_sha256: Annotated[str, text] = ""
    space: Annotated[Space, _space] = GEMM
    constraints: Annotated[tuple[str, ...], items(text)] = ()
    alignments: Annotated[tuple[Alignment, ...], items(_alignment)] = ()
    problem: Annotated[Problem, _problem] = field(default_factory=Problem)
    device: Annotated[Device, _device] = field(default_factory=Device)
    config: Annotated[Mapping[str, object], values(anything)] = field(default_factory=dict)
    loss: Annotated[str, text] = ""
    encoder_blocks: Annotated[int | None, optional(_limit)] = None
    masked: Annotated[tuple[str, ...], items(text)] = ()
    scores: Annotated[Mapping[str, object], values(anything)] = field(default_factory=dict)
    overrides: Annotated[Mapping[str, object], values(anything)] = field(default_factory=dict)
    metadata: Annotated[Metadata, check_metadata] = field(default_factory=Metadata)
    ranges: Annotated[StoredRanges | None, optional(_ranges)] = None
    training_curve: Annotated[tuple[float, ...], items(number)] = ()
    # A text with a line for each problem parses faster than a list of lists.
    measured_sizes: Annotated[str, text] = ""
    failed_sizes: Annotated[str, text] = ""
    timings: Annotated[str, text] = ""

    @property
    def table(self) -> tuple[int, ...]:
        """The solution index of each logit."""
        return tuple(solution["index"] for solution in self.solutions)


check_card = record(
    Card,
    {key: annotation.__metadata__[0] for key, annotation in Card.__annotations__.items()},
    required=("files", "kernels", "solutions"),
)


FORMAT_VERSION = 4
_MOST_BOXES = 1024  # Every pair of boxes is checked for overlap, so their number is limited.


def _known(fields: dict[str, Any]) -> dict[str, Any]:
    """Leave out the fields that are empty."""
    return {name: x for name, x in fields.items() if x not in (None, "", (), b"", {})}


def _encode_solution(index: int, kernel: Kernel) -> dict[str, Any]:
    """Return a kernel's entry in `solutions`, with only the size conditions that restrict it."""
    source = asdict(kernel.source)
    described = {
        "index": index,
        "identity": kernel.identity,
        "build_index": kernel.index,
        "launch": kernel.launch,
        "settings": dict(kernel.settings),
        "shape": _known(kernel.shape._asdict()),
        "source": _known(source | {"device": _known(source["device"])}),
    }
    rule = {name: x for name, x in kernel.rule._asdict().items() if x != getattr(ANY_SIZE, name)}
    checked = check_solution(_known(described) | rule, quote(kernel.name))
    return _known(described) | {name: checked[name] for name in rule}


def _encode_ranges(ranges: Ranges) -> dict[str, Any]:
    boxes = [
        {**box._asdict(), "linear1": encode_vector(linear1), "res": encode_vector(res)}
        for box, linear1, res in zip(ranges.boxes, ranges.linear1, ranges.res, strict=True)
    ]
    return {"block": ranges.block, "boxes": boxes}


def _encode_sizes(sizes: np.ndarray) -> str:
    return "".join(" ".join(map(str, row)) + "\n" for row in sizes.tolist())


def _encode_space(space: Space) -> dict[str, Any]:
    return {} if space.is_gemm else {"space": [_known(asdict(x)) for x in space.dimensions]}


def encode_card(selector: Selector, sha256: str, files: list[str]) -> bytes:
    """Return a card. `sha256` is the hash of the file that holds the network."""
    provenance = selector.provenance
    optional = {
        "constraints": selector.constraints,
        "alignments": [x._asdict() for x in selector.alignments],
        "loss": provenance.loss,
        "encoder_blocks": provenance.encoder_blocks,
        "masked": provenance.masked,
        "overrides": dict(provenance.overrides),
        "ranges": selector.ranges and _encode_ranges(selector.ranges),
        "failed_sizes": _encode_sizes(provenance.failed_sizes),
        "timings": base64.encodebytes(provenance.packed_timings).decode(),
    }
    return dump_yaml(
        {
            "format_version": FORMAT_VERSION,
            "library_sha256" if selector.space.is_gemm else "weights_sha256": sha256,
            "files": files,
            **_encode_space(selector.space),
            "problem": _known(asdict(selector.problem) | {"device": None}),
            "device": _known(asdict(selector.device)),
            "kernels": selector.kernels,
            "config": dict(provenance.config),
            "scores": dict(provenance.scores),
            "metadata": selector.metadata.to_dict(),
            "solutions": list(map(_encode_solution, selector.table, selector.solutions)),
            "training_curve": provenance.curve,
            "measured_sizes": _encode_sizes(provenance.sizes),
            **_known(optional),
        }
    )


def _from_version_1(document: dict[str, Any]) -> dict[str, Any]:
    """Move the GPU out of `problem`, where format 1 held it. Every later key has a default."""
    problem = document.get("problem")
    if not isinstance(problem, dict):
        return document
    cu_count = str(problem.get("cu_count") or "")
    device = {
        "architecture": problem.get("gpu", ""),
        "model": problem.get("model", ""),
        "cu_count": plain_scalar(cu_count),
    }
    return {**document, "problem": {**problem, "coarse": True}, "device": device}


def decode_card(document: Any) -> Card:
    """Check a parsed card of any format version."""
    version = document.get("format_version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"format_version must be a whole number, found {quote(version)}")
    if version > FORMAT_VERSION:
        raise InputError(f"format_version {version} is from a later release; upgrade mlp-select")
    card = check_card(_from_version_1(document) if version == 1 else document, "")
    if len(card.kernels) != len(card.solutions):
        raise InputError(
            f"kernels has {len(card.kernels)} entries, solutions {len(card.solutions)}"
        )
    if len(set(card.table)) < len(card.table):
        raise InputError("solutions lists an index twice")
    if card.ranges and not card.space.is_gemm:
        raise InputError("ranges is only for a selector of GEMM sizes")
    return card


def _decode_sizes(text: str, space: Space, key: str) -> bytes:
    try:
        rows = np.array(text.split(), np.int64).reshape(-1, len(space.dimensions))
        return pack_sizes(space.checked(rows))
    except (ValueError, OverflowError):
        raise InputError(f"{key} must be lines of {space}") from None


def _decode_timings(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError:
        raise InputError("timings must be base64") from None


def _decode_kernel(name: str, stored: dict[str, Any]) -> Kernel:
    return Kernel(
        name,
        identity=stored.get("identity", ""),
        rule=Rule(**{field: stored[field] for field in Rule._fields if field in stored}),
        source=stored.get("source", Source()),
        shape=stored.get("shape", KernelShape()),
        index=stored.get("build_index"),
        launch=stored.get("launch", ""),
        # A card of format 2 has the settings as text.
        settings=stored.get("settings", {}) | parse_settings(stored.get("config", "")),
    )


def _decode_ranges(stored: StoredRanges, network: Network) -> Ranges:
    limits.check(len(stored.boxes), _MOST_BOXES, "boxes in ranges")
    widths = {(len(x.linear1), len(x.res)) for x in stored.boxes}
    if stored.block >= len(network.blocks) or widths != {network.widths[stored.block]}:
        raise InputError(f"ranges does not fit block {stored.block} of the library's network")
    boxes = tuple(Box(x.low, x.high) for x in stored.boxes)
    if any(first.intersection(second) for first, second in combinations(boxes, 2)):
        raise InputError("ranges has boxes that overlap")
    linear1 = np.stack([decode_vector(x.linear1) for x in stored.boxes])
    res = np.stack([decode_vector(x.res) for x in stored.boxes])
    return Ranges(linear1, res, boxes, stored.block)


def selector_of(card: Card, network: Network) -> Selector:
    """Return the selector that a card and its network make up."""
    provenance = Provenance(
        config=card.config,
        scores=card.scores,
        curve=card.training_curve,
        packed_sizes=_decode_sizes(card.measured_sizes, card.space, "measured_sizes"),
        packed_failed_sizes=_decode_sizes(card.failed_sizes, card.space, "failed_sizes"),
        packed_timings=_decode_timings(card.timings),
        loss=card.loss,
        encoder_blocks=card.encoder_blocks,
        masked=card.masked,
        overrides=card.overrides,
    )
    return Selector(
        network,
        tuple(map(_decode_kernel, card.kernels, card.solutions)),
        card.table,
        replace(card.problem, device=card.device),
        card.metadata,
        provenance,
        _decode_ranges(card.ranges, network) if card.ranges else None,
        card.space,
        card.constraints,
        card.alignments,
    )
