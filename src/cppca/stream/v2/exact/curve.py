"""A bound that follows the level: for each band, four straight lines that join."""

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from cppca.arrays import Array, trailing_zeros
from cppca.stream.fields import Fields, ensure
from cppca.stream.v2.entropy.series import pack_changes, unpack_changes

#: The rows of a curve's terms. At the level `START` it is `HEIGHT`. It has the slope `BELOW` under
#: that level, then a first and a second slope, each over its width, and is flat from there on.
START, HEIGHT, BELOW, FIRST, FIRST_WIDTH, SECOND, SECOND_WIDTH = range(7)
N_TERMS = 7
#: No term is larger, so that their products are finite.
MOST_TERM = 2.0**400
_PROMISE = struct.Struct("<2d")


@dataclass(frozen=True, eq=False)
class BoundCurve:
    """The coder takes its step from the curve at the predicted level.

    What it promises is in terms of the original sample x: percent × |x| / 100 + slack × curve(x).
    """

    #: (N_TERMS, bands), in stored units.
    terms: Array
    percent: float = 0.0
    slack: float = 0.0

    @property
    def payload(self) -> bytes:
        return _PROMISE.pack(self.percent, self.slack) + b"".join(map(pack_floats, self.terms))

    @classmethod
    def parse(cls, fields: Fields, n_bands: int) -> "BoundCurve":
        promise = fields.unpack(_PROMISE)
        terms = np.array([unpack_floats(fields, n_bands)[0] for _ in range(N_TERMS)])
        valid = (np.abs(terms) <= MOST_TERM).all() and all(0 <= x <= 100 for x in promise)
        ensure(valid and (terms[FIRST_WIDTH::2] >= 0).all(), "its bounds are not valid")
        return cls(terms, *promise)

    def promised(self, samples: Array) -> Array:
        """The most that each of (..., bands) originals may be off by."""
        if not self.slack:
            return np.asarray(np.abs(samples, dtype=np.float64) * self.percent / 100)
        start, height, below, first, first_width, second, second_width = self.terms
        above = samples - start
        curve: Array = height + below * np.minimum(above, 0)
        curve += first * np.clip(above, 0, first_width)
        curve += second * np.clip(above - first_width, 0, second_width)
        return self.slack * np.maximum(curve, 0)

    def describe(self) -> dict[str, Any]:
        """For noise, each band's bound at four levels: straight between them, and flat outside."""
        if not self.slack:
            return {"percent": self.percent}
        start, height, below, _, first_width, _, second_width = self.terms
        foot = -np.divide(height, below, out=np.zeros_like(height), where=below > 0)
        levels = start + np.array([foot, 0 * foot, first_width, first_width + second_width])
        return {"levels": levels.T.tolist(), "bounds": self.promised(levels).T.tolist()}


def pack_floats(values: Array, flags: int = 0) -> bytes:
    """Doubles, which are cheap if they have few significant bits; and two flags, 64 and 128."""
    zeros = trailing_zeros(bits := values.view(np.int64))
    return bytes([zeros | flags]) + pack_changes(bits >> zeros)


def unpack_floats(fields: Fields, count: int) -> tuple[Array, int]:
    (head,) = fields.take(1)
    return (unpack_changes(fields, count) << head % 64).view(np.float64), head & ~63
