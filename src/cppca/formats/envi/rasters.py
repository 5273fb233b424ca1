"""Reading and writing an ENVI raster or spectral library: its layout, and its keys as Metadata."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cppca.checks import check_cube
from cppca.cube.axes import INTERLEAVE_ORDERS
from cppca.cube.companions import Companion
from cppca.cube.cube import LIBRARY_TYPE, Cube, StoredCube, is_library
from cppca.cube.metadata import Metadata, position
from cppca.cube.metadata.text import as_text, numbers, parse_floats, split_list
from cppca.errors import FileError, MissingExtraError
from cppca.formats.bands import field_of
from cppca.formats.description import VALUE_KEYS, describe, flatten
from cppca.formats.enmap import with_enmap_xml
from cppca.formats.envi import pairs
from cppca.formats.envi.pairs import LAYOUT_KEYS, is_header, normal_key, scalar
from cppca.formats.output import Output, Writer
from cppca.formats.raw import RawArray, raw_writer, stored_shape
from cppca.formats.registry import READERS

_DATA_TYPES = {1: "u1", 2: "i2", 3: "i4", 4: "f4", 5: "f8", 12: "u2", 13: "u4", 14: "i8", 15: "u8"}
# Keys that change where the samples lie, in ways that are not supported.
_FRAME_OFFSETS = ("major frame offsets", "minor frame offsets")
_PACKING_KEYS = ("file compression", "read procedures", *_FRAME_OFFSETS)
# Files that ENVI opens with a reader of their own, whatever the header says of their layout.
_OTHER_TYPES = r"tiff|hdf|netcdf|jpeg|jp2|png|nitf|mrsid|ecw|meta ?file|virtual"
_SIDE_SUFFIXES = (".aux.xml", ".msk")  # Where GDAL keeps what a header has no key for.
_NUMBER_LISTS = {
    "wavelength": "wavelengths",
    "fwhm": "fwhm",
    "bbl": "good_bands",
    "data gain values": "scales",
    "data offset values": "offsets",
}
_STANDARD_LISTS = (*_NUMBER_LISTS, "wavelengths", "band names")
_NODATA, _CRS = "data ignore value", "coordinate system string"
# The header's names for CF's attributes.
_RENAMED = {key: key.replace("_", " ") for key in VALUE_KEYS} | {"units": "data units"}
# Another format's attribute of such a name would change how the header is read.
_MEANINGFUL = (*LAYOUT_KEYS, *_PACKING_KEYS, *position.SPATIAL_KEYS, *_NUMBER_LISTS, _NODATA)
# Not a standard key: all six terms, when `map info` cannot hold them without rounding.
_FULL_TRANSFORM = "affine transform"
_ROUNDING = 1e-12  # The relative error of a double that another program has printed.
# GDAL's names for the items of `rpc info`, and how many numbers each has.
_RPC_AXES = ("LINE", "SAMP", "LAT", "LONG", "HEIGHT")
_RPC_ITEMS = {f"{axis}_{kind}": 1 for kind in ("OFF", "SCALE") for axis in _RPC_AXES} | {
    f"{axis}_{part}_COEFF": 20 for axis in ("LINE", "SAMP") for part in ("NUM", "DEN")
}


def read(path: Path) -> Cube:
    """Open a pair of files by the name of either."""
    header_path = path if is_header(path) else pairs.header_of(path)
    assert header_path, "The registry has found it."
    header = pairs.read_header(header_path) or {}
    array, interleave = _layout(header, header_path)
    order = INTERLEAVE_ORDERS[interleave]
    rows, columns, bands = (array.shape[axis] for axis in order)
    if bands == 1 and "spectral library" in " ".join(scalar(header, "file type").lower().split()):
        # Each line is a spectrum.
        array, order, columns, bands = replace(array, shape=(rows, columns)), (0, 1), 1, columns
    check_cube((rows, columns, bands), array.dtype)

    def could_be_data(other: Path) -> bool:
        return other.suffix.lower() not in READERS and other.stat().st_size == array.end

    if (data := pairs.data_of(path, could_be_data) if is_header(path) else path) is None:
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

            sides = [] if add_side_files(cube) else sides
    cube.left_out += tuple(f"{side.name}, which GDAL must read" for side in sides)
    return with_enmap_xml(cube)


@contextmanager
def create(output: Output) -> Iterator[Writer]:
    rows, columns, bands = output.shape
    library = columns == 1 and (is_library(output.metadata) or output.path.suffix.lower() == ".sli")
    data_path, header_path = pairs.output_pair(output.path, ".sli" if library else ".img")
    named = data_path.suffix.lower().removeprefix(".")
    interleave = named if named in INTERLEAVE_ORDERS else output.metadata.interleave or "bip"
    # ENVI has no signed byte.
    stored = "i2" if output.dtype == np.int8 else output.portable_dtype.str[1:]
    code = next(code for code, name in _DATA_TYPES.items() if name == stored)
    sizes = (bands, rows, 1) if library else (columns, rows, bands)
    header = dict(zip(LAYOUT_KEYS, map(str, (*sizes, 0, code, interleave, 0)), strict=True))
    header["file type"] = "ENVI Standard"
    described, left_out = _from_metadata(output.metadata, output.companions)
    for key, value in described.items():
        if key not in LAYOUT_KEYS and not _is_packed(key, value):
            header[key] = value
    if library or is_library(output.metadata):
        header["file type"] = LIBRARY_TYPE if library else "ENVI Standard"
    with output.staged(data_path, header_path) as (data, text):
        writer = raw_writer(output, data, f"<{stored}", "bip" if library else interleave)
        writer.left_out = tuple(left_out)
        yield writer
        text.write_bytes(pairs.format_header(header))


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
    return key in _PACKING_KEYS and bool(value.strip("{}0, \n"))


def to_metadata(header: Mapping[str, str], bands: int, dtype: np.dtype[Any], name: str) -> Metadata:
    """A key that is not understood, such as a list of the wrong length, stays in `envi`."""
    rest = {key: value for key, value in header.items() if key not in LAYOUT_KEYS}
    if rest.get("file type", "").lower() in ("envi standard", "tiff"):
        del rest["file type"]
    # Other names for the lists are understood, but are kept; and none of them rescales the cube.
    others = {key: rest.pop(key) for key in [*rest] if field_of(key) and key not in _STANDARD_LISTS}
    usable = {key: v for key, v in others.items() if field_of(key) not in ("scales", "offsets")}
    names = {key: ours for key, ours in (_RENAMED | {"nodata": _NODATA}).items() if rest.get(ours)}
    attributes = {key: scalar(rest, ours) for key, ours in names.items()}
    metadata = describe(bands, dtype, _take_position(rest, name), attributes, {}, [rest, usable])
    units = {"units": attributes.pop("units")} if "units" in attributes else {}
    used = {names[key] for key in names.keys() - attributes.keys()}
    if metadata.nodata is None:  # No sample of this type can equal it.
        used.discard(_NODATA)
    envi = {key: value for key, value in (rest | others).items() if key not in used}
    return replace(metadata, attributes=units, envi=envi)


def _from_metadata(
    metadata: Metadata, companions: Mapping[str, Companion]
) -> tuple[dict[str, str], list[str]]:
    """A header's descriptive keys, and what it cannot hold."""
    header = {normal_key(key): value for key, value in metadata.envi.items() if normal_key(key)}
    left_out = _put_position(header, metadata)
    keys, per_band, arrays = flatten(metadata, companions, metadata.tags)
    for key, value in (keys | {key: _text_list(row) for key, row in per_band.items()}).items():
        ours = _RENAMED.get(key) or normal_key(key) or "_"
        taken = ours in (*_MEANINGFUL, "file type") or (ours in header and key not in _RENAMED)
        header[f"source {ours}" if taken else ours] = value
    if metadata.nodata is not None:
        header[_NODATA] = as_text(metadata.nodata)
    if metadata.wavelength_units:
        header["wavelength units"] = metadata.wavelength_units
    for key, name in _NUMBER_LISTS.items():
        if values := getattr(metadata, name):
            header[key] = as_text(values)
    if metadata.band_names:
        header["band names"] = _text_list(metadata.band_names)
    return header, left_out + [f"the array {name}" for name in arrays]


def _text_list(names: Any) -> str:
    return as_text([" ".join(name.replace(",", " ").split()) for name in names])


def _take_position(header: dict[str, str], name: str) -> dict[str, Any]:
    """The position that a header gives. The keys that `_put_position` makes again are removed."""
    map_info = position.repair_map_info(header.get("map info", ""))
    if map_info is None:
        raise FileError(
            f'{name} has too many numbers in "map info", perhaps with decimal commas; '
            "write them with decimal points."
        )
    if map_info:
        header["map info"] = map_info
    transform = position.map_info_transform(map_info)
    full = parse_floats(split_list(header.pop(_FULL_TRANSFORM, "")))
    if full and len(full) == 6:
        # Other programs copy the key unchanged when they crop, which makes it stale.
        nearest = position.map_info_transform(position.format_map_info(full, None))
        if nearest and transform and np.allclose(nearest, transform, _ROUNDING, 0):
            transform = full
    system = _stated_crs(header)
    if system == header.get(_CRS, "").strip("{}").replace("\n", ""):
        del header[_CRS]
    if transform and not system and not map_info.lower().lstrip("{ ").startswith("arbitrary"):
        with suppress(MissingExtraError):  # Without GDAL, the keys travel as they are.
            from cppca.formats.gdal.datasets import envi_crs

            system = envi_crs(header)
    gcps = None if transform else _gcps(header)
    return {"crs": system, "transform": transform, "gcps": gcps, "rpcs": _rpcs(header)}


def _put_position(header: dict[str, str], metadata: Metadata) -> list[str]:
    """Set a header's keys, keeping those that still hold. Returns what it cannot hold."""
    left_out = []
    if transform := metadata.transform:
        map_info = position.format_map_info(transform, metadata.crs, header.get("map info", ""))
        header["map info"] = map_info
        if position.map_info_transform(map_info) != transform:
            header[_FULL_TRANSFORM] = as_text(transform)
    if metadata.gcps and metadata.gcps != _gcps(header):
        points = ((column + 1, row + 1, y, x) for row, column, x, y, _ in metadata.gcps)
        header["geo points"] = as_text([term for point in points for term in point])
        if any(point[4] for point in metadata.gcps):
            left_out.append("the heights of the control points")
    if metadata.rpcs and metadata.rpcs != _rpcs(header):
        terms = [numbers(metadata.rpcs.get(key, ""), n) for key, n in _RPC_ITEMS.items()]
        if all(terms):
            header["rpc info"] = as_text([t for item in (*terms, [0, 0, 1]) for t in item or ()])
        else:
            left_out.append("the rational polynomial coefficients")
    if metadata.crs and metadata.crs != _stated_crs(header):
        header[_CRS] = f"{{{position.to_wkt1(metadata.crs)}}}"
    return left_out


def _stated_crs(header: Mapping[str, str]) -> str | None:
    """The coordinate system, where it can be told without GDAL."""
    named = position.map_info_crs(header.get("map info", ""))
    if "map info" not in header and _gcps(header):
        named = "EPSG:4326"
    wkt = header.get(_CRS, "").strip("{}").replace("\n", "")
    return wkt if wkt and position.shorten_wkt(wkt) != named else named


def _gcps(header: Mapping[str, str]) -> tuple[tuple[float, ...], ...] | None:
    values = parse_floats(split_list(header.get("geo points", "")))
    if not values or len(values) % 4:
        return None
    points = np.reshape(values, (-1, 4)).tolist()
    return tuple((row - 1, column - 1, x, y, 0.0) for column, row, y, x in points)


def _rpcs(header: Mapping[str, str]) -> dict[str, str]:
    values = parse_floats(split_list(header.get("rpc info", ""))) or ()
    if len(values) < sum(_RPC_ITEMS.values()):
        return {}
    items = iter(map(as_text, values))
    return {key: " ".join(next(items) for _ in range(n)) for key, n in _RPC_ITEMS.items()}
