"""NumPy's .npy. Nothing is ever unpickled."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from cppca.cube.axes import check_rank, kept_axes, parse_axes
from cppca.cube.cube import Cube
from cppca.cube.stored import StoredCube, View, transposed
from cppca.formats.raw import RawArray, RawWriter
from cppca.formats.writer import Output, Writer


def read(path: Path, *, axes: str | Sequence[str] | None = None) -> Cube:
    with path.open("rb") as file:
        store = open_array(path, *read_header(file), file.tell())
    if len(store.shape) > 3:
        store = View(store, kept_axes(store.shape))
    check_rank(store.shape)
    order = parse_axes(axes, store.shape) if axes else None
    return StoredCube(store, order, files=[path], chunks=store.chunks)


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether it is in Fortran order, and the data type."""
    if npy_format.read_magic(file) == (1, 0):
        return npy_format.read_array_header_1_0(file)
    return npy_format.read_array_header_2_0(file)


def open_array(
    path: Path, shape: tuple[int, ...], fortran: bool, dtype: np.dtype[Any], offset: int
) -> Any:
    array = RawArray(path, shape[::-1] if fortran else shape, dtype, offset)
    if not dtype.hasobject:
        array.check_size()
    return transposed(array) if fortran else array


@contextmanager
def create(output: Output) -> Iterator[Writer]:
    rows, columns, bands = output.shape
    shape = (rows * columns, bands) if output.flat else output.shape
    header = {"descr": output.dtype.str, "fortran_order": False, "shape": shape}
    with output.staged() as (path,):
        with path.open("wb") as file:
            npy_format.write_array_header_1_0(file, header)
        writer = RawWriter(output, path, output.dtype, "bip", path.stat().st_size)
        fields = [
            name for name in output.metadata.present() if name not in ("interleave", "coding")
        ]
        lost = [f"the metadata ({', '.join(fields)})"] if fields else []
        writer.left_out = (*lost, *(f"the array {name}" for name in output.companions))
        yield writer
