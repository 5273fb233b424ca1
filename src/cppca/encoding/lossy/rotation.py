"""Turn principal axes so that their planes differ in space as well as in variance.

Two components of like variance are mixed at random by the eigenvectors, even if one is smooth
and the other is noise. The coder gives each frequency and each busy place a level of its own, so
the planes cost least if they are uncorrelated within every such group, and not just overall. That
is approximate joint diagonalisation of the groups' covariances.
"""

from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.sensing.partitions import multiply
from cppca.sensing.sensor import Sensor

#: Later axes gain little, and the work grows with the cube of their number.
MOST_TURNED = 96
# More squares than this change the result very little.
_MOST_SQUARES = 4096
# Squares are grouped at these multiples of the median activity.
_ACTIVITIES = (0.75, 1.2, 2.2)
# Variance well under the water level costs nothing, whichever plane it is in.
_FLOOR = 0.25
# Every pair of axes takes a Newton step at once, so the steps are damped and limited.
_N_STEPS, _DAMPINGS, _LEAST_CURVATURE, _LARGEST_ANGLE = 14, (0.9, 0.4), 0.02, 0.5
_HAAR = np.array([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]) / 2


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
    """(planes, planes), for split squares in units where the water level is 1."""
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
