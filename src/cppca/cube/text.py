"""Numbers and lists as headers and tags spell them."""

import math
from collections.abc import Iterable

# Left to choose among all encodings, a detector takes the "µm" of a short text for Chinese.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]


def decode_text(data: bytes) -> str:
    """The text of a file, in whichever encoding it was saved."""
    from charset_normalizer import from_bytes

    match = from_bytes(data, threshold=math.inf, cp_isolation=_ENCODINGS).best()
    return str(match or "")


def format_number(value: float) -> str:
    """The shortest text that reads back as exactly this number."""
    return str(value).removesuffix(".0")


def parse_number(text: str) -> int | float | None:
    """The number that text spells, or None. Integers stay exact however large."""
    try:
        return int(text) if text.strip().lstrip("+-").isdecimal() else float(text)
    except ValueError:
        return None


def parse_floats(items: Iterable[str]) -> tuple[float, ...] | None:
    """The finite numbers that the items spell, or None if any does not."""
    try:
        values = tuple(map(float, items))
    except ValueError:
        return None
    return values if all(map(math.isfinite, values)) else None


def split_list(text: str) -> list[str]:
    """The items of "{a, b, c}", forgiving line breaks and commas at either end."""
    inner = text.strip().removeprefix("{").removesuffix("}").replace("\n", " ").strip(" \t,")
    return [item.strip() for item in inner.split(",")] if inner else []


def join_list(items: Iterable[str]) -> str:
    return "{" + ", ".join(items) + "}"
