"""Arrays that travel with a cube: masks, latitude and longitude, lookup tables."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cppca.arrays import Array

#: A companion with this attribute, "mask" or "alpha", marks invalid samples with its zeros.
#: As a band attribute, "alpha" marks a band that is such a mask and no part of the spectrum.
VALIDITY = "validity"


@dataclass(frozen=True, eq=False)
class Companion:
    """An array that belongs with a cube, and is carried exactly.

    Parameters
    ----------
    values
        Has `shape` (1 to 3 axes) and a real `dtype`; `values[a:b]` reads part of its first axis.
    dims
        A name for each axis: "rows", "cols" and "bands" where it is the cube's, in that order.
    attributes
        JSON values that describe it, such as its units.

    Examples
    --------
    >>> import numpy as np
    >>> latitude = Companion(np.zeros((4, 3)), ("rows", "cols"), {"units": "degrees_north"})
    >>> latitude.values[1:3].shape
    (2, 3)
    """

    values: Any
    dims: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)


def window_companions(
    companions: Mapping[str, Companion], rows: range, columns: range, bands: Sequence[int]
) -> dict[str, Companion]:
    """The companions of `cube[rows, columns][..., bands]`. Nothing is read."""
    chosen = {"rows": rows, "cols": columns, "bands": bands}
    windowed, cropped = dict(companions), bool(rows.start or columns.start)
    for name, companion in companions.items():
        whole = list(map(range, companion.values.shape))
        picks = [chosen.get(axis, span) for axis, span in zip(companion.dims, whole, strict=True)]
        for axis, pick, span in zip(companion.dims, picks, whole, strict=True):
            if axis in chosen and not np.array_equal(pick, span):
                windowed[name] = replace(companion, values=_Selection(companion.values, picks))
                cropped |= axis != "bands"
    for name in companions if cropped else ():
        pair = name, name.replace("glt_x", "glt_y")
        if name.endswith("glt_x") and pair[1] in companions:
            tables = [windowed[key].values for key in pair]
            for index, key in enumerate(pair if tables[0].shape == tables[1].shape else ()):
                renumbered = _RenumberedLookup(tables, (columns, rows), index)
                windowed[key] = replace(companions[key], values=renumbered)
    return windowed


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


def take_rows(values: Any, rows: Array) -> Array:
    """`values[rows]` for a companion's values, which can only be sliced."""
    if not rows.size:
        return np.empty((0, *values.shape[1:]), values.dtype)
    top = int(rows.min())
    return np.asarray(np.take(values[top : int(rows.max()) + 1], rows - top, axis=0))


class _Selection:
    """Some indices along each axis of a companion's values, read when they are sliced."""

    def __init__(self, values: Any, picks: Sequence[Sequence[int]]) -> None:
        self._values, self._picks = values, picks
        self.shape, self.dtype = tuple(map(len, picks)), values.dtype

    def __getitem__(self, part: slice) -> Array:
        block = take_rows(self._values, np.asarray(self._picks[0][part], int))
        return block[np.ix_(range(len(block)), *self._picks[1:])]


class _RenumberedLookup:
    """One of EMIT's geometric lookup tables, for a window. Pixels count from 1, and 0 is none."""

    def __init__(self, tables: Sequence[Any], spans: Sequence[range], axis: int) -> None:
        self._pairs, self._axis = list(zip(tables, spans, strict=True)), axis
        self.shape, self.dtype = tables[axis].shape, tables[axis].dtype

    def __getitem__(self, part: slice) -> Array:
        moved = [np.asarray(table[part], float) - span.start for table, span in self._pairs]
        inside = [(at > 0) & (at <= len(self._pairs[axis][1])) for axis, at in enumerate(moved)]
        return np.where(inside[0] & inside[1], moved[self._axis], 0).astype(self.dtype)
