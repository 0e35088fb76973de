"""Train with a loss of your own: here, one that charges extra for every pick below a floor."""

import argparse

import jax
import jax.numpy as jnp

import mlp_select as ms

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="+", help="benchmark files, folders or globs")
parser.add_argument("-o", "--output", required=True, help="the selector folder to write")
parser.add_argument("--config", default="default", help="a YAML file or a preset")
parser.add_argument("--floor", type=float, default=0.9, help="the efficiency to stay above")
parser.add_argument("--force", action="store_true", help="replace an earlier selector")
args = parser.parse_args()


def floor_loss(logits: jax.Array, efficiency: jax.Array, progress: jax.Array) -> jax.Array:
    """`[rows, kernels]` twice, and the share of the steps that are done, to `[rows]`."""
    log_p = jax.nn.log_softmax(logits)
    cross_entropy = -(jax.nn.softmax(efficiency / 0.02) * log_p).sum(axis=-1)
    shortfall = (jnp.exp(log_p) * jax.nn.relu(args.floor - efficiency)).sum(axis=-1)
    return cross_entropy + 100 * progress * shortfall


trained = ms.train(ms.read_benchmarks(args.data), ms.load_config(args.config), loss=floor_loss)
trained.save(args.output, force=args.force)
if trained.held_out is not None:
    print(
        f"held-out sizes below the floor: {(trained.held_out.efficiency < args.floor).mean():.1%}"
    )
