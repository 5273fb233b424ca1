"""Predict each pixel from the measurements of the pixels around it, never from its own.

Each pixel's measurements become an unbiased but noisy view of its whole spectrum. Neighbours
were measured along other directions, so their views have independent noise, and regressing
the views on their neighbours gives the filter that regressing the true spectra would.
"""

import numpy as np

from cppca.recovery.adaptive.device import Device, Tensor
from cppca.recovery.adaptive.groups import AROUND, SIDES, Offset
from cppca.recovery.adaptive.posterior import Component
from cppca.sensing.partitions import UNSENSED

_REACH = 2
_WINDOW = range(-_REACH, _REACH + 1)
# One of each pair of opposite offsets, which share a weight.
_PAIRS = [(down, right) for down in _WINDOW for right in _WINDOW if (down, right) > (0, 0)]
# The cleanest planes, which also help to predict the others.
_GUIDES = 8
# The most noise, relative to its signal, that a guide may have. A view's noise betrays its
# partition, from which a regression would learn to predict the noise of its target.
_CLEAN = 0.1
# About how many coefficients go into the prediction of a plane.
_COEFFICIENTS = 100
_PLANES_AT_ONCE = 16
_LEAST_COVERAGE = 1e-4


def predict(prediction: Tensor, component: Component) -> Tensor:
    """Improve on `prediction`, whose errors `component` describes."""
    tile = component.tile
    device, xp, groups = tile.device, tile.xp, tile.groups
    shares, directions = np.linalg.eigh(component.coverage(groups.weights))
    shares, axes = np.clip(shares, _LEAST_COVERAGE, 1), component.root @ directions
    # Along these axes neither the spectra nor the views' noise are correlated; cleanest first.
    noise, basis = np.linalg.eigh((axes * (1 / shares - 1)) @ axes.T)
    innovations = component.innovations(tile.residuals(prediction))
    gains = component.rows @ device.put((directions / shares) @ axes.T @ basis)
    views = (prediction + device.put(component.mean)) @ device.put(basis) + innovations @ gains

    sensed = device.put(groups.assignment != UNSENSED)
    weights = groups.take(1 / component.scales(innovations), groups.slots)[..., 0] * sensed
    weights = xp.reshape(xp.sqrt(weights), (-1,))
    images = xp.permute_dims(groups.take(views, groups.slots), (2, 0, 1))
    starts = range(0, tile.n_bands, _PLANES_AT_ONCE)
    batches = (images[start : min(start + _PLANES_AT_ONCE, tile.n_bands), ...] for start in starts)
    planes = xp.concat(
        [_filter(_Planes(batch, sensed, device), weights, groups.n_pixels) for batch in batches]
    )
    if n_clean := int(np.count_nonzero(noise[: 3 * _GUIDES] < _CLEAN)):
        guides = _Planes(images[: min(_GUIDES, n_clean), ...], sensed, device)
        features = xp.concat([planes[:n_clean, :], *(guides.at(offset) for offset in AROUND)])
        misses = xp.reshape(images, planes.shape) - planes
        planes += _regress(misses, features, weights, groups.n_pixels, device)
    # Each fitted coefficient passes 1 / pixels of a view's noise on to the prediction.
    reliable = basis / (1 + _COEFFICIENTS * noise / groups.n_pixels)
    return groups.take(planes.mT @ device.put(reliable.T), groups.pixels)


class _Planes:
    """Images (planes, rows, cols) with gaps. What it returns is (planes, pixels)."""

    def __init__(self, images: Tensor, sensed: Tensor, device: Device) -> None:
        self.device, self.xp = device, device.xp
        self._shape = sensed.shape
        self._images, self._sensed = self._pad(images * sensed), self._pad(sensed[None, ...])
        total = sum(self._shift(self._images, side) for side in SIDES)
        count = sum(self._shift(self._sensed, side) for side in SIDES)
        # Stands in for a missing neighbour. Mirroring would hand a pixel its own view.
        self._stand_in = total / self.xp.clip(count, min=1.0)

    def own(self) -> Tensor:
        return self._flat(self._shift(self._images, (0, 0)))

    def at(self, *offsets: Offset) -> Tensor:
        """The sum of each pixel's neighbours at these offsets."""
        total = self._stand_in * sum(1 - self._shift(self._sensed, at) for at in offsets)
        for at in offsets:
            total += self._shift(self._images, at)
        return self._flat(total)

    def line(self, axis: int) -> Tensor:
        """The mean of the rest of each pixel's row or column, which holds a detector's stripe."""
        images, sensed = self._shift(self._images, (0, 0)), self._shift(self._sensed, (0, 0))
        others = self.xp.clip(self.xp.sum(sensed, axis=axis, keepdims=True) - 1, min=1.0)
        return self._flat((self.xp.sum(images, axis=axis, keepdims=True) - images) / others)

    def _pad(self, images: Tensor) -> Tensor:
        shape = (images.shape[0], *(size + 2 * _REACH for size in self._shape))
        padded = self.xp.zeros(shape, dtype=images.dtype, device=self.device.handle)
        padded[:, _REACH:-_REACH, _REACH:-_REACH] = images
        return padded

    def _shift(self, padded: Tensor, offset: Offset) -> Tensor:
        top, left = _REACH + offset[0], _REACH + offset[1]
        return padded[:, top : top + self._shape[0], left : left + self._shape[1]]

    def _flat(self, images: Tensor) -> Tensor:
        return self.xp.reshape(images, (images.shape[0], -1))


def _filter(planes: _Planes, weights: Tensor, n_pixels: int) -> Tensor:
    """Each plane's least-squares prediction from its own surroundings."""
    device, xp = planes.device, planes.xp
    features = [planes.at((down, right), (-down, -right)) for down, right in _PAIRS]
    features = xp.stack([*features, planes.line(1), planes.line(2), planes.own()], axis=1)
    weighted = features * weights
    moments = device.fetch(weighted @ weighted.mT)
    normal, cross, energy = moments[:, :-1, :-1], moments[:, :-1, -1:], moments[:, -1:, -1:]
    n_features = normal.shape[1]
    ridge = 1e-6 * np.trace(moments, axis1=1, axis2=2)[:, None, None] + 1e-30
    coefficients = np.linalg.solve(normal + ridge * np.eye(n_features), cross)
    explained = coefficients.mT @ cross
    # Twice what noise alone would seem to explain, since most planes hold little else.
    chance = 2 * n_features * np.maximum(energy - explained, ridge) / max(1, n_pixels - n_features)
    coefficients *= 1 - chance / np.maximum(explained, chance)
    return (device.put(coefficients.mT) @ features[:, :-1, :])[:, 0, :]


def _regress(
    targets: Tensor, features: Tensor, weights: Tensor, n_pixels: int, device: Device
) -> Tensor:
    """The prediction of all targets from all features, reduced to what stands out of the noise."""
    targets, weighted = targets * weights, features * weights
    energies, axes = np.linalg.eigh(device.fetch(weighted @ weighted.mT))
    whitener = axes / np.sqrt(np.maximum(energies, 1e-6 * energies[-1] + 1e-30))
    spreads = np.sqrt(device.fetch(device.xp.sum(targets * targets, axis=1)) / n_pixels) + 1e-15
    cross = device.fetch(targets @ weighted.mT) @ whitener / spreads[:, None]
    left, values, right = np.linalg.svd(cross, full_matrices=False)
    # The least-squares shrinkage of a low-rank matrix in white noise (Gavish and Donoho).
    tall, wide = np.sqrt(cross.shape)
    squares = np.maximum(values, tall + wide) ** 2
    values = np.sqrt((squares - (tall + wide) ** 2) * (1 - (tall - wide) ** 2 / squares))
    return device.put((spreads[:, None] * left * values) @ right @ whitener.T) @ features
