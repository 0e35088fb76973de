"""What Inductor and Triton print while they autotune."""

import re

import pytest
from data.formats.test_other_tools import triton_file
from samples import cells_of, notes_of

import mlp_select as ms

SMALL = "BLOCK_K=16, BLOCK_M=16, BLOCK_N=32, num_stages=2, num_warps=2"
LARGE = "BLOCK_K=64, BLOCK_M=128, BLOCK_N=64, num_stages=4, num_warps=8"
KERNELS = [f"triton_mm#{x.replace(' ', '')}" for x in (SMALL, LARGE)]
MM = f"""\
compiling...
AUTOTUNE mm(10x1000, 1000x100)
strides: [1000, 1], [100, 1]
dtypes: torch.float16, torch.float16
  triton_mm_1 0.0010 ms 100.0% ACC_TYPE='tl.float32', ALLOW_TF32=True, EVEN_K=False, {SMALL}
  mm 0.0020 ms 50.0% 
  triton_mm_7 inf ms 0.0% ACC_TYPE='tl.float32', ALLOW_TF32=True, EVEN_K=False, {LARGE}
SingleProcess AUTOTUNE benchmarking takes 0.2 seconds and 1.5 seconds precompiling for 3 choices
step_1 0.5000 ms 12.5% of an epoch
AUTOTUNE mm(2000x1024, 1024x100)
strides: [1024, 1], [100, 1]
dtypes: torch.float16, torch.float16
  triton_mm_27 0.1024 ms 100.0% ACC_TYPE='tl.float32', ALLOW_TF32=False, EVEN_K=True, {LARGE}
  triton_mm_21 0.4096 ms 25.0% ACC_TYPE='tl.float32', ALLOW_TF32=False, EVEN_K=True, {SMALL}
"""  # noqa: W291 (Inductor prints that space)
A, B = (10, 100, 1, 1000), (2000, 100, 1, 1024)
MM_CELLS = {
    (A, KERNELS[0]): 2000,
    (A, "mm"): 1000,
    (A, KERNELS[1]): -1,
    (B, KERNELS[1]): 4000,
    (B, KERNELS[0]): 1000,
}
WINDOW = "GROUPS=1, KERNEL_H=3, KERNEL_W=3, PADDING_H=1, PADDING_W=0, STRIDE_H=2, STRIDE_W=2"
OTHERS = f"""\
AUTOTUNE addmm(10x100, 10x1000, 1000x100)
  bias_addmm 0.0010 ms 100.0%
  addmm 0.0020 ms 50.0%
AUTOTUNE bmm(4x10x1000, 4x1000x100)
dtypes: torch.float32, torch.float32
  bmm 0.0010 ms 100.0%
  triton_bmm_3 0.0020 ms 50.0% ALLOW_TF32=True, {SMALL}
AUTOTUNE convolution(8x3x224x112, 64x3x3x3)
  convolution 0.1000 ms 100.0%
  triton_convolution2d_4 0.2000 ms 50.0% {WINDOW}, {SMALL}
AUTOTUNE flex_attention(2x8x512x64, 2x4x1024x64, 2x4x1024x64, 2x8x512, , 1x1x1)
  triton_flex_attention_1 0.1000 ms 100.0% FLOAT32_PRECISION="'ieee'", SM_SCALE=0.125, {SMALL}
  triton_flex_attention_0 0.2000 ms 50.0% FLOAT32_PRECISION="'ieee'", SM_SCALE=0.125, {LARGE}
AUTOTUNE mm_plus_mm(1x2, 2x3, 1x4, 4x3)
  _mm_plus_mm 0.1000 ms 100.0%
  triton_mm_plus_mm_2 0.2000 ms 50.0% {SMALL}
"""


def read(tmp_path, text, **options):
    (tmp_path / "run.log").write_text(text)
    return ms.read_benchmarks(tmp_path / "run.log", **options)


def mixed(text):
    """Return the first block as one rank prints it, line by line among another rank's second."""
    lines = text.splitlines()
    pairs = zip(lines[1:8], [*lines[9:], "", ""], strict=True)
    return "".join(f"[rank0]:{first}\n[rank1]:{second}\n" for first, second in pairs)


@pytest.mark.parametrize(
    "change",
    [str, mixed, lambda x: "".join(f"\x1b[32m10:00:01\x1b[0m {y}\r\n" for y in x.splitlines())],
)
def test_inductors_kernels_are_their_settings_not_their_numbers(tmp_path, change):
    table = read(tmp_path, change(MM))
    assert (cells_of(table), table.notes) == (MM_CELLS, ())
    assert (table.problem.types, table.solutions[0].shape[:3]) == ("fp16", (16, 32, 16))


def test_a_line_that_may_be_cut_makes_no_kernel(tmp_path):
    assert cells_of(read(tmp_path, MM.rstrip())) == MM_CELLS
    table = read(tmp_path, MM[:-14])
    assert (len(table.kernels), notes_of(table)) == (3, {"cut_row": 1})


@pytest.mark.parametrize(
    ("problem_type", "problem"),
    [
        ("addmm bias", "10x100x1x1000"),
        ("bmm math=tf32", "10x100x4x1000"),
        (
            "convolution2d",
            "batch=8,channels=3,height=224,width=112,filters=64,filter_h=3,filter_w=3,groups=1,"
            "stride_h=2,stride_w=2,padding_h=1,padding_w=0",
        ),
        ("flex_attention", "batch=2,heads=8,kv_heads=4,seq_len=512,kv_len=1024,head_dim=64"),
        ("mm_plus_mm", "input0_0=1,input0_1=2,input1_0=2,input1_1=3,input2_0=1,input2_1=4,"),
    ],
)
def test_each_operator_is_a_problem_type_with_its_own_dimensions(tmp_path, problem_type, problem):
    table = read(tmp_path, MM + OTHERS, problem_type=problem_type)
    assert table.space.label(table.sizes[0]).startswith(problem)
    assert table.efficiency.tolist() == [[1, 0.5]]
    assert {name for x in table.solutions for name in x.settings} <= set(
        re.findall(r"(\w+)=", SMALL)
    )
    if not table.space.is_gemm:  # This is how `evaluate` reads for a selector.
        assert cells_of(read(tmp_path, MM + OTHERS, dims=table.space)) == cells_of(table)


def test_an_old_inductor_is_named(tmp_path):
    with pytest.raises(ms.InputError, match="line 2: this Inductor does not print the config"):
        read(tmp_path, "AUTOTUNE mm(8x8, 8x8)\n  triton_mm_3 0.0102s 100.0%\n")


def printed(function, key, block):
    return (
        f"Triton autotuning for function {function},\n"
        f"with key as {(*key, *['torch.float16'] * 3)},\n"
        f"finished after 1.50s,\nbest config selected: BLOCK_M: {block}, EVEN: True, num_warps: 4, "
        "maxnreg: None;\n"
    )


def test_tritons_printed_winners_are_the_kernels_of_its_cache(tmp_path):
    log = (
        printed("mm", (8, 16, 32), 32) + printed("scale", (8,), 1) + printed("mm", (9, 16, 32), 64)
    )
    table = read(tmp_path, MM + log + printed("mm", (1, 1, 1), 128)[:-30], triton_key="K,M,N")
    (tmp_path / "mm.autotune.json").write_text(triton_file([8, 16, 32], [1, 2]))
    cached = ms.read_benchmarks(tmp_path / "mm.autotune.json")
    assert (table.kind, table.solutions, table.problem) == (
        "winners",
        cached.solutions,
        cached.problem,
    )
    assert (table.sizes.tolist(), table.winners.tolist()) == (
        [[16, 32, 1, 8], [16, 32, 1, 9]],
        [0, 1],
    )
    assert notes_of(table) == {"cut_row": 1, "other_kernels": 1}


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"triton_key": "length,causal"}, "length=0,causal=True"),
        ({"dims": "length,causal,dtype"}, "length=0,causal=True,dtype=float16"),
        ({"triton_key": "length,_", "dims": "length"}, "length=0"),
    ],
)
def test_a_key_without_m_n_and_k_gives_named_dimensions(tmp_path, options, problem):
    (tmp_path / "scan.autotune.json").write_text(triton_file([0, True], [1, 2]))
    cached = ms.read_benchmarks(tmp_path, **options)
    winners = read(tmp_path, printed("scan", (0, True), 32), **options)
    assert [x.space.label(x.sizes[0]) for x in (cached, winners)] == [problem] * 2
    assert cached.speed.tolist() == [[1000, 500]]


def test_an_old_triton_is_told_how_to_save_its_timings(tmp_path):
    line = "Triton autotuning for function mm finished after 1s; best config selected: B: 1;\n"
    with pytest.raises(ms.InputError, match=r"does not print the key.*cache_results=True"):
        read(tmp_path, line)
