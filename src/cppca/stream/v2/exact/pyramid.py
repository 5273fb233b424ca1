"""Which of a tile's samples are predicted, and in what order: patch by patch, coarse to fine.

The order is a quincunx pyramid. Each pass halves the gaps, so a pixel has coded neighbours on all
sides, and none in its own pass. That lets a whole pass be predicted at once. *Holes* are not
predicted: samples that are set aside, and twins, which copy an adjacent pixel.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.screening.aside import SetAside
from cppca.stream.fields import Fields, ensure
from cppca.stream.v2.entropy.series import pack_integers, take_varint, unpack_integers, varint

#: Tier 2k holds pixels whose neighbours lie 2ᵏ away along the axes, and tier 2k + 1 those with
#: diagonal neighbours. The top tier has no neighbours, and is coded first.
TOP_TIER = 8
# A patch's recent bands should stay in the processor's cache.
_PATCH_PIXELS = 2560
_PATCH_ROWS = 32
_PATCH_SAMPLES = 1 << 21
Slices = tuple[slice, slice]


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


@dataclass(frozen=True, eq=False)
class Holes:
    #: (rows, cols)
    pixels: Array
    #: Whole bands, by number.
    bands: Array
    #: (rows, cols, bands), or None if there are no single samples.
    samples: Array | None

    @classmethod
    def of(cls, aside: SetAside, shape: tuple[int, ...], twins: Array) -> "Holes":
        pixels = ~aside.sensed(shape[0] * shape[1])
        pixels[twins >> 1] = True
        samples = None
        if aside.positions.size:
            samples = np.zeros(shape, bool)
            samples.reshape(-1)[aside.positions] = True
        return cls(pixels.reshape(shape[:2]), aside.constant_bands, samples)

    def within(self, window: Slices) -> "Holes":
        samples = None if self.samples is None else self.samples[window]
        return Holes(self.pixels[window], self.bands, samples)

    def live(self, n_bands: int) -> Array:
        """(pixels, bands): true for the samples that are predicted."""
        live = np.repeat(~self.pixels.reshape(-1, 1), n_bands, axis=1)
        live[:, self.bands] = False
        if self.samples is not None:
            live &= ~self.samples.reshape(live.shape)
        return live

    def planes(self, order: Array, n_guides: int, n_bands: int) -> Array:
        """(planes, pixels) in coding order, or one row if all planes have the same holes."""
        row = self.pixels.ravel()[order][None]
        if self.samples is None and not self.bands.size:
            return row
        planes = np.repeat(row, n_guides + n_bands, axis=0)
        planes[n_guides + self.bands] = True
        if self.samples is not None:
            pixel, band = np.divmod(np.flatnonzero(self.samples), n_bands)
            planes[n_guides + band, np.argsort(order)[pixel]] = True
        return planes


def copy_twins(spectra: Array, twins: Array, n_columns: int) -> None:
    """`twins` rise: 2 × pixel for a copy of the pixel before, and 1 more for the pixel above."""
    if not twins.size:
        return
    pixels, originals = twins >> 1, np.arange(len(spectra))
    originals[pixels] -= np.where(twins & 1, n_columns, 1)
    for _ in range(len(twins).bit_length()):  # Pointer jumping, to the start of each chain.
        originals[pixels] = originals[originals[pixels]]
    spectra[pixels] = spectra[originals[pixels]]


def pack_twins(twins: Array) -> bytes:
    gaps = np.diff(twins >> 1, prepend=0) - 1
    return varint(len(twins)) + pack_integers(np.where(twins & 1, ~gaps, gaps))


def unpack_twins(fields: Fields, n_rows: int, n_columns: int) -> Array:
    n_pixels, count = n_rows * n_columns, take_varint(fields)
    ensure(count < n_pixels, "it has more twins than pixels")
    signed = unpack_integers(fields, count)
    above = signed < 0
    pixels = np.cumsum(np.minimum(np.where(above, ~signed, signed), n_pixels) + 1)
    ensure(((pixels < n_pixels) & (pixels >= above * n_columns)).all(), "a twin lies outside it")
    return np.asarray(2 * pixels + above)
