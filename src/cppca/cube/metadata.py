"""What a cube carries besides its values."""

import json
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

from cppca.cube import map_info
from cppca.cube.axes import INTERLEAVE_ORDERS
from cppca.cube.text import format_number, join_list, parse_floats, split_list
from cppca.errors import InputError

_MEASURES = ("wavelengths", "fwhm", "scales", "offsets")
_PER_BAND = (*_MEASURES, "good_bands", "band_names")

_SPATIAL_KEYS = (
    "map info",
    "projection info",
    "geo points",
    "pixel size",
    "rpc info",
    "x start",
    "y start",
)
# ENVI lists that may have as many items as the cube has bands, by coincidence.
_NOT_PER_BAND = (*_SPATIAL_KEYS, "description", "default bands", "z plot range", "z plot titles")
_NANOMETRES_PER_UNIT = {
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1.0),
    **dict.fromkeys(("um", "μm", "micrometer", "micrometre", "micron"), 1e3),
    **dict.fromkeys(("mm", "millimeter", "millimetre"), 1e6),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 1e7),
    **dict.fromkeys(("m", "meter", "metre"), 1e9),
    "angstrom": 0.1,
}
_MAX_PATTERN = 200


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Metadata:
    """A cube's bands, no-data value and place on the map. Every field is optional.

    Stored values are never rescaled: a physical value is `stored * scale + offset`, and a
    reflectance is that divided by `reflectance_scale`. `transform` is (a, b, c, d, e, f) in
    rasterio's order: a pixel's corner is at x = a·col + b·row + c, y = d·col + e·row + f.
    `crs` is WKT or "EPSG:n". `envi` holds an ENVI header's other keys, and `tags` a GeoTIFF's.
    Lists and arrays are accepted wherever a field is a tuple.
    """

    wavelengths: tuple[float, ...] | None = None
    fwhm: tuple[float, ...] | None = None
    wavelength_units: str | None = None
    good_bands: tuple[bool, ...] | None = None
    band_names: tuple[str, ...] | None = None
    nodata: int | float | None = None
    scales: tuple[float, ...] | None = None
    offsets: tuple[float, ...] | None = None
    reflectance_scale: float | None = None
    crs: str | None = None
    transform: tuple[float, ...] | None = None
    interleave: str | None = None
    coding: str | None = None
    envi: Mapping[str, str] = field(default_factory=dict)
    tags: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, (convert, expected) in _FIELDS.items():
            value = getattr(self, name)
            if value is None and convert is not _texts:
                continue
            try:
                object.__setattr__(self, name, convert(value))
            except (TypeError, ValueError, OverflowError):
                raise InputError(
                    f"The metadata's {name} must be {expected}, not {value!r:.60}."
                ) from None

    def __eq__(self, other: object) -> bool:
        # Dictionaries, unlike dataclasses, take the one NaN object for equal to itself.
        return isinstance(other, Metadata) and (
            self._present() | {"coding": None} == other._present() | {"coding": None}
        )

    def __repr__(self) -> str:
        def brief(name: str, value: Any) -> str:
            if name in _PER_BAND and len(value) > 3:
                return f"({value[0]!r}, ..., {value[-1]!r})"
            return text if len(text := repr(value)) <= 100 else f"{text[:97]}..."

        listed = (f"{name}={brief(name, value)}" for name, value in self._present().items())
        return f"Metadata({', '.join(listed)})"

    def fitted(self, bands: int, dtype: np.dtype[Any]) -> Self:
        """Check the per-band lists; round no-data to `dtype`, or drop it if no sample can be it."""
        self._check_lengths(bands)
        return replace(self, nodata=storable(self.nodata, dtype))

    def nanometres(self) -> tuple[float, ...] | None:
        """The wavelengths in nm, or None if there are none or their unit is not a length.

        With no stated unit, values all below 100 are taken as µm and others as nm.
        """
        if not self.wavelengths:
            return None
        unit = (self.wavelength_units or "unknown").strip().casefold().removesuffix("s")
        if unit == "unknown":
            unit = "um" if max(self.wavelengths) < 100 else "nm"
        if unit in ("wavenumber", "cm-1", "1/cm") and min(self.wavelengths) > 0:
            return tuple(1e7 / value for value in self.wavelengths)
        factor = _NANOMETRES_PER_UNIT.get(unit)
        return tuple(value * factor for value in self.wavelengths) if factor else None

    def spatial_only(self) -> "Metadata":
        """The georeferencing alone, for images whose bands are not the cube's."""
        envi = {key: value for key, value in self.envi.items() if key in _SPATIAL_KEYS}
        return Metadata(crs=self.crs, transform=self.transform, envi=envi)

    def window(
        self, rows: slice, columns: slice, bands: Sequence[int], *, n_bands: int | None = None
    ) -> Self:
        """The metadata of `cube[rows, columns][..., bands]`, for slices of step 1 from 0 or more.

        `n_bands` is the whole cube's band count. It tells which of the `envi` lists are per
        band, and is needed only when no field is.
        """
        top, left = rows.start or 0, columns.start or 0
        lists = {name: value for name, value in self._present().items() if name in _PER_BAND}
        n_bands = n_bands or max(map(len, lists.values()), default=0)
        changes: dict[str, Any] = {
            name: [values[band] for band in bands] for name, values in lists.items()
        }
        envi = dict(self.envi)
        if list(bands) != list(range(n_bands)):
            envi = _select_bands(envi, bands, n_bands)
        if top or left:
            envi = _move_origin(envi, top, left)
            changes["transform"] = self.transform and map_info.shift(self.transform, top, left)
        return replace(self, envi=envi, **changes)

    def to_json(self) -> str:
        """Compact JSON: one object with a member for each field that is set.

        A per-band list of equal numbers is that number, and {"float32": list} is a list to round
        to single precision. Flags are 0 and 1, a no-data value that is not finite is "nan", "inf"
        or "-inf", and regular band names are one pattern.
        """
        members = self._present()
        if self.good_bands:
            members["good_bands"] = [int(flag) for flag in self.good_bands]
        for name in _PER_BAND:
            if name != "band_names" and len(set(members.get(name, ()))) == 1:
                members[name] = members[name][0]
            elif name in _MEASURES and name in members:
                members[name] = _shortest(members[name])
        if self.band_names:
            members["band_names"] = _pattern(self.band_names, self.wavelengths) or self.band_names
        if isinstance(self.nodata, float) and not math.isfinite(self.nodata):
            members["nodata"] = str(self.nodata)
        return json.dumps(members, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes, *, bands: int) -> Self:
        """Read what `to_json` wrote for a cube of this many bands. The text is not trusted."""
        try:
            members = json.loads(text)
        except (ValueError, RecursionError):
            members = None
        if not isinstance(members, dict) or not members.keys() <= _FIELDS.keys():
            raise InputError("The metadata is not a JSON object of known fields; it is damaged.")
        for name in _PER_BAND:
            if isinstance(members.get(name), int | float):
                members[name] = [members[name]] * bands
            elif name in _MEASURES and isinstance(members.get(name), dict):
                given = getattr(cls(**{name: members[name].get("float32", "")}), name)
                members[name] = [storable(value, np.dtype("float32")) for value in given or ()]
        if members.get("nodata") in ("nan", "inf", "-inf"):
            members["nodata"] = float(members["nodata"])
        names = members.pop("band_names", None)
        metadata = cls(**members)
        metadata._check_lengths(bands)
        if isinstance(names, str) and len(names) <= _MAX_PATTERN:
            names = _expand(names, bands, metadata.wavelengths)
        metadata = replace(metadata, band_names=names)
        metadata._check_lengths(bands)
        return metadata

    def _present(self) -> dict[str, Any]:
        values = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        return {name: value for name, value in values.items() if value not in (None, {})}

    def _check_lengths(self, bands: int) -> None:
        for name in _PER_BAND:
            values = getattr(self, name)
            if values is not None and len(values) != bands:
                raise InputError(
                    f"The metadata has {len(values)} {name} for {bands} bands; give one per band."
                )


def storable(value: float | None, dtype: np.dtype[Any]) -> int | float | None:
    """`value` as a sample of `dtype` holds it, or None if none can."""
    if value is None:
        return None
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            stored = float(dtype.type(value))
        return stored if math.isfinite(stored) == math.isfinite(value) else None
    limits = np.iinfo(dtype)
    return int(value) if limits.min <= value <= limits.max and value == int(value) else None


def _select_bands(envi: dict[str, str], bands: Sequence[int], n_bands: int) -> dict[str, str]:
    selected = {}
    for key, value in envi.items():
        items = split_list(value) if value.startswith("{") else []
        if key == "default bands":
            renumbered = {band + 1.0: str(index + 1) for index, band in enumerate(bands)}
            shown = parse_floats(items)
            if shown and all(band in renumbered for band in shown):
                selected[key] = join_list(renumbered[band] for band in shown)
        elif items and len(items) == n_bands and key not in _NOT_PER_BAND:
            selected[key] = join_list(items[band] for band in bands)
        else:
            selected[key] = value
    return selected


def _move_origin(envi: dict[str, str], top: int, left: int) -> dict[str, str]:
    moved = dict(envi)
    if transform := map_info.parse_transform(envi.get("map info", "")):
        transform = map_info.shift(transform, top, left)
        moved["map info"] = map_info.format_map_info(transform, None, envi["map info"])
    # What to add to the first items of each key: tie points are (x, y, latitude, longitude).
    for key, steps in (
        ("x start", [left]),
        ("y start", [top]),
        ("rpc info", [-top, -left]),
        ("geo points", [-left, -top, 0, 0] * envi.get("geo points", "").count(",")),
    ):
        if values := parse_floats(split_list(envi.get(key, ""))):
            added = [value + step for value, step in zip(values, steps, strict=False)]
            items = [format_number(value) for value in (*added, *values[len(added) :])]
            moved[key] = join_list(items) if len(items) > 1 else items[0]
    return moved


def _shortest(values: tuple[float, ...]) -> object:
    """Products often hold single-precision numbers, which need half the digits of doubles."""
    single = np.dtype("float32")
    if any(storable(value, single) != value for value in values):
        return values
    rounded = {"float32": [float(str(np.float32(value))) for value in values]}
    return min(values, rounded, key=lambda spelling: len(str(spelling)))


def _expand(pattern: str, bands: int, wavelengths: Sequence[float] | None) -> tuple[str, ...]:
    """Band names from a pattern: {0} and {1} count bands from 0 and 1; {w} is the wavelength."""
    return tuple(
        pattern.replace("{0}", str(band))
        .replace("{1}", str(band + 1))
        .replace("{w}", str(wavelengths[band]) if wavelengths else "")
        for band in range(bands)
    )


def _pattern(names: tuple[str, ...], wavelengths: Sequence[float] | None) -> str | None:
    """The pattern that `_expand` turns into exactly these names, if there is one."""
    last = names[-1]
    if wavelengths and len(wavelengths) == len(names):
        last = last.replace(str(wavelengths[-1]), "{w}")
    else:
        wavelengths = None
    for first in (1, 0):
        pattern = last.replace(str(len(names) - 1 + first), f"{{{first}}}", 1)
        if len(pattern) <= _MAX_PATTERN and _expand(pattern, len(names), wavelengths) == names:
            return pattern
    return None


def _valid(value: Any, condition: bool) -> Any:
    if not condition:
        raise ValueError(value)
    return value


def _nodata(value: Any) -> int | float:
    _valid(value, isinstance(value, numbers.Real) and not isinstance(value, bool))
    if isinstance(value, numbers.Integral) and abs(int(value)) < 1 << 64:
        return int(value)
    # Always the same NaN object, so that equal metadata compares equal.
    return math.nan if math.isnan(value) else float(value)


def _finite(value: Any) -> float:
    return float(_valid(value, math.isfinite(_nodata(value))))


def _flag(value: Any) -> bool:
    return bool(_valid(value, value in (0, 1)))


def _text(value: Any) -> str:
    """Text that every format can store: valid Unicode without NUL."""
    return str(_valid(value, isinstance(value, str))).replace("\0", "").encode().decode()


def _texts(value: Any) -> dict[str, str]:
    _valid(value, isinstance(value, Mapping))
    return {_text(key): _text(item) for key, item in value.items()}


def _each(convert: Callable[[Any], Any]) -> Callable[[Iterable[Any]], tuple[Any, ...]]:
    return lambda items: tuple(map(convert, _valid(items, not isinstance(items, str | Mapping))))


def _transform(value: Any) -> tuple[float, ...]:
    terms = _each(_finite)(value)
    _valid(terms, len(terms) == 6 or terms[6:] == (0, 0, 1))  # An Affine has nine.
    return terms[:6]


_FIELDS: dict[str, tuple[Callable[[Any], Any], str]] = {
    **dict.fromkeys(_MEASURES, (_each(_finite), "a list of finite numbers")),
    **dict.fromkeys(
        ("wavelength_units", "crs", "coding"), (lambda value: _text(value) or None, "text")
    ),
    **dict.fromkeys(("envi", "tags"), (_texts, "a mapping of text to text")),
    "good_bands": (_each(_flag), "a list of True and False"),
    "band_names": (_each(_text), "a list of text"),
    "nodata": (_nodata, "a number"),
    "reflectance_scale": (_finite, "a finite number"),
    "transform": (_transform, "six finite numbers"),
    "interleave": (lambda value: _valid(value, value in INTERLEAVE_ORDERS), "bsq, bil or bip"),
}
