"""Bounds, weights and target spectra as people and spreadsheets save them, on a cube's bands."""

import csv
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.metadata import Metadata
from cppca.cube.metadata.text import decode_text, parse_floats
from cppca.errors import FileError
from cppca.files import PathLike, reading
from cppca.formats.bands import OPTICAL_NANOMETRES, UNITS

_MAX_BYTES = 1 << 22  # A kilobyte for each band that a cube can have.
# What a column holds, going by its heading. The first that fits counts.
_ROLES = {
    "widths": r"fwhm|width",
    "max_error": r"error|bound|toleran|fehler",
    "weights": r"weight|gewicht",
    "target": r"target",
    "wavelengths": r"\bwave|wellenl|longueur|lambda|λ|\b(wl|wvl|cent(er|re))\b"
    rf"|^\W*(band\W*)?({UNITS})\W*$",
    "bands": r"^\W*((band|channel|kanal)s?\W*)?(no|nr|num|number|id|idx|index)?\W*$",
}
_IN_ORDER = 0.9  # The share of steps that go one way. Wavelengths step back where detectors meet.
# A wavelength is a band's own within this share of the usual step: tables round their numbers.
_SAME_BAND = 0.25
# A cell that is meant as a number, whether or not it can be read as one.
_NUMBER = re.compile(r"[+-]?(\d[\d.,' ]*|[.,]\d+)([eE][+-]?\d+)?|[+-]?(nan|inf(inity)?)", re.I)
_HAS_NUMBER = re.compile(r"(^|[\s,;])[+-]?[.,]?\d[^a-df-z]*($|[\t,;])")
# Brackets, and comments; but a spreadsheet's errors also begin with "#".
_IGNORED = re.compile(r"[][]|(^|\s)#(?!N/A|[A-Z/0]+[!?]).*")
_ONE_COMMA = re.compile(r"[+-]?\d+(,\d+([eE][+-]?\d+)?)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+")
_ORDERED_ROWS = 8  # So many random values are in order only once in 20,000 times.
_REMEDY = "give one column or row of numbers, or two columns: wavelength and value"


@dataclass(frozen=True)
class Table:
    """The columns of numbers in a file. What they mean is settled once the cube is known."""

    name: str = field(repr=False)
    headings: tuple[str, ...]
    columns: tuple[tuple[float, ...], ...]


def read_numbers(path: PathLike) -> Table:
    """The table in a text or .npy file. A single row is taken for a column."""
    file, headings = Path(path).expanduser(), list[str]()
    with reading(path):
        if file.stat().st_size > _MAX_BYTES:
            raise FileError(f"{path} is too large for one number a band; check the file's name.")
        if file.suffix.lower() == ".npy":
            rows = np.atleast_2d(np.load(file, allow_pickle=False).squeeze()).astype(float)
        else:
            headings, rows = _parse(decode_text(file.read_bytes()), str(path))
    if len(rows) == 1 and len(headings) != 2:
        headings, rows = [], rows.T
    if rows.ndim != 2 or not rows.size or (rows.shape[1] > 2 and not headings):
        raise FileError(f"{path} holds a table of shape {rows.shape}; {_REMEDY}.")
    return Table(str(path), tuple(headings), tuple(map(tuple, rows.T.tolist())))


def per_band(given: Any, option: str, n_bands: int, nanometres: Any) -> Any:
    """A table's values for "max_error", "weights" or "target", in the order of a cube's bands.

    Anything but a table is returned as it is.
    """
    if not isinstance(given, Table):
        return given
    centres, name = np.array(nanometres or ()), given.name
    values, listed, numbers = _columns(given, option, centres)
    if listed is not None and centres.size:
        if (rows := _rows_of(listed, centres)) is not None:
            return values[rows]
        raise FileError(
            f"{name} lists {len(listed)} wavelengths from {listed.min():g} to {listed.max():g} nm, "
            f"which are not the cube's {n_bands} from {centres.min():g} to {centres.max():g} nm; "
            "resample it to a row for each of the cube's bands."
        )
    if len(values) != n_bands:
        raise FileError(f"{name} has {len(values)} values for {n_bands} bands; give one per band.")
    if numbers is not None and not _counts(numbers):
        raise FileError(f"{name} does not number the bands from 0 or 1; list each band once.")
    if numbers is None and listed is not None and _share_rising(listed) < _IN_ORDER:
        raise FileError(
            f"The wavelengths in {name} do not rise, and the cube states none to match them "
            "with; give only the values, in the order of its bands."
        )
    return values if numbers is None else values[np.argsort(numbers)]


def _columns(table: Table, option: str, centres: Array) -> tuple[Array, Array | None, Array | None]:
    """The values; and the wavelengths in nm and the band numbers, if the table has them."""
    columns, headings = np.array(table.columns), table.headings or ("",) * len(table.columns)
    words = (heading.lower().replace("_", " ") for heading in headings)
    roles = [next((r for r in _ROLES if text and re.search(_ROLES[r], text)), "") for text in words]
    if len(roles) < 3 and not {"wavelengths", "bands"} & {*roles}:  # A title may fit the columns.
        roles = [a or b for a, b in zip(_key_columns(columns, centres), roles, strict=True)]
    found = [i for i, role in enumerate(roles) if role == option]
    found = found or [i for i, role in enumerate(roles) if not role]
    if len(found) != 1:
        raise FileError(
            f"{'Several columns' if found else 'No column'} of {table.name} could be the {option}; "
            f'give one column of numbers, or head the columns "wavelength" and "{option}".'
        )
    keys = {role: index for index, role in reversed(list(enumerate(roles)))}
    listed, numbers = None, columns[keys["bands"]] if "bands" in keys else None
    if "wavelengths" in keys:
        listed = _nanometres(columns[keys["wavelengths"]], headings[keys["wavelengths"]])
    elif numbers is not None and not _counts(numbers) and _could_be_wavelengths(numbers):
        listed, numbers = _nanometres(numbers), None  # "Band" may head the bands' centres.
    return columns[found[0]], listed, numbers


def _key_columns(columns: Array, centres: Array) -> list[str]:
    """Which of one or two columns are wavelengths or band numbers, going by their numbers."""
    # One or two numbers may equal a cube's wavelengths by chance, if they could be micrometres.
    own = [len(c) > 2 and _rows_of(_nanometres(c), centres) is not None for c in columns]
    counts = [len(columns) > 1 and _counts(column) for column in columns]
    if len(columns) == 1 or any(own) or any(counts):
        return ["wavelengths" if a else "bands" * b for a, b in zip(own, counts, strict=True)]
    # Wavelengths usually come first, but a rising spectrum may look like them too.
    first, second = map(_could_be_wavelengths, columns)
    if first and second and not columns[0].min() >= OPTICAL_NANOMETRES[0] > columns[1].max():
        return ["", ""]
    return ["wavelengths" * first, "wavelengths" * (second and not first)]


def _nanometres(column: Array, heading: str = "") -> Array:
    unit = re.search(rf"(?<![a-z])({UNITS}|wavenumber|angstrom)(?![a-z])", heading, re.I)
    stated = Metadata(wavelengths=tuple(np.nan_to_num(column)), wavelength_units=unit and unit[1])
    return np.array(stated.nanometres() or column)


def _counts(column: Array) -> bool:
    return column.min() in (0, 1) and bool((np.diff(np.sort(column)) == 1).all())


def _share_rising(column: Array) -> float:
    return float(np.mean(np.diff(column) > 0)) if len(column) > 1 else 1.0


def _could_be_wavelengths(column: Array) -> bool:
    listed, (low, high) = _nanometres(column), OPTICAL_NANOMETRES
    in_order = max(_share_rising(column), _share_rising(-column)) >= _IN_ORDER
    return bool(in_order and low <= listed.min() and listed.max() <= high)


def _rows_of(listed: Array, centres: Array) -> Array | None:
    """The row for each band, if these are the bands' wavelengths in any order."""
    if len(listed) != len(centres):
        return None
    step = np.median(np.abs(np.diff(centres))) if len(centres) > 1 else 1.0
    # Where detectors overlap, only the order tells two bands apart, so it is tried first.
    rows = np.arange(len(listed))
    for order in (rows, rows[::-1], np.argsort(listed)[np.argsort(np.argsort(centres))]):
        if np.abs(listed[order] - centres).max() <= _SAME_BAND * step:
            return np.asarray(order)
    return None


def _parse(text: str, name: str) -> tuple[list[str], Array]:
    """The headings, if any, of the columns that hold numbers; and those numbers, by row.

    Text before the table is titles, and text after it is notes.
    """
    given = text.replace("−", "-").splitlines()
    lines = [_IGNORED.sub("", line).strip(" ") for line in given]
    separator = _separator([line for line in lines if line.strip()], name)
    rows = {n: cells for n, line in enumerate(lines) if any(cells := _cells(line, separator))}
    places = {n: [i for i, cell in enumerate(rows[n]) if _NUMBER.fullmatch(cell)] for n in rows}
    # Between spaces, a line of numbers has at most one word, as its label.
    spaced = {n for n in rows if separator == " " and not all(map(_NUMBER.fullmatch, rows[n][1:]))}
    numeric = [n for n in rows if places[n] and n not in spaced]
    if not numeric:
        raise FileError(f"{name} holds no numbers; {_REMEDY}.")
    used = max((places[n] for n in numeric), key=len)
    for n in rows:
        if numeric[0] <= n <= numeric[-1] and (n in spaced or places[n] != used):
            raise FileError(f'Line {n + 1} of {name} is "{lines[n].strip():.40}"; {_REMEDY}.')
    values = _values([rows[n][i] for n in numeric for i in used], name).reshape(-1, len(used))
    # NumPy and gnuplot write the headings as a comment. A unit is no heading of its own.
    above = next((line for line in reversed(given[: numeric[0]]) if re.search(r"\w", line)), "")
    above = re.sub(r" +(?=[([])", "_", re.sub(r"^ *[#%]+ *(?=\w)", "", above))
    headings = _cells(above, separator)
    fits = len(headings) > used[-1] and (separator != " " or len(headings) == len(rows[numeric[0]]))
    if not (fits and any(headings)):
        return [], values
    headings[0] = headings[0] or "index"  # pandas and R leave it blank.
    return [headings[i] for i in used], values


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
    line = " ".join(line.split()) if separator == " " else line
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip(" \t'\"") for cell in cells]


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
