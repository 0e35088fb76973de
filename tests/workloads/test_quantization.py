"""A quantised model's GEMMs. The expected types were worked out from vLLM 0.36's source."""

import json

import pytest

import mlp_select as ms

MODEL = {
    "architectures": ["Qwen2ForCausalLM"],
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 6400,
    "torch_dtype": "bfloat16",
}
PLAIN, TENSOR, ROW = "TN bf16 plain", "TN fp8>bf16 scaled", "TN fp8>bf16 scaled-vector"
UNSCALED = "TN fp8>fp32 scaled"


@pytest.fixture
def read(tmp_path):
    def run(quantization=None, tokens=32, model=MODEL, **more):
        config = model | more | ({"quantization_config": quantization} if quantization else {})
        (tmp_path / "config.json").write_text(json.dumps(config))
        return ms.read_workload(tmp_path, tokens=tokens)

    return run


def types(workload, layer):
    rows = zip(workload.layers, workload.problems, workload.calls.tolist(), strict=True)
    return {problem.type_label: calls for name, problem, calls in rows if name == layer}


def compressed(strategy="channel", dynamic=True, targets=("Linear",), bits=8, **more):
    weights = {"type": "float", "num_bits": bits, "strategy": strategy}
    inputs = {"type": "float", "num_bits": bits, "dynamic": dynamic}
    inputs["strategy"] = "token" if dynamic else "tensor"
    group = {"targets": list(targets), "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **more}


def quark(weights, inputs, **more):
    operands = {"weight": weights, "input_tensors": inputs}
    scheme = {x: {"dtype": "fp8_e4m3", "qscheme": f"per_{y}"} for x, y in operands.items()}
    return {"quant_method": "quark", "global_quant_config": scheme, **more}


def modelopt(algorithm, **more):
    return {"quant_algo": algorithm, "ignore": ["lm_head"], **more}


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, TENSOR),
        ({"quant_method": "fbgemm_fp8"}, ROW),
        (compressed(), ROW),
        (compressed("tensor", dynamic=False), TENSOR),
        (compressed("tensor"), UNSCALED),
        (compressed(dynamic=False), UNSCALED),
        (quark("tensor", "tensor"), TENSOR),
        (quark("channel", "channel"), ROW),
        (quark("channel", "tensor"), UNSCALED),
        (modelopt("FP8"), TENSOR),
        (modelopt("fp8_per_channel_per_token", quant_method="modelopt"), ROW),
        ({"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}, PLAIN),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, None),
        ({"quant_method": "gptq", "bits": 4}, None),
        (compressed("tensor_group", bits=4), None),
        (modelopt("NVFP4"), None),
    ],
)
def test_each_scheme_has_its_problem_type(read, quantization, expected):
    workload = read(quantization)
    assert types(workload, "down") == ({expected: 4} if expected else {})
    assert types(workload, "head") == {PLAIN: 1}
    assert ("mostly_elsewhere" in [x.kind for x in workload.notes]) == (expected is None)


def test_mixed_scaling_and_fp16_rows_run_into_fp32_without_the_bias(read):
    assert types(read(compressed()), "qkv") == {"TN fp8>bf16 bias+scaled-vector": 4}
    assert types(read(compressed("tensor")), "qkv") == {UNSCALED: 4}
    assert types(read(compressed(), torch_dtype="float16"), "qkv") == {UNSCALED: 4}


def test_modelopts_own_file_counts_only_if_the_config_is_silent(read, tmp_path):
    side = {"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(side))
    assert types(read(), "down") == {TENSOR: 4}
    assert types(ms.read_workload(tmp_path / "config.json", tokens=8), "down") == {TENSOR: 4}
    assert types(read(compressed()), "down") == {ROW: 4}


FIRST_DOWN = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize(
    ("quantization", "fp8"),
    [
        (compressed(ignore=[FIRST_DOWN]), ROW),
        (compressed(ignore=[r"re:.*layers\.0\..*"]), ROW),
        (compressed(targets=[r"re:.*layers\.[123]\..*"]), ROW),
        ({"quant_method": "fp8", "ignored_layers": [FIRST_DOWN]}, TENSOR),
        ({"quant_method": "fbgemm_fp8", "modules_to_not_convert": [FIRST_DOWN]}, ROW),
        (quark("tensor", "tensor", exclude=[FIRST_DOWN]), TENSOR),
        (modelopt("FP8", ignore=["model.layers.0.*", "lm_head"]), TENSOR),
        (
            modelopt(
                "MIXED_PRECISION",
                quantized_layers={
                    f"model.layers.{i}.mlp.down_proj": {"quant_algo": "FP8"} for i in (1, 2, 3)
                },
            ),
            TENSOR,
        ),
    ],
)
def test_a_layer_that_is_not_quantised_keeps_the_models_type(read, quantization, fp8):
    assert types(read(quantization), "down") == {PLAIN: 1, fp8: 3}


def test_a_vision_models_ignore_list_names_the_parts_of_fused_layers(read):
    text = MODEL | {
        "architectures": None,
        "model_type": "llama4_text",
        "intermediate_size_mlp": 4096,
    }
    text |= {"interleave_moe_layer_step": 2, "num_local_experts": 16}
    root = "language_model.model.layers"
    parts = [f"{root}.{i}.self_attn.{x}_proj" for i in range(4) for x in "qkv"]
    ignore = [*parts, "re:.*feed_forward.shared_expert.*", "language_model.lm_head"]
    workload = read(compressed(ignore=ignore), model={"text_config": text})
    found = {x: types(workload, x) for x in ("qkv", "output", "shared_down", "down")}
    assert found == {
        "qkv": {PLAIN: 4},
        "output": {ROW: 4},
        "shared_down": {PLAIN: 2},
        "down": {ROW: 2},
    }
    with pytest.raises(ms.InputError, match="qkv_proj are quantised differently"):
        read(compressed(ignore=parts[:1]), model={"text_config": text})


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "novel"}, "'novel' is not known"),
        ({"bits": 3}, "quant_method .* is not known"),
        ("fp8", "expected a mapping"),
        (modelopt("W4A8_AWQ"), "'W4A8_AWQ' is not known"),
        (modelopt("MIXED_PRECISION"), "needs `quantized_layers`"),
        (compressed(ignore="lm_head"), "`ignore` must be a list"),
        (compressed(ignore=["re:(.*)*x"]), "repeats a group"),
        (compressed(ignore=["re:["]), "is not valid"),
        ({"quant_method": "fp8", "weight_block_size": 128}, r"like \[128, 128\]"),
        ({"quant_algo": "NVFP4"}, "none of the model's layers"),
    ],
)
def test_what_is_not_known_is_an_error(read, quantization, message):
    with pytest.raises(ms.InputError, match=f"config.json: .*{message}"):
        read(quantization)


def test_a_side_file_that_is_not_read_is_not_passed_over(read, tmp_path):
    (tmp_path / "quantize_config.json").write_text('{"bits": 4}')
    with pytest.raises(ms.InputError, match=r"quantize_config\.json beside it"):
        read()


def test_padded_weights_keep_their_stride_in_a_workload_file(read, tmp_path, cli):
    def strides(workload):
        return {x: y.get("lda") for x, y in zip(workload.layers, workload.arguments, strict=True)}

    expected = dict.fromkeys(("qkv", "output", "gate_up"), "1280") | {"down": None, "head": None}
    assert strides(read({"quant_method": "fp8"})) == expected
    cli("workload", tmp_path, "--tokens", 32, "-o", tmp_path / "w.csv")
    assert strides(ms.read_workload(tmp_path / "w.csv")) == expected
    assert not any(strides(read(modelopt("FP8"))).values())


def test_the_table_has_a_row_for_each_layer(read, tmp_path, cli):
    read()
    lines = cli("workload", tmp_path).out.splitlines()
    assert len(lines) < 12 and "from 1 to 16384" in lines[2]
