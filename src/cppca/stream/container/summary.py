"""What a stream of version 3 tells a catalogue: where it came from, and what it looks like."""

import io
from collections.abc import Iterable
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from cppca.arrays import Array
from cppca.errors import StreamError
from cppca.stream.fields import Fields, deflated, ensure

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


def checksum_of(blocks: Iterable[Any], checksum: int = 0) -> int:
    """The CRC-32 of arrays' values, little-endian and with the last axis fastest."""
    for block in blocks:
        checksum = crc32(np.ascontiguousarray(block, block.dtype.newbyteorder("<")).data, checksum)
    return checksum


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
