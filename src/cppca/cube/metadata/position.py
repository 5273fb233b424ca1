"""Coordinate systems and transforms: as ENVI's `map info`, and for a window of a cube.

The fields of `map info` are: projection, tie pixel x and y (from 1), its easting and northing,
pixel width and height, then what the projection needs. They are read as GDAL reads them, but not
by GDAL, so that ENVI files need no extra.
"""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cppca.arrays import Array
from cppca.cube.metadata.text import as_text, parse_floats, split_list, with_decimal_points
from cppca.errors import InputError, require

Transform: TypeAlias = tuple[float, ...]

_PER_DEGREE = {"minutes": 60, "seconds": 3600}
_WGS84, _NAD83, _NAD27 = "WGS-84", "North America 1983", "North America 1927"
# The systems that `map info` names by itself, with its fields for each. The numbers are EPSG's.
_NAMED_SYSTEMS = {
    f"EPSG:{code}": ["Geographic Lat/Lon", datum, "units=Degrees"]
    for code, datum in ((4326, _WGS84), (4269, _NAD83), (4267, _NAD27))
} | {
    f"EPSG:{base + zone}": ["UTM", str(zone), hemisphere, datum, "units=Meters"]
    for base, n_zones, hemisphere, datum in (
        (32600, 60, "North", _WGS84),
        (32700, 60, "South", _WGS84),
        (26900, 23, "North", _NAD83),
        (26700, 22, "North", _NAD27),
    )
    for zone in range(1, n_zones + 1)
}
#: The ENVI keys that `crs`, `transform` and `gcps` stand for; and all that place a cube.
MAP_KEYS = ("map info", "projection info", "coordinate system string", "geo points")
SPATIAL_KEYS = (*MAP_KEYS, "pixel size", "rpc info", "x start", "y start")
# Lists that may have as many items as the cube has bands, by coincidence: ENVI's, then CF's.
_NOT_PER_BAND = (*SPATIAL_KEYS, "description", "spectra names", "z plot range", "z plot titles")
_NOT_PER_BAND_CF = ("geotransform", "valid_range", "missing_value", "flag_values")


def to_wkt1(crs: str) -> str:
    """A coordinate system in WKT version 1, the only kind that an ENVI header may hold."""
    is_wkt1 = re.match(r"\s*(PROJCS|GEOGCS|GEOCCS|LOCAL_CS|COMPD_CS)\s*\[", crs, re.I)
    return crs if is_wkt1 else str(rasterio_crs(crs).to_wkt())


def rasterio_crs(crs: str) -> Any:
    rasterio = require("rasterio", extra="geotiff", purpose=f"Spelling out {crs:.40}")
    code = re.fullmatch(r"EPSG:(\d+)", crs.strip(), re.I)
    # GDAL's general parser would also open a file or an address, and the text is not trusted.
    from_text = rasterio.CRS.from_proj4 if crs.startswith("+") else rasterio.CRS.from_wkt
    try:
        with rasterio.Env():
            return rasterio.CRS.from_epsg(int(code[1])) if code else from_text(crs)
    except (ValueError, OverflowError) as error:
        raise unknown_crs(crs) from error


def unknown_crs(crs: str) -> InputError:
    return InputError(f'{crs!r:.60} is not a known coordinate system; give WKT or "EPSG:n".')


def crs_code(crs: str) -> str | None:
    """The EPSG code that a coordinate system's WKT ends with."""
    code = re.search(r'"EPSG",\s*"?(\d+)"?\s*\]\s*\]\s*$', crs)
    return code and f"EPSG:{code[1]}"


def crs_name(crs: str) -> str:
    """A coordinate system in a few words."""
    return crs_code(crs) or (crs.split('"')[1] if '"' in crs else crs)


def shorten_wkt(wkt: str) -> str:
    """The code that WKT ends with, if `map info` can name that system; or else the text."""
    return code if (code := crs_code(wkt)) in _NAMED_SYSTEMS else wkt


def repair_map_info(map_info: str) -> str | None:
    """`map info` with any decimal commas as points, or None if they cannot be told apart."""

    def count(text: str) -> int:
        return len(list(takewhile(lambda field: parse_floats([field]), split_list(text)[1:])))

    map_info = re.sub(r"(?i)(rotation\s*=\s*[-+]?\d+),(?=\d)", r"\1.", map_info)
    # A zone follows the six numbers in some projections, and may in others.
    expected = (7,) if re.match(r"(?i)\W*(utm|state plane)", map_info) else (6, 7)
    if count(map_info) <= expected[0] or "." in "".join(split_list(map_info)[1:7]):
        return map_info
    if count(repaired := with_decimal_points(map_info)) in expected:
        return repaired
    return map_info if count(map_info) in expected else None


def map_info_transform(map_info: str) -> Transform | None:
    fields = split_list(map_info)
    numbers = parse_floats([*fields[1:7], _named(fields, "rotation") or "0"])
    if numbers is None or len(numbers) < 7:
        return None
    column, row, easting, northing, width, height, rotation = numbers
    if abs(rotation) == 180:  # GDAL's spelling of south-up.
        rotation, height = 0, -height
    cos, sin = math.cos(math.radians(rotation)), math.sin(math.radians(rotation))
    easting, northing = easting - (column - 1) * width, northing + (row - 1) * numbers[5]
    terms = cos * width, sin * width, easting, sin * height, -cos * height, northing
    return tuple(term / _PER_DEGREE.get(_named(fields, "units") or "", 1) for term in terms)


def map_info_crs(map_info: str) -> str | None:
    """The EPSG code that `map info` names by itself, if it is a common one."""
    fields = split_list(map_info)
    if _named(fields, "units") not in (None, "meters", "degrees"):
        return None
    given = [_normalised(field) for field in fields[:1] + fields[7:] if "=" not in field]
    for code, projection in _NAMED_SYSTEMS.items():
        wanted = [_normalised(field) for field in projection if "=" not in field]
        if given[: len(wanted)] == wanted:
            return code
    return None


def format_map_info(transform: Transform, crs: str | None, original: str = "") -> str:
    """The `map info` nearest to a transform, which cannot express shear.

    What the `original` says is kept wherever it still holds.
    """
    fields = split_list(original)
    if crs in _NAMED_SYSTEMS and map_info_crs(original) not in (None, crs):
        fields = []
    elif map_info_transform(original) == transform:
        return original
    name, *details = fields[:1] + fields[7:] or _NAMED_SYSTEMS.get(crs or "", ["Arbitrary"])
    details = [field for field in details if _named([field], "rotation") is None]
    per_degree = _PER_DEGREE.get(_named(details, "units") or "", 1)
    a, b, easting, d, e, northing = (term * per_degree for term in transform)
    width, height = a, -e
    if b or d:
        angle = math.atan2(b, a)
        width, height = math.hypot(a, b), d * math.sin(angle) - e * math.cos(angle)
        details.append(f"rotation={as_text(math.degrees(angle))}")
    return as_text([name, 1, 1, easting, northing, width, height, *details])


def _named(fields: list[str], name: str) -> str | None:
    """The value of a field like "units=Meters", in lower case."""
    pairs = (field.lower().partition("=") for field in fields)
    return next((value.strip() for key, _, value in pairs if key.strip() == name), None)


def _normalised(field: str) -> str:
    return "".join(filter(str.isalnum, field.lower())).lstrip("0")


def corners(transform: Transform | None, shape: tuple[int, ...]) -> Array | None:
    """(2, 4): the x and the y of a cube's outer corners, if it has a transform."""
    grid = np.array([[0, 1, 0, 1], [0, 0, 1, 1], [1, 1, 1, 1]]) * [[shape[1]], [shape[0]], [1]]
    return np.reshape(transform, (2, 3)) @ grid if transform else None


class GridAxis(NamedTuple):
    """Evenly spaced pixels: the size of each, and the outer edge of the first."""

    step: float
    edge: float


def cut_transform(transform: Transform, rows: GridAxis, columns: GridAxis) -> Transform:
    """The transform of a new grid, whose axes are given in the pixels of the old one."""
    a, b, c, d, e, f = transform
    c, f = c + a * columns.edge + b * rows.edge, f + d * columns.edge + e * rows.edge
    return a * columns.step, b * rows.step, c, d * columns.step, e * rows.step, f


def cut_position(fields: Mapping[str, Any], rows: GridAxis, columns: GridAxis) -> dict[str, Any]:
    """The `transform`, `gcps` and `rpcs` among some fields of Metadata, for such a grid."""
    transform = fields.get("transform") and cut_transform(fields["transform"], rows, columns)
    points = [
        ((row - rows.edge) / rows.step, (column - columns.edge) / columns.step, *place)
        for row, column, *place in fields.get("gcps", ())
    ]
    terms = dict(fields.get("rpcs", {}))
    for name, axis in (("LINE", rows), ("SAMP", columns)):
        first = axis.edge + (axis.step - 1) / 2  # The coefficients count from pixel centres.
        for key, start in ((f"{name}_OFF", first), (f"{name}_SCALE", 0)):
            if value := parse_floats(terms.get(key, "").split()[:1]):
                terms[key] = as_text((value[0] - start) / axis.step)
    return {"transform": transform, "gcps": points, "rpcs": terms}


def select_bands(keys: Mapping[str, Any], bands: Sequence[int], n_bands: int) -> dict[str, Any]:
    """Header keys or attributes, with each per-band list cut to these bands."""
    selected: dict[str, Any] = {}
    for key, value in keys.items():
        spelled = isinstance(value, str) and value.startswith("{")
        items = split_list(value) if spelled else value if isinstance(value, list) else []
        if key == "default bands":
            renumbered = {band + 1.0: index + 1 for index, band in enumerate(bands)}
            shown = parse_floats(map(str, items))
            if shown and all(band in renumbered for band in shown):
                selected[key] = as_text([renumbered[band] for band in shown])
        elif items and len(items) == n_bands and key not in _NOT_PER_BAND + _NOT_PER_BAND_CF:
            kept = [items[band] for band in bands]
            selected[key] = as_text(kept) if spelled else kept
        else:
            selected[key] = value
    return selected


def cut_envi_keys(envi: Mapping[str, str], rows: slice, columns: slice) -> dict[str, str]:
    """An ENVI header's keys for a window: its position, and a library's names of spectra."""
    moved, top, left = dict(envi), rows.start or 0, columns.start or 0
    if (names := split_list(envi.get("spectra names", ""))) != names[rows]:
        moved["spectra names"] = as_text(names[rows])
    if not (top or left):
        return moved
    if transform := map_info_transform(envi.get("map info", "")):
        transform = cut_transform(transform, GridAxis(1, top), GridAxis(1, left))
        moved["map info"] = format_map_info(transform, None, envi["map info"])
    # What to add to the first items of each key: tie points are (x, y, latitude, longitude).
    for key, steps in (
        ("x start", [left]),
        ("y start", [top]),
        ("rpc info", [-top, -left]),
        ("geo points", [-left, -top, 0, 0] * envi.get("geo points", "").count(",")),
    ):
        if values := parse_floats(split_list(envi.get(key, ""))):
            added = [value + step for value, step in zip(values, steps, strict=False)]
            moved[key] = as_text([*added, *values[len(added) :]] if values[1:] else added[0])
    return moved
