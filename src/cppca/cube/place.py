"""Where a cube lies on the map."""

import re
from collections.abc import Mapping

import numpy as np

from cppca.arrays import Array
from cppca.cube.companions import Companion
from cppca.cube.metadata import Metadata


def corners(metadata: Metadata, shape: tuple[int, ...]) -> Array | None:
    """(2, 4): the x and the y of a cube's outer corners, if it has a transform."""
    grid = np.array([[0, 1, 0, 1], [0, 0, 1, 1], [1, 1, 1, 1]]) * [[shape[1]], [shape[0]], [1]]
    return np.reshape(metadata.transform, (2, 3)) @ grid if metadata.transform else None


def crs_code(crs: str) -> str | None:
    """The EPSG code that a coordinate system's WKT ends with."""
    code = re.search(r'"EPSG",\s*"?(\d+)"?\s*\]\s*\]\s*$', crs)
    return code and f"EPSG:{code[1]}"


def crs_name(crs: str) -> str:
    """A coordinate system in a few words."""
    return crs_code(crs) or (crs.split('"')[1] if '"' in crs else crs)


def geolocation(companions: Mapping[str, Companion]) -> Array | None:
    """(2, rows, cols): each pixel's longitude and latitude, NaN if unknown; or None."""
    maps = {name.lower(): c for name, c in companions.items() if c.dims == ("rows", "cols")}
    planes = []
    for pattern in (r"(.*/)?lon(gitude)?", r"(.*/)?lat(itude)?"):
        planes += [maps[name].values for name in maps if re.fullmatch(pattern, name)][:1]
    if len(planes) < 2:
        return None
    degrees = np.array([plane[:] for plane in planes], float)
    return np.where((np.abs(degrees) <= 360).all(axis=0), degrees, np.nan)


def bounds_of(
    shape: tuple[int, ...], metadata: Metadata, companions: Mapping[str, Companion]
) -> list[float] | None:
    """West, south, east and north: in the cube's coordinate system, or in degrees for a swath."""
    points = corners(metadata, shape)
    points = geolocation(companions) if points is None else points
    if points is None or np.isnan(points).all():
        return None
    points = points.reshape(2, -1)
    return [*np.nanmin(points, axis=1).tolist(), *np.nanmax(points, axis=1).tolist()]
