"""The probability tables of quantised coefficients, which integer arithmetic defines.

A *class* is a range of mean magnitudes, four to each doubling, in units of the lattice. Each
of the first 28 has a table for the even quantiser and one for the odd. Later classes leave low
bits uncoded, as the entropy coder's own families do.
"""

from functools import cache

import numpy as np

from cppca.arrays import Array
from cppca.stream.v2.entropy.frequencies import (
    FIRST_SHIFTED,
    MIDDLE,
    N_TABLES,
    TOTAL,
    RansTables,
    tabulate,
)

N_PAIRED = FIRST_SHIFTED // 2
#: The exponent and two more bits of the float32 3/16, where class 0 starts.
FIRST_CODE = (127 - 3) * 4 + 2
#: Student's distributions, from nearly normal to very spiky: (degrees of freedom, the squared
#: scale at a mean magnitude of 1 in 64ths, the least weight of the odd quantiser's zero in 64ths).
SHAPES = ((39, 97, 5), (7, 79, 13), (3, 53, 26))


@cache
def slots(shape: int) -> Array:
    """(tables, symbols): how many of a table's 4,096 slots each symbol has."""
    paired = [_counts(shape, table // 2, table % 2) for table in range(FIRST_SHIFTED)]
    return np.array(paired + paired[-8::2] * ((N_TABLES - FIRST_SHIFTED) // 4))


@cache
def shape_tables() -> RansTables:
    """The tables of every shape, one shape after another."""
    return tabulate(np.concatenate([slots(shape) for shape in range(len(SHAPES))]))


def _counts(shape: int, number: int, odd: int) -> list[int]:
    freedom, spread, least_zero = SHAPES[shape]
    # All in units of 2⁻¹⁶. What is quantised has less variance than what it stands for.
    code = number + 2
    mean = (9 + 2 * (code % 4)) << (code // 4 + 10)
    variance = spread * mean**2 >> 22
    variance = variance**2 // (variance + 13000)
    width, power = freedom * variance, (freedom + 1) // 2
    weights = [
        (width**power << 32) // (width + (max(2 * k - odd, 0) ** 2 << 16)) ** power
        for k in range(MIDDLE)
    ]
    if odd:  # Where values are large, ±1 serve better than this zero between them.
        weights[0] = min(weights[0], (least_zero << 26) + (19000**2 << 32) // variance**2)
    total = 2 * sum(weights) - weights[0]
    side = [(2 * TOTAL * weight + total) // (2 * total) for weight in weights[1:]]
    side[0] = max(side[0], 1)
    escape = 1 + side[-1] * (MIDDLE // freedom)
    zero = TOTAL - 2 * sum(side) - escape
    # What rounding leaves over goes to the zero, unless that is rare and would be starved.
    while zero < max(1, TOTAL * weights[0] // total // 2):
        side[0], zero = side[0] - 1, zero + 2
    return [escape, *side[::-1], zero, *side]
