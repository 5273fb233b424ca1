"""The array type that signatures use, and the limits on a cube's size."""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from cppca.errors import InputError

Array: TypeAlias = npt.NDArray[Any]

MAX_ROWS = 1 << 28
MAX_COLUMNS = 1 << 17
MAX_BANDS = 1 << 12
MAX_ROW_SAMPLES = 1 << 25
MAX_SAMPLES = 1 << 40


def check_cube(shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    """Refuse a (rows, cols, bands) cube that is empty, not real, or past the limits."""
    if dtype.kind not in "iuf" or dtype.itemsize > 8:
        raise InputError(
            f"The data type is {dtype}; convert the cube to real integers or floats first."
        )
    rows, columns, bands = shape
    if min(shape) < 1:
        raise InputError(f"The cube is empty (shape {shape}); give at least one pixel and band.")
    for name, size, limit in (
        ("rows", rows, MAX_ROWS),
        ("columns", columns, MAX_COLUMNS),
        ("bands", bands, MAX_BANDS),
        ("samples in a row", columns * bands, MAX_ROW_SAMPLES),
        ("samples", rows * columns * bands, MAX_SAMPLES),
    ):
        if size > limit:
            raise InputError(
                f"The cube has {size:,} {name} and the limit is {limit:,}. "
                "Check that the axes are (rows, cols, bands), or split the cube."
            )
