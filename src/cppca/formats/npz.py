"""NumPy's .npz archives. Nothing is ever unpickled."""

import struct
import zipfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from cppca.arrays import Array
from cppca.cube.cube import Cube
from cppca.cube.stored import LazyArray, Loaded
from cppca.formats.containers.find_cube import choose
from cppca.formats.containers.read_cf import open_cube
from cppca.formats.containers.variables import Container, Variable
from cppca.formats.npy import open_array, read_header

# A zip member's header ends with the lengths of the two fields that precede its data.
_MEMBER_HEADER = struct.Struct("<26xHH")


def read(
    path: Path, *, variable: str | None = None, axes: str | Sequence[str] | None = None
) -> Cube:
    variables = []
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                continue
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as content:
                shape, fortran, dtype = read_header(content)
                offset = member.header_offset + _MEMBER_HEADER.size + content.tell()
            if (
                member.compress_type == zipfile.ZIP_STORED
                and dtype.kind in "iuf"
                and len(shape) > 1
            ):
                file.seek(member.header_offset)
                offset += sum(_MEMBER_HEADER.unpack(file.read(_MEMBER_HEADER.size)))
                store = open_array(path, shape, fortran, dtype, offset)
            else:
                store = LazyArray(shape, dtype, Loaded(partial(_load, path, name)))
            variables.append(Variable(name, store))
    container = Container(variables)
    return open_cube(path, choose(path, container, variable), container, axes)


def _load(path: Path, name: str) -> Array:
    with np.load(path, allow_pickle=False) as archive:
        return np.asarray(archive[name])
