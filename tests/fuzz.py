"""Mutate a sample of every format and read it. Any error but an `InputError` is a fault.

This is not part of the test suite. Run `python tests/fuzz.py SECONDS [SEED]`.
"""

import json
import logging
import random
import re
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import msgpack
import pandas as pd
import samples
import yaml
from data.formats import (
    test_autotune_logs,
    test_bench_output,
    test_csv,
    test_dimensions,
    test_logs,
    test_other_tools,
    test_tables,
)
from rocm import test_logic_reader

import mlp_select as ms
from mlp_select.data.formats.calls import read_named_calls
from mlp_select.evaluation.inspection import summarise

TOKENS = [
    *b", ; \" ' : - [ ] { } # & * ! | > = ( ) . e x".split(),
    *b"0 -1 1.5 nan .inf 1e999 1e-999 null true [] {} [[1]] {1:2} &a *a".split(),
    b"9" * 20,
    *(b"\n", b" ", b"\t", b"\0", b"\xff", b"\xc2\xb2", b"", b"9" * 5000, b"\n- ", b"\n---\n"),
]


def seeds(folder):
    """Write the sample files, and return each with the function that reads it."""
    samples.tuning_folder(folder / "tuning")
    selector = samples.random_selector(2, ((2, 2),))
    kernels = ms.read_benchmarks(folder / "tuning").solutions[:2]
    ms.save(selector.replace(solutions=kernels, metadata=ms.Metadata({"a": [1]})), folder / "s")
    runtime = samples.runtime_document(samples.constant_node([0, 1], [4, 5]), ["a", "b"])
    runtime["solutions"][0] |= {
        "problemType": {"aType": "Half", "transA": True},
        "sizeMapping": {"globalSplitU": 2},
        "problemPredicate": {
            "type": "And",
            "value": [
                {"type": "WorkgroupNumberCheck", "value": [8, 8, 2]},
                {"type": "SizeEqual", "index": 1, "value": 4},
            ],
        },
    }
    logic = samples.list_logic(samples.SOLUTIONS[:2], [((8, 8, 1, 8), 1), ((9, 8, 1, 8), 0)])
    texts = {
        "wide.csv": test_csv.WIDE,
        "long.csv": test_csv.LONG,
        "german.csv": test_csv.SAVED_AS["german thousands"](test_csv.LONG),
        "client.log": test_logs.CLIENT,
        "bench.log": "".join(test_logs.bench(test_logs.A, 5, name) for name in "xy"),
        "tunable.csv": test_logs.TUNABLEOP,
        "calls.log": test_logs.CALL.format(1, 2, 3, 4, t="N")
        + "- {function: matmul, M: 1, N: 1, K: 1, call_count: 2}\n",
        "configs.csv": test_tables.CONFIGS,
        "columns.csv": test_tables.two_rows(
            "gfx,cu_num,types,epilogue,status,errRatio,solution_index,splitK",
            "gfx942,80,fp8>bf16,bias,ok,0,7,2",
            "gfx942,80,fp8>bf16,bias,ok,0,7,0",
        ),
        "plain.csv": "m,n,k,a_us,b_us\n1,2,3,4,5\n2,2,3,4,5\n",
        "aiter.csv": test_other_tools.AITER,
        "cutlass.csv": test_other_tools.CUTLASS,
        "timings.csv": test_other_tools.TUNE,
        "mm.autotune.json": test_other_tools.triton_file([8, 8, 8], [0.1, 0.2]),
        "inductor.log": test_autotune_logs.MM + test_autotune_logs.OTHERS,
        "triton.log": test_autotune_logs.printed("mm", (8, 8, 8), 32) * 2,
        "named.csv": test_dimensions.TABLE,
        "paired.csv": "m,n,k,a_us,a_solution_idx,b_us,b_kernel\n1,2,3,4,5,6,x\n2,2,3,4,5,6,y\n",
        "pooled.csv": "m,n,k,kernel,e,us\n1,1,1,a,1,1\n1,1,1,b,1,2\n1,1,1,a,2,4\n1,1,1,b,2,2\n",
        "runs.log": test_bench_output.PAIR + "Skip solution: 2, solution index = 5\n",
        "tuning.txt": "Git Version: a\n" + test_bench_output.HEADED.format(5, 64),
        "mapped.yaml": yaml.safe_dump(
            test_logic_reader.mapping_logic("Range", [[[1, 2, 1, 2, 1, 2, 1, 2], [0, 0.0]]])
        ),
        "sizes.txt": "1x2x3\n- Exact: [1, 2, 3, 4]\nm=1 n=2 k=3\n",
        "sizes.csv": "m,n,k,calls\n1,2,3,4\n",
        "grid.yaml": yaml.safe_dump(logic, default_flow_style=None),
        "runtime.yaml": yaml.safe_dump(runtime, default_flow_style=None),
        "node.yaml": (folder / "s/library.yaml").read_text(),
        "logic.yaml": (folder / "s/logic.yaml").read_text(),
        "config.yaml": samples.TINY_YAML + "blocks: [[4, 4], 8x8]\n",
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    pd.read_csv(folder / "configs.csv").to_parquet(folder / "configs.parquet")
    (folder / "runtime.dat").write_bytes(msgpack.packb(runtime))

    def inspect(path):
        dims = test_dimensions.DIMS if path.name == "named.csv" else None
        json.dumps(summarise([str(path)], dims=dims), allow_nan=False)
        if dims:
            read_named_calls(path, dims)
        elif path.suffix == ".csv":
            ms.read_workload(path)

    readers = {
        folder / name: inspect
        for name in (*texts, "runtime.dat", "configs.parquet", "tuning/b/run.yaml", "s/card.yaml")
    }
    return readers | {folder / "config.yaml": ms.load_config}


def mutated(data, rng):
    for _ in range(rng.choice([1, 1, 2, 4])):
        words = [x.span() for x in re.finditer(rb"[\w.-]+|\[[^\[]*?\]", data)]
        start = rng.randrange(len(data) + 1)
        start, end = (
            rng.choice(words)
            if words and rng.random() < 0.6
            else (start, start + rng.choice([0, 1, 20, len(data)]))
        )
        elsewhere = rng.randrange(len(data) + 1)
        data = (
            data[:start]
            + rng.choice([*TOKENS, *[data[elsewhere : elsewhere + 40]] * 5])
            + data[end:]
        )
    return data


def main(seconds, seed=0):
    logging.disable()
    warnings.simplefilter("error")
    rng, faults, runs, deadline = random.Random(seed), set(), 0, time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        readers = seeds(Path(folder))
        while time.monotonic() < deadline:
            path, runs = rng.choice(list(readers)), runs + 1
            original = path.read_bytes()
            path.write_bytes(mutated(original, rng))
            try:
                readers[path](path)
            except ms.InputError:
                pass
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                place = [x for x in frames if "mlp_select" in x.filename or x is frames[0]][-1]
                if (place.filename, place.lineno) not in faults:
                    faults.add((place.filename, place.lineno))
                    print(f"{path.name}: {error!r:.200} at {place.filename}:{place.lineno}")
            path.write_bytes(original)
    print(f"{runs} inputs, {len(faults)} faults")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
