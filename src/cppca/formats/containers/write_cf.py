"""All that a NetCDF file, a Zarr store or an xarray Dataset holds beside the cube's values.

A stream is not trusted, so every name is made one that those formats take, and is safe as a path.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.cube.companions import Companion
from cppca.cube.metadata import Metadata
from cppca.cube.metadata.attributes import NOT_FINITE, SAMPLE_VALUED, as_text, plain_attributes
from cppca.cube.metadata.checks import storable
from cppca.cube.metadata.window import SPATIAL_KEYS
from cppca.formats.containers.labels import CONVENTIONS, Coordinates, label

CUBE = "cube"
_STRIP_BYTES = 1 << 22
# Names that HDF5, NetCDF and Zarr keep for themselves.
_RESERVED = re.compile(
    r"CLASS|NAME|DIMENSION_LIST|REFERENCE_LIST|_Netcdf4[A-Za-z]*|_NCProperties|_nc3_strict"
    r"|_ARRAY_DIMENSIONS|_CRS|_Unsigned|GDAL|zarr\.json"
)


class Dataset(NamedTuple):
    """`variables` are (dimensions, values, attributes) by path; `groups` are attributes by path.

    The root group is "". Values have `shape` and `dtype`, and can be sliced along the first axis.
    """

    dims: tuple[str, str, str]
    attributes: dict[str, Any]
    variables: Coordinates
    groups: dict[str, dict[str, Any]]

    @property
    def sizes(self) -> dict[str, int]:
        """The length of every dimension of the variables."""
        pairs = (zip(dims, v.shape, strict=True) for dims, v, _ in self.variables.values())
        return {name: size for pair in pairs for name, size in pair}


def lay_out(
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    metadata: Metadata,
    companions: Mapping[str, Companion],
) -> Dataset:
    """Name and describe a cube, its coordinates and its companions in the CF conventions."""
    dims, variables, attributes = label(shape, metadata)
    nested = {name: tags for name, tags in metadata.tags.items() if isinstance(tags, dict)}
    own = {key: value for key, value in metadata.tags.items() if key not in nested}
    groups = {"": typed(CONVENTIONS | _envi_keys(metadata) | own)}
    sizes = dict(zip(dims, shape, strict=True))
    roles = dict(zip(("rows", "cols", "bands"), dims, strict=True))

    def dimension(name: str, size: int) -> str:
        taken = [CUBE, *dims, *groups, *(variables.keys() - sizes.keys())]
        name = roles.get(name) or _unused(_legal(name), taken)
        while sizes.setdefault(name, size) != size:
            name = _unused(f"{name}_", taken)
        return name

    def group_at(names: Iterable[str]) -> str:
        path = ""
        for name in names:
            path = _unused(f"{path}/{_legal(name)}".lstrip("/"), [CUBE, *variables, *sizes])
            groups.setdefault(path, {})
        return path

    def add(name: str, axes: tuple[str, ...], values: Any, details: Mapping[str, Any]) -> None:
        *parents, leaf = name.split("/")
        group = group_at(parents)
        path = f"{group}/{_legal(leaf)}".lstrip("/")
        if axes != (path,) or path == dims[2] == "wavelength":  # Or it is the source's own y or x.
            path = _unused(path, [CUBE, *variables, *groups, *([] if group else sizes)])
        variables[path] = axes, values, typed(details, values.dtype)

    for name, companion in companions.items():
        pairs = zip(companion.dims, companion.values.shape, strict=True)
        axes = tuple(dimension(*pair) for pair in pairs)
        add(name, axes, companion.values, plain_attributes(companion.attributes))
    for name, values in metadata.band_attributes.items():
        add(name, dims[2:], _array(list(values)), {})
    for name, entry in metadata.variables.items():
        details = entry.get("attributes", {})
        if "value" in entry:
            value = _array(entry["value"])
            axes = tuple(dimension(f"{name}_{i}", size) for i, size in enumerate(value.shape))
            add(name, axes, value, details)
        elif name in variables:
            variables[name][2].update(typed(details, variables[name][1].dtype))
    for name, tags in nested.items():
        groups[group_at(name.split("/"))] |= typed(tags)
    beside = [n for n, v in variables.items() if n not in dims and {*v[0]} <= {*dims}]
    if listed := " ".join(name for name in beside if not re.search("[/ ]", name)):
        attributes["coordinates"] = listed
    return Dataset(dims, typed(attributes, dtype), variables, groups)


def strips(values: Any) -> Iterator[tuple[Any, Array]]:
    """A variable's values a few megabytes at a time, each with its index."""
    if not values.shape:
        yield (), values
        return
    height = strip_height(values)
    for top in range(0, values.shape[0], height):
        part = slice(top, min(top + height, values.shape[0]))
        yield part, np.asarray(values[part])


def strip_height(values: Any) -> int:
    row_bytes = int(np.prod(values.shape[1:])) * max(1, values.dtype.itemsize)
    return int(max(1, min(values.shape[0], _STRIP_BYTES // max(1, row_bytes))))


def typed(attributes: Mapping[str, Any], dtype: np.dtype[Any] | None = None) -> dict[str, Any]:
    """JSON attributes as text, NumPy numbers and vectors. `dtype` is their variable's."""
    converted = {}
    for key, value in attributes.items():
        if value is None:
            continue
        array = np.array(value) if isinstance(value, np.generic) else _array(value)
        if dtype is not None and key in SAMPLE_VALUED and "U" not in (array.dtype.kind, dtype.kind):
            given = array.ravel().tolist()
            whole = dtype.kind == "f" or array.dtype.kind != "f" or key == "_FillValue"
            if whole and all(storable(item, dtype) is not None for item in given):
                array = np.array(given, dtype).reshape(array.shape if len(given) > 1 else ())
        if key == "_FillValue" and (array.dtype != dtype or array.ndim):
            continue
        array = np.array(as_text(value)) if array.ndim > 1 or not array.size else array
        converted[_legal(key)] = array.tolist() if array.dtype.kind == "U" else array[()]
    return converted


def _array(value: Any) -> Array:
    """A JSON value as numbers if it is all numbers, and otherwise as text."""
    items = value if isinstance(value, list) else [value]
    items = [NOT_FINITE.get(item, item) if isinstance(item, str) else item for item in items]
    if any(isinstance(item, int | float) for item in items):
        items = [np.nan if item is None else item for item in items]
    if not all(isinstance(item, int | float) for item in items):
        given = value if isinstance(value, list) else [value]
        items = [item if isinstance(item, str) else _spelled(item) for item in given]
    array = np.array(items)
    array = array.astype({"b": "i1", "O": "f8"}.get(array.dtype.kind, array.dtype))
    return array if isinstance(value, list) else array.reshape(())


def _spelled(value: Any) -> str:
    return "" if value is None else json.dumps(value)


def _envi_keys(metadata: Metadata) -> dict[str, str]:
    """An ENVI header's other keys, less those that the grid mapping says."""
    placed = metadata.crs or not metadata.transform
    return {
        key.replace(" ", "_"): value.strip("{}")
        for key, value in metadata.envi.items()
        if not (placed and key in SPATIAL_KEYS[:4])
    }


def _legal(name: str) -> str:
    name = re.sub(r"^\W|[^\w .@+#-]| $", "_", name[:200]) or "_"
    return f"{name}_source" if _RESERVED.fullmatch(name) else name


def _unused(name: str, taken: Iterable[str]) -> str:
    names = set(taken)
    while name in names:
        name += "_"
    return name
