"""The bytes of a stack of images, such as the principal components of some rows of a cube.

Values are trellis-coded. There are two quantisers on a lattice of integers: the even points, and
the odd points with zero. A machine of eight states chooses between them, by the parities of the
indices so far.

A coefficient's expected magnitude is a stored level for its group of frequencies, times a power of
the *activity* there: a running mean of the earlier planes' magnitudes over their own levels.
It gives a *class*: a range of mean magnitudes, four to each doubling. The first 28 classes have a
probability table for the even quantiser and one for the odd; later ones leave low bits uncoded.
Each operation is in integers or in IEEE 754 float32, so all machines get the same tables.
"""

import math
import struct
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.stream.fields import Fields, ensure
from cppca.stream.jit import kernel, larger, smaller
from cppca.stream.v2.entropy import rans
from cppca.stream.v2.entropy.rans import FIRST_SHIFTED, MIDDLE, N_TABLES, TOTAL
from cppca.stream.v2.entropy.series import pack_integers, take_varint, unpack_integers
from cppca.stream.v2.lossy import lapped
from cppca.stream.v2.lossy.lapped import BLOCK

#: Levels reach magnitudes of 2⁵³. A plane's trust in the activity is in eighths.
N_LEVELS, FULL_TRUST = 224, 8
N_FREQUENCIES = 5
N_PAIRED = FIRST_SHIFTED // 2
_LAST_CLASS = N_TABLES - 1 - FIRST_SHIFTED + N_PAIRED
# The group of each frequency down and across, by the least pixels that pay for so many levels.
# Groups that follow each other have like levels.
_GROUPINGS = {
    0: ((3, 2, 1, 0, 0), (2, 2, 1, 0, 0), (1, 1, 1, 0, 0), (0, 0, 0, 0, 0), (0, 0, 0, 0, 0)),
    512: ((8, 7, 6, 1, 1), (7, 7, 6, 1, 1), (5, 5, 4, 2, 2), (3, 3, 2, 0, 0), (3, 3, 2, 0, 0)),
    4096: (
        (21, 19, 17, 14, 13),
        (20, 18, 16, 15, 12),
        (9, 9, 10, 11, 5),
        (8, 8, 6, 4, 2),
        (7, 7, 3, 1, 0),
    ),
}
# The activity stays in this range, which keeps every product finite.
_LEAST, _MOST = np.float32(2.0**-12), np.float32(2.0**12)
#: A tile's first activity is stored for each patch, in half octaves up to this far from 1.
PATCH_REACH = 24
_PATCH = 8
_ONE = 127 << 23
#: The exponent and two more bits of the float32 3/16, where class 0 starts.
FIRST_CODE = (127 - 3) * 4 + 2
#: Student's distributions, from nearly normal to very spiky: (degrees of freedom, the squared
#: scale at a mean magnitude of 1 in 64ths, the least weight of the odd quantiser's zero in 64ths).
SHAPES = ((39, 97, 5), (7, 79, 13), (3, 53, 26))
#: Steps lie between these, so that every square is finite.
LEAST_STEP, MOST_STEP = 1e-150, 1e40
#: The steps that single precision can square.
SINGLE_STEPS = 1e-12, 1e12
#: The lattice's spacing in steps. It leaves the error that rounding to the step would.
LATTICE = 0.58
#: Independent machines take the values of a plane in turn, so that they can run side by side.
MOST_LANES = 128
#: A plane's kind, trust and shape are the first columns of its row of settings. Levels follow.
KIND, TRUST, SHAPE, LEVELS = range(4)
ZERO, PLAIN, TRANSFORMED = range(3)
STEP_FIELD = struct.Struct("<d")


class FrequencyGroups(NamedTuple):
    """Which coefficients of a tile share a level."""

    #: (rows,): each row's frequency.
    rows: Array
    #: (frequencies, cols): the group of each place in a row of that frequency.
    columns: Array
    n_groups: int


class PlaneContext(NamedTuple):
    """What is expected of each coefficient of the plane being coded."""

    #: With a margin of one row at each end.
    activity: Array
    #: The logarithm of the activity around it, in 2²⁰ths of an octave.
    logs: Array
    #: Its level as a magnitude, and its class.
    scales: Array
    classes: Array

    @classmethod
    def start(cls, codes: Array, height: int, width: int) -> "PlaneContext":
        """From the activity of each of the tile's `activity_patches`."""
        logs = (codes.astype(np.int32) << 19).take(activity_patches(height, width))
        activity = np.concatenate([logs[:width], logs, logs[-width:]]) * 8 + _ONE
        return cls(activity.view(np.float32), logs, np.empty(len(logs), np.float32), logs.copy())


@lru_cache(maxsize=16)
def groups_of(height: int, width: int) -> FrequencyGroups:
    grouping = np.array(_GROUPINGS[max(least for least in _GROUPINGS if least <= height * width)])
    rows = _frequencies(np.arange(height))
    columns = grouping[:, _frequencies(lapped.split_columns(width))]
    present = np.unique(columns[np.unique(rows)])
    numbers = np.minimum(np.searchsorted(present, columns), len(present) - 1)
    return FrequencyGroups(rows, np.ascontiguousarray(numbers, np.uint8), len(present))


@lru_cache(maxsize=16)
def activity_patches(height: int, width: int) -> Array:
    """Each coefficient's patch: 8 × 8 pixels, or longer in a thin tile."""
    tall, wide = _PATCH * max(1, _PATCH // width), _PATCH * max(1, _PATCH // height)
    down, across = np.arange(height)[:, None] // tall, lapped.split_columns(width) // wide
    numbers: Array = down * -(-width // wide) + across
    return numbers.ravel()


def _frequencies(places: Array) -> Array:
    """0 or 1 on the transform's second level, and 2 to 4 on its first."""
    return np.where(places % BLOCK, 1 + places % BLOCK, places % BLOCK**2 > 0).astype(np.uint8)


@kernel
def boost(log: np.int32, trust: np.int64) -> np.float32:
    """The activity to the power of the trust. A float's bits are close to its logarithm."""
    return np.int32(log * np.int32(trust) + _ONE).view(np.float32)


@kernel
def class_of(magnitude: np.float32, last: int) -> np.int32:
    """The magnitude in quarter octaves, read off its bits."""
    code = np.int32((np.float32(magnitude).view(np.int32) >> 21) - FIRST_CODE)
    return min(max(code, np.int32(0)), np.int32(last))


@kernel
def table_of(shape: np.int64, number: np.int32, odd: np.int32) -> np.int32:
    """The probability table of a shape and a class, for the even or the odd quantiser."""
    return np.int32(shape * N_TABLES + number + min(np.int32(number + odd), np.int32(N_PAIRED)))


@kernel
def spread_levels(levels: Array, groups: FrequencyGroups, scales: Array) -> None:
    """Fill `scales` with the magnitude of each coefficient's level."""
    width = groups.columns.shape[1]
    for row in range(len(groups.rows)):
        pattern, line = groups.columns[groups.rows[row]], scales[row * width :]
        if row <= BLOCK:  # These rows hold every frequency.
            for i in range(width):
                middle = (levels[pattern[i]] + FIRST_CODE) << 21 | 1 << 20
                line[i] = np.int32(middle).view(np.float32)
        else:
            earlier = scales[(row % BLOCK or BLOCK * np.int64(groups.rows[row])) * width :]
            for i in range(width):
                line[i] = earlier[i]


@kernel
def classify(context: PlaneContext, trust: np.int64) -> None:
    _, logs, scales, classes = context
    for i in range(len(scales)):
        classes[i] = class_of(scales[i] * boost(logs[i], trust), _LAST_CLASS)


@kernel
def update_activity(
    context: PlaneContext, points: Array, trust: np.int64, n_earlier: np.int64
) -> None:
    """Take a coded plane's lattice points into the activity."""
    padded, logs, scales, _ = context
    width = (len(padded) - len(scales)) // 2
    activity, rate = padded[width:], np.float32(max(8, 64 // int(n_earlier + 3)) / 64)
    for i in range(len(scales)):
        expected, point = scales[i] * boost(logs[i], trust), np.float32(abs(points[i]))
        # A zero was probably a little under a half, and says nothing if less was expected.
        seen = larger(point, smaller(expected, np.float32(0.375)))
        evidence = larger(expected, np.float32(0.25) * point)
        weight = rate * smaller(np.float32(1.5) * evidence * evidence, np.float32(1))
        moved = activity[i] + weight * (seen / scales[i] - activity[i])
        activity[i] = smaller(larger(moved, _LEAST), _MOST)
    phase = (width + 3) // BLOCK
    above, left, right, below = padded, padded[width - phase :], activity[phase:], activity[width:]
    for i in range(len(scales)):
        around = (above[i] + below[i]) + (left[i] + right[i])
        blend = np.float32(0.625) * activity[i] + np.float32(0.09375) * around
        logs[i] = np.int32(np.float32(blend).view(np.int32) - _ONE) >> 3


@cache
def slots(shape: int) -> Array:
    """(tables, symbols): how many of a table's 4,096 slots each symbol has."""
    paired = [_counts(shape, table // 2, table % 2) for table in range(FIRST_SHIFTED)]
    return np.array(paired + paired[-8::2] * ((N_TABLES - FIRST_SHIFTED) // 4))


@cache
def shape_tables() -> rans.RansTables:
    """The tables of every shape, one shape after another."""
    return rans.tabulate(np.concatenate([slots(shape) for shape in range(len(SHAPES))]))


def _counts(shape: int, number: int, odd: int) -> list[int]:
    freedom, spread, least_zero = SHAPES[shape]
    # All in units of 2⁻¹⁶. What is quantised has less variance than what it stands for.
    code = number + 2
    mean = (9 + 2 * (code % 4)) << (code // 4 + 10)
    variance = spread * mean**2 >> 22
    variance = variance**2 // (variance + 13000)
    width, power = freedom * variance, (freedom + 1) // 2
    weights = [
        (width**power << 32) // (width + (max(2 * k - odd, 0) ** 2 << 16)) ** power
        for k in range(MIDDLE)
    ]
    if odd:  # Where values are large, ±1 serve better than this zero between them.
        weights[0] = min(weights[0], (least_zero << 26) + (19000**2 << 32) // variance**2)
    total = 2 * sum(weights) - weights[0]
    side = [(2 * TOTAL * weight + total) // (2 * total) for weight in weights[1:]]
    side[0] = max(side[0], 1)
    escape = 1 + side[-1] * (MIDDLE // freedom)
    zero = TOTAL - 2 * sum(side) - escape
    # What rounding leaves over goes to the zero, unless that is rare and would be starved.
    while zero < max(1, TOTAL * weights[0] // total // 2):
        side[0], zero = side[0] - 1, zero + 2
    return [escape, *side[::-1], zero, *side]


def unpack_planes(
    fields: Fields, n_rows: int, n_columns: int, n_planes: int
) -> tuple[Array, float]:
    """The (rows, cols, A) values, A ≤ `n_planes`, and the step. The caller limits the sizes."""
    (step,) = fields.unpack(STEP_FIELD)
    count, double = divmod(take_varint(fields), 2)
    least, most = (LEAST_STEP, MOST_STEP) if double else SINGLE_STEPS
    ensure(least <= step <= most, "its step is out of range")
    ensure(count <= n_planes, "it has more planes than measurements")
    precision, n_pixels = np.dtype("f8" if double else "f4"), n_rows * n_columns
    if not count:
        return np.zeros((n_rows, n_columns, 0), precision), step
    codes = np.cumsum(unpack_integers(fields, int(activity_patches(n_rows, n_columns).max()) + 1))
    ensure(-PATCH_REACH <= codes.min() <= codes.max() <= PATCH_REACH, "its activity is too large")
    kinds, groups = np.cumsum(unpack_integers(fields, count)), groups_of(n_rows, n_columns)
    numbers = np.flatnonzero(kinds)
    settings = _unpack_settings(fields, kinds[numbers], groups.n_groups)
    planes = np.empty((numbers.max(initial=-1) + 1, n_pixels), precision)
    decoder = rans.RansDecoder.start(shape_tables(), fields)
    _take_planes(
        decoder,
        planes,
        numbers,
        settings,
        PlaneContext.start(codes, n_rows, n_columns),
        groups,
        np.empty(count_lanes(n_pixels), f"i{precision.itemsize}"),
    )
    decoder.finish()
    return to_images(planes, kinds, n_columns, LATTICE * step), step


def to_images(planes: Array, kinds: Array, width: int, unit: float) -> Array:
    """(rows, cols, planes) in place of the split planes' lattice points."""
    height = planes.shape[1] // width
    inverse = lapped.Transform.of(height, width, planes.dtype, inverse=True)
    _to_images(planes, kinds, inverse, planes.dtype.type(unit))
    return planes.reshape(len(planes), height, width).transpose(1, 2, 0)


@kernel
def _to_images(planes: Array, kinds: Array, inverse: lapped.Transform, unit: float) -> None:
    points = np.empty(planes.shape[1], planes.dtype)
    for index in range(len(planes)):
        image, kind = planes[index], kinds[index]
        for i in range(len(points)):
            points[i] = 0 if kind == ZERO else image[i]
        if kind == TRANSFORMED:
            lapped.mix(points, inverse)
        lapped.polyphase(image, points, inverse.width, unit, True)


def pack_settings(codes: Array, kinds: Array, settings: Array) -> bytes:
    """Delta-coded: each setting against the plane before, and each level against the last."""
    heads = np.diff(settings[:, TRUST : LEVELS + 1], axis=0, prepend=0)
    levels = np.diff(settings[settings[:, KIND] == TRANSFORMED, LEVELS:])
    changes = np.concatenate([heads.T.ravel(), levels.T.ravel()])
    parts = np.diff(codes, prepend=0), np.diff(kinds, prepend=0), changes
    return b"".join(map(pack_integers, parts))


def _unpack_settings(fields: Fields, kinds: Array, n_groups: int) -> Array:
    settings = np.zeros((len(kinds), LEVELS + n_groups), np.int64)
    transformed = kinds == TRANSFORMED
    n_heads, shape = LEVELS * len(kinds), (n_groups - 1, int(transformed.sum()))
    heads, levels = np.split(unpack_integers(fields, n_heads + math.prod(shape)), [n_heads])
    settings[:, KIND] = kinds
    settings[:, TRUST : LEVELS + 1] = np.cumsum(heads.reshape(LEVELS, -1).T, axis=0)
    settings[transformed, LEVELS + 1 :] = levels.reshape(shape).T
    settings[:, LEVELS:] = np.cumsum(settings[:, LEVELS:], axis=1)
    limits = [TRANSFORMED, FULL_TRUST, len(SHAPES) - 1, *[N_LEVELS - 1] * n_groups]
    ensure(((settings >= 0) & (settings <= limits)).all(), "its planes' settings are out of range")
    return settings


def count_lanes(n_pixels: int) -> int:
    """As many as leave each machine 64 values, since one that ends early wastes its foresight."""
    return min(MOST_LANES, 1 << (n_pixels >> 7).bit_length())


@kernel
def next_state(state: np.int32, index: np.int32) -> np.int32:
    """The next state. The lowest bit of a state says whether it uses the odd quantiser."""
    return np.int32((state >> 1) ^ (-(state & 1) & 5) ^ ((index & 1) << 1))


@kernel
def _take_planes(
    decoder: rans.RansDecoder,
    planes: Array,
    coded: Array,
    settings: Array,
    context: PlaneContext,
    groups: FrequencyGroups,
    indices: Array,
) -> None:
    """Fill the `coded` planes with lattice points. `indices` is scratch, an entry for a lane."""
    n_lanes, number = len(indices), planes.dtype.type
    states, numbers = np.empty(n_lanes, np.int32), np.empty(n_lanes, np.uint16)
    for index in range(len(coded)):
        values, chosen = planes[coded[index]], settings[index]
        spread_levels(chosen[LEVELS:], groups, context.scales)
        classify(context, chosen[TRUST])
        shape, states[:] = chosen[SHAPE], 0
        for start in range(0, len(values), n_lanes):
            row, classes = values[start : start + n_lanes], context.classes[start:]
            for i in range(len(row)):
                numbers[i] = table_of(shape, classes[i], np.int32(states[i] & 1))
            rans.take_run(decoder, numbers, indices[: len(row)])
            for i in range(len(row)):
                signed = number(indices[i])
                point = max(number(2) * abs(signed) - number(np.int32(states[i] & 1)), number(0))
                row[i] = np.copysign(point, signed)
                states[i] = next_state(states[i], np.int32(indices[i]))
        update_activity(context, values, chosen[TRUST], np.int64(index))
