"""HDF5 and NetCDF-4 through h5py, and products with ways of their own: NEON, PRISMA, HDF-EOS."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cppca.cube.axes import Axes
from cppca.cube.cube import Cube, LazyArray
from cppca.cube.metadata import to_plain
from cppca.cube.metadata.position import map_info_crs, map_info_transform
from cppca.cube.metadata.text import as_text, number, numbers
from cppca.errors import FileError, require
from cppca.formats.bands import normal_name
from cppca.formats.containers.netcdf import with_default_fill
from cppca.formats.containers.position import portable_wkt
from cppca.formats.containers.read_cf import open_variable
from cppca.formats.containers.variables import Container, Variable, find_cube

h5py = require("h5py", extra="hdf5", purpose="Reading HDF5, NetCDF-4 and MATLAB v7.3 files")

# The attributes that HDF5 and NetCDF use internally.
_HDF5_KEYS = ("DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST")
_INTERNAL = (*_HDF5_KEYS, "_Netcdf4Dimid", "_Netcdf4Coordinates", "_NCProperties", "_nc3_strict")
_BARE_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
_STATED_FILL = h5py.h5d.FILL_VALUE_USER_DEFINED
_RENAMED = "_nc4_non_coord_"  # NetCDF's prefix for a variable with the name of a dimension.
_PRISMA_CUBES = {"VNIR_Cube": "Vnir", "SWIR_Cube": "Swir"}
_PRISMA_FULL_SCALE = 65535  # Level 2 spreads its range over 16 bits.


def read(path: Path, *, variable: str | None = None, axes: Axes = None) -> Cube:
    container = list_contents(path)
    cube = find_cube(path, container, variable)
    with h5py.File(path, "r") as file:
        is_netcdf = "_NCProperties" in file.attrs or path.suffix.lower() in (".nc", ".nc4")
        if (dataset := file.get((cube.members or [cube])[0].name)) and cube.is_real:
            _check_sources(path, dataset)
            has_fill = dataset.id.get_create_plist().fill_value_defined() == _STATED_FILL
            if has_fill and not (is_netcdf and dataset.dtype.itemsize == 1):  # Any byte is valid.
                cube = with_default_fill(cube, dataset.fillvalue.item() or None)
    container.format = "netcdf" if is_netcdf and all(cube.dimensions or [""]) else ""
    cube, known = _adapt(cube, container)
    return open_variable(path, cube, container, axes, **known)


def list_contents(path: Path) -> Container:
    variables, groups = [], {}
    left_out: list[str] = []

    def visit(name: str, item: Any) -> None:
        if isinstance(item, h5py.Group):
            groups[name] = _attributes(item)
            links = ((key, item.get(key, getlink=True)) for key in item)
            outside = (key for key, link in links if isinstance(link, h5py.ExternalLink))
            left_out.extend(f"{name}/{key}, a link to another file" for key in outside)
        elif isinstance(item, h5py.Dataset) and item.shape is not None:
            variables.extend(_variable(path, name, item))

    with h5py.File(path, "r") as file:
        visit("", file)
        file.visititems(visit)
    return Container(variables, groups, left_out)


def _check_sources(path: Path, dataset: Any) -> None:
    """HDF5 gives the fill value for samples that lie in a file that it cannot find."""
    sources = dataset.virtual_sources() if dataset.is_virtual else ()
    for name in [source.file_name for source in sources if source.file_name != "."]:
        if not (path.parent / name).is_file():
            raise FileError(f"{path} takes its samples from {name}; put that file beside it.")
    if dataset.external:
        raise FileError(f"{path} keeps its samples in external storage; copy them with h5repack.")


def _variable(path: Path, name: str, dataset: Any) -> list[Variable]:
    attributes = _attributes(dataset)
    dimensions = [axis.label or (axis[0].name if len(axis) else "") for axis in dataset.dims]
    if dataset.is_scale:
        scale = attributes.pop("NAME", b"")
        if isinstance(scale, bytes) and scale.startswith(_BARE_DIMENSION):
            return []
        del attributes["CLASS"]
        dimensions[:1] = [dimensions[0] or name] if dimensions else []
    store = LazyArray(dataset.shape, dataset.dtype, partial(_fetch, path, name), dataset.chunks)
    leaves = tuple(dimension.rpartition("/")[2] for dimension in dimensions)
    return [Variable(name.replace(_RENAMED, ""), store, leaves, attributes)]


def _attributes(item: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key in item.attrs:
        if key not in _INTERNAL:
            found[key] = object()  # Named as left out, if h5py cannot read it.
            with suppress(OSError, TypeError):
                found[key] = "" if isinstance(value := item.attrs[key], h5py.Empty) else value
    return found


def _fetch(path: Path, name: str, key: tuple[slice, ...]) -> Any:
    with h5py.File(path, "r") as file:
        dataset = file[name]
        settings = dataset.id.get_create_plist()
        filters = (settings.get_filter(index)[0] for index in range(settings.get_nfilters()))
        if not all(map(h5py.h5z.filter_avail, filters)):
            require("hdf5plugin", extra="hdf5", purpose=f"The compression of {path.name}")
        return dataset[key]


def _adapt(cube: Variable, container: Container) -> tuple[Variable, dict[str, Any]]:
    """The variable with its axes named, and the fields of Metadata that only its product gives."""
    if cube.leaf in _PRISMA_CUBES and len(cube.shape) == 3:
        stated = container.groups[""]
        known = _prisma_bands(stated, _PRISMA_CUBES[cube.leaf], cube.shape[1])
        known |= _prisma_place(stated, cube.shape[0], cube.shape[2])
        return replace(cube, dimensions=("rows", "bands", "cols")), known
    if cube.name.startswith("HDFEOS/"):
        return _hdf_eos(cube, container)
    return cube, _neon(cube, container)


def _neon(cube: Variable, container: Container) -> dict[str, Any]:
    """NEON keeps an ENVI `map info` and an EPSG code as datasets beside the cube."""
    group = f"{cube.group}Metadata/Coordinate_System/"
    names = (f"{group}Map_Info", f"{group}EPSG Code")
    used = [v for v in container.variables if v.name in names and v.size == 1]
    given = {variable.leaf: as_text(to_plain(variable.values())).strip() for variable in used}
    if "Map_Info" not in given:
        return {}
    container.variables = [variable for variable in container.variables if variable not in used]
    position, code = given["Map_Info"], given.get("EPSG Code", "")
    crs = f"EPSG:{code}" if code.isdecimal() else map_info_crs(position)
    return {"transform": map_info_transform(position), "crs": crs}


def _prisma_bands(stated: Mapping[str, Any], sensor: str, bands: int) -> dict[str, Any]:
    """PRISMA describes its two cubes in the file's own attributes."""
    known: dict[str, Any] = {"nodata": 0}  # Outside the swath, and in bands that are not in use.
    if wavelengths := numbers(stated.get(f"List_Cw_{sensor}"), bands):
        known |= {"wavelengths": wavelengths, "wavelength_units": "nm"}
    if widths := numbers(stated.get(f"List_Fwhm_{sensor}"), bands):
        known["fwhm"] = widths
    flags = numbers(stated.get(f"List_Cw_{sensor}_Flags"), bands)
    if flags or not all(wavelengths or ()):
        known["good_bands"] = [flag != 0 for flag in flags or wavelengths or ()]
    low, high = (number(stated, f"L2Scale{sensor}{end}") for end in ("Min", "Max"))
    if low is not None and high is not None:
        known |= {"scales": [(high - low) / _PRISMA_FULL_SCALE] * bands, "offsets": [low] * bands}
    elif divisor := number(stated, f"ScaleFactor_{sensor}"):
        offset = number(stated, f"Offset_{sensor}") or 0
        known |= {"scales": [1 / divisor] * bands, "offsets": [0 - offset] * bands}
    return known


def _prisma_place(stated: Mapping[str, Any], rows: int, columns: int) -> dict[str, Any]:
    """Level 2D is on a map grid, and gives the centres of its corner pixels."""
    names = ("ULcorner_easting", "ULcorner_northing", "LRcorner_easting", "LRcorner_northing")
    corners = [number(stated, f"Product_{name}") for name in names]
    code = number(stated, "Epsg_Code")
    if not code or None in corners or min(rows, columns) < 2:
        return {}
    left, top, right, bottom = np.array(corners, float).tolist()
    width, height = (right - left) / (columns - 1), (bottom - top) / (rows - 1)
    transform = width, 0, left - width / 2, 0, height, top - height / 2
    return {"crs": f"EPSG:{int(code)}", "transform": transform}


def _hdf_eos(cube: Variable, container: Container) -> tuple[Variable, dict[str, Any]]:
    """HDF-EOS names each field's axes, and places each grid, in a text beside them."""
    texts = [v for v in container.variables if v.leaf.startswith("StructMetadata.") and v.is_text]
    container.variables[:] = [variable for variable in container.variables if variable not in texts]
    structure = "".join(as_text(to_plain(variable.values())) for variable in texts)
    owner = "/".join(cube.name.split("/")[:3])
    name = re.escape(owner.rpartition("/")[2])
    section = rf'(?s)(?:Grid|Swath)Name\s*=\s*"{name}"(.*?)(?:(?:Grid|Swath)Name|$)'
    if not (found := re.search(section, structure)):
        return cube, {}
    axes = dict(re.findall(r'(?s)FieldName\s*=\s*"([^"]*)".*?\bDimList\s*=\s*\(([^)]*)', found[1]))
    grid = {k: v.strip() for k, v in re.findall(r"(\w+)\s*=(.*)", found[1])[::-1]}
    rows, columns = (int(number(grid, key) or 0) for key in ("YDim", "XDim"))

    def named(variable: Variable) -> Variable:
        names = tuple(re.findall(r"\w+", axes.get(variable.leaf, "")))
        if not names and variable.shape[-2:] == (rows, columns):
            names = ("Band", "YDim", "XDim")[-len(variable.shape) :]
        elif not names and variable.shape[:-1] == (rows, columns):
            names = "YDim", "XDim", "Band"
        fits = variable.name.startswith(owner) and len(names) == len(variable.shape)
        return replace(variable, dimensions=names) if fits else variable

    container.variables[:] = map(named, container.variables)
    stated = {normal_name(key): value for key, value in container.groups.get(owner, {}).items()}
    return named(cube), _grid_place(grid, rows, columns, number(stated, "epsg_code", "epsg"))


def _grid_place(grid: Mapping[str, str], rows: int, columns: int, code: Any) -> dict[str, Any]:
    corners = [numbers(grid.get(key), 2) for key in ("UpperLeftPointMtrs", "LowerRightMtrs")]
    if not (corners[0] and corners[1] and rows and columns):
        return {}
    projection = grid.get("Projection", "").rpartition("_")[2]
    terms = [*corners[0], *corners[1]]
    left, top, right, bottom = map(_degrees, terms) if projection == "GEO" else terms
    transform = (right - left) / columns, 0, left, 0, (bottom - top) / rows, top
    system = f"EPSG:{int(code)}" if code else _gctp_system(projection, grid)
    return {"transform": transform, "crs": system}


def _gctp_system(projection: str, grid: Mapping[str, str]) -> str | None:
    """The coordinate system of a grid, from the General Cartographic Transformation Package."""
    zone = int(number(grid, "ZoneCode") or 0)
    if projection == "GEO":
        return "EPSG:4326"
    if projection == "UTM" and 0 < abs(zone) <= 60:
        return f"EPSG:{32600 + zone if zone > 0 else 32700 - zone}"
    given = [*(numbers(grid.get("ProjParams")) or ()), *[0] * 8]
    first, second, longitude, latitude = map(_degrees, given[2:6])
    parameters = {
        "SNSOID": "sinu",
        "LAMAZ": f"laea +lat_0={latitude}",
        "PS": f"stere +lat_0={np.copysign(90, latitude)} +lat_ts={latitude}",
        "TM": f"tmerc +lat_0={latitude} +k={given[2]}",
        "CEA": f"cea +lat_ts={latitude}",
        "ALBERS": f"aea +lat_0={latitude} +lat_1={first} +lat_2={second}",
        "LAMCC": f"lcc +lat_0={latitude} +lat_1={first} +lat_2={second}",
    }.get(projection)
    if parameters is None:
        return None
    # The second term is the minor axis, or the eccentricity squared; 0 makes a sphere.
    minor = f"+b={given[1]}" if given[1] > 1 else f"+es={abs(given[1])}"
    earth = f"+a={given[0]} {minor}" if given[0] > 0 else "+datum=WGS84"
    origin = f"+lon_0={longitude} +x_0={given[6]} +y_0={given[7]}"
    return portable_wkt(f"+proj={parameters} {origin} {earth}")


def _degrees(packed: float) -> float:
    """An angle that is written as DDDMMMSSS.SS."""
    degrees, rest = divmod(abs(packed), 1e6)
    return float(np.copysign(degrees + rest // 1e3 / 60 + rest % 1e3 / 3600, packed))
