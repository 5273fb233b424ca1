"""Which samples of a cube are invalid, and which of its bands are flagged bad."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce

import numpy as np

from cppca.arrays import Array
from cppca.cube.companions import VALIDITY, Companion
from cppca.cube.metadata import Metadata

# Floats this large are markers such as −3.4e38, declared or not, and their squares overflow.
_HUGE = 1e30


@dataclass(frozen=True, eq=False)
class Validity:
    """What a cube declares. It holds no samples, so it can go to any worker with a strip."""

    metadata: Metadata = field(default_factory=Metadata)
    companions: Mapping[str, Companion] = field(default_factory=dict)

    @property
    def nodata(self) -> float | None:
        return self.metadata.nodata

    @cached_property
    def bad_bands(self) -> Array:
        """The indices of the flagged bands. Flags that call every band bad are ignored."""
        flags = self.metadata.good_bands
        return np.flatnonzero(np.logical_not(flags) if flags and any(flags) else ())

    def invalid_mask(self, first_row: int, block: Array) -> Array | None:
        """True at each invalid sample of some whole rows, or None if there are none.

        The mask has the block's shape, and is read-only.
        """
        metadata, rows = self.metadata, slice(first_row, first_row + len(block))
        masks = [
            np.atleast_3d(np.asarray(companion.values[rows]) == 0)
            for companion in self.companions.values()
            if companion.attributes.get(VALIDITY) in ("mask", "alpha")
            and companion.dims in (("rows", "cols"), ("rows", "cols", "bands"))
        ]
        if roles := metadata.band_attributes.get(VALIDITY):
            masks.append(np.array([role == "alpha" for role in roles]))
        if _may_be_invalid(block, self.nodata):
            masks.append(is_invalid(block, self.nodata))
        masks += [block == value for value in metadata.missing_values or ()]
        low, high = metadata.valid_range or (None, None)
        with np.errstate(over="ignore"):
            masks += [] if low is None else [block < low]
            masks += [] if high is None else [block > high]
        mask = reduce(np.logical_or, masks) if masks else np.False_
        return np.broadcast_to(mask, block.shape) if mask.any() else None


def is_invalid(values: Array, nodata: float | None = None) -> Array:
    """True where a value is no-data, NaN, infinite or a huge marker."""
    if values.dtype.kind != "f":
        return np.zeros(values.shape, bool) if nodata is None else np.equal(values, nodata)
    mask: Array = ~(np.abs(values) <= min(_HUGE, float(np.finfo(values.dtype).max)))
    if nodata is not None:
        mask |= values == nodata
    return mask


def _may_be_invalid(block: Array, nodata: float | None) -> bool:
    """A quick test of the lowest and highest value, which spares most strips a mask."""
    if block.dtype.kind != "f" and nodata is None:
        return False
    low, high = block.min().item(), block.max().item()
    return not (low >= -_HUGE and high <= _HUGE) or (nodata is not None and low <= nodata <= high)
