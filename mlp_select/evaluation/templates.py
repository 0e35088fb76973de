"""The one way in which the reports fill their HTML templates.

The table of all problem types that were trained, as text and as `index.html`.
"""

from collections import Counter
from collections.abc import Sequence

import jinja2

from mlp_select.storage.folder import TypeResult


def render(template: str, **values: object) -> str:
    """Fill a template of this folder. Every value is escaped, so a user's text stays text."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mlp_select.evaluation", "."),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template(template).render(**values)


HEADER = ("problem type", "GPU", "status", "sizes", "kernels", "mean", "P10", "worst", "agreement")


def cells(result: TypeResult) -> tuple[str, ...]:
    """Return the cells of one problem type's row, in the order of `HEADER`."""
    scores = (result.mean, result.p10, result.worst, result.agreement)
    return (
        *(result.problem_type, result.gpu, result.status, f"{result.sizes:,}"),
        "" if result.kernels is None else f"{result.kernels:,}",
        *("" if score is None else f"{score:.3f}" for score in scores),
    )


def tally(results: Sequence[TypeResult]) -> str:
    """Return a sentence that counts the problem types by their status."""
    counts = Counter(result.status for result in results)
    listed = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    return f"Problem types: {listed or 'none'}."


def render_index(results: Sequence[TypeResult], notes: Sequence[str], *, simulated: bool) -> str:
    """Return the HTML of the index page."""
    return render(
        "index.html.jinja",
        tally=tally(results),
        header=HEADER,
        rows=[(result, cells(result)) for result in results],
        notes=notes,
        simulated=simulated,
    )
