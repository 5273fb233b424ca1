"""The parts of a comparison that add up over pixels."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.quality import BandSums, ErrorSums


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
    (values, remainders), (misses, others) = _doubles(first), _doubles(second)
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


def _doubles(values: Array) -> tuple[Array, Array | float]:
    """The nearest doubles, and what they miss of 64-bit integers."""
    nearest = values.astype(np.float64)
    if values.dtype.kind == "f" or values.itemsize < 8:
        return nearest, 0.0
    low = values & 0xFFFFFFFF
    return nearest, ((values - low).astype(np.float64) - nearest) + low
