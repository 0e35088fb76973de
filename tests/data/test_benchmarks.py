from dataclasses import replace

import numpy as np
import pytest
from samples import cells_of

import mlp_select as ms
from mlp_select.data.packing import has_a_use, pack_timings, unpack_timings

A, B, C = (8, 8, 1, 8), (16, 8, 1, 8), (32, 8, 1, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kind": "timing"}, "kind must be one of"),
        ({"calls": [1]}, r"calls must be \[2 sizes\]"),
        ({"calls": [1, -1]}, "calls must be finite"),
        ({"baseline": [[1, 2]]}, r"baseline must be \[2 sizes\]"),
        ({"speed": [[1, 2]]}, "speed must be"),
        ({"speed": [[1, 2], [np.inf, 2]]}, "16x8x1x8 has the speed inf"),
        ({"speed": [[1, "fast"], [1, 2]]}, "speed must hold numbers"),
        ({"solutions": ["a", 7]}, "a kernel must be a name"),
    ],
)
def test_what_is_inconsistent_is_refused(changes, message):
    given = {"sizes": [A, B], "speed": [[1, 2], [3, 4]], "solutions": ["a", "b"]}
    with pytest.raises(ms.InputError, match=message):
        ms.Benchmarks(**given | changes)


def test_a_stray_negative_speed_is_no_measurement():
    assert cells_of(ms.Benchmarks([A], [[5, -2, -1]], "abc")) == {(A, "a"): 5, (A, "c"): -1}


def test_joining_is_reading_together():
    first = ms.Benchmarks([A, B], [[10, 20], [-1, -1]], ["a", "b"], calls=[1, 2]).join()
    assert (first.sizes.tolist(), first.failed_sizes.tolist()) == ([list(A)], [list(B)])
    second = ms.Benchmarks([B, A], [[7, np.nan], [5, 40]], ["c", "b"], calls=[3, 4])
    both = first.join(second)
    expected = {(A, "a"): 10, (A, "b"): 30, (A, "c"): 5, (B, "a"): -1, (B, "b"): -1, (B, "c"): 7}
    assert (cells_of(both), both.calls.tolist(), len(both.failed_sizes)) == (expected, [5, 3], 0)
    np.testing.assert_allclose(both.efficiency, [[1 / 3, 1, 1 / 6], [0, 0, 1]])


def test_other_problems_and_kinds_are_not_joined():
    def table(**options):
        return ms.Benchmarks([A], [[1]], ["a"], **options)

    on_gfx942 = table(problem=ms.Problem("TN", device=ms.Device("gfx942")))
    assert on_gfx942.join(table(problem=ms.Problem(types="bf16"))).problem.type_label == "TN bf16"
    for other in (table(problem=ms.Problem(device=ms.Device("gfx950"))), table(kind="winners")):
        with pytest.raises(ms.InputError, match="cannot be joined"):
            on_gfx942.join(other)


def test_packed_timings_keep_every_cell_or_each_sizes_fastest():
    kernels = [ms.Kernel(f"k{i}", index=i) for i in range(600)]
    small = ms.Benchmarks([A, B], [[5, -1, np.nan], [0, 2, 3]], kernels[:3], baseline=[4, np.nan])
    back = unpack_timings(pack_timings(small, np.array([0.5, np.nan])))
    assert (cells_of(back.benchmarks), back.benchmarks.solutions) == (
        cells_of(small),
        small.solutions,
    )
    np.testing.assert_array_equal(
        [back.held_out, back.benchmarks.baseline], [[0.5, np.nan], [4, np.nan]]
    )

    large = replace(ms.simulate(600, 600), solutions=kernels)
    thinned = unpack_timings(pack_timings(large)).benchmarks
    assert np.array_equal(thinned.best, large.best)
    assert np.isnan(thinned.speed).any()
    assert (has_a_use(large), has_a_use(ms.simulate(5, 2))) == (True, False)
    with pytest.raises(ms.InputError, match="damaged"):
        unpack_timings(pack_timings(small)[:-20])


def test_a_table_shares_no_array_with_the_caller():
    sizes, speed, calls = np.array([[8, 8, 1, 8]]), np.float32([[50, 100]]), np.array([3.0])
    read_only_view = speed.view()
    read_only_view.flags.writeable = False
    tables = [ms.Benchmarks(sizes, x, ["a", "b"], calls=calls) for x in (speed, read_only_view)]
    sizes[:], speed[:], calls[:] = 1, 400, 0
    for table in tables:
        assert table.efficiency.tolist() == [[0.5, 1]]
        assert (table.sizes.tolist(), table.calls.tolist()) == ([[8, 8, 1, 8]], [3])


def test_join_keeps_the_indices_of_one_build_only():
    def build(revision, rows, **indices):
        kernels = [ms.Kernel(name, index=index) for name, index in indices.items()]
        sizes = [[len(revision), n + 1, 1, 8] for n in range(rows)]
        problem = ms.Problem(device=ms.Device(revision=revision))
        return ms.Benchmarks(sizes, np.ones((rows, len(kernels))), kernels, problem=problem)

    joined = build("old", 1, a=10, gone=20).join(build("newer", 2, a=77, b=88))
    assert {x.name: x.index for x in joined.solutions} == {"a": 77, "gone": None, "b": 88}
    assert joined.device.revision == "newer"
    assert [x.kind for x in joined.notes] == ["several_builds"]
