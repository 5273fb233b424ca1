"""What each field of Metadata may hold, and how a value is brought to that form."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from cppca.cube.axes import INTERLEAVE_ORDERS
from cppca.cube.metadata.attributes import plain

MEASURES = ("wavelengths", "fwhm", "scales", "offsets")
PER_BAND = (*MEASURES, "good_bands", "band_names")
MAPPINGS = ("rpcs", "attributes", "band_attributes", "variables", "envi", "tags")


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


def single_spelling(values: Iterable[float]) -> list[float] | None:
    """Shorter numbers that round to these in single precision, if that is where they came from."""
    exact = list(values)
    if any(storable(value, np.dtype("float32")) != value for value in exact):
        return None
    short = [float(str(np.float32(value))) for value in exact]
    return None if short == exact else short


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


def _flag(value: Any) -> bool:
    return bool(_valid(value, value in (0, 1)))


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
    _valid(terms, len(terms) == 6 or terms[6:] == (0, 0, 1))  # An Affine has nine.
    return terms[:6]


def _range(value: Any) -> tuple[Any, ...]:
    low, high = _each(lambda end: None if end is None else _finite_sample(end))(value)
    return low, high


def _point(value: Any) -> tuple[float, ...]:
    terms = _each(_finite)(value)
    return (*_valid(terms, len(terms) in (4, 5)), 0.0)[:5]


def _variable(value: Any) -> dict[str, Any]:
    members = _named(plain)(value)
    _valid(value, members.keys() <= {"value", "attributes"})
    _valid(value, isinstance(members.get("attributes", {}), dict))
    return members


FIELDS: dict[str, tuple[Callable[[Any], Any], str]] = {
    **dict.fromkeys(MEASURES, (_each(_finite), "a list of finite numbers")),
    **dict.fromkeys(
        ("wavelength_units", "crs", "coding"), (lambda value: _text(value) or None, "text")
    ),
    **dict.fromkeys(("envi", "rpcs"), (_named(_text), "a mapping of text to text")),
    **dict.fromkeys(("tags", "attributes"), (_named(plain), "a mapping of text to JSON values")),
    "band_attributes": (_named(_each(plain)), "a mapping of text to lists"),
    "variables": (_named(_variable), 'a mapping of text to {"value": ..., "attributes": {...}}'),
    "good_bands": (_each(_flag), "a list of True and False"),
    "band_names": (_each(_text), "a list of text"),
    "nodata": (_sample, "a number"),
    "missing_values": (lambda values: _each(_finite_sample)(values) or None, "finite numbers"),
    "valid_range": (_range, "two finite numbers, either of which may be None"),
    "reflectance_scale": (_finite, "a finite number"),
    "transform": (_transform, "six finite numbers"),
    "gcps": (lambda points: _each(_point)(points) or None, "a list of (row, col, x, y, z)"),
    "interleave": (lambda value: _valid(value, value in INTERLEAVE_ORDERS), "bsq, bil or bip"),
}
