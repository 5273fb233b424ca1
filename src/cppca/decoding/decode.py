"""Measurements or a stream to a cube: in memory, in a file, or lazily."""

import logging
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.caching import Cache
from cppca.checks import whole_number
from cppca.cube.cube import Cube, window_companions
from cppca.cube.picture import draw
from cppca.decoding import sources
from cppca.decoding.analysis import SnrEstimate, estimated_snr, principal_axes, recorded_snr
from cppca.decoding.delivery import DirectRows, Renderer, Window
from cppca.decoding.fitting import DecoderOptions, FittedDecoder
from cppca.decoding.models import ModelLike
from cppca.decoding.renderers import Errors, RefinedSpectra, Scores, Spectra
from cppca.decoding.sources import Decodable, earlier_loss, metadata_of, open_source, strips_of
from cppca.errors import InputError, require
from cppca.files import PathLike, locate
from cppca.formats.output import Writer
from cppca.formats.registry import create
from cppca.parallel import Progress, Workers, single_threaded_blas, start_workers
from cppca.recovery.classic import Components
from cppca.stream.container.reader import StreamReader

# Limits on memory: the strips that are kept for small reads, and the size of a Dask chunk.
_KEPT_CHUNKS, _DASK_BYTES = 2, 1 << 27


class DecodedCube(Cube):
    """A stream, or measurements, as a lazy cube: only the rows that are read get decoded.

    Args:
        source, method, n_components, model, salvage, stream, device, jobs: As for `decode`.
        verify: Whether to visit every packet now, rather than trust the stream's index.
        floats: Whether to give floats, unrounded, in place of the original's type.

    Attributes:
        lost_rows, lost_pixels, damage: With `salvage`: the ranges of rows that are wholly lost; the
            number of lost pixels, in those rows and in others; and all the damage in words, or
            None. Lost pixels hold `metadata.nodata`. Where the stream declares none, that is NaN,
            or an end of the type's range that no intact sample takes; if both ends are taken, the
            type is twice as wide.

    Examples:
        >>> import cppca
        >>> cube = cppca.DecodedCube(cppca.encode(cppca.synthetic_scene(40, 30, 20)))
        >>> cube.shape, cube[10:12, :, 5].shape, cube.metadata.coding
        ((40, 30, 20), (2, 30), 'lossless')
    """

    @single_threaded_blas()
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
        opened = open_source(source, salvage=salvage, verify=verify, stream=stream, jobs=jobs)
        layout, reader = opened.layout, opened if isinstance(opened, StreamReader) else None
        options = DecoderOptions(method, n_components, model, device)
        options = options.checked_for(strips_of(opened).sensor)
        # No method may change samples that have a guarantee, and a stream of every band needs none.
        if reader and (reader.mode.exact or (reader.setup.direct and method == "wiener")):
            options, method, model = DecoderOptions(), "wiener", None
        self.source, self.options = opened, options
        #: The decoder in words, unless it is the one whose error an encoder measures.
        self.other_decoder = None if method == "wiener" else method
        if model is not None:
            self.other_decoder = f"{method} with a given model"
        dtype = sources.float_type(opened) if floats else layout.dtype
        metadata = metadata_of(opened, self.other_decoder)
        super().__init__(layout.shape, dtype, metadata, flat=layout.flat, files=opened.files)
        self.row_chunk = len(opened.spans[0])
        self.companions = dict(reader.companions) if reader else {}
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

    def write_to(self, sink: Any, workers: Workers) -> None:
        """Give every row to `sink`, which takes them as a file's `Writer` does."""
        self._renderer.to_sink(Window.of(self.shape), workers, sink)

    def picture(self) -> Array:
        stored = self.source.overview() if isinstance(self.source, StreamReader) else None
        return draw(self) if stored is None else stored

    def warn_of_damage(self) -> None:
        if self.damage:
            mark = f" Lost pixels hold {self.metadata.nodata}." if self.lost_pixels else ""
            logging.getLogger("cppca").warning("The stream is damaged: %s.%s", self.damage, mark)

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
    """The cube that some measurements were taken of, as floats in its own shape.

    Args:
        measurements: `Measurements`, the path of a .npz of them, or a stream as for `decode`.
        method: "wiener"; "adaptive", which is slower and better; or "classic", the paper's.
        n_components: For "classic", its L: "heuristic" (the default), "validate" or a number.
        model: The result of `fit`, or its path, to use in place of a fit to these measurements.
        device: For "adaptive": "cpu" or "cuda".
        jobs: The number of threads, which never changes the result.

    Examples:
        >>> import cppca
        >>> cube = cppca.synthetic_scene(48, 48, 40)
        >>> recovered = cppca.reconstruct(cppca.project(cube, subrate=0.25))
        >>> recovered.shape, cppca.compare(cube, recovered).snr > 30
        ((48, 48, 40), True)
    """
    decoder: dict[str, Any] = {"method": method, "n_components": n_components, "model": model}
    return np.asarray(DecodedCube(measurements, **decoder, device=device, jobs=jobs, floats=True))


def decode(
    data: Decodable,
    *,
    method: str = "wiener",
    n_components: Components | None = None,
    model: ModelLike | None = None,
    rows: Any = None,
    columns: Any = None,
    bands: Any = None,
    bbox: Any = None,
    wavelengths: Any = None,
    salvage: bool = False,
    stream: int | None = None,
    device: str = "cpu",
    jobs: int | None = None,
    scheduler: Any = None,
    progress: Progress | None = None,
) -> Array:
    """A stream as an array of the original's shape and type.

    Args:
        data: Measurements, or a stream as bytes, a path, an fsspec address or a seekable file.
        method, n_components, model, device: As for `reconstruct`. A lossless or bounded stream
            gives the same samples with any.
        rows, columns: Only this window: slices or (start, stop) pairs, counting from 0.
        bands: Only these bands: a slice, or a list of numbers and slices.
        bbox: In place of rows and columns: (west, south, east, north), in the cube's coordinate
            system or else in degrees. The window holds every pixel that the box touches.
        wavelengths: In place of bands: (low, high) in nm, or a list of such ranges. Bands keep
            their order.
        salvage: Whether a damaged stream gives what is intact. Lost pixels then hold a no-data
            value, as `DecodedCube` describes, and a logged warning names them and it.
        stream: Which stream to take from a file that holds several, counting from 0.
        jobs, scheduler, progress: As for `encode`.

    Examples:
        >>> import cppca
        >>> data = cppca.encode(cppca.synthetic_scene(40, 30, 20), snr=35)
        >>> cppca.decode(data).shape, cppca.decode(data, rows=(8, 12), bands=[3, 7]).shape
        ((40, 30, 20), (4, 30, 2))
    """
    how: Any = {"method": method, "n_components": n_components, "model": model, "device": device}
    whole = rows is None and bbox is None
    cube = DecodedCube(data, **how, salvage=salvage, stream=stream, jobs=jobs, verify=whole)
    window = Window.chosen(cube, rows, columns, bands, bbox, wavelengths)
    values = cube.read_window(window, scheduler, progress)
    cube.warn_of_damage()
    return values[:, 0] if cube.flat else values


@dataclass(frozen=True)
class Decoded:
    """What `decode_file` wrote.

    Attributes:
        shape: (rows, cols, bands).
        estimate, measured: The SNR, and whether the encoder measured it. None for a decoder other
            than "wiener", for components, and for a lossless copy of a cube that had lost
            something.
        caveat: How that SNR's subject differs from this file against the original, if it does.
        coding, lossless: How the cube was coded, as the file's metadata says; and whether this
            stream lost nothing.
        lost_rows, lost_pixels, damage, nodata: With `salvage`, as on `DecodedCube`; and the value
            that lost pixels hold.
        left_out: What the stream holds that the file's format cannot.

    Examples:
        >>> import cppca
        >>> data = cppca.encode(cppca.synthetic_scene(24, 24, 20), max_error=4)
        >>> result = cppca.decode_file(data, "out.hdr")
        >>> result.coding, result.measured
        ('every sample within 4', True)
    """

    shape: tuple[int, int, int]
    estimate: SnrEstimate | None
    measured: bool
    coding: str | None
    lost_rows: list[range]
    lost_pixels: int
    damage: str | None
    nodata: float | None
    left_out: tuple[str, ...]
    lossless: bool = False
    caveat: str | None = None


def decode_file(
    data: Decodable,
    path: PathLike,
    *,
    method: str = "wiener",
    n_components: Components | None = None,
    model: ModelLike | None = None,
    rows: Any = None,
    columns: Any = None,
    bands: Any = None,
    bbox: Any = None,
    wavelengths: Any = None,
    components: int | None = None,
    error_map: PathLike | None = None,
    salvage: bool = False,
    stream: int | None = None,
    overwrite: bool = False,
    device: str = "cpu",
    jobs: int | None = None,
    scheduler: Any = None,
    progress: Progress | None = None,
) -> Decoded:
    """Like `decode`, but to a file and in constant memory.

    Args:
        data, method, n_components, model, rows, columns, bands, bbox, wavelengths, salvage, stream:
            As for `decode`.
        path: Its name chooses the format: .hdr (ENVI), .tif, .nc, .zarr or .npy.
        components: Write this many principal-component images in place of the cube.
        error_map: A second file to write, of each pixel's root-mean-square error.
        overwrite: Whether files of those names may be replaced. An input never is.
        device, jobs, scheduler, progress: As for `decode`.

    Examples:
        >>> import cppca
        >>> data = cppca.encode(cppca.synthetic_scene(40, 30, 20), snr=35)
        >>> cppca.decode_file(data, "components.npy", components=3).shape
        (40, 30, 3)
    """
    if components is not None and (bands is not None or wavelengths is not None):
        raise InputError("components and bands were given together; choose one of them.")
    if n_components is None and method == "classic":
        n_components = components
    how: Any = {"method": method, "n_components": n_components, "model": model, "device": device}
    whole = rows is None and bbox is None
    cube = DecodedCube(data, **how, salvage=salvage, stream=stream, jobs=jobs, verify=whole)
    window = Window.chosen(cube, rows, columns, bands, bbox, wavelengths)
    source, names = cube.source, []
    if components is not None:
        count = whole_number("components", components, 1, cube.shape[2])
        names = [f"PC {number + 1}" for number in range(count)]
    if error_map is not None:
        if cube.options.decoder.single_model:
            raise InputError("This decoder has no error map; use the wiener method.")
        # Two ENVI files with one stem would share a header.
        if Path(error_map).resolve().with_suffix("") == Path(path).resolve().with_suffix(""):
            better = f"{Path(path).stem}_errors"
            raise InputError(f"The error map is named like the output; try {better}.")
    lossless = isinstance(source, StreamReader) and source.coding.lossless
    lossless &= not cube.other_decoder
    has_snr = cube.options.method == "wiener" and not (names or (lossless and earlier_loss(source)))
    recorded = recorded_snr(source) if has_snr and not cube.other_decoder else None
    estimates = error_map is not None or (has_snr and not recorded)

    down, across = (slice(span.start, span.stop) for span in (window.rows, window.columns))
    metadata = cube.metadata.window(down, across, window.bands, n_bands=cube.shape[2])
    if (partial_output := window.shape != cube.shape) or names:  # An SNR is of the whole cube.
        metadata = replace(metadata, coding=re.sub(r", SNR \S+ dB", "", metadata.coding or ""))
    companions = window_companions(cube.companions, window.rows, window.columns, window.bands)
    cropped = {"shape": window.shape, "metadata": metadata, "companions": companions}
    with ExitStack() as outputs, start_workers(jobs, scheduler, progress) as workers:
        decoder = FittedDecoder(strips_of(source), cube.options, estimate=estimates)
        writer = outputs.enter_context(create_output(path, cube, overwrite, names, **cropped))
        if error_map is not None:
            title = "Estimated RMSE" + " of wiener" * (cube.options.method != "wiener")
            title += " beyond an earlier loss" if earlier_loss(source) else ""
            errors = create_output(error_map, cube, overwrite, [title], **cropped)
            error_writer = outputs.enter_context(errors)
        renderer = cube.renderer(decoder)
        if names:
            axes, _, mean = principal_axes(decoder, len(names), workers)
            renderer = Scores(decoder, axes, mean, np.float32)
        shown = replace(window, bands=tuple(range(len(names)))) if names else window
        renderer.to_sink(shown, workers, writer)
        if error_map is not None:
            Errors(decoder).to_sink(replace(window, bands=(0,)), workers, error_writer)
        estimate = recorded or (estimated_snr(decoder, window.rows, workers) if has_snr else None)
    caveats = {
        "of the whole cube, not of this part": partial_output and recorded,
        "of the whole rows around this part": partial_output and not recorded,
        "of the pixels that are not lost": cube.lost_pixels,
        "against an input that had already lost something": earlier_loss(source),
    }
    caveat = ", and ".join(text for text, holds in caveats.items() if holds and estimate) or None
    losses = cube.lost_rows, cube.lost_pixels, cube.damage, renderer.nodata, writer.left_out
    measured = recorded is not None
    return Decoded(shown.shape, estimate, measured, metadata.coding, *losses, lossless, caveat)


def create_output(
    path: PathLike, cube: Cube, overwrite: bool, names: Sequence[str] = (), **changes: Any
) -> AbstractContextManager[Writer]:
    """A file like `cube`, but for `changes` to the arguments of `create`.

    Given `names`, it holds float bands of those names, at the same place on the map.
    """
    kept = ("shape", "dtype", "metadata", "companions", "flat", "row_chunk")
    output = {name: getattr(cube, name) for name in kept} | changes
    if names:
        metadata, companions = output["metadata"].spatial_only(), output["companions"].items()
        output["shape"], output["dtype"] = (*output["shape"][:2], len(names)), np.float32
        output["metadata"] = replace(metadata, band_names=tuple(names), nodata=np.nan)
        output["companions"] = {name: c for name, c in companions if "bands" not in c.dims}
    return create(locate(path), overwrite=overwrite, protect=cube.files, **output)
