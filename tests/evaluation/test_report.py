import re
from dataclasses import replace

import numpy as np
import pytest
import stock
from samples import constant_node

import mlp_select as ms
from mlp_select.evaluation.report import picked_kernels
from mlp_select.evaluation.tables import score_tables
from mlp_select.evaluation.verdict import verdict
from mlp_select.model.network import Layer
from mlp_select.model.selector import Provenance, pack_sizes
from mlp_select.rocm.mlp_classification import decode_node

SIZES = np.array([[10 * i, 10, 1, 10] for i in range(1, 21)])
TABLE = ms.Benchmarks(SIZES, [[10, 8]] * 20, ("a", "b"))


def always(name, seen=()):
    selector = decode_node(constant_node([1], [0]))
    provenance = Provenance(packed_sizes=pack_sizes(seen))
    return selector.replace(solutions=(ms.Kernel(name),), provenance=provenance)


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


def test_a_command_in_a_warning_is_shown_as_code():
    html = ms.render_report(always("a"), ms.evaluate(always("a"), TABLE), ["run `<b> x` first"])
    assert "Run <code>&lt;b&gt; x</code> first" in html and "`" not in html


def test_a_figure_that_leaves_out_picks_says_so():
    table = replace(TABLE, speed=[[-1, 8]] + [[10, 8]] * 19)
    (partial,), (whole,) = (score_tables(ms.evaluate(always("a"), x)) for x in (table, TABLE))
    assert partial.rows[0][1:3] == ["0.950", "*1.000"]
    assert "* Leaves out" in partial.footer
    assert "*" not in str(whole)


def test_each_picked_kernel_has_a_colour_and_a_tile():
    kernels = ms.simulate(1, 60).solutions
    table = ms.Benchmarks([[m, 8, 1, 8] for m in range(1, 61)], np.ones((60, 60)), kernels)
    weights = np.zeros((12, 60), np.float32)
    weights[0] = best_m = np.arange(1, 61)  # j * M - j^2 / 2 is highest at j = M.
    dense = Layer(weights, np.float32(-(best_m**2) / 2))
    selector = ms.Selector(ms.Network(np.zeros(12, "f"), np.ones(12, "f"), (), dense), kernels)
    picked = picked_kernels(ms.evaluate(selector, table), kernels)
    assert len({kernel.colour for kernel in picked}) == 60
    assert picked[0].tile == "128x128x32"


def test_a_library_gets_no_advice_and_no_count_of_multiply_adds(tmp_path):
    library = ms.load(stock.install(tmp_path / "lib"), problem_type="NN fp16", gpu="gfx942 304cu")
    table = ms.Benchmarks(SIZES, np.ones((20, len(library.solutions))), library.solutions)
    html = ms.render_report(library, ms.evaluate(library, table))
    assert "As it stands: on 20 sizes" in html
    assert "multiply-adds" not in html
