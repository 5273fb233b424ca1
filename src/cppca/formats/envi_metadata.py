"""The descriptive keys of an ENVI header, to and from Metadata."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cppca.cube import crs, map_info
from cppca.cube.metadata import Metadata, storable
from cppca.cube.text import format_number, join_list, parse_floats, parse_number, split_list
from cppca.formats.envi_header import normal_key

_NUMBER_LISTS = {
    "wavelength": "wavelengths",
    "fwhm": "fwhm",
    "bbl": "good_bands",
    "data gain values": "scales",
    "data offset values": "offsets",
}
_CRS = "coordinate system string"
# Not a standard key: all six terms, when `map info` cannot hold them exactly.
_EXACT_TRANSFORM = "affine transform"


def to_metadata(
    header: Mapping[str, str], bands: int, dtype: np.dtype[Any], interleave: str
) -> Metadata:
    """A key that is not understood, such as a list of the wrong length, stays in `envi`."""
    rest = dict(header)
    found: dict[str, Any] = {}

    def take(key: str, name: str, value: Any) -> None:
        if value is not None:
            found[name] = value
            del rest[key]

    if "wavelengths" in rest and not rest.get("wavelength"):
        rest["wavelength"] = rest.pop("wavelengths")
    for key, name in _NUMBER_LISTS.items():
        values = parse_floats(rest.get(key, "").strip("{}").replace(",", " ").split())
        if values and len(values) == bands:
            take(key, name, [value != 0 for value in values] if key == "bbl" else values)
    if len(names := split_list(rest.get("band names", ""))) == bands:
        take("band names", "band_names", names)
    take("wavelength units", "wavelength_units", scalar(rest, "wavelength units") or None)
    nodata = parse_number(scalar(rest, "data ignore value"))
    take("data ignore value", "nodata", storable(Metadata(nodata=nodata).nodata, dtype))
    if factor := parse_floats([scalar(rest, "reflectance scale factor")]):
        take("reflectance scale factor", "reflectance_scale", factor[0])

    position = rest.get("map info", "")
    found["crs"] = map_info.parse_crs(position)
    take(_CRS, "crs", crs.shorten(rest.get(_CRS, "").strip("{}").replace("\n", "")) or None)
    found["transform"] = map_info.parse_transform(position)
    exact = parse_floats(split_list(rest.pop(_EXACT_TRANSFORM, "")))
    if exact and len(exact) == 6:
        # Other programs copy the key unchanged when they crop, which makes it stale.
        nearest = map_info.parse_transform(map_info.format_map_info(exact, None))
        if nearest and found["transform"] and np.allclose(nearest, found["transform"], 1e-12, 0):
            found["transform"] = exact
    return Metadata(interleave=interleave, envi=rest, **found)


def from_metadata(metadata: Metadata) -> dict[str, str]:
    header = {normal_key(key): value for key, value in metadata.envi.items() if normal_key(key)}
    if transform := metadata.transform:
        position = map_info.format_map_info(transform, metadata.crs, header.get("map info", ""))
        header["map info"] = position
        if map_info.parse_transform(position) != transform:
            header[_EXACT_TRANSFORM] = join_list(map(format_number, transform))
    if metadata.crs:
        header[_CRS] = f"{{{crs.to_wkt(metadata.crs)}}}"
    if metadata.nodata is not None:
        header["data ignore value"] = format_number(metadata.nodata)
    if metadata.reflectance_scale is not None:
        header["reflectance scale factor"] = format_number(metadata.reflectance_scale)
    if metadata.wavelength_units:
        header["wavelength units"] = metadata.wavelength_units
    for key, name in _NUMBER_LISTS.items():
        if values := getattr(metadata, name):
            header[key] = join_list(format_number(float(value)) for value in values)
    if names := metadata.band_names:
        header["band names"] = join_list(" ".join(n.replace(",", " ").split()) for n in names)
    return header


def scalar(header: Mapping[str, str], key: str) -> str:
    """A single value, without braces or a trailing comment; empty if the key is missing."""
    return header.get(key, "").partition(";")[0].strip("{} \t")
