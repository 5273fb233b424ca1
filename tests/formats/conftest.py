import warnings

import numpy as np
import pytest
import rasterio

from cppca.cube.metadata import Metadata
from cppca.formats.registry import create, read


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


@pytest.fixture
def convert(tmp_path):
    """Write a file or a cube in another format. Returns the copy, and what was left out."""

    def run(source, name):
        cube = source if hasattr(source, "read_rows") else read(source)
        metadata = Metadata.from_json(cube.metadata.to_json(), bands=cube.shape[2])
        described = {"metadata": metadata, "companions": cube.companions, "flat": cube.flat}
        with create(tmp_path / name, shape=cube.shape, dtype=cube.dtype, **described) as writer:
            for row in range(0, len(cube), 32):
                writer.write_rows(row, cube.read_rows(row, row + 32))
        copy = read(tmp_path / name)
        np.testing.assert_array_equal(copy.read_rows(0, len(copy)), cube.read_rows(0, len(cube)))
        return copy, writer.left_out

    return run


@pytest.fixture
def tiff(tmp_path, gdal):
    """Write (rows, cols, bands) values through GDAL, and leave the file open."""

    def begin(values, name="x.tif", driver="GTiff", **profile):
        rows, columns, bands = values.shape
        file = gdal(
            tmp_path / name, "w", driver, columns, rows, bands, dtype=values.dtype, **profile
        )
        file.write(values.transpose(2, 0, 1))
        return file

    return begin


@pytest.fixture
def envi(tmp_path):
    """Write int16 values as x.img, with these keys last in x.hdr, and return the header's path."""

    def write(values, keys="", name="x.img"):
        rows, columns, bands = values.shape
        values.tofile(tmp_path / name)
        layout = f"samples = {columns}\nlines = {rows}\nbands = {bands}\ndata type = 2"
        (tmp_path / "x.hdr").write_text(f"ENVI\n{layout}\ninterleave = bip\n{keys}\n", "utf-8")
        return tmp_path / "x.hdr"

    return write


@pytest.fixture(autouse=True)
def _places_are_optional():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        yield
