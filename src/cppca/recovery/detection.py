"""The matched filter and RX, on the measurements themselves.

With Cⱼ = PⱼᵀΣPⱼ + noise, r = y − Pⱼᵀμ and s = Pⱼᵀt, the matched filter is sᵀCⱼ⁻¹r / √(sᵀCⱼ⁻¹s) and
RX is rᵀCⱼ⁻¹r. Both are inner products of r and s once those are whitened.

Real backgrounds are noisier in some pixels than in others. What RX finds across the target says
by how much, whatever the target's strength, so a score can be put in its own pixel's deviations.
"""

from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.recovery.gaussian import Gaussian
from cppca.sensing.partitions import UNSENSED, multiply
from cppca.sensing.strips import Projection, Strip

# A variance under this share of the total is the floor that a fit adds, not the scene.
_NO_VARIANCE = 2e-12
# An unknown sample gets this many times its band's variance, so that it cannot affect a score.
_UNKNOWN_VARIANCE = 1e3
# Tuned: a pixel's variance shrinks to the background's as if that were this many measurements.
_PRIOR_MEASUREMENTS = 5
# A cap on it, since a strong target that its signature describes badly looks like noise.
_MOST_VARIANCE = 4.0
# A limit on memory.
_BATCH_VALUES = 1 << 20


class Unmeasured(NamedTuple):
    """Pixels with samples that the measurements do not hold: those were guessed, or left out."""

    #: (pixels,): their numbers in the strip.
    pixels: Array
    #: (pixels, bands): the true samples where they were kept aside, and otherwise NaN.
    samples: Array
    #: (pixels, bands): whether each sample has no true value.
    missing: Array


class Detector:
    """Scores the pixels of one projection against a background. With no target it is RX."""

    def __init__(self, background: Gaussian, projection: Projection, target: Array | None) -> None:
        self._background, self._matrices = background, projection.matrices
        variances, axes = np.linalg.eigh(background.measured_covariance(projection))
        floor = _NO_VARIANCE * np.trace(background.covariance)
        self._whiteners = axes / np.sqrt(np.maximum(variances, floor))[:, None]
        idle = ~self._matrices.any(axis=1)
        self._ranks = np.count_nonzero(variances > floor, axis=1) - idle.sum(axis=1)
        self._anomalies, self._signatures = target is None, np.zeros_like(variances)
        if target is not None:
            # Where nothing varies, as between copies of a band, no target can be either.
            whitened = ((target @ self._matrices)[:, None] @ self._whiteners)[:, 0]
            self._signatures = np.where(variances > floor, whitened, 0)

    def score(
        self, strip: Strip, unmeasured: Unmeasured | None = None, *, pixel_noise: bool = False
    ) -> Array:
        """Each pixel's score, or NaN where it has neither measurements nor true samples."""
        partitions = strip.assignment.ravel()
        residuals = self._background.transform_residuals(strip, self._whiteners)
        products = self._products(residuals, partitions)
        products[partitions == UNSENSED] = np.nan
        ranks = self._ranks[partitions]
        if unmeasured is not None:
            # A pixel that was kept aside whole can be seen through any matrix.
            pixels, own = unmeasured.pixels, np.maximum(partitions[unmeasured.pixels], 0)
            completed = self._with_samples(residuals[pixels], own, unmeasured.samples)
            unknown = self._unknown_part(completed, own, unmeasured.missing)
            products[pixels] = self._products(completed, own) - unknown
            ranks[pixels] -= unmeasured.missing.sum(axis=1)
        distances, matches, lengths = products.T
        if self._anomalies:
            return np.asarray(np.maximum(distances, 0))
        # A pixel whose matrix cannot see the target gives no evidence either way.
        scores: Array = matches / np.sqrt(np.where(lengths > 0, lengths, np.inf))
        if pixel_noise:
            across = np.maximum(distances - scores**2, 0) + _PRIOR_MEASUREMENTS
            variances = across / (np.maximum(ranks - 1, 0) + _PRIOR_MEASUREMENTS)
            scores /= np.sqrt(np.minimum(variances, _MOST_VARIANCE))
        return scores

    def _products(self, residuals: Array, partitions: Array) -> Array:
        """r·r, r·s and s·s, as (pixels, 3)."""
        matches = multiply(residuals, partitions, self._signatures[..., None])[:, 0]
        lengths = np.vecdot(self._signatures, self._signatures)[partitions]
        return np.stack([np.vecdot(residuals, residuals), matches, lengths], axis=1)

    def _with_samples(self, residuals: Array, partitions: Array, samples: Array) -> Array:
        """What would have been measured with the true samples in place of the sensor's guesses."""
        pulls = multiply(residuals, partitions, self._whiteners.mT)
        pulls = multiply(pulls, partitions, self._matrices.mT)
        guesses = self._background.mean + pulls @ self._background.covariance
        changes = multiply(np.nan_to_num(samples - guesses), partitions, self._matrices)
        completed: Array = residuals + multiply(changes, partitions, self._whiteners)
        return completed

    def _unknown_part(self, residuals: Array, partitions: Array, missing: Array) -> Array:
        """The part of `_products` that is due to guesses at missing samples, to be taken off.

        With A those samples' whitened directions, C⁻¹ becomes I − Aᵀ(I + AAᵀ)⁻¹A (Woodbury).
        """
        parts, counts = np.zeros((len(missing), 3)), missing.sum(axis=1)
        spreads = np.sqrt(_UNKNOWN_VARIANCE * np.diagonal(self._background.covariance))
        for count in np.unique(counts[counts > 0]):
            alike = np.flatnonzero(counts == count)
            size = max(1, _BATCH_VALUES // (count * missing.shape[1]))
            for batch in np.split(alike, range(size, len(alike), size)):
                bands, own = np.nonzero(missing[batch])[1], np.repeat(partitions[batch], count)
                rows = self._matrices[own, bands] * spreads[bands, None]
                rows = multiply(rows, own, self._whiteners).reshape(len(batch), count, -1)
                along = rows @ np.dstack([residuals[batch], self._signatures[partitions[batch]]])
                inner = along.mT @ np.linalg.solve(rows @ rows.mT + np.eye(count), along)
                parts[batch] = inner[:, [0, 0, 1], [0, 1, 1]]
        return parts
