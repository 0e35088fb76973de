import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import samples

import mlp_select as ms

CPU = {"JAX_PLATFORMS": "cpu"}
CONFIG = "steps: 30\nsamples: 1000\ntrees: 6\nmax_macs: 15000\n"
FIT = """
import sys, jax, numpy as np, mlp_select as ms
data, config, out = sys.argv[1:]
splits = []  # the pieces into which a training batch, and then a batch of picks, are cut


def watch(owner, name):
    place = getattr(owner, name)

    def watched(*arguments, **options):
        placed = place(*arguments, **options)
        for x in jax.tree.leaves(placed):
            if hasattr(x, "addressable_shards") and not isinstance(x, jax.core.Tracer):
                splits[-1] = max(splits[-1], len({str(y.index) for y in x.addressable_shards}))
        return placed

    setattr(owner, name, watched)


watch(jax, "make_array_from_callback")
watch(jax, "device_put")
splits.append(1)
selector = ms.fit(ms.read_benchmarks(data), ms.load_config(config))
splits.append(1)
ms.save(selector, out)
sizes = np.load(out + "/../sizes.npy")
np.save(out + ".npy", ms.load(out + "/../1").pick(sizes))
print(*splits)
"""
SIZES = samples.random_sizes(20_001)


@pytest.fixture(scope="module")
def fits(python, tuning, tmp_path_factory):
    """The same fit on one and on four CPU devices. Each then picks with the first one's result."""
    folder = tmp_path_factory.mktemp("devices")
    (folder / "config.yaml").write_text(CONFIG)
    np.save(folder / "sizes.npy", SIZES)
    for count in ("1", "4"):
        env = {**CPU, "JAX_NUM_CPU_DEVICES": count}
        result = python("-c", FIT, tuning, folder / "config.yaml", folder / count, env=env)
        assert result.out.split() == [count, count]
    return folder


def assert_agree(first, second):
    first, second = ms.load(first), ms.load(second)
    assert first.kernels == second.kernels
    np.testing.assert_allclose(first.logits(SIZES), second.logits(SIZES), atol=0.02)
    assert np.mean(first.pick(SIZES) == second.pick(SIZES)) > 0.995


def test_four_devices_agree_with_one(fits):
    assert_agree(fits / "1", fits / "4")
    assert np.array_equal(np.load(fits / "1.npy"), np.load(fits / "4.npy"))


def test_two_processes_agree_with_one_and_only_one_writes(python, root, tuning, fits):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def host(number):
        options = ["--coordinator", address, "--processes", 2, "--process-id", number]
        output = ["-o", fits / f"host{number}", "--config", fits / "config.yaml"]
        return python(root / "train/several_hosts.py", tuning, *output, *options, env=CPU).out

    with ThreadPoolExecutor(2) as pool:
        assert all("trained on 2 devices" in out for out in pool.map(host, range(2)))
    assert not (fits / "host1").exists()
    assert_agree(fits / "1", fits / "host0")


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu"])
@pytest.mark.parametrize("rows", ["5000", "rows"])
def test_inference_lowers_at_the_highest_precision(tuned, platform, rows):
    sizes = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{rows}, 4"), jnp.int32)
    infer = jax.jit(lambda x: (tuned.logits(x), tuned.pick(x), tuned.top_k(x, 2)))
    exported = jax.export.export(infer, platforms=[platform])(sizes)
    products = [
        line for line in exported.mlir_module().splitlines() if "stablehlo.dot_general" in line
    ]
    assert exported.platforms == (platform,)
    assert products
    assert all("HIGHEST" in line for line in products)


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs a GPU or a TPU")
def test_an_accelerator_picks_as_the_cpu_does(tuned, folder):
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(ms.load(folder).pick)(SIZES)
    assert np.mean(np.asarray(tuned.pick(SIZES)) != np.asarray(expected)) < 1e-4
