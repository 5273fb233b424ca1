"""Which module reads and writes which file. A new format is one module and one entry in kinds.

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

import numpy as np
import numpy.typing as npt

from cppca.checks import check_cube
from cppca.cube.companions import Companion
from cppca.cube.cube import Cube
from cppca.cube.metadata import Metadata
from cppca.errors import FileError, InputError, MissingExtraError
from cppca.files import PathLike, reading
from cppca.formats import kinds
from cppca.formats.envi.header import read_header
from cppca.formats.envi.pairs import data_for, data_of, header_of, is_header, tiff_of
from cppca.formats.kinds import ENVI_DATA_SUFFIXES as ENVI_DATA_SUFFIXES
from cppca.formats.kinds import READERS as READERS
from cppca.formats.kinds import WRITERS as WRITERS
from cppca.formats.writer import Output, Writer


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
        file = Path(path).expanduser().absolute()
        if not file.exists():
            raise FileError(f"{path} does not exist; check the name and the folder.")
        name, file = ("raw", file) if options.keys() & layout.keys() else _identify(file)
        reader = _load(name).read
        if unused := sorted(options.keys() - inspect.signature(reader).parameters.keys()):
            raise InputError(f"The option {unused[0]} does not apply to {path}; leave it out.")
        cube: Cube = reader(file, **options)
    if nodata is not None:
        cube.metadata = replace(cube.metadata, nodata=nodata).checked_for(cube.shape[2], cube.dtype)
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
    file = Path(path).expanduser().absolute()
    if (name := WRITERS.get(file.suffix.lower())) is None:
        raise InputError(
            f"The name {path} does not say which format to write; "
            f"end it with one of {' '.join(WRITERS)}."
        )
    shape, sample = tuple(map(int, shape)), np.dtype(dtype)
    check_cube(shape, sample)
    sample = sample.newbyteorder("=")
    metadata = (metadata or Metadata()).checked_for(shape[2], sample)
    output = Output(
        file, shape, sample, metadata, flat, row_chunk, overwrite, tuple(protect), companions or {}
    )
    context: AbstractContextManager[Writer] = _load(name).create(output)
    return context


def _identify(path: Path) -> tuple[str, Path]:
    """The module that reads a file, and the file to give it: a header may stand for another."""
    suffix = path.suffix.lower()
    if path.is_dir() or suffix == ".zarr":
        return "containers.zarr" if kinds.is_zarr(
            path
        ) or suffix == ".zarr" else "gdal.images", path
    if is_header(path):
        return _identify_header(path)
    start = kinds.first_bytes(path)
    # ENVI data can have any name and, by chance, any first bytes.
    header = None if suffix in READERS else header_of(path)
    is_envi = header and read_header(header) is not None
    if is_envi and suffix in ("", *kinds.ENVI_DATA_SUFFIXES):
        return "envi.files", path
    for signature, remedy in kinds.UNREAD.items():
        if start.startswith(signature):
            raise FileError(f"cppca does not read {path}, which is {remedy}.")
    if name := kinds.recognise(start) or READERS.get(suffix) or "envi.files" * bool(is_envi):
        return name, path
    if found := _for_gdal(path):
        return "gdal.rasters", found
    if header:
        raise _not_envi(header)
    if suffix in ("", *kinds.ENVI_DATA_SUFFIXES):
        raise FileError(
            f"{path} has no ENVI header ({path.stem}.hdr) or label beside it. "
            "To read raw samples, give a shape, dtype and interleave."
        )
    raise FileError(
        f"{path} is not in a format that cppca reads. Convert it to GeoTIFF, NetCDF, HDF5 or "
        "NumPy; or, if it holds only raw samples, give a shape, dtype and interleave."
    )


def _identify_header(path: Path) -> tuple[str, Path]:
    header = read_header(path)
    if header is None:
        data = data_of(path)
        if data and _for_gdal(data, needed=True):
            return "gdal.rasters", data
        raise _not_envi(path)
    of_tiff = header.get("file type", "").lower() == "tiff" or not data_for(path)
    tiff = tiff_of(path) if of_tiff else None
    return ("gdal.geotiff", tiff) if tiff else ("envi.files", path)


def _for_gdal(path: Path, *, needed: bool = False) -> Path | None:
    """The file, or its label, if GDAL reads it. Without GDAL, only some names ask for it."""
    try:
        found: Path | None = _load("gdal.rasters").find(path)
    except MissingExtraError:
        if needed or path.suffix.lower() in (".cub", ".qub", ".xml") or header_of(path):
            raise
        return None
    return found


def _not_envi(header: Path) -> FileError:
    return FileError(
        f'{header} does not start with "ENVI", so it is not an ENVI header, and GDAL does not '
        "read it either. To read the data without it, give a shape, dtype and interleave."
    )


def _load(name: str) -> ModuleType:
    return importlib.import_module(f"cppca.formats.{name}")
