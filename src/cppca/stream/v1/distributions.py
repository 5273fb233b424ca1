"""The fixed probability tables of the entropy coder, defined in integers."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import constriction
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
    #: (group,): a symbol is (values + limit) @ radix.
    radix: Array
    #: (symbols, group): the values of each symbol.
    values: Array
    model: Any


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
    radix = len(single) ** np.arange(group)[::-1]
    model = _model(joint, likeliest=len(joint) // 2)
    return Table(limit, radix.astype(np.float32), np.ascontiguousarray(values, np.float32), model)


@cache
def length_model() -> Any:
    """Each further bit of an excess is half as likely."""
    return _model(np.array([(1 << 29) >> length for length in range(N_LENGTHS)]), likeliest=0)


@cache
def class_profile() -> tuple[Array, Array]:
    """For each class, the mean magnitude that it suits best and the bits a value then costs."""
    magnitudes, bits = [0.0], [0.0]
    for number, shift in map(split_class, range(1, N_CLASSES)):
        chances = probabilities(number) / 2**30
        limit = len(chances) // 2
        magnitudes.append(chances @ np.abs(np.arange(-limit, limit + 1)) * 2**shift)
        bits.append(shift - float(chances @ np.log2(chances)))
    return np.array(magnitudes), np.array(bits)


def _model(chances: Array, likeliest: int) -> Any:
    """Chances out of 2³⁰ as a model whose frequencies are exactly 1 + these integer weights."""
    spare = (1 << PRECISION) - len(chances)
    weights = chances * spare >> 30
    weights[likeliest] += spare - weights.sum()
    # The weights sum to what the library rescales them to, so it rounds nothing.
    return constriction.stream.model.Categorical(weights.astype(np.float64), perfect=False)
