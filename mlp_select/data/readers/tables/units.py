"""Which column holds the measurement, in what unit, and that as GFLOP/s."""

import re
from collections.abc import Sequence

import numpy as np

from mlp_select.errors import InputError, first_few, option, quote

_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_GFLOPS = {"mflops": 1e-3, "gflops": 1.0, "tflops": 1e3}
UNITS = (*_SECONDS, *_GFLOPS)

_PREFIXES = {"": "s", "m": "ms", "milli": "ms", "u": "us", "micro": "us", "n": "ns", "nano": "ns"}
_UNIT_WORDS = {unit: unit for unit in UNITS} | {
    prefix + stem: unit
    for prefix, unit in _PREFIXES.items()
    for stem in ("sec", "secs", "second", "seconds")
}
_TIME_WORDS = {"time", "latency", "duration", "runtime", "elapsed"}
_RATE_WORDS = {"rate", "speed", "perf", "performance", "throughput"}
_SIDE_WORDS = {"std", "stdev", "stddev", "err", "error", "min", "max", "cpu", "compile", "gb"}
_FILLER_WORDS = {"mean", "avg", "average", "median", "best", "kernel", "gpu", "exec", "total", "in"}
_PLAIN_NAMES = (["value"], ["result"])


def words_of(name: str) -> list[str]:
    text = re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|[MUN]S$)", " ", name[:200])
    text = text.casefold().replace("\u03bc", "u")
    text = re.sub(r"([mgt]) ?flops?([/_ ]|[_ ]per[_ ])s(ec)?\b", r"\1flops", text)
    return re.findall(r"[a-z]+", text)


def stated_unit(name: str) -> str | None:
    return next((_UNIT_WORDS[word] for word in words_of(name) if word in _UNIT_WORDS), None)


def _possible_units(name: str) -> Sequence[str]:
    words = words_of(name)
    if unit := stated_unit(name):
        return [unit]
    if _TIME_WORDS.intersection(words):
        return list(_SECONDS)
    if _RATE_WORDS.intersection(words):
        return list(_GFLOPS)
    return UNITS if words in _PLAIN_NAMES else []


def is_measurement(name: str) -> bool:
    return bool(_possible_units(name))


def names_only_a_measurement(name: str) -> bool:
    """As `mean time (us)` does, while `cublas_us` also names a kernel."""
    known = {*_UNIT_WORDS, *_TIME_WORDS, *_RATE_WORDS, *_SIDE_WORDS, *_FILLER_WORDS}
    words = words_of(name)
    is_plain = words in _PLAIN_NAMES or known.issuperset(words)
    return is_measurement(name) and is_plain and not re.search(r"\d", name)


def ask_for_unit() -> str:
    return f"pass {option('unit')} ({', '.join(UNITS)})"


def measurement_among(names: dict[int, str], unit: str | None) -> tuple[int, str]:
    """The column that holds the measurement, and its unit. A rate goes before a time."""
    if not names:
        raise InputError("no column holds a time or a rate; name it like time_us or gflops")
    main = [i for i in names if _SIDE_WORDS.isdisjoint(words_of(names[i]))] or list(names)
    if unit is None:
        units = {i: stated for i in main if (stated := stated_unit(names[i]))}
    else:
        units = {i: unit for i in main if unit in _possible_units(names[i])}
    fitting = [i for i in units if units[i] in _GFLOPS] or list(units)
    listed = first_few(quote(names[i]) for i in fitting or main)
    if len(fitting) > 1:
        raise InputError(f"the columns {listed} could each be the measurement; keep one")
    if not fitting and unit:
        raise InputError(f"{option('unit')} {unit} does not fit the column {listed}")
    if not fitting:
        raise InputError(f"the column {listed} has no unit; {ask_for_unit()}")
    return fitting[0], units[fitting[0]]


def as_gflops(values: np.ndarray, unit: str, flops: np.ndarray) -> np.ndarray:
    """In float32. -1, 0 and whatever else is no measurement pass through unchanged."""
    is_timing = (values > 0) & (values < np.inf)
    with np.errstate(over="ignore"):
        speed = values.astype(np.float32)
        if unit in _GFLOPS:
            np.multiply(values, _GFLOPS[unit], out=speed, where=is_timing)
        else:
            np.divide(flops * (1e-9 / _SECONDS[unit]), values, out=speed, where=is_timing)
    return speed
