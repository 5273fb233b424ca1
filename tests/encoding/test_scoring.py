import numpy as np
import pytest

from cppca.encoding.scoring import sum_bands


@pytest.mark.parametrize("dtype", ["u2", "f8"])
@pytest.mark.parametrize("share", [0, 0.01, 0.7])
@pytest.mark.parametrize("n_pixels", [1, 64, 301])
def test_band_sums_count_just_the_samples_that_are_kept(dtype, share, n_pixels):
    rng = np.random.default_rng(0)
    pixels = rng.integers(60_000, 65_000, (n_pixels, 9)).astype(dtype)
    left_out = rng.random(pixels.shape) < share
    left_out[:, 3] = share > 0.5
    pixels[left_out] = np.nan if dtype == "f8" else 0
    kept = np.ma.array(pixels, float, mask=left_out)
    sums = sum_bands(pixels, left_out if share else None)
    np.testing.assert_array_equal(sums.counts, kept.count(axis=0))
    np.testing.assert_allclose(sums.means, kept.mean(axis=0).filled(0))
    scatter = np.square(kept - kept.mean(axis=0)).sum(axis=0).filled(0)
    np.testing.assert_allclose(sums.scatter, scatter, rtol=1e-5)
    np.testing.assert_array_equal(sums.lows, kept.min(axis=0).filled(np.inf))
    np.testing.assert_array_equal(sums.highs, kept.max(axis=0).filled(-np.inf))
