"""Read the files in which vLLM keeps the tuned settings of its fused experts kernel.

A file is for one shape, device and data type, which its name states. It maps token counts to the
settings that won there, and holds no times.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mlp_select import limits
from mlp_select.data.formats.reader import Cell, NotBenchmarks, refused_as, tables_of_cells
from mlp_select.data.long_table import LongTable
from mlp_select.data.notes import ReadLog
from mlp_select.errors import InputError, quote, within
from mlp_select.files.text import plain_path, read_lines, read_text, whole
from mlp_select.problems import epilogue
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.problems.sizes import INT32_MAX

DIMENSIONS = ("experts", "intermediate", "tokens")
FAMILY = "fused_moe"
UNQUANTIZED = "unquantized"  # The type of a file that names none, which serves fp16 and bf16.
# `export` lists here the entries that it predicted. vLLM takes every key of a tuned file for a
# token count, and passes every setting to the kernel, so the file itself cannot say so.
PREDICTIONS = "predictions.jsonl"

_VERSION_KEY = "triton_version"
_COUNTS = ("BLOCK_SIZE_", "GROUP_SIZE_", "num_")  # Settings that start so are whole numbers.
_NAME = re.compile(
    r"E=(\d{1,9}),N=(\d{1,9}),device_name=([^,]+?)(?:,dtype=(\w+?))?"
    r"((?:,\w+=(?:\[[\d, ]*\]|[\w.-]+?))*)(_down)?\.json"
)
_DETAIL = re.compile(r"\w+=(?:\[[^\]]*\]|[^,]+)")
DOWN = "down"  # SGLang tunes the second GEMM of the experts apart, in files that end in _down.

Entry = Mapping[str, Any]


class FileName(NamedTuple):
    """What the name of a tuned file states.

    >>> name = FileName.parse("E=8,N=3584,device_name=X,dtype=fp8_w8a8,block_shape=[128, 128].json")
    >>> name.problem.type_label, str(name._replace(experts=16))[:4]
    ('fp8_w8a8 fused_moe block_shape=[128,128]', 'E=16')
    """

    experts: int
    intermediate: int  # One expert's intermediate size, on one rank.
    device: str
    dtype: str = UNQUANTIZED
    details: tuple[str, ...] = ()  # Such as block_shape=[128,128].

    @classmethod
    def parse(cls, name: str) -> "FileName | None":
        if not (found := _NAME.fullmatch(name)):
            return None
        details = (*_DETAIL.findall(found[5].replace(" ", "")), *([DOWN] if found[6] else []))
        return cls(int(found[1]), int(found[2]), found[3], found[4] or UNQUANTIZED, details)

    @property
    def problem(self) -> Problem:
        """The problem type and device. Files that differ in these have different kernels."""
        details = "+".join(self.details) or epilogue.PLAIN
        return Problem("", self.dtype, FAMILY, details, device=Device(self.device))

    def __str__(self) -> str:
        parts = [f"E={self.experts}", f"N={self.intermediate}", f"device_name={self.device}"]
        parts += [f"dtype={self.dtype}"] if self.dtype != UNQUANTIZED else []
        parts += [detail for detail in self.details if detail != DOWN]
        return ",".join(parts) + ("_down" if DOWN in self.details else "") + ".json"


class TunedFile(NamedTuple):
    """The content of a tuned file."""

    entries: dict[int, Entry]  # By token count.
    triton_version: object = None

    def encode(self) -> bytes:
        version = {} if self.triton_version is None else {_VERSION_KEY: self.triton_version}
        entries = {str(tokens): dict(self.entries[tokens]) for tokens in sorted(self.entries)}
        return (json.dumps(version | entries, indent=4) + "\n").encode()


def is_vllm_file(path: Path) -> bool:
    """Return whether the file is named as vLLM names its tuned files."""
    return FileName.parse(plain_path(path).name) is not None


def is_block_gemm_file(path: Path) -> bool:
    """Return whether the file is named as vLLM names those of its block-scaled GEMM."""
    return bool(re.fullmatch(r"N=\d+,K=\d+,device_name=.*\.json", plain_path(path).name))


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON: {error}") from None


def _settings(entry: object) -> Entry:
    if not isinstance(entry, dict) or not entry:
        raise InputError(f"expected settings such as BLOCK_SIZE_M, found {quote(entry)}")
    settings = dict(entry)
    for name, value in entry.items():
        if name.startswith(_COUNTS):
            with within(name):
                settings[name] = whole(str(value))
        elif isinstance(value, dict | list):
            raise InputError(f"{quote(name)} must be one value, found {quote(value)}")
    return settings


def read_tuned_file(path: Path) -> TunedFile:
    """Read a tuned file, and check it as far as vLLM needs."""
    document = _parsed(read_text(path, limit=limits.CONFIG_BYTES))
    if not isinstance(document, dict):
        raise InputError(f"expected a mapping of token counts, found {quote(document)}")
    version, entries = document.pop(_VERSION_KEY, None), {}
    for tokens, settings in document.items():
        if not re.fullmatch(r"\s*[0-9]{1,10}\s*", tokens) or int(tokens) > INT32_MAX:
            raise InputError(f"a key must be a token count, found {quote(tokens)}")
        with within(f"{tokens} tokens"):
            entries[int(tokens)] = _settings(settings)
    return TunedFile(dict(sorted(entries.items())), version)


def predicted_counts(path: Path, tuned: TunedFile) -> set[int]:
    """Return the token counts whose entries `export` predicted, and nobody has changed since."""
    listing, counts = path.with_name(PREDICTIONS), set()
    name = json.dumps(path.name)
    for number, line in enumerate(read_lines(listing) if listing.exists() else (), start=1):
        if name in line:
            with within(f"{PREDICTIONS}: line {number}"):
                match _parsed(line):
                    case {"tokens": int(tokens), "settings": settings}:
                        counts |= {tokens} if tuned.entries.get(tokens) == settings else set()
                    case _:
                        raise InputError("expected `file`, `tokens` and `settings`")
    return counts


def prediction_line(name: str, tokens: int, settings: Entry) -> str:
    """Return the line of `PREDICTIONS` that marks one entry."""
    return json.dumps({"file": name, "tokens": tokens, "settings": dict(settings)}) + "\n"


def vllm_winners(path: Path, log: ReadLog) -> list[LongTable]:
    """Return a tuned file's winners. Entries that `export` predicted are no measurements."""
    name = FileName.parse(plain_path(path).name)
    assert name is not None
    with refused_as(NotBenchmarks):  # One broken file must not stop a folder of hundreds.
        tuned = read_tuned_file(path)
    predicted = predicted_counts(path, tuned)
    log.add("predicted", count=len(predicted))
    cells = [
        Cell(name.problem, (name.experts, name.intermediate, tokens), Kernel(settings=settings), 1)
        for tokens, settings in tuned.entries.items()
        if tokens not in predicted
    ]
    return tables_of_cells(cells, "winners", log, DIMENSIONS)
