"""What timing a deployed library has decided about a selector's picks.

`tune` times a deployed library against the stock one, and then fixes some picks. The decisions are
stored with the selector, so every later `deploy` of that selector makes the same ones.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from mlp_select.errors import InputError
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.sizes import Size
from mlp_select.inference.selector import Selector


@dataclass(frozen=True)
class Overrides:
    """Picks that take the place of those that `deploy` would work out from the timings.

    Attributes:
        keep_stock: Sizes that must get the stock pick. This outranks `exact`.
        exact_only: Whether to deploy exact entries alone, without the network.
        exact: The kernel for each of these sizes. A size whose kernel cannot be deployed gets the
            stock pick, never an unchecked one.
    """

    keep_stock: Collection[Size] = ()
    exact_only: bool = False
    exact: Mapping[Size, Kernel] = field(default_factory=dict)


def with_overrides(selector: Selector, overrides: Overrides) -> Selector:
    """Return the selector with these overrides in place of any that it had."""
    sizes_of: dict[tuple[str, int | None], list[list[int]]] = {}
    for size, kernel in sorted(overrides.exact.items()):
        sizes_of.setdefault((kernel.plain_name, kernel.index), []).append([*map(int, size)])
    stored = {
        "keep_stock": sorted([*map(int, size)] for size in overrides.keep_stock),
        "exact_only": bool(overrides.exact_only),
        "exact": [
            {"name": name, "index": index, "sizes": sizes}
            for (name, index), sizes in sizes_of.items()
        ],
    }
    return selector.replace(provenance=replace(selector.provenance, overrides=stored))


def _size(values: list[int]) -> Size:
    m, n, batch, k = map(int, values)
    return m, n, batch, k


def overrides_of(selector: Selector) -> Overrides:
    """Return the overrides that are stored with a selector."""
    if not (stored := selector.provenance.overrides):
        return Overrides()
    try:
        exact = {
            _size(size): Kernel(entry["name"], index=entry["index"])
            for entry in stored["exact"]
            for size in entry["sizes"]
        }
        return Overrides({*map(_size, stored["keep_stock"])}, bool(stored["exact_only"]), exact)
    except (LookupError, TypeError, ValueError):
        raise InputError("the overrides in the selector's card are damaged") from None
