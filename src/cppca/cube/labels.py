"""A cube's metadata as CF dimensions, coordinates and attributes, for NetCDF, Zarr and xarray."""

from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.cube.crs import to_wkt
from cppca.cube.metadata import Metadata

CONVENTIONS = {"Conventions": "CF-1.8"}


class Labels(NamedTuple):
    """The arguments of `xarray.DataArray(values, dims=..., coords=..., attrs=...)`.

    `attrs` describe stored values (`_FillValue`, `scale_factor`), as in a file not yet decoded.
    """

    dims: tuple[str, str, str]
    coords: dict[str, tuple[tuple[str, ...], Array, dict[str, Any]]]
    attrs: dict[str, Any]


def label(shape: tuple[int, ...], metadata: Metadata) -> Labels:
    """Label a (rows, cols, bands) cube: y, x, and wavelength if it has them or else band."""
    band = "wavelength" if metadata.wavelengths else "band"
    labels = Labels(("y", "x", band), {}, {})
    units = {"units": metadata.wavelength_units} if metadata.wavelength_units else {}
    for name, values, attributes in (
        ("wavelength", metadata.wavelengths, units),
        ("fwhm", metadata.fwhm, units),
        ("band_name", metadata.band_names, {}),
    ):
        if values:
            labels.coords[name] = (band,), np.array(values), dict(attributes)
    if metadata.good_bands:
        labels.coords["good_bands"] = (band,), np.array(metadata.good_bands, np.uint8), {}
    # CF has one scale and one offset for a whole variable, and tools apply whichever they find.
    uniform = all(len(set(values or ())) < 2 for values in (metadata.scales, metadata.offsets))
    for attribute, name, factors in (
        ("scale_factor", "band_scale", metadata.scales),
        ("add_offset", "band_offset", metadata.offsets),
    ):
        if factors and uniform:
            labels.attrs[attribute] = factors[0]
        elif factors:
            labels.coords[name] = (band,), np.array(factors), {}
    if metadata.reflectance_scale is not None:
        labels.attrs["reflectance_scale_factor"] = metadata.reflectance_scale
    if metadata.nodata is not None:
        labels.attrs["_FillValue"] = metadata.nodata
    _label_place(labels, shape, metadata)
    return labels


def _label_place(labels: Labels, shape: tuple[int, ...], metadata: Metadata) -> None:
    mapping = {}
    wkt = to_wkt(metadata.crs) if metadata.crs else ""
    if wkt:
        mapping = {"crs_wkt": wkt, "spatial_ref": wkt}
    if metadata.transform:
        a, b, c, d, e, f = metadata.transform
        mapping["GeoTransform"] = " ".join(map(str, (c, a, b, f, d, e)))
        if not (b or d):
            for name, size, step, edge, angle, unit in (
                ("y", shape[0], e, f, "latitude", "degrees_north"),
                ("x", shape[1], a, c, "longitude", "degrees_east"),
            ):
                attributes = {
                    "axis": name.upper(),
                    "standard_name": f"projection_{name}_coordinate",
                }
                if wkt.startswith("GEOG"):
                    attributes |= {"standard_name": angle, "units": unit}
                labels.coords[name] = (name,), edge + step * (np.arange(size) + 0.5), attributes
    if mapping:
        labels.coords["spatial_ref"] = (), np.array(0, np.int32), mapping
        labels.attrs["grid_mapping"] = "spatial_ref"
