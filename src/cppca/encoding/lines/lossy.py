"""Lossy strips as they come, of samples or of a sensor's own values: their basis and their step."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.checks import positive_number, real_array
from cppca.cube.validity import is_invalid
from cppca.decoding.camera_files import likeliest
from cppca.decoding.models import ModelLike, as_sensed
from cppca.encoding.detector import TablePlan, corrected, lossy_errors
from cppca.encoding.lines.setups import LineCoder, PassTables, StripBudget
from cppca.encoding.lines.steering import Steering
from cppca.encoding.lines.tiling import CodedTile, Downlink, size_of
from cppca.encoding.lossy.basis import choose_basis
from cppca.encoding.lossy.plan import ScenePlan, error_gain, sample_good_bands
from cppca.encoding.lossy.rate import StepRange, Trial
from cppca.encoding.lossy.tile import LossyEncoder
from cppca.encoding.scoring import TileCost
from cppca.encoding.spool import TileEncoder
from cppca.encoding.targets import LossyTarget, choose_target
from cppca.errors import InputError, TargetError
from cppca.recovery.gaussian import Gaussian
from cppca.recovery.readings import fill_missing
from cppca.recovery.statistics import Statistics
from cppca.recovery.wiener.fit import fit_gaussian
from cppca.screening.detector import DetectorTables
from cppca.sensing.layout import STRIP_ROWS
from cppca.sensing.measurements import Measurements, camera_strip
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import UNSENSED, Strip, measure_strip
from cppca.stream.container.writer import setup_size
from cppca.stream.v2.setup import LossySetup

# Steps stay under this, so that their squares are finite.
_MAX_STEP = 1e30
# The squared error that one bit is worth, in squared steps: the slope of the coder's own curve.
_BIT_PRICE = 0.115
# Rounds of the fit, afresh and from an earlier one. A basis gains under 0.5% from more.
_COLD_ROUNDS, _WARM_ROUNDS = 2, 1
# A fit's time grows with the partitions, so it takes only enough for this many, and so many pixels.
_FIT_PARTITIONS, _FIT_PIXELS = 32, 4096
# The weight of a scene's earlier lines in its covariance. Without them, the setup would swing to
# and fro between kinds of ground that take turns.
_MEMORY = 0.3
# While tables wait for room in a budget, strips aim at this share of their bytes.
_SAVING_UP = 0.5
# A setup from the ground's model is never renewed, so it is designed for this many lines.
_MODEL_LINES = 64


class LossyAim(NamedTuple):
    """A user's options."""

    bits_per_sample: float | None
    step: float | None
    model: ModelLike | None


class LossyLines(LineCoder):
    """With a fixed `step`, or else with the one that spends the target's bytes.

    With a `model`, nothing is fitted.
    """

    def __init__(
        self, link: Downlink, given: DetectorTables | None, sensor: Sensor | Steering, aim: LossyAim
    ) -> None:
        if (aim.step is None) == (aim.bits_per_sample is None):
            raise InputError("A lossy stream needs either a step or bits_per_sample; give one.")
        self._steering = sensor if isinstance(sensor, Steering) else None
        self.sensor = sensor = sensor.sensor if isinstance(sensor, Steering) else sensor
        super().__init__(link, PassTables(link, given, sensor.invertible and aim.model is None))
        self._fixed, n_bands = aim.step is not None, sensor.n_bands
        target = choose_target(n_bands, True, bits_per_sample=aim.bits_per_sample)
        assert isinstance(target, LossyTarget)
        self._target = target
        self.step = positive_number("step", aim.step, _MAX_STEP) if self._fixed else 0.0
        self.line_bytes = target.bits_per_sample * link.layout.n_columns * n_bands / 8
        bad_bands = link.validity.bad_bands
        self._given = None if aim.model is None else as_sensed(aim.model, sensor, bad_bands)
        self._learned: Gaussian | None = None
        # Two bare setups, a rough mean spectrum in each, and the first strip's headers.
        basis = choose_basis(sensor, np.zeros(n_bands), np.eye(n_bands), _MAX_STEP, 1)
        bare = setup_size(LossySetup(link.layout, "", sensor, basis).payload, link.packet_bytes)
        self.allowance = 2 * bare + 32 * n_bands + 1024 + self.tables.allowance

    def code(self, first_row: int, block: Array, budget: StripBudget) -> list[CodedTile]:
        steering = self._steering
        if steering and steering.sensor is not self.sensor:
            assert self.encoder
            # New axes take about two bytes an entry; under a budget they wait until that is spare.
            if self._size(self.encoder) + 4 * steering.sensor.learned.size < budget.spare:
                # Earlier lines were measured along other directions, and are not looked at again.
                self.sensor, self.encoder = steering.sensor, None
                self._recent.clear()
        tiles = super().code(first_row, block, budget)
        if steering and steering.sensor is self.sensor:
            steering.observe(self._measure(first_row, block))
        return tiles

    def _measure(self, first_row: int, block: Array) -> Strip:
        assert isinstance(self.encoder, LossyEncoder)
        sensor, invalid = self.sensor, self._validity.invalid_mask(first_row, block)
        spectra, aside = self.encoder.screen(block, invalid, range(block.shape[1]))
        pattern, projection = sensor.assignment(first_row, *block.shape[:2]), sensor.projection
        return measure_strip(first_row, spectra, aside, pattern, projection, sensor.matrices)

    def _plan(self) -> ScenePlan:
        """From the latest lines."""
        layout, sensor, tables = self._layout, self.sensor, self.tables.whole
        # Junk takes a budget or spoils a recovery. With a step and every band, it does neither.
        find_junk = not (self._given or (self._fixed and sensor.invertible))
        n_bands = layout.n_bands
        counts, validity = sample_good_bands(self._patches, self._validity, n_bands, find_junk)
        sample = corrected(counts, tables) if tables else counts
        if self._given:
            plan = ScenePlan.of_model(self._given, layout, sensor, sample.peak)
        elif sensor.invertible:
            plan = ScenePlan.of_sample(sample, layout, sensor, validity)
        else:
            varying = (sample.spectra != sample.spectra[:1]).any(axis=0)
            model = self._fitted(replace(Statistics.of(sample.measure(sensor)), varying=varying))
            plan = ScenePlan.of_model(model, layout, sensor, sample.peak)
        return replace(plan, validity=validity, ceiling=counts.ceiling, tables=self.tables.stored)

    def _errors(self, plan: TablePlan) -> Array:
        return lossy_errors(self.step or self._plan().rate_control(self._target).step, self.sensor)

    def _fitted(self, statistics: Statistics) -> Gaussian:
        spare = min(statistics.n_pixels // _FIT_PIXELS, len(statistics.counts) // _FIT_PARTITIONS)
        statistics = statistics.select(np.s_[:: max(1, spare)])
        rounds = _WARM_ROUNDS if self._learned else _COLD_ROUNDS
        return fit_gaussian(statistics, start=self._learned, most_rounds=rounds)

    def _design(self, n_pixels: int, spare: float) -> TileEncoder:
        # What was learned in a scene's first lines may be partly of the scene before.
        if self._promise.age < 2 * STRIP_ROWS or not self.encoder:
            self._learned = None
        plan = self._plan()
        if self._given:
            n_pixels = _MODEL_LINES * self._layout.n_columns
        elif self._learned:  # Exponential forgetting, about the latest mean.
            latest, gap = plan.model, self._learned.mean - plan.model.mean
            change = self._learned.covariance + np.outer(gap, gap) - latest.covariance
            plan = replace(plan, model=Gaussian(latest.mean, latest.covariance + _MEMORY * change))
        self._learned, planned = plan.model, plan.steps.clip(self.step)
        if not self._fixed:
            self._control = plan.rate_control(self._target)
            # A strip may lie far beyond those that the setup was learned from.
            self._control.steps = StepRange(plan.steps.finest, max(plan.steps.coarsest, _MAX_STEP))
            planned = self._control.step
            self.step = self.step if self.encoder else planned
        # Tables are stored to suit the scene, which must then still be watched.
        self._settled = bool(self._given and not self.tables.parcel)
        while True:
            encoder = plan.encoder(planned, n_pixels, self._target.flagged_step)
            if self._size(encoder) <= spare or planned >= plan.steps.coarsest:
                return encoder
            planned *= 1.5  # A coarser step calls for a smaller basis.
            self._settled = False

    def _price_of(self, tiles: list[CodedTile]) -> float:
        errors = sum(tile.cost.error for tile in tiles) / error_gain(self.sensor)
        return size_of(tiles) + errors / (8 * _BIT_PRICE * self.step**2)

    def _fit(self, tiles: list[CodedTile], budget: StripBudget) -> list[CodedTile]:
        """Move the step until the strip takes about its share, and never more than there is."""
        if self._fixed:
            return tiles
        encoder, coded = self.encoder, {self.step: tiles}
        assert encoder
        aim = min(budget.aim * (_SAVING_UP if self.tables.waiting else 1), budget.most)

        def attempt(step: float) -> Trial:
            coded[step] = coded.get(step) or self._cut(encoder, step)
            return Trial(size_of(coded[step]), 0.95 * aim, min(1.04 * aim, budget.most))

        self._control.step = self.step
        self._control.find_step(attempt)
        self.step = self._control.step
        if (size := size_of(coded[self.step])) > budget.most:
            n_samples = self._recent[-1][1][..., 0].size * self._layout.n_bands
            raise TargetError(
                f"The masks and headers of these lines alone take {size:,} bytes, which is over "
                f"the budget; it needs {8 * size / n_samples:.3g} bits per sample here."
            )
        return coded[self.step]


class MeasuredLines(LossyLines):
    """Of values that one of the `sensors` measured. Integers are the last one's, times `scale`."""

    def __init__(self, link: Downlink, sensors: list[Sensor], scale: float, aim: LossyAim) -> None:
        super().__init__(link, None, sensors[-1], aim)
        self.tables = PassTables(link, None, learns=False)
        self._sensors, self._scale = sensors, scale
        self.dtype = np.dtype(np.float64)
        self._line_shape = self._layout.n_columns, self.sensor.n_measurements

    def checked(self, lines: Any) -> Array:
        values = real_array("lines", lines)
        lost = np.ma.getmask(lines) | is_invalid(values, self._validity.nodata)
        if values.dtype.kind in "iu":
            if np.iinfo(values.dtype).max < self._scale:
                raise InputError(
                    f"Integers are taken for sums of the fixed-point matrices, whose scale of "
                    f"{self._scale:g} is too large for {values.dtype}; give wider sums, or floats."
                )
            self._sensors, values = self._sensors[-1:], values / self._scale
        return super().checked(np.where(lost, np.nan, values))

    def code(self, first_row: int, block: Array, budget: StripBudget) -> list[CodedTile]:
        if not self.encoder and len(self._sensors) > 1:
            taken = (
                Measurements.from_sensor(block, sensor, noise_variance=sensor.noise_variance)
                for sensor in self._sensors
            )
            self.sensor = likeliest(list(taken)).sensor
        missing = np.isnan(block)
        if missing[kept := ~missing.all(axis=2)].any():  # A pixel is lost only with all its values.
            pattern, block = self.sensor.assignment(first_row, *kept.shape), block.copy()
            model = self._given or self._learned
            block[kept] = fill_missing(block[kept], pattern[kept], self.sensor, model)
        return super().code(first_row, block, budget)

    def _plan(self) -> ScenePlan:
        first_row, lines = self._latest()
        strip = self._strip(first_row, 0, lines)
        model = self._given or self._fitted(Statistics.of(strip))
        return ScenePlan.of_model(model, self._layout, self.sensor, np.abs(strip.values).max())

    def _cut(self, encoder: TileEncoder, step: float) -> list[CodedTile]:
        def code(rows: range, columns: range, values: Array, step: float) -> tuple[bytes, TileCost]:
            return encoder.code(rows, columns, self._strip(rows.start, columns.start, values), step)

        return self._tiler.cut(code, *self._recent[-1], step)

    def _strip(self, first_row: int, first_column: int, values: Array) -> Strip:
        stop = first_column + values.shape[1]
        pattern = self.sensor.assignment(first_row, len(values), stop)[:, first_column:]
        assignment = np.where(np.isnan(values).any(axis=2), UNSENSED, pattern)
        return camera_strip(first_row, values, assignment, self.sensor, self._layout.dtype)
