"""Running a program, and finding the pair that brings it down."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from mlp_select.data.timings.timing import Pair, Timing
from mlp_select.gemm.kernels import Kernel
from mlp_select.tuning.backends.isolation import Isolating, ProgramFails
from mlp_select.tuning.backends.process import Fault, Watchdog, output_lines


def run(script, seconds=30, **options):
    return output_lines(["sh", "-c", script], Watchdog(seconds), **options)


def has_ended(pid):
    for _ in range(200):
        try:
            if Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z":
                return True
        except OSError:
            return True
        time.sleep(0.05)
    return False


def test_input_is_passed_on_and_a_last_line_needs_no_end():
    assert list(run("cat", text="$(a); b\nc")) == ["$(a); b", "c"]


def test_lines_from_before_a_crash_arrive_but_not_a_cut_one():
    code = "import os; print('whole'); print('0.12', end='', flush=True); os.kill(os.getpid(), 9)"
    environment = {x: y for x, y in os.environ.items() if x != "PYTHONUNBUFFERED"}
    lines = []
    with pytest.raises(Fault, match="died: Killed") as fault:
        lines.extend(
            output_lines([sys.executable, "-c", code], Watchdog(30), environment=environment)
        )
    assert (lines, fault.value.status) == (["whole"], "crashed")


def test_a_failure_is_told_in_the_programs_own_words(tmp_path):
    with pytest.raises(Fault, match="exited with 3\n  no GPU"):
        list(run("echo no GPU >&2; exit 3"))
    (tmp_path / "data").write_bytes(b"\0")
    with pytest.raises(Fault, match="cannot be run: Permission denied"):
        list(output_lines([str(tmp_path / "data")], Watchdog(30)))


def test_chatter_does_not_hide_a_hang_and_children_end_too():
    watchdog = Watchdog(30)
    script = "sleep 60 & echo $!; while sleep 0.02; do echo busy; done"
    lines = output_lines(["sh", "-c", script], watchdog)
    child, watchdog.seconds = int(next(lines)), 0.3
    with pytest.raises(Fault, match="gave no result") as fault:
        list(lines)
    assert fault.value.status == "timed_out"
    assert has_ended(child)


def test_the_program_ends_when_we_are_killed():
    code = (
        "from mlp_select.tuning.backends.process import Watchdog, output_lines\n"
        "for x in output_lines(['sh', '-c', 'echo $$; exec sleep 60'], Watchdog(60)): print(x)"
    )
    with subprocess.Popen([sys.executable, "-uc", code], stdout=subprocess.PIPE) as parent:
        program = int(parent.stdout.readline())
        parent.kill()
    assert has_ended(program)


PAIRS = [Pair((m, 1, 1, 1), Kernel(name)) for m in (1, 2, 3) for name in "abcd"]


def statuses(crashes, silent=lambda pair: False):
    def attempt(pairs, stage):
        for pair in pairs:
            if crashes(pair):
                raise Fault("crashed", "boom")
            if not silent(pair):
                yield pair, Timing(*pair, stage, "ok", 1.0)

    timings = list(Isolating(attempt)(PAIRS, "search"))
    found = {f"{x.kernel.name}{x.size[0]}": x.status for x in timings}
    assert len(found) == len(timings)
    return found


@pytest.mark.parametrize("culprit", "acd")
def test_only_the_kernel_that_crashes_is_blamed(culprit):
    found = statuses(lambda x: x.kernel.name == culprit, silent=lambda x: x.kernel.name == "b")
    expected = {"a": "ok", "b": "cannot_run", "c": "ok", "d": "ok", culprit: "crashed"}
    assert {(name[0], status) for name, status in found.items()} == set(expected.items())
    assert sum(name[0] != culprit for name in found) == 9


def test_a_size_that_crashes_every_kernel_is_given_up():
    found = statuses(lambda pair: pair.size[0] == 2)
    assert [x for name, x in found.items() if name[1] == "2"] == ["crashed"] * 2
    assert [x for name, x in found.items() if name[1] != "2"] == ["ok"] * 8


def test_a_gpu_that_stops_working_is_no_fault_of_the_kernels():
    calls = iter(range(1000))
    with pytest.raises(ProgramFails, match="check the GPU"):
        statuses(lambda pair: next(calls) > 4)
    with pytest.raises(ProgramFails, match="nothing could be timed: boom"):
        statuses(lambda pair: True)
