"""What a lossy encoder learns of its input before it codes a strip."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cppca.arrays import Array
from cppca.cube.validity import Validity
from cppca.decoding.analysis import estimate_scene
from cppca.encoding.acquisition import Acquisition
from cppca.encoding.lossy.basis import choose_basis, plane_variances
from cppca.encoding.lossy.rate_model import RateModel
from cppca.encoding.lossy.rotation import find_squares
from cppca.encoding.lossy.search import StepRange, Trial, find_step
from cppca.encoding.lossy.shortlist import Shortlist
from cppca.encoding.lossy.tile import StripEncoder
from cppca.encoding.sample import PixelSample
from cppca.encoding.targets import Target, Totals
from cppca.parallel import Workers
from cppca.recovery.estimate.cross_validation import amplification
from cppca.recovery.gaussian import Gaussian
from cppca.recovery.statistics import Statistics
from cppca.recovery.wiener.fit import fit_gaussian
from cppca.sensing.layout import Layout
from cppca.sensing.measurements import Measurements
from cppca.sensing.moments import eigenpairs
from cppca.sensing.sensor import Sensor
from cppca.stream.v2.lossy.basis import MAX_BASIS_AXES
from cppca.stream.v2.setup import LossySetup

# What a sensor misses is first judged on this many samples, and later by decoding the stream.
_TRIAL_SAMPLES = 1 << 21
# Up to this many pixels, every plane is computed.
_MANY_PIXELS = 1 << 16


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
    #: What to set aside, and the largest value seen; None if the input is measurements already.
    validity: Validity | None = None
    ceiling: float = math.inf
    #: Spectra of 2 × 2 neighbouring pixels, which show how smooth each component is.
    squares: Array | None = None
    #: Planes that gain fewer bits a pixel than this are not computed.
    least_gain: float = 0.0

    @classmethod
    def of_sample(
        cls,
        sample: PixelSample,
        layout: Layout,
        sensor: Sensor,
        validity: Validity,
        least_gain: float = 0.0,
    ) -> "ScenePlan":
        if sensor.invertible:
            moments, unmeasured, weighted = (
                sample.moments,
                0.0,
                sample.moments.scaled(sensor.weights),
            )
            model, signal = (
                Gaussian(weighted.mean, weighted.covariance),
                np.trace(moments.covariance),
            )
            squares = sample.spectra[find_squares(sample.rows, sample.columns)]
        else:
            moments, squares = sample.moments_of(diagonal=True), None
            signal, varying = moments.covariance.sum(), moments.scatter > 0
            statistics = replace(Statistics.of(sample.measure(sensor)), varying=varying)
            model, trial = fit_gaussian(statistics, map=sample.map), sample.thinned(_TRIAL_SAMPLES)
            misses = sensor.unweighted(model.filter(sensor.projection).apply(trial.measure(sensor)))
            misses -= trial.spectra
            unmeasured = float(np.einsum("ij,ij->j", misses, misses) @ varying) / max(
                1, len(misses)
            )
        ceiling = float(sample.spectra.max()) if moments.count else -math.inf
        seen = sample.peak, validity, ceiling, squares
        least_gain *= sensor.invertible and layout.n_pixels > _MANY_PIXELS
        return cls(layout, sensor, model, float(signal), unmeasured, *seen, least_gain)

    @classmethod
    def of_measurements(cls, measurements: Measurements, workers: Workers) -> "ScenePlan":
        total, error = estimate_scene(measurements, workers)
        peak = float((np.abs(total.mean) + 4 * np.sqrt(np.diagonal(total.covariance))).max())
        model, count = Gaussian(total.mean, total.covariance), total.count
        layout, sensor = measurements.layout, measurements.sensor
        signal = float(np.sum(np.diagonal(total.covariance) * sensor.importance))
        return cls(layout, sensor, model, signal, error / count, peak)

    @cached_property
    def _pairs(self) -> tuple[Array, Array]:
        return eigenpairs(self.model.covariance, MAX_BASIS_AXES)

    @cached_property
    def forecast(self) -> RateModel:
        return RateModel.of(self.model, self._pairs, self.sensor, self.squares, self.least_gain)

    @property
    def spacing(self) -> float:
        """The typical gap between neighbouring values of the cube's type."""
        dtype = self.layout.dtype
        return 1.0 if dtype.kind != "f" else float(np.finfo(dtype).eps) * (self.peak or 1.0) / 4

    @cached_property
    def steps(self) -> StepRange:
        """From as fine as the cube's type, to so coarse that nothing is coded."""
        weights = self.sensor.weights
        finest = self.spacing / 8
        finest *= 1.0 if weights is None else float(weights.min())
        return StepRange(max(finest, self.peak * 2.0**-44), 1e6 * max(self.peak, finest))

    def expected(self, forecast: RateModel, n_pixels: int) -> Callable[[float], Totals]:
        """What the forecast expects of this many pixels, at any step."""
        n_bands = self.sensor.n_bands
        # Errors in the planes grow by about this much on their way to the spectrum.
        gain = n_bands / self.sensor.n_measurements * float(np.mean(self.sensor.importance))

        def totals(step: float) -> Totals:
            size, error = forecast.bits(step) / 8, forecast.error(step) * gain
            each = n_bands, size, 0, self.signal, error, self.unmeasured
            return Totals(*(n_pixels * value for value in each))

        return totals

    def first_step(self, target: Target, n_pixels: int) -> tuple[float, float]:
        """The step at which the forecast meets the target, and the cost's slope there."""
        expected, start = (
            self.expected(self.forecast, n_pixels),
            np.sqrt(self.forecast.variances.mean()) / 10,
        )

        def attempt(step: float) -> Trial:
            return target.trial(expected(step), 0)

        step = find_step(attempt, start, target.slope(expected, self.steps.clip(start)), self.steps)
        return step, target.slope(self.expected(self.forecast.settled(step), n_pixels), step)

    def strip_encoder(
        self, step: float, n_pixels: int, flagged_step: float, companions: str = ""
    ) -> StripEncoder:
        """With the basis that pays for itself over this many pixels at about this step."""
        sensor, model, acquisition = self.sensor, self.model, None
        shortlist, most_axes = None, self.forecast.count_axes(step)
        moments = model.mean, model.covariance
        basis = choose_basis(sensor, *moments, step, n_pixels, self.squares, most_axes, self._pairs)
        if (count := self.forecast.count(step)) < sensor.n_measurements:
            shortlist = Shortlist(plane_variances(basis, model.covariance), count)
        setup = LossySetup(self.layout, companions, sensor, basis)
        gains = amplification(model, setup.projection, sensor.importance).mean(axis=0)
        if self.validity:
            typical = sensor.unweighted(model.mean)
            acquisition = Acquisition(sensor, setup.projection, self.validity, typical)
        return StripEncoder(
            setup, acquisition, self.peak, self.ceiling, gains, flagged_step, shortlist
        )
