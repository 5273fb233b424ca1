"""Numbers, lists and attributes as headers and tags spell them."""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

# Likeliest first. Left to itself, a detector takes the "µm" of a short text for Chinese.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_INTEGER = re.compile(r"[+-]?\d{1,40}")  # Longer ones fit no data type, and are read as floats.


def decode_text(data: bytes) -> str:
    """The text of a file, in whichever encoding it was saved, without NUL."""
    from charset_normalizer import from_bytes

    matches = from_bytes(data, threshold=math.inf, cp_isolation=_ENCODINGS)
    likeliest = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default="")
    return str(likeliest).replace("\0", "")


def as_text(value: Any) -> str:
    """A JSON value as a header or a tag spells it. A number reads back as the same number."""
    if isinstance(value, list | tuple):
        return "{" + ", ".join(map(as_text, value)) + "}"
    value = int(value) if isinstance(value, bool) else value
    return str(value).removesuffix(".0") if isinstance(value, int | float) else str(value)


def flattened(attributes: Mapping[str, Any]) -> dict[str, str]:
    """Attributes as text. Those of a group are named "group#key", as GDAL names them."""
    flat: dict[str, str] = {}
    for key, value in attributes.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}#{name}": item for name, item in flattened(value).items()}
        elif value is not None:
            flat[key] = as_text(value)
    return flat


def first_text(*values: Any) -> str | None:
    """The first of these values that is text, and not empty."""
    return next((value for value in values if value and isinstance(value, str)), None)


def numbers(value: Any, count: int | None = None) -> list[int | float] | None:
    """The numbers that a JSON value holds or spells; None unless there are `count`.

    Brackets and commas are optional. Commas between digits are decimal marks if that is what
    gives `count` numbers. 64-bit integers keep all their digits.
    """
    text = "" if isinstance(value, dict) else as_text(value)
    for spelling in (text, with_decimal_points(text)):
        items = re.findall(r"""[^][\s,;{}()"'|]+""", spelling)
        if items and len(items) == (count or len(items)):
            with suppress(ValueError):
                return [int(item) if _INTEGER.fullmatch(item) else float(item) for item in items]
    return None


def number(attributes: Mapping[str, Any], *names: str) -> int | float | None:
    """The first of these attributes that is one number."""
    return next((found[0] for name in names if (found := numbers(attributes.get(name), 1))), None)


def parse_floats(items: Iterable[str]) -> tuple[float, ...] | None:
    """The finite numbers that the items spell, or None if any does not."""
    try:
        values = tuple(map(float, items))
    except ValueError:
        return None
    return values if all(map(math.isfinite, values)) else None


def with_decimal_points(text: str) -> str:
    return re.sub(r"(?<=\d),(?=\d)", ".", text)


def split_list(text: str) -> list[str]:
    """The items of "{a, b, c}", forgiving line breaks and commas at either end."""
    inner = text.strip().removeprefix("{").removesuffix("}").replace("\n", " ").strip(" \t,")
    return [item.strip() for item in inner.split(",")] if inner else []
