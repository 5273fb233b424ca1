"""The SNR of a whole source: as its encoder measured it, or summed from its segments."""

import math
from typing import NamedTuple

import numpy as np

from cppca.decoding.fitting import FittedDecoder, Segment, Source
from cppca.recovery.estimate.rounding import rounded_errors
from cppca.sensing.measurements import Measurements
from cppca.sensing.moments import NOTHING, Moments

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


def measured_snr(source: Source) -> SnrEstimate | None:
    """The SNR that the encoder measured, if the source records it."""
    if (measured := getattr(source, "measured", None)) is None:
        return None
    return SnrEstimate(*(min(measured.snr + side * _RECORDED, EXACT_SNR) for side in (0, -1, 1)))


class SnrTotal:
    """Has a fitted decoder estimate the error of each segment that it fits, and adds them up.

    If `strict`, matrices that allow no estimate are refused.
    """

    def __init__(self, fitted: FittedDecoder, *, strict: bool = False) -> None:
        self._source, self._strict = fitted.source, strict
        self._seen: set[range] = set()
        self._means = NOTHING
        self._sums = np.zeros(5)
        self._varying = np.zeros(self._source.layout.n_bands, bool)
        self._trusted = True
        is_stream = not isinstance(self._source, Measurements)
        self._rounds = is_stream and self._source.layout.dtype.kind != "f"
        fitted.on_estimate = self._add

    def estimate(self) -> SnrEstimate | None:
        """None if no segment was judged, or the matrices allow no estimate."""
        if not (self._seen and self._trusted):
            return None
        within, n_samples, error, most, least = self._sums.tolist()
        signal = within + float(self._means.scatter[self._varying].sum())
        if self._rounds and n_samples:
            limits = np.iinfo(self._source.layout.dtype)
            means = self._means.mean[self._varying]
            room = self._means.count * float(((means - limits.min) * (limits.max - means)).sum())
            extremity = signal / room if room > 0 else 1.0
            error, least, most = rounded_errors(error, least, most, n_samples, extremity)
        ratios = (signal / each if signal and each else math.inf for each in (error, most, least))
        return SnrEstimate(*(min(10 * math.log10(ratio), EXACT_SNR) for ratio in ratios))

    def _add(self, segment: Segment) -> None:
        if not (estimate := segment.estimate) or segment.strips in self._seen:
            return
        if self._strict:
            estimate.check()
        self._seen.add(segment.strips)
        self._trusted &= not estimate.obstacle
        self._rounds &= not estimate.rounded
        mean = self._source.sensor.unweighted(segment.model.mean)
        self._means += segment.fill + Moments(segment.n_pixels, mean, np.zeros(len(mean)))
        self._varying |= segment.varying
        n_samples = segment.n_pixels * segment.varying.sum()
        self._sums += (estimate.signal, n_samples, estimate.error, estimate.high, estimate.low)
