"""Slow, plain versions of what Tensile does. Nothing here uses the package."""

import math
import re

import numpy as np
import yaml


def features(size):
    m, n, b, k = (min(x, cap) for x, cap in zip(size, (16384, 16384, 32, 16384), strict=True))
    g, r = m * n * k / 1e9, (m * n + m * k + k * n) / 1e6
    return np.array([m, n, k, b, math.log(m * n), m % 256, n % 256, k % 256, b % 256, g, r, g / r])


def logits(mlp, size):
    def layer(node, x):
        return np.array(node["weight"]).reshape(len(node["bias"]), -1) @ x + node["bias"]

    x = (features(size) - mlp["scaler"]["mean"]) / mlp["scaler"]["scale"]
    for block in mlp["res_blocks"]:
        hidden = np.maximum(layer(block["linear1"], x), 0)
        x = np.maximum(layer(block["linear2"], hidden) + layer(block["res"], x), 0)
    return layer(mlp["dense"], x)


def pick(scores, passes):
    """Both are in the order of the runtime's list."""
    entries = list(range(len(scores)))
    for i in range(1, len(entries)):
        if scores[entries[i]] > scores[entries[0]]:
            entries[0], entries[i] = entries[i], entries[0]
    return next((entry for entry in entries if passes[entry]), -1)


def _typed_as_tensile_does(node):
    if isinstance(node, yaml.MappingNode):
        return {key.value: _typed_as_tensile_does(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_typed_as_tensile_does(item) for item in node.value]
    if node.value.lower() in ("true", "yes", "false", "no"):
        return node.value.lower() in ("true", "yes")
    if not node.style and node.value in ("", "~", "null"):
        return None
    for number in (int, float):
        try:
            return number(node.value)
        except ValueError:
            pass
    return node.value


def check_logic_file(text, sources):
    """Assert every rule of the logic file's contract. `sources` are the original solutions."""
    events = list(yaml.parse(text, yaml.CBaseLoader))
    assert not any(getattr(event, "anchor", None) for event in events)
    assert sum(isinstance(event, yaml.DocumentStartEvent) for event in events) == 1
    logic = _typed_as_tensile_does(yaml.compose(text, yaml.CBaseLoader))
    pyyaml = yaml.load(text, yaml.CSafeLoader)

    assert re.fullmatch(r"\d+\.\d+\.\d+", logic["MinimumRequiredVersion"])
    assert (logic["LibraryType"], logic["PerfMetric"]) == ("MLPClassification", "ExperimentalMLP")
    assert isinstance(logic["ScheduleName"], str)
    assert logic.get("CUCount") is None or type(logic["CUCount"]) is int
    library, solutions = logic["Library"], logic["Solutions"]
    names = ("FreeSizeA", "FreeSizeB", "BatchSize", "BoundSize")
    assert library["problemFeatures"] == [{"type": name, "index": 0} for name in names]
    assert library["table"] == [0, len(solutions)]
    assert [x["SolutionIndex"] for x in solutions] == list(range(len(solutions)))
    assert all(x["ProblemType"] == logic["ProblemType"] for x in solutions)
    assert "gfx{}{}{:x}".format(*solutions[0]["ISA"]) == logic["ArchitectureName"]

    def content(solution):
        return {
            key: value
            for key, value in solution.items()
            if key not in ("SolutionIndex", "ProblemType")
        }

    originals = list(map(content, sources))
    assert all(content(x) in originals for x in pyyaml["Solutions"])
    for ours, theirs in zip(solutions, pyyaml["Solutions"], strict=True):
        for key in {"SolutionNameMin", "KernelNameMin", "CustomKernelName"} & set(ours):
            assert ours[key] == theirs[key]
            assert isinstance(ours[key], str)

    mlp = library["mlp"]
    assert mlp == pyyaml["Library"]["mlp"]
    assert set(mlp) == {"scaler", "res_blocks", "dense"}
    assert set(mlp["scaler"]) == {"mean", "scale"}
    assert all(set(block) == {"linear1", "linear2", "res"} for block in mlp["res_blocks"])
    layers = [mlp["dense"], *(layer for block in mlp["res_blocks"] for layer in block.values())]
    assert all(set(layer) == {"weight", "bias"} for layer in layers)
    for values in (values for part in (mlp["scaler"], *layers) for values in part.values()):
        assert all(type(x) is float and math.isfinite(x) for x in values)
    assert 0 not in mlp["scaler"]["scale"]
    assert len(logits(mlp, (64, 64, 1, 64))) == len(solutions)  # the shapes chain from 12 inputs
    return logic


def named_features(categories, row):
    """Return the features of an encoded problem. `categories` counts those of each dimension."""
    found = []
    for count, x in zip(categories, row, strict=True):
        trailing_zeros = len(bin(x)) - len(bin(x).rstrip("0")) if x else 0
        found += [x == i for i in range(count)] if count else [math.log2(1 + x), trailing_zeros]
    return np.array(found, float)


def network_logits(network, features):
    """Return the logits of weights that are laid out as in Flax, computed in float64."""
    x = (features - network.mean) / network.scale
    for (kernel1, bias1), (kernel2, bias2), (kernel, bias) in network.blocks:
        x = np.maximum(np.maximum(x @ kernel1 + bias1, 0) @ kernel2 + bias2 + x @ kernel + bias, 0)
    return x @ network.dense.kernel + network.dense.bias
