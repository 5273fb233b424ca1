"""Wavelengths, flags and the other per-band lists, however a file or a user spells them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from cppca.arrays import Array
from cppca.cube.metadata import Metadata
from cppca.cube.metadata.text import as_text, first_text, numbers, split_list
from cppca.errors import FileError, InputError

UNITS = r"nm|[uµμ]m|nanomet(?:er|re)s?|micromet(?:er|re)s?|microns?|cm-1"
_SUFFIX = r"(_nm|_um)?"
# The names of each list, in lower case with underscores.
_PATTERNS = {
    "wavelengths": (
        r"(?!good|bad)((\w*_)?wave_?lengths?(_3d|_values|_list)?|wls?|wvl|waves?|lambda"
        rf"|(band|wavelength)_?cent(er|re)s?){_SUFFIX}"
    ),
    "fwhm": rf"((\w*_)?fwhms?|band_?widths?){_SUFFIX}",
    "good_bands": r"good_wavelengths|good_bands?|bbl|bad_band_list",
    "scales": r"data_gain_values|band_scales?|scale_factors?|scales",
    "offsets": r"data_offset_values|band_offsets?|add_offsets?|offsets",
    "band_names": r"band_?names?|long_name",
}
_UNITS_KEYS = {"wavelength_units": r"(\w*_)?wavelengths?_units?", "fwhm_units": r"fwhms?_units?"}
_TIMES = re.compile(r"(?i)(?<![a-z])(t|time|frame|year|month|day|doy|date|z|depth)s?(?![a-z])")
# Numbers with no unit are taken for wavelengths only if they are those of optical sensors.
OPTICAL_NANOMETRES = (200, 20_000)
_YEARS = (1950, 2100)
#: Band numbers from 0 and (low, high) ranges in nm; or such a list as text: "0:5,1340-1445nm".
BandChoice: TypeAlias = str | int | Sequence[int | range | Sequence[float]] | Array

_ITEM = re.compile(r"(\d+)|(\d*):(\d*)|(\d+\.?\d*)(?:nm|[uµμ]m)?[-–](\d+\.?\d*)(nm|[uµμ]m)?")
_HOW = "give band numbers from 0 and ranges in nm, as in [0, 1, (1340, 1445)] or 0:2,1340-1445nm"


def normal_name(key: str) -> str:
    return re.sub(r"\W+", "_", key.strip().lower())


def field_of(key: str) -> str | None:
    """The field of Metadata that a list with this name would fill."""
    name = normal_name(key)
    return next((field for field in _PATTERNS if re.fullmatch(_PATTERNS[field], name)), None)


def take_bands(lists: dict[str, Any], bands: int, found: dict[str, Any]) -> None:
    """Move the per-band lists among some attributes into `found`, unless it has them already."""
    # Plain names come before those that qualify them, such as "solar wavelength".
    for key in sorted(lists, key=len):
        if field_of(key) not in found and (fields := read_list(key, lists[key], bands)):
            found |= fields
            del lists[key]
    for field, pattern in _UNITS_KEYS.items():
        for key in [key for key in lists if re.fullmatch(pattern, normal_name(key))]:
            stated = lists[key] if isinstance(lists[key], list) else [lists[key]]
            units = (first_text(*stated) or "").partition(";")[0].strip("{}\"' \t")
            if units and _is_uniform(stated) and found.setdefault(field, units) == units:
                del lists[key]


def in_one_unit(found: Mapping[str, Any]) -> dict[str, Any]:
    """Fields of Metadata, from those and "fwhm_units": widths take the unit of their centres."""
    fields = dict(found)
    units, own = fields.pop("fwhm_units", None), fields.get("wavelength_units")
    centres = np.array(fields.get("wavelengths") or ())
    if units in (None, own) or not (fields.get("fwhm") and centres.any()):
        return fields
    used = np.where(centres, centres, centres.max())
    # A width's share of its centre is the same in any unit, even in wavenumbers.
    nanometres = Metadata(wavelengths=tuple(used), wavelength_units=own).nanometres()
    one, two = Metadata(wavelengths=(1, 2), wavelength_units=units).nanometres() or (0, 0)
    if not (nanometres and one):
        raise FileError(f"The widths are in {units} and their centres in {own}; use one unit.")
    theirs = np.divide(nanometres, one) ** (1 if two > one else -1)
    if not np.allclose(theirs, used):
        fields["fwhm"] = [float(f"{width:.12g}") for width in fields["fwhm"] * used / theirs]
    return fields


def read_list(key: str, value: Any, bands: int) -> dict[str, Any]:
    """The fields of Metadata that one attribute or vector gives; none if it does not fit."""
    if (field := field_of(key)) is None:
        return {}
    if field == "band_names":
        if isinstance(value, str) and key != "long_name":
            value = _split_names(value, bands)
        fits = isinstance(value, list) and len(value) == bands
        return {field: ["" if name is None else as_text(name) for name in value]} if fits else {}
    spelled = re.sub(r"(np\.)?(array|float\d+|int\d+)\(|dtype=\S+", " ", as_text(value))
    unit = re.search(rf"(?<![a-z])({UNITS})\b", spelled, re.I)
    values = numbers(spelled.replace(unit[0], " ") if unit else spelled, bands)
    enough = all if field in ("scales", "offsets") else any
    if not values or not enough(map(math.isfinite, values)):
        return {}
    # A band that is not in use has no wavelength; PRISMA says so with 0, and others with NaN.
    values = [value if math.isfinite(value) else 0 for value in values]
    fields: dict[str, Any] = {field: [v != 0 for v in values] if field == "good_bands" else values}
    named = re.search(r"_(nm|um)$", normal_name(key))
    if field in ("wavelengths", "fwhm") and (stated := unit or named):
        fields[f"{field.removesuffix('s')}_units"] = stated[1]
    return fields


def wavelengths_in(names: Sequence[str]) -> dict[str, Any]:
    """The wavelengths that band names such as "Band 1 (450.5 nm)" or "Rrs_443" state."""
    number = r"(?<![\d.])(\d+(?:[.,]\d+)?)"
    stated = [re.search(rf"{number}[\s_]*({UNITS})(?![a-z])", name, re.I) for name in names]
    matches = [match for match in stated if match]
    if len(matches) == len(names) and len({match[2] for match in matches}) == 1:
        values = [float(match[1].replace(",", ".")) for match in matches]
        return {"wavelengths": values, "wavelength_units": matches[0][2]}
    bare = [re.fullmatch(rf"(?:[^\d]*|.*[_( :=]){number}\)?", name.strip()) for name in names]
    values = [float(match[1].replace(",", ".")) for match in bare if match]
    fits = len(values) == len(names) and are_wavelengths(values) and not names_a_time(names[0])
    return {"wavelengths": values} if fits else {}


def names_a_time(name: str) -> bool:
    """Whether a name speaks of a time or a depth, whose numbers may look like wavelengths."""
    return bool(_TIMES.search(name))


def are_wavelengths(values: Sequence[float]) -> bool:
    """Whether bare numbers are three or more optical wavelengths, and not just a count."""
    steps = np.diff(values)
    whole = all(float(value).is_integer() for value in values)
    if len(values) < 3 or not steps.all() or (whole and np.abs(steps).min() == 1):
        return False
    if _YEARS[0] <= min(values) and max(values) <= _YEARS[1]:
        return False
    low, high = OPTICAL_NANOMETRES
    factors = (1,) if whole else (1, 1000)  # Fractions may be micrometres.
    return any(low <= min(values) * factor and max(values) * factor <= high for factor in factors)


def by_key(per_band: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Each band's attributes as one list a key, with None where a band lacks it."""
    keys = dict.fromkeys(key for attributes in per_band for key in attributes)
    return {key: [attributes.get(key) for attributes in per_band] for key in keys}


def take_shared(lists: dict[str, list[Any]], keys: Sequence[str]) -> dict[str, Any]:
    """Remove those of these lists that have one value for all bands, and return the values."""
    return {key: lists.pop(key)[0] for key in keys if key in lists and _is_uniform(lists[key])}


def natural_key(name: str) -> list[object]:
    """Sorts "band 2" before "band 10"."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", name.lower())
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def series_name(name: str) -> str:
    """What numbered names have in common: "Lt_*" for "Lt_443". Sentinel-2 has a band "8A"."""
    return re.sub(r"[0-9]+(\.[0-9]+)?([aA](?![a-zA-Z]))?", "*", name)


def _split_names(text: str, count: int) -> list[str] | None:
    """The `count` names of a list, some perhaps empty, however they are parted."""
    inner = text.strip().strip("{}[]").strip()
    for names in (split_list(text), *map(inner.split, (",", "\n", ";", None))):
        if inner and len(names) == count:
            return [" ".join(name.split()) for name in names]
    return None


def _is_uniform(values: list[Any]) -> bool:
    return all(value == values[0] for value in values)


def with_bad_bands(metadata: Metadata, choice: BandChoice, n_bands: int) -> Metadata:
    """With these bands flagged bad, besides those that already are."""
    items: Any = choice if np.iterable(choice) else [choice]
    if isinstance(choice, str):
        texts = re.split(r"[\s,;]+", re.sub(r"\s+(?=[-–:nuµμ])|(?<=[-–:])\s+", "", choice.lower()))
        items = [_parse_item(text, metadata, n_bands) for text in texts if text]
    elif len(items := list(items)) == n_bands and all(type(i) in (bool, np.bool_) for i in items):
        items = np.flatnonzero(items)
    good = np.array(metadata.good_bands or [True] * n_bands)
    for band in (band for item in items for band in bands_in(item, metadata)):
        if isinstance(band, bool) or not isinstance(band, Integral) or int(band) < 0:
            raise InputError(f"The bad bands include {band!r:.40}; {_HOW}.")
        if int(band) >= n_bands:
            raise InputError(f"There is no band {band} among the cube's {n_bands}; {_HOW}.")
        good[int(band)] = False
    if not good.any():
        raise InputError("That would flag every band as bad; leave some good.")
    return replace(metadata, good_bands=tuple(good))


def bands_in(item: Any, metadata: Metadata) -> Sequence[Any]:
    """The band numbers that one item of a choice stands for. A range of nm has both its ends."""
    if isinstance(item, range | str) or not np.iterable(item):
        return item if isinstance(item, range) else [item]
    if not (limits := numbers(list(item), 2)):
        raise InputError(f"{item!r:.60} is not a range; give two wavelengths in nm.")
    if (centres := metadata.nanometres()) is None:
        raise InputError("The cube states no wavelengths; choose its bands by their numbers.")
    low, high = sorted(limits)
    if inside := [band for band, centre in enumerate(centres) if low <= round(centre, 6) <= high]:
        return inside
    raise InputError(
        f"No band lies between {low:g} and {high:g} nm; "
        f"give a range within {min(centres):g} to {max(centres):g} nm."
    )


def _parse_item(text: str, metadata: Metadata, n_bands: int) -> int | range | tuple[float, float]:
    """One item of a list. "a-b" with no unit is whichever of its two meanings fits the cube."""
    if not (found := _ITEM.fullmatch(text)):
        raise InputError(f"The bad bands include {text!r:.40}; {_HOW}.")
    band, start, stop, low, high, unit = found.groups()
    if not low:
        return int(band) if band else range(int(start or 0), int(stop or n_bands))
    if not unit and (low + high).isdecimal() and int(low) <= int(high) < n_bands:
        if any(int(low) <= centre <= int(high) for centre in metadata.nanometres() or ()):
            raise InputError(
                f"{text} could be band numbers or wavelengths; "
                f"write {low}:{int(high) + 1} or {text}nm."
            )
        return range(int(low), int(high) + 1)
    factor = 1 if unit in (None, "nm") else 1000
    return round(float(low) * factor, 6), round(float(high) * factor, 6)
