"""The three ways to ask for a stream: a size, a quality or a subrate."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cppca.encoding.forecast import Forecast
from cppca.encoding.strip_encoder import Outcome, Plan
from cppca.errors import TargetError
from cppca.recovery.estimate import rounded_error
from cppca.stream.packets import HEADER_SIZE
from cppca.stream.writer import stream_size

DEFAULT_SNR = 40.0


class Goal(ABC):
    """A window for a cost that adds up over strips and changes steadily with the step."""

    #: Whether the cost rises with the step.
    rising: bool

    @abstractmethod
    def cost(self, outcome: Outcome) -> float: ...

    @abstractmethod
    def forecast(self, forecast: Forecast, step: float) -> float:
        """The cost of a pixel, up to a constant factor."""

    @abstractmethod
    def window(self, plan: Plan, outcomes: Sequence[Outcome]) -> tuple[float, float]:
        """The least and the most total cost, given a fair sample of the strips, or all."""

    @abstractmethod
    def refusal(self, plan: Plan, outcomes: Sequence[Outcome]) -> TargetError | None:
        """The error to raise if these outcomes, the best that can be had, are over the window."""

    @abstractmethod
    def flagged_step(self) -> float:
        """The step of bands flagged bad, in their own standard deviations."""


@dataclass(frozen=True)
class SizeGoal(Goal):
    bits_per_sample: float
    rising = False

    def cost(self, outcome: Outcome) -> float:
        return outcome.size + HEADER_SIZE

    def forecast(self, forecast: Forecast, step: float) -> float:
        return forecast.bits(step)

    def first_step(self, forecast: Forecast, n_bands: int, near: float) -> float:
        """The step at which the forecast spends the budget."""
        return solve(lambda step: -forecast.bits(step), -self.bits_per_sample * n_bands, near)

    def window(self, plan: Plan, outcomes: Sequence[Outcome]) -> tuple[float, float]:
        budget = math.floor(self.bits_per_sample * plan.layout.n_samples / 8)
        sizes = [outcome.size for outcome in outcomes]
        if len(sizes) < plan.n_strips:
            sizes = [budget // plan.n_strips] * plan.n_strips
        overhead = stream_size(plan.setup, sizes) - sum(sizes) - HEADER_SIZE * len(sizes)
        # A small cube is cheap to code again, so it can be asked to come closer.
        return budget * (0.992 if plan.small else 0.96) - overhead, budget - overhead

    def refusal(self, plan: Plan, outcomes: Sequence[Outcome]) -> TargetError:
        size = stream_size(plan.setup, [outcome.size for outcome in outcomes])
        least = _round_up(8 * size / plan.layout.n_samples)
        return TargetError(
            f"{self.bits_per_sample:g} bits per sample is too few: this cube's headers, metadata "
            f"and masks alone take {size:,} bytes. Ask for at least {least:g} bits per sample."
        )

    def flagged_step(self) -> float:
        # Noise coded with this step takes no more than its share of the bits.
        return min(3.0, 4.0 * 2.0 ** -min(self.bits_per_sample, 64))


class _ErrorGoal(Goal):
    rising = True

    def cost(self, outcome: Outcome) -> float:
        return outcome.error

    def forecast(self, forecast: Forecast, step: float) -> float:
        return forecast.error(step)


@dataclass(frozen=True)
class QualityGoal(_ErrorGoal):
    snr: float

    def window(self, plan: Plan, outcomes: Sequence[Outcome]) -> tuple[float, float]:
        totals = plan.totals(outcomes)

        def allowed(margin: float) -> float:
            error = totals.signal * 10 ** (-(self.snr + margin) / 10)
            scale = totals.n_samples * plan.spacing**2
            variance = solve(rounded_error, error / scale, max(error / scale, 1)) if scale else 0
            return variance * scale - totals.unmeasured

        # Undeclared fill is exact, and raises the SNR of a tool that counts it. Where possible,
        # keep the SNR inside its promised range both with the fill and without.
        bonus = 10 * math.log10(1 + totals.fill / totals.signal) if totals.signal else 0
        if 1.1 < bonus < 1.93:
            return allowed(1.47 - bonus), allowed(max(1.35 - bonus, -0.47))
        return allowed(0.25 if plan.small else 0.5), allowed(0.1)

    def refusal(self, plan: Plan, outcomes: Sequence[Outcome]) -> TargetError | None:
        best = plan.expected_snr(outcomes)
        if best > self.snr - 0.2:
            return None
        return TargetError(
            f"{self.snr:g} dB is out of reach: these {plan.setup.sensor.n_measurements} "
            f"measurements a pixel give about {best:.1f} dB at best. "
            f"Ask for {math.floor(best - 0.2)} dB or less."
        )

    def flagged_step(self) -> float:
        return float(3 * 10 ** (-self.snr / 20))


class SubrateGoal(_ErrorGoal):
    """Quantisation adds 0.12 dB or less to what the measurements lose anyway."""

    def window(self, plan: Plan, outcomes: Sequence[Outcome]) -> tuple[float, float]:
        totals = plan.totals(outcomes, cautious=False)
        rounding = plan.rounded(totals.unmeasured, totals) - totals.unmeasured
        allowed = max(0.028 * totals.unmeasured - max(rounding, 0), 0.003 * totals.unmeasured)
        return 0.7 * allowed, allowed

    def refusal(self, plan: Plan, outcomes: Sequence[Outcome]) -> None:
        """The finest step is as good as the cube's own precision."""

    def flagged_step(self) -> float:
        return QualityGoal(DEFAULT_SNR).flagged_step()


def solve(rising: Callable[[float], float], value: float, near: float = 1.0) -> float:
    """Where a rising function of a positive number reaches `value`, within 2⁶⁰ of `near`."""
    low, high = near * 2.0**-60, near * 2.0**60
    for _ in range(24):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if rising(middle) < value else (low, middle)
    return low


def _round_up(value: float) -> float:
    unit = 10.0 ** (math.floor(math.log10(value)) - 2)
    return math.ceil(value / unit + 0.5) * unit
