"""Exports of a selector that was trained on TunableOp's own results."""

import json

import pytest
import samples

import mlp_select as ms

VALIDATORS = (
    "Validator,PT_VERSION,2.9.1\nValidator,HIPBLASLT_VERSION,100100-77aa88bb\n"
    "Validator,GCN_ARCH_NAME,gfx90a:sramecc+:xnack-\nValidator,ROCBLAS_VERSION,5.1.0.99cc\n"
)
OPERATOR = "GemmTunableOp_BFloat16_TN"
WINNERS = {
    "tn_512_64_256_ld_256_256_512": "Gemm_Hipblaslt_32",
    "tn_512_64_256_ld_256_768_512": "Gemm_Hipblaslt_31",
    "tn_512_64_256_ld_256_256_1024": "Gemm_Rocblas_-9",
    "tn_128_16_640_ld_640_1280_128": "Gemm_Hipblaslt_33",
    "tn_2048_8_64_ld_64_64_2048": "Gemm_Rocblas_5",
    "tn_96_96_96_ld_96_96_96": "Default",
}


def trained(folder, winners, validators=VALIDATORS):
    """The first winner comes from another device's file than the rest."""
    first, *rest = (f"{OPERATOR},{x},{name},0.01\n" for x, name in winners.items())
    (folder / "results0.csv").write_text(validators + "".join(rest))
    (folder / "results1.csv").write_text(validators + first)
    (folder / "validators.csv").write_text(validators)
    benchmarks = ms.read_benchmarks(folder / "results*.csv")
    ms.train(benchmarks, samples.TINY.replace(samples=0, folds=2)).save(folder / "selector")
    return folder


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("tunableop"), WINNERS)


def exported(folder, signatures=None, **options):
    if signatures is not None:
        (folder / "untuned0.csv").write_text("".join(f"{OPERATOR},{x}\n" for x in signatures))
        options["workload"] = folder / "untuned0.csv"
    options.setdefault("validators", folder / "validators.csv")
    ms.export(folder / "selector", folder / "out.csv", force=True, **options)
    rows = [line.split(",") for line in (folder / "out.csv").read_text().splitlines()[4:]]
    return {signature: name for _, signature, name, _ in rows}


def test_each_layout_keeps_its_own_winner(tuned):
    assert exported(tuned, workload=tuned / "results*.csv") == WINNERS
    assert exported(tuned, WINNERS) == WINNERS
    assert exported(tuned) == WINNERS


def test_a_layout_that_was_not_tuned_borrows_no_winner(tuned):
    others = ["tn_128_16_640_ld_640_640_128", "tn_2048_8_64_ld_64_128_2048"]
    assert exported(tuned, others) == dict.fromkeys(others, "Default")


def test_a_logs_calls_stay_apart_by_their_strides(tuned, cli):
    command = "hipblaslt-bench -m 512 -n 64 -k 256 --transA T --transB N -r bf16_r --ldb {}\n"
    (tuned / "calls.log").write_text(command.format(256) + command.format(768) * 2)
    assert exported(tuned, workload=tuned / "calls.log") == dict(list(WINNERS.items())[:2])
    options = ["--workload", tuned / "calls.log", "--to", "override", "-o", tuned / "override"]
    assert "cannot tell them apart" in cli("export", tuned / "selector", *options).err
    _, _, row = (tuned / "override").read_text().splitlines()
    assert row.split(",")[34] == "31"


def test_rocblas_winners_hold_only_in_their_own_build(tmp_path, caplog):
    winners = {x: name for x, name in WINNERS.items() if "Rocblas" in name}
    assert exported(trained(tmp_path, winners), winners) == exported(tmp_path) == winners
    assert "no call was timed" not in caplog.text
    (tmp_path / "validators.csv").write_text(VALIDATORS.replace("5.1.0.99cc", "5.2.0.00dd"))
    with pytest.raises(ms.InputError, match=r"timed with rocBLAS 5\.1\.0\.99cc"):
        exported(tmp_path, winners)


def test_a_models_keys_have_the_strides_that_vllm_gives_on_gfx11(tmp_path):
    model = {"model_type": "llama", "hidden_size": 1024, "num_attention_heads": 8}
    model |= {"intermediate_size": 768, "num_hidden_layers": 1, "vocab_size": 640}
    (tmp_path / "config.json").write_text(json.dumps(model | {"dtype": "bfloat16"}))
    winners = {"tn_640_16_1024_ld_1088_1024_640": "Gemm_Hipblaslt_7"}
    winners["tn_1024_16_768_ld_768_768_1024"] = "Gemm_Hipblaslt_8"
    trained(tmp_path, winners, VALIDATORS.replace("gfx90a", "gfx1100"))
    workload = ms.read_workload(tmp_path / "config.json", tokens=16)
    assert exported(tmp_path, workload=workload).items() >= winners.items()
