"""The exports that name a build's solutions for a workload's exact sizes.

Neither makes a user's file worse. A winner in a file that is passed stays, unless the selector's
own timings ran it against a faster solution.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mlp_select.data.formats.tunableop import DEFAULT, TunableFile, TunableRow, read_tunableop
from mlp_select.data.notes import warn_about
from mlp_select.errors import InputError, option, within
from mlp_select.exporters import tunableop
from mlp_select.exporters.choices import Choice, Chooser, chooser
from mlp_select.exporters.deploy.placement import callers_workspace
from mlp_select.exporters.override import (
    OverrideRow,
    encode_override,
    override_key,
    override_row,
    read_override,
)
from mlp_select.files.text import PathLike
from mlp_select.model.selector import Selector
from mlp_select.problems import epilogue
from mlp_select.problems.problem_type import Problem, revisions_agree
from mlp_select.problems.workspace import BENCH_WORKSPACE, LEAST_WORKSPACE, as_bytes
from mlp_select.rocm.call import Call
from mlp_select.rocm.stock.folder import open_library
from mlp_select.workloads.sources import text_files
from mlp_select.workloads.workload import Sources, Workload, read_workload

log = logging.getLogger(__name__)

Named = Sequence[tuple[str, Selector]]
Served = tuple[Call, Chooser | None]  # A call, and the selector for its problem type.


class Encoded(NamedTuple):
    """A file's content, and what it covers."""

    content: bytes
    rows: int  # The rows that name a solution.
    left: int  # The calls that are left to the library's own choice.


def _read(workload: Sources | None) -> Workload | None:
    if workload is None:
        return None
    read = read_workload(workload)
    warn_about(() if isinstance(workload, Workload) else read.notes)
    return read


def _workspace(given: int | str | None, selectors: Named, workload: Workload | None) -> int:
    """Return the workspace that is given, or else the least that any caller is known to give."""
    if given is not None:
        return as_bytes(given)
    logged = None if workload is None else workload.least_workspace()
    known = callers_workspace(selector for _, selector in selectors)
    return min(x for x in (LEAST_WORKSPACE, logged, *known) if x is not None)


def _choosers(selectors: Named, library: PathLike | None, workspace: int) -> list[Chooser]:
    """A selector that cannot be exported is left out with a warning, unless none can be."""
    stock = None if library is None else open_library(library).source
    found, faults = [], []
    for name, selector in selectors:
        try:
            found.append(chooser(selector, stock, workspace))
        except InputError as error:
            faults.append(f"{name}: {error}")
    if not found:
        raise InputError("\n".join(faults))
    for fault in faults:
        log.warning("%s; it is left out", fault)
    if len(gpus := {x.problem.device.architecture for x in found} - {""}) > 1:
        raise InputError(
            f"a file serves one GPU, but the selectors are for {', '.join(sorted(gpus))}"
        )
    return found


def _serving(call: Call, offered: Sequence[Chooser]) -> Chooser | None:
    """Return the selector for a call, preferring one that was timed on just such calls."""
    operands = Problem(call.problem.transposes, call.problem.types)
    wanted = epilogue.words(call.problem.epilogue)

    def distance(own: Chooser) -> tuple[int, bool, bool]:
        other_words = len(epilogue.words(own.problem.epilogue) ^ wanted)
        return other_words, call.size not in own.measured, own.problem.family != call.problem.family

    fitting = (
        own
        for own in offered
        if operands.is_compatible(own.problem)
        and epilogue.serves(own.problem.epilogue or epilogue.PLAIN, call.problem.epilogue)
    )
    return min(fitting, key=distance, default=None)


def _calls(workload: Workload | None, offered: Sequence[Chooser]) -> Iterator[Served]:
    """Yield a workload's calls, or the measured ones. An untyped size is for every selector."""
    if workload is None:
        yield from ((call, own) for own in offered for call in own.measured_calls())
        return
    for call in workload.distinct_calls():
        problem = call.problem
        if not (problem.transposes and problem.types):
            agreeing = [x for x in offered if problem.is_compatible(x.problem)]
            yield from ((call._replace(problem=problem | x.problem), x) for x in agreeing)
        else:
            own = _serving(call, offered)
            device = (own or offered[0]).problem.device
            yield call._replace(problem=replace(problem, device=problem.device | device)), own


def _files(workload: Sources | None) -> list[Path]:
    """Return the workload's files, which may hold winners of their own."""
    sources = workload if isinstance(workload, list | tuple) else [workload]
    return [path for x in sources if isinstance(x, str | os.PathLike) for path in text_files(x)]


def _warn_of_runners_up(choices: Iterable[Choice]) -> None:
    if count := sum(choice.is_runner_up for choice in choices):
        log.warning(
            "at %d sizes the fastest kernel may need more than %s, or cannot be asked for by its "
            "index alone; the next best is used",
            count,
            option("workspace"),
        )


def _warn_of_another_build(path: Path) -> None:
    log.warning("%s: its winners are of another build, so only its calls are used", path)


def _revision(offered: Sequence[Chooser], given: str | None) -> str:
    known = list(filter(None, (given, *(x.problem.device.revision for x in offered))))
    for other in known[1:]:
        if not revisions_agree(known[0], other):
            raise InputError(
                f"a selector was timed with hipBLASLt {other}, and an index names another solution "
                f"in {known[0]}; time that build, or match by name with {option('library')}"
            )
    return known[0].strip() if known else ""


def _own_override_rows(files: Iterable[Path], revision: str) -> Iterator[OverrideRow]:
    for path in files:
        with within(path):
            rows = read_override(path)
        if all(revisions_agree(revision, x.call.problem.device.revision) for x in rows):
            yield from rows
        else:
            _warn_of_another_build(path)


def override_file(
    selectors: Named,
    *,
    workload: Sources | None = None,
    revision: str | None = None,
    library: PathLike | None = None,
    workspace: int | str | None = None,
) -> Encoded:
    """Return hipBLASLt's override file. It checks each row's solution, so a prediction is safe."""
    read = _read(workload)
    offered = _choosers(selectors, library, _workspace(workspace, selectors, read))
    calls, revision = list(_calls(read, offered)), _revision(offered, revision)
    chosen = [(call, choice) for call, own in calls if own and (choice := own.best(call))]
    ours, theirs = defaultdict(list), defaultdict(list)
    for call, choice in sorted(chosen, key=lambda pair: -pair[0].number):
        if row := override_row(call, choice):
            ours[override_key(row.call)].append(row)
    for row in _own_override_rows(_files(workload), revision):
        theirs[override_key(row.call)].append(row)

    def is_beaten(row: OverrideRow) -> bool:
        own = _serving(row.call, offered)
        return (
            override_key(row.call) in ours and own is not None and own.beats(row.call, row.solution)
        )

    # Older versions try only one row of a key, so the most frequent call gets it.
    rows = {key: own[:1] for key, own in ours.items()}
    kept = {key: own for key, own in theirs.items() if not all(map(is_beaten, own))}
    if not (rows := rows | kept):
        raise InputError(
            "no call is of a selector's problem type and near its measured sizes, with a solution "
            "of hipBLASLt's, so there is nothing to override"
        )
    if shared := sum(len({x.solution for x in ours[key]}) > 1 for key in ours.keys() - kept.keys()):
        log.warning(
            "at %d sizes, calls that differ in strides or epilogue have different winners, but an "
            "override file cannot tell them apart; the most frequent call's winner is used",
            shared,
        )
    _warn_of_runners_up(choice for _, choice in chosen)
    left = sum(override_key(call) not in rows for call, _ in calls)
    content = encode_override((row for own in rows.values() for row in own), revision)
    return Encoded(content, len(rows), left)


def _tunable(path: PathLike) -> TunableFile:
    with within(path):
        return read_tunableop(path)


def _warn_of_doubts(offered: Sequence[Chooser], choices: Sequence[Choice]) -> None:
    if any(not x.problem.device.revision for x in offered):
        log.warning(
            "the build that was timed is not on record. If this PyTorch has a hipBLASLt of its "
            "own, these indices name other solutions, and results can be silently wrong"
        )
    if unbounded := sum(not choice.is_bounded for choice in choices):
        log.warning(
            "%d rows name a kernel whose workspace is unknown. Pass %s to check it, or give "
            "PyTorch more than the benchmark had: HIPBLASLT_WORKSPACE_SIZE=%d for its default",
            unbounded,
            option("library"),
            BENCH_WORKSPACE // 1024 + 1,
        )


def _keyed(
    workload: Workload | None,
    listed: Sequence[TunableFile],
    offered: Sequence[Chooser],
    validators: dict[str, str],
) -> dict[tunableop.Key, list[Served]]:
    """Group the calls by PyTorch's key. Keys that PyTorch wrote itself are copied as they are."""
    keyed = defaultdict(list)
    rows = [row for file in listed for row in file.rows]
    for row in rows:
        keyed[row.operator, row.signature].append((row.call, _serving(row.call, offered)))
    copied = {row.call.problem.family for row in rows}
    for call, own in _calls(workload, offered):
        if call.problem.family not in copied and (key := tunableop.key_of(call, validators)):
            keyed[key].append((call, own))
    return keyed


def _own_tunable_rows(
    files: Mapping[Path, TunableFile], validators: Mapping[str, str]
) -> dict[tunableop.Key, TunableRow]:
    """Return the user's measured winners that hold under these validators."""
    usable = []
    for path, file in files.items():
        if tunableop.has_same_solutions(file.validators, validators):
            usable.append(file)
        elif tunableop.measured_rows([file]):
            _warn_of_another_build(path)
    return tunableop.measured_rows(usable)


def tunableop_file(
    selectors: Named,
    *,
    workload: Sources | None = None,
    validators: PathLike | None = None,
    library: PathLike | None = None,
    workspace: int | str | None = None,
) -> Encoded:
    """Return TunableOp's result file. By default its validators are the workload's own."""
    read = _read(workload)
    # PyTorch refuses a kernel that needs all of its workspace.
    offered = _choosers(selectors, library, max(_workspace(workspace, selectors, read) - 1, 0))
    listed = {path: _tunable(path) for path in _files(workload)}
    files = listed if validators is None else {Path(validators): _tunable(validators)} | listed
    stated = (file.validators for file in files.values() if file.validators or validators)
    target = next(stated, {})
    keyed = _keyed(read, list(listed.values()), offered, target)
    for own in offered:
        tunableop.check_build(target, own)
    theirs = _own_tunable_rows(files, target)
    kept = {
        key
        for key, row in theirs.items()
        if key not in keyed or not tunableop.is_beaten(row, _serving(row.call, offered))
    }
    winners, chosen = {}, []
    for key, calls in keyed.items():
        choices = [tunableop.seen_to_run(own, call, key) if own else None for call, own in calls]
        winners[key] = tunableop.shared_winner(choices, key, target)
        chosen += [choice for choice in choices if choice and key not in kept]
    for key, row in theirs.items():
        if key in kept or winners[key].name == DEFAULT:
            winners[key] = tunableop.kept_winner(row)
    if not chosen and not kept:
        log.warning(
            "no call was timed with its own size, types and epilogue, so none gets our pick"
        )
    if chosen:
        _warn_of_doubts(offered, chosen)
    _warn_of_runners_up(chosen)
    left = sum(winner.name == DEFAULT for winner in winners.values())
    return Encoded(tunableop.encode_tunableop(target, winners), len(winners) - left, left)
