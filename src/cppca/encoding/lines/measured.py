"""Lossy strips of the values that a sensor's hardware measured itself."""

from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.checks import real_array
from cppca.cube.validity import is_invalid
from cppca.decoding.camera_files import likeliest
from cppca.encoding.lines.lossy import LossyLines
from cppca.encoding.lines.setups import StripBudget
from cppca.encoding.lines.tiling import CodedTile
from cppca.encoding.lossy.plan import ScenePlan
from cppca.encoding.scoring import TileCost
from cppca.encoding.spool import TileEncoder
from cppca.errors import InputError
from cppca.recovery.statistics import Statistics
from cppca.screening.aside import SetAside
from cppca.sensing.measurements import Measurements
from cppca.sensing.partitions import UNSENSED, multiply
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import Strip


class MeasuredLines(LossyLines):
    """The values are those of one of the `sensors`. Integers are the last one's, times `scale`."""

    def __init__(self, sensors: list[Sensor], scale: float, *others: Any) -> None:
        super().__init__(sensors[-1], *others)
        self._sensors, self._scale = sensors, scale
        self.dtype = np.dtype(np.float64)
        self._line_shape = self._layout.n_columns, self.sensor.n_measurements

    def checked(self, lines: Any) -> Array:
        values = real_array("lines", lines)
        lost = np.ma.getmask(lines) | is_invalid(values, self._validity.nodata)
        if values.dtype.kind in "iu":
            if np.iinfo(values.dtype).max < self._scale:
                raise InputError(
                    f"Integers are taken for sums of the fixed-point matrices, whose scale of "
                    f"{self._scale:g} is too large for {values.dtype}; give wider sums, or floats."
                )
            self._sensors, values = self._sensors[-1:], values / self._scale
        return super().checked(np.where(lost, np.nan, values))

    def code(self, first_row: int, block: Array, budget: StripBudget) -> list[CodedTile]:
        if not self.encoder and len(self._sensors) > 1:
            taken = (
                Measurements.from_sensor(block, sensor, noise_variance=sensor.noise_variance)
                for sensor in self._sensors
            )
            self.sensor = likeliest(list(taken)).sensor
        return super().code(first_row, block, budget)

    def _plan(self) -> ScenePlan:
        first_row, lines = self._latest()
        strip = self._strip(first_row, 0, lines)
        model = self._given or self._fitted(Statistics.of(strip))
        return ScenePlan.of_model(model, self._layout, self.sensor, np.abs(strip.values).max())

    def _cut(self, encoder: TileEncoder, step: float) -> list[CodedTile]:
        def code(rows: range, columns: range, values: Array, step: float) -> tuple[bytes, TileCost]:
            return encoder.code(rows, columns, self._strip(rows.start, columns.start, values), step)

        return self._tiler.cut(code, *self._recent[-1], step)

    def _strip(self, first_row: int, first_column: int, values: Array) -> Strip:
        """As orthonormal matrices would have given them. A pixel with a NaN is lost."""
        sensor, lost = self.sensor, np.asarray(np.isnan(values).any(axis=2))
        pattern = sensor.assignment(first_row, len(lost), first_column + lost.shape[1])
        assignment = np.where(lost, UNSENSED, pattern[:, first_column:])
        values, aside = np.where(lost[..., None], 0, values), SetAside()
        if not sensor.orthonormal:
            vectors = values.reshape(lost.size, -1)
            values = multiply(vectors, assignment, sensor.unmixing).reshape(values.shape)
        if lost.any():
            nothing = np.full((1, sensor.n_bands), np.nan, self._layout.dtype)
            aside = SetAside(nothing, lost.ravel().view(np.uint8))
        return Strip(first_row, values, assignment, sensor.projection, aside=aside)
