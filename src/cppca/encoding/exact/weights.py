"""The least-squares weights that predict a plane: of earlier planes, and of neighbouring pixels.

A *tap* is one earlier plane and its weight. A *detail* is what the taps leave of a sample.
"""

import numpy as np

from cppca.arrays import Array
from cppca.stream.jit import kernel
from cppca.stream.v2.exact.parameters import SPATIAL_UNIT
from cppca.stream.v2.exact.pyramid import TOP_TIER, Pyramid

#: Each tap slows both ends, and twice as many gain a thousandth of the size.
MOST_CHOSEN = 16
# A plane that others explain to within this share of its variance is lost in rounding.
_COLLINEAR = 2e-6
# Keeps the fit steady where both pairs are the same pixels, as in a single row.
_RIDGE = 1e-3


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
        p = np.rint(min(max(p, -0.5), 0.5) * SPATIAL_UNIT) / SPATIAL_UNIT
        q = np.rint(min(max(q, -0.5), 0.5) * SPATIAL_UNIT) / SPATIAL_UNIT
        r, s, total = weights[left], weights[right], total + floor * (count + 1)
        changed = total - 2 * (p * a + q * b) + p * p * aa + 2 * p * q * ab + q * q * bb
        kept = total - 2 * (r * a + s * b) + r * r * aa + 2 * r * s * ab + s * s * bb
        if count * np.log2(kept / max(changed, floor)) / 2 > price * (1 + right - left):
            weights[left], weights[right] = p, q
