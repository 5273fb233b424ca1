"""Rate control: the one place where a quantiser step is chosen.

A cost, in bytes or in squared error, is about a power of the step. So all the work is in logs,
where it is about a straight line.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

# Enough to cross the whole range of steps and then bisect it.
_MOST_TRIALS = 32
# Steps this close give the same cost, give or take a jump that no step lands inside.
_SAME_STEP = 1e-4
# The largest miss that counts, as a log. A cost of 0 or an empty window has this one.
_FAR = 7.0


class Trial(NamedTuple):
    """A cost, and the window that it should lie in."""

    cost: float
    low: float
    high: float

    @property
    def fits(self) -> bool:
        return self.low <= self.cost <= self.high

    @property
    def over(self) -> bool:
        return self.cost > self.high

    @property
    def miss(self) -> float:
        """The log of the cost over the middle of the window, kept finite."""
        middle = (max(self.low, 0) + self.high) / 2
        if min(self.cost, middle) <= 0:
            return _FAR if self.over else -_FAR
        return min(max(math.log(self.cost / middle), -_FAR), _FAR)

    def widened(self, factor: float) -> "Trial":
        return Trial(self.cost, self.low / factor, self.high * factor)


class StepRange(NamedTuple):
    finest: float
    coarsest: float

    def clip(self, step: float) -> float:
        return min(max(step, self.finest), self.coarsest)


@dataclass
class RateControl:
    """Keeps the step from one strip, or wave of strips, to the next.

    A driver states what is left of the target as a trial's window, and what the strips that are
    still open cost as its cost.
    """

    step: float
    #: About how the log of the cost changes with the log of the step.
    slope: float
    steps: StepRange

    def predict(self, trial: Trial) -> float:
        """The step that should meet the window, given the cost at `step`: Newton's method."""
        return self.steps.clip(self.step * math.exp(min(max(-trial.miss / self.slope, -1), 1)))

    def find_step(self, attempt: Callable[[float], Trial]) -> None:
        """Try steps until one fits, or else settle for the nearest under the window, if any is.

        It is the secant method, kept inside a bracket once there is one. `step` ends as the last
        that was tried.
        """
        following, slope = self.steps.clip(self.step), self.slope
        #: The log of the step and the miss of the latest trial over the window, and under it.
        sides: dict[bool, tuple[float, float]] = {}
        for number in range(_MOST_TRIALS):
            self.step = following
            if (trial := attempt(self.step)).fits:
                return
            place, earlier = math.log(self.step), sides.get(trial.over)
            sides[trial.over] = place, trial.miss
            if len(sides) == 2:
                (over, excess), (under, lack) = sides[True], sides[False]
                # Bisecting now and then keeps a jump in the cost from stalling the secant.
                share = 0.5 if number % 3 == 2 or excess <= lack else lack / (lack - excess)
                following = under + (over - under) * min(max(share, 0.05), 0.95)
            else:
                if earlier:
                    seen = (trial.miss - earlier[1]) / (place - earlier[0])
                    slope *= min(max(seen / slope, 0.25), 2)
                following = place - min(max(trial.miss / slope, -2 - number), 2 + number)
            following = self.steps.clip(math.exp(following))
            if abs(math.log(following / self.step)) < _SAME_STEP:
                break
        if trial.over and False in sides:
            self.step = math.exp(sides[False][0])
            attempt(self.step)
