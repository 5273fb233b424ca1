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
from cppca.cube.validity import is_invalid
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
_FINE_POINTS = 3  # A spectrum with this many points in a band's width is averaged over the band.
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

    A target on other wavelengths is resampled. Anything but a table is returned as it is.
    """
    if not isinstance(given, Table):
        return given
    centres, name = np.array(nanometres or ()), given.name
    values, keys = _columns(given, option, centres)
    is_numbered = _counts(keys)
    if centres.size and not is_numbered:
        if (rows := _rows_of(keys, centres)) is not None:
            return values[rows]
        known = ~is_invalid(values)  # Libraries mark a gap with a huge number.
        nearest = centres.clip(keys[known].min(initial=np.inf), keys[known].max(initial=0))
        is_reached = (np.abs(nearest - centres) <= _spacing(centres) / 2) | (centres == 0)
        if option == "target" and known.any() and is_reached.all():
            return _resampled(keys[known], values[known], centres)
        raise FileError(
            f"{name} has {len(keys)} rows from {keys.min():g} to {keys.max():g}, and the cube "
            f"{n_bands} bands from {centres.min():g} to {centres.max():g} nm; give a row for each "
            "band. A target need only reach them all, with 0 where it adds nothing."
        )
    if len(values) != n_bands:
        raise FileError(f"{name} has {len(values)} values for {n_bands} bands; give one per band.")
    if not (is_numbered or _rises(keys)):
        raise FileError(
            f"{name} neither numbers each band once nor has rising wavelengths, and the cube "
            "states none to match; give only the values, in the order of its bands."
        )
    return values[np.argsort(keys)] if is_numbered else values


def _columns(table: Table, option: str, centres: Array) -> tuple[Array, Array]:
    """The values, and each one's band number or wavelength in nm."""
    columns, headings = np.array(table.columns), table.headings or ("",) * len(table.columns)
    words = (heading.lower().replace("_", " ") for heading in headings)
    roles = [next((r for r in _ROLES if text and re.search(_ROLES[r], text)), "") for text in words]
    listed = [_in_nanometres(*pair) for pair in zip(columns, headings, strict=True)]
    if len(roles) < 3 and not {"wavelengths", "bands"} & {*roles}:  # A title may fit the columns.
        # One or two numbers may equal a cube's wavelengths by chance.
        own = [len(column) > 2 and _rows_of(column, centres) is not None for column in listed]
        if roles[1:] and not any(own):
            low, high = OPTICAL_NANOMETRES
            own = [(_rises(c) or _rises(-c)) and low <= min(c) <= max(c) <= high for c in listed]
            own[1] &= not min(columns[0]) >= low > max(columns[1])  # A rising spectrum.
        for index, column in enumerate(columns):
            numbers = "bands" if roles[1:] and _counts(column) else roles[index]
            roles[index] = "wavelengths" if own[index] else numbers
    if roles.count(wanted := option if option in roles else "") != 1:
        raise FileError(
            f"{'Several columns' if wanted in roles else 'No column'} of {table.name} could be the "
            f'{option}; give one column, or head the columns "wavelength" and "{option}".'
        )
    keys = (listed[roles.index(role)] for role in ("wavelengths", "bands") if role in roles)
    return columns[roles.index(wanted)], next(keys, np.arange(columns.shape[1]))


def _in_nanometres(column: Array, heading: str) -> Array:
    """Whole numbers with no unit are left as they are, since they may number the bands."""
    unit = re.search(rf"(?<![a-z])({UNITS}|wavenumber|angstrom)(?![a-z])", heading, re.I)
    stated = Metadata(wavelengths=tuple(np.nan_to_num(column)), wavelength_units=unit and unit[1])
    return np.array(stated.nanometres() or column) if unit or any(column % 1) else column


def _counts(column: Array) -> bool:
    return column.min() in (0, 1) and bool((np.diff(np.sort(column)) == 1).all())


def _rises(column: Array) -> bool:
    return int(np.sum(np.diff(column) > 0)) >= _IN_ORDER * (len(column) - 1)


def _spacing(centres: Array) -> float:
    return float(np.median(np.abs(np.diff(centres)))) if len(centres) > 1 else 1.0


def _rows_of(listed: Array, centres: Array) -> Array | None:
    """The row for each band, if these are the bands' wavelengths in any order."""
    if len(listed) != len(centres):
        return None
    # Where detectors overlap, only the order tells two bands apart, so it is tried first.
    rows, tolerance = np.arange(len(listed)), _SAME_BAND * _spacing(centres)
    orders = rows, rows[::-1], np.argsort(listed)[np.argsort(np.argsort(centres))]
    return next((o for o in orders if np.abs(listed[o] - centres).max() <= tolerance), None)


def _resampled(listed: Array, values: Array, centres: Array) -> Array:
    """Linear interpolation; or a Gaussian as wide as a band, where the spectrum is finer."""
    order, width = np.argsort(listed), _spacing(centres)
    listed, values = listed[order], values[order]
    result = np.interp(centres, listed, values)
    for band, centre in enumerate(centres):
        distances = 2 * (listed - centre) / width
        if np.count_nonzero(np.abs(distances) < 1) >= _FINE_POINTS:
            result[band] = np.average(values, weights=np.gradient(listed) * 0.5**distances**2)
    return np.asarray(result)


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
