"""The steps for matrices that differ from neighbour to neighbour, applied to any tile."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from cppca.arrays import Array
from cppca.recovery.adaptive import mixture, posterior
from cppca.recovery.adaptive.device import Device, Tensor
from cppca.recovery.adaptive.edges import Leaning
from cppca.recovery.adaptive.grid import Grid
from cppca.recovery.adaptive.groups import Instrument, Tile
from cppca.recovery.adaptive.posterior import Component, Posterior
from cppca.recovery.adaptive.spatial import SpatialFilter
from cppca.recovery.adaptive.twins import Twins, pairs_of
from cppca.recovery.gaussian import Gaussian
from cppca.sensing.strips import Projection, Strip

# Log odds against a pixel's being of a kind that the Wiener fit met and the learning did not.
_STRANGE = 5.0
# A pixel whose variance is this many times the model's is half left to the Wiener filter, whose
# fit gave an outlier a direction of its own.
_OUTLIER = 30


@dataclass(frozen=True, eq=False)
class Round:
    """One prediction of every pixel from its surroundings."""

    #: What the prediction so far misses.
    component: Component
    #: (bands, planes): from that component's estimates to unbiased views.
    readout: Array
    filter: SpatialFilter
    pace: float


@dataclass(frozen=True, eq=False)
class Steps:
    """What was learned. Nothing here depends on the matrices."""

    #: (bands, planes): the orthonormal directions of u along which pixels are predicted.
    basis: Array
    rounds: Sequence[Round]
    #: What the last round misses, and the same by class.
    whole: Component
    classes: Sequence[Component]
    shares: Array
    leaning: bool
    twins: bool = False


class Tables:
    """The steps as matrices for each partition of an instrument."""

    def __init__(self, steps: Steps, instrument: Instrument, plain: Gaussian) -> None:
        """`plain` is the model whose filter stands in as far as the steps are not trusted."""
        self.steps, self.instrument = steps, instrument
        device, xp, root, unit = instrument.device, instrument.xp, instrument.root, instrument.unit
        self._rows = instrument.times(instrument.rows, steps.basis)
        self.whole = Posterior(steps.whole, instrument)
        self._pairs = pairs_of(self.whole)
        self._whitenings, parts = [], []
        for component in steps.classes:
            member = self.whole if component is steps.whole else Posterior(component, instrument)
            self._whitenings.append(member.whitening)
            parts.append(member.gains(root.T))
        gains, offsets = plain.filter(instrument.projection)
        offsets = offsets + (instrument.centres[:, None] @ gains)[:, 0] - instrument.model.mean
        shared = np.vstack([[component.mean for component in steps.classes], steps.basis.T])
        shared = xp.broadcast_to(device.put(shared @ root.T), (len(gains), *shared.shape))
        parts += [shared, device.put(gains), device.put(offsets[:, None] / unit)]
        #: One product makes a spectrum from all that is known of a pixel; see `batches`.
        self._output = xp.concat(parts, axis=1)

    @cached_property
    def _rounds(self) -> list[tuple[posterior.Whitening, Tensor]]:
        members = (Posterior(each.component, self.instrument) for each in self.steps.rounds)
        pairs = zip(members, self.steps.rounds, strict=True)
        return [(member.whitening, member.gains(each.readout)) for member, each in pairs]

    @cached_property
    def _leaning(self) -> Leaning:
        return Leaning(self.whole, self.steps.basis)

    def predict(self, tile: Tile) -> tuple[Tensor, Tensor]:
        """The prediction, and the innovations that it left before it leaned."""
        steps, residuals, grid = self.steps, tile.values, Grid(tile) if self.steps.rounds else None
        prediction = tile.device.zeros(*tile.pixels.shape, steps.basis.shape[1])
        for each, (whitening, gains) in zip(steps.rounds, self._rounds, strict=True):
            assert grid
            views = whitening.innovations(tile, residuals) @ tile.own(gains)
            views += prediction
            views += tile.device.put(each.component.mean @ steps.basis)
            views = grid.planes(views)
            prediction = advance(prediction, each.filter.apply(views, grid), each.pace)
            residuals = tile.values - prediction @ tile.own(self._rows).mT
        innovations = self.whole.whitening.innovations(tile, residuals)
        if steps.leaning:
            prediction = self._leaning.apply(tile, prediction, innovations)
        return prediction, innovations

    def twins(self, tile: Tile, innovations: Tensor) -> Twins:
        return Twins(tile, self._pairs, innovations)

    def batches(
        self, tile: Tile, prediction: Tensor, innovations: Tensor, trust: float
    ) -> Iterator[tuple[Tile, Tensor, Tensor]]:
        """Each batch with its spectra, less the mean and in the unit, and the trust in each."""
        device, xp = tile.device, tile.device.xp
        oddness = self.whole.whitening.scales(tile, innovations) / _OUTLIER
        usual = trust / (1 + device.odds(4 * xp.log(oddness)))
        plain = posterior.log_density(tile, posterior.scales(tile, tile.values)) - _STRANGE
        for batch in tile.batches():
            predicted = prediction[batch.span, ...]
            residuals = batch.values - predicted @ batch.own(self._rows).mT
            memberships, members, likelihood = mixture.weigh(
                batch, residuals, self._whitenings, self.steps.shares
            )
            own = usual[batch.span, ...] / (1 + device.odds(plain[batch.span, ...] - likelihood))
            shares, rest = [own * membership for membership in memberships], 1 - own
            parts = [values * share for values, share in zip(members, shares, strict=True)]
            parts += [*shares, predicted * own, batch.raw * rest, rest]
            yield batch, xp.concat(parts, axis=2) @ batch.own(self._output), own

    def spectra(
        self, tile: Tile, prediction: Tensor, innovations: Tensor, trust: float, out: Array
    ) -> Array:
        """Fill `out`, of shape (pixels, bands), wherever a pixel was sensed."""
        twins = self.twins(tile, innovations) if self.steps.twins else None
        mean = self.instrument.model.mean.astype(out.dtype)
        for batch, spectra, own in self.batches(tile, prediction, innovations, trust):
            if twins:
                spectra += own * twins.correction(batch, spectra)
            values = np.multiply(tile.device.view(spectra), self.instrument.unit, dtype=out.dtype)
            values += mean
            out[batch.pixels] = values
        return out


def advance(old: Tensor, new: Tensor, pace: float) -> Tensor:
    return new if pace == 1 else old + pace * (new - old)


@dataclass(frozen=True, eq=False)
class Layers:
    steps: Steps
    #: The model in whose coordinates the steps are, and the one that `wiener` filters with.
    model: Gaussian
    plain: Gaussian
    device: Device
    #: A pixel farther away than this adds next to nothing.
    halo = 3
    _recent: list[Tables] = field(default_factory=list)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def spectra(self, strip: Strip, trust: float) -> Array:
        """(pixels, bands): this share of the way from the Wiener estimate to that of the steps."""
        tables = self._tables(strip.projection)
        tile = Tile.of(strip, tables.instrument)
        out = np.zeros((strip.assignment.size, len(self.model.mean)), strip.values.dtype)
        return tables.spectra(tile, *tables.predict(tile), trust, out)

    def _tables(self, projection: Projection) -> Tables:
        with self._lock:
            if not (self._recent and self._recent[0].instrument.projection.matches(projection)):
                self._recent.clear()
                instrument = Instrument(projection, self.model, self.device)
                self._recent.append(Tables(self.steps, instrument, self.plain))
            return self._recent[0]
