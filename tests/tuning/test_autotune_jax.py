"""`autotune` on JAX functions. The programs really run, and a formula gives their times."""

import logging
import math
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pallas_triton

import mlp_select as ms

GRID = {"block": [1, 2, 4, 8]}
X = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


class Timer:
    """The block of 4 is the fastest."""

    def __init__(self):
        self.blocks = []

    def __call__(self, launch):
        self.blocks.append(launch.config["block"])
        return 1e-3 * (1 + abs(math.log2(launch.config["block"] / 4)))


def squares(x, scale=1.0, *, block):
    return scale * jnp.square(x.reshape(-1, block, *x.shape[1:])).sum(axis=1).sum(axis=0)


def tuned(function=squares, grid=GRID, **options):
    return ms.autotune(grid, **{"timer": Timer(), "tolerance": 0} | options)(function)


def scanned(f):
    return lambda x: jax.lax.scan(lambda total, row: (total + f(row), 0), 0 * x[0], x[None])[0]


TRANSFORMS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, 2 * x])),
    "grad": lambda f: jax.grad(lambda x: f(x).sum()),
    "scan": scanned,
    "remat": lambda f: jax.jit(jax.grad(lambda x: jax.checkpoint(f)(x).sum())),
    "nnx.jit": nnx.jit,
}
STATIC = partial(jax.jit, static_argnames="block")


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("wrap", [lambda f: f, STATIC, jax.jit], ids=["plain", "static", "jitted"])
def test_it_picks_under_each_transformation(name, wrap):
    function, transform = tuned(wrap(squares)), TRANSFORMS[name]
    expected = transform(partial(squares, block=1))(jnp.asarray(X))
    for _ in range(2):
        np.testing.assert_allclose(transform(function)(jnp.asarray(X)), expected, rtol=1e-5)
    assert function.best_config == {"block": 4}


def test_nothing_of_ours_is_left_in_the_program():
    assert str(jax.make_jaxpr(tuned())(X)) == str(jax.make_jaxpr(partial(squares, block=4))(X))


def test_the_key_is_the_shapes_the_types_and_the_static_values():
    def layer(params, x, *, activation, block):
        return activation(squares(x, block=block) @ params["w"]) + (params["b"] or 0)

    function = tuned(layer, timer=(timer := Timer()))
    params, counts = {"w": jnp.eye(3), "b": None}, []
    calls = [(X, jnp.tanh), (2 * X, jnp.tanh), (X[:8], jnp.tanh), (X, jnp.abs)]
    for x, activation in [*calls, (X.astype(np.float16), jnp.abs)]:
        result = function(params, x, activation=activation)
        np.testing.assert_allclose(result, activation((x * x).sum(axis=0)), rtol=1e-2)
        counts.append(len(timer.blocks))
    assert counts == [4, 4, 8, 12, 16]
    names = ms.read_benchmarks(function.timings_folder).space.names
    assert names == ("params_b", "params_w_0", "params_w_1", "x_0", "x_1", "activation", "dtypes")


def test_a_number_that_the_functions_jit_traces_is_no_part_of_the_key():
    function = tuned(STATIC(squares), timer=(timer := Timer()))
    for scale in (2.0, 3.0):
        np.testing.assert_allclose(function(X, scale), scale * (X * X).sum(axis=0), rtol=1e-5)
    assert len(timer.blocks) == 4


def test_a_pytree_with_more_axes_than_a_problem_has_dimensions_is_tuned():
    function = tuned(lambda xs, *, block: sum(squares(x, block=block) for x in xs))
    np.testing.assert_allclose(function([X] * 20), 20 * (X * X).sum(axis=0), rtol=1e-5)


def test_a_module_keeps_its_updates_and_gets_none_from_timing():
    class Counting(nnx.Module):
        def __init__(self):
            self.calls = nnx.Variable(jnp.zeros(()))

        @ms.autotune(GRID, timer=Timer())
        def __call__(self, x, *, block):
            self.calls[...] += 1
            return squares(x, block=block)

    (model := Counting())(X)
    nnx.jit(lambda model, x: model(x))(model, X[:8])
    assert model.calls[...] == 2


def test_constraints_hold_and_a_key_names_the_dimensions():
    options = {
        "key": lambda x: {"rows": x.shape[0]},
        "constraints": "rows % block == 0 and block > 1",
    }
    function = tuned(timer=(timer := Timer()), **options)
    function(X[:12])
    function(X[:12, :2])
    assert sorted(timer.blocks) == [2, 4]
    with pytest.raises(ms.InputError, match="at rows=7, no config meets the constraints"):
        function(X[:7])


def truncating(x, *, block):
    """It drops the last rows unless the block divides them."""
    return squares(x[: len(x) // block * block], block=block)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_wrong_config_is_left_out_and_named(dtype, transform, caplog):
    transform(function := tuned(truncating))(jnp.asarray(3 * X[:6]).astype(dtype))
    assert function.best_config == {"block": 2}
    assert "truncating with block=4 gives" in caplog.text and "first config, block=1" in caplog.text


def test_a_reference_overrules_the_first_config_and_constant_inputs_hide_nothing():
    function = tuned(truncating, {"block": [4, 2, 1]}, reference=lambda x: np.square(x).sum(axis=0))
    function(jnp.zeros((6, 3)))
    assert function.best_config == {"block": 2}
    with pytest.raises(ms.InputError, match="with block=1 gives"):
        tuned(reference=lambda x: x.sum(axis=0))(X)


def test_a_result_that_is_nan_for_negative_inputs_is_still_checked():
    jax.jit(function := tuned(lambda x, *, block: truncating(jnp.log(x), block=block)))(X[:6] ** 2)
    assert function.best_config == {"block": 2}


def test_a_pick_is_checked_at_each_shape_that_its_key_stands_for():
    function = tuned(truncating, key=lambda x: {"columns": x.shape[1]})
    for rows, block in [(16, 4), (6, 2)]:
        np.testing.assert_allclose(function(X[:rows]), (X[:rows] ** 2).sum(axis=0), rtol=1e-5)
        assert function.best_config == {"block": block}


def test_a_config_that_fails_is_skipped_and_if_all_do_the_first_error_is_raised(cache):
    (function := tuned())(X[:6])
    assert function.best_config == {"block": 2}

    def broken(x, *, block):
        raise ValueError(f"no block of {block}")

    with pytest.raises(ValueError, match="no block of 1"):
        tuned(broken)(X)
    assert not list(cache.glob("*/timings/broken*/*.csv"))


def test_inputs_are_made_for_a_trace_and_may_be_stated():
    seen = []

    def timer(launch):
        seen.append(launch())
        return 1.0

    def gather(x, rows, key, *, block):
        return rows, squares(x[rows], block=block), jax.random.split(key)

    arguments = X, np.arange(8), jax.random.key(1)
    inputs = lambda x, rows, key: {"rows": np.arange(len(rows))[::-1]}  # noqa: E731
    jax.jit(tuned(gather, timer=timer, inputs=inputs))(*arguments)
    assert seen[0][0].tolist() == [7, 6, 5, 4, 3, 2, 1, 0] and seen[0][1].all()
    with pytest.raises(
        ms.InputError, match=r"must give arrays like the call's.*int32\[8\].*int32\[2\]"
    ):
        tuned(gather, inputs={"rows": np.arange(2)})(*arguments[:2], jax.random.key(1, impl="rbg"))


def test_timing_donates_nothing():
    @partial(jax.jit, static_argnames="block", donate_argnums=0)
    def double(x, *, block):
        return (2 * x.reshape(block, -1)).reshape(x.shape)

    reference = jax.jit(lambda x: 2 * x, donate_argnums=0)
    np.testing.assert_array_equal(
        tuned(double, timer=None, reference=reference)(jnp.asarray(X)), 2 * X
    )


def test_a_close_call_is_timed_again():
    times = {1: iter([1.0, 1.3, 1.3]), 2: iter([1.1] * 3), 4: iter([5.0]), 8: iter([5.0])}
    (function := tuned(timer=lambda launch: next(times[launch.config["block"]])))(X)
    assert function.best_config == {"block": 2}


def test_the_clock_finds_the_fast_config_and_gives_up_on_a_loser(monkeypatch):
    now, calls = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def work(block):
        calls.append(int(block))
        now[0] += 0.002 if block == 1 else 1

    def function(x, *, block):
        jax.debug.callback(work, block)
        return x + 1

    (function := tuned(function, timer=None))(X)
    assert function.best_config == {"block": 1}
    assert calls.count(1) > 3 and calls.count(8) == 1


def test_a_second_run_times_and_compiles_nothing_unless_the_source_has_changed(cache, monkeypatch):
    def run(factor):
        def function(x, *, block):
            traced.append(block)
            return factor * squares(x, block=block)

        traced, timer = [], Timer()
        jax.jit(function := tuned(function, timer=timer))(X[:12])
        assert function.timings_folder.is_relative_to(cache)
        return len(timer.blocks), traced

    assert run(1)[0] == 3
    assert run(1) == (0, [4])
    assert run(2)[0] == 3
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    assert run(1)[0] == 3
    monkeypatch.setattr(jax, "__version__", "9.9")
    assert run(1)[0] == 3


def test_a_folder_that_cannot_be_used_stops_nothing(cache):
    cache.write_text("a file")
    (function := tuned())(X)
    assert (function.best_config, function.timings_folder) == ({"block": 4}, None)


def test_its_timings_train_a_selector_that_picks_without_timing(cli, tiny, tmp_path, caplog):
    def by_length(launch):
        return 1e-3 * (launch.config["block"] + int(launch()[1]) / launch.config["block"])

    def function(x, *, block):
        return truncating(x, block=block) + (block == 2), len(x)  # The block of 2 is wrong.

    options = {"key": lambda x: {"n": len(x), "dtype": x.dtype}, "constraints": "n % block == 0"}
    learning = tuned(function, {"block": [1, 2, 4, 16]}, timer=by_length, **options)
    for n in (3, 4, 16, 32, 512, 1024, 4096):
        learning(np.ones(n, np.float32))
    assert cli("train", learning.timings_folder, "-o", tmp_path / "trained", "-c", tiny).code == 0
    trained = tuned(
        function,
        {"block": [1, 2, 4, 16]},
        key=options["key"],
        selector=tmp_path / "trained",
        timer=(timer := Timer()),
    )
    for n, block in [(2048, 16), (2044, 4), (2046, 1), (20, 4)]:
        jax.jit(trained)(np.ones(n, np.float32))
        assert trained.best_config == {"block": block}
    assert not timer.blocks
    logging.getLogger("mlp_select").propagate = True  # The command has turned this off.
    trained(np.ones(16, np.float16))
    assert timer.blocks and "the selector has no config" in caplog.text
    with pytest.raises(ms.InputError, match="the selector picks by n, dtype"):
        tuned(selector=tmp_path / "trained")(X)


def doubled(x, platform, *, block):
    def kernel(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    spec = pl.BlockSpec((block, 128), lambda i: (i, 0))
    shape, grid = jax.ShapeDtypeStruct(x.shape, x.dtype), (len(x) // block,)
    return pl.pallas_call(
        kernel,
        shape,
        grid=grid,
        in_specs=[spec],
        out_specs=spec,
        interpret=platform == "cpu",
        compiler_params=pallas_triton.CompilerParams() if platform == "cuda" else None,
    )(x)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
def test_a_pallas_kernel_is_tuned_in_interpret_mode_and_lowers_for_accelerators(platform, tiny):
    x, grid = np.random.default_rng(0).normal(size=(96, 128)).astype("f"), {"block": [8, 32, 64]}
    options = {"key": lambda x, platform: {"n": len(x)}, "timer": lambda x: 1 / x.config["block"]}
    function = tuned(doubled, grid, **options)
    np.testing.assert_array_equal(jax.jit(function, static_argnums=1)(x, "cpu"), 2 * x)
    assert function.best_config == {"block": 32}  # The block of 64 leaves rows out.
    selector = ms.fit(ms.read_benchmarks(function.timings_folder), ms.load_config(tiny))
    # To lower for a GPU that is not there, later releases of JAX must be told which one.
    gpu = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda")
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=gpu if platform == "cuda" else None)
    for own in (function, tuned(doubled, grid, selector=selector, **options)):
        program = jax.jit(lambda x, own=own: own(x, platform))
        unchecked = [jax.export.DisabledSafetyCheck.custom_call("__gpu$xla.gpu.triton")]
        export = jax.export.export(program, platforms=[platform], disabled_checks=unchecked)
        with jax.sharding.use_abstract_mesh(mesh):
            module = export(x).mlir_module()
        assert "custom_call" in module and own.best_config == {"block": 32}


def test_one_tuned_function_may_call_another_and_threads_share_the_search():
    inner = tuned(timer=(timer := Timer()))
    outer = tuned(lambda x, *, block: inner(x.reshape(block, -1).reshape(x.shape)))
    start = threading.Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: (start.wait(), outer(X))[1], range(3)))
    np.testing.assert_allclose(results, [(X * X).sum(axis=0)] * 3, rtol=1e-5)
    assert len(timer.blocks) == 4


def test_long_tuning_shows_its_progress(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    tuned()(X)
    assert not capsys.readouterr().err
    tuned(timer=lambda launch: now.insert(0, now[0] + 3) or launch.config["block"])(X[:8])
    assert "tuning squares at x_0=8,x_1=3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: tuned(3), "takes a JAX function whose tunable parameters are keyword arguments"),
        (lambda: ms.autotune(squares), "needs the configs first"),
        (lambda: tuned(grid={"blok": [1]}), "no keyword argument blok.*it takes x, scale, block"),
        (lambda: tuned(grid=["a", "b"]), "must be a dict with a list of values"),
        (lambda: tuned(key=["y"]), "some of the arguments x, scale"),
        (lambda: tuned(do_bench=len), "only for Triton"),
        (lambda: tuned(key=lambda x: len(x))(X), "must return a dict"),
        (lambda: tuned(key=lambda x: {"n": x})(X), "gives an array for n"),
        (
            lambda: tuned(constraints="n > 1")(X),
            "names n, which is unknown; the dimensions are x_0",
        ),
        (lambda: tuned(timer=lambda _: "soon")(X), "must return seconds"),
        (lambda: tuned()(X, block=2), "call squares.fn"),
        (lambda: tuned()(X, {1.0}), "static values that can be hashed"),
        (lambda: tuned()(jax.new_ref(jnp.asarray(X))), "no `Ref`"),
        (lambda: jax.jit(lambda y: tuned(lambda x, *, block: x + y)(X))(X), "closes over a traced"),
        (
            lambda: jax.eval_shape(
                tuned(), jax.ShapeDtypeStruct(jax.export.symbolic_shape("8*n"), "f")
            ),
            "is symbolic",
        ),
    ],
)
def test_what_cannot_be_tuned_is_refused_in_words(attempt, message):
    with pytest.raises(ms.InputError, match=message):
        attempt()


DEVICES = """
import jax, jax.numpy as jnp, numpy as np, mlp_select as ms
from jax.sharding import PartitionSpec as P
jax.config.update("jax_num_cpu_devices", 4)
x, seen = np.arange(32, dtype=np.float32), []

def timer(launch):
    seen.append(launch())
    return launch.config["block"]

def tuned(function):
    return ms.autotune({"block": [2, 4]}, timer=timer, tolerance=0, cache_results=False)(function)

def summed(x, *, block):
    start = jax.lax.pcast(jnp.zeros(block), "i", to="varying")
    own = jax.lax.scan(lambda total, row: (total + row, 0), start, x.reshape(-1, block))[0]
    return jax.lax.psum(own.sum(), "i")

mesh = jax.make_mesh((4,), ("i",))
split = jax.device_put(x, jax.NamedSharding(mesh, P("i")))
for transform in (jax.jit, lambda f: f):
    mapped = jax.shard_map(tuned(summed), mesh=mesh, in_specs=P("i"), out_specs=P())
    assert transform(mapped)(split) == 496
    with jax.set_mesh(mesh):
        transform(tuned(lambda x, *, block: jax.sharding.reshard(2 * x, P("i"))))(split)
    assert len(seen[-1].devices()) == 4
    with jax.default_device(third := jax.devices()[2]):
        transform(tuned(lambda x, *, block: 2 * x))(x)
    assert seen[-1].devices() == {third}
tuned(lambda x, *, block: 2 * x)(jax.device_put(np.ones(8, "f"), second := jax.devices()[1]))
assert seen[-1].devices() == {second}
"""


def test_it_works_under_shard_map_and_times_on_the_right_devices(python):
    python("-c", DEVICES, env={"JAX_PLATFORMS": "cpu"})


HOST = """
import sys, jax, numpy as np, mlp_select as ms
from jax.sharding import PartitionSpec as P
address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)

# Each host would choose another config by itself.
def timer(launch):
    return launch.config["block"] ** (rank - 0.5)

@ms.autotune({"block": [2, 4]}, timer=timer, cache_results=False)
def double(x, *, block):
    return 2 * x

if rank:
    double(np.ones(3))
sharding = jax.NamedSharding(jax.make_mesh((2,), ("i",)), P("i"))
for n, transform in [(8, jax.jit), (16, lambda f: f)]:
    x = jax.make_array_from_callback((n,), sharding, np.arange(n, dtype="f").__getitem__)
    transform(double)(x)
    print("picks", double.best_config)
"""


def test_two_hosts_use_the_same_config(python):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def host(rank):
        out = python("-c", HOST, address, rank, env={"JAX_PLATFORMS": "cpu"}, timeout=120).out
        return [line for line in out.splitlines() if line.startswith("picks")]

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(host, range(2))
    assert len(first) == 2 and first == second
