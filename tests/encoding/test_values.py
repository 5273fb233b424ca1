"""No-data, fill, constant bands and bad bands, through the codec."""

import numpy as np
import pytest

import cppca
from cppca.formats.arrays import as_cube


def described(values, **metadata):
    cube = as_cube(values)
    cube.metadata = cppca.Metadata(**metadata)
    return cube


def round_trip(cube, **options):
    return cppca.decode(cppca.encode(cube, **options))


@pytest.mark.parametrize("options", [{"subrate": 0.4}, {"snr": 35}])
@pytest.mark.parametrize("nodata", [-9999, None])
def test_a_border_is_exact_and_harmless_whether_declared_or_not(small, snr, nodata, options):
    bordered = np.pad(small, ((25, 3), (1, 30), (0, 0)), constant_values=-9999)
    decoded = round_trip(described(bordered, nodata=nodata), **options)
    assert np.array_equal(decoded == -9999, bordered == -9999)
    assert snr(small, decoded[25:-3, 1:-30]) > snr(small, round_trip(small, **options)) - 0.5


@pytest.mark.parametrize("marker", [np.nan, np.inf, -3.4e38])
def test_scattered_markers_are_exact_and_harmless(small, snr, marker):
    holes = np.random.default_rng(0).random(small.shape) < 0.001
    cube = np.where(holes, marker, small).astype(np.float32)
    decoded = round_trip(cube, subrate=0.3)
    assert np.array_equal(decoded[holes], cube[holes], equal_nan=True)
    assert snr(small, decoded, ~holes) > snr(small, round_trip(small, subrate=0.3)) - 1.5


def test_constant_and_empty_bands_are_exact_even_in_part_of_the_cube(small, snr):
    cube = small / 7.0
    cube[..., 3], cube[..., 4], cube[..., 5], cube[:36, :, 6] = 0, 0.1, np.nan, np.nan
    decoded = round_trip(cube, snr=40)
    assert np.array_equal(decoded[..., 3:6], cube[..., 3:6], equal_nan=True)
    assert np.array_equal(np.isnan(decoded), np.isnan(cube))
    assert snr(cube, decoded) > 39.5


def test_no_valid_sample_decodes_to_the_no_data_value(small):
    cube = np.clip(small // 30 - 30, 1, 255).astype(np.uint8)
    cube[:4] = 0
    decoded = round_trip(described(cube, nodata=0), snr=12)
    assert np.array_equal(decoded == 0, cube == 0)
    assert np.abs(decoded.astype(int) - cube).max() < 128


@pytest.mark.parametrize("options", [{"subrate": 0.4}, {"snr": 35}, {"bits_per_sample": 0.5}])
def test_junk_in_flagged_bands_neither_spoils_the_rest_nor_is_blanked(small, snr, options):
    good = np.arange(40) % 20 != 7
    junk = np.where(good, small, np.random.default_rng(0).normal(0, 1e5, small.shape))
    data = cppca.encode(described(junk, good_bands=good), **options)
    decoded, clean = cppca.decode(data), round_trip(small[..., good] * 1.0, **options)
    assert snr(small[..., good], decoded[..., good]) > snr(small[..., good], clean) - 0.7
    assert np.corrcoef(decoded[..., 7].ravel(), junk[..., 7].ravel())[0, 1] > 0.5
    assert cppca.DecodedCube(data).metadata.good_bands == tuple(good)


def test_masked_samples_come_back_as_no_data(small, snr):
    mask = np.zeros(small.shape, bool)
    mask[10:30, 20:50] = True
    cube = cppca.DecodedCube(cppca.encode(np.ma.array(small, mask=mask), snr=40))
    assert np.array_equal(np.asarray(cube) == cube.metadata.nodata, mask)
    assert snr(small, cube, ~mask) > 39.5


def test_a_large_cube_that_is_nearly_all_fill_is_still_coded_well(small, snr):
    cube = np.zeros((900, 300, 40), np.int16)
    cube[410:420, 100:190] = small[:10]
    assert snr(small[:10], round_trip(cube, snr=40)[410:420, 100:190]) > 39.5


@pytest.mark.parametrize("dtype", ["u1", "i1", ">i2", "u4", "i8", "u8", "f2", ">f4"])
def test_every_type_comes_back_as_itself(small, snr, dtype):
    cube = np.clip(small // 64, 0, 127).astype(dtype)
    decoded = round_trip(cube, snr=25)
    assert decoded.dtype == cube.dtype.newbyteorder("=")
    assert snr(cube, decoded) > 24.5
