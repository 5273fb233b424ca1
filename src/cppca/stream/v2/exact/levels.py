"""Samples of any type as integer levels, those as the small codes that are predicted, and back.

A level's *reach* is how far it may be decoded from its true value without breaking the bound.
Low bits of a level that do not fit in a code are sent as they are.
"""

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array, trailing_zeros
from cppca.screening.detector import DetectorTables
from cppca.stream.fields import Fields, ensure, within
from cppca.stream.v2.entropy import series
from cppca.stream.v2.exact.curve import BoundCurve, pack_floats, unpack_floats
from cppca.stream.v2.exact.prediction import MAX_CODE

#: The reach of a band of floats whose bits below its unit are sent as they are.
BITWISE = -1
#: A double holds every reach exactly, and an int64 the sum of two levels.
MOST_REACH = 1 << 52
MOST_LEVEL = 2.0**62
#: Powers of two stay within ± this, so that they and their inverses are ordinary floats.
MOST_EXPONENT = 1000
#: A float this share of the spacing from a lattice's value is on it.
ON_LATTICE = 0.25
_CURVED, _LATTICED = 64, 128
_LATTICE = struct.Struct("<3d?")
#: It brings any level within the range of codes.
MOST_SHIFT = 43


class Lattice(NamedTuple):
    """The values origin + level × multiplier / divisor."""

    origin: float
    multiplier: float
    divisor: float
    #: Whether floats are rounded to float32 on the way, as those widened from it were.
    single: bool = False

    @property
    def spacing(self) -> float:
        return self.multiplier / self.divisor

    def values(self, levels: Array, dtype: np.dtype[Any]) -> Array:
        if dtype.kind == "f":
            values: Array = levels * self.multiplier / self.divisor + self.origin
            return (values.astype(np.float32) if self.single else values).astype(dtype)
        return np.asarray(levels * int(self.multiplier) + int(self.origin)).astype(dtype)

    def levels(self, samples: Array) -> Array:
        if samples.dtype.kind == "f":
            return _integers(np.rint((samples - np.float64(self.origin)) / self.spacing))
        return (samples.astype(np.int64) - int(self.origin)) // int(self.multiplier)


@dataclass(frozen=True, eq=False)
class LevelGrid:
    """How a cube's samples become levels: on a lattice, or else in each band's unit."""

    dtype: np.dtype[Any]
    #: (bands,), in stored units.
    bounds: Array
    #: (bands,): a band's unit is 2 to this power. It is 0 for integers.
    exponents: Array
    lattice: Lattice | None = None
    #: With a curve, `bounds` covers only the rounding to levels, and the curve sets the steps.
    curve: BoundCurve | None = None

    @property
    def payload(self) -> bytes:
        data = pack_floats(self.bounds, _LATTICED * bool(self.lattice) + _CURVED * bool(self.curve))
        data += series.pack_changes(self.exponents) if self.dtype.kind == "f" else b""
        data += _LATTICE.pack(*self.lattice) if self.lattice else b""
        return data + (self.curve.payload if self.curve else b"")

    @classmethod
    def parse(cls, fields: Fields, n_bands: int, dtype: np.dtype[Any]) -> "LevelGrid":
        bounds, flags = unpack_floats(fields, n_bands)
        ensure((bounds >= 0).all(), "its bounds are not valid")
        floats = dtype.kind == "f"
        exponents = unpack_within(fields, n_bands) if floats else np.zeros(n_bands, np.int64)
        lattice = Lattice(*fields.unpack(_LATTICE)) if flags & _LATTICED else None
        if lattice:
            least, most = (2.0**-500, 2.0**500) if floats else (1, 2.0**53)
            valid = abs(lattice.origin) <= most and all(least <= x <= most for x in lattice[1:3])
            ensure(valid and (floats or lattice.divisor == 1), "its lattice is not valid")
        curve = BoundCurve.parse(fields, n_bands) if flags & _CURVED else None
        return cls(dtype, bounds, exponents, lattice, curve)

    @property
    def lossless(self) -> bool:
        return not (self.curve or self.bounds.any())

    def units(self) -> Array:
        if self.lattice:
            return np.full(len(self.bounds), self.lattice.spacing)
        return np.ldexp(1.0, self.exponents)

    def code_scale(self, split: "CodeSplit") -> tuple[Array, Array]:
        """For each band, the sample that code 0 stands for, and the gap between codes."""
        units, origin = self.units(), self.lattice.origin if self.lattice else 0.0
        return origin + split.origins * units, np.ldexp(units, split.shifts)

    def code_tables(self, split: "CodeSplit", tables: DetectorTables) -> Array:
        """(2, bands, columns): the gains, and the dark levels in codes."""
        zeros, units = self.code_scale(split)
        darks = np.clip((tables.darks + (tables.gains - 1) * zeros) / units, -MAX_CODE, MAX_CODE)
        return np.array([tables.gains.T, darks.T], np.float32)

    def reaches(self) -> Array:
        """Each band's reach if no rounding to the stored type adds to the error."""
        reaches = np.floor(np.minimum(self.bounds / self.units(), MOST_REACH))
        # Rounding a float to its unit uses up some of the bound.
        return reaches.astype(np.int64) - (self.dtype.kind == "f" and not self.lattice)

    def to_levels(self, samples: Array, live: Array) -> tuple[Array, Array, bytes] | None:
        """For (pixels, bands): levels, reaches and the bytes that `to_samples` needs as well.

        Only `live` samples matter. None if those lie off the lattice.
        """
        if self.dtype.kind != "f":
            if not self.lattice:
                return samples.astype(np.int64), self.reaches(), b""
            levels = self.lattice.levels(samples)
            off = live & (self.lattice.values(levels, self.dtype) != samples)
            return None if off.any() else (levels, self.reaches(), b"")
        largest = np.maximum(samples.max(axis=0), -samples.min(axis=0)) + self.bounds
        largest = np.minimum(largest, np.finfo(self.dtype).max / 2).astype(self.dtype)
        rounding = np.spacing(largest).astype(np.float64)
        if self.lattice:
            return self._on_lattice(self.lattice, samples, live, rounding)

        room = (self.bounds - rounding / 2) / self.units() - 0.5
        reaches = np.minimum(_integers(np.floor(room)), self.reaches())
        reaches[self.bounds < rounding] = BITWISE
        reaches = self.reaches() if self.curve else reaches  # Corrections make up for rounding.
        bitwise = (reaches := np.maximum(reaches, BITWISE)) == BITWISE
        scaled = samples / self.units()
        levels = _integers(np.rint(scaled))
        if not bitwise.any():
            return levels, reaches, b""
        # Count whole units from zero. Level 0 is kept for +0 alone, which is common.
        whole, bits = _integers(np.floor(np.abs(scaled))), _bits(samples)
        levels = np.where(bitwise, np.where(bits < 0, ~whole, whole + (bits != 0)), levels)
        floors, widths = self._cells(levels)
        rest = (bits - floors) * (live & bitwise)
        zeros = trailing_zeros(rest)
        widths = np.maximum(widths - zeros, 0) * (live & bitwise)
        return levels, reaches, bytes([zeros]) + series.pack_digits(rest >> zeros, widths)

    def to_samples(self, levels: Array, reaches: Array, live: Array, fields: Fields) -> Array:
        """Integers are left as int64, since they may lie a little outside their type."""
        if self.dtype.kind != "f":
            return self.lattice.values(levels, levels.dtype) if self.lattice else levels
        if self.lattice:
            samples = self.lattice.values(levels, self.dtype)
            if fields.take(1)[0]:
                exact = live & (reaches == 0)
                distinct, which = np.unique(levels[exact], return_inverse=True)
                corrections = series.unpack_integers(fields, len(distinct))
                _bits(samples)[exact] += corrections[which]
            return samples
        samples = (levels * self.units()).astype(self.dtype)
        if (bitwise := reaches == BITWISE).any():
            zeros = fields.take(1)[0] % 64
            floors, widths = self._cells(levels)
            rest = series.unpack_digits(fields, np.maximum(widths - zeros, 0) * (live & bitwise))
            np.copyto(_bits(samples), floors + (rest << zeros), "unsafe", bitwise)
        return samples

    def _on_lattice(
        self, lattice: Lattice, samples: Array, live: Array, rounding: Array
    ) -> tuple[Array, Array, bytes] | None:
        levels = lattice.levels(samples)
        nearest = lattice.values(levels, self.dtype)
        stray = np.abs(nearest.astype(np.float64) - samples).max(axis=0, where=live, initial=0)
        if not (stray <= lattice.spacing * ON_LATTICE).all():
            return None
        # Values in binary fractions, such as integers, are worked out without any rounding.
        binary = lattice.divisor == 1 and float(lattice.multiplier * 2**24).is_integer()
        slack = stray + np.where(binary & (rounding <= lattice.spacing), 0, 2 * rounding)
        reaches = _integers(np.floor((self.bounds - slack) / lattice.spacing))
        reaches = np.clip(reaches, 0, self.reaches())

        # The cube's own formula may round differently: correct the last bits of each value.
        exact = live & (reaches == 0)
        corrections = (_bits(samples) - _bits(nearest))[exact]
        if self.curve or not corrections.any():
            return levels, reaches, b"\0"
        _, firsts, which = np.unique(levels[exact], return_index=True, return_inverse=True)
        if (corrections[firsts][which] != corrections).any():
            return None
        return levels, reaches, b"\1" + series.pack_integers(corrections[firsts])

    def _cells(self, levels: Array) -> tuple[Array, Array]:
        """The bits of the float nearest zero in each bitwise level, and how many more it needs."""
        whole = np.where(levels < 0, ~levels, np.maximum(levels - 1, 0))
        edges = (whole * self.units(), (whole + 1) * self.units())
        floors, ceilings = (_bits(edge.astype(self.dtype)) for edge in edges)
        widths = _bit_lengths(ceilings.astype(np.int64) - floors - 1)
        sign = (levels < 0).astype(floors.dtype) << (8 * floors.itemsize - 1)
        return floors | sign, np.minimum(widths, 63) * (levels != 0)


def unpack_within(
    fields: Fields, count: int, low: int = -MOST_EXPONENT, high: int = MOST_EXPONENT
) -> Array:
    """Changes, which by default are powers of two."""
    return within(series.unpack_changes(fields, count), low, high)


def _bits(floats: Array) -> Array:
    return floats.view(f"i{floats.itemsize}")


def _integers(floats: Array) -> Array:
    return np.asarray(np.clip(floats, -MOST_LEVEL, MOST_LEVEL), np.int64)


def _bit_lengths(values: Array) -> Array:
    """Of integers as doubles. Negative ones count as 0."""
    return np.asarray(np.frexp(np.maximum(values, 0))[1], np.int64)


@dataclass(frozen=True, eq=False)
class CodeSplit:
    """For each band, code = (level − origin) >> shift."""

    origins: Array
    shifts: Array
    reaches: Array

    @classmethod
    def fitting(cls, centred: Array, origins: Array, reaches: Array) -> "CodeSplit":
        """With the least shifts that these (pixels, bands) levels, less their origins, need."""
        largest = np.maximum(centred.max(axis=0), ~centred.min(axis=0))
        return cls(origins, _bit_lengths(largest // MAX_CODE), reaches)

    @property
    def dropped(self) -> Array:
        """How many of the bits shifted out need not be sent, as the bound allows."""
        return np.asarray(np.minimum(self.shifts, _bit_lengths(self.reaches)))

    @property
    def steps(self) -> Array:
        """The odd steps with which codes are quantised, by what is left of the reaches."""
        left = np.maximum(self.reaches - (1 << self.shifts >> 1), 0) >> self.shifts
        return np.asarray(2 * np.minimum(left, MAX_CODE) + 1)

    def to_codes(self, centred: Array, live: Array) -> tuple[Array, bytes]:
        if not self.shifts.any():
            return centred.astype(np.int32), b""
        low = series.pack_digits(centred >> self.dropped, (self.shifts - self.dropped) * live)
        return (centred >> self.shifts).astype(np.int32), low

    def to_levels(self, codes: Array, live: Array, fields: Fields) -> Array:
        """From int64 codes."""
        if self.shifts.any():
            low = series.unpack_digits(fields, (self.shifts - self.dropped) * live)
            codes = (codes << self.shifts) + (low << self.dropped) + (1 << self.dropped >> 1)
        return np.asarray(codes + self.origins)
