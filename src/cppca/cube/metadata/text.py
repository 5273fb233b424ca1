"""Numbers and lists as headers and tags spell them."""

import math
import re
from collections.abc import Iterable

# Likeliest first. Left to itself, a detector takes the "µm" of a short text for Chinese.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_MAX_DIGITS = 40


def decode_text(data: bytes) -> str:
    """The text of a file, in whichever encoding it was saved, without NUL."""
    from charset_normalizer import from_bytes

    matches = from_bytes(data, threshold=math.inf, cp_isolation=_ENCODINGS)
    likeliest = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default="")
    return str(likeliest).replace("\0", "")


def format_number(value: float) -> str:
    """The shortest text that reads back as exactly this number."""
    return str(value).removesuffix(".0")


def parse_number(text: str) -> int | float | None:
    """The number that text spells, or None. 64-bit integers stay exact."""
    try:
        whole = text.strip().lstrip("+-").isdecimal() and len(text) <= _MAX_DIGITS
        return int(text) if whole else float(text)
    except ValueError:
        return None


def parse_floats(items: Iterable[str]) -> tuple[float, ...] | None:
    """The finite numbers that the items spell, or None if any does not."""
    try:
        values = tuple(map(float, items))
    except ValueError:
        return None
    return values if all(map(math.isfinite, values)) else None


def parse_list(text: str, count: int | None = None) -> list[int | float] | None:
    """The numbers of a list, with or without brackets and commas; None unless there are `count`.

    Commas between digits are decimal marks if that is what gives `count` numbers.
    """
    for spelling in (text, with_decimal_points(text)):
        items = [parse_number(item) for item in re.findall(r"""[^][\s,;{}()"'|]+""", spelling)]
        values = [item for item in items if item is not None]
        if items and len(values) == len(items) == (count or len(items)):
            return values
    return None


def with_decimal_points(text: str) -> str:
    return re.sub(r"(?<=\d),(?=\d)", ".", text)


def split_list(text: str) -> list[str]:
    """The items of "{a, b, c}", forgiving line breaks and commas at either end."""
    inner = text.strip().removeprefix("{").removesuffix("}").replace("\n", " ").strip(" \t,")
    return [item.strip() for item in inner.split(",")] if inner else []


def split_names(text: str, count: int) -> list[str] | None:
    """The `count` names of a list, some perhaps empty, however they are parted."""
    inner = text.strip().strip("{}[]").strip()
    for names in (split_list(text), *map(inner.split, (",", "\n", ";", None))):
        if inner and len(names) == count:
            return [" ".join(name.split()) for name in names]
    return None


def join_list(items: Iterable[str]) -> str:
    return "{" + ", ".join(items) + "}"


def natural_key(name: str) -> list[object]:
    """Sorts "band 2" before "band 10"."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", name.lower())
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def series_name(name: str) -> str:
    """What numbered names have in common: "Lt_*" for "Lt_443". Sentinel-2 has a band "8A"."""
    return re.sub(r"[0-9]+(\.[0-9]+)?([aA](?![a-zA-Z]))?", "*", name)
