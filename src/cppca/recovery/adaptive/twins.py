"""Pool the measurements of adjacent pixels that hold the very same spectrum.

Nearest-neighbour resampling onto a map grid repeats spectra, and each copy is measured along
its own directions.
"""

from collections.abc import Callable, Iterator

import numpy as np

from cppca.recovery.adaptive.device import Tensor
from cppca.recovery.adaptive.posterior import Posterior
from cppca.recovery.adaptive.tile import GroupedTile
from cppca.sensing.partitions import UNSENSED

SIDES = ((0, 1), (1, 0), (0, -1), (-1, 0))

# The variance of the difference between twins, relative to that of a prediction's error.
_TOLERANCE = 1e-4
# Tuned prior log odds against twins, since neighbours that are merely alike also fit well.
_PRIOR_ODDS = 8.0
# Twins get back more of their sensor noise than other pixels, so anomaly detectors single them
# out. This share of the correction brings 96% of its gain with 64% of its energy.
_SHARE = 0.8


def twin_filter(whole: Posterior, own: int, other: int) -> tuple[Tensor, ...]:
    """For two partitions: what whitens a twin's misses, their gains, and its log-determinant."""
    instrument, device = whole.instrument, whole.instrument.device
    overlap = whole.rows[other, ...] @ whole.rows[own, ...].mT
    unseen = device.put((1 + _TOLERANCE) * np.eye(instrument.n_measurements), np.float64)
    inverse = device.working(device.whiten(unseen - device.double(overlap @ overlap.mT)))
    whitener = inverse @ whole.whitening.matrices[other, ...] @ instrument.whiteners[other, ...]
    rows = inverse @ (whole.rows[other, ...] - overlap @ whole.rows[own, ...])
    gains = rows @ device.put(whole.component.root.T) @ device.put(instrument.root.T)
    return whitener.mT, gains, device.log_determinants(inverse)


class TwinPooling:
    def __init__(
        self, tile: GroupedTile, filters: Callable[..., tuple[Tensor, ...]], innovations: Tensor
    ) -> None:
        """`filters` gives the `twin_filter` of two partitions."""
        self._tile, self._filters = tile, filters
        self._energies = tile.device.squares(innovations) + _TOLERANCE
        self._slots = np.pad(tile.slots, 1)
        self._partitions = np.pad(tile.strip.assignment, 1, constant_values=UNSENSED)

    def correction(self, batch: GroupedTile, spectra: Tensor) -> Tensor:
        """What each pixel's twin adds to its spectrum, as far as it has one."""
        odds, misses, gains = zip(*self._sides(batch, spectra), strict=True)
        xp, weight = batch.device.xp, _SHARE / sum(odds, 1.0)
        weighted = [miss * (each * weight) for miss, each in zip(misses, odds, strict=True)]
        return xp.concat(weighted, axis=2) @ xp.concat(gains, axis=1)

    def share(self, batch: GroupedTile, spectra: Tensor) -> float:
        """Of the pixels that have a twin."""
        odds = sum(odds for odds, _, _ in self._sides(batch, spectra))
        return float(np.mean(batch.device.fetch(odds)[batch.used] > 1))

    def _sides(self, batch: GroupedTile, spectra: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """The odds that the neighbour is a twin, what the spectra miss of it, and the gains."""
        device, xp, instrument = batch.device, batch.device.xp, batch.instrument
        energies = self._energies[batch.span, ...]
        rows, columns = np.divmod(batch.pixels, batch.slots.shape[1])
        for down, across in SIDES:
            beside = rows + 1 + down, columns + 1 + across
            slots, partitions = self._slots[beside], self._partitions[beside]
            # In a regular pattern, all of a group's neighbours on one side share a partition.
            first = (partitions != UNSENSED).argmax(axis=1)
            partners = np.maximum(partitions[np.arange(len(partitions)), first], 0)
            pairs = map(self._filters, batch.partitions.tolist(), partners.tolist())
            whiteners, gains, logs = (xp.stack(parts) for parts in zip(*pairs, strict=True))
            matrices = device.put(instrument.projection.matrices[partners])
            misses = (device.take(self._tile.raw, slots) - spectra @ matrices) @ whiteners
            # Twins share one unknown scale; other pixels have one each.
            together = (energies + device.squares(misses)) / 2
            apart = xp.sqrt(energies * device.take(self._energies, slots))
            evidence = instrument.n_measurements * xp.log(apart / together) + logs - _PRIOR_ODDS
            paired = device.put((partitions == partners[:, None])[..., None])
            yield device.odds(evidence) * paired, misses, gains
