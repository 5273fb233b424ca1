"""A cube over any array that can be sliced, in memory or in a file, with axes in any order."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.caching import Cache
from cppca.cube.axes import Order, check_rank
from cppca.cube.cube import Cube
from cppca.cube.metadata import Metadata
from cppca.files import reading

# Limits on memory: a slab (one row of a file's chunks), and one read of a stack of images.
_SLAB_BYTES, _STACK_BYTES = 96 << 20, 32 << 20
_SLABS_KEPT = 2  # Threads work on both sides of a boundary between slabs at once.


@dataclass
class LazyArray:
    """An array in a file. `fetch` takes a slice per axis and keeps no file open between calls."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fetch: Callable[[Any], Any]
    chunks: tuple[int, ...] | None = None

    def __getitem__(self, key: tuple[slice, ...]) -> Any:
        return self.fetch(key)


class AxisView:
    """An array with its axes in another order, or its values in another type.

    `axes` are the stored axes to show. None adds an axis; those left out must have length 1.
    """

    def __init__(self, store: Any, axes: Sequence[int | None], dtype: Any = None) -> None:
        self._store, self._axes = store, tuple(axes)
        self.shape = tuple(1 if axis is None else int(store.shape[axis]) for axis in axes)
        self.dtype = np.dtype(dtype or store.dtype)
        chunks = getattr(store, "chunks", None)
        self.chunks = chunks and tuple(1 if axis is None else chunks[axis] for axis in axes)

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Array:
        parts = dict(zip(self._axes, key if isinstance(key, tuple) else (key,), strict=False))
        sizes = self._store.shape
        spans = [slice(*parts.get(i, slice(None)).indices(n)[:2]) for i, n in enumerate(sizes)]
        block = np.asarray(self._store[tuple(spans)]).astype(self.dtype, copy=False)
        shown = [axis for axis in self._axes if axis is not None]
        shape = [1 if axis is None else block.shape[axis] for axis in self._axes]
        return np.moveaxis(block, shown, range(len(shown))).reshape(shape)


def transposed(store: Any) -> AxisView:
    """A column-major array, from the row-major one with reversed axes that its file holds."""
    return AxisView(store, range(len(store.shape))[::-1])


def stacked(images: Sequence[Any]) -> LazyArray:
    """Images of one size as (bands, rows, cols). Each costs a read, so chunks are tall."""
    dtype = np.result_type(*(image.dtype for image in images))
    rows, columns = images[0].shape
    height = max(1, _STACK_BYTES // (len(images) * max(columns, 1) * dtype.itemsize))
    fetch = partial(_fetch_stacked, images)
    return LazyArray((len(images), rows, columns), dtype, fetch, (1, height, columns))


def _fetch_stacked(images: Sequence[Any], key: tuple[slice, ...]) -> Array:
    return np.stack([image[key[1:]] for image in images[key[0]]])


def loaded_whole(
    shape: tuple[int, ...], dtype: Any, load: Callable[[], Array], values: Array | None = None
) -> LazyArray:
    """An array that is loaded whole on first use, unless `values` are at hand; or if pickled."""
    cache: Cache[Array] = Cache(1)
    if values is not None:
        cache.get(None, lambda: values)
    return LazyArray(shape, np.dtype(dtype), partial(_fetch_whole, cache, load))


def _fetch_whole(cache: Cache[Array], load: Callable[[], Array], key: tuple[slice, ...]) -> Array:
    return np.array(cache.get(None, load)[key])


class StoredCube(Cube):
    """`store` has `shape`, `dtype` and slicing; `chunks` is its storage chunk, if it has one."""

    def __init__(
        self,
        store: Any,
        order: Order | None = None,
        metadata: Metadata | None = None,
        *,
        files: Sequence[Path] = (),
        chunks: Sequence[int] | None = None,
    ) -> None:
        check_rank(store.shape)
        self._store = store
        self._order = order or tuple(range(len(store.shape)))
        rows, *columns, bands = (store.shape[axis] for axis in self._order)
        shape, flat = (rows, *(columns or [1]), bands), not columns
        row_chunk = min(int(chunks[self._order[0]]), rows) if chunks else 1
        super().__init__(shape, store.dtype, metadata, flat=flat, files=files, row_chunk=row_chunk)
        self._slabs: Cache[Array] = Cache(_SLABS_KEPT)

    def read_rows(self, start: int, stop: int) -> Array:
        start, stop, _ = slice(start, stop).indices(len(self))
        if start >= stop:
            return np.empty((0, *self.shape[1:]), self.dtype)
        # A chunk is decompressed whole, so its other rows are cached for the next strip.
        height = min(self.row_chunk, self.rows_in(_SLAB_BYTES))
        if start % height == 0 and (stop % height == 0 or stop == len(self)):
            return self._fetch(start, stop)
        pieces = []
        for top in range(start - start % height, stop, height):
            slab = self._slabs.get(top, partial(self._fetch, top, min(top + height, len(self))))
            pieces.append(slab[max(start - top, 0) : stop - top])
        return np.concatenate(pieces)

    def _fetch(self, start: int, stop: int) -> Array:
        key = [slice(0, size) for size in self._store.shape]
        key[self._order[0]] = slice(start, stop)
        with reading(self.files[0]) if self.files else nullcontext():
            block = np.asarray(self._store[tuple(key)], self.dtype).transpose(self._order)
        return block[:, None] if self.flat else block
