"""Arrays that travel with a cube: masks, latitude and longitude, lookup tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cppca.arrays import Array

#: The attribute of a companion whose zeros mark invalid samples: "mask" or "alpha". As one of
#: the bands' attributes, it tells a band that is such a mask, and no part of the spectrum.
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
        whole = tuple(map(range, companion.values.shape))
        picks = tuple(chosen.get(axis, whole[i]) for i, axis in enumerate(companion.dims))
        for axis, pick, span in zip(companion.dims, picks, whole, strict=True):
            if axis in chosen and not np.array_equal(pick, span):
                windowed[name] = replace(companion, values=_Picked(companion.values, picks))
                cropped |= axis != "bands"
    for name in companions if cropped else ():
        pair = name, name.replace("glt_x", "glt_y")
        if name.endswith("glt_x") and pair[1] in companions:
            tables = [windowed[key].values for key in pair]
            for index, key in enumerate(pair if tables[0].shape == tables[1].shape else ()):
                moved = _MovedLookup(tables, (columns, rows), index)
                windowed[key] = replace(companions[key], values=moved)
    return windowed


class _Picked:
    """Some indices along each axis of a companion's values."""

    def __init__(self, values: Any, picks: tuple[Sequence[int], ...]) -> None:
        self._values, self._picks = values, picks
        self.shape, self.dtype = tuple(map(len, picks)), values.dtype

    def __getitem__(self, part: slice) -> Array:
        first, *others = (
            np.asarray(pick, int) for pick in (self._picks[0][part], *self._picks[1:])
        )
        if not len(first):
            return np.empty((0, *self.shape[1:]), self.dtype)
        low, high = int(first.min()), int(first.max())
        block: Array = np.asarray(self._values[low : high + 1])[np.ix_(first - low, *others)]
        return block


class _MovedLookup:
    """One of EMIT's lookup tables, for a window. They count pixels from 1, and 0 is none."""

    def __init__(self, tables: Sequence[Any], spans: Sequence[range], axis: int) -> None:
        self._tables, self._spans, self._axis = tables, spans, axis
        self.shape, self.dtype = tables[axis].shape, tables[axis].dtype

    def __getitem__(self, part: slice) -> Array:
        pairs = list(zip(self._tables, self._spans, strict=True))
        moved = [np.asarray(table[part], float) - span.start for table, span in pairs]
        inside = [(at > 0) & (at <= len(span)) for at, span in zip(moved, self._spans, strict=True)]
        return np.where(inside[0] & inside[1], moved[self._axis], 0).astype(self.dtype)
