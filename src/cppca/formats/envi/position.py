"""The keys of an ENVI header that place a cube, to and from Metadata."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cppca.cube.metadata import Metadata, crs, map_info
from cppca.cube.metadata.text import format_number, join_list, parse_floats, parse_list, split_list
from cppca.errors import FileError, MissingExtraError

_CRS = "coordinate system string"
# Not a standard key: all six terms, when `map info` cannot hold them exactly.
_EXACT_TRANSFORM = "affine transform"
# GDAL's names for the items of `rpc info`, and how many each has.
_RPC_ITEMS = {
    **{
        f"{name}_{kind}": 1
        for kind in ("OFF", "SCALE")
        for name in ("LINE", "SAMP", "LAT", "LONG", "HEIGHT")
    },
    **{f"{axis}_{part}_COEFF": 20 for axis in ("LINE", "SAMP") for part in ("NUM", "DEN")},
}


def take_position(header: dict[str, str], name: str) -> dict[str, Any]:
    """The position that a header gives. The keys that `put_position` makes again are removed."""
    position = map_info.repair(header.get("map info", ""))
    if position is None:
        raise FileError(
            f'{name} has too many numbers in "map info", perhaps with decimal commas; '
            "write them with decimal points."
        )
    if position:
        header["map info"] = position
    transform = map_info.parse_transform(position)
    exact = parse_floats(split_list(header.pop(_EXACT_TRANSFORM, "")))
    if exact and len(exact) == 6:
        # Other programs copy the key unchanged when they crop, which makes it stale.
        nearest = map_info.parse_transform(map_info.format_map_info(exact, None))
        if nearest and transform and np.allclose(nearest, transform, 1e-12, 0):
            transform = exact
    system = _stated_crs(header)
    if system == _wkt(header):
        header.pop(_CRS, None)
    if transform and not system and not position.lower().lstrip("{ ").startswith("arbitrary"):
        system = _interpreted(header)
    gcps = None if transform else _gcps(header)
    return {"crs": system, "transform": transform, "gcps": gcps, "rpcs": _rpcs(header)}


def put_position(header: dict[str, str], metadata: Metadata) -> list[str]:
    """Set a header's keys, keeping those that still hold. Returns what it cannot hold."""
    left_out = []
    if transform := metadata.transform:
        position = map_info.format_map_info(transform, metadata.crs, header.get("map info", ""))
        header["map info"] = position
        if map_info.parse_transform(position) != transform:
            header[_EXACT_TRANSFORM] = join_list(map(format_number, transform))
    if metadata.gcps and metadata.gcps != _gcps(header):
        points = ((column + 1, row + 1, y, x) for row, column, x, y, _ in metadata.gcps)
        header["geo points"] = join_list(format_number(term) for point in points for term in point)
        if any(point[4] for point in metadata.gcps):
            left_out.append("the heights of the control points")
    if metadata.rpcs and metadata.rpcs != _rpcs(header):
        terms = [parse_list(metadata.rpcs.get(key, ""), n) for key, n in _RPC_ITEMS.items()]
        if all(terms):
            values = (term for item in (*terms, [0, 0, 1]) for term in item or ())
            header["rpc info"] = join_list(map(format_number, values))
        else:
            left_out.append("the rational polynomial coefficients")
    if metadata.crs and metadata.crs != _stated_crs(header):
        header[_CRS] = f"{{{crs.to_wkt(metadata.crs)}}}"
    return left_out


def _wkt(header: Mapping[str, str]) -> str:
    return header.get(_CRS, "").strip("{}").replace("\n", "")


def _stated_crs(header: Mapping[str, str]) -> str | None:
    """The coordinate system, where it takes no library to tell."""
    named = map_info.parse_crs(header.get("map info", ""))
    if "map info" not in header and _gcps(header):
        named = "EPSG:4326"
    return named if not _wkt(header) or crs.shorten(_wkt(header)) == named else _wkt(header)


def _interpreted(header: Mapping[str, str]) -> str | None:
    """What GDAL makes of any other projection. Without it, the keys travel as they are."""
    try:
        from cppca.formats.gdal.rasters import envi_crs
    except MissingExtraError:
        return None
    return envi_crs({key: header[key] for key in ("map info", "projection info") if key in header})


def _gcps(header: Mapping[str, str]) -> tuple[tuple[float, ...], ...] | None:
    values = parse_floats(split_list(header.get("geo points", "")))
    if not values or len(values) % 4:
        return None
    points = np.reshape(values, (-1, 4)).tolist()
    return tuple((row - 1, column - 1, x, y, 0.0) for column, row, y, x in points)


def _rpcs(header: Mapping[str, str]) -> dict[str, str]:
    values = parse_floats(split_list(header.get("rpc info", ""))) or ()
    if len(values) < sum(_RPC_ITEMS.values()):
        return {}
    items = iter(map(format_number, values))
    return {key: " ".join(next(items) for _ in range(n)) for key, n in _RPC_ITEMS.items()}
