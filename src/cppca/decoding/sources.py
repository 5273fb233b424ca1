"""Open what is to be decoded: a stream, or measurements."""

import io
import os
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from cppca.cube.metadata import Metadata
from cppca.decoding.camera_files import load_measurements
from cppca.errors import InputError
from cppca.files import PathLike
from cppca.sensing.measurements import Measurements
from cppca.stream.container.reader import StreamReader

StreamLike: TypeAlias = bytes | bytearray | memoryview | PathLike | IO[bytes]
Decodable: TypeAlias = Measurements | StreamReader | StreamLike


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
