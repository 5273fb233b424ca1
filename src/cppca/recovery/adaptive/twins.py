"""Pool the measurements of adjacent pixels that hold the very same spectrum.

Nearest-neighbour resampling onto a map grid repeats spectra, and each copy is measured along
its own directions.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import TypeAlias

import numpy as np

from cppca.arrays import Array
from cppca.recovery.adaptive.device import Tensor
from cppca.recovery.adaptive.groups import SIDES, Tile
from cppca.recovery.adaptive.posterior import Posterior
from cppca.sensing.partitions import UNSENSED

# The variance of the difference between twins, relative to that of a prediction's error.
_TOLERANCE = 1e-4
# Log odds against a pair: neighbours that are merely alike also beat the model's expectation.
_DOUBT = 8.0
# Twins get back more of their sensor noise than other pixels, so anomaly detectors single them
# out. This share of the correction brings 96% of its gain with 64% of its energy.
_SHARE = 0.8

#: From a pair of partitions to what whitens a twin's misses, their gains, and its log-volume.
Pairs: TypeAlias = Callable[[int, int], tuple[Tensor, Tensor, Tensor]]


def pairs_of(whole: Posterior) -> Pairs:
    """Each pair is worked out when first met. A regular pattern has one for each side."""
    return lru_cache(len(SIDES) * int(whole.rows.shape[0]))(partial(_pair, whole))


def _pair(whole: Posterior, own: int, other: int) -> tuple[Tensor, Tensor, Tensor]:
    instrument, device = whole.instrument, whole.instrument.device
    xp, overlap = device.xp, whole.rows[other, ...] @ whole.rows[own, ...].mT
    unseen = device.put((1 + _TOLERANCE) * np.eye(instrument.n_measurements), np.float64)
    inverse = device.working(
        xp.linalg.inv(xp.linalg.cholesky(unseen - device.double(overlap @ overlap.mT)))
    )
    whitener = inverse @ whole.whitening.matrices[other, ...] @ instrument.whiteners[other, ...]
    rows = inverse @ (whole.rows[other, ...] - overlap @ whole.rows[own, ...])
    gains = rows @ device.put(whole.component.root.T) @ device.put(instrument.root.T)
    return whitener.mT, gains, device.log_volumes(inverse)


class Twins:
    def __init__(self, tile: Tile, pairs: Pairs, innovations: Tensor) -> None:
        self._tile, self._pairs = tile, pairs
        self._energies = tile.device.squares(innovations) + _TOLERANCE
        self._slots, self._partitions = tile.neighbours(SIDES)

    def correction(self, batch: Tile, spectra: Tensor) -> Tensor:
        """What each pixel's twin adds to its spectrum, as far as it has one."""
        odds, misses, gains = zip(*self._sides(batch, spectra), strict=True)
        xp, weight = batch.device.xp, _SHARE / sum(odds, 1.0)
        weighted = [miss * (each * weight) for miss, each in zip(misses, odds, strict=True)]
        return xp.concat(weighted, axis=2) @ xp.concat(gains, axis=1)

    def share(self, batch: Tile, spectra: Tensor) -> float:
        """Of the pixels that have a twin."""
        odds = sum(odds for odds, _, _ in self._sides(batch, spectra))
        return float(np.mean(batch.device.fetch(odds)[batch.used] > 1))

    def _sides(self, batch: Tile, spectra: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The odds that the neighbour is a twin, what the spectra miss of it, and the gains."""
        device, xp, instrument = batch.device, batch.device.xp, batch.instrument
        energies = self._energies[batch.span, ...]
        for side in range(len(SIDES)):
            slots, partitions = (
                self._slots[batch.pixels, side],
                self._partitions[batch.pixels, side],
            )
            partners = _usual(partitions)
            pairs = map(self._pairs, batch.partitions.tolist(), partners.tolist())
            whiteners, gains, volumes = (xp.stack(parts) for parts in zip(*pairs, strict=True))
            matrices = device.put(instrument.projection.matrices[partners])
            misses = (device.take(self._tile.raw, slots) - spectra @ matrices) @ whiteners
            # Twins share one unknown scale; other pixels have one each.
            together = (energies + device.squares(misses)) / 2
            apart = xp.sqrt(energies * device.take(self._energies, slots))
            evidence = instrument.n_measurements * xp.log(apart / together) + volumes - _DOUBT
            paired = device.put((partitions == partners[:, None])[..., None])
            yield device.odds(evidence) * paired, misses, gains


def _usual(partitions: Array) -> Array:
    """In a regular pattern, all of a group's neighbours on one side share a partition."""
    first = (partitions != UNSENSED).argmax(axis=1)
    usual: Array = np.maximum(partitions[np.arange(len(partitions)), first], 0)
    return usual
