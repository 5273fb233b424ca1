"""Learn the steps one after another on a sample, and keep each only if the probes gain by it."""

from dataclasses import dataclass, replace

import numpy as np

from cppca.arrays import Array
from cppca.recovery.adaptive import mixture
from cppca.recovery.adaptive.device import Tensor
from cppca.recovery.adaptive.held_out import HeldOutProbes, robust_weights
from cppca.recovery.adaptive.mixture import Mixture
from cppca.recovery.adaptive.posterior import Posterior, StudentT
from cppca.recovery.adaptive.spatial import NeighbourGrid
from cppca.recovery.adaptive.steps import SpatialRound, Steps, StepTables
from cppca.recovery.adaptive.tile import GroupedTile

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
    for finer in mixture.finer(tile, best.residuals, classes):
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
