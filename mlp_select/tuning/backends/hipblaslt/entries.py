"""The entries of the list that `hipblaslt-bench --yaml` takes. Its flags do not apply to them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import yaml

from mlp_select.data.timings import Pair, Stage
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.workspace import PYTORCH_WORKSPACE
from mlp_select.rocm.call import Entry, bench_entry
from mlp_select.tuning.backends.backend import Logged

# Any GPU can be asked for this call, which makes the bench print its banner.
SMALL_GEMM: Entry = {"function": "matmul", "transA": "N", "transB": "N"}
SMALL_GEMM |= dict.fromkeys(("a_type", "b_type", "c_type", "d_type"), "f16_r")
SMALL_GEMM |= {"scale_type": "f32_r", "compute_type": "c_f32_r", "M": 128, "N": 128, "K": 128}

# A timing lasts about this many seconds on a GPU of this speed, which is less than its set-up.
_QUICK_SECONDS, _CAREFUL_SECONDS, _FLOPS = 0.01, 0.03, 3e14
_CAREFUL_STAGES = ("stock", "confirm", "before", "after")
_LEAST_ITERATIONS, _MOST_ITERATIONS = 3, 300
ROTATING_MIB = 512  # This is above any GPU's cache, and what hipBLASLt's own tuning uses.
INITIALIZATION = "trig_float"
_FIRST_BLOCK_SCALE = 3  # Scale modes from this one on have a scale for each block.


class BenchSettings(NamedTuple):
    """How the bench takes each timing."""

    workspace: int = PYTORCH_WORKSPACE  # In bytes.
    rotating: int = ROTATING_MIB
    iterations: int | None = None  # None suits them to the size.
    initialization: str = INITIALIZATION

    def to_dict(self) -> dict[str, Any]:
        by_size = f"{_LEAST_ITERATIONS} to {_MOST_ITERATIONS}, by size"
        return {
            "rotating_mib": self.rotating,
            "iterations": self.iterations or by_size,
            "initialization": self.initialization,
            "workspace_bytes": self.workspace,
        }


def is_block_scaled(entry: Mapping[str, Any]) -> bool:
    return max(entry.get("scaleA", 0), entry.get("scaleB", 0)) >= _FIRST_BLOCK_SCALE


def layout_of(entry: Mapping[str, Any]) -> dict[str, int]:
    """Return an entry's leading dimensions and strides. Those that it does not give are packed."""
    m, n, k = entry["M"], entry["N"], entry["K"]
    a = (m, k) if entry["transA"] == "N" else (k, m)
    b = (k, n) if entry["transB"] == "N" else (n, k)
    layout = {}
    for name, (rows, columns) in zip("abcd", (a, b, (m, n), (m, n)), strict=True):
        layout[f"ld{name}"] = leading = max(entry.get(f"ld{name}", 0), rows)
        stride = entry.get(f"stride_{name}") if entry["batch_count"] > 1 else None
        layout[f"stride_{name}"] = leading * columns if stride is None else stride
    return layout


class Entries:
    """The entries for one problem type. A logged size is timed as the program called it."""

    def __init__(self, problem: Problem, logged: Logged, settings: BenchSettings) -> None:
        self._settings = settings
        # A size that was not logged is called like the heaviest one, but with packed operands.
        self._usual = bench_entry(problem, next(iter(logged.values()), {}), layout=False)
        self._logged: Mapping[tuple[int, ...], Entry] = {
            size: bench_entry(problem, x, layout=True) for size, x in logged.items() if x
        }

    def call(self, size: tuple[int, ...]) -> Entry:
        """Return the keys that say what is computed at a size."""
        m, n, batch, k = size
        entry = {
            **self._logged.get(size, self._usual),
            "M": m,
            "N": n,
            "K": k,
            "batch_count": batch,
        }
        # Under --any_stride the bench no longer fills in the strides of a batch.
        return entry | layout_of(entry) if batch > 1 or size in self._logged else entry

    def timing(self, pair: Pair, stage: Stage) -> Entry:
        """Return the whole entry. A pair without a kernel asks for the library's own pick."""
        entry, settings = self.call(pair.size), self._settings
        if pair.kernel is None or pair.kernel.index is None:
            entry |= {"algo_method": 0, "requested_solution_num": 1}
        else:
            entry |= {"algo_method": 2, "solution_index": pair.kernel.index}
        seconds = _CAREFUL_SECONDS if stage in _CAREFUL_STAGES else _QUICK_SECONDS
        fitting = seconds * _FLOPS / (2 * math.prod(pair.size))
        count = settings.iterations or int(min(max(fitting, _LEAST_ITERATIONS), _MOST_ITERATIONS))
        entry |= {"print_kernel_info": True, "user_allocated_workspace": settings.workspace}
        entry |= {"iters": count, "cold_iters": count // 3 + 1, "rotating": settings.rotating}
        entry |= {"use_gpu_timer": True, "initialization": settings.initialization}
        if stage == "verify":
            # With small whole numbers the order of a sum does not matter, but some builds refuse
            # them for block-scaled types. The assert would end the bench at a wrong result.
            values = "hpl" if is_block_scaled(entry) else "rand_int"
            entry |= {"norm_check": 1, "allclose_check": 1, "norm_check_assert": False}
            entry |= {"initialization": values}
        return entry


def as_yaml(entries: Sequence[Entry]) -> str:
    """Return the list with one entry on each line, as in hipBLASLt's own profiles."""
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return yaml.dump(
        list(entries), Dumper=dumper, default_flow_style=None, sort_keys=False, width=10_000
    )
