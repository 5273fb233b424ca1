"""Predict each pixel from the measurements of the pixels around it, never from its own.

Each pixel's measurements become an unbiased but noisy view of its whole spectrum. Neighbours
were measured along other directions, so their views have independent noise, and regressing
the views on their neighbours gives the filter that regressing the true spectra would.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cppca.arrays import Array
from cppca.recovery.adaptive.device import Device, Tensor
from cppca.recovery.adaptive.grid import Grid

# The cleanest planes help to predict the others: this many through each neighbour's own view,
# and this many through their predictions.
_GUIDES, FEWEST_PLANES = 8, 24
# The most noise, relative to its signal, that such a plane may have. A view's noise betrays its
# partition, from which a regression would learn to predict the noise of its target.
_CLEAN = 0.1
# About how many coefficients go into the prediction of a plane.
_COEFFICIENTS = 100
# Few enough to stay in cache with their features.
_PLANES_AT_ONCE = 4


@dataclass(frozen=True, eq=False)
class SpatialFilter:
    """From a grid's planes of views, cleanest first, to what its surroundings say of each slot."""

    #: (planes, features): each plane from its own surroundings.
    taps: Array
    n_guides: int
    #: (planes, planes + 8 × guides): then each from all of those, and from the guides' neighbours.
    mixing: Array

    @classmethod
    def fit(
        cls, planes: Tensor, grid: Grid, weights: Tensor, noise: Array
    ) -> tuple["SpatialFilter", Tensor]:
        """The filter and its result. `noise` is each plane's, relative to its signal."""
        device, xp, n_planes = grid.device, grid.xp, planes.shape[0]
        weights = xp.sqrt(grid.inside(grid.planes(weights)))
        taps, filtered = [], []
        for _, batch in _batches(planes):
            features = grid.features(batch)
            taps.append(_fit_taps(features * weights, grid.n_pixels, device))
            filtered.append((device.put(taps[-1][:, None]) @ features[:, :-1, :])[:, 0, :])
        n_clean = int(np.count_nonzero(noise[:FEWEST_PLANES] < _CLEAN))
        n_guides = min(_GUIDES, n_clean)
        sources = xp.concat([*filtered, *grid.around(planes[:n_guides, :])])
        del filtered
        mixing = np.eye(n_planes, sources.shape[0])
        if n_clean:
            features = xp.concat([sources[:n_clean, :], sources[n_planes:, :]])
            misses = grid.inside(planes) - sources[:n_planes, :]
            features *= weights
            misses *= weights
            columns = np.r_[:n_clean, n_planes : sources.shape[0]]
            mixing[:, columns] += _regress(misses, features, grid.n_pixels, device)
            del features, misses
        # Each fitted coefficient passes 1 / pixels of a view's noise on to the prediction.
        mixing /= 1 + _COEFFICIENTS * noise[:, None] / grid.n_pixels
        return cls(np.concatenate(taps), n_guides, mixing), grid.mixed(sources, mixing)

    def leading(self, count: int) -> "SpatialFilter":
        """The filter of the first planes alone, of which there must be `FEWEST_PLANES`."""
        mixing = np.delete(self.mixing[:count], np.s_[count : len(self.taps)], axis=1)
        return SpatialFilter(self.taps[:count], self.n_guides, mixing)

    def apply(self, planes: Tensor, grid: Grid) -> Tensor:
        filtered = [grid.filtered(batch, self.taps[span]) for span, batch in _batches(planes)]
        sources = grid.xp.concat([*filtered, *grid.around(planes[: self.n_guides, :])])
        return grid.mixed(sources, self.mixing)


def _batches(planes: Tensor) -> Iterator[tuple[slice, Tensor]]:
    for start in range(0, planes.shape[0], _PLANES_AT_ONCE):
        span = slice(start, min(start + _PLANES_AT_ONCE, planes.shape[0]))
        yield span, planes[span, :]


def _fit_taps(stacked: Tensor, n_pixels: int, device: Device) -> Array:
    """For each plane, the least-squares weights with which its features give the last of them."""
    moments = device.fetch(stacked @ stacked.mT)
    normal, cross, energy = moments[:, :-1, :-1], moments[:, :-1, -1:], moments[:, -1:, -1:]
    n_features = normal.shape[1]
    ridge = 1e-6 * np.trace(moments, axis1=1, axis2=2)[:, None, None] + 1e-30
    coefficients = np.linalg.solve(normal + ridge * np.eye(n_features), cross)
    explained = coefficients.mT @ cross
    # Twice what noise alone would seem to explain, since most planes hold little else.
    chance = 2 * n_features * np.maximum(energy - explained, ridge) / max(1, n_pixels - n_features)
    taps: Array = coefficients * (1 - chance / np.maximum(explained, chance))
    return taps[..., 0]


def _regress(targets: Tensor, features: Tensor, n_pixels: int, device: Device) -> Array:
    """What predicts all targets from all features, reduced to what stands out of the noise."""
    energies, axes = np.linalg.eigh(device.fetch(features @ features.mT))
    whitener = axes / np.sqrt(np.maximum(energies, 1e-6 * energies[-1] + 1e-30))
    spreads = np.sqrt(device.fetch(device.squares(targets)) / n_pixels) + 1e-15
    cross = device.fetch(targets @ features.mT) @ whitener / spreads
    left, values, right = np.linalg.svd(cross, full_matrices=False)
    # The least-squares shrinkage of a low-rank matrix in white noise (Gavish and Donoho).
    tall, wide = np.sqrt(cross.shape)
    squares = np.maximum(values, tall + wide) ** 2
    values = np.sqrt((squares - (tall + wide) ** 2) * (1 - (tall - wide) ** 2 / squares))
    coefficients: Array = (spreads * left * values) @ right @ whitener.T
    return coefficients
