"""Whole runs of `tune` on simulated GPUs, judged by the true times. benchmarks/ uses them too."""

import math
import random
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import simulated_bench
import stock

import mlp_select as ms
from mlp_select.model.network import Layer
from mlp_select.problems.kernel_list import KernelList
from mlp_select.problems.space import GEMM
from mlp_select.training.fit import measurements_of
from mlp_select.tuning.backends.backend import Crashes, Timer
from mlp_select.tuning.campaign import Campaign
from mlp_select.tuning.candidates import Calls, Candidates
from mlp_select.tuning.timings_file import TimingsFile

SIZES = [(m, n, 1, k) for m, k in ((1024, 512), (4096, 4096)) for n in (8, 200, 2048)]
# The (M, K) of Llama 3 70B's layers over eight GPUs, and their calls in one step.
LLAMA = {(1280, 8192): 80, (8192, 1024): 80, (7168, 8192): 80, (8192, 3584): 80, (16032, 8192): 1}
FAULTS = (
    "steady",
    "slowing",
    "drifting",
    "busy neighbour",
    "refusing",
    "going quiet",
    "lying",
    "crashing",
)


def call(size, *, b="f16_r", transposes="NN", more=""):
    m, n, _, k = size
    return (
        f"hipblaslt-bench -m {m} -n {n} -k {k} --transA {transposes[0]} --transB {transposes[1]} "
        f"--a_type f16_r --b_type {b} --c_type f16_r --d_type f16_r --compute_type f32_r {more}\n"
    )


def traced_call(size, workspace):
    """A line of hipBLASLt's trace log, which states the workspace that the caller gave."""
    m, n, _, k = size
    operands = {"A": (m, k), "B": (k, n), "C": (m, n), "D": (m, n)}
    described = (
        f"{name}=0x10 {name}desc=[type=R_16F rows={rows} cols={columns} ld={rows}]"
        for name, (rows, columns) in operands.items()
    )
    return (
        f"[2026-03-04 05:06:07][HIPBLASLT][9][Trace][rocblaslt_matmul] {' '.join(described)} "
        "computeDesc=[computeType=COMPUTE_32F scaleType=R_32F transA=OP_N transB=OP_N "
        f"epilogue=EPILOGUE_DEFAULT] workSpace=0x20 workSpaceSizeInBytes={workspace} "
        "alpha=1 beta=0\n"
    )


def untrained(benchmarks, *_, **__):
    """Stand in for `fit`: a network that always picks the kernel that wins most often."""
    columns, wins = np.unique(benchmarks.winners, return_counts=True)
    dense = Layer(np.zeros((12, len(columns)), np.float32), np.float32(wins / wins.max()))
    network = ms.Network(np.zeros(12, np.float32), np.ones(12, np.float32), (), dense)
    provenance = measurements_of(benchmarks, None)
    kernels = tuple(benchmarks.solutions[column] for column in columns)
    return ms.Selector(network, kernels, problem=benchmarks.problem, provenance=provenance)


def without_training(monkeypatch):
    """Spare a run the fit, the charts and most unseen sizes, which take most of its time."""
    monkeypatch.setattr("mlp_select.tuning.job.budget.UNSEEN", 6)
    monkeypatch.setattr("mlp_select.tuning.job.fitting.fit", untrained)
    monkeypatch.setattr("mlp_select.tuning.job.chart.shape_charts", lambda _: [])


def machine_in(folder, monkeypatch, *, change=None, **fields):
    """Put a ROCm into `folder`, work there, and return its GPU, which runs on a fake clock."""
    monkeypatch.chdir(folder)
    monkeypatch.setenv("ROCM_PATH", str(folder / "rocm"))
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    monkeypatch.delenv("HIPBLASLT_TENSILE_LIBPATH", raising=False)
    stock.install(folder / "rocm/lib/hipblaslt/library", newer=True, change=change)
    simulated_bench.program(folder / "rocm/bin/hipblaslt-bench")
    return simulated_bench.in_this_process(monkeypatch, fake_clock=True, **fields)


def write_sizes(path, calls):
    rows = (f"NN fp16,{m},{n},{batch},{k},{x}\n" for (m, n, batch, k), x in calls.items())
    Path(path).write_text("problem_type,m,n,batch,k,calls\n" + "".join(rows))
    return path


def true_speedups(gpu, calls, library="out/library"):
    """Return the whole workload's true speed-up, and each size's. It is 0 for a size that fails.

    A stock pick that gives a wrong result still takes its time, but no new pick may give one.
    """
    lenient, times = replace(gpu, wrong=[]), {}
    for size in calls:
        judge = lenient if gpu.pick(library, size) == gpu.pick("rocm", size) else gpu
        times[size] = lenient.true_seconds("rocm", size), judge.true_seconds(library, size)
    times = {size: (x, y or math.inf) for size, (x, y) in times.items() if x}
    before, after = (sum(calls[size] * x[side] for size, x in times.items()) for side in (0, 1))
    return before / after, [x / y for x, y in times.values()]


def _spoil(gpu, fault, rng, length):
    """Make the GPU go wrong. A sound run takes about `length` timings."""
    moment, period = rng.randrange(length), rng.uniform(20, 400)
    others = [index for index in stock.ALL if index != 101]  # The usual stock pick stays sound.
    match fault:
        case "slowing":
            gpu.drift = lambda count, _: 1.3 if count > moment else 1
        case "drifting":
            gpu.drift = lambda count, _: 1 + 0.3 * count / length + 0.1 * math.sin(count / period)
        case "busy neighbour":
            busy = [rng.random() < 0.25 for _ in range(10_000)]
            gpu.drift = lambda _, clock: 1.4 if busy[int(clock * 40 / period) % len(busy)] else 1
        case "refusing":
            gpu.refuse, gpu.refused_share = rng.sample(others, 1), 0.1
        case "going quiet":
            gpu.quiet_after = moment
        case "lying":
            gpu.lies = {rng.choice(others): rng.choice([1e-3, 1e-294, 1e300])}
            lies = (1e-3, 0.5, 1e6)
            gpu.lies_at = {rng.randrange(length): rng.choice(lies) for _ in range(length // 100)}
        case "crashing":
            gpu.crash, gpu.hang, gpu.wrong = ([index] for index in rng.sample(others, 3))
            gpu.crash_after = rng.choice([moment, math.inf])
    gpu.flattered = rng.sample(others, rng.randrange(2))
    gpu.slow_in_use = rng.sample(others, rng.randrange(2))


class Verdict(NamedTuple):
    """What a run reported, beside the truth."""

    speedup: float
    interval: tuple[float, float]
    true_speedup: float
    true_worst: float

    @property
    def is_covered(self):
        return self.interval[0] <= self.true_speedup <= self.interval[1]


def run_on_a_faulty_gpu(seed, folder, monkeypatch, *, sizes=12):
    """Tune a random workload, and return the `Verdict`. The seed also settles the GPU's fault.

    A run that stops with an error must leave no library. It is run again on the mended GPU.
    """
    rng, fault = random.Random(seed), FAULTS[seed % len(FAULTS)]
    gpu = machine_in(folder, monkeypatch, seed=seed, noise=rng.choice([0.002, 0.005, 0.015]))
    without_training(monkeypatch)
    if rng.random() < 0.3:  # The kernels are so alike that any clear gain is a false one.
        gpu.true_time = lambda index, size: 1e-5 + math.prod(size) * 1e-14 * (1 + index % 3 / 100)
    shapes = rng.sample(list(LLAMA), 2)
    tokens = rng.sample([*range(8, 513, 8), 1, 2, 1024, 2048], sizes // 2)
    calls = {(m, n, 1, k): rng.choice([1, 10, 80]) for m, k in shapes for n in tokens}
    _spoil(gpu, fault, rng, 30 * sizes + 400)

    def tune():
        return ms.tune_workload(write_sizes("sizes.csv", calls), "out", max_timings=4 * sizes)

    try:
        result = tune()
    except ms.InputError:
        assert gpu.counts.get(0, 0) >= min(gpu.quiet_after, gpu.crash_after), "the GPU is sound"
        assert not Path("out/library").exists()
        gpu.quiet_after = gpu.crash_after = math.inf
        result = tune()
    assert result.line
    whole, each = true_speedups(gpu, calls)
    return Verdict(result.speedup, result.interval, whole, min(each))


def with_many_tiles(documents):
    """Give the made-up install 72 more solutions, whose best changes with the token count."""
    tiles = [(m, n) for m in (32, 64, 128, 256) for n in (16, 32, 48, 64, 96, 128, 160, 208, 256)]
    variants = [(tile, split) for tile in tiles for split in (1, 2)]
    documents[stock.GRID]["solutions"] += [
        stock.solution(1000 + i, tile, split) for i, (tile, split) in enumerate(variants)
    ]


def gap_to_the_deployed_kernels(gpu, calls, library="out/library"):
    """Return the workload's true time over its time with the best picked kernel at each size."""
    picks = {size: gpu.pick(library, size) for size in calls}
    selector = ms.load(next(Path(library).parent.glob("selectors/*")))
    deployed = {*picks.values(), *(kernel.index for kernel in selector.solutions)}
    tuned = best = 0
    for size, count in calls.items():
        tuned += count * gpu.true_seconds(library, size)
        best += count * min(gpu.true_seconds("rocm", size, x) or math.inf for x in deployed)
    return tuned / best


def campaign_of(sizes, kernels, run, *, space=GEMM, called=0, prior=None, **timer):
    """Return a campaign over these sizes, all equally wanted, that `run` times."""
    timer = Timer(
        ms.Problem(), KernelList(kernels), run, **{"has_stock": False, "crashes": Crashes()} | timer
    )
    given = Candidates(np.array(sizes), np.ones(len(sizes)), called)
    return Campaign(Calls(ms.Problem(), {}), timer, TimingsFile(space=space), prior, given=given)
