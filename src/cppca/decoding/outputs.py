"""A stream to files, in constant memory: the cube or its components, and a map of the error."""

from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cppca.checks import whole_number
from cppca.cube.companions import window_companions
from cppca.decoding.analysis import principal_axes
from cppca.decoding.decode import DecodedCube
from cppca.decoding.delivery import Window
from cppca.decoding.fitting import FittedDecoder
from cppca.decoding.models import ModelLike
from cppca.decoding.renderers import Errors, Scores
from cppca.decoding.snr import SnrEstimate, recorded_snr
from cppca.decoding.sources import Decodable, strips_of
from cppca.errors import InputError
from cppca.files import PathLike
from cppca.formats.registry import create
from cppca.formats.writer import Writer
from cppca.parallel import Progress, start_workers
from cppca.recovery.classic import Components
from cppca.stream.container.reader import StreamReader


@dataclass(frozen=True)
class Decoded:
    """What `decode_file` wrote.

    Attributes
    ----------
    shape
        (rows, cols, bands).
    estimate, measured
        The SNR of the `wiener` decoder, and whether the encoder recorded it over the whole cube.
        If not, it is estimated over the sections that were decoded. None for "classic".
    coding, lossless
        How the cube was coded, as the file's metadata says; and whether this stream lost nothing.
    lost_rows, lost_pixels, damage, nodata
        With `salvage`, as on `DecodedCube`; and the value that lost pixels hold.
    left_out
        What the stream holds that the file's format cannot.

    Examples
    --------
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

    Parameters
    ----------
    data, method, n_components, model, rows, columns, bands, salvage, stream, device
        As for `decode`.
    path
        Its name chooses the format: .hdr (ENVI), .tif, .nc, .zarr or .npy.
    components
        Write this many principal-component images in place of the cube.
    error_map
        A second file to write, of each pixel's root-mean-square error.
    overwrite
        Whether files of those names may be replaced. An input never is.
    jobs, scheduler, progress
        As for `encode`.

    Returns
    -------
    Decoded

    Examples
    --------
    >>> import cppca
    >>> data = cppca.encode(cppca.synthetic_scene(40, 30, 20), snr=35)
    >>> cppca.decode_file(data, "components.npy", components=3).shape
    (40, 30, 3)
    """
    if components is not None and bands is not None:
        raise InputError("components and bands were given together; choose one of them.")
    if components is not None and n_components is None and method == "classic":
        n_components = components
    cube = DecodedCube(
        data,
        method=method,
        n_components=n_components,
        model=model,
        salvage=salvage,
        stream=stream,
        device=device,
        verify=rows is None,
    )
    source, window = cube.source, Window.of(cube.shape, rows, columns, bands)
    names = None
    if components is not None:
        count = whole_number("components", components, 1, cube.shape[2])
        names = [f"PC {number + 1}" for number in range(count)]
    if error_map is not None:
        _check_error_map(Path(error_map), Path(path), cube)
    as_recorded = model is None and not cube.options.decoder.single_model
    recorded = recorded_snr(source) if as_recorded else None
    estimates = error_map is not None or not recorded

    with ExitStack() as outputs, start_workers(jobs, scheduler, progress) as workers:
        decoder = FittedDecoder(strips_of(source), cube.options, estimate=estimates)
        writer = outputs.enter_context(_create(path, cube, window, names, overwrite))
        if error_map is not None:
            errors = _create(error_map, cube, window, ["Estimated RMSE"], overwrite)
            error_writer = outputs.enter_context(errors)
        renderer = cube.renderer(decoder)
        if names:
            axes, _, mean = principal_axes(decoder, len(names), workers)
            renderer = Scores(decoder, axes, mean, np.float32)
        renderer.to_sink(Window.of(renderer.shape, rows, columns, bands), workers, writer)
        if error_map is not None:
            Errors(decoder).to_sink(replace(window, bands=(0,)), workers, error_writer)
        estimate = recorded or decoder.estimated_snr(window.rows, workers)
    return Decoded(
        (*window.shape[:2], len(names or window.bands)),
        estimate,
        recorded is not None,
        cube.metadata.coding,
        cube.lost_rows,
        cube.lost_pixels,
        cube.damage,
        renderer.nodata,
        writer.left_out,
        isinstance(source, StreamReader) and source.coding.lossless,
    )


def _create(
    path: PathLike, cube: DecodedCube, window: Window, names: list[str] | None, overwrite: bool
) -> AbstractContextManager[Writer]:
    """A file for a window of the cube, or for float bands with these `names` at the same place."""
    down, across = (slice(span.start, span.stop) for span in (window.rows, window.columns))
    metadata = cube.metadata.window(down, across, window.bands, n_bands=cube.shape[2])
    companions = window_companions(cube.companions, window.rows, window.columns, window.bands)
    if names:
        metadata = replace(metadata.spatial_only(), band_names=tuple(names), nodata=np.nan)
        companions = {name: c for name, c in companions.items() if "bands" not in c.dims}
    return create(
        path,
        shape=(*window.shape[:2], len(names or window.bands)),
        dtype=np.float32 if names else cube.dtype,
        metadata=metadata,
        companions=companions,
        flat=cube.flat,
        row_chunk=cube.row_chunk,
        overwrite=overwrite,
        protect=cube.files,
    )


def _check_error_map(error_map: Path, output: Path, cube: DecodedCube) -> None:
    if cube.options.decoder.single_model:
        raise InputError("This decoder has no error map; use the wiener method.")
    # Two ENVI files with one stem would share a header.
    if error_map.resolve().with_suffix("") == output.resolve().with_suffix(""):
        raise InputError(f"The error map is named like the output; try {output.stem}_errors.")
