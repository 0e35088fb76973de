"""What timings of a Triton kernel hold for: its source, its GPU, and the compiler."""

import hashlib
import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import triton

from mlp_select.gemm.device import Device


def layers_of(kernel: Any) -> Iterator[Any]:
    """Yield a kernel and what it wraps: any heuristics, the jitted function, the Python one."""
    while kernel is not None:
        yield kernel
        kernel = None if inspect.isfunction(kernel) else getattr(kernel, "fn", None)


def _referenced(function: Any) -> Iterator[tuple[str, Any]]:
    """Yield the outside values that a Python function names, also as attributes of a module."""
    found = inspect.getclosurevars(function)
    for name, value in sorted({**found.globals, **found.nonlocals}.items()):
        if not isinstance(value, ModuleType):
            yield name, value
        elif value.__name__.partition(".")[0] != "triton":
            yield from ((x, vars(value)[x]) for x in function.__code__.co_names if x in vars(value))


def _sources(kernel: Any, seen: set[int]) -> Iterator[str]:
    """Yield the source of a kernel, of the jitted functions that it calls, and of its constants.

    Triton's own `cache_key` is not used, since it changes when the kernel moves to another line.
    """
    seen.add(id(kernel))
    *_, function = layers = list(layers_of(kernel))
    source = next((x.src for x in layers if hasattr(x, "src")), None)
    if source is None:
        with suppress(OSError, TypeError):
            source = inspect.getsource(function if inspect.isfunction(function) else type(function))
    yield str(source)
    for name, value in _referenced(function) if inspect.isfunction(function) else ():
        if isinstance(value, triton.language.constexpr):
            yield f"{name} = {value.value}"
        elif isinstance(value, triton.KernelInterface) and id(value) not in seen:
            yield from _sources(value, seen)


def current_device() -> Device:
    """Return the GPU that Triton would launch on, as far as its driver tells."""
    architecture, model, cu_count = "", "", None
    with suppress(RuntimeError, AttributeError, ImportError):  # Not every driver has all of these.
        driver = triton.runtime.autotuner.driver.active
        target = driver.get_current_target()
        architecture = f"sm{target.arch}" if target.backend == "cuda" else str(target.arch)
        index = driver.get_current_device()
        cu_count = driver.utils.get_device_properties(index).get("multiprocessor_count")
        model = driver.get_device_interface().get_device_name(index)
    return Device(architecture, model, cu_count)


def compiler_switches() -> tuple[object, ...]:
    """Return the settings of this moment that change the machine code of every kernel."""
    variables = import_module("triton._C.libtriton").get_cache_invalidating_env_vars()
    knobs = triton.knobs
    return *sorted(variables.items()), knobs.runtime.debug, knobs.language.default_fp_fusion


def _build() -> Iterator[str]:
    """Yield what tells builds of Triton apart, as in the key of its own cache."""
    yield triton.__version__
    # The function has moved between versions.
    homes = map(import_module, ("triton.runtime.cache", "triton.compiler.compiler"))
    yield next(home for home in homes if hasattr(home, "triton_key")).triton_key()
    with suppress(RuntimeError, AttributeError, ImportError):  # This has the assembler's version.
        target = triton.runtime.autotuner.driver.active.get_current_target()
        yield triton.compiler.make_backend(target).hash()


def timings_folder(kernel: Any, name: str, device: Device, setting: object) -> Path:
    """Return the folder in Triton's cache for this kernel on this GPU, in some further setting."""
    facts = [*_sources(kernel, set()), *_build(), device.label, setting]
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    words = re.sub(r"\W+", "-", f"{name[:100]} {device.architecture}", flags=re.ASCII).strip("-")
    return Path(triton.knobs.cache.dir, "mlp-select", f"{words}-{digest}")
