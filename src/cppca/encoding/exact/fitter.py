"""A closed-loop fit: each plane is fitted to the decoded planes before it, by running the coder.

A *tap* is one earlier plane and its weight. A *detail* is what the taps leave of a sample.
"""

import math
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.stream.jit import kernel
from cppca.stream.v2.entropy.rans import BELL, RansEncoder, family
from cppca.stream.v2.exact import parameters, prediction
from cppca.stream.v2.exact.levels import CodeSplit, LevelGrid
from cppca.stream.v2.exact.parameters import Predictor, ScaledIntegers, scale_of
from cppca.stream.v2.exact.prediction import PatchModel, PatchWorkspace, run_planes
from cppca.stream.v2.exact.pyramid import TOP_TIER, Pyramid

# A band may read the guides and this many bands before it.
_WINDOW = 256
# The bits that a tap takes, and a change in any other number, in the two copies of the setup.
_TAP_BITS = 28
_CHANGE_BITS = 16
# The best of many useless taps seems to save about this many bits in any sample.
_CHANCE_BITS = 6
# Rounding a number may add this many times one pixel's variance, summed over all the pixels,
# though no sample tells a weight well enough for more than a few times its own pixels.
_ROUNDING, _MOST_REPEATS = 2, 8
# Errors with less variance than this, in squared steps, cost little more than none.
_FLOOR = 0.025
# Each tap slows both ends, and twice as many gain a thousandth of the size.
_MOST_CHOSEN = 16
# A plane that others explain to within this share of its variance is lost in rounding.
_COLLINEAR = 2e-6
# Keeps the fit steady where both pairs are the same pixels, as in a single row.
_RIDGE = 1e-3


class Training(NamedTuple):
    """What a fit learns from. It changes all of this, as it replaces planes by their estimates."""

    #: The codes' (planes,) means and (planes, planes) covariance, over so many pixels.
    means: Array
    covariance: Array
    n_pixels: int
    #: Those pixels, or some of them, ready for the coder.
    work: PatchWorkspace
    order: Pyramid
    #: (planes,): the usual steps.
    steps: Array


def fit_planes(training: Training, grid: LevelGrid, split: CodeSplit, repeats: float) -> Predictor:
    """A predictor in codes, not levels, for a cube that is `repeats` times as large."""
    means, covariance, count, work, order, steps = training
    (n_planes, n_pixels), n_guides = work.codes.shape, len(steps) - len(split.shifts)
    sensed = np.asarray(~work.holes.all(axis=0), np.float32)
    n_sensed = max(float(sensed.sum()), 1.0)
    # The cube has this many times the pixels that go through the coder.
    shares, times = sensed / np.float32(n_sensed), repeats * count / n_sensed
    gain = 2 ** min(2 * max(_TAP_BITS / repeats, _CHANCE_BITS) / count, 64)
    grain = _ROUNDING / (count * min(repeats, _MOST_REPEATS))
    # Each tap's plane, and its weight's integer and exponent.
    taps = np.zeros((3, parameters.MOST_TAPS, n_planes), np.int64)
    settings = parameters.plane_settings(n_guides, grid, split).astype("f4")
    weights = np.zeros(taps.shape[1:], np.float32)
    model = PatchModel(settings, np.zeros(n_planes, np.int64), taps[0], weights)
    encoder, details = RansEncoder.start(family(BELL), n_pixels), np.empty(n_pixels, np.float32)
    passes = np.flatnonzero(np.diff(order.starts))
    firsts, sums = order.starts[passes], np.zeros((n_planes, len(passes)), np.int64)
    centres = ScaledIntegers(*np.zeros((2, n_planes), np.int64))
    spatial, scale = np.zeros(prediction.N_SPATIAL), 1.0
    work.estimates[:] = work.codes  # Until each plane is coded.
    for plane, step in enumerate(steps.tolist()):
        floor, own, first = _FLOOR * step * step, taps[..., plane], max(n_guides, plane - _WINDOW)
        near = np.concatenate([np.arange(min(n_guides, plane)), np.arange(first, plane)])
        n_taps, variance = choose_taps(covariance, plane, near, floor, gain, grain, own)
        model.tap_counts[plane] = n_taps
        weights[:, plane] = np.ldexp(own[1], own[2])
        power = round(math.log2(12 * grain * (variance + floor)) / 2)
        offset = means[plane] - means[own[0]] @ weights[:, plane]
        centres.integers[plane], centres.exponents[plane] = round(offset / 2.0**power), power
        centre = math.ldexp(centres.integers[plane], power)

        prediction.blend(model, plane, work.estimates, details)
        np.subtract(original := work.codes[plane] - centre, details, out=details)
        fit_neighbours(order, details, work.holes[plane], floor, _CHANGE_BITS / times, spatial)
        # The scale hardly changes what is decoded, so the last plane's will do for now.
        settings[plane, prediction.CENTRE : prediction.SPATIAL] = centre, scale, 1
        settings[plane, prediction.SPATIAL : prediction.CURVE] = spatial
        encoder.counts[:] = 0
        run_planes(model, range(plane, plane + 1), order, work, encoder)
        np.add.reduceat(np.abs(work.errors), firsts, dtype=np.int64, out=sums[plane])
        scale = max(int(sums[plane, -1]) / (n_pixels - int(firsts[-1])), parameters.SCALES[0])

        # Later planes read this one as decoded. Unless all pixels show how its errors go with the
        # other planes, those are taken for white noise.
        errors = work.estimates[plane] - original
        means[plane] += (bias := errors @ shares) - centre
        weighted = (errors - bias) * shares
        if n_sensed == count and weighted.any():
            last = n_planes if plane < n_guides else plane + _WINDOW
            for others in (slice(n_guides), slice(first, last + 1)):
                covariance[plane, others] += (change := work.estimates[others] @ weighted)
                covariance[others, plane] += change
            covariance[plane, plane] -= errors @ weighted
        else:
            covariance[plane, plane] += errors @ weighted

    counts = np.add.reduceat(~work.holes, firsts, axis=1, dtype=np.int32) * times
    scales = _fit_scales(sums[:, 1:] * times, counts[:, 1:], TOP_TIER - passes[1:])
    spatial = settings[:, prediction.SPATIAL : prediction.CURVE].T * parameters.SPATIAL_UNIT
    spatial, exact_weights = np.rint(spatial).astype(np.int64), ScaledIntegers(*taps[1:])
    return Predictor(grid, centres, *scales, spatial, model.tap_counts, taps[0], exact_weights)


def _fit_scales(sums: Array, counts: Array, tiers: Array) -> tuple[Array, Array]:
    """Scale and growth codes, from (planes, tiers) sums of the errors' magnitudes, and counts."""
    growths = (1 + np.arange(parameters.MOST_GROWTH + 1)[:, None] / parameters.GROWTH_UNIT) ** tiers
    codes = np.arange(*(parameters.SCALE_CODES * np.log2(parameters.SCALES)).astype(np.int64))
    # The bits of each plane, growth and scale, if magnitudes have geometric distributions.
    means = growths[..., None] * scale_of(codes)
    bits = np.log2(1 + np.hstack([means, 1 / means])).astype(np.float32)
    costs = (np.hstack([counts, sums]).astype(np.float32) @ bits).swapaxes(0, 1)
    chosen = _steady(costs.min(axis=2))
    return codes[_steady(costs[np.arange(len(chosen)), chosen])], chosen


def _steady(costs: Array) -> Array:
    """Hysteresis: each row keeps the column that the row before took, unless a change pays."""
    chosen, least = costs.argmin(axis=1), costs.min(axis=1)
    for row in range(1, len(costs)):
        if costs[row, chosen[row - 1]] <= least[row] + _CHANGE_BITS:
            chosen[row] = chosen[row - 1]
    return np.asarray(chosen)


@kernel
def choose_taps(
    covariance: Array, plane: int, near: Array, floor: float, gain: float, grain: float, taps: Array
) -> tuple[int, float]:
    """Fill (3, taps) with some of the planes `near`, and their weights' integers and exponents.

    It is forward selection, as a Cholesky factorisation whose pivots explain the most. A tap must
    divide (variance + `floor`) by `gain`. Rounding a weight may add `grain` times that. Returns the
    number of taps, and the variance that they leave.
    """
    factors, (target, left, least) = np.empty((_MOST_CHOSEN, len(near))), np.empty((3, len(near)))
    weights, chosen = np.empty(_MOST_CHOSEN), np.empty(_MOST_CHOSEN, np.int64)
    count, variance = 0, max(covariance[plane, plane], 0.0)
    for i, other in enumerate(near):
        target[i], least[i] = covariance[plane, other], _COLLINEAR * covariance[other, other] + 2e-3
        left[i] = covariance[other, other] + least[i] / 2
    while count < _MOST_CHOSEN:
        best, source = 0.0, 0
        for i in range(len(near)):
            if left[i] > least[i] and target[i] * target[i] > best * left[i]:
                best, source = target[i] * target[i] / left[i], i
        if not (max(variance - best, 0.0) + floor) * gain < variance + floor:
            break
        pivot = np.sqrt(left[source])
        for i in range(len(near)):
            factors[count, i] = covariance[near[source], near[i]] / pivot
        for earlier in range(count):
            share = factors[earlier, source] / pivot
            for i in range(len(near)):
                factors[count, i] -= share * factors[earlier, i]
        factors[count, source], weights[count] = pivot, target[source] / pivot
        for i in range(len(near)):
            target[i] -= weights[count] * factors[count, i]
            left[i] -= factors[count, i] * factors[count, i]
        chosen[count], variance = source, max(variance - best, 0.0)
        count += 1

    # Babai's rounding: the last weight first, so that the earlier ones make up for it.
    tolerance = np.sqrt(12 * grain * (variance + floor))
    for tap in range(count - 1, -1, -1):
        wanted, pivot = weights[tap], factors[tap, chosen[tap]]
        for later in range(tap + 1, count):
            wanted -= factors[tap, chosen[later]] * weights[later]
        exponent = np.rint(np.log2(tolerance / pivot))
        integer = np.rint(wanted / pivot / np.exp2(exponent))
        taps[0, tap], taps[1, tap], taps[2, tap] = near[chosen[tap]], integer, exponent
        weights[tap] = integer * np.exp2(exponent)
    return count, variance


@kernel
def fit_neighbours(
    order: Pyramid, details: Array, holes: Array, floor: float, price: float, weights: Array
) -> None:
    """Change each group's `weights` if that saves more than `price` bits for each of them."""
    neighbours, starts = order.neighbours, order.starts
    for pixel in range(len(details)):
        details[pixel] = 0 if holes[pixel] else details[pixel]
    # Tier 0 has two weights, the diagonal tiers share one, and the other tiers share two.
    for group in range(3):
        count = total = a = b = aa = ab = bb = 0.0
        for tier in range(group, TOP_TIER if group else 1, 2):
            first = TOP_TIER - tier
            for pixel in range(np.uint64(starts[first]), np.uint64(starts[first + 1])):
                if not holes[pixel]:
                    own = details[pixel]
                    p = details[neighbours[0, pixel]] + details[neighbours[1, pixel]]
                    q = details[neighbours[2, pixel]] + details[neighbours[3, pixel]]
                    count, total, a, b = count + 1, total + own * own, a + own * p, b + own * q
                    aa, ab, bb = aa + p * p, ab + p * q, bb + q * q
        ridge, left, right = _RIDGE * (aa + bb) + floor, 2, 2
        p = q = (a + b) / (aa + 2 * ab + bb + ridge)
        if group != 1:
            left, right = (3, 4) if group else (0, 1)
            determinant = (aa + ridge) * (bb + ridge) - ab * ab
            p = (a * (bb + ridge) - b * ab) / determinant
            q = (b * (aa + ridge) - a * ab) / determinant
        p = np.rint(min(max(p, -0.5), 0.5) * parameters.SPATIAL_UNIT) / parameters.SPATIAL_UNIT
        q = np.rint(min(max(q, -0.5), 0.5) * parameters.SPATIAL_UNIT) / parameters.SPATIAL_UNIT
        r, s, total = weights[left], weights[right], total + floor * (count + 1)
        changed = total - 2 * (p * a + q * b) + p * p * aa + 2 * p * q * ab + q * q * bb
        kept = total - 2 * (r * a + s * b) + r * r * aa + 2 * r * s * ab + s * s * bb
        if count * np.log2(kept / max(changed, floor)) / 2 > price * (1 + right - left):
            weights[left], weights[right] = p, q
