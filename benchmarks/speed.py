"""Time picking, starting up and loading, each beside a peer in the same run.

A time is the median of several rounds, in which a job and its peer take turns.
"""

import argparse
import logging
import lzma
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import peers
import yaml
from common import (
    MI350X_ARCHIVE,
    median_seconds,
    print_header,
    print_row,
    read_table,
    shared_data,
)

import mlp_select as ms
from mlp_select.data.formats.reader import named_kernel
from mlp_select.exporters.c_header import encode_c
from mlp_select.model.network import without_unused_units
from mlp_select.model.pick_jax import sparse_blocks
from mlp_select.rocm.logic_file import read_logic

# The first network has about 7,000 multiply-adds, the second is the default, and the last is large.
CONFIGS = (ms.Config(max_macs=7000), ms.Config(), ms.Config(blocks="160x160,160x80", encoder=True))
C_FLAGS = ("-O2", "-O2 -march=native")
WHOLE_JOBS = ("job", "ours", "peer", "its time", "our time over the peer's")

Selectors = Sequence[ms.Selector]


def random_sizes(rows: int) -> np.ndarray:
    sizes = np.ceil(2 ** np.random.default_rng(0).uniform(0, 15, (rows, 4))).astype(np.int64)
    sizes[:, 2] = 1
    return sizes


def plain(selector: ms.Selector) -> ms.Selector:
    """Return the selector without ranges and size conditions, which the peers do not have."""
    kernels = tuple(ms.Kernel(name) for name in selector.kernels)
    return ms.Selector(jax.device_get(selector.network), kernels)


def in_best_chunks(picker: peers.PickFunction, sizes: np.ndarray) -> Callable[[], np.ndarray]:
    """Return the peer's job, in the chunk size with which it is fastest."""
    chunked = {str(rows): peers.in_chunks(picker, rows) for rows in (512, 2048, 8192, 32_768)}
    seconds = median_seconds({x: partial(job, sizes[:65_536]) for x, job in chunked.items()}, 3)
    return partial(chunked[min(seconds, key=seconds.__getitem__)], sizes)


def macs_done(network: ms.Network) -> int:
    """Return the multiply-adds that `pick` really does for one size of a large batch."""
    if jax.default_backend() != "cpu":
        return network.macs
    network, _ = without_unused_units(network, None)
    sparse, network = sparse_blocks(network, len(network.blocks))
    rest = network._replace(blocks=network.blocks[len(sparse) :])
    return sum(block.macs for block in sparse) + rest.macs


def million(selectors: Selectors) -> None:
    """Time `pick` on a million sizes, against ONNX Runtime, NumPy and a large matrix product."""
    sizes, matrix = random_sizes(1_000_000), np.ones((3000, 3000), np.float32)
    on_device, square = jax.device_put(matrix), jax.jit(partial(jnp.matmul, precision="highest"))
    products: dict[str, Callable[[], object]] = {
        "NumPy's product": lambda: matrix @ matrix,
        "XLA's product": lambda: square(on_device, on_device).block_until_ready(),
    }
    print_header(
        "multiply-adds",
        "really done",
        "`pick`",
        "with ranges and predicates",
        "ONNX Runtime",
        "NumPy",
        "times ONNX Runtime",
        "share of the matmul rate, of those really done",
        "picks that differ",
    )
    for selector in selectors:
        network = plain(selector).network
        jobs: dict[str, Callable[[], object]] = {
            "ours": partial(plain(selector).pick, sizes),
            "whole": partial(selector.pick, sizes),
            "onnx": in_best_chunks(peers.onnx_picker(network), sizes),
            "numpy": in_best_chunks(peers.numpy_picker(network), sizes),
        }
        differ = np.sum(np.asarray(jobs["ours"]()) != jobs["onnx"]())
        seconds = median_seconds(jobs | products, 15, pause=0.3)
        rate = len(matrix) ** 3 / min(seconds[name] for name in products)
        share = macs_done(network) * len(sizes) / seconds["ours"] / rate
        print_row(
            [
                f"{network.macs:,}",
                f"{macs_done(network):,}",
                *(f"{seconds[name]:.3f} s" for name in jobs),
                f"{seconds['onnx'] / seconds['ours']:.2f}",
                f"{share:.0%} of {2e-9 * rate:.0f} GFLOP/s",
                differ,
            ]
        )


def in_c(selectors: Selectors) -> None:
    """Time the C header against a plain loop over the same weights."""
    sizes = random_sizes(3000)
    print_header(
        "multiply-adds", "flags", "C header", "plain loop", "times as fast", "picks that differ"
    )
    for selector in map(plain, selectors):
        for flags in C_FLAGS:
            pickers = peers.c_pickers(selector.network, encode_c(selector), flags.split())
            differ = np.sum(pickers["header"](sizes) != pickers["plain"](sizes))
            seconds = median_seconds({name: partial(f, sizes) for name, f in pickers.items()}, 9)
            times = (f"{1e6 * value / len(sizes):.2f} µs" for value in seconds.values())
            ratio = f"{seconds['plain'] / seconds['header']:.1f}"
            print_row([f"{selector.network.macs:,}", f"`{flags}`", *times, ratio, differ])


def one_size(selectors: Selectors) -> None:
    """Time `select` against a plain forward pass in NumPy."""
    sizes = random_sizes(1000)
    triples = sizes[:, [0, 1, 3]].tolist()

    def each(function: Callable[..., object]) -> list[object]:
        return [function(*size) for size in triples]

    print_header("multiply-adds", "`select`", "NumPy", "times as fast", "picks unlike the batch's")
    for selector in map(plain, selectors):
        batch = np.array(selector.kernels)[selector.pick(sizes)]
        differ = np.sum(each(selector.select) != batch)
        peer = partial(peers.numpy_one, selector.network)
        seconds = median_seconds(
            {"ours": partial(each, selector.select), "numpy": partial(each, peer)}, 9
        )
        times = (f"{1e6 * value / len(sizes):.0f} µs" for value in seconds.values())
        ratio = f"{seconds['numpy'] / seconds['ours']:.2f}"
        print_row([f"{selector.network.macs:,}", *times, ratio, differ])


def compiles(selectors: Selectors) -> None:
    """Count the compiles that batches of many different lengths cause."""
    selector, sizes, count = selectors[len(selectors) // 2], random_sizes(200_000), []
    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: count.append("backend_compile" in event)
    )
    for length in np.unique(np.geomspace(1, len(sizes), 300).astype(int)):
        selector.pick(sizes[:length])
    print(f"\nBatches of 1 to {len(sizes):,} sizes: {sum(count)} compiles")


def compared(title: str, ours: float, peer: str, theirs: float) -> None:
    print_row([title, f"{ours:.2f} s", peer, f"{theirs:.2f} s", f"{ours / theirs:.2f}"])


def start_up(selectors: Selectors) -> None:
    """Time whole commands, each in a fresh interpreter, against importing JAX."""
    selector = selectors[len(selectors) // 2]
    run = partial(subprocess.run, check=True, capture_output=True)
    with tempfile.TemporaryDirectory() as scratch:
        ms.save(selector, folder := Path(scratch, "selector"))
        select: list[str | Path] = ["-m", "mlp_select", "select", folder, "512x64x8192"]
        in_python = "import sys, mlp_select as ms; ms.load(sys.argv[1]).select(4096, 1024, 8192)"
        commands: dict[str, list[str | Path]] = {
            "`mlp-select select`, one size": select,
            "The same with `--top 3`": [*select, "--top", "3"],
            "`ms.load(...).select(...)`": ["-c", in_python, folder],
            "`mlp-select --help`": ["-m", "mlp_select", "--help"],
            "jax": ["-c", "import jax"],
        }
        seconds = median_seconds(
            {name: partial(run, [sys.executable, *x]) for name, x in commands.items()}, 9
        )
    theirs = seconds.pop("jax")
    print_header(*WHOLE_JOBS)
    for name, ours in seconds.items():
        compared(name, ours, '`python -c "import jax"`', theirs)


def reading() -> None:
    """Time reading a real tuning folder, against pandas."""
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
        os.sync()  # Otherwise the first job pays for writing the unpacked files to disk.
        seconds = median_seconds(jobs, 1)
        for solutions in Path(folder).rglob("*.yaml"):
            solutions.unlink()
        named_kernel.cache_clear()
        alone = median_seconds({"ours": jobs["ours"]}, 1)["ours"]
    peer = "`pandas.read_csv` on each CSV", seconds["pandas"]
    print_header(*WHOLE_JOBS)
    compared("Reading the MI350X folder", seconds["ours"], *peer)
    compared("The same without its 58 MB solutions file", alone, *peer)


def loading() -> None:
    """Time loading a network over the 550 solutions of a shipped logic file, against PyYAML."""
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
    print_header(*WHOLE_JOBS)
    compared(title, seconds["ours"], "`yaml.safe_load`", seconds["yaml"])


def main() -> None:
    # This setting can hold NumPy to older instructions than the CPU has, and is read at its import.
    if os.environ.pop("OPENBLAS_CORETYPE", None):
        os.execv(sys.executable, [sys.executable, *sys.argv])
    picking = {job.__name__: job for job in (million, in_c, one_size, compiles, start_up)}
    others = {job.__name__: job for job in (reading, loading)}
    names = [*picking, *others]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--selectors", nargs="+", default=[], help="folders; by default, three fits on a100-mixed"
    )
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    device, cores = jax.devices()[0].device_kind, len(os.sched_getaffinity(0))
    print(f"{time.strftime('%Y-%m-%d')}, jax {jax.__version__} on {device}, {cores} cores")
    selectors = [ms.load(path) for path in arguments.selectors]
    if not selectors and picking.keys() & arguments.only:
        selectors = [ms.fit(read_table("a100-mixed"), config) for config in CONFIGS]
    for name in arguments.only:
        if name in picking:
            picking[name](selectors)
        else:
            others[name]()


if __name__ == "__main__":
    main()
