"""The fixed probability tables of the entropy coder, defined in integers."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from cppca.arrays import Array

PRECISION = 24
#: (width, limit, group) of tables 1 to 16. A value's weight falls as (width + 64 value²)⁻⁶.
#: Values are clipped to ±limit, and `group` of them share one symbol, which is quicker.
SHAPES = (
    (72, 2, 4),
    (96, 2, 4),
    (128, 2, 4),
    (176, 2, 4),
    (256, 3, 4),
    (384, 3, 4),
    (640, 4, 4),
    (1100, 4, 4),
    (1 << 11, 7, 2),
    (1 << 12, 10, 2),
    (1 << 13, 14, 2),
    (1 << 14, 20, 2),
    (1 << 15, 28, 2),
    (1 << 16, 40, 1),
    (1 << 17, 56, 1),
    (1 << 18, 80, 1),
)
#: Class 0 is all zeros, and classes past the tables reuse the last two with low bits sent raw.
N_CLASSES = 96
#: Lengths that an excess over a table's limit may have, in bits.
N_LENGTHS = 50
_WIDE_ZERO_TABLES = 11


@dataclass(frozen=True, eq=False)
class Table:
    limit: int
    #: (symbols, group): the values of each symbol.
    values: Array
    #: The sums of the frequencies before each symbol, and of all.
    starts: Array


def split_class(size_class: int) -> tuple[int, int]:
    """A class's table, and the number of low bits that it sends raw."""
    shift = max(0, (size_class - len(SHAPES) + 1) // 2)
    return size_class - 2 * shift, shift


@cache
def probabilities(number: int) -> Array:
    """Of the values −limit…limit, out of 2³⁰; each end stands for all beyond it."""
    width, limit, _ = SHAPES[number - 1]
    weights = [(width**6 << 40) // (width + (8 * q + 1) ** 2) ** 6 for q in range(4 * limit)]
    # The quantiser's dead zone makes zero a wider bin.
    zero = 5 << 38 if number <= _WIDE_ZERO_TABLES else 1 << 40
    side = [*weights[1:limit], sum(weights[limit:])]
    total = zero + 2 * sum(side)
    return np.array([(weight << 30) // total for weight in [*side[::-1], zero, *side]])


@cache
def table(number: int) -> Table:
    _, limit, group = SHAPES[number - 1]
    joint = single = probabilities(number)
    for _ in range(group - 1):
        joint = np.outer(joint, single).ravel() >> 30
    values = np.indices((len(single),) * group).reshape(group, -1).T - limit
    return Table(limit, np.ascontiguousarray(values, np.float32), _starts(joint, len(joint) // 2))


@cache
def length_starts() -> Array:
    """Each further bit of an excess is half as likely."""
    return _starts(np.array([(1 << 29) >> length for length in range(N_LENGTHS)]), likeliest=0)


def _starts(chances: Array, likeliest: int) -> Array:
    """Chances out of 2³⁰ as cumulative frequencies, none of which is 0."""
    frequencies = 1 + (chances * ((1 << PRECISION) - len(chances)) >> 30)
    frequencies[likeliest] += (1 << PRECISION) - frequencies.sum()
    return np.cumsum([0, *frequencies], dtype=np.int64)
