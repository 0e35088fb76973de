"""Call logs, profiles and TunableOp files, as programs and people write them."""

import pytest
from samples import notes_of

import mlp_select as ms
from mlp_select.data.formats.tunableop import read_tunableop

CALL = "hipblaslt-bench -m {} -n 2 -k 3 --transA T --transB N -r f16_r"
ENTRY = "- {{ function: matmul, M: {}, N: 2, K: 3, transA: T, transB: N, d_type: f16_r, {} }}"
ONE, TWO = CALL.format(1), CALL.format(2)
SCALED = "ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e5m2fnuz_Half_TN"


@pytest.fixture
def path(tmp_path):
    def write(text, name="calls.log"):
        (tmp_path / name).write_text(text + "\n")
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "text",
    [
        f"{ONE}{ONE} {TWO}\n{ONE}",
        f"      3 {ONE}\n      1 {TWO}",
        f"count,command\n3,{ONE}\n1,{TWO}",
        f'command;calls\n"{ONE}";3\n"{TWO}";1',
        f"[rank3]: {ONE}\n" * 3 + f"# {ONE}\n12:00:01 {TWO} | tee out",
        "./hipblaslt-bench --sizem=1 --sizen 2 \\\n --sizek 3 --precision f16_r --transA T\n" * 3
        + TWO,
        ENTRY.format(1, "scaleD: : 0, call_count: 3") + "\n[rank1]: " + ENTRY.format(2, "x: 1"),
    ],
    ids=["one line", "uniq", "count first", "count last", "prefixes", "by hand", "profile"],
)
def test_the_same_calls_in_every_form(path, text):
    workload = ms.read_workload(path(text))
    assert (workload.sizes[:, 0].tolist(), workload.calls.tolist()) == ([1, 2], [3, 1])
    assert {x.type_label for x in workload.problems} == {"TN fp16 plain"}


def test_each_call_keeps_its_arguments(path):
    (arguments,) = ms.read_workload(path(f"{ONE} --lda 8 --bias_vector")).arguments
    assert (arguments["lda"], arguments["bias_vector"], arguments["a_type"]) == (
        "8",
        "true",
        "f16_r",
    )


@pytest.mark.parametrize(
    "text", ['"1,024",8,"16,384"', 'm,n,k\n"1,024",8,"16,384"', "m;n;k\n1.024;8;16.384"]
)
def test_thousands_in_a_cell(path, text):
    assert ms.read_workload(path(text)).sizes.tolist() == [[1024, 8, 1, 16384]]


@pytest.mark.parametrize(
    ("operator", "rest", "types", "epilogue"),
    [
        ("GemmTunableOp_tf32_TN", "", "fp32", "xf32"),
        ("GemmTunableOp_c10::complex<double>_TN", ",Default", "complex128", "plain"),
        (
            "GemmAndBiasTunableOp_Half_TN",
            ",BLAS_PARAMS: - { function: matmul, M: 9 }",
            "fp16",
            "bias",
        ),
        (SCALED, "_rw_0_bias_None", "fp8*bf8>fp16", "scaled"),
        (SCALED, "_rw_1_bias_Half,Gemm_Hipblaslt_7,0.1", "fp8*bf8>fp16", "bias+scaled-vector"),
    ],
)
def test_tunableop_signatures(path, operator, rest, types, epilogue):
    workload = ms.read_workload(path(f"{operator},tn_1_2_3_ld_3_3_1{rest}"))
    (problem,) = workload.problems
    assert (workload.sizes.tolist(), problem.types, problem.epilogue) == (
        [[1, 2, 1, 3]],
        types,
        epilogue,
    )


def test_tunableop_rows_with_no_time(path):
    text = "Validator,HIPBLASLT_VERSION,1201-beef\nGemmTunableOp_Half_TN,tn_1_2_3,Gemm_Hipblaslt_7"
    benchmarks = ms.read_benchmarks(path(text))
    assert (benchmarks.solutions[0].index, benchmarks.device.revision) == (7, "beef")
    found = read_tunableop(path(text))
    assert (found.validators, found.rows[0].signature) == (
        {"HIPBLASLT_VERSION": "1201-beef"},
        "tn_1_2_3",
    )


def test_calls_weight_the_kernels_that_serve_their_epilogue(path):
    rows = "m,n,k,types,epilogue,kernel,us\n1,2,3,fp16,{0},a,1\n2,2,3,fp16,{0},a,1"
    calls = path(f"{ONE} --bias_vector\n{TWO}")

    def weighted(epilogue, workload=calls):
        benchmarks = ms.read_benchmarks(path(rows.format(epilogue), "a.csv"), workload=workload)
        return benchmarks.calls.tolist(), notes_of(benchmarks)

    assert weighted("bias") == ([1, 1], {})
    assert weighted("plain") == ([0, 1], {"other_problem_calls": 1})
    assert weighted("plain", path(f"{ONE} --bias_vector")) == ([1, 0], {"other_epilogue_calls": 1})


@pytest.mark.parametrize("prefix", ["", "2026-01-02T03:04:05Z "])
def test_benchmark_output_gives_each_size_once_with_its_own_problem_type(path, prefix):
    lines = ["Is supported 2 / Total solutions: 2"]
    for position in range(2):
        lines += [f"[{position}]:transA,transB,m,n,k,a_type,d_type,us", "T,N,1,2,3,f16_r,f16_r,5"]
    workload = ms.read_workload(path("\n".join(prefix + line for line in lines)))
    assert (workload.sizes.tolist(), workload.calls.tolist()) == ([[1, 2, 1, 3]], [1])
    assert workload.problems[0].transposes == "TN"


def test_a_terminals_colours_are_no_part_of_a_call(path):
    assert ms.read_workload(path(f"\x1b[32m{ONE}\x1b[0m")).problems[0].types == "fp16"


def test_a_tunableop_row_in_another_letter_case_is_not_passed_over(path):
    row = "GemmTunableOp_Half_TN,tn_1_2_3_ld_3_3_1"
    with pytest.raises(ms.InputError, match="line 1: expected an operator"):
        ms.read_workload(path(f"{row.upper()}\n{row}"))
