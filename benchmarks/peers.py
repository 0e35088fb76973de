"""The peers of `speed.py`: the same network in NumPy, in ONNX Runtime and in C.

Each is written as a careful user would write it, and shares no computation with the package.
"""

import ctypes
import math
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import NodeProto, TensorProto, helper, numpy_helper

from mlp_select.model.network import Layer, Network

PickFunction = Callable[[np.ndarray], np.ndarray]


def _features(sizes: np.ndarray) -> np.ndarray:
    clamped = np.minimum(sizes.T, np.array([[16384], [16384], [32], [16384]]))
    m, n, b, k = clamped.astype(np.float32)
    rm, rn, rb, rk = (clamped & 255).astype(np.float32)
    g, r = m * n * k / 1e9, (m * n + m * k + k * n) / 1e6
    return np.stack([m, n, k, b, np.log(m * n), rm, rn, rk, rb, g, r, g / r], axis=1)


def _logits(network: Network, features: np.ndarray) -> np.ndarray:
    x = (features - network.mean) / network.scale
    for linear1, linear2, res in network.blocks:
        hidden = np.maximum(x @ linear1.kernel + linear1.bias, 0)
        x = np.maximum(hidden @ linear2.kernel + linear2.bias + x @ res.kernel + res.bias, 0)
    return np.asarray(x @ network.dense.kernel + network.dense.bias)


def numpy_one(network: Network, m: int, n: int, k: int) -> int:
    """Pick for one size, by a plain forward pass in NumPy."""
    m, n, k = min(m, 16384), min(n, 16384), min(k, 16384)
    g, r = m * n * k / 1e9, (m * n + m * k + k * n) / 1e6
    features = [m, n, k, 1, math.log(m * n), m % 256, n % 256, k % 256, 1, g, r, g / r]
    return int(_logits(network, np.array(features, np.float32)).argmax())


def in_chunks(pick: PickFunction, rows: int) -> PickFunction:
    return lambda sizes: np.concatenate(
        [pick(sizes[i : i + rows]) for i in range(0, len(sizes), rows)]
    )


def numpy_picker(network: Network) -> PickFunction:
    return lambda sizes: _logits(network, _features(sizes)).argmax(axis=1)


def onnx_picker(network: Network) -> PickFunction:
    nodes: list[NodeProto] = []
    constants: list[TensorProto] = []

    def node(operator: str, *inputs: object, **attributes: int) -> str:
        names = []
        for value in inputs:
            if not isinstance(value, str):
                constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(constants)}"))
            names.append(value if isinstance(value, str) else constants[-1].name)
        nodes.append(helper.make_node(operator, names, [f"n{len(nodes)}"], **attributes))  # type: ignore[arg-type]
        return nodes[-1].output[0]

    def dense(layer: Layer, x: str) -> str:
        return node("Gemm", x, layer.kernel, layer.bias)

    x = node("Div", node("Sub", "features", network.mean), network.scale)
    for linear1, linear2, res in network.blocks:
        x = node(
            "Relu", node("Add", dense(linear2, node("Relu", dense(linear1, x))), dense(res, x))
        )
    picks = node("ArgMax", dense(network.dense, x), axis=1, keepdims=0)
    inputs = [helper.make_tensor_value_info("features", TensorProto.FLOAT, [None, 12])]
    outputs = [helper.make_tensor_value_info(picks, TensorProto.INT64, [None])]
    graph = helper.make_graph(nodes, "selector", inputs, outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    session = onnx_session(model.SerializeToString())
    return lambda sizes: session.run(None, {"features": _features(sizes)})[0]


def onnx_session(model: bytes) -> onnxruntime.InferenceSession:
    """Open a model on the cores that this process may use. The default ignores `taskset`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def c_pickers(network: Network, header: bytes, flags: Sequence[str]) -> dict[str, PickFunction]:
    """Return the exported header and the plain loop, both from one run of the compiler."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "selector.h").write_bytes(header)
        source, built = Path(__file__).with_name("plain_loop.c"), Path(folder, "picks.so")
        options = [*flags, "-shared", "-fPIC", "-I", folder, "-o", str(built), "-lm"]
        subprocess.run(["cc", str(source), *options], check=True)
        library = ctypes.CDLL(str(built))
    layers = [x for layer in network.layers for x in (layer.kernel.T.ravel(), layer.bias)]
    weights = np.concatenate([network.mean, network.scale, *layers], dtype=np.float32)
    widths = np.array(network.widths, np.int32)

    def picker(function: Callable[..., object], *arguments: object) -> PickFunction:
        def pick(sizes: np.ndarray) -> np.ndarray:
            picks = np.empty(len(sizes), np.int32)
            function(sizes.ctypes, len(sizes), picks.ctypes, *arguments)
            return picks

        return pick

    return {
        "header": picker(library.header_picks),
        "plain": picker(library.plain_picks, weights.ctypes, widths.ctypes, len(widths)),
    }
