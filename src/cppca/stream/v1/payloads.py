"""A strip's measurements, and what it set aside, as a payload."""

import struct
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import MAX_ROW_SAMPLES, Array
from cppca.sensing.layout import Layout
from cppca.sensing.partitions import UNSENSED
from cppca.sensing.screening import MAX_FILLS, SetAside
from cppca.sensing.strips import Strip
from cppca.stream.fields import Fields, deflated, ensure, raw
from cppca.stream.v1 import transform
from cppca.stream.v1.entropy import SymbolReader, SymbolWriter
from cppca.stream.v1.quantiser import FAINT, quantise
from cppca.stream.v1.setup import MAX_MAGNITUDE, Setup

MAX_STRIP_SAMPLES = MAX_ROW_SAMPLES
_HEAD = struct.Struct("<dHB")
_EXTRAS = struct.Struct("<BBHHI")
# The most steps that a coefficient may span, in double and in single precision.
_DOUBLE_RANGE, _SINGLE_RANGE = 2.0**44, 2.0**21
# Distortions are stored as powers of √2 of the squared step.
_LEAST_LEVEL, _MOST_LEVEL = -80, 40


class Coded(NamedTuple):
    payload: bytes
    #: (measurements,): squared quantisation error, summed over the sensed pixels.
    errors: Array


def pack_strip(
    strip: Strip, energies: Array, setup: Setup, step: float, flagged_step: float
) -> Coded:
    """Quantise and code a strip that is in the basis of `setup`.

    `energies` are the summed squares of each plane.
    Bands flagged bad get `flagged_step` times their own standard deviation as their step.
    """
    n_rows, n_columns, _ = strip.values.shape
    vectors, aside, n_sensed = strip.vectors, strip.aside, strip.n_sensed
    errors = energies.copy()
    # No coefficient is larger than its whole plane.
    largest = float(np.sqrt(errors.max()))
    step = max(step, largest / _DOUBLE_RANGE)
    # The first plane is kept however faint, since a smooth image packs into a few coefficients.
    n_planes = int(np.flatnonzero(errors > FAINT * step**2 * n_sensed).max(initial=0)) + 1
    coefficients = transform.forward(strip.values[..., :n_planes], 1 / step)
    quantised = quantise(coefficients)
    errors[:n_planes] = quantised.errors * step**2
    if n_sensed < len(vectors):
        misses = transform.inverse(quantised.values - coefficients, n_rows, n_columns, step)
        errors[:n_planes] = np.square(misses[strip.assignment != UNSENSED]).sum(axis=0)
    n_planes = int(np.flatnonzero(quantised.classes.any(axis=1)).max(initial=-1)) + 1

    writer = SymbolWriter()
    distortion_codes = np.rint(
        2 * np.log2(errors / (max(1, n_sensed) * step**2) + 2.0 ** (_LEAST_LEVEL / 2))
    )
    writer.series(np.diff(np.minimum(distortion_codes, _MOST_LEVEL), prepend=0))
    writer.blocks(quantised.values[:n_planes], quantised.classes[:n_planes])
    scales = np.zeros((2, 0))
    if aside.flagged_bands.size:
        centres, spreads = aside.flagged.mean(axis=0), aside.flagged.std(axis=0)
        finest = 1 / 8 if setup.layout.dtype.kind != "f" else np.abs(centres) / _DOUBLE_RANGE
        steps = np.maximum(spreads * max(flagged_step, 1e-9), finest + 1e-300)
        images = (aside.flagged - centres).reshape(n_rows, n_columns, -1)
        writer.blocks(*quantise(transform.forward(images, 1 / steps), thrifty=False)[:2])
        scales = np.array([centres, steps])
    reach = max(
        np.abs(coefficients[:, :1]).max(initial=0), np.abs(setup.projection.offset).max() / step
    )
    single = vectors.dtype == np.float32 and reach < _SINGLE_RANGE
    extras = deflated(_pack_extras(strip, setup, scales))
    return Coded(_HEAD.pack(step, n_planes, not single) + extras + writer.finish(), errors)


def read_step(payload: bytes) -> float:
    return float(Fields(payload).unpack(_HEAD)[0])


def unpack_strip(payload: bytes, setup: Setup, rows: range) -> Strip:
    layout, n_measurements = setup.layout, setup.sensor.n_measurements
    n_rows, n_columns = len(rows), layout.n_columns
    n_samples = n_rows * n_columns * layout.n_bands
    ensure(0 < n_samples <= MAX_STRIP_SAMPLES, "its size is out of range")
    fields = Fields(payload)
    step, n_planes, double = fields.unpack(_HEAD)
    ensure(1e-150 < step < MAX_MAGNITUDE, "its step is out of range")
    ensure(n_planes <= n_measurements and double <= 1, "its header is out of range")
    extras = fields.inflated(16 * n_samples + 128 * layout.n_bands + _EXTRAS.size)
    aside, assignment, (centres, steps) = _unpack_extras(extras, layout, n_rows * n_columns)
    if assignment is None:
        assignment = setup.sensor.assignment(rows.start, n_rows, n_columns)
    ensure(((assignment >= 0) & (assignment < setup.sensor.n_partitions)).all(), "bad partitions")
    assignment = assignment.reshape(n_rows, n_columns)
    if len(aside.fills):
        assignment.ravel()[aside.labels > 0] = UNSENSED

    reader, n_blocks = SymbolReader(fields.rest()), transform.count_blocks(n_rows, n_columns)
    distortion_codes = np.cumsum(reader.series(n_measurements))
    ensure(
        ((distortion_codes >= _LEAST_LEVEL) & (distortion_codes <= _MOST_LEVEL)).all(),
        "bad distortions",
    )
    # Single precision is a promise of the encoder's, which is not taken on trust.
    reach = float(np.abs(setup.projection.offset).max())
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
    distortion = step**2 * 2 ** (distortion_codes / 2)
    return Strip(rows.start, values, assignment, setup.projection, distortion, aside)


def _pack_extras(strip: Strip, setup: Setup, scales: Array) -> bytes:
    aside, dtype = strip.aside, setup.layout.dtype
    usual = setup.sensor.assignment(strip.first_row, *strip.assignment.shape)
    assignment = np.where(strip.assignment == UNSENSED, usual, strip.assignment)
    unusual = not np.array_equal(assignment, usual)
    counts = [len(part) for part in (aside.fills, aside.constants, scales[0], aside.samples)]
    if not unusual and not any(counts):
        return b""
    gaps = np.diff(aside.positions, prepend=0).astype("<u4")
    parts: list[tuple[Array, Any]] = [
        (aside.fills, dtype),
        (aside.labels, "u1"),
        (aside.constant_bands, "u2"),
        (aside.constants, dtype),
        (aside.flagged_bands, "u2"),
        (scales, "f8"),
        (gaps.view(np.uint8).reshape(-1, 4).T, "u1"),  # Like bytes together deflate better.
        (aside.samples, dtype),
        (assignment if unusual else assignment[:0], "i2"),
    ]
    return _EXTRAS.pack(unusual, *counts) + b"".join(raw(*part) for part in parts)


def _unpack_extras(
    fields: Fields, layout: Layout, n_pixels: int
) -> tuple[SetAside, Array | None, Array]:
    """What was set aside, any unusual assignment, and the flagged bands' centres and steps."""
    if not fields:
        return SetAside(), None, np.zeros((2, 0))
    unusual, n_fills, n_constants, n_flagged, n_samples = fields.unpack(_EXTRAS)
    n_bands, dtype = layout.n_bands, layout.dtype
    ensure(n_fills <= MAX_FILLS and max(n_constants, n_flagged) <= n_bands, "bad counts")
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
