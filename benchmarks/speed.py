"""Each job beside its peer, in one run. Times are medians of rounds in which they take turns."""

import argparse
import logging
import lzma
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import peers
import yaml
from common import (
    MI350X_ARCHIVE,
    fit_forest,
    median_seconds,
    print_header,
    print_row,
    read_table,
    shared_data,
)

import mlp_select as ms
from mlp_select.data.raw_table import named_kernel
from mlp_select.tensile.logic_reader import read_logic

BUDGETS = (7_000, 30_000, 100_000)


@cache
def selector_of(macs: int) -> ms.Selector:
    config = ms.Config(max_macs=macs, steps=300, samples=5000, trees=12)
    return ms.fit(ms.simulate(), config)


def random_sizes(rows: int) -> np.ndarray:
    sizes = np.ceil(2 ** np.random.default_rng(0).uniform(0, 15, (rows, 4))).astype(np.int64)
    sizes[:, 2] = 1
    return sizes


def million() -> None:
    sizes, matrix = random_sizes(1_000_000), np.ones((3000, 3000), np.float32)
    print_header(
        "multiply-adds",
        "ours",
        "ONNX Runtime",
        "NumPy",
        "times the faster peer",
        "share of the matmul rate",
        "picks that differ",
    )
    for selector in map(selector_of, BUDGETS):
        network, jobs = jax.device_get(selector.network), {}
        for name, picker in (
            ("onnx", peers.onnx_picker(network)),
            ("numpy", peers.numpy_picker(network)),
        ):
            trials = {
                str(x): partial(peers.in_chunks(picker, x), sizes[:131_072])
                for x in (512, 2048, 8192, 32_768)
            }
            seconds = median_seconds(trials, 3)
            jobs[name] = partial(
                peers.in_chunks(picker, int(min(seconds, key=seconds.__getitem__))), sizes
            )
        differ = int((np.asarray(selector.pick(sizes)) != jobs["onnx"]()).sum())
        seconds = median_seconds(
            {"ours": partial(selector.pick, sizes), **jobs, "matmul": lambda: matrix @ matrix}, 7
        )
        share = network.macs * len(sizes) / seconds["ours"] / (len(matrix) ** 3 / seconds["matmul"])
        ratio = min(seconds["onnx"], seconds["numpy"]) / seconds["ours"]
        times = (f"{seconds[name]:.2f} s" for name in ("ours", "onnx", "numpy"))
        rate = 2e-9 * len(matrix) ** 3 / seconds["matmul"]
        print_row(
            [
                f"{network.macs:,}",
                *times,
                f"{ratio:.2f}",
                f"{share:.0%} of {rate:.0f} GFLOP/s",
                differ,
            ]
        )


def one_size() -> None:
    sizes = random_sizes(3000)
    triples = sizes[:, [0, 1, 3]].tolist()
    print_header("multiply-adds", "`select`", "NumPy", "times the peer", "picks unlike the batch's")
    for selector in map(selector_of, BUDGETS):
        plain = partial(peers.numpy_one, jax.device_get(selector.network))
        batch = [selector.kernels[i] for i in selector.pick(sizes).tolist()]
        differ = sum(
            selector.select(*size) != name for size, name in zip(triples, batch, strict=True)
        )
        jobs = {"ours": selector.select, "numpy": plain}
        seconds = median_seconds(
            {name: partial(lambda f: [f(*x) for x in triples], f) for name, f in jobs.items()}, 9
        )
        times = (f"{1e6 * value / len(sizes):.0f} µs" for value in seconds.values())
        print_row(
            [
                f"{selector.network.macs:,}",
                *times,
                f"{seconds['numpy'] / seconds['ours']:.2f}",
                differ,
            ]
        )


def compiles() -> None:
    selector, sizes, count = selector_of(BUDGETS[1]), random_sizes(200_000), []
    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: count.append("backend_compile" in event)
    )
    for length in np.unique(np.geomspace(1, len(sizes), 300).astype(int)):
        selector.pick(sizes[:length])
    print(f"\nBatches of 1 to {len(sizes):,} sizes: {sum(count)} compiles")


def compared(title: str, ours: float, peer: str, theirs: float) -> None:
    print_row([title, f"{ours:.2f} s", peer, f"{theirs:.2f} s", f"{ours / theirs:.2f}"])


def training() -> None:
    """Compiling is counted, as it is for a user."""
    table = read_table("a100-mixed")

    def fit(preset: str) -> None:
        jax.clear_caches()
        ms.fit(table, ms.load_config(preset))

    jobs = {
        "forest": partial(fit_forest, table),
        **{x: partial(fit, x) for x in ("default", "fast")},
    }
    seconds = median_seconds(jobs, 3)
    for preset in ("default", "fast"):
        compared(
            f"One fit on a100-mixed, `{preset}`", seconds[preset], "the forest", seconds["forest"]
        )


def reading() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        tarfile.open(shared_data() / MI350X_ARCHIVE) as archive,
    ):
        archive.extractall(folder, filter="data")
        files = [path for path in Path(folder).rglob("*.csv") if path.stat().st_size]
        jobs: dict[str, Callable[[], object]] = {
            "ours": partial(ms.read_benchmarks, folder),
            "pandas": lambda: [pd.read_csv(x).shape for x in files],
        }
        os.sync()  # or the first job pays for writing the unpacked files out
        seconds = median_seconds(jobs, 1)
        for solutions in Path(folder).rglob("*.yaml"):
            solutions.unlink()
        named_kernel.cache_clear()
        alone = median_seconds({"ours": jobs["ours"]}, 1)["ours"]
    peer = "`pandas.read_csv` on each CSV", seconds["pandas"]
    compared("Reading the MI350X folder", seconds["ours"], *peer)
    compared("The same without its 58 MB solutions file", alone, *peer)


def loading() -> None:
    """A network over the 550 solutions of a shipped logic file."""
    (path,) = shared_data().glob("hipblaslt-logic/gfx942/GridBased/*HF8*")
    kernels = read_logic(yaml.load(lzma.decompress(path.read_bytes()), yaml.CSafeLoader)).kernels
    selector = ms.Selector(
        ms.MLPNet.create(blocks=[(64, 48)], kernels=len(kernels)).weights(), kernels
    )
    with tempfile.TemporaryDirectory() as folder:
        ms.export_logic(selector, logic := Path(folder, "logic.yaml"))
        seconds = median_seconds(
            {"ours": partial(ms.load, logic), "yaml": lambda: yaml.safe_load(logic.read_text())}, 1
        )
        title = f"Loading a {logic.stat().st_size / 1e6:.1f} MB logic file"
    compared(title, seconds["ours"], "`yaml.safe_load`", seconds["yaml"])


def start_up() -> None:
    run = partial(partial, subprocess.run, check=True, capture_output=True)
    commands = {
        "help": [Path(sys.executable).with_name("mlp-select"), "--help"],
        "jax": [sys.executable, "-c", "import jax"],
    }
    seconds = median_seconds({name: run(command) for name, command in commands.items()}, 9)
    compared("`mlp-select --help`", seconds["help"], '`python -c "import jax"`', seconds["jax"])


def main() -> None:
    jobs = {
        job.__name__: job
        for job in (million, one_size, compiles, training, reading, loading, start_up)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(jobs), default=list(jobs))
    chosen = [jobs[name] for name in jobs if name in parser.parse_args().only]
    logging.disable(logging.WARNING)
    print(f"{time.strftime('%Y-%m-%d')}, jax {jax.__version__} on {jax.devices()[0].device_kind}")
    whole_jobs = [job for job in chosen if job in (training, reading, loading, start_up)]
    for job in chosen:
        if whole_jobs and job is whole_jobs[0]:
            print_header("job", "ours", "peer", "its time", "our time over the peer's")
        job()


if __name__ == "__main__":
    main()
