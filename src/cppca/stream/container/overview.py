"""The small picture that a large stream carries: a mask of its blank pixels, and a JPEG."""

import io

import numpy as np

from cppca.arrays import Array
from cppca.errors import StreamError
from cppca.stream.fields import Fields, deflated, ensure

#: The format's limit.
_MOST_PIXELS = 1 << 22
# Below the last of these, a picture of half the size looks better.
_QUALITIES = (85, 70, 50)


def pack_overview(picture: Array, most_bytes: int) -> bytes | None:
    """The best that fits in so many bytes, if any does."""
    from PIL import Image

    blank, image = ~picture.any(axis=2), Image.fromarray(picture)
    mask = deflated(np.packbits(blank).tobytes() if blank.any() else b"")
    for reduction in (1, 2, 4, 8):
        for quality in _QUALITIES:
            image.reduce(reduction).save(file := io.BytesIO(), "JPEG", quality=quality)
            if len(mask) + file.tell() <= most_bytes:
                return mask + file.getvalue()
    return None


def unpack_overview(payload: bytes, n_rows: int, n_columns: int) -> Array:
    from PIL import Image, JpegImagePlugin

    fields, n_pixels, problem = Fields(payload), n_rows * n_columns, "its overview is no picture"
    ensure(0 < n_pixels <= _MOST_PIXELS, problem)
    mask = np.frombuffer(fields.inflated(-(-n_pixels // 8)).rest() or b"\0", np.uint8)
    try:
        image = JpegImagePlugin.JpegImageFile(io.BytesIO(fields.rest()))
        ensure(image.width <= n_columns and image.height <= n_rows, problem)
        sized = image.convert("RGB").resize((n_columns, n_rows), Image.Resampling.BICUBIC)
    except (OSError, SyntaxError, ValueError):
        raise StreamError(problem) from None
    blank = np.unpackbits(mask, count=n_pixels).reshape(n_rows, n_columns, 1)
    return np.where(blank, np.uint8(0), np.asarray(sized).clip(1))
