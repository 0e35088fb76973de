import numpy as np
import pytest
import yaml
from samples import random_selector, write_yaml

import mlp_select as ms
from mlp_select.model.network import Layer
from mlp_select.rocm.mlp_classification import (
    decode_layer,
    encode_layer,
    encode_node,
)


def node():
    return encode_node(random_selector(4, ((8, 6), (5, 7))))


def test_a_layer_is_stored_output_by_output_and_reads_back():
    kernel = np.arange(6, dtype=np.float32).reshape(2, 3)
    stored = encode_layer(Layer(kernel, np.zeros(3, np.float32)))
    assert stored["weight"] == [0, 3, 1, 4, 2, 5]
    assert np.array_equal(decode_layer(stored).kernel, kernel)


def test_the_file_is_exactly_the_node_and_pyyaml_reads_floats(tmp_path):
    selector = random_selector(2, ())
    bias = np.array([1e-5, 3e20], np.float32)
    ms.save(
        selector.replace(
            network=selector.network._replace(dense=selector.network.dense._replace(bias=bias))
        ),
        tmp_path / "s",
    )
    stored = yaml.safe_load((tmp_path / "s/library.yaml").read_text())
    assert list(stored) == ["type", "table", "mlp", "problemFeatures"]
    assert stored["mlp"]["res_blocks"] == []
    assert stored["mlp"]["dense"]["bias"] == pytest.approx([1e-5, 3e20])
    assert {type(x) for x in stored["mlp"]["scaler"]["mean"]} == {float}


def test_optional_keys_integers_and_bare_exponents(tmp_path):
    stored = {"table": [7, 4], "mlp": encode_node(random_selector(2, ()))["mlp"]}
    stored["mlp"]["dense"]["bias"] = [3, "BARE"]
    (tmp_path / "x.yaml").write_text(yaml.safe_dump(stored).replace("BARE", "1e-05"))
    selector = ms.load(tmp_path / "x.yaml")
    assert selector.table == (7, 4)
    assert selector.network.dense.bias.tolist() == pytest.approx([3, 1e-5])


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("table", [], "table must list at least one"),
        ("table", [0, 1, 2], "mlp.dense gives 4 outputs, but table has 3"),
        ("table", [0, 1, 1, 2], "table[2] must be unique"),
        ("table.3", -1, "table[3] must be a solution index"),
        ("type", "Matching", "type must be MLPClassification"),
        ("problemFeatures.0.type", "BoundSize", "problemFeatures[0] must be"),
        ("mlp.extra", 1, "mlp.extra is not a key"),
        ("mlp.res_blocks", None, "mlp.res_blocks must be a list"),
        ("mlp.scaler.mean", [0.0] * 11, "mlp.scaler.mean has 11 entries"),
        ("mlp.scaler.scale.3", 0, "mlp.scaler.scale[3] must be a finite float32 other than 0"),
        ("mlp.scaler.scale.3", 1e-60, "mlp.scaler.scale[3]"),
        ("mlp.dense.bias.1", float("nan"), "mlp.dense.bias[1] must be a finite"),
        ("mlp.dense.bias.1", 1e39, "mlp.dense.bias[1] must be a finite"),
        ("mlp.dense.bias.1", "0.5", "mlp.dense.bias[1]"),
        ("mlp.dense.bias.1", True, "mlp.dense.bias[1]"),
        ("mlp.dense.weight", [[0.0] * 7] * 4, "mlp.dense.weight[0]"),
        ("mlp.dense.weight", [0.0] * 27, "mlp.dense.weight has 27 entries, not a multiple"),
        (
            "mlp.dense.weight",
            [0.0] * 24,
            "mlp.dense.weight takes 6 inputs, but res_blocks[1] gives 7",
        ),
        ("mlp.res_blocks.0.linear1.weight", [0.0] * 88, "takes 11 inputs, but the scaler gives 12"),
        ("mlp.res_blocks.0.linear2.weight", [0.0] * 42, "takes 7 inputs, but linear1 gives 8"),
        (
            "mlp.res_blocks.1.linear1.weight",
            [0.0] * 25,
            "mlp.res_blocks[1].linear1.weight takes 5 inputs, but res_blocks[0] gives 6",
        ),
        (
            "mlp.res_blocks.1.res",
            {"weight": [0.0] * 6, "bias": [0.0]},
            "mlp.res_blocks[1].res gives 1 outputs",
        ),
    ],
)
def test_each_fault_is_refused_with_its_key_path(tmp_path, path, value, message):
    stored = parent = node()
    *steps, last = (int(x) if x.isdigit() else x for x in path.split("."))
    for step in steps:
        parent = parent[step]
    parent[last] = value
    with pytest.raises(ms.InputError) as error:
        ms.load(write_yaml(tmp_path / "x.yaml", stored))
    assert message in str(error.value)
    assert str(error.value).startswith(str(tmp_path / "x.yaml"))


def test_all_faults_are_listed(tmp_path):
    stored = node()
    stored["table"] = []
    stored["mlp"]["scaler"]["scale"][0] = 0
    del stored["mlp"]["res_blocks"][1]["res"]
    with pytest.raises(ms.InputError) as error:
        ms.load(write_yaml(tmp_path / "x.yaml", stored))
    assert len(str(error.value).splitlines()) == 3


def test_nothing_invalid_is_written(tmp_path):
    selector = random_selector()
    broken = selector.replace(network=selector.network._replace(mean=np.full(12, np.nan)))
    with pytest.raises(ms.InputError, match=r"mlp.scaler.mean\[0\]"):
        ms.save(broken, tmp_path / "s")
    assert not list(tmp_path.iterdir())
