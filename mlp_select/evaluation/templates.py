"""Filling the reports' HTML templates, and the page that lists the selectors of `train --all`."""

import html
import re
from collections import Counter
from collections.abc import Sequence

import jinja2

from mlp_select.files.table import Table
from mlp_select.storage.folder import TypeResult


def _with_code(text: str) -> str:
    """Return a message as HTML, with what it has between backticks as code."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text))


def render(template: str, **values: object) -> str:
    """Fill a template of this folder. Every value is escaped, so a user's text stays text."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mlp_select.evaluation", "."),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["with_code"] = _with_code
    return environment.get_template(template).render(**values)


def _cells(result: TypeResult) -> tuple[str, ...]:
    scores = (result.mean, result.p10, result.worst, result.agreement)
    return (
        *(result.problem_type, result.gpu, result.status, f"{result.sizes:,}"),
        "" if result.kernels is None else f"{result.kernels:,}",
        *("" if score is None else f"{score:.3f}" for score in scores),
    )


def results_table(results: Sequence[TypeResult]) -> Table:
    """Return a row for each problem type."""
    header = ("problem type", "GPU", "status", "sizes", "kernels", "mean", "P10", "worst")
    return Table((*header, "agreement"), list(map(_cells, results)), left=(0, 1, 2))


def tally(results: Sequence[TypeResult]) -> str:
    """Return a sentence that counts the problem types by their status."""
    counts = Counter(result.status for result in results)
    listed = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    return f"Problem types: {listed or 'none'}."


def render_index(results: Sequence[TypeResult], notes: Sequence[str], *, simulated: bool) -> str:
    """Return the HTML of the index page."""
    table = results_table(results)
    return render(
        "index.html.jinja",
        tally=tally(results),
        header=table.header,
        rows=list(zip(results, table.rows, strict=True)),
        notes=notes,
        simulated=simulated,
    )
