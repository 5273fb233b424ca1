"""Sums of signal and error that add up over strips, and the decibels that they give."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array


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


@dataclass(frozen=True, eq=False)
class BandSums:
    """Each band's number of samples, their mean, their summed squares about it and their range."""

    counts: Array
    means: Array
    scatter: Array
    lows: Array
    highs: Array

    @classmethod
    def about(cls, origins: Array, counts: Array, sums: Array, extremes: Array) -> "BandSums":
        """From (2, bands) sums and summed squares about `origins`, and (2, bands) extremes."""
        totals, squares = np.where(counts > 0, sums, 0)
        lows, highs = np.where(counts > 0, extremes, [[np.inf], [-np.inf]])
        shifts = totals / np.maximum(counts, 1)
        return cls(counts, origins + shifts, np.maximum(squares - totals * shifts, 0), lows, highs)

    def __add__(self, other: "BandSums") -> "BandSums":
        """Chan's pairwise update, which does not cancel as raw sums of squares would."""
        counts, gaps = self.counts + other.counts, other.means - self.means
        share = other.counts / np.maximum(counts, 1)
        scatter = self.scatter + other.scatter + gaps**2 * share * self.counts
        extremes = np.minimum(self.lows, other.lows), np.maximum(self.highs, other.highs)
        return BandSums(counts, self.means + share * gaps, scatter, *extremes)

    @property
    def signal(self) -> Array:
        """The scatter, which is exactly 0 in a constant band."""
        return np.where(self.highs > self.lows, self.scatter, 0)


@dataclass(frozen=True, eq=False)
class SignalSums:
    #: Of every valid sample, as `compare` counts.
    valid: BandSums
    #: Without fill and outliers. A target is for these, in the bands that are not flagged bad.
    ordinary: BandSums

    def __add__(self, other: "SignalSums") -> "SignalSums":
        return SignalSums(self.valid + other.valid, self.ordinary + other.ordinary)


@dataclass(frozen=True, eq=False)
class ErrorSums:
    #: (bands,): summed squared errors.
    bands: Array
    largest: float

    def __add__(self, other: "ErrorSums") -> "ErrorSums":
        return ErrorSums(self.bands + other.bands, max(self.largest, other.largest))


def summarise(signal: SignalSums, errors: ErrorSums, bad_bands: Array) -> RecordedQuality:
    if not errors.largest:
        return EXACT
    ratios = band_decibels(signal.valid, errors)
    worst = next(iter(worst_bands(ratios)), None)
    return RecordedQuality(
        decibels(signal.valid.signal.sum(), errors.bands.sum()),
        decibels(sum_good(signal.ordinary.signal, bad_bands), sum_good(errors.bands, bad_bands)),
        errors.largest,
        worst,
        math.inf if worst is None else float(ratios[worst]),
    )


def sum_good(sums: Array, bad_bands: Array) -> float:
    """The total of the bands that are not flagged bad."""
    return float(np.delete(sums, bad_bands).sum())


def band_decibels(bands: BandSums, errors: ErrorSums) -> Array:
    """Each band's SNR, or NaN if it has no signal."""
    pairs = zip(bands.signal, errors.bands, strict=True)
    return np.array([decibels(signal, error) if signal else np.nan for signal, error in pairs])


def worst_bands(ratios: Array) -> list[int]:
    """The bands with a finite SNR, lowest first."""
    return [int(band) for band in np.argsort(ratios, kind="stable") if ratios[band] < np.inf]


def decibels(signal: float, error: float) -> float:
    if not error or not signal:
        return -math.inf if error else math.inf
    return 10 * (math.log10(signal) - math.log10(error))
