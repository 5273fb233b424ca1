"""The bands that a user or a product names: by their numbers, or by ranges of wavelength."""

import re
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from cppca.arrays import Array
from cppca.cube.metadata import Metadata
from cppca.cube.metadata.text import numbers
from cppca.errors import InputError

#: Band numbers from 0 and (low, high) ranges in nm; or such a list as text: "0:5,1340-1445nm".
BandChoice: TypeAlias = str | int | Sequence[int | range | Sequence[float]] | Array

_ITEM = re.compile(r"(\d+)|(\d*):(\d*)|(\d+\.?\d*)(?:nm|[uµμ]m)?[-–](\d+\.?\d*)(nm|[uµμ]m)?")
_HOW = "give band numbers from 0 and ranges in nm, as in [0, 1, (1340, 1445)] or 0:2,1340-1445nm"


def with_bad_bands(metadata: Metadata, choice: BandChoice, n_bands: int) -> Metadata:
    """With these bands flagged bad, besides those that already are."""
    items: Any = choice if np.iterable(choice) else [choice]
    if isinstance(choice, str):
        texts = re.split(r"[\s,;]+", re.sub(r"\s+(?=[-–:nuµμ])|(?<=[-–:])\s+", "", choice.lower()))
        items = [_parse(text, metadata, n_bands) for text in texts if text]
    elif len(items := list(items)) == n_bands and all(type(i) in (bool, np.bool_) for i in items):
        items = np.flatnonzero(items)
    good = np.array(metadata.good_bands or [True] * n_bands)
    for band in (band for item in items for band in _bands_in(item, metadata)):
        if isinstance(band, bool) or not isinstance(band, Integral) or int(band) < 0:
            raise InputError(f"The bad bands include {band!r:.40}; {_HOW}.")
        if int(band) >= n_bands:
            raise InputError(f"There is no band {band} among the cube's {n_bands}; {_HOW}.")
        good[int(band)] = False
    if not good.any():
        raise InputError("That would flag every band as bad; leave some good.")
    return replace(metadata, good_bands=tuple(good))


def _bands_in(item: Any, metadata: Metadata) -> Sequence[Any]:
    """The band numbers that one item of a choice stands for. A range of nm has both its ends."""
    if isinstance(item, range | str) or not np.iterable(item):
        return item if isinstance(item, range) else [item]
    if not (limits := numbers(list(item), 2)):
        raise InputError(f"{item!r:.60} is not a range; give two wavelengths in nm.")
    if (centres := metadata.nanometres()) is None:
        raise InputError("The cube states no wavelengths; choose its bands by their numbers.")
    low, high = sorted(limits)
    if inside := [band for band, centre in enumerate(centres) if low <= round(centre, 6) <= high]:
        return inside
    raise InputError(
        f"No band lies between {low:g} and {high:g} nm; "
        f"give a range within {min(centres):g} to {max(centres):g} nm."
    )


def _parse(text: str, metadata: Metadata, n_bands: int) -> int | range | tuple[float, float]:
    """One item of a list. "a-b" with no unit is whichever of its two meanings fits the cube."""
    if not (found := _ITEM.fullmatch(text)):
        raise InputError(f"The bad bands include {text!r:.40}; {_HOW}.")
    band, start, stop, low, high, unit = found.groups()
    if not low:
        return int(band) if band else range(int(start or 0), int(stop or n_bands))
    if not unit and (low + high).isdecimal() and int(low) <= int(high) < n_bands:
        if any(int(low) <= centre <= int(high) for centre in metadata.nanometres() or ()):
            raise InputError(
                f"{text} could be band numbers or wavelengths; "
                f"write {low}:{int(high) + 1} or {text}nm."
            )
        return range(int(low), int(high) + 1)
    factor = 1 if unit in (None, "nm") else 1000
    return round(float(low) * factor, 6), round(float(high) * factor, 6)
