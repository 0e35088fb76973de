"""`hipblaslt-bench` output: pairs of a header and its values, each followed by its kernel."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from mlp_select.data.raw_table import UNNAMED, Cell, RawTable, ReadLog, tables_of_cells
from mlp_select.data.readers.client_log import log_number
from mlp_select.data.readers.csv_text import whole
from mlp_select.errors import InputError, within
from mlp_select.files.text import read_lines
from mlp_select.gemm.device import Device
from mlp_select.gemm.problem import Problem, type_label
from mlp_select.gemm.sizes import Size
from mlp_select.tensile.types import element_type

HEADER = "transA,transB,"
_DEVICE = re.compile(r"Device ID \d+ : (.{0,200}?) ?(gfx\w+)")
_BUILD = re.compile(r"hipBLASLt (?:git )?version: (\S+)")
_KERNEL = re.compile(r"\s*--Solution (index|name):\s*(\S+)")
_OFF = ("", "0", "false", "none")
_SWITCHES = {"bias_vector": "bias", "grouped_gemm": "grouped", "gradient": "gradient"}


def call_size(call: Mapping[str, str]) -> Size:
    """From the arguments of one hipBLASLt call, by their names in lower case."""
    if missing := [name for name in "mnk" if name not in call]:
        raise InputError(f"no value for {missing[0]}")
    m, n, batch, k = (whole(call.get(name, "1")) for name in ("m", "n", "batch_count", "k"))
    return m, n, batch, k


def call_problem(call: Mapping[str, str]) -> Problem:
    out = call.get("d_type", "")
    a, b, out = (element_type(call.get(f"{x}_type", out)).label for x in "abd")
    features = [word for name, word in _SWITCHES.items() if call.get(name, "").lower() not in _OFF]
    if any(call.get(f"scale{x}", "").lower() not in _OFF for x in "abcd"):
        features.append("scaled")
    if (activation := call.get("activation_type", "").lower()) not in _OFF:
        features.append(activation)
    if (compute := element_type(call.get("compute_type")).label) not in ("", "fp32", out):
        features.append(compute)
    transposes = (call.get("transa", "") + call.get("transb", "")).upper()
    return Problem(transposes, type_label(a, b, out), epilogue="+".join(features) or "plain")


@dataclass
class _Timing:
    problem: Problem
    size: Size
    speed: float
    is_winner_block: bool
    build: str
    index: str
    name: str = UNNAMED

    @property
    def cell(self) -> Cell:
        """An index means something only within its build."""
        build = f" of build {self.build}" if self.build else ""
        name = self.name or (self.index and f"solution {self.index}{build}")
        return Cell(self.problem, self.size, name, self.speed)


def _timings(path: Path, log: ReadLog) -> list[_Timing]:
    timings: list[_Timing] = []
    header: list[str] = []
    device, build, winner, open_timing = Problem(), "", False, None
    for number, line in enumerate(read_lines(path), start=1):
        if HEADER in line:
            header = [name.strip().lower() for name in line[line.index(HEADER) :].split(",")]
            open_timing = None
        elif header and re.match(r"\s*[NTC], ?[NTC],", line):
            values = [value.strip() for value in line.split(",")]
            if len(values) < len(header) or not (line.endswith("\n") or header[-1].endswith("us")):
                log.add("cut_row", number)
                continue
            call = dict(zip(header, values, strict=False))
            with within(f"line {number}"):
                if "hipblaslt-gflops" not in call:
                    raise InputError("the header has no column hipblaslt-Gflops")
                size, speed = call_size(call), log_number(call["hipblaslt-gflops"])
            index = call.get("solution_index") or call.get("soulution_index", "")
            open_timing = _Timing(call_problem(call) | device, size, speed, winner, build, index)
            timings += [open_timing] * log.admits(size, number)
            winner = False
        elif (found := _KERNEL.match(line)) and open_timing and line.endswith("\n"):
            setattr(open_timing, found[1], found[2])
        elif found := _DEVICE.search(line):
            device = Problem(device=Device(found[2], found[1].split(" ")[-1]))
        elif found := _BUILD.search(line):
            build = found[1]
        elif line.strip() == "Winner:":
            winner = True
    return timings


def _cells(timings: list[_Timing], log: ReadLog) -> Iterator[Cell]:
    previous = None
    for timing in timings:
        cell = timing.cell
        if timing.is_winner_block and previous == (cell.problem, cell.size):
            log.add("winner_repeat")
            continue
        log.add("unnamed_kernel", count=cell.kernel == UNNAMED)
        previous = (cell.problem, cell.size)
        yield cell._replace(problem=cell.problem | Problem(unit="per-device"))


def read_bench_log(path: Path, log: ReadLog) -> list[RawTable]:
    return tables_of_cells(_cells(_timings(path, log), log), "baseline", log)
