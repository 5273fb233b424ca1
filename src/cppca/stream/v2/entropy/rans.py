"""The entropy coder: rANS with four states, where each symbol names one of many fixed tables.

Callers work out the tables for a whole run of values and code it in one call, from their own
kernels. How the values are cut into runs does not change the bytes.

Integer arithmetic defines the tables. A family has 128 of one shape, four to each doubling of the
mean magnitude that they expect: from 2⁻¹⁰ to 2²². Another 128 are the same but centred on ¼, for
the errors of a rounded prediction when it is known which way it was rounded.
"""

from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.stream.fields import Fields, ensure, raw
from cppca.stream.jit import kernel
from cppca.stream.v2.entropy import series
from cppca.stream.v2.entropy.series import put_bits, take_varint, varint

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
_N_STATES = 4
# A state lies from here to 2³², and moves 16 bits at a time.
_LOW = 1 << 16
# Escapes are rare, so values are searched for them this many at a time.
_BATCH = 64


class RansTables(NamedTuple):
    """Flat arrays for the kernels. A symbol's place is 128 × table + symbol."""

    #: For each of a table's 4,096 slots, the symbol that owns it; and where each table's start.
    #: Tables that are alike share theirs, so that they stay in cache.
    owners: Array
    starts: Array
    #: For each place, its first slot × 2¹⁶ + its number of slots.
    spans: Array
    #: For each place, the encoder's four terms: the least state that must shed a word, its first
    #: slot, 2⁴⁴ / its number of slots (to divide by multiplying), and the other symbols' slots.
    terms: Array
    #: For each table of a family, its largest bin.
    reaches: Array


def tabulate(counts: Array) -> RansTables:
    """Tables from the slots of up to 128 symbols in each of up to 512 rows, which sum to 4,096."""
    full = np.zeros((len(counts), 1 << SYMBOL_BITS), np.int64)
    full[:, : counts.shape[1]] = counts
    distinct, numbers = np.unique(full, axis=0, return_inverse=True)
    symbols = np.tile(np.arange(1 << SYMBOL_BITS, dtype=np.uint8), len(distinct))
    firsts, reciprocals = np.cumsum(full, axis=1) - full, -(-(1 << 44) // np.maximum(full, 1))
    terms = np.stack([full << (32 - PRECISION), firsts, reciprocals, TOTAL - full], axis=2)
    return RansTables(
        owners=np.repeat(symbols, distinct.ravel()),
        starts=(numbers.ravel() * TOTAL).astype(np.uint32),
        spans=(firsts << 16 | full).astype(np.uint32).ravel(),
        terms=terms.astype(np.uint64).ravel(),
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


class RansEncoder(NamedTuple):
    """Gathers values, since rANS codes the last one first."""

    tables: RansTables
    #: Each value's symbol, as its place in the tables.
    places: Array
    bits: Array
    #: How many values and plain bits there are so far.
    counts: Array

    @classmethod
    def start(cls, tables: RansTables, n_values: int) -> "RansEncoder":
        """An encoder for at most `n_values`. Memory that is never written to costs nothing."""
        bits = np.empty(n_values * (series.NUMBER_BYTES // 4 + 1) + 2, np.uint32)
        return cls(tables, np.empty(n_values, np.uint16), bits, np.zeros(2, np.int64))

    def finish(self) -> bytes:
        """The coded data, which says how long it is."""
        n_values, n_bits = self.counts.tolist()
        words, states = np.empty(n_values + 1, np.uint16), np.empty(_N_STATES, np.uint32)
        words = words[_code(self.tables.terms, self.places[:n_values], words, states) :]
        bits = series.bit_bytes(self.bits, n_bits)
        head = varint(len(words)) + varint(len(bits)) + raw(states, np.uint32)
        return b"".join([head, raw(words, np.uint16), bits])


class RansDecoder(NamedTuple):
    """Gives values for any bytes, however many are asked for; `finish` says if they were right."""

    tables: RansTables
    words: Array
    bits: Array
    #: The four states, the words and plain bits used, and the bytes of plain bits in all.
    state: Array

    @classmethod
    def start(cls, tables: RansTables, fields: Fields) -> "RansDecoder":
        tables.owners.max()  # Read in order, it comes into cache far sooner than by look-ups.
        n_words, n_bytes = take_varint(fields), take_varint(fields)
        states = fields.array(_N_STATES, np.uint32)
        words = np.frombuffer(fields.take(2 * n_words) + bytes(2), "<u2").astype(np.uint16)
        bits = series.bit_words(fields.take(n_bytes))
        return cls(tables, words, bits, np.array([*states.tolist(), 0, 0, n_bytes], np.int64))

    def finish(self) -> None:
        *states, n_words, n_bits, n_bytes = self.state.tolist()
        used_up = n_words == len(self.words) - 1 and (n_bits + 7) // 8 == n_bytes
        ensure(used_up and states == [_LOW] * _N_STATES, "its coded data does not add up")


@kernel
def put_run(encoder: RansEncoder, values: Array, numbers: Array) -> None:
    """Add int32 or int64 values, each with the uint16 number of a table that exists."""
    spans, reaches, bits = encoder.tables.spans, encoder.tables.reaches, encoder.bits
    places, position = encoder.places[encoder.counts[0] :], encoder.counts[1]
    lows, shifts = np.empty((2, _BATCH), np.int64)
    for start in range(0, len(values), _BATCH):
        first, size = np.uint64(start), np.uint64(min(_BATCH, len(values) - start))
        # Loops without a branch are several times as fast, and are all that most batches need.
        shifted, far, least = np.int32(0), np.int32(0), np.uint16(1)
        for i in range(size):
            table, shift = numbers[first + i], _shift_of(numbers[first + i])
            value = values[first + i] + (1 << shift >> 1)
            symbol = (value >> shift) + MIDDLE
            places[first + i] = (table << SYMBOL_BITS) + (symbol & (2 * MIDDLE - 1))
            lows[i], shifts[i], shifted = value & ((1 << shift) - 1), shift, shifted | shift
            far |= np.int32(np.uint64(symbol - 1) >= np.uint64(2 * MIDDLE - 1))
        for i in range(size):
            least = min(least, np.uint16(spans[places[first + i]]))
        if far or not least:  # Some symbol has no slots, and becomes an escape.
            for i in range(size):
                position = put_bits(bits, position, lows[i], shifts[i])
                value = (values[first + i] + (1 << shifts[i] >> 1)) >> shifts[i]
                reach = reaches[places[first + i] >> SYMBOL_BITS]
                if np.uint64(value + reach) > np.uint64(2 * reach):
                    excess = (value - reach - 1) << 1 if value > 0 else (~value - reach) << 1 | 1
                    position = series.put_number(bits, position, excess)
                    places[first + i] &= -2 * MIDDLE
        elif shifted:
            word = count = series.INT64_ZERO
            for i in range(size):
                if count + shifts[i] > 32:
                    position, word, count = put_bits(bits, position, word, count), 0, 0
                word, count = word | lows[i] << count, count + shifts[i]
            position = put_bits(bits, position, word, count)
    encoder.counts[0] += len(values)
    encoder.counts[1] = position


@kernel
def _shift_of(number: np.uint16) -> np.int32:
    """How many low bits of a value this table leaves uncoded."""
    return max(np.int32(((number & (N_TABLES - 1)) - FIRST_SHIFTED + 4) >> 2), np.int32(0))


@kernel
def _code(terms: Array, places: Array, words: Array, states: Array) -> np.int64:
    """Fill `words` from the end, and return where they start."""
    limits, firsts, reciprocals, others = terms, terms[1:], terms[2:], terms[3:]
    a = b = c = d = np.uint64(_LOW)
    free = np.uint64(len(words) - 1)
    for index in range(len(places)):
        place = np.uint64(4 * places[np.uint64(len(places) - 1 - index)])
        words[free], full = d, np.uint64(d >= limits[place])
        free, state = free - full, d >> (full << np.uint64(4))
        quotient = state * reciprocals[place] >> np.uint64(44)
        a, b, c, d = state + firsts[place] + quotient * others[place], a, b, c
    states[0], states[1], states[2], states[3] = a, b, c, d
    return np.int64(free) + 1


@kernel
def _take_symbols(decoder: RansDecoder, numbers: Array, symbols: Array) -> None:
    """Fill `symbols` with the next ones, each decoded by the table of its uint16 number."""
    owners, starts, spans, _, _ = decoder.tables
    words, state = decoder.words, decoder.state
    a, b, c, d, used = state[0], state[1], state[2], state[3], state[4]
    last_word = len(words) - 1
    for index in range(len(symbols)):
        table, slot = numbers[index], a & (TOTAL - 1)
        symbol = owners[np.uint64(starts[table] + slot)]
        span = np.int64(spans[np.uint64((table << SYMBOL_BITS) + symbol)])
        symbols[index] = symbol
        a = (span & 0xFFFF) * (a >> PRECISION) + slot - (span >> 16)
        # Arithmetic, since a branch here would often be guessed wrong.
        short = (a - _LOW) >> 63
        a = a << (short & 16) | words[np.uint64(min(used, last_word))] & short
        used -= short
        a, b, c, d = b, c, d, a
    state[0], state[1], state[2], state[3], state[4] = a, b, c, d, used


@kernel
def take_run(decoder: RansDecoder, numbers: Array, values: Array) -> None:
    """Fill `values` with what `put_run` added next."""
    _take_symbols(decoder, numbers, values)
    bits, reaches, position = decoder.bits, decoder.tables.reaches, decoder.state[5]
    for start in range(0, len(values), _BATCH):
        batch = range(np.uint64(start), np.uint64(min(start + _BATCH, len(values))))
        unfinished = np.int32(0)
        for index in batch:
            shifted = numbers[index] & (N_TABLES - 1) >= FIRST_SHIFTED
            unfinished |= np.int32(shifted | (values[index] == 0))
            values[index] -= MIDDLE
        if not unfinished:
            continue
        for index in batch:
            shift = np.int64(_shift_of(numbers[index]))
            span = 1 << shift
            low = (series.peek_bits(bits, position) & (span - 1)) - (span >> 1)
            position += shift
            value = np.int64(values[index])
            if value == -MIDDLE:
                excess, position = series.take_number(bits, position)
                value = np.int64(np.uint64(excess) >> np.uint64(1)) + reaches[numbers[index]]
                value = ~value if excess & 1 else value + 1
            values[index] = (value << shift) + low
    decoder.state[5] = position
