"""Every way in which a file marks samples as invalid."""

from dataclasses import replace

import h5py
import numpy as np
import pytest
import rasterio
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import cppca
from cppca.cube.metadata import Metadata
from cppca.formats.arrays import as_cube
from cppca.formats.registry import read

VALID = np.indices((7, 5)).sum(0) > 2
DESCRIBED = ["y.hdr", "y.tif", "y.nc", "y.zarr"]


def marks(cube):
    block = cube.read_rows(1, len(cube))
    return cube.validity.invalid_mask(1, block)


def test_a_plain_cube_marks_nothing(values):
    assert as_cube(values).validity.invalid_mask(0, values) is None


@pytest.mark.parametrize("internal", [True, False])
@pytest.mark.parametrize("name", ["y.tif", "y.nc", "y.zarr"])
def test_a_mask_travels(tmp_path, tiff, values, convert, gdal, name, internal):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=internal), tiff(values) as file:
        file.write_mask(VALID)
    copy, left_out = convert(tmp_path / "x.tif", name)
    assert not left_out
    assert_array_equal(marks(copy)[..., 2], ~VALID[1:])
    with gdal(convert(copy, "z.tif")[0].files[0]) as file:
        assert_array_equal(file.dataset_mask() > 0, VALID)
    assert convert(copy, "z.hdr")[1] == ("the array mask",)


@pytest.mark.parametrize("position", [2, 4])
def test_alpha_is_no_spectral_band_and_returns_to_its_place(
    tmp_path, tiff, values, convert, gdal, position
):
    stored = np.insert(values, position, 99 * VALID, axis=2)
    tiff(stored).close()
    with gdal(tmp_path / "x.tif", "r+") as file:
        kinds = list(file.colorinterp)
        kinds[position] = rasterio.enums.ColorInterp.alpha
        file.colorinterp, file.descriptions = kinds, list("abcde")
    cube = read(tmp_path / "x.tif")
    assert_array_equal(cube, values)
    assert_array_equal(marks(cube)[..., 0], ~VALID[1:])
    with gdal(convert(cube, "y.tif")[0].files[0]) as file:
        assert_array_equal(file.read().transpose(1, 2, 0), stored)
        assert (list(file.colorinterp), file.descriptions) == (kinds, tuple("abcde"))


def test_an_alpha_band_that_lost_its_flag_stays_a_band_and_stays_exact(tmp_path, tiff, values):
    stored = np.dstack([values, 255 * VALID]).astype("u1")
    tiff(stored).close()
    decoded = cppca.decode(cppca.encode(tmp_path / "x.tif", snr=20))
    assert_array_equal(decoded[..., 4], stored[..., 4])
    assert 19.9 < cppca.compare(stored[..., :4], decoded[..., :4]).snr < np.inf


@pytest.mark.parametrize("name", DESCRIBED)
@pytest.mark.parametrize(
    ("attributes", "invalid"),
    [
        ({"missing_value": [7, 9]}, lambda v: (v == 7) | (v == 9)),
        ({"flag_values": [7, 9], "flag_meanings": "dead hot"}, lambda v: (v == 7) | (v == 9)),
        ({"valid_range": [20, 100]}, lambda v: (v < 20) | (v > 100)),
        ({"valid_min": 20, "valid_max": 100}, lambda v: (v < 20) | (v > 100)),
        ({"valid_max": 100, "missing_value": 7}, lambda v: (v == 7) | (v > 100)),
    ],
    ids=["missing", "flags", "range", "limits", "both"],
)
def test_flag_values_and_ranges(tmp_path, values, convert, name, attributes, invalid):
    values[2, 2, :2] = 7, 9
    with h5py.File(tmp_path / "x.nc", "w") as file:
        file["r"] = values
        file["r"].attrs.update(attributes, _FillValue=np.int16(-1))
    copy, left_out = convert(tmp_path / "x.nc", name)
    assert (copy.metadata.nodata, left_out) == (-1, ())
    assert_array_equal(marks(copy), invalid(values[1:]))
    if name == "y.nc":
        with h5py.File(tmp_path / name) as file:
            for key, value in attributes.items():
                assert_array_equal(
                    np.asarray(file["cube"].attrs[key]).astype(type(np.ravel(value)[0])), value
                )


@pytest.mark.parametrize("name", DESCRIBED)
def test_the_fields_survive_every_format(values, convert, name):
    cube = as_cube(values)
    cube.metadata = Metadata(nodata=0, missing_values=[-1, -2], valid_range=[None, 100])
    assert replace(convert(cube, name)[0].metadata, interleave=None) == cube.metadata


def test_limits_in_physical_units_mark_nothing(tmp_path, values):
    with h5py.File(tmp_path / "x.nc", "w") as file:
        file["r"] = values
        file["r"].attrs.update(scale_factor=0.01, valid_range=[0.0, 1.5])
    assert read(tmp_path / "x.nc").validity.invalid_mask(0, values) is None


@pytest.mark.parametrize("dtype", ["i2", "f4"])
@pytest.mark.parametrize("kind", ["classic", "hdf5"])
def test_netcdfs_default_fill_is_nodata_as_in_gdal(tmp_path, values, convert, gdal, dtype, kind):
    fill = np.dtype(dtype).type(-32767 if dtype == "i2" else 9.969209968386869e36)
    data = xr.Dataset({"r": (("band", "y", "x"), values.astype(dtype))})
    data.to_netcdf(tmp_path / "x.nc", engine="scipy", encoding={"r": {"_FillValue": None}})
    if kind == "hdf5":
        with h5py.File(tmp_path / "x.nc", "w") as file:
            file.create_dataset("r", data=values.astype(dtype), fillvalue=fill)
    assert read(tmp_path / "x.nc").metadata.nodata == fill
    for name in ("y.nc", "y.tif"):
        assert convert(tmp_path / "x.nc", name)[0].metadata.nodata == fill
        with gdal(tmp_path / name) as file:
            assert np.dtype(dtype).type(file.nodata) == fill
    with xr.open_dataset(tmp_path / "y.nc", engine="h5netcdf") as copy:
        assert copy["r" if kind == "classic" else "cube"].dtype == dtype


def test_any_byte_is_valid_in_netcdf(tmp_path, values):
    with h5py.File(tmp_path / "x.nc", "w") as file:
        file.create_dataset("r", data=values.astype("u1"), fillvalue=255)
    assert read(tmp_path / "x.nc").metadata.nodata is None


def test_gdals_side_file_completes_an_envi_header(tmp_path, envi, values, convert):
    header = envi(values, "wavelength = {400, 500, 600, 700}")
    band = (
        '<PAMRasterBand band="{}"><NoDataValue>{}</NoDataValue><Scale>0.5</Scale><Metadata>'
        '<MDI key="bbl">{}</MDI><MDI key="STATISTICS_MEAN">1</MDI></Metadata></PAMRasterBand>'
    )
    bands = "".join(band.format(n, -9 - (n == 4), int(n != 2)) for n in range(1, 5))
    (tmp_path / "x.img.aux.xml").write_text(f"<PAMDataset>{bands}</PAMDataset>")
    assert convert(header, "y.hdr")[0].metadata == Metadata(
        wavelengths=[400, 500, 600, 700],
        good_bands=[1, 0, 1, 1],
        nodata=-9,
        missing_values=[-10],
        scales=[0.5] * 4,
        interleave="bip",
    )


def test_the_special_pixels_of_isis_are_marked(tmp_path, tiff, values):
    values[3, 3, 1] = -32764  # Saturated.
    tiff(values, "x.cub", "ISIS3").close()
    assert_array_equal(marks(read(tmp_path / "x.cub")), values[1:] == -32764)


def test_every_declared_value_is_invalid(tmp_path, envi, values):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["r"] = values
        file["r"].attrs.update(NoData=7, _FillValue=-1, fill_value=9)
    for path in (tmp_path / "x.h5", envi(values, "data ignore value = {-1, 7, 9}")):
        found = read(path).metadata
        assert (found.nodata, found.missing_values) == (-1, (7, 9))


@pytest.mark.parametrize("version", [2, 3])
def test_a_stores_own_fill_value_is_nodata(tmp_path, values, version):
    zarr.create_array(tmp_path / "x.zarr", data=values, fill_value=-99, zarr_format=version)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("r", data=values, fillvalue=-99)
    assert [read(tmp_path / name).metadata.nodata for name in ("x.zarr", "x.h5")] == [-99, -99]
