"""The scripts in export/ that run a selector outside JAX."""

import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

import mlp_select as ms


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_c_program(script, tuned, folder, tmp_path):
    script("export/c_program.py", folder, "-o", tmp_path / "out")
    printed = subprocess.check_output([tmp_path / "out/pick", "512", "64", "1", "4096"], text=True)
    assert printed.split()[1] == tuned.select(512, 64, 4096)


def test_onnx_inference(script, tuned, folder, tmp_path):
    (sizes := tmp_path / "sizes.txt").write_text("512 64 4096\n")
    result = script("export/onnx_inference.py", folder, sizes, "-o", tmp_path / "model.onnx")
    assert result.out == f"[512, 64, 1, 4096] {tuned.select(512, 64, 4096)}\n"


@pytest.fixture
def launches(monkeypatch):
    """Triton's real autotuner and cache, on a simulated GPU. Gives the launches that were timed."""
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    last, timed = {}, []

    def run(_, a, b, c, m, n, k, **config):
        last.update(config, size=(m, n, k))

    def do_bench(launch, quantiles=None, **_):
        launch()
        (m, n, k), tile_m, tile_n = last["size"], last["BLOCK_M"], last["BLOCK_N"]
        waves = triton.cdiv(triton.cdiv(m, tile_m) * triton.cdiv(n, tile_n), 100)
        milliseconds = 0.005 + 1e-9 * waves * k * (tile_m * tile_n + 50 * (tile_m + tile_n))
        if quantiles is None:
            return milliseconds
        timed.append(last["size"])
        return [milliseconds] * len(quantiles)

    driver = SimpleNamespace(get_current_target=lambda: GPUTarget("hip", "gfx942", 64))
    torch = SimpleNamespace(float16="torch.float16", randn=lambda _, **x: SimpleNamespace(**x))
    monkeypatch.setattr("triton.runtime.autotuner.driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(triton.JITFunction, "run", run)
    monkeypatch.setattr(triton.testing, "do_bench", do_bench)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(**vars(torch), Tensor=type(None)))
    for name in ("TRITON_CACHE_DIR", "JAX_PLATFORMS"):  # the script sets them
        monkeypatch.setenv(name, "")
    return timed


def test_triton_loop(script, launches, tmp_path):
    # With a shorter fit, the speed of the winners depends on the seed.
    config = tmp_path / "config.yaml"
    config.write_text("steps: 400\nsamples: 4000\ntrees: 9\nmax_macs: 15000\n")
    options = "--sizes", 40, "--unseen", 10, "--config", config
    result = script("export/triton_loop.py", "-o", tmp_path, *options)
    assert "Trained on 40 sizes and 32 configs" in result.out
    assert len(launches) == 40 * 32 + 10 * (3 + 32)
    trained_on = {(m, n, k) for m, n, _, k in ms.load(tmp_path / "selector").provenance.sizes}
    assert trained_on == set(launches[: 40 * 32])
    assert float(re.search(r"geomean (\S+),", result.out)[1]) > 0.98
