import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import scipy.linalg  # noqa: F401  SciPy's own BLAS must be loaded before the limit is set.
from samples import TINY
from threadpoolctl import threadpool_info, threadpool_limits

import mlp_select as ms


@pytest.fixture
def two_blas_threads():
    """Set the limit from a thread that then ends, so that no thread owns it, as at a start."""

    def in_a_thread(call):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(call).result()

    limit = in_a_thread(lambda: threadpool_limits(2, "blas"))
    yield
    in_a_thread(limit.restore_original_limits)


def test_fits_have_one_blas_thread_until_the_last_of_them_ends(two_blas_threads):
    """With more, the order of the sums, and so the weights, would depend on the cores."""
    first_is_training, second_is_training, seen = threading.Event(), threading.Event(), []

    def blas_threads():
        return {x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"}

    def in_first(_):
        first_is_training.set()
        seen.append(blas_threads())
        second_is_training.wait(60)

    def in_second(_):
        second_is_training.set()
        first.result()
        seen.append(blas_threads())

    benchmarks, config = ms.simulate(20, 4), TINY.replace(steps=1, samples=0, max_macs=3000)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(ms.fit, benchmarks, config, progress=in_first)
        first_is_training.wait(60)
        ms.fit(benchmarks, config, progress=in_second)
        assert (seen, blas_threads()) == ([{1}, {1}], {2})


FIT = """
import hashlib, jax, mlp_select as ms
selector = ms.fit(ms.simulate(60, 6), ms.Config(steps=20, samples=2000, trees=3, max_macs=15_000))
print(hashlib.sha256(b"".join(x.tobytes() for x in jax.tree.leaves(selector.network))).hexdigest())
"""


def test_the_weights_are_the_same_with_any_number_of_threads(python):
    """PJRT_NPROC stands in for the number of cores that XLA finds."""
    names = ("PJRT_NPROC", "OPENBLAS_NUM_THREADS")
    few, many = (python("-c", FIT, env=dict.fromkeys(names, count)).out for count in ("1", "16"))
    assert few == many
