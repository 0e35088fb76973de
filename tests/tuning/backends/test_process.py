"""Running a benchmark program."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from mlp_select.tuning.backends.process import Fault, Process, Watchdog


def run(script, seconds=30, **options):
    return Process(["sh", "-c", script], Watchdog(seconds), **options)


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
        lines.extend(Process([sys.executable, "-c", code], Watchdog(30), environment=environment))
    assert (lines, fault.value.status) == (["whole"], "crashed")


def test_a_failure_is_told_in_the_programs_own_words(tmp_path):
    with pytest.raises(Fault, match="exited with 3\n  no GPU"):
        list(run("echo no GPU >&2; exit 3"))
    (tmp_path / "data").write_bytes(b"\0")
    with pytest.raises(Fault, match="cannot be run: Permission denied"):
        list(Process([str(tmp_path / "data")], Watchdog(30)))


def test_chatter_does_not_hide_a_hang_and_children_end_too():
    watchdog = Watchdog(30)
    script = "sleep 60 & echo $!; while sleep 0.02; do echo busy; done"
    lines = iter(Process(["sh", "-c", script], watchdog))
    child, watchdog.seconds = int(next(lines)), 0.3
    with pytest.raises(Fault, match="gave no result") as fault:
        list(lines)
    assert fault.value.status == "timed_out"
    assert has_ended(child)


def test_the_program_ends_when_we_are_killed_even_under_nohup():
    code = (
        "import signal\n"
        "for x in (signal.SIGINT, signal.SIGHUP): signal.signal(x, signal.SIG_IGN)\n"
        "from mlp_select.tuning.backends.process import Process, Watchdog\n"
        "for x in Process(['sh', '-c', 'echo $$; exec sleep 60'], Watchdog(60)): print(x)"
    )
    with subprocess.Popen([sys.executable, "-uc", code], stdout=subprocess.PIPE) as parent:
        program = int(parent.stdout.readline())
        parent.kill()
    assert has_ended(program)
