"""Choose the basis in which measurements are coded, from the measurements alone.

A partition's values are strongly correlated. Turned to follow a few spectral axes that all
partitions share, they become a few strong images and many weak ones.
"""

from dataclasses import dataclass

import numpy as np

from cppca.arrays import Array
from cppca.errors import InputError
from cppca.recovery.gaussian import Gaussian
from cppca.sensing.layout import Layout
from cppca.sensing.moments import eigenpairs
from cppca.sensing.sensor import Sensor
from cppca.stream.v1.setup import Setup

# The mean squared error, in squared steps, that the quantiser leaves in a plane worth coding.
_WATER_LEVEL = 0.08
# An axis stored with a smaller scale than this times √bands is mostly rounding error.
_LEAST_SCALE = 0.8


@dataclass(frozen=True)
class Forecast:
    """What coding planes of these variances would cost and lose, if they were Gaussian."""

    variances: Array

    def bits(self, step: float) -> float:
        """A pixel's bits."""
        return float(np.log2(np.maximum(self.variances / (_WATER_LEVEL * step**2), 1)).sum() / 2)

    def error(self, step: float) -> float:
        """A pixel's squared error."""
        return float(np.minimum(self.variances, _WATER_LEVEL * step**2).sum())


def worthwhile_axes(
    covariance: Array, n_directions: int, n_planes: int, step: float, n_pixels: int
) -> Array:
    """The leading axes that save more bits than they take, as (axes, bands) integers.

    `covariance` has rank `n_directions`, of which `n_planes` random ones are measured.
    """
    n_bands = len(covariance)
    variances, axes = eigenpairs(covariance)
    variances = variances[:n_directions] / step**2
    counts = np.arange(n_planes + 1)
    tails = np.append(np.cumsum(variances[::-1])[::-1], 0)[counts] / np.maximum(
        n_directions - counts, 1
    )
    shares = (n_planes - counts[:-1]) / (n_directions - counts[:-1])
    planes = shares * variances[:n_planes] + (1 - shares) * tails[1:]
    # At this scale an axis's rounding error costs about as much as the bits of its two copies.
    scales = np.sqrt(n_pixels * shares * variances[:n_planes] / 4)
    stored = 2 * n_bands * np.log2(1 + 4.1 * scales / np.sqrt(n_bands)) + n_bands
    costs = (n_planes - counts) * n_pixels * _cost(tails)
    costs[1:] += np.cumsum(n_pixels * _cost(planes) + stored)
    count = min(int(np.argmin(costs)), np.count_nonzero(scales > _LEAST_SCALE * np.sqrt(n_bands)))
    integers: Array = np.rint(axes[:count] * np.minimum(scales[:count, None], 2.0**44))
    # With very few bands, rounding can make an axis repeat the ones before it.
    novelty = np.abs(np.diagonal(np.linalg.qr(integers.T, mode="r")))
    return integers[: np.argmin([*(novelty > 0.1), False])]


def design_setup(
    layout: Layout, sensor: Sensor, model: Gaussian, step: float, n_pixels: int
) -> Setup:
    """The basis for about `n_pixels` that follow `model`, to be quantised with about `step`."""
    projection = sensor.projection
    n_learned, n_bands = projection.n_learned, sensor.n_bands
    learned = projection.matrices[0, :, :n_learned]
    outside = np.eye(n_bands) - learned @ learned.T
    n_random = sensor.n_measurements - n_learned
    remaining = outside @ model.covariance @ outside
    basis_axes = worthwhile_axes(remaining, n_bands - n_learned, n_random, step, n_pixels)
    base = float(model.mean[0])
    reach = float(np.abs(model.mean - base).max())
    unit = max(step * np.sqrt(8 / n_pixels), reach * 2.0**-44)
    offset_codes = np.rint((model.mean - base) / unit)
    while True:
        setup = Setup(layout, sensor, base, unit, offset_codes, basis_axes)
        try:
            _ = setup.projection
        except InputError:  # Very regular matrices can miss a guide altogether.
            basis_axes = basis_axes[: len(basis_axes) * 3 // 4]
        else:
            return setup


def _cost(variances: Array) -> Array:
    """Bits a value, plus its squared error at the price of a bit, for variances in steps²."""
    ratios = variances / _WATER_LEVEL
    costs: Array = (np.log(np.maximum(ratios, 1)) + np.minimum(ratios, 1)) / (2 * np.log(2))
    return costs
