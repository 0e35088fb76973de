"""Convert between a selector and the `MLPClassification` node of a Tensile library.

Flax holds a layer's weights as an `[in, out]` matrix, and the file as a flat, row-major
`[out, in]`.

A node is checked before it is used, and each fault is listed with its key path. The check covers
what Tensile's reader refuses, and also what it accepts only to crash or to pick nonsense later.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from mlp_select import limits
from mlp_select.errors import InputError, quote, raise_faults, within
from mlp_select.model.network import Array, Block, Layer, Network
from mlp_select.model.selector import Selector, require_gemm
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.sizes import INT32_MAX
from mlp_select.problems.space import FEATURES


def kernel_shape(weights: int, biases: int) -> tuple[int, int]:
    """Return `(in, out)` from the lengths of `weight` and `bias`. The file stores no shape."""
    return weights // biases, biases


def encode_vector(values: Array) -> list[float]:
    """Return the values with nine significant digits, which preserve a float32."""
    return [float(f"{value:.9g}") for value in np.asarray(values, np.float32).ravel().tolist()]


def decode_vector(values: Sequence[float]) -> np.ndarray:
    """Return the values as float32. One that is too large becomes infinite."""
    with np.errstate(over="ignore"):
        return np.array(values, np.float64).astype(np.float32)


def encode_layer(layer: Layer) -> dict[str, list[float]]:
    """Return a layer as the file stores it."""
    return {"weight": encode_vector(np.asarray(layer.kernel).T), "bias": encode_vector(layer.bias)}


def decode_layer(node: Mapping[str, Any]) -> Layer:
    """Return the layer that the file stores."""
    inputs, outputs = kernel_shape(len(node["weight"]), len(node["bias"]))
    kernel = decode_vector(node["weight"]).reshape(outputs, inputs).T
    return Layer(np.ascontiguousarray(kernel), decode_vector(node["bias"]))


LIBRARY_TYPE = "MLPClassification"
PROBLEM_FEATURES = ("FreeSizeA", "FreeSizeB", "BatchSize", "BoundSize")
_LISTED = 10  # No more faulty entries of one list get a line each.

Faults = list[str]
Shape = tuple[int, int]


def _has_keys(faults: Faults, node: Any, path: str, keys: Sequence[str]) -> bool:
    """Note unknown keys, and return whether `node` is a mapping. Missing keys are noted later."""
    if not isinstance(node, dict):
        faults.append(f"{path} must be a mapping of {', '.join(keys)}, found {quote(node)}")
        return False
    faults += [f"{path}.{key} is not a key that Tensile reads" for key in node if key not in keys]
    return True


def _entry_faults(faults: Faults, values: list[Any], path: str, bad: Any, expected: str) -> None:
    faults += [f"{path}[{i}] must be {expected}, found {quote(values[i])}" for i in bad[:_LISTED]]
    if len(bad) > _LISTED:
        faults.append(f"{path} has {len(bad) - _LISTED} more such entries")


def _length(faults: Faults, values: Any, path: str, *, nonzero: bool = False) -> int | None:
    """Check a flat list of finite float32 numbers, and return its length if it is a list."""
    if not isinstance(values, list) or not values:
        faults.append(f"{path} must be a list of numbers, found {quote(values)}")
        return None
    numbers = decode_vector([x if type(x) in (int, float) else np.nan for x in values])
    bad = ~np.isfinite(numbers) | (nonzero & (numbers == 0))
    expected = "a finite float32 other than 0" if nonzero else "a finite float32"
    _entry_faults(faults, values, path, np.flatnonzero(bad), expected)
    return len(values)


def _layer_shape(faults: Faults, layer: Any, path: str) -> Shape | None:
    if not _has_keys(faults, layer, path, ("weight", "bias")):
        return None
    weights = _length(faults, layer.get("weight"), f"{path}.weight")
    biases = _length(faults, layer.get("bias"), f"{path}.bias")
    if weights is None or biases is None:
        return None
    if weights % biases:
        faults.append(
            f"{path}.weight has {weights} entries, not a multiple of the {biases} in {path}.bias"
        )
        return None
    return kernel_shape(weights, biases)


def _check_input(faults: Faults, shape: Shape | None, path: str, given: tuple[str, Any]) -> None:
    giver, width = given
    if shape and width and shape[0] != width:
        faults.append(f"{path}.weight takes {shape[0]} inputs, but {giver} gives {width}")


def _block_width(faults: Faults, block: Any, path: str, given: tuple[str, Any]) -> int | None:
    names = ("linear1", "linear2", "res")
    if not _has_keys(faults, block, path, names):
        return None
    first, second, res = (_layer_shape(faults, block.get(x), f"{path}.{x}") for x in names)
    _check_input(faults, first, f"{path}.linear1", given)
    _check_input(faults, second, f"{path}.linear2", ("linear1", first and first[1]))
    _check_input(faults, res, f"{path}.res", given)
    if second and res and second[1] != res[1]:
        faults.append(f"{path}.res gives {res[1]} outputs, but {path}.linear2 gives {second[1]}")
        return None
    shape = second or res
    return shape[1] if shape else None


def _check_scaler(faults: Faults, scaler: Any, path: str) -> None:
    if _has_keys(faults, scaler, path, ("mean", "scale")):
        for key in ("mean", "scale"):
            length = _length(faults, scaler.get(key), f"{path}.{key}", nonzero=key == "scale")
            if length not in (None, FEATURES):
                faults.append(f"{path}.{key} has {length} entries, but Tensile has 12 features")


def _weight_count(node: Any) -> int:
    if isinstance(node, dict):
        return sum(map(_weight_count, node.values()))
    if isinstance(node, list):
        return sum(map(_weight_count, node)) if node and isinstance(node[0], dict) else len(node)
    return 0


def _logit_count(faults: Faults, mlp: Any, path: str) -> int | None:
    if not _has_keys(faults, mlp, path, ("scaler", "res_blocks", "dense")):
        return None
    limits.check(_weight_count(mlp), limits.WEIGHTS, f"weights in {path}")
    _check_scaler(faults, mlp.get("scaler"), f"{path}.scaler")
    given: tuple[str, int | None] = ("the scaler", FEATURES)
    blocks = mlp.get("res_blocks")
    if not isinstance(blocks, list):
        faults.append(f"{path}.res_blocks must be a list, even if empty, found {quote(blocks)}")
        blocks, given = [], ("", None)
    limits.check(len(blocks), limits.BLOCKS, f"blocks in {path}.res_blocks")
    for i, block in enumerate(blocks):
        given = (f"res_blocks[{i}]", _block_width(faults, block, f"{path}.res_blocks[{i}]", given))
    dense = _layer_shape(faults, mlp.get("dense"), f"{path}.dense")
    _check_input(faults, dense, f"{path}.dense", given)
    return dense[1] if dense else None


def _check_table(faults: Faults, table: Any, path: str, known: Collection[int] | None) -> None:
    if not isinstance(table, list) or not table:
        faults.append(f"{path} must list at least one solution index, found {quote(table)}")
        return
    valid = {i: x for i, x in enumerate(table) if type(x) is int and 0 <= x <= INT32_MAX}
    bad = [i for i in range(len(table)) if i not in valid]
    _entry_faults(faults, table, path, bad, "a solution index, from 0 up")
    uses = Counter(valid.values())
    _entry_faults(faults, table, path, [i for i, x in valid.items() if uses[x] > 1], "unique")
    if known is not None:
        unknown = [i for i, x in valid.items() if x not in known]
        _entry_faults(faults, table, path, unknown, "the index of a known solution")


def _check_features(faults: Faults, features: Any, path: str) -> None:
    if not isinstance(features, list) or len(features) != len(PROBLEM_FEATURES):
        faults.append(f"{path} must list {', '.join(PROBLEM_FEATURES)}, found {quote(features)}")
        return
    for i, (feature, name) in enumerate(zip(features, PROBLEM_FEATURES, strict=True)):
        if feature != {"type": name, "index": 0} or type(feature["index"]) is not int:
            faults.append(f"{path}[{i}] must be {{type: {name}, index: 0}}")


def node_faults(
    node: Any, *, path: str = "", known: Collection[int] | None = None, built: bool = False
) -> Faults:
    """Return the faults of a node whose keys are at `path`.

    `known` holds the solution indices that exist, if that is known. A node that is `built` into a
    logic or runtime file must have its `problemFeatures`.
    """
    if not isinstance(node, dict):
        return [f"{path.rstrip('.') or 'the library'} must be a mapping, found {quote(node)}"]
    faults: Faults = []
    if node.get("type", LIBRARY_TYPE) != LIBRARY_TYPE:
        faults.append(f"{path}type must be {LIBRARY_TYPE}, found {quote(node['type'])}")
    table = node.get("table")
    _check_table(faults, table, f"{path}table", known)
    logits = _logit_count(faults, node.get("mlp"), f"{path}mlp")
    if logits and isinstance(table, list) and table and logits != len(table):
        faults.append(
            f"{path}mlp.dense gives {logits} outputs, but {path}table has {len(table)} solutions"
        )
    if built or "problemFeatures" in node:
        _check_features(faults, node.get("problemFeatures"), f"{path}problemFeatures")
    return faults


def _encode_network(network: Network) -> dict[str, Any]:
    for layer in network.layers:  # The file's flat layout would hide this fault.
        if layer.kernel.shape[1:] != layer.bias.shape or layer.bias.ndim != 1:
            raise InputError(f"a kernel {layer.kernel.shape} has a bias {layer.bias.shape}")
    return {
        "scaler": {
            "mean": encode_vector(network.mean),
            "scale": encode_vector(network.scale),
        },
        "res_blocks": [
            {name: encode_layer(layer) for name, layer in block._asdict().items()}
            for block in network.blocks
        ],
        "dense": encode_layer(network.dense),
    }


def encode_node(selector: Selector) -> dict[str, Any]:
    """Return a selector's node, once it is checked. Every writer gets its node from here."""
    require_gemm(selector, "a Tensile library")
    with within("the selector cannot be written"):
        node = {
            "type": LIBRARY_TYPE,
            "table": list(selector.table),
            "mlp": _encode_network(selector.network),
            "problemFeatures": [{"type": name, "index": 0} for name in PROBLEM_FEATURES],
        }
        raise_faults(node_faults(node))
    return node


def decode_network(mlp: dict[str, Any]) -> Network:
    """Return the network of an `mlp` mapping that has been checked."""
    return Network(
        decode_vector(mlp["scaler"]["mean"]),
        decode_vector(mlp["scaler"]["scale"]),
        tuple(
            Block(*(decode_layer(block[name]) for name in Block._fields))
            for block in mlp["res_blocks"]
        ),
        decode_layer(mlp["dense"]),
    )


def decode_node(node: Any, *, known: Collection[int] | None = None) -> Selector:
    """Return the selector of a bare node, which names no kernels. Logit i scores `table[i]`."""
    raise_faults(node_faults(node, known=known))
    kernels = tuple(Kernel(f"solution {index}") for index in node["table"])
    return Selector(decode_network(node["mlp"]), kernels, tuple(node["table"]))


def logit_order(logits: Sequence[Any], paths: Sequence[str]) -> list[int]:
    """Return the solutions' positions in the order of their logits. `paths` are for errors."""
    owner: dict[int, int] = {}
    faults = []
    for position, (logit, path) in enumerate(zip(logits, paths, strict=True)):
        if type(logit) is not int or not 0 <= logit < len(logits):
            faults.append(f"{path} must be a logit, 0 to {len(logits) - 1}, found {quote(logit)}")
        elif owner.setdefault(logit, position) != position:
            faults.append(f"{path} repeats {logit}; the runtime breaks that tie unpredictably")
    raise_faults(faults)
    return [owner[logit] for logit in range(len(logits))]
