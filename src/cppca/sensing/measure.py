"""The sensor's work on a strip: each screened spectrum times its partition's matrix."""

import numpy as np

from cppca.arrays import Array
from cppca.screening.aside import SetAside
from cppca.sensing.partitions import UNSENSED, multiply
from cppca.sensing.strips import Projection, Strip


def measure_strip(
    first_row: int,
    spectra: Array,
    aside: SetAside,
    assignment: Array,
    projection: Projection,
    matrices: Array | None,
    out: Array | None = None,
) -> Strip:
    """Measure what `screen` gave. `assignment` is the pattern there; its fill becomes UNSENSED.

    `matrices` take stored spectra to the values of `projection`, and their type sets the
    precision. Without any, the values are the samples themselves.
    """
    fill = np.flatnonzero(aside.labels)
    assignment.ravel()[fill] = UNSENSED
    if matrices is None:
        values = spectra.astype(np.result_type(spectra.dtype, np.float32))
        values[fill] = 0
    else:
        centred = projection.offset.any()
        offsets = -projection.measured_offset.astype(matrices.dtype) if centred else None
        values = multiply(spectra, assignment, matrices, offsets, out)
    values = values.reshape(*assignment.shape, values.shape[1])
    return Strip(first_row, values, assignment, projection, None, aside)
