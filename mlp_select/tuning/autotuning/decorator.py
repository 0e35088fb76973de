"""The decorator `autotune`. Triton or JAX is imported only once it is known which is meant."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

from mlp_select.errors import InputError, option, quote
from mlp_select.files.text import PathLike
from mlp_select.model.selector import Selector, require_network
from mlp_select.problems.constraints import Constraints, as_constraints
from mlp_select.storage.loading import load
from mlp_select.tuning.autotuning.core import Options
from mlp_select.tuning.tuner import check_limits

_TAKEN = (
    "autotune takes a JAX function whose tunable parameters are keyword arguments, or a "
    "`triton.jit` function"
)


def _is_of_triton(kernel: object) -> bool:
    triton = sys.modules.get("triton")
    is_kernel = triton is not None and isinstance(kernel, triton.KernelInterface)
    return is_kernel or (hasattr(kernel, "arg_names") and hasattr(kernel, "run"))


def _refuse_any(arguments: Mapping[str, object], owner: str) -> None:
    if given := [
        name for name, value in arguments.items() if value is not None and value is not False
    ]:
        raise InputError(f"{option(given[0])} is only for {owner}")


def autotune(
    configs: Sequence[Any] | Mapping[str, Any],
    key: Sequence[str] | Callable[..., Mapping[str, Any]] | None = None,
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., object] | None = None,
    post_hook: Callable[..., object] | None = None,
    warmup: int | None = None,
    rep: int | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = True,
    *,
    constraints: Constraints = (),
    selector: Selector | PathLike | None = None,
    max_timings: int | None = None,
    tolerance: float | None = None,
    inputs: Any = None,
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    timer: Callable[[Any], float] | None = None,
) -> Callable[[Any], Any]:
    """Decorate a JAX function or a Triton kernel, so that it runs with a fast config at each shape.

    What is timed at one key informs all others. So a new key times only the configs that may well
    be the best, and none once the pick is sure. A config that fails to compile or to run is
    skipped. A JAX function picks while it is traced, and never a config whose result is wrong. For
    a Triton kernel, the arguments up to `cache_results` mean what they do to `triton.autotune`.

    Args:
        configs: A dict with a list of values for each setting, or a list of dicts. For JAX, the
            settings are keyword arguments. For Triton, `triton.Config` objects will do too.
        key: What the choice depends on. For JAX it is by default the shapes, the types and the
            static values of all arguments, or else of those named here. It may also be a function
            of the arguments that returns the dimensions, such as `{"length": x.shape[0]}`. For
            Triton it is the names of arguments, which count beside the tensors' types.
        prune_configs_by: Triton's `early_config_prune`, `perf_model` and `top_k`. They narrow the
            configs at each new key, before any is timed.
        reset_to_zero: For Triton, the names of tensors that are zeroed before each timed launch.
        restore_value: For Triton, the names of tensors that are restored after each timed launch.
        pre_hook: For Triton, a function to call before each timed launch, in place of those two.
        post_hook: For Triton, a function to call after each timed launch, in place of restoring.
        warmup: Milliseconds to warm up for. Triton has deprecated this and the next two.
        rep: Milliseconds to time for.
        use_cuda_graph: Whether to time through a CUDA graph.
        do_bench: For Triton, a function `(launch, quantiles)` that returns milliseconds, the
            median first.
        cache_results: Whether to keep the timings, for later runs and other processes. Unlike in
            Triton, this is on by default.
        constraints: Expressions over the key's dimensions and the configs' settings, such as
            "length % block == 0". A config is neither timed nor used where one is false.
        selector: A selector, or its folder, that was trained on this kernel's `timings_folder`.
            Its network then picks, and nothing is timed.
        max_timings: The most configs to time at one key, as for `Tuner`.
        tolerance: The share of the best speed that the search may expect to leave, likewise.
        inputs: For JAX, the arguments that cannot be random, such as indices. It is a dict of them
            by name, or a function that takes the arguments and returns such a dict.
        reference: For JAX, a function of the same arguments, without the settings, that gives the
            right result. By default the first valid config that runs does.
        rtol: For JAX, the share by which a result may differ. By default it suits the types.
        timer: For JAX, a function that returns the seconds of one call, in place of our clock. It
            is given a function that runs the compiled config and waits, and has it as `config`.

    Returns:
        A decorator. What it returns has `best_config` and `timings_folder`. For Triton, it is a
        `triton.runtime.Autotuner`.

    Raises:
        InputError: An argument is not allowed, or the function is of neither kind. A call raises it
            if no config meets the constraints.

    >>> import jax.numpy as jnp
    >>> @autotune({"parts": [1, 3, 4]}, constraints=["x_0 % parts == 0"], cache_results=False)
    ... def total(x, *, parts):
    ...     return x.reshape(parts, -1).sum(axis=1).sum()
    >>> total(jnp.arange(8.0)).item(), total.best_config["parts"] in (1, 4)
    (28.0, True)
    """
    if callable(configs):
        raise InputError("autotune needs the configs first, as in @autotune({'block': [16, 64]})")
    check_limits(max_timings, tolerance)
    if rtol is not None and not (isinstance(rtol, Real) and float(rtol) >= 0):
        raise InputError(f"{option('rtol')} must be a share from 0 up, found {quote(rtol)}")
    for name, function in {"reference": reference, "timer": timer}.items():
        if function is not None and not callable(function):
            raise InputError(f"{option(name)} must be a function, found {quote(function)}")
    trained = load(selector) if isinstance(selector, str | os.PathLike) else selector
    trained = None if trained is None else require_network(trained)
    options = Options(as_constraints(constraints), trained, max_timings, tolerance)
    for_jax: dict[str, Any] = {
        "inputs": inputs,
        "reference": reference,
        "rtol": rtol,
        "timer": timer,
    }
    for_triton = {
        "prune_configs_by": prune_configs_by,
        "reset_to_zero": reset_to_zero,
        "restore_value": restore_value,
        "pre_hook": pre_hook,
        "post_hook": post_hook,
        "warmup": warmup,
        "rep": rep,
        "use_cuda_graph": use_cuda_graph,
        "do_bench": do_bench,
    }

    def decorate(kernel: Any) -> Any:
        if _is_of_triton(kernel):
            from mlp_select.tuning.autotuning.triton_kernel import LearningAutotuner

            _refuse_any(for_jax, "JAX functions")
            if key is None or callable(key):
                raise InputError(f"a Triton kernel needs {option('key')}, as a list of names")
            return LearningAutotuner(
                kernel, configs, options, key, cache_results=cache_results, **for_triton
            )
        if not callable(kernel) or inspect.isclass(kernel) or inspect.isbuiltin(kernel):
            raise InputError(f"{_TAKEN}; found {quote(kernel)}")
        from mlp_select.tuning.autotuning.jax_function import TunedFunction
        from mlp_select.tuning.autotuning.jax_trial import Checks

        _refuse_any(for_triton, "Triton kernels, which have `@triton.jit` below this decorator")
        return TunedFunction(
            kernel, configs, key, options, Checks(**for_jax), cache_results=cache_results
        )

    return decorate
