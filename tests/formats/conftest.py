import warnings

import numpy as np
import pytest
import rasterio

from cppca.cube.metadata import Metadata


@pytest.fixture
def values():
    """A small cube whose three sizes differ, so that swapped axes show."""
    return np.random.default_rng(0).integers(1, 120, (7, 5, 4)).astype("int16")


@pytest.fixture
def metadata():
    return Metadata(
        wavelengths=[400.123456789012, 500.5, 600, 700.25],
        fwhm=[5.5, 6, 6.25, 7.123456789],
        wavelength_units="Nanometers",
        good_bands=[True, False, True, True],
        band_names=["blue", "green", "red µ", "edge"],
        nodata=-9999,
        scales=[0.0001] * 4,
        offsets=[0.5] * 4,
        reflectance_scale=10000,
        crs="EPSG:32633",
        transform=[30, 0, 366975.1, 0, -30, 5807085.7],
    )


@pytest.fixture
def gdal():
    """Open a file with GDAL, the independent reader."""

    def open_file(path, *arguments, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
            return rasterio.open(path, *arguments, **options)

    return open_file


@pytest.fixture
def spectral_values():
    """Read an ENVI pair's stored values with Spectral Python."""

    def load(cube):
        from spectral.io import envi

        data, header = cube.files
        image = envi.open(header, data)
        with image.fid:
            return np.array(image.open_memmap(interleave="bip")), image.metadata

    return load
