"""Put a selector's logic file into the logic tree of a hipBLASLt checkout."""

import argparse
from pathlib import Path

import mlp_select as ms

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("selector", help="a selector folder")
parser.add_argument("logic_folder", type=Path, help="a folder in hipBLASLt's logic tree")
parser.add_argument("--solutions", nargs="+", default=(), help="if the selector has no parameters")
parser.add_argument("--cu-count", type=int, help="serve only devices with this many CUs")
parser.add_argument("--force", action="store_true", help="replace an earlier file")
args = parser.parse_args()

selector = ms.load(args.selector)
path = args.logic_folder / f"{selector.problem.family or 'selector'}_MLP.yaml"
ms.export_logic(selector, path, solutions=args.solutions, cu_count=args.cu_count, force=args.force)
print(f"wrote {path}; rebuild, then run with TENSILE_SOLUTION_SELECTION_METHOD=1")
