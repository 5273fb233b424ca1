"""A cube over any array that can be sliced, in memory or in a file, with axes in any order."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.axes import Order, check_rank
from cppca.cube.cube import Cube
from cppca.cube.metadata import Metadata
from cppca.files import reading

_SLAB_BYTES = 96 << 20
_STACK_BYTES = 32 << 20
_SLABS_KEPT = 2  # Threads work on both sides of a boundary at once.


@dataclass
class LazyArray:
    """An array in a file. `fetch` takes a slice per axis and keeps no file open between calls."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fetch: Callable[[tuple[slice, ...]], Any]
    chunks: tuple[int, ...] | None = None

    def __getitem__(self, key: tuple[slice, ...]) -> Any:
        return self.fetch(key)


class View:
    """An array with its axes in another order, or its values in another type.

    `axes` are the stored axes to show; None adds one, and those left out have length 1.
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


def transposed(store: Any) -> View:
    """A column-major array, from the row-major one with reversed axes that its file holds."""
    return View(store, range(len(store.shape))[::-1])


def stacked(images: Sequence[Any]) -> LazyArray:
    """Images of one size as (bands, rows, cols). Each is a read, so many rows are read at once."""
    dtype = np.result_type(*(image.dtype for image in images))
    rows, columns = images[0].shape
    height = max(1, _STACK_BYTES // (len(images) * max(columns, 1) * dtype.itemsize))
    fetch = partial(_fetch_stacked, images)
    return LazyArray((len(images), rows, columns), dtype, fetch, (1, height, columns))


def _fetch_stacked(images: Sequence[Any], key: tuple[slice, ...]) -> Array:
    return np.stack([image[key[1:]] for image in images[key[0]]])


class Loaded:
    """A `fetch` for formats that can only be read whole. A pickled copy loads the file again."""

    def __init__(self, load: Callable[[], Array], values: Array | None = None) -> None:
        self._load = load
        self._lock = threading.Lock()
        self._values = values

    def __call__(self, key: tuple[slice, ...]) -> Array:
        with self._lock:
            if self._values is None:
                self._values = self._load()
        return np.array(self._values[key])

    def __reduce__(self) -> tuple[Any, ...]:
        return Loaded, (self._load,)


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
        super().__init__(
            (rows, *(columns or [1]), bands),
            store.dtype,
            metadata,
            flat=not columns,
            files=files,
            row_chunk=min(int(chunks[self._order[0]]), rows) if chunks else 1,
        )
        self._slabs = _Slabs()

    def read_rows(self, start: int, stop: int) -> Array:
        start, stop, _ = slice(start, stop).indices(len(self))
        if start >= stop:
            return np.empty((0, *self.shape[1:]), self.dtype)
        # Part of a chunk costs as much as all of it, so the rest is kept for the next strip.
        height = min(self.row_chunk, self.rows_in(_SLAB_BYTES))
        if start % height == 0 and (stop % height == 0 or stop == len(self)):
            return self._fetch(start, stop)
        pieces = [
            self._slabs.get(top, min(top + height, len(self)), self._fetch)[
                max(start - top, 0) : stop - top
            ]
            for top in range(start - start % height, stop, height)
        ]
        return np.concatenate(pieces)

    def _fetch(self, start: int, stop: int) -> Array:
        key = [slice(0, size) for size in self._store.shape]
        key[self._order[0]] = slice(start, stop)
        with reading(self.files[0]) if self.files else nullcontext():
            block = np.asarray(self._store[tuple(key)], self.dtype).transpose(self._order)
        return block[:, None] if self.flat else block


class _Slabs:
    """The last few rows of chunks that were read. A pickled copy starts empty."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[int, Array] = {}

    def get(self, start: int, stop: int, fetch: Callable[[int, int], Array]) -> Array:
        with self._lock:
            if start not in self._kept:
                if len(self._kept) == _SLABS_KEPT:
                    del self._kept[next(iter(self._kept))]
                self._kept[start] = fetch(start, stop)
            return self._kept[start]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Slabs, ()
