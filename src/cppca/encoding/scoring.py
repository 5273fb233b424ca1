"""What an original holds and how far its decoded samples are from it, in sums over strips."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.cube.cube import Cube
from cppca.cube.validity import Validity
from cppca.quality import EXACT, RecordedQuality, decibels
from cppca.screening.aside import SetAside
from cppca.stream.jit import kernel, larger, smaller
from cppca.stream.v2.error_map import error_blocks

# Single precision sums this many pixels before double precision takes over.
_RUN = 64


@dataclass(frozen=True, eq=False)
class BandSums:
    """Each band's number of samples, their mean, their summed squares about it and their range."""

    counts: Array
    means: Array
    scatter: Array
    lows: Array
    highs: Array

    @classmethod
    def of(cls, pixels: Array, left_out: Array | None) -> "BandSums":
        pixels, origins = _compilable(pixels), pixels[0]
        counts = np.full(pixels.shape[1], float(len(pixels)))
        if left_out is not None:
            # Sums are about one of a band's own samples, so standing in for others it adds nothing.
            pixels, origins = _with_stand_ins(pixels, left_out, counts)
        origins = np.where(counts > 0, origins, 0).astype(_working_type(pixels))
        sums, extremes = np.zeros((2, len(counts))), np.array([origins, origins])
        _survey(pixels, origins, sums, extremes)
        totals, squares = np.where(counts > 0, sums, 0)
        lows, highs = np.where(counts > 0, extremes, [[np.inf], [-np.inf]])
        shifts = totals / np.maximum(counts, 1)
        return cls(counts, origins + shifts, np.maximum(squares - totals * shifts, 0), lows, highs)

    def __add__(self, other: "BandSums") -> "BandSums":
        counts, gaps = self.counts + other.counts, other.means - self.means
        share = other.counts / np.maximum(counts, 1)
        scatter = self.scatter + other.scatter + gaps**2 * share * self.counts
        extremes = np.minimum(self.lows, other.lows), np.maximum(self.highs, other.highs)
        return BandSums(counts, self.means + share * gaps, scatter, *extremes)


@dataclass(frozen=True, eq=False)
class SignalSums:
    #: Of every valid sample, as `compare` counts.
    valid: BandSums
    #: Without fill and outliers. A target is for these, in the bands that are not flagged bad.
    ordinary: BandSums

    @classmethod
    def of(cls, block: Array, marked: Array | None, aside: SetAside) -> "SignalSums":
        pixels = block.reshape(-1, block.shape[2])
        missing = None if marked is None else marked.reshape(pixels.shape).copy()
        valid = BandSums.of(pixels, missing)
        if not (len(aside.fills) or aside.positions.size):
            return cls(valid, valid)
        odd = np.zeros(pixels.shape, bool) if missing is None else missing
        odd[np.flatnonzero(aside.labels)] = odd.ravel()[aside.positions] = True
        return cls(valid, BandSums.of(pixels, odd))

    def __add__(self, other: "SignalSums") -> "SignalSums":
        return SignalSums(self.valid + other.valid, self.ordinary + other.ordinary)

    def signal(self, validity: Validity) -> float:
        return without_bad_bands(self.ordinary.scatter, validity)


class ErrorSums(NamedTuple):
    #: (bands,): summed squared errors.
    bands: Array
    largest: float

    def plus(self, other: "ErrorSums") -> "ErrorSums":
        return ErrorSums(self.bands + other.bands, max(self.largest, other.largest))


def find_misses(original: Array, decoded: Array, validity: Validity) -> tuple[ErrorSums, Array]:
    """Of two blocks with the same invalid samples; and the errors in the error map's blocks."""
    blocks, n_bands = error_blocks(*original.shape[:2]).ravel(), original.shape[2]
    if original.dtype.kind != "f" and original.itemsize == 8:  # A double would round these.
        original, decoded = np.maximum(original, decoded), np.minimum(original, decoded)
        original, decoded = (
            (original - decoded).view(np.uint64),
            np.zeros(original.shape, np.uint64),
        )
    working = _working_type(original)
    squares, largest = np.zeros((blocks[-1] + 1, n_bands), working), np.zeros(n_bands, working)
    first, second = (_compilable(block.reshape(-1, n_bands)) for block in (original, decoded))
    _miss(first, second, blocks, squares, largest)
    misses = ErrorSums(squares.sum(axis=0, dtype=np.float64), float(largest.max()))
    return misses, np.delete(squares, validity.bad_bands, axis=1).sum(axis=1, dtype=np.float64)


class Comparer:
    """Takes decoded rows in any order, from any thread, and compares them with the cube's."""

    parallel, remote_safe = True, False

    def __init__(self, cube: Cube, validity: Validity) -> None:
        self._cube, self._validity = cube, validity
        self._found: dict[int, ErrorSums] = {}

    def write_rows(self, start: int, block: Array) -> None:
        original = self._cube.read_rows(start, start + len(block))
        self._found[start] = find_misses(original, block, self._validity)[0]

    def misses(self) -> ErrorSums:
        return reduce(ErrorSums.plus, (self._found[start] for start in sorted(self._found)))


def without_bad_bands(sums: Array, validity: Validity) -> float:
    return float(np.delete(sums, validity.bad_bands).sum())


def summarise(survey: SignalSums, misses: ErrorSums, validity: Validity) -> RecordedQuality:
    if not misses.largest:
        return EXACT
    signals = survey.valid.scatter
    ratios = [
        decibels(*pair) if pair[0] else math.inf for pair in zip(signals, misses.bands, strict=True)
    ]
    worst = int(np.argmin(ratios))
    return RecordedQuality(
        decibels(signals.sum(), misses.bands.sum()),
        decibels(survey.signal(validity), without_bad_bands(misses.bands, validity)),
        misses.largest,
        worst if ratios[worst] < math.inf else None,
        ratios[worst],
    )


def _compilable(pixels: Array) -> Array:
    """In a type that Numba has, and one layout, so that each type is compiled once."""
    view = np.ascontiguousarray(pixels, np.float32 if pixels.dtype == np.float16 else None).view()
    view.flags.writeable = False
    return view


def _working_type(pixels: Array) -> type[np.floating[Any]]:
    """Single precision holds short integers and their differences exactly, at twice the speed."""
    return np.float32 if pixels.dtype.kind != "f" and pixels.itemsize <= 2 else np.float64


def _with_stand_ins(pixels: Array, left_out: Array, counts: Array) -> tuple[Array, Array]:
    """With each band's first sample that is kept in place of the others; and those samples."""
    rows = np.flatnonzero(left_out.any(axis=1))
    missing = left_out[rows]
    counts -= missing.sum(axis=0)
    whole = np.append(np.flatnonzero(rows != np.arange(len(rows))), len(rows))[0]
    first = whole if whole < len(pixels) else left_out.argmin(axis=0)
    origins, filled = pixels[first, np.arange(pixels.shape[1])], pixels.copy()
    filled[rows] = np.where(missing, origins, pixels[rows])
    return _compilable(filled), origins


@kernel
def _survey(pixels: Array, origins: Array, sums: Array, extremes: Array) -> None:
    """Each band's sum and summed squares about its origin, and its least and greatest sample."""
    number, last = origins.dtype.type, len(pixels) - 1
    totals, squares = np.zeros_like(origins), np.zeros_like(origins)
    # Adding zero keeps the compiler from storing under a mask, which is slow on some processors.
    lows, highs, zero = extremes[0], extremes[1], number(0)
    for start in range(0, len(pixels), _RUN):
        # Two pixels at a time halve the loads and stores. The odd one out is counted once.
        for pixel in range(start, min(start + _RUN, len(pixels)), 2):
            first, second, share = pixels[pixel], pixels[min(pixel + 1, last)], number(pixel < last)
            for band in range(len(origins)):
                a, b = number(first[band]), number(second[band])
                lows[band] = smaller(smaller(a, b), lows[band]) + zero
                highs[band] = larger(larger(a, b), highs[band]) + zero
                a, b = a - origins[band], (b - origins[band]) * share
                totals[band] += a + b
                squares[band] += a * a + b * b
        for band in range(len(origins)):
            sums[0, band] += totals[band]
            sums[1, band] += squares[band]
            totals[band] = squares[band] = 0


@kernel
def _miss(original: Array, decoded: Array, blocks: Array, squares: Array, largest: Array) -> None:
    number, zero = squares.dtype.type, squares.dtype.type(0)
    for pixel in range(len(original)):
        first, second, sums = original[pixel], decoded[pixel], squares[blocks[pixel]]
        for band in range(len(sums)):
            # NaN and infinity come back as they were.
            miss = larger(abs(number(first[band]) - number(second[band])), zero)
            sums[band] += miss * miss
            largest[band] = larger(miss, largest[band]) + zero
