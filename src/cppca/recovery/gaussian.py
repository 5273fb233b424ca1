"""A Gaussian model of the spectra, and the Wiener filter that it implies."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from cppca.arrays import Array
from cppca.recovery.algebra import shares, times, whiten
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


class Whitening(NamedTuple):
    """How likely a model finds the values of one projection."""

    model: Gaussian
    #: (partitions, measurements, measurements): residuals times these are white.
    matrices: Array

    @classmethod
    def of(cls, model: Gaussian, projection: Projection, dtype: DTypeLike) -> "Whitening":
        parts = (projection.select(share) for share in shares(projection.matrices))
        matrices = [whiten(model.measured_covariance(part)).mT for part in parts]
        return cls(model, np.concatenate(matrices, dtype=dtype))

    def log_likelihood(self, strip: Strip) -> Array:
        """Of each pixel's values, up to a constant that all models share."""
        whitened = self.model.transform_residuals(strip, self.matrices)
        fixed = -2 * np.log(np.diagonal(self.matrices, axis1=1, axis2=2)).sum(axis=1)
        if strip.distortion is not None:
            fixed += np.square(self.matrices, dtype=np.float64).sum(axis=2) @ strip.distortion
        squares = np.vecdot(whitened, whitened, dtype=np.float64)
        return np.asarray(-(squares + fixed[strip.assignment.ravel()]) / 2)
