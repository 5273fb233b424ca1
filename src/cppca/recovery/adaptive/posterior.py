"""Gaussians for what a prediction of each pixel misses, fitted to the measurements.

Spectra are in whitened coordinates u, with x = mean + root @ u for the Wiener model. That model
is then the standard normal, everything is of order one, and single precision is enough.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cppca.arrays import Array
from cppca.recovery import wiener
from cppca.recovery.adaptive.device import Device, Tensor
from cppca.recovery.adaptive.groups import Groups
from cppca.recovery.gaussian import Gaussian
from cppca.sensing.strips import Strip

# Least variance of a whitened value: what single precision can tell from nothing.
_FLOOR = 1e-8
# How many pixels' worth of doubt a mean starts with.
_MEAN_PIXELS = 20
# How many pixels' worth, per measurement, a class starts with of its parent's covariance.
_PARENT_PIXELS = 4
# Degrees of freedom of a pixel's scale, per measurement.
_FREEDOM = 3


class Tile:
    """Measurements as `values` = `rows` @ u + noise, with unit covariance under Wiener's model."""

    def __init__(self, strip: Strip, model: Gaussian, device: Device) -> None:
        self.device, self.xp = device, device.xp
        self.groups = groups = Groups(strip.assignment, device)
        self.root = np.linalg.cholesky(model.covariance)
        projection = strip.projection
        _, self.n_bands, self.n_measurements = projection.matrices.shape
        #: Of the measurements. Only the random ones tell of what a pixel did not measure.
        self.random_share = max(1, self.n_measurements - projection.n_learned) / self.n_measurements
        whiteners = np.linalg.inv(np.linalg.cholesky(model.measured_covariance(projection)))
        self.values = device.put(model.transform_residuals(strip, whiteners.mT)[groups.pixels])
        whiteners = whiteners[groups.partitions]
        rows = whiteners @ projection.matrices[groups.partitions].mT @ self.root
        #: (groups, measurements, bands)
        self.precise_rows, self.rows = device.put(rows, np.float64), device.put(rows)
        noise = _FLOOR * np.eye(self.n_measurements)
        if projection.noise is not None:
            noise = noise + whiteners @ projection.noise[groups.partitions] @ whiteners.mT
        self.noise = device.put(noise, np.float64)
        distortion = 0 if strip.distortion is None else strip.distortion
        #: (groups, measurements, measurements): the covariance of the quantisation error.
        self.distortion = device.put((whiteners * distortion) @ whiteners.mT)

    def residuals(self, prediction: Tensor) -> Tensor:
        return self.values - prediction @ self.rows.mT


@dataclass(frozen=True, eq=False)
class Component:
    """A Gaussian with covariance root @ rootᵀ whose scale varies by pixel: a Student's t."""

    tile: Tile
    mean: Array
    root: Array

    @classmethod
    def standard(cls, tile: Tile) -> "Component":
        """The Wiener model itself."""
        return cls(tile, np.zeros(tile.n_bands), np.eye(tile.n_bands))

    @cached_property
    def _factors(self) -> tuple[Tensor, Tensor, Tensor]:
        tile, xp = self.tile, self.tile.xp
        rows = tile.precise_rows @ tile.device.put(self.root, np.float64)
        factors = xp.linalg.cholesky(rows @ rows.mT + tile.noise)
        volume = xp.sum(xp.log(xp.linalg.diagonal(factors)), axis=1)[:, None, None]
        whiteners, single = xp.linalg.inv(factors), tile.device.single
        return single(whiteners), single(whiteners @ rows), single(volume)

    @property
    def whiteners(self) -> Tensor:
        """(groups, measurements, measurements): what gives residuals unit covariance."""
        return self._factors[0]

    @property
    def rows(self) -> Tensor:
        """(groups, measurements, bands): how whitened residuals measure root⁻¹ u."""
        return self._factors[1]

    @cached_property
    def gains(self) -> Tensor:
        """(groups, measurements, bands): innovations to deviations from the mean."""
        return self.rows @ self.tile.device.put(self.root.T)

    def innovations(self, residuals: Tensor) -> Tensor:
        """Whitened deviations of the residuals from what the mean would give."""
        centres = self.tile.device.put(self.mean[None]) @ self.tile.rows.mT
        return (residuals - centres) @ self.whiteners.mT

    def estimate(self, innovations: Tensor) -> Tensor:
        return innovations @ self.gains + self.tile.device.put(self.mean)

    def scales(self, innovations: Tensor) -> Tensor:
        """(groups, width, 1): each pixel's variance, relative to this covariance."""
        xp = self.tile.xp
        lost = xp.sum((self.whiteners @ self.tile.distortion) * self.whiteners, axis=(1, 2))
        squares = xp.vecdot(innovations, innovations) + lost[:, None]
        return (_FREEDOM + squares[..., None] / self.tile.n_measurements) / (_FREEDOM + 1)

    def log_likelihood(self, scales: Tensor) -> Tensor:
        power = (_FREEDOM + 1) * self.tile.n_measurements / 2
        return -self._factors[2] - power * self.tile.xp.log(scales)

    def coverage(self, weights: Tensor) -> Array:
        """G of the Wiener fit: the share of each whitened direction that a pixel measures."""
        xp = self.tile.xp
        rows = self.rows * xp.sqrt(xp.sum(weights, axis=1, keepdims=True))
        rows = xp.reshape(rows, (-1, self.tile.n_bands))
        return self.tile.device.fetch(rows.mT @ rows) / self._count(weights)

    def refitted(
        self, innovations: Tensor, weights: Tensor, parent: "Component | None" = None
    ) -> "Component":
        """One step of the Wiener fit, shrunk as that is or else towards the shape of `parent`."""
        tile, xp, fetch = self.tile, self.tile.xp, self.tile.device.fetch
        count, identity = self._count(weights), np.eye(tile.n_bands)
        weights_over_scales = weights / self.scales(innovations)
        weighted = innovations * weights_over_scales
        scatter = weighted.mT @ innovations
        distortion = self.whiteners @ tile.distortion @ self.whiteners.mT
        scatter += xp.sum(weights_over_scales, axis=1, keepdims=True) * distortion
        flat = xp.reshape(self.rows, (-1, tile.n_bands))
        expected = self.coverage(weights)
        observed = fetch(xp.reshape(scatter @ self.rows, flat.shape).mT @ flat) / count
        pull = fetch(xp.reshape(xp.sum(weighted, axis=1), (1, -1)) @ flat)[0] / count

        whitener, doubt = np.linalg.inv(self.root), _MEAN_PIXELS / count
        shift = np.linalg.solve(expected + doubt * identity, pull - doubt * whitener @ self.mean)
        if parent is None:
            target = wiener.shrinkage_target(tile.root @ self.root, expected)
            shrinkage = wiener.shrinkage_weight(count * tile.random_share)
        else:
            shape = whitener @ parent.root
            target = shape @ shape.T * (tile.n_bands / np.sum(shape**2))
            # The less is left unmeasured, the less a class can gain and the more chance costs.
            unmeasured = 1 - (tile.n_measurements - 1) / tile.n_bands
            weight = _PARENT_PIXELS * tile.n_measurements / np.sqrt(tile.random_share)
            shrinkage = weight / (unmeasured * count)
        factor, _ = wiener.step(expected, observed, target, shrinkage)
        return Component(tile, self.mean + self.root @ shift, self.root @ factor)

    def _count(self, weights: Tensor) -> float:
        return max(1.0, float(self.tile.xp.sum(weights)))
