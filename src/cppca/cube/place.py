"""Where a cube lies on the map, and which of its pixels lie in a box."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cppca.checks import real_array
from cppca.cube.companions import Companion, geolocation
from cppca.cube.cube import Cube
from cppca.cube.metadata import Metadata
from cppca.cube.metadata.position import corners, rasterio_crs
from cppca.errors import InputError, require

# A box that reaches less than this share into a pixel does so by rounding.
_SLACK = 1e-6


def bounds_of(
    shape: tuple[int, ...], metadata: Metadata, companions: Mapping[str, Companion]
) -> list[float] | None:
    """West, south, east and north: in the cube's coordinate system, or in degrees for a swath."""
    points = corners(metadata.transform, shape) if metadata.transform else geolocation(companions)
    if points is None or np.isnan(points := points.reshape(2, -1)).all():
        return None
    return [*np.nanmin(points, axis=1).tolist(), *np.nanmax(points, axis=1).tolist()]


def window_in(cube: Cube, bbox: Any) -> tuple[slice, slice]:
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
        degrees = np.asarray(geolocation(cube.companions)).T
        places = np.argwhere(((box[:2] <= degrees) & (degrees <= box[2:])).all(axis=2))
        starts, stops = places.min(axis=0, initial=size.max()), places.max(axis=0, initial=-1) + 1
    (left, top), (right, bottom) = np.clip([starts, stops], 0, size).astype(int).tolist()
    if left >= right or top >= bottom:
        spelled = ", ".join(f"{edge:.10g}" for edge in bounds)
        raise InputError(f"bbox holds no pixel of the cube; give a box that meets {spelled}.")
    return slice(top, bottom), slice(left, right)
