"""Values that a user holds, seen as a cube: an array, or a masked, xarray or Dask array."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.axes import Order, kept_axes
from cppca.cube.cube import Cube, LazyArray, SpectralLibrary, StoredCube
from cppca.cube.metadata import Metadata
from cppca.errors import InputError
from cppca.formats.containers.read_cf import annotate
from cppca.formats.containers.variables import Container, Variable, find_order
from cppca.formats.description import SAMPLE_VALUED


class DaskCube(StoredCube):
    """A cube over a Dask array, which `array` holds as (rows, cols, bands)."""

    def __init__(self, array: Any, order: Order | None = None, files: Sequence[Path] = ()) -> None:
        if any(map(math.isnan, array.shape)):
            raise InputError("The Dask array's shape is unknown; call compute_chunk_sizes() first.")
        super().__init__(array, order, files=files)
        ordered = array.transpose(self._order).astype(self.dtype)
        self.array = ordered[:, None] if self.flat else ordered


def as_cube(source: Any) -> Cube:
    """See any kind of 3-D or (samples, bands) array as a cube, without loading it."""
    if isinstance(source, SpectralLibrary):
        return source.as_cube()
    if isinstance(source, Cube):
        return source
    if _is(source, "xarray", "Dataset"):
        names = ", ".join(map(str, source.data_vars))
        raise InputError(f"A Dataset is not a cube; pass one of its variables: {names}.")
    if _is(source, "xarray", "DataArray"):
        return _from_xarray(source)
    if _is(source, "dask.array", "Array"):
        return DaskCube(source)
    if _is(source, "numpy.ma", "MaskedArray"):
        return _from_masked(source)
    if isinstance(source, np.memmap) and source.filename:
        return StoredCube(source, files=[Path(source.filename)])
    if hasattr(source, "chunks") and isinstance(getattr(source, "dtype", None), np.dtype):
        return StoredCube(source)  # An h5py dataset or a Zarr array.
    try:
        array = np.asarray(source)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"This {type(source).__name__} is not an array ({error}); give a NumPy array or a path."
        ) from error
    return StoredCube(array)


def _is(source: Any, module: str, name: str) -> bool:
    """An isinstance that imports nothing: whoever holds such an object has imported its module."""
    return isinstance(source, getattr(sys.modules.get(module), name, ()))


def _from_xarray(source: Any) -> Cube:
    from xarray.conventions import encode_cf_variable

    def variable(name: Any, array: Any) -> Variable:
        values = array.variable
        if values.dtype.kind in "mM":
            values = encode_cf_variable(values.to_base_variable())
        attributes = dict(values.attrs)
        # Decoding moves the grid mapping's name out of the attributes, and leaves packed limits.
        if mapping := array.encoding.get("grid_mapping"):
            attributes["grid_mapping"] = mapping
        if array.encoding.get("scale_factor", 1) != 1 or array.encoding.get("add_offset", 0) != 0:
            attributes = {k: v for k, v in attributes.items() if k not in SAMPLE_VALUED}
        chunks = tuple(array.encoding.get("preferred_chunks", {}).get(d, 1) for d in array.dims)
        store = LazyArray(values.shape, values.dtype, values.__getitem__, chunks)
        return Variable(str(name), store, tuple(map(str, array.dims)), attributes)

    kept = kept_axes(source.shape, list(map(str, source.dims)))
    source = source.squeeze([name for axis, name in enumerate(source.dims) if axis not in kept])
    arrays = [("", source), *source.coords.items()]
    container = Container([variable(name, array) for name, array in arrays])
    stored = container.variables[0]
    order = find_order(stored, container)
    origin = source.encoding.get("source")
    files = [Path(origin).absolute()] if isinstance(origin, str) else []
    if source.chunks and _is(source.data, "dask.array", "Array"):
        cube: Cube = DaskCube(source.data.astype(stored.store.dtype), order, files=files)
    else:
        cube = StoredCube(stored.store, order, files=files)
    return annotate(cube, stored, order, container)


def _from_masked(source: Any) -> Cube:
    values = np.asarray(source.data)
    cube = StoredCube(values)
    if not source.mask.any():
        return cube
    hidden = values[source.mask]
    nodata = hidden[0]
    if not (hidden == nodata).all() or np.count_nonzero(values == nodata) > hidden.size:
        nodata = math.nan if values.dtype.kind == "f" else _unused(source.compressed())
        values = source.filled(nodata)
    return StoredCube(values, metadata=Metadata(nodata=nodata))


def _unused(values: Array) -> int:
    """An integer of the values' type that none of them equals: an extreme one, if possible."""
    limits, used = np.iinfo(values.dtype), np.unique(values)
    extremes = (limits.min, limits.max) if limits.min else (limits.max, limits.min)
    for candidate in (*extremes, *np.setdiff1d(used[:-1] + 1, used)[-1:]):
        if candidate not in used:
            return int(candidate)
    raise InputError(
        f"The unmasked samples take every {values.dtype} value, which leaves none to mark "
        "the masked ones; convert the array to a wider type."
    )
