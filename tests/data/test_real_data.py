"""Real benchmark files give the parse results that their SOURCE.md states, and train."""

import lzma
import pickle
import sys
import tarfile

import jax
import numpy as np
import pytest
import reference
import yaml
from samples import cells_of, notes_of, random_sizes

import mlp_select as ms
from mlp_select.evaluation.evaluate import baseline_outcomes
from mlp_select.training.cross_validation import held_out

MEASURED_TRAIN = """
import pickle, resource, sys, mlp_select as ms
benchmarks = ms.read_benchmarks(sys.argv[1])
trained = ms.train(benchmarks, ms.load_config("fast").replace(holdout=0, steps=200))
trained.save(sys.argv[2])
print(*trained.warnings, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
with open(sys.argv[3], "wb") as stream:
    pickle.dump(benchmarks, stream)
"""


@pytest.fixture(scope="module")
def data(shared):
    return shared / "data"


def row(benchmarks, size):
    return benchmarks.speed[benchmarks.sizes.tolist().index(list(size))]


@pytest.mark.parametrize(
    ("path", "sizes", "kernels", "tables", "valid"),
    [
        ("autoheuristic-a100/a100-mixed.csv", 1493, 54, 1, 1493 * 54 - 51767),
        ("autoheuristic-a100/a100-timm.csv", 488, 199, 1, 488 * 199 - 83502),
        ("tensile-gfx906-sgemm", 3 * 384, 272, 3, 384 * 272),
        ("tensilelite-mi250x-hhs/*/Round1_*", 23, 6266, 1, 144118),
        ("tensilelite-mi250x-hhs/*/Round2_*", 23, 2568, 1, 5985),
        ("tensilelite-mi250x-hhs/*/Round3_*", 23, 4900, 1, 9520),
        ("tensilelite-mi250x-hhs/try", 23, 5482, 1, 64353),
        ("tensilelite-mi250x-hhs/try32", 23, 8252, 1, 95270),
        ("tensilelite-mi250x-hhs", 23, 13734, 1, 159623),
        ("tensilelite-mi350x-bf16/small/Cijk*.csv", 1, 420, 1, 740),
        ("tensilelite-mi350x-bf16/small/Cijk*.yaml", 0, 420, 0, 0),
        ("tensilelite-mi350x-bf16/small/client.log", 1, 420, 1, 740),
        ("tensilelite-mi350x-bf16/small/gfx950*", 1, 1, 1, 1),
        ("hipblaslt-logic/gfx90a", 5201, 295, 1, 5201),
        ("hipblaslt-logic/gfx942/Equality", 362, 292, 1, 362),
        ("hipblaslt-logic/gfx942/GridBased/*F8HS*", 4, 2, 1, 4),
        ("hipblaslt-logic/gfx942/GridBased/*HF8*", 985, 550, 1, 985),
        ("hipblaslt-bench/mi350x-tn.log", 64, 8, 1, 66),
        ("hipblaslt-bench/mi350x-mixed-transposes.log", 18, 3, 3, 18),
        ("hipblaslt-bench/sample-2023-columns.log", 1, 0, 1, 1),
        ("hipblaslt-bench/sample-2024-columns.log", 2, 0, 2, 3),
        ("hipblaslt-bench/sample-winner-block.log", 1, 1, 1, 1),
        ("tunableop", 2062, 12, 6, 2076),
    ],
)
def test_counts(cli, data, path, sizes, kernels, tables, valid):
    summary = cli("inspect", data / path, "--json").json
    assert (summary["sizes"], summary["kernels"], len(summary["tables"])) == (
        sizes,
        kernels,
        tables,
    )
    assert sum(file["cells"]["valid"] for file in summary["files"]) == valid


@pytest.mark.parametrize(
    ("name", "first", "bests"),
    [
        ("Ailk_Bjlk", 128, [(293, 26), (622, 26)]),
        ("Ailk_Bljk", 165, [(288, 69), (616, 69)]),
        ("Alik_Bljk", 167, [(274, 113), (582, 113)]),
    ],
)
def test_gfx906(data, name, first, bests):
    benchmarks = ms.read_benchmarks(data / f"tensile-gfx906-sgemm/Cijk_{name}_SB.csv")
    assert (benchmarks.speed[0, 0], benchmarks.problem.device.architecture) == (first, "gfx906")
    for size, (speed, position) in zip(
        [(192, 240, 1, 256), (319, 300, 1, 256)], bests, strict=True
    ):
        assert row(benchmarks, size).max() == row(benchmarks, size)[position] == speed


def test_mi250x(data):
    folder = data / "tensilelite-mi250x-hhs"
    speeds = row(ms.read_benchmarks(folder / "try/Round1_1_CSVWinner.csv"), (1104, 1335, 1, 4608))
    assert (speeds[0], speeds.max(), speeds.argmax()) == pytest.approx((10386.9, 28569.1, 34))
    for paths, expected in (
        (folder / "*/Round1_*", [142639, 9518.87]),
        (folder, [144444, 11237.2]),
    ):
        benchmarks = ms.read_benchmarks(paths)
        assert [
            np.nanmax(row(benchmarks, x)) for x in ((10240, 512, 1, 1280), (320, 154, 1, 768))
        ] == pytest.approx(expected)


def test_mi350x_small(data):
    folder = data / "tensilelite-mi350x-bf16/small"
    table, log, whole = (ms.read_benchmarks(folder / x) for x in ("Cijk*.csv", "client.log", "."))
    speeds = row(table, (128256, 32768, 1, 8192))
    assert ((speeds > 0).sum(), speeds[12], speeds.argmax()) == (373, 0, 305)
    assert (speeds[0], speeds[305]) == ((654730 + 653399) / 2, (1332980 + 1338220) / 2)
    assert cells_of(table) == cells_of(log) == cells_of(whole)


@pytest.mark.parametrize(
    ("path", "first", "last"),
    [
        ("gfx90a", ((1024, 512, 1, 1600), 0), ((32769, 32769, 1, 4101), 294)),
        ("gfx942/Equality", ((1536, 2048, 1, 256), 286), ((160, 2048, 1, 32), 220)),
        ("gfx942/GridBased/*F8HS*", ((128, 1, 1, 128), 1), ((129, 129, 1, 128), 0)),
        ("gfx942/GridBased/*HF8*", ((128, 1, 1, 640), 3), ((12288, 12288, 1, 65536), 507)),
    ],
)
def test_logic_files(data, path, first, last):
    benchmarks = ms.read_benchmarks(data / "hipblaslt-logic" / path)
    assert [(tuple(benchmarks.sizes[i]), np.nanargmax(benchmarks.speed[i])) for i in (0, -1)] == [
        first,
        last,
    ]


@pytest.mark.parametrize(
    ("name", "problem_type", "size", "speed"),
    [
        ("mi350x-tn", "TN bf16", (102400, 4096, 1, 2048), 1148350),
        ("mi350x-tn", "TN bf16", (37888, 2048, 1, 3584), 1140990),
        ("mi350x-mixed-transposes", "TN", (4096, 4096, 1, 4096), 994793),
        ("mi350x-mixed-transposes", "NT", (4096, 22016, 1, 4096), 1129820),
        ("sample-2023-columns", "NN fp32", (128, 128, 1, 128), 415.278),
        ("sample-2024-columns", "NN fp32", (128, 128, 1, 128), 403.298),
        ("sample-2024-columns", "TN bf16", (16, 16, 1, 4096), (192.399 + 148.734) / 2),
        ("sample-winner-block", "NN fp16", (1024, 512, 1, 1024), 66613.8),
    ],
)
def test_bench_logs(data, name, problem_type, size, speed):
    benchmarks = ms.read_benchmarks(data / f"hipblaslt-bench/{name}.log", problem_type=problem_type)
    assert (benchmarks.kind, np.nanmax(row(benchmarks, size))) == ("baseline", pytest.approx(speed))


@pytest.mark.parametrize(
    ("path", "sizes", "problems", "calls", "first"),
    [
        ("hipblaslt-bench/workload-mask32.log", 20, 5, 20, [1, 200, 800, 24]),
        ("hipblaslt-bench/workload-profile.yaml", 15, 3, 15480, [128256, 32768, 1, 4096]),
        ("tunableop/tunableop_results0.csv", 2062, 6, 2076, [1024, 1000, 1, 12544]),
    ],
)
def test_workloads(cli, data, path, sizes, problems, calls, first):
    workload = ms.read_workload(data / path)
    assert (len(workload.sizes), len(set(workload.problems)), workload.calls.sum()) == (
        sizes,
        problems,
        calls,
    )
    assert workload.sizes[0].tolist() == first
    assert cli("inspect", data / path, "--json").json["sizes"] == sizes


def test_tunableop(data):
    largest = ms.read_benchmarks(data / "tunableop", problem_type="GemmAndBiasTunableOp_float_TN")
    assert (largest.speed.shape, largest.problem.device.architecture) == ((2052, 5), "gfx1151")
    assert cells_of(largest)[(10, 158, 1, 256), "Gemm_Hipblaslt_1286"] == 1


@pytest.mark.parametrize(
    ("name", "single", "gridbased"),
    [("mixed", (0.813, 0), (0.965, 0)), ("timm", (0.770, 67), (0.830, 62))],
)
def test_baselines_give_the_reference_figures(data, name, single, gridbased):
    benchmarks = ms.read_benchmarks(data / f"autoheuristic-a100/a100-{name}.csv")
    fold = np.arange(len(benchmarks.sizes)) % 5
    parts = [
        baseline_outcomes(benchmarks.take(fold != i), benchmarks.take(fold == i)) for i in range(5)
    ]
    for picker, expected in (("best_single", single), ("gridbased", gridbased)):
        efficiency = np.concatenate([part[picker].efficiency for part in parts])
        assert (efficiency.mean(), (efficiency == 0).sum()) == pytest.approx(expected, abs=6e-4)


@pytest.mark.parametrize(
    ("path", "flags", "floor"),
    [
        ("autoheuristic-a100/a100-mixed.csv", "", 0.97),
        ("autoheuristic-a100/a100-timm.csv", "", 0.93),
        ("tensile-gfx906-sgemm/Cijk_Ailk_Bjlk_SB.csv", "", 0.96),
        ("tensile-gfx906-sgemm/Cijk_Ailk_Bljk_SB.csv", "", 0.96),
        ("tensile-gfx906-sgemm/Cijk_Alik_Bljk_SB.csv", "", 0.96),
        ("tensilelite-mi250x-hhs/*/Round1_*", "--folds 2", 0.85),
    ],
)
def test_train(cli, data, tmp_path, path, flags, floor):
    """benchmarks/quality.py has the figures for the default settings on every table."""
    short = ["-c", "fast", "--steps", 300, "--samples", 4000, *flags.split()]
    result = cli("train", data / path, "-o", tmp_path / "out", *short, "--json").json
    assert result["held_out"]["scores"]["selector"]["mean"] > floor
    assert result["macs"] <= 30_000
    selector, sizes = ms.load(tmp_path / "out/library.yaml"), random_sizes(20)
    assert jax.jit(selector.pick)(sizes).tolist() == selector.pick(sizes).tolist()
    if "gfx906" in path:
        sources = yaml.load((data / path).with_suffix(".yaml").read_text(), yaml.CSafeLoader)
        reference.check_logic_file((tmp_path / "out/logic.yaml").read_text(), sources)


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read in Linux's unit")
def test_the_mi350x_archive(python, data, tmp_path):
    with tarfile.open(data / "tensilelite-mi350x-bf16/tn-bulk.tar.xz") as archive:
        archive.extractall(tmp_path / "bulk", filter="data")
    result = python("-c", MEASURED_TRAIN, *(tmp_path / x for x in ("bulk", "out", "read")))
    benchmarks = pickle.loads((tmp_path / "read").read_bytes())
    valid = benchmarks.speed > 0
    assert (valid.shape, valid.any(axis=0).sum(), valid.sum()) == ((55, 33240), 20497, 251747)
    assert notes_of(benchmarks)["empty_file"] == 10
    assert sum(kernel.parameters is not None for kernel in benchmarks.solutions) == 6608
    bests = [
        np.nanmax(row(benchmarks, x))
        for x in ((512, 2048, 1, 3584), (152064, 2048, 1, 8192), (32000, 4096, 1, 8192))
    ]
    assert bests == [283513, 1199760, 1185420]

    assert int(result.out.split()[-1]) * 1024 < 2e9
    assert "have parameters" in result.out
    ours, logic, sizes = (
        ms.load(tmp_path / "out").replace(ranges=None),
        ms.load(tmp_path / "out/logic.yaml"),
        np.vstack([benchmarks.sizes, random_sizes(999)]),
    )
    assert (logic.kernels, logic.pick(sizes).tolist()) == (ours.kernels, ours.pick(sizes).tolist())
    reference.check_logic_file(
        (tmp_path / "out/logic.yaml").read_text(),
        [x.parameters for x in benchmarks.solutions if x.parameters],
    )


def test_a_shipped_table_becomes_a_network_that_agrees_as_well_as_gridbased(data, tmp_path):
    (path,) = (data / "hipblaslt-logic/gfx90a").iterdir()
    benchmarks = ms.read_benchmarks(path)

    fold = np.arange(0, 5201, 5)
    ms.save(ms.fit(benchmarks.take(np.delete(np.arange(5201), fold))), tmp_path / "out")
    scores = held_out(benchmarks, [fold], [ms.load(tmp_path / "out/logic.yaml")]).scores
    assert scores["selector"].agreement >= scores["gridbased"].agreement
    sources = yaml.load(lzma.decompress(path.read_bytes()), yaml.CSafeLoader)[5]
    reference.check_logic_file((tmp_path / "out/logic.yaml").read_text(), sources)


@pytest.mark.parametrize(
    ("name", "dimensions", "shape", "timings"),
    [("mi300x-convolutions", 15, (9555, 17), 37_666), ("a100-attention", 6, (4647, 8), 30_186)],
)
def test_tables_with_named_dimensions(shared, name, dimensions, shape, timings):
    path = shared / f"data/named-dimensions/{name}.csv"
    dims = ",".join(path.read_text().partition("\n")[0].split(",")[:dimensions])
    with pytest.raises(ms.InputError) as error:
        ms.read_benchmarks(path)
    assert f"dims={dims.split(',')}" in str(error.value)
    table = ms.read_benchmarks(path, dims=dims)
    assert (table.speed.shape, (table.speed > 0).sum(), table.notes) == (shape, timings, ())
