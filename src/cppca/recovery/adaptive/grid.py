"""A tile's pixels as images, and the sums over their surroundings that predict them."""

from collections.abc import Iterator

import numpy as np

from cppca.arrays import Array
from cppca.recovery.adaptive.device import Tensor
from cppca.recovery.adaptive.groups import AROUND, SIDES, Offset, Tile
from cppca.sensing.partitions import UNSENSED

_REACH = 2
# One of each pair of opposite neighbours, which share a tap. The four sides come first.
_PAIRS = ((0, 1), (1, 0), (1, 1), (1, -1), (0, 2), (2, 0))
# About how far a detector's stripe is followed.
_LINE = 64


class Grid:
    """A tile's images, flattened with margins so that a shift is a slice: (planes, places)."""

    def __init__(self, tile: Tile) -> None:
        self.device, self.xp, self.n_pixels = tile.device, tile.device.xp, tile.n_pixels
        n_rows, n_columns = tile.assignment.shape
        self._shape = n_rows, n_columns + _REACH
        margins = (_REACH + 1, _REACH + 1), (0, _REACH)
        self._slots = np.pad(tile.slots, margins).ravel()
        self._sensed = self.device.put(np.pad(tile.assignment != UNSENSED, margins).reshape(1, -1))
        self._places = tile.pixels + _REACH * (tile.pixels // n_columns)
        self._pools = [self.device.put(_tents(length)) for length in self._shape]
        #: (pairs, places): how many of each pair's pixels are missing.
        self._gaps = self.xp.concat(self._pairs(1 - self._sensed))
        self._share_of_side = 1 / self.device.at_least(
            4 - self._gaps[:1, :] - self._gaps[1:2, :], 1.0
        )
        sensed = self.inside(self._sensed)
        self._line_shares = [1 / self.device.at_least(n, 1.0) for n in self._lines(sensed)]

    def planes(self, tensor: Tensor) -> Tensor:
        """From (groups, width, planes). Margins and unsensed pixels hold zeros."""
        # A product transposes much faster than a copy does.
        planes = self.device.put(np.eye(tensor.shape[2])) @ self.device.take(tensor, self._slots).mT
        planes *= self._sensed
        return planes

    def mixed(self, planes: Tensor, mixing: Array) -> Tensor:
        """Combinations of the planes, back in their slots."""
        return self.device.take(planes.mT @ self.device.put(mixing.T), self._places)

    def inside(self, planes: Tensor, offset: Offset = (0, 0)) -> Tensor:
        """Each pixel's neighbour at this offset, without the rows of the margin."""
        n_rows, width = self._shape
        start = (_REACH + 1 + offset[0]) * width + offset[1]
        return planes[:, start : start + n_rows * width]

    def around(self, planes: Tensor) -> list[Tensor]:
        """Each pixel's eight neighbours."""
        stand_in = sum(self.inside(planes, side) for side in SIDES) * self._share_of_side
        missing = 1 - self._sensed
        return [self.inside(planes, at) + stand_in * self.inside(missing, at) for at in AROUND]

    def _features(self, planes: Tensor) -> list[Tensor]:
        lines = zip(self._lines(self.inside(planes)), self._line_shares, strict=True)
        return [*self._pairs(planes), *(total * share for total, share in lines)]

    def features(self, planes: Tensor) -> Tensor:
        """(planes, features + 1, places): what surrounds each pixel, and then the pixel itself."""
        features = self._features(planes)
        stacked = self.xp.stack([*features, self.inside(planes)], axis=1)
        stacked[:, : len(_PAIRS), :] += self._stand_in(features)[:, None, :] * self._gaps
        return stacked

    def filtered(self, planes: Tensor, taps: Array) -> Tensor:
        """The features times each plane's taps, in fewer passes than stacking them takes."""
        features, weights = self._features(planes), self.device.put(taps)
        total = weights[:, : len(_PAIRS)] @ self._gaps
        total *= self._stand_in(features)
        for index, feature in enumerate(features):
            feature *= weights[:, index : index + 1]
            total += feature
        return total

    def _stand_in(self, features: list[Tensor]) -> Tensor:
        """For a missing neighbour. Mirroring would hand a pixel its own view."""
        return (features[0] + features[1]) * self._share_of_side

    def _pairs(self, planes: Tensor) -> list[Tensor]:
        return [self.inside(planes, (r, c)) + self.inside(planes, (-r, -c)) for r, c in _PAIRS]

    def _lines(self, planes: Tensor) -> Iterator[Tensor]:
        """Sums of the other pixels nearby in a column or a row, which hold a detector's stripe."""
        xp, (down, across) = self.xp, self._pools
        images = xp.reshape(planes, (-1, *self._shape))
        totals = down @ (down.mT @ images), (images @ across) @ across.mT
        for total, own in zip(
            totals, (self.device.squares(down), self.device.squares(across).mT), strict=True
        ):
            total -= own * images
            yield xp.reshape(total, planes.shape)


def _tents(length: int) -> Array:
    """(length, tents): overlapping windows that add up to one."""
    count = round(length / _LINE)
    if count <= 1:
        return np.ones((length, 1))
    places = np.linspace(0, count - 1, length)
    tents: Array = np.maximum(0, 1 - np.abs(places[:, None] - np.arange(count)))
    return tents
