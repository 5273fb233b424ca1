"""A container's variable as a cube, with all that the file says about it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cppca.cube.axes import Order, names_an_image
from cppca.cube.cube import Cube
from cppca.cube.metadata import Metadata
from cppca.cube.metadata.attributes import number, plain, take_invalid, text
from cppca.cube.stored import StoredCube
from cppca.formats.bands import (
    are_wavelengths,
    by_key,
    describe_bands,
    field_of,
    read_list,
    take_shared,
)
from cppca.formats.containers.find_companions import gather
from cppca.formats.containers.find_cube import find_order, is_spectral
from cppca.formats.containers.labels import CODING, CONVENTIONS, STATED_WAVELENGTHS
from cppca.formats.containers.position import take_place
from cppca.formats.containers.variables import Container, Variable

_NODATA = ("_FillValue", "nodata", "NoDataValue", "Data_Ignore_Value", "data_ignore_value")
_REFLECTANCE_SCALE = ("reflectance_scale_factor", "Scale_Factor")
_LIMITS = ("valid_range", "valid_min", "valid_max")
# These describe how the source was laid out or made, and would be untrue of a copy.
_LAYOUT_KEYS = ("coordinates", "_ARRAY_DIMENSIONS", "MATLAB_class", "GDAL")
_WRITTEN_AS = {"wavelengths": "wavelength", "fwhm": "fwhm", "good_bands": "good_bands"}


def open_cube(
    path: Path,
    variable: Variable,
    container: Container,
    axes: str | Sequence[str] | None,
    **known: Any,
) -> Cube:
    """Open a variable. `known` are the fields of its metadata that the caller has found."""
    variable = variable.squeezed(3)
    if len(variable.shape) == 2 and not axes and names_an_image(variable.dimensions):
        variable = variable.viewed([0, 1, None])  # One band, and not a table of spectra.
    order = find_order(variable, container, axes)
    cube = StoredCube(variable.store, order, files=[path], chunks=variable.store.chunks)
    return describe(cube, variable, order, container, **known)


def describe(
    cube: Cube, variable: Variable, order: Order, container: Container, **known: Any
) -> Cube:
    """Give a cube the metadata and companions that its container holds."""
    bands = cube.shape[2]
    own = {variable.name, *(member.name for member in variable.members)}
    # The variables in the cube's own group come first.
    others = [other for other in container.variables if other.name not in own]
    others.sort(key=lambda other: other.group != variable.group)
    groups = {name: dict(found) for name, found in container.groups.items()}
    per_band = by_key([member.attributes for member in variable.members])
    attributes = dict(variable.attributes) | take_shared(per_band)
    names = variable.dimensions or ("",) * len(order)

    found = _take_values(attributes, per_band, cube)
    described = _take_vectors(others, names[order[-1]], bands, found)
    if variable.members:
        found["band_names"] = [member.leaf for member in variable.members]
    above = [groups[name] for name in sorted(groups)[::-1] if variable.name.startswith(name)]
    found = describe_bands([per_band, attributes, *above], bands, **found | known)
    if not cube.flat:
        found = take_place(attributes, [names[axis] for axis in order[:2]], others) | found
    tags = groups.pop("", {})
    tags = {key: value for key, value in tags.items() if CONVENTIONS.get(key) != value}
    for kept in (attributes, tags, *groups.values()):
        for key in _LAYOUT_KEYS:
            kept.pop(key, None)
    tags |= {name: kept for name, kept in groups.items() if kept}
    metadata = Metadata(**found, attributes=attributes, band_attributes=per_band, tags=tags)
    cube.metadata = replace(metadata, variables=described).checked_for(bands, cube.dtype)
    gather(cube, variable, order, others)
    cube.left_out = (*container.left_out, *cube.left_out)
    return cube


def _take_values(
    attributes: dict[str, Any], per_band: dict[str, list[Any]], cube: Cube
) -> dict[str, Any]:
    """What the attributes say about the stored values: which are invalid, and their scale."""

    def take(*keys: str) -> int | float | None:
        key = next((key for key in keys if number(attributes, key) is not None), None)
        return None if key is None else number({key: attributes.pop(key)}, key)

    nodata = take(*_NODATA)
    fills = [number({"": fill}, "") for fill in per_band.pop("_FillValue", ())]
    if flags := [fill for fill in fills if fill is not None]:
        nodata, attributes["missing_value"] = flags[0], list(dict.fromkeys(flags[1:]))
    if nodata is None:
        nodata = number(attributes, "missing_value")
    found: dict[str, Any] = {"nodata": nodata, "reflectance_scale": take(*_REFLECTANCE_SCALE)}
    for name, key in (("scales", "scale_factor"), ("offsets", "add_offset")):
        if (value := take(key)) is not None and np.isfinite(value):
            found[name] = [value] * cube.shape[2]
    # Some files give the limits of packed integers in physical units, which no sample is in.
    limits = [attributes.get(key) for key in _LIMITS]
    limits = [end for limit in limits for end in (limit if isinstance(limit, list) else [limit])]
    physical = "scales" in found and cube.dtype.kind != "f" and float in map(type, limits)
    unusable = {key: attributes.pop(key) for key in _LIMITS if physical and key in attributes}
    found |= take_invalid(attributes, nodata)
    attributes |= unusable
    return found | {"coding": text(attributes.pop(CODING, None))}


def _take_vectors(
    others: list[Variable], dimension: str, bands: int, found: dict[str, Any]
) -> dict[str, Any]:
    """Move the per-band vectors that are fields of Metadata into `found`.

    Returns what else those vectors say of themselves, for the field `variables`.
    """
    described: dict[str, Any] = {}
    vectors = [v for v in others if (v.size == bands and v.rank < 2) or bands in v.shape[:1]]
    vectors.sort(key=lambda v: (dimension not in v.dimensions, v.leaf != STATED_WAVELENGTHS))
    for vector in vectors:
        values: Any = None
        if vector.is_real and vector.size == bands:
            values = vector.physical().tolist()
        elif vector.is_text and vector.rank < 3:
            with suppress(ValueError):
                values = plain(vector.texts().ravel().tolist())
        key = vector.leaf
        if is_spectral(vector) and field_of(key) is None:
            key = "wavelength"
        elif key == dimension and field_of(key) is None and values:
            key = "band_names" if vector.is_text else "wavelength" * are_wavelengths(values)
        field = field_of(key)
        if field == "wavelengths" and vector.leaf == dimension and _replaced(dimension, vectors):
            others.remove(vector)
        if field in found or not (fields := read_list(key, values, bands) if values else {}):
            continue
        found |= fields
        others[:] = [other for other in others if other is not vector]
        extra = {key: value for key, value in vector.attributes.items() if key not in _LAYOUT_KEYS}
        for key in ("_FillValue", "scale_factor", "add_offset"):
            extra.pop(key, None)
        units = text(*(extra.get(key) for key in ("units", "Units", "unit")))
        if field == "wavelengths" and units:
            found["wavelength_units"] = units
        extra = {k: v for k, v in extra.items() if not (field == "wavelengths" and v == units)}
        if extra and field in _WRITTEN_AS:
            described[_WRITTEN_AS[field]] = {"attributes": extra}
    return described


def _replaced(dimension: str, vectors: Sequence[Variable]) -> bool:
    """Whether the band coordinate is only an index, with the true wavelengths beside it."""
    return dimension != STATED_WAVELENGTHS and STATED_WAVELENGTHS in (v.leaf for v in vectors)
