"""A part of a scene to learn from, of bounded size: patches spread over it, side by side."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cppca.arrays import Array, spread_out
from cppca.recovery import Scene
from cppca.sensing.partitions import UNSENSED
from cppca.sensing.strips import Strip, join

#: Past this many, a part of a scene is likely to use only some of the partitions.
MANY_PARTITIONS = 1 << 10

# A limit on time and memory.
_N_PATCHES, _PATCH_PIXELS, _PATCH_WIDTH = 8, 2_048, 64
# A scene is taken whole up to this many pixels. Just past it the patches start with as many and
# shrink smoothly, since a sudden fall would cost up to 0.7 dB.
_WHOLE = 24_576
# Unsensed columns between patches, so that none is taken for another's neighbour.
_GAP = 2


def draw_sample(scene: Scene) -> Strip:
    ends = np.cumsum(scene.heights)
    n_rows, n_columns = int(ends[-1]), scene.n_columns
    if n_rows * n_columns <= _WHOLE:
        return _stacked([scene.strip(index) for index in range(len(ends))])
    n_pixels = max(_PATCH_PIXELS, _WHOLE**2 // (n_rows * n_columns * _N_PATCHES))
    height = min(n_rows, n_pixels // min(n_columns, _PATCH_WIDTH))
    width = min(n_columns, n_pixels // height)
    patches = []
    for number, top in enumerate(spread_out(_N_PATCHES, n_rows - height + 1).tolist()):
        first, last = np.searchsorted(ends, [top, top + height - 1], side="right").tolist()
        strips = [scene.strip(index) for index in range(first, last + 1)]
        place = (3 * number + 2.5) / _N_PATCHES % 1  # Each eighth of the width once, out of order.
        columns = _columns(strips[len(strips) // 2].assignment, width, place)
        patch = _stacked([cropped(strip, np.s_[:, columns]) for strip in strips])
        top -= ends[first] - scene.heights[first]
        patches.append(cropped(patch, np.s_[top : top + height, :]))
    sample = _stacked(patches)
    if width == n_columns:
        return sample
    values = np.hstack(np.split(sample.values, _N_PATCHES))
    assignment = np.hstack(np.split(sample.assignment, _N_PATCHES))
    assignment[:, np.arange(_N_PATCHES * width) % width >= width - _GAP] = UNSENSED
    return replace(sample, values=values, assignment=assignment)


def _columns(assignment: Array, width: int, place: float) -> slice:
    """Around the pixel that lies this share of the way across the sensed ones."""
    counts = np.cumsum(np.count_nonzero(assignment != UNSENSED, axis=0))
    left = int(np.searchsorted(counts, place * counts[-1])) - width // 2
    left = min(max(left, 0), len(counts) - width)
    return slice(left, left + width)


def cropped(strip: Strip, span: tuple[slice, slice]) -> Strip:
    part = replace(strip, values=strip.values[span].copy(), assignment=strip.assignment[span])
    return part.compact() if len(part.projection.matrices) > MANY_PARTITIONS else part


def _stacked(strips: Sequence[Strip]) -> Strip:
    n_rows = sum(len(strip.assignment) for strip in strips)
    return join([replace(strip, first_row=0) for strip in strips], 0, n_rows)
