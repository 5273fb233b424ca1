"""A Gaussian model of the spectra, and the Wiener filter that it implies."""

from dataclasses import dataclass

import numpy as np

from cppca.arrays import Array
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

    @classmethod
    def near(cls, mean: Array, covariance: Array) -> "Gaussian":
        """With a covariance that may be singular, or that rounding has made indefinite."""
        variances, axes = np.linalg.eigh(covariance)
        floor = max(1e-12 * variances.sum(), -2 * variances[0]) or 1.0
        return cls(mean, (axes * np.maximum(variances, floor)) @ axes.T)

    def spread(self) -> Array:
        return self.covariance

    def measured_covariance(self, projection: Projection) -> Array:
        """PᵀΣP + noise for each partition."""
        measured: Array = projection.matrices.mT @ self.covariance @ projection.matrices
        return measured if projection.noise is None else measured + projection.noise

    def gains(self, projection: Projection) -> Array:
        """(PᵀΣP + noise)⁻¹ PᵀΣ for each partition."""
        rows = projection.matrices.mT
        if projection.noise is None and rows.shape[1] == rows.shape[2]:
            return rows
        cross = rows @ self.covariance
        measured = cross @ projection.matrices
        if projection.noise is not None:
            measured += projection.noise
        return np.linalg.solve(measured, cross)

    def residual_variances(self, projection: Projection) -> Array:
        """The squared error that the model expects of its filter: (partitions, bands)."""
        explained = (self.gains(projection) * (projection.matrices.mT @ self.covariance)).sum(1)
        variances: Array = np.maximum(np.diagonal(self.covariance) - explained, 0)
        return variances

    def transform_residuals(self, strip: Strip, matrices: Array) -> Array:
        """(values − what the mean would give) @ matrices[partition], for each pixel."""
        projection = strip.projection
        centres = (self.mean - projection.offset) @ projection.matrices
        offsets = -(centres[:, None] @ matrices)[:, 0]
        leading = matrices[:, : strip.values.shape[2]]
        return multiply(strip.vectors, strip.assignment, leading, offsets)

    def log_likelihood(self, strip: Strip) -> Array:
        """Of each pixel's values, up to a constant that all models share."""
        roots = np.linalg.cholesky(self.measured_covariance(strip.projection))
        whiteners = np.linalg.inv(roots).mT
        whitened = self.transform_residuals(strip, whiteners)
        fixed = 2 * np.log(np.diagonal(roots, axis1=1, axis2=2)).sum(axis=1)
        if strip.distortion is not None:
            fixed += (strip.distortion @ whiteners**2).sum(axis=1)
        likelihood: Array = -(np.vecdot(whitened, whitened) + fixed[strip.assignment.ravel()]) / 2
        return likelihood
