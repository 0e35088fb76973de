"""The GEMMs of a model's config. The expected shapes were worked out from vLLM's layers."""

import json

import pytest

import mlp_select as ms


def config(architecture, model_type, hidden, width, depth, heads, shared, words, **more):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": shared,
        "vocab_size": words,
        "torch_dtype": "bfloat16",
        **more,
    }


LLAMA = config("LlamaForCausalLM", "llama", 8192, 28672, 80, 64, 8, 128256)
QWEN2 = config("Qwen2ForCausalLM", "qwen2", 3584, 18944, 28, 28, 4, 152064)
QWEN3_MOE = config("Qwen3MoeForCausalLM", "qwen3_moe", 2048, 6144, 48, 32, 4, 151936, head_dim=128)
QWEN2_MOE = config("Qwen2MoeForCausalLM", "qwen2_moe", 2048, 4096, 24, 16, 16, 151936)
QWEN2_MOE |= {"shared_expert_intermediate_size": 5632, "mlp_only_layers": [0, 5]}
MIXTRAL = config("MixtralForCausalLM", "mixtral", 4096, 14336, 32, 32, 8, 32001, head_dim=None)
LLAMA4 = config("", "llama4_text", 5120, 8192, 48, 40, 8, 202048, head_dim=128)
LLAMA4 |= {"intermediate_size_mlp": 16384, "interleave_moe_layer_step": 2}
GEMMA3 = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "dtype": "float16",
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
    },
    "vision_config": {"hidden_size": 1152},
}


@pytest.fixture
def read(tmp_path):
    def run(model, **options):
        (tmp_path / "config.json").write_text(json.dumps(model, indent=2))
        return ms.read_workload(tmp_path / "config.json", **options)

    return run


def layers(workload):
    rows = zip(workload.layers, workload.sizes.tolist(), workload.calls.tolist(), strict=True)
    return {name: (m, k, calls) for name, (m, _, _, k), calls in rows}


def test_llama_on_eight_ranks(read):
    workload = read(LLAMA, tp=8, tokens=[16])
    assert layers(workload) == {
        "qkv": (1280, 8192, 80),
        "output": (8192, 1024, 80),
        "gate_up": (7168, 8192, 80),
        "down": (8192, 3584, 80),
        "head": (16032, 8192, 1),
    }
    assert workload.calls_per_step.tolist() == [80, 80, 80, 80, 1]
    assert {x.type_label for x in workload.problems} == {"TN bf16 plain"}
    assert workload.sizes[:, 1:3].tolist() == [[16, 1]] * 5


@pytest.mark.parametrize(
    ("model", "tp", "expected"),
    [
        (LLAMA, 16, {"qkv": (768, 8192, 80)}),  # Each rank has a copy of one key-value head.
        (QWEN2, 2, {"qkv": (2304, 3584, 28), "down": (3584, 9472, 28)}),
        (GEMMA3, 1, {"qkv": (4096, 2560, 34), "output": (2560, 2048, 34)}),
        (QWEN3_MOE, 2, {"qkv": (2560, 2048, 48), "down": None, "shared_down": None}),
        (QWEN2_MOE, 2, {"gate_up": (4096, 2048, 2), "shared_down": (2048, 2816, 22)}),
        (MIXTRAL, 2, {"head": (16032, 4096, 1), "gate_up": None}),
        (LLAMA4, 8, {"down": (5120, 2048, 24), "shared_down": (5120, 1024, 24)}),
    ],
)
def test_other_families(read, model, tp, expected):
    found = layers(read(model, tp=tp, tokens="4"))
    assert {name: found.get(name) for name in expected} == expected


def test_layers_of_one_shape_share_a_row(read):
    workload = read(LLAMA | {"intermediate_size": 8192}, tokens=1)
    assert layers(workload)["output+down"] == (8192, 8192, 160)
    assert workload.calls_per_step[workload.layers.index("output+down")] == 160


def test_the_default_counts_are_the_captured_ones_and_some_prefill(read):
    workload = read(LLAMA)
    counts = {x: workload.sizes[[y == x for y in workload.layers], 1] for x in ("qkv", "head")}
    captured = [1, 2, 4, 8, 12, *range(16, 249, 8), *range(256, 513, 16)]
    assert counts["head"].tolist() == captured == counts["qkv"][: len(captured)].tolist()
    assert counts["qkv"].max() == 16384


def labels(workload):
    return dict(zip(workload.layers, (x.type_label for x in workload.problems), strict=True))


def test_types_and_biases(read):
    assert labels(read(QWEN2))["qkv"] == "TN bf16 bias"
    assert labels(read(QWEN2))["output"] == "TN bf16 plain"
    assert labels(read(GEMMA3))["qkv"] == "TN fp16 plain"
    fp8 = labels(read(QWEN2 | {"quantization_config": {"quant_method": "fp8"}}))
    assert (fp8["qkv"], fp8["head"]) == ("TN fp8>bf16 bias+scaled", "TN bf16 plain")
    operand = {"type": "float", "num_bits": 8, "strategy": "channel"}
    groups = {"group_0": {"weights": operand, "input_activations": operand}}
    scheme = {"quant_method": "compressed-tensors", "config_groups": groups}
    by_channel = labels(read(LLAMA | {"quantization_config": scheme}))
    assert by_channel["down"] == "TN fp8>bf16 scaled-vector"


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (MIXTRAL, "routed experts"),
        (GEMMA3, "vision"),
        (LLAMA | {"torch_dtype": None}, "bfloat16 is assumed"),
        (
            LLAMA | {"quantization_config": {"quant_method": "awq"}},
            "qkv, output, gate_up, down, since",
        ),
    ],
)
def test_what_is_left_out_is_said(read, model, words):
    assert words in " ".join(map(str, read(model).notes))
    assert words not in " ".join(map(str, read(LLAMA).notes))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (LLAMA | {"architectures": ["DeepseekV3ForCausalLM"]}, {}, "DeepseekV3ForCausalLM"),
        (LLAMA | {"model_type": "mamba"}, {}, "'mamba' is not known"),
        (LLAMA, {"tp": 3}, "tp=3 does not divide num_attention_heads, which is 64"),
        (QWEN2, {"tp": 7}, "does not divide num_key_value_heads"),
        (LLAMA | {"intermediate_size": 1001}, {"tp": 2}, "does not divide intermediate_size"),
        (LLAMA | {"hidden_size": "8192"}, {}, "`hidden_size` must be a whole number"),
        (LLAMA | {"vocab_size": None}, {}, "has no `vocab_size`"),
        (LLAMA, {"tp": 0}, "`tp` must be a whole number from 1"),
        (LLAMA, {"tokens": "1,0"}, "must be from 1"),
        (LLAMA, {"tokens": "1,024"}, "thousands separator"),
        (LLAMA, {"tokens": "1.5"}, "expected a whole number"),
        ([1], {}, "expected a model's config"),
    ],
)
def test_refusals(read, model, options, message):
    with pytest.raises(ms.InputError, match=message):
        read(model, **options)
