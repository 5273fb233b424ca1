"""Which module reads and writes which file. A new format is one module and one entry here.

A reader is `read(path, *, <the options it takes>) -> Cube`. Its module may have a context manager
`create(output: Output)` that yields a Writer.
"""

import inspect
import pkgutil
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cppca.cube.cube import OVERHEAD_BYTES, Cube, Extent, LazyArray
from cppca.errors import FileError, InputError, MissingExtraError, NotACubeError
from cppca.files import PathLike, locate, reading
from cppca.formats.bands import BandChoice, with_bad_bands
from cppca.formats.envi import pairs
from cppca.formats.output import Output, Writer


class _Format(NamedTuple):
    """A module under `cppca.formats`, the suffixes it reads and writes, and magic numbers."""

    module: str
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    starts: tuple[bytes, ...] = ()
    reader: str = "read"


_PICTURES = (".png", ".jp2", ".j2k", ".bmp", ".pgm", ".jpg", ".jpeg")
_TIFF, _PICTURE = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), (b"\x89PNG\r\n", b"\xff\xd8\xff\xe0")
_HDF5, _CDF = b"\x89HDF\r\n\x1a\n", (b"CDF\1", b"CDF\2")
_HDF5_OFFSETS = (512, 1024, 2048, 4096)  # HDF5 may begin after a "user block" of these sizes.
_FORMATS = {
    "envi": _Format("envi.rasters", (".hdr",), (".hdr", *pairs.ENVI_DATA_SUFFIXES)),
    "geotiff": _Format("gdal.geotiff", pairs.TIFF_SUFFIXES, pairs.TIFF_SUFFIXES, _TIFF),
    "gdal": _Format("gdal.rasters", (*_PICTURES, ".lbl"), starts=_PICTURE),
    "folder": _Format("gdal.rasters", reader="read_folder"),
    "matlab": _Format("containers.matlab", (".mat",), starts=(b"MATLAB ",)),
    "hdf5": _Format("containers.hdf5", (".h5", ".hdf5", ".he5", ".hdf"), starts=(_HDF5,)),
    "netcdf": _Format("containers.netcdf", (".nc", ".nc4", ".cdf"), (".nc", ".nc4"), _CDF),
    "npy": _Format("raw", (".npy",), (".npy",), (b"\x93NUMPY",), "read_npy"),
    "npz": _Format("raw", (".npz",), reader="read_archive"),
    "zarr": _Format("containers.zarr", (".zarr",), (".zarr",)),
    "raw": _Format("raw", reader="read_raw"),
}
#: The name of each suffix's format.
READERS = {suffix: name for name, entry in _FORMATS.items() for suffix in entry.reads}
WRITERS = {suffix: name for name, entry in _FORMATS.items() for suffix in entry.writes}
# Formats that are known and not read, with what to do about each.
_UNREAD = {
    b"\x0e\x03\x13\x01": "an HDF4 file; convert it with h4toh5 or gdal_translate",
    b"CDF\5": "a CDF-5 file; convert it with nccopy -k nc4",
    b"SIMPLE  =": "a FITS file; load it with astropy and pass the array",
}


def read(
    path: PathLike,
    *,
    nodata: float | None = None,
    bad_bands: BandChoice | None = None,
    **options: Any,
) -> Cube:
    """Open a file as a lazy (rows, cols, bands) cube. The options are those of `cppca.read`."""
    options = {name: value for name, value in options.items() if value is not None}
    with reading(path):
        if not (file := locate(path)).exists():
            raise FileError(f"{path} does not exist; check the name and the folder.")
        headerless = options.keys() & {"shape", "dtype", "interleave"}
        name, file = ("raw", file) if headerless else _identify(file)
        reader = _load(name, _FORMATS[name].reader)
        if unused := sorted(options.keys() - inspect.signature(reader).parameters.keys()):
            raise InputError(f"The option {unused[0]} does not apply to {path}; leave it out.")
        cube: Cube = reader(file, **options)
        cube.left_out += _surplus(cube.extent) if cube.extent else ()
    for key, companion in cube.companions.items():
        values = companion.values
        blamed = LazyArray(values.shape, values.dtype, partial(_read_part, cube.files[0], values))
        cube.companions[key] = replace(companion, values=blamed)
    if nodata is not None:
        cube.metadata = replace(cube.metadata, nodata=nodata).checked_for(cube.shape[2], cube.dtype)
        if cube.metadata.nodata is None:
            raise InputError(
                f"No {cube.dtype} sample can equal the no-data value {nodata}; "
                "give the value as the file stores it."
            )
    if bad_bands is not None:
        cube.metadata = with_bad_bands(cube.metadata, bad_bands, cube.shape[2])
    return cube


def create(path: PathLike, **description: Any) -> AbstractContextManager[Writer]:
    """A context that yields a Writer, and makes the file appear if it ends without an error.

    The name chooses the format. The other arguments are those of `Output`.
    """
    file = locate(path)
    if (name := WRITERS.get(file.suffix.lower())) is None:
        raise InputError(
            f"The name {path} does not say which format to write; "
            f"end it with one of {' '.join(WRITERS)}."
        )
    context: AbstractContextManager[Writer] = _load(name, "create")(Output(file, **description))
    return context


def is_zarr(path: Path) -> bool:
    return any((path / marker).is_file() for marker in ("zarr.json", ".zgroup", ".zarray"))


def is_image(path: Path) -> bool:
    known = path.suffix.lower() in (*_PICTURES, *pairs.TIFF_SUFFIXES)
    return known and path.is_file() and not path.name.startswith(".")


def _identify(path: Path) -> tuple[str, Path]:
    """The format of a file, and the file to give its reader: a header may stand for another."""
    suffix = path.suffix.lower()
    if is_zarr(path) or suffix == ".zarr":
        return "zarr", path
    if path.is_dir():
        if not any(map(is_image, path.iterdir())):
            raise FileError(f"{path} is not a Zarr store or a folder of images; name a file in it.")
        return "folder", path
    if pairs.is_header(path):
        return _identify_header(path)
    # ENVI data can have any name and, by chance, any first bytes.
    header = None if suffix in READERS else pairs.header_of(path)
    is_envi = header and pairs.read_header(header) is not None
    if is_envi and suffix in ("", *pairs.ENVI_DATA_SUFFIXES):
        return "envi", path
    if name := _by_first_bytes(path) or READERS.get(suffix) or ("envi" if is_envi else None):
        return name, path
    if found := _for_gdal(path):
        return "gdal", found
    if header:
        raise _not_envi(header)
    if suffix in ("", *pairs.ENVI_DATA_SUFFIXES):
        raise NotACubeError(
            f"{path} has no ENVI header ({path.stem}.hdr) or label beside it. "
            "To read raw samples, give a shape, dtype and interleave."
        )
    raise NotACubeError(
        f"{path} is not in a format that cppca reads. Convert it to GeoTIFF, NetCDF, HDF5 or "
        "NumPy; or, if it holds only raw samples, give a shape, dtype and interleave."
    )


def _by_first_bytes(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(_HDF5_OFFSETS[-1] + len(_HDF5))
    for signature, remedy in _UNREAD.items():
        if start.startswith(signature):
            raise FileError(f"cppca does not read {path}, which is {remedy}.")
    late = "hdf5" if any(start.startswith(_HDF5, at) for at in _HDF5_OFFSETS) else None
    return next((name for name, entry in _FORMATS.items() if start.startswith(entry.starts)), late)


def _identify_header(path: Path) -> tuple[str, Path]:
    header = pairs.read_header(path)
    if header is None:
        data = pairs.data_of(path)
        if data and _for_gdal(data, needed=True):
            return "gdal", data
        raise _not_envi(path)
    of_tiff = header.get("file type", "").lower() == "tiff" or not pairs.data_for(path)
    tiff = pairs.tiff_of(path) if of_tiff else None
    return ("geotiff", tiff) if tiff else ("envi", path)


def _for_gdal(path: Path, *, needed: bool = False) -> Path | None:
    """The file, or its label, if GDAL reads it. Only likely names ask for GDAL's extra."""
    try:
        found: Path | None = _load("gdal", "find")(path)
    except MissingExtraError:
        if needed or path.suffix.lower() in (".cub", ".qub", ".xml") or pairs.header_of(path):
            raise
        return None
    return found


def _not_envi(header: Path) -> FileError:
    return FileError(
        f'{header} does not start with "ENVI", so it is not an ENVI header, and GDAL does not '
        "read it either. To read the data without it, give a shape, dtype and interleave."
    )


def _load(name: str, function: str) -> Any:
    return pkgutil.resolve_name(f"cppca.formats.{_FORMATS[name].module}:{function}")


def _surplus(extent: Extent) -> tuple[str, ...]:
    """The check behind every reader: refuse a short file or a wrong header; name any surplus."""
    file, needed, start, shape = extent
    size = file.stat().st_size
    spare = size - needed - (start or 0)
    if start is None:
        far_more = spare > needed + OVERHEAD_BYTES
        return (f"{spare:,} bytes of {file.name}, which no array accounts for",) * far_more
    if spare < 0:
        raise FileError(
            f"{file} has {size:,} bytes but its header describes {size - spare:,}. "
            "Copy the file again, or correct the header."
        )
    # More along the first axis leaves the rest in place. Along another, it scrambles them.
    first, *others = [spare % (needed // length) == 0 for length in shape] or [False]
    if spare and shape and (spare % needed == 0 or (any(others) and not first)):
        raise FileError(
            f"{file} holds {1 + spare / needed:.4g} times the {needed:,} bytes that its "
            "header describes. Correct the data type, or the number of lines, samples or bands."
        )
    return (f"the {spare:,} bytes {'after' if shape[1:] else 'besides'} the samples",) * (spare > 0)


def _read_part(file: Path, values: Any, key: Any) -> Any:
    """Companions are read while an output is written, which must not get the blame."""
    with reading(file):
        return values[key]
