"""Measurements or a stream to a cube: in memory, in a file, or lazily."""

import logging
from typing import Any

import numpy as np
import numpy.typing as npt

from cppca.arrays import Array
from cppca.cube.lazy import Cube
from cppca.decoding.delivery import Window, to_array, write_height
from cppca.decoding.fitting import FittedDecoder
from cppca.decoding.inputs import Decodable, float_type, metadata_of, open_input, open_source
from cppca.decoding.refining import RefinedSpectra
from cppca.decoding.renderers import Spectra
from cppca.errors import InputError, require
from cppca.files import PathLike
from cppca.parallel import Progress, start_workers
from cppca.recovery.classic import Components
from cppca.sensing.measurements import Measurements
from cppca.stream.reader import StreamReader


class DecodedCube(Cube):
    """A stream, or measurements, as a lazy cube: only the rows that are read get decoded."""

    def __init__(
        self,
        source: Decodable,
        *,
        method: str = "wiener",
        n_components: Components | None = None,
        salvage: bool = False,
        device: str = "cpu",
        jobs: int | None = None,
        verify: bool = False,
        floats: bool = False,
    ) -> None:
        """`verify` checks every strip now, not when it is read; `floats` skips rounding."""
        opened = open_source(source, salvage=salvage, verify=verify)
        layout, metadata = opened.layout, metadata_of(opened)
        self.fitted = FittedDecoder(opened, method, n_components)
        dtype = float_type(opened) if floats else layout.dtype
        strips, refiner = self.fitted.strips, self.fitted.decoder.refiner
        if refiner:
            self.spectra: Spectra = RefinedSpectra(strips, dtype, metadata.nodata, refiner, device)
        elif device == "cpu":
            self.spectra = Spectra(strips, dtype, metadata.nodata)
        else:
            raise InputError(f"The {method} decoder runs on the CPU only; leave out the device.")
        self._jobs = jobs
        self._recent: tuple[range, Array] = range(0), np.empty(0)
        #: With `salvage`: the rows that hold no-data, and all the damage in words.
        self.lost_rows: list[range] = []
        self.damage: str | None = None
        if isinstance(opened, StreamReader) and opened.damaged:
            self.lost_rows, self.damage = opened.lost_rows, opened.describe_damage()
        height = write_height(self.fitted)
        super().__init__(
            layout.shape, dtype, metadata, flat=layout.flat, files=opened.files, row_chunk=height
        )

    def read_rows(self, start: int, stop: int) -> Array:
        if stop <= start:
            return np.empty((0, *self.shape[1:]), self.dtype)
        if stop - start >= self.row_chunk:
            return self.read_window(Window.of(self.shape, (start, stop)))
        # A strip is decoded whole, so it is kept for whoever reads it a row at a time.
        rows, values = self._recent
        if start not in rows or stop - 1 not in rows:
            rows = range(start - start % self.row_chunk, stop + -stop % self.row_chunk)
            values = self.read_window(Window.of(self.shape, rows))
            self._recent = rows, values
        return values[start - rows.start : stop - rows.start].copy()

    @property
    def read_height(self) -> int:
        return self.whole_strips(super().read_height)

    def whole_strips(self, n_rows: int) -> int:
        """`n_rows` rounded down to whole strips of the stream; at least one."""
        return max(1, n_rows // self.row_chunk) * self.row_chunk

    def read_window(
        self, window: Window, scheduler: Any = None, progress: Progress | None = None
    ) -> Array:
        with start_workers(self._jobs, scheduler, progress) as workers:
            return to_array(self.fitted, self.spectra, window, workers)

    def to_dask(self) -> Any:
        """A Dask array whose chunks are runs of rows, each decoded where it is computed."""
        array = require("dask.array", extra="dask", purpose="A Dask array")
        height = self.whole_strips(self.rows_in(1 << 27))
        empty = np.empty((0, 0, 0), self.dtype)
        chunked = array.from_array(self, (height, -1, -1), name=False, meta=empty, fancy=False)
        return chunked[:, 0] if self.flat else chunked


def reconstruct(
    measurements: Decodable,
    *,
    method: str = "wiener",
    n_components: Components | None = None,
    device: str = "cpu",
    jobs: int | None = None,
) -> Array:
    """The cube that `measurements` were taken of, as floats.

    `method` is "wiener", "adaptive" (slower and better) or "classic" (the paper's). For
    "classic", `n_components` is "heuristic" (the default), "validate" or a number.
    """
    cube = DecodedCube(
        measurements,
        method=method,
        n_components=n_components,
        device=device,
        jobs=jobs,
        floats=True,
    )
    return np.asarray(cube)


def decode(
    data: Decodable,
    *,
    method: str = "wiener",
    n_components: Components | None = None,
    rows: Any = None,
    columns: Any = None,
    bands: Any = None,
    salvage: bool = False,
    device: str = "cpu",
    jobs: int | None = None,
    scheduler: Any = None,
    progress: Progress | None = None,
) -> Array:
    """A stream, given as bytes or a path, as an array of the original's shape and type.

    `rows` and `columns` are slices or (start, stop) pairs, and `bands` a slice or a list. With
    `salvage`, a damaged stream gives what is intact, with the lost rows as no-data and named in
    a logged warning. The other options are those of `reconstruct` and `encode`.
    """
    cube = DecodedCube(
        data,
        method=method,
        n_components=n_components,
        salvage=salvage,
        device=device,
        jobs=jobs,
        verify=rows is None,
    )
    values = cube.read_window(Window.of(cube.shape, rows, columns, bands), scheduler, progress)
    if cube.damage:
        logging.getLogger("cppca").warning("The stream is damaged: %s.", cube.damage)
    return values[:, 0] if cube.flat else values


def read(
    path: PathLike,
    *,
    variable: str | None = None,
    axes: str | None = None,
    shape: tuple[int, ...] | None = None,
    dtype: npt.DTypeLike | None = None,
    interleave: str | None = None,
    nodata: float | None = None,
) -> Cube:
    """Open a file as a lazy (rows, cols, bands) cube; `np.asarray` gives its stored values.

    `variable` picks one array of a container, and `axes`, such as "bands,rows,cols", states the
    order of its axes. A headerless file needs `shape`, `dtype` and `interleave`. `nodata`
    declares the no-data value. A stream opens as a `DecodedCube`.
    """
    layout: dict[str, Any] = {"shape": shape, "dtype": dtype, "interleave": interleave}
    return open_cube(path, variable=variable, axes=axes, nodata=nodata, **layout)


def open_cube(source: Any, **options: Any) -> Cube:
    """Any input as a cube; a stream or measurements are decoded as they are read."""
    opened = open_input(source, **options)
    return opened if isinstance(opened, Cube) else DecodedCube(opened)


def open_uncoded(source: Any) -> Cube | Measurements:
    """An input to encode: measurements stay as they are."""
    opened = open_input(source)
    return opened if isinstance(opened, Measurements) else open_cube(opened)
