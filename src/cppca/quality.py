"""Sums of signal and error that add up over strips, and the decibels that they give."""

import math
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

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
    #: What the means are counted from, since a double would round those of 64-bit integers.
    base: Array | float = 0.0

    @classmethod
    def about(cls, origins: Array, counts: Array, sums: Array, extremes: Array) -> "BandSums":
        """From (2, bands) sums and summed squares about `origins`, and (2, bands) extremes."""
        totals, squares = np.where(counts > 0, sums, 0)
        lows, highs = np.where(counts > 0, extremes, [[np.inf], [-np.inf]])
        shifts = totals / np.maximum(counts, 1)
        return cls(counts, origins + shifts, np.maximum(squares - totals * shifts, 0), lows, highs)

    def __add__(self, other: "BandSums") -> "BandSums":
        """Chan's pairwise update, which does not cancel as raw sums of squares would."""
        counts, base = self.counts + other.counts, np.where(self.counts, self.base, other.base)
        gaps = (other.base - base) + other.means - self.means
        share = other.counts / np.maximum(counts, 1)
        scatter = self.scatter + other.scatter + gaps**2 * share * self.counts
        extremes = np.minimum(self.lows, other.lows), np.maximum(self.highs, other.highs)
        return BandSums(counts, self.means + share * gaps, scatter, *extremes, base)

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


@dataclass(frozen=True, eq=False)
class ComparisonSums:
    """Of the samples that are valid in two cubes."""

    #: Of the original, less its mean spectrum.
    bands: BandSums
    errors: ErrorSums
    #: Each pixel's own SNR and spectral angle, summed over the pixels that have one.
    decibels: float
    n_inexact: int
    angles: float
    n_angles: int
    #: Of all samples: those that differ, and those valid only in the original or the other cube.
    n_unequal: int
    n_lost: int
    n_invented: int

    def __add__(self, other: "ComparisonSums") -> "ComparisonSums":
        names = (entry.name for entry in fields(self))
        return ComparisonSums(*(getattr(self, name) + getattr(other, name) for name in names))


def compare_pixels(
    first: Array, second: Array, invalid: Array | None, mean: Array
) -> tuple[ComparisonSums, Array]:
    """Of (pixels, bands) of both cubes, with a mask for each; and each pixel's RMS error."""
    n_pixels, n_bands = first.shape
    counts, band_counts = np.full(n_pixels, n_bands), np.full(n_bands, float(n_pixels))
    valid: Any = True
    n_unequal = n_lost = n_invented = 0
    if invalid is not None:
        valid = ~invalid.any(axis=0)
        counts, band_counts = valid.sum(axis=1), valid.sum(axis=0, dtype=float)
        n_lost, n_invented = np.count_nonzero(~valid & ~invalid, axis=(1, 2))
        ours, theirs = first[~valid], second[~valid]
        n_unequal = int(np.sum((ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))))
        first, second = np.where(valid, first, 0), np.where(valid, second, 0)
    (values, remainders), (misses, others) = split_doubles(first), split_doubles(second)
    misses -= values
    misses += others - remainders
    lengths, errors = np.vecdot(values, values), np.vecdot(misses, misses)
    along = np.vecdot(values, misses)
    # From the parts of the error along and across the spectrum, which stays exact when small.
    across = np.sqrt(np.maximum(errors * lengths - along**2, 0))
    values -= mean
    values += remainders
    lows = values.min(axis=0, where=valid, initial=np.inf)
    highs = values.max(axis=0, where=valid, initial=-np.inf)
    if invalid is not None:
        values *= valid
    sums = np.array([np.ones(n_pixels) @ values, np.einsum("ij,ij->j", values, values)])
    spreads = np.vecdot(values, values) - (values @ np.ones(n_bands)) ** 2 / np.maximum(counts, 1)
    inexact = (errors > 0) & (spreads > 0) & (counts > 1)
    total = ComparisonSums(
        BandSums.about(np.zeros(n_bands), band_counts, sums, np.array([lows, highs])),
        ErrorSums(np.einsum("ij,ij->j", misses, misses), float(max(misses.max(), -misses.min()))),
        float(10 * (np.log10(spreads[inexact]) - np.log10(errors[inexact])).sum()),
        int(np.count_nonzero(inexact)),
        float(np.arctan2(across, lengths + along)[lengths > 0].sum()),
        int(np.count_nonzero(lengths)),
        n_unequal + int(np.count_nonzero(misses)),
        int(n_lost),
        int(n_invented),
    )
    return total, np.sqrt(errors / np.where(counts > 0, counts, np.nan))


def split_doubles(values: Array) -> tuple[Array, Array | float]:
    """The nearest doubles, and what they miss of 64-bit integers."""
    nearest = values.astype(np.float64)
    if values.dtype.kind == "f" or values.itemsize < 8:
        return nearest, 0.0
    low = values & 0xFFFFFFFF
    return nearest, ((values - low).astype(np.float64) - nearest) + low
