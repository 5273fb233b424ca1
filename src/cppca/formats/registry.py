"""Which module reads and writes which file. A new format is one module and one entry here.

A module has `read(path, *, <the options it takes>) -> Cube`, and may have a context manager
`create(output: Output)` that yields a Writer.
"""

import importlib
import inspect
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from cppca.arrays import check_cube
from cppca.cube.companions import Companion
from cppca.cube.lazy import Cube
from cppca.cube.metadata import Metadata
from cppca.errors import FileError, InputError
from cppca.files import PathLike, reading
from cppca.formats.writer import Output, Writer


class _Format(NamedTuple):
    module: str
    reads: tuple[str, ...]
    writes: tuple[str, ...] = ()


ENVI_DATA_SUFFIXES = (".img", ".bsq", ".bil", ".bip", ".dat", ".raw", ".bin", ".rfl", ".envi")

_FORMATS = (
    _Format("envi", (".hdr",), (".hdr", *ENVI_DATA_SUFFIXES)),
    _Format("geotiff", (".tif", ".tiff"), (".tif", ".tiff")),
    _Format("hdf5", (".h5", ".hdf5", ".he5", ".hdf")),
    _Format("matlab", (".mat",)),
    _Format("netcdf", (".nc", ".nc4", ".cdf"), (".nc", ".nc4")),
    _Format("npy", (".npy",), (".npy",)),
    _Format("npz", (".npz",)),
    _Format("zarr", (".zarr",), (".zarr",)),
)
READERS = {suffix: entry.module for entry in _FORMATS for suffix in entry.reads}
WRITERS = {suffix: entry.module for entry in _FORMATS for suffix in entry.writes}


def read(
    path: PathLike,
    *,
    variable: str | None = None,
    axes: str | Sequence[str] | None = None,
    shape: Sequence[int] | None = None,
    dtype: npt.DTypeLike | None = None,
    interleave: str | None = None,
    nodata: float | None = None,
) -> Cube:
    """Open a file as a lazy (rows, cols, bands) cube; `np.asarray` gives its stored values.

    `variable` picks one array of a container, and `axes`, such as "bands,rows,cols", states the
    order of its axes. A headerless file needs `shape` (rows, cols, bands), `dtype` and
    `interleave`. `nodata` declares the no-data value, or overrides the file's.
    """
    layout = {"shape": shape, "dtype": dtype, "interleave": interleave}
    offered = {"variable": variable, "axes": axes, **layout}
    options = {name: value for name, value in offered.items() if value is not None}
    with reading(path):
        file = Path(path).absolute()
        if not file.exists():
            raise FileError(f"{path} does not exist; check the name and the folder.")
        # An ENVI data file can have any name.
        name = "zarr" if file.is_dir() else READERS.get(file.suffix.lower(), "envi")
        reader = _load("raw" if options.keys() & layout.keys() else name).read
        if unused := sorted(options.keys() - inspect.signature(reader).parameters.keys()):
            raise InputError(f"The option {unused[0]} does not apply to {path}; leave it out.")
        cube: Cube = reader(file, **options)
    if nodata is not None:
        cube.metadata = replace(cube.metadata, nodata=nodata).fitted(cube.shape[2], cube.dtype)
        if cube.metadata.nodata is None:
            raise InputError(
                f"No {cube.dtype} sample can equal the no-data value {nodata}; "
                "give the value as the file stores it."
            )
    return cube


def create(
    path: PathLike,
    *,
    shape: tuple[int, ...],
    dtype: npt.DTypeLike,
    metadata: Metadata | None = None,
    companions: Mapping[str, Companion] | None = None,
    flat: bool = False,
    row_chunk: int = 32,
    overwrite: bool = False,
    protect: Iterable[PathLike] = (),
) -> AbstractContextManager[Writer]:
    """A context that yields a Writer, and makes the file appear if it ends without an error.

    The name chooses the format. `shape` is (rows, cols, bands), and `flat` asks for
    (samples, bands) where the format has it. Strips written in parallel must start at multiples
    of `row_chunk`. The files in `protect` are never replaced.
    """
    file = Path(path).absolute()
    if (name := WRITERS.get(file.suffix.lower())) is None:
        raise InputError(
            f"The name {path} does not say which format to write; "
            f"end it with one of {' '.join(WRITERS)}."
        )
    shape, sample = tuple(map(int, shape)), np.dtype(dtype)
    check_cube(shape, sample)
    sample = sample.newbyteorder("=")
    metadata = (metadata or Metadata()).fitted(shape[2], sample)
    output = Output(
        file, shape, sample, metadata, flat, row_chunk, overwrite, tuple(protect), companions or {}
    )
    context: AbstractContextManager[Writer] = _load(name).create(output)
    return context


def _load(name: str) -> ModuleType:
    return importlib.import_module(f"cppca.formats.{name}")
