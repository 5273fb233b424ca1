"""Choosing the earlier planes that predict a plane, as long as each pays for its bytes."""

import numpy as np

from cppca.arrays import Array
from cppca.stream.jit import kernel

# A plane that others explain to within this share of its variance is lost in rounding.
_COLLINEAR = 2e-6


def choose_taps(
    products: Array,
    target: Array,
    variance: float,
    floor: float,
    gain: float,
    grain: float,
    most: int,
) -> tuple[Array, Array, Array, float]:
    """The chosen planes, their weights as integers and exponents, and the variance left.

    `products` is the candidates' covariance, and `target` their covariance with the plane. A tap
    must divide (variance + `floor`) by `gain`. Rounding a weight may add `grain` times that sum.
    """
    factors, chosen = np.empty((most, len(target))), np.zeros((3, most), np.int64)
    left = np.diagonal(products) * (1 + _COLLINEAR / 2) + 1e-3
    count, variance = _choose(
        products,
        target.astype(np.float64),
        left,
        factors,
        chosen,
        np.empty(most),
        variance,
        floor,
        gain,
        grain,
    )
    sources, integers, exponents = chosen[:, :count]
    return sources, integers, exponents, variance


@kernel
def _choose(
    products: Array,
    target: Array,
    left: Array,
    factors: Array,
    chosen: Array,
    weights: Array,
    variance: float,
    floor: float,
    gain: float,
    grain: float,
) -> tuple[int, float]:
    """A Cholesky factorisation whose pivots are the planes that explain the most."""
    count = 0
    while count < len(weights):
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

    # Round the last weight first, so that the earlier ones make up for it.
    tolerance = np.sqrt(12 * grain * (variance + floor))
    for tap in range(count - 1, -1, -1):
        wanted, pivot = weights[tap], factors[tap, chosen[0, tap]]
        for later in range(tap + 1, count):
            wanted -= factors[tap, chosen[0, later]] * weights[later]
        exponent = np.rint(np.log2(tolerance / pivot))
        integer = np.rint(wanted / pivot / np.exp2(exponent))
        chosen[1, tap], chosen[2, tap], weights[tap] = (
            integer,
            exponent,
            integer * np.exp2(exponent),
        )
    return count, variance
