import jax
import numpy as np
import pytest
from samples import random_sizes

import mlp_select as ms
from mlp_select.model.flax_module import constructed_blocks
from mlp_select.problems.sizes import M
from mlp_select.training.encoder import ALIGNMENTS, Detail, EncoderPlan, Tile, build_encoder
from mlp_select.training.student import encode

ALL_M = np.arange(1, 17_000)
SEEN_M = np.minimum(ALL_M, 16384)
WHOLE_RANGE = EncoderPlan(low=(1, 1, 1, 1), high=(16384, 16384, 32, 16384))


def outputs_along_m(plan, n=64):
    scaler = ms.fit_scaler(random_sizes(50))
    blocks = build_encoder(plan, *scaler)
    network = ms.Network(*scaler, blocks, None)
    assert constructed_blocks(network) == len(blocks)
    sizes = np.column_stack(np.broadcast_arrays(ALL_M, n, 1, 64))
    return encode(network, len(blocks), sizes).T


def test_flags_are_exact():
    outputs = outputs_along_m(WHOLE_RANGE._replace(alignments=tuple((M, x) for x in ALIGNMENTS)))
    flags = [
        *(SEEN_M % multiple == over for over, multiple in ALIGNMENTS),
        *(2**i < ALL_M for i in range(14)),
        ALL_M >= 16384,
    ]
    assert all(any(np.array_equal(flag, output) for output in outputs) for flag in flags)
    assert max(np.corrcoef(np.log(SEEN_M), x)[0, 1] for x in outputs if np.ptp(x) > 0) > 0.999


@pytest.mark.parametrize("tile", [16, 96, 256])
def test_tile_counts_are_exact_up_to_the_plan_and_close_above(tile):
    plan = WHOLE_RANGE._replace(tiles=(Tile(tile, 64, 1),), detail=Detail(12), cu_count=104)
    counts = np.ceil(SEEN_M / tile)
    log_count = outputs_along_m(plan)[0]
    assert np.array_equal(np.round(2 ** log_count[counts <= 12]), counts[counts <= 12])
    assert len(np.unique(log_count[counts <= 12])) == 12
    np.testing.assert_allclose(log_count, np.log2(counts), atol=0.13)


def test_a_smooth_count_errs_by_under_a_percent_beside_the_last_tile():
    plan = WHOLE_RANGE._replace(tiles=(Tile(16, 64, 1),), detail=Detail(32), cu_count=104)
    half_full = (ALL_M % 16 == 8) & (ALL_M > 512) & (ALL_M < 8192)
    counts = 2 ** outputs_along_m(plan)[0][half_full]
    np.testing.assert_allclose(counts, np.ceil(ALL_M[half_full] / 16), rtol=0.01)


def test_the_first_waves_are_counted():
    plan = WHOLE_RANGE._replace(tiles=(Tile(128, 64, 2),), detail=Detail(32), cu_count=40)
    tiles_m = np.ceil(SEEN_M / 128)
    waves = np.ceil(tiles_m * 3 * 2 / 40)
    log_waves = outputs_along_m(plan, n=190)[2]
    exact = tiles_m <= 32
    assert waves[exact].max() == 5
    assert np.array_equal(np.round(2 ** log_waves[exact]), waves[exact])


@pytest.mark.parametrize("tile", [16, 96, 256])
def test_exact_counts_are_right_up_to_the_plan_and_slightly_high_above(tile):
    plan = WHOLE_RANGE._replace(tiles=(Tile(tile, 64, 1),), detail=Detail(12, 6), exact=True)
    counts, log_count = np.ceil(SEEN_M / tile), outputs_along_m(plan)[0]
    np.testing.assert_allclose(2 ** log_count[counts < 12], counts[counts < 12], rtol=1e-3)
    assert len(np.unique(log_count[counts <= 12])) == 12
    excess = log_count - np.log2(counts)
    assert excess.min() > -0.005
    assert excess.max() < (0.13 if 256 % tile else 0.01)


def test_waves_are_counted_and_a_nearly_empty_last_wave_shows():
    plan = WHOLE_RANGE._replace(
        tiles=(Tile(128, 64, 2, 20),), detail=Detail(16, 8), exact=True, cu_count=40
    )
    groups = np.ceil(SEEN_M / 128) * 3 * 2
    waves, in_last_wave = np.ceil(groups / 40), (groups - 1) % 40 + 1
    log_waves, emptiness = outputs_along_m(plan, n=190)[2:4]
    sure = (waves > 1) & (in_last_wave < 40)  # A full wave may be taken for the next one.
    assert waves.max() == 20
    np.testing.assert_allclose(log_waves[sure], np.log2(waves[sure]), atol=0.1)
    np.testing.assert_allclose(emptiness[sure], 1 - in_last_wave[sure] / 40, atol=0.15)


@pytest.mark.parametrize(("exact", "waves", "tolerance"), [(False, 6, 0), (True, 24, 5e-5)])
def test_the_order_of_the_sums_hardly_changes_the_outputs(exact, waves, tolerance):
    tiles = (Tile(128, 64, 1, waves), Tile(96, 160, 3))
    plan = WHOLE_RANGE._replace(tiles=tiles, detail=Detail(16, 8), exact=exact, cu_count=304)
    scaler, sizes = ms.fit_scaler(random_sizes(50)), random_sizes(3000)
    blocks = build_encoder(plan, *scaler)
    single = ms.Network(*scaler, blocks, None)
    double = jax.tree.map(lambda x: x.astype(np.float64), single)
    np.testing.assert_allclose(
        *(encode(x, len(blocks), sizes) for x in (single, double)), rtol=0, atol=tolerance
    )
