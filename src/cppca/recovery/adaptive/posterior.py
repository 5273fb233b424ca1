"""Distributions of what a prediction of each pixel misses, fitted to the measurements."""

from dataclasses import dataclass

import numpy as np

from cppca.arrays import Array
from cppca.recovery.adaptive.device import Tensor
from cppca.recovery.adaptive.tile import GroupedTile, Instrument
from cppca.recovery.algebra import whiten
from cppca.recovery.wiener.fit import RIDGE, scaling_step
from cppca.sensing.moments import smooth_kernel

# The weight, in pixels, of the prior that a mean is zero. These constants are tuned on the
# benchmarks' scenes, where changing one of the others by a factor of 2.5 costs under 0.1 dB.
_MEAN_PIXELS = 20
# The weight, in pixels per measurement, with which a class shrinks to its parent's covariance.
_PARENT_PIXELS = 1.5
# Degrees of freedom of the t distribution, per measurement.
_FREEDOM = 3
# With this many pixels a band, a covariance goes halfway to its `_structured` form.
_STRUCTURE_PIXELS = 150
# An axis is strong from this many times the median variance.
_STRONG = 10
# Correlations outside the strong axes fade over this share of the bands.
_TAPER = 0.08


@dataclass(frozen=True, eq=False)
class StudentT:
    """A Gaussian with covariance root @ rootᵀ whose scale varies by pixel: a Student's t."""

    mean: Array
    root: Array


class ResidualWhitening:
    """What gives the residuals of a component unit covariance, in each partition."""

    def __init__(self, component: StudentT, instrument: Instrument, rows: Tensor) -> None:
        device, rows = instrument.device, instrument.device.double(rows)
        #: (partitions, measurements, measurements)
        self.matrices = device.working(device.whiten(rows @ rows.mT + instrument.noise))
        self._log_determinants = device.log_determinants(self.matrices)
        self._centres = device.put(component.mean[None]) @ instrument.rows.mT

    def innovations(self, tile: GroupedTile, residuals: Tensor) -> Tensor:
        """Whitened deviations of the residuals from what the mean would give."""
        return (residuals - tile.own(self._centres)) @ tile.own(self.matrices).mT

    def scales(self, tile: GroupedTile, innovations: Tensor) -> Tensor:
        """(groups, width, 1): each pixel's variance, relative to the component's."""
        return scales(tile, innovations, tile.own(self.matrices))

    def log_likelihood(self, tile: GroupedTile, innovations: Tensor) -> Tensor:
        return tile.own(self._log_determinants) + log_density(tile, self.scales(tile, innovations))


def scales(tile: GroupedTile, innovations: Tensor, whiteners: Tensor | None = None) -> Tensor:
    """Each pixel's variance, given its innovations and what made them from its values."""
    squares = tile.device.squares(innovations)
    if tile.distortion is not None:
        lost = tile.distortion_root() if whiteners is None else whiteners @ tile.distortion_root()
        squares += tile.device.xp.sum(lost * lost, axis=(1, 2), keepdims=True)
    return (_FREEDOM + squares / tile.instrument.n_measurements) / (_FREEDOM + 1)


def log_density(tile: GroupedTile, scales: Tensor) -> Tensor:
    """Of innovations with these scales, up to a constant."""
    return -(_FREEDOM + 1) * tile.instrument.n_measurements / 2 * tile.device.xp.log(scales)


class Posterior:
    """A component, as an instrument measures it."""

    def __init__(self, component: StudentT, instrument: Instrument) -> None:
        self.component, self.instrument = component, instrument
        rows = instrument.times(instrument.rows, component.root)
        self.whitening = ResidualWhitening(component, instrument, rows)
        #: (partitions, measurements, bands): how innovations measure root⁻¹ (u − mean).
        self.rows = self.whitening.matrices @ rows

    def gains(self, readout: Array) -> Tensor:
        """(partitions, measurements, outputs): innovations to (u − mean) @ readout."""
        return self.instrument.times(self.rows, self.component.root.T @ readout)

    def along(self, tile: GroupedTile, innovations: Tensor, directions: Array) -> Tensor:
        """(groups, width, 1): the estimate of u @ directions[partition]."""
        gains = self.rows @ tile.device.put((directions @ self.component.root)[..., None])
        offsets = tile.device.put((directions @ self.component.mean)[:, None, None])
        return innovations @ tile.own(gains) + tile.own(offsets)

    def coverage(self, tile: GroupedTile, weights: Tensor) -> Array:
        """G of the Wiener fit: the share of each whitened direction that a pixel measures."""
        xp = self.instrument.xp
        rows = tile.own(self.rows) * xp.sqrt(xp.sum(weights, axis=1, keepdims=True))
        rows = xp.reshape(rows, (-1, self.instrument.n_bands))
        return tile.device.fetch(rows.mT @ rows) / max(1.0, float(xp.sum(weights)))

    def refitted(
        self, tile: GroupedTile, residuals: Tensor, weights: Tensor, parent: StudentT | None = None
    ) -> "Posterior":
        """One step of the Wiener fit, shrunk towards the shape of `parent` if there is one."""
        instrument, old = self.instrument, self.component
        count = max(1.0, float(instrument.xp.sum(weights)))
        expected, identity = self.coverage(tile, weights), np.eye(instrument.n_bands)
        observed, gradient = (total / count for total in self._sums(tile, residuals, weights))
        whitener, prior = np.linalg.inv(old.root), _MEAN_PIXELS / count
        shift = np.linalg.solve(expected + prior * identity, gradient - prior * whitener @ old.mean)
        target, shrinkage = identity, 0.0
        if parent is not None:
            shape = whitener @ parent.root
            target = shape @ shape.T * (instrument.n_bands / np.sum(shape**2))
            # The less is left unmeasured, the less a class can gain and the more chance costs.
            unmeasured = 1 - (instrument.n_measurements - 1) / instrument.n_bands
            weight = _PARENT_PIXELS * instrument.n_measurements / np.sqrt(instrument.random_share)
            shrinkage = weight / (unmeasured * count)
        gap = observed - expected + shrinkage * (target - identity)
        factor, _ = scaling_step(expected + (RIDGE + shrinkage) * identity, gap, 0.0, boost=1)
        root = instrument.root @ old.root @ factor
        share = 1 / (1 + count * instrument.random_share / (_STRUCTURE_PIXELS * len(root)))
        root = instrument.whitener @ np.linalg.cholesky(_structured(root @ root.T, share))
        return Posterior(StudentT(old.mean + old.root @ shift, root), instrument)

    def _sums(self, tile: GroupedTile, residuals: Tensor, weights: Tensor) -> tuple[Array, Array]:
        """H of the Wiener fit and the mean's gradient, summed over the pixels."""
        xp, fetch, rows = self.instrument.xp, tile.device.fetch, tile.own(self.rows)
        innovations = self.whitening.innovations(tile, residuals)
        weights = weights / self.whitening.scales(tile, innovations)
        scatter = (innovations * weights).mT @ innovations
        if tile.distortion is not None:
            lost = tile.own(self.whitening.matrices) @ tile.distortion_root()
            scatter += xp.sum(weights, axis=1, keepdims=True) * (lost @ lost.mT)
        flat = xp.reshape(rows, (-1, self.instrument.n_bands))
        observed = fetch(xp.reshape(scatter @ rows, flat.shape).mT @ flat)
        return observed, fetch(xp.reshape(weights.mT @ innovations, (1, -1)) @ flat)[0]


def _structured(covariance: Array, share: float) -> Array:
    """Shrunk by this share to a factor model: strong axes, and noise that nearby bands share.

    Weak axes and far-off correlations are mostly chance, and there are very many of them.
    """
    n_bands = len(covariance)
    covariance = covariance + 1e-11 * np.diag(np.diagonal(covariance))
    noise = 1 / np.linalg.norm(whiten(covariance), axis=0)
    variances, axes = np.linalg.eigh(covariance / np.outer(noise, noise))
    variances = np.maximum(variances, 0)
    weak = variances / (1 + (variances / (_STRONG * np.median(variances))) ** 2)
    axes *= noise[:, None]
    far = ((axes * weak) @ axes.T) * (1 - smooth_kernel(n_bands, _TAPER * n_bands))
    structured: Array = covariance - share * far
    return structured
