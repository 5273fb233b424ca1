"""The sensor's work on a block of rows: set aside what is invalid, and multiply."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.validity import Validity
from cppca.screening.aside import SetAside, screen
from cppca.sensing.partitions import UNSENSED, multiply
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import Projection, Strip


def precision_for(peak: float, resolution: float) -> type[np.floating[Any]]:
    """Single precision if it resolves `resolution` in values up to `peak`, with room to spare."""
    fits = peak < resolution * 2**14 and resolution > 1e-12 and peak < 1e12
    return np.float32 if fits else np.float64


@dataclass(frozen=True, eq=False)
class Acquisition:
    """Measures spectra with a sensor, in the basis of `projection`."""

    sensor: Sensor
    projection: Projection
    validity: Validity
    #: What stands in for a band that has no valid sample in a strip.
    typical: Array

    def screen(self, block: Array, marked: Array | None) -> tuple[Array, SetAside]:
        validity = self.validity
        return screen(block, marked, validity.bad_bands, self.typical)

    def measure(
        self,
        first_row: int,
        spectra: Array,
        aside: SetAside,
        assignment: Array,
        precision: type[np.floating[Any]],
    ) -> Strip:
        """Of screened spectra. `assignment` is the sensor's pattern there, and loses the fill."""
        assignment.ravel()[np.flatnonzero(aside.labels)] = UNSENSED
        offset = self.projection.offset.any()
        offsets = -self.projection.measured_offset.astype(precision) if offset else None
        values = multiply(spectra, assignment, self._matrices[precision], offsets)
        values = values.reshape(*assignment.shape, -1)
        return Strip(first_row, values, assignment, self.projection, None, aside)

    def strip(self, first_row: int, block: Array) -> Strip:
        """Screen whole rows and measure them."""
        spectra, aside = self.screen(block, self.validity.invalid_mask(first_row, block))
        assignment = self.sensor.assignment(first_row, *block.shape[:2])
        return self.measure(first_row, spectra, aside, assignment, np.float64)

    @cached_property
    def _matrices(self) -> dict[Any, Array]:
        double = self.sensor.weighted(self.projection.matrices)
        return {np.float64: double, np.float32: np.ascontiguousarray(double, np.float32)}
