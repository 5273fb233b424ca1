"""Levels as the small codes that are predicted. Low bits that do not fit are sent as they are."""

from dataclasses import dataclass

import numpy as np

from cppca.arrays import Array
from cppca.stream.fields import Fields
from cppca.stream.v2.entropy.bits import pack_digits, unpack_digits
from cppca.stream.v2.exact.prediction import LIMIT

MOST_SHIFT = 43


@dataclass(frozen=True, eq=False)
class Split:
    """For each band, code = (level − origin) >> shift."""

    origins: Array
    shifts: Array
    reaches: Array

    @classmethod
    def fitting(cls, levels: Array, origins: Array, reaches: Array) -> "Split":
        """With the least shifts that these (pixels, bands) need."""
        centred = levels - origins
        largest = np.maximum(centred.max(axis=0), ~centred.min(axis=0))
        return cls(origins, bit_lengths(largest // LIMIT), reaches)

    @property
    def dropped(self) -> Array:
        """How many of the bits shifted out need not be sent, as the bound allows."""
        dropped: Array = np.minimum(self.shifts, bit_lengths(np.maximum(self.reaches, 0)))
        return dropped

    @property
    def steps(self) -> Array:
        """The odd steps with which codes are quantised, by what is left of the reaches."""
        left = np.maximum(self.reaches - (1 << self.shifts >> 1), 0) >> self.shifts
        steps: Array = 2 * np.minimum(left, LIMIT) + 1
        return steps

    def to_codes(self, levels: Array, live: Array) -> tuple[Array, bytes]:
        centred = levels - self.origins
        if not self.shifts.any():
            return centred.astype(np.int32), b""
        low = pack_digits(centred >> self.dropped, (self.shifts - self.dropped) * live)
        return (centred >> self.shifts).astype(np.int32), low

    def to_levels(self, codes: Array, live: Array, fields: Fields) -> Array:
        """From int64 codes."""
        levels = codes
        if self.shifts.any():
            low = unpack_digits(fields, (self.shifts - self.dropped) * live)
            levels = (levels << self.shifts) + (low << self.dropped) + (1 << self.dropped >> 1)
        return np.asarray(levels + self.origins)


def bit_lengths(values: Array) -> Array:
    """Of integers from 0 to 2⁵³."""
    lengths: Array = np.frexp(values)[1].astype(np.int64)
    return lengths
