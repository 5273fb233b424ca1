"""Zarr stores. Versions 2 and 3 are read; version 2, which GDAL reads too, is written."""

import base64
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.labels import CONVENTIONS, label
from cppca.cube.lazy import Cube
from cppca.cube.variables import Variable, choose, open_cube
from cppca.errors import FileError, require
from cppca.formats.writer import Output, Writer, arranged

zarr = require("zarr", extra="zarr", purpose="Zarr")

_MARKERS = ("zarr.json", ".zgroup", ".zarray")
_CHUNK_BYTES = 1 << 22
_COMPRESSOR = {"id": "zstd", "level": 1}


def read(
    path: Path, *, variable: str | None = None, axes: str | Sequence[str] | None = None
) -> Cube:
    if not _is_store(path):
        raise FileError(f"{path} is not a Zarr store; name a store's folder, or a file.")
    root = zarr.open(path, mode="r")
    members = root.members(max_depth=None) if isinstance(root, zarr.Group) else [("cube", root)]
    variables = sorted(
        (_variable(name, item) for name, item in members if isinstance(item, zarr.Array)),
        key=lambda variable: variable.name,
    )
    return open_cube(path, choose(path, variables, variable), variables, axes)


@contextmanager
def create(output: Output) -> Iterator[Writer]:
    if output.path.is_dir() and not _is_store(output.path):
        raise FileError(f"{output.path} is a folder but not a Zarr store; use another name.")
    rows, columns, bands = output.shape
    (y, x, band), coordinates, attributes = label(output.shape, output.metadata)
    attributes["_ARRAY_DIMENSIONS"] = [band, y, x]
    if others := " ".join(name for name in coordinates if name not in (y, x, band)):
        attributes["coordinates"] = others
    if output.metadata.crs:  # Where GDAL looks for it.
        attributes["_CRS"] = {"wkt": coordinates["spatial_ref"][2]["crs_wkt"]}
    height = min(output.row_chunk, rows)
    depth = min(bands, max(1, _CHUNK_BYTES // (height * columns * output.dtype.itemsize)))
    # With no fill value, a chunk that is left out would have no defined content.
    options = {"compressors": _COMPRESSOR, "config": {"write_empty_chunks": True}}
    with output.staged(folder=True) as (path,), _settling():
        group = zarr.create_group(path, zarr_format=2, attributes=CONVENTIONS)
        for name, (axes, values, details) in coordinates.items():
            group.create_array(
                name,
                shape=values.shape,
                dtype=str if values.dtype.kind == "U" else values.dtype,
                fill_value=None,
                attributes={**details, "_ARRAY_DIMENSIONS": list(axes)},
                **options,
            )[...] = values
        cube = group.create_array(
            "cube",
            shape=(bands, rows, columns),
            dtype=output.dtype,
            chunks=(depth, height, columns),
            fill_value=attributes.pop("_FillValue", None),
            attributes=attributes,
            **options,
        )
        yield _ZarrWriter(output, cube)
        zarr.consolidate_metadata(path, zarr_format=2)


@contextmanager
def _settling() -> Iterator[None]:
    """When one of Zarr's writes fails, the others go on, and would make their folder again."""
    try:
        yield
    except BaseException:
        time.sleep(0.2)
        raise


class _ZarrWriter(Writer):
    parallel = remote_safe = True

    def __init__(self, output: Output, array: Any) -> None:
        super().__init__(output)
        self._array = array

    def _write(self, start: int, block: Array) -> None:
        self._array[:, start : start + len(block)] = arranged(block, "bsq", self._array.dtype)


def _is_store(path: Path) -> bool:
    return any((path / marker).is_file() for marker in _MARKERS)


def _variable(name: str, array: Any) -> Variable:
    attributes = dict(array.attrs)
    if array.metadata.zarr_format == 3:
        dimensions = array.metadata.dimension_names
        if isinstance(fill := attributes.get("_FillValue"), str) and array.dtype.kind == "f":
            # xarray's spelling of a float in JSON.
            attributes["_FillValue"] = np.frombuffer(base64.b64decode(fill), "<f8")
    else:
        dimensions = attributes.get("_ARRAY_DIMENSIONS")
        # In a store of xarray's kind this is no-data; in others it is only a default, usually 0.
        if dimensions:
            attributes.setdefault("_FillValue", array.metadata.fill_value)
    return Variable(name, array, tuple(axis or "" for axis in dimensions or ()), attributes)
