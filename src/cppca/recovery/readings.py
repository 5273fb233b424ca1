"""What a real camera read, turned into the ideal measurements that every decoder expects.

A reading is (mask + flaws)ᵀx plus noise of any variance, which is infinite if the reading is
missing, and it may be only a lower limit. A sample is fitted by expectation-maximisation, in turns
with the flaws. Then every pixel is completed and corrected.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cppca.arrays import Array, spread_out
from cppca.recovery.algebra import times, whiten
from cppca.recovery.calibration import Correction, looks_flawed
from cppca.recovery.completion import Completed, complete, find_saturated
from cppca.recovery.estimate.leave_one_out import ErrorProbes
from cppca.recovery.gaussian import Gaussian
from cppca.recovery.model import Map
from cppca.recovery.statistics import Statistics, count_patches
from cppca.recovery.wiener.fit import fit_gaussian
from cppca.recovery.wiener.start import smooth_prior
from cppca.sensing.measurements import Measurements, Mending
from cppca.sensing.partitions import UNSENSED, multiply, partition_type
from cppca.sensing.sensor import MAX_CUSTOM_ENTRIES, Sensor
from cppca.sensing.strips import Projection, Strip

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


def idealised(
    source: Measurements, given: Gaussian | None = None, *, even_noise: bool = False, map: Map = map
) -> Measurements:
    """Measurements with no missing or clipped value, whose masks and noise are as stated.

    They are completed by the `given` model, or by their own. With `even_noise` they keep their
    sensor and its one noise variance, as a stream and the classic decoder need.
    """
    layout, assignment = source.layout, source.assignment.ravel()
    if source.ideal or not (sensed := np.flatnonzero(assignment != UNSENSED)).size:
        return source
    sensor, values = source.sensor, source.values.reshape(layout.n_pixels, -1)
    variances = np.broadcast_to(source.noise_variance, source.values.shape).reshape(values.shape)
    own = _Readings(sensor, values, assignment, variances, find_saturated(values, assignment))
    doubtful = own.saturated.any() or np.ndim(source.noise_variance) > 0 or source.n_missing > 0
    n_pixels = _SAMPLE_PIXELS + _PARTITION_PIXELS * min(sensor.n_partitions, _MANY_PARTITIONS)
    sample = own.part(sensed[spread_out(min(n_pixels, len(sensed)), len(sensed))])
    n_patches = min(count_patches(assignment.reshape(layout.shape[:2]), 0), len(sample.values))
    if not (doubtful or looks_flawed(sample.moments(sample.values, 0, n_patches, None)[1])):
        return source.mended(sensor, values, assignment, None)
    model, correction = _fit(sample.with_usual_noise(), n_patches, map)
    owners = np.arange(sensor.n_partitions)
    if not even_noise:
        own, owners = own.by_noise()
        own = own.with_usual_noise()
    mended, errors = np.zeros_like(values), np.zeros(len(values))
    uncertainty = np.zeros((len(owners), *2 * values.shape[1:]))
    spans = [slice(r.start * layout.n_columns, r.stop * layout.n_columns) for r in source.spans]

    def mend(span: slice) -> tuple[Array, Array]:
        part = own.part(span)
        flaws, partitions = correction.select(owners[part.partitions]), part.strip.assignment[:, 0]
        made, maps = part.completed(given or model, flaws), flaws.matrices[..., :-1]
        multiply(np.nan_to_num(made.values), partitions, maps[:, :-1], maps[:, -1], mended[span])
        errors[span] = made.errors * np.where(part.saturated.any(axis=1), _CLIPPED, 1)
        errors[span] += flaws.errors[partitions]
        maps = maps[:, :-1] @ own.sensor.unmixing[part.partitions]
        return part.partitions, maps.mT @ made.uncertainty @ maps

    for partitions, summed in map(mend, spans):
        uncertainty[partitions] += summed
    uncertainty /= np.bincount(own.assignment[sensed], minlength=len(owners)).clip(1)[:, None, None]
    if (
        even_noise
    ):  # A stream has no place for the uncertainty, so what it shows goes in the errors.
        probes = ErrorProbes.of(given or model, sensor.projection, sensor.importance).matrices
        errors += (probes * (uncertainty @ probes)).sum(axis=(1, 2))[assignment]
        uncertainty[:] = 0
    slack = _CLIPPED_SLACK if own.saturated.any() else _SLACK
    mending = Mending(uncertainty, errors.reshape(layout.shape[:2]), slack)
    return source.mended(own.sensor, mended, own.assignment, mending)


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

    def completed(self, model: Gaussian, flaws: Correction) -> Completed:
        """The readings as the flawed masks would have given them, had all been ordinary."""
        masks, mixing = self.masks, flaws.matrices[:, :-1, :-1]
        covariances = model.measured_covariance(masks)
        variances = np.einsum("jkk->jk", covariances)
        variances += np.where(variances > 0, _RIDGE * variances, 1)
        whiteners = whiten(covariances)
        cross, whiteners = (
            whiteners @ times(masks.matrices.mT, model.covariance),
            whiteners @ mixing.mT,
        )
        costs = whiteners.mT @ (cross * self.sensor.importance) @ cross.mT @ whiteners
        centres = masks.values_of(model.mean) - flaws.matrices[:, -1, :-1]
        centres = np.linalg.solve(mixing.mT, centres[..., None])[..., 0]
        readings = self.values, self.strip.assignment[:, 0], self.excess, self.saturated
        return complete(*readings, centres, whiteners.mT @ whiteners, costs)

    def moments(
        self, values: Array, uncertainty: Array | float, n_patches: int, flaws: Correction | None
    ) -> tuple[Statistics, Statistics]:
        """Of these completed readings, and of the measurements that they correct to."""
        readings = Statistics.of(replace(self.strip, values=values[:, None], projection=self.masks))
        readings = replace(readings, scatter=readings.scatter + uncertainty, n_patches=n_patches)
        n_shots = values.shape[1]
        maps = flaws.matrices[..., :-1] if flaws else np.eye(n_shots + 1, n_shots)
        maps = maps @ self.sensor.unmixing[self.partitions]
        means = (readings.means[:, None] @ maps[:, :-1])[:, 0] + maps[:, -1]
        scatter = maps[:, :-1].mT @ readings.scatter @ maps[:, :-1]
        return readings, replace(
            readings, projection=self.strip.projection, means=means, scatter=scatter
        )


def _fit(sample: _Readings, n_patches: int, map: Map) -> tuple[Gaussian, Correction]:
    """The model, and a correction for every partition if that makes the readings likelier."""
    masks, (n_partitions, n_shots) = sample.masks.matrices, sample.sensor.noise_variances.shape
    prior, squares = smooth_prior(masks.shape[1]), np.nanmean(np.square(sample.values, dtype=float))
    scale = squares * masks[:, 0].size / (np.vdot(prior @ masks, masks) or 1)
    model = Gaussian(np.zeros(len(prior)), prior * (scale or 1))
    correction = plain = Correction.none(n_partitions, n_shots)

    def refit(start: Gaussian | None) -> tuple[Statistics, Statistics, Gaussian, float]:
        """The moments under `model` and `correction`, their fit, and its mean log-variance."""
        made = sample.completed(model, flaws := correction.select(sample.partitions))
        readings, data = sample.moments(made.values, made.uncertainty, n_patches, flaws)
        fit = fit_gaussian(data, start=start, most_rounds=1 if start else 6, map=map)
        entropies = np.linalg.slogdet(fit.measured_covariance(data.projection))[1]
        return readings, data, fit, float(data.counts @ entropies) / (data.n_pixels * n_shots)

    readings, data, model, cost = refit(None)
    for _ in range(_MOST_TURNS if sample.excess.any() else 0):
        last, (readings, data, model, cost) = cost, refit(model)
        if cost > last - _SETTLED:
            break
    if not looks_flawed(data):
        return model, plain
    uncorrected, enough = model, cost - _SETTLED
    for _ in range(_CORRECTIONS):
        correction = correction.improved(readings, data, model)
        readings, data, model, cost = refit(None)  # A fit to flawed readings is a poor start.
    return (model, correction) if cost < enough else (uncorrected, plain)
