"""What `tune` or `check` has measured, in words and as a page. Both start from its plain data."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from mlp_select.errors import first_few
from mlp_select.evaluation.templates import render
from mlp_select.files.table import Table
from mlp_select.limits import MIB

_HEADER = ("problem type", "sizes", "count", "before", "after", "speed-up", "95% interval", "worst")
_KEY = (
    "Before and after are total times of kernels alone, not those of a whole model. A timed size "
    "counts as often as the workload calls it. Unseen sizes were never timed before the selector "
    "was done, and their speed-up is the geometric mean"
)

LEAST_GAIN = 1.01  # A smaller speed-up is not worth a change in production.
HALF_SPEED = 0.5  # No gain elsewhere makes up for a size that is slower than this.
_UNSTEADY = 1.1  # An interval whose ends are further apart than this is the GPU's doing.
_NOTABLY_SLOWER = 0.95  # The verdict names a size of the workload that runs slower than this.
_NOTABLY_SLOWER_UNSEEN = 0.8  # It names an unseen size that runs slower than this.
_FAULTS = {"timed_out": "hung", "crashed": "crashed", "wrong": "gave a wrong result"}


def duration(microseconds: float | None) -> str:
    """Return a time with three digits and a fitting unit.

    >>> duration(12.345), duration(2.5e6), duration(-1500)
    ('12.3 us', '2.5 s', '-1.5 ms')
    """
    if microseconds is None:
        return "did not run"
    units = (x for x in (("s", 1e6), ("ms", 1e3)) if abs(microseconds) >= x[1])
    unit, scale = next(units, ("us", 1.0))
    return f"{float(f'{microseconds / scale:.3g}'):g} {unit}"


def percent(share: float) -> str:
    """Return a share in percent, which is never rounded to all or to nothing.

    >>> percent(0.9999), percent(0.41), percent(1e-5), percent(1)
    ('99.9%', '41%', '0.1%', '100%')
    """
    if 1e-9 < share < 0.01 or 0.99 < share < 1 - 1e-9:
        return f"{min(max(share, 0.001), 0.999):.1%}"
    return f"{share:.0%}"


def span(interval: list[float] | None) -> str:
    """Return an interval, rounded outwards."""
    if interval is None:
        return ""
    return f"{math.floor(interval[0] * 100) / 100:.2f} to {math.ceil(interval[1] * 100) / 100:.2f}"


def _failing(result: Mapping[str, Any]) -> int:
    rows = (row for problem in result["problems"] for row in problem["sizes"])
    return sum(row["before"]["us"] is not None and row["after"]["us"] is None for row in rows)


def verdict(result: Mapping[str, Any]) -> str:
    """Return the one sentence that says whether to ship the result."""
    timed = result["timed"]
    if not any(problem["tuned"] for problem in result["problems"]):
        return "Nothing was tuned, so there is nothing to ship."
    if timed is None:
        return (
            f"Nothing could be compared, so there is nothing to ship: no size ran both with "
            f"{result['baseline']} and with the new picks."
        )
    (low, high), but = timed["interval"], ""
    worst = f", but the worst size only {timed['worst']:.2f} times"
    if failing := _failing(result):
        advice, but = "Do not ship it as it is", f", but {failing:,} of the sizes no longer run"
    elif faulty := sum(problem["faulty_picks"] for problem in result["problems"]):
        advice = "Do not ship it"
        but = f", but {faulty:,} of the sizes get a kernel that is wrong or crashes"
    elif high < 1 / LEAST_GAIN:
        advice, but = "Do not ship it", ", which is a loss"
    elif timed["worst"] < HALF_SPEED:
        advice, but = "Do not ship it as it is", worst
    elif low <= 1 and high > _UNSTEADY * low:
        advice, but = "Time it again on a quiet GPU", ", which proves no gain"
    elif low <= 1 or timed["speedup"] < LEAST_GAIN:
        advice, but = "There is no reason to ship it", ": that is no gain"
    elif timed["worst"] < _NOTABLY_SLOWER:
        advice, but = "Ship it with care", worst
    elif not result["line"] and (share := result["coverage"]["left_alone"]["share"]):
        advice, but = "Ship it with care", f", but {percent(share)} of the work was not checked"
    elif (unseen := result["unseen"]) and unseen["worst"] < _NOTABLY_SLOWER_UNSEEN:
        advice = "Ship it with care"
        but = f", but one size outside the workload ran only {unseen['worst']:.2f} times as fast"
    else:
        advice = "Ship it"
    return (
        f"{advice}: the workload's kernels run {timed['speedup']:.2f} times as fast as with "
        f"{result['baseline']} (95% interval {span(timed['interval'])}){but}."
    )


def caveat(result: Mapping[str, Any]) -> str:
    """Return the sentence that goes before all figures, or "" if the workload needs none."""
    text = result["caveat"]
    return f"{text[0].upper()}{text[1:]}." if text else ""


def coverage(result: Mapping[str, Any]) -> str:
    """Return a sentence on how much of the workload was, or would be, searched and checked."""
    own = result["coverage"]
    names = ["searched"] * bool(own["searched"]["sizes"]) + ["checked", "left_alone"]
    words = {"left_alone": "not checked" if result.get("job") == "check" else "left alone"}
    parts = (
        f"{own[x]['sizes']:,} {words.get(x, x)} ({percent(own[x]['share'])} of the work)"
        for x in names
    )
    return f"The workload has {own['sizes']:,} sizes: {', '.join(parts)}."


def _summary_rows(result: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
    for problem in result["problems"]:
        for name in ("timed", "unseen"):
            if own := problem[name]:
                times = duration(own["before_us"]), duration(own["after_us"])
                ratios = f"{own['speedup']:.2f}", span(own.get("interval")), f"{own['worst']:.2f}"
                yield problem["problem_type"], name, f"{own['sizes']:,}", *times, *ratios


def summary_table(result: Mapping[str, Any]) -> Table:
    """Return the times before and after tuning, for each problem type."""
    return Table(_HEADER, list(_summary_rows(result)), left=(0, 1), footer=_KEY)


def _kernel(entry: Mapping[str, Any]) -> str:
    return entry["kernel"] if entry["index"] is None else f"solution {entry['index']}"


def _faults(problem: Mapping[str, Any], is_check: bool) -> Iterator[str]:
    for fault in problem["left_out"]:
        what = f"{_kernel(fault)} {_FAULTS[fault['why']]} at {fault['label']}"
        yield what if is_check else f"{what}, and is left out"
    if crashes := problem["crashes"]:
        counts = Counter(_kernel(x) or "no known kernel" for x in crashes).most_common()
        times = "once" if len(crashes) == 1 else f"{len(crashes):,} times"
        yield (
            f"the program crashed or hung {times}, while it ran "
            + first_few((f"{kernel} ({count:,})" for kernel, count in counts), 10)
        )
    if unverified := first_few(map(_kernel, problem["unverified"])):
        yield f"the result of {unverified} could not be checked" + ", so it is left out" * (
            not is_check
        )


def _remarks_on(problem: Mapping[str, Any], baseline: str, is_check: bool) -> Iterator[str]:
    if not problem["tuned"]:
        yield f"not {'checked' if is_check else 'tuned'}: {problem['reason'].rstrip('.')}"
    elif not problem["network"] and problem["timed"]:
        yield "the network did not pass, so only sizes that were timed are changed"
    if problem["handed_back"]:
        unseen = any(row["unseen"] and row["handed_back"] for row in problem["sizes"])
        still = "; the figures for unseen sizes are from before that" * (
            problem["network"] and unseen
        )
        yield f"handed back to stock: {problem['handed_back']:,} of the sizes{still}"
    if others := len(problem["other_sizes"]):
        whose = "of other workloads, or that vLLM runs with its own kernels,"
        yield f"{others:,} sizes {whose} are served and checked too, but not counted"
    for side, whose in (("before", baseline), ("after", "the pick")):
        if failed := sum(row[side]["us"] is None for row in problem["sizes"]):
            yield f"{whose} gave no time for {failed:,} of the sizes"
    yield from _faults(problem, is_check)


def remarks(result: Mapping[str, Any]) -> Iterator[str]:
    """Yield what was not tuned, left out, left alone or handed back, each without a full stop."""
    is_check = result["job"] == "check"
    for problem in result["problems"]:
        name = "" if problem["problem_type"] == "unknown" else f"{problem['problem_type']}: "
        yield from (name + text for text in _remarks_on(problem, result["baseline"], is_check))
    if result["timed"] and (left := result["coverage"]["left_alone"])["share"]:
        how = "not checked" if is_check else "left alone"
        keep = "keep the stock pick, and " if result["line"] else ""
        tuned = (x["coverage"]["left_alone"]["share"] for x in result["problems"] if x["tuned"])
        more = ". A larger budget covers more of them" * (not is_check and any(tuned))
        yield f"The {left['sizes']:,} sizes that were {how} {keep}count as no faster{more}"
    if least := result["least_workspace"]:
        yield f"A program that uses this library must give {least / MIB:g} MiB of workspace or more"
    if result["baseline_kernel"]:
        yield f"The best single kernel is {result['baseline_kernel']}"
    yield from (note.rstrip(".") for note in result["notes"])


def _setting(name: str, value: Any) -> str:
    if name == "rotating_mib":
        return f"rotating buffer {value} MiB"
    if name == "workspace_bytes":
        return f"workspace {value / MIB:g} MiB"
    return f"{name.replace('_', ' ')} {value}"


def settings_line(result: Mapping[str, Any]) -> str:
    """Return how the timings are taken.

    >>> settings_line({"settings": {"iterations": 50, "workspace_bytes": 79_691_776}})
    'iterations 50; workspace 76 MiB'
    """
    return "; ".join(_setting(*setting) for setting in result["settings"].items())


def render_tuning(result: Mapping[str, Any]) -> str:
    """Return the report as one HTML file that needs no network and no script."""
    from mlp_select.tuning.job.chart import shape_charts  # Only the page needs matplotlib.

    return render(
        "tune.html.jinja",
        duration=duration,
        span=span,
        log2=math.log2,
        result=result,
        verdict=verdict(result),
        caveat=caveat(result),
        coverage=coverage(result),
        settings=settings_line(result),
        charts=shape_charts(result),
        summary=summary_table(result),
        remarks=list(remarks(result)),
    )
