"""Finding the cube, and what describes it, among a container's named arrays."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from cppca.arrays import MAX_BANDS, Array
from cppca.cube import crs
from cppca.cube.axes import Order, check_rank, is_band_name, order_from_names, parse_axes
from cppca.cube.lazy import Cube
from cppca.cube.map_info import Transform
from cppca.cube.metadata import Metadata
from cppca.cube.stored import StoredCube
from cppca.cube.text import parse_floats
from cppca.errors import FileError

_USUAL_NAMES = ("cube", "Reflectance_Data")
_WAVELENGTHS = r"(?!good|bad)(\w*_)?wavelengths?(_3d|_nm)?|wl|wvl|wave|lambda|band_cent(er|re)s?"
_PER_BAND = {
    "fwhm": r"(\w*_)?fwhm",
    "good_bands": r"good_wavelengths|good_bands?|bbl",
    "scales": r"band_scale",
    "offsets": r"band_offset",
}
_NODATA = ("_FillValue", "missing_value", "nodata", "Data_Ignore_Value", "data_ignore_value")


@dataclass(frozen=True)
class Variable:
    """A named array. `name` is its path in the container; `dimensions` may be empty."""

    name: str
    store: Any
    dimensions: tuple[str, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def leaf(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.store.shape)

    @property
    def is_real(self) -> bool:
        return self.store.dtype.kind in "iuf"

    @property
    def length(self) -> int | None:
        """The number of items in a vector, which MATLAB keeps as a row or a column."""
        size = math.prod(self.shape)
        return size if size in self.shape and len(self.shape) < 3 else None

    def values(self) -> Array:
        return np.asarray(self.store[(slice(None),) * len(self.shape)])


def number(attributes: Mapping[str, Any], *names: str) -> int | float | None:
    """The first of these attributes that is one number, alone or in an array."""
    values = (np.asarray(attributes.get(name)) for name in names)
    return next((v.item() for v in values if v.size == 1 and v.dtype.kind in "iuf"), None)


def text(*values: Any) -> str | None:
    """The first of these values that is one piece of text, as str or bytes, alone or not."""
    for value in map(np.asarray, values):
        item = value.item() if value.size == 1 else None
        if item and isinstance(item, str | bytes):
            return item if isinstance(item, str) else item.decode(errors="replace")
    return None


def choose(path: Path, variables: Sequence[Variable], name: str | None) -> Variable:
    """The variable that the user names, or else the only cube, or else the only table."""
    real = [variable for variable in variables if variable.is_real]
    cubes = [variable for variable in real if len(variable.shape) == 3]
    tables = [variable for variable in real if len(variable.shape) == 2 and not variable.length]
    listed = cubes or tables
    if name is None:
        usual = [variable for variable in variables if variable.leaf in _USUAL_NAMES]
        found = usual or listed
        problem = "holds several cubes" if found else "holds no 2-D or 3-D array of real numbers"
    else:
        found = [variable for variable in variables if variable.name == name.strip("/")]
        found = found or [variable for variable in variables if variable.leaf == name]
        problem = f"has {'several variables' if found else 'no variable'} named {name!r}"
    if len(found) == 1:
        return found[0]
    listing = ", ".join(f"{variable.name} {variable.shape}" for variable in listed[:20])
    remedy = f"choose with --variable (variable= in Python): {listing}"
    raise FileError(f"{path} {problem}; {remedy if listed else 'check that it is the right file'}.")


def open_cube(
    path: Path,
    cube: Variable,
    variables: Sequence[Variable],
    axes: str | Sequence[str] | None,
    **known: Any,
) -> Cube:
    """Open a variable. `known` are the fields of its metadata that the caller has found."""
    order = find_order(cube, variables, axes)
    opened = StoredCube(cube.store, order, files=[path], chunks=cube.store.chunks)
    metadata = replace(find_metadata(cube, order, variables), **known)
    opened.metadata = metadata.fitted(opened.shape[2], opened.dtype)
    return opened


def find_order(
    cube: Variable, variables: Sequence[Variable], axes: str | Sequence[str] | None = None
) -> Order:
    """The user's order; or that of the dimension names; or bands where the wavelengths fit."""
    check_rank(cube.shape)
    if axes:
        return parse_axes(axes, cube.shape)
    names = list(cube.dimensions or [""] * len(cube.shape))
    if not any(map(is_band_name, names)):
        lengths = {variable.length for variable in _named(variables, _WAVELENGTHS)}
        if fitting := [axis for axis, size in enumerate(cube.shape) if size in lengths]:
            names[fitting[-1]] = "bands"
    return order_from_names(names)


def find_metadata(cube: Variable, order: Order, variables: Sequence[Variable]) -> Metadata:
    """What the CF conventions, and the usual names of per-band vectors, say about a cube."""
    bands = cube.shape[order[-1]]
    if not 0 < bands <= MAX_BANDS:
        return Metadata()  # The cube is about to be refused; read nothing for it.
    attributes = cube.attributes
    dimension = cube.dimensions[order[-1]] if cube.dimensions else None
    group = cube.name.removesuffix(cube.leaf)
    # Vectors along the cube's own dimension come first, and then those in its group.
    vectors = sorted(
        (variable for variable in variables if variable.length == bands),
        key=lambda vector: (dimension not in vector.dimensions, not vector.name.startswith(group)),
    )
    vectors += [
        Variable(name, np.asarray(value))
        for name, value in attributes.items()
        if isinstance(value, list | tuple | np.ndarray) and len(np.atleast_1d(value)) == bands
        if all(np.isscalar(item) for item in np.atleast_1d(np.asarray(value, object)))
    ]
    found: dict[str, Any] = {"nodata": number(attributes, *_NODATA)}
    for name, pattern in {"wavelengths": _WAVELENGTHS, **_PER_BAND}.items():
        for vector in _named(vectors, pattern)[:1]:
            values = vector.values().ravel().astype(float)
            if np.isfinite(values).all():
                found[name] = values != 0 if name == "good_bands" else values
            if name == "wavelengths":
                units = vector.attributes.get("units"), vector.attributes.get("Units")
                found["wavelength_units"] = text(*units, attributes.get("wavelength_units"))
    for name, key in (("scales", "scale_factor"), ("offsets", "add_offset")):
        if (value := number(attributes, key)) is not None:
            found[name] = [value] * bands
    found["reflectance_scale"] = number(attributes, "reflectance_scale_factor", "Scale_Factor")
    for vector in vectors:
        if vector.leaf == "band_name":
            found["band_names"] = [text(name) or "" for name in vector.values().ravel()]
    if len(order) == 3:
        found |= _find_place(cube, order, variables)
    return Metadata(**found)


def _named(variables: Sequence[Variable], pattern: str) -> list[Variable]:
    return [
        variable
        for variable in variables
        if variable.store.dtype.kind in "biuf" and re.fullmatch(pattern, variable.leaf.lower())
    ]


def _find_place(cube: Variable, order: Order, variables: Sequence[Variable]) -> dict[str, Any]:
    """The CRS and transform of the cube's own grid mapping.

    A file's global `geotransform` is left alone: EMIT's describes a grid that the cube is not on.
    """
    by_leaf = {variable.leaf: variable for variable in variables}
    mapping = by_leaf.get(text(cube.attributes.get("grid_mapping")) or "spatial_ref")
    given = {**cube.attributes, **(mapping.attributes if mapping else {})}
    gdal_crs = given["_CRS"].get("wkt") if isinstance(given.get("_CRS"), dict) else None
    system = text(given.get("crs_wkt"), given.get("spatial_ref"), given.get("crs"), gdal_crs)
    transform: Transform | None = None
    terms = parse_floats((text(given.get("GeoTransform")) or "").split())
    if terms and len(terms) == 6:
        transform = tuple(terms[index] for index in (1, 2, 0, 4, 5, 3))
    elif np.shape(given.get("transform", ())) in ((6,), (9,)):
        transform = tuple(given["transform"])[:6]
    if cube.dimensions and (system or transform):
        y, x = (by_leaf.get(cube.dimensions[axis]) for axis in order[:2])
        if (
            x
            and y
            and x.is_real
            and y.is_real
            and not (transform and (transform[1] or transform[3]))
        ):
            a, _, c, _, e, f = transform or (math.nan,) * 6
            (a, c), (e, f) = _fit_axis(x.values(), a, c), _fit_axis(y.values(), e, f)
            transform = (a, 0, c, 0, e, f) if math.isfinite(a + c + e + f) else None
    return {"crs": system and crs.shorten(system), "transform": transform}


def _fit_axis(centres: Array, step: float, edge: float) -> tuple[float, float]:
    """The pixel size and first edge of evenly spaced centres, or NaN if they are uneven.

    The stated pair is exact, so it is kept if it fits; slicing in xarray leaves it stale.
    """
    places = np.arange(len(centres)) + 0.5
    first, last = float(centres[0]), float(centres[-1])
    measured = (last - first) / (len(centres) - 1) if len(centres) > 1 else step
    rounding = float(np.spacing(np.abs(centres).max()))
    for size, start in ((step, edge), (measured, first - measured / 2)):
        if np.abs(start + size * places - centres).max() <= 1e-3 * abs(size) + rounding:
            return size, start
    return math.nan, math.nan
