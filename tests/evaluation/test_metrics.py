import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cppca
from cppca.cube.companions import VALIDITY, Companion
from cppca.formats.arrays import as_cube


@given(st.integers(0, 10**6), st.sampled_from([0, 0.2]), st.sampled_from([0, 1e6]))
def test_figures_match_their_definitions(seed, share, offset):
    random = np.random.default_rng(seed)
    original = random.normal(size=(9, 7, 30)) + offset
    decoded = original + random.normal(0, 0.1, original.shape)
    original[random.random(original.shape) < share] = np.nan
    result = cppca.compare(original, decoded)
    first, second = (
        original.reshape(-1, 30),
        np.where(np.isnan(original), np.nan, decoded).reshape(-1, 30),
    )
    centred, squares = first - np.nanmean(first, axis=0), (first - second) ** 2
    pixel = 10 * np.log10(np.nanvar(centred, axis=1) / np.nanmean(squares, axis=1))
    assert result.snr == pytest.approx(10 * np.log10(np.nansum(centred**2) / np.nansum(squares)))
    assert result.pixel_snr == pytest.approx(pixel.mean())
    assert result.rmse == pytest.approx(np.nanmean(squares) ** 0.5)
    assert result.max_error == pytest.approx(np.nanmax(squares) ** 0.5)
    assert result.psnr == pytest.approx(
        20 * np.log10((np.nanmax(first) - np.nanmin(first)) / result.rmse)
    )
    units = [np.nan_to_num(x) / np.sqrt(np.nansum(x**2, axis=1))[:, None] for x in (first, second)]
    angles = 2 * np.arcsin(np.linalg.norm(units[0] - units[1], axis=1) / 2)
    assert result.spectral_angle == pytest.approx(np.degrees(angles.mean()), rel=1e-4)


def test_the_worst_band_and_pixel_and_lost_samples_are_named(small):
    decoded = small + np.random.default_rng(0).normal(size=small.shape)
    decoded[..., 17] += 300
    decoded[5, 6] += 2000
    decoded[60] = np.nan
    result = cppca.compare(small, decoded)
    assert (result.worst_bands[0].band, result.preview.worst_pixel) == (17, (5, 6))
    assert (result.n_lost, result.n_invented) == (90 * 40, 0)


def test_unsigned_differences_do_not_wrap_and_equal_cubes_are_exact():
    cube = np.arange(60, dtype=np.uint8).reshape(4, 5, 3) + 5
    assert cppca.compare(cube, cube - 3).max_error == 3
    assert cppca.compare(cube, cube).snr == np.inf


def test_cubes_of_different_shapes_are_refused(small):
    with pytest.raises(cppca.InputError, match=r"\(72, 90, 40\).*\(71, 90, 40\)"):
        cppca.compare(small, small[1:])


@given(st.integers(-(2**63), 2**63 - 1000), st.integers(0, 3))
def test_64_bit_integers_are_compared_to_the_last_count(level, error):
    for cube in (
        np.arange(24).reshape(2, 4, 3) + level,
        np.arange(24, dtype="u8").reshape(2, 4, 3) + (level + 2**63),
    ):
        decoded = cube.copy()
        decoded[1, 2, 0] += error
        result = cppca.compare(cube, decoded)
        assert (result.exact, result.max_error) == (not error, error)
        assert result.snr == pytest.approx(10 * np.log10(1134 / error**2) if error else np.inf)


def test_exact_means_that_every_sample_is_equal():
    cube = np.arange(24.0).reshape(2, 4, 3)
    cube[0, 1] = np.nan
    assert cppca.compare(cube, cube.astype(np.float32)).exact
    for place, value in (((1, 1, 1), np.nan), ((0, 1, 1), 5), ((0, 1, 1), np.inf), (0, 1e-200)):
        decoded = cube.copy()
        decoded[(0, 0, 0) if place == 0 else place] = value
        assert not cppca.compare(cube, decoded).exact
    assert np.isfinite(cppca.compare(cube, decoded).snr)
    odd = np.full((2, 2, 2), 2**53 + 1)
    assert cppca.compare(odd, odd.astype(float)).max_error == 1


def test_masked_samples_are_left_out(small):
    original, decoded = as_cube(small), small + 1
    mask = np.ones(small.shape[:2], np.uint8)
    mask[10:20, :5] = decoded[10:20, :5] = 0
    original.companions = {"mask": Companion(mask, ("rows", "cols"), {VALIDITY: "mask"})}
    result = cppca.compare(original, decoded)
    assert (result.max_error, result.n_valid) == (1, small.size - 50 * 40)
    assert result.snr == pytest.approx(cppca.compare(small[mask > 0], decoded[mask > 0]).snr)
    assert cppca.compare(decoded, original).n_lost == 50 * 40


def test_a_stream_may_be_an_open_file(small):
    assert cppca.compare(small, io.BytesIO(cppca.encode(small))).exact


PLACED = {
    "crs": "EPSG:32633",
    "transform": (30, 0, 5e5, 0, -30, 42e5),
    "wavelengths": [450.1, 550.2, 650.3],
    "scales": [1e-4] * 3,
    "nodata": -9999,
}


def described(**changes):
    cube = as_cube(np.arange(60, dtype="i2").reshape(4, 5, 3))
    cube.metadata = cppca.Metadata(**PLACED | changes)
    return cube


@pytest.mark.parametrize(
    ("subject", "changes"),
    [
        ("position", {"transform": (30, 0, 5e5 + 1, 0, -30, 42e5)}),
        ("position", {"transform": (30, 0, 5e5, 0, 30, 42e5)}),
        ("coordinate system", {"crs": "EPSG:32634"}),
        ("wavelengths", {"wavelengths": [450.1, 550.3, 650.3]}),
        ("scales", {"scales": [1e-3] * 3}),
        ("no-data", {"nodata": -1}),
    ],
)
def test_equal_samples_that_are_described_differently_are_not_exact(subject, changes):
    result = cppca.compare(described(), described(**changes))
    assert (result.exact, list(result.figures()["differences"])) == (False, [subject])


@pytest.mark.parametrize("ending", ["hdr", "tif", "nc", "zarr", "npy"])
def test_only_a_format_that_drops_the_description_differs(tmp_path, ending):
    cppca.write(path := tmp_path / f"copy.{ending}", described())
    microns = described(wavelengths=[0.4501, 0.5502, 0.6503], wavelength_units="µm")
    result = cppca.compare(microns, path)
    assert (result.exact, len(result.differences)) == (True, 5 * (ending == "npy"))
