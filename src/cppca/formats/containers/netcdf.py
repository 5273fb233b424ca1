"""NetCDF: the classic kind is read, and NetCDF-4 is written through h5netcdf.

The classic header is parsed here, since SciPy's reader confuses attributes with its own members.
"""

import io
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.axes import Axes
from cppca.cube.cube import Cube, Extent, LazyArray
from cppca.cube.metadata import Metadata
from cppca.errors import require
from cppca.formats.containers.position import is_rotated, upright_axes
from cppca.formats.containers.read_cf import open_variable
from cppca.formats.containers.variables import Container, Variable, find_cube
from cppca.formats.containers.write_cf import CUBE, lay_out, strips
from cppca.formats.description import NODATA
from cppca.formats.raw import raw_writer
from cppca.formats.registry import Output, Writer

#: What netCDF puts in samples that were never written. As in its own tools, any byte is valid.
DEFAULT_FILLS = {
    **{"i2": -32767, "i4": -2147483647, "i8": -9223372036854775806},
    **{"u2": 65535, "u4": 4294967295, "u8": 18446744073709551614},
    **dict.fromkeys(("f4", "f8"), 15.0 * 2.0**119),
}
_require = partial(require, extra="hdf5", purpose="Writing NetCDF")
_TYPES = dict(enumerate(map(np.dtype, ("i1", "S1", ">i2", ">i4", ">f4", ">f8")), 1))


def read(path: Path, *, variable: str | None = None, axes: Axes = None) -> Cube:
    """Read classic NetCDF. The registry knows the other kind by its first bytes, as HDF5."""
    container, extent = _list_classic(path)
    found = find_cube(path, container, variable)
    found = with_default_fill(found, DEFAULT_FILLS.get(found.store.dtype.str[1:]))
    cube = open_variable(path, found, container, axes)
    cube.extent = extent
    return cube


def with_default_fill(variable: Variable, fill: float | None) -> Variable:
    """With what unwritten samples hold as no-data. A `_FillValue` of None marks it as unstated."""
    keys = [key for owner in (variable, *variable.members) for key in owner.attributes]
    if fill is None or "missing_value" in keys or any(map(NODATA.fullmatch, keys)):
        return variable
    return replace(variable, attributes={**variable.attributes, "_FillValue": None, "nodata": fill})


def is_default_fill(metadata: Metadata, dtype: np.dtype[Any]) -> bool:
    """Whether the no-data value was such a default, which a copy should not state either."""
    unstated = metadata.attributes.get("_FillValue", 0) is None
    return unstated and metadata.nodata == DEFAULT_FILLS.get(dtype.str[1:], np.nan)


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
        yield raw_writer(output, path, output.portable_dtype, "bsq", offset)


class _DeferringFile(io.FileIO):
    """Keeps a failure to write for later: HDF5 crashes the process if it meets a full disk."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = error
            return 0


def _write_outline(target: io.FileIO, output: Output) -> None:
    """Write everything but the cube's values."""
    h5py, h5netcdf = _require("h5py"), _require("h5netcdf")
    metadata, dtype = output.metadata, output.portable_dtype
    dataset = lay_out(replace(output, dtype=dtype))
    y, x, band, *_ = dataset.dims
    variables = ({} if is_rotated(metadata) else upright_axes(output.shape)) | dataset.variables
    with h5netcdf.File(target, "w") as file:
        file.dimensions = dataset.dims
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
    texts = {key: v for key, v in attributes.items() if isinstance(v, str) and v and v.isascii()}
    return {**attributes, **{key: np.bytes_(text) for key, text in texts.items()}}


class _Header:
    """The parts of a NetCDF-3 header, each padded to four bytes. Numbers are big-endian."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size = file, size

    def take(self, count: int) -> bytes:
        if self._file.tell() + count > self._size:
            raise EOFError("it ends inside its header")
        return self._file.read(count + -count % 4)[:count]

    def integer(self, size: int = 4) -> int:
        return int.from_bytes(self.take(size))

    def name(self) -> str:
        return self.take(self.integer()).decode(errors="replace")

    def items(self) -> range:
        self.take(4)  # The tag of the list.
        return range(self.integer())

    def attributes(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for _ in self.items():
            name, dtype = self.name(), _TYPES[self.integer()]
            data = self.take(self.integer() * dtype.itemsize)
            found[name] = data if dtype.kind == "S" else np.frombuffer(data, dtype)
        return found


def _list_classic(path: Path) -> tuple[Container, Extent]:
    with path.open("rb") as file:
        header = _Header(file, path.stat().st_size)
        version, n_records = header.take(4)[3], header.integer()
        dimensions = [(header.name(), header.integer()) for _ in header.items()]
        tags, listed = header.attributes(), []
        for _ in header.items():
            name = header.name()
            axes = [dimensions[header.integer()] for _ in range(header.integer())]
            attributes, dtype, _ = header.attributes(), _TYPES[header.integer()], header.take(4)
            listed.append((name, axes, attributes, dtype, header.integer(4 * version)))
        end = file.tell()
    # A first dimension of length 0 counts records, each with a slice of every such variable.
    slabs = [
        math.prod(size for _, size in axes[1:]) * dtype.itemsize
        for _, axes, _, dtype, _ in listed
        if axes and not axes[0][1]
    ]
    record = sum(size + -size % 4 for size in slabs) if len(slabs) > 1 else sum(slabs)
    variables = []
    for name, axes, attributes, dtype, start in listed:
        shape = tuple(size or n_records for _, size in axes)
        strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
        strides[:1] = [record] if axes and not axes[0][1] else strides[:1]
        last = start + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        end = max(end, last + dtype.itemsize if all(shape) else 0)
        store = LazyArray(shape, dtype, partial(_fetch, path, shape, dtype, start, strides))
        variables.append(Variable(name, store, tuple(name for name, _ in axes), attributes))
    padded = min(end + -end % 4, max(end, path.stat().st_size))
    return Container(variables, {"": tags}), Extent(path, padded, 0)


def _fetch(path: Path, shape: Any, dtype: Any, start: int, strides: Any, key: Any) -> Array:
    # The map lasts for one strip, so its pages do not add up in resident memory.
    data = np.memmap(path, mode="r")
    whole = np.ndarray(shape, dtype, data, start, strides) if all(shape) else np.empty(shape, dtype)
    return np.array(whole[*key, ...])
