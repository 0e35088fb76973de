"""PyTorch profiler traces."""

import csv
import gzip
import json
import tracemalloc
from collections import Counter

import pytest

import mlp_select as ms
from mlp_select import limits

BF16, FP8 = "c10::BFloat16", "c10::Float8_e4m3fnuz"
SCALAR, NOTHING = ([], [], "Scalar"), ([], [], "")
X, WEIGHT = ([8, 32], [32, 1], BF16), ([32, 48], [1, 32], BF16)


def event(name, *inputs, values=(), ts=0, dur=1, strides=True):
    dims, steps, types = map(list, zip(*inputs, strict=True))
    args = {"Input Dims": dims, "Input type": types, "Concrete Inputs": list(values)}
    args |= {"Input Strides": steps} if strides else {}
    return {"ph": "X", "cat": "cpu_op", "name": f"aten::{name}", "ts": ts, "dur": dur, "args": args}


@pytest.fixture
def read(tmp_path):
    def run(*events):
        (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}, indent=1))
        return ms.read_workload(tmp_path / "trace.json")

    return run


def rows(workload):
    labels = (x.type_label for x in workload.problems)
    return [(x, *size) for x, size in zip(labels, workload.sizes.tolist(), strict=True)]


def test_the_real_trace_has_what_the_dispatcher_saw(shared):
    workload = ms.read_workload(shared / "data/pytorch-trace/trace.json.gz")
    found = Counter()
    for size, calls in zip(workload.sizes.tolist(), workload.calls, strict=True):
        found[tuple(size)] += calls
    with (shared / "data/pytorch-trace/trace-sizes.csv").open() as file:
        expected = [tuple(map(int, row)) for row in list(csv.reader(file))[1:]]
    assert found == {row[:4]: row[4] for row in expected}


def test_a_linear_layer_forward_and_backward(read):
    workload = read(
        event("linear", X, ([48, 32], [32, 1], BF16)),
        event("matmul", X, WEIGHT),
        event("addmm", ([48], [1], BF16), X, WEIGHT, SCALAR, SCALAR),
        event("mm", ([8, 48], [48, 1], BF16), ([48, 32], [32, 1], BF16)),
        event("mm", ([48, 8], [1, 48], BF16), X),
        event("addmm", ([8, 48], [48, 1], BF16), X, WEIGHT, SCALAR, SCALAR),
        {**event("mm", X, WEIGHT), "cat": "gpu_user_annotation"},
    )
    assert rows(workload) == [
        ("TN bf16 bias", 48, 8, 1, 32),
        ("NN bf16 plain", 32, 8, 1, 48),
        ("NT bf16 plain", 32, 48, 1, 8),
        ("TN bf16 plain", 48, 8, 1, 32),
    ]
    assert (workload.calls.tolist(), workload.arguments[3]["beta"]) == ([1] * 4, "1")


def test_slices_and_batches_keep_their_strides(read):
    query, keys = ([4, 8, 16], [16, 192, 1], BF16), ([4, 16, 24], [0, 1, 16], BF16)
    workload = read(event("baddbmm", ([4, 8, 24], [192, 24, 1], BF16), query, keys))
    assert rows(workload) == [("TN bf16 plain", 24, 8, 4, 16)]
    layout = [workload.arguments[0][x] for x in ("lda", "stride_a", "ldb", "stride_b", "ldc")]
    assert layout == ["16", "0", "192", "16", "24"]


def test_scaled_multiplications(read):
    operands = (([8, 32], [32, 1], FP8), ([32, 48], [1, 32], FP8))
    one, rest = ([], [], "float"), (NOTHING, SCALAR, SCALAR)
    by_row = (([8, 1], [1, 1], "float"), ([1, 48], [48, 1], "float"))
    workload = read(
        event("_scaled_mm", *operands, one, one, NOTHING, *rest, values=[""] * 6 + ["5"]),
        event("_scaled_mm", *operands, *by_row, ([48], [1], BF16), *rest),
    )
    labels = [x.type_label for x in workload.problems]
    assert labels == ["TN fp8>fp16 scaled", "TN fp8>bf16 bias+scaled-vector"]


def test_the_second_form_of_a_scaled_multiplication(read):
    operands = (([8, 32], [32, 1], FP8), ([32, 48], [1, 32], FP8))
    recipe = (([], [], "ScalarList"),) * 2
    scales = ([[8, 1]], [[1, 1]], "TensorList"), *recipe, ([[1, 48]], [[48, 1]], "TensorList")
    values = [""] * 9 + ["15"]
    call = event("_scaled_mm_v2", *operands, *scales, *recipe, NOTHING, SCALAR, values=values)
    assert rows(read(call)) == [("TN fp8>bf16 scaled-vector", 48, 8, 1, 32)]


def test_replayed_graphs_are_named_and_no_weight_is_advised(read, tmp_path, cli):
    replays = [{"ph": "X", "cat": "cuda_runtime", "name": "hipGraphLaunch"}] * 3
    with pytest.raises(ms.InputError, match="3 replays of captured graphs"):
        read(*replays)
    read(*replays, event("mm", X, WEIGHT))
    result = cli("workload", tmp_path / "trace.json", "--json")
    assert "--enforce-eager" in str(result.json["notes"]) and "--decode-weight" not in result.err


def test_under_autocast_only_the_inner_operator_runs(read):
    wide = [(*x[:2], "float") for x in (X, WEIGHT)]
    workload = read(event("mm", *wide, ts=0, dur=9), event("mm", X, WEIGHT, ts=4, dur=2))
    assert rows(workload) == [("TN bf16 plain", 48, 8, 1, 32)]


def test_without_strides_only_a_linear_layer_has_known_transposes(read):
    inner, later = (event("mm", X, WEIGHT, ts=ts, strides=False) for ts in (2, 20))
    workload = read(event("linear", X, dur=9), inner, later)
    assert [x.transposes for x in workload.problems] == ["TN", ""]
    assert [(x.kind, x.number) for x in workload.notes] == [("no_strides", 1)]


@pytest.mark.parametrize("events", [[{**event("mm", X), "args": {"External id": 3}}], []])
def test_a_trace_without_shapes_says_how_to_record_them(read, events):
    with pytest.raises(ms.InputError, match="record_shapes=True"):
        read(*events)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"traceEvents": [event("mm", X, WEIGHT)] * 2})[:-40], "cut short"),
        ('{"traceEvents": ' + "[" * 50_000, "levels of nesting"),
        ('{"steps": 3}', "neither a model's config"),
    ],
    ids=["cut", "deep", "foreign"],
)
def test_broken_traces(tmp_path, text, message):
    (tmp_path / "trace.json").write_text(text)
    with pytest.raises(ms.InputError, match=message):
        ms.read_workload(tmp_path / "trace.json")


def test_a_large_gzipped_trace_is_streamed(tmp_path, monkeypatch):
    other = {"ph": "X", "cat": "kernel", "name": "x" * 10_000}
    text = json.dumps([event("mm", X, WEIGHT), *[other] * 9] * 300)
    (tmp_path / "rank0.pt.trace.json.gz").write_bytes(gzip.compress(text.encode(), 1))
    monkeypatch.setattr(limits, "DOCUMENT_BYTES", 1000)
    assert ms.read_workload(tmp_path).calls.tolist() == [300]
    tracemalloc.start()
    ms.read_workload(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(text) / 5
    monkeypatch.setattr(limits, "TRACE_BYTES", len(text) - 1)
    with pytest.raises(ms.InputError, match="bytes in a trace"):
        ms.read_workload(tmp_path)
