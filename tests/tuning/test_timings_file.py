"""The file that keeps every timing."""

import errno
import io

import numpy as np
import pandas as pd
import pytest

import mlp_select as ms
from mlp_select.data.timings import Changed, Timing
from mlp_select.tuning.timings_file import TimingsFile, TimingsFolder, open_timings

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


@pytest.mark.parametrize(
    "save",
    [
        lambda frame: frame.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n"),
        lambda frame: "\ufeffRun 3\n\n" + frame.rename(columns=str.upper).to_csv(index=False),
        lambda frame: frame[frame.columns[::-1]].assign(note="x").to_csv(index=False).strip(),
    ],
)
def test_a_file_that_a_spreadsheet_has_saved_is_resumed_and_a_copy_kept(path, save):
    whole = path.read_bytes()
    path.write_bytes(saved := save(pd.read_csv(path, dtype={"time_us": float})).encode())
    with open_timings(path) as file:
        assert file.of(PROBLEM) == TIMINGS
    assert (path.read_bytes(), path.with_name("timings.csv.1.bak").read_bytes()) == (whole, saved)


def test_a_file_past_the_limit_is_refused_unread(path):
    with path.open("ab") as stream:
        stream.truncate(3 << 30)
    with pytest.raises(ms.InputError, match="which is the limit"), open_timings(path):
        pass


def test_forgotten_timings_stay_forgotten(path):
    with open_timings(path) as file:
        file.forget(PROBLEM, TIMINGS[2:4])
        file.append(PROBLEM, TIMINGS[0])
    with open_timings(path) as file:
        assert file.of(PROBLEM) == [*TIMINGS[:2], TIMINGS[4], TIMINGS[0]]


def test_kernels_come_back_as_they_went_in(tmp_path):
    kernels = [
        ms.Kernel("algo#splitK=1", index=7, launch="splitK=1"),
        ms.Kernel("algo", index=7, launch="splitK=8"),
        ms.Kernel("algo#splitK=4", index=7),
        ms.Kernel("mm", settings={"tile": 64, "layout": "row major"}),
        ms.Kernel(settings={"shape": "(1, 2)", "layout": "row major"}),
        ms.Kernel("BLOCK_M: 64, num_warps: 4"),
    ]
    with open_timings(tmp_path / "timings.csv") as file:
        for kernel in kernels:
            file.append(PROBLEM, Timing((1, 1, 1, 1), kernel, "search", "ok", 1))
    with open_timings(tmp_path / "timings.csv") as file:
        assert [x.kernel.key for x in file.of(PROBLEM)] == [x.key for x in kernels]
    assert [x.name for x in tmp_path.iterdir()] == ["timings.csv"]


def test_named_dimensions_resume_under_other_categories_and_stay_text(tmp_path):
    problems = [(0, "=cmd()"), (8, "b")]
    first, second = (ms.Space.of(["stage", "model"], x) for x in (problems, problems[1:]))
    with open_timings(tmp_path / "timings.csv", first) as file:
        for problem in problems:
            file.append(PROBLEM, Timing(first.row(problem), A, "search", "ok", 1))
    assert ",'=cmd()," in (tmp_path / "timings.csv").read_text()
    for space, expected in ((second, problems[1:]), (first, problems)):
        with open_timings(tmp_path / "timings.csv", space) as file:
            assert [space.decode(x.size) for x in file.of(PROBLEM)] == expected
    with pytest.raises(Changed, match="stage, model"), open_timings(tmp_path / "timings.csv"):
        pass


def test_processes_share_a_folder_and_a_cut_line_loses_only_itself(tmp_path):
    space = ms.Space.of(["n", "causal"], [(8, True)])
    first, second = (TimingsFolder(tmp_path, space) for _ in range(2))
    first.append((8, True), A, "ok", 0.5)
    assert [(x.values, x.kernel, x.seconds) for x in second.read_new()] == [((8, True), A, 0.5)]
    first.append((9, False), B, "cannot_run", 0)
    (written,) = tmp_path.iterdir()
    with written.open("ab") as stream:
        stream.write(b",,,,,,,10,Tr")
    second.append((11, True), A, "ok", 0.25)
    assert [(x.values, x.status) for x in second.read_new()] == [((9, False), "cannot_run")]
    assert second.read_new() == []
    assert len(TimingsFolder(tmp_path, space).read_new()) == 3
