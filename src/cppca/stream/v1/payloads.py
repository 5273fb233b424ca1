"""A strip's measurements, and what it set aside, from a version 1 payload."""

import struct
from dataclasses import replace

import numpy as np

from cppca.arrays import Array
from cppca.checks import MAX_ROW_SAMPLES
from cppca.screening.aside import SetAside
from cppca.sensing.layout import Layout
from cppca.sensing.partitions import UNSENSED
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import Projection, Strip
from cppca.stream.fields import MAX_MAGNITUDE, Fields, ensure
from cppca.stream.v1 import transform
from cppca.stream.v1.entropy import SymbolReader

_HEAD = struct.Struct("<dHB")
_MAX_FILLS = 8
_EXTRAS = struct.Struct("<BBHHI")
# The most steps that a coefficient may span in single precision.
_SINGLE_RANGE = 2.0**21
# Distortions are stored as powers of √2 of the squared step.
_LEAST_LEVEL, _MOST_LEVEL = -80, 40


def unpack_strip(
    payload: bytes, rows: range, layout: Layout, sensor: Sensor, projection: Projection
) -> tuple[Strip, float]:
    """The strip, and its step."""
    n_measurements = sensor.n_measurements
    n_rows, n_columns = len(rows), layout.n_columns
    n_samples = n_rows * n_columns * layout.n_bands
    ensure(0 < n_samples <= MAX_ROW_SAMPLES, "its size is out of range")
    fields = Fields(payload)
    step, n_planes, double = fields.unpack(_HEAD)
    ensure(1e-150 < step < MAX_MAGNITUDE, "its step is out of range")
    ensure(n_planes <= n_measurements and double <= 1, "its header is out of range")
    extras = fields.inflated(16 * n_samples + 128 * layout.n_bands + _EXTRAS.size)
    aside, assignment, (centres, steps) = _unpack_extras(extras, layout, n_rows * n_columns)
    if assignment is None:
        assignment = sensor.assignment(rows.start, n_rows, n_columns)
    ensure(((assignment >= 0) & (assignment < sensor.n_partitions)).all(), "bad partitions")
    assignment = assignment.reshape(n_rows, n_columns)
    if len(aside.fills):
        assignment.ravel()[aside.labels > 0] = UNSENSED

    reader, n_blocks = SymbolReader(fields.rest()), transform.count_blocks(n_rows, n_columns)
    levels = np.cumsum(reader.series(n_measurements))
    ensure(((levels >= _LEAST_LEVEL) & (levels <= _MOST_LEVEL)).all(), "bad distortions")
    # The encoder says whether single precision is enough, but the range is checked anyway.
    reach = float(np.abs(projection.offset).max())
    single = not double and 1e-15 < step < 1e15 and reach < step * _SINGLE_RANGE
    integers = reader.blocks(n_planes, n_blocks, np.float32 if single else np.float64)
    if single and max(integers.max(initial=0), -integers.min(initial=0)) > 8 * _SINGLE_RANGE:
        integers = integers.astype(np.float64)
    if len(steps):
        flagged = reader.blocks(len(steps), n_blocks, np.float64)
        flagged = transform.inverse(flagged, n_rows, n_columns, steps) + centres
        aside = replace(aside, flagged=flagged.reshape(-1, len(steps)))
    reader.finish()
    values = transform.inverse(integers, n_rows, n_columns, step)
    distortion = step**2 * 2 ** (levels / 2)
    return Strip(rows.start, values, assignment, projection, distortion, aside), step


def _unpack_extras(
    fields: Fields, layout: Layout, n_pixels: int
) -> tuple[SetAside, Array | None, Array]:
    """What was set aside, any unusual assignment, and the flagged bands' centres and steps."""
    if not fields:
        return SetAside(), None, np.zeros((2, 0))
    unusual, n_fills, n_constants, n_flagged, n_samples = fields.unpack(_EXTRAS)
    n_bands, dtype = layout.n_bands, layout.dtype
    ensure(n_fills <= _MAX_FILLS and max(n_constants, n_flagged) <= n_bands, "bad counts")
    fills = fields.array(n_fills * n_bands, dtype).reshape(n_fills, n_bands)
    labels = fields.array(n_pixels if n_fills else 0, "u1")
    constant_bands, constants = fields.array(n_constants, "u2"), fields.array(n_constants, dtype)
    flagged_bands = fields.array(n_flagged, "u2")
    scales = fields.array(2 * n_flagged, "f8").reshape(2, n_flagged)
    gaps = fields.array(4 * n_samples, "u1").reshape(4, n_samples).T.copy().view("<u4")
    positions, samples = np.cumsum(gaps, dtype=np.int64), fields.array(n_samples, dtype)
    assignment = fields.array(n_pixels, "i2") if unusual else None
    ensure(not fields and (labels <= n_fills).all(), "its masks do not match its header")
    ensure((constant_bands < n_bands).all() and (flagged_bands < n_bands).all(), "bad bands")
    ensure((positions < n_pixels * n_bands).all(), "it sets aside samples that it does not have")
    ensure((np.abs(scales) < MAX_MAGNITUDE).all(), "its flagged bands are out of range")
    aside = SetAside(fills, labels, constant_bands, constants, positions, samples, flagged_bands)
    return aside, assignment, scales
