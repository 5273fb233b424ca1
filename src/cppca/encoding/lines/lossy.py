"""Lossy strips as they come: their basis, and the step that meets a budget."""

from dataclasses import replace
from functools import partial

import numpy as np

from cppca.arrays import Array
from cppca.checks import positive_number
from cppca.cube.validity import Validity
from cppca.decoding.models import ModelLike, as_sensed
from cppca.encoding.lines.setups import LineCoder, StripBudget
from cppca.encoding.lines.steering import Steering
from cppca.encoding.lines.tiling import CodedTile, size_of
from cppca.encoding.lossy.basis import choose_basis
from cppca.encoding.lossy.plan import ScenePlan, error_gain
from cppca.encoding.lossy.rate import StepRange, Trial
from cppca.encoding.lossy.tile import LossyEncoder
from cppca.encoding.sample import PixelSample
from cppca.encoding.spool import TileEncoder
from cppca.encoding.targets import LossyTarget
from cppca.errors import TargetError
from cppca.recovery.gaussian import Gaussian
from cppca.recovery.statistics import Statistics
from cppca.recovery.wiener.fit import fit_gaussian
from cppca.sensing.layout import STRIP_ROWS, Layout
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import Strip, measure_strip
from cppca.stream.container.writer import setup_size
from cppca.stream.v2.setup import LossySetup

# Steps stay under this, so that their squares are finite.
_MAX_STEP = 1e30
# The squared error that one bit is worth, in squared steps: the slope of the coder's own curve.
_BIT_PRICE = 0.115
# Rounds of the fit, afresh and from an earlier one. A basis gains under 0.5% from more.
_COLD_ROUNDS, _WARM_ROUNDS = 2, 1
# The weight of a scene's earlier lines in its covariance. Without them, the setup would swing to
# and fro between kinds of ground that take turns.
_MEMORY = 0.3
# A setup from the ground's model is never renewed, so it is designed for this many lines.
_MODEL_LINES = 64


class LossyLines(LineCoder):
    """With a fixed `step`, or else with the one that spends the target's bytes.

    With a `model`, nothing is fitted.
    """

    def __init__(
        self,
        sensor: Sensor | Steering,
        layout: Layout,
        validity: Validity,
        packet_bytes: int | None,
        target: LossyTarget,
        step: float | None,
        model: ModelLike | None,
    ) -> None:
        super().__init__(layout, validity, packet_bytes)
        self._steering = sensor if isinstance(sensor, Steering) else None
        self.sensor = sensor.sensor if isinstance(sensor, Steering) else sensor
        self.step = 0.0 if step is None else positive_number("step", step, _MAX_STEP)
        self._fixed, self._target = step is not None, target
        self._given = None if model is None else as_sensed(model, self.sensor, validity.bad_bands)
        self._learned: Gaussian | None = None

    def allowance(self) -> int:
        """Two bare setups, a rough mean spectrum in each, and the first strip's headers."""
        n_bands = self._layout.n_bands
        basis = choose_basis(self.sensor, np.zeros(n_bands), np.eye(n_bands), _MAX_STEP, 1)
        bare = LossySetup(self._layout, "", self.sensor, basis).payload
        return 2 * setup_size(bare, self._packet_bytes) + 32 * n_bands + 1024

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
        layout, sensor, validity = self._layout, self.sensor, self._validity
        sampler = partial(self._patches, bad_bands=validity.bad_bands)
        sample = PixelSample.of(sampler, layout.n_bands)
        if sensor.invertible and not self._given:
            return ScenePlan.of_sample(sample, layout, sensor, validity)
        if not (model := self._given):
            varying = (sample.spectra != sample.spectra[:1]).any(axis=0)
            model = self._fitted(replace(Statistics.of(sample.measure(sensor)), varying=varying))
        plan = ScenePlan.of_model(model, layout, sensor, sample.peak)
        return replace(plan, validity=validity, ceiling=sample.ceiling)

    def _fitted(self, statistics: Statistics) -> Gaussian:
        rounds = _WARM_ROUNDS if self._learned else _COLD_ROUNDS
        return fit_gaussian(statistics, start=self._learned, most_rounds=rounds)

    def _design(self, n_pixels: int, spare: float) -> TileEncoder:
        # What was learned in a scene's first lines may be partly of the scene before.
        if self._promise.age < 2 * STRIP_ROWS:
            self._learned = None
        plan = self._plan()
        if self._given:
            n_pixels = _MODEL_LINES * self._layout.n_columns
        elif self._learned:
            plan = replace(plan, model=_blended(plan.model, self._learned))
        self._learned, planned = plan.model, plan.steps.clip(self.step)
        if not self._fixed:
            self._control = plan.rate_control(self._target)
            # A strip may lie far beyond those that the setup was learned from.
            self._control.steps = StepRange(plan.steps.finest, max(plan.steps.coarsest, _MAX_STEP))
            planned = self._control.step
            self.step = self.step if self.encoder else planned
        self._settled = self._given is not None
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
        aim = min(budget.aim, budget.most)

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


def _blended(latest: Gaussian, earlier: Gaussian) -> Gaussian:
    """Exponential forgetting, about the latest mean."""
    gap = earlier.mean - latest.mean
    change = earlier.covariance + np.outer(gap, gap) - latest.covariance
    return Gaussian(latest.mean, latest.covariance + _MEMORY * change)
