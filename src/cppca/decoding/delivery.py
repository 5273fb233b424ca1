"""A window of a renderer, into an array or a file."""

from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Protocol

import numpy as np

from cppca.arrays import Array
from cppca.decoding.fitting import FittedDecoder, Job
from cppca.decoding.renderers import Renderer
from cppca.errors import InputError
from cppca.parallel import Workers

_MAX_ARRAY_BYTES = 1 << 35


class Sink(Protocol):
    """What takes rows as they are made, such as a file's `Writer`."""

    parallel: bool
    remote_safe: bool

    def write_rows(self, start: int, block: Array) -> None: ...


@dataclass(frozen=True)
class Window:
    rows: range
    columns: range
    bands: tuple[int, ...]

    @classmethod
    def of(
        cls, shape: tuple[int, ...], rows: Any = None, columns: Any = None, bands: Any = None
    ) -> "Window":
        """From slices or (start, stop) pairs; the bands are a slice or a list."""
        if bands is None or isinstance(bands, slice):
            chosen = list(range(shape[2])[bands or slice(None)])
        else:
            chosen = np.atleast_1d(bands).tolist()
        if not chosen or not all(type(b) is int and -shape[2] <= b < shape[2] for b in chosen):
            raise InputError(f"bands is {bands!r}; give band numbers from 0 to {shape[2] - 1}.")
        spans = _span("rows", rows, shape[0]), _span("columns", columns, shape[1])
        return cls(*spans, tuple(band % shape[2] for band in chosen))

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


@dataclass(frozen=True, eq=False)
class _Task:
    """What workers share. With nowhere to put blocks, they return them."""

    renderer: Renderer
    window: Window
    #: The shape of one whole row of the renderer.
    row_shape: tuple[int, int]
    array: Array | None = None
    writer: Sink | None = None

    @property
    def cropped(self) -> bool:
        n_columns, n_outputs = self.row_shape
        return len(self.window.columns) < n_columns or self.window.bands != tuple(range(n_outputs))

    def buffer(self, span: range) -> Array:
        rows = self.window.rows
        if self.array is not None and not self.cropped and span.start in rows and span[-1] in rows:
            return self.array[span.start - rows.start : span.stop - rows.start]
        return np.empty((len(span), *self.row_shape), self.renderer.dtype)


def _render(task: _Task, job: Job) -> list[tuple[int, Array]]:
    window, left_over = task.window, []
    for span, block in task.renderer.render(job, window.rows, task.buffer):
        start, stop = max(span.start, window.rows.start), min(span.stop, window.rows.stop)
        if start >= stop or (task.array is not None and block.base is task.array):
            continue
        block, start = block[start - span.start : stop - span.start], start - window.rows.start
        if task.cropped:
            block = block[:, window.columns.start : window.columns.stop].take(window.bands, axis=2)
        if task.array is not None:
            task.array[start : start + len(block)] = block
        elif task.writer is not None:
            task.writer.write_rows(start, block)
        else:
            left_over.append((start, block))
    return left_over


def to_array(fitted: FittedDecoder, renderer: Renderer, window: Window, workers: Workers) -> Array:
    size = np.prod(window.shape, dtype=np.float64) * renderer.dtype.itemsize
    if size > _MAX_ARRAY_BYTES:
        raise InputError(
            f"The result would take {size / 2**30:.0f} GiB, and the limit in memory is "
            f"{_MAX_ARRAY_BYTES >> 30}; decode a window, or decode to a file."
        )
    array = np.empty(window.shape, renderer.dtype)
    place = {} if workers.remote else {"array": array}
    for start, block in _blocks(fitted, renderer, window, workers, place):
        array[start : start + len(block)] = block
    return array


def to_writer(
    fitted: FittedDecoder, renderer: Renderer, window: Window, workers: Workers, writer: Sink
) -> None:
    """The writer must have been created with the `row_chunk` of `write_height`."""
    source, height = fitted.source, write_height(fitted)
    starts = [max(0, span.start - window.rows.start) for span in source.spans]
    complete = sum(map(len, source.spans)) == source.layout.n_rows
    # Hosts that write parts of one file can undo each other's work.
    parallel = writer.remote_safe if workers.remote else writer.parallel
    parallel = parallel and complete and not any(start % height for start in starts)
    place = {"writer": writer} if parallel else {}
    for start, block in _blocks(fitted, renderer, window, workers, place):
        writer.write_rows(start, block)


def write_height(fitted: FittedDecoder) -> int:
    return len(fitted.source.spans[0])


def _blocks(
    fitted: FittedDecoder,
    renderer: Renderer,
    window: Window,
    workers: Workers,
    place: dict[str, Any],
) -> Iterator[tuple[int, Array]]:
    """Run the jobs; yield, in order, lost rows and whatever the workers could not put in place."""
    spans, rows = fitted.source.spans, window.rows
    task = _Task(renderer, window, (fitted.source.layout.n_columns, renderer.n_outputs), **place)
    covered: list[range] = []

    def jobs() -> Iterator[Job]:
        for job in fitted.jobs(rows, workers):
            covered.append(range(spans[job.strips[0]].start, spans[job.strips[-1]].stop))
            yield job

    def lost(start: int, stop: int) -> Iterator[tuple[int, Array]]:
        for first in range(start, stop, write_height(fitted)):
            shape = (min(write_height(fitted), stop - first), *window.shape[1:])
            yield first - rows.start, np.full(shape, renderer.nodata, renderer.dtype)

    reached = rows.start
    for number, left_over in enumerate(workers.spread(_render, task, jobs())):
        yield from lost(reached, covered[number].start)
        yield from left_over
        reached = min(covered[number].stop, rows.stop)
        workers.report("Decoding", reached - rows.start, len(rows))
    yield from lost(reached, rows.stop)
