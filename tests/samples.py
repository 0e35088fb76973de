"""Hand-made input in every format that we read."""

import numpy as np
import yaml

import mlp_select as ms
from mlp_select import Kernel
from mlp_select.model.flax_module import random_network
from mlp_select.model.network import Box, Layer, Ranges
from mlp_select.model.selector import Provenance
from mlp_select.rocm.mlp_classification import encode_node

FAMILY = "Cijk_Ailk_Bljk_HHS_BH"
TINY = ms.Config(steps=200, samples=2000, trees=9, max_macs=15_000)
TINY_YAML = "steps: 100\nsamples: 500\ntrees: 6\nmax_macs: 3000\n"
LAYOUT_B = ["LDD", "LDC", "LDA", "LDB", "TotalFlops"]


def problem_type(**changes):
    return {
        "OperationType": "GEMM",
        "DataType": 4,
        "DestDataType": 4,
        "ComputeDataType": 0,
        "TransposeA": 0,
        "TransposeB": 0,
        "TLUA": True,
        "TLUB": False,
        "UseScaleAB": "",
        **changes,
    }


def solution(tile=64, split=1, width=1, **changes):
    return {
        "BufferLoad": True,
        "BufferStore": True,
        "CustomKernelName": "",
        "DepthU": 32,
        "GlobalReadVectorWidthA": width,
        "GlobalReadVectorWidthB": 8,
        "GlobalSplitU": split,
        "GlobalSplitUAlgorithm": "MultipleBuffer",
        "ISA": [9, 4, 2],
        "MacroTile0": tile,
        "MacroTile1": tile,
        "ProblemType": problem_type(),
        "SolutionIndex": 17,
        "SolutionNameMin": f"{FAMILY}_MT{tile}x{tile}x32_GRVWA{width}_GSU{split}",
        **changes,
    }


# The two general ones are neither first nor the most often best.
SOLUTIONS = [
    solution(128, width=8),
    solution(32, split=8),
    solution(64),
    solution(16),
    solution(256, width=8),
]
NAMES = [x["SolutionNameMin"] for x in SOLUTIONS]


def write_yaml(path, document):
    path.write_text(yaml.safe_dump(document, default_flow_style=None))
    return path


def solutions_file(path, solutions):
    return write_yaml(
        path, [{"MinimumRequiredVersion": "4.33.0"}, {"ProblemSizes": None}, *solutions]
    )


def wide_text(names, rows, metadata=LAYOUT_B, first="GFlops"):
    """`rows` are (size, cells). Metadata cells are large, so one that is read as a kernel wins."""
    indices = [f"Size{index}" for index in "IJKLM"[: len(rows[0][0]) if rows else 4]]
    lines = [[first, *indices, *metadata, *names]]
    for number, (size, cells) in enumerate(rows):
        lines.append(
            [number, *size, *(names[0] if x == "WinnerName" else 9e9 for x in metadata), *cells]
        )
    return "".join(", ".join(map(str, line)) + "\n" for line in lines)


def wide_csv(path, names, rows, **options):
    path.write_text(wide_text(names, rows, **options))
    return path


def benchmarks_csv(path, benchmarks):
    return wide_csv(
        path,
        benchmarks.kernels,
        list(zip(benchmarks.sizes.tolist(), benchmarks.speed.tolist(), strict=True)),
    )


def tuning_rows(count=120, seed=0):
    """Each of `SOLUTIONS` has its region, and is -1 where its predicate fails."""
    rows = []
    for m, n, k in (
        np.ceil(2 ** np.random.default_rng(seed).uniform(1, 12, (count, 3))).astype(int).tolist()
    ):
        large = m * n > 20_000
        cells = [
            900 if large else 400,
            1000 if k > 512 else 300,
            700,
            800 if m < 32 else 500,
            850 if large else 200,
        ]
        runs = [m >= 8, k >= 256, True, True, m >= 8]
        rows.append(((m, n, 1, k), [x if ok else -1 for x, ok in zip(cells, runs, strict=True)]))
    return rows


def tuning_folder(folder):
    """Two runs whose kernels are in different orders, and an empty file."""
    rows = tuning_rows()
    for name, part, order in (("a", rows[:70], 1), ("b", rows[70:], -1)):
        (folder / name).mkdir(parents=True)
        wide_csv(folder / name / "run.csv", NAMES[::order], [(x, y[::order]) for x, y in part])
        solutions_file(folder / name / "run.yaml", SOLUTIONS[::order])
    (folder / "empty.csv").touch()
    return folder


def list_logic(solutions, rows, kind="GridBased"):
    bare = [{key: value for key, value in x.items() if key != "ProblemType"} for x in solutions]
    table = [[list(size), [winner, 0.0]] for size, winner in rows]
    head = [{"MinimumRequiredVersion": "4.33.0"}, "aquavanjaram", "gfx942", ["Device 0049"]]
    return [*head, problem_type(), bare, [2, 3, 0, 1], table, None, None, "DeviceEfficiency", kind]


def random_selector(kernels=4, blocks=((8, 6),), seed=0):
    network = random_network(12, blocks, kernels, seed=seed)
    network = network._replace(
        scale=np.array([3000, 3000, 3000, 8, 5, 80, 80, 80, 8, 900, 150, 1], np.float32)
    )
    return ms.Selector(network, tuple(Kernel(f"kernel {i}") for i in range(kernels)))


def with_ranges(selector, seed=0):
    """With random biases for two boxes past the clamp."""
    rng, top = np.random.default_rng(seed), 2**31 - 1
    boxes = (Box(low=(20_000, 1, 1, 1)), Box((1, 1, 1, 16_385), (19_999, top, top, top)))
    shifts = (rng.normal(0, 2, (2, x)).astype(np.float32) for x in selector.network.widths[-1])
    return selector.replace(ranges=Ranges(*shifts, boxes, len(selector.network.blocks) - 1))


def constant_node(logits, table):
    """A node that gives these logits for every size."""
    node = encode_node(random_selector(len(logits), blocks=()))
    node["mlp"]["dense"] = {
        "weight": [0.0] * (12 * len(logits)),
        "bias": [float(x) for x in logits],
    }
    return {**node, "table": list(table)}


def runtime_document(node, names, logit_of=None, passes=None):
    solutions = [
        {
            "index": index,
            "libraryLogicIndex": i if logit_of is None else logit_of[i],
            "name": names[i],
            "problemPredicate": {
                "type": "TruePred" if passes is None or passes[i] else "FalsePred"
            },
        }
        for i, index in enumerate(node["table"])
    ]
    row = {"predicate": {"type": "TruePred"}, "library": node}
    return {"version": "4", "solutions": solutions, "library": {"type": "Problem", "rows": [row]}}


def random_sizes(count, seed=0):
    return np.ceil(2 ** np.random.default_rng(seed).uniform(0, [15, 15, 6, 15], (count, 4))).astype(
        np.int64
    )


def cells_of(benchmarks):
    """{(size, kernel): speed} for every cell that is not NaN."""
    return {
        (tuple(size), name): value
        for size, row in zip(benchmarks.sizes.tolist(), benchmarks.speed.tolist(), strict=True)
        for name, value in zip(benchmarks.kernels, row, strict=True)
        if not np.isnan(value)
    }


def notes_of(value):
    counts = {}
    for note in value.notes:
        counts[note.kind] = counts.get(note.kind, 0) + note.number
    return counts


def untrained(benchmarks, *_, **__):
    """Stand in for `fit` where only the timings matter."""
    kernels, features = benchmarks.solutions, benchmarks.space.feature_count
    dense = Layer(np.zeros((features, len(kernels)), "f"), np.zeros(len(kernels), "f"))
    network = ms.Network(np.zeros(features, "f"), np.ones(features, "f"), (), dense)
    provenance = Provenance(packed_sizes=benchmarks.sizes.tobytes())
    return ms.Selector(network, kernels, provenance=provenance, space=benchmarks.space)
