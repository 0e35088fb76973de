"""Train on a TensileLite tuning folder, whose solutions files make a logic.yaml possible."""

import argparse

import mlp_select as ms

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", help="the output of a tuning run")
parser.add_argument("-o", "--output", required=True, help="the selector folder to write")
parser.add_argument("--config", default="default", help="a YAML file or a preset")
parser.add_argument("--problem-type", help="which one, if the folder has several")
parser.add_argument("--gpu", help="which one, if the folder has several")
parser.add_argument("--exclude", default=(), help="a file of kernels to leave out")
parser.add_argument("--workload", help="a call log or profile that weights the sizes")
parser.add_argument("--force", action="store_true", help="replace an earlier selector")
args = parser.parse_args()

benchmarks = ms.read_benchmarks(
    args.folder,
    problem_type=args.problem_type,
    gpu=args.gpu,
    exclude=args.exclude,
    workload=args.workload,
)
trained = ms.train(benchmarks, ms.load_config(args.config))
trained.save(args.output, force=args.force)

for line in (*benchmarks.notes, *trained.warnings):
    print(f"note: {line}")
print(f"kept {len(trained.selector.kernels)} of {len(benchmarks.kernels)} kernels")
print("worth benchmarking next:", ms.suggest(trained.selector, 5).tolist())
