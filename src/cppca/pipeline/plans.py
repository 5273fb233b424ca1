"""A plan for a stream: its setup, how its strips are coded, and what they say of its quality."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.decoders.estimate import rounded_error
from cppca.formats import Cube
from cppca.pipeline.acquisition import Acquisition, precision_for
from cppca.pipeline.frames import Forecast
from cppca.sensing.layout import Layout
from cppca.sensing.strips import Strip
from cppca.stream.setup import Setup
from cppca.stream.strips import pack_strip


def spacing(dtype: np.dtype[Any], peak: float) -> float:
    """The typical gap between neighbouring values of a cube's type."""
    return 1.0 if dtype.kind != "f" else float(np.finfo(dtype).eps) * (peak or 1.0) / 4


def finest_step(dtype: np.dtype[Any], peak: float, weights: Array | None, *, exact: bool) -> float:
    """A step as fine as the cube's type; if `exact`, even for floats near zero."""
    step = spacing(dtype, peak) / 8 * (1.0 if weights is None else float(weights.min()))
    return max(step / 2**20 if exact and dtype.kind == "f" else step, peak * 2.0**-44)


class Outcome(NamedTuple):
    """One coded strip, in sums over its sensed pixels."""

    step: float
    size: int
    n_sensed: int
    #: What quantisation adds to the squared error of the spectra.
    error: float
    #: The squared values of all planes, and of those that follow no axis.
    energy: float
    stray: float
    #: Pixels of undeclared fill, and their summed squared distance from the mean spectrum.
    n_fill: int = 0
    fill: float = 0.0


class Totals(NamedTuple):
    n_samples: float
    signal: float
    unmeasured: float
    #: What undeclared fill would add to the signal.
    fill: float


@dataclass(frozen=True, eq=False)
class Coder:
    """All that a worker needs to turn rows into payloads."""

    setup: Setup
    #: How spectra are measured; None if the input is measurements already.
    acquisition: Acquisition | None
    #: The largest magnitude in the sample.
    peak: float
    #: (measurements,): squared error in a spectrum per unit of squared error in each plane.
    gains: Array
    flagged_step: float

    def code(self, first_row: int, data: Array | Strip, step: float) -> tuple[bytes, Outcome]:
        strip, energies = self._measure(first_row, data, precision_for(self.peak, step))
        if not energies.max() < (2**22 * step) ** 2 and strip.values.dtype == np.float32:
            strip, energies = self._measure(first_row, data, np.float64)  # Beyond the sample.
        payload, errors = pack_strip(strip, energies, self.setup, step, self.flagged_step)
        outcome = self.outcome(step, len(payload), strip.n_sensed, errors, energies)
        if (fill := strip.aside.scenery(self.setup.layout.n_bands)).count:
            weights = self.setup.sensor.weights
            gaps = fill.mean - self.setup.projection.offset / (1 if weights is None else weights)
            gaps[strip.aside.constant_bands] = 0
            outcome = outcome._replace(n_fill=fill.count, fill=fill.count * float(gaps @ gaps))
        return payload, outcome

    def outcome(
        self, step: float, size: int, n_sensed: int, errors: Array, energies: Array
    ) -> Outcome:
        n_led = self.setup.projection.n_learned + len(self.setup.guides)
        error, energy = errors @ self.gains, energies @ self.gains
        return Outcome(
            step, size, n_sensed, float(error), float(energy), float(energies[n_led:].sum())
        )

    def _measure(
        self, first_row: int, data: Array | Strip, precision: type[np.floating[Any]]
    ) -> tuple[Strip, Array]:
        if isinstance(data, Strip):
            strip = data.expressed_in(self.setup.projection, np.dtype(precision))
        else:
            assert self.acquisition
            strip = self.acquisition.measure(first_row, data, precision)
        return strip, np.einsum("ij,ij->j", strip.vectors, strip.vectors).astype(np.float64)


def code_strips(
    coder: Coder, task: tuple[Sequence[range], Cube | Array | Sequence[Strip], float]
) -> list[tuple[bytes, Outcome]]:
    """Code consecutive strips, given their cube, their rows or their measurements."""
    spans, data, step = task
    top = spans[0].start
    if isinstance(data, Cube):
        data = data.read_rows(top, spans[-1].stop)
    parts: Sequence[Array | Strip] = (
        [data[span.start - top : span.stop - top] for span in spans]
        if isinstance(data, np.ndarray)
        else data
    )
    return [coder.code(span.start, part, step) for span, part in zip(spans, parts, strict=True)]


@dataclass(frozen=True, eq=False)
class Plan:
    coder: Coder
    forecast: Forecast
    #: The sample as one strip would be, and its variance and unmeasured error, summed likewise.
    sample: Outcome
    signal: float
    unmeasured: float
    #: Bands that are not constant, and the gap between neighbouring values of the stored type.
    n_varying: int
    spacing: float
    n_strips: int
    small: bool

    @property
    def setup(self) -> Setup:
        return self.coder.setup

    @property
    def layout(self) -> Layout:
        return self.setup.layout

    def totals(self, outcomes: Sequence[Outcome]) -> Totals:
        """For the whole cube, from a fair sample of its strips, or all."""
        _, _, n_sensed, _, energy, stray, n_fill, fill = np.mean(outcomes, axis=0) * self.n_strips
        sample = self.sample
        signal = self.signal * energy / sample.energy if sample.energy else energy
        # What no axis explains in the measurements is in step with what they missed.
        share = stray / sample.stray if sample.stray else n_sensed / max(1, sample.n_sensed)
        fill *= n_sensed / max(1, n_sensed + n_fill)
        return Totals(n_sensed * self.n_varying, signal, self.unmeasured * share, fill)

    def rounded(self, error: float, totals: Totals) -> float:
        """A squared error after the spectra are rounded to the stored type."""
        scale = totals.n_samples * self.spacing**2
        return scale * rounded_error(error / scale) if scale else error

    def expected_snr(self, outcomes: Sequence[Outcome]) -> float:
        totals = self.totals(outcomes)
        error = self.rounded(totals.unmeasured + sum(o.error for o in outcomes), totals)
        # Less than one wrong sample in the cube is exact.
        exact = error < 0.01 * self.spacing**2 or not totals.signal
        return math.inf if exact else 10 * math.log10(totals.signal / error)
