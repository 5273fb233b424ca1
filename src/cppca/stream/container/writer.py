"""Payloads to packets, in the latest format version. The caller chooses their order."""

import sys
import zlib
from collections.abc import Iterable

from cppca.quality import RecordedQuality
from cppca.stream.container import packets as kinds
from cppca.stream.container.packets import HEADER_SIZE, Packet
from cppca.stream.container.summary import pack_end


def setup_size(payload: bytes, packet_bytes: int | None = None) -> int:
    """The bytes of one copy of a setup."""
    return len(payload) + HEADER_SIZE * -(-len(payload) // _room(packet_bytes))


def _room(packet_bytes: int | None) -> int:
    return (packet_bytes or sys.maxsize) - HEADER_SIZE


class StreamWriter:
    """Each method returns the bytes that come next. Only an `indexed` writer grows in memory."""

    def __init__(
        self, identity: int, *, packet_bytes: int | None = None, indexed: bool = False
    ) -> None:
        self._identity, self._room = identity, _room(packet_bytes)
        self._headers: list[bytes] | None = [] if indexed else None
        self._setup, self._checksum, self._number = b"", 0, -1
        self._digest = self._index_size = self.n_bytes = self.n_rows = 0

    def use(self, setup: bytes) -> None:
        """Take the payload of the setup that the tiles from here on are coded with."""
        self._setup, self._checksum, self._number = setup, zlib.crc32(setup), self._number + 1

    def setup(self) -> bytes:
        """A copy of the setup in use."""
        size, copy = len(self._setup), b""
        for start in range(0, size, self._room):
            head = Packet(kinds.SETUP, 0, self._checksum, self._number, 0, start, size)
            copy += self._packet(head, self._setup[start : start + self._room])
        return copy

    def tables(self, identity: int, pieces: Iterable[tuple[range, bytes]]) -> bytes:
        """A copy of some detector tables."""
        return b"".join(
            self._packet(Packet(kinds.TABLES, 0, identity, 0, 0, span.start, len(span)), payload)
            for span, payload in pieces
        )

    def tile(self, rows: range, columns: range, payload: bytes) -> bytes:
        self.n_rows = rows.stop
        place = rows.start, len(rows), columns.start, len(columns)
        return self._packet(Packet(kinds.TILE, 0, self._checksum, *place), payload)

    def companion(self, number: int, span: range, payload: bytes) -> bytes:
        """Part of a companion array: this span of its first axis."""
        return self._packet(Packet(kinds.COMPANION, 0, number, span.start, len(span)), payload)

    def single(self, kind: bytes, payload: bytes) -> bytes:
        """The one packet of its kind, unless it would be empty."""
        return self._packet(Packet(kind), payload) if payload else b""

    def index(self) -> bytes:
        data = self.single(kinds.INDEX, b"".join(self._headers or ()))
        self._index_size = len(data)
        return data

    def end(self, quality: RecordedQuality | None, checksum: int | None = None) -> bytes:
        """The last packet, with any checksum of the samples. Its size is fixed."""
        payload = pack_end(self.n_bytes, self._digest, self._index_size, quality)
        head = Packet(
            kinds.END, self._identity, 0, self.n_rows, 0, checksum or 0, checksum is not None
        )
        return head.sealed(payload).header + payload

    def _packet(self, packet: Packet, payload: bytes) -> bytes:
        header = packet._replace(stream=self._identity).sealed(payload).header
        if self._headers is not None:
            self._headers.append(header)
        # Only its checksum: any bytes that are followed by their own CRC have one and the same CRC.
        self._digest = zlib.crc32(header[-4:], self._digest)
        self.n_bytes += len(header) + len(payload)
        return header + payload
