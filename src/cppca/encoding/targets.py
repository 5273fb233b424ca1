"""What a stream is asked for: a bound, a size, a quality, or all that its measurements hold."""

import math
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from cppca.checks import positive_number
from cppca.encoding.lossy.rate import Trial
from cppca.errors import InputError, TargetError
from cppca.modes import Bounds, LevelBound

MaxError: TypeAlias = npt.ArrayLike | str

# With no target, quantising adds 0.14 dB to the likely error, and at most 0.16 dB to the least that
# an estimate allows. The rest of the promised 0.25 dB is for what it does to the decoder's fit.
# Where rounding to the cube's type takes all that, it still adds 0.01 dB.
_SHARE, _SHARE_OF_LEAST, _LEAST_SHARE = 0.032, 0.038, 0.003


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
    #: The parts of the floor that come of rounding to the cube's type, and that may not be there.
    rounding: float = 0.0
    doubt: float = 0.0


class LossyTarget(ABC):
    """A window for a cost that adds up over strips and changes steadily with the step."""

    #: The step of bands flagged bad, in their own standard deviations: 40 dB.
    flagged_step = 0.03
    #: The least and the greatest slope of the log of the cost against the log of the step.
    slopes = 0.3, 2.0
    bits_per_sample = math.inf

    def cost(self, size: float, error: float) -> float:
        """Which of a strip's bytes and its squared error counts."""
        return error

    @abstractmethod
    def trial(self, totals: Totals, *, loose: bool = False) -> Trial:
        """The cost, and the window to aim for; or if `loose`, the wider one that is good enough."""

    def refusal(self, totals: Totals) -> TargetError | None:
        """The error to raise, if any, when even the best totals are over the window."""
        return None

    def prefers_lossless(self, size: int, totals: Totals) -> bool:
        """Whether a lossless stream of this size serves better than the lossy one."""
        return size <= totals.size + totals.overhead or self.trial(totals, loose=True).over


@dataclass
class Size(LossyTarget):
    bits_per_sample: float = math.inf
    slopes = -8.0, -0.05

    def __post_init__(self) -> None:
        # Noise coded with this step takes no more than its share of the bits.
        self.flagged_step = min(2.4, 3.6 * 2.0 ** -min(self.bits_per_sample, 64))

    def cost(self, size: float, error: float) -> float:
        return size

    def trial(self, totals: Totals, *, loose: bool = False) -> Trial:
        budget = self._budget(totals)
        least = budget * (0.95 if loose else 0.99)
        return Trial(totals.size, least - totals.overhead, budget - totals.overhead)

    def refusal(self, totals: Totals) -> TargetError:
        size = math.ceil(totals.size + totals.overhead)
        least = 1.01 * 8 * size / totals.n_samples  # Still enough once rounded to three digits.
        return TargetError(
            f"{self.bits_per_sample:g} bits per sample is too few: this cube's headers, metadata "
            f"and masks alone take {size:,} bytes. Ask for at least {least:.3g} bits per sample."
        )

    def prefers_lossless(self, size: int, totals: Totals) -> bool:
        return size <= self._budget(totals)

    def _budget(self, totals: Totals) -> int:
        return math.floor(self.bits_per_sample * totals.n_samples / 8)


@dataclass
class Quality(LossyTarget):
    snr: float

    def __post_init__(self) -> None:
        # The error is 0.3 of a step, so flagged bands get this SNR too.
        self.flagged_step = 3 * 10 ** (-self.snr / 20)

    def trial(self, totals: Totals, *, loose: bool = False) -> Trial:
        margins = (0.9, 0.0) if loose else (0.1, 0.01)  # In dB.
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


class Transparent(LossyTarget):
    """Quantising adds little to the error that the measurements leave anyway."""

    def trial(self, totals: Totals, *, loose: bool = False) -> Trial:
        unmeasured = max(totals.floor - totals.rounding, totals.floor / 2, 0)
        share = min(_SHARE * unmeasured, _SHARE_OF_LEAST * (unmeasured - totals.doubt))
        allowed = max(share - totals.rounding, _LEAST_SHARE * unmeasured)
        return Trial(totals.error, allowed, allowed).widened(1.4 if loose else 1.1)


def choose_target(n_bands: int, projected: bool, **given: Any) -> Bounds | LossyTarget:
    """From `max_error`, `bits_per_sample`, `snr` and any options that exclude a bound.

    With none of them nothing is lost, beyond what is lost anyway if the spectra are `projected`.
    """
    given = {name: value for name, value in given.items() if value is not None}
    if "max_error" in given:
        max_error = given.pop("max_error")
        for name in given:
            raise InputError(
                f"max_error and {name} were given together, and a bound cannot be kept under "
                "another target; choose one of them."
            )
        return _check_bounds(max_error, n_bands)
    if "bits_per_sample" in given and "snr" in given:
        raise InputError("bits_per_sample and snr were given together; choose one of them.")
    if "bits_per_sample" in given:
        return Size(positive_number("bits_per_sample", given["bits_per_sample"], 1e6))
    if "snr" in given:
        return Quality(positive_number("snr", given["snr"], 1000))
    return Transparent() if projected else np.zeros(n_bands)


def _check_bounds(max_error: Any, n_bands: int) -> Bounds:
    if isinstance(max_error, str):
        if max_error == "noise":
            return LevelBound()
        if found := re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?) ?%", max_error):
            if (percent := float(found[1])) >= 100:
                raise InputError(f"max_error is {max_error}; give a percentage under 100.")
            return LevelBound(percent) if percent else np.zeros(n_bands)
    try:
        bounds = np.asarray(max_error)
    except ValueError:
        bounds = np.asarray(None)
    if bounds.dtype.kind not in "iuf" or not ((bounds >= 0) & np.isfinite(bounds)).all():
        raise InputError(
            f"max_error is {max_error!r:.60}; give a number that is not negative, one such for "
            "each band, a percentage such as '1%', or 'noise'."
        )
    if bounds.shape not in ((), (n_bands,)):
        raise InputError(
            f"max_error has {bounds.size} numbers for {n_bands} bands; give one, or one per band."
        )
    return np.full(n_bands, bounds, np.float64)
