"""Where a cube lies, as GDAL, pyproj and xarray read it."""

import subprocess
import sys
from dataclasses import replace

import h5netcdf
import h5py
import numpy as np
import pyproj
import pytest
import rasterio
import xarray as xr
from numpy.testing import assert_array_equal

from cppca.cube.cube import window_companions
from cppca.cube.metadata import Metadata
from cppca.errors import FileError
from cppca.formats.arrays import as_cube
from cppca.formats.registry import read

UTM = (30, 0, 500000, 0, -30, 4200000)
ROTATED = (4, 3, 400000, 3, -4, 3800000)
DESCRIBED = ["y.hdr", "y.tif", "y.nc", "y.zarr"]
AXES = {"y": 4199985 - 30.0 * np.arange(7), "x": 500015 + 30.0 * np.arange(5)}


def placed(values, **fields):
    cube = as_cube(values)
    cube.metadata = Metadata(**fields)
    return cube


def place(transform, column, row):
    a, b, c, d, e, f = transform
    return a * column + b * row + c, d * column + e * row + f


def netcdf(path, values, coords, mapping=None, dims=("y", "x", "band")):
    variables = {"r": (dims, values, {"grid_mapping": "crs"} if mapping else {})}
    data = xr.Dataset(variables | ({"crs": ((), 0, mapping)} if mapping else {}), coords)
    data.to_netcdf(path, engine="h5netcdf")
    return path


@pytest.mark.parametrize(
    "keys",
    [
        "{Albers Conical Equal Area, 1, 1, 1000, 2000, 30, 30, WGS-84}\n"
        "projection info = {9, 6378137.0, 6356752.3, 23, -96, 0, 0, 29.5, 45.5, WGS-84, Albers}",
        "{State Plane (NAD 83), 1, 1, 1000, 2000, 3, 3, 405, units=Feet}",
        "{UTM, 1, 1, 5e5, 4e6, 30, 30, 33, North, European 1950}",
        "{UTM, 1, 1, 5e5, 4e6, 30, 30, 33, South, WGS-84, units=Feet}",
        "{UTM, 2.5, 3.5, 5e5, 4e6, 30, 20, 33, North, WGS-84, rotation=25}",
        "{Geographic Lat/Lon, 1.5, 1.5, 36000, 180000, 3, 3, WGS-84, units=Seconds}",
    ],
    ids=["albers", "state plane", "datum", "feet", "tie point", "seconds"],
)
@pytest.mark.parametrize("name", ["y.img", "y.tif"])
def test_map_info_is_what_gdal_makes_of_it(tmp_path, envi, values, convert, gdal, keys, name):
    convert(envi(values, f"map info = {keys}"), name)
    with gdal(tmp_path / "x.img") as old, gdal(tmp_path / name) as new:
        assert new.transform[:6] == pytest.approx(old.transform[:6])
        assert new.crs.to_dict() == pytest.approx(old.crs.to_dict())


def test_decimal_commas_in_map_info_are_read_or_refused(envi, values):
    keys = "map info = {UTM, 1, 1, 500000,5, 4200000,5, 2,5, 2,5, 33, North, WGS-84}"
    found = read(envi(values, keys)).metadata
    assert (found.transform, found.crs) == ((2.5, 0, 500000.5, 0, -2.5, 4200000.5), "EPSG:32633")
    with pytest.raises(FileError, match=r"map info.*decimal commas"):
        read(envi(values, keys.replace(", ", ",")))


def test_a_common_projection_imports_no_large_library(envi, values):
    header = envi(values, "map info = {UTM, 1, 1, 5e5, 4e6, 30, 30, 33, North, WGS-84}")
    script = (
        "import sys, cppca; cppca.write('y.hdr', sys.argv[1]);"
        "print({'rasterio', 'pyproj', 'xarray', 'scipy', 'h5py'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", script, header]
    assert subprocess.check_output(command, cwd=header.parent, text=True).strip() == "set()"


@pytest.mark.parametrize("stale", ["400000 30 0 4300000 0 -30", "400000 30 0 4300000 -30 0"])
def test_coordinates_come_before_a_stale_transform(tmp_path, values, stale):
    mapping = {"crs_wkt": pyproj.CRS(32633).to_wkt(), "GeoTransform": stale}
    found = read(netcdf(tmp_path / "x.nc", values, AXES, mapping))
    assert (found.metadata.transform, found.metadata.crs) == (UTM, "EPSG:32633")


@pytest.mark.parametrize("unit", ["m", "km"])
def test_a_grid_mapping_may_be_only_parameters(tmp_path, values, convert, gdal, unit):
    mapping = {k: v for k, v in pyproj.CRS(5070).to_cf().items() if k != "crs_wkt"}
    axes = {k: (k, v / (1000 if unit == "km" else 1), {"units": unit}) for k, v in AXES.items()}
    convert(netcdf(tmp_path / "x.nc", values, axes, mapping), "y.tif")
    with gdal(tmp_path / "y.tif") as file:
        assert file.transform[:6] == pytest.approx(UTM)
        assert pyproj.CRS(file.crs.to_wkt()).to_cf()["standard_parallel"] == (29.5, 45.5)


@pytest.mark.parametrize("name", ["y.nc", "y.zarr"])
def test_coordinates_in_kilometres_do_not_move_a_copy(tmp_path, values, convert, gdal, name):
    axes = {key: (key, metres / 1000, {"units": "km"}) for key, metres in AXES.items()}
    axes["crs"] = (), 0, {"crs_wkt": pyproj.CRS(32633).to_wkt()}
    copy, _ = convert(as_cube(xr.DataArray(values, axes, ("y", "x", "band"))), name)
    assert copy.metadata.transform == pytest.approx(UTM)
    assert_array_equal(copy.companions["y_"].values[:], axes["y"][1])
    with gdal(tmp_path / name) as file:
        assert file.transform[:6] == pytest.approx(UTM)


@pytest.mark.parametrize("name", ["y.nc", "y.zarr"])
def test_plain_latitude_and_longitude(tmp_path, values, convert, gdal, name):
    axes = {"lat": np.float32(50 - np.arange(7) / 4), "lon": np.float32(10 + np.arange(5) / 4)}
    source = netcdf(tmp_path / "x.nc", values, axes, dims=("lat", "lon", "band"))
    copy, _ = convert(source, name)
    assert (copy.metadata.transform, copy.metadata.crs) == (
        (0.25, 0, 9.875, 0, -0.25, 50.125),
        "EPSG:4326",
    )
    assert_array_equal(copy.companions["lat"].values[:], axes["lat"], strict=True)
    with gdal(tmp_path / name) as file:
        assert file.transform[:6] == copy.metadata.transform
    assert convert(source, "y.tif")[1] == ()


def test_uneven_coordinates_travel_as_they_are(tmp_path, values, convert):
    axes = {"y": np.arange(7.0) ** 2, "x": np.arange(5.0) ** 3}
    copy, _ = convert(netcdf(tmp_path / "x.nc", values, axes), "y.nc")
    assert copy.metadata.transform is None
    with xr.open_dataset(tmp_path / "y.nc", engine="h5netcdf") as data:
        assert_array_equal(data.x, axes["x"])
    assert sorted(convert(copy, "y.tif")[1]) == ["the array x", "the array y"]


@pytest.mark.parametrize("name", ["y.nc", "y.zarr"])
def test_a_rotated_scene_is_placed_by_gdal_and_after_slicing(tmp_path, values, convert, gdal, name):
    copy, _ = convert(placed(values, crs="EPSG:32611", transform=ROTATED), name)
    assert not copy.companions
    with gdal(tmp_path / name) as file:
        assert_array_equal(file.read(1), values[..., 0])
        points = file.gcps[0]
        transform = rasterio.transform.from_gcps(points) if name == "y.zarr" else file.transform
        assert transform[:6] == pytest.approx(ROTATED)
    engine = "zarr" if name == "y.zarr" else "h5netcdf"
    with xr.open_dataset(tmp_path / name, engine=engine, decode_coords="all") as data:
        part = as_cube(data.cube[:, 2:, ::-2])
        assert as_cube(data.cube[:, [0, 1, 5]]).metadata.transform is None
    assert place(part.metadata.transform, 1.5, 0.5) == pytest.approx(place(ROTATED, 2.5, 2.5))


def test_rioxarrays_rotated_grid_is_followed_after_slicing(values):
    rows, columns = np.indices((7, 5)) + 0.5
    x, y = place(ROTATED, columns, rows)
    mapping = {"GeoTransform": "400000 4 3 3800000 3 -4"}
    coords = {"xc": (("y", "x"), x), "yc": (("y", "x"), y), "spatial_ref": ((), 0, mapping)}
    part = xr.DataArray(values, coords, ("y", "x", "band"))[2:, 1:]
    assert as_cube(part).metadata.transform == pytest.approx((4, 3, 400010, 3, -4, 3799995))


@pytest.mark.parametrize("name", DESCRIBED)
def test_control_points_and_rpcs_travel_and_follow_a_window(
    tmp_path, tiff, values, convert, gdal, name
):
    points = [(row, col, 10 + col / 8, 50 - row / 8, 0) for row in (0, 7) for col in (0, 5)]
    scalars = {
        f"{axis}_{kind}": 2.0
        for axis in ("height", "lat", "line", "long", "samp")
        for kind in ("off", "scale")
    }
    series = {
        f"{axis}_{part}_coeff": [0.5] * 20 for axis in ("line", "samp") for part in ("num", "den")
    }
    gcps = [rasterio.control.GroundControlPoint(*point) for point in points]
    tiff(values, gcps=gcps, crs="EPSG:4326", rpcs=rasterio.rpc.RPC(**scalars, **series)).close()
    copy, left_out = convert(tmp_path / "x.tif", name)
    assert (copy.metadata.gcps, copy.metadata.crs, left_out) == (tuple(points), "EPSG:4326", ())
    window = copy.metadata.window(slice(2, 7), slice(1, 5), range(4))
    for final in ("z.tif", "z.img"):
        convert(placed(values[2:, 1:], **window.present()), final)
        with gdal(tmp_path / final) as file:
            assert [(p.row, p.col, p.x) for p in file.gcps[0]] == [
                (r - 2, c - 1, x) for r, c, x, *_ in points
            ]
            assert (file.rpcs.line_off, file.rpcs.samp_off) == (0, 1)
            assert file.rpcs.samp_den_coeff == [0.5] * 20


@pytest.mark.parametrize(
    ("grid", "system", "transform"),
    [
        ("(500000,4200000) (500150,4199790) UTM\nZoneCode=-33", "EPSG:32733", UTM),
        ("(10030000,50000000) (13000000,46030000) GEO", "EPSG:4326", (0.5, 0, 10.5, 0, -0.5, 50)),
        (
            "(0,0) (5,-7) SNSOID\nProjParams=(6371007.181,0,0,0,0)",
            "Sinusoidal",
            (1, 0, 0, 0, -1, 0),
        ),
    ],
    ids=["utm", "degrees", "sinusoidal"],
)
def test_an_hdf_eos_grid(tmp_path, values, grid, system, transform):
    first, last, projection = grid.split(" ")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["HDFEOS/GRIDS/HYP/Data Fields/reflectance"] = values.transpose(2, 0, 1)
        file["HDFEOS/GRIDS/HYP/Data Fields/cloud"] = values[..., 0]
        file["HDFEOS INFORMATION/StructMetadata.0"] = np.bytes_(
            'GridName="OTHER"\nXDim=1\nYDim=1\nGridName="HYP"\n\tXDim=5\n\tYDim=7\n'
            f"UpperLeftPointMtrs={first}\nLowerRightMtrs={last}\nProjection=HE5_GCTP_{projection}\n"
        )
    cube = read(tmp_path / "x.h5")
    assert_array_equal(cube, values)
    assert cube.metadata.transform == pytest.approx(transform)
    assert system in cube.metadata.crs
    assert cube.companions["cloud"].dims == ("rows", "cols")


@pytest.mark.parametrize("name", ["y.nc", "y.zarr"])
def test_prisma_is_placed_and_its_unused_bands_are_not_selected(tmp_path, values, convert, name):
    wavelengths = np.float32([0, 0, 977.3, 402.1])
    with h5py.File(tmp_path / "x.he5", "w") as file:
        file["HDFEOS/SWATHS/PRS_L2D_HCO/Data Fields/VNIR_Cube"] = values.transpose(0, 2, 1)
        file["HDFEOS/SWATHS/PRS_L2D_HCO/Geolocation Fields/Latitude"] = values[..., 0] / 3
        file.attrs.update(List_Cw_Vnir=wavelengths, Epsg_Code=32633)
        file.attrs.update(Product_ULcorner_easting=500015.0, Product_ULcorner_northing=4199985.0)
        file.attrs.update(Product_LRcorner_easting=500135.0, Product_LRcorner_northing=4199805.0)
    copy, _ = convert(tmp_path / "x.he5", name)
    assert (copy.metadata.transform, copy.metadata.crs) == (UTM, "EPSG:32633")
    assert copy.metadata.wavelengths == tuple(wavelengths)
    assert [companion.dims for companion in copy.companions.values()] == [("rows", "cols")]
    with xr.open_dataset(tmp_path / name, engine="zarr" if "zarr" in name else "h5netcdf") as data:
        assert_array_equal(data.cube.sel(wavelength=977.3), values[..., 2])
        assert_array_equal(data.cube.sel(wavelength=1100, method="nearest"), values[..., 2])


@pytest.fixture
def emit(tmp_path, values):
    with h5netcdf.File(tmp_path / "x.nc", "w") as file:
        file.dimensions = {"downtrack": 7, "crosstrack": 5, "bands": 4, "ortho_y": 9, "ortho_x": 8}
        file.create_variable("reflectance", ("downtrack", "crosstrack", "bands"), "f4", values)
        latitude = np.where(values[..., 0] > 20, values[..., 0] / 3, -9999)
        grid = ("downtrack", "crosstrack")
        file.create_variable("/location/lat", grid, "f8", latitude, fillvalue=-9999)
        file["location/lat"].attrs["units"] = "degrees_north"
        for name, table in zip("yx", np.indices((9, 8)), strict=True):
            table = np.where((np.indices((9, 8)) <= [[[7]], [[5]]]).all(0), table, 0)
            file.create_variable(f"/location/glt_{name}", ("ortho_y", "ortho_x"), "i4", table)
    return tmp_path / "x.nc"


@pytest.mark.parametrize("name", ["y.nc", "y.zarr"])
def test_emits_location_group_comes_back_exactly(tmp_path, emit, convert, name):
    assert convert(emit, name)[1] == ()
    engine = "zarr" if "zarr" in name else "h5netcdf"
    with (
        xr.open_dataset(emit, group="location", engine="h5netcdf") as old,
        xr.open_dataset(tmp_path / name, group="location", engine=engine) as new,
    ):
        names = {"downtrack": "y", "crosstrack": "x"} if name == "y.zarr" else {}
        xr.testing.assert_identical(old.rename(names), new)
    assert sorted(convert(emit, "y.tif")[1]) == [
        f"the array location/{n}" for n in ("glt_x", "glt_y", "lat")
    ]


def test_a_window_cuts_companions_and_renumbers_the_lookup_table(emit, values):
    whole = read(emit).companions
    assert window_companions(whole, range(7), range(5), [1]) == whole
    cut = window_companions(whole, range(2, 6), range(1, 4), [1])
    assert_array_equal(cut["location/lat"].values[1:], whole["location/lat"].values[3:6][:, 1:4])
    rows, columns = (cut[f"location/glt_{name}"].values[:] for name in "yx")
    assert_array_equal(
        values[2:6, 1:4][rows[rows > 0] - 1, columns[rows > 0] - 1], values[2:6, 1:4].reshape(-1, 4)
    )


def test_gdal_finds_a_swaths_coordinates(tmp_path, values, convert, gdal):
    place = {
        name: (("y", "x"), values[..., band] / 7, {"units": f"degrees_{unit}"})
        for band, (name, unit) in enumerate([("lat", "north"), ("lon", "east")])
    }
    copy, _ = convert(as_cube(xr.DataArray(values, place, ("y", "x", "band"))), "y.nc")
    assert replace(copy.metadata, tags={}) == Metadata()
    with gdal(tmp_path / "y.nc") as file:
        assert "lat" in file.tags(ns="GEOLOCATION")["Y_DATASET"]
        assert_array_equal(file.read(1), values[..., 0])


CONIC = {
    "grid_mapping_name": "lambert_conformal_conic",
    "standard_parallel": [35.0, 50.0],
    "longitude_of_central_meridian": 10.0,
    "latitude_of_projection_origin": 42.0,
}
LCC = "+proj=lcc +lat_1=35 +lat_2=50 +lon_0=10 +lat_0=42"
SINUSOIDAL = {"grid_mapping_name": "sinusoidal", "longitude_of_central_meridian": 10.0}
GEOSTATIONARY = {
    "grid_mapping_name": "geostationary",
    "perspective_point_height": 35786e3,
    "longitude_of_projection_origin": 0.0,
    "sweep_angle_axis": "x",
}


@pytest.mark.parametrize(
    ("mapping", "units", "size", "system"),
    [
        (CONIC | {"false_easting": 400.0}, "km", 1e3, f"{LCC} +x_0=4e5"),
        (CONIC, "US_survey_feet", 1200 / 3937, LCC),
        (CONIC, "100 km", 1e5, LCC),
        (CONIC | {"earth_radius": 6371229.0}, "meters", 1, f"{LCC} +R=6371229"),
        (CONIC | {"semi_major_axis": 6371229.0}, "m", 1, f"{LCC} +R=6371229"),
        (CONIC | {"semi_major_axis": 637e4, "inverse_flattening": 0}, "m", 1, f"{LCC} +R=637e4"),
        (CONIC | {"standard_parallel": 35}, "m", 1, LCC.replace("=50", "=35")),
        ({"crs_wkt": pyproj.CRS(f"{LCC} +units=km").to_wkt()}, "m", 1, LCC),
        ({"crs_wkt": pyproj.CRS(f"{LCC} +units=km").to_wkt()}, "km", 1e3, LCC),
        (SINUSOIDAL, "m", 1, "+proj=sinu +lon_0=10"),
        (GEOSTATIONARY, "microradian", 35.786, "+proj=geos +h=35786e3 +sweep=x"),
        (GEOSTATIONARY, "rad", 35786e3, "+proj=geos +h=35786e3 +sweep=x"),
    ],
)
def test_units_spheres_and_parallels_follow_cf(tmp_path, values, mapping, units, size, system):
    metres = {"i": 9e5 - 3e3 * np.arange(7), "j": -7e5 + 3e3 * np.arange(5)}
    axes = {
        f"{name}_place": (name, metres[name] / size, {"units": units, "axis": axis})
        for name, axis in zip("ij", "YX", strict=True)
    }
    found = read(netcdf(tmp_path / "x.nc", values, axes, mapping, ("i", "j", "band"))).metadata
    corner = pyproj.Proj(found.crs, preserve_units=True)(*place(found.transform, 0.5, 0.5), True)
    assert corner == pytest.approx(pyproj.Proj(system)(-7e5, 9e5, inverse=True), abs=1e-7)


@pytest.mark.parametrize("listed", ["geo: lat lon utm: x y", "utm: y x geo: lat lon"])
def test_of_several_grid_mappings_that_of_the_axes_counts(values, listed):
    systems = {"geo": 4326, "utm": 32633}
    coords = {n: ((), 0, {"crs_wkt": pyproj.CRS(code).to_wkt()}) for n, code in systems.items()}
    array = xr.DataArray(values, coords | AXES, ("y", "x", "band"), attrs={"grid_mapping": listed})
    assert (as_cube(array).metadata.crs, as_cube(array).metadata.transform) == ("EPSG:32633", UTM)


@pytest.mark.parametrize(
    ("mapping", "units"),
    [
        ({"grid_mapping_name": "homemade"}, "m"),
        ({"grid_mapping_name": "lambert_conformal_conic"}, "m"),
        (CONIC, "furlongs"),
        (CONIC, "degrees_north"),
        ({"grid_mapping_name": "latitude_longitude"}, "m"),
    ],
)
def test_a_position_that_cannot_be_worked_out_is_left_out(tmp_path, values, mapping, units):
    axes = {name: (name, centres, {"units": units}) for name, centres in AXES.items()}
    cube = read(netcdf(tmp_path / "x.nc", values, axes, mapping))
    assert (cube.metadata.crs, cube.metadata.transform) == (None, None)
    assert cube.left_out[0].startswith("the position")
