"""What `tune` has measured, in words and as a page. Both start from its plain data."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import jinja2

from mlp_select.gemm.sizes import label

HEADER = ("problem type", "sizes", "count", "before", "after", "speed-up", "worst")
KEY = (
    "Before and after are total times, each the median of three runs. A timed size counts as often "
    "as the workload calls it. Unseen sizes were never timed before the selector was done, and "
    "their speed-up is the geometric mean"
)

_NO_GAIN = 1.01
_FAULTS = {"timed_out": "hung", "crashed": "crashed", "wrong": "gave a wrong result"}


def duration(microseconds: float | None) -> str:
    """
    >>> duration(12.345), duration(2.5e6)
    ('12.3 us', '2.5 s')
    """
    if microseconds is None:
        return "did not run"
    unit, scale = next((x for x in (("s", 1e6), ("ms", 1e3)) if microseconds >= x[1]), ("us", 1.0))
    return f"{float(f'{microseconds / scale:.3g}'):g} {unit}"


def verdict(result: Mapping[str, Any]) -> str:
    """One sentence."""
    timed, unseen = result["timed"], result["unseen"]
    if not any(problem["tuned"] for problem in result["problems"]):
        return "Nothing was tuned."
    if timed is None:
        return f"Nothing could be compared, since {result['baseline']} ran none of the sizes."
    others = f", and unseen sizes {unseen['speedup']:.2f} times" if unseen else ""
    end = "" if timed["speedup"] >= _NO_GAIN else ": that is no gain"
    return (
        f"The timed sizes of the workload run {timed['speedup']:.2f} times as fast as with "
        f"{result['baseline']}{end}{others}."
    )


def summary_rows(result: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
    for problem in result["problems"]:
        for name in ("timed", "unseen"):
            if own := problem[name]:
                times = duration(own["before_us"]), duration(own["after_us"])
                ratios = f"{own['speedup']:.2f}", f"{own['worst']:.2f}"
                yield problem["problem_type"], name, str(own["sizes"]), *times, *ratios


def remarks(result: Mapping[str, Any]) -> Iterator[str]:
    """What was not tuned, left out or handed back."""
    for problem in result["problems"]:
        name = "" if problem["problem_type"] == "unknown" else f"{problem['problem_type']}: "
        if not problem["tuned"]:
            yield f"{name}not tuned: {problem['reason']}"
        elif not problem["network"]:
            yield f"{name}the network did not pass, so only sizes that were timed are changed"
        if problem["handed_back"]:
            still = "; the figures for unseen sizes are from before that" * problem["network"]
            yield f"{name}handed back to stock: {problem['handed_back']} of the sizes{still}"
        for side, whose in (("before", result["baseline"]), ("after", "the pick")):
            if failed := sum(row[side]["us"] is None for row in problem["sizes"]):
                yield f"{name}{whose} did not run {failed} of the sizes, which are not counted"
        for fault in problem["left_out"]:
            kernel = fault["kernel"] if fault["index"] is None else f"solution {fault['index']}"
            what = f"{_FAULTS[fault['why']]} at {label(fault['size'])}"
            yield f"{name}{kernel} {what}, and is left out"


def render_tuning(result: Mapping[str, Any]) -> str:
    """One file that needs no network and no script."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mlp_select.report", "."),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"size": label, "duration": duration, "log2": math.log2}
    return environment.get_template("tune.html.jinja").render(
        result=result,
        verdict=verdict(result),
        header=HEADER,
        rows=list(summary_rows(result)),
        key=KEY,
        remarks=list(remarks(result)),
    )
