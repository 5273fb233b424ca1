"""The descriptive keys of an ENVI header, to and from Metadata."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cppca.cube.companions import Companion
from cppca.cube.metadata import Metadata
from cppca.cube.metadata.attributes import as_text, number
from cppca.cube.metadata.checks import storable
from cppca.cube.metadata.text import format_number, join_list
from cppca.cube.metadata.window import SPATIAL_KEYS
from cppca.formats.bands import describe_bands, field_of
from cppca.formats.envi.header import LAYOUT_KEYS, PACKING_KEYS, normal_key
from cppca.formats.envi.position import put_position, take_position
from cppca.formats.text_attributes import flatten, take_values

_NUMBER_LISTS = {
    "wavelength": "wavelengths",
    "fwhm": "fwhm",
    "bbl": "good_bands",
    "data gain values": "scales",
    "data offset values": "offsets",
}
_STANDARD_LISTS = (*_NUMBER_LISTS, "wavelengths", "band names")
_NODATA = "data ignore value"
# The header's names for the keys that `flatten` makes.
_RENAMED = {
    "reflectance_scale_factor": "reflectance scale factor",
    "cppca_coding": "cppca coding",
    "missing_value": "missing value",
    "valid_range": "valid range",
    "valid_min": "valid min",
    "valid_max": "valid max",
    "flag_values": "flag values",
    "units": "data units",
}
# Another format's attribute of such a name would change how the header is read.
_MEANINGFUL = (*LAYOUT_KEYS, *PACKING_KEYS, *SPATIAL_KEYS, *_NUMBER_LISTS, _NODATA, "file type")


def to_metadata(header: Mapping[str, str], bands: int, dtype: np.dtype[Any], name: str) -> Metadata:
    """A key that is not understood, such as a list of the wrong length, stays in `envi`."""
    rest = {key: value for key, value in header.items() if key not in LAYOUT_KEYS}
    if rest.get("file type", "").lower() in ("envi standard", "tiff"):
        del rest["file type"]
    # Other names for the lists are understood, but are kept; and none of them rescales the cube.
    others = {k: v for k, v in rest.items() if field_of(k) and k not in _STANDARD_LISTS}
    rest = {key: value for key, value in rest.items() if key not in others}
    usable = {key: v for key, v in others.items() if field_of(key) not in ("scales", "offsets")}
    found = describe_bands([rest, usable], bands) | take_position(rest, name)
    rest |= others
    stated = Metadata(nodata=number({"": scalar(rest, _NODATA)}, "")).nodata
    if (nodata := storable(stated, dtype)) is not None:
        del rest[_NODATA]
    keys = {key: scalar(rest, ours) for key, ours in _RENAMED.items() if rest.get(ours)}
    given = list(keys)
    attributes = {"units": keys.pop("units")} if "units" in keys else {}
    found |= take_values(keys, nodata)
    for key in given - keys.keys():
        del rest[_RENAMED[key]]
    return Metadata(nodata=nodata, attributes=attributes, envi=rest, **found)


def from_metadata(
    metadata: Metadata, companions: Mapping[str, Companion]
) -> tuple[dict[str, str], list[str]]:
    """A header's descriptive keys, and what it cannot hold."""
    header = {normal_key(key): value for key, value in metadata.envi.items() if normal_key(key)}
    left_out = put_position(header, metadata)
    keys, per_band, arrays = flatten(metadata, companions, metadata.tags)
    for key, value in (keys | {key: _names(row) for key, row in per_band.items()}).items():
        ours = _RENAMED.get(key) or normal_key(key) or "_"
        taken = ours in _MEANINGFUL or (ours in header and key not in _RENAMED)
        header[f"source {ours}" if taken else ours] = value
    if metadata.nodata is not None:
        header[_NODATA] = format_number(metadata.nodata)
    if metadata.wavelength_units:
        header["wavelength units"] = metadata.wavelength_units
    for key, name in _NUMBER_LISTS.items():
        if values := getattr(metadata, name):
            header[key] = as_text(values)
    if metadata.band_names:
        header["band names"] = _names(metadata.band_names)
    return header, left_out + [f"the array {name}" for name in arrays]


def scalar(header: Mapping[str, str], key: str) -> str:
    """A single value, without braces or a trailing comment; empty if the key is missing."""
    return header.get(key, "").partition(";")[0].strip("{} \t")


def _names(names: Any) -> str:
    return join_list(" ".join(name.replace(",", " ").split()) for name in names)
