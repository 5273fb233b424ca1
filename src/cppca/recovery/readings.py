"""What a real camera read, turned into the ideal measurements that every decoder expects.

A reading is (mask + flaws)ᵀx plus noise of any variance, which is infinite if the reading is
missing, and it may be only a lower limit. A sample is fitted by expectation-maximisation, in turns
with the flaws. Then every pixel is completed and corrected.

With Λ the precision of a partition's values, r their residuals, and D the extra variance of the
doubtful ones A, those have the covariance U = (Λ_AA + D⁻¹)⁻¹ and move by −U (Λr)_A. A filter that
knows nothing of D then gives just what one that knew it would.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cppca.arrays import Array, slices, spread_out
from cppca.recovery.algebra import times, whiten
from cppca.recovery.calibration import Correction, looks_flawed
from cppca.recovery.estimate import ErrorProbes
from cppca.recovery.gaussian import Gaussian, Map
from cppca.recovery.statistics import Statistics, count_patches
from cppca.recovery.wiener.fit import fit_gaussian, smooth_prior
from cppca.sensing.measurements import Measurements, Mending
from cppca.sensing.sensor import MAX_CUSTOM_ENTRIES, Sensor
from cppca.sensing.strips import UNSENSED, Projection, Strip, multiply, partition_type

# Time limits: the pixels of the sample, more for each of so many partitions.
_SAMPLE_PIXELS, _PARTITION_PIXELS, _MANY_PARTITIONS = 1 << 13, 128, 256
# More turns of completing, or of correcting, gain under 0.1 dB.
_MOST_TURNS, _CORRECTIONS = 20, 8
# A turn that lowers the values' log-variance by less than this is the last.
_SETTLED = 0.005
# Variances within this factor of each other count as one, in up to this many classes of pixel.
_ALIKE, _MOST_CLASSES = 2.0, 6
# Added to the readings' variances, as a share of them: it lets a mask be repeated.
_RIDGE = 1e-11
# The error that mending leaves is known to within the first factor. What clipping hides has a far
# longer tail than a Gaussian's: tuned on four scenes, it is the second times the model's, to
# within the third.
_SLACK, _CLIPPED, _CLIPPED_SLACK = 2.5, 5.0, 12.0
# Clipping piles values up: at least this many at the top, and this many times the next value's.
_FEWEST_CLIPPED, _PILED = 3, 2
# Past this many deviations a normal tail is taken for exponential, before it underflows.
_FAR_TAIL = 20.0
# A limit on memory.
_BATCH_VALUES = 1 << 20


def idealised(
    source: Measurements, given: Gaussian | None = None, *, even_noise: bool = False, map: Map = map
) -> Measurements:
    """Measurements with no missing or clipped value, whose masks and noise are as stated.

    They are completed by the `given` model, or by their own. With `even_noise` they keep their
    sensor and its one noise variance, as a stream and the classic decoder need.
    """
    sensor, assignment = source.sensor, source.assignment.ravel()
    if source.ideal or not (sensed := np.flatnonzero(assignment != UNSENSED)).size:
        return source
    values = source.values.reshape(len(assignment), -1)
    variances = np.broadcast_to(source.noise_variance, source.values.shape).reshape(values.shape)
    own = _Readings(sensor, values, assignment, variances, find_saturated(values, assignment))
    n_pixels = _SAMPLE_PIXELS + _PARTITION_PIXELS * min(sensor.n_partitions, _MANY_PARTITIONS)
    sample = own.part(sensed[spread_out(min(n_pixels, len(sensed)), len(sensed))])
    grid = source.layout.shape[:2]
    n_patches = min(count_patches(assignment.reshape(grid), 0), len(sample.values))
    flaws = Correction.none(*sensor.noise_variances.shape)
    missing = np.isnan(values[sensed]).any()
    doubtful = missing or own.saturated.any() or np.ndim(source.noise_variance)
    if not (doubtful or looks_flawed(sample.moments(None, flaws, n_patches)[1])):
        return source.mended(sensor, assignment, None)
    model, flaws = _fit(sample.with_usual_noise(), flaws, n_patches, map)
    if not even_noise:
        own, owners = own.by_noise()
        own, flaws = own.with_usual_noise(), flaws.select(owners)
    _, uncertainty, errors, _ = mending = own.mended(given or model, flaws, map)
    if even_noise:
        # A stream has no place for the uncertainty, so what probes would see of it is an error too.
        probes = ErrorProbes.of(given or model, sensor.projection, sensor.importance).matrices
        errors += (probes * (uncertainty @ probes)).sum(axis=(1, 2))[assignment]
        uncertainty[:] = 0
    return source.mended(own.sensor, own.assignment, mending)


def fill_missing(values: Array, assignment: Array, sensor: Sensor, given: Gaussian | None) -> Array:
    """(pixels, K) values with each NaN as its conditional mean. Without a model, one is fitted."""
    exact, variances = Correction.none(*sensor.noise_variances.shape), sensor.noise_variances
    own = _Readings(sensor, values, assignment, variances[assignment], np.zeros(values.shape, bool))
    return own.completed(given or _fit(own, exact, len(values), map)[0], exact).values


@dataclass(frozen=True, eq=False)
class _Readings:
    sensor: Sensor
    #: (pixels, K), but for the (pixels,) assignment.
    values: Array
    assignment: Array
    variances: Array
    saturated: Array

    def part(self, pixels: Array | slice) -> "_Readings":
        arrays = self.values, self.assignment, self.variances, self.saturated
        return _Readings(self.sensor, *(array[pixels] for array in arrays))

    @cached_property
    def strip(self) -> Strip:
        """With just the partitions that have pixels here."""
        projection = self.sensor.projection
        return Strip(0, self.values[:, None], self.assignment[:, None], projection).compact()

    @property
    def partitions(self) -> Array:
        return self.strip.projection.numbers

    @cached_property
    def masks(self) -> Projection:
        return self.sensor.masks(self.partitions)

    @cached_property
    def excess(self) -> Array:
        """Each value's variance beyond what the sensor states."""
        excess: Array = self.variances - self.sensor.noise_variances[self.assignment]
        excess[np.isnan(self.values) | self.saturated] = np.inf
        excess[self.assignment == UNSENSED] = 0
        return excess

    def by_noise(self) -> tuple["_Readings", Array]:
        """With each partition split by its pixels' level of noise, and which one each part was."""
        sensor, present = self.sensor, ~np.isnan(self.values)
        logs = np.log(self.variances, where=present & (self.variances > 0), out=0.0 * present)
        levels = logs.sum(axis=1) / np.maximum(1, present.sum(axis=1)) / math.log(_ALIKE)
        most = min(_MOST_CLASSES, MAX_CUSTOM_ENTRIES // sensor.projection.matrices.size)
        sensed = self.assignment != UNSENSED
        if not np.ptp(self.variances, axis=0).any() or most < 2:
            return self, np.arange(sensor.n_partitions)
        classes = np.clip(np.rint(np.quantile(levels[sensed], 0.9) - levels), 0, most - 1)
        kinds = (classes.astype(np.intp) * sensor.n_partitions + self.assignment)[sensed]
        kinds, numbers = np.unique(kinds, return_inverse=True)
        assignment = np.full(len(sensed), UNSENSED, partition_type(len(kinds)))
        assignment[sensed], owners = numbers, kinds % sensor.n_partitions
        split = replace(sensor, n_partitions=len(kinds), custom=sensor.masks(owners).matrices)
        return replace(self, sensor=split, assignment=assignment), owners

    def with_usual_noise(self) -> "_Readings":
        """With a sensor that states the mean variance of each mask's quieter readings.

        A mask with no reading gets as much noise as signal, which leaves it next to no weight.
        """
        (n_partitions, n_shots), present = self.sensor.noise_variances.shape, ~np.isnan(self.values)
        masks = (self.assignment[:, None].astype(np.intp) * n_shots + np.arange(n_shots))[present]
        variances, size = self.variances[present], n_partitions * n_shots
        with np.errstate(divide="ignore", invalid="ignore"):
            harmonic = np.bincount(masks, None, size) / np.bincount(masks, 1 / variances, size)
            quiet = variances <= _ALIKE * harmonic[masks]
            usual = np.bincount(masks, variances * quiet, size) / np.bincount(masks, quiet, size)
        usual = usual.reshape(n_partitions, n_shots)
        usual[np.isnan(usual).all(axis=1)] = 0
        usual = np.nan_to_num(usual, nan=float(np.nanvar(self.values, dtype=float)))
        if np.allclose(usual, self.sensor.noise_variance, atol=0):
            return self
        stated = np.where(present, self.variances, 0)
        stated[present] = np.where(quiet, usual.ravel()[masks], variances)
        return replace(self, sensor=replace(self.sensor, noise_variance=usual), variances=stated)

    def completed(self, model: Gaussian, flaws: Correction) -> Mending:
        """The readings as the flawed masks would have given them, had all been ordinary."""
        masks, matrices = self.masks, flaws.matrices[self.partitions]
        covariances = model.measured_covariance(masks)
        variances = np.einsum("jkk->jk", covariances)
        variances += np.where(variances > 0, _RIDGE * variances, 1)
        whiteners, mixing = whiten(covariances), matrices[:, :-1, :-1].mT
        cross = whiteners @ times(masks.matrices.mT, model.covariance)
        whiteners = whiteners @ mixing
        costs = whiteners.mT @ (cross * self.sensor.importance) @ cross.mT @ whiteners
        centres = masks.values_of(model.mean) - matrices[:, -1, :-1]
        centres = np.linalg.solve(mixing, centres[..., None])[..., 0]
        readings = self.values, self.strip.assignment[:, 0], self.excess, self.saturated
        return complete(*readings, centres, whiteners.mT @ whiteners, costs)

    def moments(
        self, model: Gaussian | None, flaws: Correction, n_patches: int
    ) -> tuple[Statistics, Statistics]:
        """Of the readings, completed by any `model`, and of the measurements that they give."""
        values, uncertainty = self.completed(model, flaws)[:2] if model else (self.values, 0)
        readings = Statistics.of(replace(self.strip, values=values[:, None], projection=self.masks))
        readings = replace(readings, scatter=readings.scatter + uncertainty, n_patches=n_patches)
        maps = flaws.matrices[self.partitions, :, :-1] @ self.sensor.unmixing[self.partitions]
        return readings, readings.mapped(maps[:, :-1], maps[:, -1], self.strip.projection)

    def mended(self, model: Gaussian, flaws: Correction, map: Map) -> Mending:
        """Completed and corrected, with each partition's mean uncertainty as a strip needs it."""
        maps, unmixing = flaws.matrices[..., :-1], self.sensor.unmixing
        values, errors = np.zeros_like(self.values), flaws.errors[self.assignment]
        uncertainty = np.zeros(unmixing.shape)

        def mend(span: slice) -> tuple[Array, Array]:
            part = self.part(span)
            made = part.completed(model, flaws)
            multiply(made.values, part.assignment, maps[:, :-1], maps[:, -1], values[span])
            errors[span] += made.errors * np.where(part.saturated.any(axis=1), _CLIPPED, 1)
            return part.partitions, made.uncertainty

        for partitions, summed in map(mend, slices(len(values), _SAMPLE_PIXELS)):
            uncertainty[partitions] += summed
        counts = np.bincount(self.assignment + 1, minlength=len(maps) + 1)[1:, None, None]
        turns = maps[:, :-1] @ unmixing
        slack = _CLIPPED_SLACK if self.saturated.any() else _SLACK
        return Mending(values, turns.mT @ uncertainty @ turns / counts.clip(1), errors, slack)


def _fit(
    sample: _Readings, exact: Correction, n_patches: int, map: Map
) -> tuple[Gaussian, Correction]:
    """The model, and a correction in place of `exact` if that makes the readings likelier."""

    def refit(model: Gaussian, flaws: Correction, *, afresh: bool) -> tuple[Gaussian, float]:
        """One turn of expectation-maximisation, and the mean log-variance of the values."""
        data = sample.moments(model, flaws, n_patches)[1]
        start, n_rounds = (None, 6) if afresh else (model, 1)
        model = fit_gaussian(data, start=start, most_rounds=n_rounds, map=map)
        entropies = np.linalg.slogdet(model.measured_covariance(data.projection))[1]
        return model, float(data.counts @ entropies) / sample.values.size

    masks, prior = sample.masks.matrices, smooth_prior(sample.sensor.n_bands)
    squares = np.nanmean(np.square(sample.values, dtype=float)) * masks[:, 0].size
    prior *= squares / (np.vdot(prior @ masks, masks) or 1) or 1
    model, cost = refit(Gaussian(np.zeros(len(prior)), prior), exact, afresh=True)
    for _ in range(_MOST_TURNS if sample.excess.any() else 0):
        enough = cost - _SETTLED
        model, cost = refit(model, exact, afresh=False)
        if cost > enough:
            break
    if not looks_flawed(sample.moments(model, exact, n_patches)[1]):
        return model, exact
    corrected, flaws, enough = model, exact, cost - _SETTLED
    for _ in range(_CORRECTIONS):
        flaws = flaws.improved(*sample.moments(corrected, flaws, n_patches), corrected)
        corrected, cost = refit(corrected, flaws, afresh=True)  # The flaws bent the last fit.
    return (corrected, flaws) if cost < enough else (model, exact)


def find_saturated(values: Array, assignment: Array) -> Array:
    """Which of (pixels, K) values were clipped. Each shot may have a top of its own.

    Copies of one pixel tie without any clipping, so they count once.
    """
    tops, saturated = np.fmax.reduce(values, axis=0), np.zeros(values.shape, bool)
    reached = values == tops
    for top in np.unique(tops[~np.isnan(tops)]):
        shots = np.flatnonzero(tops == top)
        if (count := np.count_nonzero(at_top := reached[:, shots])) < _FEWEST_CLIPPED:
            continue
        pixels, own = at_top.any(axis=1), values[:, shots]
        rows = np.column_stack([assignment[pixels], np.nan_to_num(values[pixels])])
        n_next = np.count_nonzero(own == own.max(where=own < top, initial=-np.inf))
        if len(np.unique(rows, axis=0)) >= _FEWEST_CLIPPED and count > _PILED * n_next > 0:
            saturated[:, shots] = at_top
    return saturated


def complete(
    values: Array,
    assignment: Array,
    excess: Array,
    saturated: Array,
    centres: Array,
    precisions: Array,
    costs: Array,
) -> Mending:
    """The conditional means of (pixels, K) values, each with an `excess` of variance.

    That is infinite for a missing or `saturated` value. Each partition has the mean of its
    values, their precision, and the `costs` C that make an error e in them eᵀCe in the spectrum.
    The uncertainty is U, summed over each partition's pixels.
    """
    n_measurements, doubtful = centres.shape[1], excess > 0
    known = np.where(np.isnan(values), centres[assignment], values)
    pulls = multiply(known - centres[assignment], assignment, precisions)
    made = Mending(known, np.zeros(precisions.shape), np.zeros(len(values)))
    counts = doubtful.sum(axis=1)
    for count in np.unique(counts[counts > 0]):
        alike = np.flatnonzero(counts == count)
        for pixels in (alike[batch] for batch in slices(len(alike), _BATCH_VALUES // count**2)):
            shots = np.nonzero(doubtful[pixels])[1].reshape(-1, count)
            own = pixels[:, None], shots
            rows = assignment[pixels, None].astype(np.intp) * n_measurements + shots
            entries = rows[..., None] * n_measurements + shots[:, None]
            readings = np.eye(count) / excess[own][:, None]
            covariances = np.linalg.inv(precisions.take(entries) + readings)
            means = known[own] - (covariances @ pulls[own][..., None])[..., 0]
            _truncate(means, covariances, np.where(saturated[own], values[own], np.nan))
            made.values[own] = means
            made.errors[pixels] = (covariances * costs.take(entries)).sum(axis=(1, 2))
            np.add.at(made.uncertainty.ravel(), entries.ravel(), covariances.ravel())
    return made


def _truncate(means: Array, covariances: Array, limits: Array) -> None:
    """Condition Gaussians on their lower limits, one at a time: assumed density filtering."""
    for shot in np.flatnonzero(~np.isnan(limits).all(axis=0)):
        own = np.flatnonzero(~np.isnan(limits[:, shot]))
        spread = np.sqrt(covariances[own, shot, shot])
        gap = (limits[own, shot] - means[own, shot]) / spread
        near = np.clip(gap, -_FAR_TAIL, _FAR_TAIL)
        tail = np.vectorize(math.erfc)(near / math.sqrt(2)) * math.sqrt(math.pi / 2)
        hazard = np.exp(-(near**2) / 2) / tail
        slopes = covariances[own, shot] / spread[:, None]
        means[own] += slopes * (hazard + np.maximum(gap - near, 0))[:, None]
        narrowing = slopes * (hazard * (hazard - near))[:, None]
        covariances[own] -= narrowing[:, None] * slopes[..., None]
