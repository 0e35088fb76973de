"""What `tune --restart` sets aside. It stays in the folder under a number, and is not used."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path

TIMINGS, WORKLOAD, SELECTORS = "timings.csv", "workload.csv", "selectors"

# A `Tuner` names its files with twelve hexadecimal digits, so those never match.
_NUMBERED = re.compile(r"(?:timings|workload)-[1-9]\d{0,5}\.csv|selectors-[1-9]\d{0,5}")


def _numbered(path: Path, number: int) -> Path:
    return path.with_name(f"{path.stem}-{number}{path.suffix}")


def set_aside(folder: Path, names: Iterable[str]) -> dict[str, Path]:
    """Give those of these files that exist one new number, in order, and return their paths."""
    taken = [folder / name for name in (TIMINGS, WORKLOAD, SELECTORS)]
    free = (x for x in itertools.count(1) if not any(_numbered(y, x).exists() for y in taken))
    number, paths = next(free), (folder / name for name in names)
    return {path.name: path.rename(_numbered(path, number)) for path in paths if path.exists()}


def is_set_aside(path: Path) -> bool:
    """Return whether a restart gave a file its name, which it did only in a folder of `tune`."""
    signs = (TIMINGS, SELECTORS, f"{SELECTORS}-1", "workload-1.csv")
    return bool(_NUMBERED.fullmatch(path.name)) and any((path.parent / x).exists() for x in signs)


def was_restarted(folder: Path) -> bool:
    """Return whether a folder holds timings that a restart has set aside."""
    return any(map(is_set_aside, folder.glob("timings-*.csv")))
