import itertools
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
import samples
from flax import nnx
from samples import NAMES, TINY, random_sizes

import mlp_select as ms
from mlp_select.data.coverage import best_subset, efficiency_table
from mlp_select.problems.predicates import can_run_table
from mlp_select.training.config import presets
from mlp_select.training.kernel_subset import dominated, fallbacks
from mlp_select.training.loop import lost_speed

QUICK = TINY.replace(steps=100, max_macs=3000)


def table(speed_of, count=200, seed=0):
    sizes = np.unique(
        np.ceil(2 ** np.random.default_rng(seed).uniform(3, 12, (count, 4))).astype(int)
        * [1, 1, 0, 1]
        + [0, 0, 1, 0],
        axis=0,
    )
    speed = [speed_of(m, n, k) for m, n, _, k in sizes.tolist()]
    return ms.Benchmarks(sizes, speed, tuple(f"k{i}" for i in range(len(speed[0]))))


def mean_efficiency(selector, benchmarks):
    return ms.evaluate(selector, benchmarks, baselines=False).efficiency.mean()


def test_the_loss_follows_its_formula():
    logits, efficiency = np.array([[1.0, -2.0, 0.5]]), np.array([[0.9, 0.0, 0.8]])
    p, target = (np.exp(x) / np.exp(x).sum() for x in (logits, efficiency / 0.1))
    gap = 0.9 - efficiency
    expected = -(target * np.log(p)).sum() + 0.5 * 4 * (p * (gap + gap**2)).sum()
    assert lost_speed(
        logits, efficiency, 0.5, temperature=0.1, regret_weight=4
    ).item() == pytest.approx(expected, rel=1e-5)


@pytest.fixture(scope="module")
def simulated_fit():
    benchmarks = ms.simulate(700, 48)
    train, test = benchmarks.take(slice(500)), benchmarks.take(slice(500, None))
    return ms.fit(train, TINY.replace(steps=800, samples=10_000, trees=18)), train, test


def test_training_on_from_a_fitted_selector_keeps_its_quality(simulated_fit):
    selector, train, test = simulated_fit
    efficiency = train.efficiency[:, [train.kernels.index(name) for name in selector.kernels]]
    model = ms.MLPNet(selector.network)
    optimizer = nnx.Optimizer(model, optax.adamw(1e-4), wrt=nnx.Param)

    def loss(model, sizes, efficiency):
        return optax.softmax_cross_entropy(model(sizes), jax.nn.softmax(efficiency / 0.03)).mean()

    @nnx.jit
    def step(model, optimizer, sizes, efficiency):
        optimizer.update(model, nnx.grad(loss)(model, sizes, efficiency))

    for rows in np.random.default_rng(0).integers(len(efficiency), size=(200, 256)):
        step(model, optimizer, train.sizes[rows].astype(np.float32), efficiency[rows])
    before, after = (
        ms.evaluate(selector.replace(network=x), test, baselines=False).efficiency.mean()
        for x in (selector.network, model.weights())
    )
    assert not np.array_equal(model.weights().dense.kernel, selector.network.dense.kernel)
    assert after > before - 0.01


def test_it_beats_the_baselines_on_unseen_simulated_sizes(simulated_fit):
    selector, _, test = simulated_fit
    scores = ms.evaluate(selector, test).scores
    assert scores["selector"].mean > 0.95
    assert all(
        scores["selector"].mean > scores[x].mean + 0.05
        for x in ("best_single", "nearest", "gridbased")
    )


def test_lost_speed_not_the_winners_label_decides():
    """k0 wins most sizes by a hair, but is awful at random ones."""
    rng = np.random.default_rng(0)
    selector = ms.fit(table(lambda *_: [100 if rng.random() < 0.7 else 30, 99]), TINY)
    assert (
        np.mean(
            [
                selector.name(i) == "k1"
                for i in selector.pick(table(lambda *_: [1], seed=1).sizes).tolist()
            ]
        )
        > 0.95
    )


def test_a_kernel_that_cannot_run_loses_there():
    def speed(m, n, k):
        return [100 if m % 8 == 0 else -1, 60]

    unseen = table(speed, 400, seed=1)
    assert mean_efficiency(ms.fit(table(speed, 400), TINY), unseen) > 0.99


def test_untried_is_not_the_same_as_cannot_run():
    """k0 is twice as fast, but has no timing at a random half of the sizes."""

    def share_of_k0(gap):
        rng = np.random.default_rng(0)
        selector = ms.fit(table(lambda *_: [100 if rng.random() < 0.5 else gap, 50]), TINY)
        picks = selector.pick(table(lambda *_: [1], seed=1).sizes).tolist()
        return np.mean([selector.name(index) == "k0" for index in picks])

    assert share_of_k0(np.nan) > 0.6
    assert share_of_k0(-1) < 0.3


def test_general_kernels_come_first_and_rules_are_learnt(tuned, tuning):
    assert tuned.kernels[:2] == (NAMES[2], NAMES[3])
    assert NAMES[4] not in tuned.kernels  # it adds nothing
    sizes = random_sizes(2000)
    runs = can_run_table([x.rule for x in tuned.solutions], sizes)
    assert not runs[:, tuned.kernels.index(NAMES[1])].all()
    # One seed's share moves by a point, so three are averaged.
    others = [ms.fit(ms.read_benchmarks(tuning), TINY.replace(seed=seed)) for seed in (1, 2)]
    shares = [
        can_run_table([x.rule for x in own.solutions], sizes)[
            range(2000), np.asarray(own.pick(sizes))
        ]
        for own in (tuned, *others)
    ]
    assert np.mean(shares) > 0.99


def test_a_kernel_is_dominated_only_by_a_rival_that_runs_wherever_it_does():
    speed = np.array([[9, 8, 8, 8, 8], [9, 8, np.nan, 10, 8], [9, -1, 8, 8, 8]])
    runs = np.array([[1, 1, 1, 1, 1], [0, 0, 0, 0, 1]], bool)
    assert dominated(speed, runs).tolist() == [False, True, False, False, False]


def test_the_workspace_limit_is_trained_against(tmp_path):
    """The split kernel is the fastest everywhere, even where its workspace is too large."""
    samples.solutions_file(tmp_path / "a.yaml", samples.SOLUTIONS[1:3])
    rows = [((2**i, 2**j, 1, 4096), [90, 50]) for i in range(6, 15) for j in range(6, 15)]
    selector = ms.fit(
        ms.read_benchmarks(samples.wide_csv(tmp_path / "a.csv", NAMES[1:3], rows)), TINY
    )
    assert {selector.select(m, m, 4096) for m in (100, 300, 333, 1000)} == {NAMES[1]}
    assert {selector.select(m, m, 4096) for m in (6000, 7777, 8192)} == {NAMES[2]}


def test_a_dimension_that_never_varied_cannot_move_the_picks():
    benchmarks = table(lambda m, n, k: [m, n])
    for config in (QUICK, QUICK.replace(blocks="8x8")):
        selector, batched = ms.fit(benchmarks, config), benchmarks.sizes * [1, 1, 32, 1]
        assert np.array_equal(selector.logits(batched), selector.logits(benchmarks.sizes))


def test_the_same_seed_gives_the_same_weights():
    first, second, other = (
        jax.tree.leaves(ms.fit(ms.simulate(60, 4), QUICK.replace(seed=x))) for x in (1, 1, 2)
    )
    assert all(map(np.array_equal, first, second))
    assert not all(map(np.array_equal, first, other))


@pytest.mark.parametrize(("sizes", "kernels"), [(1, 3), (2, 3), (30, 1), (1, 1)])
def test_the_smallest_tables(sizes, kernels, tmp_path):
    trained = ms.train(ms.simulate(sizes, kernels), QUICK.replace(folds=2))
    trained.save(tmp_path / "s")
    assert trained.measured.scores["selector"].mean == 1
    assert (trained.held_out is None) == (sizes == 1)
    assert "little to learn" in trained.warnings[0]


@pytest.mark.parametrize(
    ("most", "used"), [(24, 24), (500, 500), (7000, 7000), (None, 12_000), (100_000, 40_000)]
)
def test_the_network_fits_its_budget(most, used):
    selector = ms.fit(ms.simulate(40, 12), QUICK.replace(steps=1, max_macs=most))
    assert 0.7 * used < selector.network.macs <= used


def test_a_network_that_is_too_small_for_its_table_gets_the_whole_budget():
    sizes = [[m, n, 1, 64] for m in range(64, 2000, 64) for n in range(64, 2000, 64)]
    config = QUICK.replace(steps=1000, samples=0, max_macs=None)
    at_random = np.random.default_rng(0).uniform(1, 2, (len(sizes), 8))
    easy, hard = (ms.Benchmarks(sizes, x, [*"abcdefgh"]) for x in (np.sort(at_random), at_random))
    shares = []
    small, large = ms.fit(easy, config), ms.fit(hard, config, progress=shares.append)
    assert small.network.macs <= 12_000 < large.network.macs <= 30_000
    assert shares == sorted(shares)


def test_given_blocks_are_the_network():
    benchmarks = ms.simulate(20, 3)
    for blocks, widths in (("none", ()), ("9x5, 7", ((9, 5), (7, 7)))):
        assert ms.fit(benchmarks, QUICK.replace(steps=1, blocks=blocks)).network.widths == widths
    with pytest.raises(ms.InputError, match="the limit is 3,000"):
        ms.fit(benchmarks, QUICK.replace(blocks="64x64"))


def test_the_subset_is_close_to_the_best_possible():
    benchmarks = ms.simulate(200, 14)
    efficiency, weights = efficiency_table(benchmarks, np.arange(14))
    first = fallbacks(efficiency, weights, benchmarks.general)
    chosen = best_subset(efficiency, weights, first, 5, 0.05)
    best = max(
        efficiency[:, [*first, *x]].max(axis=1).mean() for x in itertools.combinations(range(14), 3)
    )
    assert (chosen[:2], len(chosen)) == (first, 5)
    assert efficiency[:, chosen].max(axis=1).mean() == pytest.approx(best, abs=1e-3)


def test_max_kernels_keeps_the_general_ones(tuning):
    benchmarks = ms.read_benchmarks(tuning)
    for most, names in ((1, [2]), (3, [2, 3, 0])):
        assert ms.fit(benchmarks, QUICK.replace(steps=1, max_kernels=most)).kernels == tuple(
            NAMES[i] for i in names
        )
    assert len(ms.fit(benchmarks, QUICK.replace(steps=1, keep_kernels=True)).kernels) == 5


def test_calls_weight_training():
    """Without ranges the clamp makes the two sizes one, so the calls decide."""
    benchmarks = ms.Benchmarks(
        [[20_000, 8, 1, 8], [40_000, 8, 1, 8]], [[10, 5], [5, 10]], ("a", "b")
    )
    picks = [
        ms.fit(replace(benchmarks, calls=np.array(x)), QUICK.replace(ranges=False)).select(
            20_000, 8, 8
        )
        for x in ([99, 1], [1, 99])
    ]
    assert picks == ["a", "b"]


def test_warnings_about_general_kernels_and_missing_parameters(tmp_path):
    config = QUICK.replace(holdout=0)
    trained = ms.train(table(lambda m, n, k: [1 if m > 99 else -1, 1 if m <= 99 else -1]), config)
    assert any("out of bounds" in warning for warning in trained.warnings)
    samples.wide_csv(tmp_path / "a.csv", NAMES[2:4], [((8, 8, 1, 8), [50, 100])])
    benchmarks = ms.read_benchmarks(
        tmp_path / "a.csv",
        solutions=samples.solutions_file(tmp_path / "s.yaml", samples.SOLUTIONS[2:3]),
    )
    trained = ms.train(benchmarks, config)
    assert trained.selector.kernels == (NAMES[2],)
    assert any(
        "only 1 of 2 timed kernels have parameters" in x and "50.0%" in x for x in trained.warnings
    )
    assert ms.fit(benchmarks, config.replace(require_parameters=False)).select(8, 8, 8) == NAMES[3]


def test_fine_tuning_starts_from_the_old_network(tuned, tuning):
    config = ms.Config(steps=1, samples=500, trees=3, keep_kernels=True, learning_rate=1e-9)
    same, sizes = ms.fit(ms.read_benchmarks(tuning), config, init=tuned), random_sizes(100)
    assert same.kernels == tuned.kernels
    np.testing.assert_allclose(same.logits(sizes), tuned.logits(sizes), atol=1e-3)


def test_fine_tuning_adds_and_removes_kernels_and_keeps_what_it_knew():
    def speed(m, n, k):
        return [100, 50, 10] if m > 200 else [50, 100, 10]

    old = ms.fit(table(speed), TINY.replace(keep_kernels=True))
    old = old.replace(metadata=old.metadata.set("owner", "me"))
    sizes = [[m, n, 1, 4000] for m in (3000, 3500, 4000) for n in (3000, 3500, 4000)]
    new = ms.fit(ms.Benchmarks(sizes, [[60, 50, 100]] * 9, ("k0", "k1", "new")), TINY, init=old)
    assert set(new.kernels) == {"k0", "k1", "new"}
    assert [new.select(3200, 3700, 4000), new.select(20, 20, 20), new.select(1000, 20, 20)] == [
        "new",
        "k1",
        "k0",
    ]
    assert np.array_equal(
        new.network.blocks[0].linear1.kernel, old.network.blocks[0].linear1.kernel
    )
    assert new.metadata.read("owner", "string") == "me"
    with pytest.raises(ms.InputError, match="none of the kernels of `init`"):
        ms.fit(ms.simulate(5, 2), TINY, init=old)


def test_an_excluded_kernel_that_must_be_kept_is_never_picked(tuned, tuning):
    config, sizes = TINY.replace(keep_kernels=True), random_sizes(500)
    assert tuned.kernels.index(NAMES[0]) in tuned.pick(sizes).tolist()
    new = ms.fit(ms.read_benchmarks(tuning, exclude=NAMES[0]), config, init=tuned)
    assert new.kernels == tuned.kernels
    fallbacks_run = can_run_table([x.rule for x in new.solutions[:2]], sizes).all(axis=1)
    assert fallbacks_run.mean() > 0.95  # past their launch grid, the runtime takes any kernel
    assert tuned.kernels.index(NAMES[0]) not in new.pick(sizes[fallbacks_run]).tolist()
    with pytest.raises(ms.InputError, match="falls back to"):
        ms.fit(ms.read_benchmarks(tuning, exclude=NAMES[3]), config, init=tuned)


def test_a_size_may_not_repeat():
    with pytest.raises(ms.InputError, match="size 1x1x1x1 has several rows"):
        ms.fit(ms.Benchmarks([[1, 1, 1, 1]] * 2, [[1], [2]], ("a",)))


def test_every_preset_trains_and_default_is_the_default():
    assert ms.load_config("default") == ms.Config()
    for name in presets():
        config = ms.load_config(name)
        selector = ms.fit(ms.simulate(30, 4), config.replace(steps=2, samples=100, trees=3))
        assert selector.network.macs <= (config.max_macs or 30_000)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rte: 0.1", "unknown key learning_rte; did you mean learning_rate?"),
        ("steps: -1", "steps: must be greater than or equal to 1"),
        ("steps: yes", "steps: must be a number"),
        ("learning_rate: 0,01", "learning_rate: must be a valid number"),
        ("learning_rate: .nan", "learning_rate: must be a finite number"),
        ("blocks: [[4, 0]]", "blocks[0][1]"),
        ("steps: 1\nsteps: 2", "the key 'steps' appears twice"),
        ("- 1", "must be a mapping"),
    ],
)
def test_config_faults(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ms.InputError) as error:
        ms.load_config(tmp_path / "c.yaml")
    assert "c.yaml: " in str(error.value)
    assert message in str(error.value)


def test_the_simulation_is_seeded_and_has_restrictions():
    first, second = ms.simulate(300, 700), ms.simulate(300, 700)
    assert np.array_equal(first.speed, second.speed)
    assert not np.array_equal(first.speed, ms.simulate(300, 700, seed=1).speed)
    assert (len(np.unique(first.sizes, axis=0)), len(set(first.kernels))) == (300, 700)
    assert (first.speed[:, :2] > 0).all()
    assert (first.speed == -1).any()


def test_the_card_not_the_weights_says_what_is_encoder_and_what_is_masked(tuned, tuning, tmp_path):
    config = ms.Config(steps=1, samples=500, trees=3, keep_kernels=True)
    masked = ms.fit(ms.read_benchmarks(tuning, exclude=NAMES[0]), config, init=tuned)
    ms.save(jax.tree.map(lambda x: x * np.float32(0.999999), masked), tmp_path / "s")
    loaded = ms.load(tmp_path / "s")
    assert loaded.provenance.masked == (NAMES[0],)
    again = ms.fit(ms.read_benchmarks(tuning), config, init=loaded)
    assert again.provenance.encoder_blocks == tuned.provenance.encoder_blocks > 0
    assert np.array_equal(again.network.blocks[0].res.kernel, loaded.network.blocks[0].res.kernel)
    assert again.network.dense.bias.min() > -1000
