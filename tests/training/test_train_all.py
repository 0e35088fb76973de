"""`train --all`: one selector for each problem type, a summary, and runs that skip what is done."""

import json
import shutil

import jax
import pandas as pd
import pytest
import samples

import mlp_select as ms
from mlp_select.files.atomic import exclusive
from mlp_select.training import train_all as recipe

CONFIG = ms.Config(steps=100, samples=500, trees=6, max_macs=3000)


@pytest.fixture(scope="module")
def timings():
    frame = ms.simulate(100, 4).to_frame()[["m", "n", "batch", "k", "kernel", "gflops"]]
    one_kernel = frame[frame.kernel == frame.kernel[0]][:50]
    parts = {"bf16": frame, "fp16": frame, "fp32": one_kernel, "<script>x": frame[:8]}
    return pd.concat([part.assign(dtype=name) for name, part in parts.items()])


@pytest.fixture(scope="module")
def first_run(timings, tmp_path_factory):
    return ms.train_all(timings, tmp_path_factory.mktemp("all"), CONFIG, metadata={"rack": 7})


@pytest.fixture
def rerun(first_run, tmp_path, monkeypatch):
    """Runs on a copy of the first run's folder, where a fit gives a selector of that run."""
    folder, selector = tmp_path / "all", ms.load(first_run.folders[0])
    shutil.copytree(first_run.folder, folder)

    def train(benchmarks, config, *, metadata, **_):
        if (benchmarks.speed == 13).any():
            raise ms.TrainingError("it diverged")
        if (benchmarks.speed == 14).any():
            raise KeyboardInterrupt
        own = selector.replace(metadata=metadata, problem=benchmarks.problem)
        return ms.Trained(own, None, ms.evaluate(own, benchmarks, baselines=False), 1, ())

    def run(data, config=CONFIG, **options):
        trained = ms.train_all(data, folder, config, **{"metadata": {"rack": 7}, **options})
        return {x.problem_type: x.status for x in trained.results if x.sizes == 100}

    monkeypatch.setattr(recipe, "train", train)
    monkeypatch.setattr(recipe, "render_report", lambda *_: "a report")
    return run


def with_first_speed(timings, speed):
    changed = timings.reset_index(drop=True)
    changed.loc[0, "gflops"] = speed
    return changed


def test_each_type_gets_a_selector_or_a_reason(first_run, timings):
    assert [(x.status, x.sizes) for x in first_run.results] == [
        *[("trained", 100)] * 2,
        ("too little data", 50),
        ("too little data", 2),
    ]
    assert "only one kernel" in first_run.results[2].remark
    for folder, result in zip(first_run.folders, first_run.results, strict=False):
        selector = ms.load(folder)
        assert (
            folder.name == ms.read_benchmarks(timings, problem_type=result.problem_type).problem.key
        )
        assert (selector.problem.types, selector.metadata["rack"].value) == (result.problem_type, 7)
        assert result.mean == selector.provenance.scores["held_out"]["scores"]["selector"]["mean"]


def test_the_summary_and_the_index(first_run, cli):
    assert json.loads((first_run.folder / "summary.json").read_text()) == first_run.to_dict()
    page = (first_run.folder / "index.html").read_text()
    assert all(f'href="./{x.name}/report.html"' in page for x in first_run.folders)
    assert "script&gt;x" in page and "script>x" not in page
    assert f"{first_run.results[0].mean:.3f}" in cli("inspect", first_run.folder).out


def test_only_what_changed_is_trained_again(rerun, timings, tmp_path, first_run):
    assert rerun(timings) == {"bf16": "unchanged", "fp16": "unchanged"}
    changed = with_first_speed(timings, 12)
    assert rerun(changed) == {"bf16": "trained", "fp16": "unchanged"}
    (tmp_path / "all" / first_run.folders[1].name / "library.yaml").unlink()
    assert rerun(changed) == {"bf16": "unchanged", "fp16": "trained"}
    assert rerun(changed, problem_type="fp16", force=True) == {"bf16": "earlier", "fp16": "trained"}
    assert set(rerun(changed, CONFIG.replace(seed=1)).values()) == {"trained"}


def test_a_workload_weights_the_types_that_it_calls(rerun, timings):
    calls = timings[["m", "n", "batch", "k", "dtype"]][:1]
    assert rerun(timings, workload=calls) == {"bf16": "trained", "fp16": "unchanged"}


def test_a_failure_does_not_stop_the_others(rerun, timings, tmp_path):
    assert rerun(with_first_speed(timings, 13), force=True) == {"bf16": "failed", "fp16": "trained"}
    assert "it diverged. The selector that" in (tmp_path / "all/index.html").read_text()


def test_an_interrupted_run_lists_what_is_there(rerun, timings, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        rerun(with_first_speed(timings, 14))
    results = json.loads((tmp_path / "all/summary.json").read_text())["results"]
    statuses = {x["problem_type"]: x["status"] for x in results if x["sizes"] == 100}
    assert statuses == {"bf16": "earlier", "fp16": "unchanged"}
    assert [x["status"] for x in results] == ["unchanged", *["too little data"] * 2, "earlier"]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="workers train on the CPU")
def test_workers_write_what_one_process_does(first_run, timings, tmp_path):
    shares = []
    trained = ms.train_all(
        timings, tmp_path, CONFIG, metadata={"rack": 7}, jobs=2, progress=shares.append
    )
    assert (trained.results, shares) == (first_run.results, [0.5, 1])
    for own, other in zip(trained.folders, first_run.folders, strict=True):
        assert (own / "library.yaml").read_bytes() == (other / "library.yaml").read_bytes()


def test_what_it_did_not_write_is_not_replaced(rerun, timings, tmp_path, first_run):
    own = tmp_path / "all" / first_run.folders[0].name
    ms.save(samples.random_selector(), own, force=True)
    assert rerun(timings)["bf16"] == "failed"
    assert ms.load(own).kernels == samples.random_selector().kernels
    (tmp_path / "all/summary.json").write_text("[]")
    with pytest.raises(ms.InputError, match=r"summary\.json, which mlp-select did not write"):
        rerun(timings)
    with pytest.raises(ms.InputError, match="holds one selector"):
        ms.train_all(timings, own)


def test_the_command_line(cli, tiny, timings, first_run, tmp_path):
    shutil.copytree(first_run.folder, tmp_path / "all")
    timings.to_parquet(data := tmp_path / "data.parquet")
    command = ("train", data, "-o", tmp_path / "all", "-c", tiny, "--meta", "rack=7", "--all")
    assert "2 unchanged, 2 too little data" in cli(*command).out
    assert cli(*command, "--json").json["results"][0]["status"] == "unchanged"
    assert cli(*command, "--problem-type", "fp32").code == 2
    assert "cannot go with --all" in cli(*command, "--init", tmp_path).err
    assert "--jobs must be at least 1" in cli(*command, "--jobs", 0).err
    assert "needs --all" in cli(*command[:-1], "--jobs", 2).err


def test_without_the_flag_the_ten_largest_types_are_named(cli, tmp_path):
    rows = [f"{m},1,1,a,1,t{i}\n" for i in range(1, 30) for m in range(1, i + 1)]
    (tmp_path / "data.csv").write_text("m,n,k,kernel,us,dtype\n" + "".join(rows))
    first, *lines = cli("train", tmp_path / "data.csv", "-o", tmp_path / "out").err.splitlines()
    assert "mixes 29 problem types" in first and "train --all" in first
    assert [line.split("'")[1] for line in lines] == [f"t{i}" for i in range(29, 19, -1)]


def test_a_second_run_into_one_folder_is_refused(tmp_path):
    with exclusive(tmp_path), pytest.raises(ms.InputError, match="another run is writing"):
        ms.train_all("simulated:20x2", tmp_path, CONFIG)
    assert list(tmp_path.iterdir()) == []
