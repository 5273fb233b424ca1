"""GeoTIFF, through rasterio."""

import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cppca.arrays import Array, check_cube
from cppca.cube import crs
from cppca.cube.axes import INTERLEAVE_ORDERS
from cppca.cube.lazy import Cube
from cppca.cube.metadata import Metadata
from cppca.cube.stored import LazyArray, StoredCube
from cppca.cube.text import format_number, parse_floats, parse_number
from cppca.errors import InputError, require
from cppca.formats.writer import Output, Writer, arranged

rasterio = require("rasterio", extra="geotiff", purpose="GeoTIFF")

_CACHE_BYTES = 32 << 20  # GDAL's default is 5% of the machine's memory.
_STRIP_BYTES = 1 << 16
_BAND_TAGS = {"wavelengths": "wavelength", "fwhm": "fwhm", "good_bands": "bbl"}
_IMAGERY_TAGS = {"wavelengths": "CENTRAL_WAVELENGTH_UM", "fwhm": "FWHM_UM"}
_REFLECTANCE_SCALE = "reflectance_scale_factor"
# rasterio passes no-data as a double, which cannot hold every 64-bit integer.
_EXACT_NODATA = "exact_nodata"
_WARNINGS_LOCK = threading.Lock()


def read(path: Path) -> Cube:
    with _open(path) as dataset:
        dtype = np.dtype(dataset.dtypes[0].replace("complex_int16", "complex64"))
        check_cube((*dataset.shape, dataset.count), dtype)
        shape = (dataset.count, *dataset.shape)
        chunks = (1, *dataset.block_shapes[0])
        metadata = _read_metadata(dataset)
    store = LazyArray(shape, dtype, partial(_fetch, path))
    return StoredCube(store, INTERLEAVE_ORDERS["bsq"], metadata, files=[path], chunks=chunks)


@contextmanager
def create(output: Output) -> Iterator[Writer]:
    rows, columns, bands = output.shape
    metadata, dtype = output.metadata, output.portable_dtype
    by_pixel = metadata.interleave == "bip"
    row_bytes = columns * dtype.itemsize * (bands if by_pixel else 1)
    try:
        with rasterio.Env():
            system = metadata.crs and rasterio.CRS.from_wkt(crs.to_wkt(metadata.crs))
    except rasterio.errors.CRSError as error:
        raise InputError(
            f"GDAL does not understand the CRS {metadata.crs!r:.60}; correct it or write ENVI."
        ) from error
    with output.staged() as (path,):
        with (
            rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES),
            _open(
                path,
                "w",
                width=columns,
                height=rows,
                count=bands,
                dtype=dtype,
                crs=system,
                transform=metadata.transform and rasterio.Affine(*metadata.transform),
                nodata=metadata.nodata if _fits_double(metadata.nodata) else None,
                interleave="pixel" if by_pixel else "band",
                photometric="minisblack",
                blockysize=max(1, min(output.row_chunk, _STRIP_BYTES // row_bytes)),
            ) as dataset,
        ):
            _write_metadata(dataset, metadata)
            yield _GeoTiffWriter(output, dataset)
        _check_complete(path)


class _GeoTiffWriter(Writer):
    def __init__(self, output: Output, dataset: Any) -> None:
        super().__init__(output)
        self._dataset = dataset
        self._dtype = output.portable_dtype

    def _write(self, start: int, block: Array) -> None:
        window = (start, start + len(block)), (0, block.shape[1])
        self._dataset.write(arranged(block, "bsq", self._dtype), window=window)


def _open(path: Path, mode: str = "r", **profile: Any) -> Any:
    # Laboratory cubes have no place on the map. Warning filters are global, hence the lock.
    with _WARNINGS_LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        return rasterio.open(path, mode, driver="GTiff", **profile)


def _fetch(path: Path, key: tuple[slice, ...]) -> Any:
    # Closing the file empties GDAL's block cache, so that it never outgrows one strip.
    with _open(path) as dataset:
        return dataset.read(window=rasterio.windows.Window.from_slices(*key[1:]))


def _check_complete(path: Path) -> None:
    """rasterio only logs an error in the writes that GDAL leaves until the file is closed."""
    with _open(path) as dataset:
        height = dataset.block_shapes[0][0]
        strip = (dataset.height - 1) // height
        offset, size = (
            int(dataset.get_tag_item(f"BLOCK_{item}_0_{strip}", "TIFF", bidx=dataset.count) or 0)
            for item in ("OFFSET", "SIZE")
        )
        samples = dataset.height * dataset.width * dataset.count
        least = max(offset + size, samples * np.dtype(dataset.dtypes[0]).itemsize)
    if not size or path.stat().st_size < least:
        raise OSError("GDAL could not write all of it")


def _fits_double(nodata: float | None) -> bool:
    return not isinstance(nodata, int) or abs(nodata) <= 1 << 53


def _read_metadata(dataset: Any) -> Metadata:
    def lowered(tags: Mapping[str, str]) -> dict[str, str]:
        return {key.lower(): value for key, value in tags.items()}

    def per_band(tags: list[dict[str, str]], names: Mapping[str, str]) -> dict[str, Any]:
        return {
            name: parse_floats(band.get(key.lower(), "") for band in tags)
            for name, key in names.items()
        }

    tags = dataset.tags()
    band_tags = [lowered(dataset.tags(band)) for band in dataset.indexes]
    found = per_band(band_tags, _BAND_TAGS)
    units = band_tags[0].get("wavelength_units") or tags.get("wavelength_units")
    if not found["wavelengths"]:  # GDAL rounds these to 1 nm, so they come second.
        imagery = [lowered(dataset.tags(band, ns="IMAGERY")) for band in dataset.indexes]
        if (rounded := per_band(imagery, _IMAGERY_TAGS))["wavelengths"]:
            found, units = found | rounded, "Micrometers"
    if found["good_bands"]:
        found["good_bands"] = [flag != 0 for flag in found["good_bands"]]
    if factor := parse_floats([tags.pop(_REFLECTANCE_SCALE, "")]):
        found["reflectance_scale"] = factor[0]
    exact_nodata = parse_number(tags.pop(_EXACT_NODATA, ""))
    # GDAL's conversion from ENVI repeats the band tags here, as Band_1 and so on.
    repeated = {"wavelength_units", *(f"Band_{band}" for band in dataset.indexes)}
    if tags.get("AREA_OR_POINT") == "Area":
        repeated.add("AREA_OR_POINT")  # The default.
    return Metadata(
        **found,
        wavelength_units=units,
        band_names=tuple(name or "" for name in dataset.descriptions)
        if any(dataset.descriptions)
        else None,
        nodata=exact_nodata if dataset.nodata is None else dataset.nodata,
        scales=None if set(dataset.scales) == {1} else dataset.scales,
        offsets=None if set(dataset.offsets) == {0} else dataset.offsets,
        crs=crs.shorten(dataset.crs.to_wkt()) if dataset.crs else None,
        transform=None if dataset.transform == rasterio.Affine.identity() else dataset.transform,
        interleave="bip" if dataset.interleaving == rasterio.enums.Interleaving.pixel else "bsq",
        tags={key: value for key, value in tags.items() if key not in repeated},
    )


def _write_metadata(dataset: Any, metadata: Metadata) -> None:
    # These two names are arguments of update_tags.
    tags = {key: value for key, value in metadata.tags.items() if key not in ("bidx", "ns")}
    if metadata.reflectance_scale is not None:
        tags[_REFLECTANCE_SCALE] = format_number(metadata.reflectance_scale)
    if not _fits_double(metadata.nodata):
        tags[_EXACT_NODATA] = str(metadata.nodata)
    dataset.update_tags(**tags)
    for name, key in _BAND_TAGS.items():
        for band, value in enumerate(getattr(metadata, name) or (), 1):
            dataset.update_tags(band, **{key: format_number(float(value))})
    if metadata.wavelength_units:
        for band in dataset.indexes:
            dataset.update_tags(band, wavelength_units=metadata.wavelength_units)
    for band, nanometres in enumerate(metadata.nanometres() or (), 1):
        dataset.update_tags(band, ns="IMAGERY", CENTRAL_WAVELENGTH_UM=f"{nanometres / 1000:.12g}")
    if metadata.band_names:
        dataset.descriptions = metadata.band_names
    if metadata.scales:
        dataset.scales = metadata.scales
    if metadata.offsets:
        dataset.offsets = metadata.offsets
