"""An ENVI header: which data file it goes with, and its text to and from a mapping of keys.

Keys are in lower case. A value keeps its braces, and its line breaks inside them.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from cppca.cube.metadata.text import decode_text
from cppca.errors import FileError

ENVI_DATA_SUFFIXES = tuple(".img .bsq .bil .bip .dat .raw .bin .rfl .envi .sli".split())  # noqa: SIM905
TIFF_SUFFIXES = (".tif", ".tiff")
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


def is_header(path: Path) -> bool:
    return path.suffix.lower() == ".hdr"


def _headers_named(path: Path) -> list[Path]:
    """The files that are `path` plus ".hdr" in any case."""
    return sorted(other for other in path.parent.glob("*.[hH][dD][rR]") if other.stem == path.name)


def headers_for(data: Path) -> list[Path]:
    """As in GDAL, x.img.hdr comes before x.hdr."""
    return _headers_named(data) or _headers_named(data.with_suffix(""))


def data_for(header: Path, could_be_data: Callable[[Path], bool] | None = None) -> list[Path]:
    """The files that a header may describe: those with a usual suffix, or that pass the test."""

    def fits(other: Path) -> bool:
        if other.stem != header.stem or _headers_named(other):
            return False
        usual = other.suffix.lower() in ENVI_DATA_SUFFIXES
        return usual or bool(could_be_data and could_be_data(other))

    named = (other for other in header.parent.iterdir() if other.name.startswith(header.stem))
    return sorted(f for f in named if f.is_file() and (f.name == header.stem or fits(f)))


def _only(candidates: list[Path], path: Path) -> Path | None:
    if len(candidates) > 1:
        names = ", ".join(candidate.name for candidate in candidates)
        remedy = "name the data file instead" if is_header(path) else "keep only one"
        raise FileError(f"{path} could go with any of {names}; {remedy}.")
    return candidates[0] if candidates else None


def header_of(data: Path) -> Path | None:
    return _only(headers_for(data), data)


def data_of(header: Path, could_be_data: Callable[[Path], bool] | None = None) -> Path | None:
    return _only(data_for(header, could_be_data), header)


def tiff_of(header: Path) -> Path | None:
    """The TIFF that has a header's name."""
    tiffs = (other for other in header.parent.iterdir() if other.suffix.lower() in TIFF_SUFFIXES)
    return _only(sorted(tiff for tiff in tiffs if header.stem in (tiff.name, tiff.stem)), header)


def output_pair(path: Path, suffix: str) -> tuple[Path, Path]:
    """The data and header to write, chosen so that no old file is left paired with a new one."""
    if not path.parent.is_dir():
        return path, path  # Refused when the output is checked.
    if not is_header(path):
        header = header_of(path) or path.with_suffix(".hdr")
        shared = any(other != path for other in data_for(header))
        return path, path.with_name(f"{path.name}.hdr") if shared else header
    bare = path.with_suffix("")
    data = bare if bare.suffix.lower() in ENVI_DATA_SUFFIXES else path.with_suffix(suffix)
    if path.exists():
        data = data_of(path) or data
    for other in (*data_for(path), *_headers_named(data), *_headers_named(bare)):
        if other not in (data, path):
            raise FileError(f"{other} would be mistaken for part of {path}; use another name.")
    return data, path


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
