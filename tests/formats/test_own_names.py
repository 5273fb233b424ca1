"""A NetCDF or Zarr product comes back to its own format as its owner's scripts expect it."""

from dataclasses import replace

import numpy as np
import pyproj
import pytest
import rasterio.shutil
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import cppca

VALUES = np.random.default_rng(0).integers(1, 120, (7, 5, 4)).astype("f4")
CENTRES = np.float32([450.1, 460.1, 470.1, 480.1])
DAY = np.datetime64("2024-05-01", "ns")
UTM = {"crs_wkt": pyproj.CRS(32633).to_wkt(), "GeoTransform": "500000 30 0 4200000 0 -30"}
PRODUCTS = {
    "bare": xr.Dataset({"counts": (("sample", "point", "channel"), VALUES.astype("i2"))}),
    "map": xr.Dataset(
        {
            "rho": (("time", "wl", "north", "east"), VALUES.transpose(2, 0, 1)[None]),
            "cloud (%)": (("time", "east", "north"), VALUES.T[:1].astype("u1")),
            "bandwidth": ("wl", np.float32([5, 5, 6, 6]), {"units": "nm"}),
            "proj": ((), np.int8(1), UTM),
        },
        {
            "time": [DAY],
            "wl": ("wl", CENTRES, {"units": "nm", "long_name": "centre"}),
            "north": ("north", 4199985 - 30.0 * np.arange(7), {"axis": "Y", "units": "m"}),
            "east": ("east", 500015 + 30.0 * np.arange(5), {"axis": "X", "units": "m"}),
        },
        {"title": "Größe", "dc:creator": "Ada"},
    ),
    "swath": xr.Dataset(
        {"L": (("x", "band", "y"), VALUES.transpose(1, 2, 0), {"wavelengths": [4, 5, 6, 7.5]})},
        {"lat": (("x", "y"), VALUES.T[0] / 3), "band": list("abcd"), "orbit": np.int16(7)},
    ),
    "series": xr.Dataset(
        {
            f"Rrs_{w}": (("lat", "lon"), VALUES[..., b], {"wavelength": w + 0.5, "f0": b})
            for b, w in enumerate((412, 443, 490, 560))
        },
        {"lat": 50 - np.arange(7) / 4, "lon": 10 + np.arange(5) / 4},
    ),
    "table": xr.Dataset({"a": (("wavelength", "leaf"), VALUES[:, 0].T)}, {"wavelength": CENTRES}),
    "units": xr.Dataset(
        {
            "r": (("y", "x", "band"), VALUES, {"grid_mapping": "crs", "missing_value": np.nan}),
            "wavelength": ("band", [0.45, np.nan, 0.47, 0.48], {"units": "um"}),
            "fwhm": ("band", np.int16([10, 10, 12, 12]), {"units": "nm"}),
            "water": (("y", "x"), VALUES[..., 0] > 60),
            "crs": ((), 0, pyproj.CRS(32633).to_cf() | {"false_easting": 500.0}),
        },
        {
            "y": ("y", 4200.0 - np.arange(7), {"units": "km"}),
            "x": ("x", 500.0 + np.arange(5), {"units": "km"}),
        },
    ),
    "times": xr.Dataset(
        {"lai": (("time", "y", "x"), VALUES.transpose(2, 0, 1))},
        {"time": DAY + np.arange(4) * np.timedelta64(5, "D")},
    ),
}
PRODUCTS["map"].rho.attrs["grid_mapping"] = "proj"


def saved(folder, name, kind):
    """The product in a file, and a name for a copy in that format."""
    path = folder / ("x.zarr" if kind == "zarr" else "x.nc")
    if kind == "zarr":
        PRODUCTS[name].to_zarr(path, zarr_format=2)
    else:
        PRODUCTS[name].to_netcdf(path, engine=kind)
    return path, path.with_stem("y")


def opened(path, group=None):
    data = xr.load_dataset(path, engine="zarr" if path.suffix == ".zarr" else None, group=group)
    for variable in data.variables.values():
        variable.attrs.pop("cppca_coding", None)
    return data


@pytest.mark.parametrize("kind", ["h5netcdf", "scipy", "zarr"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_comes_back_identical(tmp_path, name, kind):
    source, copy = saved(tmp_path, name, kind)
    cppca.decode_file(cppca.encode(source), copy)
    old, new = opened(source), opened(copy)
    xr.testing.assert_identical(new, old)
    assert all(new[key].dtype == old[key].dtype for key in old.variables if key != "band")
    assert cppca.read(copy).metadata == cppca.read(source).metadata


@pytest.mark.parametrize("name", ["map", "swath", "series"])
def test_a_window_keeps_the_names_and_its_place(tmp_path, name):
    source, copy = saved(tmp_path, name, "h5netcdf")
    window = {"rows": slice(2, 6), "columns": slice(1, 5), "bands": [1, 2, 3]}
    cppca.decode_file(cppca.encode(source), copy, **window)
    assert_array_equal(cppca.read(copy), VALUES[2:6, 1:, 1:])
    found, wanted = cppca.read(copy).metadata, cppca.read(source).metadata.window(*window.values())
    assert (found.wavelengths, found.transform) == (wanted.wavelengths, wanted.transform)
    new, old = opened(copy), PRODUCTS[name]
    assert {*old.variables} - {*new.variables} == {"Rrs_412"} & {*old.variables}
    assert all(new[key].dims == old[key].dims for key in {*old.variables} & {*new.variables})
    assert "cube" not in new


@pytest.mark.parametrize("name", ["bare", "map", "swath"])
def test_edits_of_the_metadata_come_before_the_sources_own(tmp_path, name):
    source, copy = saved(tmp_path, name, "h5netcdf")
    cube = cppca.read(source, bad_bands=[1], nodata=-1)
    place = {"crs": "EPSG:32634", "transform": (2, 0, 10, 0, -2, 20)}
    edited = replace(cube.metadata, wavelengths=[1, 2, 3, 4], **place)
    cppca.write(copy, cube, metadata=edited)
    found = cppca.read(copy)
    assert_array_equal(found, VALUES)
    for field in ("wavelengths", "good_bands", "nodata", *place):
        assert getattr(found.metadata, field) == getattr(edited, field)
    assert "cube" not in opened(copy)


def test_gdals_own_netcdf_comes_back_equal(tmp_path, tiff):
    tiff(VALUES, crs="EPSG:32633", transform=rasterio.Affine(30, 0, 5e5, 0, -30, 4e6)).close()
    rasterio.shutil.copy(tmp_path / "x.tif", tmp_path / "x.nc", driver="netCDF")
    cppca.write(tmp_path / "y.nc", tmp_path / "x.nc")
    xr.testing.assert_identical(
        *(opened(tmp_path / n).drop_attrs(deep=False) for n in ("x.nc", "y.nc"))
    )


def test_axes_that_the_user_gave_do_not_change_the_copy(tmp_path):
    source, copy = saved(tmp_path, "bare", "h5netcdf")
    cppca.write(copy, cppca.read(source, axes="bands,rows,cols"))
    xr.testing.assert_identical(opened(copy), opened(source))


@pytest.mark.parametrize(
    "change", [{"": {}}, {"counts": {"key": "#a"}}, {"twice": {"key": "cube"}}, {"x": {"key": 3}}]
)
def test_a_layout_that_does_not_fit_gives_the_usual_names(tmp_path, change):
    source, copy = saved(tmp_path, "bare", "h5netcdf")
    metadata = cppca.read(source).metadata
    cppca.write(copy, VALUES, metadata=replace(metadata, layout=metadata.layout | change))
    assert_array_equal(opened(copy).cube, VALUES.transpose(2, 0, 1))


@pytest.mark.parametrize("kind", ["h5netcdf", "zarr"])
@pytest.mark.parametrize("window", [{}, {"rows": slice(1, 5), "bands": [0, 2]}])
def test_groups_keep_their_variables(tmp_path, kind, window):
    pixels, packed = ("line", "pixel"), {"scale_factor": np.float32(0.01), "units": "sr-1"}
    groups = {
        "/": xr.Dataset(attrs={"title": "A swath"}),
        "data/ocean": xr.Dataset({"Rrs": ((*pixels, "wl"), VALUES.astype("i2"), packed)}),
        "bands": xr.Dataset({"wavelengths": ("wl", CENTRES), "good_wavelengths": ("wl", [1] * 4)}),
        "navigation": xr.Dataset({"lat": (pixels, VALUES[..., 0])}, attrs={"orbit": 7}),
    }
    source = tmp_path / ("x.zarr" if kind == "zarr" else "x.nc")
    tree = xr.DataTree.from_dict(groups)
    tree.to_zarr(source, zarr_format=2) if kind == "zarr" else tree.to_netcdf(source, engine=kind)
    cppca.decode_file(cppca.encode(source), copy := source.with_stem("y"), **window)
    cut = {"line": window["rows"], "wl": window["bands"]} if window else {}
    for group in groups:
        old = opened(source, group).isel(cut, missing_dims="ignore")
        xr.testing.assert_identical(opened(copy, group), old)


def test_a_zarr_array_with_no_group_comes_back_as_one(tmp_path):
    attributes = {"wavelength": [4, 5, 6, 7], "camera": {"gain": [1, 2]}}
    zarr.create_array(tmp_path / "x.zarr", data=VALUES, fill_value=-9, attributes=attributes)
    cppca.write(tmp_path / "y.zarr", tmp_path / "x.zarr")
    copy = zarr.open_array(tmp_path / "y.zarr")
    assert_array_equal(copy[:], VALUES)
    assert copy.fill_value == -9 and attributes.items() <= dict(copy.attrs).items()


def test_a_grid_in_a_group_still_names_its_mapping(tmp_path):
    PRODUCTS["map"].to_netcdf(tmp_path / "x.nc", group="a/b", engine="h5netcdf")
    cppca.write(tmp_path / "y.nc", tmp_path / "x.nc")
    xr.testing.assert_identical(*(opened(tmp_path / name, "a/b") for name in ("x.nc", "y.nc")))


def test_an_ome_pyramid_keeps_its_axes_and_nested_attributes(tmp_path):
    levels = {"0": np.tile(VALUES.T, (4, 4))[None, :, None], "1": VALUES.T[None, :, None]}
    image = {"axes": [{"name": name} for name in "tczyx"], "datasets": [{"path": "0"}]}
    group = zarr.open_group(tmp_path / "x.zarr", attributes={"multiscales": [image]})
    for name, values in levels.items():
        group[name] = values
    cppca.decode_file(cppca.encode(tmp_path / "x.zarr"), tmp_path / "y.zarr")
    copy = zarr.open_group(tmp_path / "y.zarr")
    assert dict(copy.attrs) == dict(group.attrs)
    for name, values in levels.items():
        assert_array_equal(copy[name][:], values, strict=True)
