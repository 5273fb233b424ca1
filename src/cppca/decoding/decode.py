"""Measurements or a stream to a cube: in memory, in a file, or lazily."""

import logging
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.cube import Cube
from cppca.decoding.delivery import Sink, Window, to_array, to_writer, write_height
from cppca.decoding.fitting import FittedDecoder
from cppca.decoding.models import ModelLike
from cppca.decoding.refining import RefinedSpectra
from cppca.decoding.renderers import Spectra
from cppca.decoding.samples import Samples, Transformed
from cppca.decoding.sources import Decodable, float_type, metadata_of, open_source
from cppca.errors import InputError, require
from cppca.parallel import Progress, Workers, single_threaded_blas, start_workers
from cppca.recovery.classic import Components
from cppca.stream.container.reader import StreamReader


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
            opened = open_source(source, salvage=salvage, verify=verify, stream=stream)
            self.decoder = FittedDecoder(opened, method, n_components, model)
        layout, metadata = opened.layout, metadata_of(opened)
        reader = opened if isinstance(opened, StreamReader) else None
        dtype = float_type(opened) if floats else layout.dtype
        strips, refiner = self.decoder.strips, self.decoder.method.refiner
        if device != "cpu" and not refiner:
            raise InputError(f"The {method} decoder runs on the CPU only; leave out the device.")
        if reader and reader.bounds is not None:
            self.decoder = FittedDecoder(opened)  # Every method keeps the stream's guarantee.
            self.spectra: Spectra = Samples(self.decoder.strips, reader, dtype)
        elif refiner:
            self.spectra = RefinedSpectra(strips, dtype, metadata.nodata, refiner, device)
        elif reader and reader.version > 1 and opened.sensor.invertible and method == "wiener":
            self.spectra = Transformed(strips, dtype, metadata.nodata)
        else:
            self.spectra = Spectra(strips, dtype, metadata.nodata)
        self._jobs = jobs
        self._recent: tuple[range, Array] = range(0), np.empty(0)
        self.lost_rows: list[range] = reader.lost_rows if reader else []
        self.lost_pixels = reader.lost_pixels if reader else 0
        self.damage = reader.describe_damage() if reader and reader.damaged else None
        super().__init__(
            layout.shape,
            dtype,
            metadata,
            flat=layout.flat,
            files=opened.files,
            row_chunk=write_height(self.decoder),
            companions=reader.companions if reader else None,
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
            return to_array(self.decoder, self.spectra, window, workers)

    def write_to(self, sink: Sink, workers: Workers) -> None:
        """Give every row to `sink`."""
        to_writer(self.decoder, self.spectra, Window.of(self.shape), workers, sink)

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
    if cube.damage:
        logging.getLogger("cppca").warning("The stream is damaged: %s.", cube.damage)
    return values[:, 0] if cube.flat else values
