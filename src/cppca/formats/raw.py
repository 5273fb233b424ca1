"""Plain arrays of samples in a file: headerless dumps, the data of ENVI, and NumPy's .npy and .npz.

Nothing is ever unpickled.
"""

import math
import struct
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from cppca.arrays import Array
from cppca.checks import check_cube
from cppca.cube.axes import INTERLEAVE_ORDERS, STORED_AXES, Axes
from cppca.cube.cube import Cube, Extent, StoredCube, loaded_whole, transposed
from cppca.cube.metadata import Metadata
from cppca.errors import FileError, InputError, NotACubeError
from cppca.formats.containers.read_cf import open_variable
from cppca.formats.containers.variables import Container, Variable, find_cube
from cppca.formats.output import Output, Writer, arranged, row_index

# A zip member's header ends with the lengths of the two fields that precede its data.
_MEMBER_HEADER = struct.Struct("<26xHH")


@dataclass(frozen=True)
class RawArray:
    """A C-ordered array at `offset` in a file.

    It is read with plain reads: the pages of a memory map would count as resident memory.
    """

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int = 0

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    @property
    def chunks(self) -> tuple[int, ...]:
        """Cutting the last axis takes a read per run of samples, so it is best kept whole."""
        return (*[1] * (len(self.shape) - 1), self.shape[-1])

    @property
    def extent(self) -> Extent:
        return Extent(self.path, self.end - self.offset, self.offset, self.shape)

    def __getitem__(self, key: tuple[slice, ...]) -> Array:
        """Read slices of step 1, of which at most one cuts its axis."""
        shape = [len(range(size)[part]) for size, part in zip(self.shape, key, strict=True)]
        block = np.empty(shape, self.dtype)
        with self.path.open("rb") as file:
            for run in self._runs(file, key, block):
                if file.readinto(run) < len(run):
                    raise EOFError("it has become shorter since it was opened")
        return block

    def write_rows(self, axes: Sequence[int | None], start: int, block: Array) -> None:
        """Write rows, whose `axes` it has. Each call opens the file, so any thread may write."""
        key = row_index(axes, slice(start, start + len(block)))
        with self.path.open("r+b") as file:
            file.writelines(self._runs(file, key, arranged(block, axes, self.dtype)))

    def _runs(self, file: IO[bytes], key: tuple[slice, ...], block: Array) -> Iterator[memoryview]:
        """Move to each contiguous part of a block in the file, and yield the block's bytes."""
        axis = next((i for i, size in enumerate(self.shape) if block.shape[i] < size), 0)
        step = math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize
        for index, run in enumerate(block.reshape(math.prod(self.shape[:axis]), -1).view(np.uint8)):
            file.seek(self.offset + (index * self.shape[axis] + (key[axis].start or 0)) * step)
            yield run.data


def stored_shape(shape: Sequence[int], interleave: str) -> tuple[int, ...]:
    """(rows, cols, bands) in the order of a file with this interleave."""
    return tuple(shape[axis] for axis in STORED_AXES[interleave])


def raw_writer(output: Output, path: Path, dtype: Any, interleave: str, offset: int = 0) -> Writer:
    """A writer of samples at `offset`."""
    array = RawArray(path, stored_shape(output.shape, interleave), np.dtype(dtype), offset)
    with path.open("ab") as file:
        file.truncate(max(file.tell(), array.end))
    store = partial(array.write_rows, STORED_AXES[interleave])
    return Writer(output.path, output.shape, store, parallel=True)


def read_raw(path: Path, *, shape: Any = None, dtype: Any = None, interleave: Any = None) -> Cube:
    """Read a file that has no header. Its size must be exactly what the arguments imply."""
    if shape is None or dtype is None or interleave is None:
        raise InputError(
            "A headerless file needs all of shape (rows, cols, bands), dtype and interleave; "
            "a file with a header needs none of them."
        )
    if np.shape(shape) != (3,) or np.asarray(shape).dtype.kind not in "iu":
        raise InputError(f"The shape is {shape!r}; give three integers: rows, cols and bands.")
    try:
        sample = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise InputError(
            f"{dtype!r} is not a data type; give one like uint16, float32 or >i2 (big-endian)."
        ) from None
    sizes = tuple(map(int, shape))
    check_cube(sizes, sample)
    interleave = str(interleave).lower()
    metadata = Metadata(interleave=interleave)
    array = RawArray(path, stored_shape(sizes, interleave), sample)
    if (size := path.stat().st_size) != array.end:
        raise FileError(
            f"{path} has {size:,} bytes but shape {sizes} of {sample} makes {array.end:,}. "
            "Check the shape and the dtype."
        )
    return StoredCube(array, INTERLEAVE_ORDERS[interleave], metadata, files=[path])


def read_npy(path: Path, *, axes: Axes = None) -> Cube:
    with path.open("rb") as file:
        store, extent = _in_place(path, file)
    if store.dtype.kind not in "iufc":
        raise NotACubeError(f"{path} holds an array of {store.dtype}; give one of real numbers.")
    cube = open_variable(path, Variable("", store), Container([]), axes)
    cube.extent = extent
    return cube


def read_archive(path: Path, *, variable: str | None = None, axes: Axes = None) -> Cube:
    """Members that are not compressed are read in place, by rows."""
    variables = []
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        for member in (m for m in archive.infolist() if m.filename.endswith(".npy")):
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as content:
                shape, _, dtype = _read_header(content)
            store = loaded_whole(shape, dtype, partial(_load_member, path, name))
            if member.compress_type == zipfile.ZIP_STORED and dtype.kind in "iuf" and shape[1:]:
                file.seek(member.header_offset)
                file.read(sum(_MEMBER_HEADER.unpack(file.read(_MEMBER_HEADER.size))))
                store, _ = _in_place(path, file)
            variables.append(Variable(name, store))
    others = [f"the member {name}" for name in archive.namelist() if not name.endswith(".npy")]
    container = Container(variables, left_out=others)
    return open_variable(path, find_cube(path, container, variable), container, axes)


@contextmanager
def create(output: Output) -> Iterator[Writer]:
    rows, columns, bands = output.shape
    shape = (rows * columns, bands) if output.flat else output.shape
    header = {"descr": output.dtype.str, "fortran_order": False, "shape": shape}
    fields = [f for f in output.metadata.present() if f not in ("interleave", "coding", "layout")]
    lost = [f"the metadata ({', '.join(fields)})"] if fields else []
    with output.staged() as (path,):
        with path.open("wb") as file:
            npy.write_array_header_1_0(file, header)
        writer = raw_writer(output, path, output.dtype, "bip", path.stat().st_size)
        writer.left_out = (*lost, *(f"the array {name}" for name in output.companions))
        yield writer


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether it is in Fortran order, and the data type."""
    is_first_version = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(file)


def _in_place(path: Path, file: IO[bytes]) -> tuple[Any, Extent]:
    """The array whose header is next in an open file."""
    shape, fortran, dtype = _read_header(file)
    array = RawArray(path, shape[::-1] if fortran else shape, dtype, file.tell())
    return transposed(array) if fortran else array, array.extent._replace(shape=())


def _load_member(path: Path, name: str) -> Array:
    with np.load(path, allow_pickle=False) as archive:
        return np.asarray(archive[name])
