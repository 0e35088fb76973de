"""From single timings to a table: `tune` and `train` must see the same."""

import numpy as np
import pytest
from samples import cells_of

import mlp_select as ms
from mlp_select.data.timings import Timing
from mlp_select.data.timings_table import benchmarks_of, table_of
from mlp_select.tuning.timings_file import open_timings

SIZES = np.array([[1000, 500, 1, 1000], [2000, 500, 1, 1000]])  # These are 1 and 2 GFLOP.
KERNELS = {name: ms.Kernel(name) for name in "abc"}


@pytest.fixture
def speeds(tmp_path):
    """Give the speeds by row and kernel, once `tune` and `train` have agreed on them."""

    def of(*given):
        timings = [
            Timing(tuple(SIZES[row].tolist()), KERNELS[name], stage, *status)
            for row, name, stage, answer in given
            for status in [(answer,) if isinstance(answer, str) else ("ok", answer)]
        ]
        with open_timings(tmp_path / "timings.csv") as file:
            for timing in timings:
                file.append(ms.Problem(), timing)
        with open_timings(tmp_path / "timings.csv") as file:
            assert len(file) == len(timings)
        table = table_of(timings, SIZES, np.ones(2), list(KERNELS.values()), ms.Problem())
        cells = cells_of(benchmarks_of(table))
        assert cells_of(ms.read_benchmarks(tmp_path / "timings.csv")) == pytest.approx(cells)
        return {(size[0] // 1000 - 1, name): speed for (size, name), speed in cells.items()}

    return of


def test_a_confirmed_time_replaces_a_searched_one_and_corrects_other_sizes(speeds):
    searched = [(row, x, "search", y) for row in (0, 1) for x, y in (("a", 1), ("b", 2), ("c", 4))]
    found = speeds(*searched, *((0, x, "confirm", y) for x, y in (("a", 2.5), ("b", 2), ("c", 4))))
    assert [found[0, x] for x in "abc"] == pytest.approx([0.4, 0.5, 0.25])
    assert [found[1, x] for x in "abc"] == pytest.approx([0.8, 1, 0.5])


@pytest.mark.parametrize(("seconds", "speed"), [(0.95, 0.99), (0.5, 2)])
def test_an_unconfirmed_kernel_needs_a_clear_lead(speeds, seconds, speed):
    found = speeds((0, "a", "confirm", 1), (0, "b", "search", seconds))
    assert found == pytest.approx({(0, "a"): 1, (0, "b"): speed})


def test_cannot_run_is_not_the_same_as_not_measured(speeds):
    found = speeds((0, "a", "search", 1), (0, "b", "search", "cannot_run"), (1, "b", "search", 1))
    assert found == {(0, "a"): 1, (0, "b"): -1, (1, "b"): 2}


def test_a_size_that_crashes_every_kernel_blames_none(speeds):
    crashes = [(1, x, "search", "crashed") for x in "ab"]
    found = speeds((0, "a", "search", 1), (0, "b", "search", 2), *crashes)
    assert found == {(0, "a"): 1, (0, "b"): 0.5}


def test_a_kernel_that_crashes_where_another_runs_is_out_everywhere(speeds):
    ran = [(0, "a", "search", 2), (0, "b", "search", 1), (1, "a", "search", 2)]
    assert speeds(*ran, (1, "b", "search", "crashed"))[0, "b"] == -1


@pytest.mark.parametrize(("control", "speed"), [("wrong", 1), (1, -1)])
def test_a_check_that_no_kernel_passes_blames_none(speeds, control, speed):
    checks = [(0, "a", "verify", control), (0, "b", "verify", "wrong")]
    assert speeds((0, "a", "search", 2), (0, "b", "search", 1), *checks)[0, "b"] == speed


@pytest.mark.parametrize("seconds", [1e-9, 1e-300, 1e303, 1e7])
@pytest.mark.parametrize("stage", ["search", "confirm"])
def test_an_impossible_time_is_not_measured_and_spoils_no_other(speeds, seconds, stage):
    honest = [(0, "a", "search", 1e-3), (1, "a", "search", 1e-3), (1, "b", "search", 2e-3)]
    found = speeds(*honest, (0, "b", stage, seconds))
    assert found == pytest.approx({(0, "a"): 1000, (1, "a"): 2000, (1, "b"): 1000})


def test_times_that_are_all_in_another_unit_are_kept(speeds):
    found = speeds((0, "a", "search", 1e-9), (0, "b", "search", 2e-9))
    assert found == pytest.approx({(0, "a"): 1e9, (0, "b"): 5e8})
