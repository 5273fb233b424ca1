"""The bytes of a stack of images, such as the principal components of some rows of a cube.

Values are trellis-coded. There are two quantisers on a lattice of integers: the even points, and
the odd points with zero. A machine of eight states chooses between them, by the parities of the
indices so far.
"""

import math
import struct
from functools import cache

import numpy as np

from cppca.arrays import Array
from cppca.stream.fields import Fields, ensure
from cppca.stream.jit import kernel
from cppca.stream.v2.entropy.frequencies import RansTables
from cppca.stream.v2.entropy.rans import RansDecoder, take_run
from cppca.stream.v2.entropy.series import pack_integers, take_varint, unpack_integers
from cppca.stream.v2.lossy import contexts, lapped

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
    codes = np.cumsum(
        unpack_integers(fields, int(contexts.activity_patches(n_rows, n_columns).max()) + 1)
    )
    ensure(
        -contexts.PATCH_REACH <= codes.min() <= codes.max() <= contexts.PATCH_REACH,
        "its activity is too large",
    )
    kinds, groups = np.cumsum(unpack_integers(fields, count)), contexts.groups_of(n_rows, n_columns)
    numbers = np.flatnonzero(kinds)
    settings = _unpack_settings(fields, kinds[numbers], groups.n_groups)
    planes = np.empty((len(numbers), n_pixels), precision)
    decoder = RansDecoder.start(contexts.shape_tables(), fields)
    _take_planes(
        tuple(decoder._replace(tables=tables) for tables in tables_by_shape()),
        planes,
        settings,
        contexts.PlaneContext.start(codes, n_rows, n_columns),
        groups,
        np.empty(count_lanes(n_pixels), f"i{precision.itemsize}"),
    )
    decoder.finish()
    return to_images(planes, settings, numbers, n_columns, LATTICE * step), step


def to_images(planes: Array, settings: Array, numbers: Array, width: int, unit: float) -> Array:
    """(rows, cols, A), from the lattice points of the planes with these numbers."""
    lapped.transform(planes, settings[:, KIND] == TRANSFORMED, width, inverse=True)
    return lapped.merge(planes, numbers, width, unit).transpose(1, 2, 0)


@cache
def tables_by_shape() -> list[RansTables]:
    """Each shape's own part of the tables."""
    parts = [np.split(array, len(contexts.SHAPES)) for array in contexts.shape_tables()]
    return [RansTables(*arrays) for arrays in zip(*parts, strict=True)]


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
    limits = [
        TRANSFORMED,
        contexts.FULL_TRUST,
        len(contexts.SHAPES) - 1,
        *[contexts.N_LEVELS - 1] * n_groups,
    ]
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
    decoders: tuple[RansDecoder, ...],
    planes: Array,
    settings: Array,
    context: contexts.PlaneContext,
    groups: contexts.FrequencyGroups,
    indices: Array,
) -> None:
    """Fill `planes` with lattice points. `indices` is scratch with an entry for each lane."""
    n_lanes, number = len(indices), planes.dtype.type
    states, numbers = np.empty(n_lanes, np.int32), np.empty(n_lanes, np.uint16)
    for index in range(len(planes)):
        values, chosen = planes[index], settings[index]
        contexts.spread_levels(chosen[LEVELS:], groups, context.scales)
        contexts.classify(context, chosen[TRUST])
        decoder = decoders[chosen[SHAPE]]
        for i in range(n_lanes):
            states[i] = 0
        for start in range(0, len(values), n_lanes):
            row, classes = values[start : start + n_lanes], context.classes[start:]
            for i in range(len(row)):
                numbers[i] = contexts.table_of(classes[i], np.int32(states[i] & 1))
            take_run(decoder, numbers, indices[: len(row)])
            for i in range(len(row)):
                signed = number(indices[i])
                point = max(number(2) * abs(signed) - number(np.int32(states[i] & 1)), number(0))
                row[i] = np.copysign(point, signed)
                states[i] = next_state(states[i], np.int32(indices[i]))
        contexts.update_activity(context, values, chosen[TRUST], np.int64(index))
