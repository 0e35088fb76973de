"""Convert between a selector and the `MLPClassification` node of a Tensile library."""

from collections.abc import Collection, Sequence
from typing import Any

from mlp_select.errors import InputError, quote, raise_faults, within
from mlp_select.gemm.kernels import Kernel
from mlp_select.inference.picker import require_gemm
from mlp_select.inference.selector import Selector
from mlp_select.network.weights import Block, Network
from mlp_select.tensile import layout
from mlp_select.tensile.validation import LIBRARY_TYPE, PROBLEM_FEATURES, node_faults


def _encode_network(network: Network) -> dict[str, Any]:
    for layer in network.layers:  # The file's flat layout would hide this fault.
        if layer.kernel.shape[1:] != layer.bias.shape or layer.bias.ndim != 1:
            raise InputError(f"a kernel {layer.kernel.shape} has a bias {layer.bias.shape}")
    return {
        "scaler": {
            "mean": layout.encode_vector(network.mean),
            "scale": layout.encode_vector(network.scale),
        },
        "res_blocks": [
            {name: layout.encode_layer(layer) for name, layer in block._asdict().items()}
            for block in network.blocks
        ],
        "dense": layout.encode_layer(network.dense),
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
        layout.decode_vector(mlp["scaler"]["mean"]),
        layout.decode_vector(mlp["scaler"]["scale"]),
        tuple(
            Block(*(layout.decode_layer(block[name]) for name in Block._fields))
            for block in mlp["res_blocks"]
        ),
        layout.decode_layer(mlp["dense"]),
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
