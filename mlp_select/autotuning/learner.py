"""A `Tuner` that never stops the program which it tunes."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from numbers import Number
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from mlp_select.errors import InputError
from mlp_select.gemm.device import Device
from mlp_select.gemm.kernels import Kernel
from mlp_select.tuning.tuner import Tuner

log = logging.getLogger(__name__)

T = TypeVar("T")

_FLAT_TUPLE = re.compile(r"\([\w ,.-]*\)")


def _setting(value: object) -> object:
    """Return a config's value in a form that comes back unchanged from a kernel's name."""
    value = getattr(value, "value", value)  # This unwraps a `tl.constexpr` or an enum.
    if value is None or isinstance(value, Number) or _FLAT_TUPLE.fullmatch(str(value)):
        return value
    return quote(str(value), safe="<>/")


def kernel_of(config: Any) -> Kernel:
    """Return a `triton.Config` as a kernel. Configs that differ in their hooks stay apart."""
    settings = {name: _setting(x) for name, x in config.all_kwargs().items()}
    if config.pre_hook is not None:
        settings["pre_hook"] = getattr(config.pre_hook, "__name__", type(config.pre_hook).__name__)
    return Kernel(settings=settings)


class Learner:
    """The tuner of one Triton kernel on one GPU.

    It takes in configs that a pruning function makes up. If its folder cannot be read or written,
    or a key has more categories than a space can hold, it warns and starts afresh in memory.
    """

    def __init__(self, dims: Sequence[str], device: Device, folder: Path | None) -> None:
        self._dims, self._device, self.folder = dims, device, folder
        self._kernels: dict[str, Kernel] = {}
        self._tuner: Tuner | None = None

    def add(self, kernels: Iterable[Kernel]) -> None:
        """Make these kernels known, if they are not yet."""
        if new := {x.name: x for x in kernels if x.name not in self._kernels}:
            self._kernels |= new
            self._tuner = None

    def _attempt(self, action: Callable[[Tuner], T]) -> T:
        if self._tuner is None:
            kernels = list(self._kernels.values())
            self._tuner = Tuner(kernels, dims=self._dims, timings=self.folder, device=self._device)
        return action(self._tuner)

    def call(self, action: Callable[[Tuner], T]) -> T:
        """Return what `action` returns for the tuner."""
        try:
            return self._attempt(action)
        except (OSError, InputError) as error:
            log.warning("autotune goes on without its earlier timings, and keeps none: %s", error)
            self.folder = self._tuner = None
            return self._attempt(action)
