"""A container's other variables: carried as companions or as metadata, or named as left out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cppca.checks import MAX_ROW_SAMPLES
from cppca.cube.axes import Order
from cppca.cube.companions import Companion
from cppca.cube.cube import Cube
from cppca.cube.metadata.attributes import plain
from cppca.cube.stored import View
from cppca.formats.containers.find_cube import find_series
from cppca.formats.containers.labels import label, upright_axes
from cppca.formats.containers.variables import Variable

_ROLES = ("rows", "cols", "bands")
# An array with more than this share of the cube's bytes is a product of its own: storing it
# exactly would outweigh the coded cube. Maps, one-byte flags and small tables always travel.
_LARGEST_SHARE = 1 / 4
_SMALL_TABLE_BYTES = 1 << 20
_LONG_SERIES = 8
_MAX_COMPANIONS = 1 << 10  # As many as a stream holds.
_MAX_TEXTS = 1 << 12


def gather(cube: Cube, source: Variable, order: Order, others: Sequence[Variable]) -> None:
    """Attach to a cube, made from `source`, each of the other variables that can be carried."""
    roles = ("rows", "bands") if cube.flat else _ROLES
    axes = tuple(roles[order.index(axis)] for axis in range(len(order)))
    coordinates = label(cube.shape, cube.metadata).coords
    made = upright_axes(cube.shape) | coordinates
    variables, per_band = dict(cube.metadata.variables), dict(cube.metadata.band_attributes)
    left_out, taken = [], {variable.name for variable in others}
    for series in find_series(others):
        if len(series.members) >= max(_LONG_SERIES, cube.shape[2] / 2):
            left_out.append(f"the variables {series.name}")
            others = [v for v in others if v.name not in {one.name for one in series.members}]
    for name in ("wavelength", "fwhm"):
        if name in variables and name in made:
            variables[name] = _beyond(variables[name]["attributes"], made[name][2])
    for variable in others:
        # The cube moves to the root of a file that is written, and takes its neighbours along.
        name = variable.name.removeprefix(source.group)
        name = variable.name if name in taken else name
        attributes = {k: v for k, v in variable.attributes.items() if k != "_ARRAY_DIMENSIONS"}
        attributes.pop("MATLAB_class", None)
        try:
            if variable.is_text or (variable.size == 1 and not _along(variable, source)):
                value = _value(variable)
                if isinstance(value, list) and len(value) == cube.shape[2]:
                    per_band[name] = value
                else:
                    variables[name] = {"value": value} | _beyond(attributes, {})
                continue
            companion = replace(_companion(variable, source, axes, cube), attributes=attributes)
        except ValueError:
            left_out.append(f"the variable {variable.name} {variable.shape}")
            continue
        if name in made and _is_made(companion, made[name]):
            variables[name] = _beyond(attributes, made[name][2])
        elif len(cube.companions) < _MAX_COMPANIONS:
            cube.companions[name] = companion
        else:
            left_out.append(f"the variable {variable.name} {variable.shape}")
    variables = {name: kept for name, kept in variables.items() if kept}
    cube.metadata = replace(cube.metadata, variables=variables, band_attributes=per_band)
    cube.left_out = tuple(left_out)


def _beyond(attributes: dict[str, Any], made: dict[str, Any]) -> dict[str, Any]:
    """An entry of `Metadata.variables` for the attributes that a writer would not make itself."""
    usual = made | {"_FillValue": "NaN"}
    extra = {key: value for key, value in attributes.items() if usual.get(key) != value}
    return {"attributes": extra} if extra else {}


def _is_made(companion: Companion, coordinate: Any) -> bool:
    shaped = companion.values.shape == coordinate[1].shape and companion.dims[0] in _ROLES
    return shaped and np.array_equal(companion.values[:], coordinate[1])


def _along(variable: Variable, source: Variable) -> bool:
    """Whether it has one of the cube's dimensions, and so is no scalar even if it has one item."""
    return any(name and name in source.dimensions for name in variable.dimensions)


def _value(variable: Variable) -> Any:
    characters = variable.store.dtype == "S1" and variable.shape[-1:]
    if not variable.is_real and not variable.is_text:
        raise ValueError(variable.name)
    if variable.size > _MAX_TEXTS * (characters[0] if characters else 1):
        raise ValueError(variable.name)
    return plain(variable.texts().squeeze())


def _companion(variable: Variable, source: Variable, axes: Sequence[str], cube: Cube) -> Companion:
    """Raises ValueError if the variable cannot be one."""
    spare = sum(size == 1 for size in variable.shape) - sum(
        size == 1 and bool(name) and name in source.dimensions
        for size, name in zip(variable.shape, variable.dimensions, strict=False)
    )
    if variable.shape != source.shape:
        variable = variable.squeezed(max(1, len(variable.shape) - spare))
    if not variable.is_real or not variable.size or len(variable.shape) > 3:
        raise ValueError(variable.name)
    dims = _dims(variable, source, axes)
    order = sorted(range(len(dims)), key=lambda i: (*_ROLES, dims[i]).index(dims[i]))
    dtype = np.dtype("u1") if variable.store.dtype == bool else variable.store.dtype
    values = View(variable.store, order, dtype.newbyteorder("="))
    n_bytes = variable.size * dtype.itemsize
    large = n_bytes > _LARGEST_SHARE * source.size * cube.dtype.itemsize and dtype.itemsize > 1
    table = sorted(dims) != ["cols", "rows"] and n_bytes > _SMALL_TABLE_BYTES
    if (large and (table or len(dims) == 3)) or variable.size > MAX_ROW_SAMPLES * values.shape[0]:
        raise ValueError(variable.name)
    return Companion(values, tuple(dims[axis] for axis in order))


def _dims(variable: Variable, source: Variable, axes: Sequence[str]) -> list[str]:
    """Each axis's role in the cube, going by its name or else by its length; or its own name."""
    shape = variable.shape
    names = variable.dimensions or ("",) * len(shape)
    dims = [f"{name}_" if name in _ROLES else name for name in names]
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
    layouts = [list(axes), pixels, pixels[::-1], [role.replace("bands", "") for role in axes]]
    for layout in (*layouts, [*pixels, ""], ["", *pixels]):
        lengths = zip(layout, shape, strict=False)
        if len(layout) == len(shape) and all(sizes.get(role, n) == n for role, n in lengths):
            return [role or name for role, name in zip(layout, dims, strict=True)]
    return dims
