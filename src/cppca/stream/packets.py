"""Checksummed packets, and how to find the sound ones in bytes that may be damaged."""

import io
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from cppca.errors import StreamError

MAGIC = b"CPPCA"
VERSION = 1
SETUP, STRIP, END, PRIOR = b"S", b"R", b"E", b"P"
MAX_PAYLOAD = 1 << 30
_HEAD = struct.Struct("<5sBcIIHII")
HEADER_SIZE = _HEAD.size + 4
_SEARCH_BYTES = 1 << 16


class Packet(NamedTuple):
    kind: bytes
    #: The identity of the setup that a strip was coded with.
    setup: int
    rows: range
    #: Where the packet lies, its header included.
    start: int
    stop: int
    checksum: int

    def read(self, file: BinaryIO) -> bytes | None:
        """The payload, or None if it is damaged."""
        file.seek(self.start + HEADER_SIZE)
        payload = file.read(self.stop - self.start - HEADER_SIZE)
        return payload if zlib.crc32(payload) == self.checksum else None


def packet(kind: bytes, payload: bytes, setup: int = 0, rows: range = range(0)) -> bytes:
    head = _HEAD.pack(
        MAGIC, VERSION, kind, setup, rows.start, len(rows), len(payload), zlib.crc32(payload)
    )
    return head + zlib.crc32(head).to_bytes(4, "little") + payload


def find_packets(file: BinaryIO, *, verify: bool) -> Iterator[Packet]:
    """Every packet with a sound header and, if `verify`, a sound payload, in order."""
    size = file.seek(0, io.SEEK_END)
    position = examined = 0
    while position + HEADER_SIZE <= size:
        found = _header(file, position, size)
        if found and (not verify or found.read(file) is not None):
            yield found
            position = found.stop
            continue
        # Bytes may be missing, so the next packet can start anywhere, even inside this one.
        examined += found.stop - found.start if found else 0
        if examined > 64 * size:
            raise StreamError("The file is a tangle of overlapping packets, not a cppca stream.")
        position = _next_magic(file, position + 1, size)


def _header(file: BinaryIO, position: int, size: int) -> Packet | None:
    file.seek(position)
    head = file.read(HEADER_SIZE)
    if head[:5] != MAGIC or zlib.crc32(head[:-4]).to_bytes(4, "little") != head[-4:]:
        return None
    _, version, kind, setup, first_row, n_rows, length, checksum = _HEAD.unpack(head[:-4])
    if version != VERSION:
        raise StreamError(
            f"The file is in format version {version}, and this cppca reads version {VERSION}; "
            "upgrade cppca."
        )
    stop = position + HEADER_SIZE + length
    if stop > size or length > MAX_PAYLOAD:
        return None
    return Packet(kind, setup, range(first_row, first_row + n_rows), position, stop, checksum)


def _next_magic(file: BinaryIO, position: int, size: int) -> int:
    span = 64
    while position < size:
        file.seek(position)
        if (offset := file.read(span + len(MAGIC) - 1).find(MAGIC)) >= 0:
            return position + offset
        position, span = position + span, min(4 * span, _SEARCH_BYTES)
    return size
