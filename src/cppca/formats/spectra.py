"""Weights and target spectra, as people and spreadsheets save them."""

import csv
import re
from pathlib import Path

import numpy as np

from cppca.arrays import Array
from cppca.cube.metadata.text import decode_text, parse_floats
from cppca.errors import FileError
from cppca.files import PathLike, reading

_MAX_BYTES = 1 << 22  # A kilobyte for each band that a cube can have.
# A cell that is meant as a number, whether or not it can be read as one.
_NUMBER = re.compile(r"[+-]?(\d[\d.,' ]*|[.,]\d+)([eE][+-]?\d+)?|[+-]?(nan|inf(inity)?)", re.I)
_HAS_NUMBER = re.compile(r"(^|[\s,;])[+-]?[.,]?\d[^a-df-z]*($|[\t,;])")
# Brackets, and comments; but a spreadsheet's errors also begin with "#".
_IGNORED = re.compile(r"[][]|(^|\s)#(?!N/A|[A-Z/0]+[!?]).*")
_WAVELENGTH = re.compile(r"wave|wellenl|lambda|λ|\b(wl|wvl|nm|[uµμ]m)\b", re.I)
_ONE_COMMA = re.compile(r"[+-]?\d+(,\d+([eE][+-]?\d+)?)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+")
_ORDERED_ROWS = 8  # So many random values are in order only once in 20,000 times.
_REMEDY = "give one column or row of numbers, or two columns: wavelength and value"


def read_numbers(path: PathLike) -> Array:
    """The (n,) values in a text or .npy file: one column or row, or the second of two columns."""
    file = Path(path).expanduser()
    with reading(path):
        if file.stat().st_size > _MAX_BYTES:
            raise FileError(f"{path} is too large for one number a band; check the file's name.")
        if file.suffix.lower() == ".npy":
            table = np.atleast_2d(np.load(file, allow_pickle=False).squeeze()).astype(float)
        else:
            table = _parse(decode_text(file.read_bytes()), str(path))
    if table.ndim != 2 or (len(table) > 1 and table.shape[1] > 2):
        raise FileError(f"{path} holds a table of shape {table.shape}; {_REMEDY}.")
    return table[:, -1] if len(table) > 1 else table.ravel()


def _parse(text: str, name: str) -> Array:
    """The table of numbers. Text before it is titles, and text after it is notes."""
    lines = [_IGNORED.sub("", line).strip() for line in text.replace("−", "-").splitlines()]
    separator = _separator([line for line in lines if line], name)
    rows = {n: cells for n, line in enumerate(lines, 1) if (cells := _cells(line, separator))}
    table = {n: list(filter(_NUMBER.fullmatch, cells)) for n, cells in rows.items()}
    # Between spaces, a line of numbers has at most one word, as its label.
    spaced = {n for n in rows if separator == " " and not all(map(_NUMBER.fullmatch, rows[n][1:]))}
    numeric = [n for n in rows if table[n] and n not in spaced]
    if not numeric:
        raise FileError(f"{name} holds no numbers; {_REMEDY}.")
    width = max(len(table[n]) for n in numeric)
    for n in rows:
        if numeric[0] <= n <= numeric[-1] and (n in spaced or len(table[n]) != width):
            raise FileError(f'Line {n} of {name} is "{lines[n - 1]:.40}"; {_REMEDY}.')
    values = _values([cell for n in numeric for cell in table[n]], name).reshape(-1, width)
    titles = next((rows[n] for n in reversed(rows) if n < numeric[0]), [])
    swapped = [bool(_WAVELENGTH.search(title)) for title in titles] == [False, True]
    return values[:, ::-1] if swapped and width == 2 else values


def _separator(lines: list[str], name: str) -> str:
    """What parts the cells. A comma may be a decimal mark instead."""
    bare = [re.sub(r'"[^"]*"', "0.0", line) for line in lines]
    numeric = list(filter(_HAS_NUMBER.search, bare))
    if (separator := next((mark for mark in "\t;," if mark in "".join(numeric)), " ")) != ",":
        return separator
    words = " ".join(numeric).split()
    titled = len(bare) > len(numeric) and "," in bare[bare.index(numeric[0]) - 1]
    if len(words) < 2 or titled or not all(map(_ONE_COMMA.fullmatch, words)):
        return ","
    # Lines like "400,5" are two columns only if the first is in order, as wavelengths are.
    steps = np.diff([float(word.partition(",")[0]) for word in words])
    in_pairs = len(words) == len(numeric) and all("," in word for word in words)
    if not in_pairs or min(steps) <= 0 <= max(steps):
        return " "
    if len(words) < _ORDERED_ROWS:
        raise FileError(
            f'In {name}, "{words[0]}" could be one number or two; '
            "use decimal points, or part the columns with semicolons."
        )
    return ","


def _cells(line: str, separator: str) -> list[str]:
    """The cells that are not empty."""
    line = " ".join(line.split()) if separator == " " else line
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [bare for cell in cells if (bare := cell.strip(" \t'\""))]


def _values(cells: list[str], name: str) -> Array:
    """Commas are decimal marks, unless the file has points too or they could mark thousands."""
    commas = [cell for cell in cells if "," in cell]
    if commas and ("." in "".join(cells) or all(map(_THOUSANDS.fullmatch, commas))):
        raise FileError(
            f'In {name}, the comma of "{commas[0]}" could mark decimals or thousands; '
            "save the numbers with decimal points and no grouping."
        )
    for cell in cells:
        if parse_floats([cell.replace(",", ".")]) is None:
            raise FileError(f'{name} holds "{cell:.40}"; give finite numbers with no grouping.')
    return np.array([float(cell.replace(",", ".")) for cell in cells])
