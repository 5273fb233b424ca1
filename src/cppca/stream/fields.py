"""Bounded reading of the plain fields of a payload, which may be hostile."""

import struct
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt
from zlib_ng.zlib_ng import crc32

from cppca.arrays import Array
from cppca.errors import StreamError

_LENGTH = struct.Struct("<I")
_TYPES = (b"i1", b"u1", b"i2", b"u2", b"i4", b"u4", b"i8", b"u8", b"f2", b"f4", b"f8")


def raw(values: Array, dtype: npt.DTypeLike) -> bytes:
    """Values as little-endian `dtype`."""
    return np.asarray(values, np.dtype(dtype).newbyteorder("<")).tobytes()


def inflate(packed: bytes, limit: int) -> bytes:
    """zlib data, which may hold at most `limit` bytes. No bytes stand for none."""
    inflater = zlib.decompressobj()
    try:
        data = inflater.decompress(packed, limit + 1)
    except zlib.error:
        raise StreamError("its zlib data is not valid") from None
    if len(data) > limit or (packed and not inflater.eof):
        raise StreamError("its zlib data is not the size that its header says")
    return data


def deflated(data: bytes) -> bytes:
    """A length, then zlib data. Nothing is stored as a length of 0."""
    packed = zlib.compress(data) if data else b""
    return _LENGTH.pack(len(packed)) + packed


def type_code(dtype: np.dtype[Any]) -> bytes:
    return dtype.str[1:].encode()


def sample_type(code: bytes) -> np.dtype[Any]:
    if code not in _TYPES:
        raise StreamError("it names an unknown data type")
    return np.dtype(code.decode())


class Fields:
    """Takes fields from the front of some bytes."""

    def __init__(self, data: bytes) -> None:
        self._data, self._position = data, 0

    def __bool__(self) -> bool:
        return self._position < len(self._data)

    def take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > len(self._data):
            raise StreamError("it is shorter than its header says")
        return self._data[start : self._position]

    def rest(self) -> bytes:
        return self.take(len(self._data) - self._position)

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        return layout.unpack(self.take(layout.size))

    def array(self, count: int, dtype: npt.DTypeLike) -> Array:
        stored = np.dtype(dtype).newbyteorder("<")
        return np.frombuffer(self.take(count * stored.itemsize), stored).astype(dtype)

    def inflated(self, limit: int) -> "Fields":
        """What `deflated` stored, which may be at most `limit` bytes."""
        return Fields(inflate(self.take(*self.unpack(_LENGTH)), limit))


def ensure(condition: object, problem: str) -> None:
    if not condition:
        raise StreamError(problem)


def within(values: Array, low: int, high: int) -> Array:
    ensure(((values >= low) & (values <= high)).all(), "it has a number out of range")
    return values


def checksum_of(blocks: Iterable[Any], checksum: int = 0) -> int:
    """The CRC-32 of arrays' values, little-endian and with the last axis fastest."""
    for block in blocks:
        checksum = crc32(np.ascontiguousarray(block, block.dtype.newbyteorder("<")).data, checksum)
    return checksum
