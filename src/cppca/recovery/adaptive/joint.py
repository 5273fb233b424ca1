"""Estimate all the pixels of a tile together, for few measurements and masks of any kind.

It minimises Σ w (x_p − x_q)ᵀ S⁻¹ (x_p − x_q) over adjacent pixels, subject to the measurements,
and takes turns at that with refitting S and lowering w across edges. Unlike a regression on
neighbours, it knows when they were measured alike, as behind a coded aperture.
"""

from dataclasses import dataclass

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
        masks = _PixelMatrices(strip, model, unit, device)
        kernel, own = smooth_kernel(n_bands, n_bands / 2) / n_bands, model.covariance / unit**2
        covariance, anchor = _SMOOTH * kernel + (1 - _SMOOTH) * own, (kernel + own) / 2
        links = [sensed[1:, :] * sensed[:-1, :], sensed[:, 1:] * sensed[:, :-1]]
        estimate, weights, level = start, links, 0.1
        for index in range(_ROUNDS):
            if index:
                covariance, weights = _refit(estimate, links, weights, anchor, device)
            estimate, level = _relax(estimate, masks, covariance, level, weights)
        change = xp.reshape((estimate - start) * sensed, (n_bands, -1))
        plain += (trust * unit * device.fetch(change).T).astype(plain.dtype)
        return plain


class _PixelMatrices:
    """Each pixel's own matrix and values, with the pixels along the last two axes."""

    def __init__(self, strip: Strip, model: Gaussian, unit: float, device: Device) -> None:
        self.device, projection, partitions = device, strip.projection, strip.assignment
        _, _, n_measurements = projection.matrices.shape
        live = projection.used
        values = np.pad(strip.values, ((0, 0), (0, 0), (0, n_measurements - strip.values.shape[2])))
        values = values - projection.values_of(model.mean)[partitions]
        present = live[partitions] & (partitions != UNSENSED)[..., None]
        self.count = max(1, int(present.sum()))
        #: (measurements, rows, cols) and (measurements, bands, rows, cols)
        self.values = device.put(np.where(present, values / unit, 0).transpose(2, 0, 1))
        matrices = projection.matrices.astype(device.precision).T[..., partitions]
        self.matrices = device.put(matrices * present.transpose(2, 0, 1)[:, None])
        noise = np.zeros((len(live), n_measurements, n_measurements))
        if projection.noise is not None:
            noise += projection.noise
        if strip.distortion is not None:
            noise += np.diag(strip.distortion)
        noise = np.where(live[:, None] & live[..., None], noise, 0) / unit**2
        #: (rows, cols, measurements, measurements)
        self.noise = device.put(noise[partitions], np.float64)
        self.absent = device.put(~present[..., None] * np.eye(n_measurements), np.float64)


def _relax(
    estimate: Tensor, masks: _PixelMatrices, covariance: Array, level: float, weights: list[Tensor]
) -> tuple[Tensor, float]:
    """Sweeps in which each pixel takes its neighbours' mean, corrected by its own measurements.

    S is `level` × `covariance`, and the new level is returned too. It only weighs the noise.
    """
    device, xp = masks.device, masks.device.xp
    n_measurements, n_bands, n_rows, n_columns = masks.matrices.shape
    degrees = _gather(device.zeros(1, n_rows, n_columns) + 1, weights, device)[0, ...] + 1e-6
    flat = xp.reshape(masks.matrices, (n_measurements, n_bands, -1))
    cross = device.put(covariance) @ flat
    measured = xp.permute_dims(flat, (2, 0, 1)) @ xp.permute_dims(cross, (2, 1, 0))
    measured = xp.reshape(device.double(measured), masks.noise.shape)
    measured += masks.absent + masks.noise * device.double(degrees / level)[..., None, None]
    precisions = xp.permute_dims(device.working(xp.linalg.inv(measured)), (2, 3, 0, 1))
    precisions = xp.reshape(xp.reshape(precisions, (-1,)), precisions.shape)  # Contiguous.
    cross = xp.reshape(cross, masks.matrices.shape)
    previous = estimate
    for sweep in range(_SWEEPS):
        better = _gather(estimate, weights, device)
        better /= degrees
        misses = masks.values - xp.sum(masks.matrices * better, axis=1)
        pulls = xp.sum(precisions * misses, axis=1)
        for index in range(n_measurements):
            better += cross[index, ...] * pulls[index, ...]
        if 0 < sweep < _SWEEPS - 1:
            better -= previous
            better *= _MOMENTUM
            better += previous
        previous, estimate = estimate, better
    return estimate, max(1e-12, float(xp.sum(pulls * misses * degrees)) / masks.count)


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
