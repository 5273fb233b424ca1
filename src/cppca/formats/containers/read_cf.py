"""A container's variable as a cube. Its other variables become metadata or companions."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cppca.checks import MAX_ROW_SAMPLES
from cppca.cube.axes import ROLES, Axes, Order, names_an_image
from cppca.cube.companions import Companion
from cppca.cube.cube import OVERHEAD_BYTES, AxisView, Cube, Extent, StoredCube, stored_bytes
from cppca.cube.metadata import to_plain
from cppca.cube.metadata.text import first_text, number
from cppca.formats import bands
from cppca.formats.bands import field_of, names_a_time
from cppca.formats.containers import variables, write_cf
from cppca.formats.containers.position import take_position, upright_axes
from cppca.formats.containers.variables import Container, Variable, without
from cppca.formats.containers.write_cf import CONVENTIONS, CUBE, STATED_WAVELENGTHS
from cppca.formats.description import NODATA, PACKING, describe

# These describe how the source was laid out or made, and would be untrue of a copy.
_LIBRARY_KEYS = ("_ARRAY_DIMENSIONS", "MATLAB_class", "_Encoding")
_LAYOUT_KEYS = (*_LIBRARY_KEYS, "coordinates", "GDAL")
_UNIT_KEYS = ("units", "Units", "unit", "UNIT")
_READ_KEYS = (*_LAYOUT_KEYS, *_UNIT_KEYS, "_FillValue", *PACKING.values())
# The variable that is written for each per-band field.
_LISTS = {"wavelengths": "wavelength", "fwhm": "fwhm", "good_bands": "good_bands"}
_LISTS |= {"band_names": "band_name", "scales": "band_scale", "offsets": "band_offset"}
# An array with more than this share of the cube's bytes is a product of its own: storing it
# losslessly would outweigh the coded cube. Maps, one-byte flags and small tables always travel.
_LARGEST_SHARE, _SMALL_TABLE_BYTES = 1 / 4, 1 << 20
_LONG_SERIES = 8  # Fewer numbered images are taken for maps, and not for a second cube.
_MAX_COMPANIONS = 1 << 10  # As many as a stream holds.
_MAX_TEXTS = 1 << 12  # One for each band that a cube can have.


def open_variable(
    path: Path, variable: Variable, container: Container, axes: Axes, **known: Any
) -> Cube:
    """`known` are the fields of its metadata that the caller has found."""
    variable = variables.named(variable, container).squeezed(3)
    if len(variable.shape) == 2 and not axes and names_an_image(variable.dimensions):
        variable = variable.viewed([0, 1, None])  # One band, and not a table of spectra.
    order = variables.find_order(variable, container, axes)
    cube = StoredCube(variable.store, order, files=[path])
    if path.is_file():
        sizes = (stored_bytes(v.store) + len(str(v.attributes)) for v in container.variables)
        held = sum(size + OVERHEAD_BYTES for size in sizes) + len(str(container.groups))
        cube.extent = Extent(path, held)
    annotate(cube, variable, order, container, **known)
    if container.format:
        cube.metadata = replace(cube.metadata, layout=_layout(cube, variable, order, container))
    return cube


def annotate(
    cube: Cube, variable: Variable, order: Order, container: Container, **known: Any
) -> Cube:
    """Give a cube the metadata and companions that its container holds."""
    own = {variable.name, *(member.name for member in variable.members)}
    # The variables in the cube's own group come first.
    others = [other for other in container.variables if other.name not in own]
    others.sort(key=lambda other: other.group != variable.group)
    groups = {name: without(found, _LAYOUT_KEYS) for name, found in container.groups.items()}
    per_band = bands.by_key([member.attributes for member in variable.members])
    shared = bands.take_shared(per_band, list(per_band))
    attributes = without({**variable.attributes, **shared}, _LAYOUT_KEYS)
    *pixel_names, band_name = ((variable.dimensions or ("",) * 3)[axis] for axis in order)

    packed = [name for name, key in PACKING.items() if number(attributes, key) is not None]
    found = _take_vectors(others, band_name, cube.shape[2], packed)
    if variable.members:
        found["band_names"] = [member.leaf for member in variable.members]
    if not cube.flat:
        found |= take_position(attributes, pixel_names, others, container.left_out)
    above = [groups[name] for name in sorted(groups)[::-1] if variable.name.startswith(name)]
    missing = number(attributes, "missing_value")
    if missing is not None and not any(map(NODATA.fullmatch, [*attributes, *per_band])):
        attributes["nodata"] = missing
    metadata = describe(cube.shape[2], cube.dtype, found | known, attributes, per_band, above)
    tags = {key: v for key, v in groups.pop("", {}).items() if CONVENTIONS.get(key) != v}
    cube.metadata = replace(metadata, tags=tags | {name: v for name, v in groups.items() if v})
    cube.left_out = tuple(container.left_out)
    if others:
        _attach_others(cube, variable, order, others)
    return cube


def _take_vectors(
    others: list[Variable], dimension: str, count: int, known: Sequence[str]
) -> dict[str, Any]:
    """Mark the per-band vectors that are fields of Metadata, and return those fields."""
    found: dict[str, Any] = {}
    vectors = [v for v in others if (v.size == count and v.rank < 2) or count in v.shape[:1]]
    if names_a_time(dimension):  # A list along another axis may have as many items by chance.
        vectors = [vector for vector in vectors if dimension in vector.dimensions]
    vectors.sort(key=lambda v: (dimension not in v.dimensions, v.leaf != STATED_WAVELENGTHS))
    # Beside the stated wavelengths, the band coordinate is only an index.
    is_index = STATED_WAVELENGTHS in {vector.leaf for vector in vectors} - {dimension}
    for vector in vectors:
        values: Any = None
        if vector.is_real and vector.size == count:
            values = vector.unpacked().tolist()
        elif vector.is_text and vector.rank < 3:
            with suppress(ValueError):
                values = to_plain(vector.texts().ravel().tolist())
        key = vector.leaf
        units = first_text(*map(vector.attributes.get, _UNIT_KEYS))
        if variables.is_spectral(vector) and field_of(key) is None:
            key = "wavelength"
        elif key == dimension and field_of(key) is None and values:
            bare = vector.is_real and not (units or vector.axis or names_a_time(key))
            bare = bare and bands.are_wavelengths(values)
            key = "band_names" if vector.is_text else "wavelength" * bare
        field = field_of(key)
        if field == "wavelengths" and vector.leaf == dimension and is_index:
            vector.kept_as = "wavelength"
        if field in (*found, *known) or not (fields := bands.read_list(key, values, count)):
            continue
        found |= fields
        vector.kept_as = STATED_WAVELENGTHS if key == STATED_WAVELENGTHS else _LISTS[str(field)]
        if field in ("wavelengths", "fwhm") and units:
            found[f"{field.removesuffix('s')}_units"] = units
    return found


def _attach_others(cube: Cube, source: Variable, order: Order, others: Sequence[Variable]) -> None:
    """Carry each other variable as metadata or as a companion, or else name it as left out."""
    # A writer makes these coordinates again, so only their further attributes are kept.
    made = upright_axes(cube.shape) | write_cf.label(cube.shape, cube.metadata)
    entries, per_band = dict[str, Any](), dict(cube.metadata.band_attributes)
    for vector in (other for other in others if other.kept_as in _LISTS.values()):
        entries[vector.kept_as] = _further(without(vector.attributes, _READ_KEYS), {})
    others = [other for other in others if not other.kept_as]
    taken = {variable.name for variable in others}
    for series in variables.find_series(others):
        if len(series.members) >= max(_LONG_SERIES, cube.shape[2] / 2):
            cube.left_out += (f"the variables {series.name}",)
            others = [v for v in others if v.name not in {one.name for one in series.members}]
    for variable in others:
        # The cube moves to the root of a file that is written, and takes its neighbours along.
        name = variable.name.removeprefix(source.group)
        name = variable.name if name in taken else name
        attributes = without(variable.attributes, _LIBRARY_KEYS)
        variable.kept_as = f"/{name}"
        along_cube = any(axis and axis in source.dimensions for axis in variable.dimensions)
        try:
            if variable.is_text or (variable.size == 1 and not along_cube):
                value = _value(variable)
                if isinstance(value, list) and len(value) == cube.shape[2]:
                    per_band[name] = value
                else:
                    entries[name] = {"value": value} | _further(attributes, {})
                continue
            companion = replace(_companion(variable, source, order, cube), attributes=attributes)
        except ValueError:
            companion = None
        is_axis = companion and len(companion.dims) == 1 and companion.dims[0] in ROLES
        if is_axis and name in made and np.array_equal(variable.values().ravel(), made[name].store):
            entries[name] = _further(attributes, made[name].attributes)
            variable.kept_as = name
        elif companion and len(cube.companions) < _MAX_COMPANIONS:
            cube.companions[name] = companion
        else:
            cube.left_out += (f"the variable {variable.name} {variable.shape}",)
    entries = {name: kept for name, kept in entries.items() if kept}
    cube.metadata = replace(cube.metadata, variables=entries, band_attributes=per_band)


def _further(attributes: dict[str, Any], made: dict[str, Any]) -> dict[str, Any]:
    """An entry of `Metadata.variables` for the attributes that a writer would not make itself."""
    usual = made | {"_FillValue": "NaN"}
    extra = {key: value for key, value in attributes.items() if usual.get(key) != value}
    return {"attributes": extra} if extra else {}


def _value(variable: Variable) -> Any:
    """A scalar or some texts as a JSON value. Raises ValueError if the variable cannot be one."""
    characters = math.prod(variable.shape[-1:]) if variable.store.dtype == "S1" else 1
    if not (variable.is_real or variable.is_text) or variable.size > _MAX_TEXTS * characters:
        raise ValueError(variable.name)
    return to_plain(variable.texts().squeeze())


def _companion(variable: Variable, source: Variable, order: Order, cube: Cube) -> Companion:
    """Raises ValueError if the variable cannot be one."""
    if variable.shape != source.shape:  # Axes of length 1 go, unless the cube has them too.
        sized = zip(variable.shape, variable.dimensions, strict=False)
        shared = sum(size == 1 and name in {*source.dimensions} - {""} for size, name in sized)
        variable = variable.squeezed(max(1, variable.rank + shared))
    if not variable.is_real or not variable.size or len(variable.shape) > 3:
        raise ValueError(variable.name)
    dims = _dims(variable, source, order)
    axes = sorted(range(len(dims)), key=lambda i: (*ROLES, dims[i]).index(dims[i]))
    dtype = np.dtype("u1") if variable.store.dtype == bool else variable.store.dtype
    values = AxisView(variable.store, axes, dtype.newbyteorder("="))
    n_bytes = variable.size * dtype.itemsize
    large = n_bytes > _LARGEST_SHARE * source.size * cube.dtype.itemsize and dtype.itemsize > 1
    table = sorted(dims) != ["cols", "rows"] and n_bytes > _SMALL_TABLE_BYTES
    if (large and (table or len(dims) == 3)) or variable.size > MAX_ROW_SAMPLES * values.shape[0]:
        raise ValueError(variable.name)
    return Companion(values, tuple(dims[axis] for axis in axes))


def _dims(variable: Variable, source: Variable, order: Order) -> list[str]:
    """Each axis's role in the cube, going by its name or else by its length; or its own name."""
    shape, roles = variable.shape, ROLES if len(order) == 3 else ("rows", "bands")
    axes = [roles[order.index(axis)] for axis in range(len(order))]
    names = variable.dimensions or ("",) * len(shape)
    dims = [f"{name}_" if name in ROLES else name for name in names]
    dims = [name or f"{variable.leaf}_{axis}" for axis, name in enumerate(dims)]
    if any(names) and any(name and name != "bands" for name in source.dimensions):
        shared = dict(zip(zip(source.dimensions, source.shape, strict=True), axes, strict=True))
        for axis, key in enumerate(zip(names, shape, strict=True)):
            dims[axis] = shared.pop(key, dims[axis])
        return dims
    sizes = dict(zip(axes, source.shape, strict=True))
    pixels = [role for role in axes if role != "bands"]
    if len(shape) == 1:
        fitting = [role for role in ("bands", "rows", "cols") if sizes.get(role) == shape[0]]
        return fitting[:1] or dims
    layouts = [axes, pixels, pixels[::-1], [role.replace("bands", "") for role in axes]]
    for layout in (*layouts, [*pixels, ""], ["", *pixels]):
        lengths = zip(layout, shape, strict=False)
        if len(layout) == len(shape) and all(sizes.get(role, n) == n for role, n in lengths):
            return [role or name for role, name in zip(layout, dims, strict=True)]
    return dims


def _layout(cube: Cube, source: Variable, order: Order, container: Container) -> dict[str, Any]:
    """How the source's groups and variables differ from ours, as `own_names` reads it."""

    def entry(key: str, stated: dict[str, Any], made: dict[str, Any]) -> dict[str, Any]:
        stated = without(stated, _LIBRARY_KEYS)
        differing = {name: None if made.get(name) == v else v for name, v in stated.items()}
        return {"key": key, "attributes": differing}

    roles = zip(_dims(source, source, order), source.dimensions, strict=False)
    stated = {"rows": "y", "cols": "x", "bands": "band"} | {role: n for role, n in roles if n}
    names = [stated[role] for role in ROLES]
    usual, tags = write_cf.described(cube, names)
    images = {member.name: f"#{member.leaf}" for member in source.members} or {source.name: CUBE}
    groups = container.groups or {"": {}}
    layout = {name: entry("", own, tags.get(name, {})) for name, own in groups.items()}
    for variable in (v for v in container.variables if v.kept_as or v.name in images):
        key, dtype = images.get(variable.name, variable.kept_as), variable.store.dtype.str[1:]
        ours = (upright_axes(cube.shape) | usual).get(CUBE if variable.name in images else key)
        dims = _dims(variable, source, order)[: -1 if dtype == "S1" else None]  # Less characters.
        layout[variable.name] = entry(key, variable.attributes, ours.attributes if ours else {})
        layout[variable.name] |= {"order": write_cf.renamed(dims, names), "dtype": dtype}
        is_made = variable.name not in images and not key.startswith("/")
        if is_made and not (ours and np.array_equal(variable.texts().squeeze(), ours.store)):
            layout[variable.name]["value"] = to_plain(variable.texts().squeeze())
    layout[""] |= {"format": container.format, "names": names, "bare": not container.groups}
    layout[""]["digest"] = write_cf.digest(cube)
    return layout
