"""A plain cube as measurements of every band, so that what takes a stream takes it too."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cppca.cube.lazy import Cube
from cppca.decoding.cubes import DecodedCube
from cppca.decoding.fitting import Source
from cppca.decoding.inputs import open_input
from cppca.sensing.layout import Layout
from cppca.sensing.partitions import UNSENSED
from cppca.sensing.screening import screen
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import Projection, Strip


class CubeSource:
    """Reads a strip when it is asked for, and sets aside what a sensor would."""

    sensor_numbers: Sequence[int] | None = None

    def __init__(self, cube: Cube) -> None:
        n_bands, flags = cube.shape[2], cube.metadata.good_bands
        self._cube = cube
        self._bad_bands = np.flatnonzero(np.logical_not(flags) if flags and any(flags) else ())
        self.sensor = Sensor.seeded(n_bands, n_bands, 1, custom=np.eye(n_bands)[None])
        self._projection = Projection(np.eye(n_bands)[None], np.zeros(n_bands))
        self.layout = Layout(*cube.shape, cube.dtype, cube.flat, cube.metadata.to_json())
        self.spans: Sequence[range] = self.layout.strips()

    def strip(self, index: int) -> Strip:
        cube, rows = self._cube, self.spans[index]
        block = cube.read_rows(rows.start, rows.stop)
        marked = cube.marked(rows.start, rows.stop, block)
        spectra, aside = screen(block, cube.metadata.nodata, self._bad_bands, marked=marked)
        assignment = np.zeros(block.shape[:2], np.int16)
        assignment.ravel()[np.flatnonzero(aside.labels)] = UNSENSED
        values = spectra.reshape(block.shape).astype(np.result_type(cube.dtype, np.float32))
        return Strip(rows.start, values, assignment, self._projection, None, aside)


def source_of(given: Any, *, salvage: bool = False) -> tuple[Source, Cube]:
    """Any input as strips of measurements, and as the cube that says what they are of."""
    opened = open_input(given, salvage=salvage, verify=True)
    cube = opened if isinstance(opened, Cube) else DecodedCube(opened)
    return cube.fitted.source if isinstance(cube, DecodedCube) else CubeSource(cube), cube
