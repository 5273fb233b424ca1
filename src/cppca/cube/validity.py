"""What a cube says of its own samples: which are invalid, and which bands are bad."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from cppca.arrays import Array
from cppca.cube.companions import Companion, marked
from cppca.cube.metadata import Metadata


@dataclass(frozen=True, eq=False)
class Validity:
    """Unlike a cube it holds no samples, so it can go wherever a strip of them does."""

    metadata: Metadata
    companions: Mapping[str, Companion] = field(default_factory=dict)

    @property
    def nodata(self) -> float | None:
        return self.metadata.nodata

    @cached_property
    def bad_bands(self) -> Array:
        flags = self.metadata.good_bands
        # Flags that leave no good band say nothing.
        return np.flatnonzero(np.logical_not(flags) if flags and any(flags) else ())

    def marked(self, first_row: int, block: Array) -> Array | None:
        """The invalid samples of these rows, besides no-data and NaN."""
        return marked(self.metadata, self.companions, first_row, first_row + len(block), block)


# Floats this large are markers such as −3.4e38, declared or not, and their squares overflow.
_HUGE = 1e30


def invalid(values: Array, nodata: float | None) -> Array:
    """True where a sample is no-data, NaN, infinite or a huge marker."""
    if values.dtype.kind != "f":
        return np.zeros(values.shape, bool) if nodata is None else np.equal(values, nodata)
    mask: Array = ~(np.abs(values) <= min(_HUGE, float(np.finfo(values.dtype).max)))
    if nodata is not None:
        mask |= values == nodata
    return mask


def may_be_invalid(pixels: Array, nodata: float | None) -> bool:
    """A quick look at the range, which clears most strips."""
    if pixels.dtype.kind != "f" and nodata is None:
        return False
    low, high = pixels.min().item(), pixels.max().item()
    return not (low >= -_HUGE and high <= _HUGE) or (nodata is not None and low <= nodata <= high)
