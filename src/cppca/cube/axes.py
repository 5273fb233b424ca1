"""Which axis of a stored array is the rows, which the columns and which the bands."""

import re
from collections.abc import Sequence
from typing import TypeAlias

from cppca.errors import InputError, NotACubeError

# The stored axes of (rows, cols, bands), or of (samples, bands).
Order: TypeAlias = tuple[int, ...]
# A user's names for the stored axes, such as "bands,rows,cols", if any are given.
Axes: TypeAlias = str | Sequence[str] | None

INTERLEAVE_ORDERS: dict[str, Order] = {"bsq": (1, 2, 0), "bil": (0, 2, 1), "bip": (0, 1, 2)}
#: The other way round: which of (rows, cols, bands) each stored axis is.
STORED_AXES = {"bsq": (2, 0, 1), "bil": (0, 2, 1), "bip": (0, 1, 2)}
ROLES = ("rows", "cols", "bands")

# The names that products give their dimensions, in lower case.
_ROWS = (
    r"n?y(_?dim|c)?|(dim|size)_?y|south_north|(n_?)?(rows?|lines?)|r?lat(itude)?|northing|height|(down|along)_?track"
    r"|number_of_(lines|scans)|scan(s|lines?)?"
)
_COLUMNS = (
    r"n?x(_?dim|c)?|(dim|size)_?x|west_east|(n_?)?col(umn)?s?|r?lon(gitude)?|easting|width|a?cross_?track|pixels_per_line"
    r"|ccd_pixels|ground_pixel"
)
_BANDS = r".*(band|wavelength|channel|spectral|wavenumber).*|c|wl|wvl|lambda|energy"


def check_rank(shape: tuple[int, ...]) -> None:
    series = " To store a time series whole, use cppca.ZarrCodec (see docs/archives.md)."
    if len(shape) not in (2, 3):
        raise (InputError if len(shape) > 3 else NotACubeError)(
            f"The array has shape {shape}; give a (rows, cols, bands) cube or a (samples, bands) "
            f"table.{series if len(shape) > 3 else ''}"
        )


def is_band_name(name: str) -> bool:
    return bool(re.fullmatch(_BANDS, name.lower()))


def names_an_image(names: Sequence[str]) -> bool:
    """Whether rows and columns are both among these names."""
    roles = (_ROWS, f"{_COLUMNS}|samples?")
    return all(any(re.fullmatch(role, name.lower()) for name in names) for role in roles)


def kept_axes(shape: Sequence[int], names: Sequence[str] = (), rank: int = 3) -> list[int]:
    """Squeeze a shape down to `rank` axes, dropping those with no known name first."""
    roles = f"{_ROWS}|{_COLUMNS}|{_BANDS}"
    spare = [axis for axis, size in enumerate(shape) if size == 1]
    spare.sort(key=lambda axis: bool(names and re.fullmatch(roles, names[axis].lower())))
    dropped = spare[: max(0, len(shape) - rank)]
    return [axis for axis in range(len(shape)) if axis not in dropped]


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
    roles = ROLES if len(shape) == 3 else ("samples", "bands")
    if sorted(names) != sorted(roles):
        raise InputError(
            f"The axes {axes!r} do not fit an array of shape {shape}; "
            f"give {','.join(roles)} in the order they are stored."
        )
    return tuple(names.index(role) for role in roles)
