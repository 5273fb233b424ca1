"""The steps for matrices that differ from neighbour to neighbour.

They are learned one after another on a sample, and each is kept only if the probes gain by it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.caching import Cache
from cppca.recovery.adaptive.device import Device, Tensor
from cppca.recovery.adaptive.held_out import HeldOutProbes, robust_weights
from cppca.recovery.adaptive.posterior import Mixture, Posterior, StudentT, finer
from cppca.recovery.adaptive.spatial import SIDES, NeighbourGrid, pool_twins, twin_filter
from cppca.recovery.adaptive.tile import GroupedTile, Instrument
from cppca.recovery.gaussian import Gaussian
from cppca.sensing.strips import Projection, Strip

# Prior log odds against falling back to the Wiener estimate, which suits an outlier, or a
# material that the sample missed. Where there is none, the fallback costs about 0.001 dB.
_FALLBACK = 5.0
# A third round of prediction gains about 0.01 dB, and further planes nothing.
_MOST_ROUNDS, _MOST_PLANES = 2, 128
# Up to this many planes also help to predict the others, if their views have under this much
# noise for their signal. The noise betrays a pixel's partition, which a regression would learn.
_GUIDES, _CLEAN = 12, 0.1
# A time limit: the share of the error that a step must save in a scene four times the size of
# its sample. It rises smoothly from 0, in a scene that is its own sample.
_WORTHWHILE = 0.005
# Another: the last planes are left out as far as they together save under this share.
_FAINT = 0.002
# A round saves at most about this share of what the one before it did.
_DIMINISHING = 0.2
# A floor, which keeps finite the view of a direction that is not measured.
_LEAST_COVERAGE = 1e-4
# Twins are pooled if this share of the pixels have one, in groups at least this wide.
_TWINNED, _NARROWEST = 0.01, 8
# The share of a pixel's error that a twin saves, lowered because pooling is slow.
_TWIN_SAVING = 0.2


class Prediction(NamedTuple):
    """What its surroundings say of each pixel of a tile."""

    #: (bands, planes): the orthonormal directions of u along which pixels are predicted.
    basis: Array
    #: (groups, width, ·): the prediction along those, and the values that it leaves unexplained.
    planes: Tensor
    residuals: Tensor

    @classmethod
    def of(cls, tile: GroupedTile, basis: Array, planes: Tensor) -> "Prediction":
        rows = tile.own(tile.instrument.times(tile.instrument.rows, basis))
        return cls(basis, planes, tile.values - planes @ rows.mT)

    @classmethod
    def none(cls, tile: GroupedTile) -> "Prediction":
        nothing = tile.device.zeros(*tile.pixels.shape, 1)
        return cls(np.eye(tile.instrument.n_bands, 1), nothing, tile.values)

    def views(self, misses: Posterior, basis: Array, readout: Array) -> Tensor:
        """Each pixel's planes as its own measurements show them: noisy, but unbiased."""
        tile, mixture = misses.tile, misses.mixture
        views = misses.innovations[0, ...] @ tile.own(mixture.gains(readout)[0])
        views += self.planes + tile.device.put(mixture.means[0] @ basis)
        return views


class SpatialRound(NamedTuple):
    """One prediction of every pixel from its surroundings."""

    #: What the prediction so far misses.
    misses: StudentT
    #: (bands, planes): the planes' directions, and from estimates of the misses to their views.
    basis: Array
    readout: Array
    #: (planes, features): from the views around a pixel to its prediction.
    taps: Array


class SpectraMaker:
    """Makes spectra of a prediction and of a mixture for what it misses."""

    def __init__(self, mixture: Mixture, whole: Mixture, plain: Mixture, basis: Array) -> None:
        """`whole` has one class. So has `plain`, which stands in as far as trust is lacking."""
        self._mixture, self._whole, self._plain = mixture, whole, plain
        self.instrument, device = mixture.instrument, mixture.instrument.device
        root, count = self.instrument.root, len(self.instrument.centres)
        shared = device.put(np.vstack([mixture.means, plain.means, basis.T]) @ root.T)
        gains = *mixture.gains(root.T), *plain.gains(root.T)
        #: One product makes a spectrum from all that is known of a pixel; see `_batches`.
        self._output = device.xp.concat([*gains, shared + device.zeros(count, 1, 1)], axis=1)
        #: By pair of partitions. A regular pattern has one pair for each partition and side.
        pair_filter = partial(twin_filter, whole, whole.gains(root.T)[0])
        self._twin_filters = lru_cache(len(SIDES) * count)(pair_filter)

    def make(self, tile: GroupedTile, prediction: Prediction, trust: float, twins: bool) -> Array:
        """(pixels, bands), with zeros where a pixel was not sensed."""
        whole = Posterior(self._whole, tile, prediction.residuals) if twins else None
        mean = self.instrument.model.mean.astype(tile.strip.values.dtype)
        out = np.zeros((tile.slots.size, len(mean)), mean.dtype)
        for batch, spectra, own in self._batches(tile, prediction, trust):
            if whole:
                spectra += own * pool_twins(whole, self._twin_filters, batch, spectra)[0]
            values = np.multiply(tile.device.view(spectra), self.instrument.unit, dtype=out.dtype)
            values += mean
            out[batch.pixels] = values
        return out

    def twinned(self, tile: GroupedTile, prediction: Prediction) -> float:
        """About the share of the pixels that have a twin."""
        batch, spectra, _ = next(self._batches(tile, prediction, 1.0))
        whole = Posterior(self._whole, tile, prediction.residuals)
        odds = tile.device.fetch(pool_twins(whole, self._twin_filters, batch, spectra)[1])
        return float(np.mean(odds[batch.used] > 1))

    def _batches(
        self, tile: GroupedTile, prediction: Prediction, trust: float
    ) -> Iterator[tuple[GroupedTile, Tensor, Tensor]]:
        """Each batch with its spectra, less the mean and in the unit, and the trust in each."""
        device, xp = tile.device, tile.device.xp
        for batch in tile.batches():
            posterior = Posterior(self._mixture, batch, prediction.residuals[batch.span, ...])
            plain = Posterior(self._plain, batch, batch.values)
            own = trust / (1 + device.odds(plain.evidence - posterior.evidence - _FALLBACK))
            shares, rest = own * posterior.memberships, 1 - own
            parts = [*xp.unstack(posterior.innovations * shares), plain.innovations[0, ...] * rest]
            parts += [*xp.unstack(shares), rest, prediction.planes[batch.span, ...] * own]
            yield batch, xp.concat(parts, axis=2) @ batch.own(self._output), own


@dataclass(frozen=True, eq=False)
class StepEstimator:
    """What was learned. Nothing here depends on the matrices."""

    rounds: Sequence[SpatialRound]
    #: What the last round misses, as a whole and by class.
    whole: StudentT
    classes: Sequence[StudentT]
    twins: bool
    #: The model that `wiener` filters with, and the one in whose coordinates all of these are.
    plain: StudentT
    model: Gaussian
    device: Device
    #: A pixel farther away than this adds next to nothing.
    halo = 3
    _tables: Cache[tuple[list[Mixture], SpectraMaker]] = field(default_factory=lambda: Cache(1))

    def spectra(self, strip: Strip, trust: float) -> Array:
        """(pixels, bands): this share of the way from the Wiener estimate to that of the steps."""
        misses, maker = self._tables.get(strip.projection, lambda: self._tabulate(strip.projection))
        tile = GroupedTile.of(strip, maker.instrument)
        prediction, grid = Prediction.none(tile), NeighbourGrid(tile)
        for mixture, (_, basis, readout, taps) in zip(misses, self.rounds, strict=True):
            views = prediction.views(Posterior(mixture, tile, prediction.residuals), basis, readout)
            prediction = Prediction.of(tile, basis, grid.predict(views, taps))
        return maker.make(tile, prediction, trust, self.twins)

    def _tabulate(self, projection: Projection) -> tuple[list[Mixture], SpectraMaker]:
        measured = partial(Mixture, instrument=Instrument(projection, self.model, self.device, map))
        basis = self.rounds[-1].basis if self.rounds else np.eye(len(self.model.mean), 1)
        mixtures = measured(self.classes), measured([self.whole]), measured([self.plain])
        return [measured([each.misses]) for each in self.rounds], SpectraMaker(*mixtures, basis)


class _Candidate(NamedTuple):
    """Rounds of prediction, what they make of the sample, and the fit to what they miss."""

    rounds: tuple[SpatialRound, ...]
    prediction: Prediction
    misses: Posterior


def train(
    tile: GroupedTile, probes: HeldOutProbes, plain: Gaussian, *, spatial: bool, n_pixels: int
) -> tuple[StepEstimator, Array]:
    """The steps for a scene of `n_pixels`, and the spectra that they make of its sample."""
    instrument, n_bands, unit = tile.instrument, tile.instrument.n_bands, tile.instrument.unit
    wiener = Mixture([StudentT(np.zeros(n_bands), np.eye(n_bands))], instrument)
    best = _Candidate((), Prediction.none(tile), Posterior(wiener, tile, tile.values))
    least_saving = _WORTHWHILE * ((n_pixels / tile.slots.size) ** 0.5 - 1)
    check = _HeldOutCheck(probes, best, least_saving)
    for _ in range(_MOST_ROUNDS if spatial else 0):
        if check.passes(candidate := _refitted(_predicted(best, least_saving))):
            best = candidate
        if candidate is not best or _DIMINISHING * check.saving < least_saving:
            break
    if not best.rounds and check.passes(candidate := _refitted(best)):
        best = candidate

    whole, prediction = best.misses.mixture, best.prediction
    for posterior in finer(best.misses, prediction.residuals):
        if not check.passes(candidate := best._replace(misses=posterior)):
            break
        best = candidate
    mixture, twins = best.misses.mixture, spatial and tile.pixels.shape[1] >= _NARROWEST
    maker = SpectraMaker(mixture, whole, wiener, prediction.basis)
    twins = twins and maker.twinned(tile, prediction) >= _TWINNED + least_saving / _TWIN_SAVING
    shift, root = plain.mean - instrument.model.mean, np.linalg.cholesky(plain.covariance)
    fallback = StudentT(instrument.whitener @ shift / unit, instrument.whitener @ root / unit)
    learned = best.rounds, whole.classes[0], mixture.classes, twins
    estimator = StepEstimator(*learned, fallback, instrument.model, tile.device)
    return estimator, maker.make(tile, prediction, 1.0, twins)


class _HeldOutCheck:
    """Keeps the least error that any candidate has had on the probes."""

    def __init__(self, probes: HeldOutProbes, first: _Candidate, least_saving: float) -> None:
        #: The share of the error that the last candidate saved.
        self.saving, self._least_saving = 0.0, least_saving
        tile, instrument = first.misses.tile, first.misses.tile.instrument
        self._slots = tile.slots.ravel()[probes.pixels]
        self._directions = probes.directions @ instrument.root
        centres = (probes.directions @ instrument.model.mean)[probes.partitions]
        self._values = (probes.values - centres) / instrument.unit
        misses = self._misses(first)
        self._weights = robust_weights(misses)
        self._least = self._weights @ misses**2

    def passes(self, candidate: _Candidate) -> bool:
        error = self._weights @ self._misses(candidate) ** 2
        self.saving = float(1 - error / self._least)
        if passed := self.saving > self._least_saving:
            self._least = error
        return passed

    def _misses(self, candidate: _Candidate) -> Array:
        tile, (basis, planes, _) = candidate.misses.tile, candidate.prediction
        predicted = candidate.misses.along(self._directions)
        predicted += planes @ tile.own(tile.device.put((self._directions @ basis)[..., None]))
        return np.asarray(self._values - tile.device.fetch(predicted).ravel()[self._slots])


def _refitted(candidate: _Candidate) -> _Candidate:
    tile, residuals = candidate.misses.tile, candidate.prediction.residuals
    whole = Posterior(candidate.misses.mixture, tile, residuals).refitted(0, tile.weights)
    return candidate._replace(misses=Posterior(Mixture([whole], tile.instrument), tile, residuals))


def _predicted(last: _Candidate, least_saving: float) -> _Candidate:
    """After one more round. The first chooses the planes: the best measured, while they matter."""
    tile, (misses,) = last.misses.tile, last.misses.mixture.classes
    shares, directions = np.linalg.eigh(last.misses.coverage(0, tile.weights))
    shares, axes = np.clip(shares, _LEAST_COVERAGE, 1), misses.root @ directions
    basis = last.prediction.basis if last.rounds else directions[:, ::-1][:, :_MOST_PLANES]
    readout = np.linalg.solve(misses.root.T, (directions / shares) @ axes.T @ basis)
    grid, views = NeighbourGrid(tile), last.prediction.views(last.misses, basis, readout)
    noise = (basis[:, :_GUIDES].T @ axes) ** 2 @ (1 / shares - 1)
    taps, planes = grid.fit(views, 1 / last.misses.scales[0, ...], int(np.sum(noise < _CLEAN)))
    kept = slice(None if last.rounds else _count_planes(tile, basis, planes, least_saving))
    rounds = *last.rounds, SpatialRound(misses, basis[:, kept], readout[:, kept], taps[kept])
    return _Candidate(rounds, Prediction.of(tile, basis[:, kept], planes[..., kept]), last.misses)


def _count_planes(tile: GroupedTile, basis: Array, prediction: Tensor, least_saving: float) -> int:
    """How many matter: each saves the share of it that is predicted, times its error in spectra."""
    instrument, device, xp = tile.instrument, tile.device, tile.device.xp
    rows = instrument.rows[:: max(1, instrument.rows.shape[0] // 8), ...]  # Eight partitions do.
    root = device.put(instrument.root)
    unmeasured = root - (root @ rows.mT) @ rows
    errors = device.fetch(xp.sum(instrument.times(unmeasured, basis) ** 2, axis=(0, 1)))
    squares = xp.reshape(tile.weights, (1, -1)) @ xp.reshape(prediction**2, (-1, basis.shape[1]))
    savings = errors * np.minimum(device.fetch(squares)[0] / tile.n_pixels, 1)
    later = np.cumsum(savings[::-1]) > max(_FAINT, least_saving / 2) * float(xp.sum(unmeasured**2))
    return max(_GUIDES, int(np.count_nonzero(later)))
