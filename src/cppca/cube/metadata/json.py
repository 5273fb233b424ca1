"""Metadata as the JSON that a stream stores, with short spellings of the per-band lists."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cppca.cube.metadata.fields import FIELDS, NUMBER_LISTS, PER_BAND, float32_spelling, storable

_MAX_PATTERN = 200  # The format's limit on the length of a pattern of band names.


def to_json(fields: dict[str, Any]) -> str:
    """One JSON object, with a member for each field.

    A per-band list of equal numbers is that number, and {"float32": list} is a list to round
    to single precision. Flags are 0 and 1, a no-data value that is not finite is "nan", "inf"
    or "-inf", and regular band names are one pattern.
    """
    members = dict(fields)
    if flags := fields.get("good_bands"):
        members["good_bands"] = [int(flag) for flag in flags]
    for name in PER_BAND:
        if name != "band_names" and len(set(members.get(name, ()))) == 1:
            members[name] = members[name][0]
        elif name in NUMBER_LISTS and (short := float32_spelling(members.get(name, ()))):
            members[name] = min(members[name], {"float32": short}, key=lambda way: len(str(way)))
    if names := fields.get("band_names"):
        members["band_names"] = _pattern(names, fields.get("wavelengths")) or names
    if not math.isfinite(fields.get("nodata", 0)):
        members["nodata"] = str(fields["nodata"])
    return json.dumps(members, separators=(",", ":"))


def from_json(text: str | bytes, bands: int) -> dict[str, Any]:
    """Undo `to_json`. Members that make no sense raise a built-in error, or stay as they are."""
    fields = json.loads(text)
    if not isinstance(fields, dict) or fields.keys() - FIELDS.keys():
        raise ValueError(text)
    floats = FIELDS["wavelengths"][0]
    for name in PER_BAND:
        if isinstance(fields.get(name), int | float):
            fields[name] = [fields[name]] * bands
        elif name in NUMBER_LISTS and isinstance(fields.get(name), dict):
            given = floats(fields[name].get("float32", ""))
            fields[name] = [storable(value, np.dtype("float32")) for value in given]
    if fields.get("nodata") in ("nan", "inf", "-inf"):
        fields["nodata"] = float(fields["nodata"])
    if isinstance(names := fields.get("band_names"), str) and len(names) <= _MAX_PATTERN:
        fields["band_names"] = _names(names, bands, floats(fields.get("wavelengths") or ()))
    return fields


def _names(pattern: str, bands: int, wavelengths: Sequence[float] | None) -> tuple[str, ...]:
    """Band names from a pattern: {0} and {1} count bands from 0 and 1; {w} is the wavelength."""
    return tuple(
        pattern.replace("{0}", str(band))
        .replace("{1}", str(band + 1))
        .replace("{w}", str(wavelengths[band]) if wavelengths else "")
        for band in range(bands)
    )


def _pattern(names: tuple[str, ...], wavelengths: Sequence[float] | None) -> str | None:
    """The pattern that `_names` turns into these names, if there is one."""
    last = names[-1]
    if wavelengths and len(wavelengths) == len(names):
        last = last.replace(str(wavelengths[-1]), "{w}")
    else:
        wavelengths = None
    for first in (1, 0):
        pattern = last.replace(str(len(names) - 1 + first), f"{{{first}}}", 1)
        if len(pattern) <= _MAX_PATTERN and _names(pattern, len(names), wavelengths) == names:
            return pattern
    return None
