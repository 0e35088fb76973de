"""Tune on a Dask cluster that has one worker for each GPU.

With --devices it starts the workers on this machine. For several machines, start `dask scheduler`,
and on each machine one worker for each GPU, and pass --scheduler:

    HIP_VISIBLE_DEVICES=0 dask worker tcp://HOST:8786 --nthreads 1

The kernels here are blocked NumPy products, so that the script runs anywhere. Replace `KERNELS`
and `measure` with your own. It needs the package `distributed`.
"""

import argparse
import os
import timeit
from contextlib import ExitStack

import numpy as np
from distributed import Client, Nanny, Scheduler, SpecCluster

import mlp_select as ms

KERNELS = {f"BLOCK_M={m},BLOCK_N={n}": (m, n) for m in (16, 64, 256, 1024) for n in (32, 128, 1024)}


def measure(size: tuple[int, int, int, int], kernel: str) -> float | None:
    """Return the seconds of one call. This runs on a worker, which sees only its own GPU."""
    (m, n, _, k), (block_m, block_n) = size, KERNELS[kernel]
    # As on a GPU, the tiles at the edges are computed in full.
    a = np.ones((-(-m // block_m), 1, block_m, k), np.float32)
    b = np.ones((1, -(-n // block_n), k, block_n), np.float32)
    return min(timeit.repeat(lambda: a @ b, number=1, repeat=3))


def local_cluster(devices: list[str]) -> SpecCluster:
    """Start one worker for each GPU. It has one thread, since two timings would share the GPU."""
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
    workers = {}
    for gpu in devices:
        visible = {"HIP_VISIBLE_DEVICES": gpu, "CUDA_VISIBLE_DEVICES": gpu}
        workers[gpu] = {"cls": Nanny, "options": {**loopback, "nthreads": 1, "env": visible}}
    return SpecCluster(workers, scheduler={"cls": Scheduler, "options": loopback})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("-o", "--output", required=True, help="the selector folder to write")
    parser.add_argument("--devices", default="0", help="the GPUs of this machine, as 0,1,2,3")
    parser.add_argument("--scheduler", help="the address of a running cluster, in their place")
    parser.add_argument("--timings", type=int, default=1000, help="how many to spend on tuning")
    parser.add_argument("--file", help="a CSV that keeps the timings, so that a run can go on")
    parser.add_argument("--config", default="default", help="a YAML file or a preset")
    args = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"  # On a GPU, JAX would take most of a worker's memory.

    drawn = np.ceil(2 ** np.random.default_rng(0).uniform(3, 9, (400, 3))).astype(int)
    sizes = [(m, n, 1, k) for m, n, k in drawn.tolist()]
    with ExitStack() as stack:
        cluster = args.scheduler or stack.enter_context(local_cluster(args.devices.split(",")))
        client = stack.enter_context(Client(cluster))
        tuned = ms.tune(
            measure,
            sizes,
            list(KERNELS),
            max_timings=args.timings,
            config=ms.load_config(args.config),
            timings=args.file,
            executor=client.get_executor(),
        )
        gpus = sorted(client.run(os.getenv, "HIP_VISIBLE_DEVICES", "all").values())
    ms.save(tuned.selector, args.output)
    count = np.isfinite(tuned.benchmarks.speed).sum()
    print(f"Took {count} timings on the GPUs {', '.join(gpus)}, and wrote {args.output}.")


if __name__ == "__main__":
    main()
