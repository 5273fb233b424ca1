"""A plan for a stream: its setup, how its strips are coded, and what they say of its quality."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.cube.lazy import Cube
from cppca.encoding.acquisition import Acquisition, precision_for
from cppca.encoding.forecast import Forecast
from cppca.recovery.estimate import rounded_error
from cppca.sensing.layout import Layout
from cppca.sensing.strips import Strip
from cppca.stream.v1.payloads import pack_strip
from cppca.stream.v1.quantiser import FAINT
from cppca.stream.v1.setup import Setup

_WITNESSES = 10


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
    #: (measurements,): the sample's variance in each plane, if faint planes may be skipped.
    variances: Array | None = None

    def code(self, first_row: int, data: Array | Strip, step: float) -> tuple[bytes, Outcome]:
        precision = precision_for(self.peak, step)
        strip, energies = self._glance(first_row, data, precision, step) or self._measure(
            first_row, data, precision
        )
        if precision is np.float32 and not energies.max() < (2**22 * step) ** 2:
            strip, energies = self._measure(first_row, data, np.float64)  # Far beyond the sample.
        payload, errors = pack_strip(strip, energies, self.setup, step, self.flagged_step)
        outcome = self.outcome(step, len(payload), strip.n_sensed, errors, energies)
        if (fill := strip.aside.scenery(self.setup.layout.n_bands)).count:
            gaps = fill.mean - self.setup.sensor.unweighted(self.setup.projection.offset)
            gaps[strip.aside.constant_bands] = 0
            outcome = outcome._replace(n_fill=fill.count, fill=fill.count * float(gaps @ gaps))
        return payload, outcome

    def outcome(
        self, step: float, size: int, n_sensed: int, errors: Array, energies: Array
    ) -> Outcome:
        error, energy = errors @ self.gains, energies @ self.gains
        return Outcome(
            step, size, n_sensed, float(error), float(energy), float(energies[self._n_led :].sum())
        )

    def _measure(
        self, first_row: int, data: Array | Strip, precision: type[np.floating[Any]]
    ) -> tuple[Strip, Array]:
        if isinstance(data, Strip):
            strip = data.expressed_in(self.setup.projection, np.dtype(precision))
        else:
            assert self.acquisition
            strip = self.acquisition.measure(first_row, data, precision)
        return strip, _energies(strip)

    def _glance(
        self, first_row: int, data: Array | Strip, precision: type[np.floating[Any]], step: float
    ) -> tuple[Strip, Array] | None:
        """Measure only the planes that should be worth coding, and a few to vouch for the rest."""
        if self.variances is None or self.acquisition is None or isinstance(data, Strip):
            return None
        faint, n_planes = FAINT * step**2, len(self.variances)
        count = max(self._n_led, np.flatnonzero(self.variances > 0.9 * faint).max(initial=0) + 1)
        count += -(count + _WITNESSES) % 16  # Products are quickest in whole registers.
        witnesses = np.linspace(count, n_planes - 1, _WITNESSES).astype(int)
        if count + _WITNESSES > 0.75 * n_planes or not self.variances[witnesses].all():
            return None
        planes = np.concatenate([np.arange(count), witnesses])
        strip = self.acquisition.measure(first_row, data, precision, planes=planes)
        measured = _energies(strip)
        rest = self.variances[count:] * (measured[count:].sum() / self.variances[witnesses].sum())
        if not rest.max() <= faint * strip.n_sensed:
            return None
        return strip, np.concatenate([measured[:count], rest])

    @property
    def _n_led(self) -> int:
        return self.setup.projection.n_learned + len(self.setup.basis_axes)


def _energies(strip: Strip) -> Array:
    energies: Array = np.einsum("ij,ij->j", strip.vectors, strip.vectors).astype(np.float64)
    return energies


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

    def totals(self, outcomes: Sequence[Outcome], *, cautious: bool = True) -> Totals:
        """For the whole cube, from a fair sample of its strips, or all.

        Odd pixels that the sample missed count as error if `cautious`; a decoder may learn them.
        """
        _, _, n_sensed, _, energy, stray, n_fill, fill = np.mean(outcomes, axis=0) * self.n_strips
        sample = self.sample
        signal = self.signal * energy / sample.energy if sample.energy else energy
        # What no axis explains in the measurements is in step with what they missed.
        usual = n_sensed / max(1, sample.n_sensed)
        share = stray / sample.stray if sample.stray else usual
        share = share if cautious else min(share, usual)
        fill *= n_sensed / max(1, n_sensed + n_fill)
        return Totals(n_sensed * self.n_varying, signal, self.unmeasured * share, fill)

    def rounded(self, error: float, totals: Totals) -> float:
        """A squared error after the spectra are rounded to the stored type."""
        scale = totals.n_samples * self.spacing**2
        return scale * rounded_error(error / scale) if scale else error

    def expected_snr(self, outcomes: Sequence[Outcome], *, cautious: bool = True) -> float:
        totals = self.totals(outcomes, cautious=cautious)
        error = self.rounded(
            totals.unmeasured + self.n_strips * fmean(o.error for o in outcomes), totals
        )
        # Less than one wrong sample in the cube is exact.
        exact = error < 0.01 * self.spacing**2 or not totals.signal
        return math.inf if exact else 10 * math.log10(totals.signal / error)
