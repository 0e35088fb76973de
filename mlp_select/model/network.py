"""Tensile's residual MLP: its weights as immutable arrays, and its forward pass.

Inference uses these arrays directly, because importing Flax also imports optax. The forward pass
is written once, over layers that can be called. The Flax modules give it their `nnx.Linear`, and
`layers_of` makes such layers from plain weights for NumPy, JAX and ONNX.

A network can also be rearranged to compute the same logits with less work. That looks only at the
weights, so a network from elsewhere or a pruned one gains as well.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import le
from typing import TYPE_CHECKING, Any, NamedTuple, Union, cast

import numpy as np

from mlp_select import limits
from mlp_select.errors import raise_faults
from mlp_select.model.pytrees import Pytree
from mlp_select.problems.predicates import Number
from mlp_select.problems.sizes import INT32_MAX, Size
from mlp_select.problems.space import Space

if TYPE_CHECKING:
    import jax

Array = Union["jax.Array", np.ndarray]


class Layer(NamedTuple):
    """The weights of Tensile's DenseLayer."""

    kernel: Array  # [in, out], as in Flax
    bias: Array  # [out]


class Block(NamedTuple):
    """The weights of Tensile's ResBlock."""

    linear1: Layer
    linear2: Layer
    res: Layer


class Network(NamedTuple):
    """The weights of Tensile's network: a scaler, residual blocks and a final layer.

    The features of a problem become `x = (features - mean) / scale`. Each block then computes
    `x = relu(linear2(relu(linear1(x))) + res(x))`, and `dense(x)` gives a logit for each kernel.
    A layer is `x @ kernel + bias`.

    >>> import mlp_select as ms
    >>> network = ms.MLPNet.create(blocks=[(8, 6)], kernels=3).weights()
    >>> network.widths, network.dense.kernel.shape, network.macs
    (((8, 6),), (6, 3), 234)
    """

    mean: Array  # [features]
    scale: Array  # [features]
    blocks: tuple[Block, ...]
    dense: Layer

    @property
    def layers(self) -> tuple[Layer, ...]:
        """Every layer, in order."""
        return (*(layer for block in self.blocks for layer in block), self.dense)

    @property
    def widths(self) -> tuple[tuple[int, int], ...]:
        """The hidden and the output width of each block."""
        return tuple((len(block.linear1.bias), len(block.res.bias)) for block in self.blocks)

    @property
    def macs(self) -> int:
        """The multiply-adds of one forward pass."""
        return sum(layer.kernel.size for layer in self.layers)


def count_macs(inputs: int, widths: Sequence[tuple[int, int]], outputs: int) -> int:
    """Return the multiply-adds of blocks with these widths and of a final layer."""
    total = 0
    for hidden, out in widths:
        total += inputs * hidden + hidden * out + inputs * out
        inputs = out
    return total + inputs * outputs


class Box(NamedTuple):
    """The sizes from `low` to `high` in (M, N, batch, K), both ends included."""

    low: Size = (1, 1, 1, 1)
    high: Size = (INT32_MAX, INT32_MAX, INT32_MAX, INT32_MAX)

    def holds(self, size: Sequence[Number]) -> Number:
        """Return whether a size is in the box. It is four numbers within int32, or four arrays."""
        inside = size[0] >= 1  # A bound that no size can pass is not worth a comparison.
        for x, low, high in zip(size, self.low, self.high, strict=True):
            inside = inside & (x >= low) if low > 1 else inside
            inside = inside & (x <= high) if high < INT32_MAX else inside
        return inside

    def intersection(self, other: "Box") -> "Box | None":
        """Return the sizes that are in both boxes, or None if there are none."""
        low, high = tuple(map(max, self.low, other.low)), tuple(map(min, self.high, other.high))
        return Box(cast(Size, low), cast(Size, high)) if all(map(le, low, high)) else None


@dataclass(frozen=True, eq=False)
class Ranges(Pytree):
    """Boxes that do not overlap, and what each adds to the biases of the block `block`.

    This is how one network tells apart sizes that Tensile's clamp makes equal. A deployed library
    can hold a row for each box, each with its own copy of the network. Training gives one block an
    extra input for each box. That input is 0 or 1, so the copies differ only in the biases of that
    block. A size in no box gets the plain network.
    """

    _arrays = ("linear1", "res")

    linear1: Array  # [boxes, hidden]
    res: Array  # [boxes, out]
    boxes: tuple[Box, ...]
    block: int

    def box_of(self, size: Sequence[int]) -> int | None:
        """Return the position of the box that holds one size, or None."""
        m, n, batch, k = size
        for position, (low, high) in enumerate(self.boxes):  # `holds` would double `select`'s time.
            if (
                low[0] <= m <= high[0]
                and low[1] <= n <= high[1]
                and low[2] <= batch <= high[2]
                and low[3] <= k <= high[3]
            ):
                return position
        return None

    def folded(self, network: Network, box: int) -> Network:
        """Return the network with one box's biases added, which serves the sizes in that box."""
        linear1, _, res = block = network.blocks[self.block]
        block = block._replace(
            linear1=Layer(linear1.kernel, linear1.bias + self.linear1[box]),
            res=Layer(res.kernel, res.bias + self.res[box]),
        )
        blocks = (*network.blocks[: self.block], block, *network.blocks[self.block + 1 :])
        return network._replace(blocks=blocks)


Tensor = Any  # An array of NumPy or JAX, or a value in an ONNX graph. They share no static type.


class Ops(NamedTuple):
    """How one array library computes with activations, which hold a vector for each problem.

    `NUMPY` is defined here, JAX's in `pick_jax.py`, and ONNX's in `exporters/onnx_graph.py`.
    """

    xp: Any  # The namespace of elementwise functions, such as `numpy`.
    stack: Callable[[Sequence[Tensor]], Tensor]  # Joins one array for each unit into activations.
    matmul: Callable[[Tensor, Array], Tensor]  # Multiplies activations by a kernel `[in, out]`.
    broadcast: Callable[[Array, Tensor], Tensor]  # Shapes a vector `[units]` like activations.
    relu: Callable[[Tensor], Tensor]


NUMPY = Ops(
    np,
    stack=partial(np.stack, axis=-1),
    matmul=np.matmul,
    broadcast=lambda vector, _: np.asarray(vector),
    relu=lambda x: np.maximum(x, 0),
)


Step = Callable[[Tensor], Tensor]  # A layer that can be called.


def res_block(x: Tensor, linear1: Step, linear2: Step, res: Step, relu: Step) -> Tensor:
    """Apply Tensile's ResBlock."""
    return relu(linear2(relu(linear1(x))) + res(x))


def run_layers(layers: Iterable[Step], x: Tensor) -> Tensor:
    """Apply layers one after another."""
    for layer in layers:
        x = layer(x)
    return x


def _dense(layer: Layer, ops: Ops, shift: Tensor | None = None) -> Step:
    """Return Tensile's DenseLayer with these weights. `shift` is added to its outputs."""

    def apply(x: Tensor) -> Tensor:
        product = ops.matmul(x, layer.kernel)
        outputs = product + ops.broadcast(layer.bias, product)
        return outputs if shift is None else outputs + shift

    return apply


def layers_of(
    network: Network, ops: Ops, ranges: Ranges | None = None, size: Sequence[Tensor] = ()
) -> list[Step]:
    """Return the scaler, each block and the final layer. With `ranges`, they are for `size`."""

    def scaler(x: Tensor) -> Tensor:
        return (x - ops.broadcast(network.mean, x)) / ops.broadcast(network.scale, x)

    def block_at(number: int, block: Block) -> Step:
        hidden_shift = res_shift = None
        if ranges is not None and number == ranges.block:
            inside = ops.stack([ops.xp.float32(box.holds(size)) for box in ranges.boxes])
            hidden_shift, res_shift = (ops.matmul(inside, x) for x in (ranges.linear1, ranges.res))
        return partial(
            res_block,
            linear1=_dense(block.linear1, ops, hidden_shift),
            linear2=_dense(block.linear2, ops),
            res=_dense(block.res, ops, res_shift),
            relu=ops.relu,
        )

    blocks = [block_at(number, block) for number, block in enumerate(network.blocks)]
    return [scaler, *blocks, _dense(network.dense, ops)]


def forward(
    network: Network,
    space: Space,
    problem: Sequence[Tensor],
    ops: Ops = NUMPY,
    ranges: Ranges | None = None,
) -> Tensor:
    """Return a logit for each kernel. `problem` holds one array for each dimension."""
    features = ops.stack(space.features(problem, ops.xp))
    return run_layers(layers_of(network, ops, ranges, problem), features)


def named_arrays(network: Network) -> dict[str, Array]:
    """Return every array of a network by its path, such as `blocks.0.linear1.kernel`."""
    layers = {
        f"blocks.{number}.{name}": layer
        for number, block in enumerate(network.blocks)
        for name, layer in block._asdict().items()
    }
    arrays = {"mean": network.mean, "scale": network.scale}
    for path, layer in {**layers, "dense": network.dense}.items():
        arrays |= {f"{path}.kernel": layer.kernel, f"{path}.bias": layer.bias}
    return arrays


def from_named_arrays(arrays: dict[str, np.ndarray]) -> Network:
    """Return the network that `named_arrays` took apart. A missing array raises `KeyError`."""

    def layer(path: str) -> Layer:
        return Layer(arrays[f"{path}.kernel"], arrays[f"{path}.bias"])

    count = len({path.split(".")[1] for path in arrays if path.startswith("blocks.")})
    blocks = (Block(*(layer(f"blocks.{i}.{x}") for x in Block._fields)) for i in range(count))
    return Network(arrays["mean"], arrays["scale"], tuple(blocks), layer("dense"))


def _expected_shapes(network: Network, inputs: int, outputs: int) -> Iterator[tuple[int, ...]]:
    """Yield the shape that each array must have, in the order of `named_arrays`."""
    yield from ((inputs,), (inputs,))
    for block in network.blocks:
        hidden, out = block.linear1.bias.size, block.res.bias.size
        yield from ((inputs, hidden), (hidden,), (hidden, out), (out,), (inputs, out), (out,))
        inputs = out
    yield from ((inputs, outputs), (outputs,))


def checked_network(network: Network, inputs: int, outputs: int) -> Network:
    """Return a network as float32 NumPy arrays, or raise an `InputError` that lists its faults."""
    limits.check(len(network.blocks), limits.BLOCKS, "blocks")
    limits.check(network.macs, limits.WEIGHTS, "weights")
    with np.errstate(over="ignore"):
        arrays = {path: np.asarray(x, np.float32) for path, x in named_arrays(network).items()}
    faults = []
    shapes = _expected_shapes(network, inputs, outputs)
    for (path, array), shape in zip(arrays.items(), shapes, strict=True):
        if array.shape != shape or not array.size:
            faults.append(f"{path} must have the shape {list(shape)}, found {list(array.shape)}")
        if not np.isfinite(array).all():
            faults.append(f"{path} must hold finite float32 numbers")
    if not arrays["scale"].all():
        faults.append("scale must not hold 0")
    raise_faults(faults)
    return from_named_arrays(arrays)


def _used(*kernels: Array) -> np.ndarray:
    """Return which inputs of these layers have a weight. One is always kept, so none is empty."""
    used = np.count_nonzero(np.hstack(kernels), axis=1) > 0
    used[0] |= not used.any()
    return used


def _cut(layer: Layer, inputs: np.ndarray, outputs: np.ndarray) -> Layer:
    return Layer(np.asarray(layer.kernel)[np.ix_(inputs, outputs)], np.asarray(layer.bias)[outputs])


def without_unused_units(network: Network, ranges: Ranges | None) -> tuple[Network, Ranges | None]:
    """Return the network and its ranges in NumPy, without the units that no logit depends on.

    Training gives no weight to an input that never varied, such as the batch in unbatched data.
    """
    every_feature = np.ones(len(network.mean), bool)
    outputs = _used(network.dense.kernel) if network.blocks else every_feature
    dense = _cut(network.dense, outputs, np.ones(len(network.dense.bias), bool))
    blocks: list[Block] = []
    for number, block in reversed(list(enumerate(network.blocks))):
        linear1, linear2, res = (np.asarray(layer.kernel) for layer in block)
        hidden = _used(linear2[:, outputs])
        inputs = _used(linear1[:, hidden], res[:, outputs]) if number else every_feature
        cut = Block(
            _cut(block.linear1, inputs, hidden),
            _cut(block.linear2, hidden, outputs),
            _cut(block.res, inputs, outputs),
        )
        blocks.insert(0, cut)
        if ranges is not None and ranges.block == number:
            shifts = np.asarray(ranges.linear1)[:, hidden], np.asarray(ranges.res)[:, outputs]
            ranges = Ranges(*shifts, ranges.boxes, number)
        outputs = inputs
    mean, scale = np.asarray(network.mean), np.asarray(network.scale)
    return Network(mean, scale, tuple(blocks), dense), ranges


def features_read(network: Network) -> np.ndarray:
    """Return which features have a weight. A constructed encoder needs fewer than half of them."""
    if not network.blocks:
        return _used(network.dense.kernel)
    return _used(network.blocks[0].linear1.kernel, network.blocks[0].res.kernel)


def joined(block: Block) -> Layer:
    """Return `res` and `linear2` as one layer, which reads the inputs and then the hidden units."""
    return Layer(
        np.vstack([block.res.kernel, block.linear2.kernel]), block.res.bias + block.linear2.bias
    )
