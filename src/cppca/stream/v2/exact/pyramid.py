"""The order in which a tile's pixels are coded: patch by patch, from a coarse grid to a fine one.

It is a quincunx pyramid. Each pass halves the gaps, so a pixel has coded neighbours on all
sides, and none in its own pass. That lets a whole pass be predicted at once.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array

#: Tier 2k holds pixels whose neighbours lie 2ᵏ away along the axes, and tier 2k + 1 those with
#: diagonal neighbours. The top tier has no neighbours, and is coded first.
TOP_TIER = 8
# A patch's recent bands should stay in the processor's cache.
_PATCH_PIXELS = 2560
_PATCH_ROWS = 32
_PATCH_SAMPLES = 1 << 21


class Pyramid(NamedTuple):
    #: (pixels,): in coding order, each pixel's number in row order.
    pixels: Array
    #: (TOP_TIER + 2,): where each pass starts in that order, and the last one's end.
    starts: Array
    #: (4, pixels): two pairs of opposite neighbours, as places in that order.
    neighbours: Array


def patches(shape: tuple[int, ...], most: int = _PATCH_PIXELS) -> list[tuple[slice, slice]]:
    """The rows and columns of each patch."""
    n_rows, n_columns, n_bands = shape
    most = min(most, _PATCH_PIXELS, _PATCH_SAMPLES // n_bands)
    down = _cut(n_rows, max(_PATCH_ROWS, most // n_columns))
    width = most // max(rows.stop - rows.start for rows in down)
    return [(rows, columns) for rows in down for columns in _cut(n_columns, width)]


def _cut(size: int, most: int) -> list[slice]:
    count = -(-size // most)
    return [slice(size * part // count, size * (part + 1) // count) for part in range(count)]


@lru_cache(maxsize=32)
def pyramid(height: int, width: int) -> Pyramid:
    row, column = np.divmod(np.arange(height * width), width)
    both = row | column | 1 << TOP_TIER // 2
    gap = both & -both
    diagonal = (row & column & gap) > 0
    tier = np.minimum(2 * np.bitwise_count(gap - 1) + diagonal, TOP_TIER).astype(np.int8)
    order = np.argsort(-tier, kind="stable")
    place = np.argsort(order)

    found = np.empty((4, len(order)), np.int64)
    slant = gap * diagonal
    for side, (down, across) in enumerate(
        [(-gap, -slant), (gap, slant), (slant, -gap), (-slant, gap)]
    ):
        there, beside = row + down, column + across
        inside = (there >= 0) & (there < height) & (beside >= 0) & (beside < width)
        found[side] = np.where(inside, there * width + beside, -1)
    # For a neighbour outside the patch, take its opposite, or else one of the other pair.
    for instead in ([1, 0, 3, 2], [2, 3, 0, 1]):
        found = np.where(found < 0, found[instead], found)
    starts = np.cumsum([0, *np.bincount(tier, minlength=TOP_TIER + 1)[::-1]])
    neighbours = np.ascontiguousarray(place[found[:, order]], np.uint32)
    return Pyramid(order.astype(np.uint32), starts, neighbours)
