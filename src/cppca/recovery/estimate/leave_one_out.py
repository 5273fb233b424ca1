"""Leave-one-out residuals: what a pixel's own measurements say of the error in its estimate.

A random measurement probes what the other K − 1 missed: its leave-one-out residual is
(C⁻¹r)ₖ / (C⁻¹)ₖₖ. The error that a model expects is scaled by how much larger those residuals
are than it expects, after declared noise is taken from both.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.recovery.gaussian import Gaussian
from cppca.recovery.model import Map
from cppca.recovery.statistics import Statistics
from cppca.sensing.strips import Projection

# Tuned shares of the usual direction's coverage. Under the first a direction counts as unseen,
# and at the second the error is uncertain by a factor of e.
_UNSEEN, _UNEVEN = 0.02, 0.06
# Matrices that favour some directions overstate the error in the others, by the mean coverage
# over the median to this power, give or take the second. Tuned on five real scenes.
_BIAS, _BIAS_UNCERTAINTY = 0.15, 0.25


class ErrorProbes(NamedTuple):
    """For each partition, the error that a model expects and the residuals that test it."""

    #: (partitions, K, K): they take residuals to a vector as long as the pixel's estimated error.
    matrices: Array
    #: (partitions,): the expected squared error, and the same only where nothing was measured.
    expected: Array
    unprobed: Array
    #: (partitions,): how much of the expected error, and of the probes' square, is sensor noise.
    noise: Array
    probed_noise: Array
    #: (partitions, K, K): takes a scatter of residuals to the summed square of the estimates.
    recovery: Array

    @classmethod
    def of(
        cls, model: Gaussian, projection: Projection, importance: Array | float
    ) -> "ErrorProbes":
        whiteners, cross = model.whitened(projection)
        variances, noise = model.covariance.diagonal(), projection.noise
        overlaps = (cross * importance) @ cross.mT
        expected = np.maximum((variances * importance).sum() - np.einsum("jkk->j", overlaps), 0)
        precisions, recovery = whiteners.mT @ whiteners, whiteners.mT @ overlaps @ whiteners
        # Only random directions are fair probes; without any, the learned ones have to do.
        fair = np.where(
            projection.random.any(axis=1, keepdims=True), projection.random, projection.used
        )
        identity = np.eye(fair.shape[1])
        readings = identity * fair[:, None]
        if noise is not None:
            # Neither the quietest measurements nor the noisiest may drown the others.
            missed = (variances.sum() - np.square(cross).sum(axis=(1, 2))) / len(variances)
            usual = (len(identity) / np.einsum("jkk->j", precisions))[:, None, None]
            capped = usual * np.linalg.solve(noise + usual * identity, noise)
            readings = (capped + missed[:, None, None] * identity) @ readings
        matrices = precisions @ readings
        squares = (readings * matrices).sum(axis=(1, 2))
        matrices *= np.sqrt(expected / np.where(squares > 0, squares, 1))[:, None, None]
        passed = probed = np.zeros(len(expected))
        if noise is not None:
            passed = (recovery * noise).sum(axis=(1, 2))
            probed = (matrices * (noise @ matrices)).sum(axis=(1, 2))
        return cls(matrices, expected, expected * (squares == 0), passed, probed, recovery)


class PartitionErrors(NamedTuple):
    """Sums over the pixels of each partition."""

    #: The probes' squares.
    squares: Array
    #: The squared error: sensor noise that the filter lets through, and the rest.
    noise: Array
    missed: Array
    #: The squared deviation of the estimates from the mean.
    recovered: Array

    @classmethod
    def of(
        cls, data: Statistics, model: Gaussian, importance: Array | float, map: Map
    ) -> "PartitionErrors":
        parts = map(partial(_judge, model=model, importance=importance), data.shares())
        return cls(*np.concatenate(list(parts), axis=1))


def _judge(data: Statistics, model: Gaussian, importance: Array | float) -> Array:
    probes = ErrorProbes.of(model, data.projection, importance)
    scatter = data.scatter_about(model.mean)
    squares = np.maximum((probes.matrices * (scatter @ probes.matrices)).sum(axis=(1, 2)), 0)
    squares += data.counts * probes.unprobed
    # The noise is known, so only the scene's part of the probes says how wrong the model is.
    scene = np.maximum(probes.expected - probes.probed_noise, 1e-9 * probes.expected + 1e-300)
    missed = (
        (squares - data.counts * probes.probed_noise) / scene * (probes.expected - probes.noise)
    )
    recovered = (probes.recovery * scatter).sum(axis=(1, 2))
    return np.array([squares, data.counts * probes.noise, missed, recovered])


def probe_bias(data: Statistics, *, seeded: bool) -> tuple[float, float, str | None]:
    """As logs, how far the probes read high and its uncertainty; and any reason to refuse.

    Unless the matrices are `seeded`, their directions may be far from random.
    """
    projection, n_bands = data.projection, len(data.coverage)
    n_used = data.counts @ projection.used.sum(axis=1) / data.n_pixels
    n_random = data.counts @ projection.random.sum(axis=1) / data.n_pixels
    # The best-covered directions are the learned ones, which every pixel sees.
    levels = np.linalg.eigvalsh(data.coverage)
    others = levels[: max(1, n_bands - round(n_used - n_random))]
    others = others / max(float(np.quantile(others, 0.75)), 1e-6 * levels[-1], 1e-300)
    skew = math.log(max(1.0, float(others.mean() / max(np.median(others), _UNSEEN))))
    uneven = (_UNEVEN / max(others[0], _UNSEEN)) ** 1.5
    uncertainty = math.hypot(uneven, 1 / max(1, n_random), _BIAS_UNCERTAINTY * skew)
    obstacle = None
    # With very few pixels, it is not seeded matrices that are at fault.
    if others[0] < _UNSEEN and (not seeded or n_used * data.n_pixels >= 4 * n_bands):
        count = np.count_nonzero(others < _UNSEEN)
        obstacle = f"the matrices hardly see {count} of the {n_bands} spectral directions"
    elif not seeded and n_used < min(1.5, n_bands):
        obstacle = "each pixel is measured in one direction, with no other to check it by"
    return _BIAS * skew * seeded, uncertainty, obstacle
