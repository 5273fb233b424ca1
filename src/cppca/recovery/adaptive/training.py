"""Learn the steps one after another on a sample, and keep each only if the probes gain by it."""

from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from cppca.arrays import Array
from cppca.recovery.adaptive import mixture
from cppca.recovery.adaptive.device import Device, Tensor
from cppca.recovery.adaptive.edges import Leaning
from cppca.recovery.adaptive.grid import Grid
from cppca.recovery.adaptive.groups import Instrument, Tile
from cppca.recovery.adaptive.layers import Round, Steps, Tables, advance
from cppca.recovery.adaptive.mixture import Mixture
from cppca.recovery.adaptive.posterior import Component, Posterior
from cppca.recovery.adaptive.probes import Probes, ordinary
from cppca.recovery.adaptive.spatial import FEWEST_PLANES, SpatialFilter
from cppca.recovery.gaussian import Gaussian
from cppca.sensing.strips import Strip

# How far each round moves the prediction. Full steps would echo a pixel's noise back to it.
_PACES = (1.0, 0.7)
# The steps that refit a covariance after each round, by how much each is lengthened.
_BOOSTS = (0.25, 0.0)
_MOST_PLANES = 128
# The share of the error that a step must save to be worth its time, in a scene four times the
# size of its sample. In a scene that is its own sample, any saving will do.
_WORTHWHILE = 0.005
# The last planes are left out as far as they together save less than this, or are not worthwhile.
_FAINT = 0.002
# A round saves at most about this share of what the one before it did.
_DIMINISHING = 0.2
# Every class costs every pixel, so a scene of this many pixels splits its classes only twice.
_LARGE, _SPLITS_IF_LARGE = 100_000, 2
_LEAST_COVERAGE = 1e-4
# Twins are looked for if this share of some pixels have one, and groups are this wide.
_TWINNED, _NARROWEST = 0.01, 8
# What a twin saves of a pixel's error, allowing for how slow this step is.
_TWIN_SAVING = 0.2


@dataclass(frozen=True, eq=False)
class _State:
    basis: Array
    rounds: tuple[Round, ...]
    prediction: Tensor
    residuals: Tensor
    whole: Posterior


def train(
    strip: Strip, probes: Probes, model: Gaussian, device: Device, *, spatial: bool, n_pixels: int
) -> tuple[Steps, Array]:
    """The steps for a scene of `n_pixels`, and the spectra that they make of the strip."""
    instrument = Instrument(strip.projection, model, device)
    tile, n_bands = Tile.of(strip, instrument), instrument.n_bands
    standard = Posterior(Component.standard(n_bands), instrument)
    nothing = device.zeros(*tile.pixels.shape, 1)
    state = _State(np.eye(n_bands, 1), (), nothing, tile.values, standard)
    least_saving = _WORTHWHILE * ((n_pixels / strip.assignment.size) ** 0.5 - 1)
    examiner = _Examiner(tile, probes, state, least_saving)
    if spatial:
        grid = Grid(tile)
        for pace in _PACES:
            candidate = _refitted(tile, _predicted(tile, grid, state, pace, least_saving))
            if examiner.passes(candidate):
                state = candidate
            if _DIMINISHING * examiner.saving < least_saving:
                break
    if not state.rounds and examiner.passes(candidate := _refitted(tile, state)):
        state = candidate

    innovations = state.whole.whitening.innovations(tile, state.residuals)
    leaning = bool(state.rounds)
    if leaning:
        leaned = Leaning(state.whole, state.basis).apply(tile, state.prediction, innovations)
        if leaning := examiner.passes(candidate := _with_prediction(tile, state, leaned)):
            state = candidate

    classes, shares = _classes(
        tile, state, examiner, _SPLITS_IF_LARGE if n_pixels > _LARGE else None
    )
    steps = Steps(state.basis, state.rounds, state.whole.component, classes, shares, leaning)
    tables = Tables(steps, instrument, model)
    if spatial and tile.pixels.shape[1] >= _NARROWEST:
        batch, spectra, _ = next(tables.batches(tile, state.prediction, innovations, 1.0))
        share = tables.twins(tile, innovations).share(batch, spectra)
        tables.steps = replace(steps, twins=share >= _TWINNED + least_saving / _TWIN_SAVING)
    out = np.zeros((strip.assignment.size, n_bands), strip.values.dtype)
    return tables.steps, tables.spectra(tile, state.prediction, innovations, 1.0, out)


class _Examiner:
    """Keeps the least error that any candidate has had on the probes."""

    def __init__(self, tile: Tile, probes: Probes, first: _State, least_saving: float) -> None:
        #: The share of the error that the last candidate saved.
        self.saving, self._least_saving = 0.0, least_saving
        instrument = tile.instrument
        self._tile, self._slots = tile, tile.slots.ravel()[probes.pixels]
        self._directions = probes.directions @ instrument.root
        centres = (probes.directions @ instrument.model.mean)[probes.partitions]
        self._values = (probes.values - centres) / instrument.unit
        misses = self._misses(first, _one_class(tile, first))
        self._weights = ordinary(misses)
        self._least = self._weights @ misses**2

    def passes(self, state: _State, classes: Mixture | None = None) -> bool:
        misses = self._misses(state, classes or _one_class(self._tile, state))
        error = self._weights @ misses**2
        self.saving = float(1 - error / self._least)
        if passed := self.saving > self._least_saving:
            self._least = error
        return passed

    def _misses(self, state: _State, classes: Mixture) -> Array:
        tile = self._tile
        along_basis = tile.device.put((self._directions @ state.basis)[..., None])
        predicted = state.prediction @ tile.own(along_basis) + classes.along(tile, self._directions)
        misses: Array = self._values - tile.device.fetch(predicted).ravel()[self._slots]
        return misses


def _classes(
    tile: Tile, state: _State, examiner: _Examiner, most_steps: int | None
) -> tuple[list[Component], Array]:
    best = _one_class(tile, state)
    for finer in islice(mixture.finer(tile, state.residuals, best), most_steps):
        if not examiner.passes(state, finer):
            break
        best = finer
    return [member.component for member in best.classes], best.shares


def _one_class(tile: Tile, state: _State) -> Mixture:
    return Mixture.of(tile, state.residuals, [state.whole], np.ones(1))


def _with_prediction(tile: Tile, state: _State, prediction: Tensor) -> _State:
    rows = tile.own(tile.instrument.times(tile.instrument.rows, state.basis))
    return replace(state, prediction=prediction, residuals=tile.values - prediction @ rows.mT)


def _refitted(tile: Tile, state: _State) -> _State:
    whole = state.whole
    for boost in _BOOSTS:
        whole = whole.refitted(tile, state.residuals, tile.weights, boost)
    return replace(state, whole=whole)


def _predicted(tile: Tile, grid: Grid, state: _State, pace: float, least_saving: float) -> _State:
    """After one more round. The first chooses the planes: the cleanest, as far as they matter."""
    device, whole, component = tile.device, state.whole, state.whole.component
    shares, directions = np.linalg.eigh(whole.coverage(tile, tile.weights))
    shares, axes = np.clip(shares, _LEAST_COVERAGE, 1), component.root @ directions
    basis = state.basis if state.rounds else directions[:, ::-1][:, :_MOST_PLANES]
    noise = (basis.T @ axes) ** 2 @ (1 / shares - 1)
    readout = np.linalg.solve(component.root.T, (directions / shares) @ axes.T @ basis)
    innovations = whole.whitening.innovations(tile, state.residuals)
    views = innovations @ tile.own(whole.gains(readout))
    views += state.prediction + device.put(component.mean @ basis)
    weights = 1 / whole.whitening.scales(tile, innovations)
    views = grid.planes(views)
    spatial_filter, prediction = SpatialFilter.fit(views, grid, weights, noise)
    if not state.rounds:
        count = _planes_that_matter(tile, basis, prediction, least_saving)
        basis, readout = basis[:, :count], readout[:, :count]
        spatial_filter, prediction = spatial_filter.leading(count), prediction[..., :count]
    rounds = *state.rounds, Round(component, readout, spatial_filter, pace)
    state = replace(state, basis=basis, rounds=rounds)
    return _with_prediction(tile, state, device.packed(advance(state.prediction, prediction, pace)))


def _planes_that_matter(tile: Tile, basis: Array, prediction: Tensor, least_saving: float) -> int:
    """By the share of each plane that is predicted, times the error that it leaves in spectra."""
    instrument, device, xp = tile.instrument, tile.device, tile.device.xp
    rows = instrument.rows[:: max(1, instrument.rows.shape[0] // 8), ...]
    root = device.put(instrument.root)
    unmeasured = root - (root @ rows.mT) @ rows
    errors = device.fetch(xp.sum(instrument.times(unmeasured, basis) ** 2, axis=(0, 1)))
    squares = xp.reshape(tile.weights, (1, -1)) @ xp.reshape(prediction**2, (-1, basis.shape[1]))
    savings = errors * np.minimum(device.fetch(squares)[0] / tile.n_pixels, 1)
    later = np.cumsum(savings[::-1]) > max(_FAINT, least_saving / 2) * float(xp.sum(unmeasured**2))
    return min(basis.shape[1], max(FEWEST_PLANES, int(np.count_nonzero(later))))
