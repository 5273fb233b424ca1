"""The named arrays of a container: HDF5, NetCDF, Zarr, MATLAB or a NumPy archive."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from cppca.arrays import Array
from cppca.cube.axes import kept_axes
from cppca.cube.metadata.fields import to_plain
from cppca.cube.metadata.text import number, numbers
from cppca.cube.stored import AxisView
from cppca.formats.description import SAMPLE_VALUED

#: Variables to write, as xarray takes them: (dimensions, values, attributes) by name.
Coordinates: TypeAlias = dict[str, tuple[tuple[str, ...], Any, dict[str, Any]]]
ROLES = ("rows", "cols", "bands")
_AXIS_KEYS = ("axis", "standard_name", "units", "_CoordinateAxisType")
_AXES = {
    "X": r"^x |projection_x_|longitude|degrees?_?e|geox|lon$",
    "Y": r"^y |projection_y_|latitude|degrees?_?n|geoy|lat$",
    "Z": r"^z |depth|height|altitude|pressure",
    "T": r"^t |time| since ",
}


@dataclass(eq=False)
class Variable:
    """A named array. `name` is its path in the container; `dimensions` may be empty.

    A series of images, one a band, is a variable too; `members` are those images.
    """

    name: str
    store: Any
    dimensions: tuple[str, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    members: tuple["Variable", ...] = ()

    def __post_init__(self) -> None:
        self.leaf = self.name.rpartition("/")[2]
        #: The path of the group that holds it, with a slash at the end unless it is the root.
        self.group = self.name.removesuffix(self.leaf)
        self.shape: tuple[int, ...] = tuple(self.store.shape)
        self.size = math.prod(self.shape)
        #: The number of axes, not counting those of length 1.
        self.rank = sum(size != 1 for size in self.shape)
        self.is_real: bool = self.store.dtype.kind in "biuf" and self.store.dtype.itemsize <= 8
        self.is_text = self.store.dtype.kind in "SUOT"

    def values(self) -> Array:
        return np.asarray(self.store[tuple(slice(0, size) for size in self.shape)])

    def texts(self) -> Array:
        """The values, with classic NetCDF's arrays of characters joined into strings."""
        values = self.values()
        if values.dtype != "S1" or not values.ndim or not values.size:
            return values
        return np.ascontiguousarray(values).view(f"S{values.shape[-1]}")[..., 0]

    def unpacked(self) -> Array:
        """A vector's values, scaled and offset, with NaN for its fill value."""
        stored = self.values().ravel()
        if (fill := number(self.attributes, "_FillValue")) is not None and (stored == fill).any():
            stored = np.where(stored == fill, np.nan, stored)
        scale, offset = (number(self.attributes, key) for key in ("scale_factor", "add_offset"))
        if scale is None and offset is None:
            return stored
        return np.asarray(stored.astype(float) * (scale or 1) + (offset or 0))

    @property
    def axis(self) -> str:
        """Which of CF's axes, "X", "Y", "Z" or "T", its attributes make it; or ""."""
        said = " ".join(str(self.attributes.get(key)) for key in _AXIS_KEYS).lower()
        return next((axis for axis, words in _AXES.items() if re.search(words, said)), "")

    def viewed(self, axes: Sequence[int | None]) -> "Variable":
        """With these of its axes, as `AxisView` takes them."""
        names = self.dimensions and tuple("" if i is None else self.dimensions[i] for i in axes)
        return replace(self, store=AxisView(self.store, axes), dimensions=names)

    def squeezed(self, rank: int) -> "Variable":
        """Without its axes of length 1, as far as it has more than `rank`."""
        axes = kept_axes(self.shape, self.dimensions, rank)
        return self if len(axes) == len(self.shape) else self.viewed(axes)


@dataclass
class Container:
    """A file's variables, each group's attributes ("" is the root's), and what is left out.

    `format` is "netcdf" or "zarr" if a copy in that format is to keep its names. Reading notes in
    `origins` what each variable became: a "field" of Metadata, a coordinate that is "made" from
    those, or something "carried"; and under which name.
    """

    variables: list[Variable]
    groups: dict[str, dict[str, Any]] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    format: str = ""
    origins: dict[tuple[str, str], Variable] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.groups = {name: self._plain(name, found) for name, found in self.groups.items()}
        plain = [replace(v, attributes=self._plain(v.name, v.attributes)) for v in self.variables]
        self.variables = list(map(_signed_as_stated, plain))

    def _plain(self, owner: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes as JSON values. Those that cannot be are named as left out."""
        kept = plain_attributes(attributes)
        lost = [key for key in map(str, attributes) if key not in kept]
        self.left_out += [f"the attribute {key} of {owner or 'the file'}" for key in lost]
        return kept


def without(mapping: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key not in keys}


def plain_attributes(attributes: Mapping[Any, Any]) -> dict[str, Any]:
    """Those of the attributes that JSON can hold."""
    kept: dict[str, Any] = {}
    for key, value in attributes.items():
        with suppress(ValueError):
            kept |= to_plain({key: value})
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
    store = AxisView(variable.store, range(len(variable.shape)), wanted)
    return replace(variable, store=store, attributes=attributes)
