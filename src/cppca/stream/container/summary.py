"""The packets that speak of a stream as a whole: its origin, overview, index and end."""

import io
import math
import struct
from collections.abc import Sequence
from itertools import product
from typing import IO, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from cppca.arrays import Array
from cppca.errors import StreamError
from cppca.quality import EXACT, RecordedQuality
from cppca.stream.container import packets as kinds
from cppca.stream.container.packets import HEADER_SIZE, Packet, packet_at, parse_header
from cppca.stream.fields import Fields, deflated, ensure

_END = struct.Struct("<QIIffdHf")
END_SIZE = HEADER_SIZE + _END.size
_NO_BAND = 0xFFFF
#: Fixed by the format.
_MOST_OVERVIEW_PIXELS = 1 << 22
# Below the last of these JPEG qualities, a picture of half the size looks better.
_QUALITIES = (80, 50)


class Origin(NamedTuple):
    #: The name of the file that opens the source, and that of any data file beside it.
    names: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()

    def pack(self) -> bytes:
        return "\0".join(["/".join(self.names), *self.left_out]).encode(errors="surrogateescape")

    @classmethod
    def parse(cls, payload: bytes) -> "Origin":
        names, *left_out = payload.decode(errors="surrogateescape").split("\0")
        return cls(tuple(filter(None, names.split("/"))), tuple(left_out))


def pack_overview(picture: Array, most_bytes: int) -> bytes:
    """The best JPEG that fits in so many bytes with a mask of its blank pixels; or no bytes."""
    from PIL import Image

    for stride, quality in product((1, 2, 4, 8), _QUALITIES):
        shown = picture[::stride, ::stride]
        mask = deflated(np.packbits(shown[..., 0] == 0).tobytes())
        Image.fromarray(shown).save(file := io.BytesIO(), "JPEG", quality=quality)
        if len(mask) + file.tell() <= most_bytes:
            return mask + file.getvalue()
    return b""


def unpack_overview(payload: bytes) -> Array:
    from PIL.JpegImagePlugin import JpegImageFile

    fields, problem = Fields(payload), "its overview is no picture"
    mask = np.frombuffer(fields.inflated(_MOST_OVERVIEW_PIXELS // 8).rest(), np.uint8)
    try:
        image = JpegImageFile(io.BytesIO(fields.rest()))
        ensure(image.width * image.height <= 8 * len(mask), problem)
        picture = np.asarray(image.convert("RGB")).clip(1)
    except (OSError, SyntaxError, ValueError):
        raise StreamError(problem) from None
    picture.reshape(-1, 3)[np.unpackbits(mask, count=picture.size // 3) > 0] = 0
    return picture


def pack_end(n_bytes: int, digest: int, index_size: int, quality: RecordedQuality | None) -> bytes:
    """`n_bytes` come before the end packet, and `digest` is the checksum of their headers' own."""
    snr, ordinary, largest, band, worst = quality or EXACT._replace(snr=math.nan)
    figures = snr, ordinary, largest, _NO_BAND if band is None else band, worst
    return _END.pack(n_bytes, digest, index_size, *figures)


def closes(packets: Sequence[Packet], payload: bytes) -> bool:
    """Whether the last of these packets, with this payload, vouches for all that come before it."""
    *earlier, end = packets
    digest = crc32(b"".join(packet.header[-4:] for packet in earlier))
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
