"""The keys of `card.yaml`, and what each may hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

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
from mlp_select.gemm.device import Device
from mlp_select.gemm.kernels import Source
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.shape import KernelShape
from mlp_select.gemm.sizes import INT32_MAX, Size

_FLOAT32_MAX = 3e38


class StoredRange(NamedTuple):
    low: Size
    high: Size
    linear1: tuple[float, ...]
    res: tuple[float, ...]


class StoredRanges(NamedTuple):
    block: int
    boxes: tuple[StoredRange, ...]


@dataclass(frozen=True)
class Card:
    library_sha256: str
    files: tuple[str, ...]  # the ones that we wrote, and so may replace
    kernels: tuple[str, ...]
    solutions: tuple[dict[str, Any], ...]  # as `check_solution` gives them
    problem: Problem = field(default_factory=Problem)
    device: Device = field(default_factory=Device)
    config: Mapping[str, object] = field(default_factory=dict)
    loss: str = ""
    encoder_blocks: int | None = None
    masked: tuple[str, ...] = ()
    scores: Mapping[str, object] = field(default_factory=dict)
    metadata: object = field(default_factory=dict)
    ranges: StoredRanges | None = None
    training_curve: tuple[float, ...] = ()
    measured_sizes: str = ""  # "M N batch K" lines: one scalar parses faster than many
    failed_sizes: str = ""
    timings: str = ""  # base64

    @property
    def table(self) -> tuple[int, ...]:
        return tuple(solution["index"] for solution in self.solutions)


_limit, _count, _amount = whole(0, INT32_MAX), whole(1, INT32_MAX), real(0, INT32_MAX)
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

check_solution: Check[dict[str, Any]] = record(
    dict,
    {
        "index": _limit,
        "identity": text,
        "build_index": optional(_limit),
        "launch": text,
        "config": text,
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
    closed=True,  # a size condition that we passed over would let a kernel fail
)
check_card = record(
    Card,
    {
        "library_sha256": text,
        "files": items(text),
        "problem": _problem,
        "device": _device,
        "kernels": items(text),
        "config": values(anything),
        "loss": text,
        "encoder_blocks": optional(_limit),
        "masked": items(text),
        "scores": values(anything),
        "metadata": anything,
        "solutions": items(check_solution),
        "ranges": optional(_ranges),
        "training_curve": items(number),
        "measured_sizes": text,
        "failed_sizes": text,
        "timings": text,
    },
    required=("library_sha256", "files", "kernels", "solutions"),
)
