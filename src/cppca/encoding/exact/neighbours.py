"""Fitting the weights that predict a pixel's detail from its neighbours' details."""

import numpy as np

from cppca.arrays import Array
from cppca.stream.jit import kernel
from cppca.stream.v2.exact.parameters import SPATIAL_UNIT
from cppca.stream.v2.exact.pyramid import TOP_TIER, Pyramid

# Keeps the fit steady where both pairs are the same pixels, as in a single row.
_RIDGE = 1e-3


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
