"""A Gaussian model of the spectra, and the Wiener filter that it implies."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from cppca.arrays import Array
from cppca.recovery.algebra import LEAST_VARIANCE, shares, times, whiten
from cppca.recovery.model import Model
from cppca.sensing.partitions import multiply
from cppca.sensing.strips import Projection, Strip


@dataclass(frozen=True, eq=False)
class Gaussian(Model):
    """x ~ N(mean, covariance), with the covariance positive definite."""

    mean: Array
    covariance: Array

    @classmethod
    def standard(cls, n_bands: int) -> "Gaussian":
        return cls(np.zeros(n_bands), np.eye(n_bands))

    def spread(self) -> Array:
        return self.covariance

    def measured_covariance(self, projection: Projection) -> Array:
        """PᵀΣP + noise for each partition."""
        return self._crossed(projection)[0]

    def whitened(self, projection: Projection) -> tuple[Array, Array]:
        """Each partition's W that makes its values white, and W PᵀΣ."""
        measured, cross = self._crossed(projection)
        whiteners = whiten(measured)
        return whiteners, whiteners @ cross

    def gains(self, projection: Projection) -> Array:
        """(PᵀΣP + noise)⁻¹ PᵀΣ for each partition."""
        if projection.invertible:
            return projection.matrices.mT
        gains = np.empty(projection.matrices.mT.shape)
        for share in shares(gains):
            whiteners, cross = self.whitened(projection.select(share))
            np.matmul(whiteners.mT, cross, out=gains[share])
        return gains

    def residual_variances(self, projection: Projection) -> Array:
        """The squared error that the model expects of its filter: (partitions, bands)."""
        explained = np.square(self.whitened(projection)[1]).sum(axis=1)
        variances: Array = np.maximum(np.diagonal(self.covariance) - explained, 0)
        return variances

    def _crossed(self, projection: Projection) -> tuple[Array, Array]:
        cross = times(projection.matrices.mT, self.covariance)
        measured = cross @ projection.matrices
        return measured if projection.noise is None else measured + projection.noise, cross

    def transform_residuals(self, strip: Strip, matrices: Array) -> Array:
        """(values − what the mean would give) @ matrices[partition], for each pixel."""
        projection = strip.projection
        centres = (self.mean - projection.offset) @ projection.matrices
        offsets = -(centres[:, None] @ matrices)[:, 0]
        leading = matrices[:, : strip.values.shape[2]]
        return multiply(strip.vectors, strip.assignment, leading, offsets)


@dataclass(frozen=True, eq=False)
class LowRank(Gaussian):
    """With the covariance WᵀW + σ²I, whose filter takes no product with a bands × bands matrix."""

    #: W, shape (axes, bands), and σ².
    factors: Array
    white: float

    @classmethod
    def of(cls, mean: Array, factors: Array, white: float) -> "LowRank":
        covariance = factors.T @ factors
        white = max(white, LEAST_VARIANCE * np.trace(covariance))
        covariance[np.diag_indices(len(mean))] += white
        return cls(mean, covariance, factors, white)

    def scores(self, projection: Projection) -> tuple[Array, Array]:
        """With no sensor noise: W P, and what takes residuals to their expected factors."""
        seen = self.factors @ projection.matrices
        whiteners = whiten(seen @ seen.mT + self.white * np.eye(len(self.factors)))
        return seen, (whiteners @ seen).mT @ whiteners

    def gains(self, projection: Projection) -> Array:
        if projection.noise is not None or projection.invertible:
            return super().gains(projection)
        seen, scores = self.scores(projection)
        rows = projection.matrices.mT
        gains: Array = scores @ (self.factors - seen @ rows)
        gains += rows
        return gains

    def _crossed(self, projection: Projection) -> tuple[Array, Array]:
        seen = (self.factors @ projection.matrices).mT
        cross = times(seen, self.factors) + self.white * projection.matrices.mT
        measured = seen @ seen.mT + self.white * np.eye(seen.shape[1])
        return measured if projection.noise is None else measured + projection.noise, cross


class Whitening(NamedTuple):
    """How likely a model finds the values of one projection."""

    model: Gaussian
    #: (partitions, measurements, measurements): residuals times these are white.
    matrices: Array

    @classmethod
    def of(cls, model: Gaussian, projection: Projection, dtype: DTypeLike) -> "Whitening":
        parts = (projection.select(share) for share in shares(projection.matrices))
        return cls(
            model,
            np.concatenate([whiten(model.measured_covariance(p)).mT for p in parts], dtype=dtype),
        )

    def log_likelihood(self, strip: Strip) -> Array:
        """Of each pixel's values, up to a constant that all models share."""
        whitened = self.model.transform_residuals(strip, self.matrices)
        fixed = -2 * np.log(np.diagonal(self.matrices, axis1=1, axis2=2)).sum(axis=1)
        if strip.distortion is not None:
            fixed += np.square(self.matrices, dtype=np.float64).sum(axis=2) @ strip.distortion
        likelihood: Array = (
            -(np.vecdot(whitened, whitened, dtype=np.float64) + fixed[strip.assignment.ravel()]) / 2
        )
        return likelihood
