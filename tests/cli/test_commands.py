import csv
import io

import pytest
import samples
import yaml
from samples import NAMES

import mlp_select as ms
from mlp_select import Kernel
from mlp_select.files.text import sha256
from mlp_select.rocm.mlp_classification import decode_node


def always(tmp_path, *names):
    selector = decode_node(samples.constant_node(range(len(names), 0, -1), range(len(names))))
    path = tmp_path / f"selector{len(list(tmp_path.iterdir()))}"
    ms.save(selector.replace(solutions=tuple(map(Kernel, names))), path)
    return path


def test_train_prints_the_scores_and_writes_the_folder(cli, tuning, tiny, tmp_path):
    out = tmp_path / "out"
    arguments = ["train", tuning, "-o", out, "-c", tiny, "--seed", 3, "--cu-count", 80]
    arguments += ["--meta", "rack=7", "--meta", "id:string=7", "--meta", "clocks:f32[]=1,2.5"]
    result = cli(*arguments)
    for text in (
        " sizes, held out",
        "P10",
        "worst",
        "best single kernel",
        "nearest neighbour",
        "TENSILE_SOLUTION_SELECTION_METHOD=1",
    ):
        assert text in result.out
    assert "ceiling" not in result.out  # no size is past the clamp
    assert "100%" in result.err
    assert "empty.csv: empty" in result.err
    files = {path.name: path.read_bytes() for path in out.iterdir()}
    assert sorted(files) == ["card.yaml", "library.yaml", "logic.yaml", "report.html"]
    card = yaml.safe_load(files["card.yaml"])
    assert (card["format_version"], card["config"]["steps"], card["library_sha256"]) == (
        4,
        100,
        sha256(out / "library.yaml"),
    )
    metadata = ms.load(out).metadata
    assert [tuple(metadata[x]) for x in ("seed", "rack", "id", "clocks")] == [
        ("s64", 3),
        ("s64", 7),
        ("string", "7"),
        ("f32[]", (1, 2.5)),
    ]
    assert metadata.read("sha256.a/run.csv", "string") == sha256(tuning / "a/run.csv")
    assert metadata.read("sha256.a/run.yaml", "string") == sha256(tuning / "a/run.yaml")
    assert yaml.safe_load(files["logic.yaml"])["CUCount"] == 80

    assert "--force" in cli(*arguments).err
    assert cli(*arguments, "--force", "--json").json["held_out"] == card["scores"]["held_out"]
    assert {path.name: path.read_bytes() for path in out.iterdir()} == files  # the same bytes


def test_the_example_is_labelled_as_simulated(cli, tiny, tmp_path):
    result = cli("train", "simulated:100x4", "-o", tmp_path / "out", "-c", tiny)
    assert "simulated sizes" in result.out
    assert "pass --solutions" in result.out
    assert "simulated data" in (tmp_path / "out/report.html").read_text()
    assert ms.load(tmp_path / "out").metadata.read("simulated", "bool")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--learning-rate", 1e12], "training diverged"),
        (["--learning-rate", 300], "training diverged"),
        (["--meta", "seed=x"], "seed: 'x' is not s64"),
        (["--config", "fsat"], "neither a file nor a preset"),
        (["--blocks", "wide"], "blocks[0][0]"),
        (["--max-macs", 12], "multiply-adds"),
        (["--cu-count", 0], "--cu-count"),
        (["--holdout", 1], "holdout"),
    ],
)
def test_a_failed_training_writes_nothing(cli, tuning, tiny, tmp_path, arguments, message):
    result = cli("train", tuning, "-o", tmp_path / "out", "-c", tiny, "--keep-kernels", *arguments)
    assert (result.code, result.out) == (2, "")
    assert message in result.err
    assert list(tmp_path.iterdir()) == [tiny]


def test_select_takes_sizes_in_every_form(cli, tuned, folder, tmp_path):
    (tmp_path / "sizes.csv").write_text("k,n,m\n4096,8,16\n")
    forms = [
        ["16x8x4096"],
        ["16,8,1,4096"],
        ["k=4096,m=16,n=8"],
        [16, 8, 4096],
        [tmp_path / "sizes.csv"],
    ]
    assert {cli("select", folder, *form).out for form in forms} == {
        f"16x8x1x4096  {tuned.select(16, 8, 4096)}\n"
    }
    for bad in ("16x8", "0x1x1", "missing.csv", f"{2**70}x1x1"):
        assert "neither a file nor a size" in cli("select", folder, bad).err


def test_explain(cli, folder):
    (m, n, _, k), _ = samples.tuning_rows()[0]
    measured, outside = cli(
        "select", folder, f"{m}x{n}x{k}", "99999x64x64", "--explain", "--json"
    ).json
    assert measured["nearest"][0] == {"size": [m, n, 1, k], "octaves": 0}
    assert measured["margin"] == pytest.approx(
        measured["logits"][0] - measured["logits"][1], abs=1e-5
    )
    assert measured["warnings"] == []
    assert "M = 99999 is outside the measured range" in outside["warnings"][0]
    text = cli("select", folder, "99999x64x64", "--explain")
    assert "margin" in text.out
    assert "clamp" in text.err


def test_names_stay_text_in_the_output(cli, tmp_path):
    names = ["=1+1", "[bold]x[/]", 'a,"b', "1e5"]
    path = always(tmp_path, *names)
    header, row = csv.reader(io.StringIO(cli("select", path, "1x1x1", "--top", 9, "--csv").out))
    assert dict(zip(header, row, strict=True))["kernel"] == "'=1+1"
    assert row[6:] == names[1:]
    data = samples.wide_csv(tmp_path / "a.csv", names[:2], [((1, 1, 1, 1), [1, 2])])
    assert "[bold]x[/]" in cli("evaluate", path, data).out


def test_evaluate_flags_trained_rows_and_cross_validates(cli, folder, tuning, tmp_path):
    assert (
        "120 of them were trained on"
        in cli("evaluate", folder, tuning, "--report", tmp_path / "r.html").out
    )
    assert "<svg" in (tmp_path / "r.html").read_text()
    result = cli("evaluate", folder, tuning, "--folds", 2, "--json").json
    assert (result["method"], result["trained_on"]) == ("2-fold cross-validation", 0)
    assert result["scores"]["selector"]["mean"] > result["scores"]["best_single"]["mean"]


def test_against_exits_with_one_past_the_threshold(cli, tmp_path):
    data = samples.wide_csv(
        tmp_path / "a.csv", ["a", "b"], [((7, 7, 1, 7), [90, 100]), ((8, 8, 1, 8), [100, 50])]
    )
    arguments = ["evaluate", always(tmp_path, "a"), data, "--against", always(tmp_path, "b")]
    assert [
        cli(*arguments, *x).code for x in ([], ["--max-slowdown", 0.2], ["--max-slowdown", 0.05])
    ] == [0, 0, 1]
    assert "7x7x1x7" in cli(*arguments).out.partition("Against")[2]
    assert cli(*arguments[:3], "--max-slowdown", 0.1).code == 2


def test_retrain_and_export_into_a_runtime_file(cli, tuning, tiny, tmp_path):
    node = {**samples.constant_node([0] * 3, [7, 8, 9])}
    built = samples.write_yaml(tmp_path / "built.yaml", samples.runtime_document(node, NAMES[1:4]))
    assert (
        cli(
            "train", tuning, "-o", tmp_path / "out", "-c", tiny, "--init", built, "--keep-kernels"
        ).code
        == 0
    )
    assert cli("export", tmp_path / "out", "--into", built, "-o", tmp_path / "new.dat").code == 0
    old, new = (
        cli("evaluate", x, tuning, "--json").json["scores"]["selector"]
        for x in (built, tmp_path / "new.dat")
    )
    assert new["mean"] > old["mean"] + 0.2
    assert ms.load(tmp_path / "new.dat").table == (7, 8, 9)


def test_inspect(cli, tuning, folder, tuned, tmp_path):
    summary = cli("inspect", tuning, "--json").json
    assert (summary["sizes"], summary["kernels"]) == (120, 5)
    assert [(x["format"], x["sizes"]) for x in summary["files"]] == [
        ("empty file", 0),
        ("wide CSV with solutions", 70),
        ("wide CSV with solutions", 50),
    ]
    assert "empty.csv: empty, so skipped" in cli("inspect", tuning).out
    assert cli("inspect", tuning / "a/run.yaml", "--json").json["kernels"] == 5
    for path in (folder, folder / "library.yaml", folder / "logic.yaml"):
        assert cli("inspect", path, "--json").json["kernel_names"] == list(tuned.kernels)
    assert "A valid selector" in cli("inspect", folder).out
    (tmp_path / "sizes.txt").write_text("1 2 3\n1 2 3\n")
    assert "1 sizes and 2 calls" in cli("inspect", tmp_path / "sizes.txt").out
    assert cli("inspect", tmp_path / "missing").code == 2
    assert cli("inspect", *tuning.rglob("empty.csv")).code == 2


def test_inspect_shortens_long_lists(cli, tmp_path):
    for i in range(30):
        text = f"m,n,k,gpu,kernel,us,hue\n1,1,1,gpu{i},a,1,red\n1,1,1,gpu{i},b,2,blue\n"
        (tmp_path / f"{i}.csv").write_text(text)
    printed, summary = cli("inspect", tmp_path).out, cli("inspect", tmp_path, "--json").json
    assert (len(summary["files"]), len(summary["tables"]), len(summary["notes"])) == (30, 30, 30)
    assert len(printed.splitlines()) < 50 and "likewise in 27 more" in printed


def test_train_does_not_say_how_to_deploy_what_it_advises_against(cli, tiny, tmp_path):
    rows = (f"{m},64,64,{name},{time}\n" for m in range(8, 880, 8) for name, time in ("a1", "b2"))
    (tmp_path / "t.csv").write_text("m,n,k,kernel,us\n" + "".join(rows))
    printed = cli("train", tmp_path / "t.csv", "-o", tmp_path / "s", "-c", tiny).out
    assert "Do not deploy" in printed
    assert "switch it on" not in printed and "shows where the picks lose" in printed


def test_suggest_prints_what_a_tensile_config_takes(cli, folder, tmp_path):
    (section,) = yaml.safe_load(cli("suggest", folder, "-n", 3).out)
    assert [len(item["Exact"]) for item in section["ProblemSizes"]] == [4, 4, 4]
    (tmp_path / "sizes.txt").write_text("5 6 7\n")
    assert cli("suggest", folder, "--workload", tmp_path / "sizes.txt", "--json").json == [
        [5, 6, 1, 7]
    ]


def test_a_size_at_which_every_kernel_failed_is_not_suggested_again(cli, tiny, tmp_path):
    rows = [((8, 8, 1, 8), [5, 6]), ((16, 8, 1, 8), [6, 5]), ((99, 99, 1, 99), [-1, -1])]
    data = samples.wide_csv(tmp_path / "a.csv", ["a", "b"], rows)
    assert cli("train", data, "-o", tmp_path / "out", "-c", tiny, "--holdout", 0).code == 0
    (tmp_path / "sizes.txt").write_text("99 99 99\n5 6 7\n")
    suggested = cli("suggest", tmp_path / "out", "--workload", tmp_path / "sizes.txt", "--json")
    assert suggested.json == [[5, 6, 1, 7]]
    assert ms.load(tmp_path / "out").provenance.sizes.tolist() == [[8, 8, 1, 8], [16, 8, 1, 8]]


def test_a_file_of_kernels_to_exclude_applies_to_simulated_data(cli, tmp_path):
    (tmp_path / "bad.txt").write_text("simulated1_*\nsimulated3_*\n")
    options = ["simulated:20x5", "--exclude", tmp_path / "bad.txt", "--json"]
    selector = always(tmp_path, ms.simulate(20, 5).kernels[1])
    assert cli("inspect", *options).json["kernels"] == 3
    assert "none of the kernels" in cli("evaluate", selector, *options).err


def test_folds_do_not_silently_score_another_recipe(cli, tuned, tuning, tmp_path):
    def own_loss(logits, efficiency, progress):
        return -(logits * efficiency).mean(axis=1) * 0

    benchmarks, config = ms.read_benchmarks(tuning), samples.TINY.replace(steps=100, samples=500)
    ms.save(ms.fit(benchmarks, config, loss=own_loss), tmp_path / "custom")
    ms.save(ms.fit(benchmarks, config, init=tuned), tmp_path / "tuned")
    assert "own_loss" in cli("evaluate", tmp_path / "custom", tuning, "--folds", 2).err
    assert "fine-tuned" in cli("evaluate", tmp_path / "tuned", tuning, "--folds", 2).err
    usual, custom = (
        ms.cross_validate(benchmarks, config, folds=2, loss=x) for x in (None, own_loss)
    )
    assert usual.efficiency.mean() > custom.efficiency.mean()
    assert ms.cross_validate(benchmarks, config, folds=2, init=tuned).trained_on.all()


def test_select_warns_outside_the_measured_range(cli, tuned, folder):
    measured = "x".join(map(str, tuned.provenance.sizes[0]))
    result = cli("select", folder, measured, "64x64x9000", "--json")
    assert [len(pick["warnings"]) for pick in result.json] == [0, 1]
    assert "64x64x1x9000: K = 9000 is outside the measured range" in result.err
    many = cli("select", folder, *(f"64x64x{9000 + i}" for i in range(60)))
    assert many.err.splitlines()[50:] == ["warning: and 10 more, which --json lists"]
