"""What holds for every format that is written."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import rasterio
import xarray as xr
from numpy.testing import assert_array_equal

from cppca.cube.metadata import Metadata
from cppca.errors import FileError, InputError
from cppca.formats.arrays import as_cube
from cppca.formats.registry import WRITERS, create, read
from cppca.inputs.open import write

DESCRIBED = [".hdr", ".bsq", ".bil", ".tif", ".nc", ".zarr"]
SUFFIXES = [*DESCRIBED, ".npy"]
every_format = pytest.mark.parametrize("suffix", SUFFIXES)
described_formats = pytest.mark.parametrize("suffix", DESCRIBED)


@pytest.fixture
def path(tmp_path, suffix):
    return tmp_path / f"scène [1] v1.2{suffix}"


def common(metadata):
    return replace(metadata, interleave=None, envi={}, tags={})


def test_every_writer_is_tested():
    assert {WRITERS[suffix] for suffix in SUFFIXES} == set(WRITERS.values())


@every_format
@pytest.mark.parametrize("dtype", ["u1", ">i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"])
def test_values_type_and_extreme_nodata_survive(path, suffix, values, dtype):
    values = values.astype(dtype)
    limits = np.finfo(dtype) if "f" in dtype else np.iinfo(dtype)
    values[0, 0, :2] = limits.min, limits.max
    nodata = values[0, 0, 1].item()
    write(path, values, metadata=Metadata(nodata=nodata))
    cube = read(path)
    assert (cube.shape, cube.dtype) == (values.shape, values.dtype.newbyteorder("="))
    assert_array_equal(cube, values)
    assert cube.metadata.nodata == (None if suffix == ".npy" else nodata)


@every_format
@pytest.mark.parametrize("dtype", ["i1", "f2"])
def test_types_that_a_format_lacks_are_widened(path, values, dtype):
    write(path, -values.astype(dtype))
    assert_array_equal(read(path), -values)


@every_format
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 3, 2), (3, 1, 2), (3, 3, 3)])
def test_tiny_and_square_cubes(path, suffix, shape, metadata):
    values = np.arange(np.prod(shape), dtype="f4").reshape(shape)
    write(path, values, metadata=metadata.spatial_only())
    assert_array_equal(read(path), values, strict=True)
    assert suffix == ".npy" or read(path).metadata.transform == metadata.transform


@described_formats
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"nodata": np.nan, "scales": [1, 2, 3, 4.5]},
        {"transform": [2, 0, 10, 0, 3, 20], "crs": "EPSG:32719"},
        {"transform": [4.33, 2.5, 1e5, 2.5, -4.33, 4e6]},
        {"transform": [4.1, 0.3, 1e5, 1.7, -5.2, 4e6], "crs": None},
        {"transform": [1e-3 / 3, 0, -118.1, 0, -1e-3 / 3, 34.2], "crs": "EPSG:4326"},
    ],
    ids=["north-up", "nan", "south-up", "rotated", "sheared", "geographic"],
)
def test_metadata_survives(path, values, metadata, changes):
    metadata = replace(metadata, **changes)
    write(path, values.astype("f4"), metadata=metadata)
    assert common(read(path).metadata) == metadata


@every_format
def test_no_metadata_is_invented(path, values):
    write(path, values)
    assert common(read(path).metadata) == Metadata()


@described_formats
@pytest.mark.parametrize("code", [32633, 3035, None])
def test_gdal_reads_what_is_written(path, values, metadata, code, gdal):
    place = {"crs": f"EPSG:{code}"} if code else {"crs": None, "transform": None}
    write(path, values, metadata=replace(metadata, **place))
    with gdal(read(path).files[0]) as dataset:
        assert_array_equal(dataset.read().transpose(1, 2, 0), values, strict=True)
        assert (dataset.nodata, dataset.scales) == (-9999, metadata.scales)
        if code:
            assert dataset.crs == rasterio.CRS.from_epsg(code)
            assert dataset.transform[:6] == pytest.approx(metadata.transform, rel=1e-9)


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_xarray_reads_what_is_written(path, suffix, values, metadata):
    write(path, values, metadata=metadata)
    engine = "zarr" if suffix == ".zarr" else "h5netcdf"
    with xr.open_dataset(path, engine=engine, mask_and_scale=False) as dataset:
        assert list(dataset.data_vars) == ["cube"]
        assert_array_equal(dataset.cube.sel(wavelength=600), values[..., 2])
        assert (dataset.x[0], dataset.y[0]) == (366975.1 + 15, 5807085.7 - 15)
        assert "UTM zone 33N" in dataset[dataset.cube.grid_mapping].crs_wkt
        cube = as_cube(dataset.cube)
        assert_array_equal(cube, values)
        assert cube.metadata == metadata
        cropped = as_cube(dataset.cube[:, 2:, 1:]).metadata
        assert cropped.transform == pytest.approx((30, 0, 367005.1, 0, -30, 5807025.7))


@every_format
def test_strips_are_read_from_threads_and_pickled_copies(path, values, monkeypatch):
    monkeypatch.chdir(path.parent)
    write(path.name, values)
    cube = pickle.loads(pickle.dumps(read(path.name)))
    monkeypatch.chdir(path.parent.parent)
    spans = [(start, stop) for start in range(7) for stop in (start + 1, 7, 9)]
    with ThreadPoolExecutor(3) as pool:
        blocks = list(pool.map(lambda span: cube.read_rows(*span), spans))
    for (start, stop), block in zip(spans, blocks, strict=True):
        assert_array_equal(block, values[start:stop])


@every_format
def test_strips_are_written_as_the_writer_allows(path, values):
    values[:2] = 0
    with create(path, shape=values.shape, dtype=values.dtype, row_chunk=2) as writer:
        if writer.parallel:
            copy = pickle.loads(pickle.dumps(writer))
            with ThreadPoolExecutor(3) as pool:
                list(
                    pool.map(lambda row: copy.write_rows(row, values[row : row + 2]), [6, 2, 0, 4])
                )
        else:
            for row in range(0, 7, 2):
                writer.write_rows(row, values[row : row + 2])
        with pytest.raises(InputError, match="does not fit"):
            writer.write_rows(6, values[:2])
        assert not path.exists()
    assert_array_equal(read(path), values)


@every_format
def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(path, values):
    write(path, values)
    before = sorted(path.parent.iterdir())
    with (
        pytest.raises(KeyboardInterrupt),
        create(path, shape=(2, 5, 4), dtype="f4", overwrite=True) as writer,
    ):
        writer.write_rows(0, values[:1])
        raise KeyboardInterrupt
    assert sorted(path.parent.iterdir()) == before
    assert_array_equal(read(path), values)


@every_format
def test_a_file_is_replaced_only_on_request_and_an_input_never(path, values):
    write(path, values)
    with pytest.raises(FileError, match="--overwrite"):
        write(path, values)
    with pytest.raises(FileError, match="input"):
        write(path, read(path), overwrite=True)
    write(path, values[:2], overwrite=True)
    assert_array_equal(read(path), values[:2])


@every_format
def test_the_second_of_two_writers_fails(path, values):
    with (
        pytest.raises(FileError, match="already exists"),
        create(path, shape=values.shape, dtype="f4") as slower,
    ):
        slower.write_rows(0, values * 0)
        write(path, values)
    assert_array_equal(read(path), values)


@pytest.mark.parametrize("suffix", [suffix for suffix in SUFFIXES if suffix != ".zarr"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.5])
def test_a_cut_file_is_refused(path, kept):
    write(path, np.ones((40, 40, 8), "f4"))
    data = read(path).files[0]
    data.write_bytes(data.read_bytes()[: int(kept * data.stat().st_size)])
    with pytest.raises(FileError):
        np.asarray(read(path))


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
def test_a_full_disk_is_an_error_and_leaves_nothing(tmp_path):
    script = f"""
import resource, numpy as np
from cppca.errors import FileError
from cppca import write
values = np.random.default_rng(0).integers(0, 256, (32, 32, 20), dtype="u1")
for limit in (100, 20_400):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, 20_400))
    for suffix in {SUFFIXES}:
        try:
            write("out" + suffix, values)
        except FileError as error:
            print(error)
"""
    command = [sys.executable, "-B", "-c", script]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.count("disk has room") == 2 * len(SUFFIXES)
    assert not list(tmp_path.iterdir())


def test_envi_and_numpy_need_no_optional_library(tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys("rasterio h5py h5netcdf scipy zarr xarray dask".split()))
from cppca.errors import MissingExtraError
from cppca.cube.metadata import Metadata
from cppca.formats.registry import read
from cppca import write
place = Metadata(crs="EPSG:32633", transform=[1, 0, 5, 0, -1, 5])
write("a.hdr", [[[1.0]]], metadata=place)
write("a.npy", "a.hdr")
assert read("a.hdr").metadata.crs == place.crs
for name in ("a.tif", "a.nc", "a.zarr"):
    try:
        write(name, "a.npy")
    except MissingExtraError as error:
        print(error)
"""
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.count("pip install") == 3


def test_names_and_options_that_make_no_sense_are_refused(tmp_path, values):
    with pytest.raises(InputError, match=r"\.tif"):
        write(tmp_path / "out.png", values)
    with pytest.raises(FileError, match="does not exist"):
        read(tmp_path / "missing.hdr")
    with pytest.raises(FileError, match="does not exist"):
        write(tmp_path / "missing" / "out.hdr", values)
    with pytest.raises(InputError, match="2 wavelengths for 4 bands"):
        write(tmp_path / "out.hdr", values, metadata=Metadata(wavelengths=[1, 2]))
    for name, system in (("out.hdr", "EPSG:1"), ("out.tif", "nowhere")):
        with pytest.raises(InputError, match=system):
            write(tmp_path / name, values, metadata=Metadata(crs=system))
    write(tmp_path / "out.hdr", values, metadata=Metadata(nodata=1))
    with pytest.raises(InputError, match="variable does not apply"):
        read(tmp_path / "out.hdr", variable="cube")
    with pytest.raises(InputError, match="No int16 sample"):
        read(tmp_path / "out.hdr", nodata=np.nan)
    assert read(tmp_path / "out.hdr", nodata=-1.0).metadata.nodata == -1


def test_formats_go_by_the_names_that_users_give_them():
    assert set(WRITERS.values()) == {"envi", "geotiff", "netcdf", "npy", "zarr"}
