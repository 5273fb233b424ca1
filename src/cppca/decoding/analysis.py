"""The statistics of a whole scene, summed over the models of its segments."""

import numpy as np

from cppca.arrays import Array
from cppca.decoding.fitting import FittedDecoder
from cppca.decoding.sources import validity_of
from cppca.parallel import Workers
from cppca.sensing.measurements import Measurements
from cppca.sensing.moments import NOTHING, Moments, eigenpairs


def band_moments(decoder: FittedDecoder, workers: Workers) -> tuple[Moments, Array, Array]:
    """The moments of the spectra, in which only measured bands vary.

    With them come the mean of every band, and the variance of those that were set aside.
    """
    source, total = decoder.source, NOTHING
    varying, beside = np.zeros(source.layout.n_bands, bool), np.zeros((3, source.layout.n_bands))
    for segment in decoder.segments(workers):
        count, model = segment.n_pixels, segment.model
        total += Moments(count, model.mean, count * model.spread())
        varying |= segment.varying
        beside += segment.beside
    weights = source.sensor.weights
    total = total.scaled(None if weights is None else 1 / weights)
    means, squares = beside[1:] / np.maximum(beside[0], 1)
    empty = means == validity_of(source).nodata
    means, variances = np.where(empty, 0, [means, np.maximum(squares - means**2, 0)])
    sensed = Moments(total.count, total.mean, total.scatter * np.outer(varying, varying))
    return sensed, np.where(varying, total.mean, means), np.where(varying, 0, variances)


def principal_axes(
    decoder: FittedDecoder, count: int, workers: Workers
) -> tuple[Array, Array, Array]:
    """The leading axes, their variances, and the mean."""
    sensed, mean, _ = band_moments(decoder, workers)
    variances, axes = eigenpairs(sensed.covariance, count)
    return axes, variances, mean


def estimate_scene(measurements: Measurements, workers: Workers) -> tuple[Moments, float]:
    """The moments of the weighted spectra, and the squared error that `wiener` leaves in all."""
    decoder, total, error = FittedDecoder(measurements, estimate=True), NOTHING, 0.0
    for segment in decoder.segments(workers):
        assert segment.estimate
        count, model = max(1, segment.n_pixels), segment.model
        total += Moments(count, model.mean, count * model.spread())
        error += segment.estimate.error
    return total, error
