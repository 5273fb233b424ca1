"""Plain bits, lowest first, held in 32-bit words; and Elias's gamma code for up to 64 bits."""

from typing import cast

import numpy as np

from cppca.arrays import Array
from cppca.stream.fields import Fields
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
