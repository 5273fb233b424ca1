"""What an original holds and how far its decoded samples are from it, in sums over strips."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.cube.rules import Rules
from cppca.sensing.screening import SetAside, invalid, may_be_invalid
from cppca.stream.ending import EXACT, Measured
from cppca.stream.v2.compiled import kernel
from cppca.stream.v2.error_map import error_blocks

_NONE_LEFT_OUT = np.zeros((0, 0), bool)


@dataclass(frozen=True, eq=False)
class Spread:
    """Each band's number of samples, their mean, their summed squares about it and their range."""

    counts: Array
    means: Array
    scatter: Array
    lows: Array
    highs: Array

    @classmethod
    def of(cls, pixels: Array, left_out: Array | None) -> "Spread":
        sums = np.zeros((6, pixels.shape[1]))
        _survey(_compilable(pixels), _NONE_LEFT_OUT if left_out is None else left_out, sums)
        counts, origins, totals, squares, lows, highs = sums
        shifts = totals / np.maximum(counts, 1)
        return cls(counts, origins + shifts, np.maximum(squares - totals * shifts, 0), lows, highs)

    def __add__(self, other: "Spread") -> "Spread":
        counts, gaps = self.counts + other.counts, other.means - self.means
        share = other.counts / np.maximum(counts, 1)
        scatter = self.scatter + other.scatter + gaps**2 * share * self.counts
        extremes = np.minimum(self.lows, other.lows), np.maximum(self.highs, other.highs)
        return Spread(counts, self.means + share * gaps, scatter, *extremes)


@dataclass(frozen=True, eq=False)
class Survey:
    #: Of every valid sample, as `compare` counts.
    valid: Spread
    #: Without fill and outliers. A target is for these, in the bands that are not flagged bad.
    ordinary: Spread

    @classmethod
    def of(
        cls, block: Array, nodata: float | None, marked: Array | None, aside: SetAside
    ) -> "Survey":
        pixels = block.reshape(-1, block.shape[2])
        missing = invalid(pixels, nodata) if may_be_invalid(pixels, nodata) else None
        if marked is not None:
            marks = np.broadcast_to(marked, block.shape).reshape(pixels.shape)
            missing = marks.copy() if missing is None else missing | marks
        valid = Spread.of(pixels, missing)
        if not (len(aside.fills) or aside.positions.size):
            return cls(valid, valid)
        odd = np.zeros(pixels.shape, bool) if missing is None else missing
        odd[np.flatnonzero(aside.labels)] = odd.ravel()[aside.positions] = True
        return cls(valid, Spread.of(pixels, odd))

    def __add__(self, other: "Survey") -> "Survey":
        return Survey(self.valid + other.valid, self.ordinary + other.ordinary)

    def signal(self, rules: Rules) -> float:
        return without_bad_bands(self.ordinary.scatter, rules)


class Misses(NamedTuple):
    #: (bands,): summed squared errors.
    bands: Array
    largest: float

    def plus(self, other: "Misses") -> "Misses":
        return Misses(self.bands + other.bands, max(self.largest, other.largest))


def find_misses(original: Array, decoded: Array, rules: Rules) -> tuple[Misses, Array]:
    """Of two blocks with the same invalid samples; and the errors in the error map's blocks."""
    blocks, n_bands = error_blocks(*original.shape[:2]).ravel(), original.shape[2]
    if original.dtype.kind != "f" and original.itemsize == 8:  # A double would round these.
        original, decoded = np.maximum(original, decoded), np.minimum(original, decoded)
        original, decoded = (
            (original - decoded).view(np.uint64),
            np.zeros(original.shape, np.uint64),
        )
    squares, largest = np.zeros((blocks[-1] + 1, n_bands)), np.zeros(n_bands)
    first, second = (_compilable(block.reshape(-1, n_bands)) for block in (original, decoded))
    _miss(first, second, blocks, squares, largest)
    misses = Misses(squares.sum(axis=0), float(largest.max()))
    return misses, np.delete(squares, rules.bad_bands, axis=1).sum(axis=1)


def without_bad_bands(sums: Array, rules: Rules) -> float:
    return float(np.delete(sums, rules.bad_bands).sum())


def measure(survey: Survey, misses: Misses, rules: Rules) -> Measured:
    if not misses.largest:
        return EXACT
    signals = survey.valid.scatter
    ratios = [
        decibels(*pair) if pair[0] else math.inf for pair in zip(signals, misses.bands, strict=True)
    ]
    worst = int(np.argmin(ratios))
    return Measured(
        decibels(signals.sum(), misses.bands.sum()),
        decibels(survey.signal(rules), without_bad_bands(misses.bands, rules)),
        misses.largest,
        worst if ratios[worst] < math.inf else None,
        ratios[worst],
    )


def decibels(signal: float, error: float) -> float:
    if not error or not signal:
        return -math.inf if error else math.inf
    return 10 * (math.log10(signal) - math.log10(error))


def _compilable(pixels: Array) -> Array:
    """In a type that Numba has, and one layout, so that each type is compiled once."""
    view = np.ascontiguousarray(pixels, np.float32 if pixels.dtype == np.float16 else None).view()
    view.flags.writeable = False
    return view


@kernel
def _survey(pixels: Array, left_out: Array, sums: Array) -> None:
    counts, origins, totals, squares, lows, highs = (
        sums[0],
        sums[1],
        sums[2],
        sums[3],
        sums[4],
        sums[5],
    )
    n_pixels, n_bands = pixels.shape
    for band in range(n_bands):
        # Sums about one of a band's own samples lose no digits to an offset.
        pixel = 0
        while pixel < len(left_out) and left_out[pixel, band]:
            pixel += 1
        origins[band] = pixels[pixel, band] if pixel < n_pixels else 0
        lows[band], highs[band] = np.inf, -np.inf
    for pixel in range(n_pixels):
        for band in range(n_bands):
            kept = not (len(left_out) and left_out[pixel, band])
            value = np.float64(pixels[pixel, band])
            gap = value - origins[band] if kept else 0.0
            counts[band] += kept
            totals[band] += gap
            squares[band] += gap * gap
            lows[band] = value if kept and value < lows[band] else lows[band]
            highs[band] = value if kept and value > highs[band] else highs[band]


@kernel
def _miss(original: Array, decoded: Array, blocks: Array, squares: Array, largest: Array) -> None:
    for pixel in range(len(original)):
        sums = squares[blocks[pixel]]
        for band in range(len(sums)):
            miss: float = abs(np.float64(original[pixel, band]) - np.float64(decoded[pixel, band]))
            miss = miss if miss > 0 else 0.0  # NaN and infinity come back as they were.
            sums[band] += miss * miss
            largest[band] = miss if miss > largest[band] else largest[band]
