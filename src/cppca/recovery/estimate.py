"""How wrong the Wiener filter is, judged from the measurements alone.

A random measurement probes what the other K − 1 missed: its leave-one-out residual is
(C⁻¹r)ₖ / (C⁻¹)ₖₖ. The error that a model expects is scaled by how much larger those residuals
are than it expects. A model flatters the pixels it was fitted to, so each partition is judged
by a model that never saw it.
"""

import math
from dataclasses import dataclass

import numpy as np

from cppca.arrays import Array
from cppca.recovery import wiener
from cppca.recovery.gaussian import Gaussian
from cppca.recovery.model import Map
from cppca.recovery.statistics import Statistics
from cppca.sensing.partitions import UNSENSED
from cppca.sensing.strips import Projection, Strip

# What remains unknown with many well-behaved pixels, as a log of the error: 0.3 dB.
_LEAST_DOUBT = 0.07
# A stream states its distortions to within this factor.
_STATED = 2**0.25


@dataclass(frozen=True, eq=False)
class ErrorEstimate:
    """The squared error of one model's reconstruction, summed over its pixels."""

    #: The summed squared deviation of the true spectra from their mean.
    signal: float
    error: float
    low: float
    high: float
    #: Fold f holds out the partitions j with j mod folds = f.
    folds: list[Gaussian]
    #: What takes held-out errors, which are a little high, to `error`.
    calibration: float
    #: (bands,): what each band's squared error counts for.
    importance: Array | float

    def per_pixel(self, strip: Strip, model: Gaussian) -> Array:
        """The estimated squared error of each pixel of a strip, summed over bands."""
        assignment = strip.assignment.ravel()
        errors = np.zeros(assignment.size)
        for fold, held_out in enumerate(self.folds):
            probes = _probes(held_out, strip.projection, self.importance)
            residuals = held_out.transform_residuals(strip, probes)
            squares = np.vecdot(residuals, residuals)
            if strip.distortion is not None:
                squares += (strip.distortion @ probes**2).sum(axis=1)[assignment]
            members = assignment % len(self.folds) == fold
            errors[members] = self.calibration * squares[members]
        if strip.coding_errors is not None:
            errors += strip.coding_errors.ravel()
        elif strip.distortion is not None:
            errors += (amplification(model, strip.projection, self.importance) @ strip.distortion)[
                assignment
            ]
        return np.where(assignment == UNSENSED, 0, errors)


def estimate_error(
    statistics: Statistics, model: Gaussian, importance: Array | float, *, map: Map = map
) -> ErrorEstimate:
    """Judge `model`, which was fitted to `statistics`."""
    projection, n_pixels = statistics.projection, statistics.n_pixels
    n_partitions, n_bands, n_measurements = projection.matrices.shape
    if not n_pixels:
        return ErrorEstimate(0.0, 0.0, 0.0, 0.0, [], 1.0, importance)
    gains = statistics.counts @ amplification(model, projection, importance) / n_pixels
    quantisation = float(gains @ statistics.distortion)
    data, filters = statistics.unquantised(), model.gains(projection)
    recovered = float((filters * importance * (data.scatter_about(model.mean) @ filters)).sum())
    if n_measurements == n_bands and projection.noise is None:
        low, high = quantisation / _STATED, quantisation * _STATED
        return ErrorEstimate(recovered, quantisation, low, high, [], 1.0, importance)

    n_folds = 2 if n_pixels > 200 * n_bands and n_partitions >= 8 else 4
    membership = np.arange(n_partitions) % n_folds
    fitted, held_out, folds = _errors(data, model, importance), np.zeros(n_partitions), []
    for fold in range(min(n_folds, n_partitions)):
        inside = membership == fold
        training = data.select(np.flatnonzero(~inside))
        if training.n_pixels:
            folds.append(wiener.fit(training, map=map))
        else:  # With no other partition to learn from, the unfitted start is the witness.
            folds.append(wiener.fit(data, most_rounds=0))
        held_out[inside] = _errors(data.select(slice(fold, None, n_folds)), folds[-1], importance)

    present = (fitted > 0) & (held_out > 0)
    # The truth lies between the two. The typical partition sets the gap, so that an odd
    # pixel, which only held-out errors reveal, counts in full.
    gap = (
        max(0.0, 1 - float(np.median(fitted[present] / held_out[present]))) if present.any() else 0
    )
    calibration = 1 - gap / (2 * n_folds - 1)
    unmeasured = calibration * float(held_out.sum())
    surprises = held_out - statistics.counts * held_out.sum() / n_pixels
    chance = float(np.linalg.norm(surprises) / held_out.sum()) if held_out.any() else 0.0
    n_probes = max(1, n_measurements - projection.n_learned)
    doubt = math.hypot(_LEAST_DOUBT, gap / 2, 2 * chance, 1 / n_probes)
    low, error, high = (
        quantisation * _STATED**side + unmeasured * math.exp(side * doubt) for side in (-1, 0, 1)
    )
    return ErrorEstimate(recovered + unmeasured, error, low, high, folds, calibration, importance)


def rounded_error(variance: float) -> float:
    """The mean square of a normal error of this variance once it is rounded to an integer."""
    if variance > 0.5:
        return variance + 1 / 12
    scale = math.sqrt(2 * variance) or math.ulp(1)
    return sum((2 * step - 1) * math.erfc((step - 0.5) / scale) for step in range(1, 6))


def amplification(model: Gaussian, projection: Projection, importance: Array | float) -> Array:
    """Squared error in the spectrum per unit of error in a value: (partitions, measurements)."""
    factors: Array = (model.gains(projection) ** 2 * importance).sum(axis=2)
    return factors


def _probes(model: Gaussian, projection: Projection, importance: Array | float) -> Array:
    """Matrices that take a pixel's residuals to a vector as long as its estimated error."""
    precisions = np.linalg.inv(model.measured_covariance(projection))
    # Only random directions are fair probes; without any, the learned ones have to do.
    first = projection.n_learned % precisions.shape[1]
    expected = np.trace(precisions[:, first:, first:], axis1=1, axis2=2)
    scale = np.sqrt((model.residual_variances(projection) * importance).sum(axis=1) / expected)
    probes: Array = precisions[:, :, first:] * scale[:, None, None]
    return probes


def _errors(data: Statistics, model: Gaussian, importance: Array | float) -> Array:
    probes = _probes(model, data.projection, importance)
    errors: Array = (probes * (data.scatter_about(model.mean) @ probes)).sum(axis=(1, 2))
    return np.maximum(errors, 0)
