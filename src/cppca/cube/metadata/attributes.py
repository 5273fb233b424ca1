"""Attributes as JSON values, and the ones that mark samples as invalid."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from cppca.cube.metadata.text import decode_text, format_number, join_list, parse_list

#: JSON has no such numbers, so they travel as text.
NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
#: The attributes whose values are samples, and so have the samples' type.
SAMPLE_VALUED = (
    "_FillValue",
    "missing_value",
    "valid_range",
    "valid_min",
    "valid_max",
    "flag_values",
    "flag_masks",
)
_MAX_DEPTH = 8


def plain(value: Any, depth: int = 0) -> Any:
    """A library's value as standard JSON, or else a ValueError. An array of one is its item."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufSUOT":
        value = value.item() if value.size == 1 else value.tolist()
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        value = value.encode(errors="surrogateescape")  # h5py's spelling of other encodings.
    if isinstance(value, bytes):
        value = value.decode() if value.isascii() else decode_text(value)
    if isinstance(value, str):
        return str(value.replace("\0", ""))
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**64):
        return value
    if depth < _MAX_DEPTH and isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if depth < _MAX_DEPTH and isinstance(value, Mapping):
        return {plain(str(key)): plain(item, depth + 1) for key, item in value.items()}
    raise ValueError(value)


def plain_attributes(attributes: Mapping[Any, Any]) -> dict[str, Any]:
    """Those of the attributes that JSON can hold."""
    kept: dict[str, Any] = {}
    for key, value in attributes.items():
        with suppress(ValueError):
            kept |= plain({key: value})
    return kept


def numbers(value: Any, count: int | None = None) -> list[int | float] | None:
    """The numbers that a JSON value holds or spells; None unless there are `count`."""
    return None if value is None or isinstance(value, dict) else parse_list(as_text(value), count)


def number(attributes: Mapping[str, Any], *names: str) -> int | float | None:
    """The first of these attributes that is one number."""
    return next((found[0] for name in names if (found := numbers(attributes.get(name), 1))), None)


def text(*values: Any) -> str | None:
    """The first of these values that is text, and not empty."""
    return next((value for value in values if value and isinstance(value, str)), None)


def as_text(value: Any) -> str:
    """A JSON value as a header or a tag spells it."""
    if isinstance(value, list | tuple):
        return join_list(map(as_text, value))
    return format_number(value + 0) if isinstance(value, int | float) else str(value)


def flattened(attributes: Mapping[str, Any]) -> dict[str, str]:
    """Attributes as text. Those of a group are named "group#key", as GDAL names them."""
    flat: dict[str, str] = {}
    for key, value in attributes.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}#{name}": item for name, item in flattened(value).items()}
        elif value is not None:
            flat[key] = as_text(value)
    return flat


def take_invalid(attributes: dict[str, Any], nodata: float | None) -> dict[str, Any]:
    """The `missing_values` and `valid_range` that CF attributes give.

    Those that `spell_invalid` would write again are removed.
    """
    flags = (numbers(attributes.get(key)) or () for key in ("missing_value", "flag_values"))
    others = [v for v in dict.fromkeys(chain(*flags)) if v != nodata and math.isfinite(v)]
    low, high = number(attributes, "valid_min"), number(attributes, "valid_max")
    limits = numbers(attributes.get("valid_range"), 2) or (low, high)
    bounds = [value if value is not None and math.isfinite(value) else None for value in limits]
    found = {
        "missing_values": others or None,
        "valid_range": None if bounds == [None, None] else bounds,
    }
    for key, value in spell_invalid(**found).items():
        if numbers(attributes.get(key)) == numbers(value):
            del attributes[key]
    return found


def spell_invalid(missing_values: Any, valid_range: Any) -> dict[str, Any]:
    """The CF attributes for these fields of Metadata."""
    low, high = valid_range or (None, None)
    spelled = {"missing_value": missing_values and list(missing_values)}
    if low is None or high is None:
        spelled |= {"valid_min": low, "valid_max": high}
    else:
        spelled["valid_range"] = [low, high]
    return {key: value for key, value in spelled.items() if value is not None}
