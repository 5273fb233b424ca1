"""The steps for matrices that differ from neighbour to neighbour, applied to any tile."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.caching import Cache
from cppca.recovery.adaptive import mixture, posterior
from cppca.recovery.adaptive.device import Device, Tensor
from cppca.recovery.adaptive.posterior import Posterior, ResidualWhitening, StudentT
from cppca.recovery.adaptive.spatial import NeighbourGrid
from cppca.recovery.adaptive.tile import GroupedTile, Instrument
from cppca.recovery.adaptive.twins import SIDES, TwinPooling, twin_filter
from cppca.recovery.gaussian import Gaussian
from cppca.sensing.strips import Strip

# Prior log odds against falling back to the Wiener estimate, which suits a material that the
# sample missed. Where there is none, the fallback costs about 0.001 dB.
_FALLBACK = 5.0
# A pixel whose variance is this many times the model's is half left to the Wiener filter, whose
# fit gave an outlier a direction of its own.
_OUTLIER = 30


class SpatialRound(NamedTuple):
    """One prediction of every pixel from its surroundings."""

    #: What the prediction so far misses.
    misses: StudentT
    #: (bands, planes): from estimates of those misses to unbiased views.
    readout: Array
    #: (planes, features): from the views around a pixel to its prediction.
    taps: Array


class Steps(NamedTuple):
    """What was learned. Nothing here depends on the matrices."""

    #: (bands, planes): the orthonormal directions of u along which pixels are predicted.
    basis: Array
    rounds: Sequence[SpatialRound]
    #: What the last round misses; the same by class, with each one's share of the pixels.
    whole: StudentT
    classes: Sequence[StudentT]
    shares: Array
    twins: bool = False


class StepTables:
    """The steps as matrices for each partition of an instrument."""

    def __init__(self, steps: Steps, instrument: Instrument, plain: Gaussian) -> None:
        """`plain` is the model whose filter stands in as far as the steps are not trusted."""
        self.steps, self.instrument = steps, instrument
        device, xp, root, unit = instrument.device, instrument.xp, instrument.root, instrument.unit
        self._rows = instrument.times(instrument.rows, steps.basis)
        self._whole = whole = Posterior(steps.whole, instrument)
        self._whitenings, parts = [], []
        for component in steps.classes:
            member = whole if component is steps.whole else Posterior(component, instrument)
            self._whitenings.append(member.whitening)
            parts.append(member.gains(root.T))
        gains, offsets = plain.filter(instrument.projection)
        offsets = offsets + (instrument.centres[:, None] @ gains)[:, 0] - instrument.model.mean
        shared = np.vstack([[component.mean for component in steps.classes], steps.basis.T])
        shared = xp.broadcast_to(device.put(shared @ root.T), (len(gains), *shared.shape))
        parts += [shared, device.put(gains), device.put(offsets[:, None] / unit)]
        #: One product makes a spectrum from all that is known of a pixel; see `batches`.
        self._output = xp.concat(parts, axis=1)
        #: By pair of partitions. A regular pattern has one pair for each partition and side.
        self._twin_filters = lru_cache(len(SIDES) * len(gains))(partial(twin_filter, whole))

    @cached_property
    def _rounds(self) -> list[tuple[SpatialRound, ResidualWhitening, Tensor]]:
        members = ((each, Posterior(each.misses, self.instrument)) for each in self.steps.rounds)
        return [(each, member.whitening, member.gains(each.readout)) for each, member in members]

    def predict(self, tile: GroupedTile) -> tuple[Tensor, Tensor]:
        """Each pixel's planes as its surroundings predict them, and the values that this leaves."""
        basis, residuals = self.steps.basis, tile.values
        prediction = tile.device.zeros(*tile.pixels.shape, basis.shape[1])
        for each, whitening, gains in self._rounds:
            views = whitening.innovations(tile, residuals) @ tile.own(gains)
            views += prediction
            views += tile.device.put(each.misses.mean @ basis)
            prediction = NeighbourGrid(tile).predict(views, each.taps)
            residuals = tile.values - prediction @ tile.own(self._rows).mT
        return prediction, residuals

    def twins(self, tile: GroupedTile, residuals: Tensor) -> TwinPooling:
        innovations = self._whole.whitening.innovations(tile, residuals)
        return TwinPooling(tile, self._twin_filters, innovations)

    def batches(
        self, tile: GroupedTile, prediction: Tensor, residuals: Tensor, trust: float
    ) -> Iterator[tuple[GroupedTile, Tensor, Tensor]]:
        """Each batch with its spectra, less the mean and in the unit, and the trust in each."""
        device, xp, whitening = tile.device, tile.device.xp, self._whole.whitening
        oddness = whitening.scales(tile, whitening.innovations(tile, residuals)) / _OUTLIER
        usual = trust / (1 + device.odds(4 * xp.log(oddness)))
        plain = posterior.log_density(tile, posterior.scales(tile, tile.values)) - _FALLBACK
        for batch in tile.batches():
            memberships, members, likelihood = mixture.weigh(
                batch, residuals[batch.span, ...], self._whitenings, self.steps.shares
            )
            own = usual[batch.span, ...] / (1 + device.odds(plain[batch.span, ...] - likelihood))
            shares, rest = [own * membership for membership in memberships], 1 - own
            parts = [values * share for values, share in zip(members, shares, strict=True)]
            parts += [*shares, prediction[batch.span, ...] * own, batch.raw * rest, rest]
            yield batch, xp.concat(parts, axis=2) @ batch.own(self._output), own

    def spectra(
        self, tile: GroupedTile, prediction: Tensor, residuals: Tensor, trust: float
    ) -> Array:
        """(pixels, bands), with zeros where a pixel was not sensed."""
        twins = self.twins(tile, residuals) if self.steps.twins else None
        mean = self.instrument.model.mean.astype(tile.strip.values.dtype)
        out = np.zeros((tile.slots.size, len(mean)), mean.dtype)
        for batch, spectra, own in self.batches(tile, prediction, residuals, trust):
            if twins:
                spectra += own * twins.correction(batch, spectra)
            values = np.multiply(tile.device.view(spectra), self.instrument.unit, dtype=out.dtype)
            values += mean
            out[batch.pixels] = values
        return out


@dataclass(frozen=True, eq=False)
class StepEstimator:
    steps: Steps
    #: The model in whose coordinates the steps are, and the one that `wiener` filters with.
    model: Gaussian
    plain: Gaussian
    device: Device
    #: A pixel farther away than this adds next to nothing.
    halo = 3
    _tables: Cache[StepTables] = field(default_factory=lambda: Cache(1))

    def spectra(self, strip: Strip, trust: float) -> Array:
        """(pixels, bands): this share of the way from the Wiener estimate to that of the steps."""

        def make() -> StepTables:
            instrument = Instrument(strip.projection, self.model, self.device)
            return StepTables(self.steps, instrument, self.plain)

        tables = self._tables.get(strip.projection, make)
        tile = GroupedTile.of(strip, tables.instrument)
        return tables.spectra(tile, *tables.predict(tile), trust)
