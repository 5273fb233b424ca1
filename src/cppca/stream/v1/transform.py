"""The spatial transform: an orthonormal DCT on tiles, and the order of its coefficients."""

from functools import cache, lru_cache

import numpy as np

from cppca.arrays import Array
from cppca.stream.v1.entropy import BLOCK

TILE = 32
#: Coefficients are ordered by frequency within stretches of this many columns.
STRETCH = 128


def count_blocks(n_rows: int, n_columns: int) -> int:
    return -(-n_rows * n_columns // BLOCK)


def forward(images: Array, scale: Array | float) -> Array:
    """(rows, cols, planes) to (planes, blocks, 64) coefficients, each plane times its scale."""
    n_rows, n_columns, n_planes = images.shape
    coefficients = _transform(images, inverse=False).reshape(n_rows * n_columns, n_planes)
    blocks = np.zeros((n_planes, count_blocks(n_rows, n_columns) * BLOCK), images.dtype)
    ordered = coefficients.take(_scan(n_rows, n_columns)[0], axis=0)
    ordered *= np.asarray(scale, images.dtype)
    blocks[:, : len(ordered)] = ordered.T
    return blocks.reshape(n_planes, blocks.shape[1] // BLOCK, BLOCK)


def inverse(blocks: Array, n_rows: int, n_columns: int, scale: Array | float) -> Array:
    """(planes, blocks, 64) coefficients to (rows, cols, planes), each plane times its scale."""
    n_planes, n_blocks, _ = blocks.shape
    flat = blocks.reshape(n_planes, n_blocks * BLOCK)
    ordered = flat[:, : n_rows * n_columns].T * np.asarray(scale, blocks.dtype)
    coefficients = ordered.take(_scan(n_rows, n_columns)[1], axis=0)
    return _transform(coefficients.reshape(n_rows, n_columns, n_planes), inverse=True)


def _transform(images: Array, *, inverse: bool) -> Array:
    n_rows, n_columns, n_planes = images.shape
    across = _along_middle(images, inverse).reshape(1, n_rows, n_columns * n_planes)
    return _along_middle(across, inverse).reshape(images.shape)


def _along_middle(values: Array, inverse: bool) -> Array:
    """Transform the middle axis in whole tiles, and then what is left over."""
    outer, length, inner = values.shape
    result = np.empty(values.shape, values.dtype)
    whole = length - length % TILE
    for span, size in ((slice(0, whole), TILE), (slice(whole, length), length - whole)):
        if span.stop > span.start:
            matrix = _cosines(size).astype(values.dtype)
            tiles = (outer, (span.stop - span.start) // size, size, inner)
            target = result[:, span].reshape(tiles)
            np.matmul(matrix.T if inverse else matrix, values[:, span].reshape(tiles), out=target)
    return result


@cache
def _cosines(size: int) -> Array:
    frequency, position = np.ogrid[:size, :size]
    matrix: Array = np.cos(np.pi * frequency * (position + 0.5) / size) * np.sqrt(2 / size)
    matrix[0] = np.sqrt(1 / size)
    return matrix


@lru_cache(maxsize=8)
def _scan(n_rows: int, n_columns: int) -> tuple[Array, Array]:
    """The order that puts coefficients of like size side by side, and its inverse."""

    def frequencies(length: int) -> Array:
        positions = np.arange(length)
        sizes = np.minimum(TILE, length - positions // TILE * TILE)
        scaled: Array = positions % TILE * 64 // sizes
        return scaled

    down, across = frequencies(n_rows)[:, None], frequencies(n_columns)
    keys = (np.arange(n_columns) // STRETCH << 16) + (down + 8) * (across + 8)
    order = np.argsort(keys.ravel(), kind="stable")
    return order, np.argsort(order)
