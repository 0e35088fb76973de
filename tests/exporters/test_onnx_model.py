import json
import sys

import exported
import numpy as np
import onnx
import onnxruntime
import pytest

import mlp_select as ms
from mlp_select.exporters.onnx_model import encode_onnx


def session_of(selector):
    model = encode_onnx(selector)
    onnx.checker.check_model(onnx.load_from_string(model), full_check=True)
    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


@pytest.mark.parametrize("name", ["trained", "foreign", "sparse", "blockless", "constant"])
def test_onnx_runtime_picks_as_the_selector_does(tuned, name):
    selector, sizes = exported.selectors(tuned)[name], exported.sizes()
    session = session_of(selector)
    picks, logits = session.run(["pick", "logits"], {"sizes": sizes})
    assert (picks.dtype, picks.shape, logits.dtype) == (np.int64, (len(sizes),), np.float32)
    exported.assert_same_picks(selector, sizes, picks)
    np.testing.assert_allclose(logits, selector.logits(sizes), rtol=1e-4, atol=1e-4)

    picks, logits = session.run(None, {"sizes": exported.INVALID})
    assert picks.tolist() == [-1] * len(exported.INVALID)
    assert np.isfinite(logits).all()
    assert [len(x) for x in session.run(None, {"sizes": sizes[:0]})] == [0, 0]


def test_a_model_of_named_dimensions_picks_as_the_selector_does_and_names_its_inputs():
    selector, problems = exported.named(), exported.problems()
    session = session_of(selector)
    picks, logits = session.run(None, {"sizes": problems})
    exported.assert_same_picks(selector, problems, picks)
    np.testing.assert_allclose(logits, selector.logits(problems), rtol=1e-4, atol=1e-4)
    assert session.run(["pick"], {"sizes": exported.INVALID_PROBLEMS})[0].tolist() == [-1] * 5

    metadata = {x: json.loads(y) for x, y in session.get_modelmeta().custom_metadata_map.items()}
    assert tuple(metadata["dimensions"]) == exported.SPACE.names
    assert metadata["categories"]["dtype"][:2] == ["bfloat16", "float16"]
    assert metadata["settings"][1] == {"BLOCK_M": 32, "EVEN": False, "f": 0.5, "mode": "007"}


def test_the_metadata_names_each_logit():
    selector = exported.foreign()
    metadata = session_of(selector).get_modelmeta().custom_metadata_map
    assert tuple(json.loads(metadata["kernels"])) == exported.NAMES
    assert tuple(json.loads(metadata["table"])) == selector.table


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ms.InputError, match=r"pip install onnx$"):
        encode_onnx(exported.foreign())
