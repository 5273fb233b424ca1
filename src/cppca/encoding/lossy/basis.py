"""Choose the basis in which measurements are coded.

A partition's values are strongly correlated. Turned to follow the scene's principal axes (the
Karhunen-Loève transform), they become a few strong images and many weak ones. Each axis is stored
only if it saves more bits than it takes, and only as exactly as pays.
"""

from typing import Any

import numpy as np

from cppca.arrays import Array, precision_for
from cppca.encoding.lossy.planes import pack_planes
from cppca.errors import StreamError
from cppca.sensing.moments import eigenpairs
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import multiply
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
# Turning later axes gains little, and the work grows with the cube of their number.
_MOST_TURNED = 96
# More squares than this change the result very little.
_MOST_SQUARES = 4096
# Squares are grouped at these multiples of the median activity.
_ACTIVITIES = (0.75, 1.2, 2.2)
# Variance well under the water level costs nothing, whichever plane it is in.
_FLOOR = 0.25
# Every pair of axes takes a Newton step at once, so the steps are damped and limited.
_N_STEPS, _DAMPINGS, _LEAST_CURVATURE, _LARGEST_ANGLE = 14, (0.9, 0.4), 0.02, 0.5
_HAAR = np.array([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]) / 2
#: Variances, and their axes.
Pairs = tuple[Array, Array]


def choose_basis(
    sensor: Sensor,
    mean: Array,
    covariance: Array,
    step: float,
    n_pixels: int,
    squares: Array | None = None,
    pairs: Pairs | None = None,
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
    costs = _AxisCosts(np.trace(covariance), pairs, n_directions, n_planes, n_pixels)
    variances, axes = costs.worthwhile()
    if sensor.invertible and squares is not None and squares.size and len(axes) > 1:
        leading = axes[:_MOST_TURNED]
        precision = precision_for(float(np.abs(mean).max() + root * np.sqrt(variances[0])), root)
        rotation = best_rotation(split_squares(squares, sensor, mean, leading / root, precision))
        axes[:_MOST_TURNED] = rotation @ leading
        variances[:_MOST_TURNED] = rotation**2 @ variances[:_MOST_TURNED]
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
    """What each number of axes would cost, for a covariance in water levels, of this `total`.

    It has rank `n_directions`, of which `n_planes` are measured.
    """

    def __init__(
        self, total: float, pairs: Pairs, n_directions: int, n_planes: int, n_pixels: int
    ) -> None:
        variances, self._axes = (part[:n_planes] for part in pairs)
        self._n_bands, self._n_pixels = self._axes.shape[1], n_pixels
        # For each count of axes: the directions that they leave, and the variance along each.
        left = n_directions - np.arange(len(variances) + 1)
        tails = np.maximum(total - np.cumsum(np.append(0, variances)), 0) / np.maximum(left, 1e-9)
        shares = (left - n_directions + n_planes) / np.maximum(left, 1)
        planes = shares[:-1] * variances + (1 - shares[:-1]) * tails[1:]
        self._costs = n_pixels * shares * left * _plane_cost(tails)
        self._costs[1:] += n_pixels * np.cumsum(_plane_cost(planes))
        self._variances, self._shares = variances, shares
        self._all = np.append(variances, np.full(n_directions - len(variances), tails[-1]))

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
    along_axes = np.vecdot(axes.T, axes.T @ covariance)
    variances = np.append(along_axes, bands[basis.order[basis.n_axes :]])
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


def find_squares(rows: Array, columns: Array) -> Array:
    """(4, squares): of pixels listed in row order, 2 × 2 neighbours, or failing those 4 in line."""
    width = int(columns.max(initial=0)) + 2
    places = rows.astype(np.int64) * width + columns
    wanted = places[columns % 2 == 0] + np.array([[0], [1], [width], [width + 1]])
    squares = np.minimum(np.searchsorted(places, wanted), len(places) - 1)
    squares = squares[:, (places[squares] == wanted).all(axis=0)]
    if squares.size < len(places) // 2:
        squares = np.arange(len(places) // 4 * 4).reshape(-1, 4).T
    count = min(squares.shape[1], _MOST_SQUARES)
    chosen: Array = squares[:, np.arange(count) * squares.shape[1] // max(1, count)]
    return chosen


def split_squares(
    squares: Array, sensor: Sensor, mean: Array, axes: Array, precision: type[np.floating[Any]]
) -> Array:
    """(4, squares, axes): along each axis, the Haar transform of each 2 × 2 square."""
    spectra, matrix = squares.reshape(-1, sensor.n_bands), sensor.weighted(axes.T)[None]
    offsets = -(axes @ mean)[None].astype(precision)
    values = multiply(spectra, np.zeros(len(spectra), np.int16), matrix.astype(precision), offsets)
    bands: Array = _HAAR.astype(precision) @ values.reshape(4, -1)
    return bands.reshape(4, -1, len(axes))


def best_rotation(bands: Array) -> Array:
    """(planes, planes), for split squares in units where the water level is 1.

    Eigenvectors mix two components of like variance at random, even if one is smooth and the other
    is noise. The coder gives each frequency and each busy place a level of its own, so planes cost
    least if they are uncorrelated within every such group. That is joint diagonalisation.
    """
    n_planes = bands.shape[2]
    energies = np.square(bands)
    activity = (energies @ (1 / (energies.mean(axis=1) + 1))[..., None]).sum(axis=0).ravel()
    labels = np.searchsorted(np.multiply(_ACTIVITIES, np.median(activity)), activity)
    groups = [bands[:, labels == label] for label in np.unique(labels)]
    rotation = identity = np.eye(n_planes)
    covariances = np.concatenate([group.mT @ group / group.shape[1] for group in groups])
    covariances = covariances + _FLOOR * identity
    shares = np.repeat([group.shape[1] / (4 * len(labels)) for group in groups], 4)
    for damping in np.geomspace(*_DAMPINGS, _N_STEPS):
        variances = np.maximum(np.diagonal(covariances, axis1=1, axis2=2), _FLOOR)
        weights = shares[:, None] / variances
        slopes, ratios = np.einsum("gi,gij->ij", weights, covariances), weights.T @ variances
        angles = damping * (slopes.T - slopes) / (ratios + ratios.T - 2 + _LEAST_CURVATURE)
        halves = np.clip(angles, -_LARGEST_ANGLE, _LARGEST_ANGLE) / 2
        turn = np.linalg.solve(identity - halves, identity + halves)  # Cayley's transform.
        covariances, rotation = turn @ covariances @ turn.T, turn @ rotation
    return rotation
