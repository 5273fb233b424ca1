"""Code strips as they come: learn a setup from the latest lines, and renew it when that pays."""

import math
from abc import ABC, abstractmethod
from collections import deque
from functools import partial
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.cube.validity import Validity
from cppca.encoding.exact.design import design_predictor
from cppca.encoding.exact.tile import ExactEncoder
from cppca.encoding.lines.steering import Steering
from cppca.encoding.lines.tiling import CodedTile, Tiler, size_of
from cppca.encoding.lossy.plan import ScenePlan, error_gain
from cppca.encoding.lossy.rate import StepRange, Trial
from cppca.encoding.lossy.tile import LossyEncoder
from cppca.encoding.sample import Patches, PixelSample, cut_patches
from cppca.encoding.spool import TileEncoder
from cppca.encoding.targets import LossyTarget
from cppca.errors import TargetError
from cppca.screening.aside import screen
from cppca.sensing.layout import STRIP_ROWS, Layout
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import Strip, measure_strip
from cppca.stream.container.writer import setup_size
from cppca.stream.v2.setup import ExactSetup

# A setup is designed to pay for itself over this many times the lines that it is learned from.
_HORIZON = 6
# Another is tried when a strip's cost moves by this much, as a log, and at ever longer intervals.
_CHANGE, _LONGEST_INTERVAL = 0.1, 512
# The squared error that one bit is worth, in squared steps: the slope of the coder's own curve.
_BIT_PRICE = 0.115
#: Steps stay under this, so that their squares are finite.
MAX_STEP = 1e30


class StripBudget(NamedTuple):
    """In bytes: what a strip should take, and the most that it and any new setup may."""

    aim: float = math.inf
    most: float = math.inf
    #: What a new setup may take.
    spare: float = math.inf


class LineCoder(ABC):
    """Decides when to renew the setup. A subclass designs it, and says what a strip costs."""

    encoder: TileEncoder | None = None
    step = 0.0

    def __init__(self, layout: Layout, validity: Validity, packet_bytes: int | None) -> None:
        self._layout, self._validity, self._packet_bytes = layout, validity, packet_bytes
        self._tiler = Tiler(packet_bytes)
        #: The latest lines, as (first row, block) pairs.
        self._recent: deque[tuple[int, Array]] = deque()
        self._price = self._tried_at = 0.0

    def code(self, first_row: int, block: Array, budget: StripBudget) -> list[CodedTile]:
        """The tiles of the next strip. `encoder` may be a new one afterwards."""
        self._recent.append((first_row, block))
        while first_row + len(block) - self._recent[0][0] - len(self._recent[0][1]) >= STRIP_ROWS:
            self._recent.popleft()
        earlier, tiles = self.encoder, []
        if earlier:
            tiles = self._cut(earlier, self.step)
        if not earlier or self._is_due(tiles):
            tiles = self._renew(tiles, budget.spare)
        assert self.encoder
        setups = 0 if self.encoder is earlier else self._size(self.encoder)
        tiles = self._fit(tiles, budget._replace(most=budget.most - setups))
        self._price = self._price_of(tiles) / len(block)
        return tiles

    def _is_due(self, tiles: list[CodedTile]) -> bool:
        """Whether to try a new setup. The cost of a short strip varies more by chance."""
        first_row, block = self._recent[-1]
        change = abs(math.log(self._price_of(tiles) / len(block) / self._price))
        waited = first_row - self._tried_at >= min(max(self._tried_at, 1), _LONGEST_INTERVAL)
        return waited or change > _CHANGE * math.sqrt(max(1, STRIP_ROWS / len(block)))

    def _renew(self, tiles: list[CodedTile], spare: float) -> list[CodedTile]:
        """Design a setup of at most `spare` bytes, and take it if it soon pays for itself."""
        self._tried_at, block = self._recent[-1]
        n_lines = sum(len(lines) for _, lines in self._recent)
        candidate = self._design(_HORIZON * n_lines * self._layout.n_columns, spare)
        if self.encoder and self._size(candidate) > spare:
            return tiles
        better = self._cut(candidate, self.step)
        saving = (self._price_of(tiles) - self._price_of(better)) * n_lines / len(block)
        if tiles and saving < len(candidate.setup.payload):
            return tiles
        self.encoder = candidate
        return better

    def _patches(self, n_pixels: int, width: int, bad_bands: Array | None = None) -> list[Patches]:
        """A `Sampler` of the latest lines."""
        first_row, lines = self._recent[0][0], np.concatenate([block for _, block in self._recent])
        invalid = self._validity.invalid_mask(first_row, lines)
        return [cut_patches(first_row, lines, invalid, n_pixels, width, bad_bands)]

    def _cut(self, encoder: TileEncoder, step: float) -> list[CodedTile]:
        return self._tiler.cut(encoder.code, *self._recent[-1], step)

    def _size(self, encoder: TileEncoder) -> int:
        """Of the two copies of its setup."""
        return 2 * setup_size(encoder.setup.payload, self._packet_bytes)

    def _price_of(self, tiles: list[CodedTile]) -> float:
        """Their bytes, and what their error is worth in bytes."""
        return size_of(tiles)

    def _fit(self, tiles: list[CodedTile], budget: StripBudget) -> list[CodedTile]:
        return tiles

    @abstractmethod
    def _design(self, n_pixels: int, spare: float) -> TileEncoder: ...


class ExactLines(LineCoder):
    """Without `bounds`, those are the noise of the first strip."""

    def __init__(
        self, layout: Layout, validity: Validity, packet_bytes: int | None, bounds: Array | None
    ) -> None:
        super().__init__(layout, validity, packet_bytes)
        self.bounds = bounds

    def _design(self, n_pixels: int, spare: float) -> TileEncoder:
        n_bands, strip_pixels = self._layout.n_bands, self._recent[-1][1][..., 0].size
        # Before any packet is made, two bits a sample is the guess.
        guess = 4 * (self._packet_bytes or math.inf) / n_bands
        tile_pixels = int(min(strip_pixels, self._tiler.n_pixels if self.encoder else guess))
        predictor = design_predictor(self._patches, n_bands, self.bounds, n_pixels, tile_pixels)
        self.bounds = predictor.bounds
        return ExactEncoder(ExactSetup(self._layout, "", predictor), self._validity)


class LossyLines(LineCoder):
    """With a fixed `step`, or else with the one that spends the target's bytes."""

    def __init__(
        self,
        layout: Layout,
        validity: Validity,
        packet_bytes: int | None,
        sensor: Sensor | Steering,
        target: LossyTarget,
        step: float | None,
    ) -> None:
        super().__init__(layout, validity, packet_bytes)
        self._steering = sensor if isinstance(sensor, Steering) else None
        self.sensor = sensor.sensor if isinstance(sensor, Steering) else sensor
        self.step, self._fixed = step or 0.0, step is not None
        self._target = target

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
        sensor, validity, typical = self.sensor, self._validity, self.encoder.typical
        invalid = validity.invalid_mask(first_row, block)
        spectra, aside = screen(block, invalid, validity.bad_bands, typical)
        pattern, projection = sensor.assignment(first_row, *block.shape[:2]), sensor.projection
        return measure_strip(first_row, spectra, aside, pattern, projection, sensor.matrices)

    def _design(self, n_pixels: int, spare: float) -> TileEncoder:
        sampler = partial(self._patches, bad_bands=self._validity.bad_bands)
        sample = PixelSample.of(sampler, self._layout.n_bands)
        plan = ScenePlan.of_sample(sample, self._layout, self.sensor, self._validity)
        planned = plan.steps.clip(self.step)
        if not self._fixed:
            self._control = plan.rate_control(self._target)
            # A strip may lie far beyond those that the setup was learned from.
            self._control.steps = StepRange(plan.steps.finest, max(plan.steps.coarsest, MAX_STEP))
            planned = self._control.step
            self.step = self.step if self.encoder else planned
        while True:
            encoder = plan.encoder(planned, n_pixels, self._target.flagged_step)
            if self._size(encoder) <= spare or planned >= plan.steps.coarsest:
                return encoder
            planned *= 1.5  # A coarser step calls for a smaller basis.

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
            raise TargetError(
                f"The masks and headers of these lines alone take {size:,} bytes, which is over "
                f"the budget; it needs {8 * size / self._recent[-1][1].size:.3g} bits per sample "
                "here."
            )
        return coded[self.step]
