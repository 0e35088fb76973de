import copy

import numpy as np
import pytest

import mlp_select as ms

VALUES = {"a": 2**62, "b": [1, 2], "c": 0.1, "d": [0.5, 2], "e": "1e5", "f": True}


def test_types_are_inferred_and_floats_are_float32():
    metadata = ms.Metadata(VALUES)
    assert [entry.type for entry in metadata.values()] == [
        "s64",
        "s64[]",
        "f32",
        "f32[]",
        "string",
        "bool",
    ]
    assert metadata.read("c", "f32") == float(np.float32(0.1))
    assert metadata.to_dict()["b"] == {"type": "s64[]", "value": [1, 2]}


def test_reading_as_another_type_is_an_error():
    with pytest.raises(TypeError, match="a is s64, not f32"):
        ms.Metadata(VALUES).read("a", "f32")


@pytest.mark.parametrize(
    "arguments",
    [
        ("a", 1.5),
        ("a", True),
        ("a", 1, "f32"),
        ("f", 1),
        ("e", 3),
        ("x", 2**63),
        ("x", 1e39),
        ("x", float("nan")),
        ("x", ["a"]),
        ("x", 1, "u8"),
        ("x", None),
    ],
)
def test_setting_another_type_is_an_error(arguments):
    with pytest.raises(TypeError):
        ms.Metadata(VALUES).set(*arguments)


def test_compare_copy_print_and_json():
    metadata = ms.Metadata(VALUES).set("empty", [], "f32[]")
    assert ms.Metadata.from_json(metadata.to_json()) == copy.deepcopy(metadata) == metadata
    assert hash(copy.copy(metadata)) == hash(metadata)
    assert metadata.set("a", 1) != metadata
    assert metadata.read("a", "s64") == 2**62
    assert ms.Metadata({"x": 1}) != ms.Metadata({"x": 1.0})
    assert repr(ms.Metadata({"x": 1})) == "Metadata(x: s64 = 1)"


@pytest.mark.parametrize("text", ["{", "[]", '{"a": 1}', '{"a": {"type": "s64", "value": "x"}}'])
def test_bad_json(text):
    with pytest.raises(ms.InputError, match="metadata"):
        ms.Metadata.from_json(text)
