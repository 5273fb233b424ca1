"""Open whatever a user gives to be decoded."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from cppca.errors import InputError, StreamError
from cppca.files import PathLike, reading
from cppca.formats import Metadata
from cppca.pipeline.camera_files import holds_measurements, load_measurements
from cppca.sensing.measurements import Measurements
from cppca.stream.packets import MAGIC, VERSION
from cppca.stream.reader import StreamReader

StreamLike: TypeAlias = bytes | bytearray | memoryview | PathLike
Decodable: TypeAlias = Measurements | StreamLike


def is_cppca(source: Any) -> bool:
    """Whether this is bytes, or a file that cppca wrote, going by its name or its first bytes."""
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, bytes | bytearray | memoryview)
    path = Path(source)
    if path.suffix.lower() == ".cppca" or not path.is_file():
        return path.suffix.lower() == ".cppca"
    with reading(path), path.open("rb") as file:
        return file.read(len(MAGIC) + 1) == MAGIC + bytes([VERSION])


def is_decodable(source: Any) -> bool:
    """Whether this holds measurements, rather than a cube."""
    return isinstance(source, Measurements) or is_cppca(source) or holds_measurements(source)


def open_source(
    source: Decodable, *, salvage: bool = False, verify: bool = True
) -> Measurements | StreamReader:
    """Measurements as they are, a stream from bytes or a path, or measurements from a .npz."""
    if isinstance(source, Measurements):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return StreamReader(bytes(source), salvage=salvage, verify=verify)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"A {type(source).__name__} cannot be decoded; give the result of project or encode, "
            "or the path of a stream."
        )
    if Path(source).suffix.lower() == ".npz":
        return load_measurements(source)
    return StreamReader(Path(source).absolute(), salvage=salvage, verify=verify)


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
