import numpy as np
import pytest

from cppca.cube.validity import is_invalid
from cppca.encoding.exact.design import TrainingPatches
from cppca.encoding.exact.noise import band_noise, noise_bounds
from cppca.encoding.sample import cut_patches

NOISE = np.linspace(2, 6, 60)


def patches(block, nodata=None):
    cut = TrainingPatches.of([cut_patches(0, block, is_invalid(block, nodata), 10_000, 48)], 1000)
    return cut.spectra, cut.live


@pytest.fixture(scope="module")
def cube():
    random = np.random.default_rng(0)
    signal = random.uniform(0, 1, (64, 64, 4)) @ random.uniform(0, 1000, (4, 60))
    return signal + random.normal(0, NOISE, signal.shape)


def test_noise_is_found_and_bounds_lie_under_it(cube):
    assert band_noise(*patches(cube)) == pytest.approx(NOISE, rel=0.25)
    assert (noise_bounds(*patches(cube)) < band_noise(*patches(cube))).all()


def test_clouds_and_invalid_samples_do_not_move_it(cube):
    spoiled = cube.copy()
    spoiled[:16] = 3 * spoiled[:16] + 4000
    spoiled[30, :, 7], spoiled[40, 5], spoiled[..., 20] = np.nan, -9999, 0
    found, clear = band_noise(*patches(spoiled, -9999)), band_noise(*patches(cube))
    assert found[20] == 0
    assert np.delete(found, 20) == pytest.approx(np.delete(clear, 20), rel=0.1)


@pytest.mark.parametrize("shape", [(1, 1, 5), (1, 3, 60), (40, 40, 1)])
def test_small_cubes_have_a_finite_noise(shape):
    block = np.random.default_rng(1).normal(100, 3, shape)
    assert (band_noise(*patches(block)) < 12).all()
