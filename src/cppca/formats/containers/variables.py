"""The named arrays of a container, which of them is the cube, and which of its axes are the bands.

A container is an HDF5, NetCDF or MATLAB file, a Zarr store or a NumPy archive.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.cube import axes
from cppca.cube.axes import kept_axes
from cppca.cube.cube import AxisView, stacked
from cppca.cube.metadata import to_plain
from cppca.cube.metadata.text import as_text, number, numbers
from cppca.errors import FileError, NotACubeError
from cppca.formats.bands import UNITS, field_of, names_a_time, natural_key, normal_name, series_name
from cppca.formats.description import SAMPLE_VALUED

_AXIS_KEYS = ("axis", "standard_name", "units", "_CoordinateAxisType")
_AXES = {
    "X": r"^x |projection_x_|longitude|degrees?_?e|geox|lon$",
    "Y": r"^y |projection_y_|latitude|degrees?_?n|geoy|lat$",
    "Z": r"^z |depth|height|altitude|pressure",
    "T": r"^t |time| since ",
}
_USUAL_NAMES = ("cube", "Reflectance_Data")
# Words in the names of arrays that describe a cube, and are not one.
_ANCILLARY = re.compile(
    r"mask|flag|quality|uncertaint|preview|quicklook|thumbnail|label|ground_?truth|latitude"
    r"|longitude|(^|_)(rgb|qa|qc|gt|glt|unc|err|errors?|lat|lon|bounds|bnds)(_|\d|$)"
)
_AXES_KEYS = ("dimension_labels", "dimensionnames", "dimension_names", "dimensions", "dims", "axes")
_COLOUR_PLANES = 4  # An array with no more along one axis may be a picture or a few maps.
_MAX_LISTED = 20  # So many candidates keep an error message readable.


@dataclass(eq=False)
class Variable:
    """A named array. `name` is its path in the container; `dimensions` may be empty.

    A series of images, one a band, is a variable too; `members` are those images.
    """

    name: str
    store: Any
    dimensions: tuple[str, ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    members: tuple["Variable", ...] = ()
    #: In writing, its dimensions in the file, which may add or lack some of length 1.
    order: Sequence[str] = ()
    #: In writing, the bands of the cube that it holds, whose values come later.
    bands: slice | None = None
    #: In reading, the key in `write_cf.described` of what it has become.
    kept_as: str = ""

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
    """A file's variables, each group's attributes ("" is the root's), and what is left out."""

    variables: list[Variable]
    groups: dict[str, dict[str, Any]] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    format: str = ""  # "netcdf" or "zarr", if a copy in that format is to keep its names.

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


def without(mapping: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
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


def find_cube(path: Path, container: Container, name: str | None) -> Variable:
    """The variable that the user names, or else the only one that can be the cube."""
    arrays = [v for v in container.variables if v.is_real or v.store.dtype.kind == "c"]
    series = find_series(arrays)
    listed = _candidates(arrays, series)
    if name is None:
        usual = [v for v in container.variables if v.leaf in _USUAL_NAMES]
        has_volume = any(variable.rank > 2 for variable in listed)
        found = [v for v in usual if len(v.shape) > 1 + has_volume] or _preferred(listed, container)
        problem = "holds several cubes" if found else "holds no 2-D or 3-D array of real numbers"
    else:
        named = [*container.variables, *series]
        found = [v for v in named if name.strip("/") in (v.name, v.name.replace("/", "."))]
        found = found or [v for v in named if name in (v.leaf, v.leaf.strip("*_"))]
        problem = f"has {'several variables' if found else 'no variable'} named {name!r}"
    if len(found) == 1:
        return found[0]
    listing = ", ".join(f"{variable.name} {variable.shape}" for variable in listed[:_MAX_LISTED])
    if not listed:
        raise NotACubeError(f"{path} {problem}; check that it is the right file.")
    raise FileError(f"{path} {problem}; choose with --variable (variable= in Python): {listing}.")


def find_series(variables: Sequence[Variable]) -> list[Variable]:
    """Images with numbered names, or with a wavelength each, stacked as bands."""
    numbered: dict[tuple[Any, ...], list[Variable]] = defaultdict(list)
    others: dict[tuple[Any, ...], list[Variable]] = defaultdict(list)
    for variable in variables:
        if variable.rank == 2 and variable.is_real:
            image = variable.squeezed(2)
            numbered[series_name(image.name), image.shape, image.dimensions].append(image)
    series = []
    for (name, *layout), images in numbered.items():
        if len(images) > 1:
            series.append(_stack(name, sorted(images, key=lambda v: natural_key(v.name))))
        elif _wavelength(images[0]):
            others[f"{images[0].group}*", *layout].append(images[0])
    for (name, *_), images in others.items():
        series += [_stack(name, sorted(images, key=_wavelength))] if len(images) > 1 else []
    return series


def named(cube: Variable, container: Container) -> Variable:
    """With the names of axes that an attribute of it or its group lists, if it has none."""
    for attributes in (cube.attributes, container.groups.get(cube.group.rstrip("/"), {})):
        stated = {normal_name(key): as_text(value) for key, value in attributes.items()}
        for key in _AXES_KEYS if not any(cube.dimensions) else ():
            names = re.findall(r"[A-Za-z]\w*|\.", stated.get(key, ""))
            names = list(names[0]) if len(names) == 1 else names  # Such as "CYX".
            if len(names) == len(cube.shape):
                return replace(cube, dimensions=tuple(name.strip(".") for name in names))
    return cube


def find_order(cube: Variable, container: Container, given: axes.Axes = None) -> axes.Order:
    """The user's order; or that of the dimension names; or what the rest of the file implies."""
    axes.check_rank(cube.shape)
    stated = {normal_name(key): value for key, value in cube.attributes.items()}
    if given:
        return axes.parse_axes(given, cube.shape)
    names = list(named(cube, container).dimensions or [""] * len(cube.shape))
    for vector in container.variables:  # A coordinate's attributes count before its name.
        if vector.dimensions == (vector.leaf,) and vector.leaf in names:
            role = "bands" if is_spectral(vector) else {"Y": "rows", "X": "cols"}.get(vector.axis)
            names[names.index(vector.leaf)] = role or vector.leaf
    if any(map(axes.is_band_name, names)) or axes.names_an_image(names):
        return axes.order_from_names(names)
    lengths = set(_wavelength_counts(container, cube))
    last = len(names) - 1
    fitting = [axis for axis in (last, *range(last)) if cube.shape[axis] in lengths]
    interleave = str(stated.get("interleave")).lower()
    order = axes.INTERLEAVE_ORDERS.get(interleave) if last == 2 else None
    if order and (order[2] in fitting or not fitting):  # NEON's is untrue.
        return order
    grids = {v.shape for v in container.variables if re.match(r"lat(itude)?$", v.leaf.lower())}
    fitting += [i for i in (2, 0, 1) if last == 2 and cube.shape[:i] + cube.shape[i + 1 :] in grids]
    if fitting:
        names[fitting[0]] = "bands"
    return axes.order_from_names(names)


def is_spectral(vector: Variable) -> bool:
    """Whether a vector holds wavelengths, going by its name or by what it says of itself."""
    described = "wavelength" in str(vector.attributes.get("standard_name"))
    units = str(vector.attributes.get("units")).strip()
    # A microscope's x, y and z have the units of wavelengths too.
    is_spatial = any(axes.names_an_image([vector.leaf, other]) for other in "xy")
    is_spatial |= bool(vector.axis) or names_a_time(vector.leaf)
    in_units = vector.dimensions == (vector.leaf,) and bool(re.fullmatch(UNITS, units, re.I))
    return field_of(vector.leaf) == "wavelengths" or described or (in_units and not is_spatial)


def _candidates(arrays: Sequence[Variable], series: Sequence[Variable]) -> list[Variable]:
    """The arrays of the most cube-like kind that the file has."""
    referred = {
        word
        for variable in arrays
        for key in ("coordinates", "ancillary_variables", "bounds")
        for word in str(variable.attributes.get(key, "")).split()
    }

    def primary(variables: Sequence[Variable]) -> list[Variable]:
        return [
            v
            for v in variables
            if v.leaf not in referred and "flag_masks" not in v.attributes
            if v.store.dtype.kind != "b" and not _ANCILLARY.search(normal_name(v.leaf))
        ]

    volumes = [variable for variable in arrays if variable.rank > 2]
    members = {member.name for variable in series for member in variable.members}
    flat = (variable for variable in arrays if variable.name not in members and variable.rank < 3)
    planes = [variable for variable in flat if variable.rank == 2 or len(variable.shape) > 2]
    cubes = primary(volumes)
    if all(map(_is_thin, cubes)):
        cubes += primary(series)
    if cubes and all(map(_is_thin, cubes)):  # A picture does not outrank a larger table of spectra.
        cubes += [v for v in primary(planes) if v.size > max(cube.size for cube in cubes)]
    if not cubes and volumes:
        cubes = volumes + [v for v in primary(planes) if v.size * _COLOUR_PLANES > volumes[0].size]
    return cubes or [v for v in primary(planes) if len(v.shape) > 2] or primary(planes) or planes


def _preferred(candidates: Sequence[Variable], container: Container) -> list[Variable]:
    """The largest candidate, if the others cannot be cubes of spectra; or else all of them."""
    if len(candidates) < 2:
        return list(candidates)
    *others, largest = sorted(candidates, key=lambda variable: variable.size)

    def fits(variable: Variable) -> bool:
        return bool(set(variable.shape) & set(_wavelength_counts(container, variable)))

    def outranked(other: Variable) -> bool:
        slighter = largest.rank > 2 and _is_thin(other) and not _is_thin(largest)
        return other.size < largest.size and not fits(other) and (slighter or fits(largest))

    return [largest] if all(map(outranked, others)) else list(candidates)


def _is_thin(variable: Variable) -> bool:
    return min(variable.squeezed(3).shape) <= _COLOUR_PLANES


def _wavelength_counts(container: Container, cube: Variable) -> Iterator[int]:
    """The length of each list of wavelengths that could be this variable's."""
    yield from (v.size for v in container.variables if v.rank == 1 and v.is_real and is_spectral(v))
    above = [found for name, found in container.groups.items() if cube.name.startswith(name)]
    for attributes in (cube.attributes, *above):
        for key, value in attributes.items():
            if field_of(key) == "wavelengths" and len(values := numbers(value) or ()) > 1:
                yield len(values)


def _wavelength(image: Variable) -> float:
    keys = (key for key in image.attributes if field_of(key) == "wavelengths")
    return number(image.attributes, *keys) or 0


def _stack(name: str, images: Sequence[Variable]) -> Variable:
    store = stacked([image.store for image in images])
    return Variable(name, store, ("bands", *(images[0].dimensions or ("", ""))), {}, tuple(images))
