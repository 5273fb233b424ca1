"""Between Metadata and the attributes of a file, whatever its format.

Every reader hands what its file says to `describe`. Writers go the other way with
`cf_attributes`, or with `flatten` if they hold only keys and text.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.companions import VALIDITY, Companion
from cppca.cube.metadata import Metadata
from cppca.cube.metadata.text import as_text, first_text, flattened, number, numbers
from cppca.formats.bands import in_one_unit, take_bands, wavelengths_in

CODING, REFLECTANCE_SCALE = "cppca_coding", "reflectance_scale_factor"
PACKING = {"scales": "scale_factor", "offsets": "add_offset"}
_LIMITS = ("valid_range", "valid_min", "valid_max")
#: The attributes that stand for fields of Metadata in formats that have no place for them.
VALUE_KEYS = (REFLECTANCE_SCALE, CODING, "missing_value", *_LIMITS, "flag_values")
#: The attributes whose values are samples, and so have the samples' type.
SAMPLE_VALUED = ("_FillValue", "missing_value", *_LIMITS, "flag_values", "flag_masks")
NODATA = re.compile(r"_?fill_?value|(exact_)?no_?data(_?val(ue)?s?)?|data_ignore_value", re.I)
_WINDOW = re.compile(r"band.window.\d+.nanometers$", re.I)
PIXEL_TOLERANCE = 1e-3  # How far a coordinate may be off its grid, since they are often rounded.
_FLOAT32_TOLERANCE = 1e-7


def describe(
    bands: int,
    dtype: np.dtype[Any],
    known: dict[str, Any],
    attributes: dict[str, Any],
    per_band: dict[str, list[Any]],
    elsewhere: Sequence[dict[str, Any]],
) -> Metadata:
    """Interpret what a file says of its cube, and remove from each mapping what is understood.

    `known` are fields of Metadata that the format states outright, or only passes on. The cube's
    `attributes` have their CF names, and `per_band` has a list for each attribute of its bands.
    `elsewhere` are further mappings that may hold per-band lists, the most trusted first.
    """

    def take(*keys: str) -> int | float | None:
        key = next((key for key in keys if number(attributes, key) is not None), None)
        return None if key is None else number({key: attributes.pop(key)}, key)

    # The first band's fill is the no-data value, and those of the others are missing values.
    fills = [v for fill in per_band.pop("_FillValue", ()) for v in numbers(fill, 1) or ()]
    for key in sorted(filter(NODATA.fullmatch, attributes), key=lambda key: key != "_FillValue"):
        if marks := numbers(attributes[key]):
            fills += marks
            del attributes[key]
    nodata = fills[0] if fills else None
    found: dict[str, Any] = {"nodata": nodata, "coding": first_text(attributes.pop(CODING, None))}
    if math.isfinite(number(attributes, REFLECTANCE_SCALE, "Scale_Factor") or 0):
        found["reflectance_scale"] = take(REFLECTANCE_SCALE, "Scale_Factor")
    for name, key in PACKING.items():
        if (value := take(key)) is not None and math.isfinite(value):
            found[name] = [value] * bands
    # Some files give the limits of packed integers in physical units, which no sample is in.
    limits = {key: attributes[key] for key in _LIMITS if key in attributes}
    ends = [end for v in limits.values() for end in (v if isinstance(v, list) else [v])]
    physical = "scales" in found and dtype.kind != "f" and float in map(type, ends)
    unusable = {key: attributes.pop(key) for key in limits if physical}
    found |= _take_invalid(attributes, nodata, fills) | known
    attributes |= unusable
    for lists in (per_band, attributes, *elsewhere):
        take_bands(lists, bands, found)
    if "wavelengths" not in found and found.get("band_names"):
        found |= wavelengths_in(found["band_names"])
    metadata = Metadata(**in_one_unit(found), attributes=attributes, band_attributes=per_band)
    return _flag_windows(metadata, [attributes, *elsewhere]).checked_for(bands, dtype)


def completed(metadata: Metadata, other: Metadata) -> Metadata:
    """With the fields that it lacks taken from `other`."""
    return Metadata(**other.present() | metadata.present())


def cf_attributes(metadata: Metadata) -> dict[str, Any]:
    """`attributes`, with `missing_values` and `valid_range` as the CF conventions say them."""
    spelled = _spell_invalid(metadata.missing_values, metadata.valid_range)
    # The source's own spelling is kept, if it says the same.
    same = _spell_invalid(**_take_invalid(dict(metadata.attributes), metadata.nodata)) == spelled
    return dict(metadata.attributes) | ({} if same else spelled)


def flatten(
    metadata: Metadata, companions: Mapping[str, Companion], tags: Mapping[str, Any]
) -> tuple[dict[str, str], dict[str, list[str]], dict[str, Companion]]:
    """Text for the whole file, a list of text for each key of the bands, and the other arrays.

    `tags` are those of the metadata's that have no other place in the format.
    """
    keys = flattened(tags)
    for key, value in flattened(cf_attributes(metadata)).items():
        keys[f"cube#{key}" if key in keys else key] = value
    for name, entry in metadata.variables.items():
        keys |= flattened({name: entry.get("value")}) | flattened({name: entry.get("attributes")})
    keys |= flattened({REFLECTANCE_SCALE: metadata.reflectance_scale, CODING: metadata.coding})
    lists, arrays = dict(metadata.band_attributes), {}
    lists.pop(VALIDITY, None)  # It is a guess, which the reader makes again.
    for name, companion in companions.items():
        if is_implied(companion, metadata):
            continue
        if companion.dims == ("bands",):
            lists[name] = np.asarray(companion.values[:]).tolist()
            keys |= flattened({name: companion.attributes})
        else:
            arrays[name] = companion
    per_band = {key: ["" if v is None else as_text(v) for v in row] for key, row in lists.items()}
    return keys, per_band, arrays


def counts_pixels(values: Array) -> bool:
    """Whether a vector only numbers its items, up or down, from 0, 0.5 or 1."""
    first = abs(float(values[0]))
    return first in (0, 0.5, 1) and np.array_equal(np.abs(values), first + np.arange(len(values)))


def _flag_windows(metadata: Metadata, mappings: Sequence[Mapping[str, Any]]) -> Metadata:
    """Flag the bands in NEON's windows of water vapour, unless the file has flags of its own."""
    stated = (v for found in mappings for key, v in found.items() if _WINDOW.search(key))
    windows, centres = list(filter(None, (numbers(v, 2) for v in stated))), metadata.nanometres()
    if metadata.good_bands or not (windows and centres):
        return metadata
    good = tuple(not any(low <= centre <= high for low, high in windows) for centre in centres)
    return replace(metadata, good_bands=good)


def is_implied(companion: Companion, metadata: Metadata) -> bool:
    """Whether it only numbers an axis, or holds the places that the transform gives."""
    if companion.dims not in (("rows",), ("cols",), ("bands",)):
        return False
    values = np.asarray(companion.values[:])
    if not metadata.transform or companion.dims == ("bands",):
        return counts_pixels(values)
    a, _, c, _, e, f = metadata.transform
    step, edge = (e, f) if companion.dims == ("rows",) else (a, c)
    centres = edge + step * (np.arange(len(values)) + 0.5)
    on_grid = np.allclose(values, centres, _FLOAT32_TOLERANCE, PIXEL_TOLERANCE * abs(step))
    return on_grid or counts_pixels(values)


def _take_invalid(
    attributes: dict[str, Any], nodata: float | None, fills: Sequence[float] = ()
) -> dict[str, Any]:
    """`missing_values` and `valid_range`. Attributes that `_spell_invalid` repeats are removed."""
    missing, flags = (numbers(attributes.get(k)) or () for k in ("missing_value", "flag_values"))
    marks = dict.fromkeys([*missing, *flags, *fills])
    others = [value for value in marks if value != nodata and math.isfinite(value)]
    low, high = number(attributes, "valid_min"), number(attributes, "valid_max")
    limits = numbers(attributes.get("valid_range"), 2) or (low, high)
    ends = [value if value is not None and math.isfinite(value) else None for value in limits]
    found = {"missing_values": others, "valid_range": None if ends == [None, None] else ends}
    for key, value in _spell_invalid(**found).items():
        if numbers(attributes.get(key)) == numbers(value):
            del attributes[key]
    return found


def _spell_invalid(missing_values: Any, valid_range: Any) -> dict[str, Any]:
    """The CF attributes for these fields of Metadata."""
    low, high = ends = list(valid_range or (None, None))
    limits = {"valid_min": low, "valid_max": high} if None in ends else {"valid_range": ends}
    spelled = {"missing_value": list(missing_values or ()) or None, **limits}
    return {key: value for key, value in spelled.items() if value is not None}
