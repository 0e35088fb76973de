"""Put selectors into a copy of an installed hipBLASLt library, and show which picks change."""

import argparse
from typing import cast

import mlp_select as ms

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("selectors", nargs="+", help="selector folders, or a folder of them")
parser.add_argument("--library", default="/opt/rocm", help="the install, which is only read")
parser.add_argument("-o", "--output", required=True, help="the library folder to write")
parser.add_argument("--workspace", help="the least that any caller gives, such as 64MiB")
args = parser.parse_args()

deployment = ms.deploy(args.selectors, args.output, library=args.library, workspace=args.workspace)
for entry in deployment.entries:
    if not entry.deployed:
        print(f"{entry.selector}: skipped, since {entry.reason}")
        continue
    sizes = ms.load(entry.selector).provenance.sizes
    problem = {"problem_type": entry.problem.type_label, "gpu": entry.problem.gpu_label}
    libraries = (cast(ms.Library, ms.load(x, **problem)) for x in (args.library, args.output))
    before, after = (x.picks(sizes) for x in libraries)
    changed = sum(old != new for old, new in zip(before, after, strict=True))
    print(f"{entry.selector}: {changed} of {len(sizes)} measured sizes get another kernel")
print(deployment.line)
