"""MATLAB files: v7.3 is HDF5 with reversed axes, and scipy.io reads the older ones."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from cppca.arrays import Array
from cppca.cube.lazy import Cube
from cppca.cube.stored import LazyArray, Loaded, transposed
from cppca.cube.variables import Variable, choose, open_cube, text
from cppca.errors import require

matlab = require("scipy.io.matlab", extra="hdf5", purpose="Reading MATLAB files")

_HDF5_VERSION = 2
_NOT_NUMBERS = ("char", "logical", "cell", "struct", "sparse", "object", "function", "opaque")


def read(
    path: Path, *, variable: str | None = None, axes: str | Sequence[str] | None = None
) -> Cube:
    """Shapes and `axes` are as MATLAB shows them, whatever the version."""
    is_hdf5 = matlab.matfile_version(str(path))[0] == _HDF5_VERSION
    variables = _list_hdf5(path) if is_hdf5 else _list_classic(path)
    sizes = {v.name: int(v.values().item()) for v in variables if _is_image_size(v)}
    image = sizes.get("nRow", 0), sizes.get("nCol", 0)
    if axes is None:
        variables = [_as_image(variable, *image) for variable in variables]
    cube = choose(path, variables, variable)
    if not is_hdf5:  # The type that the values are stored in is known only once they are read.
        first = cube.store[(slice(0, 1),) * len(cube.shape)]
        cube = replace(cube, store=replace(cube.store, dtype=first.dtype))
    return open_cube(path, cube, variables, axes)


def _list_hdf5(path: Path) -> list[Variable]:
    from cppca.formats.hdf5 import list_variables

    return [
        Variable(variable.name, transposed(variable.store))
        for variable in list_variables(path)
        if not variable.name.startswith("#")
        and text(variable.attributes.get("MATLAB_class")) not in _NOT_NUMBERS
    ]


def _list_classic(path: Path) -> list[Variable]:
    return [
        Variable(name, LazyArray(shape, np.dtype(float), Loaded(partial(_load, path, name))))
        for name, shape, kind in matlab.whosmat(str(path))
        if kind not in _NOT_NUMBERS
    ]


def _load(path: Path, name: str) -> Array:
    return np.asarray(matlab.loadmat(str(path), variable_names=[name])[name])


def _is_image_size(variable: Variable) -> bool:
    return variable.name in ("nRow", "nCol") and variable.length == 1


def _as_image(table: Variable, rows: int, columns: int) -> Variable:
    """An unmixing set's bands × pixels matrix as a cube; its pixels run down the columns."""
    if len(table.shape) != 2 or table.length or rows * columns not in table.shape or rows < 1:
        return table
    pixel_axis = int(table.shape[1] == rows * columns)
    shape = rows, columns, table.shape[1 - pixel_axis]
    fold = Loaded(partial(_fold, table, pixel_axis, shape))
    return Variable(table.name, LazyArray(shape, table.store.dtype, fold))


def _fold(table: Variable, pixel_axis: int, shape: tuple[int, ...]) -> Array:
    rows, columns, bands = shape
    pixels = np.moveaxis(table.values(), pixel_axis, 0)
    return pixels.reshape(columns, rows, bands).swapaxes(0, 1)
