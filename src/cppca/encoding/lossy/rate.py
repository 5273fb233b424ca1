"""Code every strip of a cube so that their total meets a target, as few times as can be.

A small cube is coded whole until it fits. A large one is coded once, in interleaved waves, each
of which makes up for what the earlier ones missed.
"""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from cppca.encoding.lossy.plan import ScenePlan
from cppca.encoding.lossy.search import StepRange, Trial, find_step
from cppca.encoding.spool import CodedStrips
from cppca.encoding.stream_layout import StreamLayout
from cppca.encoding.targets import Target, Totals

# A cube of up to this many pixels is cheap to code again, and so is asked to come closer.
_SMALL_PIXELS = 1 << 15
# Where the waves after the pilot end, as shares of the cube.
_WAVES = (0.3, 0.55, 0.75, 0.88, 1.0)
# The steps of a cube's strips stay within this factor of each other, which costs under 0.1 dB.
_REACH = 1.4
# How far a pilot's cost may be from the target's, as a log, for the slope to bridge the rest.
_PILOT_MISS = 0.3


def _spread_order(count: int) -> list[int]:
    """The numbers under `count`, each halving a largest gap, so that any prefix is even."""
    places = np.array([0.125])
    while len(places) < 2 * count:
        places = np.append(places, places + 0.5 / len(places)) % 1
    return list(dict.fromkeys((places * count).astype(int).tolist()))


class RateControl:
    def __init__(
        self,
        spool: CodedStrips,
        assembly: StreamLayout,
        study: ScenePlan,
        target: Target,
        step: float,
        slope: float,
    ) -> None:
        """Code a pilot of a few strips, starting with this step."""
        self.spool, self._assembly, self._study, self._target = spool, assembly, study, target
        self._slope, self._steps = slope, study.steps
        #: The error that the step does not cause, once the stream has been decoded.
        self._floor: float | None = None
        self._units = [spool.units[index] for index in _spread_order(len(spool.units))]
        self._small = spool.layout.n_pixels <= _SMALL_PIXELS
        #: What should suit the whole cube.
        self.step = self._pilot(step)

    def totals(self) -> Totals:
        """Of the whole stream, as far as the strips that are coded tell."""
        spool, study, costs = self.spool, self._study, self.spool.costs.values()
        size, n_pixels, error = (
            len(spool.spans) * fmean(values)
            for values in zip(*((c.size, c.n_sensed, c.error) for c in costs), strict=True)
        )
        signal, floor = n_pixels * study.signal, n_pixels * study.unmeasured
        if spool.survey and study.validity:
            signal = spool.survey.signal(study.validity) * len(spool.spans) / len(costs)
        rounding = n_pixels * study.sensor.n_bands * study.spacing**2 / 12
        if study.validity and not study.sensor.invertible:
            floor = floor + rounding if self._floor is None else self._floor
        overhead = self._assembly.overhead(spool, size)
        return Totals(spool.layout.n_samples, size, overhead, signal, error, floor, rounding)

    def trial(self) -> Trial:
        return self._target.trial(self.totals(), 0 if self._small else 1)

    def confirm(self, error: float) -> bool:
        """Take in the error that decoding the stream gave, and say whether to leave it so."""
        self._floor = error - self.totals().error
        trial = self._target.trial(self.totals(), 1.5)
        # At either end of its range, the step can do no more.
        stuck = self.step in self._steps and (self.step == self._steps.finest) == (
            trial.miss * self._slope > 0
        )
        return trial.fits or stuck

    def check(self) -> None:
        """Refuse a target that could not be met."""
        if self.trial().over and (refusal := self._target.refusal(self.totals())):
            raise refusal

    def _pilot(self, step: float) -> float:
        count = len(self._units)
        units = self._units if self._small else self._units[: min(16, max(2, count // 16 * 2))]

        def attempt(step: float) -> Trial:
            self.spool.code(units, step)
            trial = self.trial()
            near = abs(trial.miss) < _PILOT_MISS
            return Trial(0, 0, 0) if near else trial

        return self._step_for_rest([], find_step(attempt, step, self._slope, self._steps))

    def finish(self) -> None:
        """Code the strips that are left, and any others that it takes to meet the target."""
        if len(self.spool.costs) < len(self.spool.spans) or not self.trial().fits:
            self.step = self._finish(self.step)

    def _finish(self, step: float) -> float:
        count, costs = len(self._units), self.spool.costs
        # The pilot's strips stay if their step is near enough.
        near = (math.log(costs[u[0]].step / step) ** 2 for u in self._units if u[0] in costs)
        done = sum(distance < math.log(_REACH) ** 2 for distance in near)
        # Waves of an even size keep two threads busy to the end.
        for end in (min(count, 2 * math.ceil(share * count / 2 - 0.25)) for share in _WAVES):
            if end > done and not self._small:
                following = self._step_for_rest(self._units[:done], step)
                wave, done = self._units[done:end], end
                self.spool.code(wave, StepRange(step / _REACH, step * _REACH).clip(following))
                step = self._step_for_rest([], step)
        if not self._small and not self.trial().fits:
            self._mend(step)
        if self.trial().fits:
            return step
        return self._search(self._units, self._step_for_rest([], step), self._steps)

    def _mend(self, step: float) -> None:
        """Code again as few strips as can make up a near miss: those that lean its way most."""
        within, costs = StepRange(step / _REACH, step * _REACH), self.spool.costs
        finest_first = self.trial().miss * self._slope < 0
        units = sorted(self._units, key=lambda u: costs[u[0]].step, reverse=not finest_first)
        units.sort(key=lambda unit: costs[unit[0]].unusual)  # Those take longest.
        for count in range(2, len(units) // 2 + 1, 2):
            following = self._step_for_rest(units[count:], step)
            if abs(math.log(following / step)) < 0.8 * math.log(_REACH):
                self._search(units[:count], following, within)
                return

    def _search(self, units: Sequence[range], step: float, steps: StepRange) -> float:
        others = [i for unit in self._units if unit not in units for i in unit]

        def attempt(step: float) -> Trial:
            self.spool.code(units, step)
            fixed = sum(map(self._cost, others))
            return Trial(*(value - fixed for value in self.trial()))

        within = StepRange(*map(self._steps.clip, steps))
        return find_step(attempt, step, self._slope, within)

    def _cost(self, index: int) -> float:
        cost = self.spool.costs[index]
        return self._target.trial(Totals(0, cost.size, 0, 0, cost.error, 0), 0).cost

    def _step_for_rest(self, settled: Sequence[range], step: float) -> float:
        """The step with which all but the `settled` strips should bring the total to the target."""
        costs = self.spool.costs
        coded, kept = sorted(costs), [index for unit in settled for index in unit]
        scaled = {i: self._cost(i) * (step / costs[i].step) ** self._slope for i in coded}
        # A strip that is not coded yet should be like its usual neighbours.
        usual = [i for i in coded if not costs[i].unusual] or coded
        likely = np.interp(np.arange(len(self.spool.spans)), usual, [scaled[i] for i in usual])
        likely[coded] = list(scaled.values())
        likely = np.delete(likely, kept)
        _, low, high = (value - sum(map(self._cost, kept)) for value in self.trial())
        change = -Trial(float(likely.sum()), low, high).miss / self._slope
        return self._steps.clip(step * math.exp(min(max(change, -1), 1)))
