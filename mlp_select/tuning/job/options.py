"""The options of `tune` and `check`."""

import math
import numbers
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlp_select.errors import InputError, option, quote
from mlp_select.problems.sizes import DIMENSIONS
from mlp_select.problems.workspace import as_bytes
from mlp_select.training.config import Config, load_config
from mlp_select.tuning.backends.options import BackendOptions

_UNITS = {"h": 3600, "m": 60, "s": 1, "": 1}
_DURATION = r"(\d{1,9}(?:\.\d+)?) *(h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?|$) *"


def as_seconds(name: str, duration: str | float) -> float:
    """Return the seconds of a duration with units. A bare number is seconds.

    >>> as_seconds("budget", "1h 30min"), as_seconds("budget", "45")
    (5400.0, 45.0)
    """
    if isinstance(duration, numbers.Real) and 0 < duration < math.inf:
        return float(duration)
    typed = str(duration).strip().lower()
    seconds = sum(float(x) * _UNITS[unit[:1]] for x, unit in re.findall(_DURATION, typed))
    if not seconds or re.sub(_DURATION, "", typed):
        raise InputError(
            f"{option(name)} must be a time such as 90s or 30m, found {quote(duration)}"
        )
    return seconds


def check_max_timings(count: object) -> None:
    if not isinstance(count, numbers.Integral) or count < 1:
        raise InputError(
            f"{option('max_timings')} must be a whole number from 1 up, found {quote(count)}"
        )


def _dimension(name: str) -> str:
    names = {x.lower(): x for x in DIMENSIONS}
    if name.lower() not in names:
        raise InputError(f"{option('vary')} must be M, N, batch or K, found {quote(name)}")
    return names[name.lower()]


@dataclass(frozen=True)
class TuneOptions(BackendOptions):
    """What `tune` is asked to do. docs/tuning.md explains each field, under its flag."""

    budget: float = 1800  # This is in seconds.
    max_timings: int | None = None
    vary: str | None = None
    restart: bool = False
    config: Config = field(default_factory=Config)

    @classmethod
    def of(cls, **given: Any) -> "TuneOptions":
        """Return the options from values as a user types them. None stands for the default."""
        values = {name: value for name, value in given.items() if value is not None}
        parsers: dict[str, Any] = {
            "budget": lambda x: as_seconds("budget", x),
            "timeout": lambda x: as_seconds("timeout", x),
            "workspace": as_bytes,
            "vary": _dimension,
            "config": lambda x: x if isinstance(x, Config) else load_config(x),
            **dict.fromkeys(("bench", "library", "kernels"), Path),
        }
        check_max_timings(values.get("max_timings", 1))
        return cls(**{x: parsers[x](y) if x in parsers else y for x, y in values.items()})
