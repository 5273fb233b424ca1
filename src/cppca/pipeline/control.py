"""Rate control: find the steps that bring a stream inside its goal's window.

A small cube is coded whole until it fits. A large one is coded once, in interleaved waves, each
of which makes up for what the earlier ones missed.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import numpy as np

from cppca.pipeline.goals import Goal, QualityGoal, SizeGoal, solve
from cppca.pipeline.planners import Planner
from cppca.pipeline.plans import Outcome, Plan, code_strips
from cppca.pipeline.workers import Workers

# A plan made for one step serves steps within this factor of it.
_PLAN_REACH, _SMALL_PLAN_REACH = 1.5, 1.2
_MOST_PLANS, _MOST_TRIALS = 4, 24
# Where the waves end, as shares of the cube.
_WAVES = (0.44, 0.82, 1.0)


class Controller:
    """Codes every strip, holding the payloads in `spool` until all are settled."""

    plan: Plan

    def __init__(self, planner: Planner, goal: Goal, workers: Workers, spool: IO[bytes]) -> None:
        self._planner, self._goal, self._workers, self._spool = planner, goal, workers, spool
        units = planner.units()
        # In golden-ratio order, every run of units is spread evenly down the cube.
        order = np.argsort((np.arange(len(units)) * 0.618034 + 0.5) % 1)
        self._units = [units[index] for index in order]
        self._coded: dict[int, tuple[int, Outcome]] = {}
        self._finest = planner.finest_step
        n_pixels = planner.layout.n_rows * planner.layout.n_columns
        self._coarsest = max(1e3 * planner.peak * math.sqrt(n_pixels), 1e3 * self._finest)

    @property
    def outcomes(self) -> list[Outcome]:
        return [self._coded[index][1] for index in sorted(self._coded)]

    def payloads(self, strips: Iterable[int] | None = None) -> Iterator[tuple[range, bytes]]:
        for index in range(self.plan.n_strips) if strips is None else strips:
            position, outcome = self._coded[index]
            self._spool.seek(position)
            yield self._planner.spans[index], self._spool.read(outcome.size)

    def run(self) -> None:
        step = self._first_step()
        for last_resort in (False, True):
            step = self._settle_plan(step, last_resort)
            if not self._planner.small:
                step = self._code_waves(step)
            step = self._search(self._units, step)
            if self._excess() <= 0 and (last_resort or not self._starved()):
                return
            if isinstance(self._goal, SizeGoal) and self._excess() > 0:
                step = self._coarsest  # The barest setup.
        if refusal := self._goal.refusal(self.plan, self.outcomes):
            raise refusal

    def _first_step(self) -> float:
        planner, goal = self._planner, self._goal
        forecast, near = planner.forecast, planner.peak or 1.0
        if isinstance(goal, SizeGoal):
            bits = goal.bits_per_sample * planner.layout.n_bands
            return self._bounded(solve(lambda step: -forecast.bits(step), -bits, near))
        if isinstance(goal, QualityGoal):
            error = planner.variance * 10 ** (-goal.snr / 10)
            return self._bounded(solve(forecast.error, error, near))
        plan = planner.plan(near)
        allowed = goal.window(plan, [plan.sample])[1] / plan.n_strips
        weight = plan.coder.gains.sum() * plan.sample.n_sensed
        return self._bounded(math.sqrt(10 * allowed / weight) if weight else near)

    def _settle_plan(self, step: float, last_resort: bool) -> float:
        """Plan, try the plan on a few strips, and plan again if their step is far from its own."""
        small = self._planner.small
        pilot = self._units if small else self._units[: min(16, max(2, len(self._units) // 16 * 2))]
        for _ in range(_MOST_PLANS):
            planned, self._coded = step, {}
            self.plan = self._planner.plan(planned, complete=last_resort)
            step = self._search(pilot, planned, slack=0.0 if small else 0.25)
            if isinstance(self._goal, SizeGoal) and (self._excess() > 0 and step >= self._coarsest):
                step = self._bounded(4 * planned)  # The setup alone is too large.
            reach = abs(math.log(step / planned))
            if last_resort or reach < math.log(_SMALL_PLAN_REACH if small else _PLAN_REACH):
                break
            step = min(max(step, planned / 8), 4 * planned)
        return self.outcomes[0].step

    def _code_waves(self, step: float) -> float:
        done, n_strips = len([u for u in self._units if u[0] in self._coded]), self.plan.n_strips
        wave: Sequence[range] = []
        count = len(self._units)
        # Waves of an even size keep two threads busy to the end.
        for end in (min(count, 2 * math.ceil(share * count / 2 - 0.25)) for share in _WAVES):
            if end <= done:
                continue
            outcomes, slope = self.outcomes, self._slope(step)
            costs = np.array([self._goal.cost(outcome) for outcome in outcomes])
            left = np.mean(self._goal.window(self.plan, outcomes)) - costs.sum()
            usual = np.mean(costs * (step / np.array([o.step for o in outcomes])) ** slope)
            if usual > 0:
                wanted = max(left / (n_strips - len(outcomes)), usual / 4)
                step = self._bounded(step * np.clip((wanted / usual) ** (1 / slope), 0.7, 1.4))
            wave, done = self._units[done:end], end
            self._code(wave, step)
        # A near miss is mended by the last wave alone.
        spent = sum(self._goal.cost(self._coded[index][1]) for unit in wave for index in unit)
        if wave and abs(self._miss()) < 0.35 * spent:
            self._search(wave, step)
        return float(np.median([outcome.step for outcome in self.outcomes]))

    def _search(self, units: Sequence[range], step: float, slack: float = 0.0) -> float:
        """Code `units` with one step, until the stream fits or the step can go no further."""
        strips = [index for unit in units for index in unit]
        steps = {self._coded[index][1].step if index in self._coded else 0 for index in strips}
        if 0 in steps or (steps != {step} and not self._fits(slack)):
            self._code(units, step)
        over: tuple[float, float] | None = None
        under: tuple[float, float] | None = None
        for trial in range(_MOST_TRIALS):
            if self._fits(slack):
                return step
            cost = sum(self._goal.cost(self._coded[index][1]) for index in strips)
            wanted = cost - self._miss() * len(self._coded) / self.plan.n_strips
            over, under = ((step, cost), under) if self._miss() > 0 else (over, (step, cost))
            following = self._next_step(step, cost, wanted, over, under, trial)
            if abs(math.log(following / step)) < 1e-5:
                break
            self._code(units, step := following)
        if under and self._excess() > 0:
            self._code(units, step := under[0])
        return step

    def _next_step(
        self,
        step: float,
        cost: float,
        wanted: float,
        over: tuple[float, float] | None,
        under: tuple[float, float] | None,
        trial: int,
    ) -> float:
        if over and under:
            share = 0.5
            if min(under[1], wanted) > 0 and over[1] > under[1] and trial % 3 != 2:
                share = math.log(wanted / under[1]) / math.log(over[1] / under[1])
            return float(under[0] * (over[0] / under[0]) ** np.clip(share, 0.1, 0.9))
        if min(cost, wanted) <= 0:
            coarser = self._goal.rising == (over is None)
            return self._coarsest if coarser else self._finest
        # Stride ever further until the window is bracketed.
        change = math.log(wanted / cost) / self._slope(step) * 1.5 ** max(0, trial - 1)
        return self._bounded(step * math.exp(np.clip(change, -2 - trial, 2 + trial)))

    def _slope(self, step: float) -> float:
        """How the log of the cost changes with the log of the step."""
        finer, coarser = (self._goal.forecast(self.plan.forecast, step * f) for f in (0.8, 1.25))
        slope = abs(math.log(coarser / finer)) / math.log(1.25 / 0.8) if finer and coarser else 1.0
        return min(max(slope, 0.1), 2.5) * (1 if self._goal.rising else -1)

    def _total(self) -> tuple[float, float, float]:
        """The cost of the whole cube, as far as the coded strips tell, and its window."""
        outcomes = self.outcomes
        total = sum(map(self._goal.cost, outcomes)) * self.plan.n_strips / len(outcomes)
        return total, *self._goal.window(self.plan, outcomes)

    def _fits(self, slack: float) -> bool:
        total, low, high = self._total()
        return low - slack * abs(low) <= total <= high + slack * abs(high)

    def _miss(self) -> float:
        total, low, high = self._total()
        return total - (low + high) / 2

    def _excess(self) -> float:
        total, _, high = self._total()
        return total - high

    def _starved(self) -> bool:
        """Whether measuring every band would serve the goal much better than the plan's K does."""
        total, low, _ = self._total()
        if isinstance(self._goal, SizeGoal):
            return total < 0.9 * low and not self.plan.setup.sensor.invertible
        unmeasured = self.plan.totals(self.outcomes).unmeasured
        return isinstance(self._goal, QualityGoal) and unmeasured > 3 * total

    def _bounded(self, step: float) -> float:
        return float(min(max(step, self._finest), self._coarsest))

    def _code(self, units: Sequence[range], step: float) -> None:
        planner, units = self._planner, sorted(units, key=lambda unit: unit.start)
        tasks = ((planner.spans[u.start : u.stop], planner.fetch(u), step) for u in units)
        results = self._workers.spread(code_strips, self.plan.coder, tasks)
        for unit, coded in zip(units, results, strict=True):
            for index, (payload, outcome) in zip(unit, coded, strict=True):
                self._coded[index] = self._spool.seek(0, 2), outcome
                self._spool.write(payload)
            self._workers.report("Encoding", len(self._coded), self.plan.n_strips)
