"""Samples that are not predicted: those set aside, and twins, which copy an adjacent pixel."""

from dataclasses import dataclass

import numpy as np

from cppca.arrays import Array
from cppca.screening.aside import SetAside
from cppca.stream.fields import Fields, ensure
from cppca.stream.v2.entropy.series import pack_integers, take_varint, unpack_integers, varint

PatchSlices = tuple[slice, slice]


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
        pixels = aside.labels > 0 if aside.labels.size else np.zeros(shape[0] * shape[1], bool)
        pixels[twins >> 1] = True
        samples = None
        if aside.positions.size:
            samples = np.zeros(shape, bool)
            samples.reshape(-1)[aside.positions] = True
        return cls(pixels.reshape(shape[:2]), aside.constant_bands, samples)

    def __bool__(self) -> bool:
        return bool(self.samples is not None or self.bands.size or self.pixels.any())

    def within(self, window: PatchSlices) -> "Holes":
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
    twins: Array = 2 * pixels + above
    return twins
