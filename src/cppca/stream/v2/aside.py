"""The bytes of what a tile sets aside: fills, constant bands and single samples, bit for bit."""

import math
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.screening.aside import MAX_FILLS, SetAside
from cppca.stream.fields import Fields, ensure
from cppca.stream.v2.entropy.series import pack_changes, take_varint, unpack_changes, varint

_FILLS, _CONSTANTS, _SAMPLES, _FLAGGED = 1, 2, 4, 8


def pack_aside(aside: SetAside, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    """Of a (rows, cols, bands) tile: everything but the flagged bands' values and the limits."""
    parts = {}
    if len(aside.fills):
        fills = _pack_samples(aside.fills, dtype)
        parts[_FILLS] = varint(len(aside.fills)) + fills + _pack_labels(aside.labels)
    if aside.constant_bands.size:
        parts[_CONSTANTS] = _pack_set(aside.constant_bands) + _pack_samples(aside.constants, dtype)
    if aside.positions.size:
        parts[_SAMPLES] = _pack_scattered(aside, shape, dtype)
    if aside.flagged_bands.size:
        parts[_FLAGGED] = _pack_set(aside.flagged_bands)
    return bytes([sum(parts)]) + b"".join(parts.values())


def unpack_aside(fields: Fields, shape: tuple[int, ...], dtype: np.dtype[Any]) -> SetAside:
    n_pixels, n_bands = shape[0] * shape[1], shape[2]
    (present,) = fields.take(1)
    ensure(present < 2 * _FLAGGED, "it sets aside something unknown")
    found: dict[str, Any] = {}
    if present & _FILLS:
        n_fills = take_varint(fields)
        ensure(0 < n_fills <= MAX_FILLS, "it has too many fills")
        found["fills"] = _unpack_samples(fields, n_fills * n_bands, dtype).reshape(-1, n_bands)
        found["labels"] = _unpack_labels(fields, n_pixels, n_fills)
    if present & _CONSTANTS:
        bands = found["constant_bands"] = _unpack_set(fields, n_bands)
        found["constants"] = _unpack_samples(fields, len(bands), dtype)
    if present & _SAMPLES:
        found["positions"], found["samples"] = _unpack_scattered(fields, math.prod(shape), dtype)
    if present & _FLAGGED:
        found["flagged_bands"] = _unpack_set(fields, n_bands)
    return SetAside(**found)


def _pack_scattered(aside: SetAside, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    """The samples' places, as a table of some width read down its columns, and their values.

    A width of 1 lists spectrum by spectrum, a pixel's samples image by image, and a whole row's
    down the tile's columns, as dead detector elements lie.
    """
    size, widths, turned = math.prod(shape), (1, shape[2], shape[1] * shape[2]), {}
    for width in widths:
        row, column = np.divmod(aside.positions, width)
        turned[width] = column * (size // width) + row
    width = min(widths, key=lambda width: _count_runs(turned[width], size))
    order = np.argsort(turned[width], kind="stable")
    places = _pack_set(turned[width][order])
    return varint(width) + places + _pack_samples(aside.samples[order], dtype)


def _unpack_scattered(fields: Fields, size: int, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    width = take_varint(fields)
    ensure(width and size % width == 0, "it lists samples in an impossible order")
    column, row = np.divmod(_unpack_set(fields, size), size // width)
    positions = row * width + column
    order = np.argsort(positions, kind="stable")
    return positions[order], _unpack_samples(fields, len(order), dtype)[order]


def _count_runs(members: Array, size: int) -> int:
    present = np.zeros(size + 1, bool)
    present[members] = True
    return int(np.count_nonzero(~present[members + 1]))


def _pack_set(members: Array) -> bytes:
    """Increasing numbers, run-length coded: the gap before each run, and its length."""
    firsts = np.flatnonzero(np.diff(members, prepend=-2) != 1)
    lengths = np.diff(firsts, append=len(members))
    gaps = np.diff(members, prepend=-1)[firsts] - 1
    return varint(len(firsts)) + pack_changes(gaps) + pack_changes(lengths - 1)


def _unpack_set(fields: Fields, size: int) -> Array:
    n_runs = take_varint(fields)
    ensure(0 < n_runs <= size, "it sets aside more than it holds")
    gaps, lengths = _unpack_counts(fields, n_runs, size), _unpack_counts(fields, n_runs, size) + 1
    ensure(gaps.sum() + lengths.sum() <= size, "it sets aside more than it holds")
    members: Array = np.repeat(np.cumsum(gaps), lengths) + np.arange(lengths.sum())
    return members


def _pack_labels(labels: Array) -> bytes:
    firsts = np.flatnonzero(np.diff(labels.astype(np.int64), prepend=-1))
    lengths = np.diff(firsts, append=len(labels))
    return varint(len(firsts)) + pack_changes(labels[firsts]) + pack_changes(lengths - 1)


def _unpack_labels(fields: Fields, n_pixels: int, n_fills: int) -> Array:
    n_runs = take_varint(fields)
    ensure(n_runs <= n_pixels, "its fills do not match its pixels")
    labels = _unpack_counts(fields, n_runs, n_fills)
    lengths = _unpack_counts(fields, n_runs, n_pixels) + 1
    ensure(lengths.sum() == n_pixels, "its fills do not match its pixels")
    return np.repeat(labels.astype(np.uint8), lengths)


def _pack_samples(samples: Array, dtype: np.dtype[Any]) -> bytes:
    return pack_changes(np.ascontiguousarray(samples, dtype).ravel().view(f"i{dtype.itemsize}"))


def _unpack_samples(fields: Fields, count: int, dtype: np.dtype[Any]) -> Array:
    return unpack_changes(fields, count).astype(f"i{dtype.itemsize}").view(dtype)


def _unpack_counts(fields: Fields, count: int, most: int) -> Array:
    counts = unpack_changes(fields, count)
    ensure(((counts >= 0) & (counts <= most)).all(), "it sets aside more than it holds")
    return counts
