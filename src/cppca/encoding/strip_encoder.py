"""Rows, or their measurements, to the payload of a lossy strip."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.encoding.acquisition import Acquisition, precision_for
from cppca.sensing.strips import Strip
from cppca.stream.v1.payloads import pack_strip
from cppca.stream.v1.setup import Setup


class StripCost(NamedTuple):
    step: float
    size: int
    n_sensed: int
    #: What quantising adds to the squared error of the spectra.
    error: float
    #: The summed squares of the planes that follow no axis.
    stray: float


@dataclass(frozen=True, eq=False)
class StripEncoder:
    """All that a worker needs."""

    setup: Setup
    #: How spectra are measured; None if the input is measurements already.
    acquisition: Acquisition | None
    #: The largest magnitude in the sample.
    peak: float
    #: (measurements,): squared error in a spectrum per unit of squared error in each plane.
    gains: Array
    flagged_step: float

    def code(self, first_row: int, data: Array | Strip, step: float) -> tuple[bytes, StripCost]:
        precision = precision_for(self.peak, step)
        for attempt in (precision, np.float64):  # A strip may lie far beyond the sample.
            if isinstance(data, Strip):
                strip = data.expressed_in(self.setup.projection, np.dtype(attempt))
            else:
                assert self.acquisition
                strip = self.acquisition.measure(first_row, data, attempt)
            energies = np.einsum("ij,ij->j", strip.vectors, strip.vectors).astype(np.float64)
            if attempt is np.float64 or energies.max() < (2**22 * step) ** 2:
                break
        payload, errors = pack_strip(strip, energies, self.setup, step, self.flagged_step)
        n_led = self.setup.projection.n_learned + len(self.setup.basis_axes)
        error, stray = float(errors @ self.gains), float(energies[n_led:].sum())
        return payload, StripCost(step, len(payload), strip.n_sensed, error, stray)
