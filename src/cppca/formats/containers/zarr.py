"""Zarr stores. Versions 2 and 3 are read; version 2, which GDAL reads too, is written."""

import asyncio
import base64
import re
from collections.abc import Coroutine, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from cppca.arrays import Array
from cppca.cube.axes import Axes
from cppca.cube.cube import Cube
from cppca.cube.validity import is_invalid
from cppca.errors import FileError, require
from cppca.formats.containers.own_names import dataset_for
from cppca.formats.containers.position import is_rotated, portable_wkt
from cppca.formats.containers.read_cf import open_variable
from cppca.formats.containers.variables import Container, Variable, find_cube, without
from cppca.formats.containers.write_cf import CHUNK_BYTES, CUBE, strip_height, strips, typed
from cppca.formats.output import Output, Writer, arranged, row_index
from cppca.formats.registry import is_zarr

zarr = require("zarr", extra="zarr", purpose="Zarr")

_ZSTD = {"id": "zstd", "level": 1}  # The quickest level.
# With no fill value, a chunk that is left out would have no defined content.
_OPTIONS = {"zarr_format": 2, "compressors": _ZSTD, "config": {"write_empty_chunks": True}}
_GDAL_VIEW = f"AsClassicDataset(2,1) view of /{CUBE}"


def read(path: Path, *, variable: str | None = None, axes: Axes = None) -> Cube:
    if not is_zarr(path):
        raise FileError(f"{path} is not a Zarr store; name a store's folder, or a file.")
    root = zarr.open(path, mode="r")
    grouped = isinstance(root, zarr.Group)
    members = dict([("", root), *root.members(max_depth=None)] if grouped else [(CUBE, root)])
    groups = {name: dict(v.attrs) for name, v in members.items() if isinstance(v, zarr.Group)}
    arrays = sorted(members.keys() - groups.keys())
    left_out = [f"{side.name}, which is GDAL's" for side in path.glob("*.aux.xml")]
    variables = [_variable(name, members[name], groups) for name in arrays]
    container = Container(variables, groups, left_out, "zarr")
    found = find_cube(path, container, variable or _ome_image(groups.get("", {}))[0])
    cube = open_variable(path, found, container, axes)
    array = members.get(found.name)
    # Zarr need not store a chunk that holds only the fill value, so a lost one leaves no trace.
    if array is not None and (absent := array.nchunks - array.nchunks_initialized) > 0:
        fill = np.full(1, array.fill_value or 0, cube.dtype)
        if not is_invalid(fill, cube.metadata.nodata).any():
            cube.left_out += (f"{absent} chunks that the store lacks, read as {fill[0]}",)
    return cube


def _ome_image(attributes: Mapping[str, Any]) -> tuple[str | None, list[str]]:
    """If a group is an OME-Zarr pyramid, its finest level and its axes, which once were fixed."""
    with suppress(KeyError, IndexError, TypeError, AttributeError):
        image = attributes.get("ome", attributes)["multiscales"][0]
        names = [a if isinstance(a, str) else str(a["name"]) for a in image.get("axes", "tczyx")]
        return str(image["datasets"][0]["path"]), names
    return None, []


@contextmanager
def create(output: Output) -> Iterator[Writer]:
    if output.path.is_dir() and not is_zarr(output.path):
        raise FileError(f"{output.path} is a folder but not a Zarr store; use another name.")
    variables, groups = dataset_for(output, "zarr")
    is_bare = output.metadata.layout.get("", {}).get("bare") and [*variables] == [CUBE]
    if is_bare and not typed(groups[""]):  # One array, which no group holds.
        variables, groups = {"": variables[CUBE]}, {}
    with output.staged(folder=True) as (path,):
        for name, tags in groups.items():
            _run(zarr.AsyncGroup.from_store(path / name, attributes=_json(tags), zarr_format=2))
        parts = [(v, _create(path, name, v, output.row_chunk)) for name, v in variables.items()]
        if CUBE in variables and variables[CUBE].store.axes == (2, 0, 1):
            _place_for_gdal(path / CUBE / ".zarray.aux.xml", output)
        store = partial(_store, [(variable, array) for variable, array in parts if variable.bands])
        yield Writer(output.path, output.shape, store, parallel=True, remote_safe=True)
        if groups:
            _run(zarr.api.asynchronous.consolidate_metadata(path, zarr_format=2))


def _create(path: Path, name: str, variable: Variable, row_chunk: int) -> Any:
    """A variable's array, which is filled unless it is the cube's."""
    view, details = variable.store, _json(variable.attributes, variable.store.dtype)
    chunks = [strip_height(view.store), *view.store.shape[1:]]
    if variable.bands:
        band_bytes = min(row_chunk, view.store.shape[0]) * chunks[1] * view.dtype.itemsize
        chunks = [row_chunk, chunks[1], CHUNK_BYTES // band_bytes]
    pairs = zip(view.axes, view.shape, strict=True)
    options = _OPTIONS | {
        "dtype": str if view.dtype.kind == "U" else view.dtype,
        "chunks": tuple(1 if axis is None else max(1, min(chunks[axis], n)) for axis, n in pairs),
        "fill_value": details.pop("_FillValue", None),
        "attributes": details | {"_ARRAY_DIMENSIONS": list(variable.dimensions)},
    }
    array = _run(zarr.api.asynchronous.create_array(path, name=name, shape=view.shape, **options))
    for part, strip in strips(variable):
        _run(array.setitem(part, strip))
    return array


def _run(operation: Coroutine[Any, Any, Any]) -> Any:
    """Run one of Zarr's operations in an event loop of its own, which ends with it.

    In Zarr's shared loop, writes go on after one has failed, and would make a folder again that
    was cleared away. The thread is for callers, such as notebooks, that are in a loop already.
    """
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, operation).result()


def _store(parts: list[tuple[Variable, Any]], start: int, block: Array) -> None:
    for cube, array in parts:
        rows = row_index(cube.store.axes, slice(start, start + len(block)))
        _run(array.setitem(rows, arranged(block[..., cube.bands], cube.store.axes, array.dtype)))


def _json(attributes: dict[str, Any], dtype: Any = None) -> dict[str, Any]:
    """As they are, but with Python's own floats, which Zarr and xarray store even if not finite."""
    arrays = {key: np.asarray(value) for key, value in typed(attributes, dtype).items()}
    given = without(attributes, ["_FillValue", *(k for k in arrays if arrays[k].dtype.kind == "f")])
    return {key: given.get(key, array.tolist()) for key, array in arrays.items()}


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


def _variable(name: str, array: Any, groups: Mapping[str, Any]) -> Variable:
    attributes, fill = dict(array.attrs), array.metadata.fill_value
    if array.metadata.zarr_format == 3:
        dimensions = array.metadata.dimension_names
        # xarray's spelling of a float in JSON.
        if re.fullmatch(r"[\w+/]{11}=", text := str(attributes.get("_FillValue"))):
            attributes["_FillValue"] = np.frombuffer(base64.b64decode(text), "<f8")
    else:
        dimensions = attributes.get("_ARRAY_DIMENSIONS")
    # In a version 2 store of xarray's, any fill is no-data. In others, 0 and NaN are defaults.
    is_stated = dimensions and array.metadata.zarr_format == 2
    if array.dtype.kind in "iuf" and fill is not None and (is_stated or abs(float(fill)) > 0):
        attributes.setdefault("_FillValue", fill)
    if len(names := _ome_image(groups.get(name.rpartition("/")[0], {}))[1]) == array.ndim:
        dimensions = dimensions or names
    return Variable(name, array, tuple(axis or "" for axis in dimensions or ()), attributes)
