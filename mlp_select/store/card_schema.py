"""The keys of `card.yaml`, and what each may hold. docs/formats.md says what they mean.

The checks are those of `files/checks.py`. With pydantic, `load` would take two thirds longer.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, NamedTuple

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
from mlp_select.gemm.device import Device
from mlp_select.gemm.kernels import Source
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.shape import KernelShape
from mlp_select.gemm.sizes import INT32_MAX, Size
from mlp_select.inference.metadata import Metadata, check_metadata
from mlp_select.space.dimension import Dimension
from mlp_select.space.space import GEMM, Space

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


@dataclass(frozen=True, kw_only=True)
class Card:
    """The content of a card. Each key is annotated with its check."""

    files: Annotated[tuple[str, ...], items(text)]
    kernels: Annotated[tuple[str, ...], items(text)]
    solutions: Annotated[tuple[dict[str, Any], ...], items(check_solution)]
    library_sha256: Annotated[str, text] = ""
    weights_sha256: Annotated[str, text] = ""
    space: Annotated[Space, _space] = GEMM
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
