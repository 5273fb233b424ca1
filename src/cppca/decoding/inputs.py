"""The one place where a user's input is opened."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from cppca.cube.adapters import as_cube
from cppca.cube.lazy import Cube
from cppca.cube.metadata import Metadata
from cppca.decoding.camera_files import holds_measurements, load_measurements
from cppca.errors import InputError, StreamError
from cppca.files import PathLike, reading
from cppca.formats.registry import read
from cppca.sensing.measurements import Measurements
from cppca.stream.packets import MAGIC
from cppca.stream.reader import StreamReader

StreamLike: TypeAlias = bytes | bytearray | memoryview | PathLike
Decodable: TypeAlias = Measurements | StreamReader | StreamLike


def open_input(
    source: Any, *, salvage: bool = False, verify: bool = False, **options: Any
) -> Cube | Measurements | StreamReader:
    """Any input, as what it is. `options` are those of `read`, which only a cube's file takes."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).absolute()
        if is_cppca(path):
            source = StreamReader(path, salvage=salvage, verify=verify)
        elif holds_measurements(path):
            source = load_measurements(source)
        else:
            return read(source, **options)
    elif isinstance(source, bytes | bytearray | memoryview):
        source = StreamReader(bytes(source), salvage=salvage, verify=verify)
    if given := [name for name, value in options.items() if value is not None]:
        raise InputError(f"The option {given[0]} applies only to a cube's file; leave it out.")
    return source if isinstance(source, Measurements | StreamReader) else as_cube(source)


def open_source(
    source: Decodable, *, salvage: bool = False, verify: bool = True
) -> Measurements | StreamReader:
    """An input that is to be decoded. A file is taken for a stream whatever its name."""
    if isinstance(source, str | os.PathLike):
        if Path(source).suffix.lower() == ".npz":
            return load_measurements(source)
        return StreamReader(Path(source).absolute(), salvage=salvage, verify=verify)
    opened = open_input(source, salvage=salvage, verify=verify)
    if isinstance(opened, Cube):
        raise InputError(
            f"A {type(source).__name__} cannot be decoded; give the result of project or encode, "
            "or the path of a stream."
        )
    return opened


def is_cppca(path: Path) -> bool:
    """Whether cppca wrote this file, going by its name or its first bytes."""
    if path.suffix.lower() == ".cppca" or not path.is_file():
        return path.suffix.lower() == ".cppca"
    with reading(path), path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def float_type(source: Measurements | StreamReader) -> np.dtype[Any]:
    """The floats that hold a source's spectra without further loss."""
    if isinstance(source, Measurements):
        return source.values.dtype
    return np.result_type(source.layout.dtype, np.float32)


def metadata_of(source: Measurements | StreamReader) -> Metadata:
    """The cube's metadata, with a no-data value declared if lost rows need one."""
    layout = source.layout
    try:
        metadata = Metadata.from_json(layout.metadata, bands=layout.n_bands)
    except InputError as error:
        raise StreamError(f"The stream is not valid. {error}") from None
    metadata = metadata.fitted(layout.n_bands, layout.dtype)
    if metadata.nodata is None and isinstance(source, StreamReader) and source.lost_rows:
        if layout.dtype.kind == "f":
            return replace(metadata, nodata=np.nan)
        limits = np.iinfo(layout.dtype)
        return replace(metadata, nodata=limits.min or limits.max)
    return metadata
