"""The lazy cube that every format and array is seen as, and the lazy arrays beneath it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from cppca.arrays import Array
from cppca.caching import Cache
from cppca.checks import check_cube
from cppca.cube.axes import Order, check_rank
from cppca.cube.companions import Companion
from cppca.cube.metadata import Metadata
from cppca.cube.picture import draw, to_html
from cppca.cube.validity import Validity
from cppca.files import reading

_STRIP_BYTES = 1 << 23  # A limit on memory, far above the size at which reads are efficient.
LIBRARY_TYPE = "ENVI Spectral Library"
# Limits on memory: a slab (one row of a file's chunks), and one read of a stack of images.
_SLAB_BYTES, _STACK_BYTES = 96 << 20, 32 << 20
_SLABS_KEPT = 2  # Threads work on both sides of a boundary between slabs at once.
# A structured file may be twice the size of its arrays, and have this much for each one's tables.
OVERHEAD_BYTES = 1 << 13


class Extent(NamedTuple):
    """The bytes of a file that a reader has read or named.

    If they are not compressed, `start` is where they begin; and `shape` is their one array's.
    """

    file: Path
    n_bytes: int
    start: int | None = None
    shape: tuple[int, ...] = ()


def stored_bytes(store: Any) -> int:
    """The size of an array that is not compressed, with its last chunks whole."""
    chunks = getattr(store, "chunks", None) or (1,) * len(store.shape)
    sizes = (n + -n % max(chunk, 1) for n, chunk in zip(store.shape, chunks, strict=True))
    return int(math.prod(sizes) * store.dtype.itemsize)


class Cube(ABC):
    """A (rows, cols, bands) cube whose values are read only when asked for.

    `cppca.read` makes one. `np.asarray(cube)` gives all the stored values, and
    `cube[10:20, :, 5]` reads only those rows. A subclass implements `read_rows`, safely for
    threads, and can be pickled.

    Args:
        shape, dtype: (rows, cols, bands), and the real type of the stored values.
        metadata: Wavelengths, no-data, position and attributes.
        flat: Marks a (samples, bands) source, seen here as (samples, 1, bands).
        files: The files that the values come from, which no output may replace.
        row_chunk: The height of the storage's chunks.
        companions: Arrays that travel with the cube, such as masks and latitudes, by name.

    Attributes:
        left_out: What else the file holds, which cannot be carried, in words.

    Examples:
        >>> import numpy as np, cppca
        >>> cppca.write("scene.hdr", np.arange(24, dtype="int16").reshape(4, 3, 2))
        >>> cube = cppca.read("scene.hdr")
        >>> cube
        <Cube 4 rows × 3 cols × 2 bands, int16, from scene.img>
        >>> cube[1, 2].tolist()
        [10, 11]
    """

    ndim = 3
    extent: Extent | None = None

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: npt.DTypeLike,
        metadata: Metadata | None = None,
        *,
        flat: bool = False,
        files: Iterable[Path] = (),
        row_chunk: int = 1,
        companions: Mapping[str, Companion] | None = None,
    ) -> None:
        rows, columns, bands = map(int, shape)
        self.shape = rows, columns, bands
        check_cube(self.shape, np.dtype(dtype))
        self.dtype: np.dtype[Any] = np.dtype(dtype).newbyteorder("=")
        self.metadata = (metadata or Metadata()).checked_for(bands, self.dtype)
        self.flat = flat
        self.files = tuple(files)
        self.row_chunk = row_chunk
        self.companions = dict(companions or {})
        self.left_out: tuple[str, ...] = ()

    @abstractmethod
    def read_rows(self, start: int, stop: int) -> Array:
        """Rows `start` to `stop` as (rows, cols, bands), in any memory order.

        The result may be a view of the caller's own array, so copy it before changing it.
        """

    @property
    def validity(self) -> Validity:
        """Which samples are invalid, and which bands are flagged bad."""
        return Validity(self.metadata, self.companions)

    def rows_in(self, n_bytes: int) -> int:
        """How many rows fit in this many bytes; at least one."""
        return max(1, n_bytes // (self.shape[1] * self.shape[2] * self.dtype.itemsize))

    @property
    def read_height(self) -> int:
        """A number of rows that is quick to read and small to hold."""
        return self.rows_in(_STRIP_BYTES)

    def picture(self) -> Array:
        """What `cppca.quicklook` gives."""
        return draw(self)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        values = self.read_rows(0, len(self))
        return np.array(values[:, 0] if self.flat else values, dtype=dtype, copy=copy)

    def __getitem__(self, key: Any) -> Any:
        """Index as NumPy would an array of `shape`, reading only the rows that are needed."""
        first, *rest = (key if isinstance(key, tuple) else (key,)) or (...,)
        if first is ... and len(rest) < 3 and all(np.ndim(index) < 2 for index in rest):
            first, *rest = [slice(None)] * (3 - len(rest)) + rest
        masks_pixels = np.ndim(first) != 1 and np.asarray(first).dtype == bool
        if masks_pixels or first is ... or any(index is None for index in (first, *rest)):
            return self.read_rows(0, len(self))[key]
        if not isinstance(first, slice):
            rows = np.arange(len(self))[first]
            needed, places = np.unique(rows, return_inverse=True)
            return self._gather(needed)[places.reshape(np.shape(rows))[()], *rest]
        # A strip at a time, so that one band of a large file does not cost the whole cube.
        rows = np.arange(*first.indices(len(self)))
        strips = np.split(np.sort(rows), range(self.read_height, len(rows), self.read_height))
        values = np.concatenate([self._gather(strip)[:, *rest].copy() for strip in strips])
        return values[::-1] if (first.step or 1) < 0 else values

    def _gather(self, rows: Array) -> Array:
        """Read ascending rows, with one read for each run of consecutive ones."""
        if not len(rows):
            return np.empty((0, *self.shape[1:]), self.dtype)
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
        blocks = [self.read_rows(int(run[0]), int(run[-1]) + 1) for run in runs]
        return np.concatenate(blocks) if len(blocks) > 1 else blocks[0]

    def __repr__(self) -> str:
        rows, columns, bands = self.shape
        pixels = f"{rows} samples" if self.flat else f"{rows} rows × {columns} cols"
        parts = [f"{pixels} × {bands} bands", str(self.dtype)]
        if wavelengths := self.metadata.wavelengths:
            units = self.metadata.wavelength_units or ""
            parts.append(f"{min(wavelengths):g} to {max(wavelengths):g} {units}".strip())
        if self.metadata.nodata is not None:
            parts.append(f"no-data {self.metadata.nodata}")
        if self.files:
            parts.append(f"from {self.files[0].name}")
        return f"<Cube {', '.join(parts)}>"

    def _repr_html_(self) -> str | None:
        """For notebooks. A table of spectra has no picture, and None leaves it as text."""
        return None if self.flat else to_html(self.picture(), repr(self)[6:-1], self.metadata)


def is_library(metadata: Metadata) -> bool:
    return " ".join(metadata.envi.get("file type", "").lower().split()) == LIBRARY_TYPE.lower()


def presented(cube: Cube) -> Cube:
    """The cube as `cppca.read` returns it: with two axes if it is a spectral library."""
    needs_wrapping = cube.flat and cube.ndim == 3 and is_library(cube.metadata)
    return SpectralLibrary(cube) if needs_wrapping else cube


class SpectralLibrary(Cube):
    """A flat cube whose `shape` and indices have two axes."""

    ndim = 2

    def __init__(self, cube: Cube) -> None:
        self._cube = cube
        self.__dict__ |= {key: value for key, value in vars(cube).items() if key[0] != "_"}
        self.shape = cube.shape[0], cube.shape[2]  # type: ignore[assignment]

    def as_cube(self) -> Cube:
        """The same spectra as (spectra, 1, bands), which is how they are worked on."""
        self._cube.metadata, self._cube.companions = self.metadata, self.companions
        return self._cube

    def read_rows(self, start: int, stop: int) -> Array:
        return self._cube.read_rows(start, stop)

    def rows_in(self, n_bytes: int) -> int:
        return self._cube.rows_in(n_bytes)

    def __getitem__(self, key: Any) -> Any:
        return self.__array__()[key]

    def __repr__(self) -> str:
        return repr(self._cube)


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
        self.store, self.axes = store, tuple(axes)
        self.shape = tuple(1 if axis is None else int(store.shape[axis]) for axis in axes)
        self.dtype = np.dtype(dtype or store.dtype)
        chunks = getattr(store, "chunks", None)
        self.chunks = chunks and tuple(1 if axis is None else chunks[axis] for axis in axes)

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Array:
        parts = dict(zip(self.axes, key if isinstance(key, tuple) else (key,), strict=False))
        sizes = self.store.shape
        spans = [slice(*parts.get(i, slice(None)).indices(n)[:2]) for i, n in enumerate(sizes)]
        block = np.asarray(self.store[tuple(spans)]).astype(self.dtype, copy=False)
        shown = [axis for axis in self.axes if axis is not None]
        shape = [1 if axis is None else block.shape[axis] for axis in self.axes]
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


def loaded_whole(shape: tuple[int, ...], dtype: Any, load: Callable[[], Array]) -> LazyArray:
    """An array that is loaded whole on first use, and again by a pickled copy."""
    return LazyArray(shape, np.dtype(dtype), partial(_fetch_whole, Cache(1), load))


def _fetch_whole(cache: Cache[Array], load: Callable[[], Array], key: tuple[slice, ...]) -> Array:
    return np.array(cache.get(None, load)[key])


class StoredCube(Cube):
    """`store` has `shape`, `dtype` and slicing; and `chunks`, if it is stored in chunks."""

    def __init__(
        self,
        store: Any,
        order: Order | None = None,
        metadata: Metadata | None = None,
        files: Sequence[Path] = (),
    ) -> None:
        check_rank(store.shape)
        self._store, self._order = store, order or tuple(range(len(store.shape)))
        rows, *columns, bands = (store.shape[axis] for axis in self._order)
        shape, flat = (rows, *(columns or [1]), bands), not columns
        chunks = getattr(store, "chunks", None)  # Dask lists every chunk along an axis.
        row_chunk = min(int(np.max(chunks[self._order[0]])), rows) if chunks else 1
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


def window_companions(
    companions: Mapping[str, Companion], rows: range, columns: range, bands: Sequence[int]
) -> dict[str, Companion]:
    """The companions of `cube[rows, columns][..., bands]`. Nothing is read."""
    chosen = {"rows": rows, "cols": columns, "bands": bands}
    windowed, cropped = dict(companions), bool(rows.start or columns.start)
    for name, companion in companions.items():
        whole = list(map(range, companion.values.shape))
        picks = [chosen.get(axis, span) for axis, span in zip(companion.dims, whole, strict=True)]
        for axis, pick, span in zip(companion.dims, picks, whole, strict=True):
            if axis in chosen and not np.array_equal(pick, span):
                fetch = partial(_fetch_picked, companion.values, picks)
                values = LazyArray(tuple(map(len, picks)), companion.values.dtype, fetch)
                windowed[name] = replace(companion, values=values)
                cropped |= axis != "bands"
    for name in companions if cropped else ():
        pair = name, name.replace("glt_x", "glt_y")
        if name.endswith("glt_x") and pair[1] in companions:
            tables = [windowed[key].values for key in pair]
            for index, key in enumerate(pair if tables[0].shape == tables[1].shape else ()):
                fetch = partial(_fetch_renumbered, tables, (columns, rows), index)
                renumbered = LazyArray(tables[index].shape, tables[index].dtype, fetch)
                windowed[key] = replace(companions[key], values=renumbered)
    return windowed


def take_rows(values: Any, rows: Array) -> Array:
    """`values[rows]` for a companion's values, which can only be sliced."""
    if not rows.size:
        return np.empty((0, *values.shape[1:]), values.dtype)
    top = int(rows.min())
    return np.asarray(np.take(values[top : int(rows.max()) + 1], rows - top, axis=0))


def _fetch_picked(values: Any, picks: Sequence[Sequence[int]], part: slice) -> Array:
    block = take_rows(values, np.asarray(picks[0][part], int))
    return block[np.ix_(range(len(block)), *picks[1:])]


def _fetch_renumbered(tables: Any, spans: Sequence[range], axis: int, part: slice) -> Array:
    """One of EMIT's geometric lookup tables, for a window. Pixels count from 1, and 0 is none."""
    moved = [np.asarray(tables[i][part], float) - span.start for i, span in enumerate(spans)]
    inside = [(at > 0) & (at <= len(span)) for at, span in zip(moved, spans, strict=True)]
    return np.where(inside[0] & inside[1], moved[axis], 0).astype(tables[axis].dtype)
