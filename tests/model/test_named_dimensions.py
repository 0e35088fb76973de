"""Picking in a space other than Tensile's, from Python and from the command line."""

import csv
import io

import exported
import jax
import numpy as np
import pandas as pd
import pytest
import reference
from samples import random_selector

import mlp_select as ms
from mlp_select.model.selector import Provenance, pack_sizes

SPACE, ROWS = exported.SPACE, exported.problems()
PROBLEMS = [dict(zip(SPACE.names, SPACE.decode(row), strict=True)) for row in ROWS]
GOOD = {"batch": 0, "dtype": "float16", "seq len */ int": 512, "causal": True, "k": 64}
TYPED = "batch=0,dtype=float16,seq len */ int=512,causal=True,k=64"


@pytest.fixture(scope="module")
def selector():
    return exported.named()


@pytest.fixture(scope="module")
def logits(selector):
    features = [reference.named_features((0, 3, 0, 2, 0), row) for row in ROWS.tolist()]
    return reference.network_logits(selector.network, np.array(features))


@pytest.fixture(scope="module")
def folder(selector, tmp_path_factory):
    measured = Provenance(packed_sizes=pack_sizes([[0, 1, 500, 1, 64], [9, 0, 512, 1, 99]]))
    ms.save(selector.replace(provenance=measured), path := tmp_path_factory.mktemp("named") / "s")
    return path


def test_every_path_gives_the_top_score_of_a_plain_forward_pass(selector, logits):
    expected = logits.argmax(axis=1).tolist()
    assert set(expected) >= {0, 6}  # Kernel 6 has GEMM conditions, which must not apply.
    encoded = SPACE.encode(pd.DataFrame(PROBLEMS))
    np.testing.assert_allclose(selector.logits(encoded), logits, atol=1e-4)
    assert jax.jit(selector.pick)(encoded).tolist() == expected
    assert selector.in_numpy.pick(encoded).tolist() == expected
    for given in (encoded, encoded.tolist(), PROBLEMS, pd.DataFrame(PROBLEMS)):
        assert selector.pick(given).tolist() == expected
    assert [selector.select(**x) for x in PROBLEMS] == [selector.kernels[i] for i in expected]


def test_a_ranking_follows_the_scores(selector, logits):
    expected = np.argsort(-logits, axis=1)[:50]
    assert selector.top_k(ROWS[:50], 3).tolist() == expected[:, :3].tolist()
    names = np.array(selector.kernels)[expected].tolist()
    assert [selector.ranking(**problem) for problem in PROBLEMS[:50]] == names


def test_settings_are_typed_and_the_callers_own(selector, logits):
    problem = PROBLEMS[logits.argmax(axis=1).tolist().index(0)]
    selector.settings(**problem).clear()
    settings = selector.settings(**problem)
    assert settings == {"BLOCK_M": 16, "EVEN": True, "f": 0.5, "mode": "007"}
    assert list(map(type, settings.values())) == [int, bool, float, str]


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.uint32, np.float32])
def test_under_jit_an_invalid_problem_gets_no_pick(selector, dtype):
    odd = {np.float32: 1.5, np.uint32: 2**31}.get(dtype, -1)
    rows = np.array([[8, 2, 8, 1, 0], [8, 3, 8, 0, 8], [8, 0, odd, 0, 8]], dtype)
    assert jax.jit(selector.pick)(rows).tolist() == [selector.pick([8, 2, 8, 1, 0]), -1, -1]
    assert (jax.jit(lambda x: selector.top_k(x, 2))(rows)[1:] == -1).all()


def test_under_jit_an_invalid_gemm_size_gets_no_pick():
    picks = jax.jit(random_selector().pick)(np.array([[8, 8, 1, 8], [8, 0, 1, 8]]))
    assert (picks >= 0).tolist() == [True, False]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": "int8"}, "'dtype' must be one of 'bfloat16', 'float16', .* found 'int8'"),
        ({"k": 1.5}, "'k' must be a whole number from 0 to 2147483647, found 1.5"),
        ({"k": -1}, "'k' must be a whole number"),
        ({"k": 2**31}, "'k' must be a whole number"),
        ({"batch": None}, "'batch' is missing"),
        ({"k": None, "kk": 64}, "'k' is missing, but there is 'kk'"),
        ({"m": 64}, "there is no dimension 'm'"),
    ],
)
def test_a_bad_problem_is_named_with_what_is_allowed(selector, folder, cli, change, message):
    problem = {name: value for name, value in (GOOD | change).items() if value is not None}
    for method in (selector.select, selector.settings, selector.ranking):
        with pytest.raises(ms.InputError, match=message):
            method(**problem)
    result = cli("select", folder, ",".join(f"{x}={y}" for x, y in problem.items()))
    assert result.code == 2
    assert message.split(" must")[0] in result.err


def test_encoded_problems_are_checked_outside_jit(selector):
    with pytest.raises(ms.InputError, match="'dtype' must be the position of one of"):
        selector.pick(exported.INVALID_PROBLEMS[1:2])
    for pick in (selector.pick, jax.jit(selector.pick)):
        with pytest.raises(ms.InputError, match=r"must have the shape .*dtype"):
            pick(np.ones((2, 4), int))


def test_a_gemm_selector_takes_its_dimensions_by_position_or_by_name():
    selector = random_selector()
    assert selector.select(8, 16, 9000) == selector.select(K=9000, n=16, M=8, batch=1)
    with pytest.raises(ms.InputError, match="'k' is missing"):
        selector.select(8, 16)
    with pytest.raises(ms.InputError, match="there is no dimension 'heads'"):
        selector.select(8, 16, 32, heads=4)


def test_select_gives_a_row_for_each_line_of_a_file(selector, folder, cli, tmp_path):
    problems = [*PROBLEMS[:40], PROBLEMS[0]]
    frame = pd.DataFrame(problems).assign(note="ignored")
    frame[frame.columns[::-1]].to_csv(tmp_path / "problems.csv", index=False)
    picks = cli("select", folder, tmp_path / "problems.csv", "--top", 3, "--json").json
    assert [x["problem"] for x in picks] == problems
    assert [x["kernel"] for x in picks] == [selector.select(**x) for x in problems]
    assert [x["settings"] for x in picks] == [selector.settings(**x) for x in problems]
    assert [x["ranked"] for x in picks] == [selector.ranking(**x)[:3] for x in problems]


def test_select_keeps_repeats_and_gives_settings_for_gemm_sizes_too(cli, tmp_path):
    kernels = tuple(ms.Kernel(f"BLOCK_M={16 << i},num_warps=4") for i in range(4))
    ms.save(selector := random_selector().replace(solutions=kernels), tmp_path / "s")
    (tmp_path / "sizes.csv").write_text("m,n,k\n9000,8,8\n8,8,9000\n9000,8,8\n")
    picks = cli("select", tmp_path / "s", tmp_path / "sizes.csv", "--json").json
    sizes = [(9000, 8, 8), (8, 8, 9000), (9000, 8, 8)]
    assert [x["size"] for x in picks] == [[m, n, 1, k] for m, n, k in sizes]
    assert [x["settings"] for x in picks] == [selector.settings(*size) for size in sizes]
    assert picks[0]["settings"]["num_warps"] == 4


def test_select_takes_typed_problems_in_every_form(selector, folder, cli):
    line = f"{TYPED}  {selector.select(**GOOD)}\n"
    pairs = TYPED.split(",")
    forms = [[TYPED], pairs, [", ".join(pairs[::-1])], [" ".join(pairs)], ["0,float16,512,true,64"]]
    assert [cli("select", folder, *form).out for form in forms] == [line] * len(forms)
    assert cli("select", folder, TYPED, TYPED).out == 2 * line
    assert "'k' is given twice" in cli("select", folder, f"{TYPED},k=8").err
    assert "neither a file nor a problem" in cli("select", folder, "missing.csv").err


def test_select_explains_and_warns_in_the_terms_of_the_space(folder, cli):
    (pick,) = cli("select", folder, TYPED.replace("k=64", "k=128"), "--explain", "--json").json
    assert pick["warnings"] == ["k = 128 is outside the measured range, 64 to 99"]
    assert [x["problem"]["dtype"] for x in pick["nearest"]] == ["float16", "bfloat16"]
    assert pick["margin"] == pytest.approx(pick["logits"][0] - pick["logits"][1])


def test_a_category_stays_text_in_csv(folder, cli):
    odd = SPACE.dimensions[1].categories[2]
    printed = cli("select", folder, TYPED.replace("float16", odd), "--csv").out
    header, row = csv.reader(io.StringIO(printed))
    assert header == [*SPACE.names, "kernel"]
    assert row[:5] == ["0", f"'{odd}", "512", "True", "64"]
