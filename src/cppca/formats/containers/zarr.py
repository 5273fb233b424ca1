"""Zarr stores. Versions 2 and 3 are read; version 2, which GDAL reads too, is written."""

import asyncio
import base64
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from cppca.arrays import Array
from cppca.cube.axes import Axes
from cppca.cube.cube import Cube
from cppca.errors import FileError, require
from cppca.formats.containers.find_cube import find_cube
from cppca.formats.containers.position import is_rotated, portable_wkt
from cppca.formats.containers.read_cf import open_variable
from cppca.formats.containers.variables import Container, Variable
from cppca.formats.containers.write_cf import CHUNK_BYTES, CUBE, lay_out, strip_height, strips
from cppca.formats.registry import is_zarr
from cppca.formats.writer import Output, Writer, arranged

zarr = require("zarr", extra="zarr", purpose="Zarr")

_COMPRESSOR = {"id": "zstd", "level": 1}  # The quickest level.
_GDAL_VIEW = f"AsClassicDataset(2,1) view of /{CUBE}"


def read(path: Path, *, variable: str | None = None, axes: Axes = None) -> Cube:
    if not is_zarr(path):
        raise FileError(f"{path} is not a Zarr store; name a store's folder, or a file.")
    root = zarr.open(path, mode="r")
    grouped = isinstance(root, zarr.Group)
    members = dict([("", root), *root.members(max_depth=None)] if grouped else [(CUBE, root)])
    groups = {name: dict(v.attrs) for name, v in members.items() if isinstance(v, zarr.Group)}
    variables = [_variable(name, members[name]) for name in sorted(members.keys() - groups.keys())]
    left_out = [f"{side.name}, which is GDAL's" for side in path.glob("*.aux.xml")]
    container = Container(variables, groups, left_out)
    return open_variable(path, find_cube(path, container, variable), container, axes)


@contextmanager
def create(output: Output) -> Iterator[Writer]:
    if output.path.is_dir() and not is_zarr(output.path):
        raise FileError(f"{output.path} is a folder but not a Zarr store; use another name.")
    rows, columns, bands = output.shape
    (y, x, band, *_), attributes, variables, groups = lay_out(output)
    if output.metadata.crs:  # Where GDAL looks for it.
        attributes["_CRS"] = {"wkt": variables["spatial_ref"][2]["crs_wkt"]}
    height = min(output.row_chunk, rows)
    depth = min(bands, max(1, CHUNK_BYTES // (height * columns * output.dtype.itemsize)))

    def add(name: str, axes: Any, details: dict[str, Any], **layout: Any) -> Any:
        layout |= {"fill_value": details.pop("_FillValue", None), "compressors": _COMPRESSOR}
        details = _json(details) | {"_ARRAY_DIMENSIONS": list(axes)}
        # With no fill value, a chunk that is left out would have no defined content.
        config = {"write_empty_chunks": True}
        return _run(root.create_array(name, attributes=details, config=config, **layout))

    with output.staged(folder=True) as (path,):
        tags = _json(groups.pop(""))
        root = _run(zarr.AsyncGroup.from_store(path, attributes=tags, zarr_format=2))
        for name, details in groups.items():
            _run(root.create_group(name, attributes=_json(details)))
        for name, (axes, values, details) in variables.items():
            chunks = values.shape and (strip_height(values), *values.shape[1:])
            dtype = str if values.dtype.kind == "U" else values.dtype
            array = add(name, axes, details, shape=values.shape, dtype=dtype, chunks=chunks)
            for part, strip in strips(values):
                _run(array.setitem(part, strip))
        shape, chunks = (bands, rows, columns), (depth, height, columns)
        cube = add(CUBE, (band, y, x), attributes, shape=shape, dtype=output.dtype, chunks=chunks)
        _place_for_gdal(path / CUBE / ".zarray.aux.xml", output)
        store = partial(_store, cube)
        yield Writer(output.path, output.shape, store, parallel=True, remote_safe=True)
        _run(zarr.api.asynchronous.consolidate_metadata(path, zarr_format=2))


def _run(operation: Coroutine[Any, Any, Any]) -> Any:
    """Run one of Zarr's operations in an event loop of its own, which ends with it.

    In Zarr's shared loop, writes go on after one has failed, and would make a folder again that
    was cleared away. The thread is for callers, such as notebooks, that are in a loop already.
    """
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, operation).result()


def _store(cube: Any, start: int, block: Array) -> None:
    _run(cube.setitem(np.s_[:, start : start + len(block)], arranged(block, "bsq", cube.dtype)))


def _json(attributes: dict[str, Any]) -> dict[str, Any]:
    """Python's own numbers, which Zarr and xarray store even if they are not finite."""
    numeric = np.ndarray | np.generic
    return {key: v.tolist() if isinstance(v, numeric) else v for key, v in attributes.items()}


def _place_for_gdal(path: Path, output: Output) -> None:
    """GDAL takes a Zarr array's transform from y and x alone, but control points from this file."""
    metadata, (rows, columns, _) = output.metadata, output.shape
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
    listed.set("Projection", portable_wkt(metadata.crs) if metadata.crs else "")
    for point in points:
        terms = zip(("Line", "Pixel", "X", "Y", "Z"), map(str, point), strict=True)
        ElementTree.SubElement(listed, "GCP", dict(terms))
    ElementTree.ElementTree(root).write(path)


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
