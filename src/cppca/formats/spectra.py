"""Bounds, weights and target spectra as people and spreadsheets save them, on a cube's bands."""

import csv
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.metadata.text import decode_text, parse_floats
from cppca.errors import FileError
from cppca.files import PathLike, reading
from cppca.formats.bands import OPTICAL_NANOMETRES

_MAX_BYTES = 1 << 22  # A kilobyte for each band that a cube can have.
_IN_ORDER = 0.9  # The share of steps that go one way. Wavelengths step back where detectors meet.
# A wavelength is a band's own within this share of the usual step: tables round their numbers.
_SAME_BAND = 0.25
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


@dataclass(frozen=True)
class Table:
    """A file's values, and any column beside them, which is checked once the cube is known."""

    name: str = field(repr=False)
    values: tuple[float, ...]
    keys: tuple[float, ...] = ()


def read_numbers(path: PathLike) -> Table:
    """A text or .npy file: one column or row, or two columns with the values second."""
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
    columns = table.T[::-1] if len(table) > 1 else table
    return Table(str(path), *map(tuple, columns.tolist()))


def per_band(given: Any, option: str, n_bands: int, nanometres: Any) -> Any:
    """A table's values for "max_error", "weights" or "target". Anything else is left as it is."""
    if not isinstance(given, Table):
        return given
    values, keys, centres = np.array(given.values), np.array(given.keys), np.array(nanometres or ())
    if len(values) != n_bands:
        raise FileError(
            f"{given.name} has {len(values)} values for {n_bands} bands; "
            "give one per band, resampled to the cube's wavelengths if need be."
        )
    is_keyed = not keys.size or _counts(keys) or _are_centres(keys, centres)
    if not is_keyed and not centres.size:
        # A rising spectrum may look like wavelengths too.
        is_clear = keys.min() >= OPTICAL_NANOMETRES[0] > values.max() or not _rises(values)
        is_keyed = _rises(keys) and is_clear and not _counts(values)
    if not is_keyed:
        raise FileError(
            f"The first column of {given.name} is not plainly the cube's wavelengths or band "
            f"numbers; give only the {option}, for each of its bands in their order."
        )
    # One or two numbers may equal a cube's wavelengths by chance.
    if n_bands > 2 and _are_centres(values, centres):
        raise FileError(f"{given.name} has wavelengths in place of the {option}; {_REMEDY}.")
    return values


def _counts(column: Array) -> bool:
    return column[0] in (0, 1) and bool((np.diff(column) == 1).all())


def _rises(column: Array) -> bool:
    """Whether these could be optical wavelengths, in nm or µm, in rising order."""
    low, high = OPTICAL_NANOMETRES
    optical = any(low <= column.min() * unit and column.max() * unit <= high for unit in (1, 1e3))
    return optical and int(np.sum(np.diff(column) > 0)) >= _IN_ORDER * (len(column) - 1)


def _are_centres(column: Array, centres: Array) -> bool:
    """Whether these are the bands' wavelengths in order: in nm, µm, ångströms or wavenumbers."""
    if not centres.size:
        return False
    step = np.median(np.abs(np.diff(centres))) if len(centres) > 1 else 1.0
    spellings = column, column * 1e3, column / 10, 1e7 / np.maximum(column, 1)
    return any(np.abs(listed - centres).max() <= _SAME_BAND * step for listed in spellings)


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
    named = [bool(_WAVELENGTH.search(title)) for title in titles]
    lacks_values = bool(titles and _WAVELENGTH.match(titles[0])) or (named[1:] and separator != " ")
    if len(rows[numeric[0]]) == 1 and lacks_values:
        raise FileError(f"{name} has no numbers beside its first column; {_REMEDY}.")
    return values[:, ::-1] if named == [False, True] and width == 2 else values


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
