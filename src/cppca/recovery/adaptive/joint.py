"""Estimate all the pixels of a tile together, for few measurements and masks of any kind.

It minimises Σ w (x_p − x_q)ᵀ S⁻¹ (x_p − x_q) over adjacent pixels, subject to the measurements,
and takes turns at that with refitting S and lowering w across edges. Unlike a regression on
neighbours, it knows when they were measured alike, as behind a coded aperture.
"""

from dataclasses import dataclass, replace

import numpy as np

from cppca.arrays import Array
from cppca.recovery.adaptive.device import Device, Tensor
from cppca.recovery.algebra import whiten
from cppca.recovery.gaussian import Gaussian
from cppca.sensing.moments import smooth_kernel
from cppca.sensing.strips import UNSENSED, Strip

# A time limit, tuned on coded apertures: refits of S and w, and the sweeps after each.
_ROUNDS, _SWEEPS = 5, 12
# Chebyshev-like acceleration: n sweeps carry a value about n pixels, where plain ones reach √n.
_MOMENTUM = 1.8
# Tuned: S starts as the Wiener model's covariance with this share of smooth spectra, and keeps
# this share of both, or it would collapse onto its own estimates.
_SMOOTH, _KEPT = 0.2, 0.4
# Tuned reweighting: w = 1 / (d + _FLAT) ** _POWER, for a squared difference of d times the mean.
_FLAT, _POWER = 0.05, 0.75


@dataclass(frozen=True, eq=False)
class JointEstimator:
    model: Gaussian
    device: Device
    #: A pixel farther away than this adds next to nothing.
    halo = 8

    def spectra(self, strip: Strip, trust: float) -> Array:
        """(pixels, bands): this share of the way from the Wiener estimate to the joint one."""
        device, xp, model = self.device, self.device.xp, self.model
        shape, n_bands = strip.assignment.shape, len(model.mean)
        plain = model.filter(strip.projection).apply(strip)
        sensed = device.put(strip.assignment != UNSENSED)
        unit = np.sqrt(np.trace(model.covariance))
        start = device.put(((plain - model.mean) / unit).T.reshape(n_bands, *shape)) * sensed
        kernel, own = smooth_kernel(n_bands, n_bands / 2) / n_bands, model.covariance / unit**2
        covariance, anchor = _SMOOTH * kernel + (1 - _SMOOTH) * own, (kernel + own) / 2
        links = [sensed[1:, :] * sensed[:-1, :], sensed[:, 1:] * sensed[:, :-1]]
        estimate, weights, level = start, links, 0.1
        for index in range(_ROUNDS):
            if index:
                covariance, weights = _refit(estimate, links, weights, anchor, device)
            # The level of S only weighs the noise against the neighbours.
            values, *tables = self._whitened(strip, level * unit**2 * covariance, unit)
            estimate, misses = _relax(estimate, values, tables, weights, device)
            level *= max(float(xp.sum(misses**2)) / (strip.n_sensed * misses.shape[0]), 1e-6)
        change = xp.reshape((estimate - start) * sensed, (n_bands, -1))
        plain += (trust * unit * device.fetch(change).T).astype(plain.dtype)
        return plain

    def _whitened(self, strip: Strip, covariance: Array, unit: float) -> list[Tensor]:
        """Each pixel's whitened values, matrix and gains, with pixels along the last two axes."""
        model, projection = Gaussian(self.model.mean, covariance), strip.projection
        if strip.distortion is not None:
            noise = 0 if projection.noise is None else projection.noise
            projection = replace(projection, noise=noise + np.diag(strip.distortion))
        whiteners, cross = model.whitened(projection)
        values = model.transform_residuals(strip, whiteners.mT).reshape(*strip.assignment.shape, -1)
        stacks = whiteners * unit @ projection.matrices.mT, cross / unit
        own = [values, *(stack.astype(self.device.precision)[strip.assignment] for stack in stacks)]
        return [self.device.put(np.moveaxis(array, (0, 1), (-2, -1))) for array in own]


def _relax(
    estimate: Tensor, values: Tensor, tables: list[Tensor], weights: list[Tensor], device: Device
) -> tuple[Tensor, Tensor]:
    """Sweeps in which each pixel takes its neighbours' mean, corrected by what that misses."""
    (rows, gains), previous = tables, estimate
    degrees = _gather(device.zeros(1, *values.shape[1:]) + 1, weights, device) + 1e-6
    for sweep in range(_SWEEPS):
        better = _gather(estimate, weights, device)
        better /= degrees
        misses = values - device.xp.sum(rows * better, axis=1)
        for index in range(misses.shape[0]):
            better += gains[index, ...] * misses[index, ...]
        if 0 < sweep < _SWEEPS - 1:
            better -= previous
            better *= _MOMENTUM
            better += previous
        previous, estimate = estimate, better
    return estimate, misses


def _gather(images: Tensor, weights: list[Tensor], device: Device) -> Tensor:
    """The weighted sum of each pixel's four neighbours."""
    down, across = weights
    total = device.zeros(*images.shape)
    total[:, 1:, :] += images[:, :-1, :] * down
    total[:, :-1, :] += images[:, 1:, :] * down
    total[:, :, 1:] += images[:, :, :-1] * across
    total[:, :, :-1] += images[:, :, 1:] * across
    return total


def _refit(
    estimate: Tensor, links: list[Tensor], weights: list[Tensor], anchor: Array, device: Device
) -> tuple[Array, list[Tensor]]:
    """S, with a trace of one, and the weights down and across."""
    xp, n_bands = device.xp, len(anchor)
    pairs = estimate[:, 1:, :] - estimate[:, :-1, :], estimate[:, :, 1:] - estimate[:, :, :-1]
    steps = [xp.reshape(pair * k, (n_bands, -1)) for pair, k in zip(pairs, links, strict=True)]
    scatter = sum(
        device.fetch((step * xp.reshape(weight, (-1,))) @ step.mT)
        for step, weight in zip(steps, weights, strict=True)
    )
    covariance = (1 - _KEPT) * scatter / max(np.trace(scatter), 1e-30) + _KEPT * anchor
    whitener = device.put(whiten(covariance))
    squares = [xp.sum((whitener @ step) ** 2, axis=0) for step in steps]
    typical = sum(float(xp.sum(s)) for s in squares) / max(1, sum(float(xp.sum(k)) for k in links))
    return covariance, [
        link / xp.reshape(square / max(typical, 1e-30) + _FLAT, link.shape) ** _POWER
        for square, link in zip(squares, links, strict=True)
    ]
