"""A plain cube as measurements of every band, so that what takes a stream takes it too."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cppca.cube.cube import Cube
from cppca.decoding.decode import DecodedCube
from cppca.decoding.fitting import Source
from cppca.inputs.open import open_input
from cppca.sensing.layout import Layout
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import Projection, Strip
from cppca.stream.container.mosaic import exact_strip


class CubeSource:
    """Reads a strip when it is asked for, and sets aside what a sensor would."""

    sensor_numbers: Sequence[int] | None = None

    def __init__(self, cube: Cube) -> None:
        n_bands = cube.shape[2]
        self._cube, self._validity = cube, cube.validity
        self.sensor = Sensor.seeded(n_bands, n_bands, 1, custom=np.eye(n_bands)[None])
        self._projection = Projection(np.eye(n_bands)[None], np.zeros(n_bands))
        self.layout = Layout(*cube.shape, cube.dtype, cube.flat, cube.metadata.to_json())
        self.spans: Sequence[range] = self.layout.strips()

    def strip(self, index: int) -> Strip:
        rows = self.spans[index]
        block = self._cube.read_rows(rows.start, rows.stop)
        errors = np.zeros(block.shape[:2])
        return exact_strip(rows.start, block, errors, self._validity, self._projection)


def source_of(
    given: Any, *, salvage: bool = False, stream: int | None = None
) -> tuple[Source, Cube]:
    """Any input as strips of measurements, and as the cube that says what they are of."""
    opened = open_input(given, salvage=salvage, verify=True, stream=stream)
    cube = opened if isinstance(opened, Cube) else DecodedCube(opened)
    return cube.decoder.source if isinstance(cube, DecodedCube) else CubeSource(cube), cube
