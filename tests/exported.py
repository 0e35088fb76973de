"""Selectors and sizes that try every part of an export."""

from dataclasses import replace

import numpy as np
from samples import constant_node, random_selector, random_sizes, with_ranges

import mlp_select as ms
from mlp_select.model.network import Block, Layer
from mlp_select.problems.predicates import Rule
from mlp_select.problems.space import Dimension
from mlp_select.rocm.mlp_classification import decode_node

TOP = 2**31 - 1
NAMES = (
    'say "hi"\\',
    "??/ ??= ??( what??!",
    "*/ int x; /*",
    "two\nlines\r\t1",
    "é 漢 🙂",
    "%s {{ p }} // \x7f",
    "",
    "plain",
)
RULES = (
    Rule(multiple=(2, 1, 1, 1), low=(1, 8, 1, 1)),
    Rule(multiple=(1, 3, 1, 2), high=(TOP, TOP, 16, 2**20)),
    Rule(tile=(64, 32), max_tiles=50),
    Rule(tile=(16, 16), max_synchronised_tiles=3000, max_tiles=2**24, low=(1, 1, 2, 32)),
    Rule(intensity=(5.3, 0.0), element_bytes=(2, 1, 4), multiple=(1, 1, 2, 1)),
    Rule(intensity=(0.0, 2.1), high=(1000, TOP, TOP, TOP)),
    Rule(multiple=(2, 1, 1, 1), low=(1, 8, 1, 1)),
    Rule(max_outputs=10, multiple=(1, 1, 1, 8)),
)
INVALID = np.array([[0, 8, 1, 8], [8, -8, 1, 8], [8, 8, 0, 8], [8, 8, 1, -(2**63)]])


def sizes():
    """Around the clamp, the edges of the ranges, 2^31 and 2^63."""
    edges = [1, 256, 16384, 16385, 19999, 20000, TOP, TOP + 1, 2**32 + 1, 2**40 + 8, 2**63 - 1]
    plain = random_sizes(1500)
    rng = np.random.default_rng(0)
    return np.where(rng.random(plain.shape) < 0.15, rng.choice(edges, plain.shape), plain)


def foreign():
    """Solution indices out of logit order, ranges, every kind of predicate, and odd names."""
    selector = with_ranges(random_selector(8, blocks=((9, 7), (5, 11))))
    kernels = (
        replace(kernel, name=name, rule=rule)
        for kernel, name, rule in zip(selector.solutions, NAMES, RULES, strict=True)
    )
    return selector.replace(solutions=tuple(kernels), table=(12, 10, TOP, 11, 40, 13, 0, 7))


def sparse():
    """Units that nothing reads, and ranges on a block that is nearly all zeros."""
    selector = random_selector(5, blocks=((30, 40), (30, 30)))
    rng = np.random.default_rng(0)

    def thinned(layer):
        kept = rng.random(layer.kernel.shape) < 0.04
        bias = rng.normal(0, 0.3, layer.bias.shape).astype(np.float32)
        return layer._replace(kernel=5 * layer.kernel * kept, bias=bias)

    blocks = tuple(x._make(map(thinned, x)) for x in selector.network.blocks)
    return with_ranges(selector.replace(network=selector.network._replace(blocks=blocks)))


SPACE = ms.Space(
    (
        Dimension("batch"),
        Dimension("dtype", ("bfloat16", "float16", '=x */ "é", ??/')),
        Dimension("seq len */ int"),
        Dimension("causal", ("False", "True")),
        Dimension("k"),
    )
)
INVALID_PROBLEMS = np.array(
    [[-1, 0, 8, 0, 8], [8, 3, 8, 0, 8], [8, -1, 8, 0, 8], [8, 0, 8, 2, 8], [8, 0, 8, 0, TOP + 1]]
)


def problems(count=600):
    """Return encoded problems of `SPACE`, with zeros, powers of two and the largest number."""
    rng = np.random.default_rng(0)
    rows = (2 ** rng.uniform(0, 20, (count, 5))).astype(np.int64)
    edges = rng.choice([0, 1, 64, 3 << 10, 1 << 30, TOP], rows.shape)
    rows = np.where(rng.random(rows.shape) < 0.3, edges, rows)
    rows[:, 1], rows[:, 3] = rng.integers(3, size=count), rng.integers(2, size=count)
    return rows


def named():
    """Return a random selector of `SPACE`. Its kernels' GEMM conditions must be ignored."""
    rng = np.random.default_rng(1)

    def layer(inputs, outputs):
        kernel = rng.normal(0, inputs**-0.5, (inputs, outputs))
        return Layer(np.float32(kernel), np.float32(rng.normal(0, 0.1, outputs)))

    mean = np.float32([12, 4, 0.3, 0.3, 0.3, 12, 4, 0.5, 0.5, 12, 4])
    block = Block(layer(11, 16), layer(16, 24), layer(11, 24))
    kernels = tuple(
        ms.Kernel(settings={"BLOCK_M": 16 << i, "EVEN": i % 2 == 0, "f": 0.5, "mode": "007"})
        for i in range(6)
    )
    kernels = (*kernels, ms.Kernel("plain", rule=Rule(multiple=(64, 64, 64, 64))))
    network = ms.Network(mean, mean / 2, (block,), layer(24, len(kernels)))
    return ms.Selector(network, kernels, space=SPACE)


def selectors(tuned):
    return {
        "trained": tuned,
        "foreign": foreign(),
        "sparse": sparse(),
        "wide": random_selector(60, blocks=((121, 57),)),
        "blockless": random_selector(3, blocks=()),
        "constant": decode_node(constant_node([0.5], [4])),
    }


def assert_same_picks(selector, sizes, picks):
    """Equal to the selector's own, unless the two best scores are within rounding."""
    best_two = np.sort(selector.in_numpy.logits(sizes))[:, -2:]
    clear = np.ptp(best_two, axis=1) > 1e-5 * np.abs(best_two).max(axis=1)
    clear |= len(selector.table) == 1
    assert clear.mean() > 0.99
    assert np.asarray(picks)[clear].tolist() == np.asarray(selector.pick(sizes))[clear].tolist()
