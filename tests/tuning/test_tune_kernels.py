"""`tune` for the user's own kernels, from Python and with `--command`; and `suggest`."""

import csv
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import samples
import simulated_tuning
import yaml

import mlp_select as ms
from mlp_select.tuning import tune as tune_kernels

CONFIG = ms.Config(**yaml.safe_load(samples.TINY_YAML))
SIZES = [[m, 64, 1, 64] for m in np.geomspace(8, 20_000, 40).astype(int).tolist()]
KERNELS = ["small", "large", "slow", "never"]
# The same times, and a kernel that crashes.
PROGRAM = """\
echo "gpu: Card $1"; echo warming up
while read m n batch k kernel; do
  case $kernel in
    small) time=$((100 + m * 10))e-9;; large) time=$((5000 + m))e-9;; 'very slow') time=1;;
    never) time=-1;; *) exit 1;;
  esac
  echo "$m $n $batch $k $kernel $time"
done
"""


class Measure:
    def __init__(self, stop_at=None):
        self.asked, self.stop_at = [], stop_at

    def __call__(self, size, kernel):
        if len(self.asked) == self.stop_at:
            raise KeyboardInterrupt
        self.asked.append((size, kernel))
        nanoseconds = {"small": 100 + size[0] * 10, "large": 5000 + size[0], "slow": 1e9}
        return nanoseconds[kernel] * 1e-9 if kernel in nanoseconds else None


@pytest.fixture
def no_fit(monkeypatch):
    monkeypatch.setattr(tune_kernels, "fit", samples.untrained)


def test_tune_gives_a_selector_and_its_timings():
    measure, shares = Measure(), []
    tuned = ms.tune(measure, SIZES, KERNELS, max_timings=90, config=CONFIG, progress=shares.append)
    assert len(set(measure.asked)) == len(measure.asked) == 90
    assert {type(x) for size, _ in measure.asked for x in size} == {int}
    assert [tuned.selector.select(m, 64, 64) for m in (21, 9001)] == ["small", "large"]
    (m, *_), speed = tuned.benchmarks.sizes[0], tuned.benchmarks.speed
    column = tuned.benchmarks.kernels.index
    assert speed[0, column("small")] == pytest.approx(2 * m * 64 * 64 / (100 + m * 10))
    assert np.nanmax(speed[:, column("never")]) == -1
    assert shares[-1] == 1


@pytest.mark.usefixtures("no_fit")
def test_an_interrupted_call_goes_on_from_its_file(tmp_path):
    options = {"max_timings": 60, "timings": tmp_path / "timings.csv"}
    first, second = Measure(stop_at=25), Measure()
    with pytest.raises(KeyboardInterrupt):
        ms.tune(first, SIZES, KERNELS, **options)
    tuned = ms.tune(second, SIZES, KERNELS, **options)
    assert len(set(first.asked + second.asked)) == len(first.asked + second.asked) == 60
    read = ms.read_benchmarks(tmp_path / "timings.csv")
    assert sorted(read.best) == pytest.approx(sorted(tuned.benchmarks.best))
    with pytest.raises(ms.InputError, match=r"timings\.csv: the timings so far are of"):
        ms.tune(second, SIZES, KERNELS, device=ms.Device("gfx950"), **options)


@pytest.mark.usefixtures("no_fit")
@pytest.mark.parametrize(("budget", "asked"), [(1, 1), (5, 5), (1000, 6)])
def test_the_budget_or_the_table_is_the_limit(budget, asked):
    ms.tune(measure := Measure(), SIZES[:3] * 2, KERNELS[:2], max_timings=budget)
    assert len(measure.asked) == asked


@pytest.mark.usefixtures("no_fit")
def test_two_launches_of_one_solution_stay_apart():
    kernels = [ms.Kernel(f"algo7#splitK={x}", index=7, launch=f"splitK={x}") for x in (1, 8)]
    tuned = ms.tune(lambda _, name: int(name[-1]) * 1e-6, SIZES[:6], kernels)
    winners = {tuned.benchmarks.kernels[column] for column in tuned.benchmarks.winners}
    assert (len(tuned.benchmarks.kernels), winners) == (2, {"algo7#splitK=1"})


@pytest.mark.usefixtures("no_fit")
@pytest.mark.parametrize(("confirm", "winner"), [(False, "lucky"), (True, "steady")])
def test_confirming_exposes_a_lucky_timing(confirm, winner):
    asked = Counter()

    def measure(size, kernel):
        asked[size, kernel] += 1
        return 1e-5 if kernel == "steady" else 8e-6 if asked[size, kernel] == 1 else 1.2e-5

    table = ms.tune(
        measure, SIZES[:4], ["steady", "lucky"], max_timings=20, confirm=confirm
    ).benchmarks
    assert {table.kernels[column] for column in table.winners} == {winner}
    assert asked.total() <= 20


@pytest.mark.usefixtures("no_fit")
def test_a_prior_saves_timings_and_is_not_among_them():
    names = [f"kernel {i}" for i in range(30)]
    speed = np.where(np.arange(30) == np.arange(40)[:, None] // 10 * 7, 20.0, 10.0)
    row_of, asked = {tuple(size): row for row, size in enumerate(SIZES)}, []

    def measure(size, kernel):
        asked.append(kernel)
        return 1e-3 / speed[row_of[size], names.index(kernel)]

    prior = ms.Benchmarks(SIZES, speed, names)
    with ThreadPoolExecutor(2) as executor:
        table = ms.tune(
            measure, SIZES, names, max_timings=100, prior=prior, executor=executor
        ).benchmarks
    assert np.isfinite(table.speed).sum() == len(asked) <= 100
    found = [
        names.index(table.kernels[x]) == speed[row_of[tuple(y)]].argmax()
        for x, y in zip(table.winners, table.sizes.tolist(), strict=True)
    ]
    assert np.mean(found) > 0.9


def test_tune_takes_problems_with_named_dimensions(tmp_path):
    lengths = np.geomspace(8, 8000, 12).astype(int)
    problems = pd.DataFrame(
        {"length": [*lengths, *lengths], "kind": ["dense"] * 12 + ["sparse"] * 12}
    )

    def measure(problem, kernel):
        return 1e-5 * (1 if kernel == problem[1] else 2) * problem[0]

    options = {"dims": ["length", "kind"], "config": CONFIG, "timings": tmp_path / "timings.csv"}
    selector = ms.tune(measure, problems, ["sparse", "dense"], **options).selector
    assert [selector.select(length=100, kind=x) for x in ("dense", "sparse")] == ["dense", "sparse"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"measure": None}, "`measure` must be a function"),
        ({"measure": lambda *_: None}, "no kernel could run any size"),
        ({"measure": lambda *_: 0}, "must be seconds above 0"),
        ({"measure": lambda *_: "soon"}, "found 'soon'"),
        ({"kernels": "small"}, "`kernels` must be a list of names"),
        ({"max_timings": 0}, "`max_timings` must be"),
        ({"sizes": np.zeros((0, 4), int)}, "`sizes` is empty"),
        ({"calls": [1]}, "`calls` must be 40 numbers"),
        ({"prior": "old"}, "`prior` must be Benchmarks"),
        ({"dims": ["length", "kind"]}, "length"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"measure": Measure(), "sizes": SIZES, "kernels": KERNELS, "max_timings": 9}
    with pytest.raises(ms.InputError, match=message):
        ms.tune(**arguments | change)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "time it.sh").write_text(PROGRAM)
    (tmp_path / "kernels.txt").write_text("# ours\nsmall\nlarge\n\nvery slow\nnever\n$(<b>)\n")
    (tmp_path / "sizes.txt").write_text("".join(f"{m} 64 64\n" for m in (9, 30, 3001, 9000)))
    return "tune", "sizes.txt", "-o", "out", "--kernels", "kernels.txt", "--max-timings", 90


def test_a_command_times_the_users_kernels(cli, files, tiny, tmp_path):
    result = cli(*files, "--command", "sh 'time it.sh' A", "-c", tiny, "--json").json
    assert (result["gpu"], result["line"]) == ("Card A", None)
    assert result["timed"]["speedup"] > 1.05
    (problem,) = result["problems"]
    assert [(x["kernel"], x["why"]) for x in problem["left_out"]] == [("$(<b>)", "crashed")]
    assert "$(&lt;b&gt;) crashed" in (tmp_path / "out/report.html").read_text()
    selector = ms.load(problem["selector"])
    assert [selector.select(m, 64, 64) for m in (20, 8000)] == ["small", "large"]
    other = cli(*files, "--command", "sh 'time it.sh' B", "-c", tiny)
    assert other.code == 2
    assert "but this is GPU 'Card B'" in other.err


TILES = """\
while read m n batch k tile; do
  echo >> count; test -e broken && test $(wc -l < count) -gt 20 && exit 0
  echo "$m $n $batch $k $tile $(((m + tile - 1) / tile * (tile + 40) * 262))e-9"
done
"""


@pytest.fixture
def tiles(cli, files, monkeypatch):
    simulated_tuning.without_training(monkeypatch)
    Path("tiles.sh").write_text(TILES)
    Path("kernels.txt").write_text("16\n32\n64\n128\n256\n")
    Path("sizes.txt").write_text("".join(f"{m} 512 512\n" for m in (1, 2, 4, 8, 16, 4096)))
    return lambda: cli(*files, "--command", "sh tiles.sh", "--json")


def test_the_rival_is_the_best_by_the_total_time_that_is_reported(tiles):
    result = tiles().json
    sizes = (1, 2, 4, 8, 16, 4096)
    totals = {x: sum(-(-m // x) * (x + 40) for m in sizes) * 0.262 for x in (16, 32, 64, 128, 256)}
    assert totals[int(result["baseline_kernel"])] == min(totals.values()) < totals[16] / 2
    assert result["timed"]["before_us"] == pytest.approx(min(totals.values()))


def test_a_program_that_goes_quiet_is_an_error_and_the_next_run_recovers(tiles):
    Path("broken").touch()
    assert tiles().code == 2
    rows = list(csv.DictReader(Path("out/timings.csv").read_text().splitlines()))
    assert {x["status"] for x in rows} == {"ok"}

    # An earlier release took the silence for refusals.
    silent = (
        f",,,,,,,{m},512,1,512,{x},,-1,search,cannot_run\n"
        for m in (16, 4096)
        for x in (16, 32, 64, 128, 256)
    )
    with Path("out/timings.csv").open("a") as file:
        file.writelines(silent)
    Path("broken").unlink()
    assert tiles().json["timed"]["sizes"] == 6


def test_a_command_takes_problems_with_named_dimensions(cli, files, tiny):
    Path("named.sh").write_text(
        "while read length kind kernel; do time=2; test $kind = $kernel && time=1\n"
        'echo "$length $kind $kernel $((time * length))e-6"; done\n'
    )
    Path("kernels.txt").write_text("dense\nsparse\n")
    rows = (f"{x};{2**i};{y}\n" for x, y in (("dense", 3), ("sparse", 1)) for i in range(3, 15))
    Path("sizes.txt").write_text("kind;length;calls\n" + "".join(rows))
    options = "--command", "sh named.sh", "--dims", "length,kind", "-c", tiny, "--json"
    result = cli(*files, *options).json
    assert (result["baseline_kernel"], result["timed"]["speedup"]) == ("dense", pytest.approx(1.25))
    (problem,) = result["problems"]
    assert problem["sizes"][0]["size"] == [16384, "dense"]
    assert ms.load(problem["selector"]).select(length=99, kind="sparse") == "sparse"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--command", "echo hello"], "echo answered no pair"),
        (["--command", "false"], "nothing could be timed: false exited with 1"),
        (["--command", "no-such-program"], "found no program"),
        (["--command", "sh 'open"], "no closing quotation"),
        (["--command", "cat", "--budget", "soon"], "--budget must be a time"),
        (["--command", "cat", "--vary", "Q"], "--vary must be"),
        ([], "--command and --kernels go together"),
    ],
)
def test_a_command_that_cannot_work_says_why(cli, files, arguments, message):
    result = cli(*files, *arguments)
    assert result.code == 2
    assert message in result.err


@pytest.mark.usefixtures("files")
def test_suggest_starts_from_a_workload_alone(cli):
    sizes = cli("suggest", "sizes.txt", "-n", 12, "--json").json
    assert sizes == cli("suggest", "--workload", "sizes.txt", "-n", 12, "--json").json
    assert sizes == ms.suggest(ms.read_workload("sizes.txt"), 12).tolist()
    assert {x[0] for x in sizes[:4]} == {9, 30, 3001, 9000}
    assert len({x[0] for x in sizes}) == 12
    assert {tuple(x[1:]) for x in sizes} == {(64, 1, 64)}
    assert "name a workload" in cli("suggest").err


@pytest.mark.usefixtures("files")
def test_suggest_names_untried_pairs(cli, tmp_path):
    arguments = "suggest", "sizes.txt", "--kernels", "kernels.txt", "-n", 20
    first = cli(*arguments).out.splitlines()
    rows = (f"{','.join(line.split(' ', 4))},{1 + len(line)}\n" for line in first)
    (tmp_path / "data.csv").write_text("m,n,batch,k,kernel,us\n" + "".join(rows))
    second = cli(*arguments, "--data", "data.csv").out.splitlines()
    assert len(set(first + second)) == 40


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_the_script_for_cpu_kernels(script, tiny, tmp_path):
    few = "--kernels", 2, "--timings", 12, "--unseen", 2
    result = script("train/tune_cpu_kernels.py", *few, "--config", tiny, "-o", tmp_path / "out")
    assert "selector: geomean" in result.out
    assert ms.load(tmp_path / "out").solutions[0].shape.depth == 128


def test_the_script_for_triton_kernels(script, tiny, monkeypatch):
    pytest.importorskip("triton")
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("there is no GPU")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    few = "--timings", 50, "--unseen", 2, "--config", tiny
    assert "selector: geomean" in script("train/tune_triton_kernels.py", *few).out
