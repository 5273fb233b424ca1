"""Sums of signal and error that add up over strips, and decibels."""

import math
from typing import NamedTuple


class RecordedQuality(NamedTuple):
    """A decoded cube against its original. Ratios are in dB, and infinite without any error."""

    #: Over every valid sample, as `compare` gives it.
    snr: float
    #: Without fill, outliers and bands flagged bad.
    ordinary_snr: float
    max_error: float
    #: The band with the lowest SNR, if any has an error.
    worst_band: int | None
    worst_band_snr: float


EXACT = RecordedQuality(math.inf, math.inf, 0.0, None, math.inf)


def decibels(signal: float, error: float) -> float:
    if not error or not signal:
        return -math.inf if error else math.inf
    return 10 * (math.log10(signal) - math.log10(error))
