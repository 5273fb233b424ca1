"""NetCDF: the classic kind is read through scipy.io, and NetCDF-4 written through h5netcdf."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.cube import Cube
from cppca.cube.stored import LazyArray
from cppca.errors import require
from cppca.formats.containers.fills import is_default_fill, with_default_fill
from cppca.formats.containers.find_cube import choose
from cppca.formats.containers.labels import is_rotated, upright_axes
from cppca.formats.containers.read_cf import open_cube
from cppca.formats.containers.variables import Container, Variable
from cppca.formats.containers.write_cf import CUBE, lay_out, strips
from cppca.formats.raw import RawWriter
from cppca.formats.writer import Output, Writer

_require = partial(require, extra="hdf5", purpose="Writing NetCDF")


def read(
    path: Path, *, variable: str | None = None, axes: str | Sequence[str] | None = None
) -> Cube:
    """Read classic NetCDF. The registry knows the other kind by its first bytes, as HDF5."""
    with path.open("rb") as handle, _scipy_file(handle) as file:
        variables = [
            Variable(
                name,
                LazyArray(stored.shape, stored.data.dtype, partial(_fetch, path, name)),
                stored.dimensions,
                dict(stored._attributes),
            )
            for name, stored in file.variables.items()
        ]
        container = Container(variables, {"": dict(file._attributes)})
    cube = choose(path, container, variable)
    return open_cube(path, with_default_fill(cube), container, axes)


def _scipy_file(handle: IO[bytes]) -> Any:
    scipy_io = require("scipy.io", extra="hdf5", purpose="Reading NetCDF-3 files")
    return scipy_io.netcdf_file(handle, mmap=True)


def _fetch(path: Path, name: str, key: tuple[slice, ...]) -> Array:
    # The map lasts for one strip, so its pages do not add up in resident memory.
    with path.open("rb") as handle, _scipy_file(handle) as file:
        block: Array = file.variables[name].data[*key, ...].copy()
    return block


@contextmanager
def create(output: Output) -> Iterator[Writer]:
    with output.staged() as (path,):
        with _DeferringFile(path, "w+") as file:
            _write_outline(file, output)
        if file.error:
            raise file.error
        with _require("h5py").File(path, "r") as outline:
            offset = outline[CUBE].id.get_offset()
        # The cube is one contiguous run of bytes, so HDF5 is not needed to fill it.
        yield RawWriter(output, path, output.portable_dtype, "bsq", offset)


class _DeferringFile(io.FileIO):
    """Keeps a failure to write for later: HDF5 crashes the process if it meets a full disk."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        with self._deferred():
            while rest:
                rest = rest[super().write(rest) :]
        return size

    def truncate(self, size: int | None = None) -> int:
        with self._deferred():
            return super().truncate(size)
        return 0

    @contextmanager
    def _deferred(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = error


def _write_outline(target: io.FileIO, output: Output) -> None:
    """Write everything but the cube's values."""
    h5py, h5netcdf = _require("h5py"), _require("h5netcdf")
    metadata, dtype = output.metadata, output.portable_dtype
    dataset = lay_out(output.shape, dtype, metadata, output.companions)
    y, x, band = dataset.dims
    variables = ({} if is_rotated(metadata) else upright_axes(output.shape)) | dataset.variables
    with h5netcdf.File(target, "w") as file:
        file.dimensions = dict(zip(dataset.dims, output.shape, strict=True)) | dataset.sizes
        for name, details in dataset.groups.items():
            (file.create_group(name) if name else file).attrs.update(_chars(details))
        for name, (axes, values, details) in variables.items():
            stored = {"U": h5py.string_dtype(), "e": "f4"}.get(values.dtype.char, values.dtype)
            fill = details.pop("_FillValue", None)
            variable = file.create_variable(name, axes, stored, fillvalue=fill)
            variable.attrs.update(_chars(details))
            for part, strip in strips(values):
                variable[part] = strip.astype(stored)
        fill = dataset.attributes.pop("_FillValue", None)
        cube = file.create_variable(CUBE, (band, y, x), dtype, fillvalue=fill, fill_time="never")
        cube.attrs.update(_chars(dataset.attributes))
        if is_default_fill(metadata, dtype):
            del cube.attrs["_FillValue"]
        cube[0, 0, 0] = 0  # The first write gives the values their place in the file.


def _chars(attributes: Mapping[str, object]) -> dict[str, object]:
    """Text as NetCDF's classic character type, the one that every reader understands."""
    return {
        key: np.bytes_(value) if isinstance(value, str) and value and value.isascii() else value
        for key, value in attributes.items()
    }
