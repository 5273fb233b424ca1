"""A stream to files, in constant memory: the cube or its components, and a map of the error."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cppca.checks import whole_number
from cppca.cube.companions import Companion, window_companions
from cppca.cube.metadata import Metadata
from cppca.decoding.analysis import SnrEstimate, SnrTotal, axes_of, measured_snr
from cppca.decoding.decode import DecodedCube
from cppca.decoding.delivery import Window, to_writer
from cppca.decoding.models import ModelLike
from cppca.decoding.renderers import Errors, Renderer, Scores
from cppca.decoding.sources import Decodable
from cppca.errors import InputError
from cppca.files import PathLike
from cppca.formats.registry import create
from cppca.formats.writer import Writer
from cppca.parallel import Progress, start_workers
from cppca.recovery.classic import Components


@dataclass(frozen=True)
class Decoded:
    """What `decode_file` wrote.

    Attributes
    ----------
    shape
        (rows, cols, bands).
    estimate, measured
        The SNR of the `wiener` decoder, and whether the encoder measured it over the whole cube.
        If not, it is estimated over the sections that were decoded. None for "classic".
    coding
        How the cube was coded, as the file's own metadata says.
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


class _Image(NamedTuple):
    window: Window
    dtype: np.dtype[Any]
    metadata: Metadata
    companions: dict[str, Companion]

    def derived(self, names: list[str]) -> "_Image":
        """Float bands with these names, at the same place on the map."""
        metadata = replace(self.metadata.spatial_only(), band_names=tuple(names), nodata=np.nan)
        window = replace(self.window, bands=tuple(range(len(names))))
        companions = {name: c for name, c in self.companions.items() if "bands" not in c.dims}
        return _Image(window, np.dtype(np.float32), metadata, companions)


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
    fitted, window = cube.decoder, Window.of(cube.shape, rows, columns, bands)
    down, across = (slice(span.start, span.stop) for span in (window.rows, window.columns))
    metadata = cube.metadata.window(down, across, window.bands, n_bands=cube.shape[2])
    companions = window_companions(cube.companions, window.rows, window.columns, window.bands)
    image = _Image(window, cube.dtype, metadata, companions)
    errors = image.derived(["Estimated RMSE"])
    if components is not None:
        count = whole_number("components", components, 1, cube.shape[2])
        image = image.derived([f"PC {number + 1}" for number in range(count)])
    if error_map is not None:
        _check_error_map(Path(error_map), Path(path), cube)
    measured = (
        None if fitted.method.single_model or model is not None else measured_snr(fitted.source)
    )
    # Estimating means fitting a model, which a stream with every band does not otherwise need.
    tally = SnrTotal(fitted) if error_map is not None or not measured else None

    with ExitStack() as outputs, start_workers(jobs, scheduler, progress) as workers:

        def begin(name: PathLike, image: _Image) -> Writer:
            output = create(
                name,
                shape=image.window.shape,
                dtype=image.dtype,
                metadata=image.metadata,
                companions=image.companions,
                flat=cube.flat,
                row_chunk=cube.row_chunk,
                overwrite=overwrite,
                protect=cube.files,
            )
            return outputs.enter_context(output)

        writer = begin(path, image)
        error_writer = None if error_map is None else begin(error_map, errors)
        renderer: Renderer = cube.spectra
        if components is not None:
            axes, _, mean = axes_of(fitted, components, workers)
            renderer = Scores(fitted.strips, axes, mean, image.dtype)
        to_writer(fitted, renderer, image.window, workers, writer)
        if error_writer:
            to_writer(fitted, Errors(fitted.strips), errors.window, workers, error_writer)
    return Decoded(
        image.window.shape,
        measured or (tally.estimate() if tally else None),
        measured is not None,
        cube.metadata.coding,
        cube.lost_rows,
        cube.lost_pixels,
        cube.damage,
        image.metadata.nodata,
        writer.left_out,
    )


def _check_error_map(error_map: Path, output: Path, cube: DecodedCube) -> None:
    if cube.decoder.method.single_model:
        raise InputError("This decoder has no error map; use the wiener method.")
    # Two ENVI files with one stem would share a header.
    if error_map.resolve().with_suffix("") == output.resolve().with_suffix(""):
        raise InputError(f"The error map is named like the output; try {output.stem}_errors.")
