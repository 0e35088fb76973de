"""Timings from a program of the user's, which really runs here."""

import shlex
import sys
from pathlib import Path

import pytest

import mlp_select as ms
from mlp_select import limits
from mlp_select.data.timings import Pair
from mlp_select.tuning.backends.command import CommandBackend, read_kernels
from mlp_select.tuning.backends.options import BackendOptions
from mlp_select.tuning.backends.process import ProgramFails

SIZES = [(m, 8, 1, 8) for m in (1, 2, 3, 4)]


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Start a backend whose program runs `body` for each `line`."""
    monkeypatch.chdir(tmp_path)
    for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "kernels.txt").write_text("a\nb c\n")

    def start(body, earlier=(), **options):
        code = "import os, shlex, sys\ngpu = os.getenv('HIP_VISIBLE_DEVICES')\n"
        code += f"for line in sys.stdin.read().splitlines():\n    {body}"
        command = shlex.join([sys.executable, "-S", "-c", code])
        backend = CommandBackend(
            BackendOptions(command=command, kernels=tmp_path / "kernels.txt", **options)
        )
        backend.start(lambda device: None)
        timer = backend.timer(ms.Problem(), {}, earlier)
        return backend, timer, [Pair(x, y) for x in SIZES for y in timer.kernels]

    return start


def test_names_of_categories_reach_the_program_as_text(start):
    values = ["sliding window", "it's", "$(reboot)", "gpu: 7", "007"]
    space = ms.Space.of(["mask", "heads"], [(x, 0) for x in values])
    body = f"print(line, 1 + {values!r}.index(shlex.split(line)[0]))"
    _, timer, _ = start(body, space=space)
    pairs = [Pair(space.row((x, 0)), timer.kernels[1]) for x in values]
    assert [x.seconds for x in timer.run(pairs, "search")] == [1, 2, 3, 4, 5]


def test_a_progress_bar_does_not_hide_an_answer(start):
    _, timer, pairs = start(r"print('timing...', end='\r'); print(line, 0.5)")
    assert [x.seconds for x in timer.run(pairs, "search")] == [0.5] * 8


@pytest.mark.parametrize("broken", ["print('error: no device')", "print(line, -1)", "sys.exit()"])
def test_a_program_that_breaks_between_two_runs_is_an_error(start, broken):
    _, timer, pairs = start("print(line, 0.5)")
    earlier = list(timer.run(pairs[:2], "search"))
    _, timer, _ = start(broken, earlier)
    with pytest.raises(ProgramFails, match="what ran before no longer does"):
        next(timer.run(pairs[2:], "search"))


def test_a_program_that_does_not_follow_the_protocol_is_shown_it(start):
    _, timer, pairs = start("print(0.5, 'ms')")
    with pytest.raises(ProgramFails, match=r"as '1 8 1 8 a 0.0012'(.|\n)*0.5 ms"):
        next(timer.run(pairs, "search"))


def test_each_process_sees_one_of_the_gpus_that_are_allowed(start, monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "100,101,102")
    body = "assert gpu == os.environ['CUDA_VISIBLE_DEVICES']; print(line, gpu)"
    backend, timer, pairs = start(body, devices="0,2")
    assert {x.seconds for x in timer.run(pairs, "search")} == {100, 102}
    assert (backend.workers, backend.settings["devices"]) == (2, "0,2")
    with pytest.raises(ms.InputError, match="allows only 100,101,102"):
        start(body, devices="0,3")


def test_unlike_gpus_are_refused_before_any_timing(start):
    _, timer, pairs = start("print('gpu: Card', gpu); print(line, 0.5)", devices="0,1")
    with pytest.raises(ms.InputError, match=r"of one kind.*\n  GPU 0: Card 0\n  GPU 1: Card 1"):
        next(timer.run(pairs, "search"))


def test_stopping_kills_the_programs_on_every_gpu(start, tmp_path):
    wait = "open(f'pid{gpu}', 'w').write(str(os.getpid())); __import__('time').sleep(100)"
    body = f"if line[0] in '34': {wait}\n    print(line, 0.5)"
    _, timer, pairs = start(body, devices="0,1")
    timings = timer.run(pairs, "search")
    assert {next(timings).size[0] for _ in range(4)} == {1, 2}
    timings.close()
    for pid in filter(None, (x.read_text() for x in tmp_path.glob("pid*"))):
        assert not Path(f"/proc/{pid}").exists()


def test_a_list_of_kernels_is_refused_at_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "KERNELS", 3)
    (tmp_path / "kernels.txt").write_text("# a comment\n\na\nb\nc\na\n")
    assert len(read_kernels(tmp_path / "kernels.txt")) == 3
    (tmp_path / "kernels.txt").write_text("\n".join(map(str, range(1000))))
    with pytest.raises(ms.InputError, match="more than 3 kernels"):
        read_kernels(tmp_path / "kernels.txt")


@pytest.mark.parametrize(
    "options",
    [
        *({"devices": x} for x in ("", "a", "0,0", "-1", "3-1", "0-99", [0.5])),
        *({"rotating": -1}, {"iterations": 0}, {"iterations": 2.5}, {"initialization": "$(x)"}),
        {"command": "x", "kernels": "y", "rotating": 0},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ms.InputError, match=list(options)[-1]):
        BackendOptions(**options)
