"""The one place where a user's input is opened."""

import io
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy.typing as npt

from cppca.addresses import Address, locate_stream
from cppca.arrays import spans
from cppca.cube.cube import Cube, presented
from cppca.cube.metadata import Metadata
from cppca.decoding.camera_files import holds_measurements
from cppca.decoding.decode import DecodedCube, create_output
from cppca.decoding.sources import Source, open_source, strips_of
from cppca.errors import InputError
from cppca.files import PathLike, locate, reading
from cppca.formats import registry
from cppca.formats.arrays import as_cube
from cppca.formats.bands import BandChoice
from cppca.sensing.measurements import Measurements
from cppca.stream.container.packets import MAGIC, PRIOR
from cppca.stream.container.reader import StreamReader


@dataclass(frozen=True)
class Input:
    """An opened input, as what it is, and as what each task wants."""

    content: Cube | Measurements | StreamReader

    def as_cube(self) -> Cube:
        """A stream or measurements are decoded as they are read."""
        return self.content if isinstance(self.content, Cube) else DecodedCube(self.content)

    def as_uncoded(self) -> Cube | Measurements:
        """What an encoder takes: measurements stay as they are."""
        return self.content if isinstance(self.content, Measurements) else self.as_cube()

    def as_strips(self) -> Source:
        """Strips of measurements, to fit a model to. A stream is not decoded to a cube first."""
        content = self.content
        return strips_of(content.source if isinstance(content, DecodedCube) else content)


def open_input(source: Any, *, verify: bool = False, **options: Any) -> Input:
    """Open any input. `options` are a stream's `salvage` and `stream`, and those of `read`."""
    how = {name: options.pop(name) for name in ("salvage", "stream") if name in options}
    if isinstance(source, Input):
        return source
    if isinstance(source, str | os.PathLike):
        path = locate_stream(source)
        if kind_of(path) == "cube" and not holds_measurements(locate(path)):
            return Input(registry.read(source, **options))
        source = path
    if given := [name for name, value in options.items() if value is not None]:
        raise InputError(f"The option {given[0]} applies only to a cube's file; leave it out.")
    decodable = Measurements | StreamReader | Path | Address | bytes | bytearray | memoryview
    if isinstance(source, decodable) or hasattr(source, "read"):
        return Input(open_source(source, verify, **how))
    return Input(as_cube(source))


def kind_of(path: Path | Address) -> Literal["stream", "prior", "cube"]:
    """Going by its name, or else by its first bytes. Whatever cppca did not write may be a cube."""
    if (suffix := path.suffix.lower()) in (".cppca", ".prior"):
        return "prior" if suffix == ".prior" else "stream"
    if isinstance(path, Address):
        return "cube" if suffix in registry.READERS else "stream"
    with reading(path), path.open("rb") if path.is_file() else io.BytesIO() as file:
        start = file.read(len(MAGIC) + 2)
    return "cube" if not start.startswith(MAGIC) else "prior" if start[-1:] == PRIOR else "stream"


def read(
    path: PathLike,
    *,
    variable: str | None = None,
    axes: str | None = None,
    shape: tuple[int, ...] | None = None,
    dtype: npt.DTypeLike | None = None,
    interleave: str | None = None,
    nodata: float | None = None,
    bad_bands: BandChoice | None = None,
) -> Cube:
    """Open a file as a lazy (rows, cols, bands) cube; `np.asarray` gives its stored values.

    Args:
        path: A file or a folder in any format that cppca reads. A stream opens as a `DecodedCube`.
        variable: Which array to take from a file that holds several.
        axes: The order of its axes, such as "bands,rows,cols", where the file does not say.
        shape, dtype, interleave: For raw samples with no header: (rows, cols, bands), their type,
            and "bsq", "bil" or "bip".
        nodata: The no-data value, in place of any that the file declares.
        bad_bands: Bands to flag as bad, besides any that the file flags: numbers from 0, and (low,
            high) ranges of wavelength in nm.

    Examples:
        >>> import cppca
        >>> cppca.write("scene.hdr", cppca.synthetic_scene(8, 6, 20))
        >>> cube = cppca.read("scene.hdr")
        >>> cube.shape, cube.metadata.wavelengths[0]
        ((8, 6, 20), 400.0)
    """
    layout: dict[str, Any] = {"shape": shape, "dtype": dtype, "interleave": interleave}
    layout |= {"variable": variable, "axes": axes, "nodata": nodata, "bad_bands": bad_bands}
    return presented(open_input(path, **layout).as_cube())


def write(
    path: PathLike, source: Any, *, metadata: Metadata | None = None, overwrite: bool = False
) -> None:
    """Write a cube in the format that the name chooses. What that cannot hold is logged.

    Args:
        path: Ends in .hdr (ENVI), .tif, .nc, .zarr or .npy.
        source: A (rows, cols, bands) or (samples, bands) array, a `Cube`, a path or a stream.
        metadata: Takes the place of the source's own.
        overwrite: Whether a file of that name may be replaced. An input never is.

    Examples:
        >>> import cppca, numpy as np
        >>> cppca.write("x.hdr", np.ones((4, 3, 2)), metadata=cppca.Metadata(nodata=-1))
        >>> cppca.read("x.hdr").metadata.nodata == -1
        True
    """
    cube = open_input(source).as_cube()
    height = min(cube.read_height, len(cube))
    changes = {"metadata": metadata or cube.metadata, "row_chunk": height}
    with create_output(path, cube, overwrite, (), **changes) as writer:
        for rows in spans(len(cube), height):
            writer.write_rows(rows.start, cube.read_rows(rows.start, rows.stop))
    if left_out := (*cube.left_out, *writer.left_out):
        logging.getLogger("cppca").warning("%s leaves out: %s.", path, "; ".join(left_out))
