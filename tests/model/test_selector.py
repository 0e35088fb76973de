import pickle
from dataclasses import FrozenInstanceError, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from samples import constant_node, problem_type, random_selector, random_sizes, with_ranges

import mlp_select as ms
from mlp_select.problems.kernel import Source
from mlp_select.problems.predicates import Rule, passes
from mlp_select.rocm.mlp_classification import decode_node
from mlp_select.rocm.solutions import kernel_of


def with_rules(selector, rules):
    return selector.replace(
        solutions=tuple(replace(x, rule=y) for x, y in zip(selector.solutions, rules, strict=True))
    )


def select(selector, size):
    m, n, batch, k = size
    return selector.select(m=m, n=n, k=k, batch=batch)


@pytest.fixture(scope="module")
def picky():
    """Most kernels reject most sizes, and solution indices are not in logit order."""
    rules = [Rule(multiple=(2 + i % 3, 1, 1, 1), low=(1, 1, 1, 4**i)) for i in range(6)]
    return with_rules(random_selector(6), rules).replace(table=(12, 10, 15, 11, 14, 13))


def test_a_failing_top_score_is_not_followed_by_the_runner_up():
    selector = decode_node(constant_node([0.5, -1, 3, 2, 1, 2.5], range(6)))
    selector = with_rules(selector, [Rule(low=(1 + 7 * (i == 2), 1, 1, 1)) for i in range(6)])
    sizes = [[8, 1, 1, 1], [7, 1, 1, 1]]
    assert selector.pick(sizes).tolist() == [2, 1]
    assert selector.top_k(sizes, 99).tolist() == [[2, 5, 3, 4, 0, 1], [5, 3, 4, 0, 1, -1]]


def test_every_path_follows_the_runtimes_rule(picky):
    sizes, order = random_sizes(400), np.argsort(picky.table)
    expected = []
    for size, logits in zip(sizes.tolist(), np.asarray(picky.logits(sizes)), strict=True):
        position = reference.pick(
            logits[order], [passes(picky.solutions[i].rule, size) for i in order]
        )
        expected.append(-1 if position < 0 else 10 + position)
    assert len(set(expected)) > 4
    assert picky.pick(sizes).tolist() == expected
    assert picky.in_numpy.pick(sizes).tolist() == expected
    assert jax.jit(lambda selector, x: selector.pick(x))(picky, sizes).tolist() == expected
    assert jax.jit(jax.vmap(picky.pick))(sizes).tolist() == expected
    assert jax.jit(lambda: picky.replace().pick(sizes))().tolist() == expected
    for size, index in zip(sizes.tolist(), expected, strict=True):
        if index >= 0:
            assert select(picky, size) == picky.name(index)
        else:
            with pytest.raises(ms.InputError, match="no kernel accepts"):
                select(picky, size)


def test_top_k_under_jit_and_in_numpy(picky):
    sizes = random_sizes(50)
    assert np.array_equal(picky.in_numpy.top_k(sizes, 99), picky.top_k(sizes, 99))
    assert np.array_equal(jax.jit(lambda x: picky.top_k(x, 3))(sizes), picky.top_k(sizes, 3))


def test_pick_ignores_the_workspace_limit_and_top_k_does_not():
    selector = with_rules(
        decode_node(constant_node([0, 1], range(2))), [Rule(), Rule(max_outputs=100)]
    )
    assert selector.pick([11, 10, 1, 1]) == 1
    assert selector.top_k([[10, 10, 1, 1], [11, 10, 1, 1]], 1).tolist() == [[1], [0]]
    assert selector.in_numpy.top_k([[10, 10, 1, 1], [11, 10, 1, 1]], 1).tolist() == [[1], [0]]


def test_an_exact_tie_goes_to_the_first_logit_on_every_path():
    selector = decode_node(constant_node([0, 1, 1], range(3)))
    assert selector.select(5, 5, 5) == selector.name(selector.pick([5, 5, 1, 5])) == "solution 1"
    assert selector.in_numpy.pick([[5, 5, 1, 5]]).tolist() == [1]


def test_a_kernel_that_ties_with_a_failing_top_score_is_not_lost():
    selector = decode_node(constant_node([1, 1], (1, 0)))
    selector = with_rules(selector, [Rule(low=(9, 1, 1, 1)), Rule()])
    assert selector.pick([5, 5, 1, 5]) == 0
    assert selector.select(5, 5, 5) == selector.name(0)


@pytest.mark.parametrize("shape", [(4,), (0, 4), (2, 3, 4), (70_001, 4)])
def test_any_leading_shape(shape):
    selector = random_selector()
    sizes = random_sizes(int(np.prod(shape[:-1]))).reshape(shape)
    logits = selector.logits(sizes)
    assert logits.shape == (*shape[:-1], 4)
    assert np.array_equal(selector.pick(sizes), np.asarray(logits).argmax(axis=-1))
    np.testing.assert_allclose(jax.jit(selector.logits)(sizes), logits, rtol=1e-4, atol=1e-5)


def test_sizes_past_int32_are_clamped_not_wrapped():
    selector = with_rules(random_selector(2), [Rule(multiple=(8, 1, 1, 1))] * 2)
    assert np.array_equal(selector.logits([2**40, 5, 2**33, 7]), selector.logits([16384, 5, 32, 7]))
    assert (np.asarray(selector.pick([[2**40, 5, 1, 7], [2**40 + 1, 5, 1, 7]])) >= 0).tolist() == [
        True,
        False,
    ]
    assert selector.select(2**40, np.int32(5), 7.0) == selector.select(16384, 5, 7)


@pytest.mark.parametrize(
    "size",
    [
        (0, 1, 1, 1),
        (4, -4, 1, 4),
        (4.5, 4, 1, 4),
        (4, 4, 1, np.nan),
        (2**70, 1, 1, 1),
        ("a", 1, 1, 1),
    ],
)
def test_bad_sizes_are_refused(size):
    for call in (random_selector().pick, lambda size: select(random_selector(), size)):
        with pytest.raises(ms.InputError, match="whole number"):
            call(size)


def test_sizes_need_four_numbers():
    for pick in (random_selector().pick, jax.jit(random_selector().pick)):
        with pytest.raises(ms.InputError, match="M, N, batch, K"):
            pick(jnp.ones((2, 3), int))


def test_batches_of_changing_length_compile_a_bounded_number_of_times(caplog):
    selector, sizes = random_selector(11), random_sizes(3000)
    with jax.log_compiles():
        for length in range(1, 3000, 37):
            selector.pick(sizes[:length])
    assert 1 <= sum("Compiling" in record.message for record in caplog.records) <= 4


def test_memory_does_not_grow_with_rows_times_kernels():
    rows, kernels = 1_000_000, 500
    lowered = jax.jit(random_selector(kernels).pick).lower(
        jax.ShapeDtypeStruct((rows, 4), jnp.int32)
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < rows * kernels * 4 / 20


def test_a_selector_is_immutable_and_can_be_pickled(picky):
    with pytest.raises(FrozenInstanceError):
        picky.table = ()
    sizes = random_sizes(10)
    assert pickle.loads(pickle.dumps(picky)).pick(sizes).tolist() == picky.pick(sizes).tolist()


def test_a_selector_keeps_its_own_target_and_problem_type_through_jit(tuned):
    def variant(cu_count, use_bias):
        kernels = (
            kernel_of(
                {**x.parameters, "ProblemType": problem_type(UseBias=use_bias)},
                Source("4.33.0", device=ms.Device(cu_count=cu_count)),
            )
            for x in tuned.solutions
        )
        return tuned.replace(solutions=tuple(kernels))

    same = jax.jit(lambda selector: selector)
    for cu_count, use_bias in ((304, 0), (80, 0), (80, 1)):
        kernel = same(variant(cu_count, use_bias)).solutions[0]
        assert kernel.source.device.cu_count == cu_count
        assert kernel.parameters["ProblemType"]["UseBias"] == use_bias


def test_a_range_has_its_own_biases_on_every_path(tmp_path):
    selector = with_ranges(random_selector(6))
    sizes = random_sizes(300) * [3, 1, 1, 3]
    expected = np.array(selector.replace(ranges=None).logits(sizes))
    for number, box in enumerate(selector.ranges.boxes):
        inside = box.holds(sizes.T)
        folded = selector.replace(network=selector.ranges.folded(selector.network, number))
        assert not np.allclose(expected[inside], folded.logits(sizes[inside]), atol=0.01)
        expected[inside] = folded.logits(sizes[inside])
    ms.save(selector, tmp_path / "s")
    for own in (selector, ms.load(tmp_path / "s"), jax.jit(lambda x: x)(selector)):
        np.testing.assert_allclose(own.logits(sizes), expected, rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(own.in_numpy.logits(sizes), expected, rtol=1e-4, atol=1e-5)
        assert own.pick(sizes).tolist() == expected.argmax(axis=1).tolist()
        assert [select(own, x) for x in sizes.tolist()] == [own.name(i) for i in own.pick(sizes)]


def test_an_array_of_picks_is_named_with_its_nesting(tuned):
    sizes = random_sizes(6)
    names = [tuned.select(m, n, k, batch=batch) for m, n, batch, k in sizes.tolist()]
    assert tuned.name(tuned.pick(sizes)) == names
    assert tuned.name(tuned.pick(sizes.reshape(2, 3, 4))) == [names[:3], names[3:]]
    assert tuned.name([]) == []
    with pytest.raises(ms.InputError, match="index -1, which means that no kernel can run"):
        tuned.name([0, -1])
    with pytest.raises(ms.InputError, match="must be a whole number"):
        tuned.name([0.5])
    with pytest.raises(ms.InputError, match="a traced index has no name"):
        jax.jit(tuned.name)(0)


@pytest.mark.parametrize("method", ["select", "settings", "ranking"])
def test_one_problem_is_picked_while_jax_traces_or_the_error_says_how(tuned, method):
    answers, x = [], np.ones((512, 64))

    def by_shape(selector, x):
        answers.append(getattr(selector, method)(*x.shape, 256))
        return x

    jax.jit(lambda x: by_shape(tuned.replace(), x))(x)
    assert answers == [getattr(tuned, method)(512, 64, 256)]
    with pytest.raises(ms.InputError, match="close over the selector, or use `pick`"):
        jax.jit(by_shape)(tuned, x)
    with pytest.raises(ms.InputError, match="for a traced problem, use `pick`"):
        jax.jit(lambda m: getattr(tuned, method)(m, 64, 256))(512)
