"""Export a selector as a C header, and build a program with it that prints the pick for a size."""

import argparse
import subprocess
from pathlib import Path

import mlp_select as ms

PROGRAM = r"""#include <stdio.h>
#include <stdlib.h>

#include "gemm_pick.h"

int main(int argc, char **argv)
{
    int index;
    if (argc != 5) {
        fprintf(stderr, "usage: %s M N BATCH K\n", argv[0]);
        return 2;
    }
    index = gemm_pick(atoll(argv[1]), atoll(argv[2]), atoll(argv[3]), atoll(argv[4]));
    printf("%d %s\n", index, index < 0 ? "(none)" : gemm_name(index));
    return 0;
}
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("selector", help="a selector folder, or a library, logic or runtime file")
parser.add_argument("-o", "--output", type=Path, required=True, help="a new folder")
args = parser.parse_args()

selector = ms.load(args.selector)
args.output.mkdir(parents=True)
ms.export(selector, args.output / "gemm_pick.h", to="c", prefix="gemm")
(args.output / "pick.c").write_text(PROGRAM)
subprocess.run(["cc", "-O2", "pick.c", "-o", "pick", "-lm"], cwd=args.output, check=True)
print(f"built {args.output / 'pick'}, which takes M N BATCH K")
