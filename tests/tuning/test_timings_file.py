"""The file that keeps every timing."""

import errno
import io

import numpy as np
import pytest

import mlp_select as ms
from mlp_select.data.timings.timing import Timing
from mlp_select.tuning.timings_file import Changed, TimingsFile, check_names, open_timings

PROBLEM = ms.Problem("TN", "bf16", epilogue="plain")
DEVICE = ms.Device("gfx942", "MI300X", 304, revision="abc")
A, B = ms.Kernel('a,"1"', index=7), ms.Kernel("µ", index=8)
TIMINGS = [
    Timing((1000, 500, 1, 1000), A, "stock", "ok", 0.5),
    Timing((1000, 500, 1, 1000), B, "search", "ok", 0.25),
    Timing((8, 8, 2, 8), None, "stock", "cannot_run"),
    Timing((8, 8, 2, 8), A, "search", "cannot_run"),
    Timing((8, 8, 2, 8), B, "search", "ok", 0.125),
]


@pytest.fixture
def path(tmp_path):
    with open_timings(tmp_path / "timings.csv") as file:
        file.on_device(DEVICE)
        for timing in TIMINGS:
            file.append(PROBLEM, timing)
    return tmp_path / "timings.csv"


def test_train_reads_it(path):
    benchmarks = ms.read_benchmarks(path)
    assert (benchmarks.problem.type_label, benchmarks.device) == (PROBLEM.type_label, DEVICE)
    assert {x.name: x.index for x in benchmarks.solutions} == {A.name: 7, "µ": 8}
    columns = [benchmarks.kernels.index(x.name) for x in (A, B)]
    speed = dict(zip(benchmarks.sizes[:, 0].tolist(), benchmarks.speed[:, columns], strict=True))
    np.testing.assert_allclose([speed[1000], speed[8]], [[2, 4], [-1, 2048e-9 / 0.125]], rtol=1e-5)


def test_a_file_cut_anywhere_keeps_its_whole_rows_and_goes_on(path):
    whole = path.read_bytes()
    for end in range(len(whole) + 1):
        path.write_bytes(whole[:end])
        kept = max(whole[: end + 1].count(b"\n") - 1, 0)
        with open_timings(path) as file:
            assert file.of(PROBLEM) == TIMINGS[:kept]
            file.on_device(DEVICE)
            for timing in TIMINGS[kept:]:
                file.append(PROBLEM, timing)
        assert path.read_bytes() == whole


def test_a_full_disk_leaves_no_part_of_a_row():
    class Small(io.BytesIO):
        name = "timings.csv"

        def write(self, content):
            if self.tell() >= 100:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(content[: 100 - self.tell()])

    file = TimingsFile(stream := Small())
    file.append(PROBLEM, TIMINGS[0])
    before = stream.getvalue()
    with pytest.raises(OSError, match=r"No space left.*timings\.csv"):
        file.append(PROBLEM, TIMINGS[1])
    assert (stream.getvalue(), len(file)) == (before, 1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [(b"250000", b"fast", "line 3 is damaged"), (b"gpu,", b"card,", "not written by tune")],
)
def test_what_we_did_not_write_is_refused_and_kept(path, old, new, message):
    path.write_bytes(content := path.read_bytes().replace(old, new) + b"cut")
    with pytest.raises(ms.InputError, match=message), open_timings(path):
        pass
    assert path.read_bytes() == content


def test_a_second_run_and_another_build_are_refused(path):
    with open_timings(path) as file:
        with pytest.raises(ms.InputError, match="another run"), open_timings(path):
            pass
        with pytest.raises(Changed, match=r"'abc', but .* 'def'"):
            file.on_device(ms.Device("gfx942", "MI300X", 304, revision="def"))


@pytest.mark.parametrize("name", ["=SUM(A1)", "two\nlines", " padded"])
def test_a_name_that_would_not_stay_text_is_refused(name):
    with pytest.raises(ms.InputError, match="cannot be kept in a CSV"):
        check_names([ms.Kernel(name)])
