"""The real Triton package, on a simulated GPU that only records launches."""

import inspect
import itertools
import math
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import mlp_select as ms
from mlp_select import autotune

triton = pytest.importorskip("triton")
tl = triton.language

TILES = (16, 32, 64, 128, 256)
CONFIGS = [triton.Config({"BLOCK_M": m, "BLOCK_N": n}) for m, n in itertools.product(TILES, TILES)]
SIZES = (2 ** np.random.default_rng(0).uniform(3, 13, (60, 3))).astype(int).tolist()


def milliseconds(M, N, K, BLOCK_M, BLOCK_N, **_):
    waves = math.ceil(math.ceil(M / BLOCK_M) * math.ceil(N / BLOCK_N) / 100)
    return 0.005 + 1e-9 * waves * K * (BLOCK_M * BLOCK_N + 50 * (BLOCK_M + BLOCK_N))


class Tensor:
    def __init__(self, value=0, dtype="torch.float16"):
        self.value, self.dtype = value, dtype

    def zero_(self):
        self.value = 0

    def clone(self):
        return Tensor(self.value)

    def copy_(self, other):
        self.value = other.value


class GPU:
    """A launch adds 1 to `out`, unless `refuses` gives an error for it."""

    def __init__(self):
        self.launches, self.timed = [], []
        self.name, self.refuses = "AMD Instinct MI300X", lambda **_: None

    def run(self, kernel, *args, **kwargs):
        arguments = dict(zip(kernel.arg_names, args, strict=False), **kwargs)
        self.launches.append(arguments)
        if error := self.refuses(**arguments):
            raise error
        arguments["out"].value += 1
        return "launched"

    def do_bench(self, launch, quantiles):
        launch()
        launch()
        self.timed.append(self.launches[-1])
        return [milliseconds(**self.launches[-1])] * len(quantiles)


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    gpu = GPU()
    driver = SimpleNamespace(
        get_current_target=lambda: SimpleNamespace(backend="hip", arch="gfx942"),
        get_current_device=lambda: 0,
        get_device_interface=lambda: SimpleNamespace(get_device_name=lambda _: gpu.name),
        get_benchmarker=lambda: gpu.do_bench,
        utils=SimpleNamespace(get_device_properties=lambda _: {"multiprocessor_count": 100}),
    )
    monkeypatch.setattr("triton.runtime.autotuner.driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(triton.JITFunction, "run", lambda *x, **y: gpu.run(*x, **y))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    return gpu


def decorated(decorator=autotune, configs=CONFIGS, key=("M", "N", "K"), scale=1, **options):
    factor = tl.constexpr(scale)

    @triton.jit
    def helper(x):
        return x * factor

    @triton.jit
    def matmul(out, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, STAGE=None):
        helper(M)

    return decorator(configs, list(key), **options)(matmul)


def launch_all(kernel, gpu, sizes=SIZES):
    """Return the efficiency of each pick."""
    efficiency = []
    for m, n, k in sizes:
        assert kernel[(1,)](Tensor(), m, n, K=k) == "launched"
        best = min(milliseconds(m, n, k, **x.kwargs) for x in CONFIGS)
        efficiency.append(best / milliseconds(**gpu.launches[-1]))
    return efficiency


def test_it_has_tritons_arguments():
    own = inspect.signature(autotune).parameters.values()
    by_position = [x.name for x in own if x.kind is not x.KEYWORD_ONLY]
    assert by_position == [*inspect.signature(triton.autotune).parameters]


def test_it_picks_well_from_few_timings_and_a_selector_can_learn_from_them(gpu):
    kernel = decorated()
    assert np.mean(launch_all(kernel, gpu)) > 0.97
    assert len(gpu.timed) < len(SIZES) * len(CONFIGS) / 4
    assert kernel.best_config.kwargs["BLOCK_M"] == gpu.launches[-1]["BLOCK_M"]
    timed, launches = len(gpu.timed), len(gpu.launches)
    launch_all(kernel, gpu)
    assert (len(gpu.timed), len(gpu.launches)) == (timed, launches + len(SIZES))
    table = ms.read_benchmarks(kernel.timings_folder)
    assert table.space.names == ("M", "N", "K", "dtypes")
    assert (table.speed > 0).sum() == timed


def test_keys_from_two_to_the_31_up_stay_apart(gpu):
    kernel, lengths = decorated(), (2**31, 2**32, 2**33 + 1, 2**40)
    for m in lengths:
        kernel[(1,)](Tensor(), m, 64, 64)
    assert {x["M"] for x in gpu.timed} == set(lengths)
    recorded = ms.read_benchmarks(kernel.timings_folder).sizes[:, 0]
    assert sorted(recorded % 1024) == [0, 0, 0, 1]
    decorated(constraints=["N % BLOCK_N == 0"])[(1,)](Tensor(), 2**32, 64, 64)
    with pytest.raises(ms.InputError, match=r"names M, and cannot be checked from 2\^31 up"):
        decorated(constraints=["M < 2147483648 or BLOCK_M > 16"])[(1,)](Tensor(), 2**32, 64, 64)


def test_timings_are_kept_for_the_source_and_the_gpu(gpu):
    def timings(**options):
        gpu.timed.clear()
        launch_all(decorated(**options), gpu, SIZES[:1])
        return len(gpu.timed)

    assert timings(cache_results=False)
    assert timings()
    assert not timings()
    assert timings(scale=2)
    gpu.name = "AMD Instinct MI325X"
    assert timings()


@pytest.mark.parametrize(
    "error", [triton.OutOfResources(2, 1, "shared memory"), RuntimeError("PassManager::run failed")]
)
def test_a_config_that_fails_is_skipped_and_recorded(gpu, error):
    gpu.refuses = lambda BLOCK_M, BLOCK_N, **_: error if BLOCK_M * BLOCK_N <= 1024 else None
    sizes = [(8, 8, 4096), *SIZES[:5]]
    launch_all(decorated(), gpu, sizes)
    assert any(gpu.refuses(**x) for x in gpu.launches)
    gpu.launches.clear()
    launch_all(decorated(), gpu, sizes[:1])
    assert not any(gpu.refuses(**x) for x in gpu.launches)


def test_a_pick_that_is_not_timed_falls_back_if_it_does_not_launch(gpu):
    sizes = [(8, 8, 4096)]
    launch_all(decorated(configs=CONFIGS[::12]), gpu, sizes)
    assert gpu.launches[-1]["BLOCK_M"] == 16
    gpu.launches.clear()
    gpu.refuses = lambda BLOCK_M, **_: RuntimeError("bad launch") if BLOCK_M == 16 else None
    launch_all(decorated(configs=CONFIGS[::12]), gpu, sizes)
    assert (gpu.launches[0]["BLOCK_M"], gpu.launches[-1]["BLOCK_M"]) == (16, 64)


def test_when_all_fail_the_error_is_raised_and_nothing_is_held_against_them(gpu):
    gpu.refuses = lambda **_: TypeError("a wrong argument")
    with pytest.raises(TypeError, match="a wrong argument"):
        launch_all(decorated(), gpu, SIZES[:1])
    gpu.refuses = lambda **_: None
    assert launch_all(decorated(), gpu, SIZES[:1])[0] > 0.9


def test_a_broken_timer_is_an_error(gpu):
    with pytest.raises(ZeroDivisionError):
        launch_all(decorated(do_bench=lambda *_, **__: 1 / 0), gpu)


@pytest.mark.parametrize("option", ["restore_value", "reset_to_zero"])
def test_tensors_end_as_with_triton(gpu, option):
    def results(decorator):
        kernel, outs = decorated(decorator, CONFIGS[::12], **{option: ["out"]}), []
        for m in [*range(8, 40), 8]:
            kernel[(1,)](out := Tensor(10), m, 8, 4096)
            outs.append(out.value)
        return outs

    gpu.refuses = lambda BLOCK_M, **_: triton.OutOfResources(2, 1, "x") if BLOCK_M > 64 else None
    assert results(autotune) == results(triton.autotune)


def test_hooks_are_called_as_by_triton(gpu):
    def events(decorator):
        log = []

        def config_hook(arguments):
            log.append(("config", arguments["BLOCK_M"], arguments["M"]))

        kernel = decorated(
            decorator,
            [triton.Config(x.kwargs, pre_hook=config_hook) for x in (CONFIGS[0], CONFIGS[-1])],
            pre_hook=lambda x, reset_only=False: log.append(("pre", x["BLOCK_M"], reset_only)),
            post_hook=lambda x, exception: log.append(("post", x["BLOCK_M"], exception)),
        )
        kernel[(1,)](Tensor(), 8, 8, 4096)
        return sorted(log[:-2], key=str), log[-2:]

    assert events(autotune) == events(triton.autotune)


def test_pruning_limits_the_choice_and_may_invent_configs(gpu):
    def early(configs, named, **_):
        return [*configs[5:], triton.Config({"BLOCK_M": named["M"], "BLOCK_N": 8})]

    by = {"early_config_prune": early, "perf_model": lambda BLOCK_N, **_: BLOCK_N, "top_k": 3}
    launch_all(decorated(prune_configs_by=by), gpu, [(8, 8, 4096), (9, 8, 4096)])
    used = {(x["BLOCK_M"], x["BLOCK_N"]) for x in gpu.launches}
    assert {(8, 8), (9, 8)} <= used <= {(8, 8), (9, 8), (32, 16), (64, 16)}
    with pytest.raises(ValueError, match="Conflicting"):
        decorated()[(1,)](Tensor(), 8, 8, 8, BLOCK_M=16)


def test_any_value_may_be_in_the_key_and_comes_back_from_disk(gpu, caplog):
    values = [None, 0, -1, 0.5, True, "7", "=a,b\n", (1, 2), 2**40, tl.float16, tl.constexpr(3)]
    for _ in range(2):
        gpu.timed.clear()
        kernel = decorated(configs=CONFIGS[::12], key=["M", "STAGE"])
        for value, dtype in zip(values, itertools.cycle(["torch.float16", "torch.int8"])):
            kernel[(1,)](Tensor(dtype=dtype), 8, 8, 4096, STAGE=value)
    assert len(gpu.timed) < 3
    assert not caplog.text


def test_any_setting_of_a_config_comes_back_from_disk(gpu, caplog):
    stages = [None, True, (2, 4), "a, b=c", -0.5, tl.float16]
    configs = [
        triton.Config({**config.kwargs, "STAGE": stage}, pre_hook=lambda _: None)
        for config, stage in zip(CONFIGS[::4], stages, strict=False)
    ]
    for _ in range(2):
        launch_all(decorated(configs=configs), gpu, SIZES[:4])
    pairs = [(x["M"], str(x["STAGE"])) for x in gpu.timed]
    assert {stage for _, stage in pairs} == set(map(str, stages))
    assert len(pairs) == len(set(pairs))
    assert not caplog.text


def test_a_cache_that_cannot_be_written_costs_only_a_warning(gpu, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file")
    assert launch_all(decorated(), gpu, SIZES[:2])[0] > 0.9
    assert caplog.text.count("goes on without") == 1


def test_heuristics_below_it_and_a_warm_up(gpu):
    inner = triton.heuristics({"STAGE": lambda x: x["M"] + 1})(decorated().fn)
    kernel = autotune(CONFIGS, ["M"])(inner)
    kernel.run(Tensor(), 8, 8, 8, grid=(1,), warmup=True)
    assert not (gpu.timed or kernel.cache)
    launch_all(kernel, gpu, [(8, 8, 8)])
    assert gpu.launches[-1]["STAGE"] == 9
    assert isinstance(kernel, triton.runtime.Autotuner)


PLAIN = """
import sys, triton
from mlp_select import autotune

class Kernel:
    arg_names = ["n", "BLOCK"]
    def run(self, n, BLOCK, **_):
        self.last = BLOCK

def do_bench(launch, quantiles):
    launch()
    print("timed")
    return 1 + abs(plain.last - 64)

plain = Kernel()
configs = [triton.Config({"BLOCK": x}) for x in (32, 64)]
autotune(configs, key=["n"], do_bench=do_bench)(plain)[(1,)](1000)
print(plain.last, "jax" in sys.modules)
"""


def test_a_plain_stand_in_with_no_gpu_and_no_jax_shares_among_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    first, second = (subprocess.check_output([sys.executable, "-c", PLAIN]) for _ in range(2))
    assert (first, second) == (b"timed\ntimed\n64 False\n", b"64 False\n")


@pytest.mark.parametrize(
    "error", [RuntimeError("HIP out of memory"), MemoryError(), OSError(28, "")]
)
def test_an_error_that_may_pass_is_not_kept(gpu, error):
    launch_all(decorated(configs=CONFIGS[::6], cache_results=False), gpu, SIZES[:1])
    best = gpu.launches[-1]["BLOCK_M"]
    gpu.refuses = lambda BLOCK_M, **_: error if best == BLOCK_M else None
    launch_all(decorated(configs=CONFIGS[::6]), gpu, SIZES[:1])
    assert gpu.launches[-1]["BLOCK_M"] != best
    gpu.refuses = lambda **_: None
    launch_all(decorated(configs=CONFIGS[::6]), gpu, SIZES[:1])
    assert gpu.launches[-1]["BLOCK_M"] == best


def test_added_configs_do_as_well_as_with_an_empty_cache(gpu):
    narrow = [x for x in CONFIGS if x.kwargs["BLOCK_M"] <= 32]
    before = launch_all(decorated(configs=narrow), gpu, SIZES[:20])
    empty = launch_all(decorated(cache_results=False), gpu, SIZES[:20])
    assert np.mean(before) < np.mean(empty) - 0.03
    assert np.mean(launch_all(decorated(), gpu, SIZES[:20])) > np.mean(empty) - 0.01


def test_other_compiler_switches_or_another_build_start_afresh(gpu, monkeypatch):
    def timings():
        gpu.timed.clear()
        launch_all(decorated(), gpu, SIZES[:1])
        return len(gpu.timed)

    fresh = timings()
    with monkeypatch.context() as patch:
        patch.setenv("DISABLE_LLVM_OPT", "1")
        assert (timings(), timings()) == (fresh, 0)
    assert timings() == 0
    homes = [
        x for x in (triton.runtime.cache, triton.compiler.compiler) if hasattr(x, "triton_key")
    ]
    monkeypatch.setattr(homes[0], "triton_key", lambda: "built from source")
    assert timings() == fresh


def test_a_mistake_in_the_call_shows_at_the_first_config(gpu):
    gpu.refuses = lambda **_: TypeError("a wrong argument")
    with pytest.raises(TypeError):
        launch_all(decorated(), gpu, SIZES[:1])
    assert len(gpu.launches) == 1


def test_configs_that_differ_only_in_a_lambda_are_all_tried_and_hooks_see_nargs(gpu):
    seen = {}
    hooks = [lambda _, x=x: seen.update({x: kernel.nargs["M"]}) for x in range(3)]
    kernel = decorated(configs=[triton.Config(CONFIGS[0].kwargs, pre_hook=x) for x in hooks])
    launch_all(kernel, gpu, SIZES[:1])
    assert seen == dict.fromkeys(range(3), SIZES[0][0])


def test_a_program_that_replaces_tritons_choice_reaches_our_kernels(gpu, monkeypatch):
    def first_config(self, *arguments, **options):
        return self.fn.run(*arguments, **options, **self.configs[0].all_kwargs())

    monkeypatch.setattr(triton.runtime.Autotuner, "run", first_config)
    launch_all(decorated(), gpu, SIZES[:1])
    assert [x["BLOCK_M"] for x in gpu.launches] == [16]


@pytest.mark.parametrize("top_k", [None, 1])
def test_a_config_that_breaks_a_constraint_is_never_launched(gpu, top_k):
    grid = {"BLOCK_M": TILES, "BLOCK_N": TILES, "num_warps": [4, 8]}
    pruning = top_k and {"perf_model": lambda BLOCK_M, **_: -BLOCK_M, "top_k": top_k}
    kernel = decorated(configs=grid, constraints=["M % BLOCK_M == 0"], prune_configs_by=pruning)
    for m in (4096, 48, 96):
        kernel[(1,)](Tensor(), m, 512, K=512)
    assert {x["M"] % x["BLOCK_M"] for x in gpu.launches} == {0}
    assert kernel.best_config.num_warps in (4, 8) and "num_warps" not in kernel.best_config.kwargs
    with pytest.raises(ms.InputError, match="no config meets the constraints 'M % BLOCK_M == 0'"):
        kernel[(1,)](Tensor(), 7, 512, K=512)
    if not top_k:
        assert ms.read_benchmarks(kernel.timings_folder).constraints == ("M % BLOCK_M == 0",)


def test_a_sole_config_is_held_to_the_constraints_and_their_names_are_checked_at_once(gpu):
    with pytest.raises(ms.InputError, match="no config meets"):
        decorated(configs=CONFIGS[:1], constraints="M >= BLOCK_M")[(1,)](Tensor(), 7, 8, 8)
    with pytest.raises(ms.InputError, match="names BLOCK, which is unknown"):
        decorated(constraints="M >= BLOCK")


def test_a_selector_that_is_trained_on_the_timings_picks_without_timing(gpu, cli, tiny, tmp_path):
    launch_all(kernel := decorated(), gpu, SIZES[:45])
    assert cli("train", kernel.timings_folder, "-o", tmp_path / "trained", "-c", tiny).code == 0
    gpu.timed.clear()
    assert np.mean(launch_all(decorated(selector=tmp_path / "trained"), gpu, SIZES[45:])) > 0.8
    narrow = decorated(selector=tmp_path / "trained", constraints="BLOCK_M <= 64")
    narrow[(1,)](Tensor(), 8192, 8192, K=512)
    assert not gpu.timed and gpu.launches[-1]["BLOCK_M"] <= 64
