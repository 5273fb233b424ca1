"""Choose the basis in which measurements are coded.

A partition's values are strongly correlated. Turned to follow the scene's principal axes (the
Karhunen-Loève transform), they become a few strong images and many weak ones. Each axis is stored
only if it saves more bits than it takes, and only as exactly as pays.
"""

import numpy as np

from cppca.arrays import Array, precision_for
from cppca.encoding.lossy.planes import pack_planes
from cppca.encoding.lossy.rotation import MOST_TURNED, best_rotation, split_squares
from cppca.errors import StreamError
from cppca.sensing.moments import eigenpairs
from cppca.sensing.sensor import Sensor
from cppca.stream.v2.lossy.basis import MAX_BASIS_AXES, Basis

#: The mean squared error, in squared steps, that the quantiser leaves in a plane worth coding. In
#: reverse water-filling, a plane with less variance than this gets no bits.
WATER_LEVEL = 0.087
# Planes have structure in space, so some of a plane under the water level is still coded. The
# choice of axes allows for that by assuming a level this much lower.
_STRUCTURE = 0.65
# The basis is stored twice. Axes are smooth, so they take this share of the bits of noise.
_COPIES, _SMOOTHNESS = 2, 0.5
# An axis whose entries are smaller than this, in steps of its own, is mostly rounding error.
_LEAST_ENTRY = 0.6
# The longest axis and the largest offset, in those steps.
_RANGE = 2.0**42


def choose_basis(
    sensor: Sensor,
    mean: Array,
    covariance: Array,
    step: float,
    n_pixels: int,
    squares: Array | None = None,
    pairs: tuple[Array, Array] | None = None,
) -> Basis:
    """The basis for `n_pixels` weighted spectra of this mean and covariance, at about `step`.

    `squares` are (4, squares, bands) stored spectra of neighbours, as `find_squares` picks them.
    They improve the basis of an invertible sensor. `pairs` are the covariance's leading
    `eigenpairs`, if they are at hand.
    """
    n_bands, n_learned = sensor.n_bands, 0 if sensor.invertible else sensor.projection.n_learned
    root = np.sqrt(WATER_LEVEL * _STRUCTURE) * step
    covariance = covariance / root**2
    if n_learned:
        learned = sensor.projection.matrices[0, :, :n_learned]
        covariance = covariance - learned @ (learned.T @ covariance)
        covariance -= covariance @ learned @ learned.T
    n_planes = 0 if sensor.deficient else sensor.n_measurements - n_learned
    known = pairs and not n_learned and (pairs[0] / root**2, pairs[1])
    pairs, n_directions = known or eigenpairs(covariance, MAX_BASIS_AXES), n_bands - n_learned
    costs = _AxisCosts(covariance, pairs, n_directions, n_planes, n_pixels, sensor.invertible)
    variances, axes = costs.worthwhile()
    if sensor.invertible and squares is not None and squares.size and len(axes) > 1:
        leading = axes[:MOST_TURNED]
        precision = precision_for(float(np.abs(mean).max() + root * np.sqrt(variances[0])), root)
        rotation = best_rotation(split_squares(squares, sensor, mean, leading / root, precision))
        axes[:MOST_TURNED] = rotation @ leading
        variances[:MOST_TURNED] = rotation**2 @ variances[:MOST_TURNED]
        order = np.argsort(-variances, kind="stable")
        variances, axes = variances[order], axes[order]
    # The axes are stored to about 0.3 of this unit, so a longer axis is more exact.
    base = float(np.median(mean))
    unit = max(step * np.sqrt(4 * _COPIES / max(1, n_pixels)), float(np.ptp(mean)) / _RANGE)
    axes = axes * (unit * np.minimum(costs.lengths(variances), _RANGE)[:, None])
    while True:
        coded = pack_planes(np.vstack([mean - base, axes]).T[None], unit)
        basis = Basis.of_planes(base, coded.payload, coded.decoded)
        try:
            if sensor.invertible:
                return _with_order(basis, covariance)
            basis.projection(sensor)
        except StreamError:  # Rounding, or very regular matrices, lost an axis altogether.
            axes = axes[: len(axes) * 3 // 4]
        else:
            return basis


class _AxisCosts:
    """What each number of axes would cost, for a covariance in water levels.

    It has rank `n_directions`, of which `n_planes` are measured. The planes that follow no axis
    are bands if `by_band`, or else random directions.
    """

    def __init__(
        self,
        covariance: Array,
        pairs: tuple[Array, Array],
        n_directions: int,
        n_planes: int,
        n_pixels: int,
        by_band: bool,
    ) -> None:
        self._n_bands, self._n_pixels = len(covariance), n_pixels
        variances, self._axes = (part[:n_planes] for part in pairs)
        counts = np.arange(len(variances) + 1)
        squares = np.vstack([np.zeros(self._n_bands), self._axes**2])
        # For each count of axes: what they leave of each band's direction, and its variance.
        left = np.maximum(1 - np.cumsum(squares, axis=0), 0)
        explained = np.cumsum(np.append(0, variances)[:, None] * squares, axis=0)
        tails = np.maximum(np.diagonal(covariance) - explained, 0)
        if not by_band:
            left, tails = (n_directions - counts)[:, None], tails.sum(axis=1, keepdims=True)
        tails /= np.maximum(left, 1e-9)
        shares = (n_planes - counts) / np.maximum(n_directions - counts, 1)
        planes = shares[:-1] * variances + (1 - shares[:-1]) * tails[1:].mean(axis=1)
        self._costs = n_pixels * shares * (left * _plane_cost(tails)).sum(axis=1)
        self._costs[1:] += n_pixels * np.cumsum(_plane_cost(planes))
        self._variances, self._shares = variances, shares
        self._all = np.append(variances, np.full(n_directions - len(variances), tails[-1].mean()))

    def worthwhile(self) -> tuple[Array, Array]:
        """The variances and the leading unit axes that save more bits than they take."""
        entries = self.lengths(self._variances) / np.sqrt(self._n_bands)
        stored = _COPIES * _SMOOTHNESS * self._n_bands * _plane_cost(entries**2 / WATER_LEVEL)
        best = int(np.argmin(self._costs + np.append(0, np.cumsum(stored))))
        count = min(best, np.count_nonzero(entries > _LEAST_ENTRY))
        return self._variances[:count].copy(), self._axes[:count].copy()

    def lengths(self, variances: Array) -> Array:
        """How long leading axes must be for their rounding to cost as much as their bits do."""
        # An error in an axis leaks its variance into the later planes, and harms weak ones most.
        gaps = np.maximum(variances[:, None] - self._all, 0)
        harm = gaps * (1 / np.maximum(self._all, 1) - 1 / np.maximum(variances, 1)[:, None])
        precisions = self._n_pixels * self._shares[: len(variances)] * harm.mean(axis=1) / _COPIES
        lengths: Array = np.sqrt(WATER_LEVEL * precisions)
        return lengths


def _plane_variances(basis: Basis, covariance: Array) -> Array:
    """Of an invertible sensor's planes, without the cost of its whole matrix."""
    axes, corrections = basis.orthonormal, basis.corrections
    spread = covariance @ corrections
    bands = np.diagonal(covariance) + np.vecdot(axes @ (corrections.T @ spread) - 2 * spread, axes)
    variances = np.append(
        np.vecdot(axes.T, axes.T @ covariance), bands[basis.order[basis.n_axes :]]
    )
    clipped: Array = np.maximum(variances, 0)
    return clipped


def _with_order(basis: Basis, covariance: Array) -> Basis:
    """Choose the pivots, and rank the other bands by the variance of their planes."""
    axes, n_bands = basis.orthonormal, len(covariance)
    pivots, directions = [], np.zeros((basis.n_axes, basis.n_axes))
    unexplained = np.vecdot(axes, axes)
    for direction in directions:  # Greedy column pivoting, as in a rank-revealing QR.
        pivots.append(int(np.argmax(unexplained)))
        row = axes[pivots[-1]] - directions @ axes[pivots[-1]] @ directions
        direction[:] = row / np.linalg.norm(row)
        unexplained -= (axes @ direction) ** 2
    chosen = np.array(pivots, np.int64)
    unranked = basis.ordered(chosen, np.zeros(n_bands - len(pivots), np.int64))
    variances = _plane_variances(unranked, covariance)[len(pivots) :]
    ranks = np.rint(2 * np.log2(np.maximum(variances, 0.5))).astype(np.int64)
    return basis.ordered(chosen, ranks)


def _plane_cost(variances: Array) -> Array:
    """Bits a value, plus its squared error at the price of a bit, for variances in water levels."""
    costs: Array = (np.log(np.maximum(variances, 1)) + np.minimum(variances, 1)) / (2 * np.log(2))
    return costs
