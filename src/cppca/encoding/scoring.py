"""What a tile costs and loses. Its sums are those of `compare`, but from compiled loops."""

import operator
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.cube.cube import Cube
from cppca.quality import BandSums, ErrorSums, SignalSums, split_doubles
from cppca.screening.aside import SetAside
from cppca.stream.jit import kernel, larger, smaller
from cppca.stream.v2.error_map import error_blocks

# Single precision sums this many pixels before double precision takes over.
_RUN = 64


class TileCost(NamedTuple):
    step: float
    size: int
    n_sensed: int
    #: The squared error that coding adds to the ordinary samples.
    error: float
    #: None without the original, and the errors also if they depend on a decoder's fit.
    signal: SignalSums | None = None
    errors: ErrorSums | None = None


def sum_signal(block: Array, invalid: Array | None, aside: SetAside) -> SignalSums:
    pixels = block.reshape(-1, block.shape[2])
    left_out = None if invalid is None else invalid.reshape(pixels.shape)
    valid = sum_bands(pixels, left_out)
    if not (len(aside.fills) or aside.positions.size):
        return SignalSums(valid, valid)
    odd = np.zeros(pixels.shape, bool) if left_out is None else left_out.copy()
    odd[np.flatnonzero(aside.labels)] = odd.ravel()[aside.positions] = True
    return SignalSums(valid, sum_bands(pixels, odd))


def sum_bands(pixels: Array, left_out: Array | None) -> BandSums:
    """Of (pixels, bands). Sums are about one of each band's own samples, so they do not cancel."""
    if pixels.dtype.kind != "f" and pixels.itemsize == 8:  # A double would round these.
        nearest, rest = split_doubles(pixels)
        first = 0 if left_out is None else left_out.argmin(axis=0)
        base = nearest[first, np.arange(pixels.shape[1])]
        near = sum_bands(nearest - base + rest, left_out)
        lows, highs = base + near.lows, base + near.highs
        merged = (lows == highs) & (near.lows < near.highs)
        highs = np.where(merged, np.nextafter(highs, np.inf), highs)
        return replace(near, lows=lows, highs=highs, base=base)
    origins, counts = pixels[0], np.full(pixels.shape[1], float(len(pixels)))
    if left_out is not None:
        # The origin adds nothing to any sum, so it takes the place of what is left out.
        rows = np.flatnonzero(left_out.any(axis=1))
        counts -= left_out[rows].sum(axis=0)
        whole = np.delete(np.arange(len(pixels)), rows)
        first = whole[0] if whole.size else left_out.argmin(axis=0)
        origins, pixels = pixels[first, np.arange(len(counts))], pixels.copy()
        pixels[rows] = np.where(left_out[rows], origins, pixels[rows])
    origins = np.where(counts > 0, origins, 0).astype(_working_type(pixels))
    sums, extremes = np.zeros((2, len(counts))), np.array([origins, origins])
    _sum_bands(_compilable(pixels), origins, sums, extremes)
    return BandSums.about(origins, counts, sums, extremes)


def sum_errors(original: Array, decoded: Array, bad_bands: Array) -> tuple[ErrorSums, Array]:
    """Of two blocks with the same invalid samples; and the good bands' in each `error_blocks`."""
    blocks, n_bands = error_blocks(*original.shape[:2]).ravel(), original.shape[2]
    if original.dtype.kind != "f" and original.itemsize == 8:  # A double would round these.
        original = (np.maximum(original, decoded) - np.minimum(original, decoded)).view(np.uint64)
        decoded = np.zeros_like(original)
    working = _working_type(original)
    squares, largest = np.zeros((blocks[-1] + 1, n_bands), working), np.zeros(n_bands, working)
    first, second = (_compilable(block.reshape(-1, n_bands)) for block in (original, decoded))
    _sum_errors(first, second, blocks, squares, largest)
    errors = ErrorSums(squares.sum(axis=0, dtype=np.float64), float(largest.max()))
    return errors, np.delete(squares, bad_bands, axis=1).sum(axis=1, dtype=np.float64)


class Comparer:
    """Takes decoded rows in any order, from any thread, and compares them with the cube's."""

    parallel, remote_safe = True, False

    def __init__(self, cube: Cube) -> None:
        self._cube = cube
        self._found: dict[int, ErrorSums] = {}

    def write_rows(self, start: int, block: Array) -> None:
        original = self._cube.read_rows(start, start + len(block))
        self._found[start] = sum_errors(original, block, self._cube.validity.bad_bands)[0]

    def errors(self) -> ErrorSums:
        return reduce(operator.add, (self._found[start] for start in sorted(self._found)))


def _compilable(pixels: Array) -> Array:
    """In a type that Numba has, and one layout, so that each type is compiled once."""
    view = np.ascontiguousarray(pixels, np.float32 if pixels.dtype == np.float16 else None).view()
    view.flags.writeable = False
    return view


def _working_type(pixels: Array) -> type[np.floating[Any]]:
    """Single precision holds short integers and their differences exactly, at twice the speed."""
    return np.float32 if pixels.dtype.kind != "f" and pixels.itemsize <= 2 else np.float64


@kernel
def _sum_bands(pixels: Array, origins: Array, sums: Array, extremes: Array) -> None:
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
def _sum_errors(
    original: Array, decoded: Array, blocks: Array, squares: Array, largest: Array
) -> None:
    number, zero = squares.dtype.type, squares.dtype.type(0)
    for pixel in range(len(original)):
        first, second, sums = original[pixel], decoded[pixel], squares[blocks[pixel]]
        for band in range(len(sums)):
            # NaN and infinity come back as they were.
            error = larger(abs(number(first[band]) - number(second[band])), zero)
            sums[band] += error * error
            largest[band] = larger(error, largest[band]) + zero
