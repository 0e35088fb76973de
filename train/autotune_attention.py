"""The whole loop on this machine, in about a minute: tune a JAX function, train, and pick.

A chunked attention is tuned at some shapes. A selector is trained on those timings, and then picks
for shapes that were never timed. Its picks are timed beside the config that won most often.
"""

import argparse
import statistics
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mlp_select as ms

GRID = {"block_q": [16, 32, 64, 128, 256, 512], "block_k": [16, 32, 64, 128, 256, 512]}
RULES = ["q_len % block_q == 0", "kv_len % block_k == 0"]
LENGTHS = [64, 128, 256, 512, 1024, 1536, 2048]
ROUNDS = 9


def attention(q: Any, k: Any, v: Any, *, block_q: int, block_k: int) -> jax.Array:
    """Attend to `block_k` keys at a time, for `block_q` queries. Arrays are `[length, d]`."""
    width = q.shape[1]

    def for_queries(queries: jax.Array) -> jax.Array:
        def step(carried: Any, block: Any) -> Any:
            (top, total, out), (keys, values) = carried, block
            scores = queries @ keys.T / width**0.5
            new_top = jnp.maximum(top, scores.max(axis=1, keepdims=True))
            kept, weights = jnp.exp(top - new_top), jnp.exp(scores - new_top)
            total = kept * total + weights.sum(axis=1, keepdims=True)
            return (new_top, total, kept * out + weights @ values), None

        zeros = jnp.zeros_like(queries[:, :1])
        blocks = k.reshape(-1, block_k, width), v.reshape(-1, block_k, width)
        (_, total, out), _ = jax.lax.scan(step, (zeros - jnp.inf, zeros, 0 * queries), blocks)
        return out / total

    return jax.lax.map(for_queries, q.reshape(-1, block_q, width)).reshape(q.shape)


def key(q: Any, k: Any, v: Any) -> dict[str, int]:
    return {"q_len": q.shape[0], "kv_len": k.shape[0]}


def inputs(q_len: int, kv_len: int) -> list[jax.Array]:
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.normal(size=(n, 64)), "float32") for n in (q_len, kv_len, kv_len)]


def speedup(arguments: list[jax.Array], before: dict[str, int], after: dict[str, int]) -> float:
    """Return how many times as fast one config is as another, timed in turns."""
    programs = [jax.jit(partial(attention, **config)) for config in (before, after)]

    def seconds(program: Any) -> float:
        start = time.perf_counter()
        program(*arguments).block_until_ready()
        return time.perf_counter() - start

    return statistics.median(seconds(programs[0]) / seconds(programs[1]) for _ in range(ROUNDS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("out/attention"))
    parser.add_argument("--shapes", type=int, default=24, help="how many to tune")
    parser.add_argument("--unseen", type=int, default=6, help="how many to pick for")
    parser.add_argument("--config", default="fast", help="for training: a YAML file or a preset")
    args = parser.parse_args()
    shapes = (
        np.random.default_rng(0).permutation([(x, y) for x in LENGTHS for y in LENGTHS]).tolist()
    )

    tuned, winners = ms.autotune(GRID, key=key, constraints=RULES)(attention), Counter[Any]()
    for shape in shapes[: args.shapes]:
        jax.jit(tuned)(*inputs(*shape))
        winners[*tuned.best_config.items()] += 1
        print(f"tuned {shape}: {tuned.best_config}")

    selector = ms.fit(ms.read_benchmarks(tuned.timings_folder), ms.load_config(args.config))
    ms.save(selector, args.output, force=True)
    print(f"Trained {args.output} on {tuned.timings_folder}")

    picking = ms.autotune(GRID, key=key, constraints=RULES, selector=args.output)(attention)
    for q_len, kv_len in shapes[args.shapes :][: args.unseen]:
        picking(*(arguments := inputs(q_len, kv_len)))
        usual = dict(winners.most_common(1)[0][0])
        # The usual config's blocks are cut down to what divides these lengths.
        usual = {x: int(np.gcd(usual[x], n)) for x, n in zip(GRID, (q_len, kv_len), strict=True)}
        gain = speedup(arguments, usual, picking.best_config)
        print(
            f"unseen {[q_len, kv_len]}: {picking.best_config}, {gain:.2f} times as fast as {usual}"
        )


if __name__ == "__main__":
    main()
