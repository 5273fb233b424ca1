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
from cppca.stream.v2.exact.parameters import scale_of
from cppca.stream.v2.exact.prediction import PatchModel, PatchWorkspace, blend, run_planes
from cppca.stream.v2.exact.pyramid import TOP_TIER, Pyramid

# A band may read the guides and this many bands before it.
_WINDOW = 256
# The bits that a tap takes, and a change in any other number, in the two copies of the setup.
_TAP_BITS = 28
_CHANGE_BITS = 12
# The best of many useless taps seems to save about this many bits in any sample.
_CHANCE_BITS = 6
# Rounding a number may add this many times one pixel's variance, summed over all the pixels,
# though no sample tells a weight well enough for more than a few times its own pixels.
_ROUNDING, _MOST_REPEATS = 2, 8
# Errors with less variance than this, in squared steps, cost little more than none.
_FLOOR = 0.025
#: Each tap slows both ends, and twice as many gain a thousandth of the size.
MOST_CHOSEN = 16
# A plane that others explain to within this share of its variance is lost in rounding.
_COLLINEAR = 2e-6
# Keeps the fit steady where both pairs are the same pixels, as in a single row.
_RIDGE = 1e-3


class Taps(NamedTuple):
    sources: Array
    integers: Array
    exponents: Array


class PlaneFit(NamedTuple):
    """A predictor's numbers, in each plane's codes rather than in levels."""

    centres: Array
    centre_exponents: Array
    scales: Array
    growths: Array
    spatial: Array
    taps: list[Taps]


class _Window:
    """The planes that may be read, and their covariance. Each new band replaces the oldest."""

    def __init__(self, n_planes: int, n_guides: int, sensed: Array) -> None:
        n_slots = min(n_planes, n_guides + _WINDOW)
        self.planes, self.means = np.zeros(n_slots, np.int64), np.zeros(n_slots)
        self.products = np.zeros((n_slots, n_slots))
        self._estimates = np.empty((n_slots, len(sensed)), np.float32)
        self._n_guides, self._n_filled = n_guides, 0
        self._shares = sensed / np.float32(max(sensed.sum(), 1))

    def compare(self, values: Array) -> tuple[float, float, Array]:
        """Their mean, their variance, and their covariance with each plane in the window."""
        mean = values @ self._shares
        weighted = (centred := values - mean) * self._shares
        return float(mean), float(centred @ weighted), self._estimates[: self._n_filled] @ weighted

    def add(self, plane: int, estimates: Array) -> None:
        slot = min(plane, self._n_guides + (plane - self._n_guides) % _WINDOW)
        self._n_filled = filled = max(self._n_filled, slot + 1)
        self.planes[slot], self.means[slot] = plane, (mean := estimates @ self._shares)
        centred = np.subtract(estimates, mean, out=self._estimates[slot])
        row = self._estimates[:filled] @ (centred * self._shares)
        self.products[slot, :filled] = self.products[:filled, slot] = row


def fit_planes(
    work: PatchWorkspace,
    order: Pyramid,
    settings: Array,
    steps: Array,
    n_guides: int,
    repeats: float,
) -> PlaneFit:
    """`work` holds the training patches' codes, and the cube is `repeats` times as large.

    `settings` are those of `plane_settings`, and `steps` each plane's usual step.
    """
    n_planes, n_pixels = work.codes.shape
    sensed = np.asarray(~work.holes.all(axis=0), np.float32)
    count, window = max(float(sensed.sum()), 1.0), _Window(n_planes, n_guides, sensed)
    gain = 2 ** min(2 * max(_TAP_BITS / repeats, _CHANCE_BITS) / count, 64)
    grain = _ROUNDING / (count * min(repeats, _MOST_REPEATS))
    model = PatchModel(
        settings.astype(np.float32),
        np.zeros(n_planes + 1, np.int64),
        np.zeros(n_planes * MOST_CHOSEN, np.uint32),
        np.zeros(n_planes * MOST_CHOSEN, np.float32),
    )
    encoder, details = RansEncoder.start(family(BELL), n_pixels), np.empty(n_pixels, np.float32)
    passes = np.flatnonzero(np.diff(order.starts))
    firsts, sums = order.starts[passes], np.zeros((n_planes, len(passes)), np.int64)
    taps, centres, powers, spatial, scale = [], [], [], np.zeros(prediction.N_SPATIAL), 1.0
    for plane, step in enumerate(steps.tolist()):
        floor, start = _FLOOR * step * step, int(model.starts[plane])
        mean, variance, target = window.compare(work.codes[plane])
        (slots, integers, exponents), variance = choose_taps(
            window.products, target.astype(np.float64), variance, floor, gain, grain
        )
        taps.append(Taps(window.planes[slots], integers, exponents))
        model.sources[start : start + len(slots)] = taps[-1].sources
        model.weights[start : start + len(slots)] = weights = np.ldexp(integers, exponents)
        model.starts[plane + 1] = start - -len(slots) // prediction.TAP_GROUP * prediction.TAP_GROUP
        powers.append(round(math.log2(12 * grain * (variance + floor)) / 2))
        unit = 2.0 ** powers[-1]
        centres.append(round((mean - float(window.means[slots] @ weights)) / unit) * unit)

        blend(model, plane, work.estimates, details)
        np.subtract(work.codes[plane] - np.float32(centres[-1]), details, out=details)
        fit_neighbours(order, details, work.holes[plane], floor, _CHANGE_BITS / repeats, spatial)
        # The scale hardly changes what is decoded, so the last plane's will do for now.
        model.planes[plane, prediction.CENTRE : prediction.SPATIAL] = centres[-1], scale, 1
        model.planes[plane, prediction.SPATIAL : prediction.CURVE] = spatial
        encoder.counts[:] = 0
        run_planes(model, range(plane, plane + 1), order, work, encoder)
        window.add(plane, work.estimates[plane])
        np.add.reduceat(np.abs(work.errors), firsts, dtype=np.int64, out=sums[plane])
        scale = max(int(sums[plane, -1]) / (n_pixels - int(firsts[-1])), parameters.SCALES[0])

    tiers = np.hsplit(work.holes, firsts[1:])
    counts = np.array([np.count_nonzero(~holes, axis=1) for holes in tiers]).T
    scales = _fit_scales(sums[:, 1:] * repeats, counts[:, 1:] * repeats, TOP_TIER - passes[1:])
    codes = np.rint(
        model.planes[:, prediction.SPATIAL : prediction.CURVE].T * parameters.SPATIAL_UNIT
    ).astype(np.int64)
    return PlaneFit(np.array(centres), np.array(powers), *scales, codes, taps)


def _fit_scales(sums: Array, counts: Array, tiers: Array) -> tuple[Array, Array]:
    """Scale and growth codes, from (planes, tiers) sums of the errors' magnitudes, and counts."""
    growths = (1 + np.arange(parameters.MOST_GROWTH + 1)[:, None] / parameters.GROWTH_UNIT) ** tiers

    def bits(means: Array, sums: Array, counts: Array) -> Array:
        """Of geometric distributions with these means."""
        total: Array = (counts * np.log2(1 + means) + sums * np.log2(1 + 1 / means)).sum(axis=-1)
        return total

    means = sums.sum(axis=1)[:, None] / np.maximum(counts @ growths.T, 1e-9)
    means = np.maximum(means, parameters.SCALES[0])
    chosen = _steady(bits(means[..., None] * growths, sums[:, None], counts[:, None]))
    codes = np.arange(*(parameters.SCALE_CODES * np.log2(parameters.SCALES)).astype(np.int64))
    options = scale_of(codes)[:, None, None] * growths
    zeros, ones = np.log2(1 + options), np.log2(1 + 1 / options)
    costs = np.empty((len(chosen), len(codes)))
    for growth in np.unique(chosen):
        planes = chosen == growth
        costs[planes] = counts[planes] @ zeros[:, growth].T + sums[planes] @ ones[:, growth].T
    return codes[_steady(costs)], chosen


def _steady(costs: Array) -> Array:
    """Hysteresis: each row keeps the column that the row before took, unless a change pays."""
    chosen, least = costs.argmin(axis=1), costs.min(axis=1)
    for row in range(1, len(costs)):
        if costs[row, chosen[row - 1]] <= least[row] + _CHANGE_BITS:
            chosen[row] = chosen[row - 1]
    return np.asarray(chosen)


@kernel
def choose_taps(
    products: Array, target: Array, variance: float, floor: float, gain: float, grain: float
) -> tuple[Array, float]:
    """(3, taps): the planes, and their weights' integers and exponents; and the variance left.

    It is forward selection, as a Cholesky factorisation whose pivots explain the most. `products`
    is the candidates' covariance, and `target` their covariance with the plane, which is used up.
    A tap must divide (variance + `floor`) by `gain`. Rounding a weight may add `grain` times that.
    """
    factors, chosen = np.empty((MOST_CHOSEN, len(target))), np.empty((3, MOST_CHOSEN), np.int64)
    left, weights, count = np.empty(len(target)), np.empty(MOST_CHOSEN), 0
    for plane in range(len(target)):
        left[plane] = products[plane, plane] * (1 + _COLLINEAR / 2) + 1e-3
    while count < MOST_CHOSEN:
        best, source = 0.0, 0
        for plane in range(len(target)):
            usable = left[plane] > _COLLINEAR * products[plane, plane] + 2e-3
            if usable and target[plane] * target[plane] > best * left[plane]:
                best, source = target[plane] * target[plane] / left[plane], plane
        if not (max(variance - best, 0.0) + floor) * gain < variance + floor:
            break
        pivot = np.sqrt(left[source])
        for plane in range(len(target)):
            factors[count, plane] = products[source, plane] / pivot
        for earlier in range(count):
            share = factors[earlier, source] / pivot
            for plane in range(len(target)):
                factors[count, plane] -= share * factors[earlier, plane]
        factors[count, source], weights[count] = pivot, target[source] / pivot
        for plane in range(len(target)):
            target[plane] -= weights[count] * factors[count, plane]
            left[plane] -= factors[count, plane] * factors[count, plane]
        chosen[0, count], variance = source, max(variance - best, 0.0)
        count += 1

    # Babai's rounding: the last weight first, so that the earlier ones make up for it.
    tolerance = np.sqrt(12 * grain * (variance + floor))
    for tap in range(count - 1, -1, -1):
        wanted, pivot = weights[tap], factors[tap, chosen[0, tap]]
        for later in range(tap + 1, count):
            wanted -= factors[tap, chosen[0, later]] * weights[later]
        exponent = np.rint(np.log2(tolerance / pivot))
        integer = np.rint(wanted / pivot / np.exp2(exponent))
        chosen[1, tap], chosen[2, tap] = integer, exponent
        weights[tap] = integer * np.exp2(exponent)
    return chosen[:, :count], variance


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
