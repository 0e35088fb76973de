"""The decorator `autotune`. Triton is imported only when it is called."""

from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from mlp_select.errors import InputError
from mlp_select.problems.constraints import Constraints


def autotune(
    configs: Sequence[Any] | Mapping[str, Any],
    key: Sequence[str],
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
) -> Callable[[Any], Any]:
    """Decorate a `triton.jit` function, as `triton.autotune` does, but time far fewer configs.

    What is timed at one key informs all others. So a new key times only the configs that may well
    be the best, and none once the pick is sure. A config that fails to compile or to launch is
    skipped, and recorded if it must fail again. The arguments mean what they mean to Triton.

    Args:
        configs: The `triton.Config` objects to choose among. A list of dicts will do too, or a
            dict with a list of values for each setting, such as `BLOCK_M` or `num_warps`.
        key: The names of the arguments on which the choice depends, beside the tensors' types.
        prune_configs_by: `early_config_prune`, `perf_model` and `top_k`. They narrow the configs
            at each new key, before any is timed.
        reset_to_zero: The names of tensors that are zeroed before each timed launch.
        restore_value: The names of tensors that are restored after each timed launch.
        pre_hook: A function that is called before each timed launch, in place of those two.
        post_hook: A function that is called after each timed launch, in place of restoring.
        warmup: Milliseconds to warm up for. Triton has deprecated this and the next two.
        rep: Milliseconds to time for.
        use_cuda_graph: Whether to time through a CUDA graph.
        do_bench: A function `(launch, quantiles)` that returns milliseconds, the median first.
        cache_results: Whether to keep the timings in Triton's cache folder, for later runs and
            other processes. Unlike in Triton, this is on by default.
        constraints: Expressions over the arguments in `key` and the configs' settings, such as
            "N % BLOCK_N == 0". A config is neither timed nor launched where one is false.

    Returns:
        A decorator, which returns a `triton.runtime.Autotuner`.

    Raises:
        InputError: Triton is not installed, or a constraint is not valid. A launch raises it if
            no config meets the constraints.

    Example::

        @ms.autotune(configs, key=["M", "N", "K"])
        @triton.jit
        def matmul(a, b, c, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr): ...
    """
    if find_spec("triton") is None:
        raise InputError("autotune needs the package triton: pip install triton")
    from mlp_select.tuning.triton_autotuner import LearningAutotuner

    def decorate(kernel: Any) -> LearningAutotuner:
        return LearningAutotuner(
            kernel,
            configs,
            key,
            reset_to_zero,
            restore_value,
            pre_hook=pre_hook,
            post_hook=post_hook,
            prune_configs_by=prune_configs_by,
            warmup=warmup,
            rep=rep,
            use_cuda_graph=use_cuda_graph,
            do_bench=do_bench,
            cache_results=cache_results,
            constraints=constraints,
        )

    return decorate
