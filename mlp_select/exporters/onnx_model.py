"""A selector as an ONNX model. Encoded problems go in as `sizes`; `pick` and `logits` come out."""

from __future__ import annotations

import json
from functools import reduce
from importlib.util import find_spec
from operator import and_
from typing import TYPE_CHECKING

import numpy as np

from mlp_select import __version__
from mlp_select.errors import InputError
from mlp_select.exporters.portable import portable
from mlp_select.model.network import forward
from mlp_select.model.pick import NONE, pick_among_valid, pick_positions, runtime_order
from mlp_select.model.selector import Selector
from mlp_select.problems.predicates import ANY_SIZE, passes, stack
from mlp_select.problems.sizes import INT32_MAX

if TYPE_CHECKING:
    from mlp_select.exporters.onnx_graph import GraphValue

_IR_VERSION = 8
_GEMM_OPSET = 17  # This is ONNX 1.12, which runtimes from 2022 on can load.
_OPSET = 18  # The alignment of a number needs BitwiseAnd, which came with ONNX 1.13.
_LOW_BITS = 0xFFFF


def _pick_and_logits(selector: Selector, problems: GraphValue) -> tuple[GraphValue, GraphValue]:
    """Add the selector to the graph. The picks are `[rows, 1]`."""
    from mlp_select.exporters.onnx_graph import ONNX, XP

    parts, space = portable(selector), selector.space
    in_range = problems >= space.lowest
    if not space.is_gemm:
        in_range &= problems <= [dimension.largest for dimension in space.dimensions]
    narrow = XP.where(in_range, problems, space.lowest)
    if space.is_gemm:  # This is `problems.sizes.as_int32`.
        folded = narrow % (_LOW_BITS + 1) + (INT32_MAX - _LOW_BITS)
        narrow = XP.where(narrow <= INT32_MAX, narrow, folded)
    dimensions, verdicts = (
        [XP.take(x, [i], axis=1) for i in range(len(space.dimensions))]
        for x in (narrow.astype(np.int32), in_range)
    )

    logits = forward(parts.network, space, dimensions, ONNX, parts.ranges)
    accepts, order = np.ones((1, len(selector.table)), bool), runtime_order(selector.table)
    if has_rules := parts.rules != [ANY_SIZE]:
        accepts = XP.take(passes(stack(parts.rules), dimensions), parts.rule_of, axis=1)
    if selector.validity:
        valid = selector.validity(dimensions)
        positions = pick_among_valid(logits, accepts, valid, order, XP)
    elif has_rules:
        positions = pick_positions(logits, accepts, order, XP)
    else:
        positions = XP.argmax(logits, axis=1, keepdims=True)
    has_pick = reduce(and_, verdicts, positions > NONE)
    return XP.where(has_pick, XP.take(np.array(selector.table), positions, axis=0), NONE), logits


def _properties(selector: Selector) -> dict[str, str]:
    """Return what a caller needs to encode a problem and to read a pick, each as JSON."""
    properties = {
        "kernels": selector.kernels,
        "table": selector.table,
        "settings": [kernel.known_settings for kernel in selector.solutions],
        "dimensions": selector.space.names,
        "categories": {x.name: x.categories for x in selector.space.dimensions if x.categories},
    }
    if selector.constraints:
        properties["constraints"] = selector.constraints
    return {name: json.dumps(value) for name, value in properties.items()}


def encode_onnx(selector: Selector) -> bytes:
    """Return a model whose outputs `pick` and `logits` are what the selector's methods give."""
    if find_spec("onnx") is None:
        raise InputError("writing ONNX needs the package onnx: pip install onnx")
    from onnx import TensorProto, helper

    from mlp_select.exporters.onnx_graph import Graph, GraphValue

    graph, space = Graph(), selector.space
    pick, logits = _pick_and_logits(selector, GraphValue(graph, "sizes", np.int64))
    graph.add("Squeeze", pick, np.array([1], np.int64), dtype=np.int64, name="pick")
    graph.add("Identity", logits, dtype=np.float32, name="logits")

    describe = helper.make_tensor_value_info
    inputs = [describe("sizes", TensorProto.INT64, ["rows", len(space.names)], str(space)[1:-1])]
    outputs = [
        describe("pick", TensorProto.INT64, ["rows"], "the solution index, or -1 for none"),
        describe("logits", TensorProto.FLOAT, ["rows", len(selector.table)]),
    ]
    model = helper.make_model(
        helper.make_graph(graph.nodes, selector.problem.key, inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", _GEMM_OPSET if space.is_gemm else _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="mlp-select",
        producer_version=__version__,
    )
    helper.set_model_props(model, _properties(selector))
    return model.SerializeToString()
