"""`ms.autotune` on real timings of two JAX kernels, against exhaustive search and tune-jax.

The shapes arrive in a random order. The last quarter is never tuned, and a selector that is trained
on the rest picks for it. Each pick is then timed afresh, in turns with the winner of an exhaustive
search and with the best single config. On a GPU, `--kernels pallas` runs a Pallas kernel.
"""

import argparse
import itertools
import os
import runpy
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from common import print_header, print_row
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pallas_triton
from scipy.stats import t as student

import mlp_select as ms

ROUNDS = 15
SCREENING_ROUNDS = 3
FINALISTS = 4
UNSEEN_SHARE = 0.25
CALLS = 5000

Config = tuple[int, ...]
attention = runpy.run_path(str(Path(__file__).parents[1] / "train/autotune_attention.py"))[
    "attention"
]


def cross_entropy(x: Any, w: Any, labels: Any, *, block_t: int, block_v: int) -> jax.Array:
    """Return each token's loss, from the logits of `block_t` tokens and `block_v` words at once."""

    def for_tokens(tokens: jax.Array) -> jax.Array:
        def step(total: jax.Array, words: jax.Array) -> Any:
            return jnp.logaddexp(total, jax.nn.logsumexp(tokens @ words.T, axis=1)), None

        return jax.lax.scan(step, jnp.full(block_t, -jnp.inf), w.reshape(-1, block_v, w.shape[1]))[
            0
        ]

    totals = jax.lax.map(for_tokens, x.reshape(-1, block_t, x.shape[1])).ravel()
    return totals - (x * w[labels]).sum(axis=1)


def pallas_matmul(a: Any, b: Any, *, block_m: int, block_n: int, block_k: int) -> jax.Array:
    (m, k), n = a.shape, b.shape[1]

    def kernel(a_ref: Any, b_ref: Any, out_ref: Any) -> None:
        def step(i: Any, total: Any) -> Any:
            part = pl.ds(i * block_k, block_k)
            return total + pl.dot(a_ref[:, part], b_ref[part, :])

        out_ref[...] = jax.lax.fori_loop(0, k // block_k, step, jnp.zeros(out_ref.shape))

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((m, n), a.dtype),
        grid=(m // block_m, n // block_n),
        in_specs=[
            pl.BlockSpec((block_m, k), lambda i, j: (i, 0)),
            pl.BlockSpec((k, block_n), lambda i, j: (0, j)),
        ],
        out_specs=pl.BlockSpec((block_m, block_n), lambda i, j: (i, j)),
        compiler_params=pallas_triton.CompilerParams(),
        interpret=jax.default_backend() == "cpu",
    )(a, b)


def normal(*shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape), "float32")


class Case(NamedTuple):
    """A kernel. Each of its settings must divide the dimension in the same place."""

    function: Callable[..., Any]
    grid: Mapping[str, Sequence[int]]
    sizes: Mapping[str, Sequence[int]]
    inputs: Callable[..., list[jax.Array]]
    shape_of: Callable[..., Sequence[int]]

    def valid(self, shape: Sequence[int]) -> list[Config]:
        configs = itertools.product(*self.grid.values())
        return [
            x for x in configs if not any(n % block for n, block in zip(shape, x, strict=False))
        ]

    def decorated(self, **options: Any) -> Any:
        def key(*arguments: Any) -> dict[str, int]:
            return dict(zip(self.sizes, self.shape_of(*arguments), strict=True))

        rules = [f"{n} % {block} == 0" for n, block in zip(self.sizes, self.grid, strict=False)]
        return ms.autotune(self.grid, key=key, constraints=rules, **options)(self.function)


BLOCKS = [16, 32, 64, 128, 256, 512]
CASES = {
    "attention": Case(
        attention,
        {"block_q": BLOCKS, "block_k": BLOCKS},
        {"q_len": [128, 512, 1024, 1536], "kv_len": [256, 512, 1024, 2048], "d": [16, 64, 128]},
        lambda q, kv, d: [normal(q, d), normal(kv, d), -normal(kv, d)],
        lambda q, k, v: (len(q), *k.shape),
    ),
    "cross-entropy": Case(
        cross_entropy,
        {"block_t": [8, 16, 32, 64, 128, 256], "block_v": [64, 128, 256, 512, 1024, 2048]},
        {"tokens": [64, 256, 512, 1024], "words": [1024, 2048, 4096, 8192], "d": [16, 64, 192]},
        lambda t, v, d: [normal(t, d), normal(v, d), jnp.arange(t) % v],
        lambda x, w, labels: (len(x), *w.shape),
    ),
    "pallas": Case(
        pallas_matmul,
        {"block_m": [16, 32, 64, 128], "block_n": [32, 64, 128], "block_k": [16, 32, 64]},
        {"m": [128, 512, 2048, 8192], "n": [128, 512, 2048, 8192], "k": [256, 1024, 4096]},
        lambda m, n, k: [normal(m, k), normal(k, n)],
        lambda a, b: (len(a), b.shape[1], len(b)),
    ),
}


def in_turns(programs: Mapping[Config, Any], arguments: Any, rounds: int) -> dict[Config, float]:
    """Return each program's median time. The order changes from round to round."""
    times: dict[Config, list[float]] = {config: [] for config in programs}
    configs, rng = list(programs), np.random.default_rng(rounds)
    for _ in range(rounds):
        for i in rng.permutation(len(configs)):
            start = time.perf_counter()
            programs[configs[i]](*arguments).block_until_ready()
            times[configs[i]].append(time.perf_counter() - start)
    return {config: statistics.median(own) for config, own in times.items()}


def compiled(case: Case, configs: Sequence[Config], arguments: Any) -> dict[Config, Any]:
    """Return a program for each config that runs."""

    def program_of(config: Config) -> Any:
        program = jax.jit(partial(case.function, **dict(zip(case.grid, config, strict=True))))
        try:
            program(*arguments).block_until_ready()
        except jax.errors.JaxRuntimeError:  # It needs more of the GPU than there is.
            return None
        return program

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        programs = zip(distinct := list(set(configs)), pool.map(program_of, distinct), strict=True)
        return {config: program for config, program in programs if program is not None}


def exhaustive(case: Case, shape: Config) -> tuple[Config, dict[Config, float]]:
    """Return the winner of timing every config and then the best few again, and the first times."""
    programs = compiled(case, case.valid(shape), arguments := case.inputs(*shape))
    times = in_turns(programs, arguments, SCREENING_ROUNDS)
    finalists = {x: programs[x] for x in sorted(times, key=times.__getitem__)[:FINALISTS]}
    again = in_turns(finalists, arguments, ROUNDS)
    return min(again, key=again.__getitem__), times


def picks_of(
    function: Any, case: Case, shapes: Sequence[Config]
) -> tuple[list[Config], list[float]]:
    """Return the pick at each shape, and the seconds that tracing took, which is when it tunes."""
    picks, seconds = [], []
    for shape in shapes:
        arguments, start = case.inputs(*shape), time.perf_counter()
        jax.eval_shape(function, *arguments)
        seconds.append(time.perf_counter() - start)
        picks.append(tuple(function.best_config.values()))
    return picks, seconds


def by_tune_jax(case: Case, shape: Config, *, profiles: bool) -> tuple[Config, float]:
    """Return tune-jax's pick and its seconds. It is given only the values that divide the shape.

    On a CPU, reading the profiler's events takes it far longer than the kernels do. With no
    samples from the profiler it times with Python's clock, which is its best there.
    """
    from tune_jax import CONFIG, logger, tune

    if not profiles:
        CONFIG.profiling_samples = 0
        logger.setLevel("ERROR")
    pairs = zip(case.grid.items(), shape, strict=False)
    grid = {name: [x for x in values if n % x == 0] for (name, values), n in pairs}
    function = tune(jax.jit(case.function, static_argnames=list(grid)), hyperparams=grid)
    arguments, start = case.inputs(*shape), time.perf_counter()
    jax.eval_shape(function, *arguments)
    return tuple(function.optimal_hyperparams[x] for x in grid), time.perf_counter() - start


def with_interval(values: Sequence[float]) -> str:
    error = student.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / len(values) ** 0.5
    return f"{np.mean(values):.3f} ± {error:.3f}"


def compare(name: str, case: Case, args: argparse.Namespace) -> None:
    every = np.random.default_rng(args.seed).permutation([*itertools.product(*case.sizes.values())])
    shapes = [tuple(shape) for shape in every[: args.shapes].tolist()]
    seen, unseen = shapes[: (cut := round(len(shapes) * (1 - UNSEEN_SHARE)))], shapes[cut:]
    picks, seconds = picks_of(tuned := case.decorated(), case, seen)
    timings = ms.read_benchmarks(tuned.timings_folder)
    picks += picks_of(case.decorated(selector=ms.fit(timings)), case, unseen)[0]
    profiles = args.profiler or jax.default_backend() != "cpu"
    theirs = {x: by_tune_jax(case, x, profiles=profiles) for x in seen[:: args.peer_step]}

    searched = {shape: exhaustive(case, shape) for shape in shapes}
    everywhere = set.intersection(*(set(times) for _, times in searched.values()))
    single = max(
        everywhere, key=lambda x: sum(min(y.values()) / y[x] for _, y in searched.values())
    )
    shares: dict[str, dict[Config, float]] = {"ours": {}, "single": {}, "theirs": {}}
    for shape, pick in zip(shapes, picks, strict=True):
        rivals = {"ours": pick, "single": single} | (
            {"theirs": theirs[shape][0]} if shape in theirs else {}
        )
        best, arguments = searched[shape][0], case.inputs(*shape)
        times = in_turns(compiled(case, [best, *rivals.values()], arguments), arguments, ROUNDS)
        for who, config in rivals.items():
            shares[who][shape] = times[best] / times[config]

    def row(title: str, figure: str) -> None:
        print_row([name, title, figure])

    own, single_share = shares["ours"], shares["single"]
    peer_seconds = np.mean([x for _, x in theirs.values()]) * len(seen)
    row(
        f"Configs timed, at {len(seen)} shapes",
        f"{np.isfinite(timings.speed).sum()} of {sum(len(case.valid(x)) for x in seen)}",
    )
    row("Seconds of tuning", f"{sum(seconds):.0f}")
    row(f"Those of tune-jax, from {len(theirs)} of the shapes", f"{peer_seconds:.0f}")
    row("Our time over that", f"{sum(seconds) / peer_seconds:.2f}")
    row("Speed of our picks", with_interval([own[x] for x in seen]))
    row("The worst of them", f"{min(own[x] for x in seen):.2f}")
    row("Speed of tune-jax's picks", with_interval(list(shares["theirs"].values())))
    row(f"The selector, at {len(unseen)} unseen shapes", with_interval([own[x] for x in unseen]))
    row("The best single config there", with_interval([single_share[x] for x in unseen]))
    row("The selector's lead", with_interval([own[x] - single_share[x] for x in unseen]))


def overhead() -> None:
    """Print the time of a call with a known key, beside that of the jitted function alone."""

    def scaled(x: Any, factor: float = 2.0, *, parts: int) -> Any:
        return (factor * x.reshape(parts, -1)).ravel()

    def microseconds(call: Callable[[], Any]) -> float:
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        return (time.perf_counter() - start) / CALLS * 1e6

    print_header("A call with a known key", "The jitted function, us", "Ours, us", "Ratio")
    x, tuned = jnp.ones(8), ms.autotune({"parts": [1, 2]}, cache_results=False)(scaled)
    for title, arguments in {"An array": (x,), "An array and a static value": (x, 3.0)}.items():
        tuned(*arguments)
        alone = jax.jit(partial(scaled, **tuned.best_config), static_argnums=1)
        rounds = [[microseconds(partial(f, *arguments)) for f in (alone, tuned)] for _ in range(9)]
        theirs, own = np.min(rounds, axis=0)
        print_row([title, f"{theirs:.1f}", f"{own:.1f}", f"{own / theirs:.2f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", nargs="*", default=list(CASES)[:2], choices=CASES)
    parser.add_argument("--shapes", type=int, default=40)
    parser.add_argument("--peer-step", type=int, default=5, help="tune-jax gets every nth shape")
    parser.add_argument("--profiler", action="store_true", help="let tune-jax profile on a CPU too")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    print(f"On {jax.devices()[0].device_kind}, with JAX {jax.__version__}.")
    overhead()
    print_header("Kernel", "Figure", "Value")
    for name in args.kernels:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["XDG_CACHE_HOME"] = cache
            compare(name, CASES[name], args)


if __name__ == "__main__":
    main()
