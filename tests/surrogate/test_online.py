"""The parts of the online model, each against a plain reference."""

import numpy as np
from scipy.optimize import approx_fprime
from scipy.stats import multivariate_normal

import mlp_select as ms
from mlp_select.surrogate import gaussian_process as gp

RNG = np.random.default_rng(0)
ROWS, COLUMNS = np.divmod(RNG.permutation(30)[:20], 5)
PAIRS = gp.Pairs(
    ROWS,
    COLUMNS,
    RNG.normal(0, 4, (6, 2))[ROWS],
    RNG.normal(size=(5, 3))[COLUMNS],
    RNG.normal(size=(20, 2)),
    RNG.normal(size=(20, 1)),
)
SAMPLE = gp.Sample(PAIRS, RNG.normal(0, 0.3, 20), RNG.uniform(0, 0.01, 20))
HYPER = gp.first_hyperparameters(2, 3, 2)


def plain_covariance(hyper):
    def matern(points, weights, i, j):
        distance = np.sqrt(weights @ (points[i] - points[j]) ** 2)
        return (1 + distance) * np.exp(-distance)

    def between(i, j):
        alike = matern(PAIRS.settings, hyper.settings, i, j)
        kernels = [1, alike, matern(PAIRS.tilings, hyper.tilings, i, j), COLUMNS[i] == COLUMNS[j]]
        problems = [1, matern(PAIRS.problems, hyper.problems, i, j), ROWS[i] == ROWS[j]]
        return kernels @ hyper.variances @ problems + 0.16 * PAIRS.trends[i] @ PAIRS.trends[j]

    return np.array([[between(i, j) for j in range(20)] for i in range(20)])


def test_the_likelihood_and_its_gradient_are_those_of_the_normal_distribution():
    def plain(logs):
        covariance = plain_covariance(gp.unflatten(np.exp(logs), HYPER)) + np.diag(SAMPLE.noise)
        density = multivariate_normal(0.7 * PAIRS.trends[:, 0], covariance)
        return -density.logpdf(SAMPLE.targets) - 10 * np.log(2 * np.pi)

    value, gradient = gp.negative_log_likelihood(SAMPLE, HYPER)
    logs = np.log(gp.flatten(HYPER))
    np.testing.assert_allclose(value, plain(logs), rtol=0.01)
    np.testing.assert_allclose(gradient, approx_fprime(logs, plain), rtol=0.02, atol=0.01)


def test_the_posterior_is_the_conditional_distribution():
    seen, asked = (gp.Pairs(*(x[part] for x in PAIRS)) for part in (slice(15), slice(15, 20)))
    mean, covariance, _ = gp.posterior(gp.Sample(seen, *(x[:15] for x in SAMPLE[1:])), asked, HYPER)
    full, trend = plain_covariance(HYPER), 0.7 * PAIRS.trends[:, 0]
    gain = full[15:, :15] @ np.linalg.inv(full[:15, :15] + np.diag(SAMPLE.noise[:15]))
    np.testing.assert_allclose(mean, trend[15:] + gain @ (SAMPLE.targets - trend)[:15], atol=2e-3)
    np.testing.assert_allclose(covariance, full[15:, 15:] - gain @ full[:15, 15:], atol=2e-4)


def test_it_predicts_speed_and_limits_at_unseen_sizes():
    truth = ms.simulate(130, 16, seed=1)
    tuner = ms.Tuner(truth.kernels)
    seconds = truth.space.work(truth.sizes)[:, None] / truth.speed
    for row, column in np.ndindex(100, 16):
        time = seconds[row, column]
        tuner.tell(truth.sizes[row].tolist(), truth.kernels[column], time if time > 0 else None)
    unseen = truth.take(slice(100, None))
    assert 0.5 < (unseen.speed > 0).mean() < 0.9
    picks = [truth.kernels.index(tuner.best(size)) for size in unseen.sizes.tolist()]
    efficiency = unseen.efficiency[np.arange(30), picks]
    assert efficiency.min() > 0 and efficiency.mean() > 0.95
