"""Where a cube lies, to and from CF coordinates and grid mappings, with pyproj's help."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.axes import names_an_image
from cppca.cube.metadata import Metadata, position
from cppca.cube.metadata.position import GridAxis, Transform, shorten_wkt
from cppca.cube.metadata.text import as_text, first_text, number, numbers
from cppca.errors import require
from cppca.formats.containers.variables import Variable
from cppca.formats.description import PIXEL_TOLERANCE, counts_pixels

MAPPING = "spatial_ref"  # The name of the grid mapping that is written.
_SYSTEM_KEYS = ("crs_wkt", "spatial_ref", "crs", "esri_pe_string", "proj4", "epsg_code", "epsg")
_PLACE_KEYS = (*_SYSTEM_KEYS, "grid_mapping", "_CRS", "GeoTransform", "transform")
_LISTED_MAPPING = re.compile(r"(\S+?):((?:\s*[^\s:]++(?!:))*)")
_UNIT_NAMES = {"rad": "radian", "urad": "microradian", "µrad": "microradian", "deg": "degree"}
_LEAST_RADIUS = 1e4  # THREDDS gives the Earth's radius in km.
_LONGITUDES = ("longitude_of_central_meridian", "longitude_of_projection_origin")
# Coordinates that record how an array was sliced, for positions that y and x cannot express.
_PIXEL_INDICES = ("pixel_row", "pixel_col")
_PIXEL_DECIMALS = 6  # Rounding a fitted slice to these removes the error of a matrix inverse.
_pyproj = partial(require, "pyproj", extra="xarray", purpose="A coordinate system in CF's terms")


def take_position(
    attributes: dict[str, Any], dimensions: Sequence[str], others: list[Variable], lost: list[str]
) -> dict[str, Any]:
    """The position of a cube with these row and column dimensions, as fields of Metadata.

    What is understood leaves its `attributes`, or is marked among the `others`; what is not is
    named in `lost`. A file's `geotransform` is left alone: EMIT's is of a grid the cube is not on.
    """
    by_leaf = {variable.leaf: variable for variable in reversed(others)}

    def along(axis: int, name: str) -> Variable | None:
        vector = by_leaf.get(name)
        fits = vector and vector.is_real and vector.dimensions == (dimensions[axis],)
        return vector if fits else None

    named, names = _named_mapping(attributes, dimensions)
    mappings = (by_leaf.get(name) for name in (named, "spatial_ref", "crs"))
    mapping = next((v for v in mappings if v and (v.size == 1 or v.leaf == named)), None)
    given = {**attributes, **(mapping.attributes if mapping else {})}
    # Coordinates need not be named for their dimensions.
    names = names or [*dimensions, *(v.leaf for v in others if _axis_of(v))]
    y, x = (next(filter(None, (along(axis, name) for name in names)), None) for axis in (0, 1))
    system, transform = _system(given, x), _stated_transform(given)
    gcps, rpcs = _control(given)
    if not system and any(map(given.get, ("grid_mapping_name", *_SYSTEM_KEYS))):
        lost.append("the position, whose coordinate system cannot be worked out")
        return {}
    if not system and named and not mapping:
        lost.append(f"the coordinate system, since there is no grid mapping {named}")
    rows, columns = (along(axis, name) for axis, name in enumerate(_PIXEL_INDICES))
    found = {"transform": transform, "gcps": gcps, "rpcs": rpcs}
    if rows and columns and (transform or gcps or rpcs):
        cuts = [_fit_axis(index.values() + 0.5, 1, 0) for index in (rows, columns)]
        found = position.cut_position(found, cuts[0], cuts[1]) if np.isfinite(cuts).all() else {}
        if found:
            rows.kept_as, columns.kept_as = _PIXEL_INDICES
    elif y and x and _are_map_axes(y, x, bool(system or transform)):
        if not system and _in_degrees(y) and _in_degrees(x):
            system = "EPSG:4326"
        factors = [_to_system(axis, system) for axis in (y, x)]
        if None in factors or "X" in _axis_of(y) or "Y" in _axis_of(x):
            lost.append(f"the position, since {y.leaf} and {x.leaf} do not fit its system")
            return {}
        found["transform"] = _fit_transform(y, x, transform, factors)
        system = system if found["transform"] or mapping or "crs" in given else None
    elif transform and {"xc", "yc"} <= by_leaf.keys():
        found["transform"] = _fit_grid(by_leaf["xc"], by_leaf["yc"], dimensions, transform)
    if system or transform or gcps or rpcs:
        for key in _PLACE_KEYS:
            attributes.pop(key, None)
        if mapping:
            mapping.kept_as = MAPPING
    return found | {"crs": system}


def placing(sizes: Mapping[str, int], metadata: Metadata) -> list[Variable]:
    """The variables that place a cube with these row and column dimensions."""
    coordinates = []
    mapping, axes = _grid_mapping(metadata.crs) if metadata.crs else ({}, {})
    if metadata.transform:
        a, b, c, d, e, f = metadata.transform
        mapping["GeoTransform"] = " ".join(map(str, (c, a, b, f, d, e)))
        for axis, name, step, edge in zip("YX", sizes, (e, a), (f, c), strict=False):
            usual = {"axis": axis, "standard_name": f"projection_{axis.lower()}_coordinate"}
            centres = edge + step * (np.arange(sizes[name]) + 0.5)
            if not is_rotated(metadata):
                coordinates.append(Variable(name, centres, (name,), axes.get(axis, usual)))
    if metadata.gcps:  # Control points and coefficients are spelled as rioxarray does.
        features = [
            {
                "type": "Feature",
                "properties": {"id": str(index), "info": "", "row": row, "col": column},
                "geometry": {"type": "Point", "coordinates": place},
            }
            for index, (row, column, *place) in enumerate(metadata.gcps, 1)
        ]
        mapping["gcps"] = json.dumps({"type": "FeatureCollection", "features": features})
    if metadata.rpcs:
        terms = {key.lower(): numbers(value) or [] for key, value in metadata.rpcs.items()}
        mapping["rpcs"] = json.dumps({k: v[0] if len(v) == 1 else v for k, v in terms.items()})
    if is_rotated(metadata) or metadata.gcps or metadata.rpcs:
        for index, name in zip(_PIXEL_INDICES, sizes, strict=False):
            coordinates.append(Variable(index, np.arange(sizes[name], dtype=np.int32), (name,)))
    return coordinates + [Variable(MAPPING, np.array(0, np.int32), (), mapping)] * bool(mapping)


def upright_axes(shape: tuple[int, ...]) -> dict[str, Variable]:
    """Coordinates for a cube with no place: GDAL turns NetCDF upside down unless y decreases."""
    return {
        "y": Variable("y", -0.5 - np.arange(shape[0]), ("y",), {"axis": "Y"}),
        "x": Variable("x", 0.5 + np.arange(shape[1]), ("x",), {"axis": "X"}),
    }


def is_rotated(metadata: Metadata) -> bool:
    return bool(metadata.transform and (metadata.transform[1] or metadata.transform[3]))


def portable_wkt(crs: Any) -> str:
    """A coordinate system in WKT 1, which every format takes, unless that lacks its projection."""
    system = _pyproj().CRS.from_user_input(crs)
    with suppress(_pyproj().exceptions.CRSError):
        return str(system.to_wkt("WKT1_GDAL", output_axis_rule=True) or system.to_wkt())
    return str(system.to_wkt())


def _named_mapping(attributes: Mapping[str, Any], axes: Sequence[str]) -> tuple[str, list[str]]:
    """A cube's grid mapping. CF lists several with their coordinates: "geo: lat lon utm: x y"."""
    text = re.sub(r"\S*/", "", first_text(attributes.get("grid_mapping")) or "")
    pairs = [(name, own.split()) for name, own in _LISTED_MAPPING.findall(text)]
    return max(pairs, key=lambda pair: len({*pair[1]} & {*axes}), default=(text.strip(), []))


def _grid_mapping(text: str) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The attributes of a coordinate system's grid mapping, and those of its "X" and "Y" axes."""
    try:
        system = _pyproj().CRS(text)
    except _pyproj().exceptions.CRSError as error:
        raise position.unknown_crs(text) from error
    wkt = text if "[" in text else portable_wkt(system)
    axes = {axis["axis"]: axis for axis in system.cs_to_cf() if "standard_name" in axis}
    return system.to_cf() | {"crs_wkt": wkt, "spatial_ref": wkt}, axes


def _system(given: Mapping[str, Any], x: Variable | None) -> str | None:
    """The coordinate system that is spelled out, or else the one that CF's parameters give.

    CF's false origin is in the unit of the coordinates, such as `x`.
    """
    gdal = given["_CRS"].get("wkt") if isinstance(given.get("_CRS"), dict) else None
    stated = first_text(*(as_text(given.get(key) or "") for key in _SYSTEM_KEYS), gdal)
    parameters = {key: value for key, value in given.items() if key not in _SYSTEM_KEYS}
    for key in ("false_easting", "false_northing"):
        if key in given and x and (unit := _unit(x)) and unit[0] == "linear":
            parameters[key] = (number(given, key) or 0) * unit[1]
    for source in filter(None, (stated, "grid_mapping_name" in given and parameters)):
        with suppress(_pyproj().exceptions.CRSError, KeyError, TypeError, ValueError):
            system = _pyproj().CRS(source) if source is stated else _from_cf(source)
            wkt = source if isinstance(source, str) and "[" in source else portable_wkt(system)
            code = shorten_wkt(wkt)
            return code if code != wkt and system.equals(code, ignore_axis_order=True) else wkt
    return None


def _from_cf(parameters: Any) -> Any:
    """pyproj's reading of a grid mapping, with what it would pass over spelled out."""
    given = dict(parameters)
    radius = number(given, "earth_radius", "spherical_earth_radius_meters", "semi_major_axis")
    if radius and not (number(given, "inverse_flattening") or number(given, "semi_minor_axis")):
        radius *= 1000 if radius < _LEAST_RADIUS else 1
        given = {key: value for key, value in given.items() if key != "inverse_flattening"}
        given |= dict.fromkeys(("earth_radius", "semi_major_axis", "semi_minor_axis"), radius)
    if (longitude := number(given, *_LONGITUDES)) is not None:  # Each projection reads only one.
        given = dict.fromkeys(_LONGITUDES, longitude) | given
    # With one parallel, it takes that for the origin's latitude too.
    parallel = numbers(given.get("standard_parallel"), 1)
    if parallel and "conic" in given["grid_mapping_name"]:
        given["standard_parallel"] = parallel * 2
    return _pyproj().CRS.from_cf(given)


def _stated_transform(given: Mapping[str, Any]) -> Transform | None:
    if terms := numbers(given.get("GeoTransform"), 6):
        terms = [terms[index] for index in (1, 2, 0, 4, 5, 3)]
    else:
        terms = numbers(given.get("transform"), 6) or numbers(given.get("transform"), 9)
    return tuple(terms[:6]) if terms and all(map(math.isfinite, terms)) else None


def _control(given: Mapping[str, Any]) -> tuple[list[tuple[float, ...]], dict[str, str]]:
    """Control points and polynomial coefficients, which rioxarray keeps as JSON."""

    def parsed(key: str) -> Any:
        return json.loads(given[key]) if isinstance(given[key], str) else given[key]

    gcps, rpcs = [], {}
    with suppress(KeyError, TypeError, ValueError):
        for point in parsed("gcps")["features"]:
            pixel, place = point["properties"], point["geometry"]["coordinates"]
            gcps.append((pixel["row"], pixel["col"], *(term or 0 for term in place)))
    with suppress(KeyError, AttributeError, ValueError):
        for key, value in parsed("rpcs").items():
            if terms := numbers(value):
                rpcs[key.upper()] = " ".join(map(as_text, terms))
    return gcps, rpcs


def _axis_of(vector: Variable) -> str:
    """The "Y" or "X" of a coordinate that is one by its attributes, or a latitude or longitude."""
    by_name = {"lat": "Y", "latitude": "Y", "lon": "X", "longitude": "X"}
    return vector.axis.strip("ZT") or by_name.get(vector.leaf.lower(), "")


def _in_degrees(axis: Variable) -> bool:
    """Whether it is a true latitude or longitude, and not one about a rotated pole."""
    units, name = (str(axis.attributes.get(key, "")).lower() for key in ("units", "standard_name"))
    is_named = (name or axis.leaf.lower()) in ("lat", "latitude", "lon", "longitude")
    return is_named or bool(re.match(r"degrees?_?[en]", units))


def _unit(axis: Variable) -> tuple[str, float] | None:
    """Whether a coordinate is "linear" or "angular", and its unit in metres or radians."""
    text = str(axis.attributes.get("units", "degree" * _in_degrees(axis))).lower()
    count, name = re.findall(r"^\s*(\d[\d.]*(?:e-?\d+)?)?\s*(.*?)\s*$", text)[0]
    name = re.sub(r"^degree.*", "degree", name).removesuffix("s").replace("_", " ")
    name = _UNIT_NAMES.get(name, name).replace("meter", "metre").replace("feet", "foot")
    for unit in _pyproj().get_units_map().values() if name else ():
        if name in (unit.name.lower(), unit.proj_short_name) and unit.conv_factor:
            return unit.category, float(count or 1) * unit.conv_factor
    return None


def _to_system(axis: Variable, crs: str | None) -> float | None:
    """What turns a coordinate into the unit of its system; None if nothing does."""
    if not crs or not (axis.attributes.get("units") or _in_degrees(axis)):
        return 1
    system, (kind, size) = _pyproj().CRS(crs), _unit(axis) or ("", 0)
    height = system.to_cf().get("perspective_point_height") if kind == "angular" else None
    if height:  # A geostationary scan's angles.
        kind, size = "linear", size * height
    fits = kind == ("angular" if system.is_geographic else "linear") and system.axis_info
    return float(f"{size / system.axis_info[0].unit_conversion_factor:.12g}") if fits else None


def _are_map_axes(y: Variable, x: Variable, placed: bool) -> bool:
    """Whether coordinates are places, and not just the numbers of the pixels."""
    if all(_in_degrees(axis) or "standard_name" in axis.attributes for axis in (y, x)):
        return True
    counts = all(counts_pixels(axis.values()) for axis in (y, x))
    return not counts and bool(placed or y.axis or names_an_image([y.leaf, x.leaf]))


def _fit_transform(
    y: Variable, x: Variable, stated: Transform | None, factors: Sequence[Any]
) -> Transform | None:
    """Coordinates come before a stated transform, which slicing and editing leave stale."""
    a, b, c, d, e, f = stated or (math.nan,) * 6
    terms: list[float] = []
    for axis, step, edge, factor in ((x, a, c, factors[1]), (y, e, f, factors[0])):
        fitted = _fit_axis(axis.unpacked(), step / factor, edge / factor)
        terms += [term * factor for term in fitted]
    tolerance = PIXEL_TOLERANCE * math.hypot(a, b)
    if stated and (b or d) and np.allclose(terms, (a, c, e, f), 0, tolerance):
        return stated  # Some tools label a rotated grid as if it were upright.
    a, c, e, f = terms
    return (a, 0, c, 0, e, f) if math.isfinite(a + c + e + f) else None


def _fit_axis(centres: Array, step: float, edge: float) -> GridAxis:
    """The pixel size and first edge of evenly spaced centres, or NaN if they are uneven.

    The stated `step` and `edge` are not rounded, so they are kept if they fit.
    """
    places = np.arange(len(centres)) + 0.5
    first, last = float(centres[0]), float(centres[-1])
    fitted = (last - first) / (len(centres) - 1) if len(centres) > 1 else step
    rounding = float(np.spacing(np.abs(centres).max())) if centres.dtype.kind == "f" else 0
    for size, start in ((step, edge), (step, first - step / 2), (fitted, first - fitted / 2)):
        error = np.abs(start + size * places - centres).max()
        if size and error <= PIXEL_TOLERANCE * abs(size) + rounding:
            return GridAxis(size, start)
    return GridAxis(math.nan, math.nan)


def _fit_grid(
    x: Variable, y: Variable, dimensions: Sequence[str], stated: Transform
) -> Transform | None:
    """A rotated grid's transform, from the coordinates that rioxarray gives each pixel."""
    if any(sorted(grid.dimensions) != sorted(dimensions) or not grid.is_real for grid in (x, y)):
        return stated
    grids = [grid.viewed([grid.dimensions.index(name) for name in dimensions]) for grid in (x, y)]
    a, b, c, d, e, f = stated
    cuts = []
    for axis, key in enumerate((np.s_[:, :1], np.s_[:1, :])):
        east, north = (grid.store[key].ravel() for grid in grids)
        pixels = np.linalg.pinv([[b, a], [e, d]]) @ [east - c, north - f]
        step, edge = np.round(_fit_axis(pixels[axis], 1, 0), _PIXEL_DECIMALS).tolist()
        cuts.append(GridAxis(step, edge))
    found = position.cut_transform(stated, rows=cuts[0], columns=cuts[1])
    return found if np.isfinite(found).all() else None
