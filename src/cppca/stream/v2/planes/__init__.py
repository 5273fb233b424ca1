"""Lossy coding of a stack of images, such as the principal components of some rows of a cube."""

import struct
from functools import cache
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.stream.fields import Fields, ensure
from cppca.stream.v2.entropy import Decoder, Encoder
from cppca.stream.v2.frequencies import Tables
from cppca.stream.v2.planes import lapped
from cppca.stream.v2.planes.choices import first_activity, rough_costs
from cppca.stream.v2.planes.contexts import (
    FULL_TRUST,
    N_LEVELS,
    PATCH_REACH,
    Scratch,
    groups_of,
    patches,
)
from cppca.stream.v2.planes.loops import (
    KIND,
    LEVELS,
    PLAIN,
    TRANSFORMED,
    ZERO,
    put_planes,
    take_planes,
)
from cppca.stream.v2.planes.shapes import SHAPES, shape_tables
from cppca.stream.v2.planes.trellis import LATTICE, cost_table, count_lanes
from cppca.stream.v2.series import pack_integers, take_varint, unpack_integers, varint

#: A plane whose variance is under this many squared steps is not coded, unless it has a spike.
FAINT = 0.05
#: Steps lie between these, so that every square is finite.
LEAST_STEP, MOST_STEP = 1e-150, 1e100
_STEP = struct.Struct("<d")
# A value this many steps from zero makes a faint plane worth trying.
_SPIKE = 4
# The most steps that a value may span, in double and in single precision; and the steps that
# single precision can square.
_DOUBLE_RANGE, _SINGLE_RANGE, _SINGLE_STEPS = 2.0**44, 2.0**17, (1e-12, 1e12)
# The squared error that a plane must remove to be worth its settings, for each level and pixel.
_LEVEL_PRICE, _PIXEL_PRICE = 4.0, 0.01


class CodedPlanes(NamedTuple):
    payload: bytes
    #: (rows, cols, A): what the payload decodes to. The planes from A on are zero.
    decoded: Array
    #: (planes,): each plane's summed squared error.
    errors: Array
    #: The step that was used: the one asked for, unless the values cannot resolve it.
    step: float


def pack_planes(values: Array, step: float) -> CodedPlanes:
    """Code finite (rows, cols, planes) floats, which leaves an RMS error of 0.3 step or less.

    It is quickest if each plane is contiguous in memory, as those of the result are.
    """
    height, width, n_planes = values.shape
    images = np.ascontiguousarray(values.transpose(2, 0, 1))
    flat = images.reshape(n_planes, height * width)
    peaks = np.maximum(flat.max(axis=1), -flat.min(axis=1))
    peak = float(peaks.max(initial=0))
    step = min(max(step, peak / _DOUBLE_RANGE, LEAST_STEP), MOST_STEP)
    single = peak < _SINGLE_RANGE * step and _SINGLE_STEPS[0] < step < _SINGLE_STEPS[1]
    flat = flat.astype(np.float32 if single else np.float64, copy=False)
    errors = np.vecdot(flat, flat).astype(np.float64)
    wanted = (errors > FAINT * step**2 * height * width) | (peaks > _SPIKE * step)
    # The first plane is tried however faint, since a smooth image packs into a few coefficients.
    wanted[:1] = peaks[:1] > 0
    count = int(np.flatnonzero(wanted).max(initial=-1)) + 1

    unit, groups = LATTICE * step, groups_of(height, width)
    settings = np.zeros((count, LEVELS + groups.n_groups), np.int64)
    planes = lapped.deal(flat[:count].reshape(count, height, width), 1 / unit)
    transformed = planes.copy()
    lapped.transform(transformed, wanted, width)
    plain = rough_costs(planes) <= rough_costs(transformed)
    transformed[plain], planes = planes[plain], transformed
    settings[:, KIND] = wanted[:count] * np.where(plain, PLAIN, TRANSFORMED)

    codes, sizes = first_activity(planes, groups)
    encoder = Encoder.start(shape_tables(), planes.size)
    misses = errors[:count] / unit**2
    put_planes(
        tuple(encoder._replace(tables=tables) for tables in _tables()),
        planes,
        settings,
        Scratch.start(codes, height, width),
        groups,
        sizes,
        cost_table().reshape(len(SHAPES), -1),
        np.empty(height * width, np.int32 if single else np.int64),
        count_lanes(height * width),
        misses,
        _LEVEL_PRICE * (LEVELS + groups.n_groups) + _PIXEL_PRICE * height * width,
    )
    errors[:count] = misses * unit**2
    count = int(np.flatnonzero(settings[:, KIND]).max(initial=-1)) + 1
    planes, settings = planes[:count], settings[:count]
    planes[settings[:, KIND] == ZERO] = 0
    payload = _STEP.pack(step) + varint(2 * count + (not single))
    if count:
        payload += (
            pack_integers(np.diff(codes, prepend=0)) + _pack_settings(settings) + encoder.finish()
        )
    return CodedPlanes(payload, _images(planes, settings, height, width, unit), errors, step)


def unpack_planes(
    fields: Fields, n_rows: int, n_columns: int, n_planes: int
) -> tuple[Array, float]:
    """The (rows, cols, A) values, A ≤ `n_planes`, and the step. The caller limits the sizes."""
    (step,) = fields.unpack(_STEP)
    count, double = divmod(take_varint(fields), 2)
    least, most = (LEAST_STEP, MOST_STEP) if double else _SINGLE_STEPS
    ensure(least <= step <= most, "its step is out of range")
    ensure(count <= n_planes, "it has more planes than measurements")
    planes = np.zeros((count, n_rows * n_columns), np.float64 if double else np.float32)
    if not count:
        return planes.reshape(n_rows, n_columns, 0), step
    groups = groups_of(n_rows, n_columns)
    codes = np.cumsum(unpack_integers(fields, int(patches(n_rows, n_columns).max()) + 1))
    ensure(
        -PATCH_REACH <= codes.min() <= codes.max() <= PATCH_REACH, "its activity is out of range"
    )
    settings = _unpack_settings(fields, count, groups.n_groups)
    decoder = Decoder.start(shape_tables(), fields)
    take_planes(
        tuple(decoder._replace(tables=tables) for tables in _tables()),
        planes,
        settings,
        Scratch.start(codes, n_rows, n_columns),
        groups,
        np.empty(count_lanes(n_rows * n_columns), np.int64 if double else np.int32),
    )
    decoder.finish()
    return _images(planes, settings, n_rows, n_columns, LATTICE * step), step


def _images(planes: Array, settings: Array, height: int, width: int, unit: float) -> Array:
    lapped.transform(planes, settings[:, KIND] == TRANSFORMED, width, inverse=True)
    return lapped.gather(planes, height, width, unit).transpose(1, 2, 0)


@cache
def _tables() -> list[Tables]:
    """Each shape's own part of the tables."""
    parts = [np.split(array, len(SHAPES)) for array in shape_tables()]
    return [Tables(*arrays) for arrays in zip(*parts, strict=True)]


def _pack_settings(settings: Array) -> bytes:
    """Each setting as its change from the plane before, and each level from the one before it."""
    coded = settings[settings[:, KIND] != ZERO]
    heads = np.diff(coded[:, KIND + 1 : LEVELS + 1], axis=0, prepend=0).T
    levels = np.diff(coded[coded[:, KIND] == TRANSFORMED, LEVELS:]).T
    kinds = np.diff(settings[:, KIND], prepend=0)
    return pack_integers(kinds) + pack_integers(np.concatenate([heads.ravel(), levels.ravel()]))


def _unpack_settings(fields: Fields, count: int, n_groups: int) -> Array:
    settings = np.zeros((count, LEVELS + n_groups), np.int64)
    settings[:, KIND] = kinds = np.cumsum(unpack_integers(fields, count))
    coded, transformed = kinds != ZERO, kinds == TRANSFORMED
    n_heads = LEVELS * int(coded.sum())
    changes = unpack_integers(fields, n_heads + (n_groups - 1) * int(transformed.sum()))
    settings[coded, KIND + 1 : LEVELS + 1] = np.cumsum(
        changes[:n_heads].reshape(LEVELS, -1).T, axis=0
    )
    settings[transformed, LEVELS + 1 :] = (
        changes[n_heads:].reshape(n_groups - 1, transformed.sum()).T
    )
    settings[:, LEVELS:] = np.cumsum(settings[:, LEVELS:], axis=1)
    limits = [TRANSFORMED, FULL_TRUST, len(SHAPES) - 1, *[N_LEVELS - 1] * n_groups]
    ensure(((settings >= 0) & (settings <= limits)).all(), "its planes' settings are out of range")
    return settings
