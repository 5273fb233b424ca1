"""Spectra to planes and back, when every band is kept and all pixels share one matrix.

These two products are most of the time that such a stream takes, so each works on a few hundred
pixels at once, which stay in cache from the product to the rounding.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array, slices, type_limits
from cppca.cube.validity import Validity
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import Projection, Strip
from cppca.stream.jit import kernel, larger, smaller
from cppca.stream.v2.lossy.basis import CompletedProjection

_CHUNK = 512
# Single precision holds every integer under this.
_EXACT = 1 << 24
# Planes of zeros are left out of the product if under this share of the planes remain.
_WORTH_GATHERING = 0.9
# Picking out bands takes about as long as a product with this many columns.
_WORTH_FACTORING = 128


class _Factors(NamedTuple):
    """Some columns of the matrix, as a low-rank update of the identity if that is cheaper."""

    #: (outputs, bands): the first `n_whole` columns, and then what corrects the others.
    dense: Array
    n_whole: int
    #: For each of the others: its band, and how much of each correction it loses.
    bands: Array
    shares: Array

    @classmethod
    def of(cls, projection: Projection, numbers: Array) -> "_Factors":
        assert isinstance(projection, CompletedProjection)
        basis = projection.basis
        axes, others = np.split(numbers, [np.searchsorted(numbers, basis.n_axes)])
        if len(others) < 2 * basis.n_axes + _WORTH_FACTORING:
            columns = projection.matrices[0].T[numbers]
            return cls(columns, len(numbers), others[:0], np.zeros((0, 0)))
        dense = np.vstack([basis.orthonormal.T[axes], basis.corrections.T])
        bands = basis.order[others]
        return cls(dense, len(axes), bands, basis.orthonormal[bands])


def to_planes(
    spectra: Array, sensor: Sensor, projection: Projection, precision: type[Any]
) -> Array:
    """(planes, pixels), from (pixels, bands)."""
    dense, n_whole, bands, shares = _Factors.of(projection, np.arange(sensor.n_bands))
    dense = np.ascontiguousarray(sensor.weighted(dense.T).T, precision)
    shares = np.ascontiguousarray(shares, precision)
    weights = sensor.weighted(np.ones((sensor.n_bands, 1)))[bands].astype(precision)
    planes = np.empty(spectra.shape[::-1], precision)
    # The spectra of fill pixels may be anything, and harm only their own values.
    with np.errstate(all="ignore"):
        for pixels in slices(len(spectra), _CHUNK):
            chunk, part = spectra[pixels].astype(precision, copy=False), planes[:, pixels]
            np.matmul(dense, chunk.T, out=part[: len(dense)])
            if bands.size:
                part[n_whole:] = (
                    chunk.take(bands, axis=1).T * weights - shares @ part[n_whole : len(dense)]
                )
        planes -= projection.measured_offset[0, :, None].astype(precision)
    return planes


def to_spectra(strip: Strip, sensor: Sensor, validity: Validity | None, out: Array) -> None:
    """Fill (pixels, bands) `out`, rounded and clipped to its type, with all that was set aside."""
    aside, precision = strip.aside, strip.values.dtype
    canvas = aside.canvas(out)
    limits = type_limits(canvas.dtype, precision)
    # Clipping to the tile's own range here saves a pass, if this precision holds it exactly.
    if (
        canvas is out
        and aside.limits
        and all(abs(end) < _EXACT and end == int(end) for end in aside.limits)
    ):
        limits, aside = np.array(aside.limits, precision), replace(aside, limits=None)
    if canvas.dtype == np.float16:  # Numba has no such type.
        _multiply(strip, sensor, limits, wider := np.empty(out.shape, precision))
        out[:] = wider
    else:
        _multiply(strip, sensor, limits, canvas)
    aside.restore(out, validity, canvas)


def _multiply(strip: Strip, sensor: Sensor, limits: Array | None, out: Array) -> None:
    vectors, projection, precision = strip.vectors, strip.projection, strip.values.dtype
    coded = np.flatnonzero(np.vecdot(vectors.T, vectors.T))
    if len(coded) < _WORTH_GATHERING * vectors.shape[1]:
        vectors = vectors.T[coded].T
    else:
        coded = np.arange(vectors.shape[1])
    dense, n_whole, bands, shares = _Factors.of(projection, coded)
    dense, shares = (np.ascontiguousarray(m, precision) for m in (sensor.unweighted(dense), shares))
    scales = sensor.unweighted(np.ones(sensor.n_bands))[bands].astype(precision)
    offset = sensor.unweighted(projection.offset).astype(precision)
    low, high = np.array([-np.inf, np.inf], precision) if limits is None else limits
    for pixels in slices(len(out), _CHUNK):
        whole, others = vectors[pixels, :n_whole], vectors[pixels, n_whole:]
        if bands.size:
            product = np.hstack([whole, -(others @ shares)]) @ dense
            product[:, bands] += others * scales
        else:
            product = whole @ dense
        _store(product, offset, low, high, out.dtype.kind != "f", out[pixels])


@kernel
def _store(product: Array, offset: Array, low: float, high: float, whole: bool, out: Array) -> None:
    for pixel in range(len(product)):
        values, target = product[pixel], out[pixel]
        for band in range(len(values)):
            value = smaller(larger(values[band] + offset[band], low), high)
            target[band] = np.rint(value) if whole else value
