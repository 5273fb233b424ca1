"""The loop that the encoder and the decoder share: predict a plane, and code what that misses.

A plane is one band of a patch, or a guide: a rough principal component, sent ahead of the bands.
All arithmetic is float32 in the order written, so every machine forms the same prediction.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy import float32

from cppca.arrays import Array
from cppca.stream.fields import Fields
from cppca.stream.jit import kernel, larger, smaller
from cppca.stream.v2.entropy import rans
from cppca.stream.v2.exact.curve import N_TERMS
from cppca.stream.v2.exact.pyramid import TOP_TIER, Pyramid

#: Codes stay within ± this, where float32 quantises them without a slip.
MAX_CODE = 1 << 21
#: The columns of `PatchModel.planes`. The spatial weights are for the upright and the flat pair of
#: neighbours at tier 0, for diagonal ones, and for the two pairs at the other tiers.
STEP, CENTRE, SCALE, GROWTH, SPATIAL = range(5)
N_SPATIAL = 5
#: The rest are the terms of the plane's reach, as a curve of the predicted code.
CURVE = SPATIAL + N_SPATIAL
N_SETTINGS = CURVE + N_TERMS

# Context modelling. An error's size is predicted from a fast and a slow running sum of the sizes at
# that pixel, and from its neighbours'. Halving or doubling any of these numbers changes the
# size of real scenes by well under 1%.
_FAST, _SLOW, _SLOW_WEIGHT = float32(3 / 4), float32(63 / 64), float32(1 / 4)
# The weight of the predictor's own scale, in errors: at a pixel, and over a plane.
_PIXEL_PRIOR, _PLANE_PRIOR = float32(4), 16
# An error of 0 says little when nearly all are, so planes with scales below this count for less.
_QUIET = float32(1 / 4)
# One wild error counts as at most this many expected ones: at its pixel, and over its plane.
_WILD_PIXEL, _WILD_PLANE = float32(12), float32(256)
# Sums are kept as integers in these parts, so that their order does not matter.
_PARTS = 4096
# Subnormal floats are very slow, so running sums must not fade away.
_LEAST_SIZE = float32(2**-20)
# When errors are mostly 0, a true value lies much nearer its prediction than its code does.
_SHRINK_FADE = float32(6)
_ZERO, _HALF, _ONE, _LIMIT = float32(0), float32(0.5), float32(1), float32(MAX_CODE)


class PatchModel(NamedTuple):
    """A predictor in the units of one patch's codes."""

    #: (planes, N_SETTINGS) float32. A step of 0 means that the curve gives it.
    planes: Array
    tap_counts: Array
    #: (taps, planes): the earlier plane that each tap reads, and its float32 weight, or else 0.
    sources: Array
    weights: Array
    #: (2, bands, the patch's columns) float32: a code is gain × light + dark. Often of no bands.
    tables: Array = np.zeros((2, 0, 1), float32)


class PatchWorkspace(NamedTuple):
    """Pixels are in coding order."""

    #: (planes, pixels): what is to be coded, replaced by what it decodes to.
    codes: Array
    #: (planes, pixels): each coded sample's expected true value, less its plane's centre.
    estimates: Array
    #: (planes or 1, pixels): true where a sample is not coded.
    holes: Array
    rows: Array
    #: (2, tiers): what a pixel's running sums would be if all its errors were of the usual size.
    usual: Array
    errors: Array
    numbers: Array

    @classmethod
    def start(cls, n_planes: int, holes: Array) -> "PatchWorkspace":
        n_pixels = holes.shape[1]
        codes, estimates = np.empty((2, n_planes, n_pixels), float32)
        rows, usual = np.zeros((10, n_pixels), float32), np.zeros((2, TOP_TIER + 1), float32)
        errors, numbers = np.empty(n_pixels, np.int32), np.empty(n_pixels, np.uint16)
        return cls(codes, estimates, holes, rows, usual, errors, numbers)


def run_planes(
    model: PatchModel,
    planes: range,
    order: Pyramid,
    work: PatchWorkspace,
    coder: rans.RansEncoder | rans.RansDecoder,
) -> None:
    """Code or decode some planes. One kernel does both, so that they cannot disagree."""
    encoder = coder if isinstance(coder, rans.RansEncoder) else _idle()[0]
    decoder = coder if isinstance(coder, rans.RansDecoder) else _idle()[1]
    _run(model, planes.start, planes.stop, order, work, encoder, decoder, coder is decoder)


@cache
def _idle() -> tuple[rans.RansEncoder, rans.RansDecoder]:
    encoder = rans.RansEncoder.start(rans.family(rans.BELL), 0)
    return encoder, rans.RansDecoder.start(rans.family(rans.BELL), Fields(encoder.finish()))


@kernel
def blend(model: PatchModel, plane: int, estimates: Array, base: Array) -> None:
    """The part of a plane's prediction that comes from earlier planes."""
    sources, weights = model.sources[:, plane], model.weights[:, plane]
    for pixel in range(len(base)):
        base[pixel] = 0
    for tap in range(0, model.tap_counts[plane], 4):  # Four at a time save loads and stores.
        a, b, c, d = sources[tap], sources[tap + 1], sources[tap + 2], sources[tap + 3]
        p, q, r, s = weights[tap], weights[tap + 1], weights[tap + 2], weights[tap + 3]
        for pixel in range(len(base)):
            total = base[pixel] + p * estimates[a, pixel] + q * estimates[b, pixel]
            base[pixel] = total + r * estimates[c, pixel] + s * estimates[d, pixel]


@kernel
def _within(value: float32, low: float32, high: float32) -> float32:
    """NaN becomes `low`."""
    return smaller(larger(value, low), high)


@kernel
def _follow_curve(terms: Array, guesses: Array, steps: Array) -> None:
    start, height, below, first, first_width, second, second_width = terms
    for pixel in range(len(guesses)):
        above = guesses[pixel] - start
        reach = height + below * smaller(above, _ZERO) + first * _within(above, _ZERO, first_width)
        reach += second * _within(above - first_width, _ZERO, second_width)
        steps[pixel] = float32(2) * np.floor(_within(reach, _ZERO, _LIMIT)) + _ONE


@kernel
def _run(
    model: PatchModel,
    first: int,
    stop: int,
    order: Pyramid,
    work: PatchWorkspace,
    encoder: rans.RansEncoder,
    decoder: rans.RansDecoder,
    decoding: bool,
) -> None:
    rows, usual, errors, numbers = work.rows, work.usual, work.errors, work.numbers
    base, detail, guess, expected = rows[0], rows[1], rows[2], rows[3]
    size, fast, slow, neighbours = rows[4], rows[5], rows[6], order.neighbours
    steps, gains, darks, tables = rows[7], rows[8], rows[9], model.tables
    gains[:], first_band = _ONE, len(model.planes) - tables.shape[1]
    columns = order.pixels[: len(base) * (tables.shape[1] > 0)] % np.uint32(tables.shape[2])
    for plane in range(first, stop):
        codes, estimates, settings = work.codes[plane], work.estimates[plane], model.planes[plane]
        holes = work.holes[plane % len(work.holes)]
        steps[:], centre = settings[STEP], settings[CENTRE]
        if plane >= first_band:
            band_gains, band_darks = tables[0, plane - first_band], tables[1, plane - first_band]
            for pixel in range(len(columns)):
                gains[pixel], darks[pixel] = band_gains[columns[pixel]], band_darks[columns[pixel]]
        seen = foreseen = np.int64(_PLANE_PRIOR * _PARTS)
        blend(model, plane, work.estimates, base)
        for tier in range(TOP_TIER, -1, -1):
            start, end = order.starts[TOP_TIER - tier], order.starts[TOP_TIER - tier + 1]
            run = range(np.uint64(start), np.uint64(end))
            scale = settings[SCALE]
            for _ in range(tier):
                scale *= settings[GROWTH]
            trust, ratio = _ONE / (scale + _QUIET), float32(seen / foreseen)
            total = usual[0, tier] + _SLOW_WEIGHT * usual[1, tier] + _PIXEL_PRIOR

            # Predict each code, and the size of its error.
            if tier < TOP_TIER:
                pair = SPATIAL + (0 if tier == 0 else 2 if tier & 1 else 3)
                p, q = settings[pair], settings[pair + 1 - (tier & 1)]
                total += float32(4) * (scale * trust) * ratio
                for pixel in run:
                    a, b = neighbours[0, pixel], neighbours[1, pixel]
                    c, d = neighbours[2, pixel], neighbours[3, pixel]
                    guess[pixel] = p * (detail[a] + detail[b]) + q * (detail[c] + detail[d])
                    expected[pixel] = (size[a] + size[b]) + (size[c] + size[d])
            else:
                for pixel in run:
                    guess[pixel] = expected[pixel] = 0
            factor = scale / total
            for pixel in run:
                light = base[pixel] + guess[pixel] + centre
                guess[pixel] = _within(light * gains[pixel] + darks[pixel], -_LIMIT, _LIMIT)
            if not settings[STEP]:
                _follow_curve(settings[CURVE:], guess[start:end], steps[start:end])
            for pixel in run:
                sizes = fast[pixel] + _SLOW_WEIGHT * slow[pixel] + expected[pixel]
                expected[pixel] = (sizes + _PIXEL_PRIOR) * factor
                offset = np.int32(rans.N_TABLES if steps[pixel] == _ONE else 0)
                number = rans.table_for(expected[pixel] * ratio) + offset
                numbers[pixel] = 0 if holes[pixel] else number

            # An error's sign is taken towards the side from which its prediction was rounded.
            if decoding:
                rans.take_run(decoder, numbers[start:end], errors[start:end])
            else:
                for pixel in run:
                    rounded = np.rint(guess[pixel])
                    error = np.rint((codes[pixel] - rounded) / steps[pixel])
                    error = -error if guess[pixel] < rounded else error
                    errors[pixel] = np.int32(_ZERO if holes[pixel] else error)
            for pixel in run:
                rounded, error = np.rint(guess[pixel]), float32(errors[pixel])
                code = rounded + (-error if guess[pixel] < rounded else error) * steps[pixel]
                shrink = _HALF - _HALF / steps[pixel]
                share = shrink / (_ONE + _SHRINK_FADE * (expected[pixel] * ratio))
                belief = code - (code - guess[pixel]) * share
                estimate = (belief - darks[pixel]) / gains[pixel] - centre
                codes[pixel], estimates[pixel] = code, estimate
                detail[pixel] = estimate - base[pixel]

            # Learn from the errors' sizes.
            now = due = np.int64(0)
            for pixel in run:
                mean = expected[pixel] * ratio
                magnitude = mean if holes[pixel] else abs(float32(errors[pixel]))
                now += np.int32(_within(magnitude * trust, _ZERO, _WILD_PLANE) * float32(_PARTS))
                capped = _within(expected[pixel] * trust, _ZERO, _WILD_PLANE)
                due += np.int32(capped * float32(_PARTS))
                magnitude = _within(magnitude, _LEAST_SIZE, _WILD_PIXEL * mean + _ONE) * trust
                size[pixel] = magnitude
                fast[pixel] = _FAST * fast[pixel] + magnitude
                slow[pixel] = _SLOW * slow[pixel] + magnitude
            if tier < TOP_TIER:
                seen, foreseen = seen + now, foreseen + due
            usual[0, tier] = _FAST * usual[0, tier] + scale * trust
            usual[1, tier] = _SLOW * usual[1, tier] + scale * trust
        if not decoding:
            rans.put_run(encoder, errors, numbers)
