"""The `bash` commands in the docs run. They need a model's config or vLLM's files."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import simulated_bench
import stock
from simulated_tuning import without_training

# The config of a small Llama, whose layers divide by 8.
MODEL = {"architectures": ["LlamaForCausalLM"], "torch_dtype": "bfloat16", "vocab_size": 8000}
MODEL |= {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4}
MODEL |= {"num_attention_heads": 16, "num_key_value_heads": 8}
QKV = (512, 2048, 1, 2048)  # Its first layer on one of 8 ranks, with 2,048 tokens.
CALL = "hipblaslt-bench -m 512 -n {} -k 2048 --transA T --transB N -r bf16_r --compute_type f32_r\n"


def commands(root, page):
    blocks = re.findall(r"^```bash\n(.*?)^```", (root / "docs" / page).read_text(), re.M | re.S)
    return [shlex.split(line, comments=True)[1:] for line in "".join(blocks).splitlines()]


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def install(first_index=0):
    """Install a library for a linear layer in bf16. Another build numbers its solutions anew."""

    def changed(node):
        if isinstance(node, list):
            return list(map(changed, node))
        if isinstance(node, dict):
            is_solution = "sizeMapping" in node or "key" in node
            node = node | {"index": node["index"] + first_index} if is_solution else node
            return {changed(key): changed(value) for key, value in node.items()}
        if isinstance(node, str) and node.startswith(("Cijk", "Contraction")):
            swapped = re.sub("Ailk|Alik", lambda x: "Alik" if x[0] == "Ailk" else "Ailk", node)
            return swapped.replace("HHS", "BBS")
        return "BFloat16" if node == "Half" else node

    shutil.rmtree("rocm/lib", ignore_errors=True)
    stock.install(Path("rocm/lib/hipblaslt/library"), change=lambda x: x.update(changed(x)))


@pytest.fixture(autouse=True)
def _server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("model/config.json", json.dumps(MODEL))
    for process in (101, 102):
        write(f"calls.{process}.log", "".join(map(CALL.format, (8, 2048))))


def test_from_a_config_to_a_served_library(root, cli, tmp_path, monkeypatch):
    without_training(monkeypatch)
    install()
    simulated_bench.program(Path("rocm/bin/hipblaslt-bench"))
    gpu = simulated_bench.in_this_process(monkeypatch, fake_clock=True, gpus=[{}] * 4)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    monkeypatch.delenv("HIPBLASLT_TENSILE_LIBPATH", raising=False)
    shorter = ["--tokens", "8,2048", "--max-timings", 80]
    linear = {"transposes": "TN", "types": ("bf16_r",) * 4}

    for words in commands(root, "tuning.md"):
        if "--from" in words:  # This step follows an upgrade, which makes the old folder stale.
            install(first_index=1000)
            gpu.revision = "5e6f7a8b"
            assert (cli("inspect", "tuned/library").code, cli("check", "tuned").code) == (1, 2)
        if words[-1].startswith("/opt/"):  # The Dockerfile copies the folder there.
            shutil.copytree("tuned", "opt/tuned")
            words[-1] = words[-1].lstrip("/")
        result = cli(*words, *(shorter if words[0] == "tune" else []))
        assert result.code == 0, result.err
        if words[0] == "tune":
            library = tmp_path / words[-1] / "library"
            assert f"export HIPBLASLT_TENSILE_LIBPATH={library}" in result.out
            tuned, stock_time = (gpu.true_seconds(x, QKV, **linear) for x in (library, "rocm"))
            assert tuned < stock_time
    assert Path("retuned/report.html").exists()


def test_the_page_on_workloads(root, cli):
    assert [cli(*words).code for words in commands(root, "inputs.md")] == [0] * 4


def test_the_page_on_vllm(root, cli, tiny):
    write("mixtral/config.json", '{"num_local_experts": 8, "intermediate_size": 14336}')
    for size in (1792, 7168):
        entries = {x: {"BLOCK_SIZE_M": x, "num_warps": 4} for x in (16, 64)}
        write(f"configs/E=8,N={size},device_name=AMD_Instinct_MI300X.json", json.dumps(entries))
    for words in commands(root, "exports.md"):
        result = cli(*words, *(["-c", tiny] if words[0] == "train" else []))
        assert result.code == 0, result.err
    assert len(list(Path("tuned-files").glob("E=*.json"))) == 3
