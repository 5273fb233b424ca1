"""A NetCDF or Zarr product goes back to its own format under its own names, in its own order.

`record` notes in `Metadata.layout` what reading took away. Values come from the rest of the
metadata, so that they follow a window or an edit. What the source has no place for is added in
the usual way.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from cppca.cube.axes import Order, kept_axes, order_from_names
from cppca.cube.companions import Companion
from cppca.cube.cube import Cube
from cppca.cube.metadata import PER_BAND, Metadata
from cppca.cube.metadata.text import number, numbers
from cppca.formats.bands import field_of, wavelengths_in
from cppca.formats.containers import write_cf
from cppca.formats.containers.position import PLACE_KEYS, take_position, upright_axes
from cppca.formats.containers.variables import AXES, ROLES, Container, Variable, without
from cppca.formats.description import NODATA, PACKING, PIXEL_TOLERANCE, VALUE_KEYS
from cppca.formats.registry import Output

_USUAL_NAMES = {0: "y", 1: "x", 2: "band"}
# Attributes that are about the source's storage; and all that a writer makes again.
_STORAGE_KEYS = ("_ARRAY_DIMENSIONS", "_Encoding", "GDAL")
_MADE_KEYS = (*_STORAGE_KEYS, "_FillValue", *PACKING.values(), *VALUE_KEYS, AXES)


def record(cube: Cube, source: Variable, order: Order, container: Container) -> dict[str, Any]:
    """The layout of a cube that was read from `source`, whose squeezed axes are in this order."""
    metadata, first, kept = cube.metadata, source, kept_axes(source.shape, source.dimensions)
    if source.members:
        first = next(v for v in container.variables if v.name == source.members[0].name)
        kept = [-1, *kept_axes(first.shape, first.dimensions, 2)]
    roles = dict(zip(order, (0, 2) if cube.flat else range(3), strict=True))
    axes = [roles[kept.index(i)] if i in kept else None for i in range(len(first.shape))]
    dimensions = first.dimensions or ("",) * len(axes)
    role_of = {name: ROLES[i] for name, i in zip(dimensions, axes, strict=True) if i is not None}

    def entry(kind: str, key: str, variable: Variable) -> dict[str, Any]:
        shape = variable.shape[: -1 if variable.store.dtype == "S1" else None]
        dims = [role_of.get(name, name) for name in variable.dimensions[: len(shape)] if name]
        found: dict[str, Any] = {"kind": kind, "key": key, "name": variable.name, "dims": dims}
        if variable.is_real or variable.store.dtype == "S1":
            found["dtype"] = variable.store.dtype.str[1:]
        if kind != "carried":
            packing = PACKING.values() if kind == "field" else ()
            found["attributes"] = without(variable.attributes, [*_STORAGE_KEYS, *packing])
        if key == "spatial_ref":
            found["value"] = variable.texts()
        return found | {"shape": shape}

    is_default = first.attributes.get("_FillValue", 0) is None
    carried = (*metadata.attributes, *metadata.band_attributes, *["nodata"] * is_default)
    groups = {
        name: without(stated, ["GDAL", *(metadata.tags.get(name, ()) if name else metadata.tags)])
        for name, stated in container.groups.items()
    }
    return {
        "format": container.format,
        "name": source.name,
        "series": bool(source.members),
        "dimensions": dimensions,
        "axes": axes,
        "transform": metadata.transform or (),
        "states_fill": "_FillValue" in first.attributes,
        "attributes": without(first.attributes, (*carried, *_MADE_KEYS)),
        "groups": groups,
        "variables": [entry(*origin, variable) for origin, variable in container.origins.items()],
    }


def lay_out(output: Output, format_name: str) -> write_cf.CFDataset:
    """An output as its source was laid out, if that was of this format; or in the usual way."""
    if output.metadata.layout.get("format") == format_name:
        # A layout that does not fit came from a damaged stream, or with another cube's metadata.
        with suppress(AttributeError, IndexError, KeyError, TypeError, ValueError):
            return _restore(output, output.metadata.layout)
    return write_cf.lay_out(output)


def _restore(output: Output, layout: Mapping[str, Any]) -> write_cf.CFDataset:
    metadata, entries = output.metadata, layout["variables"]
    naming, attributes = _naming(output, layout), dict(layout["attributes"])
    carried, lists = [entry["key"] for entry in entries], _restate(metadata, attributes)
    fields = {entry["key"] for entry in entries if entry["kind"] == "field"} | {*lists.values()}
    fields |= {f for group in naming.groups.values() for f in _restate(metadata, group).values()}
    per_band = {}
    if layout["series"]:
        per_band = without(metadata.band_attributes, carried) | _members(metadata, lists)
        fields |= {"band_names", *PACKING, *wavelengths_in(metadata.band_names or ())}
    arrays = _arrays(output, layout)
    said: dict[str, Any] = {"crs": None, "transform": None, "gcps": None, "rpcs": {}}
    if not _still_placed(metadata, attributes, arrays, naming.dims):
        stale = [entry["name"] for entry in entries if entry["kind"] == "made"]
        said, attributes = {}, without(attributes, PLACE_KEYS)
        arrays = without(arrays, [*stale, *naming.dims[:2]])
    said |= dict.fromkeys(fields | ({"wavelength_units"} if "wavelengths" in fields else set()))
    for name, tags in metadata.tags.items():
        if name and name in naming.groups and isinstance(tags, dict):
            naming.groups[name] |= tags
        else:
            naming.groups[""][name] = tags
    rest = replace(
        metadata,
        **said,
        attributes={**metadata.attributes, **attributes},
        band_attributes=without(metadata.band_attributes, [*carried, *per_band]),
        variables=without(metadata.variables, carried),
        tags={},
    )
    companions = without(output.companions, carried) | arrays
    dataset = write_cf.lay_out(replace(output, metadata=rest, companions=companions), naming)

    keys = ("missing_value", *filter(NODATA.fullmatch, attributes))
    if not layout["states_fill"] and metadata.nodata in (number(rest.attributes, k) for k in keys):
        dataset.attributes.pop("_FillValue", None)
    shown = {axis: naming.dims[axis] for axis in naming.axes if axis is not None}
    if len(shown) == 3 and order_from_names([*shown.values()]) != tuple(np.argsort([*shown])):
        dataset.attributes[AXES] = ",".join(ROLES[axis] for axis in shown)
    for band, cube in enumerate(dataset.cubes):
        cube.attributes.update(write_cf.typed({key: v[band] for key, v in per_band.items()}))
    return dataset


def _naming(output: Output, layout: Mapping[str, Any]) -> write_cf.Naming:
    """Raises ValueError if the layout is not that of a cube of this shape."""
    axes, paths, sizes = tuple(layout["axes"]), [layout["name"]], list(output.shape)
    pairs = enumerate(zip(layout["dimensions"], axes, strict=True))
    stored = [write_cf.legal(name or _USUAL_NAMES.get(a, f"dim_{i}")) for i, (name, a) in pairs]
    dims = [stored[axes.index(a)] if a in axes else f"{ROLES[a]}_of_cube" for a in range(3)]
    if layout["series"]:
        group = layout["name"].rpartition("/")[0]
        paths = [f"{group}/{leaf}".lstrip("/") for leaf in output.metadata.band_names or ()]
        sizes[2] = int(len({*paths}) == sizes[2] and 2 not in axes)
    shown = [axis for axis in axes if axis is not None]
    complete = 0 in shown and all(axis in shown or sizes[axis] == 1 for axis in range(3))
    if not complete or sorted(shown) != sorted({*shown} & {0, 1, 2}) or len({*stored}) < len(axes):
        raise ValueError(layout)
    groups = {name: dict(stated) for name, stated in {"": {}, **layout["groups"]}.items()}
    return write_cf.Naming(dims, paths, stored, axes, groups)


def _arrays(output: Output, layout: Mapping[str, Any]) -> dict[str, Companion]:
    """The source's other variables, by their paths."""
    metadata, arrays = output.metadata, {}
    made = upright_axes(output.shape) | write_cf.label(output.shape, metadata).variables
    for entry in layout["variables"]:
        kind, key, dims = entry["kind"], entry["key"], tuple(entry["dims"])
        attributes, value = dict(entry.get("attributes", {})), None
        if kind == "carried" and (companion := output.companions.get(key)):
            if {*companion.dims} <= {*dims} and len({*dims}) == len(dims):
                axes = [companion.dims.index(n) if n in companion.dims else None for n in dims]
                values = write_cf.Reordered(companion.values, axes)
                companion = replace(companion, values=values, dims=dims)
            arrays[entry["name"]] = companion
        elif kind == "carried":
            found = metadata.variables.get(key) or {"value": metadata.band_attributes.get(key)}
            value, attributes = found.get("value"), found.get("attributes", {})
        elif kind == "field" and key in PER_BAND:
            value = getattr(metadata, key)
            if "units" in attributes and key in ("wavelengths", "fwhm"):
                attributes["units"] = metadata.wavelength_units or attributes["units"]
        elif key in made:
            _, centres, usual = made[key]
            value = entry.get("value", centres.tolist())
            if "GeoTransform" in attributes and tuple(layout["transform"]) != metadata.transform:
                attributes["GeoTransform"] = usual.get("GeoTransform")
        if value is not None:
            values = _as_stored(value, entry)
            dims = dims if len(dims) == values.ndim else (f"{key}_0",) * values.ndim
            arrays[entry["name"]] = Companion(values, dims, attributes)
    return arrays


def _as_stored(value: Any, entry: Mapping[str, Any]) -> Any:
    """A scalar or a list, in its variable's type if that holds it, with any axes of length 1."""
    values = write_cf.as_array(list(value) if isinstance(value, tuple) else value)
    if values.dtype.kind != "U" and np.dtype(entry.get("dtype", "U")).kind in "iuf":
        with np.errstate(invalid="ignore", over="ignore"):
            cast = values.astype(entry["dtype"])
        values = cast if np.array_equal(cast, values, equal_nan=True) else values
    elif entry.get("dtype") == "S1" and value == "":  # GDAL's grid mapping is an empty character.
        values = values.astype("S1")
    shape = [1 if size == 1 else -1 for size in entry["shape"]]
    return values.reshape(shape) if shape.count(-1) < 2 and entry["dims"] else values


def _restate(metadata: Metadata, attributes: dict[str, Any]) -> dict[str, str]:
    """Give attributes that stand for fields their present values. Returns each one's field."""
    fields = {key: "nodata" if NODATA.fullmatch(key) else field_of(key) for key in attributes}
    for key, field in fields.items():
        if field and numbers(attributes[key]) != numbers(value := getattr(metadata, field)):
            attributes[key] = value
    return {key: field for key, field in fields.items() if field in PER_BAND}


def _members(metadata: Metadata, lists: Mapping[str, str]) -> dict[str, Any]:
    """The attributes that differ within a series, as lists. `lists` gives their fields."""
    found = {key: getattr(metadata, field) for key, field in lists.items()}
    for field, key in PACKING.items():
        found[key] = write_cf.as_given(getattr(metadata, field) or ())
    return {key: values for key, values in found.items() if values is not None and len(values)}


def _still_placed(
    metadata: Metadata, attributes: dict[str, Any], arrays: Any, dims: Sequence[str]
) -> bool:
    """Whether the source's own coordinates and attributes give the position."""
    names = dict(zip(ROLES, dims, strict=True))
    others = [
        Variable(path, array.values, tuple(names.get(n, n) for n in array.dims), array.attributes)
        for path, array in arrays.items()
    ]
    read = Metadata(**take_position({**metadata.attributes, **attributes}, dims[:2], others, []))
    first, second = (place.transform or (0,) * 6 for place in (read, metadata))
    same = (read.crs, read.gcps, read.rpcs) == (metadata.crs, metadata.gcps, metadata.rpcs)
    return same and np.allclose(first, second, 0, PIXEL_TOLERANCE * math.hypot(*second[:2]))
