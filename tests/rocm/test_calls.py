"""A call's arguments, its trace line, the bench's banner and its YAML entry."""

import pytest

import mlp_select as ms
from mlp_select import Problem
from mlp_select.rocm.bench_output import banner_device
from mlp_select.rocm.call import bench_entry, call_problem, labelled_problem, logged_index

PREFIX = "[2026-03-01 09:00:00][HIPBLASLT][41]"
COMMAND = "hipblaslt-bench -m 48 -n 8 -k 32 --transA T --transB N -r bf16_r\n"


def trace_line(kind="R_16BF", trans="T", epilogue="DEFAULT", batch="", lda=40):
    a = f"rows=32 cols=48 ld={lda}" if trans == "T" else "rows=48 cols=32 ld=48"
    out = f"[type=R_16BF rows=48 cols=8 ld=48{batch}]"
    return (
        f"{PREFIX}[Trace][rocblaslt_matmul] A=0x7f00 Adesc=[type={kind} {a}{batch}] B=0x7f10 "
        f"Bdesc=[type={kind} rows=32 cols=8 ld=32{batch}] C=0x72 Cdesc={out} D=0x72 Ddesc={out} "
        f"computeDesc=[computeType=COMPUTE_32F scaleType=R_32F transA=OP_{trans} transB=OP_N "
        f"epilogue=EPILOGUE_{epilogue} biasPointer=0x0] workSpace=0 alpha=1 beta=0 stream=0\n"
    )


@pytest.fixture
def read(tmp_path):
    def run(*lines):
        (tmp_path / "calls.log").write_text("".join(lines))
        return ms.read_workload(tmp_path / "calls.log")

    return run


def test_trace_lines_are_calls(read, cli, tmp_path):
    api = f"{PREFIX}[Api][rocblaslt_matmul] A=0x7f00 Adesc=0x55 B=0x7f10 Bdesc=0x56\n"
    workload = read(
        *(api, trace_line()) * 2,
        trace_line(trans="N", epilogue="GELU_BIAS"),
        trace_line(batch=" batch_count=6 batch_stride=1920"),
    )
    assert workload.sizes.tolist() == [[48, 8, 1, 32], [48, 8, 1, 32], [48, 8, 6, 32]]
    assert workload.calls.tolist() == [2, 1, 1]
    assert [x.type_label for x in workload.problems[:2]] == ["TN bf16 plain", "NN bf16 bias+gelu"]
    assert (workload.arguments[0]["lda"], workload.arguments[2]["stride_a"]) == ("40", "1920")
    summary = cli("inspect", tmp_path / "calls.log", "--json").json
    assert (summary["kind"], summary["sizes"], summary["calls"]) == ("workload", 3, 4)


def test_a_call_that_two_masks_logged_counts_once(read):
    assert read(trace_line(), COMMAND, trace_line(), COMMAND).calls.tolist() == [2]


@pytest.mark.parametrize(
    "line",
    [
        trace_line(kind="R_8F_E4M3_FNUZ"),
        trace_line(epilogue="DGELU_BGRAD"),
        trace_line()[:150] + "\n",
        f"{PREFIX}[Api][rocblaslt_matmul] A=0x7f00 Adesc=0x55\n",
    ],
    ids=["scales unknown", "gradient", "cut short", "no sizes"],
)
def test_a_log_that_tells_too_little_names_the_mask_to_use(read, line):
    with pytest.raises(ms.InputError, match="HIPBLASLT_LOG_MASK=32"):
        read(line)


def test_the_logs_own_solution_is_kept(read):
    chosen = COMMAND.strip() + " --algo_method index --solution_index {}\n"
    workload = read(chosen.format(7), *[chosen.format(4321)] * 2, COMMAND.replace("48", "64"))
    assert list(map(logged_index, workload.arguments)) == [4321, None]
    assert logged_index({"solution_index": "-1"}) is None


@pytest.mark.parametrize(
    "label",
    [
        "TN bf16 plain",
        "NT fp16*fp8>fp16 bias+relu",
        "TN fp8>bf16 scaled+scaled-vector+scales=2/1",
        "NN fp32 xf32",
        "NN fp32 f32_bf16",
        "TN fp16>fp32 c-type=fp16",
    ],
)
def test_a_problem_type_alone_gives_a_call_of_that_type(label):
    problem = labelled_problem(label)
    entry = bench_entry(problem, {}, layout=False)
    arguments = {name.lower(): str(value).replace("_fast", "") for name, value in entry.items()}
    assert problem.type_label == call_problem(arguments).type_label == label


def test_a_shared_matrix_keeps_its_stride_of_zero():
    logged = {"transa": "T", "d_type": "f16_r", "lda": "64", "ldb": "0", "stride_a": "0"}
    entry = bench_entry(Problem("TN", "fp16"), logged, layout=True)
    assert (entry["lda"], entry["stride_a"], "ldb" in entry) == (64, 0, False)
    assert "lda" not in bench_entry(Problem("TN", "fp16"), logged, layout=False)


def test_the_banner_names_the_target_device_and_its_chip():
    device = banner_device(
        [
            "hipBLASLt git version: 1a2b3c",
            "Query device success: there are 2 devices. (Target device ID is 1)",
            "Device ID 1 : AMD Instinct MI355X VF gfx950:sramecc+:xnack- (PCI Chip ID: 0x75a3)",
            "Device ID 0 : AMD Radeon Graphics gfx1036",
        ]
    )
    assert device == ms.Device("gfx950", "MI355X", names=("Device 75a3",), revision="1a2b3c")
    assert banner_device(["Device ID 0 : X gfx1250-strict"]).architecture == "gfx1250-strict"
