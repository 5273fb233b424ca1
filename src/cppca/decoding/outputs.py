"""A stream to files, in constant memory: the cube or its components, and a map of the error."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cppca.cube.metadata import Metadata
from cppca.decoding.analysis import SnrEstimate, Tally, axes_of
from cppca.decoding.cubes import DecodedCube, open_cube
from cppca.decoding.delivery import Window, to_writer
from cppca.decoding.inputs import Decodable
from cppca.decoding.renderers import Errors, Renderer, Scores
from cppca.errors import InputError
from cppca.files import PathLike
from cppca.formats.registry import create
from cppca.formats.writer import Writer
from cppca.options import whole_number
from cppca.parallel import Progress, start_workers
from cppca.recovery.classic import Components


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
    fitted, window = cube.fitted, Window.of(cube.shape, rows, columns, bands)
    down, across = (slice(span.start, span.stop) for span in (window.rows, window.columns))
    metadata = cube.metadata.window(down, across, window.bands, n_bands=cube.shape[2])
    image = _Image(window, cube.dtype, metadata)
    errors = image.derived(["Estimated RMSE"])
    if components is not None:
        count = whole_number("components", components, 1, cube.shape[2])
        image = image.derived([f"PC {number + 1}" for number in range(count)])
    if error_map is not None:
        _check_error_map(Path(error_map), Path(path), cube)
    tally = Tally(fitted)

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
        renderer: Renderer = cube.spectra
        if components is not None:
            axes, _, mean = axes_of(fitted, components, workers)
            renderer = Scores(fitted.strips, axes, mean, image.dtype)
        to_writer(fitted, renderer, image.window, workers, writer)
        if error_writer:
            to_writer(fitted, Errors(fitted.strips), errors.window, workers, error_writer)
    nodata = image.metadata.nodata
    return Decoded(image.window.shape, tally.estimate(), cube.lost_rows, cube.damage, nodata)


def _check_error_map(error_map: Path, output: Path, cube: DecodedCube) -> None:
    if cube.fitted.decoder.single_model:
        raise InputError("This decoder has no error map; use the wiener method.")
    # Two ENVI files with one stem would share a header.
    if error_map.resolve().with_suffix("") == output.resolve().with_suffix(""):
        raise InputError(f"The error map is named like the output; try {output.stem}_errors.")


def write(
    path: PathLike, source: Any, *, metadata: Metadata | None = None, overwrite: bool = False
) -> None:
    """Write a cube or an array in the format that the name chooses.

    `metadata` takes the place of the source's own.
    """
    cube = open_cube(source)
    height = min(cube.read_height, len(cube))
    with create(
        path,
        shape=cube.shape,
        dtype=cube.dtype,
        metadata=metadata or cube.metadata,
        flat=cube.flat,
        row_chunk=height,
        overwrite=overwrite,
        protect=cube.files,
    ) as writer:
        for start in range(0, len(cube), height):
            writer.write_rows(start, cube.read_rows(start, min(start + height, len(cube))))
