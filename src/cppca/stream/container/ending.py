"""The packets that close a stream since version 2: its index and its end."""

import io
import math
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from cppca.quality import EXACT, RecordedQuality
from cppca.stream.container import packets as kinds
from cppca.stream.container.packets import HEADER_SIZE, Packet, packet_at, parse_header, read_at
from cppca.stream.fields import MAX_METADATA, inflate

_END = struct.Struct("<QIIffdHf")
END_SIZE = HEADER_SIZE + _END.size
_NO_BAND = 0xFFFF
# The end packet is looked for in so many last bytes: few, unless its origin is long.
_TAIL_BYTES = 1 << 10, 1 << 20


class Origin(NamedTuple):
    """What a stream records of its source."""

    #: The `checksum_of` its samples.
    checksum: int | None = None
    #: The name of the file that opens it, and that of any data file beside that.
    names: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()

    def pack(self) -> bytes:
        text = "\0".join(["/".join(self.names), *self.left_out])
        return zlib.compress(text.encode(errors="surrogatepass")) if text else b""

    @classmethod
    def of(cls, end: Packet, payload: bytes) -> "Origin":
        text = inflate(payload[_END.size :], MAX_METADATA).decode(errors="surrogatepass")
        names, *left_out = text.split("\0")
        checksum = end.first_column if end.n_columns else None
        return cls(checksum, tuple(filter(None, names.split("/"))), tuple(left_out))


def checksum_of(blocks: Iterable[Any], checksum: int = 0) -> int:
    """The CRC-32 of arrays' values, little-endian and with the last axis fastest."""
    for block in blocks:
        values = np.ascontiguousarray(block, block.dtype.newbyteorder("<"))
        checksum = zlib.crc32(values.data, checksum)
    return checksum


def pack_end(n_bytes: int, digest: int, index_size: int, quality: RecordedQuality | None) -> bytes:
    """`n_bytes` come before the end packet, and `digest` is the checksum of their headers' own."""
    snr, ordinary, largest, band, worst = quality or EXACT._replace(snr=math.nan)
    figures = snr, ordinary, largest, _NO_BAND if band is None else band, worst
    return _END.pack(n_bytes, digest, index_size, *figures)


def closes(packets: Sequence[Packet], payload: bytes) -> bool:
    """Whether the last of these packets, with this payload, vouches for all that come before it."""
    *earlier, end = packets
    digest = zlib.crc32(b"".join(packet.header[-4:] for packet in earlier))
    expected = end.start - packets[0].start, digest
    return len(payload) >= _END.size and _END.unpack_from(payload)[:2] == expected


def read_quality(payload: bytes | None, n_bands: int) -> RecordedQuality | None:
    if payload is None or len(payload) < _END.size:
        return None
    snr, ordinary, largest, band, worst = _END.unpack_from(payload)[3:]
    quality = RecordedQuality(snr, ordinary, largest, band if band < n_bands else None, worst)
    return None if math.isnan(snr) else quality


def read_end(file: IO[bytes]) -> tuple[Packet, bytes] | None:
    """The end packet and its payload, if those are the file's last bytes."""
    size = file.seek(0, io.SEEK_END)
    for length in _TAIL_BYTES:
        tail = read_at(file, max(0, size - length), length)
        if (start := tail.rfind(kinds.MAGIC)) >= 0:
            end = parse_header(tail[start : start + HEADER_SIZE], size - len(tail) + start)
            payload = tail[start + HEADER_SIZE :]
            sound = end and end.kind == kinds.END and end == end.sealed(payload)
            return (end, payload) if end and sound and len(payload) >= _END.size else None
    return None


def read_index(file: IO[bytes]) -> list[Packet]:
    """Every packet of a file that ends with an index of itself, without visiting them; or none."""
    if not (found_end := read_end(file)):
        return []
    end, payload = found_end
    n_bytes, _, index_size = _END.unpack_from(payload)[:3]
    if n_bytes != end.start or not 0 < index_size <= n_bytes:
        return []
    index = packet_at(file, n_bytes - index_size, n_bytes)
    if not (index and index.kind == kinds.INDEX and (headers := index.read(file))):
        return []
    packets, position = [], 0
    for start in range(0, len(headers), HEADER_SIZE):
        if not (found := parse_header(headers[start : start + HEADER_SIZE], position)):
            return []
        packets.append(found)
        position = found.stop
    return [*packets, index, end] if position == index.start else []
