import numpy as np
import pytest
from samples import problem_type, random_sizes, solution

import mlp_select as ms
from mlp_select.problems.kernel import Source
from mlp_select.problems.predicates import can_run, can_run_table, passes
from mlp_select.rocm.predicates import rule_from_runtime
from mlp_select.rocm.solutions import identity, kernel_of
from mlp_select.rocm.types import name_prefix, operands, problem_of_prefix

TRANSPOSED = problem_type(TLUA=False, TLUB=True)
SYNCHRONISED = {
    "split": 2,
    "GlobalSplitUAlgorithm": "MultipleBufferSingleKernel",
    "MIWaveTile": [2, 2],
    "NumThreads": 256,
    "WavefrontSize": 64,
    "NumElementsPerThread": 64,
    "NumElementsPerBatchStore": 16,
}


def rule(**changes):
    return kernel_of(solution(**changes), Source()).rule


@pytest.mark.parametrize(
    ("changes", "accepted", "rejected"),
    [
        ({"width": 8}, (8, 1, 1, 1), (7, 1, 1, 1)),
        ({"width": 8, "ProblemType": TRANSPOSED}, (1, 8, 1, 1), (8, 7, 1, 1)),
        ({"split": 4}, (1, 1, 1, 128), (1, 1, 1, 127)),
        ({"AssertFree0ElementMultiple": 4}, (8, 3, 1, 3), (6, 4, 1, 4)),
        ({"AssertFree1ElementMultiple": 4}, (3, 8, 1, 3), (4, 6, 1, 4)),
        ({"AssertSummationElementMultiple": 32}, (3, 3, 1, 64), (32, 32, 1, 48)),
        ({"BatchSizeEqual": 1}, (1, 1, 1, 1), (1, 1, 2, 1)),
        ({"ReuseAcrossPersistent": 1, "PrefetchGlobalRead": 1}, (64, 128, 1, 64), (64, 128, 1, 96)),
        ({**SYNCHRONISED, "NumElementsPerBatchStore": 0}, (1280, 1280, 1, 64), (1281, 1280, 1, 64)),
        ({"AssertSizeLessThan": {3: 100}}, (1, 1, 1, 99), (1, 1, 1, 100)),
        ({}, (64 * 256, 64 * 256, 256, 1), (64 * 97, 64 * 257, 673, 1)),  # 2^24, and one more
        ({"split": 2}, (64, 64, 2**23, 64), (65, 64, 2**22 + 1, 64)),
        ({}, (2**25 - 1, 1, 1, 1), (2**25, 1, 1, 1)),  # M * MT1 * 2 bytes
        ({}, (1, 1, 1, 2**25 - 1), (1, 1, 1, 2**25)),  # K * MT1 * 2 bytes
        ({"tile": 16, "width": 8, "DepthU": 4}, (2**27 - 1, 1, 1, 1), (2**27, 1, 1, 1)),
        (
            {"tile": 1, "width": 8, "DepthU": 4, "StreamK": 3},
            (2**29 - 3, 1, 1, 1),
            (2**29 - 2, 1, 1, 1),
        ),
        ({"AssertAIGreaterThanEqual": 100}, (512, 512, 1, 512), (256, 256, 1, 256)),
        ({"AssertAILessThanEqual": 100}, (256, 256, 1, 256), (512, 512, 1, 512)),
        (SYNCHRONISED, (64 * 80, 64 * 80, 1, 64), (64 * 80 + 1, 64 * 80, 1, 64)),
    ],
)
def test_each_rule_at_its_edge(changes, accepted, rejected):
    assert passes(rule(**changes), accepted)
    assert not passes(rule(**changes), rejected)


@pytest.mark.parametrize(
    ("changes", "size"),
    [
        ({"split": 4, "StreamK": 3}, (1, 1, 1, 1)),
        (
            {
                "split": 4,
                "GlobalSplitUAlgorithm": "SingleBuffer",
                "ProblemType": problem_type(DestDataType=0),
            },
            (1, 1, 1, 1),
        ),
        ({"split": -1}, (64, 64, 2**25, 1)),
        ({"InternalSupportParams": {"KernArgsVersion": 0}}, (64, 64, 2**25, 1)),
        ({**SYNCHRONISED, "split": 1}, (64 * 81, 64 * 81, 1, 64)),
    ],
)
def test_rules_that_are_dropped(changes, size):
    assert passes(rule(**changes), size)


def test_the_workspace_limit_is_apart_from_the_predicate():
    fits, too_large = (2048, 2048, 1, 256), (2049, 2048, 1, 256)  # 8 splits of 4 bytes in 128 MiB
    assert can_run(rule(split=8), fits)
    assert passes(rule(split=8), too_large)
    assert not can_run(rule(split=8), too_large)


def test_arrays_and_plain_numbers_agree():
    rules, sizes = [rule(), rule(width=8, split=4), rule(**SYNCHRONISED)], random_sizes(300)
    expected = [[can_run(x, size) for x in rules] for size in sizes.tolist()]
    assert np.array_equal(can_run_table(rules, sizes), expected)


def test_general_kernels():
    assert [x.is_general for x in (rule(), rule(width=2), rule(split=2))] == [True, False, False]


def test_identity_is_fixed_and_ignores_position_name_and_flag_spelling():
    assert (
        identity({"DepthU": 32, "BufferLoad": True}) == "c2aa2f7613d53af4580e"
    )  # cards store these
    assert identity(solution()) == identity(
        solution(SolutionIndex=3, SolutionNameMin="x", BufferLoad=1)
    )
    assert identity(solution()) != identity(solution(DepthU=64))


def test_a_malformed_parameter_is_named():
    with pytest.raises(ms.InputError, match="DepthU must be a number"):
        rule(DepthU="deep")


@pytest.mark.parametrize(
    ("name", "transposes", "types"),
    [
        ("Cijk_Ailk_Bjlk_SB_MT1x1x1", "NT", "fp32"),
        ("Cijk_Alik_Bljk_BBS_BH_Bias_MT1x1x1", "TN", "bf16"),
        ("Cijk_Alik_Bjlk_HSS_BH_MT1x1x1", "TT", "fp16>fp32"),
        ("Cijk_Ailk_Bljk_HF8N_HHS_BH_MT1x1x1", "NN", "fp16*fp8>fp16"),
        ("Cij_Aki_Bkj_D_MT1x1x1", "TN", "fp64"),
        ("Custom_anything", "", ""),
    ],
)
def test_problem_type_from_a_name(name, transposes, types):
    problem = problem_of_prefix(name_prefix(name))
    assert (problem.transposes, problem.types) == (transposes, types)


@pytest.mark.parametrize(
    ("predicate", "accepted", "rejected"),
    [
        ({"type": "BatchSizeEqual", "index": 0, "value": 2}, (1, 1, 2, 1), (1, 1, 1, 1)),
        ({"type": "SizeInRange", "index": 3, "value": {"min": 4}}, (1, 1, 1, 4), (1, 1, 1, 3)),
        ({"type": "SizeInRange", "index": 1, "value": {"max": 9}}, (1, 8, 1, 1), (1, 9, 1, 1)),
        (
            {"type": "SynchronizerSizeCheck", "value": [64, 64, 4, 4, 256]},
            (64 * 80, 64 * 80, 1, 64),
            (64 * 80 + 1, 64 * 80, 1, 64),
        ),
    ],
)
def test_predicates_of_a_runtime_file(predicate, accepted, rejected):
    found = rule_from_runtime({"problemPredicate": predicate}, operands(problem_type()))
    assert (passes(found, accepted), passes(found, rejected)) == (True, False)
