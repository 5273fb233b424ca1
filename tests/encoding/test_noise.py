"""Bounds that follow the level: "noise", and a percentage."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cppca
from cppca.cube.validity import Validity
from cppca.encoding.exact.design import TrainingPatches
from cppca.encoding.exact.noise import measure_noise
from cppca.encoding.sample import cut_patches

from ..stream.test_bounded import KINDS, TYPES, generated

NOISE = np.linspace(2, 6, 60)


def noise_of(block, nodata=None):
    cut = TrainingPatches.of(
        [cut_patches(0, block, Validity(cppca.Metadata(nodata=nodata)), 10_000, 48)], 1000
    )
    return measure_noise(cut.spectra, cut.live, cut.order(), whole_cube=True).deviations


@pytest.fixture(scope="module")
def cube():
    random = np.random.default_rng(0)
    signal = random.uniform(0, 1, (64, 64, 4)) @ random.uniform(0, 1000, (4, 60))
    return signal + random.normal(0, NOISE, signal.shape)


def flight(*brightness):
    """Counts with photon noise, 48 lines at each brightness, and each sample's noise."""
    scene = np.asarray(cppca.synthetic_scene(48, 80, 48, seed=2), float)
    absorption = np.exp(-4 * np.exp(-(((np.arange(48) - 30) / 2) ** 2)))
    smooth = np.linalg.svd(np.log(scene.reshape(-1, 48).clip(50)), full_matrices=False)[2][:3]
    scene = np.exp(np.log(scene.clip(50)) @ smooth.T @ smooth) * absorption
    light = np.concatenate([scene * each for each in brightness])
    noise = np.sqrt(light / 4 + 4)
    counts = 200 + light + noise * np.random.default_rng(0).standard_normal(light.shape)
    return np.rint(counts).astype("u2"), noise


def streamed(cube, **options):
    encoder = cppca.StreamEncoder(*cube.shape[1:], cube.dtype, **options)
    return encoder.push(cube) + encoder.finish()


def test_noise_is_found_at_every_level(cube):
    assert noise_of(cube) == pytest.approx(np.tile(NOISE, (3, 1)), rel=0.3)


def test_clouds_and_invalid_samples_do_not_move_it(cube):
    spoiled = cube.copy()
    spoiled[:16] = 3 * spoiled[:16] + 4000
    spoiled[30, :, 7], spoiled[40, 5], spoiled[..., 20] = np.nan, -9999, 0
    shares = noise_of(spoiled, -9999) / NOISE
    assert not shares[:, 20].any()
    assert shares[0].max() < 1.2 and np.median(shares) > 0.8


@pytest.mark.parametrize("code", [cppca.encode, streamed])
@pytest.mark.parametrize("brightness", [(1, 1, 0.05), (0.05, 1, 2, 0.05)])
def test_dark_and_bright_samples_stay_within_their_own_noise(code, brightness):
    counts, noise = flight(*brightness)
    data = code(counts, max_error="noise")
    assert (np.abs(cppca.decode(data) - counts.astype(float)) / noise).max() < 1.4
    assert 8 * len(data) / counts.size < 3


def test_info_gives_bounds_that_hold():
    counts, _ = flight(1, 0.05)
    data = cppca.encode(counts.astype("f4") / 7, max_error="noise")
    errors, (curve,) = (
        np.abs(cppca.decode(data) - counts.astype("f4") / 7),
        cppca.info(data)["error_bounds"],
    )
    assert curve["rows"] == [0, len(counts)]
    for band, (levels, bounds) in enumerate(zip(curve["levels"], curve["bounds"], strict=True)):
        allowed = np.interp(counts[..., band] / 7, levels, bounds)
        assert 0.8 < (errors[..., band] / (allowed + 1e-4)).max() <= 1


def test_signal_in_few_bands_is_not_taken_for_noise():
    few = np.asarray(cppca.synthetic_scene(64, 64, 60))[..., ::15]
    with pytest.raises(cppca.InputError, match=r"noise cannot be told from signal.*1%"):
        cppca.encode(few, max_error="noise")
    # A recording cannot be repeated, so it is kept whole.
    assert np.array_equal(cppca.decode(streamed(few, max_error="noise")), few)


@pytest.mark.parametrize("shape", [(1, 1, 5), (1, 3, 60), (40, 40, 1)])
def test_small_cubes_have_a_finite_noise(shape):
    block = np.random.default_rng(1).normal(100, 3, shape)
    assert np.abs(cppca.decode(cppca.encode(block, max_error="noise")) - block).max() < 4


@given(
    st.sampled_from(KINDS),
    st.sampled_from(TYPES),
    st.sampled_from([1e-7, 0.1, 1, 12.5, 99]),
    st.integers(0, 99),
)
def test_a_percentage_holds_for_every_sample(kind, dtype, percent, seed):
    block = generated(kind, (9, 11, 7), dtype, seed)
    decoded = cppca.decode(cppca.encode(block, max_error=f"{percent}%"))
    changed = block.view(f"u{block.itemsize}") != decoded.view(f"u{block.itemsize}")
    for original, found in zip(block[changed].tolist(), decoded[changed].tolist(), strict=True):
        assert abs(found - original) <= abs(original) * percent / 100


def test_a_percentage_costs_what_a_bound_of_its_size_does(small):
    reflectance = (small / 1e4 + 0.5).astype("f4")
    data = cppca.encode(reflectance, max_error="0.1%")
    assert len(data) < 1.1 * len(cppca.encode(reflectance, max_error=reflectance.mean() / 1000))
    assert cppca.info(data)["coding"] == "every sample within 0.1% of its own magnitude"


@pytest.mark.parametrize("bound", ["100%", "-1%", "%", "1 percent", "nan%"])
def test_a_bad_percentage_is_refused(small, bound):
    with pytest.raises(cppca.InputError, match="percentage"):
        cppca.encode(small, max_error=bound)
