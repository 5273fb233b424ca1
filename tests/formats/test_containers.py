"""GeoTIFF, MATLAB, HDF5, NetCDF-3, Zarr and NumPy files as other programs write them."""

import asyncio
import pickle
import time

import h5netcdf
import h5py
import numpy as np
import pytest
import rasterio.shutil
import scipy.io
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

from cppca.cube.metadata import Metadata
from cppca.errors import CPPCAError, FileError, InputError
from cppca.formats.arrays import as_cube
from cppca.formats.registry import create, read
from cppca.inputs.open import write

WAVELENGTHS = (400.25, 500.5, 600.75, 700.125)


def test_geotiff_band_tags_come_before_rounded_imagery_tags(tmp_path, values, metadata):
    write(tmp_path / "x.img", values, metadata=metadata)
    rasterio.shutil.copy(tmp_path / "x.img", tmp_path / "x.tif", driver="GTiff")
    cube = read(tmp_path / "x.tif")
    assert_array_equal(cube, values)
    assert cube.metadata.wavelengths == metadata.wavelengths
    assert cube.metadata.tags == {}


def test_tiled_geotiff_with_imagery_tags(tmp_path, gdal):
    planes = np.arange(2 * 40 * 20, dtype="u2").reshape(2, 40, 20)
    profile = {"tiled": True, "blockxsize": 16, "blockysize": 16, "compress": "deflate"}
    with gdal(
        tmp_path / "x.tif", "w", width=20, height=40, count=2, dtype="uint16", **profile
    ) as file:
        file.write(planes)
        file.update_tags(start_time="noon")
        for band in (1, 2):
            file.update_tags(band, ns="IMAGERY", CENTRAL_WAVELENGTH_UM=band / 2, FWHM_UM=0.01)
    cube = read(tmp_path / "x.tif")
    assert cube.row_chunk == 16
    assert_array_equal(cube[10:35], planes.transpose(1, 2, 0)[10:35])
    assert (cube.metadata.nanometres(), cube.metadata.fwhm) == ((500, 1000), (0.01, 0.01))
    write(tmp_path / "y.tif", cube)
    assert read(tmp_path / "y.tif").metadata == cube.metadata


@pytest.fixture(params=["v5", "v7.3"])
def matlab(request, tmp_path):
    def save(**variables):
        path = tmp_path / "x.mat"
        if request.param == "v5":
            scipy.io.savemat(path, variables, do_compression=True)
            return path
        with h5py.File(path, "w", userblock_size=512) as file:
            for name, value in variables.items():
                file[name] = np.atleast_2d(value).T
        with path.open("r+b") as file:
            file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
        return path

    return save


def test_matlab_gives_its_only_cube(matlab, values):
    cube = read(matlab(scene=values, truth=values[..., 0], wavelength=WAVELENGTHS))
    assert_array_equal(pickle.loads(pickle.dumps(cube))[2:], values[2:], strict=True)
    assert cube.metadata.wavelengths == WAVELENGTHS


def test_matlab_lists_several_cubes(matlab, values):
    path = matlab(clean=values, noisy=values.transpose(2, 0, 1))
    with pytest.raises(FileError, match=r"clean \(7, 5, 4\), noisy \(4, 7, 5\)"):
        read(path)
    with pytest.raises(FileError, match="no variable named 'other'"):
        read(path, variable="other")
    assert_array_equal(read(path, variable="noisy", axes="bands,rows,cols"), values)


def test_matlab_unmixing_sets_are_folded_column_by_column(matlab, values):
    pixels = values.reshape(35, 4, order="F").T
    assert_array_equal(read(matlab(Y=pixels, nRow=7, nCol=5, M=np.ones((4, 2)))), values)


def test_complex_matlab_values_are_refused(matlab, values):
    with pytest.raises(CPPCAError):
        read(matlab(scene=values * 1j))


def test_neon(tmp_path, values):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        site = file.create_group("SJER/Reflectance")
        cube = site.create_dataset("Reflectance_Data", data=values, chunks=(3, 2, 2))
        cube.attrs.update(Data_Ignore_Value=[-9999.0], Scale_Factor=[10000.0])
        site["Metadata/Ancillary_Imagery/Weather_Quality_Indicator"] = values[..., :3]
        site["Metadata/Spectral_Data/Wavelength"] = WAVELENGTHS
        site["Metadata/Spectral_Data/FWHM"] = [5.0] * 4
        site["Metadata/Coordinate_System/EPSG Code"] = "32611"
        site["Metadata/Coordinate_System/Map_Info"] = "UTM, 1, 1, 257e3, 4112e3, 1, 1, 11, North"
    cube = read(tmp_path / "x.h5")
    assert_array_equal(cube[1:5], values[1:5])
    assert cube.row_chunk == 3
    assert cube.metadata == Metadata(
        wavelengths=WAVELENGTHS,
        fwhm=[5] * 4,
        nodata=-9999,
        reflectance_scale=1e4,
        crs="EPSG:32611",
        transform=[1, 0, 257e3, 0, -1, 4112e3],
    )


def test_emit(tmp_path, values):
    with h5netcdf.File(tmp_path / "x.nc", "w") as file:
        file.dimensions = {"downtrack": 7, "crosstrack": 5, "bands": 4}
        file.attrs.update(geotransform=[30.0, 0.1, 0, 20, 0, -0.1], spatial_ref="GEOGCS[...]")
        file.create_variable("reflectance", tuple(file.dimensions), "f4", values, fillvalue=-9999)
        bands = file.create_group("sensor_band_parameters")
        bands.create_variable("good_wavelengths", ("bands",), "u1", [1, 1, 0, 1])
        bands.create_variable("wavelengths", ("bands",), "f4", WAVELENGTHS).attrs["units"] = "nm"
    cube = read(tmp_path / "x.nc")
    assert_array_equal(cube, values)
    assert cube.metadata == Metadata(
        wavelengths=WAVELENGTHS,
        wavelength_units="nm",
        good_bands=[1, 1, 0, 1],
        nodata=-9999,
        tags={"geotransform": [30, 0.1, 0, 20, 0, -0.1], "spatial_ref": "GEOGCS[...]"},
    )


def test_prisma(tmp_path, values):
    with h5py.File(tmp_path / "x.he5", "w") as file:
        for name in ("VNIR_Cube", "SWIR_Cube"):
            file[f"HDFEOS/SWATHS/PRS_L2D_HCO/Data Fields/{name}"] = values.transpose(0, 2, 1)
        file.attrs.update(List_Cw_Vnir=WAVELENGTHS, L2ScaleVnirMin=0.0, L2ScaleVnirMax=1.0)
        file.attrs.update(List_Cw_Swir_Flags=[0, 1, 1, 1], ScaleFactor_Swir=100)
    with pytest.raises(FileError, match=r"SWIR_Cube.*VNIR_Cube"):
        read(tmp_path / "x.he5")
    near, short = (read(tmp_path / "x.he5", variable=f"{end}_Cube") for end in ("VNIR", "SWIR"))
    assert_array_equal(near, values)
    assert near.metadata.nodata == 0
    assert (near.metadata.wavelengths, near.metadata.scales[0]) == (WAVELENGTHS, 1 / 65535)
    assert (short.metadata.good_bands[0], short.metadata.scales[0]) == (False, 0.01)


def test_pace(tmp_path, values):
    axes = {"number_of_lines": 7, "pixels_per_line": 5, "wavelength_3d": 4}
    with h5netcdf.File(tmp_path / "x.nc", "w") as file:
        file.dimensions = axes | {"number_of_bands": 5}
        cube = file.create_variable("/geophysical_data/Rrs", tuple(axes), "i2", values)
        cube.attrs.update(scale_factor=[2e-6], add_offset=[0.05])
        bands = file.create_group("sensor_band_parameters")
        bands.create_variable("wavelength", ("number_of_bands",), "f4", np.arange(5))
        bands.create_variable("wavelength_3d", ("wavelength_3d",), "f4", WAVELENGTHS)
    cube = read(tmp_path / "x.nc")
    assert_array_equal(cube, values)
    assert cube.metadata == Metadata(wavelengths=WAVELENGTHS, scales=[2e-6] * 4, offsets=[0.05] * 4)


def test_unnamed_axes_follow_the_wavelengths_or_the_user(tmp_path, values):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["data"] = values.transpose(2, 0, 1)
        file["data"].attrs["wavelength"] = WAVELENGTHS
        file["wavelength"] = WAVELENGTHS
    assert_array_equal(read(tmp_path / "x.h5"), values)
    assert read(tmp_path / "x.h5", axes=["band", "column", "row"]).shape == (5, 7, 4)
    with pytest.raises(InputError, match="rows,cols,bands"):
        read(tmp_path / "x.h5", axes="rows,rows,bands")


@pytest.mark.parametrize("kind", ["netcdf3", "netcdf4", "zarr2", "zarr3"])
def test_dimension_names_give_the_order(tmp_path, values, kind):
    stored = values.transpose(1, 2, 0).astype("f4")
    dataset = xr.Dataset(
        {"radiance": (("x", "wavelength", "y"), stored)}, {"wavelength": list(WAVELENGTHS)}
    )
    dataset.radiance.encoding["_FillValue"] = -1.0
    if kind.startswith("zarr"):
        path = tmp_path / "store"
        dataset.to_zarr(path, zarr_format=int(kind[-1]), consolidated=False)
    else:
        path = tmp_path / "x.nc"
        dataset.to_netcdf(path, engine="scipy" if kind == "netcdf3" else "h5netcdf")
    cube = pickle.loads(pickle.dumps(read(path)))
    assert_array_equal(cube[2:4], values[2:4])
    assert cube.metadata == Metadata(wavelengths=WAVELENGTHS, nodata=-1)


def test_a_bare_zarr_arrays_default_is_not_nodata(tmp_path, values):
    zarr.create_array(tmp_path / "x.zarr", data=values, chunks=(3, 5, 2), zarr_format=2)
    cube = read(tmp_path / "x.zarr")
    assert_array_equal(cube, values)
    assert (cube.row_chunk, cube.metadata) == (3, Metadata())


def test_a_folder_that_is_not_a_zarr_store_is_left_alone(tmp_path, values):
    (tmp_path / "x.zarr").mkdir()
    (tmp_path / "x.zarr" / "thesis.txt").write_text("mine")
    with pytest.raises(FileError, match="not a Zarr store"):
        write(tmp_path / "x.zarr", values, overwrite=True)
    with pytest.raises(FileError, match="not a Zarr store"):
        read(tmp_path / "x.zarr")
    assert (tmp_path / "x.zarr" / "thesis.txt").exists()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_npz(tmp_path, values, save, order):
    stored = values.astype(">i2", order=order)
    save(tmp_path / "x.npz", other=values * 0, cube=stored, wavelengths=WAVELENGTHS, notes=[{}])
    cube = pickle.loads(pickle.dumps(read(tmp_path / "x.npz")))
    assert_array_equal(cube[2:5], values[2:5], strict=True)
    assert cube.metadata.wavelengths == WAVELENGTHS


def test_npy_in_fortran_order_with_other_axes(tmp_path, values):
    np.save(tmp_path / "x.npy", np.asfortranarray(values.transpose(2, 0, 1)))
    assert_array_equal(read(tmp_path / "x.npy", axes="bands,rows,cols")[1:4], values[1:4])


def test_a_table_stays_a_table(tmp_path, values):
    write(tmp_path / "x.npy", values[:, 0])
    assert_array_equal(np.load(tmp_path / "x.npy"), values[:, 0])
    assert read(tmp_path / "x.npy").flat
    assert read(tmp_path / "x.npy", axes="bands,samples").shape == (4, 1, 7)


def test_objects_are_never_unpickled(tmp_path):
    objects = np.empty((2, 2, 2), object)
    np.save(tmp_path / "x.npy", objects)
    np.savez(tmp_path / "x.npz", cube=objects)
    for name in ("x.npy", "x.npz"):
        with pytest.raises(InputError, match="object"):
            read(tmp_path / name)


@pytest.mark.parametrize("suffix", [".tif", ".h5", ".nc", ".mat", ".npy", ".npz", ".zarr", ".hdr"])
@pytest.mark.parametrize("content", [b"", b"CDF\1 is not what the name says" * 9])
def test_a_file_of_another_kind_is_refused(tmp_path, suffix, content):
    (tmp_path / f"x{suffix}").write_bytes(content)
    with pytest.raises(FileError, match=f"x{suffix}"):
        read(tmp_path / f"x{suffix}")


def test_every_attribute_of_classic_netcdf_is_read_and_no_other(tmp_path, values):
    tags = {"filename": "x.raw", "title": "A scene", "_private": "kept", "orbit": 7}
    attributes = {"_note": "kept", "units": "sr-1"}
    data = xr.Dataset({"r": (("y", "x", "band"), values, attributes)}, attrs=tags)
    data.to_netcdf(tmp_path / "x.nc", engine="scipy")
    cube = read(tmp_path / "x.nc")
    assert (cube.metadata.tags, cube.left_out) == (tags, ())
    assert cube.metadata.attributes == attributes | {"_FillValue": None}


def test_no_write_to_a_zarr_store_outlasts_one_that_fails(tmp_path, monkeypatch):
    """The first chunk fails at once, while the others are still on their way to the disk."""
    original, finished = zarr.storage.LocalStore.set, []

    async def set_slowly(store, key, value):
        if key == "cube/0.0.0":
            raise OSError("No space left on device")
        if key == "cube/1.0.0":
            await asyncio.sleep(0.3)
            finished.append(key)
        await original(store, key, value)

    monkeypatch.setattr(zarr.storage.LocalStore, "set", set_slowly)
    values = np.zeros((32, 1 << 10, 40), "f4")
    with (
        pytest.raises(FileError, match="No space"),
        create(tmp_path / "x.zarr", shape=values.shape, dtype="f4") as writer,
    ):
        writer.write_rows(0, values)
    time.sleep(0.4)
    assert not finished and not list(tmp_path.iterdir())


def test_zarr_is_written_from_inside_an_event_loop(values, convert):
    async def as_in_a_notebook():
        convert(as_cube(values), "x.zarr")

    asyncio.run(as_in_a_notebook())
