"""Plain bits, lowest first, held in 32-bit words, and the codes for side data that they carry.

A number has Elias's gamma code, and a short series an adaptive exponential Golomb code.
"""

from typing import cast

import numpy as np

from cppca.arrays import Array
from cppca.errors import StreamError
from cppca.stream.fields import Fields, ensure
from cppca.stream.jit import kernel

#: The most bytes that a number takes.
NUMBER_BYTES = 16
#: Numba would compile a kernel once more for an argument that starts as a plain 0.
INT64_ZERO = cast(int, np.int64(0))


def bit_words(data: bytes) -> Array:
    """Bytes as words to take bits from, with zeros after them."""
    return np.frombuffer(data + bytes(8 + -len(data) % 4), "<u4").astype(np.uint32)


def bit_bytes(words: Array, n_bits: int) -> bytes:
    return words[: (n_bits + 31) // 32].astype("<u4", copy=False).tobytes()[: (n_bits + 7) // 8]


def pack_digits(values: Array, widths: Array) -> bytes:
    """The low bits of int64 values, as many of each as its width says."""
    n_bits = int(widths.sum())
    words = np.empty(n_bits // 32 + 2, np.uint32)
    if n_bits:
        _put_digits(words, values.ravel(), widths.astype(np.uint8).ravel())
    return bit_bytes(words, n_bits)


def unpack_digits(fields: Fields, widths: Array) -> Array:
    values = np.zeros(widths.shape, np.int64)
    if data := fields.take((int(widths.sum()) + 7) // 8):
        _take_digits(bit_words(data), values.ravel(), widths.astype(np.uint8).ravel())
    return values


@kernel
def put_bits(words: Array, position: int, value: int, count: int) -> int:
    """Write the low `count` bits of a value, 32 at most. Returns the next position."""
    index, used = np.uint64(position >> 5), position & 31
    both = words[index] & ((1 << used) - 1) | (value & ((1 << count) - 1)) << used
    words[index] = both
    words[index + np.uint64(1)] = both >> 32
    return position + count


@kernel
def peek_bits(words: Array, position: int) -> int:
    """The 32 bits from a position on. Past the end they are zeros."""
    index = min(position >> 5, len(words) - 2)
    both = np.int64(words[np.uint64(index)]) | np.int64(words[np.uint64(index + 1)]) << 32
    return (both >> (position & 31)) & 0xFFFFFFFF  # type: ignore[return-value]


@kernel
def put_number(words: Array, position: int, number: int) -> int:
    """Write an unsigned number: as many 0s as it has bits, a 1, and its bits but the highest."""
    length = 0
    while length < 64 and (number >> length) != 0:
        length += 1
    for place in range(2 * length if length else 1):
        bit = np.int64(place == length) if place <= length else number >> (place - length - 1)
        position = put_bits(words, position, bit, np.int64(1))  # type: ignore[arg-type]
    return position


@kernel
def take_number(words: Array, position: int) -> tuple[int, int]:
    """What `put_number` wrote, and the next position."""
    length = 0
    while length < 64 and not peek_bits(words, position + length) & 1:
        length += 1
    position += length + 1
    if length == 0:
        return 0, position
    top = 1 << (length - 1)
    low = peek_bits(words, position) | peek_bits(words, position + 32) << 32
    return top | low & (top - 1), position + length - 1


@kernel
def _put_digits(words: Array, values: Array, widths: Array) -> None:
    position = INT64_ZERO
    for index in range(len(values)):
        width = int(widths[index])
        position = put_bits(words, position, values[index], min(width, 32))
        if width > 32:
            position = put_bits(words, position, values[index] >> 32, width - 32)


@kernel
def _take_digits(words: Array, values: Array, widths: Array) -> None:
    position = INT64_ZERO
    for index in range(len(values)):
        bits = peek_bits(words, position) | peek_bits(words, position + 32) << 32
        values[index] = bits & ((1 << (widths[index] & 63)) - 1)
        position += widths[index]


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
    words = np.empty(values.size * (NUMBER_BYTES // 4 + 1) + 2, np.uint32)
    data = bit_bytes(words, _put_series(words, values))
    return varint(len(data)) + data


def unpack_integers(fields: Fields, count: int) -> Array:
    """What `pack_integers` stored. A few bytes can hold any count, so the caller must limit it."""
    values = np.zeros(count, np.int64)
    if count:
        data = fields.take(take_varint(fields))
        n_bits = _take_series(bit_words(data), 8 * len(data), values)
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
    position = level = index = INT64_ZERO
    while index < len(values):
        folded = values[index] << 1 ^ values[index] >> 63
        plain = max(level - 8, 0) >> 4
        position = put_bits(words, position, folded, plain)
        position = put_number(words, position, np.int64(np.uint64(folded) >> np.uint64(plain)))  # type: ignore[arg-type]
        level = _follow(level, folded, index == 0)
        index += 1
        if folded == 0 and level < 4:
            start = index
            while index < len(values) and values[index] == 0:
                index += 1
            position = put_number(words, position, index - start)
    return position


@kernel
def _take_series(words: Array, n_bits: int, values: Array) -> int:
    """Returns the bits used, or −8 if the values do not fit them."""
    position = level = index = INT64_ZERO
    while index < len(values) and position <= n_bits:
        plain = max(level - 8, 0) >> 4
        low = peek_bits(words, position) & ((1 << plain) - 1)
        high, position = take_number(words, position + plain)
        folded = high << plain | low
        values[index] = np.int64(np.uint64(folded) >> np.uint64(1)) ^ -(folded & 1)
        level = _follow(level, folded, index == 0)
        index += 1
        if folded == 0 and level < 4:
            zeros, position = take_number(words, position)
            if not 0 <= zeros <= len(values) - index:
                return -8
            index += zeros
    return position if index == len(values) else -8
