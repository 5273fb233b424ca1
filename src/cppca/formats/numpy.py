"""NumPy's .npy files and .npz archives. Nothing is ever unpickled."""

import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from cppca.arrays import Array
from cppca.cube.axes import Axes
from cppca.cube.cube import Cube, Extent
from cppca.cube.stored import loaded_whole, transposed
from cppca.errors import NotACubeError
from cppca.formats.containers.find_cube import find_cube
from cppca.formats.containers.read_cf import open_variable
from cppca.formats.containers.variables import Container, Variable
from cppca.formats.raw import RawArray, raw_writer
from cppca.formats.writer import Output, Writer

# A zip member's header ends with the lengths of the two fields that precede its data.
_MEMBER_HEADER = struct.Struct("<26xHH")


def read(path: Path, *, axes: Axes = None) -> Cube:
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
