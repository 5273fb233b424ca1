"""A stream to files, in constant memory: the cube or its components, and a map of the error."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cppca.decoders.classic import Components
from cppca.errors import InputError
from cppca.files import PathLike
from cppca.formats import Metadata, Writer, create
from cppca.options import whole_number
from cppca.pipeline.analysis import SnrEstimate, Tally, axes_of
from cppca.pipeline.decoding import DecodedCube
from cppca.pipeline.delivery import Window, to_writer
from cppca.pipeline.products import Errors, Product, Scores
from cppca.pipeline.sources import Decodable
from cppca.pipeline.workers import Progress, start_workers


@dataclass(frozen=True)
class Decoded:
    """What `decode_file` wrote."""

    shape: tuple[int, int, int]
    #: Of the `wiener` decoder, over the sections that were decoded. None for "classic".
    estimate: SnrEstimate | None
    #: With `salvage`: the rows that hold `nodata`, and all the damage in words.
    lost_rows: list[range]
    damage: str | None
    nodata: float | None


class _Image(NamedTuple):
    window: Window
    dtype: np.dtype[Any]
    metadata: Metadata

    def derived(self, names: list[str]) -> "_Image":
        """Float bands with these names, at the same place on the map."""
        metadata = replace(self.metadata.spatial_only(), band_names=tuple(names), nodata=np.nan)
        window = replace(self.window, bands=tuple(range(len(names))))
        return _Image(window, np.dtype(np.float32), metadata)


def decode_file(
    data: Decodable,
    path: PathLike,
    *,
    method: str = "wiener",
    n_components: Components | None = None,
    rows: Any = None,
    columns: Any = None,
    bands: Any = None,
    components: int | None = None,
    error_map: PathLike | None = None,
    salvage: bool = False,
    overwrite: bool = False,
    device: str = "cpu",
    jobs: int | None = None,
    scheduler: Any = None,
    progress: Progress | None = None,
) -> Decoded:
    """Like `decode`, but to a file whose name chooses the format.

    `components` writes that many principal-component images in place of the cube. `error_map`
    names a second file, for each pixel's estimated root-mean-square error.
    """
    if components is not None and bands is not None:
        raise InputError("components and bands were given together; choose one of them.")
    if components is not None and n_components is None and method == "classic":
        n_components = components
    cube = DecodedCube(
        data,
        method=method,
        n_components=n_components,
        salvage=salvage,
        device=device,
        verify=rows is None,
    )
    recovery, window = cube.recovery, Window.of(cube.shape, rows, columns, bands)
    down, across = (slice(span.start, span.stop) for span in (window.rows, window.columns))
    metadata = cube.metadata.window(down, across, window.bands, n_bands=cube.shape[2])
    image = _Image(window, cube.dtype, metadata)
    errors = image.derived(["Estimated RMSE"])
    if components is not None:
        count = whole_number("components", components, 1, cube.shape[2])
        image = image.derived([f"PC {number + 1}" for number in range(count)])
    if error_map is not None:
        _check_error_map(Path(error_map), Path(path), cube)
    tally = Tally(recovery)

    with ExitStack() as outputs, start_workers(jobs, scheduler, progress) as workers:

        def begin(name: PathLike, image: _Image) -> Writer:
            output = create(
                name,
                shape=image.window.shape,
                dtype=image.dtype,
                metadata=image.metadata,
                flat=cube.flat,
                row_chunk=cube.row_chunk,
                overwrite=overwrite,
                protect=cube.files,
            )
            return outputs.enter_context(output)

        writer = begin(path, image)
        error_writer = None if error_map is None else begin(error_map, errors)
        product: Product = cube.spectra
        if components is not None:
            axes, _, mean = axes_of(recovery, components, workers)
            product = Scores(recovery.strips, axes, mean, image.dtype)
        to_writer(recovery, product, image.window, workers, writer)
        if error_writer:
            to_writer(recovery, Errors(recovery.strips), errors.window, workers, error_writer)
    nodata = image.metadata.nodata
    return Decoded(image.window.shape, tally.estimate(), cube.lost_rows, cube.damage, nodata)


def _check_error_map(error_map: Path, output: Path, cube: DecodedCube) -> None:
    if cube.recovery.decoder.single_model:
        raise InputError("This decoder has no error map; use the wiener method.")
    # Two ENVI files with one stem would share a header.
    if error_map.resolve().with_suffix("") == output.resolve().with_suffix(""):
        raise InputError(f"The error map is named like the output; try {output.stem}_errors.")
