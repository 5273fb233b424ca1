"""The search for a quantiser step whose cost, in bytes or in squared error, lies in a window."""

import math
from collections.abc import Callable
from typing import NamedTuple

_MOST_TRIALS = 32
# Steps this close give the same cost, give or take a jump that no step lands inside.
_SAME_STEP = 1e-4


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
            return 7.0 if self.over else -7.0
        return min(max(math.log(self.cost / middle), -7.0), 7.0)


class StepRange(NamedTuple):
    finest: float
    coarsest: float

    def clip(self, step: float) -> float:
        return min(max(step, self.finest), self.coarsest)


def find_step(
    attempt: Callable[[float], Trial], step: float, slope: float, steps: StepRange
) -> float:
    """Try steps until one fits, or else settle for the nearest one under the window, if any is.

    `slope` is a guess at how the log of the cost changes with the log of the step. The step that
    is returned was the last one tried.
    """
    step = steps.clip(step)
    #: The log of the step and the miss of the latest trial over the window, and under it.
    sides: dict[bool, tuple[float, float]] = {}
    for number in range(_MOST_TRIALS):
        if (trial := attempt(step)).fits:
            return step
        place, earlier = math.log(step), sides.get(trial.over)
        sides[trial.over] = place, trial.miss
        if len(sides) == 2:
            (over, excess), (under, lack) = sides[True], sides[False]
            # Halving now and then keeps a jump in the cost from stalling the secant.
            share = 0.5 if number % 3 == 2 or excess <= lack else lack / (lack - excess)
            following = under + (over - under) * min(max(share, 0.05), 0.95)
        else:
            if earlier:
                seen = (trial.miss - earlier[1]) / (place - earlier[0])
                slope *= min(max(seen / slope, 0.25), 2)
            following = place - min(max(trial.miss / slope, -2 - number), 2 + number)
        following = steps.clip(math.exp(following))
        if abs(math.log(following / step)) < _SAME_STEP:
            break
        step = following
    else:
        step = math.exp(place)
    if trial.over and False in sides:
        attempt(step := math.exp(sides[False][0]))
    return step
