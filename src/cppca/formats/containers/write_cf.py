"""All that a NetCDF file, a Zarr store or an xarray Dataset holds beside the cube's values.

A stream is not trusted, so names are sanitised: legal in those formats, and safe as paths.
"""

import json
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from cppca.arrays import Array, slices
from cppca.cube.axes import ROLES
from cppca.cube.cube import AxisView, Cube, LazyArray
from cppca.cube.metadata import Metadata, float32_spelling, storable
from cppca.cube.metadata.position import MAP_KEYS
from cppca.cube.metadata.text import as_text
from cppca.formats import description
from cppca.formats.containers.position import MAPPING, is_rotated, placing, upright_axes
from cppca.formats.containers.variables import Variable, plain_attributes, without
from cppca.formats.description import CODING, PACKING, SAMPLE_VALUED, cf_attributes
from cppca.formats.output import Output, arranged, row_index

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
#: A file's variables, and the attributes of each group. The root group is "".
Dataset: TypeAlias = tuple[dict[str, Variable], dict[str, dict[str, Any]]]


def label(
    shape: tuple[int, ...], metadata: Metadata, names: Sequence[str] = ()
) -> dict[str, Variable]:
    """The variable "cube" and its coordinates, in the CF conventions.

    The `names` of its dimensions are by default "y", "x", and "wavelength" or else "band".
    """
    y, x, band = names or ("y", "x", "wavelength" if metadata.wavelengths else "band")
    units = {"units": metadata.wavelength_units} if metadata.wavelength_units else {}
    # CF has one scale and one offset for a whole variable, and tools apply whichever they find.
    uniform = all(len(set(values or ())) < 2 for values in (metadata.scales, metadata.offsets))
    centres = _as_given(metadata.wavelengths or ())
    lists: Any = (
        ("wavelength", index := _monotonic(centres), units),
        ("fwhm", _as_given(metadata.fwhm or ()), units),
        (STATED_WAVELENGTHS, () if index is centres else centres, units),
        ("band_name", metadata.band_names or (), {}),
        ("good_bands", np.array(metadata.good_bands or (), np.uint8), {}),
        ("band_scale", () if uniform else metadata.scales or (), {}),
        ("band_offset", () if uniform else metadata.offsets or (), {}),
    )
    made = [Variable(name, np.array(v), (band,), {**said}) for name, v, said in lists if len(v)]
    place = placing({y: shape[0], x: shape[1]}, metadata)
    stated = {
        "scale_factor": metadata.scales[0] if metadata.scales and uniform else None,
        "add_offset": metadata.offsets[0] if metadata.offsets and uniform else None,
        description.REFLECTANCE_SCALE: metadata.reflectance_scale,
        "_FillValue": metadata.nodata,
        CODING: metadata.coding,
        "wavelength_units": None if metadata.wavelengths else metadata.wavelength_units,
        "grid_mapping": MAPPING if place else None,
    }
    stated = cf_attributes(metadata) | {k: v for k, v in stated.items() if v is not None}
    blank = LazyArray(shape, np.dtype(float), np.empty)
    cube = Variable(CUBE, blank, (y, x, band), stated, bands=slice(None))
    return {variable.name: variable for variable in (cube, *made, *place)}


def described(cube: Cube | Output, names: Sequence[str] = ()) -> Dataset:
    """What `label` makes; and the companions, lists, scalars and texts, with keys after a "/"."""
    metadata, variables = cube.metadata, label(cube.shape, cube.metadata, names)
    y, x, band = names = variables[CUBE].dimensions

    def add(name: str, values: Any, dims: Iterable[str], details: Mapping[str, Any]) -> None:
        variable = Variable(name, values, tuple(dims), plain_attributes(details))
        variables[_unused(f"/{name}", variables)] = variable

    for name, companion in cube.companions.items():
        dims = renamed(companion.dims, names)
        add(name, companion.values, dims, companion.attributes)
        # A source's y or x replaces ours only if it says the same, and not in another unit.
        if dims == [name] and name in (y, x) and description.is_implied(companion, metadata):
            variables.pop(name, None)
    for name, values in metadata.band_attributes.items():
        add(name, as_array(values), [band], {})
    for name, entry in metadata.variables.items():
        if "value" in entry:
            value = as_array(entry["value"])
            add(name, value, [f"{name}_0"] * value.ndim, entry.get("attributes", {}))
        elif name in variables:
            variables[name].attributes |= entry.get("attributes", {})
    nested = {name: tags for name, tags in metadata.tags.items() if name and isinstance(tags, dict)}
    # An ENVI header's other keys, less those that the grid mapping says.
    said = MAP_KEYS if metadata.crs or not metadata.transform else ()
    keys = {k.replace(" ", "_"): v.strip("{}") for k, v in metadata.envi.items() if k not in said}
    return variables, {"": keys | without(metadata.tags, nested), **nested}


def renamed(dims: Sequence[str], names: Sequence[str]) -> list[str]:
    """A companion's dimensions beside a cube whose own have these names."""
    return [names[ROLES.index(d)] if d in ROLES else d + "_" * (d in names) for d in dims]


def usual_dataset(cube: Cube | Output, format_name: str = "") -> Dataset:
    """A cube with its coordinates and companions, under the names that any source can take."""
    variables, groups = described(cube)
    own, named = variables[CUBE], {variable.name for variable in variables.values()}
    own.order, groups[""] = (own.dimensions[2], "y", "x"), CONVENTIONS | groups[""]
    if format_name == "netcdf" and not is_rotated(cube.metadata):
        variables |= without(upright_axes(cube.shape), named)
    if format_name == "zarr" and cube.metadata.crs:  # Where GDAL looks for it.
        own.attributes["_CRS"] = {"wkt": variables[MAPPING].attributes["crs_wkt"]}
    variables, groups = legalised((variables, groups), cube.dtype)
    dims = {*variables[CUBE].dimensions}
    beside = [n for n, v in variables.items() if n not in (*dims, CUBE) and {*v.dimensions} <= dims]
    if listed := " ".join(name for name in beside if not re.search("[/ ]", name)):
        own.attributes["coordinates"] = listed
    return variables, groups


def digest(cube: Cube | Output) -> int:
    """A number that changes with a window, or with an edit of the metadata or the companions."""
    text = replace(cube.metadata, coding=None, layout={}).to_json()
    return zlib.crc32(f"{text}{cube.shape}{sorted(cube.companions)}".encode())


def legalised(dataset: Dataset, dtype: np.dtype[Any]) -> Dataset:
    """With legal, distinct names. Each store is an AxisView in the order of the file."""
    sizes: dict[str, int] = {}
    variables: dict[str, Variable] = {}
    groups: dict[str, dict[str, Any]] = {"": {}}

    def dimension(name: str, size: int) -> str:
        others = [other for other, length in sizes.items() if length != size]
        name = _unused(_legal(name), [*others, *groups, *(variables.keys() - sizes.keys())])
        sizes[name] = size
        return name

    def group_at(names: Iterable[str]) -> str:
        path = ""
        for name in names:
            path = _unused(f"{path}/{_legal(name)}".lstrip("/"), [*variables, *sizes])
            groups.setdefault(path, {})
        return path

    for variable in dataset[0].values():
        own, order = variable.dimensions, variable.order or variable.dimensions
        axes = [own.index(name) if name in own else None for name in order]
        axes = axes if variable.order else [*range(len(own))]  # Two may have one name.
        store = AxisView(variable.store, axes, dtype if variable.bands else None)
        dims = tuple(map(dimension, order, store.shape))
        *parents, leaf = variable.name.split("/")
        path = f"{group_at(parents)}/{_legal(leaf)}".lstrip("/")
        # Only its coordinate may have the name of a dimension.
        path = _unused(path, [*variables, *groups, *(() if dims == (path,) else sizes)])
        variables[path] = replace(variable, store=store, dimensions=dims)
    for name, tags in dataset[1].items():
        groups[group_at(name.split("/") if name else ())] |= tags
    return variables, groups


def strips(variable: Variable) -> Iterator[tuple[Any, Array]]:
    """Any values but the cube's, a few megabytes at a time, each with its index in the file."""
    view, values = variable.store, variable.store.store
    if not values.shape:
        yield ..., view[:]
    elif not variable.bands:
        for part in slices(values.shape[0], strip_height(values)):
            yield row_index(view.axes, part), arranged(values[part], view.axes, view.dtype)


def strip_height(values: Any) -> int:
    return int(max(1, CHUNK_BYTES // max(1, math.prod(values.shape[1:]) * values.dtype.itemsize)))


def typed(attributes: Mapping[str, Any], dtype: np.dtype[Any] | None = None) -> dict[str, Any]:
    """JSON attributes as text, NumPy numbers and vectors. `dtype` is their variable's."""
    converted: dict[str, Any] = {}
    for key, value in attributes.items():
        array = as_array(value)
        is_sample = key in SAMPLE_VALUED and array.dtype.kind != "U"
        if is_sample and dtype is not None and dtype.kind in "iuf":
            given = array.ravel().tolist()
            whole = dtype.kind == "f" or array.dtype.kind != "f" or key == "_FillValue"
            if whole and all(storable(item, dtype) is not None for item in given):
                array = np.array(given, dtype).reshape(array.shape if len(given) > 1 else ())
        if value is None or (key == "_FillValue" and (array.dtype != dtype or array.ndim)):
            continue
        array = array if array.size else np.array(as_text(value))
        converted[_legal(key, "")] = array.tolist() if array.dtype.kind == "U" else array[()]
    packing = [key for key in PACKING.values() if isinstance(converted.get(key), float)]
    return converted | dict(zip(packing, _as_given([converted[k] for k in packing]), strict=True))


def _as_given(values: Sequence[float]) -> Array:
    """In single precision if the source's were, so that xarray selects and unpacks them alike."""
    return np.array(values, np.float32 if float32_spelling(values) else float)


def _monotonic(wavelengths: Array) -> Array:
    """Wavelengths with the 0 of unused bands interpolated, since it breaks selecting by them.

    Unused bands at either end lie far out, so that none is the nearest to a real wavelength.
    """
    used, steps = np.flatnonzero(wavelengths), np.diff(wavelengths)
    if not 1 < len(used) < len(wavelengths) or (steps > 0).all() or (steps < 0).all():
        return wavelengths
    known, bands = wavelengths[used], np.arange(len(wavelengths))
    index = np.interp(bands, used, known)
    direction = np.sign(known[-1] - known[0])
    for outside, side in ((used[0] - bands, -direction), (bands - used[-1], direction)):
        index += side * np.maximum(outside, 0) * np.abs(known).max()
    return np.asarray(index, wavelengths.dtype)


def as_array(value: Any) -> Array:
    """A JSON value as numbers if it is all numbers, and otherwise as text."""
    given = value if isinstance(value, list | tuple) else [value]
    items = [_NOT_FINITE.get(item, item) if isinstance(item, str) else item for item in given]
    if any(isinstance(item, int | float) for item in items):
        items = [np.nan if item is None else item for item in items]
    if not all(isinstance(item, int | float) for item in items):
        items = [v if isinstance(v, str) else "" if v is None else json.dumps(v) for v in given]
    array = np.array(items)
    array = array.astype({"b": "i1", "O": "f8"}.get(array.dtype.kind, array.dtype))
    return array if given is value else array.reshape(())


def _legal(name: str, barred: str = r'\\<>:"|?*') -> str:
    """NetCDF bars few characters. By default, so are those that a file's name cannot have."""
    name = re.sub(rf"^\W|[\0-\x1f\x7f/{barred}]| $", "_", name[:_MAX_NAME]) or "_"
    return f"{name}_source" if _RESERVED.fullmatch(name) else name


def _unused(name: str, taken: Iterable[str]) -> str:
    names = set(taken)
    while name in names:
        name += "_"
    return name
