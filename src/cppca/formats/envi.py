"""ENVI: a text header beside a file of raw samples."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from cppca.cube.axes import INTERLEAVE_ORDERS
from cppca.cube.lazy import Cube
from cppca.cube.stored import StoredCube
from cppca.cube.text import parse_floats
from cppca.errors import FileError
from cppca.formats.envi_header import format_header, parse_header
from cppca.formats.envi_metadata import from_metadata, scalar, to_metadata
from cppca.formats.raw import RawArray, RawWriter
from cppca.formats.registry import ENVI_DATA_SUFFIXES, READERS
from cppca.formats.writer import Output, Writer

_DATA_TYPES = {1: "u1", 2: "i2", 3: "i4", 4: "f4", 5: "f8", 12: "u2", 13: "u4", 14: "i8", 15: "u8"}
_LAYOUT_KEYS = (
    "samples",
    "lines",
    "bands",
    "header offset",
    "data type",
    "interleave",
    "byte order",
)
# Keys that change where the samples lie, in ways that are not supported.
_PACKING_KEYS = ("file compression", "major frame offsets", "minor frame offsets")
_MAX_HEADER_BYTES = 1 << 24


def read(path: Path) -> Cube:
    """Open a pair of files by the name of either."""
    header_path = path if _is_header(path) else _header_of(path)
    if header_path.stat().st_size > _MAX_HEADER_BYTES:
        raise FileError(f"{header_path} is too large to be an ENVI header; check the file's name.")
    header = parse_header(header_path.read_bytes(), str(header_path))
    shape, dtype, interleave, offset = _layout(header, header_path)
    if path == header_path:
        path = _data_of(path, RawArray(path, shape, dtype, offset).end)
    array = RawArray.interleaved(path, shape, dtype, interleave, offset)
    array.check_size()
    described = {key: value for key, value in header.items() if key not in _LAYOUT_KEYS}
    if described.get("file type", "").lower() == "envi standard":
        del described["file type"]
    metadata = to_metadata(described, shape[2], dtype, interleave)
    return StoredCube(array, INTERLEAVE_ORDERS[interleave], metadata, files=[path, header_path])


@contextmanager
def create(output: Output) -> Iterator[Writer]:
    data_path, header_path = _output_pair(output.path)
    named = data_path.suffix.lower().removeprefix(".")
    interleave = named if named in INTERLEAVE_ORDERS else output.metadata.interleave or "bip"
    # ENVI has no signed byte.
    stored = "i2" if output.dtype == np.int8 else output.portable_dtype.str[1:]
    code = next(code for code, name in _DATA_TYPES.items() if name == stored)
    rows, columns, bands = output.shape
    values = map(str, (columns, rows, bands, 0, code, interleave, 0))
    header = dict(zip(_LAYOUT_KEYS, values, strict=True)) | {"file type": "ENVI Standard"}
    for key, value in from_metadata(output.metadata).items():
        if key not in _LAYOUT_KEYS and not _is_packed(key, value):
            header[key] = value
    with output.staged([data_path, header_path]) as (data, text):
        yield RawWriter(output, data, np.dtype(f"<{stored}"), interleave)
        text.write_bytes(format_header(header))


def _layout(
    header: Mapping[str, str], path: Path
) -> tuple[tuple[int, ...], np.dtype[Any], str, int]:
    """The shape, data type, interleave and offset that a header states."""

    def refuse(key: str, remedy: str) -> FileError:
        stated = f'"{key} = {header[key]:.40}"' if header.get(key) else f'no "{key}"'
        return FileError(f"{path} has {stated}; {remedy}.")

    def integer(key: str, default: str = "") -> int:
        number = parse_floats([scalar(header, key) or default])
        if not number or number[0] < 0 or not number[0].is_integer():
            raise refuse(key, "set it to a whole number")
        return int(number[0])

    shape = integer("lines"), integer("samples"), integer("bands")
    if (code := integer("data type")) not in _DATA_TYPES:
        raise refuse("data type", f"convert to a real type: {', '.join(map(str, _DATA_TYPES))}")
    if (byte_order := integer("byte order", "0")) > 1:
        raise refuse("byte order", "set it to 0 (little-endian) or 1 (big-endian)")
    if (interleave := scalar(header, "interleave").lower()) not in INTERLEAVE_ORDERS:
        raise refuse("interleave", "set it to bsq, bil or bip")
    for key, value in header.items():
        if _is_packed(key, value):
            raise refuse(key, "save the cube as plain ENVI first, for example with gdal_translate")
    dtype = np.dtype("<>"[byte_order] + _DATA_TYPES[code])
    return shape, dtype, interleave, integer("header offset", "0")


def _is_packed(key: str, value: str) -> bool:
    return key in _PACKING_KEYS and bool(value.strip("{}0, \n"))


def _is_header(path: Path) -> bool:
    return path.suffix.lower() == ".hdr"


def _headers_named(path: Path) -> list[Path]:
    """The files that are `path` plus ".hdr" in any case."""
    found = (other for other in path.parent.glob("*.[hH][dD][rR]") if other.stem == path.name)
    return sorted(found)


def _headers_for(data: Path) -> list[Path]:
    """As in GDAL, x.img.hdr comes before x.hdr."""
    return _headers_named(data) or _headers_named(data.with_suffix(""))


def _data_for(header: Path, size: int | None = None) -> list[Path]:
    """The files that a header may describe: those with a usual suffix or the right size."""

    def fits(other: Path) -> bool:
        suffix = other.suffix.lower()
        if other.name == header.stem:
            return True
        if other.stem != header.stem or _headers_named(other):
            return False
        return suffix in ENVI_DATA_SUFFIXES or (
            suffix not in READERS and other.stat().st_size == size
        )

    named = (other for other in header.parent.iterdir() if other.name.startswith(header.stem))
    return sorted(other for other in named if other.is_file() and fits(other))


def _only(candidates: list[Path], path: Path) -> Path | None:
    if len(candidates) > 1:
        names = ", ".join(candidate.name for candidate in candidates)
        remedy = "name the data file instead" if _is_header(path) else "keep only one"
        raise FileError(f"{path} could go with any of {names}; {remedy}.")
    return candidates[0] if candidates else None


def _header_of(data: Path) -> Path:
    if header := _only(_headers_for(data), data):
        return header
    raise FileError(
        f"{data} has no ENVI header ({data.stem}.hdr) beside it, and its name does not end in "
        f"one of {' '.join(suffix for suffix in READERS if suffix != '.hdr')}. "
        "To read raw samples, give a shape, dtype and interleave."
    )


def _data_of(header: Path, size: int) -> Path:
    if data := _only(_data_for(header, size), header):
        return data
    raise FileError(
        f"{header} has no data file beside it; put {header.stem} or {header.stem}.img there."
    )


def _output_pair(path: Path) -> tuple[Path, Path]:
    """The data and header to write, chosen so that no old file is left paired with a new one."""
    if not path.parent.is_dir():
        return path, path  # Refused when the output is checked.
    if not _is_header(path):
        header = _only(_headers_for(path), path) or path.with_suffix(".hdr")
        shared = any(other != path for other in _data_for(header))
        return path, path.with_name(f"{path.name}.hdr") if shared else header
    bare = path.with_suffix("")
    data = bare if bare.suffix.lower() in ENVI_DATA_SUFFIXES else path.with_suffix(".img")
    if path.exists():
        data = _only(_data_for(path), path) or data
    for other in (*_data_for(path), *_headers_named(data), *_headers_named(bare)):
        if other not in (data, path):
            raise FileError(f"{other} would be mistaken for part of {path}; use another name.")
    return data, path
