"""The offset and the spectral axes that make a sensor's measurements cheap to code.

When every band is kept, the products with them take most of a stream's time. So each works on a few
thousand pixels at once, which stay in cache from the product to the rounding.
"""

import struct
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from cppca.arrays import Array, slices, type_limits
from cppca.cube.validity import Validity
from cppca.errors import InputError, StreamError
from cppca.sensing.designs import orthonormalise, rotate_towards
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import Projection, Strip
from cppca.stream.fields import Fields, ensure
from cppca.stream.jit import kernel, larger, smaller
from cppca.stream.v2.entropy.series import pack_integers, take_varint, unpack_integers, varint
from cppca.stream.v2.lossy.planes import MOST_STEP, unpack_planes

#: More axes would seldom pay for themselves, and take long to make orthonormal.
MAX_BASIS_AXES = 320
_BASE = struct.Struct("<d")
# With less of some axis in the pivot bands, rounding would choose the completion.
_LEAST_PIVOT = 1e-6
_CHUNK = 2048
# Single precision holds every integer under this.
_EXACT = 1 << 24


@dataclass(frozen=True, eq=False)
class Basis:
    """An offset, and axes that the measurements are turned to follow.

    A sensor that measures every band needs no random matrix. Its axes take the place of some
    *pivot* bands, and each other band keeps a plane of its own, less what the axes explain. That
    keeps noisy bands and lone spikes apart, which random directions would spread.
    """

    #: The stored fields, without their length.
    body: bytes
    #: (bands,)
    offset: Array
    #: (axes, bands), of any length and only roughly orthogonal.
    axes: Array
    #: (bands,): the pivots, and then the other bands in the order of their planes. It is empty
    #: if the sensor is not invertible.
    order: Array

    @property
    def n_axes(self) -> int:
        return len(self.axes)

    @property
    def payload(self) -> bytes:
        return varint(len(self.body)) + self.body

    @classmethod
    def of_planes(cls, base: float, payload: bytes, planes: Array) -> "Basis":
        """Without an order, from coded planes of one row: the offset less `base`, and the axes."""
        spectra, body = planes[0].T.astype(np.float64), _BASE.pack(base) + payload
        return cls(body, base + spectra[:1].sum(axis=0), spectra[1:], np.zeros(0, np.int64))

    def ordered(self, pivots: Array, ranks: Array) -> "Basis":
        """With a pivot for each axis, and a rank for each other band; the highest come first."""
        pivots = np.sort(pivots)
        codes = np.concatenate([np.diff(pivots, prepend=-1) - 1, np.diff(ranks, prepend=0)])
        others = np.delete(np.arange(len(self.offset)), pivots)
        order = np.concatenate([pivots, others[np.argsort(-ranks, kind="stable")]])
        return Basis(self.body + pack_integers(codes), self.offset, self.axes, order)

    @classmethod
    def parse(cls, fields: Fields, sensor: Sensor) -> "Basis":
        body, n_bands = fields.take(take_varint(fields)), sensor.n_bands
        fields = Fields(body)
        (base,) = fields.unpack(_BASE)
        ensure(abs(base) < MOST_STEP, "its offset is out of range")
        most_axes = min(sensor.n_measurements, MAX_BASIS_AXES)
        planes, _ = unpack_planes(fields, 1, n_bands, 1 + most_axes)
        basis = cls.of_planes(base, b"", planes)
        if sensor.invertible:
            gaps, changes = np.split(unpack_integers(fields, n_bands), [basis.n_axes])
            ensure(((gaps >= 0) & (gaps < n_bands)).all(), "its pivots are out of range")
            ensure(gaps.sum() <= n_bands - len(gaps), "its pivots are out of range")
            basis = basis.ordered(np.cumsum(gaps + 1) - 1, np.cumsum(changes))
        ensure(not fields, "its basis is longer than it should be")
        return replace(basis, body=body)

    def projection(self, sensor: Sensor) -> Projection:
        """The sensor's measurements in this basis. Raises `StreamError` if there is none."""
        if sensor.invertible:
            shape = sensor.n_partitions, sensor.n_bands, sensor.n_bands
            axes, others = self.orthonormal, self.order[self.n_axes :]
            matrix = np.hstack([axes, -self.corrections @ axes[others].T])
            matrix[others, np.arange(self.n_axes, sensor.n_bands)] += 1
            matrices = matrix[None] if shape[0] == 1 else np.broadcast_to(matrix, shape)
            return Projection(matrices, self.offset)
        plain = sensor.projection
        room = 0 if sensor.deficient else sensor.n_measurements - plain.n_learned
        ensure(self.n_axes <= room, "it has more axes than measurements")
        try:
            matrices = rotate_towards(plain.matrices, plain.n_learned, self._unit_axes)
        except InputError:
            raise StreamError("its axes are not independent") from None
        return plain.with_basis(matrices, self.offset)

    @cached_property
    def orthonormal(self) -> Array:
        """The axes after Gram-Schmidt, as (bands, axes)."""
        try:
            return orthonormalise(self._unit_axes.T) if self.n_axes else self.axes.T
        except InputError:
            raise StreamError("its axes are not independent") from None

    @cached_property
    def corrections(self) -> Array:
        """(bands, axes): band n's plane follows its unit vector less this times row n of the axes.

        Of all the orthonormal completions, that one is nearest to the unit vectors.
        """
        axes, pivots = self.orthonormal, self.order[: self.n_axes]
        left, cosines, right = np.linalg.svd(axes[pivots])
        ensure((cosines > _LEAST_PIVOT).all(), "its pivots miss an axis")
        corrections: Array = axes @ (right.T / (1 + cosines) @ right)
        corrections[pivots] = left @ right
        return corrections

    @property
    def _unit_axes(self) -> Array:
        peaks = np.abs(self.axes).max(axis=1, keepdims=True)
        units: Array = self.axes / np.where(peaks > 0, peaks, 1)
        return units


def to_planes(
    spectra: Array, sensor: Sensor, projection: Projection, precision: type[Any]
) -> Array:
    """(planes, pixels), from (pixels, bands)."""
    matrix = np.ascontiguousarray(sensor.weighted(projection.matrices[0]).T, precision)
    planes = np.empty(spectra.shape[::-1], precision)
    offset = sensor.unweighted(projection.offset).astype(precision)
    # The spectra of fill pixels may be anything, and harm only their own values.
    with np.errstate(all="ignore"):
        for pixels in slices(len(spectra), _CHUNK):
            chunk = spectra[pixels].astype(precision)
            chunk -= offset
            np.matmul(matrix, chunk.T, out=planes[:, pixels])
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
    leading = projection.matrices[0].T[: vectors.shape[1]]
    matrix = np.ascontiguousarray(sensor.unweighted(leading), precision)
    offset = sensor.unweighted(projection.offset).astype(precision)
    low, high = np.array([-np.inf, np.inf], precision) if limits is None else limits
    for pixels in slices(len(out), _CHUNK):
        _store(vectors[pixels] @ matrix, offset, low, high, out.dtype.kind != "f", out[pixels])


@kernel
def _store(product: Array, offset: Array, low: float, high: float, whole: bool, out: Array) -> None:
    for pixel in range(len(product)):
        values, target = product[pixel], out[pixel]
        for band in range(len(values)):
            value = smaller(larger(values[band] + offset[band], low), high)
            target[band] = np.rint(value) if whole else value
