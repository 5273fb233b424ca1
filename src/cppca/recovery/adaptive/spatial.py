"""What the pixels around it say of a pixel: a prediction, and the measurements of any twin.

Each pixel's measurements become an unbiased but noisy view of its whole spectrum. Neighbours
were measured along other directions, so their views have independent noise, and regressing
the views on their neighbours gives the filter that regressing the true spectra would.

Nearest-neighbour resampling onto a map grid repeats spectra. Each such *twin* is measured along
its own directions, which are pooled.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cppca.arrays import Array, slices
from cppca.recovery.adaptive.device import Tensor
from cppca.recovery.adaptive.posterior import Mixture, Posterior
from cppca.recovery.adaptive.tile import GroupedTile
from cppca.sensing.strips import UNSENSED

# One of each pair of opposite neighbours, which share a tap, and how far they reach. The pairs
# of the four sides come first.
_PAIRS, _REACH = ((0, 1), (1, 0), (1, 1), (1, -1), (0, 2), (2, 0)), 2
# Each plane's features are the sums of those pairs, and the means of its column and its row.
_N_FEATURES = len(_PAIRS) + 2
# Tuned: about how many pixels of a row or column are averaged to find a detector's stripe.
_LINE = 64
# Few enough to stay in cache with their features.
_PLANES_AT_ONCE = 4
SIDES = ((0, 1), (1, 0), (0, -1), (-1, 0))

# The variance of the difference between twins, relative to that of a prediction's error.
_TOLERANCE = 1e-4
# Tuned prior log odds against twins, since neighbours that are merely alike also fit well.
_PRIOR_ODDS = 8.0
# Twins get back more of their sensor noise than other pixels, so anomaly detectors single them
# out. This share of the correction brings 96% of its gain with 64% of its energy.
_SHARE = 0.8


class NeighbourGrid:
    """A tile's images, flattened with margins so that a shift is a slice: (planes, places)."""

    def __init__(self, tile: GroupedTile) -> None:
        self._device, self._xp, self._n_pixels = tile.device, tile.device.xp, tile.n_pixels
        device, self._map, (n_rows, n_columns) = tile.device, tile.instrument.map, tile.slots.shape
        self._shape = n_rows, n_columns + _REACH
        margins = (_REACH + 1, _REACH + 1), (0, _REACH)
        self._slots = np.pad(tile.slots, margins).ravel()
        self._sensed = device.put(np.pad(tile.strip.assignment != UNSENSED, margins).reshape(1, -1))
        self._places = tile.pixels + _REACH * (tile.pixels // n_columns)
        self._windows = [device.put(_triangles(length)) for length in self._shape]
        #: (pairs, places): how many of each pair's pixels are missing.
        self._gaps = self._xp.concat(self._pairs(1 - self._sensed))
        self._share_of_side = 1 / device.at_least(4 - self._gaps[:1, :] - self._gaps[1:2, :], 1.0)
        self._line_shares = [1 / device.at_least(n, 1.0) for n in self._lines(self._sensed)]

    def fit(self, views: Tensor, weights: Tensor, n_guides: int) -> tuple[Array, Tensor]:
        """Each plane's taps on its own features and then on the guides', and their prediction."""
        device, xp, planes = self._device, self._xp, self._planes(views)
        roots, targets = xp.sqrt(self._shifted(self._planes(weights))), self._shifted(planes)
        total = device.zeros(*targets.shape)

        def fit(span: slice) -> Array:
            features = self._features(planes[span, :])
            taps = self._regress(features * roots, (targets[span, :] * roots)[:, None, :])
            total[span, :] = (device.put(taps) @ features)[:, 0, :]
            return taps[:, 0]

        taps = np.concatenate(list(self._map(fit, slices(planes.shape[0], _PLANES_AT_ONCE))))
        if n_guides:
            guides = self._guides(planes, n_guides)
            taps = np.hstack([taps, self._regress(guides * roots, (targets - total) * roots)])
            total += device.put(taps[:, _N_FEATURES:]) @ guides
        return taps, device.take(total.mT, self._places)

    def predict(self, views: Tensor, taps: Array) -> Tensor:
        """(groups, width, planes), like the views: what its surroundings say of each pixel."""
        device, planes = self._device, self._planes(views)
        own, shared = device.put(taps[:, None, :_N_FEATURES]), device.put(taps[:, _N_FEATURES:])
        spans = slices(planes.shape[0], _PLANES_AT_ONCE)
        total = self._xp.concat([own[s, ...] @ self._features(planes[s, :]) for s in spans])
        if n_guides := shared.shape[1] // _N_FEATURES:
            total[:, 0, :] += shared @ self._guides(planes, n_guides)
        return device.take(total[:, 0, :].mT, self._places)

    def _regress(self, features: Tensor, targets: Tensor) -> Array:
        """(..., targets, features): least squares, with each target's weights shrunk together."""
        fetch, count = self._device.fetch, features.shape[-2]
        normal, cross = fetch(features @ features.mT), fetch(targets @ features.mT)
        ridge = 1e-6 * np.einsum("...kk->...", normal)[..., None, None] + 1e-30
        weights = np.linalg.solve(normal + ridge * np.eye(count), cross.mT).mT
        explained = np.vecdot(weights, cross)[..., None]
        unexplained = np.maximum(fetch(self._device.squares(targets)) - explained, 1e-30)
        # James-Stein, at twice what noise would explain, since most planes hold little else.
        chance = 2 * count * unexplained / max(1, self._n_pixels - count)
        return np.asarray(weights * (1 - chance / np.maximum(explained, chance)))

    def _guides(self, planes: Tensor, count: int) -> Tensor:
        return self._xp.reshape(self._features(planes[:count, :]), (count * _N_FEATURES, -1))

    def _planes(self, tensor: Tensor) -> Tensor:
        """From (groups, width, planes). Margins and unsensed pixels hold zeros."""
        flat = self._xp.reshape(self._device.take(tensor, self._slots).mT, (-1,))
        return self._xp.reshape(flat, (tensor.shape[2], -1)) * self._sensed

    def _features(self, planes: Tensor) -> Tensor:
        """(planes, features, places): what surrounds each pixel."""
        pairs, lines = self._pairs(planes), zip(self._lines(planes), self._line_shares, strict=True)
        means = [total * share for total, share in lines]
        stacked = self._xp.stack([*pairs, *means], axis=1)
        # A missing neighbour gets the mean of the sides. Mirroring would hand a pixel its own view.
        stand_in = (pairs[0] + pairs[1]) * self._share_of_side
        stacked[:, : len(_PAIRS), :] += stand_in[:, None, :] * self._gaps
        return stacked

    def _shifted(self, planes: Tensor, down: int = 0, across: int = 0) -> Tensor:
        """Each pixel's neighbour at this offset, without the rows of the margin."""
        n_rows, width = self._shape
        start = (_REACH + 1 + down) * width + across
        return planes[:, start : start + n_rows * width]

    def _pairs(self, planes: Tensor) -> list[Tensor]:
        return [self._shifted(planes, r, c) + self._shifted(planes, -r, -c) for r, c in _PAIRS]

    def _lines(self, planes: Tensor) -> Iterator[Tensor]:
        """Sums of the other pixels nearby in a column or a row, which hold a detector's stripe."""
        xp, squares, (down, across) = self._xp, self._device.squares, self._windows
        images = xp.reshape(self._shifted(planes), (-1, *self._shape))
        totals = down @ (down.mT @ images), (images @ across) @ across.mT
        for total, own in zip(totals, (squares(down), squares(across).mT), strict=True):
            total -= own * images
            yield xp.reshape(total, (planes.shape[0], -1))


def _triangles(length: int) -> Array:
    """(length, windows): overlapping triangular windows that add up to one."""
    count = max(1, round(length / _LINE))
    places = np.linspace(0, count - 1, length)
    return np.asarray(np.maximum(0, 1 - np.abs(places[:, None] - np.arange(count))))


def twin_filter(whole: Mixture, gains: Tensor, own: int, other: int) -> tuple[Tensor, ...]:
    """A twin's matrix, what whitens its misses, their gains, and that whitener's log-determinant.

    `gains` take the innovations of the one class of `whole` to spectra.
    """
    instrument, device, (rows,) = whole.instrument, whole.instrument.device, whole.rows
    overlap = rows[other, ...] @ rows[own, ...].mT
    unseen = device.put((1 + _TOLERANCE) * np.eye(instrument.n_measurements), np.float64)
    inverse = device.working(device.whiten(unseen - device.double(overlap @ overlap.mT)))
    matrix = device.put(instrument.projection.matrices[other]) @ instrument.whiteners[other, ...].mT
    gains = inverse @ (gains[other, ...] - overlap @ gains[own, ...])
    return matrix, whole.whiteners[0, other, ...].mT @ inverse.mT, gains, device.log_det(inverse)


def pool_twins(
    whole: Posterior, filters: Callable[..., Any], batch: GroupedTile, spectra: Tensor
) -> tuple[Tensor, Tensor]:
    """What its twin adds to each spectrum of a batch, and the odds that it has one.

    `whole` has one class and every pixel of the tile, and `filters` gives each `twin_filter`.
    """
    tile, device, xp, sides = whole.tile, batch.device, batch.device.xp, []
    own = device.squares(whole.innovations[0, batch.span, ...]) + _TOLERANCE
    for side in SIDES:
        slots = np.roll(tile.slots, side, (0, 1)).take(batch.pixels)
        partitions = np.roll(tile.strip.assignment, side, (0, 1)).take(batch.pixels)
        # In a regular pattern, a group's neighbours on one side share a partition.
        partners = np.sort(partitions)[:, -1 - slots.shape[1] // 4].clip(0)
        pairs = map(filters, batch.partitions.tolist(), partners.tolist())
        matrices, whiteners, gains, logs = (xp.stack(parts) for parts in zip(*pairs, strict=True))
        misses = (device.take(tile.values, slots) - spectra @ matrices) @ whiteners
        # Twins share one unknown scale; other pixels have one each.
        apart = xp.sqrt(own * (device.squares(device.take(whole.innovations, slots)) + _TOLERANCE))
        evidence = misses.shape[2] * xp.log(2 * apart / (own + device.squares(misses))) + logs
        paired = device.put((partitions == partners[:, None])[..., None])
        odds = device.odds(evidence - _PRIOR_ODDS) * paired
        sides.append((odds, odds * misses @ gains))
    odds, corrections = (sum(parts) for parts in zip(*sides, strict=True))
    return corrections * (_SHARE / (1 + odds)), odds
