"""`card.yaml`: everything about a selector that Tensile's library node has no place for."""

import base64
from dataclasses import asdict, replace
from itertools import combinations
from typing import Annotated, Any

import numpy as np
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, StrictInt, StrictStr

from mlp_select.errors import InputError, quote
from mlp_select.files.schema import validate
from mlp_select.files.yaml_writer import dump_yaml
from mlp_select.gemm.device import Device
from mlp_select.gemm.kernels import Kernel, Source
from mlp_select.gemm.predicates import ANY_SIZE, Rule
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.shape import KernelShape
from mlp_select.gemm.sizes import INT32_MAX, as_sizes
from mlp_select.inference.metadata import Metadata
from mlp_select.inference.provenance import Provenance, pack_sizes
from mlp_select.inference.selector import Selector
from mlp_select.network.ranges import Box, Ranges
from mlp_select.network.weights import Network
from mlp_select.tensile.layout import decode_vector, encode_vector

FORMAT_VERSION = 2

_Limit = Annotated[StrictInt, Field(ge=0, le=INT32_MAX)]
_Count = Annotated[StrictInt, Field(ge=1, le=INT32_MAX)]
_Real = Annotated[float, Field(ge=0, le=INT32_MAX)]
_Size = tuple[_Count, _Count, _Count, _Count]
_Weight = Annotated[float, Field(ge=-3e38, le=3e38)]


class _Solution(BaseModel):
    """A solution's index in the table, its `Kernel`, and the fields of its `Rule` that restrict."""

    model_config = ConfigDict(extra="forbid")

    index: _Limit
    identity: StrictStr = ""
    build_index: _Limit | None = None
    launch: StrictStr = ""
    shape: dict[str, _Limit] = {}
    source: Source = Source()
    low: tuple[_Count, _Count, _Count, _Count] = ANY_SIZE.low
    high: tuple[_Limit, _Limit, _Limit, _Limit] = ANY_SIZE.high
    multiple: tuple[_Count, _Count, _Count, _Count] = ANY_SIZE.multiple
    tile: tuple[_Count, _Count] = ANY_SIZE.tile
    max_tiles: _Limit = 0
    max_synchronised_tiles: _Limit = 0
    max_outputs: _Limit = 0
    intensity: tuple[_Real, _Real] = ANY_SIZE.intensity
    element_bytes: tuple[_Real, _Real, _Real] = ANY_SIZE.element_bytes


class _Range(BaseModel):
    low: _Size
    high: _Size
    linear1: list[_Weight]
    res: list[_Weight]


class _Ranges(BaseModel):
    block: _Limit
    boxes: Annotated[list[_Range], Field(min_length=1, max_length=1024)]


class Card(BaseModel):
    format_version: int
    library_sha256: StrictStr
    files: list[StrictStr]  # the ones that we wrote, and so may replace
    problem: Problem = Problem()
    device: Device = Device()
    kernels: list[StrictStr]
    config: dict[str, Any] = {}
    loss: StrictStr = ""
    encoder_blocks: _Limit | None = None
    masked: list[StrictStr] = []
    scores: dict[str, Any] = {}
    metadata: Any = {}
    solutions: list[_Solution]
    ranges: _Ranges | None = None
    training_curve: list[float] = []
    measured_sizes: StrictStr = ""  # "M N batch K" lines: one scalar parses faster than many
    failed_sizes: StrictStr = ""
    timings: Base64Bytes = b""


def _known(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, "", (), b"")}


def _encode_solution(index: int, kernel: Kernel) -> dict[str, Any]:
    solution = _Solution(
        index=index,
        identity=kernel.identity,
        build_index=kernel.index,
        launch=kernel.launch,
        shape=_known(kernel.shape._asdict()),
        source=kernel.source,
        **kernel.rule._asdict(),
    )
    return solution.model_dump(exclude_defaults=True)


def _encode_ranges(ranges: Ranges) -> dict[str, Any]:
    boxes = [
        {**box._asdict(), "linear1": encode_vector(linear1), "res": encode_vector(res)}
        for box, linear1, res in zip(ranges.boxes, ranges.linear1, ranges.res, strict=True)
    ]
    return {"block": ranges.block, "boxes": boxes}


def _encode_sizes(sizes: np.ndarray) -> str:
    return "".join(f"{m} {n} {batch} {k}\n" for m, n, batch, k in sizes.tolist())


def encode_card(selector: Selector, library_sha256: str, files: list[str]) -> bytes:
    provenance = selector.provenance
    optional = {
        "loss": provenance.loss,
        "encoder_blocks": provenance.encoder_blocks,
        "masked": provenance.masked,
        "ranges": selector.ranges and _encode_ranges(selector.ranges),
        "failed_sizes": _encode_sizes(provenance.failed_sizes),
        "timings": base64.encodebytes(provenance.packed_timings).decode(),
    }
    return dump_yaml(
        {
            "format_version": FORMAT_VERSION,
            "library_sha256": library_sha256,
            "files": files,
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
    """The GPU was three fields of text in `problem`. Every other new key has a default."""
    problem = document.get("problem")
    if not isinstance(problem, dict):
        return document
    device = {
        "architecture": problem.get("gpu", ""),
        "model": problem.get("model", ""),
        "cu_count": problem.get("cu_count") or None,
    }
    return {**document, "device": device}


def decode_card(document: Any) -> Card:
    version = document.get("format_version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"format_version must be a whole number, found {quote(version)}")
    if version > FORMAT_VERSION:
        raise InputError(f"format_version {version} is from a later release; upgrade mlp-select")
    card = validate(Card, _from_version_1(document) if version == 1 else document)
    if len(card.kernels) != len(card.solutions):
        raise InputError(
            f"kernels has {len(card.kernels)} entries, solutions {len(card.solutions)}"
        )
    return card


def _decode_sizes(text: str, key: str) -> bytes:
    try:
        return pack_sizes(as_sizes(np.array(text.split(), np.int64).reshape(-1, 4)))
    except (ValueError, OverflowError):
        raise InputError(f"{key} must be lines of M, N, batch and K") from None


def _decode_kernel(name: str, stored: _Solution) -> Kernel:
    return Kernel(
        name,
        stored.identity,
        Rule(*(getattr(stored, field) for field in Rule._fields)),
        source=stored.source,
        shape=KernelShape(*map(stored.shape.get, KernelShape._fields)),
        index=stored.build_index,
        launch=stored.launch,
    )


def _decode_ranges(stored: _Ranges, network: Network) -> Ranges:
    widths = {(len(x.linear1), len(x.res)) for x in stored.boxes}
    if stored.block >= len(network.blocks) or widths != {network.widths[stored.block]}:
        raise InputError(f"ranges does not fit block {stored.block} of the library's network")
    boxes = tuple(Box(x.low, x.high) for x in stored.boxes)
    if any(first.intersection(second) for first, second in combinations(boxes, 2)):
        raise InputError("ranges has boxes that overlap")
    linear1 = np.stack([decode_vector(x.linear1) for x in stored.boxes])
    res = np.stack([decode_vector(x.res) for x in stored.boxes])
    return Ranges(linear1, res, boxes, stored.block)


def with_card(selector: Selector, card: Card) -> Selector:
    """A selector that was read from a library node alone, with what its card adds."""
    if selector.table != tuple(solution.index for solution in card.solutions):
        raise InputError("solutions does not list the indices of the library's table")
    provenance = Provenance(
        card.config,
        card.scores,
        tuple(card.training_curve),
        _decode_sizes(card.measured_sizes, "measured_sizes"),
        _decode_sizes(card.failed_sizes, "failed_sizes"),
        card.timings,
        card.loss,
        card.encoder_blocks,
        tuple(card.masked),
    )
    return selector.replace(
        solutions=tuple(map(_decode_kernel, card.kernels, card.solutions)),
        problem=replace(card.problem, device=card.device),
        metadata=Metadata.from_dict(card.metadata),
        provenance=provenance,
        ranges=card.ranges and _decode_ranges(card.ranges, selector.network),
    )
