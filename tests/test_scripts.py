"""The scripts in train/ and export/. test_devices.py runs the one for several hosts."""

import re

import pytest
import samples

import mlp_select as ms


def test_from_csv(script, tiny, tmp_path):
    data = samples.benchmarks_csv(tmp_path / "data.csv", ms.simulate(100, 4))
    result = script("train/from_csv.py", data, "-o", tmp_path / "out", "--config", tiny)
    assert re.search(r"selector +mean 0\.\d+", result.out)
    assert ms.load(tmp_path / "out").kernels[0].startswith("simulated")


def test_simulated_csv(script, tmp_path):
    script("train/simulated_csv.py", tmp_path / "out/data.csv", "--sizes", 30, "--kernels", 4)
    read = ms.read_benchmarks(tmp_path / "out/data.csv")
    assert read.to_frame()["gflops"].sum() == pytest.approx(ms.simulate(30, 4).speed.sum())
    assert "simulated" in str(read.device)


def test_from_tuning_folder(script, tuning, tiny, tmp_path):
    script("train/from_tuning_folder.py", tuning, "-o", tmp_path / "out", "--config", tiny)
    assert ms.load(tmp_path / "out/logic.yaml").kernels[0] == samples.NAMES[2]


def test_fine_tune(script, tuned, folder, tuning, tiny, tmp_path):
    tiny.write_text(samples.TINY_YAML.replace("max_macs: 3000", "holdout: 0"))
    script("train/fine_tune.py", folder, tuning, "-o", tmp_path / "out", "--config", tiny)
    assert ms.load(tmp_path / "out").kernels == tuned.kernels


def test_custom_loss(script, tuning, tiny, tmp_path):
    script("train/custom_loss.py", tuning, "-o", tmp_path / "out", "--config", tiny)
    usual = ms.fit(ms.read_benchmarks(tuning), ms.load_config(tiny))
    assert ms.load(tmp_path / "out").provenance.curve != usual.provenance.curve


def test_own_loop(script, tuning, tmp_path):
    result = script("train/own_loop.py", tuning, "-o", tmp_path / "out", "--steps", 100)
    selector = ms.load(tmp_path / "out/logic.yaml")
    scores = ms.evaluate(selector, ms.read_benchmarks(tuning)).scores
    assert "held-out mean efficiency: 0." in result.out
    assert scores["selector"].mean > scores["best_single"].mean
    assert selector.kernels[:2] == tuple(samples.NAMES[2:4])


def test_to_hipblaslt(script, tuned, folder, tmp_path):
    script("export/to_hipblaslt.py", folder, tmp_path / "Logic", "--cu-count", 304)
    written = ms.load(tmp_path / f"Logic/{samples.FAMILY}_MLP.yaml")
    assert (written.kernels, written.problem.device.cu_count) == (tuned.kernels, 304)


def test_swap_weights(script, tuned, folder, tmp_path):
    node = samples.constant_node([0] * len(tuned.kernels), tuned.table)
    built = samples.write_yaml(
        tmp_path / "built.yaml", samples.runtime_document(node, tuned.kernels)
    )
    script("export/swap_weights.py", folder, built, "-o", tmp_path / "new.dat")
    assert ms.load(tmp_path / "new.dat").network.widths == tuned.network.widths


def test_jitted_inference_in_a_fresh_process(python, root, tuned, folder, tmp_path):
    (tmp_path / "sizes.txt").write_text("512 512 4096\n")
    result = python(
        root / "export/jitted_inference.py", folder / "library.yaml", tmp_path / "sizes.txt"
    )
    assert tuned.select(512, 512, 4096) in result.out


def test_scripts_use_the_public_api_alone(root):
    for script in (*root.glob("train/*.py"), *root.glob("export/*.py")):
        source = script.read_text()
        assert re.findall(r".*mlp_select.*", source) == ["import mlp_select as ms"]
        assert set(re.findall(r"\bms\.(\w+)", source)) <= set(ms.__all__)


def test_autotune_attention(script, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    few = "--shapes", 1, "--unseen", 1, "--config", tiny
    assert (
        "times as fast" in script("train/autotune_attention.py", *few, "-o", tmp_path / "out").out
    )
    assert ms.load(tmp_path / "out").space.names == ("q_len", "kv_len")
