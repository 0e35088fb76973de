"""Read a selector back, and pick kernels for a file of sizes inside your own jitted function."""

import argparse

import jax
import jax.numpy as jnp

import mlp_select as ms

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("selector", help="a selector folder, or a library, logic or runtime file")
parser.add_argument("sizes", help="a size list, call log or profile")
args = parser.parse_args()


@jax.jit
def pick_with_confidence(selector: ms.Selector, sizes: jax.Array) -> tuple[jax.Array, jax.Array]:
    return selector.pick(sizes), jax.nn.softmax(selector.logits(sizes)).max(axis=-1)


selector = ms.load(args.selector)
sizes = ms.read_workload(args.sizes).sizes
picks, confidence = pick_with_confidence(selector, jnp.asarray(sizes))
for size, index, share in zip(sizes.tolist(), picks.tolist(), confidence.tolist(), strict=True):
    print(size, selector.name(index) if index >= 0 else "(none)", f"{share:.0%}")
