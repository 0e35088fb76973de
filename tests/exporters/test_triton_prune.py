"""The real `triton.autotune`, over a kernel that records its launches in place of a GPU."""

import numpy as np
import pytest
from samples import random_selector, random_sizes

import mlp_select as ms
from mlp_select import Network
from mlp_select.model.network import Layer
from mlp_select.model.selector import Provenance
from mlp_select.problems.predicates import Rule

triton = pytest.importorskip("triton")

SETTINGS = [(m, warps) for m in (16, 32, 64, 128) for warps in (2, 4)]
CONFIGS = [triton.Config({"BLOCK_M": m}, num_warps=warps) for m, warps in SETTINGS]
SIZE = {"M": 512, "N": 64, "K": 256}


def selector_of(name="BLOCK_M={},num_warps={}", **fields):
    kernels = tuple(ms.Kernel(name.format(*x), **fields) for x in SETTINGS)
    return random_selector(len(SETTINGS)).replace(solutions=kernels)


def best(selector, size, count=3):
    return [SETTINGS[i] for i in selector.top_k(size, count).tolist()]


def settings(configs):
    return [(config.kwargs["BLOCK_M"], config.num_warps) for config in configs]


def autotuned(pruner, launches):
    """The kernel's time falls with each launch, so the last config that is timed wins."""

    @triton.jit
    def kernel(M, N, K, BLOCK_M: triton.language.constexpr):
        pass

    def do_bench(launch, quantiles):
        launch()
        return [1 / len(launches)] * len(quantiles)

    kernel.run = lambda *_, BLOCK_M, num_warps, **__: launches.append((BLOCK_M, num_warps))
    by = {"early_config_prune": pruner}
    return triton.autotune(CONFIGS, ["M", "N", "K"], by, do_bench=do_bench)(kernel)


def test_autotune_times_only_the_best_three_and_launches_the_fastest():
    selector, launches, seen = selector_of(), [], set()
    kernel = autotuned(ms.triton_pruner(selector), launches)
    for m, n, _, k in np.unique(random_sizes(20), axis=0).tolist():
        launches.clear()
        kernel[(1,)](m, n, K=k)
        expected = best(selector, [m, n, 1, k])
        assert launches == [*expected, expected[-1]]
        seen.add(tuple(expected))
    assert len(seen) > 1


@pytest.mark.parametrize(
    "name",
    [
        "BLOCK_M={},num_warps={}",
        "BLOCK_M: {}, num_warps: {}, num_ctas: 1, num_stages: 3, maxnreg: None",
        "matmul block_m={}.0 NUM_WARPS={}",
        "mm_BLOCK-M-{}_numwarps-{}",
    ],
)
def test_names_in_each_style_find_their_configs(name):
    selector = selector_of(name)
    kept = ms.triton_pruner(selector)(CONFIGS[::-1], SIZE)
    assert settings(kept) == best(selector, [512, 64, 1, 256])


def test_dimensions_come_from_names_numbers_and_functions():
    selector = selector_of()
    prune = ms.triton_pruner(selector, keep=8, m="rows", n=7, k=lambda x: 2 * x["half"], batch="B")
    kept = prune(CONFIGS, {"rows": np.int64(9000), "half": 40}, B=5, configs=None, named=None)
    assert settings(kept) == best(selector, [9000, 7, 5, 80], 8)


def test_only_kernels_with_a_config_count_and_excluded_ones_never_do():
    selector = selector_of()
    ranked = best(selector, [512, 64, 1, 256], 8)
    masked = selector.kernels[SETTINGS.index(ranked[1])]
    selector = selector.replace(provenance=Provenance(masked=(masked,)))
    offered = [x for x in CONFIGS if settings([x]) != ranked[:1]] + [triton.Config({"BLOCK_M": 8})]
    assert settings(ms.triton_pruner(selector, keep=9)(offered, SIZE)) == ranked[2:]


def test_namesakes_are_told_apart_by_their_config_columns():
    kernels = (
        ms.Kernel(f"mm#{i}", settings=x.settings) for i, x in enumerate(selector_of().solutions)
    )
    selector = selector_of().replace(solutions=tuple(kernels))
    assert settings(ms.triton_pruner(selector)(CONFIGS, SIZE)) == best(selector, [512, 64, 1, 256])


def test_a_config_with_one_more_setting_is_another_kernel():
    capped = [triton.Config(x.kwargs, x.num_warps, maxnreg=64) for x in CONFIGS]
    prune = ms.triton_pruner(selector_of())
    assert prune(capped + CONFIGS, SIZE) == prune(CONFIGS, SIZE)
    assert settings(prune(capped, SIZE)) == settings(prune(CONFIGS, SIZE))


def test_triton_searches_where_no_kernel_can_run_the_size():
    prune = ms.triton_pruner(selector_of(rule=Rule(multiple=(2, 1, 1, 1))))
    assert len(prune(CONFIGS, SIZE)) == 3
    assert prune(CONFIGS, {**SIZE, "M": 511}) == CONFIGS


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("k{}_{}", {}, "none of the 8 configs is a kernel of the selector"),
        ("BLOCK_M={},other={}", {}, "no setting of the configs tells these kernels apart"),
        (None, {"m": "rows"}, "no argument 'rows'; set `m` to one of M, N, K"),
        (None, {"k": 1.5}, "`k` must give a whole number"),
        (None, {"keep": 0}, "`keep` must be a whole number from 1 up"),
    ],
)
def test_errors(name, options, message):
    selector = selector_of(name) if name else selector_of()
    with pytest.raises(ms.InputError, match=message):
        ms.triton_pruner(selector, **options)(CONFIGS, SIZE)


def test_a_selector_of_named_dimensions(caplog):
    space = ms.Space.of(["seq_len", "causal", "dtype"], [(1, True, "float16"), (2, False, "bf16")])
    rng, inputs = np.random.default_rng(0), space.feature_count
    dense = Layer(*(rng.normal(size=x).astype(np.float32) for x in ((inputs, 8), 8)))
    network = Network(np.zeros(inputs, np.float32), np.ones(inputs, np.float32), (), dense)
    selector = ms.Selector(network, selector_of().solutions, space=space)
    prune = ms.triton_pruner(selector, dims={"dtype": lambda x: x["q"]})
    for seq_len, causal in ((0, True), (512, False), (77, True)):
        ranking = selector.ranking(seq_len=seq_len, causal=causal, dtype="float16")[:3]
        kept = prune(CONFIGS, {"q": "torch.float16", "SEQ_LEN": seq_len}, causal=causal)
        assert [f"BLOCK_M={m},num_warps={w}" for m, w in settings(kept)] == ranking
    assert prune(CONFIGS, {"q": "torch.int8", "seq_len": 1, "causal": True}) == CONFIGS
    assert "knows no dtype torch.int8" in caplog.text
    with pytest.raises(ms.InputError, match=r"no argument 'causal'; set `dims`\['causal'\]"):
        prune(CONFIGS, {"q": "bf16", "seq_len": 1})
    with pytest.raises(ms.InputError, match="has no dimension 'heads'"):
        ms.triton_pruner(selector, dims={"heads": "H"})

    for refused in (
        lambda: ms.deploy(selector, "unused"),
        lambda: ms.export_logic(selector, "unused.yaml"),
        lambda: ms.export_runtime(selector, "unused.dat", into="unused.dat"),
    ):
        with pytest.raises(ms.InputError, match=r"needs a selector of GEMM sizes.*seq_len"):
            refused()
