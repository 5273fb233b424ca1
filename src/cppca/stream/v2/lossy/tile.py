"""The payload of a lossy tile: its measurements, what it set aside, and their errors."""

from dataclasses import replace

import numpy as np

from cppca.arrays import Array
from cppca.checks import MAX_MAGNITUDE
from cppca.sensing.layout import Layout
from cppca.sensing.strips import UNSENSED, Projection, Strip
from cppca.stream.fields import Fields, ensure, raw
from cppca.stream.v2.aside import pack_aside, unpack_aside
from cppca.stream.v2.entropy.series import pack_changes, unpack_changes
from cppca.stream.v2.error_map import unpack_errors
from cppca.stream.v2.lossy.planes import unpack_planes

_LIMITED, _LISTED, _BRIEF = 1, 2, 4
#: A flagged band's unit is stored in these parts of an octave, and its centre in those of the unit.
UNIT_CODES, CENTRE_PARTS = 8, 16
# The most steps that a value may span in single precision.
_SINGLE_RANGE = 2.0**16
# Distortions are stored as powers of √2 of the squared step.
_LEAST_CODE, _MOST_CODE = -80, 100


def pack_tile(strip: Strip, usual: Array, layout: Layout, step: float, coded: bytes) -> bytes:
    """`usual` is the sensor's pattern here. `coded` is the error map, planes and flagged bands."""
    aside = strip.aside
    shifts = np.where(strip.assignment == UNSENSED, 0, strip.assignment - usual.astype(np.int64))
    assert strip.distortion is not None
    codes = 2 * np.log2(strip.distortion / step**2 + 2.0 ** (_LEAST_CODE / 2))
    limits = np.array(aside.limits or (), layout.dtype)
    brief = _BRIEF * bool(aside.flagged_bands.size)
    return b"".join(
        [
            bytes([_LIMITED * bool(limits.size) + _LISTED * bool(shifts.any()) + brief]),
            pack_aside(aside, (*usual.shape, layout.n_bands), layout.dtype),
            raw(limits, layout.dtype),
            pack_changes(shifts.ravel()) if shifts.any() else b"",
            pack_changes(np.rint(np.minimum(codes, _MOST_CODE)).astype(np.int64)),
            coded,
        ]
    )


def unpack_tile(
    payload: bytes, rows: range, usual: Array, layout: Layout, projection: Projection
) -> tuple[Strip, float]:
    """The tile, and its step."""
    fields, (n_partitions, _, n_measurements) = Fields(payload), projection.matrices.shape
    (flags,), (n_rows, n_columns) = fields.take(1), usual.shape
    ensure(flags < 2 * _BRIEF, "it has unknown flags")
    aside = unpack_aside(fields, (*usual.shape, layout.n_bands), layout.dtype)
    if flags & _LIMITED:
        low, high = fields.array(2, layout.dtype)
        ensure(low <= high, "its range is empty")
        aside = replace(aside, limits=(low.item(), high.item()))
    assignment = usual
    if flags & _LISTED:
        listed = usual + unpack_changes(fields, usual.size).reshape(usual.shape)
        ensure(((listed >= 0) & (listed < n_partitions)).all(), "its partitions do not exist")
        assignment = listed.astype(usual.dtype)
    assignment.ravel()[np.flatnonzero(aside.labels)] = UNSENSED
    codes = unpack_changes(fields, n_measurements)
    ensure(((codes >= _LEAST_CODE) & (codes <= _MOST_CODE)).all(), "its distortions are too large")
    errors = unpack_errors(fields, n_rows, n_columns)
    values, step = unpack_planes(fields, n_rows, n_columns, n_measurements)
    if aside.flagged_bands.size:
        flagged = unpack_flagged(fields, usual.shape, aside.flagged_bands, bool(flags & _BRIEF))
        aside = replace(aside, flagged=flagged)
    ensure(not fields, "it is longer than its contents")
    distortion = step**2 * 2 ** (codes / 2)
    values = widened(values, step, projection)
    return Strip(rows.start, values, assignment, projection, distortion, aside, errors), step


def widened(values: Array, step: float, projection: Projection) -> Array:
    """Decoded planes in a precision that still resolves the step once the offset is added."""
    single = np.abs(projection.offset).max() < step * _SINGLE_RANGE
    return values if single else values.astype(np.float64)


def unpack_flagged(fields: Fields, shape: tuple[int, ...], bands: Array, brief: bool) -> Array:
    """(pixels, bands). Version 2 has no `brief` form: it gives each band four doubles."""
    if brief:
        limits, codes = fields.array(2, "f8"), unpack_changes(fields, len(bands))
        units = 2.0 ** np.clip(codes / UNIT_CODES, -1000, 500)
        centres = unpack_changes(fields, len(bands)) / CENTRE_PARTS * units
        scales = np.array(np.broadcast_arrays(centres, units, *limits))
    else:
        scales = fields.array(4 * len(bands), "f8").reshape(4, -1)
    ensure((np.abs(scales) < MAX_MAGNITUDE).all(), "its flagged bands are out of range")
    centres, units, lows, highs = scales
    values, _ = unpack_planes(fields, shape[0], shape[1], len(bands))
    values = np.pad(values, ((0, 0), (0, 0), (0, len(bands) - values.shape[2])))
    flagged: Array = np.clip(centres + units * values.reshape(-1, len(bands)), lows, highs)
    return flagged
