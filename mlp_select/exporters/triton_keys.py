"""How a Triton kernel's arguments become a problem, for `autotune` and for the pruner alike."""

import numbers
from collections.abc import Mapping
from typing import Any

from mlp_select.gemm.sizes import INT32_MAX
from mlp_select.space.dimension import Value

DTYPES = "dtypes"  # The name of the dimension that holds the types of all tensor arguments.


def dtypes_of(arguments: Mapping[str, Any]) -> str:
    """Return the types of the arguments that have one, in the order of the arguments' names."""
    dtypes = (getattr(arguments[name], "dtype", None) for name in sorted(arguments))
    return "/".join(str(x).removeprefix("torch.") for x in dtypes if x is not None) or "none"


def dimension_value(argument: object) -> Value:
    """Return an argument as a whole number from 0 up, or else as the text of a category.

    >>> [dimension_value(x) for x in (512, True, "causal", None, -1, 0.5, "7")]
    [512, True, 'causal', 'None', 'int -1', 'float 0.5', 'str 7']
    """
    value = getattr(argument, "value", argument)  # This unwraps a `tl.constexpr` or an enum.
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral) and int(value) >= 0:
        return min(int(value), INT32_MAX)
    text = ascii(str(value))[1:-1]
    # Without its type in front, text that spells a number would be read back as one.
    return text if text[:1].isalpha() else f"{type(value).__name__} {text}".strip()
