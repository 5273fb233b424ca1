"""Files as instruments and tools wrote them."""

from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import cppca
from cppca.formats.envi.pairs import parse_header
from cppca.formats.registry import read
from cppca.inputs.open import write

SHAPES = {
    "envi_agilent_offset": (8, 8, 9),
    "envi_avirisng": (10, 10, 425),
    "envi_emit": (10, 10, 285),
    "envi_headwall_corn": (31, 43, 580),
    "envi_hyperspec_toy": (167, 150, 4),
    "envi_hyspex_madonna": (41, 29, 160),
    "envi_snap_bigendian": (13, 3, 1),
    "geotiff_enmap": (32, 32, 224),
    "hdf5_neon": (30, 30, 426),
    "matlab_v5_bands_by_pixels": (100, 100, 198),
    "matlab_v73": (100, 100, 189),
    "netcdf_specim_xarray": (2, 1024, 448),
}


@pytest.fixture
def real(shared):
    return lambda name: read(max((shared / "formats" / name).iterdir()))


@pytest.mark.parametrize("name", SHAPES)
def test_a_real_file_comes_back_whole_in_every_format(real, tmp_path, gdal, name):
    source = real(name)
    assert source.shape == SHAPES[name]
    cppca.encode_file(source.files[0], tmp_path / "x.cppca")
    values, metadata = np.asarray(source), source.metadata
    for suffix in (".hdr", ".tif", ".nc", ".zarr"):
        cppca.decode_file(tmp_path / "x.cppca", tmp_path / f"{suffix[1:]}{suffix}")
        copy = read(tmp_path / f"{suffix[1:]}{suffix}")
        assert_array_equal(copy, values, strict=True)
        assert copy.metadata.coding == "lossless"
        for field in ("wavelengths", "fwhm", "good_bands", "nodata", "transform"):
            assert getattr(copy.metadata, field) == getattr(metadata, field)
        if name.startswith(("envi", "geotiff")):
            with gdal(source.files[0]) as old, gdal(copy.files[0]) as new:
                agree_in_gdal(old, new, suffix)
        elif name.startswith("netcdf") and suffix == ".nc":
            with xr.open_dataset(source.files[0]) as old, xr.open_dataset(copy.files[0]) as new:
                xr.testing.assert_equal(new, old)
                assert_array_equal(new.wavelength, old.wavelength, strict=True)


def agree_in_gdal(old, new, suffix):
    assert_array_equal(new.read(), old.read(), strict=True)
    assert (new.nodata, new.scales) == (old.nodata, old.scales)
    if not old.transform.is_identity:
        assert new.transform[:6] == pytest.approx(old.transform[:6], rel=1e-12)
    if old.crs and old.crs.is_projected:
        assert new.crs.to_dict() == pytest.approx(old.crs.to_dict())
    if suffix in (".hdr", ".tif") and "wavelength" in old.tags(1):
        before, after = ([float(f.tags(n)["wavelength"]) for n in f.indexes] for f in (old, new))
        assert after == before


@pytest.mark.parametrize("name", [name for name in SHAPES if name.startswith("envi")])
def test_real_envi_agrees_with_other_readers(real, tmp_path, gdal, spectral_values, name):
    source = real(name)
    with gdal(source.files[0]) as dataset:
        assert_array_equal(dataset.read().transpose(1, 2, 0), source)
        assert dataset.transform[:6] == (source.metadata.transform or (1, 0, 0, 0, 1, 0))
    write(tmp_path / "x.hdr", source)
    copy = read(tmp_path / "x.hdr")
    assert copy.metadata == source.metadata
    old, new = (parse_header(cube.files[1].read_bytes()) for cube in (source, copy))
    assert old.keys() <= new.keys()
    assert_array_equal(spectral_values(copy)[0], source)


@pytest.mark.parametrize("name", ["x.tif", "x.img"])
def test_enmap_comes_back_exact(real, tmp_path, gdal, name):
    source = real("geotiff_enmap")
    write(tmp_path / name, source)
    assert replace(read(tmp_path / name).metadata, envi={}, tags={}) == replace(
        source.metadata, tags={}
    )
    with gdal(source.files[0]) as old, gdal(tmp_path / name) as new:
        for field in ("crs", "transform", "nodata", "scales", "dtypes"):
            assert getattr(new, field) == getattr(old, field)
        assert new.tags(1)["wavelength"] == old.tags(1)["wavelength"]


def test_the_unmixing_set_is_the_scene(real, scene):
    assert_array_equal(real("matlab_v5_bands_by_pixels"), scene("jasper_ridge"))


def test_every_scene_is_read(shared):
    for path in (shared / "scenes").glob("*.npz"):
        cube = read(path)
        with np.load(path) as archive:
            assert_array_equal(cube, archive["cube"], strict=True)
            assert_array_equal(cube.metadata.wavelengths, archive.get("wavelengths"))
