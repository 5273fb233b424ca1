"""The formats: which module has which suffixes, and the first bytes of which files."""

from pathlib import Path
from typing import NamedTuple


class _Format(NamedTuple):
    module: str
    reads: tuple[str, ...]
    writes: tuple[str, ...] = ()
    starts: tuple[bytes, ...] = ()


ENVI_DATA_SUFFIXES = tuple(".img .bsq .bil .bip .dat .raw .bin .rfl .envi .sli".split())  # noqa: SIM905
PICTURE_SUFFIXES = (".png", ".jp2", ".j2k", ".bmp", ".pgm", ".jpg", ".jpeg")
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HDF5 = b"\x89HDF\r\n\x1a\n"

_FORMATS = (
    _Format("envi.files", (".hdr",), (".hdr", *ENVI_DATA_SUFFIXES)),
    _Format("gdal.geotiff", (".tif", ".tiff"), (".tif", ".tiff"), _TIFF),
    _Format("gdal.rasters", (*PICTURE_SUFFIXES, ".lbl"), (), (b"\x89PNG\r\n", b"\xff\xd8\xff\xe0")),
    _Format("containers.matlab", (".mat",), (), (b"MATLAB ",)),
    _Format("containers.hdf5", (".h5", ".hdf5", ".he5", ".hdf"), (), (_HDF5,)),
    _Format("containers.netcdf", (".nc", ".nc4", ".cdf"), (".nc", ".nc4"), (b"CDF\1", b"CDF\2")),
    _Format("npy", (".npy",), (".npy",), (b"\x93NUMPY",)),
    _Format("npz", (".npz",)),
    _Format("containers.zarr", (".zarr",), (".zarr",)),
)
READERS = {suffix: entry.module for entry in _FORMATS for suffix in entry.reads}
WRITERS = {suffix: entry.module for entry in _FORMATS for suffix in entry.writes}
ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray")

#: Formats that are known and not read, with what to do about each.
UNREAD = {
    b"\x0e\x03\x13\x01": "an HDF4 file; convert it with h4toh5 or gdal_translate",
    b"CDF\5": "a CDF-5 file; convert it with nccopy -k nc4",
    b"SIMPLE  =": "a FITS file; load it with astropy and pass the array",
}
_USER_BLOCKS = (512, 1024, 2048, 4096)  # HDF5 may begin after a block of other bytes.


def first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_USER_BLOCKS[-1] + len(_HDF5))


def recognise(start: bytes) -> str | None:
    """The module that reads a file with these first bytes."""
    module = next((entry.module for entry in _FORMATS if start.startswith(entry.starts)), None)
    return module or (
        "containers.hdf5" if any(start.startswith(_HDF5, at) for at in _USER_BLOCKS) else None
    )


def is_zarr(path: Path) -> bool:
    return any((path / marker).is_file() for marker in ZARR_MARKERS)
