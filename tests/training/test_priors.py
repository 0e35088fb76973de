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

    def fit(benchmarks, config, *, prior, **_):
        seen.append((len(prior.sizes), np.array_equal(prior.sizes, benchmarks.sizes)))
        return selector

    monkeypatch.setattr(train_module, "fit", fit)
    ms.train(TABLE, TINY, prior=TABLE)
    assert sorted(seen) == [(80, True), (100, True)]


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
