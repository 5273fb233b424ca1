"""Arrays that travel with a cube: masks, latitude and longitude, lookup tables."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cppca.arrays import Array

#: A companion with this attribute, "mask" or "alpha", marks invalid samples with its zeros.
#: As a band attribute, "alpha" marks a band that is such a mask and no part of the spectrum.
VALIDITY = "validity"


@dataclass(frozen=True, eq=False)
class Companion:
    """An array that belongs with a cube, and is carried exactly.

    Args:
        values: Has `shape` (1 to 3 axes) and a real `dtype`; `values[a:b]` reads part of the first.
        dims: A name for each axis: "rows", "cols" and "bands" for the cube's, in that order.
        attributes: JSON values that describe it, such as its units.

    Examples:
        >>> import numpy as np
        >>> latitude = Companion(np.zeros((4, 3)), ("rows", "cols"), {"units": "degrees_north"})
        >>> latitude.values[1:3].shape
        (2, 3)
    """

    values: Any
    dims: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)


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
