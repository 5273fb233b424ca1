"""MATLAB files: v7.3 is HDF5 with reversed axes, and scipy.io reads the older ones."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.checks import check_cube
from cppca.cube.axes import Axes
from cppca.cube.cube import Cube, LazyArray, loaded_whole, transposed
from cppca.errors import require
from cppca.formats.containers.read_cf import open_variable
from cppca.formats.containers.variables import Container, Variable, find_cube, find_order

matlab = require("scipy.io.matlab", extra="hdf5", purpose="Reading MATLAB files")

_HDF5_VERSION = 2  # What `matfile_version` calls v7.3.
_OPAQUE = ("sparse", "object", "function", "opaque")
# An array's stored type is known only once it is read. This limits the items read just for that.
_SMALL_ARRAY = 1 << 22


def read(path: Path, *, variable: str | None = None, axes: Axes = None) -> Cube:
    """Shapes and `axes` are as MATLAB shows them, whatever the version."""
    is_hdf5 = matlab.matfile_version(str(path))[0] == _HDF5_VERSION
    container = _list_hdf5(path) if is_hdf5 else _list_classic(path)
    scalars = {v.leaf: v for v in container.variables if v.size == 1 and v.is_real}
    if axes is None and {"nRow", "nCol"} <= scalars.keys():
        rows, columns = (int(scalars[name].values().item()) for name in ("nRow", "nCol"))
        container.variables[:] = [_as_image(table, rows, columns) for table in container.variables]
    cube = find_cube(path, container, variable)
    if isinstance(cube.store, LazyArray) and not cube.members:
        if len(cube.shape) == 3:
            order = find_order(cube, container, axes)
            check_cube(tuple(cube.shape[axis] for axis in order), cube.store.dtype)
        # MATLAB may store doubles as integers, and those are the stored values.
        first = cube.store[(slice(0, 1),) * len(cube.shape)]
        cube = replace(cube, store=replace(cube.store, dtype=first.dtype))
    return open_variable(path, cube, container, axes)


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
            unread = LazyArray(store.shape, np.dtype(complex), np.empty)  # Refused for its type.
            variables.append(Variable(variable.name, unread))
        elif kind == "cell":
            left_out.append(f"the cell array {variable.name}")
        elif "MATLAB_empty" not in variable.attributes:
            variables.append(Variable(variable.name, store))
    return Container(variables, left_out=left_out)


def _list_classic(path: Path) -> Container:
    variables, left_out = [], []
    for name, shape, kind in matlab.whosmat(str(path)):
        if kind in _OPAQUE:
            left_out.append(f"the variable {name}")
        elif math.prod(shape) > _SMALL_ARRAY and kind not in ("struct", "cell"):
            dtype = np.dtype({"logical": "u1", "char": "U"}.get(kind, kind))
            variables.append(Variable(name, loaded_whole(shape, dtype, partial(_load, path, name))))
        else:
            variables += [Variable(*member) for member in _members(name, _load(path, name))]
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


def _load(path: Path, name: str) -> Any:
    return matlab.loadmat(str(path), variable_names=[name])[name]


def _as_image(table: Variable, rows: int, columns: int) -> Variable:
    """An unmixing set's bands × pixels matrix as a cube; its pixels run down the columns."""
    if len(table.shape) != 2 or table.rank < 2 or rows * columns not in table.shape or rows < 1:
        return table
    pixel_axis = int(table.shape[1] == rows * columns)
    shape = rows, columns, table.shape[1 - pixel_axis]
    fold = partial(_fold, table, pixel_axis, shape)
    return Variable(table.name, loaded_whole(shape, table.store.dtype, fold))


def _fold(table: Variable, pixel_axis: int, shape: tuple[int, ...]) -> Array:
    pixels = np.moveaxis(table.values(), pixel_axis, 0)
    return pixels.reshape(shape[1], shape[0], -1).swapaxes(0, 1)
