"""Classic NetCDF, which is not HDF5, through scipy.io."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from cppca.arrays import Array
from cppca.cube.lazy import Cube
from cppca.cube.stored import LazyArray
from cppca.cube.variables import Variable, choose, open_cube
from cppca.errors import require

scipy_io = require("scipy.io", extra="hdf5", purpose="Reading NetCDF-3 files")


def read(
    path: Path, *, variable: str | None = None, axes: str | Sequence[str] | None = None
) -> Cube:
    with path.open("rb") as handle, scipy_io.netcdf_file(handle, mmap=True) as file:
        variables = [
            Variable(
                name,
                LazyArray(stored.shape, stored.data.dtype, partial(_fetch, path, name)),
                stored.dimensions,
                dict(stored._attributes),
            )
            for name, stored in file.variables.items()
        ]
    return open_cube(path, choose(path, variables, variable), variables, axes)


def _fetch(path: Path, name: str, key: tuple[slice, ...]) -> Array:
    # The map lasts for one strip, so its pages do not add up in resident memory.
    with path.open("rb") as handle, scipy_io.netcdf_file(handle, mmap=True) as file:
        block: Array = file.variables[name].data[key].copy()
    return block
