"""Which column holds the measurement, in what unit, and how that becomes a speed."""

import re
from collections.abc import Mapping, Sequence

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
# A name that ends in one of these words is that of an identifier, a count or a ratio.
_IDENTIFIER = "(sol|solution|kernel|algo|config|tile|row|run)?(idx|index|indices|ids?)|uid|hash|sol"
_COUNT = re.compile(
    "counts?|calls|number|num|layer|rank|seed|samples|iters?|iterations|reps|repeats|workspace|bytes"
)
_IDENTIFIER_OR_RATIO = re.compile(f"{_IDENTIFIER}|ratio|speedup|gain|percent|pct|efficiency|diff")


def words_of(name: str) -> list[str]:
    """Return the words of a column's name in lower case, with `GFLOP/s` as the one word gflops."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|([MUN]S|ID)$)", " ", name[:200])
    text = text.casefold().replace("\u03bc", "u")
    text = re.sub(r"([mgt]) ?flops?([/_ ]|[_ ]per[_ ])s(ec)?\b", r"\1flops", text)
    return re.findall(r"[a-z]+", text)


def stated_unit(name: str) -> str | None:
    return next((_UNIT_WORDS[word] for word in words_of(name) if word in _UNIT_WORDS), None)


def is_no_time(name: str) -> bool:
    """Return whether a column is named as an index, a count or a ratio.

    A number in the name, as in `solution_index_7` or `rank2`, makes it the name of one kernel.

    >>> [is_no_time(x) for x in ("tuned_solution_idx", "num_calls", "time_ratio", "indexed_us")]
    [True, True, True, False]
    """
    if not (words := words_of(name)) or re.search(r"\d\W*$", name):
        return False
    is_count = "%" in name or words[0] == "num" or bool(_COUNT.fullmatch(words[-1]))
    is_per_count = "per" in words or "/" in name or stated_unit(name)  # As `ms_per_iter` is.
    return (is_count and not is_per_count) or bool(_IDENTIFIER_OR_RATIO.fullmatch(words[-1]))


def _possible_units(name: str) -> Sequence[str]:
    words = words_of(name)
    if is_no_time(name):
        return []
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
    """Return whether a name is like `mean time (us)`, and not like `cublas_us` with its kernel."""
    known = {*_UNIT_WORDS, *_TIME_WORDS, *_RATE_WORDS, *_SIDE_WORDS, *_FILLER_WORDS}
    words = words_of(name)
    is_plain = words in _PLAIN_NAMES or known.issuperset(words)
    return is_measurement(name) and is_plain and not re.search(r"\d", name)


def is_main_measurement(name: str) -> bool:
    """Return whether a name is that of the time or the rate itself, and not of its spread."""
    return names_only_a_measurement(name) and _SIDE_WORDS.isdisjoint(words_of(name))


def is_rate(unit: str | None) -> bool:
    return unit in _GFLOPS


def ask_for_unit() -> str:
    return f"pass {option('unit')} ({', '.join(UNITS)})"


def measurement_among(names: Mapping[int, str], unit: str | None) -> tuple[int, str]:
    """Return the column that holds the measurement, and its unit. A rate goes before a time."""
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


def as_speed(values: np.ndarray, unit: str, work: np.ndarray) -> np.ndarray:
    """Return work per second in float32. Whatever is no measurement, such as -1, is unchanged."""
    is_timing = (values > 0) & (values < np.inf)
    with np.errstate(over="ignore"):
        speed = values.astype(np.float32)
        if unit in _GFLOPS:
            np.multiply(values, _GFLOPS[unit], out=speed, where=is_timing)
        else:
            np.divide(work / _SECONDS[unit], values, out=speed, where=is_timing)
    return speed
