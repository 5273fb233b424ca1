"""The text of an ENVI header, to and from a mapping of keys to values.

Keys are in lower case. A value keeps its braces, and its line breaks inside them.
"""

import codecs
import re
from collections.abc import Mapping

from cppca.errors import FileError

_LINE_BREAK = re.compile(r"\r\n?|\n")
_KEY = re.compile(r"^([^=\n]*+)=(?:\s*+(?=\{))?", re.MULTILINE)
_BRACED = re.compile(r"\{(?:[^{}]++|\{[^{}]*+\})*+\}")
_PLAIN = re.compile(r".*")
_NO_BRACES = str.maketrans("{}", "()")
# GDAL drops a line of over about 10,000 characters, and every key after it.
_LONG_LINE = 2000
_PIECE = re.compile(r".{1,100}$|.{1,100},|.{1,1000}(?= )|.{1,1000}")


def parse_header(data: bytes, name: str = "The header") -> dict[str, str]:
    lines = (line.strip() for line in _LINE_BREAK.split(_decode(data).replace("\0", "")))
    text = "\n".join(line for line in lines if line and not line.startswith(";"))
    if text[:4].upper() != "ENVI":
        raise FileError(
            f'{name} does not start with "ENVI", so it is not an ENVI header. '
            "To read the data without it, give a shape, dtype and interleave."
        )
    header = {}
    position = 0
    while found := _KEY.search(text, position):
        key = normal_key(found[1])
        braced = text.startswith("{", found.end())
        value = (_BRACED if braced else _PLAIN).match(text, found.end())
        if value is None:
            raise FileError(f'{name} never closes the "{{" of "{key:.60}"; add the missing "}}".')
        if key:
            header[key] = f"{{{value[0][1:-1].strip()}}}" if braced else value[0].strip()
        position = value.end()
    return header


def format_header(header: Mapping[str, str]) -> bytes:
    """The header's bytes. No key or value can end early, or start another key."""
    lines = ["ENVI"]
    for key, value in header.items():
        text = value.strip()
        braced = text.startswith("{") and text.endswith("}")
        inner = (text[1:-1] if braced else text).translate(_NO_BRACES)
        pieces = [
            piece.strip().lstrip("; ") if braced or len(inner) > len(line) else piece
            for line in inner.splitlines()
            for piece in (_PIECE.findall(line) if len(line) > _LONG_LINE else [line])
        ]
        text = "\n ".join(filter(None, pieces))
        lines.append(f"{key} = {{{text}}}" if braced or "\n" in text else f"{key} = {text}")
    return "\n".join([*lines, ""]).encode()


def normal_key(key: str) -> str:
    """A key in lower case with single spaces, less the characters that are a header's syntax."""
    return " ".join(re.sub(r"[={};]", " ", key).lower().split())


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.removeprefix(codecs.BOM_UTF8).decode("latin-1")
