import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from flax import nnx
from samples import TINY, random_selector, random_sizes

import mlp_select as ms
from mlp_select.problems.space import GEMM, PYTHON
from mlp_select.rocm.mlp_classification import encode_node

SIZES = np.array([[1, 1, 1, 1], [255, 257, 33, 16383], [16385, 3, 2, 2**31 - 1], *random_sizes(20)])


def test_features_follow_the_reference():
    expected = [reference.features(size) for size in SIZES.tolist()]
    np.testing.assert_allclose(GEMM.feature_rows(SIZES, jnp), expected, rtol=1e-6)
    np.testing.assert_allclose([GEMM.features(size, PYTHON) for size in SIZES.tolist()], expected)


@pytest.mark.parametrize("blocks", [(), ((1, 1),), ((7, 3), (2, 9), (5, 5))])
def test_module_and_selector_follow_the_reference(blocks):
    selector = random_selector(3, blocks)
    expected = [reference.logits(encode_node(selector)["mlp"], size) for size in SIZES.tolist()]
    with jax.numpy_dtype_promotion("strict"):
        for logits in (selector.logits, ms.MLPNet(selector.network)):
            np.testing.assert_allclose(logits(SIZES), expected, rtol=1e-5, atol=1e-5)


def test_each_layer_is_a_module_of_its_own():
    selector = random_selector()
    model = ms.MLPNet(selector.network)
    stepwise = model.dense(model.res_blocks[0](model.scaler(GEMM.feature_rows(SIZES, jnp))))
    np.testing.assert_allclose(stepwise, selector.logits(SIZES), rtol=1e-5, atol=1e-6)
    assert jax.tree.all(jax.tree.map(np.array_equal, model.weights(), selector.network))


def test_module_under_jit_vmap_and_grad():
    model, sizes = (
        ms.MLPNet.create(blocks=[(4, 4)], kernels=2),
        jnp.array([[3, 4, 1, 5], [9, 2, 1, 7]]),
    )
    mapped = jax.jit(jax.vmap(lambda model, size: model(size), in_axes=(None, 0)))(model, sizes)
    np.testing.assert_allclose(mapped, model(sizes), rtol=1e-5)
    gradients = nnx.grad(lambda model: model(sizes)[:, 0].sum())(model)
    assert gradients["dense"]["bias"][...].tolist() == [2, 0]
    assert "scaler" not in gradients


def test_gradients_reach_a_selector_and_its_sizes(tuned):
    def total(selector):
        picked = selector.pick(SIZES[3:])[:, None]
        return jnp.take_along_axis(selector.logits(SIZES[3:]), picked, axis=1).sum()

    gradient = jax.jit(jax.grad(total))(tuned)
    picks = np.bincount(np.asarray(tuned.pick(SIZES[3:])), minlength=len(tuned.kernels))
    assert gradient.network.dense.bias.tolist() == picks.tolist()

    selector, size = random_selector(blocks=()), jnp.array([100.0, 200.0, 1.0, 300.0])
    slope = jax.grad(lambda size: selector.logits(size)[0])(size)[0]
    ends = selector.logits([[99, 200, 1, 300], [101, 200, 1, 300]])[:, 0]
    assert slope.item() == pytest.approx((ends[1] - ends[0]).item() / 2, rel=1e-2)


def test_an_optimiser_leaves_the_encoder_of_a_loaded_selector_alone(folder):
    selector = ms.load(folder)
    model, fixed = ms.MLPNet(selector.network), selector.provenance.encoder_blocks
    trained = nnx.state(model, nnx.Param)["res_blocks"]
    assert fixed > 0
    assert sorted(trained) == list(range(fixed, len(selector.network.blocks)))
    assert (
        len(nnx.state(ms.MLPNet(selector.network, encoder_blocks=0), nnx.Param)["res_blocks"]) > 2
    )


def test_fit_calls_the_module(monkeypatch):
    class Called(Exception):
        pass

    def refuse(*_):
        raise Called

    monkeypatch.setattr(ms.MLPNet, "__call__", refuse)
    with pytest.raises(Called):  # A loss of its own makes the fit trace its code anew.
        ms.fit(ms.simulate(9, 3), TINY.replace(samples=0), loss=lambda logits, *_: logits[:, 0])


def test_the_modules_call_their_own_linear_layers():
    """So whatever replaces a layer, such as a LoRA adapter, takes effect."""
    model = ms.MLPNet.create(blocks=[(8, 6)], kernels=3)
    model.res_blocks[0].res = nnx.data(lambda x: jnp.full((len(x), 6), -np.inf))
    model.dense = nnx.data(lambda x: x + 1)
    assert (model(SIZES) == 1).all()
