"""The encoder's choices for a plane: transformed or plain, and the settings of its contexts.

A *level* is a group of frequencies' mean magnitude, the *trust* is how closely the plane follows
the activity of earlier ones, and the *shape* is its distribution.
"""

import numpy as np

from cppca.arrays import Array
from cppca.stream.jit import kernel, larger, smaller
from cppca.stream.v2.lossy.contexts import (
    FULL_TRUST,
    N_FREQUENCIES,
    N_LEVELS,
    PATCH_REACH,
    FrequencyGroups,
    PlaneContext,
    activity_patches,
    boost,
    class_of,
)

# A sum of floats cannot use vector instructions, but this many sums side by side can.
_RUN = 64
# Values enough to judge a plane by, and what keeps a small tile's trust from following its noise.
_ENOUGH, _INERTIA = 4000, 8
# A mean square over a squared mean: π / 2 if normal. Past each of these, the next shape suits.
_SPIKY, _SPIKIER = 1.68, 1.9
# Takes the activity's logarithm to a natural one.
_NATS = np.log(2) / 2**20
# The planes that set the first activity, and the code at or under which a patch holds nothing.
_GUIDING_PLANES, _EMPTY = 4, -10


@kernel
def rough_costs(planes: Array) -> Array:
    """What each plane would cost, up to a constant: Σ log₂(1 + x²), read off the floats' bits."""
    costs = np.empty(len(planes), np.int64)
    for index in range(len(planes)):
        plane, total = planes[index], np.int64(0)
        for i in range(len(plane)):
            value = np.float32(plane[i])
            total += np.float32(np.float32(1) + value * value).view(np.int32)
        costs[index] = total >> 23
    return costs


def first_activity(planes: Array, groups: FrequencyGroups) -> tuple[Array, Array]:
    """The code of each patch, and how many coefficients each group has outside empty patches."""
    members = groups.columns[groups.rows].ravel()
    places = activity_patches(len(groups.rows), groups.columns.shape[1])
    magnitudes = np.abs(planes[:_GUIDING_PLANES])
    mixed = (1 / (magnitudes.mean(axis=1) + 1)) @ magnitudes
    means = np.bincount(members, mixed) / np.bincount(members)
    activity = np.bincount(places, mixed / (means[members] + 1e-9)) / np.bincount(places)
    codes = np.clip(np.rint(2 * np.log2(activity + 1e-9)), -PATCH_REACH, PATCH_REACH).astype(int)
    sizes = np.bincount(members, (codes > _EMPTY)[places])
    return codes, np.maximum(sizes, 1)


@kernel
def fit_levels(
    values: Array,
    logs: Array,
    groups: FrequencyGroups,
    sizes: Array,
    trust: np.int64,
    levels: Array,
    plain: bool,
) -> None:
    """Fill `levels` from each group's mean magnitude. In a `plain` plane they are all the same."""
    width = groups.columns.shape[1]
    sums = np.zeros(N_FREQUENCIES * width + len(levels), np.float32)
    for row in range(len(groups.rows)):
        line, line_logs = values[row * width :], logs[row * width :]
        total = sums[groups.rows[row] * width :]
        for i in range(width):
            total[i] += np.float32(abs(line[i])) / boost(line_logs[i], trust)
    totals = sums[N_FREQUENCIES * width :]
    for i in range(width):
        for frequency in range(N_FREQUENCIES):
            totals[groups.columns[frequency, i]] += sums[frequency * width + i]
    whole = size = 0.0
    for group in range(len(levels)):
        whole, size = whole + totals[group], size + sizes[group]
    for group in range(len(levels)):
        mean = whole / size if plain else totals[group] / sizes[group]
        levels[group] = class_of(np.float32(mean), N_LEVELS - 1)


@kernel
def fit_blend(values: Array, context: PlaneContext, trust: np.int64) -> tuple[np.int64, np.int64]:
    """A better trust than this one, by one step of Newton's method, and the plane's shape."""
    logs, scales = context.logs, context.scales
    sums = np.zeros(6 * _RUN, np.float32)
    for start in range(0, len(values), _RUN * (1 + len(values) // _ENOUGH)):
        run, run_logs, run_scales = values[start : start + _RUN], logs[start:], scales[start:]
        for i in range(min(len(run), _RUN)):
            expected = run_scales[i] * boost(run_logs[i], trust)
            ratio = smaller(np.float32(abs(run[i])) / expected, np.float32(6))
            lever = larger(np.float32(run_logs[i]) * np.float32(_NATS), np.float32(-2))
            weight = smaller(expected * expected, np.float32(1))
            sums[i] += weight
            sums[i + _RUN] += weight * ratio
            sums[i + 2 * _RUN] += weight * ratio * ratio
            sums[i + 3 * _RUN] += weight * lever
            sums[i + 4 * _RUN] += weight * lever * lever
            sums[i + 5 * _RUN] += weight * lever * ratio
    count = ratios = squares = levers = curvature = slope = 1e-3
    for i in range(_RUN):
        count, ratios = count + sums[i], ratios + sums[i + _RUN]
        squares, levers = squares + sums[i + 2 * _RUN], levers + sums[i + 3 * _RUN]
        curvature, slope = curvature + sums[i + 4 * _RUN], slope + sums[i + 5 * _RUN]
    change = (slope - levers * ratios / count) / (curvature - levers * levers / count + _INERTIA)
    better = np.int64(min(max(float(trust) + FULL_TRUST * change + 0.5, 0.0), float(FULL_TRUST)))
    spikiness = squares * count / (ratios * ratios)
    return better, np.int64(spikiness > _SPIKY) + np.int64(spikiness > _SPIKIER)
