"""Write a benchmark CSV of simulated timings, to try training on and to see the format."""

import argparse
from pathlib import Path

import mlp_select as ms

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", type=Path, help="the CSV file to write")
parser.add_argument("--sizes", type=int, default=1000)
parser.add_argument("--kernels", type=int, default=48)
args = parser.parse_args()

frame = ms.simulate(args.sizes, args.kernels).to_frame().assign(gpu="simulated")
args.output.parent.mkdir(parents=True, exist_ok=True)
frame.to_csv(args.output, index=False)
print(f"{args.output} has {len(frame):,} simulated timings. A speed of -1 means 'cannot run'.")
print(frame.head(3).to_string(index=False))
