"""vLLM's tuned files. `lookup` finds and loads one as vLLM's fused_moe.py does."""

import contextlib
import json
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import samples

import mlp_select as ms

MI300X, ARC = "AMD Instinct MI300X", "Intel(R) Arc(TM) Pro B60 Graphics"
SHAPES = [(8, 1792), (8, 14336), (64, 640), (128, 384)]
COUNTS = (1, 4, 16, 64, 256, 1024, 4096)
QUICK = samples.TINY.replace(samples=0)
BLOCKS = ",dtype=fp8_w8a8,block_shape=[128,128]"


def name_of(experts, size, device=MI300X, rest=""):
    return f"E={experts},N={size},device_name={device.replace(' ', '_')}{rest}.json"


def lookup(folder, *name):
    document = json.loads((folder / name_of(*name)).read_text())
    document.pop("triton_version", None)
    return {int(tokens): settings for tokens, settings in document.items()}


def settings(rows, **more):
    tile = {"BLOCK_SIZE_M": rows, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1}
    return tile | {"num_warps": 4, "num_stages": 2} | more


def winners(size):
    """As in the real files, only the larger counts have ROCm's settings."""
    small, large = settings(16), settings(128, waves_per_eu=0, kpack=2)
    return {x: small if x < 256 else large for x in COUNTS} | {2: settings(16, SPLIT_K=size % 7)}


def write(folder, name, entries):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps({"triton_version": "3.4.0", **entries}, indent=4))


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    for experts, size in SHAPES:
        write(folder, name_of(experts, size), winners(size))
    write(folder, name_of(8, 1792, MI300X, BLOCKS), {1: settings(32), 512: settings(64)})
    write(folder, name_of(8, 1792, ARC), {1: settings(8), 512: settings(256)})
    (folder / name_of(1, 1)).write_text("{")
    (folder / "README").write_text("Tuned files.\n")
    return folder


@pytest.fixture(scope="module")
def selector(shipped):
    known = ms.read_benchmarks(shipped, gpu="MI300X", problem_type="unquantized")
    return ms.fit(known, QUICK)


def test_a_folder_has_a_table_for_each_device_and_type(shipped, cli):
    assert len(cli("inspect", shipped, "--json").json["tables"]) == 3
    known = ms.read_benchmarks(shipped, gpu="MI300X", problem_type="unquantized")
    assert (known.kind, known.space.names) == ("winners", ("experts", "intermediate", "tokens"))
    assert len(known.sizes) == len(SHAPES) * (len(COUNTS) + 1)
    assert "skipped_file" in samples.notes_of(known)
    with pytest.raises(ms.InputError, match="not valid JSON"):
        ms.read_benchmarks(shipped / name_of(1, 1))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"many": settings(16)}, "a key must be a token count"),
        ({1: settings(None)}, "1 tokens: BLOCK_SIZE_M: expected a whole number"),
        ({1: [16, 64]}, "expected settings"),
    ],
)
def test_what_vllm_could_not_use_is_refused(tmp_path, entries, message):
    write(tmp_path, name_of(8, 64), entries)
    with pytest.raises(ms.InputError, match=message):
        ms.read_benchmarks(tmp_path / name_of(8, 64))


def test_every_file_comes_back_under_its_name_with_its_winners(shipped, selector, cli, tmp_path):
    ms.save(selector, tmp_path / "s/plain")
    for name, choice in {"fp8": {"problem_type": "fp8_w8a8"}, "arc": {"gpu": "B60"}}.items():
        ms.save(ms.fit(ms.read_benchmarks(shipped, **choice), QUICK), tmp_path / "s" / name)
    result = cli("export", tmp_path / "s", "--to", "vllm", "-o", tmp_path / "out")
    assert f"VLLM_TUNED_CONFIG_FOLDER={tmp_path / 'out'}" in result.out
    names = [*SHAPES, (8, 1792, MI300X, BLOCKS), (8, 1792, ARC)]
    assert {x.name for x in (tmp_path / "out").iterdir()} == {name_of(*x) for x in names}
    assert all(lookup(tmp_path / "out", *x) == lookup(shipped, *x) for x in names)


def test_an_untimed_shape_is_predicted_and_marked(selector, tmp_path):
    written = ms.export(selector, tmp_path, to="vllm", shapes="16x3584, E=8,N=1792")
    predicted = lookup(tmp_path, 16, 3584)
    assert written.predicted == {name_of(16, 3584): list(predicted)}
    assert (predicted[16], predicted[4096]) == (winners(0)[16], winners(0)[4096])
    assert lookup(tmp_path, 8, 1792) == winners(1792)

    assert {x.name for x in tmp_path.glob("*.json")} == {name_of(16, 3584), name_of(8, 1792)}

    def sizes():
        return len(ms.read_benchmarks(tmp_path).sizes) - len(winners(0))

    assert sizes() == 0  # A prediction never comes back as a measurement,
    write(tmp_path, name_of(16, 3584), predicted | {16: settings(48)})
    assert sizes() == 1  # but an entry that someone has tuned since does.


def test_a_prediction_never_comes_from_far_away(selector, tmp_path):
    """This network prefers the tile of the large counts everywhere."""
    dense = selector.network.dense
    bias = [1e3 * (kernel.settings["BLOCK_SIZE_M"] == 128) for kernel in selector.solutions]
    network = selector.network._replace(dense=dense._replace(bias=dense.bias + np.float32(bias)))
    ms.export(selector.replace(network=network), tmp_path, to="vllm", shapes=[(16, 3584)])
    assert [lookup(tmp_path, 16, 3584)[x]["BLOCK_SIZE_M"] for x in (1, 8, 4096)] == [16, 16, 128]


def test_the_shape_can_come_from_a_models_config(selector, tmp_path, cli):
    model = {"n_routed_experts": 256, "moe_intermediate_size": 2048, "intermediate_size": 18432}
    (tmp_path / "config.json").write_text(json.dumps(model))
    ms.save(selector, tmp_path / "s")
    start = ["export", tmp_path / "s", "-o", tmp_path / "out", "--workload", tmp_path]
    assert "predictions that were never timed" in cli(*start, "--tp", 8).out
    assert lookup(tmp_path / "out", 256, 256)
    assert "does not divide moe_intermediate_size" in cli(*start, "--tp", 3).err


def export_for(selector, folder, quantization=None, tp=1, size=2048):
    """Return the names of the files that are written for a model with 32 experts."""
    model = {"num_experts": 32, "moe_intermediate_size": size, "hidden_size": 4096}
    (folder / "config.json").write_text(json.dumps(model | {"quantization_config": quantization}))
    ms.export(selector, folder / "out", to="vllm", workload=folder, tp=tp)
    return {x.name for x in (folder / "out").glob("*.json")}


def test_a_models_file_has_the_name_that_its_server_looks_for(shipped, selector, tmp_path):
    blocks = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    of_blocks = ms.fit(ms.read_benchmarks(shipped, problem_type="fp8_w8a8"), QUICK)
    for own, quantization, tp, message in (
        (selector, blocks, 2, r"looks for E=32,N=1024,.*fp8_w8a8,block_shape=\[128,128\]"),
        (of_blocks, None, 1, "of the type 'unquantized'"),
        (of_blocks, {"quant_method": "fp8"}, 1, "of the type 'fp8_w8a8',"),
        (of_blocks, blocks, 32, r"block_shape=\[64,64\]"),  # A rank has half a block.
        (of_blocks, blocks, 128, "cannot split its blocks"),
        (selector, {"quant_method": "awq", "bits": 4}, 1, "int4_w4a16"),
        (selector, {"quant_method": "mxfp4"}, 1, "reads no tuned file"),
        (selector, {"quant_method": "new"}, 1, "'new' is not known"),
    ):
        with pytest.raises(ms.InputError, match=message):
            export_for(own, tmp_path, quantization, tp)
    assert not (tmp_path / "out").exists()
    assert export_for(of_blocks, tmp_path, blocks, 2) == {name_of(32, 1024, MI300X, BLOCKS)}


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ("AMD Instinct MI300X VF", "AMD_Instinct_MI300X"),
        ("MI325X", "AMD_Instinct_MI325X"),
        ("AMD Radeon AI PRO R9700", "AMD_Radeon_R9700"),
        ("NVIDIA H100 80GB HBM3", "NVIDIA_H100_80GB_HBM3"),
    ],
)
def test_a_gpu_is_named_as_vllm_names_it(selector, tmp_path, given, written):
    ms.export(selector, tmp_path, to="vllm", shapes="4x64", device_names=[given])
    assert [x.name for x in tmp_path.glob("*.json")] == [name_of(4, 64, written)]


def test_the_winners_of_two_versions_are_not_mixed(tmp_path, cli):
    for version, rows in (("old", 16), ("new", 32)):
        write(tmp_path / version, name_of(8, 64), {1: settings(rows), 64: settings(64)})
        ms.save(ms.fit(ms.read_benchmarks(tmp_path / version), QUICK), tmp_path / "s" / version)
    result = cli("export", tmp_path / "s", "--to", "vllm", "-o", tmp_path / "out")
    assert (result.code, "different winners" in result.err) == (2, True)


def test_another_gpus_winners_are_all_predictions(selector, tmp_path):
    written = ms.export(selector, tmp_path, to="vllm", device_names=["NVIDIA H200 NVL"])
    assert written.predicted.keys() == {name_of(*x, "NVIDIA H200") for x in SHAPES}
    assert sum(map(len, written.predicted.values())) == written.rows


def test_a_users_own_files_stay(selector, tmp_path, caplog):
    own = {1: settings(48), 8192: settings(256)}
    for shape in ((8, 1792), (16, 3584), (2, 2)):
        write(tmp_path, name_of(*shape), own)
    before = (tmp_path / name_of(16, 3584)).read_bytes()
    shapes = [(16, 3584), (8, 1792)]
    assert not ms.export(selector, tmp_path, to="vllm", shapes=shapes).predicted
    assert lookup(tmp_path, 8, 1792) == winners(1792) | own
    assert "1 entries in the folder differ" in caplog.text
    ms.export(selector, tmp_path, to="vllm", shapes=shapes, force=True)
    assert lookup(tmp_path, 8, 1792) == own | winners(1792)
    assert json.loads((tmp_path / name_of(8, 1792)).read_text())["triton_version"] == "3.4.0"
    assert ((tmp_path / name_of(16, 3584)).read_bytes(), lookup(tmp_path, 2, 2)) == (before, own)


def timed(dims, **columns):
    rows = [
        {"E": 16, "N": 3584, "M": tokens, **settings(tile), "time_us": 1 + abs(tokens - tile)}
        for tokens in (16, 64)
        for tile in (16, 64)
    ]
    frame = pd.concat(pd.DataFrame(rows).assign(**{x: y}) for x, ys in columns.items() for y in ys)
    return ms.fit(ms.read_benchmarks(frame, dims=["E", "N", "M", *dims]), QUICK)


def test_own_timings_replace_predictions(selector, tmp_path):
    ms.export(selector, tmp_path, to="vllm", shapes=[(16, 3584), (4, 4)])
    own = timed(["dtype"], dtype=["bfloat16", "fp8_w8a8"])
    with pytest.raises(ms.InputError, match="does not know its GPU's name"):
        ms.export(own, tmp_path, to="vllm")
    written = ms.export(own, tmp_path, to="vllm", device_names=[MI300X])
    expected = {16: settings(16), 64: settings(64)}
    assert lookup(tmp_path, 16, 3584, MI300X, ",dtype=fp8_w8a8") == expected
    assert lookup(tmp_path, 16, 3584).items() >= expected.items()
    assert {16, 64}.isdisjoint(written.predicted[name_of(16, 3584)])
    assert name_of(4, 4) in (tmp_path / "predictions.jsonl").read_text()


def test_what_the_files_cannot_hold_is_refused(selector, tuned, tmp_path):
    for own, options, message in (
        (tuned, {}, r"picks by \(M, N, batch, K\)"),
        (timed(["top_k"], top_k=[2, 8]), {"device_names": [ARC]}, "several values of 'top_k'"),
        (selector, {"device_names": ["a,dtype=b"]}, "no device name"),
        (selector, {"shapes": "8,3584"}, "such as 8x3584"),
    ):
        with pytest.raises(ms.InputError, match=message):
            ms.export(own, tmp_path / "out", to="vllm", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("to", ["override", "tunableop"])
def test_hipblaslts_files_refuse_these_dimensions(selector, tmp_path, to):
    with pytest.raises(ms.InputError, match=r"only by \(M, N, batch, K\).*\(experts, inter"):
        ms.export(selector, tmp_path / "out", to=to)


def test_the_script_predicts_and_then_measures(script, shipped, tiny, tmp_path, monkeypatch):
    """The stand-in for vLLM's kernel is fastest with a tile of 128 rows at every count."""
    current = {}

    @contextlib.contextmanager
    def override_config(config):
        current.update(config)
        yield

    def do_bench(run):
        run()
        return 1 / current["BLOCK_SIZE_M"]

    torch = mock.MagicMock()
    torch.randn().float().softmax().topk.return_value = (mock.Mock(), mock.Mock())
    kernel = SimpleNamespace(override_config=override_config, fused_experts=mock.Mock())
    testing = SimpleNamespace(do_bench_cudagraph=do_bench)
    for name, module in {
        "torch": torch,
        "triton": SimpleNamespace(testing=testing, OutOfResources=MemoryError),
        "vllm": mock.Mock(),
        "vllm.model_executor": mock.Mock(),
        "vllm.model_executor.layers": SimpleNamespace(fused_moe=kernel),
    }.items():
        monkeypatch.setitem(sys.modules, name, module)
    torch.Tensor = type(
        "Tensor", (), {}
    )  # SciPy asks whether an array is one, once torch is loaded.
    options = ["--gpu", "MI300X", "--experts", 16, "--intermediate", 3584, "--config", tiny]
    result = script("export/vllm_loop.py", shipped, "-o", tmp_path / "out", *options, "--time", 90)
    assert f"predicted: {name_of(16, 3584)}\nmeasured: {name_of(16, 3584)}" in result.out
    assert {x["BLOCK_SIZE_M"] for x in lookup(tmp_path / "out", 16, 3584).values()} == {128}
    assert not (tmp_path / "out/predictions.jsonl").exists()
