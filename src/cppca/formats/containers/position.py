"""Where a cube lies, to and from CF coordinates and grid mappings, with pyproj's help."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.axes import names_an_image
from cppca.cube.metadata import Metadata
from cppca.cube.metadata.position import Transform, shorten_wkt, unknown_crs
from cppca.cube.metadata.text import as_text, first_text, number, numbers
from cppca.cube.metadata.window import GridAxis, cut_position, cut_transform
from cppca.errors import require
from cppca.formats.containers.variables import Coordinates, Variable
from cppca.formats.description import PIXEL_TOLERANCE, counts_pixels

_SYSTEM_KEYS = ("crs_wkt", "spatial_ref", "crs", "esri_pe_string", "proj4", "epsg_code", "epsg")
_PLACE_KEYS = (*_SYSTEM_KEYS, "grid_mapping", "_CRS", "GeoTransform", "transform")
_KILOMETRES = ("km", "kilometer", "kilometers", "kilometre", "kilometres")
# Coordinates that record how an array was sliced, for positions that y and x cannot express.
_PIXEL_INDICES = ("pixel_row", "pixel_col")
_PIXEL_DECIMALS = 6  # Rounding a fitted slice to these removes the error of a matrix inverse.
_pyproj = partial(require, "pyproj", extra="xarray", purpose="A coordinate system in CF's terms")


def take_position(
    attributes: dict[str, Any], dimensions: Sequence[str], others: list[Variable]
) -> dict[str, Any]:
    """The position of a cube with these row and column dimensions, as fields of Metadata.

    What is understood is removed from its `attributes` and from `others`. A file's global
    `geotransform` is left alone: EMIT's describes a grid that the cube is not on.
    """
    by_leaf = {variable.leaf: variable for variable in reversed(others)}
    named = (first_text(attributes.get("grid_mapping")) or "").split(":")[0].rpartition("/")[2]
    mappings = (by_leaf.get(name) for name in (named.strip(), "spatial_ref", "crs"))
    mapping = next((variable for variable in mappings if variable and variable.size == 1), None)
    given = {**attributes, **(mapping.attributes if mapping else {})}
    system, transform = _system(given), _stated_transform(given)
    gcps, rpcs = _control(given)

    def along(axis: int, name: str) -> Variable | None:
        vector = by_leaf.get(name)
        fits = vector and vector.is_real and vector.dimensions == (dimensions[axis],)
        return vector if fits else None

    y, x = (along(axis, name) for axis, name in enumerate(dimensions))
    if not (y and x):  # Coordinates need not be named for their dimensions.
        y, x = along(0, "lat") or along(0, "latitude"), along(1, "lon") or along(1, "longitude")
    rows, columns = (along(axis, name) for axis, name in enumerate(_PIXEL_INDICES))
    found = {"transform": transform, "gcps": gcps, "rpcs": rpcs}
    if rows and columns and (transform or gcps or rpcs):
        cuts = [_fit_axis(index.values() + 0.5, 1, 0) for index in (rows, columns)]
        found = cut_position(found, cuts[0], cuts[1]) if np.isfinite(cuts).all() else {}
        if found:
            others[:] = [variable for variable in others if variable not in (rows, columns)]
    elif y and x and _are_map_axes(y, x, bool(system or transform)):
        found["transform"] = _fit_transform(y, x, transform, given)
        if found["transform"] and not system and _in_degrees(y) and _in_degrees(x):
            system = "EPSG:4326"
    elif transform and {"xc", "yc"} <= by_leaf.keys():
        found["transform"] = _fit_grid(by_leaf["xc"], by_leaf["yc"], dimensions, transform)
    if system or transform or gcps or rpcs:
        for key in _PLACE_KEYS:
            attributes.pop(key, None)
        others[:] = [variable for variable in others if variable is not mapping]
    return found | {"crs": system}


def position_coordinates(shape: tuple[int, ...], metadata: Metadata) -> Coordinates:
    """The variables that place a cube: y, x and the grid mapping "spatial_ref"."""
    coordinates: Coordinates = {}
    mapping, axes = _grid_mapping(metadata.crs) if metadata.crs else ({}, {})
    if metadata.transform:
        a, b, c, d, e, f = metadata.transform
        mapping["GeoTransform"] = " ".join(map(str, (c, a, b, f, d, e)))
        for name, size, step, edge in (("y", shape[0], e, f), ("x", shape[1], a, c)):
            usual = {"axis": name.upper(), "standard_name": f"projection_{name}_coordinate"}
            centres = edge + step * (np.arange(size) + 0.5)
            if not is_rotated(metadata):
                coordinates[name] = (name,), centres, axes.get(name.upper(), usual)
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
        for name, dimension, size in zip(_PIXEL_INDICES, "yx", shape, strict=False):
            coordinates[name] = (dimension,), np.arange(size, dtype=np.int32), {}
    return coordinates | ({"spatial_ref": ((), np.array(0, np.int32), mapping)} if mapping else {})


def upright_axes(shape: tuple[int, ...]) -> Coordinates:
    """Coordinates for a cube with no place: GDAL turns NetCDF upside down unless y decreases."""
    return {
        "y": (("y",), -0.5 - np.arange(shape[0]), {"axis": "Y"}),
        "x": (("x",), 0.5 + np.arange(shape[1]), {"axis": "X"}),
    }


def is_rotated(metadata: Metadata) -> bool:
    return bool(metadata.transform and (metadata.transform[1] or metadata.transform[3]))


def portable_wkt(crs: Any) -> str:
    """A coordinate system in WKT 1, which every format takes, unless that lacks its projection."""
    system = _pyproj().CRS.from_user_input(crs)
    with suppress(_pyproj().exceptions.CRSError):
        return str(system.to_wkt("WKT1_GDAL", output_axis_rule=True) or system.to_wkt())
    return str(system.to_wkt())


def _grid_mapping(text: str) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The attributes of a coordinate system's grid mapping, and those of its "X" and "Y" axes."""
    try:
        system = _pyproj().CRS(text)
    except _pyproj().exceptions.CRSError as error:
        raise unknown_crs(text) from error
    wkt = text if "[" in text else portable_wkt(system)
    axes = {axis["axis"]: axis for axis in system.cs_to_cf() if "standard_name" in axis}
    return system.to_cf() | {"crs_wkt": wkt, "spatial_ref": wkt}, axes


def _system(given: Mapping[str, Any]) -> str | None:
    """The coordinate system that is spelled out, or else the one that CF's parameters give."""
    gdal = given["_CRS"].get("wkt") if isinstance(given.get("_CRS"), dict) else None
    stated = first_text(*(as_text(given.get(key) or "") for key in _SYSTEM_KEYS), gdal)
    parameters = {key: value for key, value in given.items() if key not in _SYSTEM_KEYS}
    for source in filter(None, (stated, "grid_mapping_name" in given and parameters)):
        with suppress(_pyproj().exceptions.CRSError, KeyError, TypeError, ValueError):
            system = _pyproj().CRS(source) if source is stated else _pyproj().CRS.from_cf(source)
            wkt = source if isinstance(source, str) and "[" in source else portable_wkt(system)
            code = shorten_wkt(wkt)
            return code if code != wkt and system.equals(code, ignore_axis_order=True) else wkt
    return None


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


def _in_degrees(axis: Variable) -> bool:
    units, name = (str(axis.attributes.get(key, "")).lower() for key in ("units", "standard_name"))
    names = ("lat", "latitude", "lon", "longitude")
    return bool({name, axis.leaf.lower()} & {*names}) or units.startswith(("degrees_", "degree_"))


def _are_map_axes(y: Variable, x: Variable, placed: bool) -> bool:
    """Whether coordinates are places, and not just the numbers of the pixels."""
    if all(_in_degrees(axis) or "standard_name" in axis.attributes for axis in (y, x)):
        return True
    counts = all(counts_pixels(axis.values()) for axis in (y, x))
    return not counts and (placed or names_an_image([y.leaf, x.leaf]))


def _fit_transform(
    y: Variable, x: Variable, stated: Transform | None, given: Mapping[str, Any]
) -> Transform | None:
    """Coordinates come before a stated transform, which slicing and editing leave stale."""
    a, b, c, d, e, f = stated or (math.nan,) * 6
    terms: list[float] = []
    for axis, step, edge in ((x, a, c), (y, e, f)):
        units, centres = str(axis.attributes.get("units")).lower(), axis.unpacked()
        if units in _KILOMETRES and "km" not in str(given.get("crs_wkt")):
            centres = centres * 1000
        elif units.startswith("rad"):  # A geostationary scan's angles.
            centres = centres * (number(given, "perspective_point_height") or 1)
        terms += _fit_axis(centres, step, edge)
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
    found = cut_transform(stated, rows=cuts[0], columns=cuts[1])
    return found if np.isfinite(found).all() else None
