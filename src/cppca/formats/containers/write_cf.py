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
from cppca.cube.cube import Cube
from cppca.cube.metadata import Metadata, float32_spelling, storable
from cppca.cube.metadata.position import MAP_KEYS
from cppca.cube.metadata.text import as_text
from cppca.formats import description
from cppca.formats.containers.position import position_coordinates
from cppca.formats.containers.variables import Coordinates, plain_attributes, without
from cppca.formats.description import CODING, REFLECTANCE_SCALE, SAMPLE_VALUED, cf_attributes
from cppca.formats.output import Output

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
    r"|_ARRAY_DIMENSIONS|_CRS|_Unsigned|GDAL|zarr\.json"
)


class CFDataset(NamedTuple):
    """Each dimension's size, the cube's attributes, the other variables, and groups' attributes.

    The cube's dimensions come first, and the root group is "". Values have `shape` and `dtype`,
    and can be sliced along the first axis. They are the stored ones, not yet masked or scaled.
    """

    dims: dict[str, int]
    attributes: dict[str, Any]
    variables: Coordinates
    groups: dict[str, dict[str, Any]]


def label(shape: tuple[int, ...], metadata: Metadata) -> CFDataset:
    """Label a (rows, cols, bands) cube: y, x, and wavelength if it has them or else band."""
    band = "wavelength" if metadata.wavelengths else "band"
    attributes, coordinates = cf_attributes(metadata), Coordinates()
    units = {"units": metadata.wavelength_units} if metadata.wavelength_units else {}
    for name, values in (("wavelength", metadata.wavelengths), ("fwhm", metadata.fwhm)):
        if values:
            coordinates[name] = (band,), _as_given(values), dict(units)
    if metadata.wavelengths and (index := _monotonic(coordinates[band][1])) is not None:
        coordinates[STATED_WAVELENGTHS] = coordinates[band]
        coordinates[band] = (band,), index, dict(units)
    if metadata.band_names:
        coordinates["band_name"] = (band,), np.array(metadata.band_names), {}
    if metadata.good_bands:
        coordinates["good_bands"] = (band,), np.array(metadata.good_bands, np.uint8), {}
    # CF has one scale and one offset for a whole variable, and tools apply whichever they find.
    uniform = all(len(set(values or ())) < 2 for values in (metadata.scales, metadata.offsets))
    scale, offset = _as_given([(metadata.scales or [1])[0], (metadata.offsets or [0])[0]])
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


def lay_out(cube: Cube | Output) -> CFDataset:
    """Name and describe a cube, its coordinates and its companions in the CF conventions."""
    metadata = cube.metadata
    sizes, attributes, variables, _ = label(cube.shape, metadata)
    dims = tuple(sizes)
    nested = {name: tags for name, tags in metadata.tags.items() if name and isinstance(tags, dict)}
    groups = {"": _typed(CONVENTIONS | _envi_keys(metadata) | without(metadata.tags, nested))}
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
        if axes != (path,) or path == dims[2] == "wavelength":  # Else it may replace our y or x.
            path = _unused(path, [CUBE, *variables, *groups, *([] if group else sizes)])
        variables[path] = axes, values, _typed(details, values.dtype)

    for name, companion in cube.companions.items():
        pairs = zip(companion.dims, companion.values.shape, strict=True)
        axes = tuple(dimension(*pair) for pair in pairs)
        # A source's y or x replaces ours only if it says the same, and not in another unit.
        name += "_" * (name in variables and not description.is_implied(companion, metadata))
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
            variables[name][2].update(_typed(details, variables[name][1].dtype))
    for name, tags in nested.items():
        groups[group_at(name.split("/"))] |= _typed(tags)
    beside = [n for n, v in variables.items() if n not in dims and {*v[0]} <= {*dims}]
    if listed := " ".join(name for name in beside if not re.search("[/ ]", name)):
        attributes["coordinates"] = listed
    return CFDataset(sizes, _typed(attributes, cube.dtype), variables, groups)


def strips(values: Any) -> Iterator[tuple[Any, Array]]:
    """A variable's values a few megabytes at a time, each with its index."""
    if not values.shape:
        yield (), values
        return
    for part in slices(values.shape[0], strip_height(values)):
        yield part, np.asarray(values[part])


def strip_height(values: Any) -> int:
    row_bytes = math.prod(values.shape[1:]) * values.dtype.itemsize
    return int(max(1, min(values.shape[0], CHUNK_BYTES // max(1, row_bytes))))


def _as_given(values: Sequence[float]) -> Array:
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


def _typed(attributes: Mapping[str, Any], dtype: np.dtype[Any] | None = None) -> dict[str, Any]:
    """JSON attributes as text, NumPy numbers and vectors. `dtype` is their variable's."""
    converted: dict[str, Any] = {}
    for key, value in attributes.items():
        if value is None:
            continue
        array = np.array(value) if isinstance(value, np.generic) else _array(value)
        is_sample = key in SAMPLE_VALUED and array.dtype.kind != "U"
        if is_sample and dtype is not None and dtype.kind in "iuf":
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


def _legal(name: str) -> str:
    name = re.sub(r"^\W|[^\w .@+#-]| $", "_", name[:_MAX_NAME]) or "_"
    return f"{name}_source" if _RESERVED.fullmatch(name) else name


def _unused(name: str, taken: Iterable[str]) -> str:
    names = set(taken)
    while name in names:
        name += "_"
    return name
