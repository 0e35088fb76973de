"""`card.yaml`: everything about a selector that Tensile's library node has no place for."""

from dataclasses import asdict, replace
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr

from mlp_select.errors import InputError, quote
from mlp_select.files.schema import validate
from mlp_select.files.yaml_writer import dump_yaml
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.predicates import ANY_SIZE, Rule
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.sizes import INT32_MAX, as_sizes
from mlp_select.inference.metadata import Metadata
from mlp_select.inference.provenance import Provenance, pack_sizes
from mlp_select.inference.selector import Selector

FORMAT_VERSION = 1

_Limit = Annotated[StrictInt, Field(ge=0, le=INT32_MAX)]
_Count = Annotated[StrictInt, Field(ge=1, le=INT32_MAX)]
_Real = Annotated[float, Field(ge=0, le=INT32_MAX)]


class _Solution(BaseModel):
    """A solution's index and identity, and the fields of its `Rule` that restrict anything."""

    model_config = ConfigDict(extra="forbid")

    index: _Limit
    identity: StrictStr = ""
    low: tuple[_Count, _Count, _Count, _Count] = ANY_SIZE.low
    high: tuple[_Limit, _Limit, _Limit, _Limit] = ANY_SIZE.high
    multiple: tuple[_Count, _Count, _Count, _Count] = ANY_SIZE.multiple
    tile: tuple[_Count, _Count] = ANY_SIZE.tile
    max_tiles: _Limit = 0
    max_synchronised_tiles: _Limit = 0
    max_outputs: _Limit = 0
    intensity: tuple[_Real, _Real] = ANY_SIZE.intensity
    element_bytes: tuple[_Real, _Real, _Real] = ANY_SIZE.element_bytes


class Card(BaseModel):
    format_version: int
    library_sha256: StrictStr
    files: list[StrictStr]  # the ones that we wrote, and so may replace
    problem: Problem = Problem()
    kernels: list[StrictStr]
    config: dict[str, Any] = {}
    scores: dict[str, Any] = {}
    metadata: Any = {}
    solutions: list[_Solution]
    training_curve: list[float] = []
    measured_sizes: StrictStr = ""  # "M N batch K" lines: one scalar parses faster than many


def encode_card(selector: Selector, library_sha256: str, files: list[str]) -> bytes:
    provenance = selector.provenance
    solutions = [
        _Solution(index=index, identity=kernel.identity, **kernel.rule._asdict())
        for index, kernel in zip(selector.table, selector.solutions, strict=True)
    ]
    return dump_yaml(
        {
            "format_version": FORMAT_VERSION,
            "library_sha256": library_sha256,
            "files": files,
            "problem": {key: value for key, value in asdict(selector.problem).items() if value},
            "kernels": selector.kernels,
            "config": dict(provenance.config),
            "scores": dict(provenance.scores),
            "metadata": selector.metadata.to_dict(),
            "solutions": [solution.model_dump(exclude_defaults=True) for solution in solutions],
            "training_curve": provenance.curve,
            "measured_sizes": "".join(
                f"{m} {n} {batch} {k}\n" for m, n, batch, k in provenance.sizes.tolist()
            ),
        }
    )


def decode_card(document: Any) -> Card:
    version = document.get("format_version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"format_version must be a whole number, found {quote(version)}")
    if version > FORMAT_VERSION:
        raise InputError(f"format_version {version} is from a later release; upgrade mlp-select")
    card = validate(Card, document)
    if len(card.kernels) != len(card.solutions):
        raise InputError(
            f"kernels has {len(card.kernels)} entries, solutions {len(card.solutions)}"
        )
    return card


def _measured_sizes(text: str) -> np.ndarray:
    try:
        return as_sizes(np.array(text.split(), np.int64).reshape(-1, 4))
    except (ValueError, OverflowError):
        raise InputError("measured_sizes must be lines of M, N, batch and K") from None


def with_card(selector: Selector, card: Card) -> Selector:
    """A selector that was read from a library node alone, with what its card adds."""
    if selector.table != tuple(solution.index for solution in card.solutions):
        raise InputError("solutions does not list the indices of the library's table")
    kernels = (
        Kernel(name, x.identity, Rule(*(getattr(x, field) for field in Rule._fields)))
        for name, x in zip(card.kernels, card.solutions, strict=True)
    )
    sizes = pack_sizes(_measured_sizes(card.measured_sizes))
    return replace(
        selector,
        solutions=tuple(kernels),
        problem=card.problem,
        metadata=Metadata.from_dict(card.metadata),
        provenance=Provenance(card.config, card.scores, tuple(card.training_curve), sizes),
    )
