"""Fine-tune a selector on new measurements, keeping its kernels so that no rebuild is needed."""

import argparse

import mlp_select as ms

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("selector", help="a selector folder, or a logic or runtime file")
parser.add_argument("data", nargs="+", help="the new measurements")
parser.add_argument("-o", "--output", required=True, help="the selector folder to write")
parser.add_argument("--config", default="default", help="a YAML file or a preset")
parser.add_argument("--force", action="store_true", help="replace an earlier selector")
args = parser.parse_args()

old = ms.load(args.selector)
benchmarks = ms.read_benchmarks(args.data)
trained = ms.train(benchmarks, ms.load_config(args.config).replace(keep_kernels=True), init=old)
trained.save(args.output, force=args.force)

change = ms.compare(trained.selector, old, benchmarks)
print(f"on the sizes it was tuned on: mean {change.old_mean:.3f} -> {change.new_mean:.3f}")
print(f"{change.faster} sizes got faster, {len(change.slower)} slower")
