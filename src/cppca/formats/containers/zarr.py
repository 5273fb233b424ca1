"""Zarr stores. Versions 2 and 3 are read; version 2, which GDAL reads too, is written."""

import base64
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from cppca.arrays import Array
from cppca.cube.cube import Cube
from cppca.cube.metadata import Metadata
from cppca.errors import FileError, require
from cppca.formats.containers.find_cube import choose
from cppca.formats.containers.labels import is_rotated, load_pyproj, spell
from cppca.formats.containers.read_cf import open_cube
from cppca.formats.containers.variables import Container, Variable
from cppca.formats.containers.write_cf import CUBE, lay_out, strip_height, strips
from cppca.formats.kinds import is_zarr
from cppca.formats.writer import Output, Writer, arranged

zarr = require("zarr", extra="zarr", purpose="Zarr")

_CHUNK_BYTES = 1 << 22
_COMPRESSOR = {"id": "zstd", "level": 1}
_GDAL_VIEW = f"AsClassicDataset(2,1) view of /{CUBE}"


def read(
    path: Path, *, variable: str | None = None, axes: str | Sequence[str] | None = None
) -> Cube:
    if not is_zarr(path):
        raise FileError(f"{path} is not a Zarr store; name a store's folder, or a file.")
    root = zarr.open(path, mode="r")
    grouped = isinstance(root, zarr.Group)
    members = dict([("", root), *root.members(max_depth=None)] if grouped else [(CUBE, root)])
    groups = {
        name: dict(item.attrs) for name, item in members.items() if isinstance(item, zarr.Group)
    }
    variables = [_variable(name, members[name]) for name in sorted(members.keys() - groups.keys())]
    left_out = [f"{side.name}, which is GDAL's" for side in path.glob("*.aux.xml")]
    container = Container(variables, groups, left_out)
    return open_cube(path, choose(path, container, variable), container, axes)


@contextmanager
def create(output: Output) -> Iterator[Writer]:
    if output.path.is_dir() and not is_zarr(output.path):
        raise FileError(f"{output.path} is a folder but not a Zarr store; use another name.")
    rows, columns, bands = output.shape
    dataset = lay_out(output.shape, output.dtype, output.metadata, output.companions)
    y, x, band = dataset.dims
    if output.metadata.crs:  # Where GDAL looks for it.
        dataset.attributes["_CRS"] = {"wkt": dataset.variables["spatial_ref"][2]["crs_wkt"]}
    height = min(output.row_chunk, rows)
    depth = min(bands, max(1, _CHUNK_BYTES // (height * columns * output.dtype.itemsize)))
    with output.staged(folder=True) as (path,), _settling():
        root = zarr.create_group(path, zarr_format=2, attributes=_json(dataset.groups.pop("")))
        for name, details in dataset.groups.items():
            root.create_group(name, attributes=_json(details))
        for name, (axes, values, details) in dataset.variables.items():
            chunks = values.shape and (strip_height(values), *values.shape[1:])
            array = _create_array(root, name, axes, details, values.shape, values.dtype, chunks)
            for part, strip in strips(values):
                array[part] = strip
        shape, chunks = (bands, rows, columns), (depth, height, columns)
        cube = _create_array(
            root, CUBE, (band, y, x), dataset.attributes, shape, output.dtype, chunks
        )
        _place_for_gdal(path / CUBE / ".zarray.aux.xml", output.metadata, rows, columns)
        yield _ZarrWriter(output, cube)
        zarr.consolidate_metadata(path, zarr_format=2)


def _create_array(
    root: Any,
    name: str,
    axes: Sequence[str],
    attributes: dict[str, Any],
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    chunks: tuple[int, ...],
) -> Any:
    return root.create_array(
        name,
        shape=shape,
        dtype=str if dtype.kind == "U" else dtype,
        chunks=chunks,
        fill_value=attributes.pop("_FillValue", None),
        attributes=_json(attributes) | {"_ARRAY_DIMENSIONS": list(axes)},
        compressors=_COMPRESSOR,
        # With no fill value, a chunk that is left out would have no defined content.
        config={"write_empty_chunks": True},
    )


def _json(attributes: dict[str, Any]) -> dict[str, Any]:
    """Python's own numbers, which Zarr and xarray store even if they are not finite."""
    numeric = np.ndarray | np.generic
    return {key: v.tolist() if isinstance(v, numeric) else v for key, v in attributes.items()}


def _place_for_gdal(path: Path, metadata: Metadata, rows: int, columns: int) -> None:
    """GDAL takes a Zarr array's transform from y and x alone, but control points from this file."""
    points = metadata.gcps or ()
    if metadata.transform and is_rotated(metadata):
        a, b, c, d, e, f = metadata.transform
        corners = ((row, column) for row in (0, rows) for column in (0, columns))
        points = tuple((v, u, a * u + b * v + c, d * u + e * v + f, 0) for v, u in corners)
    if not points:
        return
    root = ElementTree.Element("PAMDataset")
    view = ElementTree.SubElement(root, "DerivedDataset", name=_GDAL_VIEW)
    listed = ElementTree.SubElement(ElementTree.SubElement(view, "PAMDataset"), "GCPList")
    listed.set("Projection", spell(load_pyproj().CRS(metadata.crs)) if metadata.crs else "")
    for point in points:
        terms = zip(("Line", "Pixel", "X", "Y", "Z"), map(str, point), strict=True)
        ElementTree.SubElement(listed, "GCP", dict(terms))
    ElementTree.ElementTree(root).write(path)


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
        if dimensions and array.metadata.fill_value is not None and array.dtype.kind in "iuf":
            attributes.setdefault("_FillValue", array.metadata.fill_value)
    return Variable(name, array, tuple(axis or "" for axis in dimensions or ()), attributes)
