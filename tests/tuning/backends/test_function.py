"""Timings from a Python function, in this process and through an executor."""

import csv
import os
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import samples
from distributed import Client, LocalCluster

import mlp_select as ms
from mlp_select.data.timings import Pair
from mlp_select.tuning.backends.function import FunctionBackend

KERNELS = [ms.Kernel(f"BLOCK_M={x}") for x in (16, 32, 64, 128)]
PAIRS = [Pair((m, 8, 1, 8), kernel) for m in range(1, 7) for kernel in KERNELS]


def runner(measure, kernels=KERNELS, **options):
    return FunctionBackend(measure, kernels, **options).timer(ms.Problem(), {}).run


def test_the_function_gets_categories_as_text():
    space = ms.Space.of(["heads", "dtype"], [(0, "8"), (4, "bfloat16")])
    seen = []
    run = runner(lambda *arguments: seen.append(arguments), space=space)
    (timing,) = run([Pair(space.row((0, "8")), KERNELS[0])], "search")
    assert (seen, timing.status) == ([((0, "8"), "BLOCK_M=16")], "cannot_run")
    with pytest.raises(ms.InputError, match="at heads=0,dtype=8 must be seconds"):
        list(runner(lambda *_: "fast", space=space)([Pair(timing.size, KERNELS[0])], "search"))


def test_kernels_with_one_index_stay_apart():
    kernels = [ms.Kernel(f"algo7#splitK={x}", index=7, launch=f"splitK={x}") for x in (1, 8)]
    run = runner(lambda _, name: int(name[-1]), kernels)
    assert [x.seconds for x in run([Pair((1, 1, 1, 1), x) for x in kernels], "search")] == [1, 8]


def test_workers_time_side_by_side_and_a_size_stays_on_one():
    together, threads = threading.Barrier(3, timeout=30), set()

    def measure(size, name):
        together.wait()
        threads.add((size, threading.get_ident()))
        return size[0]

    with ThreadPoolExecutor(3) as pool:
        timings = list(runner(measure, executor=pool)(PAIRS, "search"))
    assert Counter(Pair(*x[:2]) for x in timings) == Counter(PAIRS)
    assert all(x.seconds == x.size[0] for x in timings)
    assert len(threads) == 6


def test_an_error_on_a_worker_loses_no_timing():
    taken, kept = [], []

    def measure(size, name):
        if (size[0], name) == (2, "BLOCK_M=64"):
            raise ZeroDivisionError
        taken.append((size, name))
        return 1.0

    with ThreadPoolExecutor(2) as pool, pytest.raises(ZeroDivisionError):
        kept.extend(runner(measure, executor=pool)(PAIRS, "search"))
    assert sorted((x.size, x.kernel.name) for x in kept) == sorted(taken)
    assert ((2, 8, 1, 8), "BLOCK_M=32") in taken


def test_an_executor_of_another_kind_is_refused():
    with pytest.raises(ms.InputError, match=r"client\.get_executor\(\)"):
        runner(print, executor="tcp://scheduler")


def test_a_dask_worker_that_is_killed_loses_and_repeats_no_timing(tmp_path, monkeypatch):
    monkeypatch.setattr("mlp_select.tuning.tune.fit", samples.untrained)
    calls, killed = tmp_path / "calls", tmp_path / "killed"

    def measure(size, name):
        with calls.open("a") as file:
            file.write(f"{size[0]} {name}\n")
        if len(calls.read_text().splitlines()) > 22 and not killed.exists():
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        tile = int(name.partition("=")[2])
        return -(-size[0] // tile) * (tile + 40) * 1e-6

    sizes = [(m, 64, 1, 64) for m in range(8, 400, 8)]
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        executor, file = client.get_executor(), tmp_path / "timings.csv"
        ms.tune(
            *(measure, sizes, KERNELS),
            **{"max_timings": 80, "config": samples.TINY, "timings": file, "executor": executor},
        )
        asked = calls.read_text().splitlines()
        run = runner(measure, executor=executor)
        first, second = run(PAIRS[:1], "confirm"), run(PAIRS[:1], "confirm")
        assert next(first) == next(second)
    assert len(calls.read_text().splitlines()) == len(asked) + 2, "a repeat came from a cache"
    rows = list(csv.DictReader(file.read_text().splitlines()))
    assert killed.exists()
    assert len(asked) > len(rows) == 80
    assert sorted(f"{x['m']} {x['kernel']}" for x in rows) == sorted(set(asked))
    assert {x["status"] for x in rows} == {"ok"}


def test_the_script_for_a_cluster(script, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    arguments = "-o", tmp_path / "out", "--devices", "3,5", "--timings", 60, "--config", tiny
    assert "60 timings on the GPUs 3, 5" in script("train/tune_on_cluster.py", *arguments).out
    assert ms.load(tmp_path / "out").select(64, 64, 64).startswith("BLOCK_M=")
