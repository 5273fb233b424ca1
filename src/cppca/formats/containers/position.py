"""Where a cube lies, from CF coordinates and grid mappings. pyproj reads the coordinate system."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.axes import names_an_image
from cppca.cube.metadata import crs
from cppca.cube.metadata.attributes import as_text, number, numbers, text
from cppca.cube.metadata.map_info import Transform
from cppca.cube.metadata.window import Cut, cut_position
from cppca.formats.containers.labels import PIXEL_INDICES, load_pyproj, spell
from cppca.formats.containers.variables import Variable

_SYSTEM_KEYS = ("crs_wkt", "spatial_ref", "crs", "esri_pe_string", "proj4", "epsg_code", "epsg")
_PLACE_KEYS = (*_SYSTEM_KEYS, "grid_mapping", "_CRS", "GeoTransform", "transform")
_KILOMETRES = ("km", "kilometer", "kilometers", "kilometre", "kilometres")
_TOLERANCE = 1e-3  # Of a pixel: coordinates are often rounded.


def take_place(
    attributes: dict[str, Any], dimensions: Sequence[str], others: list[Variable]
) -> dict[str, Any]:
    """The position of a cube with these row and column dimensions, as fields of Metadata.

    What is understood is removed from its `attributes` and from `others`. A file's global
    `geotransform` is left alone: EMIT's describes a grid that the cube is not on.
    """
    by_leaf = {variable.leaf: variable for variable in reversed(others)}
    named = (text(attributes.get("grid_mapping")) or "").split(":")[0].rpartition("/")[2]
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
    rows, columns = (along(axis, name) for axis, name in enumerate(PIXEL_INDICES))
    found = {"transform": transform, "gcps": gcps, "rpcs": rpcs}
    if rows and columns and (transform or gcps or rpcs):
        cuts = [_fit_axis(index.values() + 0.5, 1, 0) for index in (rows, columns)]
        steps = [Cut(edge + (step - 1) / 2, step) for step, edge in cuts]
        found = cut_position(transform, gcps, rpcs, *steps) if np.isfinite(cuts).all() else {}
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


def _system(given: Mapping[str, Any]) -> str | None:
    gdal = given["_CRS"].get("wkt") if isinstance(given.get("_CRS"), dict) else None
    stated = text(*(as_text(given.get(key) or "") for key in _SYSTEM_KEYS), gdal)
    if not stated and "grid_mapping_name" not in given:
        return None
    pyproj = load_pyproj()
    for source in (stated, None):
        with suppress(pyproj.exceptions.CRSError, KeyError, TypeError, ValueError):
            parameters = {key: value for key, value in given.items() if key not in _SYSTEM_KEYS}
            if not source and "grid_mapping_name" not in given:
                break
            system = pyproj.CRS(source) if source else pyproj.CRS.from_cf(parameters)
            wkt = source if source and "[" in source else spell(system)
            code = crs.shorten(wkt)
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


def counts_pixels(values: Array) -> bool:
    """Whether a vector only numbers its items, up or down, from 0, 0.5 or 1."""
    first = abs(float(values[0]))
    return first in (0, 0.5, 1) and np.array_equal(np.abs(values), first + np.arange(len(values)))


def _fit_transform(
    y: Variable, x: Variable, stated: Transform | None, given: Mapping[str, Any]
) -> Transform | None:
    """Coordinates come before a stated transform, which slicing and editing leave stale."""
    a, b, c, d, e, f = stated or (math.nan,) * 6
    terms: list[float] = []
    for axis, step, edge in ((x, a, c), (y, e, f)):
        units, centres = str(axis.attributes.get("units")).lower(), axis.physical()
        if units in _KILOMETRES and "km" not in str(given.get("crs_wkt")):
            centres = centres * 1000
        elif units.startswith("rad"):  # A geostationary scan's angles.
            centres = centres * (number(given, "perspective_point_height") or 1)
        terms += _fit_axis(centres, step, edge)
    if stated and (b or d) and np.allclose(terms, (a, c, e, f), 0, _TOLERANCE * math.hypot(a, b)):
        return stated  # Some tools label a rotated grid as if it were upright.
    a, c, e, f = terms
    return (a, 0, c, 0, e, f) if math.isfinite(a + c + e + f) else None


def _fit_axis(centres: Array, step: float, edge: float) -> tuple[float, float]:
    """The pixel size and first edge of evenly spaced centres, or NaN if they are uneven.

    The stated pair is exact, so it is kept if it fits.
    """
    places = np.arange(len(centres)) + 0.5
    first, last = float(centres[0]), float(centres[-1])
    measured = (last - first) / (len(centres) - 1) if len(centres) > 1 else step
    rounding = float(np.spacing(np.abs(centres).max())) if centres.dtype.kind == "f" else 0
    for size, start in ((step, edge), (step, first - step / 2), (measured, first - measured / 2)):
        error = np.abs(start + size * places - centres).max()
        if size and error <= _TOLERANCE * abs(size) + rounding:
            return size, start
    return math.nan, math.nan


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
        step, edge = np.round(_fit_axis(pixels[axis], 1, 0), 6).tolist()
        cuts.append(Cut(edge + (step - 1) / 2, step))
    found: Transform = cut_position(stated, None, {}, *cuts)["transform"]
    return found if np.isfinite(found).all() else None
