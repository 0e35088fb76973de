import exported
import numpy as np
import pytest
from samples import random_selector

from mlp_select.model import pick_jax
from mlp_select.model.pick_jax import apply_sparse_block, sparse_blocks


def test_the_encoder_is_found_by_its_zeros_and_gives_the_same_bits(tuned):
    network, dense = tuned.network, random_selector().network
    sparse, _ = sparse_blocks(network, len(network.blocks))
    assert len(sparse) == tuned.provenance.encoder_blocks > 0
    assert sparse_blocks(dense, len(dense.blocks))[0] == ()

    features = tuned.space.feature_rows(exported.sizes())
    x = ours = (features - network.mean) / network.scale
    for own, (linear1, linear2, res) in zip(sparse, network.blocks, strict=False):
        hidden = np.maximum(x @ linear1.kernel + linear1.bias, 0)
        x = np.maximum(hidden @ linear2.kernel + linear2.bias + x @ res.kernel + res.bias, 0)
        ours = np.asarray(apply_sparse_block(own, ours.T).T)  # Its units have another order.
        assert sorted(ours.T.tolist()) == sorted(x.T.tolist())


@pytest.mark.parametrize("name", ["trained", "sparse"])
def test_a_large_batch_gets_the_logits_of_a_small_one(tuned, name, monkeypatch):
    selector, sizes = exported.selectors(tuned)[name].replace(), exported.sizes()[:1000]
    monkeypatch.setattr(pick_jax, "_MANY_SIZES", len(sizes))
    expected = selector.in_numpy.logits(sizes)
    np.testing.assert_allclose(selector.logits(sizes), expected, rtol=1e-4, atol=1e-4)
    picks = selector.in_numpy.pick(sizes)
    assert np.mean(np.asarray(selector.pick(sizes)) == picks) > 0.995  # Rounding settles ties.
    assert vars(selector._in_jax)["_without_zeros"].sparse
