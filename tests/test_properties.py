import tempfile
from pathlib import Path

import jax
import msgpack
import numpy as np
import reference
import samples
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import mlp_select as ms
from mlp_select import Network
from mlp_select.model.network import Block, Layer
from mlp_select.problems.kernel import Source
from mlp_select.rocm.mlp_classification import decode_node, encode_node
from mlp_select.rocm.solutions import kernel_of

FLOATS = st.floats(width=32, allow_nan=False, allow_infinity=False)
WIDTHS = st.integers(1, 4)


@st.composite
def networks(draw):
    def layer(inputs, outputs):
        return Layer(
            *(draw(arrays(np.float32, x, elements=FLOATS)) for x in ((inputs, outputs), outputs))
        )

    blocks, width = [], 12
    for hidden, out in draw(st.lists(st.tuples(WIDTHS, WIDTHS), max_size=3)):
        blocks.append(Block(layer(width, hidden), layer(hidden, out), layer(width, out)))
        width = out
    mean, scale = (draw(arrays(np.float32, 12, elements=x)) for x in (FLOATS, FLOATS.filter(bool)))
    return Network(mean, scale, tuple(blocks), layer(width, draw(WIDTHS)))


def bits(selector):
    return [(x.shape, np.asarray(x).tobytes()) for x in jax.tree.leaves(selector)]


@given(networks())
def test_any_network_survives_every_format_bit_for_bit(network):
    count = len(network.dense.bias)
    selector = ms.Selector(
        network, tuple(kernel_of(x, Source("4.33.0")) for x in samples.SOLUTIONS[:count])
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ms.save(selector, folder / "s")
        reference.check_logic_file((folder / "s/logic.yaml").read_text(), samples.SOLUTIONS)
        (folder / "node.yaml").write_bytes((folder / "s/library.yaml").read_bytes())
        built = samples.runtime_document(
            samples.constant_node([0] * count, range(count)), samples.NAMES
        )
        (folder / "built.dat").write_bytes(msgpack.packb(built))
        for copy in ("runtime.dat", "runtime.yaml"):
            ms.export_runtime(selector, folder / copy, into=folder / "built.dat")
        for path in ("s", "node.yaml", "s/logic.yaml", "runtime.dat", "runtime.yaml"):
            assert bits(ms.load(folder / path)) == bits(selector)


def places(node, path=""):
    """(parent, key, key path) for every value, but only the ends of a list of numbers."""
    keys = list(node) if isinstance(node, dict) else sorted({0, len(node) - 1}) if node else []
    for key in keys:
        own = f"{path}.{key}".lstrip(".") if isinstance(node, dict) else f"{path}[{key}]"
        yield node, key, own
        if isinstance(node[key], dict | list):
            yield from places(node[key], own)


JUNK = st.sampled_from(
    [
        None,
        True,
        "x",
        "0.5",
        0,
        -1,
        2.5,
        10**39,
        float("inf"),
        float("nan"),
        [],
        [1.0],
        [[1.0]],
        {},
        {"a": 1},
    ]
)


@given(
    st.lists(st.tuples(WIDTHS, WIDTHS), max_size=2),
    WIDTHS,
    st.sampled_from(["replace", "delete", "extend"]),
    JUNK,
)
def test_any_single_corruption_is_refused_with_its_path_or_is_valid(blocks, kernels, action, junk):
    def fresh():
        return encode_node(samples.random_selector(kernels, blocks))

    for number in range(len(list(places(fresh())))):
        node = fresh()
        parent, key, path = list(places(node))[number]
        if action == "delete":
            del parent[key]
        elif action == "extend" and isinstance(parent, list):
            parent.append(junk)
        else:
            parent[key] = junk
        try:
            selector = decode_node(node)
        except ms.InputError as error:
            # A layer of another width can be faulty only against the next one, which is named.
            section = path.split("[")[0].split(".")[:2]
            assert ".".join(section) in str(error) or (
                section[-1] == "res_blocks" and "mlp.dense" in str(error)
            )
        else:
            logits = reference.logits(encode_node(selector)["mlp"], (64, 64, 1, 64))
            assert logits.shape == (len(selector.table),)
            assert np.isfinite(logits).all()


SIZES = [(64, 64, 1, 64), (64, 64, 2, 64), (8, 16, 1, 32)]
CELL = st.sampled_from([-1, 0, "nan", 10, 12.5, 17, 20])


@st.composite
def tables(draw):
    names = draw(st.lists(st.sampled_from("abcd"), min_size=1, unique=True))
    cells = st.lists(CELL, min_size=len(names), max_size=len(names))
    return names, draw(st.lists(st.tuples(st.sampled_from(SIZES), cells), min_size=1, max_size=4))


@given(st.lists(tables(), max_size=3), st.randoms(use_true_random=False))
def test_the_order_of_rows_columns_and_files_does_not_matter(files, random):
    files = [*files, (["z"], [(size, [15]) for size in SIZES])]
    values = {}
    for names, rows in files:
        for size, cells in rows:
            for name, cell in zip(names, cells, strict=True):
                if cell != "nan":
                    values.setdefault((size, name), []).append(cell)
    expected = {
        key: -1 if -1 in x else np.median([y for y in x if y > 0] or 0) for key, x in values.items()
    }

    def shuffled(items):
        return random.sample(list(items), len(items))

    with tempfile.TemporaryDirectory() as folder:
        paths = []
        for number, (names, rows) in enumerate(files):
            order = shuffled(range(len(names)))
            rows = [(size, [cells[i] for i in order]) for size, cells in shuffled(rows)]
            paths.append(
                samples.wide_csv(Path(folder, f"{number}.csv"), [names[i] for i in order], rows)
            )
        assert samples.cells_of(ms.read_benchmarks(shuffled(paths))) == expected
