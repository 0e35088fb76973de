"""A small made-up install, simulated timings for it, and a plain walker of its tree.

The walker does not use the package. It follows the runtime, and fails where that would crash.
"""

import math
import zlib
from functools import cache

import msgpack
import numpy as np
import reference

import mlp_select as ms

MIB = 1 << 20
EXACT, GRID, OTHER = (f"TensileLibrary_{x}_gfx942" for x in ("exact", "grid", "other"))
PROBLEM = ms.Problem("NN", "fp16", epilogue="plain", device=ms.Device("gfx942", cu_count=304))
PROPERTIES = [{"type": x, "index": 0} for x in ("FreeSizeA", "FreeSizeB", "BatchSize", "BoundSize")]
TYPES = [{"type": "TypesEqual", "value": ["Half"] * 5}, {"type": "UseBias", "value": 1}]


def solution(index, tile, split=1, width=1, multiple=1, **mapping):
    terms = [
        *TYPES,
        {"type": "WorkgroupNumberCheck", "index": 0, "value": [*tile, split]},
        {"type": "LeadingFree0SizesGreaterOrEqual", "value": width},
        {"type": "BoundSizeMultiple", "index": -1, "value": multiple},
        {"type": "GlobalSplitUCheckMinK", "value": [32, split]},
    ]
    return {
        "name": f"Cijk_Ailk_Bljk_HHS_BH_Bias_MT{tile[0]}x{tile[1]}x32_GRVWA{width}_GSU{split}",
        "index": index,
        "libraryLogicIndex": index % 100,
        "problemType": {f"{x}Type": "Half" for x in "abcd"} | {"computeType": "Float"},
        "problemPredicate": {"type": "And", "value": terms},
        "taskPredicate": {"type": "WorkspaceCheck"},
        "sizeMapping": {"macroTile": [*tile, 1], "depthU": 32, "globalSplitU": split}
        | {"workspaceSizePerElemC": 4, "streamK": 0, **mapping},
    }


SOLUTIONS = {
    EXACT: [solution(1, (96, 96)), solution(2, (48, 48))],
    GRID: [
        solution(100, (16, 16)),
        solution(101, (64, 64)),
        solution(102, (128, 128), width=8),
        solution(103, (256, 128), width=8, multiple=8),
        solution(104, (32, 32), split=4),
        solution(105, (64, 32), split=16),
        solution(106, (16, 16), split=16),
        solution(107, (64, 64), multiple=64),  # a namesake of 101
        solution(108, (128, 128), split=4, width=8),
    ],
    OTHER: [solution(200, (32, 32))],
}
ALL = {x["index"]: x for name in (EXACT, GRID) for x in SOLUTIONS[name]}
IN_EXACT = (512, 512, 1, 512)


def row(predicate, library):
    return {
        "predicate": {"type": predicate} if isinstance(predicate, str) else predicate,
        "library": library,
    }


def rows(*items, kind="Problem"):
    return {"type": kind, "rows": list(items)}


def table(kind, entries):
    entries = [{"key": list(size), "index": index} for size, index in entries]
    return {"type": "Matching", "distance": kind, "properties": PROPERTIES, "table": entries}


def shards():
    grid = [((64, 64, 1, 64), 100), ((4096, 4096, 1, 64), 101), ((4096, 4096, 1, 8192), 104)]
    trees = {
        EXACT: rows(row("EqualityMatching", table("Equality", [(IN_EXACT, 2)]))),
        GRID: rows(row("TruePred", table("GridBased", grid))),
        OTHER: rows(row("PredictionMatching", {"type": "Prediction", "table": [200]})),
    }
    return {name: {"solutions": SOLUTIONS[name], "library": trees[name]} for name in trees}


def top():
    def typed(*names):
        predicate = {"type": "And", "value": TYPES}
        return rows(*(row(predicate, {"type": "Placeholder", "value": x}) for x in names))

    operations = {
        "Contraction_l_Ailk_Bljk_Cijk_Dijk": typed(EXACT, GRID),
        "Contraction_l_Alik_Bljk_Cijk_Dijk": typed(OTHER),
    }
    gpu = {"type": "AMDGPU", "value": {"type": "Processor", "value": "gfx942"}}
    tree = rows(row(gpu, {"type": "ProblemMap", "map": operations}), kind="Hardware")
    return {"solutions": [], "library": tree}


def as_blob(shard):
    blob, places = b"", []
    for item in shard["solutions"]:
        packed = msgpack.packb(item)
        places += [item["index"], len(blob), len(packed)]
        blob += packed
    return {
        "format_version": 2,
        "solutions_blob": blob,
        "solutions_index": places,
        "library": shard["library"],
    }


def install(root, *, newer=False, change=None):
    """The newer layout has a folder for each GPU, compressed files and a blob of solutions."""
    documents = msgpack.unpackb(msgpack.packb({**shards(), "top": top()}))
    if change:
        change(documents)
    folder = root / "gfx942" if newer else root
    folder.mkdir(parents=True)
    for name, document in documents.items():
        stem = "TensileLibrary_lazy_gfx942" if name == "top" else name
        if newer:
            packed = msgpack.packb(document if name == "top" else as_blob(document))
            (folder / f"{stem}.dat.zlib").write_bytes(zlib.compress(packed))
        else:
            (folder / f"{stem}.dat").write_bytes(msgpack.packb(document))
        (folder / f"{stem}.co").write_bytes(b"code")
    return root


def workspace(item, size):
    m, n, batch, _ = size
    mapping = item["sizeMapping"]
    (a, b, _), split = mapping["macroTile"], mapping["globalSplitU"]
    return (split > 1) * math.ceil(m / a) * a * math.ceil(n / b) * b * batch * split * 4


def holds(predicate, size, bias=False):
    m, n, batch, k = size
    kind, value = predicate["type"], predicate.get("value")
    match kind:
        case "And":
            return all(holds(x, size, bias) for x in value)
        case "Not":
            return not holds(value, size, bias)
        case "SizeInRange":
            return value.get("min", 0) <= size[predicate["index"]] < value.get("max", math.inf)
        case "UseBias":
            return bool(value) or not bias
        case "WorkgroupNumberCheck":
            return math.ceil(m / value[0]) * math.ceil(n / value[1]) * value[2] * batch <= 2**24
        case "LeadingFree0SizesGreaterOrEqual":
            return m >= value
        case "LeadingFree1SizesGreaterOrEqual":
            return n >= value
        case "Free0SizeMultiple" | "Free1SizeMultiple" | "BoundSizeMultiple":
            return {"Free0": m, "Free1": n, "Bound": k}[kind[:5]] % value == 0
        case "GlobalSplitUCheckMinK":
            return value[1] <= 1 or k >= value[0] * value[1]
    return True  # the rest are about the call's types, or are address limits


def seconds(item, size):
    """Simulated: tiles run in waves."""
    m, n, batch, k = size
    (a, b, _), split = item["sizeMapping"]["macroTile"], item["sizeMapping"]["globalSplitU"]
    waves = math.ceil(math.ceil(m / a) * math.ceil(n / b) * batch * split / 304)
    per_tile = math.ceil(k / split / 32) * 32 * (a * b + 30 * (a + b)) / 1e12
    return (waves * per_tile + 2e-6 * (1 + (split > 1))) * (1 - item["index"] % 10 / 500)


def timings(sizes, solutions=ALL, problem=PROBLEM):
    def speed(item, size):
        runs = holds(item["problemPredicate"], size) and workspace(item, size) <= 128 * MIB
        return 2e-9 * math.prod(size) / seconds(item, size) if runs else -1

    kernels = [ms.Kernel(f"{x['name']}#{i}", index=i) for i, x in solutions.items()]
    table = [[speed(x, size) for x in solutions.values()] for size in sizes]
    return ms.Benchmarks(sizes, table, kernels, problem=problem, simulated=True)


def bench_log(path, benchmarks, revision="1a2b3c4d5e", bias=0):
    """As hipblaslt-bench would print simulated timings, with --algo_method all."""
    header = "transA,transB,batch_count,m,n,k,a_type,b_type,c_type,d_type,compute_type,"
    header += "activation_type,bias_vector,hipblaslt-Gflops,us"
    lines = [f"hipBLASLt git version: {revision}", "Device ID 0 : AMD Instinct MI300X gfx942"]
    for (m, n, batch, k), row in zip(benchmarks.sizes.tolist(), benchmarks.speed, strict=True):
        timed = [
            (x, speed) for x, speed in zip(benchmarks.solutions, row, strict=True) if speed > 0
        ]
        lines.append(f"Is supported {len(timed)} / Total solutions: {len(row)}")
        for number, (kernel, speed) in enumerate(timed):
            us = 2e-3 * m * n * batch * k / speed
            lines += [
                f"[{number}]:{header}",
                f"    N,N,{batch},{m},{n},{k},{'f16_r,' * 4}f32_r,none,{bias},{speed},{us}",
                f"    --Solution index: {kernel.index}",
                f"    --Solution name:  {kernel.plain_name}",
            ]
    path.write_text("\n".join(lines) + "\n")
    return path


def call(size, more="", transposes="NN"):
    """A line of hipBLASLt's log of calls."""
    m, n, batch, k = size
    types = " ".join(f"--{x}_type f16_r" for x in "abcd")
    return (
        f"hipblaslt-bench -m {m} -n {n} -k {k} --batch_count {batch} --transA {transposes[0]} "
        f"--transB {transposes[1]} {types} --compute_type f32_r {more}\n"
    )


def best(size, limit=32 * MIB):
    usable = [
        x
        for x in ALL.values()
        if holds(x["problemPredicate"], size) and workspace(x, size) <= limit
    ]
    return min(usable, key=lambda x: seconds(x, size))["index"]


def measured_sizes(count=150, seed=0):
    drawn = np.ceil(2 ** np.random.default_rng(seed).uniform(2, 9, (count, 3))).astype(int) * 8
    return sorted({(m, n, 1, k) for m, n, k in drawn.tolist()} | {IN_EXACT})


def read(path):
    if not path.exists():
        return _parsed(zlib.decompress(path.with_suffix(".dat.zlib").read_bytes()))
    return _parsed(path.read_bytes())


@cache
def _parsed(content):
    document = msgpack.unpackb(content)
    if "solutions_blob" in document:
        blob, places = document["solutions_blob"], np.reshape(document["solutions_index"], (-1, 3))
        document["solutions"] = [msgpack.unpackb(blob[x : x + y]) for _, x, y in places]
    return document


def added_rows_answer(shard, size, count, limit, bias=False, prediction=False):
    """The first `count` solutions of the exact tables and networks, which the runtime launches.

    With `prediction`, as under TENSILE_PREDICTION_LIB, rows of two kinds are skipped.
    """
    by_index, found = {x["index"]: x for x in shard["solutions"]}, []
    for item in shard["library"]["rows"]:
        node, wanted = item["library"], count - len(found)
        if wanted <= 0 or not holds(item["predicate"], size, bias):
            continue
        if prediction and item["predicate"]["type"] in ("EqualityMatching", "RangeMatching"):
            continue
        if node["type"] == "MLPClassification":
            logits = reference.logits(node["mlp"], size)
            own = [by_index[index] for index in node["table"]]
            assert sorted(x["libraryLogicIndex"] for x in own) == list(range(len(logits)))
            own.sort(key=lambda x: -logits[x["libraryLogicIndex"]])
            passing = [x for x in own if holds(x["problemPredicate"], size, bias)]
            assert len(passing) >= min(wanted, len(own)), "the runtime reads out of bounds"
            found += passing[:wanted]
        elif node.get("distance") == "Equality":
            own = [by_index[x["index"]] for x in node["table"] if tuple(x["key"]) == tuple(size)]
            own = [x for x in own if workspace(x, size) <= limit]  # A table checks the workspace.
            found += [x for x in own if holds(x["problemPredicate"], size, bias)]
    assert all(workspace(x, size) <= limit for x in found), "a kernel needs more workspace"
    return [x["index"] for x in found]
