"""The sensor's work on a block of rows: set aside what is invalid, and multiply."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.encoding.sample import Screen
from cppca.sensing.partitions import UNSENSED, multiply
from cppca.sensing.screening import screen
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
    rules: Screen
    #: What stands in for a band that has no valid sample in a strip.
    typical: Array

    def measure(
        self,
        first_row: int,
        block: Array,
        precision: type[np.floating[Any]],
        out: Array | None = None,
    ) -> Strip:
        n_rows, n_columns, _ = block.shape
        spectra, aside = screen(block, self.rules.nodata, self.rules.bad_bands, self.typical)
        assignment = self.sensor.assignment(first_row, n_rows, n_columns)
        if len(aside.fills):
            assignment.ravel()[aside.labels > 0] = UNSENSED
        offset = self.projection.offset.any()
        offsets = -self.projection.measured_offset.astype(precision) if offset else None
        values = multiply(spectra, assignment, self._matrices[precision], offsets, out)
        values = values.reshape(n_rows, n_columns, -1)
        return Strip(first_row, values, assignment, self.projection, None, aside)

    @cached_property
    def _matrices(self) -> dict[Any, Array]:
        double = self.sensor.weighted(self.projection.matrices)
        return {np.float64: double, np.float32: np.ascontiguousarray(double, np.float32)}
