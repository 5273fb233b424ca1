"""Which axis of a stored array is the rows, which the columns and which the bands."""

import re
from collections.abc import Sequence
from typing import TypeAlias

from cppca.errors import InputError

# The stored axes of (rows, cols, bands), or of (samples, bands).
Order: TypeAlias = tuple[int, ...]

INTERLEAVE_ORDERS: dict[str, Order] = {"bsq": (1, 2, 0), "bil": (0, 2, 1), "bip": (0, 1, 2)}

_ROWS = r"y|rows?|lines?|lat(itude)?|northing|(down|along)_?track|number_of_(lines|scans)|scans"
_COLUMNS = r"x|col(umn)?s?|lon(gitude)?|easting|a?cross_?track|pixels_per_line|ccd_pixels"
_BANDS = r".*(band|wavelength|channel|spectral|wavenumber).*|wl|wvl|lambda"


def check_rank(shape: tuple[int, ...]) -> None:
    if len(shape) not in (2, 3):
        raise InputError(
            f"The array has shape {shape}; give a (rows, cols, bands) cube "
            "or a (samples, bands) table."
        )


def is_band_name(name: str) -> bool:
    return bool(re.fullmatch(_BANDS, name.lower()))


def order_from_names(names: Sequence[str]) -> Order:
    """Place the axes whose names are known; the others fill the gaps in their stored order."""
    patterns = (_ROWS, _COLUMNS, _BANDS) if len(names) == 3 else (_ROWS, _BANDS)
    free = list(range(len(names)))
    known = {}
    for pattern in patterns:
        matches = [axis for axis in free if re.fullmatch(pattern, names[axis].lower())]
        if matches:
            known[pattern] = matches[-1]
            free.remove(matches[-1])
    return tuple(known[pattern] if pattern in known else free.pop(0) for pattern in patterns)


def parse_axes(axes: str | Sequence[str], shape: tuple[int, ...]) -> Order:
    """The order that a user gives, such as "bands,rows,cols"."""
    names = re.findall(r"\w+", axes) if isinstance(axes, str) else list(map(str, axes))
    names = [name.lower().replace("column", "col").removesuffix("s") + "s" for name in names]
    roles = ("rows", "cols", "bands") if len(shape) == 3 else ("samples", "bands")
    if sorted(names) != sorted(roles):
        raise InputError(
            f"The axes {axes!r} do not fit an array of shape {shape}; "
            f"give {','.join(roles)} in the order they are stored."
        )
    return tuple(names.index(role) for role in roles)
