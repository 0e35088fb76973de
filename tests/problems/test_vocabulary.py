import pytest
from samples import solution

import mlp_select as ms
from mlp_select.problems.kernel import Source, match
from mlp_select.rocm.solutions import kernel_of


@pytest.mark.parametrize(
    ("name", "known"),
    [
        ("Cijk_Alik_Bljk_BBS_MT256x128x64_MI16x16x1_GSU0_GSUAMB_SK3", (256, 128, 64, None, 3)),
        ("simulated_MT64x32x16_GSU12", (64, 32, 16, 12)),
        (
            "triton_BLOCK-M-128_BLOCK-K-32_BLOCK-N-64_numstages-2_numwarps-8",
            (128, 64, 32, None, None, 8, 2),
        ),
        ("BLOCK_SIZE_M: 48, BLOCK_SIZE_N: 96, GROUP_SIZE_M: 8, SPLIT_K: 4", (48, 96, None, 4)),
        ("cutlass_tensorop_s1688gemm_f16_256x128_32x2_nt", (256, 128, 32)),
        ("bm16_bn32_bk8", (16, 32, 8)),
        ("Gemm_Hipblaslt_4321", ()),
        ("x_MT0x0x0", ()),
    ],
)
def test_the_shape_in_a_name(name, known):
    assert ms.Kernel(name).shape == ms.KernelShape(*known)


def test_parameters_overrule_the_name():
    kernel = kernel_of(solution(64, split=4, SolutionNameMin="x_MT8x8x8"), Source())
    assert kernel.shape[:4] == (64, 64, 32, 4)


def test_namesakes_are_told_apart_by_index_but_an_index_alone_is_no_match():
    among = [ms.Kernel("a#4", index=4), ms.Kernel("a#5", index=5), ms.Kernel("b", index=6)]
    wanted = [ms.Kernel("a", index=5), ms.Kernel("c", index=6), ms.Kernel("b", index=9)]
    assert match(wanted, among).tolist() == [1, -1, 2]


def test_keys_are_safe_and_tell_problems_apart():
    problems = [ms.Problem(types=x) for x in ("a*b", "a>b", "../..", "x" * 999, "")]
    keys = {problem.key for problem in problems}
    assert len(keys) == len(problems)
    assert all(len(key) < 100 and key.replace("-", "_").isidentifier() for key in keys)
