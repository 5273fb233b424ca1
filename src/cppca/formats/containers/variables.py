"""The named arrays of a container: HDF5, NetCDF, Zarr, MATLAB or a NumPy archive."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.axes import kept_axes
from cppca.cube.metadata.attributes import SAMPLE_VALUED, number, numbers, plain_attributes
from cppca.cube.stored import View


@dataclass(frozen=True, eq=False)
class Variable:
    """A named array. `name` is its path in the container; `dimensions` may be empty.

    A series of images, one a band, is a variable too; `members` are those images.
    """

    name: str
    store: Any
    dimensions: tuple[str, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    members: tuple["Variable", ...] = ()

    @property
    def leaf(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def group(self) -> str:
        """The path of the group that holds it, with a slash at the end unless it is the root."""
        return self.name.removesuffix(self.leaf)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.store.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        """The number of axes, not counting those of length 1."""
        return sum(size != 1 for size in self.shape)

    @property
    def is_real(self) -> bool:
        return self.store.dtype.kind in "biuf" and self.store.dtype.itemsize <= 8

    @property
    def is_text(self) -> bool:
        return self.store.dtype.kind in "SUOT"

    def values(self) -> Array:
        return np.asarray(self.store[tuple(slice(0, size) for size in self.shape)])

    def texts(self) -> Array:
        """The values, with classic NetCDF's arrays of characters joined into strings."""
        values = self.values()
        if values.dtype != "S1" or not values.ndim or not values.size:
            return values
        return np.ascontiguousarray(values).view(f"S{values.shape[-1]}")[..., 0]

    def physical(self) -> Array:
        """A vector's values, unpacked, with NaN for its fill value."""
        stored = self.values().ravel()
        if (fill := number(self.attributes, "_FillValue")) is not None and (stored == fill).any():
            stored = np.where(stored == fill, np.nan, stored)
        scale, offset = (number(self.attributes, key) for key in ("scale_factor", "add_offset"))
        if scale is None and offset is None:
            return stored
        return np.asarray(stored.astype(float) * (scale or 1) + (offset or 0))

    def viewed(self, axes: Sequence[int | None]) -> "Variable":
        """With these of its axes, as `View` takes them."""
        names = self.dimensions and tuple("" if i is None else self.dimensions[i] for i in axes)
        return replace(self, store=View(self.store, axes), dimensions=names)

    def squeezed(self, rank: int) -> "Variable":
        """Without its axes of length 1, as far as it has more than `rank`."""
        axes = kept_axes(self.shape, self.dimensions, rank)
        return self if len(axes) == len(self.shape) else self.viewed(axes)


class Container:
    """A file's variables and each group's attributes ("" is the root's), as JSON values."""

    def __init__(
        self,
        variables: Sequence[Variable],
        groups: Mapping[str, Mapping[str, Any]] | None = None,
        left_out: Sequence[str] = (),
    ) -> None:
        self.left_out = list(left_out)
        self.groups = {name: self._plain(name, found) for name, found in (groups or {}).items()}
        self.variables = [
            _signed_as_stated(replace(v, attributes=self._plain(v.name, v.attributes)))
            for v in variables
        ]

    def _plain(self, owner: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
        kept = plain_attributes(attributes)
        lost = [key for key in map(str, attributes) if key not in kept]
        self.left_out += [f"the attribute {key} of {owner or 'the file'}" for key in lost]
        return kept


def _signed_as_stated(variable: Variable) -> Variable:
    """Classic NetCDF has only signed integers, and says `_Unsigned` of those that are not."""
    attributes, dtype = dict(variable.attributes), variable.store.dtype
    stated = str(attributes.pop("_Unsigned", "")).lower()
    if dtype.kind not in "iu" or stated not in ("true", "false"):
        return variable
    wanted = np.dtype(f"{'u' if stated == 'true' else 'i'}{dtype.itemsize}")
    low, span = int(np.iinfo(wanted).min), 1 << 8 * dtype.itemsize
    for key in SAMPLE_VALUED:
        if (values := numbers(attributes.get(key))) and all(isinstance(v, int) for v in values):
            wrapped = [(value - low) % span + low for value in values]
            attributes[key] = wrapped if len(wrapped) > 1 else wrapped[0]
    store = View(variable.store, range(len(variable.shape)), wanted)
    return replace(variable, store=store, attributes=attributes)
