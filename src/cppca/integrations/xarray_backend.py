"""`xarray.open_dataset("scene.cppca")`: a stream as a lazy, labelled variable named "cube"."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray
from xarray.backends import BackendArray, BackendEntrypoint
from xarray.core import indexing
from xarray.indexes import PandasIndex

from cppca.addresses import locate_stream

_CHUNK_BYTES = 1 << 26  # Half of Dask's default limit on a chunk.


class _LazyValues(BackendArray):
    def __init__(self, values: Any, read: Callable[[tuple[Any, ...]], Any]) -> None:
        self._read, self.shape, self.dtype = read, tuple(values.shape), values.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        support = indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)


class _UnsortedIndex(PandasIndex):
    """Wavelengths that double back, as where two detectors overlap. pandas would refuse these."""

    def sel(self, labels: dict[Any, Any], method: Any = None, tolerance: Any = None) -> Any:
        (label,), values = labels.values(), self.index.to_numpy()
        if method is None and not isinstance(label, slice):
            return super().sel(labels, method, tolerance)
        distinct, firsts = np.unique(values, return_index=True)
        found = PandasIndex(distinct, self.dim).sel(labels, method, tolerance)
        chosen = found.dim_indexers[self.dim]
        if isinstance(label, slice):
            found.dim_indexers[self.dim] = np.flatnonzero(np.isin(values, distinct[chosen]))
        else:
            found.dim_indexers[self.dim] = xarray.apply_ufunc(firsts.take, chosen)
        return found


def _index_companion(values: Any, key: tuple[Any, ...]) -> Any:
    from cppca.cube.cube import take_rows

    return take_rows(values, np.arange(values.shape[0])[key[0]])[..., *key[1:]]


def _close() -> None:
    """No file stays open between reads, but `open_mfdataset` calls this."""


class StreamBackend(BackendEntrypoint):
    description = "Open .cppca streams of compressive hyperspectral measurements"
    # xarray switches off those of its own options that are named here, for `decode_cf=False`.
    open_dataset_parameters = (
        *("filename_or_obj", "drop_variables", "method", "salvage", "stream", "mask_and_scale"),
        *("decode_coords", "decode_times", "decode_timedelta", "concat_characters", "use_cftime"),
    )

    def open_dataset(self, filename_or_obj: Any, **options: Any) -> xarray.Dataset:
        """`method`, `salvage` and `stream` are those of `cppca.decode`; the rest are xarray's."""
        # xarray loads every backend when it opens any file, so the rest is imported late.
        from cppca.decoding.decode import DecodedCube
        from cppca.formats.containers.netcdf import is_default_fill
        from cppca.formats.containers.write_cf import CUBE, typed, usual_dataset

        own = {key: options.pop(key) for key in ("method", "salvage", "stream") if key in options}
        cube = DecodedCube(filename_or_obj, **own)
        variables, groups = usual_dataset(cube)
        band, y, x = variables[CUBE].dimensions
        dims, attributes = (y, x, band), typed(variables.pop(CUBE).attributes, cube.dtype)
        attributes.pop("coordinates", None)
        if is_default_fill(cube.metadata, cube.dtype):
            del attributes["_FillValue"]
        height = min(cube.whole_strips(cube.rows_in(_CHUNK_BYTES)), len(cube))
        chunks = dict(zip(dims, (height, *cube.shape[1:]), strict=True))
        lazy = indexing.LazilyIndexedArray(_LazyValues(cube, cube.__getitem__))
        variable = xarray.Variable(dims, lazy, attributes, {"preferred_chunks": chunks})
        # A Dataset has no groups, so a variable goes by its own name unless another has it.
        leaves = [CUBE, *dims, *(name.rpartition("/")[2] for name in variables)]
        coordinates = {}
        for name, beside in variables.items():
            leaf, values = name.rpartition("/")[2], beside.store.store
            if not isinstance(values, np.ndarray):
                read = partial(_index_companion, values)
                values = indexing.LazilyIndexedArray(_LazyValues(values, read))
            key = leaf if leaves.count(leaf) == 1 else name.replace("/", "_")
            coordinates[key] = beside.dimensions, values, typed(beside.attributes, values.dtype)
        stored = xarray.Dataset({CUBE: variable}, coordinates, typed(groups[""]))
        dataset = xarray.decode_cf(stored, **options)
        bands = dataset.indexes.get(dims[-1])
        if not (bands is None or bands.is_monotonic_increasing or bands.is_monotonic_decreasing):
            dataset = dataset.drop_indexes(dims[-1]).set_xindex(dims[-1], _UnsortedIndex)
        dataset.set_close(_close)
        return dataset

    def guess_can_open(self, filename_or_obj: Any) -> bool:
        if isinstance(filename_or_obj, str | os.PathLike):
            return bool(locate_stream(filename_or_obj).suffix.lower() == ".cppca")
        if not (hasattr(filename_or_obj, "seekable") and filename_or_obj.seekable()):
            return False
        from cppca.stream.container.packets import MAGIC

        position = filename_or_obj.tell()
        filename_or_obj.seek(0)
        start = filename_or_obj.read(len(MAGIC))
        filename_or_obj.seek(position)
        return bool(start == MAGIC)
