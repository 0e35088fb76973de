"""Time picking from a shard as large as the largest that ROCm ships, against only unpacking it.

The shard is the golden one, with its solutions and its table repeated under new indices and sizes.
"""

import tempfile
import zlib
from pathlib import Path
from typing import Any

import msgpack
from common import median_seconds, print_header, print_row, shared_data

import mlp_select as ms

SHARD_BYTES = 49_000_000
PROBLEM = {"problem_type": "NN fp16*fp8>fp16", "gpu": "gfx942 304cu"}
FIRST_INDEX = 100_000


def enlarged(shard: dict[str, Any], copies: int) -> dict[str, Any]:
    def moved(index: int, copy: int) -> int:
        return index + copy * FIRST_INDEX

    def with_copies(table: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [
            {**x, "key": [x["key"][0] + copy, *x["key"][1:]], "index": moved(x["index"], copy)}
            for copy in range(copies)
            for x in table
        ]

    solutions = [
        {**x, "index": moved(x["index"], copy)}
        for copy in range(copies)
        for x in shard["solutions"]
    ]
    rows = [
        {**row, "library": {**row["library"], "table": with_copies(row["library"]["table"])}}
        for row in shard["library"]["rows"]
    ]
    return {**shard, "solutions": solutions, "library": {**shard["library"], "rows": rows}}


def as_blob(shard: dict[str, Any]) -> dict[str, Any]:
    blob, places = bytearray(), []
    for solution in shard["solutions"]:
        packed = msgpack.packb(solution)
        places += [solution["index"], len(blob), len(packed)]
        blob += packed
    indexed = {"solutions_blob": bytes(blob), "solutions_index": places}
    return {"format_version": 2, **indexed, "library": shard["library"]}


def measure(layout: str, files: dict[str, bytes], plain: bytes) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        jobs = {
            "unpackb": lambda: msgpack.unpackb(plain),
            "pick": lambda: ms.load(folder, **PROBLEM).select(4100, 1000, 8000),
        }
        seconds = median_seconds(jobs, rounds=3)
    ratio = seconds["pick"] / seconds["unpackb"]
    print_row([layout, f"{seconds['unpackb']:.2f}", f"{seconds['pick']:.2f}", f"{ratio:.2f}"])


def main() -> None:
    golden = shared_data().parent / "golden/stock/library"
    files = {path.name: path.read_bytes() for path in golden.iterdir()}
    name = max(files, key=lambda x: len(files[x]))
    small = files.pop(name)
    shard = enlarged(msgpack.unpackb(small), round(SHARD_BYTES / len(small)))
    plain = msgpack.packb(shard)
    print(f"{len(plain) / 1e6:.0f} MB, {len(shard['solutions']):,} solutions")
    print_header("Layout", "`msgpack.unpackb`, s", "Open and pick, s", "Ratio")
    measure("`.dat`", {**files, name: plain}, plain)
    measure("`.dat.zlib`", {**files, f"{name}.zlib": zlib.compress(plain)}, plain)
    blob = zlib.compress(msgpack.packb(as_blob(shard)))
    measure("`.dat.zlib` with a blob", {**files, f"{name}.zlib": blob}, plain)


if __name__ == "__main__":
    main()
