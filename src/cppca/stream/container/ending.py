"""The packets that close a stream since version 2: its index and its end."""

import io
import math
import struct
import zlib
from collections.abc import Sequence
from typing import IO

from cppca.quality import EXACT, RecordedQuality
from cppca.stream.container import packets as kinds
from cppca.stream.container.packets import HEADER_SIZE, Packet, packet_at, parse_header

_END = struct.Struct("<QIIffdHf")
END_SIZE = HEADER_SIZE + _END.size
_NO_BAND = 0xFFFF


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
    return len(payload) == _END.size and _END.unpack(payload)[:2] == expected


def read_quality(payload: bytes | None, n_bands: int) -> RecordedQuality | None:
    if payload is None or len(payload) != _END.size:
        return None
    snr, ordinary, largest, band, worst = _END.unpack(payload)[3:]
    quality = RecordedQuality(snr, ordinary, largest, band if band < n_bands else None, worst)
    return None if math.isnan(snr) else quality


def read_index(file: IO[bytes]) -> list[Packet]:
    """Every packet of a file that ends with an index of itself, without visiting them; or none."""
    size = file.seek(0, io.SEEK_END)
    end = packet_at(file, size - END_SIZE, size) if size >= END_SIZE else None
    if not (end and end.kind == kinds.END and end.stop == size and (payload := end.read(file))):
        return []
    n_bytes, _, index_size = _END.unpack(payload)[:3]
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
