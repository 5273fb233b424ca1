"""Weights and spectra, as people and spreadsheets save them."""

import csv
import re
import unicodedata
from itertools import pairwise
from pathlib import Path

import numpy as np

from cppca.arrays import Array
from cppca.cube.metadata.text import decode_text, parse_floats
from cppca.errors import FileError
from cppca.files import PathLike, reading

_MAX_BYTES = 1 << 22
_NUMBER = re.compile(r"[+-]?(\d[\d.,' ]*|[.,]\d+)([eE][+-]?\d+)?|[+-]?(nan|inf(inity)?)", re.I)
# Brackets, and comments; but a spreadsheet's errors also begin with "#".
_IGNORED = re.compile(r"[][]|(^|\s)#(?!N/A|[A-Z/0]+[!?]).*")
_WAVELENGTH = re.compile(r"wave|wellenl|lambda|λ|\b(wl|wvl|nm|[uμ]m)\b", re.I)
_ONE_COMMA = re.compile(r"[+-]?\d+(,\d+([eE][+-]?\d+)?)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+")
# Values in so many rows do not all rise by chance: they are wavelengths or band numbers.
_ORDERED_ROWS = 8
_REMEDY = "give one column or row of numbers, or two columns: wavelength and value"


def read_numbers(path: PathLike) -> Array:
    """The (n,) values in a text or .npy file: one column or row, or the second of two."""
    return read_spectrum(path)[0]


def read_spectrum(path: PathLike) -> tuple[Array, Array | None]:
    """The (n,) values in a file, and the wavelengths beside them if it has two columns or rows."""
    file = Path(path).expanduser()
    with reading(path):
        if file.stat().st_size > _MAX_BYTES:
            raise FileError(f"{path} is too large for one number a band; check the file's name.")
        if file.suffix.lower() == ".npy":
            table = np.atleast_2d(np.load(file, allow_pickle=False).squeeze()).astype(float)
        else:
            table = _parse(decode_text(file.read_bytes()), str(path))
    if table.ndim != 2 or min(table.shape) > 2:
        raise FileError(f"{path} holds a table of shape {table.shape}; {_REMEDY}.")
    if 1 in table.shape:
        return table.ravel(), None
    wavelengths, values = table.T if table.shape[1] == 2 else table
    return values, wavelengths


def _parse(text: str, name: str) -> Array:
    text = unicodedata.normalize("NFKC", text).replace("−", "-")
    lines = [_IGNORED.sub("", line).strip() for line in text.splitlines()]
    separator = _separator([line for line in lines if line], name)
    rows = {number: _cells(line, separator) for number, line in enumerate(lines, 1)}
    numeric = [number for number, cells in rows.items() if _is_numeric(cells, separator)]
    if not numeric:
        raise FileError(f"{name} holds no numbers; {_REMEDY}.")
    first, last = numeric[0], numeric[-1]
    # Words before the first numbers are titles, and those after the last are notes.
    body = {n: cells for n, cells in rows.items() if first <= n <= last and any(cells)}
    table = {n: list(filter(_NUMBER.fullmatch, cells)) for n, cells in body.items()}
    width = max(map(len, table.values()))
    wrapped = width > 2 and len(table[last]) < width  # One row, over several lines.
    for number, cells in table.items():
        if number not in numeric or (len(cells) != width and not (wrapped and number == last)):
            raise FileError(f'Line {number} of {name} is "{lines[number - 1]:.40}"; {_REMEDY}.')
    values = _values([cell for cells in table.values() for cell in cells], name)
    values = values.reshape(1 if wrapped else len(table), -1)
    titles = next((rows[n] for n in range(first - 1, 0, -1) if any(rows[n])), [])
    named = [bool(_WAVELENGTH.search(title)) for title in titles if title]
    return values[:, ::-1] if named == [False, True] and width == 2 else values


def _separator(lines: list[str], name: str) -> str:
    """What parts the cells. A comma may be a decimal mark instead."""
    bare = [re.sub(r'"[^"]*"', "0.0", line) for line in lines]
    numeric = [
        line for line in bare if re.search(r"(^|[\s,;|])[+-]?[.,]?\d[^a-df-z]*($|[\t,;|])", line)
    ]
    for separator in "\t;|":
        if any(separator in line for line in numeric):
            return separator
    if not any("," in line for line in numeric):
        return " "
    words = [word for line in numeric for word in line.split()]
    titled = len(bare) > len(numeric) and "," in bare[bare.index(numeric[0]) - 1]
    if len(words) < 2 or titled or not all(map(_ONE_COMMA.fullmatch, words)):
        return ","
    if len(words) > len(numeric) or not all("," in word for word in words):
        return " "
    steps = [b - a for a, b in pairwise(int(word.partition(",")[0]) for word in words)]
    if min(steps) <= 0 <= max(steps):
        return " "
    if len(words) < _ORDERED_ROWS:
        raise FileError(
            f'In {name}, "{words[0]}" could be one number or two; '
            "use decimal points, or part the columns with semicolons."
        )
    return ","


def _cells(line: str, separator: str) -> list[str]:
    line = " ".join(line.split()) if separator == " " else line
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip(" \t'\"") for cell in cells]


def _is_numeric(cells: list[str], separator: str) -> bool:
    """Whether a row has numbers. Between spaces, they must be all that follows a label."""
    numbers = [bool(_NUMBER.fullmatch(cell)) for cell in cells if cell]
    return any(numbers) and (separator != " " or all(numbers[1:]))


def _values(cells: list[str], name: str) -> Array:
    """The numbers, with the decimal mark that the file as a whole shows."""
    cells = [re.sub("[' ]", "", cell) for cell in cells]
    commas = [cell for cell in cells if "," in cell]
    if commas and not any("." in cell for cell in cells) and all(map(_THOUSANDS.fullmatch, commas)):
        raise FileError(
            f'In {name}, the comma of "{commas[0]}" could mark decimals or thousands; '
            "save the numbers with decimal points and no grouping."
        )
    if any(cell.rfind(",") > cell.rfind(".") and not _THOUSANDS.fullmatch(cell) for cell in commas):
        cells = [re.sub(r"\.(?=\d{3}\b)", "", cell).replace(",", ".") for cell in cells]
    for cell in cells:
        if parse_floats([cell.replace(",", "")]) is None:
            raise FileError(f'{name} holds "{cell:.40}"; give finite numbers only.')
    return np.array([float(cell.replace(",", "")) for cell in cells])
