"""MATLAB files: v7.3 is HDF5 with reversed axes, and scipy.io reads the older ones."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.checks import check_cube
from cppca.cube.cube import Cube
from cppca.cube.stored import LazyArray, Loaded, transposed
from cppca.errors import require
from cppca.formats.containers.find_cube import choose, find_order
from cppca.formats.containers.read_cf import open_cube
from cppca.formats.containers.variables import Container, Variable

matlab = require("scipy.io.matlab", extra="hdf5", purpose="Reading MATLAB files")

_HDF5_VERSION = 2
_OPAQUE = ("sparse", "object", "function", "opaque")
# The type that values are stored in is known only once they are read, so small arrays all are.
_SMALL_ARRAY = 1 << 22


def read(
    path: Path, *, variable: str | None = None, axes: str | Sequence[str] | None = None
) -> Cube:
    """Shapes and `axes` are as MATLAB shows them, whatever the version."""
    is_hdf5 = matlab.matfile_version(str(path))[0] == _HDF5_VERSION
    container = _list_hdf5(path) if is_hdf5 else _list_classic(path)
    sizes = {v.leaf: int(v.values().item()) for v in container.variables if _is_image_size(v)}
    image = sizes.get("nRow", 0), sizes.get("nCol", 0)
    if axes is None:
        container.variables[:] = [_as_image(table, *image) for table in container.variables]
    cube = choose(path, container, variable)
    if not is_hdf5 and not cube.members:
        if len(cube.shape) == 3:
            order = find_order(cube, container, axes)
            check_cube(tuple(cube.shape[axis] for axis in order), cube.store.dtype)
        first = cube.store[(slice(0, 1),) * len(cube.shape)]
        cube = replace(cube, store=replace(cube.store, dtype=first.dtype))
    return open_cube(path, cube, container, axes)


def _list_hdf5(path: Path) -> Container:
    from cppca.formats.containers.hdf5 import list_contents

    variables, left_out = [], []
    for variable in list_contents(path).variables:
        kind, store = variable.attributes.get("MATLAB_class"), transposed(variable.store)
        if variable.name.startswith("#") and variable.rank < 3:  # The items of cell arrays.
            continue
        if kind == "char" and variable.size < _SMALL_ARRAY:
            lines = np.atleast_2d(store[:]).astype("<u2")
            words = np.array([line.tobytes().decode("utf-16-le", "replace") for line in lines])
            variables.append(Variable(variable.name, words))
        elif variable.store.dtype.names == ("real", "imag"):
            variables.append(
                Variable(variable.name, LazyArray(store.shape, np.dtype(complex), np.empty))
            )
        elif kind == "cell" or "MATLAB_empty" in variable.attributes:
            left_out += [f"the cell array {variable.name}"] * (kind == "cell")
        else:
            variables.append(Variable(variable.name, store))
    return Container(variables, left_out=left_out)


def _list_classic(path: Path) -> Container:
    variables, left_out = [], []
    for name, shape, kind in matlab.whosmat(str(path)):
        if kind in _OPAQUE:
            left_out.append(f"the variable {name}")
        elif math.prod(shape) > _SMALL_ARRAY and kind not in ("struct", "cell"):
            dtype = np.dtype({"logical": "u1", "char": "U"}.get(kind, kind))
            store = LazyArray(shape, dtype, Loaded(partial(_load, path, name, name)))
            variables.append(Variable(name, store))
        else:
            for member, values in _members(name, _load_whole(path, name)):
                fetch = Loaded(partial(_load, path, name, member), values)
                variables.append(Variable(member, LazyArray(values.shape, values.dtype, fetch)))
    return Container([variable for variable in variables if variable.size], left_out=left_out)


def _members(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    """The arrays inside a struct or a cell array, at any depth: "scan/data", "bands{2}"."""
    values = np.asarray(value)
    items = list(enumerate(values.ravel(order="F"), 1)) if values.dtype.hasobject else []
    if values.dtype.names:
        for index, item in items:
            prefix = f"{name}({index})" if len(items) > 1 else name
            for field in values.dtype.names:
                yield from _members(f"{prefix}/{field}", item[field])
    elif not items or not all(isinstance(item, np.ndarray) for _, item in items):
        yield name, values
    elif all(item.dtype.kind == "U" and item.size < 2 for _, item in items):
        yield name, np.array(["".join(item) for _, item in items])
    else:
        for index, item in items:
            yield from _members(f"{name}{{{index}}}", item)


def _load_whole(path: Path, name: str) -> Any:
    return matlab.loadmat(str(path), variable_names=[name])[name]


def _load(path: Path, name: str, member: str) -> Array:
    return dict(_members(name, _load_whole(path, name)))[member]


def _is_image_size(variable: Variable) -> bool:
    return variable.leaf in ("nRow", "nCol") and variable.size == 1 and variable.is_real


def _as_image(table: Variable, rows: int, columns: int) -> Variable:
    """An unmixing set's bands × pixels matrix as a cube; its pixels run down the columns."""
    if len(table.shape) != 2 or table.rank < 2 or rows * columns not in table.shape or rows < 1:
        return table
    pixel_axis = int(table.shape[1] == rows * columns)
    shape = rows, columns, table.shape[1 - pixel_axis]
    fold = Loaded(partial(_fold, table, pixel_axis, shape))
    return Variable(table.name, LazyArray(shape, table.store.dtype, fold))


def _fold(table: Variable, pixel_axis: int, shape: tuple[int, ...]) -> Array:
    rows, columns, bands = shape
    pixels = np.moveaxis(table.values(), pixel_axis, 0)
    return pixels.reshape(columns, rows, bands).swapaxes(0, 1)
