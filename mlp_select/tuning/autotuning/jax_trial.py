"""Trying a JAX function's configs on one call's inputs: compile, check the result, and time."""

import logging
import math
import numbers
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlp_select.errors import InputError, option, quote
from mlp_select.problems.kernel_list import KernelList
from mlp_select.tuning.autotuning.core import KeySearch
from mlp_select.tuning.autotuning.jax_call import Call

log = logging.getLogger(__name__)

# A result may be off by this share, by the bits of mantissa in the least precise type that the call
# has. Each is well above what another order of summing gave, and below what one lost block does.
_TOLERANCES = {52: 1e-9, 23: 1e-4, 10: 5e-3, 7: 2e-2}
_ACCELERATOR_TOLERANCE = 1e-2  # A GPU or a TPU multiplies float32 with 10 or 7 bits by default.

# These were set by judgement, and checked with benchmarks/autotune_jax.py.
_BATCH = min(max(os.cpu_count() or 1, 2), 8)  # This many configs are compiled at once.
_SAMPLE_SECONDS = 5e-4  # A sample has calls for this long, so that waiting for them counts little.
_LEAST_SAMPLES = 3
_MOST_SAMPLES = 15
_SECONDS_FOR_A_CONFIG = 0.01  # More than the least samples are taken until this has passed.
_LOSER = 1.5  # A config gets no second sample if its first takes this many times the best time.
_CLEAR_LOSER = 3  # It gets none if its first call does, and lasts for `_SECONDS_FOR_A_CONFIG`.
_CLOSE = 1.15  # A config within this factor of the best is timed again beside it.
_MOST_CLOSE = 3
_CONFIRMATIONS = 2  # With the first timing these make three, of which the tuner takes the median.
_FIRST_IN_ORDER = 20  # After this many have failed, the first config that runs is sought at random.
_MOST_FAILURES = 300

_OTHER_PLATFORM = re.compile("Only interpret mode is supported|not found for platform")
_ONE_AT_A_TIME = threading.RLock()  # No two threads may time at once.


@dataclass(frozen=True)
class Checks:
    """The arguments of `autotune` that say how a JAX function is checked and timed."""

    inputs: Any = None
    reference: Callable[..., Any] | None = None
    rtol: float | None = None
    timer: Callable[["Launch"], float] | None = None


@dataclass(frozen=True)
class Launch:
    """What a `timer` is given. A call runs the compiled config once, and waits for its result."""

    config: Mapping[str, Any]
    start: Callable[[], Any]  # This does not wait.

    def __call__(self) -> Any:
        return jax.block_until_ready(self.start())


class WrongResult(InputError):
    """A config's result is not the expected one."""


def must_recur(error: Exception) -> bool:
    """Return whether a config will fail like this again. A lack of memory may pass."""
    is_on_chip = re.search("vmem|smem|shared memory", str(error), re.IGNORECASE)
    lacks_memory = "RESOURCE_EXHAUSTED" in str(error) and not is_on_chip
    return not (lacks_memory or isinstance(error, MemoryError | OSError))


def _on_host(result: Any) -> list[np.ndarray]:
    def plain(leaf: Any) -> np.ndarray:
        is_key = jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf)

    return list(map(plain, jax.tree.leaves(result)))


def _is_inexact(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _wide(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.itemsize >= 4 else array.astype(np.float32)


def difference(found: Sequence[np.ndarray], expected: Sequence[np.ndarray], rtol: float) -> str:
    """Return in what a result differs from the expected one, or nothing if it does not.

    A number may be off by `rtol` of itself plus its array's root mean square, since a sum that
    nearly cancels has the error of its terms.

    >>> difference([np.array([1.0, 0.001])], [np.array([1.0, 0.0])], rtol=0.01)
    ''
    >>> difference([np.array([1.0, np.nan])], [np.array([1.0, 0.0])], rtol=0.01)
    'nan in place of 0'
    """
    if (shapes := [x.shape for x in found]) != (wanted := [x.shape for x in expected]):
        return f"the shapes {shapes} in place of {wanted}"
    for own, right in zip(map(_wide, found), map(_wide, expected), strict=True):
        is_close = own == right
        if any(map(_is_inexact, (own, right))) and not is_close.all():
            finite = np.abs(right[np.isfinite(right)], dtype=np.float64)
            # A mask's -1e30 must not excuse every other error.
            usual = (
                finite[finite <= 1e6 * np.median(finite[finite > 0])] if finite.any() else finite
            )
            scale = np.sqrt(np.mean(np.square(usual))) if usual.size else 0
            is_close = np.isclose(own, right, rtol, rtol * scale, equal_nan=True)
        if not is_close.all():
            place = np.argmin(is_close)
            return f"{own.flat[place].item():.6g} in place of {right.flat[place].item():.6g}"
    return ""


def _samples(launch: Launch, calls: int) -> Iterator[float]:
    """Yield the seconds of one call again and again, each time as the mean of this many."""
    while True:
        start = time.perf_counter()
        for _ in range(calls - 1):
            launch.start()
        launch()
        yield (time.perf_counter() - start) / calls


class Trial:
    """The search for one call's config. Use it outside the caller's trace."""

    def __init__(
        self,
        name: str,
        program_of: Callable[[str], Any],
        kernels: KernelList,
        valid: np.ndarray,
        call: Call,
        checks: Checks,
        search: KeySearch,
    ) -> None:
        """`program_of` gives a config's jitted function, and `valid` has the usable positions."""
        self._name, self._program_of, self._kernels, self._valid = name, program_of, kernels, valid
        self._call, self._checks, self._search = call, checks, search
        self._inputs: list[Any] | None = None
        self._expected: list[np.ndarray] | None = None
        self._source = option("reference")  # What gave the expected result.
        self._compiled: dict[str, Any] = {}
        self._first_seconds: dict[str, float] = {}  # The configs that have given a right result.

    def _config(self, name: str) -> dict[str, Any]:
        return self._kernels.config(self._kernels.position(name))

    def _launch(self, name: str) -> Launch:
        return Launch(self._config(name), partial(self._compiled[name], *self._inputs or ()))

    def _lowered(self, name: str) -> Any:
        traced = self._program_of(name).trace(*(inputs := self._inputs or []))
        if len(traced.jaxpr.in_avals) > len(inputs):
            raise InputError(f"{self._name} closes over a traced value; pass that as an argument")
        return traced.lower()

    def _compile(self, names: Iterable[str]) -> None:
        """Trace each config here, where JAX has the caller's settings, and compile side by side."""
        if self._inputs is None:
            self._inputs = self._call.inputs(self._checks.inputs)
        futures: dict[str, Future[Any]] = {}
        with ThreadPoolExecutor(_BATCH) as pool:
            for name in dict.fromkeys(names):
                if name not in self._compiled and name not in self._search.errors:
                    try:
                        lowered = self._lowered(name)
                    except Exception as error:
                        self._search.fail(name, error)
                    else:
                        futures[name] = pool.submit(lowered.compile)
        for name, future in futures.items():
            try:
                self._compiled[name] = future.result()
            except Exception as error:
                self._search.fail(name, error)

    def _run(self, name: str) -> tuple[list[np.ndarray], float] | None:
        """Return a compiled config's result and the seconds that it took, or None if it fails."""
        if name in self._search.errors:
            return None
        try:
            start = time.perf_counter()
            result = self._launch(name)()
            seconds = time.perf_counter() - start
            return _on_host(result), seconds
        except Exception as error:
            self._search.fail(name, error)
            return None

    def _in_order(self) -> Iterator[str]:
        rest = np.random.default_rng(0).permutation(self._valid[_FIRST_IN_ORDER:])
        positions = [*self._valid[:_FIRST_IN_ORDER], *rest[: _MOST_FAILURES - _FIRST_IN_ORDER]]
        return (self._kernels[position].name for position in positions)

    def _first_result(self, beside: Sequence[str]) -> list[np.ndarray]:
        """Return the reference's result, or else that of the first valid config that runs."""
        if (reference := self._checks.reference) is not None:
            self._compile(beside)
            # The reference gets copies, since it may donate them.
            copies = [x.copy() if isinstance(x, jax.Array) else x for x in self._inputs or ()]
            flat = self._call.of_values(reference, "reference")
            with suppress(NameError):  # It has a collective, and so needs the caller's axes.
                return _on_host(flat(*copies))
            return _on_host(self._call.on_each_shard(flat)(*copies))
        for name in self._in_order():
            self._compile([name, *beside])
            if ran := self._run(name):
                self._source, self._first_seconds[name] = f"the first config, {name}", ran[1]
                return ran[0]
            beside = ()
        raise self.first_error()

    def _expect(self, beside: Sequence[str]) -> list[np.ndarray]:
        """Return the right result. The configs `beside` are compiled along with its source."""
        if self._expected is None:
            self._expected = self._first_result(beside)
            # The root or the logarithm of a random number may be NaN, which would check nothing.
            if any(_is_inexact(x) and np.isnan(_wide(x)).any() for x in self._expected):
                self._inputs = self._call.inputs(self._checks.inputs, positive=True)
                self._expected = self._first_result(beside)
        return self._expected

    def _tolerance(self, result: Sequence[np.ndarray]) -> float:
        if self._checks.rtol is not None:
            return self._checks.rtol
        floats = [jnp.finfo(x.dtype) for x in (*self._call.types, *result) if _is_inexact(x)]
        rtol = max((_TOLERANCES.get(x.nmant, 2 * float(x.eps)) for x in floats), default=0)
        is_exact = jax.config.values["jax_default_matmul_precision"] in ("highest", "float32")
        if self._call.device.platform == "cpu" or is_exact or rtol < _TOLERANCES[23]:
            return rtol
        return max(rtol, _ACCELERATOR_TOLERANCE)

    def _right_ones(self, names: Sequence[str]) -> list[str]:
        """Compile these configs, and return those that run and give the right result."""
        expected = self._expect(names)
        self._compile(names)
        for name in names:
            if name in self._first_seconds or not (ran := self._run(name)):
                continue
            if found := difference(ran[0], expected, self._tolerance(ran[0])):
                text = f"{self._name} with {name} gives {found}, which is from {self._source}"
                log.warning("%s; that config is left out", text)
                self._search.fail(name, WrongResult(text))
            else:
                self._first_seconds[name] = ran[1]
        return [name for name in names if name not in self._search.errors]

    def _by_clock(self, name: str) -> float:
        best, first = min(self._search.timed.values(), default=math.inf), self._first_seconds[name]
        if (
            first > max(_CLEAR_LOSER * best, _SECONDS_FOR_A_CONFIG)
            and name not in self._search.timed
        ):
            return first
        launch, end = self._launch(name), time.perf_counter() + _SECONDS_FOR_A_CONFIG
        if (once := next(_samples(launch, 1))) > max(_LOSER * best, _SAMPLE_SECONDS):
            return min(once, first)
        calls = math.ceil(_SAMPLE_SECONDS / max(once, 1e-6))
        samples, taken = _samples(launch, calls), [once] * (calls == 1)
        while len(taken) < _LEAST_SAMPLES or (
            len(taken) < _MOST_SAMPLES and time.perf_counter() < end
        ):
            taken.append(next(samples))
        return median(taken)

    def _time(self, name: str) -> None:
        with _ONE_AT_A_TIME:
            timer = self._checks.timer
            seconds = self._by_clock(name) if timer is None else timer(self._launch(name))
        if seconds is None or seconds == math.inf:
            self._search.fail(name, InputError(f"{option('timer')} gave no time for {name}"))
        elif isinstance(seconds, numbers.Real) and float(seconds) >= 0:
            self._search.tell(name, float(seconds))
        else:
            raise InputError(f"{option('timer')} must return seconds, found {quote(seconds)}")

    def _confirm(self) -> None:
        """Time the leaders again in turns if they are close, so that no lucky timing decides."""
        timed, confirmed = self._search.timed, set[str]()
        while (best := self._search.best()) in timed and best not in confirmed:
            close = sorted(
                (x for x in timed if timed[x] <= _CLOSE * timed[best]), key=timed.__getitem__
            )
            if (
                len(close := list(dict.fromkeys([best, *close]))[:_MOST_CLOSE]) == 1
                and not confirmed
            ):
                return
            for turn in range(_CONFIRMATIONS):
                for name in close[:: (-1) ** (turn + 1)]:
                    if name in timed:
                        self._time(name)
            confirmed.update(close)

    def first_error(self) -> Exception:
        """Return the error of the first config in the list that has one."""
        errors = self._search.errors
        error = errors[min(errors, key=self._kernels.position)]
        assert error is not None
        return error

    def _traces(self, name: str) -> bool:
        try:
            jax.eval_shape(self._program_of(name), *self._call.shapes)
        except Exception as error:
            self._search.fail(name, error)
            return False
        return True

    def _is_for_elsewhere(self, name: str) -> bool:
        """Return whether a settled pick has no code for this device, as in an export for a TPU."""
        if self._compiled or self._search.errors:
            return False
        self._compile([name, *([] if self._checks.reference else [next(self._in_order())])])
        if name in self._compiled or not _OTHER_PLATFORM.search(str(self._search.errors[name])):
            return False
        self._search.errors.clear()
        return True

    def choose(self, was_checked: Callable[[str], bool]) -> str:
        """Time the configs that are worth it, and name the best one whose result is right.

        Raises:
            Exception: Every config has failed, and this is the error of the first.
        """
        search = self._search
        while len(search.errors) < _MOST_FAILURES or search.timed:
            # A selector's pick is only traced, since it may be meant for a device that is not here.
            if search.by_selector and self._checks.reference is None:
                if self._traces(pick := search.by_selector):
                    return pick
                continue
            while names := search.next(_BATCH):
                for name in self._right_ones(names):
                    self._time(name)
                if len(search.errors) >= _MOST_FAILURES:
                    break
            self._confirm()
            # What is left may have failed only in an earlier run, so it gets another try.
            left = (name for name in self._in_order() if name not in search.errors)
            if (best := search.best() or next(left, None)) is None:
                break
            if was_checked(best) or self._is_for_elsewhere(best) or self._right_ones([best]):
                return best
        raise self.first_error()

    def has_checked(self, name: str) -> bool:
        """Return whether a config has given the right result in this trial."""
        return name in self._first_seconds

    def record_failures(self) -> None:
        """Keep the failures that will recur, now that a config has been chosen."""
        wrong = [x for x, error in self._search.errors.items() if isinstance(error, WrongResult)]
        self._search.record_failures(must_recur, wrong)
