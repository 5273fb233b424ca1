"""What the segments of a source add up to: its SNR, its moments and its principal axes."""

import math
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.decoding.fitting import FittedDecoder
from cppca.decoding.sources import validity_of
from cppca.parallel import Workers
from cppca.recovery.estimate import rounded_errors
from cppca.sensing.measurements import Measurements
from cppca.sensing.moments import NOTHING, Moments, eigenpairs
from cppca.stream.container.reader import StreamReader

#: The estimate for an exact result: the precision of a double, in dB.
EXACT_SNR = 313.0
# Another machine's decoder may round a few samples the other way, which moves an SNR this far.
_RECORDED = 0.01


class SnrEstimate(NamedTuple):
    """An SNR in dB, with an interval that should hold the truth.

    Attributes:
        snr, low, high: The best guess, and the ends of the interval. An exact result is 313 dB.

    Examples:
        >>> import cppca
        >>> measurements = cppca.project(cppca.synthetic_scene(40, 40, 20), subrate=0.4)
        >>> snr, low, high = cppca.estimate_snr_interval(measurements)
        >>> low < snr < high
        True
    """

    snr: float
    low: float
    high: float


def recorded_snr(source: Measurements | StreamReader) -> SnrEstimate | None:
    """The SNR that the encoder found, if the source records it."""
    if not (isinstance(source, StreamReader) and source.quality):
        return None
    snr = source.quality.snr
    return SnrEstimate(*(min(snr + side * _RECORDED, EXACT_SNR) for side in (0, -1, 1)))


def estimated_snr(decoder: FittedDecoder, rows: range, workers: Workers) -> SnrEstimate | None:
    """Of the sections that hold these rows; None if the decoder or the matrices allow none."""
    source, parts = decoder.source, list(decoder.error_totals(rows, workers))
    if not (parts and all(not (part.obstacle or math.isnan(part.signal)) for part in parts)):
        return None
    sums = [(part.signal, part.n_samples, part.error, part.high, part.low) for part in parts]
    within, n_samples, error, most, least = np.sum(sums, axis=0).tolist()
    varying, dtype = np.any([part.varying for part in parts], axis=0), source.layout.dtype
    moments = sum((part.means for part in parts), NOTHING)
    signal = within + float(moments.scatter[varying].sum())
    # A stream of integers is rounded after its filter, which changes the error.
    rounds = dtype.kind != "f" and not isinstance(source, Measurements)
    if rounds and n_samples and not any(part.rounded for part in parts):
        limits, means = np.iinfo(dtype), moments.mean[varying]
        room = moments.count * float(((means - limits.min) * (limits.max - means)).sum())
        extremity = signal / room if room > 0 else 1.0
        error, least, most = rounded_errors(error, least, most, n_samples, extremity)
    ratios = (signal / each if signal and each else math.inf for each in (error, most, least))
    return SnrEstimate(*(min(10 * math.log10(ratio), EXACT_SNR) for ratio in ratios))


def band_moments(decoder: FittedDecoder, workers: Workers) -> tuple[Moments, Array, Array]:
    """The moments of the spectra, in which only measured bands vary.

    With them come the mean of every band, and the variance of those that were set aside.
    """
    source, total = decoder.source, NOTHING
    varying, beside = np.zeros(source.layout.n_bands, bool), np.zeros((3, source.layout.n_bands))
    for segment in decoder.segments(workers):
        count, model = segment.n_pixels, segment.model
        total += Moments(count, model.mean, count * model.covariance)
        varying |= segment.varying
        beside += segment.beside
    weights = source.sensor.weights
    total = total.scaled(None if weights is None else 1 / weights)
    means, squares = beside[1:] / np.maximum(beside[0], 1)
    empty = means == validity_of(source).nodata
    means, variances = np.where(empty, 0, [means, np.maximum(squares - means**2, 0)])
    sensed = Moments(total.count, total.mean, total.scatter * np.outer(varying, varying))
    return sensed, np.where(varying, total.mean, means), np.where(varying, 0, variances)


def principal_axes(decoder: FittedDecoder, count: int, workers: Workers) -> tuple[Array, ...]:
    """The leading axes, their variances, and the mean."""
    sensed, mean, _ = band_moments(decoder, workers)
    variances, axes = eigenpairs(sensed.covariance, count)
    return axes, variances, mean
