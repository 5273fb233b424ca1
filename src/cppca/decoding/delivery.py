"""A window of an image that is made strip by strip, into an array or a file."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from cppca.arrays import Array
from cppca.cube.cube import Cube
from cppca.cube.place import window_in
from cppca.decoding.sections import JOB_PIXELS, Job, job_runs, overlap, rows_of
from cppca.decoding.sources import Source
from cppca.errors import InputError
from cppca.formats.bands import bands_in
from cppca.formats.output import Writer
from cppca.parallel import Workers
from cppca.stream.container.reader import StreamReader

# A limit on memory: a small stream can describe a cube of any size.
_MAX_ARRAY_BYTES = 1 << 35

#: Gives the (rows, cols, outputs) array in which some rows should be made.
Buffers: TypeAlias = Callable[[range], Array]
#: Whole strips, each with its rows.
Rendered: TypeAlias = Iterator[tuple[range, Array]]


@dataclass(frozen=True)
class Window:
    rows: range
    columns: range
    bands: tuple[int, ...]

    @classmethod
    def of(
        cls, shape: tuple[int, ...], rows: Any = None, columns: Any = None, bands: Any = None
    ) -> "Window":
        """From slices or (start, stop) pairs; the bands are a slice, or a list of any of them."""
        every, chosen = range(shape[2]), list[Any]()
        items = bands if isinstance(bands, list | tuple) else [every if bands is None else bands]
        for item in items:
            item = every[item] if isinstance(item, slice) else item
            # A pair could be two bands or a range, so it is refused, as is a range of no band.
            chosen += [None] if type(item) is tuple else np.atleast_1d(item).tolist() or [None]
        if not chosen or not all(type(b) is int and -shape[2] <= b < shape[2] for b in chosen):
            raise InputError(f"bands is {bands!r}; give band numbers from 0 to {shape[2] - 1}.")
        spans = _span("rows", rows, shape[0]), _span("columns", columns, shape[1])
        return cls(*spans, tuple(band % shape[2] for band in chosen))

    @classmethod
    def chosen(
        cls, cube: Cube, rows: Any, columns: Any, bands: Any, bbox: Any, wavelengths: Any
    ) -> "Window":
        """From the options of `decode`."""
        if bbox is not None:
            if rows is not None or columns is not None:
                raise InputError("bbox takes the place of rows and columns; give one or the other.")
            rows, columns = window_in(cube, bbox)
        if wavelengths is not None:
            if bands is not None:
                raise InputError("wavelengths takes the place of bands; give one or the other.")
            several = np.iterable(wavelengths) and any(map(np.iterable, wavelengths))
            ranges = [np.ravel(r).tolist() for r in (wavelengths if several else [wavelengths])]
            bands = sorted({band for each in ranges for band in bands_in(each, cube.metadata)})
        return cls.of(cube.shape, rows, columns, bands)

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.rows), len(self.columns), len(self.bands)


def _span(name: str, asked: Any, size: int) -> range:
    if isinstance(asked, range | slice) and asked.step in (None, 1):
        asked = asked.start, asked.stop
    ends = (None, None) if asked is None else asked
    valid = isinstance(ends, tuple | list) and len(ends) == 2
    valid = valid and all(end is None or isinstance(end, Integral) for end in ends)
    if not valid or not (span := range(size)[slice(*ends)]):
        raise InputError(
            f"{name} is {asked!r}; give a start and a stop that take in some of the cube's "
            f"{size} {name}, counting from 0."
        )
    return span


class Renderer(ABC):
    """An image of a source, with `n_outputs` values a pixel. Lost rows hold `nodata`."""

    def __init__(
        self, source: Source, n_outputs: int, dtype: Any, nodata: float | None = np.nan
    ) -> None:
        self.spans, self.shape = source.spans, (*source.layout.shape[:2], n_outputs)
        self.dtype, self.nodata, self._flat = np.dtype(dtype), nodata, source.layout.flat
        #: The height of a strip, which a file must be created with.
        self.row_chunk = len(self.spans[0])

    @abstractmethod
    def jobs(self, rows: range, workers: Workers) -> Iterator[Job]:
        """The work that covers these rows. It is cut alike whatever the rows."""

    @abstractmethod
    def fill(self, job: Any, index: int, out: Array) -> None:
        """Make one of a job's strips in (rows, cols, outputs) `out`."""

    def render(self, job: Any, rows: range, buffers: Buffers) -> Rendered:
        """Each strip of the job that meets `rows`, whole."""
        for index in job.strips:
            if overlap(span := self.spans[index], rows):
                self.fill(job, index, out := buffers(span))
                yield span, out

    def image(self, workers: Workers) -> Array:
        """All of it: (rows, cols, outputs), or (samples, outputs) if the source is flat."""
        array = self.to_array(Window.of(self.shape), workers)
        return array[:, 0] if self._flat else array

    def to_array(self, window: Window, workers: Workers) -> Array:
        size = np.prod(window.shape, dtype=np.float64) * self.dtype.itemsize
        if size > _MAX_ARRAY_BYTES:
            raise InputError(
                f"The result would take {size / 2**30:.0f} GiB, and the limit in memory is "
                f"{_MAX_ARRAY_BYTES >> 30}; decode a window, or decode to a file."
            )
        array = np.empty(window.shape, self.dtype)
        for start, block in _Delivery(self, window, None if workers.remote else array).run(workers):
            array[start : start + len(block)] = block
        return array

    def to_sink(self, window: Window, workers: Workers, sink: Writer) -> None:
        complete = sum(map(len, self.spans)) == self.shape[0]
        starts = (max(0, span.start - window.rows.start) for span in self.spans)
        # Hosts that write parts of one file can undo each other's work.
        parallel = sink.remote_safe if workers.remote else sink.parallel
        parallel = parallel and complete and not any(start % self.row_chunk for start in starts)
        for start, block in _Delivery(self, window, sink=sink if parallel else None).run(workers):
            sink.write_rows(start, block)


@dataclass(frozen=True, eq=False)
class _Delivery:
    """What workers share. They put blocks in the array or the sink, or else return them."""

    renderer: Renderer
    window: Window
    array: Array | None = None
    sink: Writer | None = None

    def run(self, workers: Workers) -> Iterator[tuple[int, Array]]:
        """Yield, in order, lost rows and whatever the workers could not put in place."""
        rows, reached = self.window.rows, self.window.rows.start
        jobs = self.renderer.jobs(rows, workers)
        for covered, left_over in workers.spread(_Delivery._work, self, jobs):
            yield from self._lost(reached, covered.start)
            yield from left_over
            reached = covered.stop
            workers.report("Decoding", reached - rows.start, len(rows))
        yield from self._lost(reached, rows.stop)

    def _work(self, job: Job) -> tuple[range, list[tuple[int, Array]]]:
        """The window's rows that a job covers, and the blocks that are not in place."""
        rows, columns, left_over = self.window.rows, self.window.columns, []
        for span, block in self.renderer.render(job, rows, self._buffer):
            in_place = self.array is not None and block.base is self.array
            if in_place or not (own := overlap(span, rows)):
                continue
            start = own.start - rows.start
            block = block[own.start - span.start : own.stop - span.start]
            if self._cropped:
                block = block[:, columns.start : columns.stop].take(self.window.bands, axis=2)
            if self.array is not None:
                self.array[start : start + len(block)] = block
            elif self.sink is not None:
                self.sink.write_rows(start, block)
            else:
                left_over.append((start, block))
        return overlap(rows_of(self.renderer.spans, job.strips), rows), left_over

    @property
    def _cropped(self) -> bool:
        _, n_columns, n_outputs = self.renderer.shape
        return len(self.window.columns) < n_columns or self.window.bands != tuple(range(n_outputs))

    def _buffer(self, span: range) -> Array:
        rows = self.window.rows
        if self.array is not None and not self._cropped and overlap(span, rows) == span:
            return self.array[span.start - rows.start : span.stop - rows.start]
        return np.empty((len(span), *self.renderer.shape[1:]), self.renderer.dtype)

    def _lost(self, start: int, stop: int) -> Iterator[tuple[int, Array]]:
        renderer, window = self.renderer, self.window
        for first in range(start, stop, renderer.row_chunk):
            shape = min(renderer.row_chunk, stop - first), *window.shape[1:]
            yield first - window.rows.start, np.full(shape, renderer.nodata, renderer.dtype)


class DirectRows(Renderer):
    """The rows of a stream that keeps every band, which need no model and no filter."""

    def __init__(self, reader: StreamReader, dtype: np.dtype[Any]) -> None:
        super().__init__(reader, reader.layout.n_bands, dtype, reader.metadata.nodata)
        self._reader = reader

    def jobs(self, rows: range, workers: Workers) -> Iterator[Job]:
        return map(Job, job_runs(self._reader, range(len(self.spans)), rows, JOB_PIXELS))

    def fill(self, job: Job, index: int, out: Array) -> None:
        if self._reader.mode.exact:
            self._reader.samples(index, out)
        else:
            pixels = out.reshape(-1, self.shape[2])
            self._reader.setup.to_spectra(self._reader.strip(index), self._reader.validity, pixels)
