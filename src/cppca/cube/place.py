"""Where a cube lies on the map, and which of its pixels lie in a box."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.checks import real_array
from cppca.cube.companions import Companion
from cppca.cube.metadata import Metadata
from cppca.cube.metadata.position import rasterio_crs
from cppca.errors import InputError, require

# A box that reaches less than this share into a pixel does so by rounding.
_SLACK = 1e-6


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


def window_in(cube: Any, bbox: Any) -> tuple[slice, slice]:
    """The rows and columns that a box touches. It is given as `bounds_of` is, or in degrees."""
    box = real_array("bbox", bbox).astype(float)
    if box.shape != (4,) or not (np.isfinite(box).all() and (box[:2] <= box[2:]).all()):
        raise InputError(f"bbox is {bbox!r}; give west, south, east and north, in that order.")
    if (bounds := bounds_of(cube.shape, cube.metadata, cube.companions)) is None:
        raise InputError("The cube has no transform or latitudes; choose rows and columns instead.")
    metadata, size = cube.metadata, np.array(cube.shape[1::-1])
    apart = (box[:2] > bounds[2:]).any() or (box[2:] < bounds[:2]).any()
    if apart and metadata.transform and metadata.crs and (np.abs(box) <= [180, 90] * 2).all():
        warp = require("rasterio.warp", extra="geotiff", purpose="A bbox in degrees")
        box = np.array(warp.transform_bounds("EPSG:4326", rasterio_crs(metadata.crs), *box))
    if metadata.transform:
        matrix, points = np.reshape(metadata.transform, (2, 3)), box[[[0, 0, 2, 2], [1, 3, 1, 3]]]
        places = np.linalg.pinv(matrix[:, :2]) @ (np.clip(points, -1e30, 1e30) - matrix[:, 2:])
        starts = np.floor(places.min(axis=1) + _SLACK)
        stops = np.maximum(np.ceil(places.max(axis=1) - _SLACK), starts + 1)
    else:
        degrees = np.dstack([*geolocation(cube.companions)])  # type: ignore[misc]
        places = np.argwhere(((box[:2] <= degrees) & (degrees <= box[2:])).all(axis=2))[:, ::-1]
        starts, stops = places.min(axis=0, initial=size.max()), places.max(axis=0, initial=-1) + 1
    (left, top), (right, bottom) = np.clip([starts, stops], 0, size).astype(int).tolist()
    if left >= right or top >= bottom:
        spelled = ", ".join(f"{edge:.10g}" for edge in bounds)
        raise InputError(f"bbox holds no pixel of the cube; give a box that meets {spelled}.")
    return slice(top, bottom), slice(left, right)
