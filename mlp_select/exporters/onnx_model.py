"""A selector as an ONNX model: int64 `sizes` `[rows, 4]` in; `pick` and `logits` out."""

from __future__ import annotations

import json
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from mlp_select import __version__
from mlp_select.errors import InputError
from mlp_select.exporters.portable import Portable, portable
from mlp_select.gemm.predicates import ANY_SIZE, passes, stack
from mlp_select.gemm.sizes import CLAMP, INT32_MAX
from mlp_select.inference.pick_rule import NONE, runtime_order
from mlp_select.inference.selector import Selector
from mlp_select.network.ranges import Box
from mlp_select.network.weights import Layer
from mlp_select.space.features import formulas

if TYPE_CHECKING:
    from mlp_select.exporters.onnx_graph import Value

_OPSET, _IR_VERSION = 17, 8  # of ONNX 1.12, so that runtimes from 2022 on load the model
_LOW_BITS = 0xFFFF


def _as_int32(sizes: Value) -> Value:
    """`gemm.sizes.as_int32`, with 1 for a dimension below that."""
    positive = sizes.where(sizes >= 1, 1)
    folded = positive % (_LOW_BITS + 1) + (INT32_MAX - _LOW_BITS)
    return positive.where(positive <= INT32_MAX, folded).astype(np.int32)


def _layer(layer: Layer, x: Value) -> Value:
    return x.apply("Gemm", layer.kernel, layer.bias)


def _logits(parts: Portable, size: Sequence[Value]) -> Value:
    network, ranges = parts.network, parts.ranges
    floats = (x.astype(np.float32) for x in size)
    m, n, b, k = (x.apply("Min", x.like(cap)) for x, cap in zip(floats, CLAMP, strict=True))
    first, *rest = formulas(m, n, b, k, type(m))
    x = (first.apply("Concat", *rest, axis=1) - network.mean) / network.scale
    for number, block in enumerate(network.blocks):
        hidden, out = _layer(block.linear1, x), _layer(block.res, x)
        if ranges is not None and number == ranges.block:
            lows, highs = np.array(ranges.boxes).transpose(1, 2, 0)
            inside = Box(tuple(lows), tuple(highs)).holds(size).astype(np.float32)
            hidden += inside.apply("MatMul", np.float32(ranges.linear1))
            out += inside.apply("MatMul", np.float32(ranges.res))
        x = (_layer(block.linear2, hidden.apply("Relu")) + out).apply("Relu")
    return _layer(network.dense, x)


def _fallback(scores: Value, accepts: Value, count: int) -> Value:
    """That of `pick_rule.pick_one`. The inputs and the result follow the runtime's list."""
    positions = np.arange(count)
    first = accepts.argmax()
    later = accepts.where(first < positions, 0).argmax()
    second = later.where(later > first, first)
    still_leads = scores.where(second >= positions, -np.inf).argmax() == first
    return second.where(still_leads, first)


def _pick(parts: Portable, table: Sequence[int], logits: Value, size: Sequence[Value]) -> Value:
    """Solution indices, `[rows, 1]`."""

    def look_up(entries: np.ndarray, positions: Value) -> Value:
        return logits.graph.add("Gather", entries.astype(np.int64), positions, dtype=np.int64)

    if parts.rules == [ANY_SIZE]:
        return look_up(np.array(table), logits.argmax())
    order = runtime_order(table)
    accepts = passes(stack(parts.rules), size).astype(np.float32).columns(parts.rule_of[order])

    def is_accepted(position: Value) -> Value:
        return accepts.apply("GatherElements", position, axis=1) > 0

    top = look_up(np.argsort(order), logits.argmax())
    position = top.where(is_accepted(top), _fallback(logits.columns(order), accepts, len(order)))
    return look_up(np.sort(table), position).where(is_accepted(position), NONE)


def encode_onnx(selector: Selector) -> bytes:
    """A model whose outputs `pick` and `logits` are what the selector's methods give."""
    if find_spec("onnx") is None:
        raise InputError("writing ONNX needs the onnx extra: pip install 'mlp-select[onnx]'")
    from onnx import TensorProto, helper

    from mlp_select.exporters.onnx_graph import Graph, Value

    parts, graph = portable(selector), Graph()
    sizes = Value(graph, "sizes", np.int64)
    narrow = _as_int32(sizes)
    size = [narrow.columns([i]) for i in range(4)]
    logits = _logits(parts, size)
    is_valid = (sizes >= 1).astype(np.float32).apply("ReduceMin", axes=[1]) > 0
    pick = _pick(parts, selector.table, logits, size).where(is_valid, NONE)
    graph.add("Squeeze", pick, np.array([1], np.int64), dtype=np.int64, name="pick")
    graph.add("Identity", logits, dtype=np.float32, name="logits")

    describe = helper.make_tensor_value_info
    inputs = [describe("sizes", TensorProto.INT64, ["rows", 4], "M, N, batch, K")]
    outputs = [
        describe("pick", TensorProto.INT64, ["rows"], "the solution index, or -1 for none"),
        describe("logits", TensorProto.FLOAT, ["rows", len(selector.table)]),
    ]
    model = helper.make_model(
        helper.make_graph(graph.nodes, selector.problem.key, inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="mlp-select",
        producer_version=__version__,
    )
    named = {"kernels": json.dumps(selector.kernels), "table": json.dumps(selector.table)}
    helper.set_model_props(model, named)
    return model.SerializeToString()
