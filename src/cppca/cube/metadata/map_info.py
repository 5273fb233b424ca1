"""ENVI's `map info`, to and from an affine transform and a coordinate system.

The fields are: projection, tie pixel x and y (from 1), its easting and northing, pixel width
and height, then what the projection needs. They are read as GDAL reads them; this is here, and not
left to GDAL, so that ENVI files need no extra.
"""

import math
import re
from itertools import takewhile
from typing import TypeAlias

from cppca.cube.metadata.crs import SYSTEMS
from cppca.cube.metadata.text import (
    format_number,
    join_list,
    parse_floats,
    split_list,
    with_decimal_points,
)

Transform: TypeAlias = tuple[float, ...]

_PER_DEGREE = {"minutes": 60, "seconds": 3600}


def shift(transform: Transform, rows: float, columns: float) -> Transform:
    """The transform of a window that starts at this row and column."""
    a, b, c, d, e, f = transform
    return a, b, c + a * columns + b * rows, d, e, f + d * columns + e * rows


def repair(map_info: str) -> str | None:
    """`map info` with any decimal commas as points, or None if they cannot be told apart."""

    def count(text: str) -> int:
        return len(list(takewhile(lambda field: parse_floats([field]), split_list(text)[1:])))

    map_info = re.sub(r"(?i)(rotation\s*=\s*[-+]?\d+),(?=\d)", r"\1.", map_info)
    # A zone follows the six numbers in some projections, and may in others.
    expected = (7,) if re.match(r"(?i)\W*(utm|state plane)", map_info) else (6, 7)
    if count(map_info) <= expected[0] or "." in "".join(split_list(map_info)[1:7]):
        return map_info
    repaired = with_decimal_points(map_info)
    return repaired if count(repaired) in expected else map_info if count(map_info) < 8 else None


def parse_transform(map_info: str) -> Transform | None:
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


def parse_crs(map_info: str) -> str | None:
    """The EPSG code that `map info` names by itself, if it is a common one."""
    fields = split_list(map_info)
    if _named(fields, "units") not in (None, "meters", "degrees"):
        return None
    given = [_plain(field) for field in fields[:1] + fields[7:] if "=" not in field]
    for code in SYSTEMS:
        wanted = [_plain(field) for field in _projection(code) if "=" not in field]
        if given[: len(wanted)] == wanted:
            return code
    return None


def format_map_info(transform: Transform, crs: str | None, original: str = "") -> str:
    """The `map info` nearest to a transform, which cannot express shear.

    What the `original` says is kept wherever it still holds.
    """
    fields = split_list(original)
    if crs in SYSTEMS and parse_crs(original) not in (None, crs):
        fields = []
    elif parse_transform(original) == transform:
        return original
    name, *details = fields[:1] + fields[7:] or _projection(crs)
    details = [field for field in details if _named([field], "rotation") is None]
    per_degree = _PER_DEGREE.get(_named(details, "units") or "", 1)
    a, b, easting, d, e, northing = (term * per_degree for term in transform)
    width, height = a, -e
    if b or d:
        angle = math.atan2(b, a)
        width, height = math.hypot(a, b), d * math.sin(angle) - e * math.cos(angle)
        details.append(f"rotation={format_number(math.degrees(angle))}")
    numbers = map(format_number, (1, 1, easting, northing, width, height))
    return join_list([name, *numbers, *details])


def _projection(crs: str | None) -> list[str]:
    if crs not in SYSTEMS:
        return ["Arbitrary"]
    datum, zone = SYSTEMS[crs]
    if not zone:
        return ["Geographic Lat/Lon", datum, "units=Degrees"]
    hemisphere = "North" if zone > 0 else "South"
    return ["UTM", str(abs(zone)), hemisphere, datum, "units=Meters"]


def _named(fields: list[str], name: str) -> str | None:
    """The value of a field like "units=Meters", in lower case."""
    pairs = (field.lower().partition("=") for field in fields)
    return next((value.strip() for key, _, value in pairs if key.strip() == name), None)


def _plain(field: str) -> str:
    return "".join(filter(str.isalnum, field.lower())).lstrip("0")
