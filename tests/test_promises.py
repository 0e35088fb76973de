"""What a release promises: its names and flags keep working, and its folders keep opening.

Add to these lists and fixtures. Never change or remove what is there.
"""

import inspect
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import stock
import typer
import yaml
from samples import cells_of

import mlp_select as ms
from mlp_select.cli import app
from mlp_select.tuning.timings_file import open_timings

READING = "--unit --problem-type --gpu --exclude --solutions"
READING += " --library --kernel-columns --triton-key --dims --pool --time-column"
TIMING = "--tp --tokens --decode-weight --devices --rotating --iterations --initialization"
TIMING += " --match-log --no-match-log"
TARGET = "--architecture --cu-count --tensile-version --device-name"
FLAGS = {
    "train": f"--output -o --config -c --blocks --encoder --no-encoder --max-macs --max-kernels "
    "--keep-kernels --no-keep-kernels --require-parameters --no-require-parameters --steps "
    "--batch-size --learning-rate --samples --seed --holdout --folds --init --meta --workload "
    f"--force --json --all --jobs --ranges --no-ranges --from {READING} {TARGET} "
    "--constraint",
    "workload": "--tp --tokens --decode-weight --problem-type --csv --output -o --force --json",
    "deploy": "--output -o --library --workspace --gpu --check --no-check --force --json --link",
    "select": "--top --explain --problem-type --gpu --workspace --csv --json",
    "evaluate": f"--folds --against --max-slowdown --report --workload --force --json {READING}",
    "export": f"--output -o --into --solutions --force --json {TARGET} --to --workload "
    "--validators --revision --library --workspace --prefix --shapes --tp",
    "inspect": f"--json {READING}",
    "suggest": "--count -n --workload --problem-type --gpu --kernels --data --json --dims "
    "--constraint",
    "tune": "--output -o --budget --max-timings --bench --library --workspace --command --kernels "
    "--problem-type --gpu --vary --timeout --config -c --restart --dry-run --json "
    f"--from --dims --constraint {TIMING}",
    "check": "--min-speedup --bench --library --workspace --problem-type --gpu --timeout --json "
    f"{TIMING}",
}
# Parameters after * are by keyword, and those with = have a default.
READ = "unit= problem_type= gpu= exclude= solutions= workload= library= kernel_columns= triton_key="
READ += " dims= pool="
BUILD = "architecture= cu_count= device_names= tensile_version="
SIGNATURES = {
    "Benchmarks": "sizes speed solutions * problem= kind= calls= baseline= "
    "excluded= notes= files= simulated= space=",
    "Benchmarks.join": "self others",
    "Benchmarks.to_frame": "self",
    "Benchmarks.take": "self rows",
    "Config.replace": "self changes",
    "Library.picks": "self sizes",
    "MLPNet": "network",
    "MLPNet.create": "* blocks kernels seed= scaler=",
    "MLPNet.weights": "self",
    "Metadata": "values=",
    "Metadata.from_json": "text",
    "Metadata.read": "self name type",
    "Metadata.set": "self name value type=",
    "Metadata.to_json": "self",
    "Selector.logits": "self sizes",
    "Selector.name": "self index",
    "Selector.pick": "self sizes",
    "Selector.ranking": "self m= n= k= * batch=",
    "Selector.replace": "self changes",
    "Selector.select": "self m n k * batch=",
    "Selector.settings": "self m= n= k= * batch=",
    "Selector.top_k": "self sizes k",
    "Space.decode": "self row",
    "Space.encode": "self problems",
    "Space.of": "names problems",
    "Tuner": "kernels * dims= prior= timings= device= seed= constraints= max_timings= tolerance=",
    "Tuner.config": "self name",
    "Tuner.settings": "self problem among=",
    "Tuner.ask": "self problem among= * count=",
    "Tuner.benchmarks": "self",
    "Tuner.best": "self problem among=",
    "Tuner.tell": "self problem kernel seconds",
    "autotune": "configs key prune_configs_by= reset_to_zero= restore_value= pre_hook= post_hook= "
    "warmup= rep= use_cuda_graph= do_bench= cache_results= * constraints= selector= "
    "max_timings= tolerance= inputs= reference= rtol= timer=",
    "check_tuned": "folder workload= * progress=",
    "compare": "selector old benchmarks",
    "cross_validate": "benchmarks config= * folds= progress= init= loss=",
    "deploy": "selectors output * library= workspace= gpu= check= force= link=",
    "evaluate": "selector benchmarks * baselines=",
    "export": "selector path * to= into= workload= validators= revision= library= workspace= "
    "prefix= solutions= architecture= cu_count= device_names= tensile_version= force= "
    "shapes= tp=",
    "export_logic": "selector path * solutions= architecture= cu_count= tensile_version= force= "
    "device_names=",
    "export_runtime": "selector path * into force=",
    "fit": "benchmarks config= * init= loss= progress= prior= constraints=",
    "load": "path * problem_type= gpu= workspace=",
    "fit_scaler": "sizes space=",
    "load_config": "source",
    "read_benchmarks": f"paths * {READ}",
    "read_workload": "path * problem_type= tp= tokens= decode_weight=",
    "render_report": "selector evaluation warnings=",
    "save": "selector folder * force= report=",
    "simulate": "sizes= kernels= * seed= noise=",
    "suggest": "selector count= * candidates= calls= seed=",
    "train": f"benchmarks config= * init= loss= progress= metadata= {BUILD} prior= constraints=",
    "train_all": f"data folder config= * force= progress= metadata= {READ} {BUILD} jobs= prior=",
    "tune_workload": "workload output * prior= progress=",
    "triton_pruner": "selector * keep= m= n= k= batch= dims=",
    "tune": "measure sizes kernels * max_timings= calls= config= device= timings= progress= "
    "dims= prior= executor= confirm= constraints= budget=",
}


TYPES = "Comparison Device Evaluation InputError Kernel KernelShape Network Problem Score Trained"
TYPES += " TrainingError Workload Deployment Exported Tuned TrainedAll TunedWorkload Gain"


def test_public_names():
    names = {name.partition(".")[0] for name in SIGNATURES} | set(TYPES.split())
    assert set(ms.__all__) == set(dir(ms)) == names
    assert all(getattr(ms, name).__doc__ for name in names)
    for function in filter(inspect.isfunction, (getattr(ms, name) for name in names)):
        assert ">>>" in function.__doc__ or "::" in function.__doc__, "has no example"


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name, tmp_path):
    """What was promised comes first, and anything later is optional."""
    owner, _, method = name.partition(".")
    function = (
        getattr(getattr(ms, owner), method or "__init__")
        if owner == "MLPNet" or method
        else getattr(ms, owner)
    )
    positional, keywords = [], set()
    for parameter in inspect.signature(function).parameters.values():
        word = parameter.name + "=" * (parameter.default is not parameter.empty)
        if parameter.name in SIGNATURES[name].split():  # A required one may gain a default.
            word = parameter.name
        elif parameter.kind is parameter.VAR_KEYWORD:
            continue
        if parameter.kind is parameter.KEYWORD_ONLY:
            keywords.add(word)
        elif word != "self":
            positional.append(word)
    by_position, _, by_keyword = (x.split() for x in SIGNATURES[name].partition("*"))
    by_position = [word for word in by_position if word != "self"]
    assert positional[: len(by_position)] == by_position
    if "options" in inspect.signature(function).parameters:
        # A keyword that is not taken raises a TypeError before the missing files are looked for.
        passed_on = {word.rstrip("="): None for word in set(by_keyword) - keywords}
        passed_on |= {"exclude": ()} if "exclude" in passed_on else {}
        with pytest.raises(ms.InputError):
            function(*(tmp_path / x for x in by_position if "=" not in x), **passed_on)
    else:
        assert keywords >= set(by_keyword)
    added = {*positional[len(by_position) :], *(keywords - set(by_keyword))}
    assert all(word.endswith("=") for word in added)


def test_commands_and_flags():
    commands = typer.main.get_command(app).commands
    for name, promised in FLAGS.items():
        flags = {flag for x in commands[name].params for flag in (*x.opts, *x.secondary_opts)}
        assert flags >= set(promised.split())


def test_a_folder_of_format_version_1_opens_whole(root, tmp_path):
    fixture = root / "tests/fixtures/format-1"
    expected = json.loads((fixture / "expected.json").read_text())
    ms.save(ms.load(fixture / "selector"), tmp_path / "again")
    for selector in map(ms.load, (fixture / "selector", tmp_path / "again")):
        assert list(selector.kernels) == expected["kernels"]
        assert selector.pick(expected["sizes"]).tolist() == expected["picks"]
        assert selector.top_k(expected["sizes"], 2).tolist() == expected["top_2"]
        np.testing.assert_allclose(
            selector.logits(expected["sizes"]), expected["logits"], atol=1e-3
        )
        assert selector.metadata.to_dict() == expected["metadata"]
        assert len(selector.provenance.sizes) == 120
        assert selector.provenance.scores["held_out"]["sizes"] == 24
        assert all(kernel.parameters for kernel in selector.solutions)
        assert ms.Config(**selector.provenance.config) == ms.load_config(fixture / "config.yaml")


@pytest.fixture(scope="module")
def format_2(root):
    fixture = root / "tests/fixtures/format-2"
    return fixture, json.loads((fixture / "expected.json").read_text())


def test_a_folder_of_format_version_2_opens_whole_and_deploys(format_2, tmp_path):
    fixture, expected = format_2
    ms.save(ms.load(fixture / "selector"), tmp_path / "again")
    install, sizes = stock.install(tmp_path / "library"), expected["sizes"]
    for selector in map(ms.load, (fixture / "selector", tmp_path / "again")):
        assert (list(selector.kernels), selector.problem.key) == (
            expected["kernels"],
            expected["key"],
        )
        assert [kernel.index for kernel in selector.solutions] == expected["indices"]
        assert selector.pick(sizes).tolist() == expected["picks"]
        np.testing.assert_allclose(selector.logits(sizes), expected["logits"], atol=1e-3)
        (entry,) = ms.deploy(selector, tmp_path / "new", library=install, check=False).entries
        assert entry.gain.measured_speedup == pytest.approx(1.44195815)


def test_a_deployed_folder_opens_and_is_deployed_over(cli, format_2, tmp_path):
    fixture, expected = format_2
    install = stock.install(tmp_path / "library")
    old = shutil.copytree(fixture / "deployed", tmp_path / "old")
    manifest = old / "mlp-select-deployment.yaml"
    manifest.write_text(manifest.read_text().replace("/opt/rocm/lib/hipblaslt", str(tmp_path)))
    for name, state in yaml.safe_load(manifest.read_text())["files"].items():
        os.utime(install / name, ns=(state["modified"],) * 2)
        if not (old / name).exists():
            (old / name).symlink_to(install / name)
    assert "has not changed" in cli("inspect", old).out
    library = ms.load(old, problem_type="NN fp16", gpu="gfx942 304cu")
    assert list(library.picks(expected["sizes"])) == expected["deployed_picks"]
    assert ms.deploy(fixture / "selector", old, library=old, check=False).entries[0].deployed


def test_the_timings_of_tune_are_read_and_resumed(format_2, tmp_path):
    path = Path(shutil.copy(format_2[0] / "timings.csv", tmp_path))
    assert cells_of(ms.read_benchmarks(path))[(1000, 500, 1, 1000), "b"] == 4000
    with open_timings(path) as timings:
        assert (len(timings), timings.device.revision) == (5, "1a2b3c")


def test_a_folder_of_format_version_4_keeps_its_constraints(root, tmp_path):
    fixture = root / "tests/fixtures/format-4"
    expected = json.loads((fixture / "expected.json").read_text())
    selector = ms.load(fixture / "selector")
    assert list(selector.constraints) == expected["constraints"]
    assert [selector.settings(n=n) for n in expected["n"]] == expected["settings"]
    folder = shutil.copytree(fixture / "tuner", tmp_path / "tuner")
    assert ms.read_benchmarks(folder).constraints == selector.constraints
    options = {"dims": ["n"], "constraints": selector.constraints, "timings": folder}
    tuner = ms.Tuner(expected["grid"], **options)
    assert (tuner.ask((4096,)), tuner.settings((4096,))) == ([], {"block": 64, "warps": 4})


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        (
            "import mlp_select as ms; s = ms.load(sys.argv[1]); s.pick([1] * 4); s.select(1, 1, 1)",
            "sklearn optax matplotlib",
        ),
        (
            "from mlp_select.cli import app; "
            "app(['select', sys.argv[1], '64x64x64'], standalone_mode=False)",
            "jax sklearn optax matplotlib pandas pyarrow",
        ),
        ("import mlp_select.cli", "jax numpy"),
        (
            "from mlp_select.cli import main; sys.argv[1:] = 'select', sys.argv[1], '8x8x8'; "
            "import atexit; atexit.register(lambda: print(*sys.modules)); main()",
            "jax pandas",
        ),
    ],
)
def test_heavy_libraries_load_only_when_needed(python, folder, code, absent):
    loaded = python("-c", f"import sys; {code}; print(*sys.modules)", folder).out.split()
    assert not set(absent.split()) & set(loaded)


def test_timings_with_their_prior_open_whole():
    table = ms.read_benchmarks(Path(__file__).parent / "fixtures/format-4/guided")
    assert (table.prior.kernels, table.prior.device.cu_count) == (("fast", "safe"), 104)
    assert table.prior.speed.tolist() == [[4, 2], [4, 2], [-1, 2], [-1, 2]]
