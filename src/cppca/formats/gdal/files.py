"""Opening files with GDAL, through rasterio, and reading windows of them."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from cppca.cube.stored import LazyArray, View
from cppca.errors import require

rasterio = require("rasterio", extra="geotiff", purpose="GeoTIFF, or another of GDAL's formats,")

# Formats that hold their own samples. Others, such as VRT, can point at any file or address.
DRIVERS = (
    *("GTiff", "JP2OpenJPEG", "PNG", "JPEG", "BMP", "PNM"),
    *("ISIS3", "ISIS2", "PDS", "PDS4", "VICAR"),
    *("EHdr", "GenBin", "HFA", "LAN", "ERS", "PCIDSK", "NITF", "RRASTER"),
)
_WARNINGS_LOCK = threading.Lock()


@contextmanager
def quietly() -> Iterator[None]:
    """Laboratory cubes have no place on the map. Warning filters are global, hence the lock."""
    with _WARNINGS_LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        yield


@contextmanager
def opened(name: object, drivers: Sequence[str] = DRIVERS) -> Iterator[Any]:
    """A file, or a subdataset by GDAL's name for it."""
    with rasterio.Env():
        with quietly():
            dataset = rasterio.io.DatasetReader(str(name), driver=list(drivers), sharing=False)
        with dataset:
            yield dataset


def planes(dataset: Any, indexes: Sequence[int], *, masks: bool = False) -> LazyArray:
    """Some bands of an open dataset, or their masks, as (bands, rows, cols)."""
    kinds = (dataset.dtypes[index - 1].replace("complex_int16", "complex64") for index in indexes)
    dtype = np.dtype("u1") if masks else np.result_type(*set(kinds))
    fetch = partial(_fetch, dataset.name, dataset.driver, tuple(indexes), masks)
    return LazyArray((len(indexes), *dataset.shape), dtype, fetch, (1, *dataset.block_shapes[0]))


def plane(dataset: Any, index: int, *, masks: bool = False) -> View:
    """One band, or its mask, as (rows, cols)."""
    return View(planes(dataset, [index], masks=masks), (1, 2))


def _fetch(name: str, driver: str, indexes: Any, masks: bool, key: tuple[slice, ...]) -> Any:
    # Closing the file empties GDAL's block cache, so that it never outgrows one strip.
    with opened(name, [driver]) as dataset:
        read = dataset.read_masks if masks else dataset.read
        return read(indexes[key[0]], window=rasterio.windows.Window.from_slices(*key[1:]))
