"""Packets, the frame around everything in a file, and how they are read from wherever that is."""

import io
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from cppca.addresses import Address
from cppca.errors import StreamError
from cppca.files import reading

MAGIC = b"CPPCA"
#: The version that is written.
VERSION = 3
SETUP, TILE, COMPANION, INDEX, END, PRIOR, TABLES = b"S", b"R", b"C", b"I", b"E", b"P", b"T"
ORIGIN, OVERVIEW = b"O", b"V"
MAX_PAYLOAD = 1 << 30

_PREFIX = len(MAGIC) + 1
#: Of each version: the fields after the magic and the version, and which of a Packet's they are.
_HEADS = {
    1: (struct.Struct("<cIIHII"), "kind setup first_row n_rows length checksum"),
    2: (
        struct.Struct("<cIIIHIIII"),
        "kind stream setup first_row n_rows first_column n_columns length checksum",
    ),
}
_HEADS[3] = _HEADS[2]
_SIZES = {version: _PREFIX + head.size + 4 for version, (head, _) in _HEADS.items()}
HEADER_SIZE = _SIZES[VERSION]
# The search for a packet reads this little at first, since one is usually near, and this at most.
_FIRST_SEARCH_BYTES, _SEARCH_BYTES = 64, 1 << 16
# A limit on time: false headers may have a file's bytes checked this many times over.
_MOST_REREADS = 64


class Packet(NamedTuple):
    """A packet's header, and where it lies. docs/format/ says what each kind keeps in it."""

    kind: bytes
    #: The identity of its stream, and of the setup that it needs or is a piece of.
    stream: int = 0
    setup: int = 0
    first_row: int = 0
    n_rows: int = 0
    first_column: int = 0
    n_columns: int = 0
    #: Of the payload.
    length: int = 0
    checksum: int = 0
    version: int = VERSION
    start: int = 0

    @property
    def stop(self) -> int:
        return self.start + _SIZES[self.version] + self.length

    @property
    def rows(self) -> range:
        return range(self.first_row, self.first_row + self.n_rows)

    @property
    def columns(self) -> range:
        return range(self.first_column, self.first_column + self.n_columns)

    @property
    def header(self) -> bytes:
        head, names = _HEADS[self.version]
        data = MAGIC + bytes([self.version]) + head.pack(*map(self._asdict().get, names.split()))
        return data + crc32(data).to_bytes(4, "little")

    def sealed(self, payload: bytes) -> "Packet":
        """With the length and the checksum of this payload."""
        return self._replace(length=len(payload), checksum=crc32(payload))

    def read(self, file: IO[bytes]) -> bytes | None:
        """The payload, or None if it is damaged."""
        payload = read_at(file, self.stop - self.length, self.length)
        return payload if crc32(payload) == self.checksum else None


def read_at(file: IO[bytes], position: int, length: int) -> bytes:
    """So many bytes, or all that are left. A raw file may give them a few at a time."""
    file.seek(position)
    parts = []
    while length and (part := file.read(length)):
        parts.append(part)
        length -= len(part)
    return b"".join(parts)


def parse_header(data: bytes, start: int) -> Packet | None:
    """The packet that begins with these bytes, if its header is sound."""
    if data[: len(MAGIC)] != MAGIC:
        return None
    # A later version keeps one of these sizes, so that it can be told from damage.
    sizes = [_SIZES[data[5]]] if data[5:6] and data[5] in _SIZES else _SIZES.values()
    if not any(crc32(data[: n - 4]).to_bytes(4, "little") == data[n - 4 : n] for n in sizes):
        return None
    if (version := data[5]) not in _HEADS:
        raise StreamError(
            f"The file is in format version {version}, and this cppca reads up to version "
            f"{VERSION}; upgrade cppca."
        )
    head, names = _HEADS[version]
    fields = dict(zip(names.split(), head.unpack_from(data, _PREFIX), strict=True))
    return Packet(**fields, version=version, start=start)


def packet_at(file: IO[bytes], position: int, size: float) -> Packet | None:
    """The packet with a sound header that starts here and ends within `size` bytes."""
    found = parse_header(read_at(file, position, HEADER_SIZE), position)
    return found if found and found.stop <= size and found.length <= MAX_PAYLOAD else None


def find_packets(file: IO[bytes], *, verify: bool) -> Iterator[Packet]:
    """Every packet with a sound header and, if `verify`, a sound payload, in order."""
    size = file.seek(0, io.SEEK_END)
    position = examined = 0
    while position < size:
        found = packet_at(file, position, size)
        if found and (not verify or found.read(file) is not None):
            yield found
            position = found.stop
            continue
        # Bytes may be missing, so the next packet can start anywhere, even inside this one.
        examined += found.length if found else 0
        if examined > _MOST_REREADS * size:
            raise StreamError("The file is a tangle of overlapping packets, not a cppca stream.")
        position = _next_magic(file, position + 1, size)


def _next_magic(file: IO[bytes], position: int, size: int) -> int:
    span = _FIRST_SEARCH_BYTES
    while position < size:
        if (offset := read_at(file, position, span + len(MAGIC) - 1).find(MAGIC)) >= 0:
            return position + offset
        position, span = position + span, min(4 * span, _SEARCH_BYTES)
    return size


class StreamFile:
    """Bytes, a path, an address or an open file. Safe for threads, and can be pickled."""

    def __init__(self, source: bytes | Path | Address | IO[bytes]) -> None:
        self.source, self._lock = source, threading.Lock()
        self.name = source.name if isinstance(source, Path | Address) else "The data"
        self.files = (source,) if isinstance(source, Path) else ()

    def __reduce__(self) -> tuple[Any, ...]:
        return StreamFile, (self.source,)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        source = self.source
        with reading(source if isinstance(source, Path | Address) else "the stream"):
            if isinstance(source, bytes | Path | Address):
                with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
                    yield file
            else:
                with self._lock:
                    yield source
