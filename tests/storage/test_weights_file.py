"""The folder of a selector with named dimensions."""

import hashlib
import json

import exported
import numpy as np
import pytest
import yaml
from samples import random_selector

import mlp_select as ms
from mlp_select.model.selector import Provenance, pack_sizes


@pytest.fixture
def folder(tmp_path):
    ms.save(exported.named(), tmp_path / "selector")
    return tmp_path / "selector"


def test_a_selector_round_trips_whole_and_to_the_same_bytes(tmp_path):
    provenance = Provenance(packed_sizes=pack_sizes(exported.problems(7)), overrides={"a": [1]})
    selector = exported.named().replace(provenance=provenance)
    ms.save(selector, first := tmp_path / "first")
    assert sorted(path.name for path in first.iterdir()) == ["card.yaml", "weights.npz"]
    for path in (first, first / "weights.npz", first / "card.yaml"):
        loaded = ms.load(path)
        for field in ("solutions", "table", "space", "provenance"):
            assert getattr(loaded, field) == getattr(selector, field)
    assert loaded.provenance.sizes.shape == (7, 5)
    assert list(map(type, loaded.solutions[0].settings.values())) == [int, bool, float, str]
    np.testing.assert_equal(loaded.network, selector.network)
    ms.save(loaded, second := tmp_path / "second")
    assert all(x.read_bytes() == (second / x.name).read_bytes() for x in first.iterdir())


def test_force_swaps_one_kind_of_selector_for_the_other(folder):
    ms.save(random_selector(), folder, force=True)
    assert sorted(path.name for path in folder.iterdir()) == ["card.yaml", "library.yaml"]
    ms.save(exported.named(), folder, force=True)
    assert sorted(path.name for path in folder.iterdir()) == ["card.yaml", "weights.npz"]


def test_changed_missing_or_lone_weights_are_reported(folder, tmp_path):
    weights = folder / "weights.npz"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(ms.InputError, match=r"weights\.npz: does not match the hash"):
        ms.load(folder)
    lone = weights.rename(tmp_path / "weights.npz")
    with pytest.raises(ms.InputError, match=r"weights\.npz: cannot be read"):
        ms.load(folder)
    with pytest.raises(ms.InputError, match=r"without the card\.yaml"):
        ms.load(lone)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mean": np.array([{"pickled": 1}])}, "not an archive of plain NumPy arrays"),
        ({"mean": np.array(["text"])}, "mean must be float32"),
        ({"mean": np.zeros(12, np.float32)}, r"mean must have the shape \[11\], found \[12\]"),
        ({"scale": np.zeros(11, np.float32)}, "scale must not hold 0"),
        ({"dense.bias": np.full(7, np.nan)}, "dense.bias must hold finite"),
        ({"blocks.1.res.bias": np.zeros(3)}, "the array 'blocks.1.linear1.kernel' is missing"),
    ],
)
def test_faulty_weights_are_refused_even_if_the_hash_fits(folder, change, message):
    with np.load(folder / "weights.npz") as file:
        arrays = dict(file)
    np.savez(folder / "weights.npz", **(arrays | change))
    card = yaml.safe_load((folder / "card.yaml").read_text())
    card["weights_sha256"] = hashlib.sha256((folder / "weights.npz").read_bytes()).hexdigest()
    (folder / "card.yaml").write_text(yaml.safe_dump(card))
    with pytest.raises(ms.InputError, match=rf"weights\.npz: {message}"):
        ms.load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"space": [{"name": "a"}, {"name": "a"}]}, "space: the dimension 'a' is named twice"),
        ({"space": [{"name": "a", "categories": [1]}]}, r"space\[0\].categories\[0\] must be text"),
        ({"space": [{"name": "a"}]}, r"mean must have the shape \[2\]"),
        ({"measured_sizes": "1 7 1 1 1"}, "measured_sizes must be lines of"),
        ({"solutions": [{"index": 0, "settings": {"a": []}}]}, "settings.a must be a number"),
    ],
)
def test_card_faults(folder, change, message):
    card = yaml.safe_load((folder / "card.yaml").read_text())
    (folder / "card.yaml").write_text(yaml.safe_dump(card | change))
    with pytest.raises(ms.InputError, match=message):
        ms.load(folder)


def test_a_network_that_does_not_fit_the_space_is_not_written(tmp_path):
    with pytest.raises(ms.InputError, match=r"cannot be written: mean must have the shape \[11\]"):
        ms.save(random_selector().replace(space=exported.SPACE), tmp_path / "selector")
    assert not list(tmp_path.iterdir())


def test_tensiles_files_refuse_another_space_and_say_why(tmp_path):
    with pytest.raises(ms.InputError, match=r"only by \(M, N, batch, K\).* dimensions \(batch, dt"):
        ms.export_logic(exported.named(), tmp_path / "logic.yaml")


def test_a_folder_of_format_version_3_opens_whole(root, tmp_path):
    """The fixture was trained on made-up timings. It must never be changed."""
    fixture = root / "tests/fixtures/format-3"
    expected = json.loads((fixture / "expected.json").read_text())
    ms.save(ms.load(fixture / "selector"), tmp_path / "again")
    for selector in map(ms.load, (fixture / "selector", tmp_path / "again")):
        assert [selector.select(**x) for x in expected["problems"]] == expected["kernels"]
        assert [selector.settings(**x) for x in expected["problems"]] == expected["settings"]
        logits = selector.logits(selector.space.encode(expected["problems"]))
        np.testing.assert_allclose(logits, expected["logits"], atol=1e-3)
        assert selector.provenance.sizes.shape == (40, 3)
