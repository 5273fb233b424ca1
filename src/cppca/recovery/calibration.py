"""Self-calibration: what a camera's values show of the flaws in its masks.

A flaw adds to a value in proportion to a *feature* of the pixel: the value itself (a gain), a
constant (a dark level), the spectrum's sum (a leak), or its strongest score (entries that are a
little off). Every mask has its own coefficients, which scatter about ones that all masks share,
as in a linear mixed model. They are fitted in turns with the Gaussian.
"""

from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.recovery.algebra import LEAST_VARIANCE, whiten
from cppca.recovery.gaussian import Gaussian
from cppca.recovery.statistics import Statistics
from cppca.recovery.wiener.fit import white_variance
from cppca.sensing.moments import eigenpairs

# Flaws are sought if the partitions' means scatter this many times more than chance allows. That
# takes some pixels in each.
_FLAWED, _FEWEST_PIXELS = 5, 12
# Features follow this many principal axes. Weaker ones would let a gain rescale the residuals.
_STRONG_AXES = 3
_GAIN, _DARK, _SUM, _SCORE = _FEATURES = range(4)
# Deviations as shares of a value, at first and at most: of the masks' own coefficients for each
# feature, and of the shared gains, dark levels and leak. The own ones start small and grow by this
# factor at most, or they would explain the misfit of a model that the shared flaws still bend.
_SHARED, _GROWTH = 0.05, 3.0
_FIRST, _MOST = np.repeat([[1e-3, _SHARED], [0.02, 1]], [len(_FEATURES), 3], axis=1)


def looks_flawed(data: Statistics) -> bool:
    """Whether no spectrum explains the partitions' means, judged by their own scatter.

    Flaws stand out along the weak directions. Partitions that saw different ground differ at
    least as much along the strong ones.
    """
    _, n_bands, n_measurements = data.projection.matrices.shape
    n_spare = data.projection.used.sum() - n_bands
    if n_spare < n_bands or np.median(data.counts) < _FEWEST_PIXELS or not data.well_posed:
        return False
    mean, counts = data.least_squares_mean(), data.counts[:, None, None]
    floor = LEAST_VARIANCE * (np.einsum("jkk->", data.scatter) / data.n_pixels + mean @ mean) or 1.0
    ridge = n_measurements * max(white_variance(data), floor) * np.eye(n_measurements)
    whiteners = whiten(data.scatter + ridge) * counts
    rows = (whiteners @ data.projection.matrices.mT).reshape(-1, n_bands)
    gaps = (whiteners @ data.gaps(mean)[..., None]).ravel()
    gaps -= rows @ np.linalg.solve(rows.T @ rows, gaps @ rows)
    return bool(gaps @ gaps / n_spare > _FLAWED * _dispersion(data, mean))


def _dispersion(data: Statistics, mean: Array) -> float:
    """How many pixels of a partition it takes to tell as much as one independent one."""
    between = data.counts @ np.square(data.gaps(mean)).sum(axis=1) / len(data.counts)
    return max(1.0, float(between * data.n_pixels / (np.einsum("jkk->", data.scatter) or np.inf)))


class Correction(NamedTuple):
    #: (partitions, K + 1, K + 1): (readings, 1) times these are what the stated masks would give.
    matrices: Array
    #: (partitions,): the squared error in a spectrum that the flaws' uncertainty leaves.
    errors: Array
    #: Of the coefficients, in the order of `_FIRST`.
    variances: Array

    @classmethod
    def none(cls, n_partitions: int, n_shots: int) -> "Correction":
        matrices = np.broadcast_to(np.eye(n_shots + 1), (n_partitions, n_shots + 1, n_shots + 1))
        return cls(matrices, np.zeros(n_partitions), _FIRST**2)

    def select(self, partitions: Array) -> "Correction":
        return Correction(self.matrices[partitions], self.errors[partitions], self.variances)

    def improved(self, readings: Statistics, data: Statistics, model: Gaussian) -> "Correction":
        """A Gauss-Newton step. `data` is `readings` as corrected so far, and `model` its fit."""
        masks, counts, present = readings.projection, readings.counts, data.projection.numbers
        n_shots = masks.matrices.shape[2]
        means = np.pad(readings.means, ((0, 0), (0, 1)), constant_values=1)
        moments = counts[:, None, None] * means[:, None] * means[..., None]
        moments[:, :-1, :-1] += readings.scatter
        level = np.sqrt(np.einsum("jkk->", moments[:, :-1, :-1]) / (readings.n_pixels * n_shots))
        residuals = np.tile(np.eye(n_shots + 1, n_shots), (len(counts), 1, 1))
        residuals[:, -1] = -masks.values_of(model.mean)
        whiteners, cross = model.whitened(masks)
        precisions, gains = whiteners.mT @ whiteners, whiteners.mT @ cross
        features, leak = _features(residuals @ gains, masks.matrices, model, level)
        features = self.matrices[present] @ features

        # The normal equations of each partition. The last term is the correction's Jacobian.
        places = np.tile(np.eye(n_shots), (len(_FEATURES), 1))
        crossed, weight = features.mT @ moments, 1 / _dispersion(data, model.mean)
        squares = crossed @ features
        normal = weight * squares * (places @ precisions @ places.T)
        pulls = crossed @ residuals @ precisions - counts[:, None, None] * features[:, :-1].mT
        pulls, shared = weight * (pulls * places).sum(axis=2), _shared(masks.matrices, leak)
        coefficients, covariances, variances = _solve(normal, pulls, *shared, self.variances)
        matrices, errors, _ = (each.copy() for each in self.none(len(self.errors), n_shots))
        matrices[present, :, :-1] -= (features * coefficients[:, None]) @ places
        costs = squares * (places @ gains @ gains.mT @ places.T)
        errors[present] = (covariances * costs).sum(axis=(1, 2)) / counts
        return Correction(matrices, errors, variances)


def _features(
    deviations: Array, masks: Array, model: Gaussian, level: float
) -> tuple[Array, float]:
    """What takes (values, 1) to each feature of each shot, all of them about `level` in size.

    `deviations` takes them to x − mean. The number is what a whole leak adds of the sum's feature.
    """
    squares = model.covariance + np.outer(model.mean, model.mean)
    axes = np.vstack([np.ones(len(squares)), eigenpairs(squares, _STRONG_AXES)[1]])
    axes, unit = np.linalg.qr(axes.T)[0], level / np.sqrt(np.trace(squares))
    scores, others = deviations @ axes, np.zeros((*deviations.shape[:2], len(_FEATURES) - 1))
    scores[:, -1] += model.mean @ axes
    others[:, -1, 0], others[..., 1:] = level, scores[..., :2] * unit
    features = np.concatenate([scores @ axes.T @ masks, others.repeat(masks.shape[2], 2)], axis=2)
    return features, float(masks.max() / (axes[0, 0] * unit))


def _shared(masks: Array, leak: float) -> tuple[Array, Array]:
    """(partitions, features × K, parameters): what each shared parameter gives; and its group.

    First come each shot's gain and dark level, and the leak. The others are changes that the next
    fit will make to the model. They look much like flaws, so they are solved for but not applied.
    """
    n_partitions, n_bands, n_shots = masks.shape
    sizes = np.cumsum([n_shots, n_shots, 1, 1, n_bands, n_bands])
    shared = np.zeros((n_partitions, len(_FEATURES), n_shots, sizes[-1]))
    gains, darks, leaks, scale, offsets, sums = np.split(shared, sizes[:-1], axis=3)
    gains[:, _GAIN], darks[:, _DARK] = np.eye(n_shots) - 1 / n_shots, np.eye(n_shots)
    leaks[:, _GAIN], leaks[:, _SUM], scale[:, _GAIN] = -1, leak, 1
    offsets[:, _DARK] = sums[:, _SUM] = masks.mT / np.abs(masks).max()
    groups = len(_FEATURES) + np.searchsorted(sizes[:3], np.arange(sizes[-1]), side="right")
    return shared.reshape(n_partitions, -1, sizes[-1]), groups


def _solve(
    normal: Array, pulls: Array, design: Array, groups: Array, variances: Array
) -> tuple[Array, Array, Array]:
    """The most probable coefficients, their covariances, and new variances by MacKay's rule."""
    features = np.repeat(_FEATURES, pulls.shape[1] // len(_FEATURES))
    priors, flat = variances[features], design.reshape(pulls.size, -1)
    covariances = np.linalg.inv(normal + np.diag(1 / priors))
    resolved, alone = covariances @ normal, (covariances @ pulls[..., None])[..., 0]
    reduced = flat.T @ (resolved / priors[:, None] @ design).reshape(flat.shape)
    spread = np.linalg.inv(reduced + np.diag(1 / np.append(variances, _SHARED**2)[groups]))
    common = spread @ ((alone / priors).ravel() @ flat)
    own = alone - (resolved @ (design @ common)[..., None])[..., 0]

    labels, applied = np.append(features, groups), groups < len(variances)
    squares = np.bincount(labels, np.append(np.square(own).sum(axis=0), common**2))[:-1]
    freedom = np.append(np.einsum("jpp->p", resolved), np.vecdot(spread, reduced))
    wanted = squares / np.maximum(np.bincount(labels, freedom)[:-1], 1e-300)
    variances = np.clip(wanted, LEAST_VARIANCE, np.minimum(_GROWTH**2 * variances, _MOST**2))
    slopes = design * applied - resolved @ design
    return alone + slopes @ common, covariances + slopes @ spread @ slopes.mT, variances
