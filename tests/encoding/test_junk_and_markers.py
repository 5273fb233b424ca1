"""Bands of loud noise, values that mark invalid samples, and bounds in the wrong units."""

import numpy as np
import pytest

import cppca
from cppca.formats.arrays import as_cube

from .test_noise import streamed

JUNK = (11, 12, 13, 39)


@pytest.fixture(scope="module")
def noisy(small):
    cube = small.copy()
    cube[..., JUNK] = np.random.default_rng(0).normal(0, 5000, (*cube.shape[:2], len(JUNK)))
    return cube


@pytest.mark.parametrize("options", [{"bits_per_sample": 0.5}, {"snr": 35}, {"subrate": 0.3}])
def test_junk_bands_are_coded_as_if_flagged(noisy, tmp_path, options):
    result = cppca.encode_file(noisy, tmp_path / "x.cppca", **options)
    assert result.junk_bands == JUNK
    cppca.write(tmp_path / "x.npy", noisy)
    flagged = cppca.encode(cppca.read(tmp_path / "x.npy", bad_bands=JUNK), **options)
    good = [
        np.delete(x, JUNK, axis=2)
        for x in (noisy, *map(cppca.decode, (tmp_path / "x.cppca", flagged)))
    ]
    assert cppca.compare(good[0], good[1]).snr == pytest.approx(result.ordinary_snr, abs=0.01)
    assert result.ordinary_snr == pytest.approx(cppca.compare(good[0], good[2]).snr, abs=0.2)
    assert cppca.read(tmp_path / "x.cppca").metadata.good_bands is None


def test_a_smooth_band_that_is_unlike_the_others_is_no_junk(small, tmp_path):
    cube = small.copy()
    cube[..., 7] = 5000 * np.sin(np.indices(cube.shape[:2]).sum(axis=0) / 9)
    assert cppca.encode_file(cube, tmp_path / "x.cppca", snr=35).junk_bands == ()


@pytest.mark.parametrize("code", [cppca.encode, streamed])
@pytest.mark.parametrize("dtype", ["u1", "i2", "f2"])
@pytest.mark.parametrize(
    "options",
    [
        {"max_error": 4},
        {"max_error": "9%"},
        {"bits_per_sample": 2},
        {"subrate": 0.3, "bits_per_sample": 2},
    ],
)
def test_no_valid_sample_decodes_to_an_invalid_one(small, code, dtype, options):
    metadata = cppca.Metadata(nodata=40, missing_values=(0, 1, 41, 42), valid_range=(0, 90.5))
    cube = (small[:32, :40] // 50).clip(0, 120).astype(dtype)
    cube[np.isin(cube, (40, 41, 42)) & (np.arange(40) > 0)] = 43
    if code is streamed:
        data = streamed(cube, metadata=metadata, **options)
    else:
        (source := as_cube(cube)).metadata = metadata
        data = code(source, **options)
    before, after = (np.isin(x, (0, 1, 40, 41, 42)) | (x > 90) for x in (cube, cppca.decode(data)))
    assert np.array_equal(before, after)


def test_a_bound_that_would_erase_a_cube_of_floats_is_refused(small):
    reflectance = (small / 1e4).astype("f4")
    reflectance[:9] = -9999
    with pytest.raises(cppca.InputError, match=r"max_error is 8, but the values only run from"):
        cppca.encode(reflectance, max_error=8)
    for kept in (np.full_like(reflectance, 0.5), small // 1000, reflectance * 100):
        assert np.abs(cppca.decode(cppca.encode(kept, max_error=8)) - kept).max() <= 8
    assert np.abs(cppca.decode(streamed(reflectance, max_error=8)) - reflectance).max() <= 8


def test_integers_that_doubles_cannot_tell_apart_are_not_erased(small):
    cube = small[:32].astype("i8") + 2**60
    assert np.array_equal(cppca.decode(cppca.encode(cube, bits_per_sample=12)), cube)
