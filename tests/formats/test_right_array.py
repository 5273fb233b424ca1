"""Which array of a file is the cube, and which way round it is."""

import pickle

import h5py
import numpy as np
import pytest
import rasterio
import scipy.io
import xarray as xr
from numpy.testing import assert_array_equal
from PIL import Image

import cppca
from cppca.errors import CPPCAError, FileError
from cppca.formats.arrays import as_cube
from cppca.formats.registry import read

WAVELENGTHS = tuple(450.5 + 10 * band for band in range(12))


@pytest.fixture
def cube():
    return np.random.default_rng(0).integers(1, 9000, (7, 9, 12)).astype("u2")


def pictures(values):
    return [Image.fromarray(values[..., band].copy()) for band in range(values.shape[2])]


def hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def test_a_stack_of_pages_is_a_cube_and_a_preview_is_named(tmp_path, cube):
    preview = Image.new("RGB", (4, 3))
    preview.save(tmp_path / "x.tif", save_all=True, append_images=pictures(cube))
    found = pickle.loads(pickle.dumps(read(tmp_path / "x.tif")))
    assert_array_equal(found[2:5], cube[2:5], strict=True)
    assert found.left_out == ("page 1",)
    assert read(tmp_path / "x.tif", variable="1").shape == (3, 4, 3)
    assert_array_equal(read(tmp_path / "x.tif", axes="rows,cols,bands"), cube.transpose(2, 0, 1))


def test_a_stack_may_say_which_way_round_it_is(tmp_path, cube, convert):
    first, *others = pictures(cube.transpose(1, 2, 0))
    note = '{"shape": [7, 9, 12], "axes": "YXC"}'
    first.save(tmp_path / "x.tif", save_all=True, append_images=others, description=note)
    assert_array_equal(convert(tmp_path / "x.tif", "y.tif")[0], cube)
    first.save(tmp_path / "x.tif", description="ImageJ=1.54\nimages=12")
    with pytest.raises(FileError, match="12 images"):
        read(tmp_path / "x.tif")


def test_four_bands_of_bytes_are_not_taken_for_a_picture(tmp_path, tiff, values, convert):
    tiff(values.astype("u1")).close()
    assert_array_equal(convert(tmp_path / "x.tif", "y.tif")[0], values)


def test_pages_of_several_bands_are_ambiguous(tmp_path):
    page = Image.new("RGB", (4, 3))
    page.save(tmp_path / "x.tif", save_all=True, append_images=[page])
    with pytest.raises(FileError, match=r"2 pages with the axes IYXS.*--variable"):
        read(tmp_path / "x.tif")


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_a_folder_of_images_is_read_in_natural_order(tmp_path, cube, suffix):
    for band, picture in enumerate(pictures(cube)):
        picture.save(tmp_path / f"scan_{950 + 10 * band}nm{suffix}")
    Image.new("RGB", (9, 7)).save(tmp_path / "scan_rgb.bmp")
    found = read(tmp_path)
    assert_array_equal(found, cube, strict=True)
    assert found.metadata.nanometres() == tuple(range(950, 1070, 10))
    assert found.left_out == ("the file scan_rgb.bmp",)

    for band, picture in enumerate(pictures(cube[:2, :, :2])):
        picture.save(tmp_path / f"dark{band}{suffix}")
    with pytest.raises(FileError, match=r"several series.*dark\*"):
        read(tmp_path)
    assert read(tmp_path, variable="dark*").shape == (2, 9, 2)
    with pytest.raises(FileError, match="differs in size"):
        read(tmp_path, variable=f"*{suffix}")


@pytest.mark.parametrize("suffix", [".bmp", ".pgm", ".jpg", ".jp2"])
def test_a_folder_may_hold_other_kinds_of_image(tmp_path, suffix):
    values = np.broadcast_to(np.uint8([40, 80, 120]), (32, 32, 3))  # Flat, so JPEG loses nothing.
    for band, picture in enumerate(pictures(values)):
        picture.save(tmp_path / f"band{band}{suffix}")
    assert_array_equal(read(tmp_path), values, strict=True)


def test_one_variable_a_band(tmp_path, cube, convert):
    def series(prefix):
        return {
            f"{prefix}_{w + 500:.0f}": (
                ("time", "y", "x"),
                cube[None, ..., band],
                {"wavelength": w, "units": "sr-1", "scale_factor": band + 1.0, "flux": band},
            )
            for band, w in enumerate(WAVELENGTHS)
        }

    data = xr.Dataset({**series("Lt"), "lat": (("y", "x"), cube[..., 0] / 100)})
    data.to_netcdf(tmp_path / "x.nc", engine="h5netcdf")
    found = read(tmp_path / "x.nc")
    assert_array_equal(found, cube, strict=True)
    assert (found.metadata.wavelengths, found.metadata.scales[:2]) == (WAVELENGTHS, (1, 2))
    assert found.metadata.attributes == {"units": "sr-1"}
    assert found.metadata.band_attributes == {"flux": tuple(range(12))}
    assert found.companions["lat"].dims == ("rows", "cols")
    assert convert(found, "y.zarr")[0].companions["flux"].values[:].tolist() == list(range(12))

    data.assign(series("Rrs")).to_netcdf(tmp_path / "two.nc", engine="h5netcdf")
    with pytest.raises(FileError, match=r"Lt_\*.*Rrs_\*"):
        read(tmp_path / "two.nc")
    assert read(tmp_path / "two.nc", variable="Rrs").left_out == ("the variables Lt_*",)


def test_bands_named_in_words_follow_their_wavelengths(tmp_path, cube):
    names = {"red": 650, "blue": 450, "green": 550}
    bands = {n: (("y", "x"), cube[..., w // 100 - 4], {"wavelength": w}) for n, w in names.items()}
    xr.Dataset(bands).to_netcdf(tmp_path / "x.nc", engine="scipy", encoding={})
    assert_array_equal(read(tmp_path / "x.nc"), cube[..., :3])


def test_a_spectral_library_is_a_table_and_stays_a_library(tmp_path, envi, values):
    from spectral.io import envi as spectral

    keys = "file type = ENVI Spectral Library\nwavelength = {1, 2, 3, 4}\nspectra names = "
    library = cppca.read(envi(values[:, 0, :, None], keys + "{a, b, c, d, e, f, g}", "x.sli"))
    assert (library.shape, library.metadata.wavelengths) == ((7, 4), (1, 2, 3, 4))
    assert_array_equal(library[2], values[2, 0])
    cppca.write(tmp_path / "y.hdr", library)
    copy = spectral.open(tmp_path / "y.hdr", tmp_path / "y.sli")
    assert_array_equal(copy.spectra, values[:, 0])
    assert copy.names == list("abcdefg")
    assert (
        library.metadata.window(slice(1, 3), slice(0, 1), range(4)).envi["spectra names"]
        == "{b, c}"
    )


@pytest.mark.parametrize("kind", ["struct", "nested", "cell", "cell of bands"])
def test_a_matlab_cube_is_found_inside_its_container(tmp_path, cube, kind):
    cells = np.empty(12, object)
    cells[:] = list(cube.transpose(2, 0, 1))
    one = np.empty(1, object)
    one[0] = cube
    scan = {"data": cube, "wavelength": WAVELENGTHS, "operator": "Ada"}
    held = {"struct": scan, "nested": {"inner": scan}, "cell": one, "cell of bands": cells}[kind]
    scipy.io.savemat(tmp_path / "x.mat", {"scan": held, "map": np.eye(7, 9)})
    found = pickle.loads(pickle.dumps(read(tmp_path / "x.mat")))
    assert_array_equal(found, cube, strict=True)
    assert_array_equal(found.companions["map"].values[:], np.eye(7, 9))
    if kind == "struct":
        assert found.metadata.wavelengths == WAVELENGTHS
        assert found.metadata.variables == {"operator": {"value": "Ada"}}
        assert read(tmp_path / "x.mat", variable="scan.data").shape == cube.shape


@pytest.mark.parametrize("axis", range(4))
def test_axes_of_length_one_are_dropped(tmp_path, cube, axis):
    stored = np.expand_dims(cube, axis)
    np.save(tmp_path / "x.npy", stored)
    assert_array_equal(read(tmp_path / "x.npy"), cube)
    assert_array_equal(read(hdf5(tmp_path / "x.h5", data=stored, map=cube[..., 0])), cube)
    dims = ["y", "x", "band"]
    dims.insert(axis, "time")
    labelled = as_cube(xr.DataArray(stored, {"time": [np.datetime64("2024-05-01", "ns")]}, dims))
    assert_array_equal(labelled, cube)
    assert "2024-05-01" in labelled.metadata.variables["time"]["attributes"]["units"]


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("map", lambda cube: cube[None, ..., 0]),
        ("cloud_mask", lambda cube: cube % 2),
        ("valid", lambda cube: cube > 9),
        ("image", lambda cube: cube[..., :3]),
        ("cube", lambda cube: cube[..., 0]),
    ],
)
def test_a_map_or_a_mask_is_never_taken_for_the_cube(tmp_path, cube, name, make):
    found = read(hdf5(tmp_path / "x.h5", radiance=cube, **{name: make(cube)}))
    assert_array_equal(found, cube)
    assert name in found.companions or name in found.left_out[0]


@pytest.mark.parametrize("unusable", [np.ones((2, 7, 9, 12)), np.ones((7, 9, 12), complex)])
def test_a_cube_that_cannot_be_used_is_not_replaced_by_a_map(tmp_path, unusable):
    with pytest.raises(CPPCAError, match=r"complex|\(2, 7, 9, 12\)"):
        read(hdf5(tmp_path / "x.h5", data=unusable, map=np.ones((7, 9))))


@pytest.mark.parametrize("where", ["data", "/"])
@pytest.mark.parametrize(
    "attributes",
    [{"wavelength": WAVELENGTHS}, {"Wavelengths": " ".join(map(str, WAVELENGTHS))}],
    ids=["numbers", "text"],
)
def test_a_list_of_wavelengths_shows_the_band_axis(tmp_path, cube, where, attributes):
    with h5py.File(hdf5(tmp_path / "x.h5", data=cube.transpose(2, 0, 1)), "a") as file:
        file[where].attrs.update(attributes)
    found = read(tmp_path / "x.h5")
    assert_array_equal(found, cube)
    assert found.metadata == cppca.Metadata(wavelengths=WAVELENGTHS)


@pytest.mark.parametrize("attributes", [{"interleave": "BIL"}, {"axes": "line, band, sample"}])
def test_an_attribute_may_state_the_order(tmp_path, cube, attributes):
    with h5py.File(hdf5(tmp_path / "x.h5", data=cube.transpose(0, 2, 1)), "a") as file:
        file["data"].attrs.update(attributes)
    assert_array_equal(read(tmp_path / "x.h5"), cube)


def test_unsigned_netcdf(tmp_path, cube, convert):
    cube += 50_000
    with scipy.io.netcdf_file(tmp_path / "x.nc", "w") as file:
        for name, size in zip(("y", "x", "band"), cube.shape, strict=True):
            file.createDimension(name, size)
        variable = file.createVariable("radiance", "h", ("y", "x", "band"))
        variable[:], variable._Unsigned, variable._FillValue = cube.view("i2"), "true", np.int16(-1)
    for found in (read(tmp_path / "x.nc"), convert(tmp_path / "x.nc", "y.nc")[0]):
        assert_array_equal(found, cube, strict=True)
        assert found.metadata.nodata == 65535


@pytest.mark.parametrize("named", ["x.hdr", "x.tif"])
@pytest.mark.parametrize("kind", ["file type = TIFF", ""])
def test_an_envi_header_describes_a_tiff(tmp_path, envi, tiff, values, named, kind):
    envi(values, f"{kind}\nwavelength = {{1, 2, 3, 4}}\nsensor type = CASI", "x.tif")
    (tmp_path / "x.tif").unlink()
    tiff(values).close()
    found = read(tmp_path / named)
    assert_array_equal(found, values)
    assert (found.metadata.wavelengths, found.metadata.envi) == (
        (1, 2, 3, 4),
        {"sensor type": "CASI"},
    )


def test_a_header_with_its_own_data_does_not_describe_a_tiff(tmp_path, envi, tiff, values):
    envi(values, "wavelength = {1, 2, 3, 4}")
    tiff(values).close()
    assert read(tmp_path / "x.tif").metadata.wavelengths is None


def test_spare_bytes_are_named_unless_they_are_a_whole_cube(tmp_path, envi, values):
    header = envi(values)
    (tmp_path / "x.img").write_bytes(values.tobytes() + b"end")
    assert read(header).left_out == ("the 3 bytes after the samples",)
    (tmp_path / "x.img").write_bytes(values.tobytes() * 4)
    with pytest.raises(FileError, match=r"4 times.*data type"):
        read(header)


@pytest.mark.parametrize(
    ("name", "driver", "profile"),
    [
        ("x.bil", "EHdr", {}),
        ("x.jp2", "JP2OpenJPEG", {"reversible": True, "quality": 100}),
        ("x.cub", "ISIS3", {}),
        ("x.xml", "PDS4", {}),
        ("x.img", "HFA", {}),
    ],
)
def test_gdals_formats_are_read(tmp_path, tiff, cube, name, driver, profile):
    with rasterio.Env():
        tiff(cube + 9, name, driver, **profile).close()
    for file in tmp_path.iterdir():
        if file.suffix not in (".stx", ".prj") and not file.name.endswith(".aux.xml"):
            assert_array_equal(pickle.loads(pickle.dumps(read(file)))[1:], cube[1:] + 9)


def test_a_pds3_image_is_read_by_either_name(tmp_path, cube):
    cube.transpose(2, 0, 1).tofile(tmp_path / "x.img")
    (tmp_path / "x.lbl").write_text(
        'PDS_VERSION_ID = PDS3\nRECORD_TYPE = FIXED_LENGTH\nRECORD_BYTES = 18\n^IMAGE = "x.img"\n'
        "OBJECT = IMAGE\nLINES = 7\nLINE_SAMPLES = 9\nBANDS = 12\nSAMPLE_BITS = 16\n"
        "SAMPLE_TYPE = LSB_UNSIGNED_INTEGER\nBAND_STORAGE_TYPE = BAND_SEQUENTIAL\n"
        "END_OBJECT = IMAGE\nEND\n"
    )
    for name in ("x.img", "x.lbl"):
        assert_array_equal(read(tmp_path / name), cube)


@pytest.mark.parametrize("name", ["x.hspy", "x.dat", "x.mat", "x"])
def test_hdf5_is_known_under_any_name(tmp_path, cube, name):
    assert_array_equal(read(hdf5(tmp_path / name, data=cube)), cube)


def test_a_filter_of_hdf5plugin_is_loaded_when_it_is_needed(tmp_path, cube):
    import numcodecs

    with h5py.File(tmp_path / "x.h5", "w") as file:
        options = {"chunks": cube.shape, "compression": 32015, "allow_unknown_filter": True}
        stored = file.create_dataset("data", cube.shape, "u2", **options)
        stored.id.write_direct_chunk((0, 0, 0), numcodecs.Zstd().encode(cube.tobytes()))
    assert_array_equal(read(tmp_path / "x.h5"), cube)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.hdf", b"\x0e\x03\x13\x01" + bytes(99), "HDF4"),
        ("x.fits", b"SIMPLE  =  T", "FITS"),
        ("x.spc", bytes(99), "not in a format that cppca reads"),
        ("x.vrt", b'<VRTDataset rasterXSize="1" rasterYSize="1"/>', "not in a format"),
    ],
)
def test_a_format_that_is_not_read_is_called_so(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(FileError, match=message) as raised:
        read(tmp_path / name)
    assert "ENVI" not in str(raised.value)
