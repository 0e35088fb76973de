"""What timing a deployed library has decided about a selector's picks.

`tune` times a deployed library against the stock one, and then fixes some picks. The decisions are
stored with the selector, so every later `deploy` of that selector makes the same ones.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mlp_select.errors import InputError
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.sizes import Size
from mlp_select.gemm.workspace import WORKSPACE_ENTRY
from mlp_select.inference.selector import Selector
from mlp_select.network.ranges import Box


@dataclass(frozen=True)
class Overrides:
    """Picks that take the place of those that `deploy` would work out from the timings.

    Attributes:
        keep_stock: Sizes that must get the stock pick. This outranks `exact`.
        exact_only: Whether to deploy exact entries alone, without the network.
        exact: The kernel for each of these sizes. A size whose kernel cannot be deployed gets the
            stock pick, never an unchecked one.
        no_network: Boxes of sizes at which the network must not answer.
        stock_picks: The kernel that the stock library was seen to pick at each of these sizes.
    """

    keep_stock: Collection[Size] = ()
    exact_only: bool = False
    exact: Mapping[Size, Kernel] = field(default_factory=dict)
    no_network: Collection[Box] = ()
    stock_picks: Mapping[Size, Kernel] = field(default_factory=dict)


def _size(values: Iterable[int]) -> Size:
    m, n, batch, k = map(int, values)
    return m, n, batch, k


def _encode_picks(picks: Mapping[Size, Kernel]) -> list[dict[str, Any]]:
    sizes_of: dict[tuple[str, int | None], list[list[int]]] = {}
    for size, kernel in sorted(picks.items()):
        sizes_of.setdefault((kernel.plain_name, kernel.index), []).append([*_size(size)])
    return [{"name": name, "index": index, "sizes": x} for (name, index), x in sizes_of.items()]


def _decode_picks(entries: Iterable[Mapping[str, Any]]) -> dict[Size, Kernel]:
    return {
        _size(size): Kernel(entry["name"], index=entry["index"])
        for entry in entries
        for size in entry["sizes"]
    }


def with_overrides(selector: Selector, overrides: Overrides) -> Selector:
    """Return the selector with these overrides in place of any that it had."""
    stored = {
        "keep_stock": sorted([*_size(size)] for size in overrides.keep_stock),
        "exact_only": bool(overrides.exact_only),
        "exact": _encode_picks(overrides.exact),
        "no_network": sorted([[*_size(low)], [*_size(high)]] for low, high in overrides.no_network),
        "stock_picks": _encode_picks(overrides.stock_picks),
    }
    return selector.replace(provenance=replace(selector.provenance, overrides=stored))


def callers_workspace(selectors: Iterable[Selector]) -> list[int]:
    """Return the workspace that the callers give, for each of the selectors that records it."""
    entries = (selector.metadata.get(WORKSPACE_ENTRY) for selector in selectors)
    return [entry.value for entry in entries if entry and entry.type == "s64" and entry.value >= 0]


def overrides_of(selector: Selector) -> Overrides:
    """Return the overrides that are stored with a selector."""
    if not (stored := selector.provenance.overrides):
        return Overrides()
    try:
        return Overrides(
            {*map(_size, stored["keep_stock"])},
            bool(stored["exact_only"]),
            _decode_picks(stored["exact"]),
            [Box(_size(low), _size(high)) for low, high in stored.get("no_network", ())],
            _decode_picks(stored.get("stock_picks", ())),
        )
    except (LookupError, TypeError, ValueError):
        raise InputError("the overrides in the selector's card are damaged") from None
