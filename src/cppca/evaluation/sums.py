"""The parts of a comparison that add up over pixels."""

from typing import Any

import numpy as np

from cppca.arrays import Array

_EXTREMES: dict[str, Any] = {"lows": np.minimum, "highs": np.maximum, "largest": max, "worst": max}


class Sums:
    """Of some pixels of two cubes. The original's values are taken about its mean spectrum."""

    def __init__(self, n_bands: int) -> None:
        self.counts, self.sums, self.squares, self.errors = np.zeros((4, n_bands))
        self.lows, self.highs = np.full(n_bands, np.inf), np.full(n_bands, -np.inf)
        self.decibels = self.angles = self.largest = 0.0
        self.n_inexact = self.n_angles = self.n_lost = self.n_invented = self.n_unequal = 0
        #: The largest root-mean-square error of a pixel, and its number.
        self.worst = (-1.0, 0)

    def add(self, other: "Sums") -> None:
        for name, theirs in vars(other).items():
            ours = getattr(self, name)
            combined = _EXTREMES[name](ours, theirs) if name in _EXTREMES else ours + theirs
            setattr(self, name, combined)

    def gather(self, first: Array, second: Array, valid: Array | None, mean: Array) -> Array:
        """Take in (pixels, bands) of both cubes, and return each pixel's RMS error."""
        n_pixels, n_bands = first.shape
        if valid is None:
            counts = np.full(n_pixels, n_bands)
            self.counts += n_pixels
        else:
            counts = np.count_nonzero(valid, axis=1)
            self.counts += np.count_nonzero(valid, axis=0)
            ours, theirs = first[~valid], second[~valid]
            self.n_unequal += int(np.sum((ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))))
            first, second = np.where(valid, first, 0), np.where(valid, second, 0)
        (values, remainders), (misses, others) = _doubles(first), _doubles(second)
        misses -= values
        misses += others - remainders
        self.n_unequal += int(np.count_nonzero(misses))
        lengths, errors = np.vecdot(values, values), np.vecdot(misses, misses)
        along = np.vecdot(values, misses)
        # From the parts of the error along and across the spectrum, which stays exact when small.
        across = np.sqrt(np.maximum(errors * lengths - along**2, 0))
        self.angles += float(np.arctan2(across, lengths + along)[lengths > 0].sum())
        self.n_angles += int(np.count_nonzero(lengths))
        self.largest = max(self.largest, float(misses.max()), float(-misses.min()))
        values -= mean
        values += remainders
        counted = True if valid is None else valid
        self.lows = np.minimum(self.lows, values.min(axis=0, where=counted, initial=np.inf))
        self.highs = np.maximum(self.highs, values.max(axis=0, where=counted, initial=-np.inf))
        if valid is not None:
            values *= valid
        self.sums += np.ones(n_pixels) @ values
        self.squares += np.einsum("ij,ij->j", values, values)
        self.errors += np.einsum("ij,ij->j", misses, misses)
        levels = (values @ np.ones(n_bands)) ** 2 / np.maximum(counts, 1)
        spreads = np.vecdot(values, values) - levels
        inexact = (errors > 0) & (spreads > 0) & (counts > 1)
        self.decibels += float(10 * (np.log10(spreads[inexact]) - np.log10(errors[inexact])).sum())
        self.n_inexact += int(np.count_nonzero(inexact))
        rms: Array = np.sqrt(errors / np.where(counts > 0, counts, np.nan))
        return rms


def _doubles(values: Array) -> tuple[Array, Array | float]:
    """The nearest doubles, and what they miss of 64-bit integers."""
    nearest = values.astype(np.float64)
    if values.dtype.kind == "f" or values.itemsize < 8:
        return nearest, 0.0
    low = values & 0xFFFFFFFF
    return nearest, ((values - low).astype(np.float64) - nearest) + low
