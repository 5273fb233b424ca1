"""A part of a scene to learn from, of bounded size: patches spread over it, side by side."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cppca.arrays import Array
from cppca.recovery import Scene
from cppca.sensing.partitions import UNSENSED
from cppca.sensing.strips import Strip, join

#: Past this many, a part of a scene is likely to use only some of the partitions.
MANY_PARTITIONS = 1 << 10

_N_PATCHES, _PATCH_PIXELS, _PATCH_WIDTH = 8, 2_048, 64
# A scene is taken whole up to this many times the patches' pixels.
_WHOLE = 1.5
# Unsensed columns between patches, so that none is taken for another's neighbour.
_GAP = 2
# Steps of this share of the width never fall into a pattern.
_GOLDEN = (5**0.5 - 1) / 2


def draw(scene: Scene) -> Strip:
    ends = np.cumsum(scene.heights)
    n_rows, n_columns = int(ends[-1]), scene.n_columns
    if n_rows * n_columns <= _WHOLE * _N_PATCHES * _PATCH_PIXELS:
        return _stacked([scene.strip(index) for index in range(len(ends))])
    height = min(n_rows, _PATCH_PIXELS // min(n_columns, _PATCH_WIDTH))
    width = min(n_columns, _PATCH_PIXELS // height)
    patches = []
    for number in range(_N_PATCHES):
        top = int((n_rows - height) * (number + 0.5) / _N_PATCHES)
        first, last = np.searchsorted(ends, [top, top + height - 1], side="right").tolist()
        strips = [scene.strip(index) for index in range(first, last + 1)]
        columns = _columns(strips[len(strips) // 2].assignment, width, (number * _GOLDEN + 0.3) % 1)
        patch = _stacked([_cropped(strip, np.s_[:, columns]) for strip in strips])
        top -= ends[first] - scene.heights[first]
        patches.append(_cropped(patch, np.s_[top : top + height, :]))
    sample = _stacked(patches)
    if width == n_columns:
        return sample
    values, assignment = (_abreast(part) for part in (sample.values, sample.assignment))
    assignment[:, np.arange(_N_PATCHES * width) % width >= width - _GAP] = UNSENSED
    return replace(sample, values=values, assignment=assignment)


def _columns(assignment: Array, width: int, place: float) -> slice:
    """Around the pixel that lies this share of the way across the sensed ones."""
    counts = np.cumsum(np.count_nonzero(assignment != UNSENSED, axis=0))
    left = int(np.searchsorted(counts, place * counts[-1])) - width // 2
    left = min(max(left, 0), len(counts) - width)
    return slice(left, left + width)


def _cropped(strip: Strip, span: tuple[slice, slice]) -> Strip:
    part = replace(strip, values=strip.values[span].copy(), assignment=strip.assignment[span])
    return part.compact() if len(part.projection.matrices) > MANY_PARTITIONS else part


def _stacked(strips: Sequence[Strip]) -> Strip:
    n_rows = sum(len(strip.assignment) for strip in strips)
    return join([replace(strip, first_row=0) for strip in strips], 0, n_rows)


def _abreast(stacked: Array) -> Array:
    return np.concatenate(np.split(stacked, _N_PATCHES), axis=1)
