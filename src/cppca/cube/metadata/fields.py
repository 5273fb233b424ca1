"""What each field of Metadata may hold, and how a stream spells it in JSON."""

import json
import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from cppca.cube.axes import INTERLEAVE_ORDERS
from cppca.cube.metadata.text import decode_text

NUMBER_LISTS = ("wavelengths", "fwhm", "scales", "offsets")
PER_BAND = (*NUMBER_LISTS, "good_bands", "band_names")
MAPPINGS = ("rpcs", "attributes", "band_attributes", "variables", "envi", "tags", "layout")
_MAX_DEPTH = 8  # A limit on the nesting of attributes, which may come from a damaged stream.
_MAX_PATTERN = 200  # The format's limit on the length of a pattern of band names.


def to_plain(value: Any, depth: int = 0) -> Any:
    """A library's value as standard JSON, or else a ValueError. Arrays of one become scalars."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufSUOT":
        value = value.item() if value.size == 1 else value.tolist()
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        value = value.encode(errors="surrogateescape")  # h5py escapes what is not UTF-8.
    if isinstance(value, bytes):
        value = value.decode() if value.isascii() else decode_text(value)
    if isinstance(value, str):
        return str(value.replace("\0", ""))
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**64):
        return value
    if depth < _MAX_DEPTH and isinstance(value, list | tuple):
        return [to_plain(item, depth + 1) for item in value]
    if depth < _MAX_DEPTH and isinstance(value, Mapping):
        return {to_plain(str(key)): to_plain(item, depth + 1) for key, item in value.items()}
    raise ValueError(value)


def storable(value: float | None, dtype: np.dtype[Any]) -> int | float | None:
    """`value` as a sample of `dtype` holds it, or None if none can."""
    if value is None:
        return None
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            stored = float(dtype.type(value))
        return stored if math.isfinite(stored) == math.isfinite(value) else None
    limits = np.iinfo(dtype)
    return int(value) if limits.min <= value <= limits.max and value == int(value) else None


def float32_spelling(values: Iterable[float]) -> list[float] | None:
    """Shorter decimals that round to the same float32 values; None if these are not float32."""
    given = list(values)
    if any(storable(value, np.dtype("float32")) != value for value in given):
        return None
    short = [float(str(np.float32(value))) for value in given]
    return None if short == given else short


def _valid(value: Any, condition: bool) -> Any:
    if not condition:
        raise ValueError(value)
    return value


def _sample(value: Any) -> int | float:
    _valid(value, isinstance(value, numbers.Real) and not isinstance(value, bool))
    if isinstance(value, numbers.Integral) and abs(int(value)) < 1 << 64:
        return int(value)
    # Always the same NaN object, so that equal metadata compares equal.
    return math.nan if math.isnan(value) else float(value)


def _finite_sample(value: Any) -> int | float:
    return _sample(_valid(value, math.isfinite(_sample(value))))


def _finite(value: Any) -> float:
    return float(_finite_sample(value))


def _text(value: Any) -> str:
    """Text that every format can store: valid Unicode without NUL."""
    return str(_valid(value, isinstance(value, str))).replace("\0", "").encode().decode()


def _each(convert: Callable[[Any], Any]) -> Callable[[Iterable[Any]], tuple[Any, ...]]:
    return lambda items: tuple(map(convert, _valid(items, not isinstance(items, str | Mapping))))


def _named(convert: Callable[[Any], Any]) -> Callable[[Any], dict[str, Any]]:
    def check(mapping: Any) -> dict[str, Any]:
        _valid(mapping, isinstance(mapping, Mapping))
        return {_text(key): convert(value) for key, value in mapping.items()}

    return check


def _transform(value: Any) -> tuple[float, ...]:
    terms = _each(_finite)(value)
    _valid(terms, len(terms) == 6 or terms[6:] == (0, 0, 1))  # rasterio's Affine has nine.
    return terms[:6]


def _range(value: Any) -> tuple[Any, ...]:
    low, high = _each(lambda end: None if end is None else _finite_sample(end))(value)
    return low, high


def _point(value: Any) -> tuple[float, ...]:
    terms = _each(_finite)(value)
    return (*_valid(terms, len(terms) in (4, 5)), 0.0)[:5]


def _variable(value: Any) -> dict[str, Any]:
    members = _named(to_plain)(value)
    _valid(value, members.keys() <= {"value", "attributes"})
    _valid(value, isinstance(members.get("attributes", {}), dict))
    return members


#: For each field: a function that converts a value or raises, and what the field expects.
FIELDS: dict[str, tuple[Callable[[Any], Any], str]] = {
    **dict.fromkeys(NUMBER_LISTS, (_each(_finite), "a list of finite numbers")),
    **dict.fromkeys(("wavelength_units", "crs", "coding"), (lambda v: _text(v) or None, "text")),
    **dict.fromkeys(("envi", "rpcs"), (_named(_text), "a mapping of text to text")),
    **dict.fromkeys(
        ("tags", "attributes", "layout"), (_named(to_plain), "a mapping of text to JSON values")
    ),
    "band_attributes": (_named(_each(to_plain)), "a mapping of text to lists"),
    "variables": (_named(_variable), 'a mapping of text to {"value": ..., "attributes": {...}}'),
    "good_bands": (_each(lambda v: bool(_valid(v, v in (0, 1)))), "a list of True and False"),
    "band_names": (_each(_text), "a list of text"),
    "nodata": (_sample, "a number"),
    "missing_values": (lambda values: _each(_finite_sample)(values) or None, "finite numbers"),
    "valid_range": (_range, "two finite numbers, either of which may be None"),
    "reflectance_scale": (_finite, "a finite number"),
    "transform": (_transform, "six finite numbers"),
    "gcps": (lambda points: _each(_point)(points) or None, "a list of (row, col, x, y, z)"),
    "interleave": (lambda value: _valid(value, value in INTERLEAVE_ORDERS), "bsq, bil or bip"),
}


def fields_to_json(fields: dict[str, Any]) -> str:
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


def fields_from_json(text: str | bytes, bands: int) -> dict[str, Any]:
    """The inverse. Members that make no sense raise a built-in error, or stay as they are."""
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
