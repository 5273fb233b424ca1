"""A tile's record of the error that coding caused, for blocks of about 64 pixels."""

from functools import lru_cache

import numpy as np

from cppca.arrays import Array
from cppca.stream.fields import Fields, ensure
from cppca.stream.v2.entropy.series import pack_changes, unpack_changes

_SIDE = 8
# A mean squared error is stored as a power of 2^(1/6), which is within 3% as an RMS error.
_PER_OCTAVE, _OCTAVES = 6, 500


@lru_cache(maxsize=8)
def error_blocks(n_rows: int, n_columns: int) -> Array:
    """(rows, cols): each pixel's block. A block is longer where the tile is thin."""
    height, width = (_SIDE**2 // min(_SIDE, other) for other in (n_columns, n_rows))
    across = np.arange(n_columns) // width
    blocks: Array = np.add.outer(np.arange(n_rows) // height * (across[-1] + 1), across)
    return blocks


def pack_errors(totals: Array, counted: Array) -> bytes:
    """From each block's summed squared error, and the (rows, cols) pixels that share it."""
    counts = np.bincount(error_blocks(*counted.shape)[counted], minlength=len(totals))
    means = np.clip(totals / np.maximum(counts, 1), 2.0**-_OCTAVES, 2.0**_OCTAVES)
    return pack_changes(np.rint(_PER_OCTAVE * (np.log2(means) + _OCTAVES)).astype(np.int64))


def unpack_errors(fields: Fields, n_rows: int, n_columns: int) -> Array:
    """(rows, cols): the squared error of each pixel's spectrum."""
    blocks = error_blocks(n_rows, n_columns)
    codes = unpack_changes(fields, int(blocks[-1, -1]) + 1)
    ensure(((codes >= 0) & (codes <= 2 * _PER_OCTAVE * _OCTAVES)).all(), "its errors are too large")
    errors: Array = np.where(codes > 0, 2.0 ** (codes / _PER_OCTAVE - _OCTAVES), 0)[blocks]
    return errors
