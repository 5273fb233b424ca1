"""Make plans for a cube, or for measurements that were taken already."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.adapters import DaskCube
from cppca.cube.lazy import Cube
from cppca.encoding.acquisition import Acquisition
from cppca.encoding.forecast import Forecast, design_setup, worthwhile_axes
from cppca.encoding.sample import SAMPLE_PIXELS, Sample, Screen, layout_of
from cppca.encoding.sensors import PriorLike, is_self, prior_covariance, sensor_for
from cppca.encoding.strip_encoder import Coder, Plan, finest_step, spacing
from cppca.encoding.targets import Goal, SubrateGoal
from cppca.parallel import Workers
from cppca.recovery import wiener
from cppca.recovery.estimate import amplification, estimate_error
from cppca.recovery.gaussian import Gaussian
from cppca.recovery.segments import share_left_by_parts
from cppca.recovery.statistics import Statistics
from cppca.sensing.layout import Layout
from cppca.sensing.measurements import Measurements
from cppca.sensing.moments import eigenpairs
from cppca.sensing.prior import learned_axes
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import Strip

# The share of error that the encoder accepts in return for measuring fewer directions: 0.1 dB.
_SLACK = 0.025
# Above this, fitting a model to the measurements costs more than measuring every direction.
_WORTHWHILE_SUBRATE = 0.6
_LARGEST_UNIT_BYTES = _BLOCKS_BYTES = 1 << 26


class Planner(ABC):
    """Knows an input well enough to plan its stream for any step."""

    layout: Layout
    #: Of the cube's principal components.
    forecast: Forecast
    #: The variance of a pixel, summed over bands, and the largest magnitude seen.
    variance: float
    peak: float
    weights: Array | None

    def __init__(self, layout: Layout, goal: Goal, workers: Workers) -> None:
        self.layout, self._goal, self._workers = layout, goal, workers
        self.spans = layout.strips()
        self.small = layout.n_rows * layout.n_columns <= 2 * SAMPLE_PIXELS

    @abstractmethod
    def plan(self, step: float, *, complete: bool = False) -> Plan:
        """A plan for about this step; if `complete`, with every direction that can be measured."""

    @abstractmethod
    def fetch(self, strips: range) -> Any:
        """What a worker needs in order to code these strips."""

    def units(self) -> list[range]:
        """Runs of strips that are best read together."""
        return [range(index, index + 1) for index in range(len(self.spans))]

    @property
    def finest_step(self) -> float:
        exact = not isinstance(self._goal, SubrateGoal)
        return finest_step(self.layout.dtype, self.peak, self.weights, exact=exact)

    def _assemble(
        self,
        coder: Coder,
        statistics: Statistics,
        model: Gaussian,
        signal: float,
        unmeasured: float,
    ) -> Plan:
        projection = coder.setup.projection
        gains = statistics.counts @ amplification(model, projection, coder.setup.sensor.importance)
        coder = replace(coder, gains=gains / max(1, statistics.n_pixels))
        if not statistics.n_pixels:
            coder = replace(coder, gains=np.ones(len(gains)))
        turned = statistics.expressed_in(projection)
        energies = np.diagonal(turned.scatter.sum(axis=0)) + turned.counts @ turned.means**2
        energies = np.maximum(energies, 0)
        sample = coder.outcome(0, 0, statistics.n_pixels, energies, energies)
        variances = energies / max(1, statistics.n_pixels)
        return Plan(
            coder if self.small else replace(coder, variances=variances),
            Forecast(variances),
            sample,
            signal,
            unmeasured,
            n_varying=int(np.count_nonzero(statistics.varying)),
            spacing=spacing(self.layout.dtype, self.peak),
            n_strips=len(self.spans),
            small=self.small,
        )

    def _n_pixels(self) -> int:
        return self.layout.n_rows * self.layout.n_columns


def _n_blocks(sensor: Sensor) -> int:
    """How many runs of rows to keep statistics of, to see whether the scene changes."""
    return max(1, min(8, _BLOCKS_BYTES // (8 * sensor.n_partitions * sensor.n_measurements**2)))


class CubePlanner(Planner):
    """Full spectra choose K and predict the quality; the basis comes from measurements alone."""

    def __init__(
        self,
        cube: Cube,
        goal: Goal,
        workers: Workers,
        *,
        subrate: float | None,
        seed: int = 0,
        n_partitions: int | None = None,
        prior: PriorLike = None,
        weights: Any = None,
    ) -> None:
        super().__init__(layout_of(cube), goal, workers)
        self._cube, self._subrate, self._own = cube, subrate, is_self(prior)
        self._sample = sample = Sample.of_cube(cube, SAMPLE_PIXELS, workers.map)
        self.weights, self.peak = sample.weights(weights), sample.peak
        self._options = {"seed": seed, "n_partitions": n_partitions, "weights": self.weights}
        covariance = sample.moments.scaled(self.weights).covariance
        self.forecast = Forecast(np.maximum(np.linalg.eigvalsh(covariance)[::-1], 0))
        self.variance = float(np.trace(covariance))
        wavelengths = cube.metadata.nanometres()
        self._prior = (
            covariance
            if self._own
            else prior_covariance(prior, len(covariance), wavelengths, self.weights)
        )
        self._fitted: tuple[Sensor, Statistics, Gaussian, float] | None = None

    def plan(self, step: float, *, complete: bool = False) -> Plan:
        sensor = self._sensor(step, complete)
        if self._fitted is None or not self._fitted[0].measures_like(sensor):
            self._fitted = sensor, *self._fit(sensor)
        sensor, statistics, model, unmeasured = self._fitted
        chosen = self._subrate is None and sensor.n_measurements < sensor.n_bands
        if chosen and unmeasured > 0.8 * self.forecast.error(step) * statistics.n_pixels:
            return self.plan(step, complete=True)  # The trial did worse than the forecast.
        setup = design_setup(self.layout, sensor, model, step, self._n_pixels())
        moments, rules = self._sample.moments, Screen.of(self._cube.metadata)
        acquisition = Acquisition(sensor, setup.projection, rules, moments.mean)
        coder = Coder(setup, acquisition, self.peak, np.zeros(0), self._goal.flagged_step())
        return self._assemble(
            coder, statistics, model, float(np.trace(moments.scatter)), unmeasured
        )

    def fetch(self, strips: range) -> Any:
        cube, start, stop = self._cube, self.spans[strips[0]].start, self.spans[strips[-1]].stop
        if not self._workers.remote:
            return cube
        if isinstance(cube, DaskCube):
            return cube.array[start:stop]
        return cube if cube.files else cube.read_rows(start, stop)

    def units(self) -> list[range]:
        height = min(self._cube.row_chunk, self._cube.rows_in(_LARGEST_UNIT_BYTES))
        count, together = len(self.spans), max(1, height // len(self.spans[0]))
        return [range(start, min(start + together, count)) for start in range(0, count, together)]

    def _sensor(self, step: float, complete: bool) -> Sensor:
        n_bands, prior = self.layout.n_bands, self._prior
        if self._subrate is not None:
            return sensor_for(n_bands, self._subrate, prior, self_prior=self._own, **self._options)
        n_measurements = self.forecast.fewest_measurements(step, _SLACK)
        if complete or self._own or n_measurements > _WORTHWHILE_SUBRATE * n_bands:
            n_measurements = n_bands
        options: dict[str, Any] = dict(self._options)
        if prior is not None:
            axes = worthwhile_axes(prior, n_bands, n_bands, step, self._n_pixels())
            most = (
                n_bands if self._own else len(learned_axes(prior, n_measurements, self_prior=False))
            )
            options["learned"] = axes[: min(most, n_measurements - 1)]
        if options["n_partitions"] is None and n_measurements < n_bands:
            # With measurements to spare, few partitions are enough, and they fit faster.
            options["n_partitions"] = min(64, round(6 * n_bands / n_measurements))
        return Sensor.seeded(n_bands, n_measurements, **options)

    def _fit(self, sensor: Sensor) -> tuple[Statistics, Gaussian, float]:
        """Trial-decode the sample: its statistics, their model, and the error that is left."""
        sample = self._sample
        blocks = sample.statistics(sensor, _n_blocks(sensor))
        statistics = reduce(operator.add, blocks)
        model = wiener.fit(statistics, map=self._workers.map)
        if sensor.n_measurements == sensor.n_bands:
            return statistics, model, 0.0
        misses = sensor.unweighted(model.filter(sensor.projection).apply(sample.measure(sensor)))
        misses -= sample.spectra
        errors = np.vecdot(misses, misses * statistics.varying)
        if not sample.whole and len(errors):  # One spike must not stand for many.
            errors = np.minimum(errors, np.quantile(errors, 0.9995))
        share = share_left_by_parts(blocks, model, map=self._workers.map)
        return statistics, model, share * float(errors.sum())


class MeasurementsPlanner(Planner):
    """The sensor is given, and the quality is estimated from the measurements."""

    def __init__(self, measurements: Measurements, goal: Goal, workers: Workers) -> None:
        super().__init__(measurements.layout, goal, workers)
        self._measurements, self.weights = measurements, measurements.sensor.weights

        def gather(run: Array) -> Statistics:
            return reduce(operator.add, (Statistics.of(measurements.strip(i)) for i in run))

        count = min(len(self.spans), _n_blocks(measurements.sensor))
        blocks = list(workers.map(gather, np.array_split(np.arange(len(self.spans)), count)))
        self._statistics = statistics = reduce(operator.add, blocks)
        self._model = model = wiener.fit(statistics, map=workers.map)
        self._estimate = estimate_error(
            statistics, model, measurements.sensor.importance, map=workers.map
        )
        share = share_left_by_parts(blocks, model, map=workers.map)
        self._unmeasured = share * self._estimate.error
        self.forecast = Forecast(eigenpairs(model.covariance)[0])
        self.variance = float(np.trace(model.covariance))
        self.peak = float((np.abs(model.mean) + 4 * np.sqrt(np.diagonal(model.covariance))).max())

    def plan(self, step: float, *, complete: bool = False) -> Plan:
        sensor, estimate = self._measurements.sensor, self._estimate
        setup = design_setup(self.layout, sensor, self._model, step, self._n_pixels())
        coder = Coder(setup, None, self.peak, np.zeros(0), self._goal.flagged_step())
        return self._assemble(
            coder, self._statistics, self._model, estimate.signal, self._unmeasured
        )

    def fetch(self, strips: range) -> Sequence[Strip]:
        return [self._measurements.strip(index) for index in strips]
