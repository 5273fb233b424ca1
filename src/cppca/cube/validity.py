"""Which samples of a cube are invalid, and which of its bands are flagged bad."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

import numpy as np

from cppca.arrays import Array, convert
from cppca.cube.companions import VALIDITY, Companion
from cppca.cube.metadata import Metadata

# Floats this large are markers such as −3.4e38, declared or not, and their squares overflow.
_HUGE = 1e30
# Of adjacent markers, which bounds the time that a forged list takes.
_LONGEST_RUN = 256


@dataclass(frozen=True, eq=False)
class Validity:
    """What a cube declares. It holds no samples, so it can go to any worker with a strip."""

    metadata: Metadata = field(default_factory=Metadata)
    companions: Mapping[str, Companion] = field(default_factory=dict)
    #: Bands that an encoder found to be loud noise, and treats as flagged.
    junk_bands: tuple[int, ...] = ()

    @property
    def nodata(self) -> float | None:
        return self.metadata.nodata

    @cached_property
    def bad_bands(self) -> Array:
        """The indices of the flagged bands. Flags that call every band bad are ignored."""
        flags = self.metadata.good_bands
        flagged = np.flatnonzero(np.logical_not(flags) if flags and any(flags) else ())
        return np.union1d(flagged, np.array(self.junk_bands, np.int64))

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

    def markers(self, dtype: np.dtype[Any]) -> Array:
        """The values that mark a sample as invalid, in order."""
        declared = (self.nodata, *(self.metadata.missing_values or ()))
        return np.unique(np.array([value for value in declared if value is not None], dtype))

    def keep_valid(self, values: Array) -> None:
        """Bring decoded values into the valid range, and off any marker: towards 0, if they can."""
        dtype, (low, high) = values.dtype, self.metadata.valid_range or (None, None)
        ends = np.array([-np.inf if low is None else low, np.inf if high is None else high], float)
        if dtype.kind != "f":
            ends = np.array([np.ceil(ends[0]), np.floor(ends[1])])
        ends = convert(ends, dtype)
        if self.metadata.valid_range:
            np.clip(values, *ends, out=values)
        if (markers := self.markers(dtype)).size and (clashes := is_marker(values, markers)).any():
            own = values[clashes]
            moved = moved_off(own, markers, up := own <= 0)
            barred = ((moved > own) != up) | (moved < ends[0]) | (moved > ends[1])
            values[clashes] = np.where(barred, moved_off(own, markers, ~up), moved)


def is_marker(values: Array, markers: Array) -> Array:
    return values == markers[0] if len(markers) == 1 else np.isin(values, markers)


def moved_off(values: Array, markers: Array, up: Array) -> Array:
    """Each value moved up or down to the next of its type that is no marker. Integers wrap."""
    values, towards = values.copy(), np.where(up, np.inf, -np.inf)
    for _ in markers[:_LONGEST_RUN]:
        if not (on := is_marker(values, markers)).any():
            break
        if values.dtype.kind == "f":
            values[on] = np.nextafter(values[on], towards[on].astype(values.dtype))
        else:
            values[on] = np.where(up[on], values[on] + 1, values[on] - 1)
    return values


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
