"""Spectra to planes and back, when every band is kept and all pixels share one matrix.

These two products are most of the time that such a stream takes, so each works on a few hundred
pixels at once, which stay in cache from the product to the rounding.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.sensing.partitions import type_limits
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import Projection, Strip
from cppca.stream.v2.clamps import larger, smaller
from cppca.stream.v2.compiled import loop

_CHUNK = 512
_EXACT = 1 << 24
# Planes of zeros are left out of the product if under this share of the planes remain.
_WORTH_GATHERING = 0.9


def to_planes(
    spectra: Array, sensor: Sensor, projection: Projection, numbers: Array, precision: type[Any]
) -> Array:
    """Some planes of (pixels, bands) stored spectra, as (planes, pixels)."""
    leading = projection.matrices[0][:, numbers]
    matrix = np.ascontiguousarray(sensor.weighted(leading).T, precision)
    planes = np.empty((len(matrix), len(spectra)), precision)
    # The spectra of fill pixels may be anything, and harm only their own values.
    with np.errstate(all="ignore"):
        for start in range(0, len(spectra), _CHUNK):
            chunk = spectra[start : start + _CHUNK].astype(precision, copy=False)
            np.matmul(matrix, chunk.T, out=planes[:, start : start + _CHUNK])
        planes -= (projection.offset @ leading).astype(precision)[:, None]
    return planes


def to_spectra(strip: Strip, sensor: Sensor, nodata: float | None, out: Array) -> None:
    """Fill (pixels, bands) `out`, rounded and clipped to its type, with all that was set aside."""
    aside, precision = strip.aside, strip.values.dtype
    limits = type_limits(out.dtype, precision)
    # Clipping to the tile's own range here saves a pass, if this precision holds it exactly.
    if aside.limits and all(abs(end) < _EXACT and end == int(end) for end in aside.limits):
        limits, aside = np.array(aside.limits, precision), replace(aside, limits=None)
    if out.dtype == np.float16:  # Numba has no such type.
        _multiply(strip, sensor, limits, wider := np.empty(out.shape, precision))
        out[:] = wider
    else:
        _multiply(strip, sensor, limits, out)
    aside.restore(out, nodata)


def _multiply(strip: Strip, sensor: Sensor, limits: Array | None, out: Array) -> None:
    vectors, projection, precision = strip.vectors, strip.projection, strip.values.dtype
    coded = np.flatnonzero(np.vecdot(vectors.T, vectors.T))
    if len(coded) < _WORTH_GATHERING * vectors.shape[1]:
        vectors = vectors.T[coded].T
    else:
        coded = np.arange(vectors.shape[1])
    leading = projection.matrices[0].T[coded]
    matrix = np.ascontiguousarray(sensor.unweighted(leading), precision)
    offset = sensor.unweighted(projection.offset).astype(precision)
    low, high = np.array([-np.inf, np.inf], precision) if limits is None else limits
    for start in range(0, len(out), _CHUNK):
        product = vectors[start : start + _CHUNK] @ matrix
        _store(product, offset, low, high, out.dtype.kind != "f", out[start : start + _CHUNK])


@loop
def _store(product: Array, offset: Array, low: float, high: float, whole: bool, out: Array) -> None:
    for pixel in range(len(product)):
        values, target = product[pixel], out[pixel]
        for band in range(len(values)):
            value = smaller(larger(values[band] + offset[band], low), high)
            target[band] = np.rint(value) if whole else value
