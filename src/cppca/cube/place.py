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


def crs_name(crs: str) -> str:
    """A coordinate system's code, or else the name that its WKT begins with."""
    code = re.search(r'"EPSG",\s*"?(\d+)"?\s*\]\s*\]\s*$', crs)
    name = re.match(r'\s*\w+\s*\[\s*"([^"]+)"', crs)
    return f"EPSG:{code[1]}" if code else name[1] if name else crs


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
