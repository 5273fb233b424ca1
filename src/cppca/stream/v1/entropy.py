"""Version 1's coded data, read with range asymmetric numeral systems (rANS).

The integers are held in floats, which the transform wants. Nothing that steers decoding depends
on floating-point rounding. Every number here is fixed by the format.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.errors import StreamError
from cppca.stream.jit import kernel

PRECISION = 24
#: Of tables 1 to 16. A value's weight falls as (width + 64 value²)⁻⁶. Values are clipped to
#: ±limit, and a group of them shares one symbol, which is quicker.
WIDTHS = (72, 96, 128, 176, 256, 384, 640, 1100, *(1 << bits for bits in range(11, 19)))
LIMITS = (2, 2, 2, 2, 3, 3, 4, 4, 7, 10, 14, 20, 28, 40, 56, 80)
GROUPS = (4, 4, 4, 4, 4, 4, 4, 4, 2, 2, 2, 2, 2, 1, 1, 1)
#: Class 0 is all zeros, and classes past the tables reuse the last two with low bits sent raw.
N_CLASSES = 96
#: Lengths that an excess over a table's limit may have, in bits.
N_LENGTHS = 50
_WIDE_ZERO_TABLES = 11
BLOCK = 64
_CHUNK_BITS = 16
_CLASS_BITS = 7
_GROUP = 4
_NO_TABLE = np.zeros(0, np.int64)


class _Table(NamedTuple):
    limit: int
    #: (symbols, group): the values of each symbol.
    values: Array
    #: The sums of the frequencies before each symbol, and of all.
    starts: Array


@cache
def probabilities(number: int) -> Array:
    """Of the values −limit…limit, out of 2³⁰; each end stands for all beyond it."""
    width, limit = WIDTHS[number - 1], LIMITS[number - 1]
    weights = [(width**6 << 40) // (width + (8 * q + 1) ** 2) ** 6 for q in range(4 * limit)]
    # The quantiser's dead zone makes zero a wider bin.
    zero = 5 << 38 if number <= _WIDE_ZERO_TABLES else 1 << 40
    side = [*weights[1:limit], sum(weights[limit:])]
    total = zero + 2 * sum(side)
    return np.array([(weight << 30) // total for weight in [*side[::-1], zero, *side]])


@cache
def table(number: int) -> _Table:
    limit, group = LIMITS[number - 1], GROUPS[number - 1]
    joint = single = probabilities(number)
    for _ in range(group - 1):
        joint = np.outer(joint, single).ravel() >> 30
    values = np.indices((len(single),) * group).reshape(group, -1).T - limit
    return _Table(limit, np.ascontiguousarray(values, np.float32), _starts(joint, len(joint) // 2))


@cache
def length_starts() -> Array:
    """Each further bit of an excess is half as likely."""
    return _starts(np.array([(1 << 29) >> length for length in range(N_LENGTHS)]), likeliest=0)


def _starts(chances: Array, likeliest: int) -> Array:
    """Chances out of 2³⁰ as cumulative frequencies, none of which is 0."""
    frequencies = 1 + (chances * ((1 << PRECISION) - len(chances)) >> 30)
    frequencies[likeliest] += (1 << PRECISION) - frequencies.sum()
    return np.cumsum([0, *frequencies], dtype=np.int64)


@kernel
def _take(words: Array, state: Array, starts: Array, symbols: Array) -> None:
    """Read symbols of a table. With no table, `symbols` holds the widths of raw ones."""
    value, left = state[0], np.int64(state[1])
    for index in range(len(symbols)):
        slot = np.int64(value & np.uint64((1 << PRECISION) - 1))
        if len(starts):
            symbol = np.searchsorted(starts, slot, side="right") - 1
            start, frequency = starts[symbol], starts[symbol + 1] - starts[symbol]
        else:
            frequency = 1 << (PRECISION - symbols[index])
            symbol = slot // frequency
            start = symbol * frequency
        symbols[index] = symbol
        value = (value >> np.uint64(PRECISION)) * np.uint64(frequency) + np.uint64(slot - start)
        if value >> np.uint64(32) == 0 and left:
            left -= 1
            value = value << np.uint64(32) | np.uint64(words[left])
    state[0], state[1] = value, left


class SymbolReader:
    def __init__(self, data: bytes) -> None:
        if len(data) % 4 or data[-4:] == bytes(4):
            raise StreamError("its coded data does not end properly")
        self._words = np.frombuffer(data[:-8], "<u4").astype(np.uint32)
        #: The coder's value, and the number of words that are left.
        self._state = np.array([int.from_bytes(data[-8:], "little"), len(self._words)], np.uint64)

    def blocks(self, n_planes: int, n_blocks: int, dtype: type[np.floating[Any]]) -> Array:
        changes = self.series(n_planes * n_blocks).reshape(n_planes, n_blocks)
        changes[:1] = np.cumsum(changes[:1], axis=1)
        classes = np.cumsum(changes, axis=0)
        if not ((classes >= 0) & (classes < N_CLASSES)).all():
            raise StreamError("it names a size class that does not exist")
        rows = np.zeros((classes.size, BLOCK), dtype)
        for size_class in np.unique(classes[classes > 0]).astype(int).tolist():
            members = np.flatnonzero(classes == size_class)
            rows[members] = self._run(members.size * BLOCK, size_class, dtype).reshape(-1, BLOCK)
        return rows.reshape(n_planes, n_blocks, BLOCK)

    def series(self, count: int) -> Array:
        size_class = int(self._bits(1, _CLASS_BITS)[0]) if count else 0
        if size_class >= N_CLASSES:
            raise StreamError("it names a size class that does not exist")
        if not size_class:
            return np.zeros(count)
        return self._run(count + -count % _GROUP, size_class, np.float64)[:count]

    def spectra(self, n_rows: int, n_bands: int) -> Array:
        smooth = self._bits(n_rows, 1) > 0
        rows = np.array([self.series(n_bands) for _ in smooth]).reshape(n_rows, n_bands)
        rows[smooth] = np.cumsum(rows[smooth], axis=1)
        return rows

    def finish(self) -> None:
        if self._state.any():
            raise StreamError("its coded data does not match its header")

    def _run(self, count: int, size_class: int, dtype: type[np.floating[Any]]) -> Array:
        shift = max(0, (size_class - len(WIDTHS) + 1) // 2)  # The low bits that are sent raw.
        shape = table(size_class - 2 * shift)
        symbols = self._symbols(shape.starts, np.empty(count // shape.values.shape[1], np.int64))
        values: Array = shape.values.take(symbols, axis=0).ravel().astype(dtype, copy=False)
        beyond = np.flatnonzero(np.abs(values) == shape.limit)
        if beyond.size:
            lengths = self._symbols(length_starts(), np.empty(beyond.size, np.int64))
            excess = (np.int64(1) << lengths) + self._bits(beyond.size, lengths) - 1
            values[beyond] += np.copysign(excess, values[beyond])
        if shift:
            values *= 2.0**shift
            values += self._bits(count, shift)
        return values

    def _bits(self, count: int, widths: Array | int) -> Array:
        """Raw bits go 16 at a time, lowest first."""
        values, widths = np.zeros(count, np.int64), np.full(count, widths, np.int64)
        for start in range(0, widths.max(initial=0), _CHUNK_BITS):
            chosen = widths > start
            chunks = self._symbols(_NO_TABLE, np.minimum(widths[chosen] - start, _CHUNK_BITS))
            values[chosen] += chunks << start
        return values

    def _symbols(self, starts: Array, symbols: Array) -> Array:
        _take(self._words, self._state, starts, symbols)
        return symbols
