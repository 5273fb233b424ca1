"""What a lossy encoder learns of its input before it codes a strip."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from cppca.arrays import Array, precision_for
from cppca.cube.validity import Validity
from cppca.decoding.fitting import FittedDecoder
from cppca.encoding.exact.noise import junk_bands
from cppca.encoding.lossy.basis import WATER_LEVEL, choose_basis, find_squares, split_squares
from cppca.encoding.lossy.rate import RateControl, StepRange, Trial
from cppca.encoding.lossy.tile import LossyEncoder
from cppca.encoding.sample import Patches, PixelSample
from cppca.encoding.targets import LossyTarget, Totals
from cppca.parallel import Workers
from cppca.recovery.estimate import amplification
from cppca.recovery.gaussian import Gaussian, Map
from cppca.recovery.statistics import Statistics
from cppca.recovery.wiener.fit import fit_gaussian
from cppca.sensing.layout import Layout
from cppca.sensing.measurements import Measurements
from cppca.sensing.moments import NOTHING, Moments, eigenpairs
from cppca.sensing.sensor import Sensor
from cppca.stream.v2.lossy.basis import MAX_BASIS_AXES
from cppca.stream.v2.setup import LossySetup
from cppca.stream.v2.tables import StoredTables

# What a sensor misses is first judged on this many samples, and later by decoding the stream.
_TRIAL_SAMPLES = 1 << 21
# Enough partitions to tell how errors in each plane grow.
_GAIN_PARTITIONS = 12
# The rate model keeps this many parts of the scene apart, if each has enough squares of pixels to
# show its variances.
_N_PARTS, _PART_SQUARES, _FEWEST_SQUARES = 24, 32, 12


@dataclass(frozen=True, eq=False)
class ScenePlan:
    layout: Layout
    sensor: Sensor
    #: Of the weighted spectra, from the sensor's measurements alone.
    model: Gaussian
    #: Of a typical pixel: its variance, and the squared error that its measurements leave.
    signal: float
    unmeasured: float
    #: The largest magnitude seen.
    peak: float
    #: What to set aside, or None if the input is measurements already; and the largest value seen.
    validity: Validity | None = None
    ceiling: float = math.inf
    #: Spectra of 2 × 2 neighbouring pixels, which show how smooth each component is.
    squares: Array | None = None
    #: How much of `unmeasured` may not be there, if it is an estimate.
    doubt: float = 0.0
    #: What turns the counts into the light that all of this describes.
    tables: StoredTables | None = None

    @classmethod
    def of_sample(
        cls, sample: PixelSample, layout: Layout, sensor: Sensor, validity: Validity
    ) -> "ScenePlan":
        moments, squares, unmeasured = sample.moments(diagonal=not sensor.invertible), None, 0.0
        if sensor.invertible:
            weighted, variances = moments.scaled(sensor.weights), np.diagonal(moments.covariance)
            model = Gaussian(weighted.mean, weighted.covariance)
            squares = sample.spectra[find_squares(sample.rows, sample.columns)]
        else:
            variances, few = moments.covariance, np.s_[:: sample.spectra.size // _TRIAL_SAMPLES | 1]
            strip = sample.measure(sensor)
            statistics = replace(Statistics.of(strip), varying=variances > 0)
            model = fit_gaussian(statistics, map=sample.map)
            strip = replace(strip, values=strip.values[few], assignment=strip.assignment[few])
            errors = sensor.unweighted(model.filter(sensor.projection).apply(strip))
            errors -= sample.spectra[few]
            unmeasured = np.einsum("ij,ij,j->", errors, errors, variances > 0) / max(1, len(errors))
        signal, peak, ceiling = float(variances.sum()), sample.peak, sample.ceiling
        return cls(layout, sensor, model, signal, unmeasured, peak, validity, ceiling, squares)

    @classmethod
    def of_measurements(cls, measurements: Measurements, workers: Workers) -> "ScenePlan":
        moments, errors, sensor = NOTHING, np.zeros(2), measurements.sensor
        for segment in FittedDecoder(measurements, estimate=True).segments(workers):
            assert segment.estimate
            count = max(1, segment.n_pixels)
            moments += Moments(count, segment.model.mean, count * segment.model.covariance)
            errors += segment.estimate.error, segment.estimate.low
        likely, least = errors / moments.count
        plan = cls.of_model(Gaussian(moments.mean, moments.covariance), measurements.layout, sensor)
        return replace(plan, unmeasured=likely, doubt=likely - least)

    @classmethod
    def of_model(
        cls, model: Gaussian, layout: Layout, sensor: Sensor, peak: float = 0.0
    ) -> "ScenePlan":
        """Enough for a size or a step, which do not depend on what is left unmeasured."""
        variances = model.covariance.diagonal()
        peak = max(peak, float((np.abs(model.mean) + 4 * np.sqrt(variances)).max()))
        return cls(layout, sensor, model, float(np.sum(variances * sensor.importance)), 0.0, peak)

    @property
    def spacing(self) -> float:
        """The typical gap between neighbouring values of the cube's type."""
        dtype = self.layout.dtype
        return 1.0 if dtype.kind != "f" else float(np.finfo(dtype).eps) * (self.peak or 1.0) / 4

    @property
    def steps(self) -> StepRange:
        """From as fine as the cube's type, to so coarse that nothing is coded."""
        weights = self.sensor.weights
        finest = self.spacing / 8 * (1.0 if weights is None else float(weights.min()))
        return StepRange(max(finest, self.peak * 2.0**-44), 1e6 * max(self.peak, finest))

    def rate_control(self, target: LossyTarget) -> RateControl:
        """It starts at the step, and with the slope, that the rate model gives for the target."""
        variances = self._plane_variances()

        def attempt(step: float) -> Trial:
            return target.trial(self._modelled(variances, step))

        def slope(step: float) -> float:
            finer, coarser = attempt(step * 0.8).cost, attempt(step / 0.8).cost
            seen = math.log(finer / coarser) / math.log(0.8**2) if finer and coarser else 0.0
            return float(np.clip(seen, *target.slopes))

        start = self.steps.clip(math.sqrt(variances.mean()) / 10)
        control = RateControl(start, slope(start), self.steps)
        control.find_step(attempt)
        return replace(control, slope=slope(control.step))

    def encoder(
        self, step: float, n_pixels: int, flagged_step: float, companions: str = ""
    ) -> LossyEncoder:
        """With the basis that pays for itself over this many pixels at about this step."""
        sensor, mean, covariance = self.sensor, self.model.mean, self.model.covariance
        basis = choose_basis(sensor, mean, covariance, step, n_pixels, self.squares, self._pairs)
        setup = LossySetup(self.layout, companions, sensor, basis, tables=self.tables)
        some = setup.projection.select(np.s_[:: sensor.n_partitions // _GAIN_PARTITIONS | 1])
        gains = amplification(self.model, some, sensor.importance).mean(axis=0)
        typical = sensor.unweighted(mean)
        return LossyEncoder(
            setup, self.validity, typical, self.peak, self.ceiling, gains, flagged_step
        )

    def _modelled(self, variances: Array, step: float) -> Totals:
        """The rate model: what Gaussian planes would cost and lose, by reverse water-filling."""
        level = WATER_LEVEL * step**2
        bits = np.log2(np.maximum(variances / level, 1)).mean(axis=0).sum() / 2
        error = np.minimum(variances, level).mean(axis=0).sum() * error_gain(self.sensor)
        pixel = self.sensor.n_bands, bits / 8, 0, self.signal, error, self.unmeasured
        # For many pixels, so that a budget of whole bytes is not rounded away.
        return Totals(*(1e6 * float(value) for value in pixel))

    @cached_property
    def _pairs(self) -> tuple[Array, Array]:
        return eigenpairs(self.model.covariance, MAX_BASIS_AXES)

    def _plane_variances(self) -> Array:
        """(groups, planes): what the coder will meet, at each frequency in each part of a scene."""
        sensor, model, squares, (leading, axes) = self.sensor, self.model, self.squares, self._pairs
        n_others = sensor.n_bands - len(leading)
        mean = max(float(np.trace(model.covariance) - leading.sum()), 0) / max(1, n_others)
        # Unequal, so that the cost does not leap as the step passes them.
        variances = np.append(leading, mean * np.linspace(1.3, 0.7, n_others))[None]
        size = 0 if squares is None else min(squares.shape[1] // _N_PARTS, _PART_SQUARES)
        if squares is not None and size >= _FEWEST_SQUARES:
            chosen = np.arange(_N_PARTS * size) * squares.shape[1] // (_N_PARTS * size)
            peak = float(np.abs(model.mean).max() + np.sqrt(leading[0]))
            precision = precision_for(peak, np.sqrt(np.median(leading)))
            bands = split_squares(squares[:, chosen], sensor, model.mean, axes, precision)
            variances = np.tile(variances, (4 * _N_PARTS, 1))
            variances[:, : len(axes)] = bands.reshape(len(variances), size, -1).var(axis=1, ddof=1)
        # Random directions catch their share of each axis.
        return variances[:, : sensor.n_measurements] * (sensor.n_measurements / sensor.n_bands)


def sample_good_bands(
    patches: Callable[..., list[Patches]],
    validity: Validity,
    n_bands: int,
    find_junk: bool = True,
    map: Map = map,
) -> tuple[PixelSample, Validity]:
    """A sample without flagged bands or junk, and the validity that flags that junk too.

    `patches` is a `Sampler` that also takes `bad_bands`.
    """
    sample = PixelSample.of(partial(patches, bad_bands=validity.bad_bands), n_bands, map)
    if find_junk and (junk := junk_bands(sample.spectra, sample.columns)).size:
        validity = replace(validity, junk_bands=tuple(junk.tolist()))
        return sample_good_bands(patches, validity, n_bands, False, map)
    return sample, validity


def error_gain(sensor: Sensor) -> float:
    """About how much squared errors in the planes grow on their way to the spectrum."""
    return sensor.n_bands / sensor.n_measurements * float(np.mean(sensor.importance))
