"""Rate control: find the steps that bring a stream inside its goal's window.

A small cube is coded whole until it fits. A large one is coded once, in interleaved waves, each
of which makes up for what the earlier ones missed.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import numpy as np

from cppca.arrays import Array
from cppca.encoding.planners import Planner
from cppca.encoding.strip_encoder import Outcome, Plan, code_strips
from cppca.encoding.targets import Goal, QualityGoal, SizeGoal, solve
from cppca.parallel import Workers

# A plan made for one step serves steps within this factor of it.
_PLAN_REACH, _SMALL_PLAN_REACH = 1.5, 1.2
_MOST_PLANS, _MOST_TRIALS = 4, 24
# Where the waves end, as shares of the cube.
_WAVES = (0.3, 0.6, 0.85, 1.0)
# What the forecast counts for beside runs of different strips, in strips × log(step)².
_FORECAST_TRUST = 0.1
# Real sizes fall faster with the step than those of Gaussian planes, as blocks are dropped.
_STEEPER = 1.4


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
        #: Of each run so far: its number of strips, and the logs of its step and mean cost.
        self._runs: list[tuple[int, float, float]] = []
        self._measured_slope = 0.0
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
            return self._bounded(goal.first_step(forecast, planner.layout.n_bands, near))
        if isinstance(goal, QualityGoal):
            error = planner.variance * 10 ** (-goal.snr / 10)
            return self._bounded(solve(forecast.error, error, near))
        plan = planner.plan(near)
        allowed = goal.window(plan, [plan.sample])[1] / plan.n_strips
        weight = plan.coder.gains.sum() * plan.sample.n_sensed
        return self._bounded(math.sqrt(10 * allowed / weight) if weight else near)

    def _settle_plan(self, step: float, last_resort: bool) -> float:
        """Plan, try the plan on a few strips, and plan again if their step is far from its own."""
        small, count = self._planner.small, len(self._units)
        pilot = self._units if small else self._units[: min(16, max(2, count // 16 * 2))]
        reach = math.log(_SMALL_PLAN_REACH if small else _PLAN_REACH)
        for _ in range(_MOST_PLANS):
            planned, self._coded = step, {}
            self.plan = self._planner.plan(planned, complete=last_resort)
            self._code(pilot, planned)
            step = self._search(pilot, planned) if small else self._step_for_all(planned)
            if isinstance(self._goal, SizeGoal) and self._total()[1] <= 0:
                step = self._bounded(4 * planned)  # The setup alone is too large.
            elif not small and step > planned * _PLAN_REACH:
                self._code(pilot, step)  # A large cube loses nothing by too fine a plan.
                break
            if last_resort or abs(math.log(step / planned)) < reach:
                break
            step = min(max(step, planned / 8), 4 * planned)
        return self.outcomes[0].step

    def _code_waves(self, step: float) -> float:
        """Code what the pilot left, and return the step that would suit the whole cube."""
        done, count = sum(unit[0] in self._coded for unit in self._units), len(self._units)
        wave: Sequence[range] = []
        # Waves of an even size keep two threads busy to the end.
        for end in (min(count, 2 * math.ceil(share * count / 2 - 0.25)) for share in _WAVES):
            if end > done:
                rest = [index for unit in self._units[done:] for index in unit]
                wanted = np.mean(self._total()[1:]) - self._cost(self._units[:done])
                step = self._moved(step, self._costs_at(step)[rest].sum(), wanted, _PLAN_REACH)
                wave, done = self._units[done:end], end
                self._code(wave, step)
        if wave and abs(self._miss()) < 0.35 * self._cost(wave):
            self._search(wave, step)  # A near miss is mended by the last wave alone.
        # Twice, since the last wave's step may be far from the others'.
        return self._step_for_all(self._step_for_all(step))

    def _cost(self, units: Sequence[range]) -> float:
        return sum(self._goal.cost(self._coded[index][1]) for unit in units for index in unit)

    def _costs_at(self, step: float) -> Array:
        """Each strip's likely cost at this step. One not yet coded is like its neighbours."""
        slope = self._slope(step)
        costs = [self._goal.cost(o) * (step / o.step) ** slope for o in self.outcomes]
        likely: Array = np.interp(np.arange(self.plan.n_strips), sorted(self._coded), costs)
        return likely

    def _step_for_all(self, step: float) -> float:
        return self._moved(step, self._costs_at(step).sum(), float(np.mean(self._total()[1:])), 8)

    def _moved(self, step: float, cost: float, wanted: float, reach: float) -> float:
        """The step, within a factor `reach` of this one, that should take `cost` to `wanted`."""
        change = math.log(max(wanted / cost, 1e-9)) / self._slope(step) if cost > 0 else 0.0
        return self._bounded(step * math.exp(min(max(change, -math.log(reach)), math.log(reach))))

    def _search(self, units: Sequence[range], step: float) -> float:
        """Code `units` with one step, until the stream fits or the step can go no further."""
        strips = [index for unit in units for index in unit]
        if not self._fits() and any(self._coded[index][1].step != step for index in strips):
            self._code(units, step)
        over: tuple[float, float] | None = None
        under: tuple[float, float] | None = None
        for trial in range(_MOST_TRIALS):
            if self._fits():
                return step
            cost = self._cost(units)
            wanted = cost - self._miss()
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
        wanted = cost * np.clip(wanted / cost, 1e-3, 1e3) ** min(1.5 ** max(0, trial - 1), 30)
        return self._moved(step, cost, wanted, math.exp(2 + trial))

    def _slope(self, step: float) -> float:
        """How the log of the cost changes with the log of the step.

        Strips that were coded twice say it best. Failing those, it is fitted to the runs so far
        at steps near this one, and leans on the forecast.
        """
        finer, coarser = (self._goal.forecast(self.plan.forecast, step * f) for f in (0.8, 1.25))
        slope = math.log(coarser / finer) / math.log(1.25 / 0.8) if min(finer, coarser) > 0 else 0
        slope *= _STEEPER if not self._goal.rising else 1
        if self._measured_slope:
            slope = self._measured_slope
        elif self._runs:
            sizes, steps, costs = np.transpose(self._runs)
            weights = sizes / (1 + (2 * (steps - math.log(step))) ** 4)
            steps -= np.average(steps, weights=weights)
            evidence = weights @ steps**2 + _FORECAST_TRUST
            slope = (weights * steps @ costs + _FORECAST_TRUST * slope) / evidence
        sign = 1 if self._goal.rising else -1
        return sign * min(max(sign * slope, 0.1), 5.0)

    def _total(self) -> tuple[float, float, float]:
        """The cost of the whole cube, as far as the coded strips tell, and its window."""
        outcomes = self.outcomes
        total = sum(map(self._goal.cost, outcomes)) * self.plan.n_strips / len(outcomes)
        return total, *self._goal.window(self.plan, outcomes)

    def _fits(self) -> bool:
        total, low, high = self._total()
        return low <= total <= high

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
        earlier = [self._coded[i][1] for unit in units for i in unit if i in self._coded]
        results = self._workers.spread(code_strips, self.plan.coder, tasks)
        for unit, coded in zip(units, results, strict=True):
            for index, (payload, outcome) in zip(unit, coded, strict=True):
                self._coded[index] = self._spool.seek(0, 2), outcome
                self._spool.write(payload)
            self._workers.report("Encoding", len(self._coded), self.plan.n_strips)
        if (cost := self._cost(units)) > 0:
            count = sum(map(len, units))
            self._runs.append((count, math.log(step), math.log(cost / count)))
            if len(earlier) == count and (before := sum(map(self._goal.cost, earlier))) > 0:
                moved = math.log(step) - float(np.log([outcome.step for outcome in earlier]).mean())
                if 0.03 < abs(moved) < 1:
                    self._measured_slope = math.log(cost / before) / moved
