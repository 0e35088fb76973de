"""`hipblaslt-bench` output and hipBLASLt's tuning file: what separates, and what never wins."""

import pytest
from samples import cells_of, notes_of

import mlp_select as ms

BANNER = (
    "hipBLASLt version: 1201\nhipBLASLt git version: beef\n"
    "Device ID 0 : AMD Instinct MI300A gfx942:sramecc+:xnack-\n"
)
A, B = (64, 32, 1, 16), (128, 32, 1, 16)


def row(index, speed, *, m=64, position=0, name=None, before=None, **columns):
    cells = {**(before or {}), "transA": "T", "transB": "N", "m": m, "n": 32, "k": 16}
    cells |= {"d_type": "f16_r", **columns, "hipblaslt-Gflops": speed, "us": 10}
    return (
        f"[{position}]:{','.join(cells)}\n    {','.join(map(str, cells.values()))}\n"
        f"    --Solution index: {index}\n    --Solution name:  {name or f'k{index}'}\n"
        "    --kernel name:    code\n"
    )


def run(*lines):
    return f"Is supported {len(lines)} / Total solutions: 9\n" + "".join(lines)


@pytest.fixture
def read(tmp_path):
    def write_and_read(*texts, **options):
        for number, text in enumerate(texts):
            (tmp_path / f"{number}.log").write_text(text)
        return ms.read_benchmarks(tmp_path, **options)

    return write_and_read


PAIR = BANNER + run(row(1, 50), row(2, 40, position=1))


def test_indices_and_the_build_are_kept(read):
    benchmarks = read(BANNER + run(row(1, 50, name="k"), row(2, 40, position=1, name="k")))
    assert [(x.name, x.index) for x in benchmarks.solutions] == [("k#1", 1), ("k#2", 2)]
    assert benchmarks.device == ms.Device("gfx942", "MI300A", revision="beef")


def test_only_one_builds_indices_are_kept(read):
    older = BANNER.replace("beef", "dead") + run(
        row(7, 30, name="k1"), row(1, 9, position=1, name="x")
    )
    benchmarks = read(PAIR + run(row(1, 5, m=128), row(2, 6, m=128, position=1)), older)
    assert {x.name: x.index for x in benchmarks.solutions} == {"k1": 1, "k2": 2, "x": None}
    assert notes_of(benchmarks)["several_builds"] == 2


@pytest.mark.parametrize(
    ("column", "wrong", "right"),
    [("atol", "failed", "1e-05"), ("norm_error", "-nan", "0"), ("norm_error", "0.4", "0.001")],
)
def test_a_failed_check_never_wins(read, column, wrong, right):
    benchmarks = read(
        run(row(1, 50, **{column: wrong}), row(2, 40, position=1, **{column: right}))
        + run(row(1, 5, m=128, **{column: wrong}), row(2, 4, m=128, position=1, **{column: wrong}))
    )
    assert cells_of(benchmarks) == {(A, "k1"): -1, (A, "k2"): 40}
    assert benchmarks.failed_sizes.tolist() == [list(B)]


@pytest.mark.parametrize("column", ["splitK", "wgm"])
def test_launches_are_kernels_of_their_own(read, column):
    benchmarks = read(run(row(1, 50, **{column: 0}), row(1, 60, position=1, **{column: 4})))
    assert [(x.index, x.launch) for x in benchmarks.solutions] == [(1, ""), (1, f"{column}=4")]


@pytest.mark.parametrize(
    ("column", "value", "epilogue"),
    [
        ("swizzle_b", 1, "swizzle-b"),
        ("scaleA", 2, "scaled-vector+scales=2/0"),
        ("amaxD", 1, "amax"),
        ("compute_type", "f32_bf16_r", "f32_bf16"),
        ("c_type", "f32_r", "c-type=fp32"),
    ],
)
def test_what_is_computed_separates_problem_types(read, column, value, epilogue):
    text = PAIR + run(row(3, 9, **{column: value}), row(4, 8, position=1, **{column: value}))
    assert read(text, problem_type="plain").kernels == ("k1", "k2")
    other = read(text, problem_type=f"TN fp16 {epilogue}")
    assert (other.kernels, other.problem.epilogue) == (("k3", "k4"), epilogue)


def test_other_arguments_that_vary_are_named(read):
    (note,) = read(run(row(1, 50, beta=0), row(2, 40, position=1, beta=1))).notes
    assert str(note).endswith("pooled: beta")


@pytest.mark.parametrize("index", ["", ", solution index = 2"])
def test_a_skipped_solution_is_slow_not_untried(read, index):
    skip = f"Skip solution: 1 (best warm-up = 1 us , warm-up = 9 us, skip ratio = 0.50){index}\n"
    benchmarks = read(PAIR + run(row(1, 5, m=128), skip))
    assert (benchmarks.kind, benchmarks.speed.tolist()) == ("timings", [[50, 40], [5, 0]])


@pytest.mark.parametrize("order", [1, -1])
def test_a_log_of_the_default_picks_stays_the_baseline(read, order):
    benchmarks = read(*[PAIR, BANNER + run(row(2, 40))][::order])
    assert (benchmarks.baseline.tolist(), benchmarks.best.tolist()) == ([40], [50])


def test_a_baseline_of_other_kernels_is_pointed_out(read):
    table = "m,n,k,transA,transB,kernel,gflops\n64,32,16,T,N,a,5\n64,32,16,T,N,b,6\n"
    assert notes_of(read(table, run(row(9, 4))))["baseline_unmatched"] == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "".join(f"2031-01-02T03:04:05Z {x}" for x in text.splitlines(True)),
        lambda text: "".join(f"[rank{i}]: {x}" for x in text.splitlines(True) for i in (0, 1)),
        lambda text: "".join(f"\x1b[32m{x}" for x in text.splitlines(True)),
        lambda _: (
            BANNER
            + run(
                *(
                    row(i, 60 - 10 * i, position=i - 1, before={"function": "matmul"})
                    for i in (1, 2)
                )
            )
        ),
    ],
    ids=["timestamps", "ranks", "colours", "function"],
)
def test_what_stands_before_a_line_changes_nothing(read, change):
    benchmarks = read(change(PAIR))
    assert (cells_of(benchmarks), benchmarks.device.model) == (
        {(A, "k1"): 50, (A, "k2"): 40},
        "MI300A",
    )


TUNED = (
    "T,N,0,1,{},32,16,1,0,0,0,0,0,0,0,0,0,{}f32_r,0,0,0,0,0,none,0,f32_r,0,9,9,9,{},gfx90a,104\n"
)
HEADED = (
    "kernel_name,solution_index,gcnArchName,CUs,transA,transB,m,n,k\n"
    "code,{},gfx90a,104,T,N,{},32,16\n"
)


@pytest.mark.parametrize(
    "rows",
    [
        TUNED.format(64, "f16_r," * 4, 5) + TUNED.format(128, "f16_r," * 4, 6),
        HEADED.format(5, 64) + HEADED.format(6, 128),
    ],
    ids=["by position", "by name"],
)
def test_the_tuning_file_is_winners(read, rows):
    benchmarks = read(f"Git Version: beef\n{rows}")
    assert (benchmarks.kind, benchmarks.sizes.tolist()) == ("winners", [list(A), list(B)])
    assert [benchmarks.solutions[i].index for i in benchmarks.winners] == [5, 6]
    assert benchmarks.device == ms.Device("gfx90a", cu_count=104, revision="beef")
