"""Reading and writing an ENVI raster or spectral library: the layout of its samples."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from cppca.checks import check_cube
from cppca.cube.axes import INTERLEAVE_ORDERS
from cppca.cube.cube import LIBRARY_TYPE, Cube, is_library
from cppca.cube.metadata.text import parse_floats
from cppca.cube.stored import StoredCube
from cppca.errors import FileError, MissingExtraError
from cppca.formats.envi.header import LAYOUT_KEYS, PACKING_KEYS, format_header, read_header, scalar
from cppca.formats.envi.keys import from_metadata, to_metadata
from cppca.formats.envi.pairs import data_of, header_of, is_header, output_pair
from cppca.formats.raw import RawArray, raw_writer, stored_shape
from cppca.formats.registry import READERS
from cppca.formats.writer import Output, Writer

_DATA_TYPES = {1: "u1", 2: "i2", 3: "i4", 4: "f4", 5: "f8", 12: "u2", 13: "u4", 14: "i8", 15: "u8"}
# Files that ENVI opens with a reader of their own, whatever the header says of their layout.
_OTHER_TYPES = r"tiff|hdf|netcdf|jpeg|jp2|png|nitf|mrsid|ecw|meta ?file|virtual"
_SIDE_SUFFIXES = (".aux.xml", ".msk")  # Where GDAL keeps what a header has no key for.


def read(path: Path) -> Cube:
    """Open a pair of files by the name of either."""
    header_path = path if is_header(path) else header_of(path)
    assert header_path, "The registry has found it."
    header = read_header(header_path) or {}
    array, interleave = _layout(header, header_path)
    order = INTERLEAVE_ORDERS[interleave]
    rows, columns, bands = (array.shape[axis] for axis in order)
    if bands == 1 and "spectral library" in " ".join(scalar(header, "file type").lower().split()):
        # Each line is a spectrum.
        array, order, columns, bands = replace(array, shape=(rows, columns)), (0, 1), 1, columns
    check_cube((rows, columns, bands), array.dtype)

    def could_be_data(other: Path) -> bool:
        return other.suffix.lower() not in READERS and other.stat().st_size == array.end

    if (data := data_of(path, could_be_data) if is_header(path) else path) is None:
        raise FileError(f"{path} has no data file beside it; put {path.stem}.img there.")
    array = replace(array, path=data)
    metadata = to_metadata(header, bands, array.dtype, str(header_path))
    metadata = replace(metadata, interleave=interleave)
    cube = StoredCube(array, order, metadata, files=[data, header_path])
    cube.extent = array.extent
    cube.left_out = (f"the {array.offset:,} bytes before the samples",) * (array.offset > 0)
    sides = [side for end in _SIDE_SUFFIXES if (side := Path(f"{data}{end}")).is_file()]
    if sides and not cube.flat:
        with suppress(MissingExtraError):
            from cppca.formats.gdal.datasets import add_side_files

            if add_side_files(cube):
                return cube
    cube.left_out += tuple(f"{side.name}, which GDAL must read" for side in sides)
    return cube


@contextmanager
def create(output: Output) -> Iterator[Writer]:
    rows, columns, bands = output.shape
    library = columns == 1 and (is_library(output.metadata) or output.path.suffix.lower() == ".sli")
    data_path, header_path = output_pair(output.path, ".sli" if library else ".img")
    named = data_path.suffix.lower().removeprefix(".")
    interleave = named if named in INTERLEAVE_ORDERS else output.metadata.interleave or "bip"
    # ENVI has no signed byte.
    stored = "i2" if output.dtype == np.int8 else output.portable_dtype.str[1:]
    code = next(code for code, name in _DATA_TYPES.items() if name == stored)
    sizes = (bands, rows, 1) if library else (columns, rows, bands)
    header = dict(zip(LAYOUT_KEYS, map(str, (*sizes, 0, code, interleave, 0)), strict=True))
    header["file type"] = "ENVI Standard"
    described, left_out = from_metadata(output.metadata, output.companions)
    for key, value in described.items():
        if key not in LAYOUT_KEYS and not _is_packed(key, value):
            header[key] = value
    if library or is_library(output.metadata):
        header["file type"] = LIBRARY_TYPE if library else "ENVI Standard"
    with output.staged(data_path, header_path) as (data, text):
        writer = raw_writer(output, data, f"<{stored}", "bip" if library else interleave)
        writer.left_out = tuple(left_out)
        yield writer
        text.write_bytes(format_header(header))


def _layout(header: Mapping[str, str], path: Path) -> tuple[RawArray, str]:
    """The array that a header describes, not yet tied to its data file, and its interleave."""

    def refuse(key: str, remedy: str) -> FileError:
        stated = f'"{key} = {header[key]:.40}"' if header.get(key) else f'no "{key}"'
        return FileError(f"{path} has {stated}; {remedy}.")

    def integer(key: str, default: str = "") -> int:
        number = parse_floats([scalar(header, key).strip("\"'") or default])
        if not number or number[0] < 0 or not number[0].is_integer():
            raise refuse(key, "set it to a whole number")
        return int(number[0])

    shape = integer("lines"), integer("samples"), integer("bands")
    if (code := integer("data type")) not in _DATA_TYPES:
        raise refuse("data type", f"convert to a real type: {', '.join(map(str, _DATA_TYPES))}")
    if (byte_order := integer("byte order", "0")) > 1:
        raise refuse("byte order", "set it to 0 (little-endian) or 1 (big-endian)")
    interleave = scalar(header, "interleave").strip("\"'").lower() or "bsq" * (shape[2] == 1)
    if interleave not in INTERLEAVE_ORDERS:
        raise refuse("interleave", "set it to bsq, bil or bip")
    for key, value in header.items():
        if _is_packed(key, value):
            raise refuse(key, "save the cube as plain ENVI first, for example with gdal_translate")
    dtype, offset = np.dtype("<>"[byte_order] + _DATA_TYPES[code]), integer("header offset", "0")
    return RawArray(path, stored_shape(shape, interleave), dtype, offset), interleave


def _is_packed(key: str, value: str) -> bool:
    if key == "file type":
        return bool(re.search(_OTHER_TYPES, value, re.I))
    return key in PACKING_KEYS and bool(value.strip("{}0, \n"))
