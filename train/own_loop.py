"""Train `MLPNet` in an optax loop of your own, and write a selector folder from the result.

This is the bare method, with no teacher and no encoder, so expect worse picks than from `ms.fit`.
To go on from a fitted selector instead, start with `ms.MLPNet(selector.network)`, keep its kernels
in their order, and use a rate of about 1e-4. The optimiser leaves its encoder alone.
"""

import argparse

import jax
import numpy as np
import optax
from flax import nnx

import mlp_select as ms

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="+", help="benchmark files, folders or globs")
parser.add_argument("-o", "--output", required=True, help="the selector folder to write")
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--force", action="store_true", help="replace an earlier selector")
args = parser.parse_args()

benchmarks, rng = ms.read_benchmarks(args.data), np.random.default_rng(0)
held_out = rng.permutation(len(benchmarks.sizes)) % 5 == 0
train, test = benchmarks.take(~held_out), benchmarks.take(held_out)

# The runtime falls back to the first two kernels, so the best that run every size go there.
order = np.lexsort((-train.efficiency.mean(axis=0), ~train.general))
kernels = tuple(train.solutions[i] for i in order)
sizes, efficiency = train.sizes.astype(np.float32), train.efficiency[:, order]

scaler = ms.fit_scaler(train.sizes)
model = ms.MLPNet.create(blocks=[(64, 64), (64, 32)], kernels=len(kernels), scaler=scaler)
rate = optax.cosine_decay_schedule(0.01, args.steps)
optimizer = nnx.Optimizer(model, optax.adamw(rate), wrt=nnx.Param)


def loss(model: ms.MLPNet, sizes: np.ndarray, efficiency: np.ndarray) -> jax.Array:
    return optax.softmax_cross_entropy(model(sizes), jax.nn.softmax(efficiency / 0.03)).mean()


@nnx.jit
def step(
    model: ms.MLPNet, optimizer: nnx.Optimizer, sizes: np.ndarray, efficiency: np.ndarray
) -> None:
    optimizer.update(model, nnx.grad(loss)(model, sizes, efficiency))


for _ in range(args.steps):
    rows = rng.integers(len(sizes), size=256)
    step(model, optimizer, sizes[rows], efficiency[rows])

selector = ms.Selector(model.weights(), kernels, problem=benchmarks.problem)
ms.save(selector, args.output, force=args.force)
print(f"held-out mean efficiency: {ms.evaluate(selector, test).efficiency.mean():.3f}")
