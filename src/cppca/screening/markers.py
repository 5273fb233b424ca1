"""Values that lie far beyond all the others of a strip, such as −9999 or 1e20.

They are told by the empty gap that parts them from the rest, counting each distinct value once,
so it does not matter how many samples hold them. Bright objects taper off and leave no gap.
"""

import numpy as np

from cppca.arrays import Array

# How wide a gap must be, in spans of the values within it: to a marker that recurs, to a few
# lone values, and to any number of values.
_MARKER_GAP, _LONE_GAP, _ANY_GAP = 0.5, 1.5, 100
# A gap to a few values takes more than this share of the whole range.
_LEAST_SHARE = 0.2
_FEW_VALUES, _FEWEST_REPEATS = 3, 8
# Fewer distinct values than this are classes or low counts, among which gaps are natural.
_FEWEST_LEVELS = 12
_CROWDED = 0.25
_GLIMPSE_SAMPLES = 1024


def far_values(pixels: Array, bands: Array, low: Array, high: Array) -> Array | None:
    """A mask of the far values in some `bands` of (pixels, bands), or None if there are none.

    `low` and `high` are each band's extremes, which with a glimpse clear nearly every strip.
    """
    glimpse = pixels[:: len(pixels) * len(bands) // _GLIMPSE_SAMPLES | 1].take(bands, axis=1)
    seen = np.sort(np.concatenate([glimpse.ravel(), low[bands], high[bands]], dtype=np.float64))
    gaps, reach = seen[1:] - seen[:-1], seen[-1] - seen[0]
    lower, middle, upper = seen[np.array([1, 5, 9]) * len(seen) // 10]
    compact = reach < _ANY_GAP * min(middle - lower, upper - middle)
    if not reach or (compact and gaps.max() <= _LEAST_SHARE * reach):
        return None
    levels, gaps = np.append(seen[0], seen[1:][gaps > 0]), gaps[gaps > 0]
    if len(levels) < _FEWEST_LEVELS:  # A marker may have hidden the rest, if they are uneven.
        if gaps.max() <= _FEWEST_LEVELS * gaps.min():
            return None
    elif _within_gaps(levels, np.full(len(levels), _FEWEST_REPEATS)) == (levels[0], levels[-1]):
        return None
    samples = pixels.take(bands, axis=1)
    levels, counts = np.unique(samples, return_counts=True)
    first, last = _within_gaps(levels, counts)
    if (first, last) == (levels[0], levels[-1]):
        return None
    far: Array = (pixels < first) | (pixels > last)
    chosen = np.isin(np.arange(pixels.shape[1]), bands)
    # A band that lies out there with values of its own is merely in other units.
    sizes = np.count_nonzero(far, axis=0)
    for band in np.flatnonzero(chosen & (sizes > len(pixels) * _CROWDED)):
        values = pixels[far[:, band], band]
        chosen[band] = sizes[band] < len(pixels) and len(np.unique(values)) <= _FEW_VALUES
    far &= chosen
    return far if far.any() else None


def far_constants(constants: Array, others: Array, *, surely: bool) -> Array:
    """Which constant bands hold a marker, given the extremes of the `others`."""
    low, high = float(others.min()), float(others.max())
    reach = (_ANY_GAP if surely else _MARKER_GAP) * (high - low)
    values = constants.astype(np.float64)
    far: Array = (values < low - reach) | (values > high + reach)
    return far


def _within_gaps(levels: Array, counts: Array) -> tuple[np.generic, np.generic]:
    """The least and the greatest of some sorted distinct values that no wide gap cuts off."""
    values = levels.astype(np.float64)
    last = _last_before_gap(values, counts)
    return levels[-1 - _last_before_gap(-values[::-1], counts[::-1])], levels[last]


def _last_before_gap(values: Array, counts: Array) -> int:
    middle = len(values) // 2
    if len(values) < 3:
        return len(values) - 1
    # The span starts past any far values at the other end.
    origin = values[max(len(values) // 10, min(_FEW_VALUES, middle // 2))]
    gaps, spans = values[middle + 1 :] - values[middle:-1], values[middle:-1] - origin
    for index in np.flatnonzero(gaps > _MARKER_GAP * spans).tolist():
        beyond, needed = counts[middle + index + 1 :], float(_ANY_GAP)
        if len(beyond) <= _FEW_VALUES and len(values) >= _FEWEST_LEVELS:
            needed = _MARKER_GAP if beyond[0] >= _FEWEST_REPEATS else _LONE_GAP
        if gaps[index] > needed * spans[index]:
            return int(middle + index)
    return len(values) - 1
