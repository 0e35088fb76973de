"""Tensile's YAML files, and its wide CSV together with the solutions file beside it."""

import re
from pathlib import Path

import numpy as np

from mlp_select.data.cells import check_extent
from mlp_select.data.discovery import YAML_ENDINGS
from mlp_select.data.notes import ReadLog
from mlp_select.data.raw_table import RawTable
from mlp_select.data.readers import wide_csv
from mlp_select.data.readers.probe import Contents, Probe
from mlp_select.data.readers.refusals import NotBenchmarks, UnusableBenchmarks, refused_as
from mlp_select.errors import within
from mlp_select.files.text import ending, plain_path, read_text
from mlp_select.rocm import solutions
from mlp_select.rocm.logic_file import Logic, is_logic, is_mlp_logic, mlp_logic_kernels, read_logic

_TOP_LEVEL_KEY = re.compile(r"^(\w+:|\{)", re.MULTILINE)
_LOGIC_KEY = re.compile(r"^(LibraryType|Solutions):", re.MULTILINE)
_NETWORK = re.compile(r"MLPClassification|\bmlp:")


def solutions_file_of(path: Path) -> Path | None:
    """Return the YAML file that stands beside a CSV and has its name."""
    if ending(path) != ".csv":
        return None
    names = (plain_path(path).stem + end for end in (".yaml", ".yml", ".yaml.xz", ".yaml.gz"))
    return next((sibling for name in names if (sibling := path.with_name(name)).is_file()), None)


def is_network_yaml(probe: Probe) -> bool:
    """Return whether a YAML file is a mapping, and either has a network or is no logic file."""
    if probe.ending not in YAML_ENDINGS:
        return False
    if not _TOP_LEVEL_KEY.search(probe.start):
        return False
    return not _LOGIC_KEY.search(text := read_text(probe.path)) or bool(_NETWORK.search(text))


def _winners(logic: Logic, log: ReadLog) -> RawTable:
    rows = [i for i, size in enumerate(logic.sizes) if log.admits(size)]
    check_extent(len(rows), len(logic.kernels))
    speed = np.full((len(rows), len(logic.kernels)), np.nan, np.float32)
    speed[np.arange(len(rows)), np.array(logic.winners, np.int64)[rows]] = 1
    sizes = np.array([logic.sizes[i] for i in rows], np.int64).reshape(-1, 4)
    return RawTable(logic.problem, sizes, speed, logic.kernels, "winners")


@refused_as(NotBenchmarks)
def read_yaml(probe: Probe, log: ReadLog) -> Contents:
    """Read a logic file or a solutions file."""
    document = solutions.parse_list(read_text(probe.path))
    if is_mlp_logic(document):
        return Contents([], mlp_logic_kernels(document), "MLP logic file")
    if is_logic(document):
        logic = read_logic(document)
        log.add("ranges_unused", count=len(logic.ranges))
        raw_tables = [_winners(logic, log)] if logic.sizes else []
        return Contents(raw_tables, logic.kernels, f"{logic.kind} logic file".strip())
    if solutions.is_solutions_file(document):
        return Contents([], solutions.solutions_file_kernels(document), "solutions file")
    raise NotBenchmarks("neither a solutions file nor a logic file")


def read_wide_csv(probe: Probe, log: ReadLog) -> Contents:
    """Read a wide CSV. The YAML beside it may also be of another kind, such as a config."""
    assert probe.table is not None
    known = None
    if sibling := solutions_file_of(probe.path):
        with within(f"its solutions file {sibling.name}"), refused_as(UnusableBenchmarks):
            document = solutions.parse_list(read_text(sibling))
            if solutions.is_solutions_file(document):
                known = solutions.solutions_file_kernels(document)
    raw_tables = wide_csv.read_wide(probe.table, known, log)
    kernels = tuple(x for raw in raw_tables for x in raw.kernels if x.parameters is not None)
    return Contents(raw_tables, kernels, "" if known is None else "wide CSV with solutions")
