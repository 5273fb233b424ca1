"""Short series of integers, for headers and side data: an adaptive exponential Golomb code."""

import numpy as np

from cppca.arrays import Array
from cppca.errors import StreamError
from cppca.stream.fields import Fields, ensure
from cppca.stream.jit import kernel
from cppca.stream.v2.entropy import bits


def varint(number: int) -> bytes:
    """LEB128: seven bits a byte, lowest first; the top bit says that more follow."""
    data = bytearray()
    while number >= 128:
        data.append(number & 127 | 128)
        number >>= 7
    return bytes([*data, number])


def take_varint(fields: Fields) -> int:
    number = 0
    for shift in range(0, 63, 7):
        (byte,) = fields.take(1)
        number |= (byte & 127) << shift
        if byte < 128:
            return number
    raise StreamError("it has a number that does not end")


def pack_integers(values: Array) -> bytes:
    """Any int64 values. Small ones and runs of zeros are cheap, and no values take no bytes."""
    values = np.array(values, np.int64).ravel()
    if not values.size:
        return b""
    words = np.empty(values.size * (bits.NUMBER_BYTES // 4 + 1) + 2, np.uint32)
    data = bits.bit_bytes(words, _put_series(words, values))
    return varint(len(data)) + data


def unpack_integers(fields: Fields, count: int) -> Array:
    """What `pack_integers` stored. A few bytes can hold any count, so the caller must limit it."""
    values = np.zeros(count, np.int64)
    if count:
        data = fields.take(take_varint(fields))
        n_bits = _take_series(bits.bit_words(data), 8 * len(data), values)
        ensure((n_bits + 7) // 8 == len(data), "a series in it is not the size that it says")
    return values


def pack_changes(values: Array) -> bytes:
    """Delta coding: each value less the one 1 or 2 before it, or as it is, if that is shorter."""
    values, options = np.ravel(values).astype(np.int64), []
    for lag in range(3):
        changes = values.copy()
        if lag:
            changes[lag:] -= values[:-lag]
        options.append(bytes([lag]) + pack_integers(changes))
    return min(options, key=len)


def unpack_changes(fields: Fields, count: int) -> Array:
    (lag,) = fields.take(1)
    ensure(lag < 3, "it has a series of an unknown kind")
    values = unpack_integers(fields, count)
    for start in range(lag):
        values[start::lag] = np.cumsum(values[start::lag])
    return values


@kernel
def _follow(level: int, folded: int, first: bool) -> int:
    """A running mean of the values' lengths in bits, up to 32, times 16."""
    length = 0
    while length < 32 and (folded >> length) != 0:
        length += 1
    return 16 * length if first else (3 * level + 16 * length) >> 2


@kernel
def _put_series(words: Array, values: Array) -> int:
    position = level = index = bits.INT64_ZERO
    while index < len(values):
        folded = values[index] << 1 ^ values[index] >> 63
        plain = max(level - 8, 0) >> 4
        position = bits.put_bits(words, position, folded, plain)
        position = bits.put_number(words, position, np.int64(np.uint64(folded) >> np.uint64(plain)))  # type: ignore[arg-type]
        level = _follow(level, folded, index == 0)
        index += 1
        if folded == 0 and level < 4:
            start = index
            while index < len(values) and values[index] == 0:
                index += 1
            position = bits.put_number(words, position, index - start)
    return position


@kernel
def _take_series(words: Array, n_bits: int, values: Array) -> int:
    """Returns the bits used, or −8 if the values do not fit them."""
    position = level = index = bits.INT64_ZERO
    while index < len(values) and position <= n_bits:
        plain = max(level - 8, 0) >> 4
        low = bits.peek_bits(words, position) & ((1 << plain) - 1)
        high, position = bits.take_number(words, position + plain)
        folded = high << plain | low
        values[index] = np.int64(np.uint64(folded) >> np.uint64(1)) ^ -(folded & 1)
        level = _follow(level, folded, index == 0)
        index += 1
        if folded == 0 and level < 4:
            zeros, position = bits.take_number(words, position)
            if not 0 <= zeros <= len(values) - index:
                return -8
            index += zeros
    return position if index == len(values) else -8
