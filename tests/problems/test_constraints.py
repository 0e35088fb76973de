"""Constraints mean what they do in Python, wherever a selector picks."""

import itertools
import random
import shutil
import subprocess

import jax
import numpy as np
import onnxruntime
import pytest
from samples import random_selector

import mlp_select as ms
from mlp_select.model.network import Layer
from mlp_select.problems.predicates import Rule

TOP = 2**31 - 1
CONFIGS = [
    {"block": block, "shift": shift, "even": even, "order": order}
    for block, shift, (even, order) in itertools.product(
        (1, 16, 48), (-3, 0), [(True, "row"), (False, "col")]
    )
]
PROBLEMS = [
    {"n": n, "k": k, "dtype": dtype, "causal": (n + k) % 2 == 0}
    for n, k, dtype in itertools.product((0, 1, 48, 97, 70_000, TOP), (0, 5, 64, 2**20), ("a", "b"))
]
SPACE = ms.Space.of(list(PROBLEMS[0]), PROBLEMS)
ROWS = np.asarray(SPACE.encode(PROBLEMS), np.int64)
BIAS = np.random.default_rng(0).permutation(len(CONFIGS)).astype(np.float32)


def selector_with(*constraints):
    features = SPACE.feature_count
    dense = Layer(np.zeros((features, len(CONFIGS)), np.float32), BIAS)
    network = ms.Network(np.zeros(features, np.float32), np.ones(features, np.float32), (), dense)
    kernels = tuple(ms.Kernel(settings=config) for config in CONFIGS)
    return ms.Selector(network, kernels, space=SPACE, constraints=constraints)


def ranking_in_python(text, problem):
    def holds(config):
        try:
            return eval(text, {}, problem | config)
        except ZeroDivisionError:
            return False

    valid = [i for i in np.argsort(-BIAS).tolist() if holds(CONFIGS[i])]
    return valid + [-1] * (len(CONFIGS) - len(valid))


def random_number(rng, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice(["n", "k", "k", "block", "block", "shift", "even", "causal", "7", "64"])
    left, right = random_number(rng, depth - 1), random_number(rng, depth - 1)
    if rng.random() < 0.25:  # One factor is small, so that nothing comes near 2^62.
        return f"({left} * {rng.choice(['block', 'shift', '-5'])})"
    return f"({left} {rng.choice(['+', '-', '//', '%', '%', 'or', 'and'])} {right})"


def random_constraint(rng, depth=2):
    if depth and rng.random() < 0.5:
        parts = random_constraint(rng, depth - 1), random_constraint(rng, depth - 1)
        return rng.choice(["({} or {})", "({} and {})", "(not {} or {})"]).format(*parts)
    if rng.random() < 0.2:
        return rng.choice(["dtype == 'a'", "order != 'row'", "'c' == dtype", "causal == True"])
    comparison = rng.choice(["{} < {}", "{} >= {}", "{} == {}", "{} != {}", "-2 <= {} <= {}"])
    return comparison.format(random_number(rng, 2), random_number(rng, 2))


TEXTS = [
    "n % block == 0",
    "n * k <= 4096 * block",
    "n == 0 or 96 % n == 0 and block > 1",
    "block > 1",
    "n > 48",
    *(random_constraint(random.Random(seed)) for seed in range(25)),
]


@pytest.mark.parametrize("text", TEXTS)
def test_jax_and_onnx_agree_with_python(text, tmp_path):
    selector = selector_with(text)
    expected = np.array([ranking_in_python(text, problem) for problem in PROBLEMS])
    both = jax.jit(lambda rows: (selector.pick(rows), selector.top_k(rows, 99)))
    picks, ranked = both(ROWS.astype(np.int32))
    assert (picks.tolist(), ranked.tolist()) == (expected[:, 0].tolist(), expected.tolist())
    ms.export(selector, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.run(["pick"], {"sizes": ROWS})[0].tolist() == picks.tolist()
    for problem, own in zip(PROBLEMS, expected, strict=True):
        if own[0] >= 0:
            assert selector.ranking(**problem) == selector.name(own[own >= 0])
            assert selector.settings(**problem) == CONFIGS[own[0]]
        else:
            with pytest.raises(ms.InputError, match="constraint"):
                selector.select(**problem)


def run_c(folder, source, rows):
    (folder / "main.c").write_text(source)
    flags = "-std=c99 -Wall -Wextra -Wpedantic -Wconversion -Werror -fsanitize=undefined"
    command = ["cc", *flags.split(), "-fno-sanitize-recover", "main.c", "-o", "main", "-lm"]
    built = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert built.stderr == ""
    ran = subprocess.run(folder / "main", input=rows.tobytes(), capture_output=True, check=True)
    return ran.stdout.decode()


RANKS = """
#include <stdio.h>
#define SHOW(p) count = p##_rank(x, ranked, 12); printf("%d ", p##_pick(x[0], x[1], x[2], x[3])); \\
    for (i = 0; i < 12; i++) printf("%d ", i < count ? ranked[i] : -1);
int main(void) {
    int64_t x[4];
    int i, count, ranked[12];
    while (fread(x, sizeof x, 1, stdin) == 1) { CALLS }
    return 0;
}
"""
needs_c = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def ranks_in_c(selectors, rows, folder):
    """Return the pick and then the ranking, as `[selectors, rows, 13]`."""
    for i, selector in enumerate(selectors):
        ms.export(selector, folder / f"s{i}.h", prefix=f"s{i}")
    includes = "".join(f'#include "s{i}.h"\n' for i in range(len(selectors)))
    calls = " ".join(f"SHOW(s{i})" for i in range(len(selectors)))
    numbers = run_c(folder, includes + RANKS.replace("CALLS", calls), rows).split()
    return np.array(numbers, int).reshape(len(rows), len(selectors), 13).swapaxes(0, 1)


@needs_c
def test_c_agrees_with_python(tmp_path):
    found = ranks_in_c(list(map(selector_with, TEXTS)), ROWS, tmp_path)
    expected = np.array([[ranking_in_python(text, x) for x in PROBLEMS] for text in TEXTS])
    assert 0.2 < (expected >= 0).mean() < 0.8
    assert found[..., 1:].tolist() == expected.tolist()
    assert found[..., 0].tolist() == expected[..., 0].tolist()


@needs_c
def test_a_number_past_the_limit_is_never_valid(tmp_path):
    selector = selector_with("n * n * n * block != 1")
    rows = np.array([[5, 0, 0, 0], [TOP, 0, 0, 0]])
    assert (ranks_in_c([selector], rows, tmp_path)[0, :, 0] >= 0).tolist() == [True, False]
    assert (jax.jit(selector.pick)(rows) >= 0).tolist() == [True, False]
    with pytest.raises(ms.InputError, match=r"'n \* n \* n \* block != 1' comes to a number past"):
        selector.pick(rows)


@needs_c
@pytest.mark.parametrize("is_stated", [True, False])
def test_constraints_and_size_conditions_hold_together(tmp_path, is_stated):
    kernels = tuple(
        ms.Kernel(settings={"block": 2**i}, rule=Rule(multiple=(1, 1 + i % 3, 1, 1)))
        for i in range(1, 7)
    )
    plain = random_selector(6).replace(solutions=kernels, table=(9, 3, 5, 0, 7, 1))
    selector = plain.replace(constraints=["M % block == 0"])
    if not is_stated:
        selector = plain.replace(alignments=[(x.name, "m", x.settings["block"]) for x in kernels])
    rows = np.random.default_rng(0).integers(1, 200, (500, 4))
    picks = np.asarray(selector.pick(rows))
    runs = np.array(
        [(rows[:, 0] % 2**i == 0) & (rows[:, 1] % (1 + i % 3) == 0) for i in range(1, 7)]
    )
    assert ((picks >= 0) == runs.any(axis=0)).all()
    assert all(runs[selector.table.index(x), row] for row, x in enumerate(picks) if x >= 0)
    assert ranks_in_c([selector], rows, tmp_path)[0, :, 0].tolist() == picks.tolist()
    assert selector.in_numpy.pick(rows).tolist() == picks.tolist()
    ms.export(selector, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.run(["pick"], {"sizes": rows})[0].tolist() == picks.tolist()


@needs_c
def test_the_c_header_gives_a_kernels_settings(tmp_path):
    ms.export(selector_with(), tmp_path / "s.h", prefix="s")
    source = """#include <stdio.h>
    #include "s.h"
    int main(void) {
        printf("%d %d %d ", (int)s_setting(4, "block"), (int)s_setting(4, "shift"),
               (int)s_setting(4, "even"));
        printf("%s %s", s_text(5, "order"), s_settings[0]);
        return s_text(99, "order") || s_text(4, "none") || s_setting(4, "order") || s_settings[4];
    }"""
    assert run_c(tmp_path, source, ROWS) == "16 -3 1 col block"


def test_a_selector_with_constraints_is_an_argument_of_jit_vmap_and_export():
    selector, rows = selector_with("n * k % block == 1"), ROWS.astype(np.int32)
    picks = selector.pick(rows).tolist()
    assert jax.jit(jax.vmap(ms.Selector.pick, (None, 0)))(selector, rows).tolist() == picks
    assert jax.export.export(jax.jit(selector.pick))(rows).call(rows).tolist() == picks
    assert selector.pick(rows[:0]).shape == (0,)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n % blok == 0", "names blok, which is unknown; the dimensions are n, k"),
        ("__import__('os').system('true')", "calls a function"),
        ("min(n, k) > 1", "calls a function"),
        ("n % 0 == 0", "divides by zero"),
        ("n // shift > 1", "divides by zero, for 'block=1,shift=0"),
        ("n / 2 > 1", "not allowed"),
        ("2 ** n > 1", "not allowed"),
        ("n.real > 1", "not allowed"),
        ("n > 1.5", "has the value 1.5"),
        ("n = 4", "is not an expression"),
        ("1) or (1", "is not an expression"),
        ("order > 1", "uses order as a whole number"),
        ("-" * 900 + "n", "nested more than"),
    ],
)
def test_a_bad_constraint_is_quoted(text, message):
    with pytest.raises(ms.InputError, match=message) as caught:
        ms.Tuner(CONFIGS, dims=SPACE, constraints=[text]).ask(PROBLEMS[0])
    assert repr(text) in str(caught.value)


def test_a_division_by_zero_that_leaves_no_pick_is_an_error_outside_jit():
    selector = selector_with("block % n == 0")
    for pick in (lambda: selector.select(**PROBLEMS[0]), lambda: selector.pick(ROWS)):
        with pytest.raises(ms.InputError, match="'block % n == 0' divides by zero"):
            pick()


def test_a_selector_refuses_a_name_that_it_does_not_know():
    with pytest.raises(ms.InputError, match="names blok"):
        selector_with("blok > 1")
