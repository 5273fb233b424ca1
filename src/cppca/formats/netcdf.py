"""NetCDF: either kind is read, and NetCDF-4 is written through h5netcdf."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cppca.cube.labels import CONVENTIONS, label
from cppca.cube.lazy import Cube
from cppca.errors import require
from cppca.formats.raw import RawWriter
from cppca.formats.writer import Output, Writer

_require = partial(require, extra="hdf5", purpose="Writing NetCDF")


def read(
    path: Path, *, variable: str | None = None, axes: str | Sequence[str] | None = None
) -> Cube:
    with path.open("rb") as file:
        classic = file.read(3) == b"CDF"
    if classic:
        from cppca.formats.netcdf3 import read as read_file
    else:
        from cppca.formats.hdf5 import read as read_file
    return read_file(path, variable=variable, axes=axes)


@contextmanager
def create(output: Output) -> Iterator[Writer]:
    with output.staged() as (path,):
        with _DeferringFile(path, "w+") as file:
            _write_outline(file, output)
        if file.error:
            raise file.error
        with _require("h5py").File(path, "r") as outline:
            offset = outline["cube"].id.get_offset()
        # The cube is one contiguous run of bytes, so HDF5 is not needed to fill it.
        yield RawWriter(output, path, output.portable_dtype, "bsq", offset)


class _DeferringFile(io.FileIO):
    """Keeps a failure to write for later: HDF5 crashes the process if it meets a full disk."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        with self._deferred():
            while rest:
                rest = rest[super().write(rest) :]
        return size

    def truncate(self, size: int | None = None) -> int:
        with self._deferred():
            return super().truncate(size)
        return 0

    @contextmanager
    def _deferred(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = error


def _write_outline(target: io.FileIO, output: Output) -> None:
    """Write everything but the cube's values."""
    h5py, h5netcdf = _require("h5py"), _require("h5netcdf")
    dimensions, coordinates, attributes = label(output.shape, output.metadata)
    if "y" not in coordinates:
        # GDAL turns the image upside down unless y decreases.
        coordinates["y"] = ("y",), -0.5 - np.arange(output.shape[0]), {"axis": "Y"}
        coordinates["x"] = ("x",), 0.5 + np.arange(output.shape[1]), {"axis": "X"}
    if others := " ".join(name for name in coordinates if name not in dimensions):
        attributes["coordinates"] = others
    y, x, band = dimensions
    with h5netcdf.File(target, "w") as file:
        file.attrs.update(_chars(CONVENTIONS))
        file.dimensions = dict(zip(dimensions, output.shape, strict=True))
        for name, (axes, values, details) in coordinates.items():
            if values.dtype.kind == "U":
                values = values.astype(h5py.string_dtype())
            variable = file.create_variable(name, axes, values.dtype, values)
            variable.attrs.update(_chars(details))
        fill = attributes.pop("_FillValue", None)
        cube = file.create_variable(
            "cube", (band, y, x), output.portable_dtype, fillvalue=fill, fill_time="never"
        )
        cube.attrs.update(_chars(attributes))
        cube[0, 0, 0] = 0  # The first write gives the values their place in the file.


def _chars(attributes: Mapping[str, object]) -> dict[str, object]:
    """Text as NetCDF's classic character type, the one that every reader understands."""
    return {
        key: np.bytes_(value) if isinstance(value, str) and value.isascii() else value
        for key, value in attributes.items()
    }
