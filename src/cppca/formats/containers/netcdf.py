"""NetCDF: the classic kind is read here, and NetCDF-4 is written through h5netcdf."""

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
from cppca.cube.cube import Cube, LazyArray
from cppca.cube.metadata import Metadata
from cppca.errors import require
from cppca.files import write_all
from cppca.formats.containers.own_names import dataset_for
from cppca.formats.containers.read_cf import open_variable
from cppca.formats.containers.variables import Container, Variable, find_cube
from cppca.formats.containers.write_cf import strips, typed
from cppca.formats.description import NODATA
from cppca.formats.output import Output, Writer
from cppca.formats.raw import RawArray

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
    with path.open("rb") as file:
        container = _list_classic(path, file)
    found = find_cube(path, container, variable)
    found = with_default_fill(found, DEFAULT_FILLS.get(found.store.dtype.str[1:]))
    return open_variable(path, found, container, axes)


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
    output = replace(output, dtype=output.portable_dtype)
    with output.staged() as (path,):
        with _DeferringFile(path, "w+") as file:
            cubes = _write_outline(file, output)
        if file.error:
            raise file.error
        # The cube lies in contiguous runs of bytes, so HDF5 is not needed to fill them.
        with _require("h5py").File(path, "r") as outline:
            parts = [
                (cube, RawArray(path, cube.shape, output.dtype, outline[name].id.get_offset()))
                for name, cube in cubes.items()
            ]
        yield Writer(output.path, output.shape, partial(_store, parts), parallel=True)


def _store(parts: list[tuple[Variable, RawArray]], start: int, block: Array) -> None:
    for cube, array in parts:
        array.write_rows(cube.store.axes, start, block[..., cube.bands])


class _DeferringFile(io.FileIO):
    """Keeps a failure to write for later: HDF5 crashes the process if it meets a full disk."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            write_all(super(), memoryview(data).cast("B"))  # type: ignore[arg-type]
        except OSError as error:
            self.error = error
        return memoryview(data).nbytes

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = error
            return 0


def _write_outline(target: io.FileIO, output: Output) -> dict[str, Variable]:
    """Write everything but the cube's values, and return the variables that await them."""
    variables, groups = dataset_for(output, "netcdf")
    types = {"U": _require("h5py").string_dtype(), "e": "f4", "?": "i1"}
    sizes = (zip(v.dimensions, v.shape, strict=True) for v in variables.values())
    with _require("h5netcdf").File(target, "w") as file:
        file.dimensions = {name: size for pairs in sizes for name, size in pairs}
        for name, tags in groups.items():
            (file.create_group(name) if name else file).attrs.update(_chars(typed(tags)))
        for name, variable in variables.items():
            dtype = types.get(variable.store.dtype.char, variable.store.dtype)
            details = typed(variable.attributes, variable.store.dtype)
            fill = {"fillvalue": details.pop("_FillValue", None)}
            if is_default := variable.bands and is_default_fill(output.metadata, output.dtype):
                fill["fillvalue"] = output.dtype.type(output.metadata.nodata)
            fill |= {"fill_time": "never"} if variable.bands else {}
            array = file.create_variable(name, variable.dimensions, dtype, **fill)
            array.attrs.update(_chars(details))
            if is_default:
                del array.attrs["_FillValue"]
            if variable.bands:
                array[(0,) * array.ndim] = 0  # The first write gives the values their place.
            for part, strip in strips(variable):
                array[part] = strip.astype(dtype)
    return {name: variable for name, variable in variables.items() if variable.bands}


def _chars(attributes: Mapping[str, object]) -> dict[str, object]:
    """Text as NetCDF's classic character type, the one that every reader understands."""
    texts = {key: v for key, v in attributes.items() if isinstance(v, str) and v and v.isascii()}
    return {**attributes, **{key: np.bytes_(text) for key, text in texts.items()}}


def _list_classic(path: Path, file: IO[bytes]) -> Container:
    """Parse the header. SciPy's reader takes attributes such as "mode" for its own members."""

    def take(count: int) -> bytes:  # Each item is padded to four bytes.
        if file.tell() + count > file_size:
            raise EOFError("it ends inside its header")
        return file.read(count + -count % 4)[:count]

    def integer(size: int = 4) -> int:
        return int.from_bytes(take(size))

    def names() -> Iterator[str]:
        take(4)  # The tag of a list, whose items each begin with a name.
        return (take(integer()).decode(errors="replace") for _ in range(integer()))

    def attribute() -> Any:
        dtype = _TYPES[integer()]
        data = take(integer() * dtype.itemsize)
        return data if dtype.kind == "S" else np.frombuffer(data, dtype)

    file_size = path.stat().st_size
    version, n_records = take(4)[3], integer()
    sizes = {name: integer() for name in names()}
    tags, variables, slabs = {name: attribute() for name in names()}, [], []
    for name in names():
        dims = tuple([*sizes][integer()] for _ in range(integer()))
        attributes = {key: attribute() for key in names()}
        dtype, _, start = _TYPES[integer()], take(4), integer(4 * version)
        # A first dimension of length 0 counts records, each with a slab of every such variable.
        shape, in_records = tuple(sizes[d] or n_records for d in dims), 0 in map(sizes.get, dims)
        slabs += [math.prod(shape[1:]) * dtype.itemsize] * in_records
        fetch = partial(_fetch, path, shape, dtype, start, slabs if in_records else [])
        variables.append(Variable(name, LazyArray(shape, dtype, fetch), dims, attributes))
    for variable in variables:  # A file that is cut short fails here.
        variable.store[(slice(0),) * len(variable.shape)]
    return Container(variables, {"": tags}, format="netcdf")


def _fetch(path: Path, shape: Any, dtype: Any, start: int, slabs: list[int], key: Any) -> Array:
    """`slabs` are the sizes of all that a record holds, if the variable is in the records."""
    strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
    if len(slabs) > 1:
        strides[0] = sum(size + -size % 4 for size in slabs)
    # The map lasts for one strip, so its pages do not add up in resident memory.
    data = np.memmap(path, mode="r")[start:]
    return np.array(np.ndarray(shape, dtype, data, strides=strides)[*key, ...])
