"""Wavelengths and attributes, wherever they are put."""

from dataclasses import replace

import h5py
import numpy as np
import pytest
import rasterio.shutil
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

from cppca.cube.companions import Companion
from cppca.cube.metadata import Metadata
from cppca.formats.arrays import as_cube
from cppca.formats.bands import wavelengths_in
from cppca.formats.registry import create, read

WAVELENGTHS = (450.5, 460.5, 470.0, 480.5)
DESCRIBED = ["y.hdr", "y.tif", "y.nc", "y.zarr"]
LISTS = [
    "{450.5, 460.5, 470, 480.5}",
    "450.5, 460.5,\n470, 480.5",
    "450.5 460.5 470 480.5",
    "[450.5; 460.5; 470; 480.5]",
    "{450,5, 460,5, 470, 480,5}",
    "{450.5 nm, 460.5 nm, 470 nm, 480.5 nm}",
]


@pytest.mark.parametrize("text", LISTS)
@pytest.mark.parametrize("place", ["header", "tags", "ENVI"])
def test_a_list_may_have_braces_and_commas_or_not(tmp_path, envi, tiff, values, text, place):
    if place == "header":
        path = envi(values, f"wavelength = {text}\nsensor type = CASI")
    else:
        with tiff(values) as file:
            file.update_tags(ns=place if place == "ENVI" else None, wavelength=text)
        path = tmp_path / "x.tif"
    assert read(path).metadata.wavelengths == WAVELENGTHS


@pytest.mark.parametrize(
    ("pattern", "units"),
    [
        ("{w} nm", "nm"),
        ("Band {n} ({w} Nanometers)", "Nanometers"),
        ("{w}", None),
        ("Rrs_{w}", None),
    ],
)
def test_band_names_may_state_the_wavelengths(tmp_path, envi, tiff, values, pattern, units):
    names = [pattern.format(n=n, w=w) for n, w in enumerate(WAVELENGTHS, 1)]
    with tiff(values, "other.tif") as file:
        file.descriptions = names
    for path in (tmp_path / "other.tif", envi(values, f"band names = {{{', '.join(names)}}}")):
        found = read(path).metadata
        assert (found.wavelengths, found.wavelength_units) == (WAVELENGTHS, units)


@pytest.mark.parametrize("names", ["B1 B2 B3", "2001 2002 2003", "B2 B4 B8", "red 500 600"])
def test_other_numbers_in_names_are_not_wavelengths(names):
    assert wavelengths_in(names.split()) == {}


@pytest.mark.parametrize("names", [["", "b", "c", "d"], ["a", "", "c", ""]])
@pytest.mark.parametrize("name", DESCRIBED)
def test_an_empty_band_name_keeps_its_place(values, convert, names, name):
    cube = as_cube(values)
    cube.metadata = Metadata(band_names=names)
    assert convert(cube, name)[0].metadata.band_names == tuple(names)


@pytest.mark.parametrize("name", DESCRIBED)
def test_a_file_says_how_it_was_coded(values, convert, name):
    cube = as_cube(values)
    cube.metadata = Metadata(coding="every sample within 4", attributes={"units": "W m-2 µm-1"})
    copy = convert(cube, name)[0].metadata
    assert copy.coding == "every sample within 4"
    assert replace(copy, interleave=None, coding=None) == cube.metadata


@pytest.fixture
def product(tmp_path, values):
    bands = {"units": "nm", "long_name": "centre"}
    data = xr.Dataset(
        {
            "r": (
                ("y", "x", "wavelength"),
                values,
                {"units": "sr-1", "scale_factor": np.float32(0.1)},
            ),
            "flux": ("wavelength", [1.5, np.nan, 3, 4], {"units": "W"}),
            "detector": ("wavelength", ["a", "a", "b", "b"]),
            "height": ((), 2.5, {"units": "m"}),
        },
        {"wavelength": ("wavelength", np.float32([450.1, 460.1, 470.1, 480.1]), bands)},
        {"title": "Größe", "lines": 3, "bounds": [1.5, np.inf], "Conventions": "CF-1.6"},
    )
    data.assign_coords(time=np.datetime64("2024-05-01", "ns")).to_netcdf(
        tmp_path / "x.nc", engine="h5netcdf"
    )
    xr.Dataset(attrs={"version": "2"}).to_netcdf(
        tmp_path / "x.nc", "a", group="history", engine="h5netcdf"
    )
    return tmp_path / "x.nc"


@pytest.mark.parametrize("name", ["y.nc", "y.zarr"])
def test_a_cf_product_comes_back_as_xarray_read_it(tmp_path, product, convert, name):
    copy, left_out = convert(product, name)
    assert not left_out + read(product).left_out
    assert copy.metadata == read(product).metadata
    engine = "zarr" if "zarr" in name else "h5netcdf"
    with (
        xr.open_dataset(product, engine="h5netcdf") as old,
        xr.open_dataset(tmp_path / name, engine=engine) as new,
    ):
        new = new if name == "y.nc" else new.rename(cube="r").transpose("y", "x", ...)
        assert np.array_equal(new.attrs.pop("bounds"), old.attrs.pop("bounds"))
        same = xr.testing.assert_identical if name == "y.nc" else xr.testing.assert_allclose
        same(old.reset_coords(), new.reset_coords())


def test_attributes_reach_a_header_and_tags(tmp_path, product, convert, gdal):
    header = convert(product, "y.hdr")[0].metadata
    assert (header.envi["title"], header.envi["source lines"]) == ("Größe", "3")
    assert (header.envi["detector"], header.attributes) == ("{a, a, b, b}", {"units": "sr-1"})
    assert convert(product, "y.tif")[1] == ()
    with gdal(tmp_path / "y.tif") as file:
        assert (file.tags()["title"], file.tags(ns="history")) == ("Größe", {"version": "2"})
        assert (file.units[0], file.tags(3)["flux"], file.tags(3)["detector"]) == ("sr-1", "3", "b")
    assert convert(product, "y.npy")[1][0].startswith("the metadata (wavelengths, ")


def test_a_tiffs_tags_come_back_and_follow_their_bands(tmp_path, tiff, values, convert, gdal):
    with tiff(values) as file:
        file.update_tags(sensor="CASI")
        file.update_tags(ns="IMD", cloud="3")
        file.update_tags(2, note="noisy", STATISTICS_MEAN="1")
        file.units, file.scales = list("abcd"), [1, 2, 3, 4]
    copy, _ = convert(tmp_path / "x.tif", "y.tif")
    with gdal(tmp_path / "y.tif") as file:
        assert (file.tags()["sensor"], file.tags(ns="IMD")) == ("CASI", {"cloud": "3"})
        assert (file.tags(2), file.units, file.scales) == (
            {"note": "noisy"},
            tuple("abcd"),
            (1, 2, 3, 4),
        )
    window = copy.metadata.window(slice(None), slice(None), [3, 1])
    assert window.band_attributes == {"note": (None, "noisy"), "units": ("d", "b")}


def test_a_headers_other_keys_pass_through_a_tiff(envi, values, convert):
    through = convert(envi(values, "sensor type = CASI\ndescription = {A, b}"), "y.tif")[0]
    keys = {"sensor type": "CASI", "description": "{A, b}"}
    assert convert(through, "z.hdr")[0].metadata.envi == keys


def test_gdals_tiff_of_a_netcdf_file_keeps_its_wavelengths(tmp_path, values, metadata, convert):
    cube = as_cube(values)
    cube.metadata = metadata
    convert(cube, "y.nc")
    rasterio.shutil.copy(tmp_path / "y.nc", tmp_path / "z.tif", driver="GTiff")
    assert read(tmp_path / "z.tif").metadata.nanometres() == pytest.approx(metadata.wavelengths)


def test_what_a_container_cannot_carry_is_named(tmp_path, values):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.update(cube=values, other=values, table=np.zeros(3, "i2, f4"), four=np.ones((2,) * 4))
        file.attrs["link"] = file["cube"].ref
    named = " ".join(read(tmp_path / "x.h5").left_out)
    assert all(f" {name} " in named for name in ("other", "table", "four", "link"))


NAMES = st.lists(
    st.sampled_from([*"/. xy:", "..", "cube", "band", "NAME", "_FillValue"]), max_size=3
).map("".join)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | NAMES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=3,
)
ATTRIBUTES = st.dictionaries(NAMES, JSON, max_size=2)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(NAMES, NAMES, NAMES, ATTRIBUTES, JSON)
def test_no_name_or_attribute_breaks_a_writer(
    tmp_path_factory, name, other, axis, attributes, value
):
    folder, values = tmp_path_factory.mktemp("names"), np.ones((2, 3, 2), "i2")
    metadata = Metadata(
        tags=attributes,
        attributes=attributes,
        band_attributes={other: [value, 1]},
        variables={other: {"value": value, "attributes": attributes}},
    )
    companions = {name: Companion(np.ones((2, 5), "f4"), ("rows", axis), attributes)}
    for output in DESCRIBED:
        described = {"metadata": metadata, "companions": companions}
        with create(folder / output, shape=values.shape, dtype="i2", **described) as writer:
            writer.write_rows(0, values)
        assert np.array_equal(read(folder / output), values)
    assert sorted(path.name for path in folder.iterdir()) == sorted([*DESCRIBED, "y.img"])
