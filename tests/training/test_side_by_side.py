import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import mlp_select as ms
from mlp_select.training import side_by_side


@pytest.mark.parametrize("most_cells", [0, 1000])
def test_a_fit_has_one_blas_thread_whatever_the_tables_size(monkeypatch, most_cells):
    """Or the weights would depend on the number of cores, and on `--jobs`."""

    def blas_threads(*_):
        return {x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"}

    monkeypatch.setattr(side_by_side, "_MOST_CELLS", most_cells)
    with threadpool_limits(2, "blas"):
        assert side_by_side.side_by_side(blas_threads, 2, ms.simulate(20, 4), None) == [{1}, {1}]
