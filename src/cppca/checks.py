"""The limits on cubes, sensors and streams, and checks of what users pass."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.errors import InputError

MAX_ROWS = 1 << 28
MAX_COLUMNS = 1 << 17
MAX_BANDS = 1 << 12
MAX_ROW_SAMPLES = 1 << 25
MAX_SAMPLES = 1 << 40
MAX_SEED = (1 << 64) - 1
#: Of a seeded sensor: its matrices, and their entries in all, which take 256 MB.
MAX_PARTITIONS, MAX_MATRIX_ENTRIES = 1 << 14, 1 << 25
#: A stream's metadata, in bytes.
MAX_METADATA = 1 << 24
#: No step, offset or noise level in a stream is larger than this, so their squares are finite.
MAX_MAGNITUDE = 1e40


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


def whole_number(name: str, value: object, low: int, high: int) -> int:
    """Return `value` if it is an integer from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} is {value!r}; give a whole number from {low:,} to {high:,}.")
    return int(value)


def positive_number(name: str, value: object, high: float = math.inf) -> float:
    """Return `value` if it is a finite number above 0 and at most `high`."""
    real = isinstance(value, Real) and not isinstance(value, bool)
    number = float(value) if real else math.nan  # type: ignore[arg-type]
    if not (0 < number <= high and math.isfinite(number)):
        bound = f" and at most {high:g}" if math.isfinite(high) else ""
        raise InputError(f"{name} is {value!r}; give a number above 0{bound}.")
    return number


def real_array(name: str, value: Any) -> Array:
    """`value` as an array of real numbers that is not empty."""
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or not array.size:
        raise InputError(
            f"{name} must be an array of real numbers that is not empty, "
            f"not one of type {array.dtype} and shape {array.shape}."
        )
    return array
