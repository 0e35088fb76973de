"""Against the outputs of TensileLite's own code."""

import json

import jax
import jax.numpy as jnp
import msgpack
import numpy as np
import pytest
import reference
import samples
import yaml

import mlp_select as ms
from mlp_select.problems.predicates import passes
from mlp_select.problems.space import GEMM
from mlp_select.rocm.mlp_classification import decode_node


def golden(shared, name):
    return json.loads((shared / "golden" / name).read_text())


def test_forward(shared):
    forward = golden(shared, "forward.json")
    sizes = np.array(forward["sizes"])
    np.testing.assert_allclose(
        GEMM.feature_rows(jnp.asarray(sizes), jnp), forward["features"], rtol=1e-6
    )
    for network in forward["networks"]:
        selector = decode_node(
            {"table": list(range(len(network["logits"][0]))), "mlp": network["mlp"]}
        )
        for logits in (selector.logits, ms.MLPNet(selector.network)):
            np.testing.assert_allclose(logits(sizes), network["logits"], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "name", ["accepted-logic.yaml", "accepted-runtime.yaml", "accepted-runtime.dat"]
)
def test_accepted_picks(shared, name):
    selector, cases = (
        ms.load(shared / "golden" / name),
        golden(shared, "accepted-picks.json")["cases"],
    )
    sizes = np.array([case["size"] for case in cases])
    np.testing.assert_allclose(
        selector.logits(sizes), [x["logits"] for x in cases], rtol=1e-5, atol=1e-5
    )
    assert jax.jit(selector.pick)(sizes).tolist() == [case["pick"] for case in cases]
    for case in cases:
        m, n, batch, k = case["size"]
        assert [passes(kernel.rule, case["size"]) for kernel in selector.solutions] == case[
            "passes"
        ]
        assert selector.select(m, n, k, batch=batch) == selector.kernels[case["pick"]]


def test_ranking(shared, tmp_path):
    cases = [case for case in golden(shared, "ranking.json")["cases"] if case["status"] == "ok"]
    assert len(cases) > 50
    for case in cases:
        node = samples.constant_node(case["logits"], case["index"])
        names = list(map(str, case["index"]))
        document = samples.runtime_document(node, names, case["libraryLogicIndex"], case["passes"])
        (tmp_path / "r.dat").write_bytes(msgpack.packb(document))
        selector = ms.load(tmp_path / "r.dat")
        assert selector.pick([1, 1, 1, 1]) == case["best"], case["name"]
        assert selector.select(1, 1, 1) == str(case["best"]), case["name"]


def test_the_accepted_logic_file_is_written_back_the_same(shared, tmp_path):
    original = yaml.safe_load((shared / "golden/accepted-logic.yaml").read_text())
    ms.export_logic(ms.load(shared / "golden/accepted-logic.yaml"), tmp_path / "l.yaml")
    reference.check_logic_file((tmp_path / "l.yaml").read_text(), original["Solutions"])
    written = yaml.safe_load((tmp_path / "l.yaml").read_text())
    assert {key: written[key] for key in original} == original


def test_its_own_network_leaves_the_runtime_file_as_it_is(shared, tmp_path):
    built = shared / "golden/accepted-runtime.dat"
    ms.export_runtime(
        ms.load(shared / "golden/accepted-logic.yaml"), tmp_path / "copy.dat", into=built
    )
    assert msgpack.unpackb((tmp_path / "copy.dat").read_bytes()) == msgpack.unpackb(
        built.read_bytes()
    )


@pytest.mark.parametrize("start", ["accepted-runtime.dat", "accepted-logic.yaml"])
def test_retrain_export_into_and_load(shared, cli, tmp_path, start):
    built, init = shared / "golden/accepted-runtime.dat", shared / "golden" / start
    rows = [
        ((m, 64, 1, k), [10, 90 if m < 300 else 30, 90 if m >= 300 else 30, 10])
        for m in (16, 64, 128, 1024, 4096)
        for k in (640, 2048)
    ]
    data = samples.wide_csv(tmp_path / "new.csv", ms.load(init).kernels, rows)
    options = ["--init", init, "--keep-kernels", "--steps", 600, "--samples", 2000, "--holdout", 0]
    assert cli("train", data, "-o", tmp_path / "out", *options).code == 0
    assert cli("export", tmp_path / "out", "--into", built, "-o", tmp_path / "new.dat").code == 0
    assert ms.load(tmp_path / "new.dat").pick([[64, 64, 1, 640], [4096, 64, 1, 640]]).tolist() == [
        1,
        2,
    ]
