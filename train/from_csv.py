"""Train a selector from benchmark CSVs, and print its held-out score beside the baselines."""

import argparse

import mlp_select as ms

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="+", help="CSV files, folders or globs")
parser.add_argument("-o", "--output", required=True, help="the selector folder to write")
parser.add_argument("--config", default="default", help="a YAML file or a preset")
parser.add_argument("--unit", help="for a long CSV whose header has none")
parser.add_argument("--force", action="store_true", help="replace an earlier selector")
args = parser.parse_args()

benchmarks = ms.read_benchmarks(args.data, unit=args.unit)
trained = ms.train(benchmarks, ms.load_config(args.config))
trained.save(args.output, force=args.force)

for line in (*benchmarks.notes, *trained.warnings):
    print(f"note: {line}")
if trained.held_out is not None:
    for name, score in trained.held_out.scores.items():
        print(f"{name:12} mean {score.mean:.3f}  P10 {score.p10:.3f}  worst {score.worst:.3f}")
