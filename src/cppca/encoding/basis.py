"""Choose the basis in which measurements are coded.

A partition's values are strongly correlated. Turned to follow a few spectral axes that all
partitions share, they become a few strong images and many weak ones.
"""

import numpy as np

from cppca.arrays import Array
from cppca.errors import StreamError
from cppca.sensing.moments import eigenpairs
from cppca.sensing.sensor import Sensor
from cppca.stream.v2.basis import MAX_AXES, Basis

#: The mean squared error, in squared steps, that the quantiser leaves in a plane worth coding.
WATER_LEVEL = 0.087
# Planes have structure in space, so some of a plane under the water level is still coded. The
# choice of axes allows for that by assuming a level this much lower.
_STRUCTURE = 0.8
# The basis is stored twice. Axes are smooth, so they take this share of the bits of noise.
_COPIES, _SMOOTHNESS = 2, 0.8
# An axis whose entries are smaller than this, in steps of its own, is mostly rounding error.
_LEAST_ENTRY = 0.6
# The longest axis and the largest offset, in those steps.
_RANGE = 2.0**42
_POWER_STEPS = 2


def choose_basis(
    sensor: Sensor, mean: Array, covariance: Array, step: float, n_pixels: int
) -> Basis:
    """The basis for `n_pixels` weighted spectra of this mean and covariance, at about `step`."""
    n_bands, n_learned = sensor.n_bands, 0 if sensor.invertible else sensor.projection.n_learned
    covariance = covariance / (WATER_LEVEL * step**2)
    if n_learned:
        learned = sensor.projection.matrices[0, :, :n_learned]
        covariance = covariance - learned @ (learned.T @ covariance)
        covariance -= covariance @ learned @ learned.T
    n_planes = 0 if sensor.deficient else sensor.n_measurements - n_learned
    axes = _worthwhile_axes(
        covariance / _STRUCTURE, n_bands - n_learned, n_planes, n_pixels, sensor.invertible
    )
    unit = max(step * np.sqrt(4 * _COPIES / max(1, n_pixels)), float(np.ptp(mean)) / _RANGE)
    while True:
        basis = Basis.of_spectra(mean, axes * unit, unit)
        try:
            if sensor.invertible:
                return _with_order(basis, covariance)
            basis.projection(sensor)
        except StreamError:  # Rounding, or very regular matrices, lost an axis altogether.
            axes = axes[: len(axes) * 3 // 4]
        else:
            return basis


def leading_eigenpairs(covariance: Array) -> tuple[Array, Array]:
    """As `eigenpairs`, but no more than a basis can hold, which spares very many bands minutes."""
    if len(covariance) <= 2 * MAX_AXES:
        variances, axes = eigenpairs(covariance)
        return variances[:MAX_AXES], axes[:MAX_AXES]
    span = np.random.default_rng(0).standard_normal((len(covariance), MAX_AXES))
    for _ in range(_POWER_STEPS):
        span = np.linalg.qr(covariance @ span)[0]
    variances, turns = eigenpairs(span.T @ covariance @ span)
    return variances, turns @ span.T


def _worthwhile_axes(
    covariance: Array, n_directions: int, n_planes: int, n_pixels: int, by_band: bool
) -> Array:
    """The leading axes that save more bits than they take, each as long as its precision needs.

    `covariance` is in water levels and has rank `n_directions`, of which `n_planes` are measured.
    The planes that follow no axis are bands if `by_band`, or else random directions.
    """
    n_bands = len(covariance)
    variances, axes = (part[:n_planes] for part in leading_eigenpairs(covariance))
    counts, squares = np.arange(len(axes) + 1), np.vstack([np.zeros(n_bands), axes**2])
    # For each count of axes: what they leave of each band's direction, and its variance.
    left = np.maximum(1 - np.cumsum(squares, axis=0), 0)
    tails = np.diagonal(covariance) - np.cumsum(np.append(0, variances)[:, None] * squares, axis=0)
    if not by_band:
        left = (n_directions - counts)[:, None].astype(float)
        tails = tails.sum(axis=1, keepdims=True)
    tails = np.maximum(tails, 0) / np.maximum(left, 1e-9)
    shares = (n_planes - counts) / np.maximum(n_directions - counts, 1)
    planes = shares[:-1] * variances + (1 - shares[:-1]) * tails[1:].mean(axis=1)

    # An error in an axis leaks its variance into the later planes, which costs the weak ones most.
    later = np.append(variances, np.full(n_directions - len(axes), tails[-1].mean()))
    gaps = np.maximum(variances[:, None] - later, 0)
    harm = gaps * (1 / np.maximum(later, 1) - 1 / np.maximum(variances, 1)[:, None])
    lengths = np.sqrt(WATER_LEVEL * n_pixels * shares[:-1] * harm.sum(axis=1) / (_COPIES * n_bands))
    entries = lengths / np.sqrt(n_bands)
    stored = _COPIES * _SMOOTHNESS * n_bands * _cost(entries**2 / WATER_LEVEL)
    costs = n_pixels * shares * (left * _cost(tails)).sum(axis=1)
    costs[1:] += np.cumsum(n_pixels * _cost(planes) + stored)
    count = min(int(np.argmin(costs)), np.count_nonzero(entries > _LEAST_ENTRY))
    scaled: Array = axes[:count] * np.minimum(lengths[:count, None], _RANGE)
    return scaled


def _with_order(basis: Basis, covariance: Array) -> Basis:
    """Choose the pivots, and rank the other bands by the variance of their planes."""
    axes, n_bands = basis.orthonormal, len(covariance)
    pivots, directions = [], np.zeros((basis.n_axes, basis.n_axes))
    unexplained = np.vecdot(axes, axes)
    for direction in directions:  # Each pivot holds the most of what earlier pivots do not.
        pivots.append(int(np.argmax(unexplained)))
        row = axes[pivots[-1]] - directions @ axes[pivots[-1]] @ directions
        direction[:] = row / np.linalg.norm(row)
        unexplained -= (axes @ direction) ** 2
    chosen = np.array(pivots, np.int64)
    corrections = basis.ordered(chosen, np.zeros(n_bands - len(pivots), np.int64)).corrections
    spread = covariance @ corrections
    variances = np.diagonal(covariance) + np.vecdot(
        axes @ (corrections.T @ spread) - 2 * spread, axes
    )
    ranks = np.rint(2 * np.log2(np.maximum(np.delete(variances, chosen), 0.5))).astype(np.int64)
    return basis.ordered(chosen, ranks)


def _cost(variances: Array) -> Array:
    """Bits a value, plus its squared error at the price of a bit, for variances in water levels."""
    costs: Array = (np.log(np.maximum(variances, 1)) + np.minimum(variances, 1)) / (2 * np.log(2))
    return costs
