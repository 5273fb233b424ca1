"""What a lossy stream is asked for: a size, a quality, or all that its measurements hold."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from cppca.checks import positive_number
from cppca.encoding.lossy.search import Trial
from cppca.errors import InputError, TargetError


class Totals(NamedTuple):
    """Of a whole stream. Squares are summed over its ordinary samples."""

    n_samples: float
    #: The strips' bytes, and those of the rest of the stream.
    size: float
    overhead: float
    signal: float
    #: The squared error that the step causes, and what is there at any step.
    error: float
    floor: float
    #: The part of the floor that comes of rounding to the cube's type.
    rounding: float = 0.0


class Target(ABC):
    """A window for a cost that adds up over strips and changes steadily with the step."""

    #: The step of bands flagged bad, in their own standard deviations: 40 dB.
    flagged_step = 0.03
    #: A large cube takes time for each plane, and skips those that gain fewer bits a pixel than
    #: this. Their error cannot then be mended by a finer step, so a quality can spare few.
    least_gain = 0.1
    #: How the log of the cost may change with the log of the step, gentlest first.
    _slopes = 0.3, 2.0

    @abstractmethod
    def trial(self, totals: Totals, slack: float) -> Trial:
        """The cost and its window, which is narrowest at a `slack` of 0, and wide at 1."""

    @abstractmethod
    def refusal(self, totals: Totals) -> TargetError | None:
        """The error to raise if these totals, the best that can be had, are over the window."""

    def prefers_lossless(self, size: int, totals: Totals) -> bool:
        """Whether a lossless stream of this size serves better than the lossy one."""
        return size <= totals.size + totals.overhead or self.trial(totals, 1).over

    def slope(self, forecast: Callable[[float], Totals], step: float) -> float:
        """How the log of the cost changes with the log of the step, by a forecast."""
        finer, coarser = (self.trial(forecast(step * factor), 0).cost for factor in (0.8, 1.25))
        slope = math.log(coarser / finer) / math.log(1.25 / 0.8) if finer and coarser else 0.0
        return min(max(slope, min(self._slopes)), max(self._slopes))


@dataclass
class Size(Target):
    bits_per_sample: float
    _slopes = -0.05, -8.0

    def __post_init__(self) -> None:
        # The more bits there are, the less time skipping saves, and the more quality it costs.
        self.least_gain = min(3.3, 0.85 / max(self.bits_per_sample, 0.1) ** 2)
        # Noise coded with this step takes no more than its share of the bits.
        self.flagged_step = min(2.4, 3.6 * 2.0 ** -min(self.bits_per_sample, 64))

    def trial(self, totals: Totals, slack: float) -> Trial:
        budget = self._budget(totals)
        least = budget * (0.99 - 0.026 * slack)
        return Trial(totals.size, least - totals.overhead, budget - totals.overhead)

    def refusal(self, totals: Totals) -> TargetError:
        size = math.ceil(totals.size + totals.overhead)
        least = _round_up(8 * size / totals.n_samples)
        return TargetError(
            f"{self.bits_per_sample:g} bits per sample is too few: this cube's headers, metadata "
            f"and masks alone take {size:,} bytes. Ask for at least {least:g} bits per sample."
        )

    def prefers_lossless(self, size: int, totals: Totals) -> bool:
        return size <= self._budget(totals)

    def _budget(self, totals: Totals) -> int:
        return math.floor(self.bits_per_sample * totals.n_samples / 8)


@dataclass
class Quality(Target):
    snr: float

    def __post_init__(self) -> None:
        self.flagged_step = 3 * 10 ** (-self.snr / 20)

    def trial(self, totals: Totals, slack: float) -> Trial:
        margins = 0.25 + 0.45 * slack, 0.05 * (1 - slack)
        low, high = (totals.signal * 10 ** (-(self.snr + margin) / 10) for margin in margins)
        return Trial(totals.error, low - totals.floor, high - totals.floor)

    def refusal(self, totals: Totals) -> TargetError | None:
        best = 10 * math.log10(max(totals.signal, 1e-300) / (totals.error + totals.floor))
        if best > self.snr - 0.2:
            return None
        return TargetError(
            f"{self.snr:g} dB is out of reach: these measurements give about {best:.1f} dB at "
            f"best. Ask for {math.floor(best - 0.2)} dB or less, or take more measurements."
        )


class Transparent(Target):
    """Quantising adds about 0.14 dB to what the measurements lose anyway."""

    def trial(self, totals: Totals, slack: float) -> Trial:
        unmeasured = max(totals.floor - totals.rounding, totals.floor / 2, 0)
        allowed = max(0.032 * unmeasured - totals.rounding, 0.003 * unmeasured)
        return Trial(totals.error, allowed * (0.9 - 0.15 * slack), allowed * (1.1 + 0.2 * slack))

    def refusal(self, totals: Totals) -> None:
        """The finest step is as good as the cube's own precision."""


def choose_target(bits_per_sample: float | None, snr: float | None) -> Target:
    if bits_per_sample is not None and snr is not None:
        raise InputError("bits_per_sample and snr were given together; choose one of them.")
    if bits_per_sample is not None:
        return Size(positive_number("bits_per_sample", bits_per_sample, 1e6))
    return Transparent() if snr is None else Quality(positive_number("snr", snr, 1000))


def _round_up(value: float) -> float:
    unit = 10.0 ** (math.floor(math.log10(value)) - 2)
    return math.ceil(value / unit + 0.5) * unit
