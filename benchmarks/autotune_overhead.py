"""The cost of a call with a known key: `ms.autotune` against `triton.autotune`. It needs no GPU.

The kernel's launch does nothing, so what is timed is the decorator alone.
"""

import time
from functools import partial
from types import SimpleNamespace
from typing import Any

import triton
from common import print_header, print_row

import mlp_select as ms

CALLS, ROUNDS = 20_000, 9
CONFIGS = [triton.Config({"BLOCK_M": m, "BLOCK_N": n}) for m in (32, 64) for n in (32, 64)]
TENSOR = SimpleNamespace(dtype="float16")
SIZES = {"M": 512, "N": 512, "K": 512}
STRIDES = {f"stride_{x}": 1 for x in ("am", "ak", "bk", "bn", "cm", "cn")}


def decorated(autotune: Any) -> Any:
    kernel = SimpleNamespace(
        arg_names=["a", "b", "c", *SIZES, *STRIDES, "BLOCK_M", "BLOCK_N"],
        fn=decorated,
        run=lambda *args, **kwargs: None,
    )
    options = {"do_bench": lambda launch, quantiles: [1.0] * 3, "cache_results": False}
    return autotune(CONFIGS, key=[*SIZES], **options)(kernel)


def microseconds(call: Any) -> float:
    start = time.process_time()
    for _ in range(CALLS):
        call()
    return (time.process_time() - start) / CALLS * 1e6


def main() -> None:
    print_header("Sizes and strides", "`triton.autotune`, us", "`ms.autotune`, us", "Ratio")
    numbers = SIZES | STRIDES
    for style, args, kwargs in (("by position", numbers.values(), {}), ("by name", (), numbers)):
        calls = [
            partial(decorated(autotune)[(1,)], TENSOR, TENSOR, TENSOR, *args, **kwargs)
            for autotune in (triton.autotune, ms.autotune)
        ]
        rounds = [list(map(microseconds, calls)) for _ in range(ROUNDS)]
        theirs, ours = map(min, zip(*rounds, strict=True))
        print_row([style, f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.2f}"])


if __name__ == "__main__":
    main()
