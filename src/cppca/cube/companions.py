"""Arrays that travel with a cube: masks, latitude and longitude, lookup tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cppca.arrays import Array

#: The attribute of a companion whose zeros mark invalid samples: "mask" or "alpha".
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
    windowed = {}
    for name, companion in companions.items():
        sizes = zip(companion.dims, companion.values.shape, strict=True)
        picks = tuple(chosen.get(axis, range(size)) for axis, size in sizes)
        windowed[name] = replace(companion, values=_Picked(companion.values, picks))
    return windowed


def masked(companions: Mapping[str, Companion], start: int, stop: int) -> list[Array]:
    """Where each mask is zero in these rows, with a last axis that broadcasts over bands."""
    return [
        np.atleast_3d(np.asarray(companion.values[start:stop]) == 0)
        for companion in companions.values()
        if companion.attributes.get(VALIDITY) in ("mask", "alpha")
        and companion.dims in (("rows", "cols"), ("rows", "cols", "bands"))
    ]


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
