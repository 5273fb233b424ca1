"""`xarray.open_dataset("scene.cppca")`: a stream as a lazy, labelled variable named "cube"."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray
from xarray.backends import BackendArray, BackendEntrypoint
from xarray.core import indexing

if TYPE_CHECKING:
    from cppca.decoding.cubes import DecodedCube


class _LazyValues(BackendArray):
    def __init__(self, cube: "DecodedCube") -> None:
        self._cube, self.shape, self.dtype = cube, cube.shape, cube.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        support = indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._cube.__getitem__)


class StreamBackend(BackendEntrypoint):
    description = "Open .cppca streams of compressive hyperspectral measurements"

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        mask_and_scale: bool = True,
        decode_coords: Any = True,
        decode_times: Any = None,
        decode_timedelta: Any = None,
        method: str = "wiener",
        salvage: bool = False,
    ) -> xarray.Dataset:
        """A stream holds no times; xarray passes those options to every backend."""
        # xarray loads every backend when it opens any file, so the rest is imported late.
        from cppca.cube.labels import label
        from cppca.decoding.cubes import DecodedCube

        cube = DecodedCube(filename_or_obj, method=method, salvage=salvage)
        dims, coords, attrs = label(cube.shape, cube.metadata)
        height = cube.whole_strips(cube.rows_in(1 << 26))
        chunks = dict(zip(dims, (min(height, len(cube)), *cube.shape[1:]), strict=True))
        values = indexing.LazilyIndexedArray(_LazyValues(cube))
        variable = xarray.Variable(dims, values, attrs, {"preferred_chunks": chunks})
        dataset = xarray.decode_cf(
            xarray.Dataset({"cube": variable}, coords),
            mask_and_scale=mask_and_scale,
            decode_coords=decode_coords,
            decode_times=False,
            decode_timedelta=False,
            drop_variables=drop_variables,
        )
        dataset.set_close(lambda: None)  # No file stays open between reads.
        return dataset

    def guess_can_open(self, filename_or_obj: Any) -> bool:
        named = isinstance(filename_or_obj, str | os.PathLike)
        return named and Path(filename_or_obj).suffix.lower() == ".cppca"
