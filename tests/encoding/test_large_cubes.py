"""A large cube computes only some of its planes, and must lose nothing important by that."""

import numpy as np
import pytest

import cppca
from cppca.encoding.lossy.shortlist import Shortlist
from cppca.encoding.scoring import BandSums
from cppca.stream.container.reader import StreamReader


@pytest.fixture(scope="module")
def large():
    """Six components and a noise floor, in 272 × 256 × 64."""
    rng = np.random.default_rng(0)
    images = rng.standard_normal((272, 256, 6), np.float32) * np.float32(0.5) ** np.arange(6)
    noise = rng.standard_normal((272, 256, 64), np.float32) * 4
    return np.rint(3000 + images @ rng.normal(0, 200, (6, 64)) + noise).astype(np.int16)


def test_a_size_is_met_with_few_planes_and_true_figures(large, snr):
    data = cppca.encode(large, bits_per_sample=0.7)
    reader, decoded = StreamReader(data), cppca.decode(data)
    assert 0.67 < 8 * len(data) / large.size <= 0.7
    assert 6 < reader.strip(0).values.any(axis=(0, 1)).sum() < 48
    assert reader.measured.snr == pytest.approx(snr(large, decoded), abs=1e-3)
    assert reader.measured.max_error == np.abs(decoded - large).max()


def test_a_quality_is_met_below_the_noise_floor(large, snr):
    assert 39 <= snr(large, cppca.decode(cppca.encode(large, snr=39))) < 39.8


@pytest.mark.parametrize(("width", "bound"), [(2, 0), (30, 40)])
def test_a_small_feature_that_no_sample_saw_is_kept(large, width, bound):
    cube, feature = large.copy(), np.rint(150 * np.sin(np.arange(64) / 2)).astype(np.int16)
    cube[138:141, 20 : 20 + width] += feature
    data = cppca.encode(cube, bits_per_sample=0.6)
    misses = cppca.decode(data) - cube
    assert StreamReader(data).measured.max_error == np.abs(misses).max()
    assert np.abs(misses[138:141, 20 : 20 + width]).max() <= bound


def test_a_strip_unlike_the_sample_gets_its_own_planes():
    shortlist = Shortlist(np.array([900.0, 400, 100, 20, 10, 5]), 3)
    rng = np.random.default_rng(0)
    usual = np.sqrt(shortlist.variances)[:, None] * rng.standard_normal((6, 300))
    assert shortlist.choose(usual)[0].tolist() == [0, 1, 2]
    assert shortlist.choose(usual[[0, 5, 2, 3, 1, 0]])[0].tolist() == [0, 4, 5]
    assert shortlist.choose(usual[:, :0])[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("dtype", ["u2", "f8"])
@pytest.mark.parametrize("share", [0, 0.01, 0.7])
@pytest.mark.parametrize("n_pixels", [1, 64, 301])
def test_a_spread_counts_just_the_samples_that_are_kept(dtype, share, n_pixels):
    rng = np.random.default_rng(0)
    pixels = rng.integers(60_000, 65_000, (n_pixels, 9)).astype(dtype)
    left_out = rng.random(pixels.shape) < share
    left_out[:, 3] = share > 0.5
    pixels[left_out] = np.nan if dtype == "f8" else 0
    kept = np.ma.array(pixels, float, mask=left_out)
    spread = BandSums.of(pixels, left_out if share else None)
    np.testing.assert_array_equal(spread.counts, kept.count(axis=0))
    np.testing.assert_allclose(spread.means, kept.mean(axis=0).filled(0))
    scatter = np.square(kept - kept.mean(axis=0)).sum(axis=0).filled(0)
    np.testing.assert_allclose(spread.scatter, scatter, rtol=1e-5)
    np.testing.assert_array_equal(spread.lows, kept.min(axis=0).filled(np.inf))
    np.testing.assert_array_equal(spread.highs, kept.max(axis=0).filled(-np.inf))
