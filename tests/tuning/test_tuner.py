"""`Tuner`, as a program that meets its problems one by one would use it."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import mlp_select as ms
from mlp_select import Tuner
from mlp_select.problems.predicates import Rule

SIZE = (512, 512, 1, 512)
TRUTH = ms.simulate(90, 40, seed=3)


def settle(tuner, problem, measure, **options):
    """Time what the tuner asks for, and return those names."""
    asked = []
    while names := tuner.ask(problem, **options):
        for name in names:
            assert name not in asked
            asked.append(name)
            tuner.tell(problem, name, measure(name))
    return asked


def replay(table, tuner, rows):
    """Return the efficiency of `best` and the number of timings, at each of `rows`."""
    efficiency, counts = [], []
    for row in rows:
        problem = table.space.decode(table.sizes[row])
        work = table.space.work(table.sizes[[row]])[0]
        speeds = zip(table.kernels, table.speed[row], strict=True)
        seconds = {name: work / speed if speed > 0 else None for name, speed in speeds}
        counts.append(len(settle(tuner, problem, seconds.get)))
        efficiency.append(table.efficiency[row, table.kernels.index(tuner.best(problem))])
    return np.array(efficiency), np.array(counts)


def test_it_finds_nearly_the_best_kernel_with_ever_fewer_timings():
    efficiency, counts = replay(TRUTH, Tuner(TRUTH.kernels), range(90))
    assert efficiency.min() > 0
    assert efficiency.mean() > 0.98
    assert counts.mean() < len(TRUTH.kernels) / 5
    assert counts[-30:].mean() < 0.7 * counts[:30].mean()


def test_where_it_is_sure_it_asks_for_nothing_until_the_pick_fails():
    tuner, seconds = Tuner(list("abcdef")), dict(zip("abcdef", (3, 2, 1, 4, 5, 6), strict=True))
    for m in np.random.default_rng(0).permutation(np.arange(256, 4096, 64)):
        settle(tuner, (m, 64, 1, 64), seconds.get)
    unseen = (1008, 64, 1, 64)
    assert (tuner.ask(unseen), tuner.best(unseen)) == ([], "c")
    assert tuner.ask((1001, 64, 1, 64)) == ["c"]  # No odd size has been seen to run.
    tuner.tell(unseen, "c", None)
    assert settle(tuner, unseen, seconds.get)[0] == tuner.best(unseen) == "b"


def test_best_prefers_a_kernel_that_ran_and_is_none_if_none_can():
    tuner = Tuner(["fast", "slow"])
    for m in (64, 128, 1024):
        tuner.tell((m, 512, 1, 512), "fast", 1e-5)
        tuner.tell((m, 512, 1, 512), "slow", 9e-5)
    assert tuner.best(SIZE) == "fast"
    tuner.tell(SIZE, "slow", 9e-5)
    assert tuner.best(SIZE) == "slow"
    assert len(settle(tuner, (7, 7, 1, 7), lambda name: None)) == 2
    assert tuner.best((7, 7, 1, 7)) is None


def test_the_one_kernel_that_runs_is_found_among_hundreds():
    tuner = Tuner([f"k{i}" for i in range(450)])
    settle(tuner, SIZE, {"k333": 1e-5}.get)
    assert tuner.best(SIZE) == "k333"


def test_it_keeps_to_the_kernels_that_are_allowed_and_that_their_rules_accept():
    picky = ms.Kernel("picky", rule=Rule(multiple=(1024, 1, 1, 1)))
    tuner, seconds = Tuner([picky, "a", "b", "c"]), {"a": 1.0, "b": 2.0, "c": 3.0}
    assert set(settle(tuner, SIZE, seconds.get, among=["picky", "b", "c"])) <= {"b", "c"}
    assert tuner.best(SIZE, among=["b", "c"]) == "b"
    assert settle(tuner, SIZE, seconds.get) == ["a"]
    assert (tuner.best(SIZE), tuner.best(SIZE, among=["picky"])) == ("a", None)


def test_an_impossible_time_does_not_win_and_repeats_count_by_their_median():
    tuner = Tuner(["liar", "noisy", "steady"])
    for name, seconds in [("liar", 1e-12), *(("noisy", x) for x in (1e-5, 5e-5, 6e-5))]:
        tuner.tell(SIZE, name, seconds)
    tuner.tell(SIZE, "steady", 3e-5)
    assert tuner.best(SIZE) == "steady"


def attention(problem, name):
    seq_len, dtype, _ = problem
    wanted = 64 if dtype.startswith("float") else 16
    return 1e-6 * (seq_len + 1) * (1 + abs(math.log2(ms.Kernel(name).settings["BLOCK"] / wanted)))


BLOCKS = [f"BLOCK={2**i}" for i in range(3, 9)]
DIMS = ["seq_len", "dtype", "causal"]


def test_categories_may_first_appear_at_any_time_and_the_folder_gives_them_back(tmp_path):
    tuner = Tuner(BLOCKS, dims=DIMS, timings=tmp_path)
    dtypes = ["float16", "int8", "float32", "int4", "float8", "uint8"]
    problems = [(n, x, n > 100) for x in dtypes for n in (0, 96, 512)]
    timed = [x for x in problems if settle(tuner, x, partial(attention, x))]
    expected = ["BLOCK=64" if x[1].startswith("float") else "BLOCK=16" for x in problems]
    assert [tuner.best(dict(zip(DIMS, x, strict=True))) for x in problems] == expected
    table = tuner.benchmarks()
    assert [table.space.decode(row) for row in table.sizes] == timed

    later = Tuner(BLOCKS[::-1], dims=DIMS, timings=tmp_path)
    assert not any(map(later.ask, timed))
    assert list(map(later.best, problems)) == expected


def test_tuners_that_share_a_folder_do_not_repeat_each_other(tmp_path):
    first, second = (Tuner(["a", "b"], timings=tmp_path) for _ in range(2))
    first.tell(SIZE, "a", 2e-5)
    assert settle(second, SIZE, {"b": 1e-5}.get) == ["b"]
    assert first.best(SIZE) == "b"


@pytest.fixture(scope="module")
def without_prior():
    return replay(TRUTH, Tuner(TRUTH.kernels), range(12))


@pytest.mark.parametrize("kind", ["timings", "winners"])
def test_a_prior_saves_timings_and_is_never_reported_as_measured(kind, without_prior):
    speed = TRUTH.speed * np.random.default_rng(0).lognormal(1, 0.03, TRUTH.speed.shape)
    speed = np.where(TRUTH.speed > 0, speed, -1)[:, ::-1]
    if kind == "winners":
        speed = np.where(speed == speed.max(axis=1, keepdims=True), 1, np.nan)
    tuner = Tuner(
        TRUTH.kernels, prior=ms.Benchmarks(TRUTH.sizes, speed, TRUTH.kernels[::-1], kind=kind)
    )
    assert TRUTH.efficiency[0, TRUTH.kernels.index(tuner.best(TRUTH.sizes[0]))] > 0.9
    efficiency, counts = replay(TRUTH, tuner, range(12))
    assert efficiency.mean() > 0.98
    assert counts.sum() < without_prior[1].sum() * (0.8 if kind == "timings" else 1)
    assert np.isfinite(tuner.benchmarks().speed).sum() == counts.sum()


def test_a_wrong_prior_is_soon_overruled(without_prior):
    shuffled = replace(TRUTH, speed=np.random.default_rng(0).permutation(TRUTH.speed, axis=1))
    efficiency, _ = replay(TRUTH, Tuner(TRUTH.kernels, prior=shuffled), range(40))
    assert efficiency[12:].mean() > 0.98


def test_a_priors_kernels_are_matched_by_name_and_never_by_index(caplog):
    def kernels(*names):
        return [ms.Kernel(name, index=i) for i, name in enumerate(names)]

    prior = ms.Benchmarks([SIZE], [[100, 10]], kernels("fast", "slow"))
    assert Tuner(kernels("slow", "fast"), prior=prior).best(SIZE) == "fast"
    by_index = kernels("solution 0", "solution 1")
    Tuner(by_index, prior=ms.Benchmarks([SIZE], [[10, 100]], by_index))
    assert "the prior is not used" in caplog.text


def test_a_prior_gives_its_dimensions_in_any_order():
    space = ms.Space.of(["dtype", "n"], [("int8", 1), ("fp8", 1)])
    sizes = space.encode([("int8", 64), ("fp8", 64)])
    prior = ms.Benchmarks(sizes, [[9, 1], [1, 9]], ["a", "b"], space=space)
    assert Tuner(["a", "b"], prior=prior).best(("fp8", 80)) == "b"
    tuner = Tuner(["a", "b"], dims=["n", "dtype"], prior=prior)
    assert [tuner.best((80, x)) for x in ("int8", "fp8")] == ["a", "b"]
    assert tuner.ask((80, "unheard of"))


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: Tuner([]), "must be a list of names"),
        (lambda: Tuner(["a"], dims="m,n"), "must be a list of names"),
        (lambda: Tuner(["a"], prior="old"), "must be Benchmarks"),
        (lambda: Tuner(["a"], dims=["x"], prior=TRUTH), "the prior: .*dimensions"),
        (lambda: Tuner(["a"]).ask((1, 2, 3)), "one value for each of"),
        (lambda: Tuner(["a"]).ask(SIZE, among="a"), "must be a list of names"),
        (lambda: Tuner(["a"], dims=["n"]).ask((1.5,)), "'n' must be a whole number"),
        (lambda: Tuner(["a"]).tell(SIZE, "b", 1.0), "'b' is not the name"),
        *((lambda x=x: Tuner(["a"]).tell(SIZE, "a", x), "above 0") for x in (0, -1, math.nan, "1")),
    ],
)
def test_bad_input_is_named(act, message):
    with pytest.raises(ms.InputError, match=message):
        act()


def test_it_imports_no_jax(python):
    program = """
import sys
from mlp_select import Tuner
tuner = Tuner([f"MT{m}x64x16" for m in (16, 32, 64)])
for m in range(1, 12):
    for name in ("MT16x64x16", "MT32x64x16", "MT64x64x16"):
        tuner.tell((m, 8, 1, 8), name, 1e-5 * m)
tuner.ask((20, 8, 1, 8))
print(*{"jax", "sklearn", "pandas"} & set(sys.modules))
"""
    assert python("-c", program).out.strip() == ""


def test_a_settled_pick_heeds_a_failure_that_another_process_records(tmp_path):
    one, other = (Tuner(["a", "b"], timings=tmp_path) for _ in range(2))
    settle(one, SIZE, {"a": 1e-3, "b": 2e-3}.get)
    assert one.best(SIZE) == "a"
    other.tell(SIZE, "a", None)
    assert one.best(SIZE) == "b"


ODD_TIMINGS = {
    "equal": lambda rng: 1e-3,
    "nearly equal": lambda rng: 1e-3 * (1 + 1e-12 * rng.random()),
    "of any magnitude": lambda rng: 10 ** rng.uniform(-300, 300),
    "at the limits of a float": lambda rng: rng.choice([5e-324, 1.7e308, 1e-3, math.inf]),
    "mostly failing": lambda rng: 1e-3 if rng.random() < 0.05 else None,
}


@pytest.mark.parametrize("kind", ODD_TIMINGS)
def test_no_timings_make_it_raise(kind):
    rng = np.random.default_rng(0)
    names = [f"BLOCK_M={m},BLOCK_N={n}" for m in (1, 16, 64, 2**20) for n in (0, 16, 256)]
    tuner = Tuner(names, dims=["n", "mask"])
    for n in (0, 1, 2, 64, 65, 4096, 2**31 - 1) * 2:
        problem = n, str(rng.choice(["full", "causal"]))
        settle(tuner, problem, lambda _: ODD_TIMINGS[kind](rng))
        tuner.tell(problem, names[0], ODD_TIMINGS[kind](rng))
        assert tuner.best(problem) in (*names, None)


def test_real_timings_whose_covariance_is_nearly_singular(shared):
    table = ms.read_benchmarks(shared / "data/large-spaces/h100-experts.csv", dims=["num_tokens"])
    tuner = Tuner(table.kernels, dims=["num_tokens"], seed=1)
    for row in np.random.default_rng(1).permutation(18)[:8]:
        problem = table.space.decode(table.sizes[row])
        speeds = dict(zip(table.kernels, table.speed[row].tolist(), strict=True))
        for _ in range(50):
            for name in tuner.ask(problem):
                tuner.tell(problem, name, 1 / speeds[name] if speeds[name] > 0 else None)
        assert speeds[tuner.best(problem)] > 0.8 * table.best[row]
