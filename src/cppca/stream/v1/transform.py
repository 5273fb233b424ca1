"""The spatial transform: an orthonormal DCT on squares, and the order of its coefficients."""

from functools import lru_cache

import numpy as np

from cppca.arrays import Array
from cppca.stream.v1.entropy import BLOCK
from cppca.stream.v2.lossy.lapped import dct_matrix

#: The side of a square of the DCT.
_DCT_SIZE = 32
#: Coefficients are ordered by frequency within stretches of this many columns.
_STRETCH = 128


def inverse_dct(blocks: Array, n_rows: int, n_columns: int, scale: Array | float) -> Array:
    """(planes, blocks, 64) coefficients to (rows, cols, planes), each plane times its scale."""
    n_planes, n_blocks, _ = blocks.shape
    flat = blocks.reshape(n_planes, n_blocks * BLOCK)
    ordered = flat[:, : n_rows * n_columns].T * np.asarray(scale, blocks.dtype)
    coefficients = ordered.take(_places(n_rows, n_columns), axis=0)
    across = _along_middle(coefficients.reshape(n_rows, n_columns, n_planes))
    return _along_middle(across.reshape(1, n_rows, n_columns * n_planes)).reshape(across.shape)


def _along_middle(values: Array) -> Array:
    """Invert the middle axis in whole squares, and then what is left over."""
    outer, length, inner = values.shape
    result = np.empty(values.shape, values.dtype)
    whole = length - length % _DCT_SIZE
    for span, size in ((slice(0, whole), _DCT_SIZE), (slice(whole, length), length - whole)):
        if span.stop > span.start:
            matrix = dct_matrix(size).astype(values.dtype)
            tiles = (outer, (span.stop - span.start) // size, size, inner)
            np.matmul(matrix.T, values[:, span].reshape(tiles), out=result[:, span].reshape(tiles))
    return result


@lru_cache(maxsize=8)
def _places(n_rows: int, n_columns: int) -> Array:
    """Where each coefficient stands, in the order that puts those of like size side by side."""

    def frequencies(length: int) -> Array:
        positions = np.arange(length)
        sizes = np.minimum(_DCT_SIZE, length - positions // _DCT_SIZE * _DCT_SIZE)
        scaled: Array = positions % _DCT_SIZE * 64 // sizes
        return scaled

    down, across = frequencies(n_rows)[:, None], frequencies(n_columns)
    keys = (np.arange(n_columns) // _STRETCH << 16) + (down + 8) * (across + 8)
    return np.argsort(np.argsort(keys.ravel(), kind="stable"))
