"""The SNR of a whole source: as its encoder recorded it, or summed from estimates of its parts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.decoding.sources import Source
from cppca.recovery.estimate.cross_validation import ErrorEstimate
from cppca.recovery.estimate.rounding import rounded_errors
from cppca.recovery.statistics import Statistics
from cppca.sensing.measurements import Measurements
from cppca.sensing.moments import NOTHING, Moments
from cppca.stream.container.reader import StreamReader

#: The estimate for an exact result: the precision of a double, in dB.
EXACT_SNR = 313.0
# Another machine's decoder may round a few samples the other way, which moves an SNR this far.
_RECORDED = 0.01


class SnrEstimate(NamedTuple):
    """An SNR in dB, with an interval that should hold the truth.

    Attributes
    ----------
    snr, low, high : float
        The best guess, and the ends of the interval. 313 dB stands for an exact result.

    Examples
    --------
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


class ErrorTotals(NamedTuple):
    """What a source's SNR needs of one segment. Unlike its models, this is small enough to keep."""

    #: The signal about the segment's mean, its samples, and the error with its two bounds.
    sums: tuple[float, ...]
    #: Of the segment's mean and of its fill, whose spread is signal too.
    means: Moments
    varying: Array
    trusted: bool
    rounded: bool

    @classmethod
    def of(cls, estimate: ErrorEstimate, data: Statistics, mean: Array) -> "ErrorTotals":
        n_samples = data.n_pixels * data.varying.sum()
        sums = estimate.signal, n_samples, estimate.error, estimate.high, estimate.low
        means = data.fill + Moments(data.n_pixels, mean, np.zeros(len(mean)))
        return cls(sums, means, data.varying, not estimate.obstacle, estimate.rounded)


def total_snr(parts: Sequence[ErrorTotals], source: Source) -> SnrEstimate | None:
    """None if there are no parts, or the matrices allow no estimate."""
    if not (parts and all(part.trusted for part in parts)):
        return None
    within, n_samples, error, most, least = np.sum([part.sums for part in parts], axis=0).tolist()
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
