"""What vLLM 0.36 does with a linear layer on each AMD GPU, before it calls hipBLASLt.

With few tokens it runs a kernel of its own instead, and it pads the rows of some weights.
"""

import math

from mlp_select.problems import epilogue
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.problems.sizes import Size
from mlp_select.rocm.call import Call

_HALF_TYPES = ("bf16", "fp16")
_LARGEST_CACHED = 256 << 20  # Weights of more bytes go to hipBLASLt from two tokens on.
_GFX950_CUS = 256
_GFX950_BUFFER = 12 << 17  # The kernel for 10 to 128 tokens has room for this many partial sums.
_GFX11_PADDING = 64  # On gfx11, a row of 16-bit weights gets this many more elements,
_GFX11_ROW = 1024  # if its length is a multiple of this.


def _fits_gfx950_kernel(size: Size, cu_count: int) -> bool:
    m, tokens, _, k = size
    if not (10 <= tokens <= 128 and k % 8 == 0 and k > 512 and m % 16 == 0):
        return False
    padded = 1 << (tokens - 1).bit_length()
    needed = math.ceil(m / 64) * math.ceil(k / 512) * min(padded // 16, 4)
    has_half_steps = padded > 16 and 2 * needed <= cu_count and k <= 11 * 256
    steps = math.ceil(k / (256 if has_half_steps else 512))
    return needed <= cu_count and padded * m * steps <= _GFX950_BUFFER


def has_own_kernel(problem: Problem, size: Size, device: Device) -> bool:
    """Return whether vLLM runs this layer itself. An unknown device has what all of them have."""
    m, tokens, _, k = size
    if problem.types in ("fp8>bf16", "fp8>fp16") and "scaled" in epilogue.words(problem.epilogue):
        return tokens <= 4 and m % 16 == 0 and k % 16 == 0
    if problem.types not in _HALF_TYPES:
        return False
    if device.architecture == "gfx950" and _fits_gfx950_kernel(
        size, device.cu_count or _GFX950_CUS
    ):
        return True
    if device.architecture.startswith("gfx120") and 5 <= tokens <= 8 and k % 32 == 0:
        return True
    return tokens <= (5 if 2 * m * k <= _LARGEST_CACHED else 1) and k % 8 == 0


def padded_weights(size: Size, padding: int) -> dict[str, str]:
    """Return the arguments of a call of this size whose weights have longer rows."""
    m, tokens, _, k = size
    return {"m": str(m), "n": str(tokens), "k": str(k), "lda": str(k + padding)}


def is_worked_out(call: Call) -> bool:
    """Return whether a call comes from a model's config alone, and no log has it."""
    return bool(call.layer) and "transa" not in call.arguments


def as_served(call: Call, device: Device) -> Call:
    """Return a call from a model's config with the strides that it has on this device."""
    is_padded = call.problem.types in _HALF_TYPES and call.size[3] % _GFX11_ROW == 0
    if is_worked_out(call) and is_padded and device.architecture.startswith("gfx11"):
        return call._replace(arguments=padded_weights(call.size, _GFX11_PADDING))
    return call
