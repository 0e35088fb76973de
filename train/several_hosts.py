"""Run one fit across several hosts. Start this on each of them, with the same data and config.

Under Slurm, Open MPI or on a TPU pod, JAX finds the other processes by itself. Elsewhere, give
--coordinator, --processes and --process-id.
"""

import argparse

import jax

import mlp_select as ms

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="+", help="benchmark files, folders or globs")
parser.add_argument("-o", "--output", required=True, help="the selector folder to write")
parser.add_argument("--config", default="default", help="a YAML file or a preset")
parser.add_argument("--coordinator", help="HOST:PORT of process 0, which listens only there")
parser.add_argument("--processes", type=int, help="how many there are")
parser.add_argument("--process-id", type=int, help="this one's number, from 0")
parser.add_argument("--force", action="store_true", help="replace an earlier selector")
args = parser.parse_args()

jax.distributed.initialize(
    args.coordinator,
    args.processes,
    args.process_id,
    coordinator_bind_address=args.coordinator,
    cluster_detection_method="deactivate" if args.coordinator else None,
)
selector = ms.fit(ms.read_benchmarks(args.data), ms.load_config(args.config))
ms.save(selector, args.output, force=args.force)  # only process 0 writes
print(f"process {jax.process_index()} trained on {jax.device_count()} devices")
jax.distributed.shutdown()
