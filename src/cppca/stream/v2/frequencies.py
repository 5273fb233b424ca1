"""The entropy coder's fixed tables, which integer arithmetic defines.

A family has 128 tables of one shape, four to each doubling of the mean magnitude that they
expect: from 2⁻¹⁰, where a zero costs 0.002 bit, to 2²².
"""

from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.stream.v2.compiled import kernel

N_TABLES = 128
PRECISION = 12
TOTAL = 1 << PRECISION
SYMBOL_BITS = 7
#: In a family, a value's symbol is its bin plus this. Symbol 0 stands for bins out of reach.
MIDDLE = 64
#: Tables from this one on, for a mean of 16 or more, leave a value's low bits uncoded.
FIRST_SHIFTED = 56

#: (a, b, c, d): a magnitude passes z times its mean with the probability
#: (1 + (a z + b z² + c z³ + d z⁴) / 4096)⁻⁴.
Shape = tuple[int, int, int, int]
#: A normal distribution whose spread is not quite known.
BELL: Shape = (672, 290, 50, 8)
#: Close to Laplace's distribution.
PEAK: Shape = (1024, 128, 11, 0)

# Scales and means are in units of 2⁻¹⁶, and probabilities of 2⁻²⁴.
_UNIT = 1 << 16
_CERTAIN = 1 << 24
# The exponent and two more bits of the float32 2⁻¹⁰.
_FIRST_CODE = (127 - 10) * 4


class Tables(NamedTuple):
    """Flat arrays for the kernels. A symbol's place is 128 × table + symbol."""

    #: For each of a table's 4,096 slots, the symbol that owns it.
    owners: Array
    #: For each place, its first slot × 2¹⁶ + its number of slots.
    spans: Array
    #: For each place, 2⁴⁴ / its number of slots, rounded up: the encoder divides by multiplying.
    reciprocals: Array
    #: For each table of a family, its largest bin.
    reaches: Array


def tabulate(counts: Array) -> Tables:
    """Tables from the slots of up to 128 symbols in each of up to 512 rows, which sum to 4,096."""
    full = np.zeros((len(counts), 1 << SYMBOL_BITS), np.int64)
    full[:, : counts.shape[1]] = counts
    symbols = np.tile(np.arange(1 << SYMBOL_BITS, dtype=np.uint8), len(full))
    return Tables(
        owners=np.repeat(symbols, full.ravel()).reshape(len(full) * TOTAL),
        spans=((np.cumsum(full, axis=1) - full) << 16 | full).astype(np.uint32).ravel(),
        reciprocals=(-(-(1 << 44) // np.maximum(full, 1))).astype(np.uint64).ravel(),
        reaches=np.count_nonzero(full[:, MIDDLE + 1 :], axis=1).astype(np.uint8),
    )


@kernel
def table_for(mean: np.float32) -> int:
    """The table for values of this mean magnitude. Any float gives a table that exists."""
    code = (np.float32(mean).view(np.int32) >> 21) - _FIRST_CODE
    return min(max(np.int32(code), np.int32(0)), np.int32(N_TABLES - 1))  # type: ignore[return-value]


@cache
def family(shape: Shape) -> Tables:
    means = [(9 + 2 * (table % 4)) << (table // 4 + 3) for table in range(FIRST_SHIFTED)]
    counts = [_counts(shape, mean) for mean in means]
    return tabulate(np.array(counts + counts[-4:] * ((N_TABLES - FIRST_SHIFTED) // 4)))


def _counts(shape: Shape, mean: int) -> list[int]:
    """The slots of each symbol, in the table for a mean magnitude."""
    scale = mean
    if mean < 2 * _UNIT:
        # Rounding to integers shrinks small values, so find the scale that leaves this mean.
        scale = 0
        for bit in range(17, 6, -1):
            if sum(_tails(shape, scale + (1 << bit))) <= mean * (_CERTAIN // _UNIT):
                scale += 1 << bit
    tails = _tails(shape, scale)
    slot = _CERTAIN // TOTAL
    side = [max(1, (near - far + slot) // (2 * slot)) for near, far in pairwise(tails)]
    escape = max(1, tails[-1] // slot)
    side += [0] * (MIDDLE - 1 - len(side))
    return [escape, *side[::-1], TOTAL - 2 * sum(side) - escape, *side]


def _tails(shape: Shape, scale: int) -> list[int]:
    """The probabilities of a magnitude of at least 1, 2, ..., reach + 1."""
    tails: list[int] = []
    a, b, c, d = shape
    one = 4096 * scale**4
    certain = _CERTAIN * one**4
    a, b, c = a * scale**3, b * scale**2, c * scale
    for edge in range(_UNIT // 2, MIDDLE * _UNIT, _UNIT):
        tail = certain // (one + edge * (a + edge * (b + edge * (c + edge * d)))) ** 4
        # A pair of bins that earns less than one slot is left to the escape.
        if len(tails) > 1 and tails[-1] - tail < _CERTAIN // TOTAL:
            break
        tails.append(tail)
    return tails
