import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

import mlp_select as ms
from mlp_select.errors import naming_flags, option
from mlp_select.training.workers import in_workers, worker_count

WAITING = """
import signal, time
# A background job inherits an ignored SIGINT, which a terminal's program does not.
signal.signal(signal.SIGINT, signal.default_int_handler)
from mlp_select.training.workers import in_workers
try:
    for _ in in_workers(time.sleep, [1, 1, 600, 600], 2):
        print("one is done", flush=True)
except KeyboardInterrupt:
    pass
"""


def test_a_workers_messages_suit_the_caller():
    assert list(in_workers(option, ["cu_count"], 2)) == ["`cu_count`"]
    with naming_flags():
        assert list(in_workers(option, ["cu_count"], 2)) == ["--cu-count"]


def test_a_killed_worker_is_a_clear_error():
    with pytest.raises(ms.TrainingError, match=r"lack of memory.*jobs=1"):
        list(in_workers(os._exit, [9], 2))


@pytest.mark.parametrize(
    ("kill", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGKILL)]
)
def test_no_worker_outlives_its_parent(kill, number):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WAITING], **pipes, start_new_session=True) as run:
        try:
            run.stdout.readline(), run.stdout.readline()
            kill(run.pid, number)
            _, errors = run.communicate(timeout=60)  # A worker would keep the pipes open.
        finally:  # If this fails, it must not wait for the sleeping workers.
            with suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)
    assert b"Traceback" not in errors


@pytest.mark.parametrize(("cores", "tasks", "count"), [(2, 3, 1), (2, 20, 2), (64, 254, 8)])
def test_workers_are_started_only_where_they_pay(monkeypatch, cores, tasks, count):
    monkeypatch.setattr("jax.default_backend", lambda: "cpu")
    monkeypatch.setattr("joblib.cpu_count", lambda: cores)
    assert worker_count(tasks) == count
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    assert worker_count(tasks) == 1
