"""A table of numbers under its headings, as people and spreadsheets save it."""

import csv
import re

import numpy as np

from cppca.arrays import Array
from cppca.cube.metadata.text import parse_floats
from cppca.errors import FileError

# A cell that is meant as a number, whether or not it can be read as one.
_NUMBER = re.compile(r"[+-]?(\d[\d.,' ]*|[.,]\d+)([eE][+-]?\d+)?|[+-]?(nan|inf(inity)?)", re.I)
_HAS_NUMBER = re.compile(r"(^|[\s,;])[+-]?[.,]?\d[^a-df-z]*($|[\t,;])")
# Brackets, and comments; but a spreadsheet's errors also begin with "#".
_IGNORED = re.compile(r"[][]|(^|\s)#(?!N/A|[A-Z/0]+[!?]).*")
_ONE_COMMA = re.compile(r"[+-]?\d+(,\d+([eE][+-]?\d+)?)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+")
_ORDERED_ROWS = 8  # So many random values are in order only once in 20,000 times.
REMEDY = "give one column or row of numbers, or two columns: wavelength and value"


def parse_table(text: str, name: str) -> tuple[list[str], Array]:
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
        raise FileError(f"{name} holds no numbers; {REMEDY}.")
    used = max((places[n] for n in numeric), key=len)
    for n in rows:
        if numeric[0] <= n <= numeric[-1] and (n in spaced or places[n] != used):
            raise FileError(f'Line {n + 1} of {name} is "{lines[n].strip():.40}"; {REMEDY}.')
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
