"""A simulated hipblaslt-bench, over any library folder. No kernel runs: times come from a formula.

It keeps the real program's traps. A test's `Settings` make solutions hang, crash or go wrong.
"""

import itertools
import json
import math
import os
import random
import re
import sys
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path

import yaml

from mlp_select.gemm.device import Device
from mlp_select.hipblaslt.arguments import call_problem
from mlp_select.tensile.stock import open_library
from mlp_select.tensile.stock.folder import NoSuchProblem
from mlp_select.tuning.backends.process import Fault

REQUIRED = {"function", "transA", "transB", "a_type", "b_type", "c_type", "d_type", "compute_type"}
DEFAULTS = {"M": 128, "N": 128, "K": 128, "batch_count": 1, "alpha": 1, "beta": 0}
DEFAULTS |= {"algo_method": 0, "requested_solution_num": 1, "solution_index": -1}
DEFAULTS |= {"user_allocated_workspace": 128 << 20, "scaleA": 0, "scaleB": 0}
DEFAULTS |= {"activation_type": "none", "bias_vector": False, "norm_check": 0}
OTHER_KEYS = "scale_type bias_type aux_type bias_source iters cold_iters rotating flush lda ldb ldc"
OTHER_KEYS += " ldd stride_a stride_b stride_c stride_d use_gpu_timer initialization allclose_check"
OTHER_KEYS += " print_kernel_info scaleC scaleD scaleAlpha_vector amaxD gradient use_e"
CU_COUNT = 304


@dataclass
class Settings:
    revision: str = "1a2b3c4d"
    model: str = "MI300X"
    noise: float = 0.002
    hang: list[int] = field(default_factory=list)
    crash: list[int] = field(default_factory=list)
    wrong: list[int] = field(default_factory=list)
    flattered: list[int] = field(default_factory=list)  # seem faster among other solutions
    slow_in_use: list[int] = field(default_factory=list)  # when a library picks them
    stop_after: int = -1  # lines, and then the user presses Ctrl-C; only `in_this_process`


class Ends(Exception):
    """With an exit code, or with None for never."""


def seconds(kernel, size):
    """Tiles run in waves, and each solution has a quality of its own."""
    m, n, batch, k = size
    a, b, depth, split = (x or 1 for x in kernel.shape[:4])
    waves = math.ceil(math.ceil(m / a) * math.ceil(n / b) * batch * split / CU_COUNT)
    per_tile = math.ceil(k / split / depth) * depth * (a * b + 30 * (a + b)) / 1e12
    quality = 1 + random.Random(kernel.index).random() / 10
    return (waves * per_tile + 2e-6 * (1 + (split > 1))) * quality


def _runs(path):
    """A list as a value makes one run for each element. Identical runs are dropped."""
    if not re.fullmatch(r"[\w/.+-]+", path, re.ASCII):
        raise Ends(1, f"sh: cannot open {path}")  # it goes through a shell, unquoted
    runs = {}
    for entry in yaml.load(Path(path).read_text(), yaml.CSafeLoader):
        unknown = entry.keys() - REQUIRED - DEFAULTS.keys() - set(OTHER_KEYS.split())
        if unknown or REQUIRED - entry.keys() or not entry["compute_type"].startswith("c_"):
            raise Ends(1, f"bad YAML: {entry}")
        lists = (x if isinstance(x, list) else [x] for x in entry.values())
        for values in itertools.product(*lists):
            run = DEFAULTS | dict(zip(entry, values, strict=True))
            runs[json.dumps(run, sort_keys=True)] = run
    return list(runs.values())


@cache
def _lookup(folder, version, problem, workspace):
    return open_library(folder).lookup(problem, workspace=workspace)


def _solutions(run, size, environment, settings):
    folder = Path(environment["HIPBLASLT_TENSILE_LIBPATH"])
    if not any(folder.glob("TensileLibrary_lazy_gfx942.dat*")):  # it is used as given
        raise Ends(1, f"rocblaslt error: Cannot read {folder}/TensileLibrary_lazy_gfx942.dat")
    problem = call_problem({name.lower(): str(value) for name, value in run.items()})
    problem = problem.on(**asdict(Device("gfx942", settings.model, CU_COUNT)))
    version = tuple(x.stat().st_mtime_ns for x in sorted(folder.iterdir()))
    try:
        lookup = _lookup(folder, version, problem, run["user_allocated_workspace"])
    except NoSuchProblem:
        return []
    method, most = run["algo_method"], run["requested_solution_num"]
    if "HIPBLASLT_TUNING_FILE" in environment:
        method, most = 1, -1
    if method == 1:
        indices = [kernel.index for kernel in lookup.kernels]
    else:
        indices = [run["solution_index"] if method == 2 else lookup.pick(size)]
    supported = [x for x in indices if lookup.shard_of(x) and lookup.can_run(x, size)]
    return list(map(lookup.kernel, supported if most == -1 else supported[:most]))


def _block(position, run, size, kernel, time, settings):
    columns = {"transA": run["transA"], "transB": run["transB"], "grouped_gemm": 0}
    columns |= {"batch_count": size[2], "m": size[0], "n": size[1], "k": size[3]}
    columns |= {x: run[x] for x in ("alpha", "beta", "a_type", "b_type", "c_type", "d_type")}
    columns["compute_type"] = run["compute_type"].removeprefix("c_")
    columns |= {x: run[x] for x in ("scaleA", "scaleB", "activation_type")}
    columns["bias_vector"] = int(run["bias_vector"])
    columns |= {"hipblaslt-Gflops": f"{2e-9 * math.prod(size) / time:g}", "us": f"{time * 1e6:g}"}
    if run["norm_check"]:
        verdict = "failed" if kernel.index in settings.wrong else 1e-5
        columns |= {"norm_error": 1e-5, "atol": verdict, "rtol": verdict}
    yield f"[{position}]:{','.join(columns)}"
    yield "    " + ",".join(map(str, columns.values()))
    if run.get("print_kernel_info"):
        yield f"    --Solution index: {kernel.index}"
        yield f"    --Solution name:  {kernel.plain_name}"
        yield f"    --kernel name:    {kernel.plain_name.partition('_GSU')[0]}"


def output(arguments, environment: Mapping[str, str], settings: Settings, rng):
    """The lines of stdout. Flags beside `--yaml` have no effect."""
    runs = _runs(arguments[arguments.index("--yaml") + 1])
    yield "hipBLASLt version: 100200"
    yield f"hipBLASLt git version: {settings.revision}"
    yield "Query device success: there are 1 devices. (Target device ID is 0)"
    yield f"Device ID 0 : AMD Instinct {settings.model} gfx942:sramecc+:xnack-"
    is_mixed = len({x["solution_index"] for x in runs}) > 1
    for run in runs:
        size = run["M"], run["N"], run["batch_count"], run["K"]
        if not (kernels := _solutions(run, size, environment, settings)):
            print("error: NO solution found! at testing_matmul.hpp:2534", file=sys.stderr)
            continue
        yield f"Is supported {len(kernels)} / Total solutions: {len(kernels)}"
        blocks = []
        for position, kernel in enumerate(kernels):
            if kernel.index in settings.hang:
                raise Ends(None, "")
            if kernel.index in settings.crash:
                raise Ends(134, "Memory access fault by GPU node-2")
            time = seconds(kernel, size) * rng.lognormvariate(0, settings.noise)
            if kernel.index in settings.flattered and (is_mixed or len(kernels) > 1):
                time /= 3
            if kernel.index in settings.slow_in_use and run["algo_method"] == 0:
                time *= 20
            blocks.append((time, list(_block(position, run, size, kernel, time, settings))))
            yield from blocks[-1][1]
        if len(blocks) > 1:
            yield "Winner: "
            yield from min(blocks)[1]


def program(path, **settings):
    """Write an executable that is this program with these settings."""
    here = Path(__file__).parent
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        f"#!{sys.executable}\nimport sys\nsys.path.append({str(here)!r})\n"
        f"from simulated_bench import Settings, main\nmain({Settings(**settings)})\n"
    )
    path.chmod(0o755)
    return path


def in_this_process(monkeypatch):
    """Spare the runner its processes, which are slow to start. Gives the settings, to change."""
    settings, rng = Settings(), random.Random(0)

    def output_lines(arguments, watchdog, *, environment):
        try:
            for line in output(arguments, environment, settings, rng):
                settings.stop_after -= 1
                if not settings.stop_after:
                    raise KeyboardInterrupt
                yield line
        except Ends as end:
            raise Fault("crashed" if end.args[0] else "timed_out", end.args[1]) from None

    monkeypatch.setattr("mlp_select.tuning.backends.hipblaslt.bench.output_lines", output_lines)
    return settings


def main(settings):
    """As a C program does, it holds its output back unless that is a terminal."""
    sys.stdout.reconfigure(line_buffering=sys.stdout.isatty(), write_through=False)
    try:
        for line in output(sys.argv[1:], os.environ, settings, random.Random()):
            print(line)
    except Ends as end:
        code, message = end.args
        print(message, file=sys.stderr, flush=True)
        if code is None:
            time.sleep(600)
        os._exit(code)
