"""Detector tables as a stream holds them: a header in each setup, and pieces in their own packets.

So a new setup need not repeat them, and a lost piece costs only the tiles of its own columns.
"""

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from cppca.arrays import Array, divide
from cppca.checks import MAX_MAGNITUDE
from cppca.screening.detector import DetectorTables
from cppca.stream.fields import Fields, ensure
from cppca.stream.v2.entropy.series import pack_changes, unpack_changes
from cppca.stream.v2.exact.curve import pack_floats, unpack_floats

#: For an identity, the pieces that are intact: which of the integers each holds, and its payload.
Pieces: TypeAlias = Callable[[int], Iterable[tuple[range, bytes]]]

# Gains are kept within this factor of 1.
_MOST_GAIN = 8
_IDENTITY = struct.Struct("<I")


@dataclass(frozen=True, eq=False)
class StoredTables:
    identity: int
    #: (5, bands): the units of dark levels and of gains, the usual ones, and a level of light.
    terms: Array
    #: (columns, 2, bands): in units, how far an element's count at that light and its gain are off.
    integers: Array
    #: (columns,): those whose pieces arrived.
    known: Array
    #: (columns, bands), which only an encoder has.
    dead: Array

    @cached_property
    def header(self) -> bytes:
        return _IDENTITY.pack(self.identity) + b"".join(map(pack_floats, self.terms))

    @classmethod
    def parse(cls, fields: Fields, n_columns: int, n_bands: int, pieces: Pieces) -> "StoredTables":
        (identity,), shape = fields.unpack(_IDENTITY), (n_columns, 2, n_bands)
        terms = np.array([unpack_floats(fields, n_bands)[0] for _ in range(5)])
        ensure((np.abs(terms) < MAX_MAGNITUDE).all(), "its detector tables are out of range")
        integers, known = np.zeros(shape, np.int32), np.zeros(shape, bool)
        for span, payload in pieces(identity):
            ensure(span.stop <= known.size, "its detector tables are too long")
            integers.flat[span.start : span.stop] = unpack_changes(Fields(payload), len(span))
            known.flat[span.start : span.stop] = True
        whole = np.asarray(known.all(axis=(1, 2)))
        return cls(identity, terms, integers, whole, np.zeros(shape[::2], bool))

    @cached_property
    def payload(self) -> bytes:
        """Of one piece that holds all."""
        return pack_changes(self.integers)

    def pieces(self, room: float) -> list[tuple[range, bytes]]:
        """Payloads of at most `room` bytes."""

        def cut(span: range) -> list[tuple[range, bytes]]:
            part = self.integers.ravel()[span.start : span.stop]
            payload = pack_changes(part) if len(span) < self.integers.size else self.payload
            if len(payload) <= room:
                return [(span, payload)]
            parts = divide(span, int(1.05 * len(payload) / room) + 1)
            return [piece for part in parts for piece in cut(part)]

        return cut(range(self.integers.size))

    @cached_property
    def whole(self) -> DetectorTables:
        dark_units, gain_units, darks, gains, levels = self.terms
        changes = self.integers[:, 1] * gain_units
        darks = darks + self.integers[:, 0] * dark_units - changes * levels
        gains = np.clip(gains + changes, 1 / _MOST_GAIN, _MOST_GAIN)
        return DetectorTables(gains, darks, self.dead)

    def at(self, columns: range) -> DetectorTables:
        ensure(self.known[columns.start : columns.stop].all(), "its detector tables are lost")
        return self.whole.at(columns)
