"""Copy a built runtime file with a retrained network in it, and check the copy's picks."""

import argparse
import sys

import numpy as np

import mlp_select as ms

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("selector", help="a selector with the runtime file's kernels")
parser.add_argument("runtime", help="the built .dat or .yaml file")
parser.add_argument("-o", "--output", required=True, help="the copy to write")
parser.add_argument("--force", action="store_true", help="replace an earlier copy")
args = parser.parse_args()

selector = ms.load(args.selector)
ms.export_runtime(selector, args.output, into=args.runtime, force=args.force)

copy = ms.load(args.output, problem_type=selector.problem.transposes or None)
sizes = np.random.default_rng(0).integers(1, [8192, 8192, 4, 8192], (1000, 4))
if not np.array_equal(copy.logits(sizes), selector.logits(sizes)):
    sys.exit(f"{args.output} does not score like {args.selector}")
print(f"wrote {args.output}, which scores {len(sizes)} random sizes exactly as the selector does")
