import re
from dataclasses import replace

import numpy as np
import pytest
from samples import constant_node

import mlp_select as ms
from mlp_select.inference.provenance import Provenance, pack_sizes
from mlp_select.report import plots
from mlp_select.report.tables import score_tables
from mlp_select.report.verdict import verdict
from mlp_select.tensile.library import decode_node

SIZES = np.array([[10 * i, 10, 1, 10] for i in range(1, 21)])
TABLE = ms.Benchmarks(SIZES, [[10, 8]] * 20, ("a", "b"))


def always(name, seen=()):
    selector = decode_node(constant_node([1], [0]))
    provenance = Provenance(packed_sizes=pack_sizes(seen))
    return selector.replace(solutions=(ms.Kernel(name),), provenance=provenance)


class InTurn(ms.Selector):
    """As an installed library: it picks, but has no network."""

    has_network = False

    def pick(self, sizes):
        return np.arange(len(sizes)) % len(self.table)


def with_stock(speeds, **changes):
    return replace(TABLE, baseline=np.resize(np.array(speeds, float), 20), **changes)


@pytest.mark.parametrize(
    ("selector", "table", "start"),
    [
        (always("a"), with_stock([7]), "Deploy: on 20 sizes the picks reach 100.0% of the best"),
        (always("a", SIZES[:4]), with_stock([7]), "Deploy: on 16 unseen sizes"),
        (always("b"), TABLE, "Do not deploy: on 20 sizes the picks reach 80.0%"),
        (always("a"), TABLE, "Do not deploy"),  # the best single kernel does as well
        (always("b"), with_stock([5.9, 10]), "Measure more"),
        (always("a"), with_stock([1], speed=[[-1, 8]] + [[10, 8]] * 19), "Deploy only after"),
        (always("a", SIZES), with_stock([7]), "No verdict"),
    ],
)
def test_the_verdict(selector, table, start):
    assert verdict(selector, ms.evaluate(selector, table)).startswith(start)


def test_the_report_leads_with_the_verdict_and_says_nothing_empty():
    evaluation = ms.evaluate(always("a"), with_stock([7]))
    html = ms.render_report(always("a"), evaluation)
    assert re.search(r'</h1>\s*<p class="verdict">Deploy: .* 70.0% for the library', html)
    assert not re.search("unknown|no network can score", html)


def test_a_figure_that_leaves_out_picks_says_so():
    table = replace(TABLE, speed=[[-1, 8]] + [[10, 8]] * 19)
    (partial,), (whole,) = (score_tables(ms.evaluate(always("a"), x)) for x in (table, TABLE))
    assert partial.rows[0][1:3] == ["0.950", "*1.000"]
    assert "* Leaves out" in partial.footer
    assert "*" not in str(whole)


def test_a_selector_without_a_network_and_a_colour_and_tile_for_each_kernel():
    table = ms.simulate(120, 60)
    selector = InTurn(None, table.solutions)
    evaluation = ms.evaluate(selector, table)
    assert np.allclose(evaluation.efficiency[:60], table.efficiency.diagonal())
    picked = plots.picked_kernels(evaluation, table.solutions)
    assert len({kernel.colour for kernel in picked}) == 60
    assert picked[0].tile == "128x128x32"
    html = ms.render_report(selector, evaluation)
    assert "As it stands: on 120 simulated sizes" in html
    assert "multiply-adds" not in html
