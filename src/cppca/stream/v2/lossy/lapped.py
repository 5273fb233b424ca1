"""The spatial transform: orthonormal, in overlapping blocks of four, on two levels.

It is a lapped transform: a rotation across each seam between blocks, and then a DCT. Each row
first gets a polyphase split by four, so that every stage mixes four runs of adjacent values, which
vector instructions do well. The transform is in place: a coefficient stays at a pixel that it
describes, so one map of where the scene is busy serves every plane.
"""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.stream.jit import kernel

BLOCK = 4
# How far the differences across a seam between blocks are turned into each other, in radians.
_LAP_ANGLE = 0.25
_SEAM = 0


def split_columns(width: int) -> Array:
    """The column that each place of a split row holds."""
    return np.argsort(np.arange(width) % BLOCK, kind="stable")


class Transform(NamedTuple):
    """For planes of one size and type, in one direction."""

    runs: Array
    matrices: Array
    width: int

    @classmethod
    def of(cls, height: int, width: int, dtype: np.dtype[Any], *, inverse: bool) -> "Transform":
        runs = _runs(height, width)
        return cls(runs[::-1].copy() if inverse else runs, _matrices(dtype, inverse), width)


@cache
def dct_matrix(size: int) -> Array:
    """The orthonormal DCT-II, with a row for each frequency."""
    frequency, place = np.ogrid[:size, :size]
    cosines = np.cos(np.pi * frequency * (place + 0.5) / size)
    return np.asarray(cosines * np.sqrt((1 + (frequency > 0)) / size))


@cache
def _matrices(dtype: np.dtype[Any], inverse: bool) -> Array:
    """(5, 16): the rotation at a seam, and then the DCT of each size from 1 to 4."""
    stack = np.zeros((BLOCK + 1, BLOCK, BLOCK))
    cosine, sine = np.cos(_LAP_ANGLE), np.sin(_LAP_ANGLE)
    fold = np.array([[1, 0, 0, 1], [0, 1, 1, 0], [0, 1, -1, 0], [1, 0, 0, -1]])
    turn = np.eye(BLOCK)
    turn[2:, 2:] = [[cosine, sine], [-sine, cosine]]
    stack[_SEAM] = fold @ turn @ fold / 2
    for size in range(1, BLOCK + 1):
        stack[size, :size, :size] = dct_matrix(size)
    return np.ascontiguousarray(stack.mT if inverse else stack, dtype).reshape(len(stack), -1)


@lru_cache(maxsize=16)
def _runs(height: int, width: int) -> Array:
    """What to mix, in order. A row holds a matrix's number, a length, and four starts."""
    across, down = np.argsort(split_columns(width)), np.arange(height) * width
    runs = [np.zeros((0, 2 + BLOCK), np.int64)]
    # The second level runs down every column, where a scanner's stripes are, but across only
    # the means of blocks.
    for places, lines in (
        (across, down),
        (down, np.arange(width)),
        (across[::BLOCK], down[::BLOCK]),
        (down[::BLOCK], np.arange(width)),
    ):
        length, left = len(places), len(places) % BLOCK
        for matrix, firsts, size in (
            (_SEAM, np.arange(2, length - 3, BLOCK), BLOCK),
            (BLOCK, np.arange(0, length - 3, BLOCK), BLOCK),
            (left, np.arange(length - left, length - 1, BLOCK), left),
        ):
            blocks = places[firsts[:, None] + np.minimum(np.arange(BLOCK), size - 1)]
            starts = (blocks[:, None] + lines[:, None]).reshape(-1, BLOCK)
            starts = starts[np.argsort(starts[:, 0], kind="stable")]
            heads = np.flatnonzero((np.diff(starts, axis=0, prepend=-2) != 1).any(axis=1))
            lengths = np.diff(heads, append=len(starts))
            runs.append(np.column_stack([np.full(len(heads), matrix), lengths, starts[heads]]))
    return np.concatenate(runs).astype(np.uint32)


@kernel
def mix(x: Array, transform: Transform) -> None:
    """Transform a split plane in place."""
    runs, m, _ = transform
    for run in range(len(runs)):
        k, length = runs[run, 0], runs[run, 1]
        first, second, third, fourth = runs[run, 2], runs[run, 3], runs[run, 4], runs[run, 5]
        aa, ab, ac, ad = m[k, 0], m[k, 1], m[k, 2], m[k, 3]
        ba, bb, bc, bd = m[k, 4], m[k, 5], m[k, 6], m[k, 7]
        ca, cb, cc, cd = m[k, 8], m[k, 9], m[k, 10], m[k, 11]
        da, db, dc, dd = m[k, 12], m[k, 13], m[k, 14], m[k, 15]
        for i in range(np.uint64(length)):
            a, b, c, d = x[first + i], x[second + i], x[third + i], x[fourth + i]
            # A short block repeats its last run, whose right value is written last.
            x[fourth + i] = (da * a + db * b) + (dc * c + dd * d)
            x[third + i] = (ca * a + cb * b) + (cc * c + cd * d)
            x[second + i] = (ba * a + bb * b) + (bc * c + bd * d)
            x[first + i] = (aa * a + ab * b) + (ac * c + ad * d)


@kernel
def polyphase(image: Array, plane: Array, width: int, scale: float, back: bool) -> None:
    """Split a flat image's rows into `plane`, times `scale`; or the other way, if `back`."""
    second = (width + 3) // BLOCK
    third = second + (width + 2) // BLOCK
    fourth = third + (width + 1) // BLOCK
    whole = width // BLOCK
    for start in range(0, len(plane), width):
        row, a, b = image[start:], plane[start:], plane[start + second :]
        c, d = plane[start + third :], plane[start + fourth :]
        if back:
            for i in range(whole):
                row[4 * i], row[4 * i + 1] = a[i] * scale, b[i] * scale
                row[4 * i + 2], row[4 * i + 3] = c[i] * scale, d[i] * scale
        else:
            for i in range(whole):
                a[i], b[i] = row[4 * i] * scale, row[4 * i + 1] * scale
                c[i], d[i] = row[4 * i + 2] * scale, row[4 * i + 3] * scale
        # The phases that are one longer take what is left over.
        for phase in range(width % BLOCK):
            here, there = BLOCK * whole + phase, whole + phase * (whole + 1)
            if back:
                row[here] = a[there] * scale
            else:
                a[there] = row[here] * scale
