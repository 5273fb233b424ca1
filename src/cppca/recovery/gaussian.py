"""A Gaussian model of the spectra, and the linear filter that it implies."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cppca.arrays import Array
from cppca.recovery.algebra import times, whiten
from cppca.sensing.strips import Projection, Strip, multiply

#: Something that acts like the built-in `map`, perhaps on several threads.
Map: TypeAlias = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


class Filter(NamedTuple):
    """One affine map per partition, from values to spectra or to their scores."""

    #: (partitions, measurements, outputs)
    gains: Array
    #: (partitions, outputs)
    offsets: Array

    def apply(self, strip: Strip, out: Array | None = None) -> Array:
        """Filter every pixel into (pixels, outputs), in the precision of the strip."""
        vectors = strip.vectors
        gains = np.ascontiguousarray(self.gains[:, : vectors.shape[1]], vectors.dtype)
        return multiply(vectors, strip.assignment, gains, self.offsets.astype(vectors.dtype), out)

    def scores(self, axes: Array, mean: Array) -> "Filter":
        """The filter that gives (spectra − mean) @ axes."""
        return Filter(self.gains @ axes, (self.offsets - mean) @ axes)


@dataclass(frozen=True, eq=False)
class Gaussian:
    """x ~ N(mean, covariance), with the covariance positive definite."""

    mean: Array
    covariance: Array

    def filter(self, projection: Projection, map: Map = map) -> Filter:
        gains = np.concatenate(list(map(self.gains, (part for _, part in projection.shares))))
        return Filter(gains, self.mean - (projection.values_of(self.mean)[:, None] @ gains)[:, 0])

    def measured_covariance(self, projection: Projection) -> Array:
        """PᵀΣP + noise for each partition."""
        return self._crossed(projection)[0]

    def whitened(self, projection: Projection) -> tuple[Array, Array]:
        """Each partition's W that makes its values white, and W PᵀΣ."""
        measured, cross = self._crossed(projection)
        whiteners = whiten(measured)
        return whiteners, whiteners @ cross

    def gains(self, projection: Projection) -> Array:
        """(partitions, measurements, bands): Wiener's (PᵀΣP + noise)⁻¹ PᵀΣ."""
        if projection.invertible:
            return projection.matrices.mT
        whiteners, cross = self.whitened(projection)
        return np.asarray(whiteners.mT @ cross)

    def residual_variances(self, projection: Projection) -> Array:
        """The squared error that the model expects of its filter: (partitions, bands)."""
        explained = np.square(self.whitened(projection)[1]).sum(axis=1)
        return np.asarray(np.maximum(np.diagonal(self.covariance) - explained, 0))

    def _crossed(self, projection: Projection) -> tuple[Array, Array]:
        cross = times(projection.matrices.mT, self.covariance)
        measured = cross @ projection.matrices
        return measured if projection.noise is None else measured + projection.noise, cross

    def transform_residuals(self, strip: Strip, matrices: Array) -> Array:
        """(values − what the mean would give) @ matrices[partition], for each pixel."""
        offsets = -(strip.projection.values_of(self.mean)[:, None] @ matrices)[:, 0]
        leading = matrices[:, : strip.values.shape[2]]
        return multiply(strip.vectors, strip.assignment, leading, offsets)

    def log_likelihood(self, strip: Strip, whiteners: Array) -> Array:
        """Of each pixel's values, up to a shared constant; `whiteners` are as from `whitened`."""
        whitened = self.transform_residuals(strip, whiteners.mT.astype(strip.values.dtype))
        fixed = -2 * np.log(np.diagonal(whiteners, axis1=1, axis2=2)).sum(axis=1)
        if strip.distortion is not None:
            fixed += np.square(whiteners).sum(axis=1) @ strip.distortion
        squares = np.einsum("pk,pk->p", whitened, whitened, dtype=np.float64)
        return np.asarray(-(squares + fixed[strip.assignment.ravel()]) / 2)
