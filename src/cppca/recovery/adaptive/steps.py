"""The steps for matrices that differ from neighbour to neighbour.

They are learned one after another on a sample, and each is kept only if the probes gain by it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.caching import Cache
from cppca.recovery.adaptive import posterior
from cppca.recovery.adaptive.device import Device, Tensor
from cppca.recovery.adaptive.held_out import HeldOutProbes, robust_weights
from cppca.recovery.adaptive.posterior import Mixture, Posterior, ResidualWhitening, StudentT
from cppca.recovery.adaptive.spatial import SIDES, NeighbourGrid, TwinPooling, twin_filter
from cppca.recovery.adaptive.tile import GroupedTile, Instrument
from cppca.recovery.gaussian import Gaussian
from cppca.sensing.strips import Strip

# Prior log odds against falling back to the Wiener estimate, which suits a material that the
# sample missed. Where there is none, the fallback costs about 0.001 dB.
_FALLBACK = 5.0
# A pixel whose variance is this many times the model's is half left to the Wiener filter, whose
# fit gave an outlier a direction of its own.
_OUTLIER = 30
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
            memberships, members, likelihood = posterior.weigh(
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


@dataclass(frozen=True, eq=False)
class _Candidate:
    """Rounds of prediction, what they make of the sample, and the fit to what they miss."""

    basis: Array
    rounds: tuple[SpatialRound, ...]
    prediction: Tensor
    residuals: Tensor
    whole: Posterior


def train(
    tile: GroupedTile, probes: HeldOutProbes, *, spatial: bool, n_pixels: int
) -> tuple[Steps, Array]:
    """The steps for a scene of `n_pixels`, and the spectra that they make of its sample."""
    instrument, n_bands = tile.instrument, tile.instrument.n_bands
    wiener = Posterior(StudentT(np.zeros(n_bands), np.eye(n_bands)), instrument)
    nothing = tile.device.zeros(*tile.pixels.shape, 1)
    best = _Candidate(np.eye(n_bands, 1), (), nothing, tile.values, wiener)
    least_saving = _WORTHWHILE * ((n_pixels / tile.slots.size) ** 0.5 - 1)
    check = _HeldOutCheck(tile, probes, best, least_saving)
    for _ in range(_MOST_ROUNDS if spatial else 0):
        if check.passes(candidate := _refitted(tile, _predicted(tile, best, least_saving))):
            best = candidate
        if candidate is not best or _DIMINISHING * check.saving < least_saving:
            break
    if not best.rounds and check.passes(candidate := _refitted(tile, best)):
        best = candidate

    classes = _one_class(tile, best)
    for finer in posterior.finer(tile, best.residuals, classes):
        if not check.passes(best, finer):
            break
        classes = finer
    components = [member.component for member in classes.classes]
    steps = Steps(best.basis, best.rounds, best.whole.component, components, classes.shares)
    tables = StepTables(steps, instrument, instrument.model)
    if spatial and tile.pixels.shape[1] >= _NARROWEST:
        batch, spectra, _ = next(tables.batches(tile, best.prediction, best.residuals, 1.0))
        share = tables.twins(tile, best.residuals).share(batch, spectra)
        tables.steps = steps._replace(twins=share >= _TWINNED + least_saving / _TWIN_SAVING)
    return tables.steps, tables.spectra(tile, best.prediction, best.residuals, 1.0)


class _HeldOutCheck:
    """Keeps the least error that any candidate has had on the probes."""

    def __init__(
        self, tile: GroupedTile, probes: HeldOutProbes, first: _Candidate, least_saving: float
    ) -> None:
        #: The share of the error that the last candidate saved.
        self.saving, self._least_saving = 0.0, least_saving
        instrument = tile.instrument
        self._tile, self._slots = tile, tile.slots.ravel()[probes.pixels]
        self._directions = probes.directions @ instrument.root
        centres = (probes.directions @ instrument.model.mean)[probes.partitions]
        self._values = (probes.values - centres) / instrument.unit
        misses = self._misses(first)
        self._weights = robust_weights(misses)
        self._least = self._weights @ misses**2

    def passes(self, candidate: _Candidate, classes: Mixture | None = None) -> bool:
        error = self._weights @ self._misses(candidate, classes) ** 2
        self.saving = float(1 - error / self._least)
        if passed := self.saving > self._least_saving:
            self._least = error
        return passed

    def _misses(self, candidate: _Candidate, classes: Mixture | None = None) -> Array:
        tile, directions = self._tile, self._directions
        along_basis = tile.device.put((directions @ candidate.basis)[..., None])
        predicted = (classes or _one_class(tile, candidate)).along(tile, directions)
        predicted += candidate.prediction @ tile.own(along_basis)
        return np.asarray(self._values - tile.device.fetch(predicted).ravel()[self._slots])


def _one_class(tile: GroupedTile, candidate: _Candidate) -> Mixture:
    return Mixture.of(tile, candidate.residuals, [candidate.whole], np.ones(1))


def _refitted(tile: GroupedTile, candidate: _Candidate) -> _Candidate:
    whole = candidate.whole.refitted(tile, candidate.residuals, tile.weights)
    return replace(candidate, whole=whole)


def _predicted(tile: GroupedTile, last: _Candidate, least_saving: float) -> _Candidate:
    """After one more round. The first chooses the planes: the best measured, while they matter."""
    whole, misses, grid = last.whole, last.whole.component, NeighbourGrid(tile)
    shares, directions = np.linalg.eigh(whole.coverage(tile, tile.weights))
    shares, axes = np.clip(shares, _LEAST_COVERAGE, 1), misses.root @ directions
    basis = last.basis if last.rounds else directions[:, ::-1][:, :_MOST_PLANES]
    readout = np.linalg.solve(misses.root.T, (directions / shares) @ axes.T @ basis)
    innovations = whole.whitening.innovations(tile, last.residuals)
    views = innovations @ tile.own(whole.gains(readout))
    views += last.prediction + tile.device.put(misses.mean @ basis)
    noise = (basis[:, :_GUIDES].T @ axes) ** 2 @ (1 / shares - 1)
    n_guides = int(np.count_nonzero(noise < _CLEAN))
    taps = grid.fit(views, 1 / whole.whitening.scales(tile, innovations), n_guides)
    prediction = grid.predict(views, taps)
    kept = slice(None if last.rounds else _count_planes(tile, basis, prediction, least_saving))
    basis, prediction = basis[:, kept], prediction[..., kept]
    rows = tile.own(tile.instrument.times(tile.instrument.rows, basis))
    rounds = *last.rounds, SpatialRound(misses, readout[:, kept], taps[kept])
    return _Candidate(basis, rounds, prediction, tile.values - prediction @ rows.mT, whole)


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
