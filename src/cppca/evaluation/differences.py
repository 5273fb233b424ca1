"""What two cubes say differently of their position, wavelengths, scale and no-data."""

from contextlib import suppress
from typing import Any

import numpy as np

from cppca.cube.cube import Cube
from cppca.cube.metadata.position import rasterio_crs
from cppca.cube.metadata.text import parse_floats
from cppca.cube.place import corners, crs_name, geolocation
from cppca.errors import CPPCAError

# Formats round numbers to single precision, or to a few decimals.
_RELATIVE = 1e-6
_TERMS = ("_OFF", "_SCALE", "_COEFF")


def find_differences(original: Cube, decoded: Cube) -> tuple[dict[str, str], bool]:
    """Each subject that differs, in words; and whether both cubes state any of those."""
    cubes, differences, conflict = (original, decoded), {}, False
    if not all(cube.files or cube.metadata.present() or cube.companions for cube in cubes):
        return {}, False  # A bare array says nothing.
    for (subject, first), second in zip(
        _statements(original).items(), _statements(decoded).values(), strict=True
    ):
        if first is None or second is None:
            if first is not second:
                differences[subject] = f"only in the {'second' if first is None else 'first'} cube"
        elif text := _difference(subject, first, second):
            differences[subject], conflict = text, True
    return differences, conflict


def _statements(cube: Cube) -> dict[str, Any]:
    """None stands for what goes without saying too, such as a scale of 1."""
    data = cube.metadata
    marks = {v for v in (data.nodata, *(data.missing_values or ())) if v is not None and v == v}
    words = " ".join(v for key, v in sorted(data.rpcs.items()) if key.endswith(_TERMS)).split()
    terms = [term for word in words for term in parse_floats([word]) or ()]
    return {
        "coordinate system": data.crs,
        "position": corners(data, cube.shape),
        "position by control points": data.gcps and np.array(data.gcps)[:, :4],
        "position by polynomials": terms or None,
        "position of each pixel": geolocation(cube.companions),
        "wavelengths": data.nanometres() or data.wavelengths,
        "scales": data.scales if set(data.scales or ()) - {1} else None,
        "offsets": data.offsets if any(data.offsets or ()) else None,
        "reflectance scale": None if data.reflectance_scale == 1 else data.reflectance_scale,
        "no-data": ", ".join(map(str, sorted(marks))) or None,
        "valid range": data.valid_range and "{} to {}".format(*data.valid_range),
    }


def _difference(subject: str, first: Any, second: Any) -> str | None:
    if subject == "coordinate system" and first != second:
        with suppress(CPPCAError):  # Without rasterio, the spellings decide.
            one, other = rasterio_crs(first), rasterio_crs(second)
            if one == other or (one.to_epsg() or 0) == other.to_epsg():
                return None
        return f"{crs_name(first)} against {crs_name(second)}"
    if isinstance(first, str):
        return None if first == second else f"{first} against {second}"
    first, second = np.array(first, float, ndmin=1), np.array(second, float, ndmin=1)
    if first.shape != second.shape:
        return f"{len(first)} against {len(second)}"
    if subject == "position":
        moved = np.hypot(*(first - second)).max()
        far = moved > _RELATIVE * np.hypot(*np.ptp(first, axis=1))
        return f"a corner has moved by {moved:,.6g} map units" if far else None
    unequal = ~np.isclose(first, second, _RELATIVE, 0, equal_nan=True)
    if not unequal.any():
        return None
    at = np.flatnonzero(unequal)[0]
    place = f"in {unequal.sum():,} of {unequal.size:,} values, first " * (unequal.size > 1)
    return f"{place}{first.flat[at]:.9g} against {second.flat[at]:.9g}"
