"""Train a selector for any kind of kernel, such as a convolution, from a table of timings.

The table has a row for each timing. The columns named in --dims describe the problem, one column
holds the time, and the others identify the kernel.
"""

import argparse

import mlp_select as ms

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="+", help="CSV or Parquet files, folders or globs")
parser.add_argument("--dims", required=True, help="the problem's columns, as seq_len,dtype")
parser.add_argument("-o", "--output", required=True, help="the selector folder to write")
parser.add_argument("--config", default="default", help="a YAML file or a preset")
parser.add_argument("--force", action="store_true", help="replace an earlier selector")
args = parser.parse_args()

benchmarks = ms.read_benchmarks(args.data, dims=args.dims.split(","))
trained = ms.train(benchmarks, ms.load_config(args.config))
trained.save(args.output, force=args.force)

if trained.held_out is not None:
    for name, score in trained.held_out.scores.items():
        print(f"{name:12} mean {score.mean:.3f}  P10 {score.p10:.3f}  P1 {score.p1:.3f}")

# The first kernel of a ranking is the pick. If it refuses the problem, take the next one.
space = trained.selector.space
problem = dict(zip(space.names, space.decode(benchmarks.sizes[0]), strict=True))
print(f"for {problem}: {', then '.join(trained.selector.ranking(**problem)[:3])}")
