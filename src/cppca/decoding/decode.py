"""Measurements or a stream to a cube: in memory, in a file, or lazily."""

import logging
from functools import partial
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.caching import Cache
from cppca.cube.cube import Cube
from cppca.decoding.delivery import Renderer, Sink, Window
from cppca.decoding.fitting import DecoderOptions, FittedDecoder
from cppca.decoding.models import ModelLike
from cppca.decoding.renderers import RefinedSpectra, Spectra
from cppca.decoding.rows import DirectRows
from cppca.decoding.sources import Decodable, float_type, metadata_of, open_source, strips_of
from cppca.errors import require
from cppca.parallel import Progress, Workers, single_threaded_blas, start_workers
from cppca.recovery.classic import Components
from cppca.stream.container.reader import StreamReader

# Limits on memory: the strips that are kept for small reads, and the size of a Dask chunk.
_KEPT_CHUNKS, _DASK_BYTES = 1, 1 << 27


class DecodedCube(Cube):
    """A stream, or measurements, as a lazy cube: only the rows that are read get decoded.

    Parameters
    ----------
    source, method, n_components, model, salvage, stream, device, jobs
        As for `decode`.
    verify
        Whether to visit every packet now, rather than trust the stream's index.
    floats
        Whether to give floats, unrounded, in place of the original's type.

    Attributes
    ----------
    lost_rows, lost_pixels, damage
        With `salvage`: the ranges of rows that are wholly lost; the number of lost pixels, in
        those rows and in others; and all the damage in words, or None. Lost pixels hold no-data.

    Examples
    --------
    >>> import cppca
    >>> cube = cppca.DecodedCube(cppca.encode(cppca.synthetic_scene(40, 30, 20)))
    >>> cube.shape, cube[10:12, :, 5].shape, cube.metadata.coding
    ((40, 30, 20), (2, 30), 'lossless')
    """

    def __init__(
        self,
        source: Decodable,
        *,
        method: str = "wiener",
        n_components: Components | None = None,
        model: ModelLike | None = None,
        salvage: bool = False,
        stream: int | None = None,
        device: str = "cpu",
        jobs: int | None = None,
        verify: bool = False,
        floats: bool = False,
    ) -> None:
        with single_threaded_blas():
            self.source = opened = open_source(
                source, salvage=salvage, verify=verify, stream=stream
            )
        layout, reader = opened.layout, opened if isinstance(opened, StreamReader) else None
        super().__init__(
            layout.shape,
            float_type(opened) if floats else layout.dtype,
            metadata_of(opened),
            flat=layout.flat,
            files=opened.files,
            row_chunk=len(opened.spans[0]),
            companions=reader.companions if reader else None,
        )
        options = DecoderOptions(method, n_components, model, device)
        self.options = options.checked_for(strips_of(opened).sensor)
        if reader and reader.mode.exact:  # No method may change samples that have a guarantee.
            self.options = DecoderOptions()
        with single_threaded_blas():
            self._renderer, self._jobs = self.renderer(), jobs
        self._chunks: Cache[Array] = Cache(_KEPT_CHUNKS)
        self.lost_rows: list[range] = reader.lost_rows if reader else []
        self.lost_pixels = reader.lost_pixels if reader else 0
        self.damage = reader.damage if reader else None

    def renderer(self, decoder: FittedDecoder | None = None) -> Renderer:
        """What makes the cube. If that takes a fit, it shares those of `decoder`."""
        source, options, nodata = self.source, self.options, self.metadata.nodata
        if isinstance(source, StreamReader) and source.setup.direct and options.method == "wiener":
            return DirectRows(source, self.dtype)
        decoder = decoder or FittedDecoder(source, options)
        if refiner := options.decoder.refiner:
            return RefinedSpectra(decoder, self.dtype, nodata, refiner)
        return Spectra(decoder, self.dtype, nodata)

    def read_rows(self, start: int, stop: int) -> Array:
        height = self.row_chunk
        if stop <= start:
            return np.empty((0, *self.shape[1:]), self.dtype)
        if stop - start >= height:
            return self.read_window(Window.of(self.shape, (start, stop)))
        # A strip is decoded whole, so it is kept for whoever reads it a row at a time.
        parts = []
        for top in range(start - start % height, min(stop, len(self)), height):
            window = Window.of(self.shape, (top, top + height))
            chunk = self._chunks.get(top, partial(self.read_window, window))
            parts.append(chunk[max(0, start - top) : stop - top])
        return np.concatenate(parts)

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
            return self._renderer.to_array(window, workers)

    def write_to(self, sink: Sink, workers: Workers) -> None:
        """Give every row to `sink`."""
        self._renderer.to_sink(Window.of(self.shape), workers, sink)

    def warn_of_damage(self) -> None:
        if self.damage:
            logging.getLogger("cppca").warning("The stream is damaged: %s.", self.damage)

    def to_dask(self) -> Any:
        """A Dask array whose chunks are runs of rows, each decoded where it is computed."""
        array = require("dask.array", extra="dask", purpose="A Dask array")
        height = self.whole_strips(self.rows_in(_DASK_BYTES))
        empty = np.empty((0, 0, 0), self.dtype)
        chunked = array.from_array(self, (height, -1, -1), name=False, meta=empty, fancy=False)
        return chunked[:, 0] if self.flat else chunked


def reconstruct(
    measurements: Decodable,
    *,
    method: str = "wiener",
    n_components: Components | None = None,
    model: ModelLike | None = None,
    device: str = "cpu",
    jobs: int | None = None,
) -> Array:
    """The cube that some measurements were taken of, as floats.

    Parameters
    ----------
    measurements
        `Measurements`, the path of a .npz of them, or a stream as bytes, a path or an open file.
    method
        "wiener"; "adaptive", which is slower and better; or "classic", the paper's.
    n_components
        For "classic", its L: "heuristic" (the default), "validate" or a number.
    model
        The result of `fit`, or its path, to use in place of a fit to these measurements.
    device
        For "adaptive": "cpu" or "cuda".
    jobs
        The number of threads, which never changes the result.

    Returns
    -------
    numpy.ndarray
        (rows, cols, bands), or (samples, bands) if the cube was.

    Examples
    --------
    >>> import cppca
    >>> cube = cppca.synthetic_scene(48, 48, 40)
    >>> recovered = cppca.reconstruct(cppca.project(cube, subrate=0.25))
    >>> recovered.shape, cppca.compare(cube, recovered).snr > 30
    ((48, 48, 40), True)
    """
    cube = DecodedCube(
        measurements,
        method=method,
        n_components=n_components,
        model=model,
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
    model: ModelLike | None = None,
    rows: Any = None,
    columns: Any = None,
    bands: Any = None,
    salvage: bool = False,
    stream: int | None = None,
    device: str = "cpu",
    jobs: int | None = None,
    scheduler: Any = None,
    progress: Progress | None = None,
) -> Array:
    """A stream as an array of the original's shape and type.

    Parameters
    ----------
    data
        A stream as bytes, a path or a seekable binary file; or measurements.
    method, n_components, model, device
        As for `reconstruct`. A lossless or bounded stream gives the same samples with any.
    rows, columns
        Only this window: slices or (start, stop) pairs, counting from 0.
    bands
        Only these bands: a slice or a list.
    salvage
        Whether a damaged stream gives what is intact. Lost pixels then hold no-data, and a logged
        warning names them.
    stream
        Which stream to take from a file that holds several, counting from 0.
    jobs, scheduler, progress
        As for `encode`.

    Returns
    -------
    numpy.ndarray
        (rows, cols, bands), or (samples, bands) if the original was.

    Examples
    --------
    >>> import cppca
    >>> data = cppca.encode(cppca.synthetic_scene(40, 30, 20), snr=35)
    >>> cppca.decode(data).shape, cppca.decode(data, rows=(8, 12), bands=[3, 7]).shape
    ((40, 30, 20), (4, 30, 2))
    """
    cube = DecodedCube(
        data,
        method=method,
        n_components=n_components,
        model=model,
        salvage=salvage,
        stream=stream,
        device=device,
        jobs=jobs,
        verify=rows is None,
    )
    values = cube.read_window(Window.of(cube.shape, rows, columns, bands), scheduler, progress)
    cube.warn_of_damage()
    return values[:, 0] if cube.flat else values
