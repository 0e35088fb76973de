"""The exports that name a build's solutions for a workload's exact sizes."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mlp_select.data.notes import warn_about
from mlp_select.data.readers.tunableop import TunableFile, read_tunableop
from mlp_select.errors import InputError, option, within
from mlp_select.exporters.choices import Call, Choice, Chooser, chooser, is_same_revision
from mlp_select.exporters.override import encode_override, override_rows
from mlp_select.exporters.tunableop import (
    DEFAULT,
    Key,
    check_build,
    encode_tunableop,
    key_of,
    seen_to_run,
    winners,
)
from mlp_select.files.text import PathLike
from mlp_select.gemm import epilogue
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.workspace import BENCH_WORKSPACE
from mlp_select.inference.selector import Selector
from mlp_select.tensile.stock import open_library
from mlp_select.workloads.workload import Workload, read_workload

log = logging.getLogger(__name__)


class Encoded(NamedTuple):
    content: bytes
    rows: int  # that name a solution
    left: int  # calls that are left to the library's own choice


def choosers(
    selectors: Sequence[tuple[str, Selector]], library: PathLike | None, workspace: int
) -> list[Chooser]:
    """One that cannot be exported is left out with a warning, unless all are."""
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
    if len(gpus := {x.problem.gpu for x in found} - {""}) > 1:
        raise InputError(
            f"a file serves one GPU, but the selectors are for {', '.join(sorted(gpus))}"
        )
    return found


def _serving(call: Call, offered: Sequence[Chooser]) -> Chooser | None:
    """One that was timed with this very epilogue goes first."""
    operands = Problem(call.problem.transposes, call.problem.types)
    fitting = [
        x
        for x in offered
        if operands.is_compatible(x.problem)
        and epilogue.serves(x.problem.epilogue or epilogue.PLAIN, call.problem.epilogue)
    ]
    wanted = epilogue.words(call.problem.epilogue)
    return min(
        fitting,
        key=lambda x: (
            len(epilogue.words(x.problem.epilogue) ^ wanted),
            call.size not in x.measured,
        ),
        default=None,
    )


def _calls(
    workload: Workload | None, offered: Sequence[Chooser]
) -> Iterator[tuple[Call, Chooser | None]]:
    """Without a workload, the measured sizes. Sizes of no stated type are for every selector."""
    if workload is None:
        yield from ((Call(x.problem, size, {}), x) for x in offered for size in x.measured)
        return
    rows = zip(
        workload.problems, workload.sizes.tolist(), workload.arguments, workload.calls, strict=True
    )
    for problem, (m, n, batch, k), arguments, number in rows:
        call = Call(problem, (m, n, batch, k), arguments, float(number))
        if not (problem.transposes and problem.types):
            agreeing = [x for x in offered if problem.is_compatible(x.problem)]
            yield from ((call._replace(problem=problem | x.problem), x) for x in agreeing)
        else:
            own = _serving(call, offered)
            device = (own or offered[0]).problem.device
            yield call._replace(problem=replace(problem, device=problem.device | device)), own


def _read(workload: PathLike | Workload | None) -> Workload | None:
    if workload is None or isinstance(workload, Workload):
        return workload
    read = read_workload(workload)
    warn_about(read.notes)
    return read


def _revision(offered: Sequence[Chooser], given: str | None) -> str:
    known = list(filter(None, (given, *(x.problem.device.revision for x in offered))))
    for other in known[1:]:
        if not is_same_revision(known[0], other):
            raise InputError(
                f"a selector was timed with hipBLASLt {other}, and an index names another solution "
                f"in {known[0]}; time that build, or match by name with {option('library')}"
            )
    return known[0].strip() if known else ""


def _warn_of_runners_up(choices: Iterable[Choice]) -> None:
    if count := sum(choice.is_runner_up for choice in choices):
        log.warning(
            "at %d sizes the fastest kernel may need more than %s, or cannot be asked for by its "
            "index alone; the next best is used",
            count,
            option("workspace"),
        )


def override_file(
    offered: Sequence[Chooser], workload: PathLike | Workload | None, revision: str | None
) -> Encoded:
    """hipBLASLt checks a row's solution against the call, so a network's pick is safe here."""
    calls = list(_calls(_read(workload), offered))
    chosen = [(call, choice) for call, own in calls if own and (choice := own.best(call.size))]
    if not (rows := override_rows(chosen)):
        raise InputError(
            "no call is of a selector's problem type and near its measured sizes, so there is "
            "nothing to override"
        )
    _warn_of_runners_up(choice for _, choice in chosen)
    return Encoded(
        encode_override(rows, _revision(offered, revision)), len(rows), len(calls) - len(chosen)
    )


def _tunable(path: PathLike | Workload | None) -> TunableFile:
    if path is None or isinstance(path, Workload):
        return TunableFile({}, [])
    with within(path):
        return read_tunableop(Path(path))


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


def tunableop_file(
    offered: Sequence[Chooser], workload: PathLike | Workload | None, validators: PathLike | None
) -> Encoded:
    """The validators are the workload's own, unless another file is given."""
    calls, listed = list(_calls(_read(workload), offered)), _tunable(workload)
    theirs = listed if validators is None else _tunable(validators)
    for own in offered:
        check_build(theirs.validators, own)
    keyed: list[tuple[Key | None, Call, Chooser | None]]
    if listed.rows:  # their keys are PyTorch's own spelling, and differ in more than a workload's
        own_calls = [Call(x.call.problem, x.call.size, x.call.arguments) for x in listed.rows]
        keys = [(x.operator, x.signature) for x in listed.rows]
        keyed = [(key, x, _serving(x, offered)) for key, x in zip(keys, own_calls, strict=True)]
    else:
        keyed = [(key_of(call, theirs.validators), call, own) for call, own in calls]
    chosen = [
        (key, seen_to_run(own, call, key) if own else None) for key, call, own in keyed if key
    ]
    if not (choices := [choice for _, choice in chosen if choice]):
        log.warning(
            "no call was timed with its own size, types and epilogue, so none gets our pick"
        )
    _warn_of_doubts(offered, choices)
    _warn_of_runners_up(choices)
    names = winners(chosen, theirs)
    left = list(names.values()).count(DEFAULT)
    return Encoded(encode_tunableop(theirs.validators, names), len(names) - left, left)
