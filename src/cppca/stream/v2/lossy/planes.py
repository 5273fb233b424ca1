"""Lossy coding of a stack of images, such as the principal components of some rows of a cube."""

import math
import struct
from functools import cache
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.stream.fields import Fields, ensure
from cppca.stream.v2.entropy.frequencies import RansTables
from cppca.stream.v2.entropy.rans import RansDecoder, RansEncoder
from cppca.stream.v2.entropy.series import pack_integers, take_varint, unpack_integers, varint
from cppca.stream.v2.lossy import lapped
from cppca.stream.v2.lossy.choices import first_activity, rough_costs
from cppca.stream.v2.lossy.contexts import (
    FULL_TRUST,
    N_LEVELS,
    PATCH_REACH,
    Scratch,
    groups_of,
    patches,
)
from cppca.stream.v2.lossy.loops import (
    KIND,
    LEVELS,
    PLAIN,
    TRANSFORMED,
    TRUST,
    ZERO,
    put_planes,
    take_planes,
)
from cppca.stream.v2.lossy.shapes import SHAPES, shape_tables
from cppca.stream.v2.lossy.trellis import LATTICE, cost_table, count_lanes

#: A plane whose variance is under this many squared steps is not coded, unless it has a spike.
FAINT = 0.03
#: Steps lie between these, so that every square is finite.
LEAST_STEP, MOST_STEP = 1e-150, 1e40
_STEP = struct.Struct("<d")
# A value this many times a faint plane's spread, which is 4 steps, makes it worth trying.
_SPIKE = 23
# The most steps that a value may span, in double and in single precision; and the steps that
# single precision can square.
_DOUBLE_RANGE, _SINGLE_RANGE, _SINGLE_STEPS = 2.0**44, 2.0**17, (1e-12, 1e12)
# The squared error that a plane must remove to be worth its settings, for each level and pixel.
_LEVEL_PRICE, _PIXEL_PRICE = 4.0, 0.01


class CodedPlanes(NamedTuple):
    payload: bytes
    #: (rows, cols, A): what the payload decodes to. The planes from A on are zero.
    decoded: Array
    #: The summed squared error of each plane that was given.
    errors: Array
    #: The step that was used: the one asked for, unless the values cannot resolve it.
    step: float


def pack_planes(
    values: Array, step: float, *, faint: float = 0.0, numbers: Array | None = None
) -> CodedPlanes:
    """Code finite (rows, cols, planes) floats, which leaves an RMS error of 0.3 step or less.

    A plane whose variance is under `faint` is left out, unless it has a spike. With rising
    `numbers`, these are just some of the planes, and the others are zero.
    It is quickest if each plane is contiguous in memory, as those of the result are.
    """
    height, width, n_planes = values.shape
    flat = np.ascontiguousarray(values.transpose(2, 0, 1)).reshape(n_planes, height * width)
    peaks = np.maximum(flat.max(axis=1), -flat.min(axis=1))
    peak = float(peaks.max(initial=0))
    step = min(max(step, peak / _DOUBLE_RANGE, LEAST_STEP), MOST_STEP)
    single = peak < _SINGLE_RANGE * step and _SINGLE_STEPS[0] < step < _SINGLE_STEPS[1]
    flat = flat.astype(np.float32 if single else np.float64, copy=False)
    errors, faint = np.vecdot(flat, flat).astype(np.float64), max(faint, FAINT * step**2)
    wanted = (errors > faint * height * width) | (peaks > _SPIKE * math.sqrt(faint))
    # The first plane is tried however faint, since a smooth image packs into a few coefficients.
    wanted[:1] = peaks[:1] > 0
    tried, unit = np.flatnonzero(wanted), LATTICE * step
    planes = lapped.deal(flat.reshape(n_planes, height, width), tried, 1 / unit)
    misses = errors[tried] / unit**2
    codes, settings, data = _quantise(planes, misses, width)
    errors[tried] = misses * unit**2

    numbers, coded = tried if numbers is None else numbers[tried], settings[:, KIND] != ZERO
    if not coded.all():
        planes, settings, numbers = planes[coded], settings[coded], numbers[coded]
    kinds = np.zeros(numbers.max(initial=-1) + 1, np.int64)
    kinds[numbers] = settings[:, KIND]
    payload = _STEP.pack(step) + varint(2 * len(kinds) + (not single))
    if len(kinds):
        parts = np.diff(codes, prepend=0), np.diff(kinds, prepend=0), _as_changes(settings)
        payload += b"".join(map(pack_integers, parts)) + data
    return CodedPlanes(payload, _images(planes, settings, numbers, width, unit), errors, step)


def _quantise(planes: Array, errors: Array, width: int) -> tuple[Array, Array, bytes]:
    """Move dealt planes to lattice points, and their energies to errors.

    Gives the codes of the patches, the planes' settings, and the coded data.
    """
    n_pixels = planes.shape[1]
    groups, plain = groups_of(n_pixels // width, width), planes.copy()
    lapped.transform(planes, np.ones(len(planes), bool), width)
    better = rough_costs(plain) <= rough_costs(planes)
    planes[better] = plain[better]
    settings = np.zeros((len(planes), LEVELS + groups.n_groups), np.int64)
    settings[:, KIND] = np.where(better, PLAIN, TRANSFORMED)
    codes, sizes = first_activity(planes, groups)
    encoder = RansEncoder.start(shape_tables(), planes.size)
    put_planes(
        tuple(encoder._replace(tables=tables) for tables in _tables()),
        planes,
        settings,
        Scratch.start(codes, n_pixels // width, width),
        groups,
        sizes,
        cost_table().reshape(len(SHAPES), -1),
        np.empty(n_pixels, f"i{planes.itemsize}"),
        count_lanes(n_pixels),
        errors,
        _LEVEL_PRICE * settings.shape[1] + _PIXEL_PRICE * n_pixels,
    )
    return codes, settings, encoder.finish()


def unpack_planes(
    fields: Fields, n_rows: int, n_columns: int, n_planes: int
) -> tuple[Array, float]:
    """The (rows, cols, A) values, A ≤ `n_planes`, and the step. The caller limits the sizes."""
    (step,) = fields.unpack(_STEP)
    count, double = divmod(take_varint(fields), 2)
    least, most = (LEAST_STEP, MOST_STEP) if double else _SINGLE_STEPS
    ensure(least <= step <= most, "its step is out of range")
    ensure(count <= n_planes, "it has more planes than measurements")
    precision, n_pixels = np.dtype("f8" if double else "f4"), n_rows * n_columns
    if not count:
        return np.zeros((n_rows, n_columns, 0), precision), step
    codes = np.cumsum(unpack_integers(fields, int(patches(n_rows, n_columns).max()) + 1))
    ensure(-PATCH_REACH <= codes.min() <= codes.max() <= PATCH_REACH, "its activity is too large")
    kinds, groups = np.cumsum(unpack_integers(fields, count)), groups_of(n_rows, n_columns)
    numbers = np.flatnonzero(kinds)
    settings = _unpack_settings(fields, kinds[numbers], groups.n_groups)
    planes, decoder = (
        np.empty((len(numbers), n_pixels), precision),
        RansDecoder.start(shape_tables(), fields),
    )
    take_planes(
        tuple(decoder._replace(tables=tables) for tables in _tables()),
        planes,
        settings,
        Scratch.start(codes, n_rows, n_columns),
        groups,
        np.empty(count_lanes(n_pixels), f"i{precision.itemsize}"),
    )
    decoder.finish()
    return _images(planes, settings, numbers, n_columns, LATTICE * step), step


def _images(planes: Array, settings: Array, numbers: Array, width: int, unit: float) -> Array:
    lapped.transform(planes, settings[:, KIND] == TRANSFORMED, width, inverse=True)
    return lapped.gather(planes, numbers, width, unit).transpose(1, 2, 0)


@cache
def _tables() -> list[RansTables]:
    """Each shape's own part of the tables."""
    parts = [np.split(array, len(SHAPES)) for array in shape_tables()]
    return [RansTables(*arrays) for arrays in zip(*parts, strict=True)]


def _as_changes(settings: Array) -> Array:
    """Each setting as its change from the plane before, and each level from the one before it."""
    heads = np.diff(settings[:, TRUST : LEVELS + 1], axis=0, prepend=0)
    levels = np.diff(settings[settings[:, KIND] == TRANSFORMED, LEVELS:])
    return np.concatenate([heads.T.ravel(), levels.T.ravel()])


def _unpack_settings(fields: Fields, kinds: Array, n_groups: int) -> Array:
    settings, transformed = (
        np.zeros((len(kinds), LEVELS + n_groups), np.int64),
        kinds == TRANSFORMED,
    )
    n_heads, shape = LEVELS * len(kinds), (n_groups - 1, int(transformed.sum()))
    heads, levels = np.split(unpack_integers(fields, n_heads + math.prod(shape)), [n_heads])
    settings[:, KIND] = kinds
    settings[:, TRUST : LEVELS + 1] = np.cumsum(heads.reshape(LEVELS, -1).T, axis=0)
    settings[transformed, LEVELS + 1 :] = levels.reshape(shape).T
    settings[:, LEVELS:] = np.cumsum(settings[:, LEVELS:], axis=1)
    limits = [TRANSFORMED, FULL_TRUST, len(SHAPES) - 1, *[N_LEVELS - 1] * n_groups]
    ensure(((settings >= 0) & (settings <= limits)).all(), "its planes' settings are out of range")
    return settings
