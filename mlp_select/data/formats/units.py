"""Which column holds the measurement, in what unit, and how that becomes a speed."""

import re
from collections.abc import Sequence

import numpy as np

from mlp_select.errors import option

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


def _spelled_out(name: str) -> str:
    text = re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|([MUN]S|ID)$)", " ", name[:200])
    text = text.casefold().replace("\u03bc", "u")
    return re.sub(r"([mgt]) ?flops?([/_ ]|[_ ]per[_ ])s(ec)?\b", r"\1flops", text)


def words_of(name: str) -> list[str]:
    """Return the words of a column's name in lower case, with `GFLOP/s` as the one word gflops."""
    return re.findall(r"[a-z]+", _spelled_out(name))


def subject_of(name: str) -> list[str]:
    """Return the words and numbers of a name, without those that say "time" or a unit.

    >>> subject_of("cuBLAS 12 latency (ms)"), subject_of("TFLOP/s")
    (['cublas', '12'], [])
    """
    words = re.findall(r"[a-z]+|\d+", _spelled_out(name))
    return [
        x for x in words if not any(x in own for own in (_UNIT_WORDS, _TIME_WORDS, _RATE_WORDS))
    ]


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


def possible_units(name: str) -> Sequence[str]:
    """Return the units that a column of this name can have. There are none if it is no timing."""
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
    return bool(possible_units(name))


def names_only_a_measurement(name: str) -> bool:
    """Return whether a name is like `mean time (us)`, and not like `cublas_us` with its kernel."""
    known = {*_UNIT_WORDS, *_TIME_WORDS, *_RATE_WORDS, *_SIDE_WORDS, *_FILLER_WORDS}
    words = words_of(name)
    is_plain = words in _PLAIN_NAMES or known.issuperset(words)
    return is_measurement(name) and is_plain and not re.search(r"\d", name)


def is_side_measurement(name: str) -> bool:
    """Return whether a name is that of a spread, an extreme, or the time of something else."""
    return not _SIDE_WORDS.isdisjoint(words_of(name))


def is_main_measurement(name: str) -> bool:
    """Return whether a name is that of the time or the rate itself, and not of its spread."""
    return names_only_a_measurement(name) and not is_side_measurement(name)


def is_rate(unit: str | None) -> bool:
    return unit in _GFLOPS


def ask_for_unit() -> str:
    return f"pass {option('unit')} ({', '.join(UNITS)})"


def unit_named(cell: str) -> str | None:
    """Return the unit that a cell names, as `ms` and `TFLOP/s` do. `GB/s` names none of ours."""
    return _UNIT_WORDS.get("".join(words_of(cell)))


def in_unit(values: np.ndarray, own: str, wanted: str) -> np.ndarray:
    """Convert between two units of time, or two of rate. A -1 or a 0 keeps its meaning."""
    scales = _GFLOPS if is_rate(own) else _SECONDS
    return np.where(values > 0, values * (scales[own] / scales[wanted]), values)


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
