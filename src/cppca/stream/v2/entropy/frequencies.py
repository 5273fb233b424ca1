"""The entropy coder's fixed tables, which integer arithmetic defines.

A family has 128 tables of one shape, four to each doubling of the mean magnitude that they
expect: from 2⁻¹⁰ to 2²². Another 128 are the same but centred on
¼, for the errors of a rounded prediction when it is known which way it was rounded.
"""

from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.stream.jit import kernel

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
BELL: Shape = (700, 280, 50, 4)

# Scales and means are in units of 2⁻¹⁶, and probabilities of 2⁻²⁴.
_UNIT = 1 << 16
_CERTAIN = 1 << 24
_SLOT = _CERTAIN // TOTAL
# The exponent and two more bits of the float32 2⁻¹⁰.
_FIRST_CODE = (127 - 10) * 4


class RansTables(NamedTuple):
    """Flat arrays for the kernels. A symbol's place is 128 × table + symbol."""

    #: For each of a table's 4,096 slots, the symbol that owns it.
    owners: Array
    #: For each place, its first slot × 2¹⁶ + its number of slots.
    spans: Array
    #: For each place, 2⁴⁴ / its number of slots, rounded up: the encoder divides by multiplying.
    reciprocals: Array
    #: For each table of a family, its largest bin.
    reaches: Array


def tabulate(counts: Array) -> RansTables:
    """Tables from the slots of up to 128 symbols in each of up to 512 rows, which sum to 4,096."""
    full = np.zeros((len(counts), 1 << SYMBOL_BITS), np.int64)
    full[:, : counts.shape[1]] = counts
    symbols = np.tile(np.arange(1 << SYMBOL_BITS, dtype=np.uint8), len(full))
    return RansTables(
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
def family(shape: Shape) -> RansTables:
    means = [(9 + 2 * (table % 4)) << (table // 4 + 3) for table in range(FIRST_SHIFTED)]
    # The first table also serves for anything rarer, and there a zero costs 0.0004 bit.
    means[0] = _UNIT >> 14
    rows = []
    for centre in (0, _UNIT // 4):
        counts = [_counts(shape, mean, centre) for mean in means]
        rows += counts + counts[-4:] * ((N_TABLES - FIRST_SHIFTED) // 4)
    return tabulate(np.array(rows))


def _counts(shape: Shape, mean: int, centre: int) -> list[int]:
    """The slots of each symbol, in the table for a mean magnitude."""
    scale = mean
    if mean < 2 * _UNIT:
        # Rounding to integers shrinks small values, so find the scale that leaves this mean.
        scale = 0
        for bit in range(17, 6, -1):
            below, above = _tails(shape, scale + (1 << bit), centre)
            if sum(below) + sum(above) <= mean * (_CERTAIN // _UNIT):
                scale += 1 << bit
    below, above = _tails(shape, scale, centre)
    escape = max(1, (below[-1] + above[-1]) // _SLOT)
    unused = [0] * (MIDDLE - len(above))
    below, above = (
        [max(1, (near - far + _SLOT // 2) // _SLOT) for near, far in pairwise(side)] + unused
        for side in (below, above)
    )
    return [escape, *below[::-1], TOTAL - sum(below) - sum(above) - escape, *above]


def _tails(shape: Shape, scale: int, centre: int) -> tuple[list[int], list[int]]:
    """The probabilities of a value of −k or less, and of k or more, for k up to reach + 1."""
    a, b, c, d = shape
    one = 4096 * scale**4
    half = _CERTAIN // 2 * one**4
    a, b, c = a * scale**3, b * scale**2, c * scale

    def beyond(edge: int) -> int:
        return half // (one + edge * (a + edge * (b + edge * (c + edge * d)))) ** 4

    below: list[int] = []
    above: list[int] = []
    for edge in range(_UNIT // 2, MIDDLE * _UNIT, _UNIT):
        tail = beyond(edge - centre)
        # A bin that earns less than half a slot is left to the escape.
        if above and above[-1] - tail < _SLOT // 2:
            break
        above.append(tail)
        below.append(beyond(edge + centre) if centre else tail)
    return below, above
