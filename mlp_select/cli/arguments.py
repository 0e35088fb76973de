"""Arguments that several commands share."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlp_select.cli.output import warn_about
from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.reading import read_benchmarks
from mlp_select.data.screening import drop_unrun_sizes, exclude
from mlp_select.data.simulation import simulate
from mlp_select.data.workload import read_workload, weighted_by
from mlp_select.errors import InputError

log = logging.getLogger(__name__)


def simulated_data(data: Sequence[str]) -> Benchmarks | None:
    """The built-in example, if `data` asks for it and no file has that name."""
    if len(data) > 1 or data[0].partition(":")[0] != "simulated" or Path(data[0]).exists():
        return None
    if not (extent := re.fullmatch(r"simulated(?::(\d+)x(\d+))?", data[0])):
        raise InputError(f"{data[0]}: expected simulated:SIZESxKERNELS, such as simulated:500x32")
    return simulate(*(int(count) for count in extent.groups() if count))


def read_data(data: Sequence[str], options: Mapping[str, Any]) -> Benchmarks:
    if (benchmarks := simulated_data(data)) is None:
        benchmarks = read_benchmarks(data, **options)
    else:
        log.warning("this data is simulated, and describes no real GPU")
        benchmarks = drop_unrun_sizes(exclude(benchmarks, options.get("exclude", ())))
        if workload := options.get("workload"):
            benchmarks = weighted_by(benchmarks, read_workload(workload), str(workload))
    warn_about(benchmarks.notes)
    return benchmarks
