"""Any file or array, a stream included, as a lazy cube."""

from typing import Any

import numpy.typing as npt

from cppca import formats
from cppca.errors import InputError
from cppca.files import PathLike
from cppca.formats import Cube
from cppca.pipeline.decoding import DecodedCube
from cppca.pipeline.sources import is_decodable


def read(
    path: PathLike,
    *,
    variable: str | None = None,
    axes: str | None = None,
    shape: tuple[int, ...] | None = None,
    dtype: npt.DTypeLike | None = None,
    interleave: str | None = None,
    nodata: float | None = None,
) -> Cube:
    """Open a file as a lazy (rows, cols, bands) cube; `np.asarray` gives its stored values.

    `variable` picks one array of a container, and `axes`, such as "bands,rows,cols", states the
    order of its axes. A headerless file needs `shape`, `dtype` and `interleave`. `nodata`
    declares the no-data value. A stream opens as a `DecodedCube`.
    """
    options: dict[str, Any] = {
        "variable": variable,
        "axes": axes,
        "shape": shape,
        "dtype": dtype,
        "interleave": interleave,
        "nodata": nodata,
    }
    if not is_decodable(path):
        return formats.read(path, **options)
    if given := [name for name, value in options.items() if value is not None]:
        raise InputError(f"The option {given[0]} does not apply to {path}; leave it out.")
    return DecodedCube(path)


def open_cube(source: Any) -> Cube:
    return DecodedCube(source) if is_decodable(source) else formats.as_cube(source)
