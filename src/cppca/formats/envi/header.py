"""The text of an ENVI header, to and from a mapping of keys to values.

Keys are in lower case. A value keeps its braces, and its line breaks inside them.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from cppca.cube.metadata.text import decode_text
from cppca.errors import FileError

SIZE_KEYS = ("samples", "lines", "bands")
LAYOUT_KEYS = (*SIZE_KEYS, "header offset", "data type", "interleave", "byte order")
_MAX_BYTES = 1 << 24  # Far above any header, and keeps a misnamed data file out of memory.

_LINE_BREAK = re.compile(r"\r\n?|\n")
_KEY = re.compile(r"^([^=\n]*+)=(?:\s*+(?=\{))?", re.MULTILINE)
_BRACED = re.compile(r"\{(?:[^{}]++|\{[^{}]*+\})*+\}")
# A list of numbers may also run over several lines with brackets, or with nothing round it.
_PLAIN = re.compile(r" *(?:array\()?\[[^][=]*+\].*|.*(?:\n[-+.,\d][-+.,;eE\d \t]*+$)*+", re.M)
_NO_BRACES = str.maketrans("{}", "()")
# Long lines are wrapped, since GDAL drops one of over about 10,000 characters and all after it.
_LONG_LINE = 2000
_PIECE = re.compile(r".{1,100}$|.{1,100},|.{1,1000}(?= )|.{1,1000}")


def read_header(path: Path) -> dict[str, str] | None:
    """A file's keys, or None if it is not an ENVI header."""
    too_large = path.stat().st_size > _MAX_BYTES
    return None if too_large else parse_header(path.read_bytes(), str(path))


def parse_header(data: bytes, name: str = "The header") -> dict[str, str] | None:
    lines = (line.strip() for line in _LINE_BREAK.split(decode_text(data)))
    text = "\n".join(line for line in lines if line and not line.startswith(";"))
    if text.lstrip("\ufeffï»¿")[:4].upper() != "ENVI":
        return None
    header = {}
    position = 0
    while found := _KEY.search(text, position):
        key = normal_key(found[1])
        braced = text.startswith("{", found.end())
        value = (_BRACED if braced else _PLAIN).match(text, found.end())
        if value is None:
            raise FileError(f'{name} never closes the "{{" of "{key:.60}"; add the missing "}}".')
        content = f"{{{value[0][1:-1].strip()}}}" if braced else value[0].strip().replace("\n", " ")
        if key:
            header[key] = content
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


def scalar(header: Mapping[str, str], key: str) -> str:
    """A single value, without braces or a trailing comment; empty if the key is missing."""
    return header.get(key, "").partition(";")[0].strip("{} \t")
