"""A cube's metadata as CF dimensions, coordinates and attributes, for NetCDF, Zarr and xarray."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cppca.arrays import Array
from cppca.cube.metadata import Metadata, crs
from cppca.cube.metadata.attributes import numbers
from cppca.cube.metadata.checks import single_spelling
from cppca.errors import require

CONVENTIONS = {"Conventions": "CF-1.8"}
CODING = "cppca_coding"
#: Where a slice of a labelled array came from, for positions that y and x cannot express.
PIXEL_INDICES = ("pixel_row", "pixel_col")
#: The wavelengths as the source gave them, where they would not serve as an index.
STATED_WAVELENGTHS = "stated_wavelength"

Coordinates: TypeAlias = dict[str, tuple[tuple[str, ...], Any, dict[str, Any]]]


class Labels(NamedTuple):
    """The arguments of `xarray.DataArray(values, dims=..., coords=..., attrs=...)`.

    `attrs` describe stored values (`_FillValue`, `scale_factor`), as in a file not yet decoded.
    """

    dims: tuple[str, str, str]
    coords: Coordinates
    attrs: dict[str, Any]


def load_pyproj() -> Any:
    return require("pyproj", extra="xarray", purpose="A coordinate system in the CF conventions")


def spell(system: Any) -> str:
    """A pyproj CRS in the older WKT, which every format takes, unless that lacks its projection."""
    with suppress(load_pyproj().exceptions.CRSError):
        return str(system.to_wkt("WKT1_GDAL", output_axis_rule=True) or system.to_wkt())
    return str(system.to_wkt())


def label(shape: tuple[int, ...], metadata: Metadata) -> Labels:
    """Label a (rows, cols, bands) cube: y, x, and wavelength if it has them or else band."""
    band = "wavelength" if metadata.wavelengths else "band"
    attributes = {key: v for key, v in metadata.cf_attributes().items() if v is not None}
    labels = Labels(("y", "x", band), {}, attributes)
    units = {"units": metadata.wavelength_units} if metadata.wavelength_units else {}
    for name, values in (("wavelength", metadata.wavelengths), ("fwhm", metadata.fwhm)):
        if values:
            labels.coords[name] = (band,), _as_given(values), dict(units)
    if metadata.wavelengths and (index := _index(labels.coords[band][1])) is not None:
        labels.coords[STATED_WAVELENGTHS] = labels.coords[band]
        labels.coords[band] = (band,), index, dict(units)
    if metadata.band_names:
        labels.coords["band_name"] = (band,), np.array(metadata.band_names), {}
    if metadata.good_bands:
        labels.coords["good_bands"] = (band,), np.array(metadata.good_bands, np.uint8), {}
    # CF has one scale and one offset for a whole variable, and tools apply whichever they find.
    uniform = all(len(set(values or ())) < 2 for values in (metadata.scales, metadata.offsets))
    packing = _as_given([*(metadata.scales or [1])[:1], *(metadata.offsets or [0])[:1]])
    for attribute, name, factors, factor in (
        ("scale_factor", "band_scale", metadata.scales, packing[0]),
        ("add_offset", "band_offset", metadata.offsets, packing[1]),
    ):
        if factors and uniform:
            labels.attrs[attribute] = factor
        elif factors:
            labels.coords[name] = (band,), np.array(factors), {}
    for key, value in (
        ("reflectance_scale_factor", metadata.reflectance_scale),
        ("_FillValue", metadata.nodata),
        (CODING, metadata.coding),
    ):
        if value is not None:
            labels.attrs[key] = value
    if metadata.wavelength_units and not metadata.wavelengths:
        labels.attrs["wavelength_units"] = metadata.wavelength_units
    _label_place(labels, shape, metadata)
    return labels


def upright_axes(shape: tuple[int, ...]) -> Coordinates:
    """Coordinates for a cube with no place: GDAL turns NetCDF upside down unless y decreases."""
    return {
        "y": (("y",), -0.5 - np.arange(shape[0]), {"axis": "Y"}),
        "x": (("x",), 0.5 + np.arange(shape[1]), {"axis": "X"}),
    }


def is_rotated(metadata: Metadata) -> bool:
    return bool(metadata.transform and (metadata.transform[1] or metadata.transform[3]))


def _as_given(values: Sequence[float]) -> Array:
    """In single precision if the source's were, so that xarray selects and unpacks them alike."""
    return np.array(values, np.float32 if single_spelling(values) else float)


def _index(wavelengths: Array) -> Array | None:
    """Ordered stand-ins for the 0 of unused bands, which would break selecting by wavelength.

    Those at either end lie far out, so that they are never the nearest to a real wavelength.
    """
    used, steps = np.flatnonzero(wavelengths), np.diff(wavelengths)
    if not 1 < len(used) < len(wavelengths) or (steps > 0).all() or (steps < 0).all():
        return None
    known, bands = wavelengths[used], np.arange(len(wavelengths))
    index = np.interp(bands, used, known)
    direction = np.sign(known[-1] - known[0])
    for outside, side in ((used[0] - bands, -direction), (bands - used[-1], direction)):
        index += side * np.maximum(outside, 0) * np.abs(known).max()
    return np.asarray(index, wavelengths.dtype)


def _label_place(labels: Labels, shape: tuple[int, ...], metadata: Metadata) -> None:
    mapping, axes = _grid_mapping(metadata.crs) if metadata.crs else ({}, {})
    if metadata.transform:
        a, b, c, d, e, f = metadata.transform
        mapping["GeoTransform"] = " ".join(map(str, (c, a, b, f, d, e)))
        for name, size, step, edge in (("y", shape[0], e, f), ("x", shape[1], a, c)):
            usual = {"axis": name.upper(), "standard_name": f"projection_{name}_coordinate"}
            centres = edge + step * (np.arange(size) + 0.5)
            if not is_rotated(metadata):
                labels.coords[name] = (name,), centres, axes.get(name.upper(), usual)
    if metadata.gcps:  # As rioxarray spells these two.
        features = [
            {
                "type": "Feature",
                "properties": {"id": str(number), "info": "", "row": row, "col": column},
                "geometry": {"type": "Point", "coordinates": place},
            }
            for number, (row, column, *place) in enumerate(metadata.gcps, 1)
        ]
        mapping["gcps"] = json.dumps({"type": "FeatureCollection", "features": features})
    if metadata.rpcs:
        terms = {key.lower(): numbers(value) or [] for key, value in metadata.rpcs.items()}
        mapping["rpcs"] = json.dumps({k: v[0] if len(v) == 1 else v for k, v in terms.items()})
    if is_rotated(metadata) or metadata.gcps or metadata.rpcs:
        for name, dimension, size in zip(PIXEL_INDICES, labels.dims, shape, strict=False):
            labels.coords[name] = (dimension,), np.arange(size, dtype=np.int32), {}
    if mapping:
        labels.coords["spatial_ref"] = (), np.array(0, np.int32), mapping
        labels.attrs["grid_mapping"] = "spatial_ref"


def _grid_mapping(text: str) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The attributes of a coordinate system's grid mapping, and those of its "X" and "Y" axes."""
    pyproj = load_pyproj()
    try:
        system = pyproj.CRS(text)
    except pyproj.exceptions.CRSError as error:
        raise crs.unknown(text) from error
    wkt = text if "[" in text else spell(system)
    axes = {axis["axis"]: axis for axis in system.cs_to_cf() if "standard_name" in axis}
    return system.to_cf() | {"crs_wkt": wkt, "spatial_ref": wkt}, axes
