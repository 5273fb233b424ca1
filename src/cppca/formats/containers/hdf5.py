"""HDF5 and NetCDF-4, through h5py."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from cppca.cube.axes import Axes
from cppca.cube.cube import Cube, LazyArray
from cppca.errors import FileError, require
from cppca.formats.containers.netcdf import with_default_fill
from cppca.formats.containers.products import adapt
from cppca.formats.containers.read_cf import open_variable
from cppca.formats.containers.variables import Container, Variable, find_cube

h5py = require("h5py", extra="hdf5", purpose="Reading HDF5, NetCDF-4 and MATLAB v7.3 files")

# The attributes that HDF5 and NetCDF use internally.
_HDF5_KEYS = ("DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST")
_INTERNAL = (*_HDF5_KEYS, "_Netcdf4Dimid", "_Netcdf4Coordinates", "_NCProperties", "_nc3_strict")
_BARE_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
_STATED_FILL = h5py.h5d.FILL_VALUE_USER_DEFINED
_RENAMED = "_nc4_non_coord_"  # NetCDF's prefix for a variable with the name of a dimension.


def read(path: Path, *, variable: str | None = None, axes: Axes = None) -> Cube:
    container = list_contents(path)
    cube = find_cube(path, container, variable)
    with h5py.File(path, "r") as file:
        is_netcdf = "_NCProperties" in file.attrs or path.suffix.lower() in (".nc", ".nc4")
        if (dataset := file.get((cube.members or [cube])[0].name)) and cube.is_real:
            _check_sources(path, dataset)
            has_fill = dataset.id.get_create_plist().fill_value_defined() == _STATED_FILL
            if has_fill and not (is_netcdf and dataset.dtype.itemsize == 1):  # Any byte is valid.
                cube = with_default_fill(cube, dataset.fillvalue.item() or None)
    cube, known = adapt(cube, container)
    return open_variable(path, cube, container, axes, **known)


def list_contents(path: Path) -> Container:
    variables, groups = [], {}
    left_out: list[str] = []

    def visit(name: str, item: Any) -> None:
        if isinstance(item, h5py.Group):
            groups[name] = _attributes(item)
            links = ((key, item.get(key, getlink=True)) for key in item)
            outside = (key for key, link in links if isinstance(link, h5py.ExternalLink))
            left_out.extend(f"{name}/{key}, a link to another file" for key in outside)
        elif isinstance(item, h5py.Dataset) and item.shape is not None:
            variables.extend(_variable(path, name, item))

    with h5py.File(path, "r") as file:
        visit("", file)
        file.visititems(visit)
    return Container(variables, groups, left_out)


def _check_sources(path: Path, dataset: Any) -> None:
    """HDF5 gives the fill value for samples that lie in a file that it cannot find."""
    sources = dataset.virtual_sources() if dataset.is_virtual else ()
    for name in [source.file_name for source in sources if source.file_name != "."]:
        if not (path.parent / name).is_file():
            raise FileError(f"{path} takes its samples from {name}; put that file beside it.")
    if dataset.external:
        raise FileError(f"{path} keeps its samples in external storage; copy them with h5repack.")


def _variable(path: Path, name: str, dataset: Any) -> list[Variable]:
    attributes = _attributes(dataset)
    dimensions = [axis.label or (axis[0].name if len(axis) else "") for axis in dataset.dims]
    if dataset.is_scale:
        scale = attributes.pop("NAME", b"")
        if isinstance(scale, bytes) and scale.startswith(_BARE_DIMENSION):
            return []
        del attributes["CLASS"]
        dimensions[:1] = [dimensions[0] or name] if dimensions else []
    store = LazyArray(dataset.shape, dataset.dtype, partial(_fetch, path, name), dataset.chunks)
    leaves = tuple(dimension.rpartition("/")[2] for dimension in dimensions)
    return [Variable(name.replace(_RENAMED, ""), store, leaves, attributes)]


def _attributes(item: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key in item.attrs:
        if key not in _INTERNAL:
            found[key] = object()  # Named as left out, if h5py cannot read it.
            with suppress(OSError, TypeError):
                found[key] = "" if isinstance(value := item.attrs[key], h5py.Empty) else value
    return found


def _fetch(path: Path, name: str, key: tuple[slice, ...]) -> Any:
    with h5py.File(path, "r") as file:
        dataset = file[name]
        settings = dataset.id.get_create_plist()
        filters = (settings.get_filter(index)[0] for index in range(settings.get_nfilters()))
        if not all(map(h5py.h5z.filter_avail, filters)):
            require("hdf5plugin", extra="hdf5", purpose=f"The compression of {path.name}")
        return dataset[key]
