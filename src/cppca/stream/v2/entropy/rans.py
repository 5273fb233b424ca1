"""The entropy coder: rANS with four states, where each symbol names one of many fixed tables.

Callers work out the tables for a whole run of values and code it in one call, from their own
kernels. How the values are cut into runs does not change the bytes.
"""

from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.stream.fields import Fields, ensure, raw
from cppca.stream.jit import kernel
from cppca.stream.v2.entropy.bits import (
    INT64_ZERO,
    NUMBER_BYTES,
    bit_bytes,
    bit_words,
    peek_bits,
    put_bits,
    put_number,
    take_number,
)
from cppca.stream.v2.entropy.frequencies import (
    FIRST_SHIFTED,
    MIDDLE,
    N_TABLES,
    PRECISION,
    SYMBOL_BITS,
    TOTAL,
    RansTables,
)
from cppca.stream.v2.entropy.series import take_varint, varint

_N_STATES = 4
# A state lies from here to 2³², and moves 16 bits at a time.
_LOW = 1 << 16
# Escapes are rare, so values are searched for them this many at a time.
_BATCH = 64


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
        bits = np.empty(n_values * (NUMBER_BYTES // 4 + 1) + 2, np.uint32)
        return cls(tables, np.empty(n_values, np.uint16), bits, np.zeros(2, np.int64))

    def finish(self) -> bytes:
        """The coded data, which says how long it is."""
        n_values, n_bits = self.counts.tolist()
        words, states = np.empty(n_values + 1, np.uint16), np.empty(_N_STATES, np.uint32)
        words = words[_code(self.tables, self.places[:n_values], words, states) :]
        bits = bit_bytes(self.bits, n_bits)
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
        n_words, n_bytes = take_varint(fields), take_varint(fields)
        states = fields.array(_N_STATES, np.uint32)
        words = np.frombuffer(fields.take(2 * n_words) + bytes(2), "<u2").astype(np.uint16)
        bits = bit_words(fields.take(n_bytes))
        return cls(tables, words, bits, np.array([*states.tolist(), 0, 0, n_bytes], np.int64))

    def finish(self) -> None:
        *states, n_words, n_bits, n_bytes = self.state.tolist()
        used_up = n_words == len(self.words) - 1 and (n_bits + 7) // 8 == n_bytes
        ensure(used_up and states == [_LOW] * _N_STATES, "its coded data does not add up")


@kernel
def put_run(encoder: RansEncoder, values: Array, numbers: Array) -> None:
    """Add int32 or int64 values, each with the uint16 number of its table."""
    spans, reaches, bits = encoder.tables.spans, encoder.tables.reaches, encoder.bits
    places, position = encoder.places[encoder.counts[0] :], encoder.counts[1]
    lows, shifts = np.empty((2, _BATCH), np.int64)
    for start in range(0, len(values), _BATCH):
        first, size = np.uint64(start), np.uint64(min(_BATCH, len(values) - start))
        # Loops without a branch are several times as fast, and are all that most batches need.
        shifted, far, least = np.int32(0), np.int32(0), np.uint16(1)
        for i in range(size):
            table, shift = numbers[first + i] & (2 * N_TABLES - 1), _shift_of(numbers[first + i])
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
                    position = put_number(bits, position, excess)
                    places[first + i] &= -2 * MIDDLE
        elif shifted:
            word = count = INT64_ZERO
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
def _code(tables: RansTables, places: Array, words: Array, states: Array) -> int:
    """Fill `words` from the end, and return where they start."""
    spans, reciprocals = tables.spans, tables.reciprocals
    a = b = c = d = _LOW
    start = len(words)
    for index in range(len(places)):
        place = places[np.uint64(len(places) - 1 - index)]
        span = np.int64(spans[place])
        count = span & 0xFFFF
        full = np.int64(d >= count << (32 - PRECISION))
        words[np.uint64(start - 1)] = d
        start -= full  # type: ignore[assignment]
        state = d >> (full << 4)
        quotient = np.int64(np.uint64(state) * reciprocals[place] >> np.uint64(44))
        a, b, c, d = state + (span >> 16) + quotient * (TOTAL - count), a, b, c  # type: ignore[assignment]
    states[0], states[1], states[2], states[3] = a, b, c, d
    return start


@kernel
def _take_symbols(decoder: RansDecoder, numbers: Array, symbols: Array) -> None:
    """Fill `symbols` with the next ones, each decoded by the table of its uint16 number."""
    owners, spans = decoder.tables.owners, decoder.tables.spans
    words, state = decoder.words, decoder.state
    a, b, c, d, used = state[0], state[1], state[2], state[3], state[4]
    last_word, last_table = len(words) - 1, len(decoder.tables.reaches) - 1
    for index in range(len(symbols)):
        table = min(int(numbers[index]), last_table)
        slot = a & (TOTAL - 1)
        symbol = owners[np.uint64(table << PRECISION | slot)]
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
            unfinished |= np.int32(
                (numbers[index] & (N_TABLES - 1) >= FIRST_SHIFTED) | (values[index] == 0)
            )
            values[index] -= MIDDLE
        if not unfinished:
            continue
        for index in batch:
            table = np.int64(numbers[index]) & (2 * N_TABLES - 1)
            shift = np.int64(_shift_of(numbers[index]))
            span = 1 << shift
            low = (peek_bits(bits, position) & (span - 1)) - (span >> 1)
            position += shift
            value = np.int64(values[index])
            if value == -MIDDLE:
                excess, position = take_number(bits, position)
                value = np.int64(np.uint64(excess) >> np.uint64(1)) + reaches[table]
                value = ~value if excess & 1 else value + 1
            values[index] = (value << shift) + low
    decoder.state[5] = position
