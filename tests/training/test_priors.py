"""What `--from` takes, and what a prior may not do to the held-out score."""

import numpy as np
import pytest
from samples import TINY

import mlp_select as ms
from mlp_select.training import train as train_module
from mlp_select.training.priors import prior_for, read_priors

TABLE = ms.simulate(100, 3)


def test_a_prior_is_of_the_same_problem_type_on_any_gpu():
    def table(*fields, **device):
        problem = ms.Problem(*fields, device=ms.Device(**device))
        return ms.Benchmarks([[1, 1, 1, 1]], [[1]], ["a"], problem=problem)

    other, far, near = table("NN"), table("TN", architecture="a"), table("TN", architecture="b")
    wanted = ms.Problem("TN", "bf16", device=ms.Device("b", revision="new"))
    assert prior_for([other, far, near], wanted) is near
    assert prior_for([other, far], wanted) is far
    assert prior_for([other], wanted) is None


def test_a_selector_without_timings_gives_its_picks_as_winners(tmp_path):
    ms.save(selector := ms.fit(TABLE, TINY), tmp_path / "old")
    (prior,) = read_priors(tmp_path / "old")
    assert prior.kind == "winners" and len(prior.sizes) == 100
    picks = [selector.select(m, n, k, batch=batch) for m, n, batch, k in prior.sizes.tolist()]
    assert [prior.kernels[i] for i in prior.winners] == picks


def test_held_out_sizes_are_kept_from_the_prior_too(monkeypatch):
    selector, seen = ms.fit(TABLE, TINY), []

    def fit(benchmarks, config, **_):
        seen.append(np.array_equal(benchmarks.prior.sizes, benchmarks.sizes))
        return selector

    monkeypatch.setattr(train_module, "fit", fit)
    ms.train(TABLE, TINY, prior=TABLE)
    assert len(seen) > 1 and all(seen)


def limited():
    """Return a table whose faster kernel fails from 1,000 up, and a function that times it."""
    lengths = np.unique(np.geomspace(10, 100_000, 60).astype(int))
    problems = [(n, dtype) for n in lengths.tolist() for dtype in ("bf16", "fp16")]
    space = ms.Space.of(["n", "dtype"], problems)
    speed = [[2 if n < 1000 else -1, 1] for n, _ in problems]
    table = ms.Benchmarks(space.encode(problems), speed, ["fast", "safe"], space=space)
    return table, problems, lambda x, kernel: 2 if kernel == "safe" else 1 if x[0] < 1000 else None


def test_timings_that_a_prior_has_guided_keep_it(tmp_path):
    prior, problems, measure = limited()
    tuner = ms.Tuner(["fast", "safe"], prior=prior, timings=tmp_path / "shared")
    for problem in problems:  # These timings show no failure.
        tuner.tell(problem, "safe", 2)
        if problem[0] < 200:
            tuner.tell(problem, "fast", 1)
    options = {"dims": ["n", "dtype"], "config": TINY, "timings": tmp_path / "own.csv"}
    tuned = ms.tune(measure, problems, ["fast", "safe"], prior=prior, max_timings=40, **options)
    resumed = ms.tune(measure, problems, ["fast", "safe"], max_timings=40, **options)
    again = ms.Tuner(["fast", "safe"], dims=["n", "dtype"], timings=tmp_path / "shared")
    tables = [tuner.benchmarks(), again.benchmarks(), tuned.benchmarks, resumed.benchmarks]
    tables += map(ms.read_benchmarks, (tmp_path / "shared", tmp_path / "own.csv"))
    for table in tables:
        assert table.prior.speed.tolist() == prior.speed.tolist()
    selector = ms.fit(tables[-2], TINY.replace(steps=300))
    assert [selector.select(n=n, dtype="bf16") for n in (50, 5000, 50_000)] == [
        "fast",
        "safe",
        "safe",
    ]

    (tmp_path / "own.prior").write_bytes(b"\x81\xa7unknown\x01")
    with pytest.raises(ms.InputError, match=r"own\.prior: the prior is damaged; delete this file"):
        ms.read_benchmarks(tmp_path / "own.csv")
    (tmp_path / "shared/timings.prior").write_text("garbage")
    ms.Tuner(["fast", "safe"], prior=prior, timings=tmp_path / "shared")
    assert ms.read_benchmarks(tmp_path / "shared").prior is not None


@pytest.mark.parametrize(("transposes", "code"), [("TN", 0), ("NN", 2)])
def test_train_from(cli, tiny, tmp_path, transposes, code):
    TABLE.to_frame().assign(transposes="TN", gpu="gfx950").to_csv(tmp_path / "new.csv", index=False)
    old = ms.simulate(150, 3).to_frame().assign(transposes=transposes, gpu="gfx942")
    old.to_csv(tmp_path / "old.csv", index=False)
    flags = ("--from", tmp_path / "old.csv", "-c", tiny, "--holdout", 0, "-o", tmp_path / "out")
    result = cli("train", tmp_path / "new.csv", *flags)
    assert result.code == code
    if code:
        assert "--from has only 'NN'" in result.err
    else:
        assert len(ms.load(tmp_path / "out").provenance.sizes) == 100
