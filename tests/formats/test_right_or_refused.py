"""Layouts, axes and sizes that a reader must follow, or else refuse by name."""

import os

import h5py
import numpy as np
import pytest
import rasterio.shutil
import tifffile
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import cppca
from cppca.errors import FileError
from cppca.formats.registry import read

CUBE = np.random.default_rng(0).integers(300, 9000, (13, 11, 6)).astype("i2")
PLANES = CUBE.transpose(2, 0, 1)
WAVELENGTHS = (450.5, 460.5, 470.5, 480.5, 490.5, 500.5)


def pds3(folder, data, pointer='"x.img"', **changes):
    keys = {"LINES": 13, "LINE_SAMPLES": 11, "BANDS": 6, "SAMPLE_BITS": 16}
    keys |= {"SAMPLE_TYPE": "LSB_INTEGER", "BAND_STORAGE_TYPE": "BAND_SEQUENTIAL"} | changes
    image = "".join(f"  {key} = {value}\r\n" for key, value in keys.items())
    (folder / "x.img").write_bytes(data if isinstance(data, bytes) else data.tobytes())
    (folder / "x.lbl").write_text(
        f"PDS_VERSION_ID = PDS3\r\nRECORD_BYTES = 22\r\n^IMAGE = {pointer}\r\n"
        f"/* SAMPLE_TYPE = other */\r\nOBJECT = IMAGE\r\n{image}END_OBJECT = IMAGE\r\nEND\r\n"
    )
    return folder / "x.lbl"


@pytest.mark.parametrize(
    ("data", "keys"),
    [
        (CUBE.mT, {"BAND_STORAGE_TYPE": "LINE_INTERLEAVED"}),
        (PLANES.astype(">u2"), {"SAMPLE_TYPE": "MSB_UNSIGNED_INTEGER"}),
        (PLANES.astype("<f4"), {"SAMPLE_TYPE": '"PC_REAL"', "SAMPLE_BITS": 32}),
        (np.pad(PLANES, ((0, 0), (0, 0), (2, 0))), {"LINE_PREFIX_BYTES": 4}),
        (bytes(44) + PLANES.tobytes(), {"pointer": '("x.img", 3)'}),
    ],
    ids=["lines", "big-endian", "floats", "prefix", "records"],
)
def test_pds3_layouts_that_are_understood(tmp_path, data, keys):
    assert_array_equal(read(pds3(tmp_path, data, **keys)), CUBE)


@pytest.mark.parametrize(
    "keys",
    [
        {"BAND_STORAGE_TYPE": "SAMPLE_INTERLEAVED"},
        {"BAND_STORAGE_TYPE": "PIXEL_INTERLEAVED"},
        {"BAND_STORAGE_TYPE": '"LINE_INTERLEAVED"'},
        {"LINE_SUFFIX_BYTES": 8},
        {"SAMPLE_TYPE": "PC_UNSIGNED_INTEGER"},
        {"SAMPLE_TYPE": "LSB_INTEGER", "SAMPLE_BITS": 32},
        {"SAMPLE_TYPE": "LSB_INTEGER", "SAMPLE_BITS": 8},
        {"SAMPLE_TYPE": "VAX_REAL", "SAMPLE_BITS": 32},
    ],
    ids=str,
)
def test_pds3_layouts_that_gdal_would_misread_are_named(tmp_path, keys):
    with pytest.raises(FileError, match=next(iter(keys))):
        read(pds3(tmp_path, PLANES, **keys))


def test_a_pds3_label_gives_wavelengths_and_invalid_values(tmp_path):
    keys = {"BAND_BIN_CENTER": "(0.4, 0.5, 0.6,\r\n 0.7, 0.8, 0.9)", "BAND_BIN_UNIT": "MICROMETER"}
    cube = read(pds3(tmp_path, PLANES, MISSING_CONSTANT=-9, INVALID_CONSTANT=-8, **keys))
    assert cube.metadata.nanometres() == pytest.approx(range(400, 1000, 100))
    assert (cube.metadata.nodata, cube.metadata.missing_values) == (-9, (-8,))
    assert cube.left_out == ("the PDS label",)


def esri(folder, data, keys="BYTEORDER I\nLAYOUT BIL"):
    (folder / "x.bil").write_bytes(data.tobytes())
    (folder / "x.hdr").write_text(f"NROWS 13\nNCOLS 11\nNBANDS 6\nNBITS 16\n{keys}\n")
    return folder / "x.bil"


def test_an_esri_header_is_understood_or_named(tmp_path):
    listed = "\n".join(map(str, ["WAVELENGTHS", *WAVELENGTHS, "WAVELENGTHS_END"]))
    cube = read(esri(tmp_path, CUBE, f"byteorder I\nlayout bip\nSENSOR casi\n{listed}"))
    assert_array_equal(cube, CUBE)
    assert cube.metadata.wavelengths == WAVELENGTHS
    assert cube.left_out == ("the rest of the label",)
    for keys in ("BANDGAPBYTES 2", "BANDROWBYTES 24", "TOTALROWBYTES 134", "LAYOUT BSI"):
        with pytest.raises(FileError, match=keys.split()[0]):
            read(esri(tmp_path, CUBE, f"BYTEORDER I\n{keys}"))
    with pytest.raises(FileError, match="BYTEORDER"):
        read(esri(tmp_path, CUBE, "LAYOUT BIP"))


FORMATS = {
    "x.cub": "ISIS3",
    "x.qub": "ISIS2",
    "x.xml": "PDS4",
    "x.vic": "VICAR",
    "x.bil": "EHdr",
    "x.ers": "ERS",
    "x.img": "HFA",
    "x.lan": "LAN",
    "x.pix": "PCIDSK",
    "x.ntf": "NITF",
    "x.grd": "RRASTER",
    "x.tif": "GTiff",
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_is_read_whole_and_refused_if_cut_short(tmp_path, tiff, name):
    values = np.tile(CUBE, (20, 2, 1))
    tiff(values, "source.tif").close()
    rasterio.shutil.copy(tmp_path / "source.tif", tmp_path / name, driver=FORMATS[name])
    cube = read(tmp_path / name)
    assert_array_equal(cube, values)
    data = max(cube.files, key=lambda file: file.stat().st_size)
    size = data.stat().st_size
    os.truncate(data, size + 9 * values.nbytes + 1)
    assert any("bytes" in item for item in read(tmp_path / name).left_out)
    os.truncate(data, min(size - 999, size // 2 + values.nbytes // 8))
    with pytest.raises(FileError, match=data.stem) as raised:
        cppca.encode_file(tmp_path / name, tmp_path / "out.cppca")
    assert "out.cppca" not in str(raised.value)


@pytest.mark.parametrize("kind", ["envi", "esri", "pds"])
def test_a_header_with_too_few_bands_or_columns_is_refused(tmp_path, envi, kind):
    wider = np.pad(CUBE, ((0, 0), (0, 1), (0, 0)))
    path = envi(CUBE) if kind == "envi" else (esri if kind == "esri" else pds3)(tmp_path, wider)
    if kind == "envi":
        wider.tofile(tmp_path / "x.img")
    with pytest.raises(FileError, match=r"1\.09\d times"):
        read(path)


@pytest.mark.parametrize("keys", ["file type = HDF-5", "read procedures = {a, b}"])
def test_an_envi_header_for_another_reader_is_refused(envi, keys):
    with pytest.raises(FileError, match=keys[:9]):
        read(envi(CUBE, keys))


STACKS = {
    "plain": {},
    "no description": {"metadata": None},
    "one directory": {"truncate": True, "byteorder": ">"},
    "compressed": {"compression": "zlib", "bigtiff": True},
    "imagej": {"imagej": True, "metadata": {"axes": "ZYX"}},
    "large imagej": {"imagej": True, "truncate": True},
    "ome": {"ome": True, "metadata": {"axes": "CYX"}},
    "tiled": {"tile": (16, 16), "metadata": {"axes": "TYX"}},
}


@pytest.mark.parametrize("kind", STACKS)
def test_a_tiff_stack_is_read_whole_and_refused_if_cut_short(tmp_path, convert, kind, capsys):
    path = tmp_path / "x.tif"
    tifffile.imwrite(path, PLANES, **STACKS[kind])
    assert_array_equal(convert(path, "y.tif")[0], CUBE)
    assert not [item for item in read(path).left_out if "OME" not in item]
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(FileError, match=r"x\.tif"):
        np.asarray(read(path))
    assert not capsys.readouterr().err


@pytest.mark.parametrize("axes", ["YXC", "YCX", "XYC", "TCZYX"])
@pytest.mark.parametrize("bands", [3, 6])
def test_a_tiffs_stated_axes_are_followed(tmp_path, axes, bands):
    values = xr.DataArray(CUBE[None, None, ..., :bands], dims=list("TZYXC"))
    stored = values.transpose(*axes, ...).values.reshape([values.sizes[name] for name in axes])
    notes = {"axes": axes, "wavelength": WAVELENGTHS[:bands]}
    photometric = "rgb" if stored.shape[-1] == 3 else "minisblack"
    tifffile.imwrite(tmp_path / "x.tif", stored, metadata=notes, photometric=photometric)
    cube = read(tmp_path / "x.tif")
    assert_array_equal(cube, CUBE[..., :bands])
    assert cube.metadata.wavelengths == WAVELENGTHS[:bands]


def test_a_hyperstack_of_four_axes_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "x.tif", PLANES.reshape(2, 3, 13, 11), imagej=True)
    with pytest.raises(FileError, match="ZCYX"):
        read(tmp_path / "x.tif")
    tifffile.imwrite(tmp_path / "x.tif", PLANES, volumetric=True, metadata=None)
    with pytest.raises(FileError, match="ZYX"):
        read(tmp_path / "x.tif")


@pytest.mark.parametrize("notes", [None, {}])
def test_pages_of_another_type_are_no_bands(tmp_path, notes):
    with tifffile.TiffWriter(tmp_path / "x.tif") as file:
        for page in (PLANES[0].astype("u1"), *PLANES, PLANES[0, ::2, ::2]):
            file.write(page, metadata=notes)
    assert_array_equal(cube := read(tmp_path / "x.tif"), CUBE)
    assert cube.left_out == ("page 1, 8",)


def test_the_user_chooses_among_equal_stacks(tmp_path):
    with tifffile.TiffWriter(tmp_path / "x.tif", ome=True) as file:
        file.write(PLANES * 0)
        file.write(PLANES)
    with pytest.raises(FileError, match=r"--variable.*1-6.*7-12"):
        read(tmp_path / "x.tif")
    assert_array_equal(read(tmp_path / "x.tif", variable="7-12"), CUBE)


def test_imagej_describes_its_bands(tmp_path):
    labels = {"axes": "CYX", "unit": "um", "Labels": [f"{w} nm" for w in WAVELENGTHS]}
    tifffile.imwrite(tmp_path / "x.tif", PLANES, imagej=True, metadata=labels)
    found = read(tmp_path / "x.tif").metadata
    assert (found.nanometres(), found.tags["unit"]) == (WAVELENGTHS, "um")


@pytest.mark.parametrize("version", ["0.1", "0.3", "0.4", "0.5"])
def test_ome_zarr_is_read_at_its_finest_level(tmp_path, version):
    group = zarr.open_group(tmp_path / "x.zarr", mode="w", zarr_format=3 if version > "0.4" else 2)
    for level in range(2):
        group.create_array(str(level), data=PLANES[None, :, None, :: level + 1, :: level + 1])
    axes = {"0.1": {}, "0.3": {"axes": list("tczyx")}}
    image = axes.get(version, {"axes": [{"name": name} for name in "tczyx"]})
    notes = {"multiscales": [image | {"datasets": [{"path": "0"}, {"path": "1"}]}]}
    group.attrs.update({"ome": notes} if version > "0.4" else notes)
    assert_array_equal(read(tmp_path / "x.zarr"), CUBE)


@pytest.mark.parametrize("where", ["labels", "data", "/"])
def test_hdf5_may_name_its_axes_by_single_letters(tmp_path, where):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["data"] = PLANES[:, None, None]
        for axis, label in enumerate("CTZYX") if where == "labels" else ():
            file["data"].dims[axis].label = label
        file.get(where, file["data"]).attrs["note" if where == "labels" else "axes"] = "CTZYX"
    assert_array_equal(read(tmp_path / "x.h5"), CUBE)


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("time", {}),
        ("t", {"units": "days since 1970-01-01"}),
        ("z", {"units": "um"}),
        ("p", {"axis": "Z"}),
    ],
)
def test_time_and_depth_are_never_wavelengths(tmp_path, name, attributes):
    steps = name, 700.0 + 5 * np.arange(6), attributes
    xr.Dataset({"r": ((name, "y", "x"), PLANES)}, {name: steps}).to_netcdf(tmp_path / "x.nc")
    cube = read(tmp_path / "x.nc")
    assert_array_equal(cube, CUBE)
    assert cube.metadata.wavelengths is None and name in cube.companions


@pytest.mark.parametrize(
    ("centres", "widths", "width"),
    [
        ("um", "nm", 0.01),
        ("nm", "micrometers", 1e4),
        ("nm", "nanometres", 10),
        ("nm", "cm-1", 0.25),
    ],
)
def test_widths_take_the_unit_of_their_centres(tmp_path, centres, widths, width):
    lists = {
        "wavelength": ("band", [0.5 if centres == "um" else 500] * 6, {"units": centres}),
        "fwhm": ("band", [10.0] * 6, {"units": widths}),
    }
    xr.Dataset({"r": (("y", "x", "band"), CUBE), **lists}).to_netcdf(tmp_path / "x.nc")
    assert read(tmp_path / "x.nc").metadata.fwhm == pytest.approx([width] * 6)


@pytest.mark.parametrize("spell", [str, repr, lambda values: str(list(values))])
def test_a_list_may_be_as_numpy_prints_it(envi, spell):
    centres = np.float32(400.5 + np.arange(60))
    header = envi(np.tile(CUBE, 10), f"wavelength = {spell(centres)}\nsensor type = CASI")
    assert read(header).metadata.wavelengths == tuple(centres)


@pytest.mark.parametrize(
    ("image", "bands"),
    [("SPECTRAL_IMAGE.TIF", range(6)), ("SPECTRAL_IMAGE_SWIR.TIF", range(2, 6))],
)
def test_enmap_is_described_by_the_xml_beside_it(tmp_path, tiff, image, bands):
    tiff(CUBE[..., bands], f"ENMAP01-{image}").close()
    listed = "".join(
        f'<bandID number="{n}"><wavelengthCenterOfBand>{w}</wavelengthCenterOfBand>'
        f"<FWHMOfBand>6</FWHMOfBand><GainOfBand>{n}e-4</GainOfBand></bandID>"
        for n, w in enumerate(WAVELENGTHS, 1)
    )
    (tmp_path / "ENMAP01-METADATA.XML").write_text(
        "<level_X><specific><backgroundValue>-32768</backgroundValue>"
        f"<bandCharacterisation>{listed}</bandCharacterisation></specific></level_X>"
    )
    found = read(tmp_path / f"ENMAP01-{image}").metadata
    assert found.nanometres() == tuple(WAVELENGTHS[band] for band in bands)
    assert (found.scales[-1], found.fwhm[0], found.nodata) == (6e-4, 6, -32768)


@pytest.mark.parametrize("records", [[], ["y"]])
def test_netcdf_3_with_attributes_named_like_scipys_members(tmp_path, records):
    stand_ins = {"MODE": "push", "DIMENSIONS": "three", "DATA": "raw"}
    data = xr.Dataset({"r": (("y", "x", "band"), CUBE, stand_ins), "roll": ("y", CUBE[:, 0, 0])})
    stored = bytes(data.assign_attrs(stand_ins).to_netcdf(engine="scipy", unlimited_dims=records))
    for name in stand_ins:
        stored = stored.replace(name.encode(), name.lower().encode())
    (tmp_path / "x.nc").write_bytes(stored)
    cube = read(tmp_path / "x.nc")
    assert_array_equal(cube[2:9], CUBE[2:9])
    assert_array_equal(cube.companions["roll"].values[:], CUBE[:, 0, 0])
    assert cube.metadata.tags == {name.lower(): text for name, text in stand_ins.items()}
    assert not cube.left_out
    (tmp_path / "x.nc").write_bytes(stored[:-100])
    with pytest.raises(FileError, match=r"x\.nc.*is complete"):
        read(tmp_path / "x.nc")


@pytest.mark.parametrize("version", ["NETCDF3_CLASSIC", "NETCDF3_64BIT"])
@pytest.mark.parametrize(
    "others", [{}, {"unused": ("time", np.int8([]))}, {"roll": ("y", [1] * 5)}]
)
def test_netcdf_3_records_need_not_fill_four_bytes(tmp_path, version, others):
    values = CUBE[:5, :3, :3].astype("i1")
    data = xr.Dataset({"r": (("y", "x", "band"), values), **others})
    records = ["time" if "unused" in others else "y"]
    data.to_netcdf(tmp_path / "x.nc", format=version, engine="scipy", unlimited_dims=records)
    assert_array_equal(read(tmp_path / "x.nc")[1:], values[1:])


def test_enmap_in_envi_files_and_with_an_xml_that_does_not_fit(tmp_path, envi):
    envi(CUBE, name="E-SPECTRAL_IMAGE.BIP").rename(tmp_path / "E-SPECTRAL_IMAGE.HDR")
    band = "<bandID><wavelengthCenterOfBand>500</wavelengthCenterOfBand></bandID>"
    for count, wavelengths, named in ((6, (500,) * 6, "the rest of"), (5, None, "not describe")):
        text = f"<a xmlns='dlr'><bandCharacterisation>{band * count}</bandCharacterisation></a>"
        (tmp_path / "E-metadata.xml").write_text(text)
        cube = read(tmp_path / "E-SPECTRAL_IMAGE.HDR")
        assert cube.metadata.wavelengths == wavelengths and named in cube.left_out[0]
    (tmp_path / "E-metadata.xml").write_text(text[:-9])
    with pytest.raises(FileError, match=r"Cannot read \S*E-metadata\.xml"):
        read(tmp_path / "E-SPECTRAL_IMAGE.HDR")


def test_samples_that_lie_in_a_missing_file_are_not_read_as_fill(tmp_path):
    layout = h5py.VirtualLayout(CUBE.shape, "i2")
    layout[:] = h5py.VirtualSource("frames.h5", "data", CUBE.shape)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
    with pytest.raises(FileError, match=r"frames\.h5"):
        read(tmp_path / "x.h5")
    zarr.create_array(tmp_path / "x.zarr", data=CUBE, chunks=(5, 11, 6), zarr_format=2)
    (tmp_path / "x.zarr" / "1.0.0").unlink()
    assert "chunks that the store lacks" in read(tmp_path / "x.zarr").left_out[0]


@pytest.mark.parametrize(
    ("suffix", "driver"),
    [("png", "PNG"), ("jpg", "JPEG"), ("bmp", "BMP"), ("pgm", "PNM"), ("jp2", "JP2OpenJPEG")],
)
def test_the_image_of_a_folder_that_is_cut_short_gets_the_blame(
    tmp_path, tiff, gdal, suffix, driver
):
    tiff(np.tile(CUBE[..., :1], (9, 9, 1)).astype("u1")).close()
    (folder := tmp_path / "bands").mkdir()
    for band in range(3):
        rasterio.shutil.copy(
            tmp_path / "x.tif", last := folder / f"b{band}.{suffix}", driver=driver
        )
    with gdal(last) as file:
        assert_array_equal(read(folder)[..., 2], file.read(1))
    os.truncate(last, last.stat().st_size * 3 // 4)
    with pytest.raises(FileError, match=last.name):
        np.asarray(read(folder))
