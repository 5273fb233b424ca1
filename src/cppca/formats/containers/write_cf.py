"""All that a NetCDF file, a Zarr store or an xarray Dataset holds beside the cube's values.

A stream is not trusted, so names are sanitised: legal in those formats, and safe as paths.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array, slices
from cppca.cube.cube import AxisView, Cube, LazyArray
from cppca.cube.metadata import Metadata, float32_spelling, storable
from cppca.cube.metadata.position import MAP_KEYS
from cppca.cube.metadata.text import as_text
from cppca.formats import description
from cppca.formats.containers.position import position_coordinates
from cppca.formats.containers.variables import ROLES, Coordinates, plain_attributes, without
from cppca.formats.description import CODING, REFLECTANCE_SCALE, SAMPLE_VALUED, cf_attributes
from cppca.formats.registry import Output, arranged

CUBE = "cube"
CONVENTIONS = {"Conventions": "CF-1.8"}
#: The wavelengths as the source gave them, where they would not serve as an index.
STATED_WAVELENGTHS = "stated_wavelength"
CHUNK_BYTES = 1 << 22  # A limit on the memory for one write, and on a Zarr chunk.
_MAX_NAME = 200  # File systems and NetCDF take 255 bytes, and a name may still get a suffix.
# JSON has no such numbers, so they travel as text.
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
# Names that HDF5, NetCDF and Zarr keep for themselves.
_RESERVED = re.compile(
    r"CLASS|NAME|DIMENSION_LIST|REFERENCE_LIST|_Netcdf4[A-Za-z]*|_NCProperties|_nc3_strict"
    r"|_ARRAY_DIMENSIONS|_Unsigned|GDAL|zarr\.json"
)


class Naming(NamedTuple):
    """The names of a cube's (rows, cols, bands), and the paths of the variables that hold it.

    These have the dimensions `stored`, which are the cube's `axes`; None is an axis of length 1.
    `groups` has the attributes of each group.
    """

    dims: Sequence[str]
    paths: Sequence[str]
    stored: Sequence[str]
    axes: tuple[int | None, ...]
    groups: dict[str, dict[str, Any]]


class CubeVariable(NamedTuple):
    """A variable that holds these bands of the cube, with attributes besides the cube's."""

    name: str
    dims: tuple[str, ...]
    axes: tuple[int | None, ...]
    bands: slice
    attributes: dict[str, Any]

    def arranged(self, block: Array, dtype: np.dtype[Any]) -> Array:
        """Its part of some rows of the cube, contiguous in its own order."""
        block, shown = block[..., self.bands], [axis for axis in self.axes if axis is not None]
        shape = [1 if axis is None else block.shape[axis] for axis in self.axes]
        if shown == [2, 0, 1]:
            return arranged(block, "bsq", dtype).reshape(shape)
        stored = np.moveaxis(block, shown, range(len(shown)))
        return np.ascontiguousarray(stored, dtype).reshape(shape)


class Reordered(AxisView):
    """A companion's values with other axes. They are still read in strips of their own first."""

    def __init__(self, values: Any, axes: Sequence[int | None]) -> None:
        def fetch(key: tuple[slice, ...]) -> Any:
            return np.asarray(values[key[0]])[:, *key[1:]]

        super().__init__(LazyArray(values.shape, values.dtype, fetch), axes)
        self.strip_axis = axes.index(0)


class JSONText(str):
    """A nested attribute. NetCDF stores this text, and Zarr what it spells."""


class CFDataset(NamedTuple):
    """Each dimension's size, the cube's attributes, the other variables, and groups' attributes.

    The cube's dimensions come first, and the root group is "". Values have `shape` and `dtype`,
    and can be sliced along the first axis. They are the stored ones, not yet masked or scaled.
    """

    dims: dict[str, int]
    attributes: dict[str, Any]
    variables: Coordinates
    groups: dict[str, dict[str, Any]]
    cubes: Sequence[CubeVariable] = ()
    #: Whether the names are the source's own.
    is_own: bool = False


def label(shape: tuple[int, ...], metadata: Metadata) -> CFDataset:
    """Label a (rows, cols, bands) cube: y, x, and wavelength if it has them or else band."""
    band = "wavelength" if metadata.wavelengths else "band"
    attributes, coordinates = cf_attributes(metadata), Coordinates()
    units = {"units": metadata.wavelength_units} if metadata.wavelength_units else {}
    for name, values in (("wavelength", metadata.wavelengths), ("fwhm", metadata.fwhm)):
        if values:
            coordinates[name] = (band,), as_given(values), dict(units)
    if metadata.wavelengths and (index := _monotonic(coordinates[band][1])) is not None:
        coordinates[STATED_WAVELENGTHS] = coordinates[band]
        coordinates[band] = (band,), index, dict(units)
    if metadata.band_names:
        coordinates["band_name"] = (band,), np.array(metadata.band_names), {}
    if metadata.good_bands:
        coordinates["good_bands"] = (band,), np.array(metadata.good_bands, np.uint8), {}
    # CF has one scale and one offset for a whole variable, and tools apply whichever they find.
    uniform = all(len(set(values or ())) < 2 for values in (metadata.scales, metadata.offsets))
    scale, offset = as_given([(metadata.scales or [1])[0], (metadata.offsets or [0])[0]])
    for name, factors in (("band_scale", metadata.scales), ("band_offset", metadata.offsets)):
        if factors and not uniform:
            coordinates[name] = (band,), np.array(factors), {}
    coordinates |= position_coordinates(shape, metadata)
    stated = {
        "scale_factor": scale if metadata.scales and uniform else None,
        "add_offset": offset if metadata.offsets and uniform else None,
        REFLECTANCE_SCALE: metadata.reflectance_scale,
        "_FillValue": metadata.nodata,
        CODING: metadata.coding,
        "wavelength_units": None if metadata.wavelengths else metadata.wavelength_units,
        "grid_mapping": "spatial_ref" if "spatial_ref" in coordinates else None,
    }
    attributes = {k: v for k, v in (*attributes.items(), *stated.items()) if v is not None}
    return CFDataset(dict(zip(("y", "x", band), shape, strict=True)), attributes, coordinates, {})


def lay_out(cube: Cube | Output, own: Naming | None = None) -> CFDataset:
    """Name and describe a cube, its coordinates and its companions in the CF conventions."""
    metadata = cube.metadata
    usual, attributes, made, *_ = label(cube.shape, metadata)
    y, x, band = usual
    nested = {name: tags for name, tags in metadata.tags.items() if name and isinstance(tags, dict)}
    tags = {"": CONVENTIONS | _envi_keys(metadata) | without(metadata.tags, [*nested])} | nested
    dims, paths, stored, axes, tags = own or Naming([*usual], [CUBE], (band, y, x), (2, 0, 1), tags)
    sizes = dict(zip(dims, cube.shape, strict=True))
    sizes |= {name: 1 for name in stored if name not in sizes}
    renamed, roles = dict(zip(usual, dims, strict=True)), dict(zip(ROLES, dims, strict=True))
    variables = {
        renamed[name] if name in (y, x) else name: (tuple(renamed[n] for n in along), values, extra)
        for name, (along, values, extra) in made.items()
    }
    groups: dict[str, dict[str, Any]] = {"": {}}
    cubes: list[str] = []

    def dimension(name: str, size: int) -> str:
        taken = [*cubes, *dims, *groups, *(variables.keys() - sizes.keys())]
        name = roles.get(name) or _unused(legal(name), taken)
        while sizes.setdefault(name, size) != size:
            name = _unused(f"{name}_", taken)
        return name

    def group_at(names: Iterable[str]) -> str:
        path = ""
        for name in names:
            path = _unused(f"{path}/{legal(name)}".lstrip("/"), [*cubes, *variables, *sizes])
            groups.setdefault(path, {})
        return path

    def path_of(name: str) -> str:
        *parents, leaf = name.split("/")
        return f"{group_at(parents)}/{legal(leaf)}".lstrip("/")

    def add(name: str, along: tuple[str, ...], values: Any, details: Mapping[str, Any]) -> None:
        path = path_of(name)
        if along != (path,) or (path == band and path in made):  # Else it may replace our y or x.
            path = _unused(path, [*cubes, *variables, *groups, *sizes])
        variables[path] = along, values, typed(details, values.dtype)

    for name in paths:
        cubes.append(_unused(path_of(name), [*cubes, *variables, *groups, *sizes]))
    for name, companion in cube.companions.items():
        pairs = zip(companion.dims, companion.values.shape, strict=True)
        along = tuple(dimension(*pair) for pair in pairs)
        # A source's y or x replaces ours only if it says the same, and not in another unit.
        name += "_" * (name in made and not description.is_implied(companion, metadata))
        add(name, along, companion.values, plain_attributes(companion.attributes))
    for name, values in metadata.band_attributes.items():
        add(name, (dims[2],), as_array(list(values)), {})
    for name, entry in metadata.variables.items():
        details = entry.get("attributes", {})
        if "value" in entry:
            value = as_array(entry["value"])
            along = tuple(dimension(f"{name}_{i}", size) for i, size in enumerate(value.shape))
            add(name, along, value, details)
        elif name in variables:
            variables[name][2].update(typed(details, variables[name][1].dtype))
    for name, details in tags.items():
        groups[group_at(name.split("/")) if name else ""] |= typed(details)
    beside = [n for n, v in variables.items() if {*v[0]} <= {*dims} and (n in made or not own)]
    if listed := [name for name in beside if name not in dims and not re.search("[/ ]", name)]:
        stated = str(attributes.get("coordinates", "")).split() if own else []
        attributes["coordinates"] = " ".join(dict.fromkeys(stated + listed))
    used = {*stored, *(name for along, *_ in variables.values() for name in along)}
    sizes = {name: size for name, size in sizes.items() if name in used}
    parts = [slice(None)] if 2 in axes else slices(len(cubes), 1)
    held = [CubeVariable(n, tuple(stored), axes, p, {}) for n, p in zip(cubes, parts, strict=True)]
    return CFDataset(sizes, typed(attributes, cube.dtype), variables, groups, held, bool(own))


def strips(values: Any) -> Iterator[tuple[Any, Array]]:
    """A variable's values a few megabytes at a time, each with its index."""
    if not values.shape:
        yield (), values
        return
    axis = getattr(values, "strip_axis", 0)
    for part in slices(values.shape[axis], strip_shape(values)[axis]):
        key = (*[slice(None)] * axis, part) if axis else part
        yield key, np.asarray(values[key])


def strip_shape(values: Any) -> tuple[int, ...]:
    shape, axis = list(values.shape), getattr(values, "strip_axis", 0)
    if shape:
        row_bytes = math.prod(shape[:axis] + shape[axis + 1 :]) * values.dtype.itemsize
        shape[axis] = max(1, min(shape[axis], CHUNK_BYTES // max(1, row_bytes)))
    return tuple(shape)


def as_given(values: Sequence[float]) -> Array:
    """In single precision if the source's were, so that xarray selects and unpacks them alike."""
    return np.array(values, np.float32 if float32_spelling(values) else float)


def _monotonic(wavelengths: Array) -> Array | None:
    """Wavelengths with the 0 of unused bands interpolated, since it breaks selecting by them.

    Unused bands at either end lie far out, so that none is the nearest to a real wavelength.
    """
    used, steps = np.flatnonzero(wavelengths), np.diff(wavelengths)
    if not 1 < len(used) < len(wavelengths) or (steps > 0).all() or (steps < 0).all():
        return None
    known, bands = wavelengths[used], np.arange(len(wavelengths))
    index = np.interp(bands, used, known)
    direction = np.sign(known[-1] - known[0])
    for outside, side in ((used[0] - bands, -direction), (bands - used[-1], direction)):
        index += side * np.maximum(outside, 0) * np.abs(known).max()
    return np.asarray(index, wavelengths.dtype)


def typed(attributes: Mapping[str, Any], dtype: np.dtype[Any] | None = None) -> dict[str, Any]:
    """JSON attributes as text, NumPy numbers and vectors. `dtype` is their variable's."""
    converted: dict[str, Any] = {}
    for key, value in attributes.items():
        if value is None:
            continue
        items = value if isinstance(value, list) else [value]
        if key != "_FillValue" and any(isinstance(item, dict | list) for item in items):
            converted[legal(key)] = JSONText(json.dumps(value))
            continue
        array = np.array(value) if isinstance(value, np.generic) else as_array(value)
        is_sample = key in SAMPLE_VALUED and array.dtype.kind != "U"
        if is_sample and dtype is not None and dtype.kind in "iuf":
            given = array.ravel().tolist()
            whole = dtype.kind == "f" or array.dtype.kind != "f" or key == "_FillValue"
            if whole and all(storable(item, dtype) is not None for item in given):
                array = np.array(given, dtype).reshape(array.shape if len(given) > 1 else ())
        if key == "_FillValue" and (array.dtype != dtype or array.ndim):
            continue
        array = array if array.size else np.array(as_text(value))
        converted[legal(key)] = array.tolist() if array.dtype.kind == "U" else array[()]
    return converted


def as_array(value: Any) -> Array:
    """A JSON value as numbers if it is all numbers, and otherwise as text."""
    given = value if isinstance(value, list) else [value]
    items = [_NOT_FINITE.get(item, item) if isinstance(item, str) else item for item in given]
    if any(isinstance(item, int | float) for item in items):
        items = [np.nan if item is None else item for item in items]
    if not all(isinstance(item, int | float) for item in items):
        items = [v if isinstance(v, str) else "" if v is None else json.dumps(v) for v in given]
    array = np.array(items)
    array = array.astype({"b": "i1", "O": "f8"}.get(array.dtype.kind, array.dtype))
    return array if isinstance(value, list) else array.reshape(())


def _envi_keys(metadata: Metadata) -> dict[str, str]:
    """An ENVI header's other keys, less those that the grid mapping says."""
    said = MAP_KEYS if metadata.crs or not metadata.transform else ()
    return {k.replace(" ", "_"): v.strip("{}") for k, v in metadata.envi.items() if k not in said}


def legal(name: str) -> str:
    name = re.sub(r"^\W|[^\w .@+#-]| $", "_", name[:_MAX_NAME]) or "_"
    return f"{name}_source" if _RESERVED.fullmatch(name) else name


def _unused(name: str, taken: Iterable[str]) -> str:
    names = set(taken)
    while name in names:
        name += "_"
    return name
