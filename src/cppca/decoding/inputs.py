"""The one place where a user's input is opened."""

import io
import os
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from cppca.cube.adapters import as_cube
from cppca.cube.lazy import Cube
from cppca.cube.metadata import Metadata
from cppca.decoding.camera_files import holds_measurements, load_measurements
from cppca.errors import InputError
from cppca.files import PathLike, reading
from cppca.formats.registry import read
from cppca.sensing.measurements import Measurements
from cppca.stream.packets import MAGIC
from cppca.stream.reader import StreamReader

StreamLike: TypeAlias = bytes | bytearray | memoryview | PathLike | IO[bytes]
Decodable: TypeAlias = Measurements | StreamReader | StreamLike


def open_input(
    source: Any,
    *,
    salvage: bool = False,
    verify: bool = False,
    stream: int | None = None,
    **options: Any,
) -> Cube | Measurements | StreamReader:
    """Any input, as what it is. `options` are those of `read`, which only a cube's file takes."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser().absolute()
        if is_cppca(path):
            source = path
        elif holds_measurements(path):
            source = load_measurements(path)
        else:
            return read(source, **options)
    if given := [name for name, value in options.items() if value is not None]:
        raise InputError(f"The option {given[0]} applies only to a cube's file; leave it out.")
    if isinstance(
        source, Measurements | StreamReader | Path | bytes | bytearray | memoryview
    ) or hasattr(source, "read"):
        return open_source(source, salvage=salvage, verify=verify, stream=stream)
    return as_cube(source)


def open_source(
    source: Decodable, *, salvage: bool = False, verify: bool = True, stream: int | None = None
) -> Measurements | StreamReader:
    """An input that is to be decoded. A file is taken for a stream whatever its name."""
    data: Any = source
    if isinstance(source, str | os.PathLike):
        data = Path(source).expanduser().absolute()
        if data.suffix.lower() == ".npz":
            data = load_measurements(data)
    if isinstance(data, Measurements | StreamReader):
        return data
    if isinstance(data, bytes | bytearray | memoryview):
        data = bytes(data)
    elif not (isinstance(data, Path) or hasattr(data, "read")):
        raise InputError(
            f"A {type(source).__name__} cannot be decoded; give the result of project or encode, "
            "or a stream's path or open file."
        )
    elif not isinstance(data, Path) and (isinstance(data, io.TextIOBase) or not _seekable(data)):
        raise InputError(
            "A stream's file must be open, binary and seekable; open it with mode 'rb', or give "
            "its bytes."
        )
    return StreamReader(data, salvage=salvage, verify=verify, stream=stream)


def _seekable(file: Any) -> bool:
    try:
        file.seek(0, io.SEEK_CUR)
    except (AttributeError, OSError, ValueError):
        return False
    return True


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
    """The decoded cube's, which says how it was coded."""
    if isinstance(source, Measurements):
        metadata = Metadata.from_json(source.layout.metadata, bands=source.n_bands)
        coding = f"recovered from {source.n_measurements} measurements a pixel"
    else:
        metadata, coding = source.metadata, source.coding
    # Coding a decoded cube again does not undo what it had lost.
    steps = [step for step in (metadata.coding, coding) if step not in (None, "lossless")]
    return replace(metadata, coding="; then ".join(map(str, steps)) or "lossless")
