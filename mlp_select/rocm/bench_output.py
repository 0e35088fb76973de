"""Parse the output of `hipblaslt-bench` into one record a row, with its build and its GPU.

hipBLASLt's tuning file and override file have the same columns.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce
from typing import Protocol

from mlp_select.errors import InputError, within
from mlp_select.files.text import log_number, plain_spaces, whole, without_colours
from mlp_select.problems.elements import element_type
from mlp_select.problems.kernel import Kernel, index_name, launched
from mlp_select.problems.problem_type import Device, Problem, plain_architecture
from mlp_select.problems.sizes import Size
from mlp_select.rocm.call import PROBLEM_ARGUMENTS, call_problem, call_size
from mlp_select.rocm.stock.conditions import device_named

HEADER = re.compile(r"transA, ?(?:\w+, ?)*transB\b|transB, ?(?:\w+, ?)*transA\b")
TUNING_FILE = re.compile(r"(?<!\w )Git Version: *(\S*)")  # The first line of such a file.

# Optional columns that change how a solution is launched, and the name of each as a setting.
LAUNCH_ARGUMENTS = {"splitk": "splitK", "wgm": "wgm"}
INDEX_COLUMNS = ("solution_index", "soulution_index")  # ROCm 6.4 misspells it.

# A result is wrong above this relative error or share of wrong elements, as in aiter's tuner.
MOST_ERROR = 0.05

# ROCm 6.4 writes and reads these 37 fields by position, with no header.
TUNING_FILE_COLUMNS = (
    *("transA", "transB", "grouped_gemm", "batch_count", "m", "n", "k", "alpha", "lda", "stride_a"),
    *("beta", "ldb", "stride_b", "ldc", "stride_c", "ldd", "stride_d", "a_type", "b_type"),
    *("c_type", "d_type", "compute_type", "scaleA", "scaleB", "scaleC", "scaleD", "amaxD"),
    *("activation_type", "bias_vector", "bias_type", "rotating_buffer", "hipblaslt-Gflops"),
    *("hipblaslt-GB/s", "us", "solution_index", "gcnArchName", "CUs"),
)
# hipBLASLt matches a call to a row of the override file by these alone. Strides and the epilogue
# are not among them, so one row meets every call of that size and those types.
OVERRIDE_KEY = (
    *("transA", "transB", "batch_count", "m", "n", "k"),
    *("a_type", "b_type", "c_type", "compute_type"),
)


_BUILD = re.compile(r"hipBLASLt (git )?version: (\S+)")
_TARGET = re.compile(r"Target device ID is (\d+)")
# Such as "Device ID 0 : AMD Instinct MI300X VF gfx942:sramecc+:xnack- (PCI Chip ID: 0x74b5)".
_DEVICE = re.compile(r"Device ID (\d+) : (.{0,200}?) ?(gfx\w+(?:-\w+)*)")
_CHIP = re.compile(r"PCI Chip ID: 0x([0-9a-fA-F]{1,4})\b")


@dataclass(frozen=True)
class Banner:
    """What the banner has said so far."""

    device: Device = field(default_factory=Device)
    build: str = ""  # The git revision, or else the version number.
    target: str = ""  # The number of the device in use. Older releases list every device.

    def after(self, line: str) -> "Banner":
        """Return the banner with what this line adds, or this very object if it adds nothing."""
        if found := _BUILD.search(line):
            device = replace(self.device, revision=found[2] if found[1] else "")
            return replace(self, device=device, build=found[2])
        if found := _TARGET.search(line):
            return replace(self, target=found[1])
        if (found := _DEVICE.search(line)) and self.target in ("", found[1]):
            names = tuple(f"Device {chip.lower():0>4}" for chip in _CHIP.findall(line))
            device = device_named(found[2], found[3])
            return replace(self, device=replace(device, names=names, revision=self.device.revision))
        return self


def banner_device(lines: Iterable[str]) -> Device:
    """Return the GPU and the build that the bench's output names, even if it has no row."""
    return reduce(Banner.after, map(without_colours, lines), Banner()).device


_UNNAMED = Kernel("")
_FIXED_HEADER = tuple(name.lower() for name in TUNING_FILE_COLUMNS)
_RANK = re.compile(r"\[(?:rank ?\d+|\d+,\d+)\]|^\s*\d+: ")  # torchrun, mpirun and srun add these.
_COLUMN = re.compile(r" ?[\w/.()%-]+\s*")
_POSITION = re.compile(r"\[(\d{1,9})\]: ?$")
_ROW = re.compile(r"(?<!\w)[NTC], ?[NTC],")
_KERNEL = re.compile(r"--(Solution index|Solution name|kernel name):(.*)")
_SUPPORTED = re.compile(r"Is supported (\d{1,9}) / Total solutions: (\d{1,9})")
_SKIP = re.compile(r"Skip solution: (\d{1,9})(?:.*solution index = (\d{1,9}))?")
_MOST_ERROR_IN_8_BITS = 0.25  # An output with two bits of mantissa rounds by up to an eighth.


class NoteTaker(Protocol):
    """Whatever keeps notes on the lines that are dropped or doubted."""

    def add(self, kind: str, line: int = 0) -> None: ...


@dataclass(frozen=True)
class BenchRow:
    """The result of running one solution on one size."""

    arguments: Mapping[str, str]  # Every column, by its name in lower case.
    problem: Problem  # It includes the device and the build's revision.
    size: Size
    kernel: Kernel  # Its name is empty if the output gives neither a name nor an index.
    gflops: float  # NaN if the output gives none.
    microseconds: float
    failed: bool  # The result was checked, and is wrong.
    position: int | None  # The `[n]` that counts a run's candidates. It is not a solution index.
    skipped: bool = False  # The bench skipped it as slow, so it has no time.
    in_winner_block: bool = False  # It stands under "Winner:", and repeats an earlier row.
    in_tuning_file: bool = False
    run: int = 0  # The number of "Is supported" lines before it.
    offered: tuple[int, int] = (
        0,
        0,
    )  # The supported and the total solutions of the last such line.
    line: int = 0

    @property
    def is_checked(self) -> bool:
        """Whether the result was compared with the CPU's."""
        return any(self.arguments.get(name) for name in ("norm_error", "atol", "rtol"))


def _is_wrong(call: Mapping[str, str]) -> bool:
    if any(call.get(name, "").lower() == "failed" for name in ("atol", "rtol")):
        return True
    is_narrow = element_type(call.get("d_type", "f32")).bytes <= 1
    error = log_number(call.get("norm_error") or "0")
    return not abs(error) <= (_MOST_ERROR_IN_8_BITS if is_narrow else MOST_ERROR)


@lru_cache(maxsize=1024)
def _problem(values: tuple[str | None, ...], device: Device) -> Problem:
    call = {x: value for x, value in zip(PROBLEM_ARGUMENTS, values, strict=True) if value}
    return replace(call_problem(call), device=device)


@lru_cache(maxsize=1 << 16)
def _kernel(name: str, index: int | None, split: str, mapping: str, build: str) -> Kernel:
    """Build a row's kernel. A split or workgroup mapping of 0 means the solution's own."""
    given = zip(LAUNCH_ARGUMENTS.values(), (split, mapping), strict=True)
    launch = ",".join(f"{x}={value}" for x, value in given if value not in ("", "0"))
    if not name and index is None:
        return _UNNAMED
    kernel = Kernel(
        launched(name or index_name(index or 0, build), launch), index=index, launch=launch
    )
    if split.isdecimal() and whole(split):
        return replace(kernel, shape=kernel.shape._replace(split=whole(split)))
    return kernel


def _columns(line: str) -> tuple[list[str], int | None]:
    """Return a header's names and its `[n]`, without a prefix from a CI system or a launcher."""
    cells = line.rstrip(", \n").split(",")
    start = max((i for i, x in enumerate(cells) if not _COLUMN.fullmatch(x)), default=0)
    first = re.split(r"[^\w/.-]", cells[start].strip())[-1]
    position = _POSITION.search(cells[start].strip().removesuffix(first))
    names = [name.strip().lower() for name in (first, *cells[start + 1 :])]
    return names, int(position[1]) if position else None


@dataclass
class _Stream:
    """The parser's state for the output of one process."""

    log: NoteTaker | None
    header: list[str] = field(default_factory=list)
    position: int | None = None
    banner: Banner = field(default_factory=Banner)
    is_tuning_file: bool = False
    in_winner_block: bool = False
    run: int = 0
    offered: tuple[int, int] = (0, 0)
    last: BenchRow | None = None
    is_open: bool = False  # The lines that name the kernel of `last` may still come.
    named: dict[str, str] = field(default_factory=dict)

    def _note(self, kind: str, number: int) -> None:
        if self.log is not None:
            self.log.add(kind, number)

    def _call(self, line: str) -> dict[str, str] | None:
        """Return a row's values by column, or None if the line is no whole row."""
        cells = [cell.strip() for cell in line.split(",")]
        header = self.header or (_FIXED_HEADER if self.is_tuning_file else ())
        for start in range(len(cells) - len(header) + 1 if header else 0):
            first = re.split(r"[\s:\]|>]", cells[start])[-1]
            call = dict(zip(header, (first, *cells[start + 1 :]), strict=False))
            if {call.get("transa"), call.get("transb")} <= {"N", "T", "C"}:
                return call
        return None

    def _is_cut(self, call: Mapping[str, str]) -> bool:
        """Return whether a last line with no line end may have lost digits that are used."""
        column, value = list(call.items())[-1]
        before = self.last.arguments.get(column, "") if self.last else ""
        is_used = column in (*INDEX_COLUMNS, "hipblaslt-gflops", "cus", "norm_error", "atol")
        return is_used and not (before and len(value) >= len(before))

    def _open(self, call: dict[str, str], number: int) -> None:
        if not self.is_tuning_file and not {"hipblaslt-gflops", "us"} & call.keys():
            raise InputError("the header has no column hipblaslt-Gflops")
        device = self.banner.device
        if "gcnarchname" in call or "cus" in call:
            architecture = plain_architecture(call.get("gcnarchname", ""))
            device = Device(architecture, cu_count=whole(call.get("cus") or "0") or None) | device
        size, microseconds = call_size(call), log_number(call.get("us", ""))
        gflops = log_number(call.get("hipblaslt-gflops", ""))
        if "hipblaslt-gflops" not in call and microseconds > 0:
            gflops = 2e-3 * math.prod(size) / microseconds
        problem = _problem(tuple(map(call.get, PROBLEM_ARGUMENTS)), device)
        self.last = BenchRow(
            *(call, problem, size, _UNNAMED, gflops, microseconds, _is_wrong(call)),
            position=self.position,
            in_winner_block=self.in_winner_block,
            in_tuning_file=self.is_tuning_file,
            run=self.run,
            offered=self.offered,
            line=number,
        )
        self.is_open, self.in_winner_block, self.named = True, False, {}

    def close(self) -> Iterator[BenchRow]:
        """Yield the open row, now that no more lines can name its kernel."""
        if self.last is None or not self.is_open:
            return
        self.is_open, call = False, self.last.arguments
        given = self.named.get("Solution index") or next(
            filter(None, map(call.get, INDEX_COLUMNS)), ""
        )
        with within(f"line {self.last.line}: the solution index"):
            index = whole(given or "-1")
        name = self.named.get("Solution name") or call.get("solution_name", "")
        launch = (call.get(x, "") for x in LAUNCH_ARGUMENTS)
        kernel = _kernel(name, index if index >= 0 else None, *launch, self.banner.build)
        yield replace(self.last, kernel=kernel)

    def _skip(self, found: re.Match[str], number: int) -> Iterator[BenchRow]:
        """Yield a skipped solution. Its size is the last row's, as a run never skips its first."""
        if self.last is None or self.last.run != self.run:
            self._note("unnamed_skip", number)
            return
        kernel = _kernel("", int(found[2]) if found[2] else None, "", "", self.banner.build)
        untimed = replace(self.last, gflops=math.nan, microseconds=math.nan, failed=False)
        yield replace(untimed, kernel=kernel, position=int(found[1]), skipped=True, line=number)

    def _heading(self, line: str) -> None:
        if found := _SUPPORTED.search(line):
            self.run, self.offered = self.run + 1, (int(found[1]), int(found[2]))
        elif found := TUNING_FILE.search(line):
            self.is_tuning_file, self.header = True, []
            self.banner = Banner(Device(revision=found[1]), build=found[1])
        elif (banner := self.banner.after(line)) is not self.banner:
            self.banner, self.is_tuning_file = banner, False
        elif line.rstrip().endswith("Winner:"):
            self.in_winner_block = True

    def feed(self, line: str, number: int, is_ended: bool) -> Iterator[BenchRow]:
        """Take the next line, and yield the rows that it completes."""
        if "--" in line and (found := _KERNEL.search(line)):
            if is_ended:
                self.named[found[1]] = plain_spaces(found[2])
                if self.named[found[1]] != found[2].strip():
                    self._note("odd_spaces", number)
            if found[1] == "kernel name":
                yield from self.close()
        elif "transA" in line and HEADER.search(line):
            yield from self.close()
            self.header, self.position = _columns(line)
        elif (call := self._call(line)) and (is_ended or not self._is_cut(call)):
            yield from self.close()
            with within(f"line {number}"):
                self._open(call, number)
        elif (self.header or self.is_tuning_file) and _ROW.search(line):
            yield from self.close()
            self._note("cut_row", number)
        elif found := _SKIP.search(line):
            yield from self.close()
            yield from self._skip(found, number)
        else:
            if "ersion: " in line or "Is supported" in line:
                yield from self.close()
            self._heading(line)


def parse_bench(lines: Iterable[str], log: NoteTaker | None = None) -> Iterator[BenchRow]:
    """Yield each row as soon as it is whole. Lines may have prefixes, and ranks may be mixed.

    >>> lines = ["[0]:transA,transB,m,n,k,us", "T,N,64,32,16,2.5", "--Solution index: 7"]
    >>> (row,) = parse_bench(lines)
    >>> row.size, row.kernel.index, row.microseconds
    ((64, 32, 1, 16), 7, 2.5)
    """
    streams: dict[str, _Stream] = defaultdict(lambda: _Stream(log))
    has_line_ends = False
    for number, line in enumerate(lines, start=1):
        is_ended = line.endswith("\n") or not has_line_ends
        has_line_ends |= line.endswith("\n")
        line = without_colours(line)
        rank = _RANK.search(line, 0, 100)
        yield from streams[rank[0] if rank else ""].feed(line, number, is_ended)
    for stream in streams.values():
        yield from stream.close()
