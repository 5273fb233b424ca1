"""What netCDF puts in the samples that were never written, when a variable names no fill value."""

from dataclasses import replace
from typing import Any

import numpy as np

from cppca.cube.metadata import Metadata
from cppca.formats.containers.variables import Variable

# As in netCDF's own tools, every value of a byte is valid.
_DEFAULT_FILLS = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 15.0 * 2.0**119,
    "f8": 15.0 * 2.0**119,
}


def default_fill(dtype: np.dtype[Any]) -> float | None:
    return _DEFAULT_FILLS.get(dtype.str[1:])


def with_default_fill(variable: Variable) -> Variable:
    """With that value as no-data. A `_FillValue` of None records that the file did not state it."""
    fill, attributes = default_fill(variable.store.dtype), variable.attributes
    described = (attributes, *(member.attributes for member in variable.members))
    if fill is None or any({"_FillValue", "missing_value", "nodata"} & {*a} for a in described):
        return variable
    return replace(variable, attributes={**attributes, "_FillValue": None, "nodata": fill})


def is_default_fill(metadata: Metadata, dtype: np.dtype[Any]) -> bool:
    """Whether the no-data value was such a default, which a copy should not state either."""
    unstated = metadata.attributes.get("_FillValue", 0) is None
    return unstated and metadata.nodata is not None and metadata.nodata == default_fill(dtype)
