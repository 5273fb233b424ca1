"""Samples as points of a grid that depends on the bound and the fill value alone.

Zarr rewrites part of a chunk by decoding all of it and coding it again. Each sample here either
goes to its grid point or is kept exactly, and a grid point goes to itself, so errors never add up.
The grid must therefore stay the same in every release.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cppca.arrays import Array

#: The index of a sample that is kept exactly.
KEPT = -(1 << 31)
# A step just under twice the bound leaves room for rounding a grid point to the sample type.
_FLOAT_STEP = 2 - 2.0**-6
# Doubles hold every integer below this, and the sums and differences of two.
_EXACT_INTEGERS = 2.0**52
# The doubles of this many samples stay in the processor's cache.
_RUN_SAMPLES = 1 << 15


@dataclass(frozen=True, eq=False)
class ChunkGrid:
    """Index k stands for origin + k × step. Both are one number, or one for each band."""

    origin: Array
    step: Array
    #: Whether 0 has index 0 to itself, which moves the points below it down by one index. Zarr's
    #: default fill value is 0, and dark bands have too many to list.
    zero: bool

    def values(self, indices: Array, dtype: np.dtype[Any]) -> Array:
        """The points of (rows, cols, bands) indices, rounded to the type and inside its range."""
        return np.concatenate([self._values(rows, dtype) for rows in _runs(indices)])

    def _values(self, indices: Array, dtype: np.dtype[Any]) -> Array:
        with np.errstate(all="ignore"):
            points: Array = (indices + (indices < 0) if self.zero else indices) * self.step
            points += self.origin
            if self.zero:
                points[indices == 0] = 0
            if dtype.kind != "f":
                limits = np.iinfo(dtype)
                low, high = max(limits.min, -_EXACT_INTEGERS), min(limits.max, _EXACT_INTEGERS)
                np.clip(points, low, high, out=points)
            return points.astype(dtype)

    def cells(self, samples: Array) -> Array:
        """The index of the nearest point, as a float. A cell includes its upper end."""
        places: Array = samples - self.origin
        places /= self.step
        places -= 0.5
        np.ceil(places, out=places)
        if self.zero:
            places -= samples < 0
        return places


def to_grid(block: Array, bounds: Array, fill: Any) -> tuple[ChunkGrid, Array]:
    """The grid, and the int32 index of each sample.

    `bounds` has one number, or one for each band. The fill value lies at the end of a cell, so
    no other sample is moved onto it.
    """
    floats = block.dtype.kind == "f"
    with np.errstate(all="ignore"):
        bounds = bounds if floats else np.floor(bounds)
        step = _FLOAT_STEP * bounds if floats else 2 * bounds + 1
        origin = np.fmod(float(fill), step) - (step / 2 if floats else bounds)
        grid = ChunkGrid(np.nan_to_num(origin), step, zero=bool(fill == 0))
        indices = np.concatenate([_indices(rows, grid, bounds, fill) for rows in _runs(block)])
    for marker in _markers(block, 2 * float(bounds.max()) + 1):
        indices[block == marker] = KEPT
    return grid, indices


def _indices(samples: Array, grid: ChunkGrid, bounds: Array, fill: Any) -> Array:
    cells = grid.cells(samples)
    fits = np.abs(cells) < -KEPT
    points = grid.values(cells, samples.dtype)
    errors = np.abs(np.subtract(points, samples, dtype=np.float64))
    if samples.dtype.kind == "f":
        fits &= errors < bounds  # A difference may have been rounded down to the bound.
    else:
        fits &= (errors <= bounds) & (np.abs(samples, dtype=np.float64) < _EXACT_INTEGERS)
    fits &= grid.cells(points) == cells
    fits &= (points == fill) == (samples == fill)
    return np.where(fits, cells, KEPT).astype(np.int32)


def _markers(block: Array, gap: float) -> list[Any]:
    """The lowest and the highest value, if no other is within `gap`.

    That is how no-data looks when Zarr has not been told of it, as with xarray's `_FillValue`.
    """
    values = block[np.isfinite(block)] if block.dtype.kind == "f" else block
    ends = (values.min(), values.max()) if values.size else ()
    markers = []
    for end, nearest, other_end in zip(ends, (np.min, np.max), ends[::-1], strict=False):
        neighbour = nearest(values, where=values != end, initial=other_end)
        if neighbour == end or abs(neighbour.item() - end.item()) > gap:
            markers.append(end)
    return markers


def _runs(block: Array) -> list[Array]:
    return np.array_split(block, min(len(block), 1 + block.size // _RUN_SAMPLES))
