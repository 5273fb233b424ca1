"""HDF5 and NetCDF-4, through h5py, and the products that depart from the CF conventions."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cppca.cube import map_info
from cppca.cube.lazy import Cube
from cppca.cube.stored import LazyArray
from cppca.cube.variables import Variable, choose, number, open_cube, text
from cppca.errors import require

h5py = require("h5py", extra="hdf5", purpose="Reading HDF5, NetCDF-4 and MATLAB v7.3 files")

_REFERENCES = ("DIMENSION_LIST", "REFERENCE_LIST")
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_PRISMA_CUBES = {"VNIR_Cube": "Vnir", "SWIR_Cube": "Swir"}


def read(
    path: Path, *, variable: str | None = None, axes: str | Sequence[str] | None = None
) -> Cube:
    variables = list_variables(path)
    cube = choose(path, variables, variable)
    if sensor := _PRISMA_CUBES.get(cube.leaf):
        with h5py.File(path, "r") as file:
            known = _prisma(file.attrs, sensor, cube.shape[1])
        return open_cube(path, cube, variables, axes or "rows,bands,cols", **known)
    return open_cube(path, cube, variables, axes, **_neon(cube, variables))


def list_variables(path: Path) -> list[Variable]:
    variables = []

    def visit(name: str, item: Any) -> None:
        if not isinstance(item, h5py.Dataset) or item.shape is None:
            return
        attributes = {key: item.attrs[key] for key in item.attrs if key not in _REFERENCES}
        if (text(attributes.get("NAME")) or "").startswith(_BARE_DIMENSION):
            return
        dimensions = [axis[0].name if len(axis) else axis.label for axis in item.dims]
        if item.is_scale and item.ndim == 1:
            dimensions = [name]
        store = LazyArray(item.shape, item.dtype, partial(_fetch, path, name), item.chunks)
        leaves = tuple(dimension.rpartition("/")[2] for dimension in dimensions)
        variables.append(Variable(name, store, leaves, attributes))

    with h5py.File(path, "r") as file:
        file.visititems(visit)
    return variables


def _fetch(path: Path, name: str, key: tuple[slice, ...]) -> Any:
    with h5py.File(path, "r") as file:
        return file[name][key]


def _neon(cube: Variable, variables: Sequence[Variable]) -> dict[str, Any]:
    """NEON keeps an ENVI `map info` and an EPSG code as datasets beside the cube."""
    group = cube.name.removesuffix(cube.leaf) + "Metadata/Coordinate_System/"
    given = {v.leaf: v.values() for v in variables if v.name.startswith(group)}
    if not given:
        return {}
    position = text(given.get("Map_Info")) or ""
    code = str(text(given.get("EPSG Code")) or number(given, "EPSG Code")).strip()
    return {
        "transform": map_info.parse_transform(position),
        "crs": f"EPSG:{code}" if code.isdecimal() else map_info.parse_crs(position),
    }


def _prisma(attributes: Mapping[str, Any], sensor: str, bands: int) -> dict[str, Any]:
    """PRISMA describes its two cubes in the file's own attributes."""
    known: dict[str, Any] = {}
    for name, key in (
        ("wavelengths", f"List_Cw_{sensor}"),
        ("fwhm", f"List_Fwhm_{sensor}"),
        ("good_bands", f"List_Cw_{sensor}_Flags"),
    ):
        if np.shape(attributes.get(key, ())) == (bands,):
            known[name] = attributes[key]
    if "wavelengths" in known:
        known["wavelength_units"] = "nm"
    low, high = (number(attributes, f"L2Scale{sensor}{end}") for end in ("Min", "Max"))
    if low is not None and high is not None:
        known |= {"scales": [(high - low) / 65535] * bands, "offsets": [low] * bands}
    elif divisor := number(attributes, f"ScaleFactor_{sensor}"):
        offset = number(attributes, f"Offset_{sensor}") or 0
        known |= {"scales": [1 / divisor] * bands, "offsets": [0 - offset] * bands}
    return known
