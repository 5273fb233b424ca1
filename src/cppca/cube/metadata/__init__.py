"""What a cube carries besides its values."""

import json
import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from cppca.cube.axes import INTERLEAVE_ORDERS
from cppca.cube.metadata import position
from cppca.cube.metadata.text import decode_text
from cppca.errors import InputError

_MAX_REPR = 100  # Characters shown of one field: about a line.
_NANOMETRES_PER_UNIT = {
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1.0),
    **dict.fromkeys(("um", "μm", "micrometer", "micrometre", "micron"), 1e3),
    **dict.fromkeys(("mm", "millimeter", "millimetre"), 1e6),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 1e7),
    **dict.fromkeys(("m", "meter", "metre"), 1e9),
    "angstrom": 0.1,
}
NUMBER_LISTS = ("wavelengths", "fwhm", "scales", "offsets")
PER_BAND = (*NUMBER_LISTS, "good_bands", "band_names")
MAPPINGS = ("rpcs", "attributes", "band_attributes", "variables", "envi", "tags", "layout")
_MAX_DEPTH = 8  # A limit on the nesting of attributes, which may come from a damaged stream.
_MAX_PATTERN = 200  # The format's limit on the length of a pattern of band names.


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Metadata:
    """A cube's bands, invalid values, place on the map and attributes. Every field is optional.

    A field that is a tuple takes a list or an array too. Change one with `dataclasses.replace`.

    Args:
        wavelengths, fwhm, wavelength_units: The centre and the width of each band, and their unit.
        good_bands, band_names: One flag and one name a band. A bad band's flag is False.
        nodata, missing_values, valid_range: The no-data value, further values that mark a sample as
            invalid, and the lowest and highest valid value (either may be None).
        scales, offsets, reflectance_scale: Stored values are never rescaled: a band's physical
            value is `stored * scale + offset`, and a reflectance is that divided by
            `reflectance_scale`.
        crs: The coordinate system of `transform` or `gcps`, as WKT or "EPSG:n".
        transform: (a, b, c, d, e, f) in rasterio's order: a pixel's corner is at x = a·col + b·row
            + c, y = d·col + e·row + f.
        gcps, rpcs: Ground control points as (row, col, x, y, z), and rational polynomial
            coefficients as GDAL's keys and text.
        interleave: "bsq", "bil" or "bip": how ENVI and GeoTIFF files order the samples.
        coding: How a decoded cube was coded, such as "lossless". It is left out of comparisons.
        tags, attributes, band_attributes: JSON values that describe the file, the cube, and (one a
            band) its bands. A mapping in `tags` holds the attributes of a group, or a GeoTIFF's
            domain.
        variables: A container's scalars and texts, and what describes its coordinates, each as
            `{"value": ..., "attributes": {...}}`.
        envi: The other keys of an ENVI header.
        layout: The names and order in a NetCDF or Zarr source, which a copy in its format takes.
            Set it to `{}` for the usual names. It is left out of comparisons.

    Examples:
        >>> import cppca
        >>> metadata = cppca.Metadata(wavelengths=[0.45, 0.55], wavelength_units="µm", nodata=-9999)
        >>> metadata.nanometres()
        (450.0, 550.0)
    """

    wavelengths: tuple[float, ...] | None = None
    fwhm: tuple[float, ...] | None = None
    wavelength_units: str | None = None
    good_bands: tuple[bool, ...] | None = None
    band_names: tuple[str, ...] | None = None
    nodata: int | float | None = None
    missing_values: tuple[int | float, ...] | None = None
    valid_range: tuple[int | float | None, int | float | None] | None = None
    scales: tuple[float, ...] | None = None
    offsets: tuple[float, ...] | None = None
    reflectance_scale: float | None = None
    crs: str | None = None
    transform: tuple[float, ...] | None = None
    gcps: tuple[tuple[float, ...], ...] | None = None
    rpcs: Mapping[str, str] = field(default_factory=dict)
    interleave: str | None = None
    coding: str | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    band_attributes: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    variables: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    envi: Mapping[str, str] = field(default_factory=dict)
    tags: Mapping[str, Any] = field(default_factory=dict)
    layout: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, (convert, expected) in FIELDS.items():
            value = getattr(self, name)
            if value is None and name not in MAPPINGS:
                continue
            try:
                object.__setattr__(self, name, convert(value))
            except (TypeError, ValueError, OverflowError):
                raise InputError(
                    f"The metadata's {name} must be {expected}, not {value!r:.60}."
                ) from None

    def __eq__(self, other: object) -> bool:
        # Dictionaries compare by identity first, so a no-data value of NaN equals itself.
        ignored = {"coding": None, "layout": None}
        return isinstance(other, Metadata) and vars(self) | ignored == vars(other) | ignored

    def __repr__(self) -> str:
        def brief(name: str, value: Any) -> str:
            if name in PER_BAND and len(value) > 3:
                return f"({value[0]!r}, ..., {value[-1]!r})"
            return text if len(text := repr(value)) <= _MAX_REPR else f"{text[: _MAX_REPR - 3]}..."

        listed = (f"{name}={brief(name, value)}" for name, value in self.present().items())
        return f"Metadata({', '.join(listed)})"

    def present(self) -> dict[str, Any]:
        """The fields that are set, by name."""
        return {name: value for name, value in vars(self).items() if value not in (None, {})}

    def checked_for(self, bands: int, dtype: np.dtype[Any]) -> Self:
        """Check the per-band lists; round invalid values to `dtype`, or drop those it lacks."""
        self._check_lengths(bands)
        others = (storable(value, dtype) for value in self.missing_values or ())
        missing = tuple(value for value in others if value is not None)
        return replace(self, nodata=storable(self.nodata, dtype), missing_values=missing)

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
        envi = {key: value for key, value in self.envi.items() if key in position.SPATIAL_KEYS}
        place = {name: getattr(self, name) for name in ("crs", "transform", "gcps", "rpcs")}
        return Metadata(envi=envi, **place)

    def window(
        self, rows: slice, columns: slice, bands: Sequence[int], *, n_bands: int | None = None
    ) -> Self:
        """The metadata of `cube[rows, columns][..., bands]`, for slices of step 1 from 0 or more.

        `n_bands` is the whole cube's band count. It tells which of the other lists are per
        band, and is needed only when no field is.
        """
        top, left = rows.start or 0, columns.start or 0
        lists = {name: value for name, value in self.present().items() if name in PER_BAND}
        n_bands = n_bands or max(map(len, [*lists.values(), *self.band_attributes.values(), ()]))

        def pick(lists: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
            return {name: [values[band] for band in bands] for name, values in lists.items()}

        changes = pick(lists)
        changes.update(band_attributes=pick(self.band_attributes), envi=self.envi)
        if list(bands) != list(range(n_bands)):
            for name in ("envi", "tags", "attributes"):
                changes[name] = position.select_bands(getattr(self, name), bands, n_bands)
        changes["envi"] = position.cut_envi_keys(changes["envi"], rows, columns)
        if top or left:
            down, across = position.GridAxis(1, top), position.GridAxis(1, left)
            changes |= position.cut_position(self.present(), down, across)
        return replace(self, **changes)

    def to_json(self) -> str:
        """Compact JSON: one object with a member for each field that is set.

        A per-band list of equal numbers is that number, and {"float32": list} is a list to round
        to single precision. Flags are 0 and 1, a no-data value that is not finite is "nan", "inf"
        or "-inf", and regular band names are one pattern.
        """
        members = self.present()
        if self.good_bands:
            members["good_bands"] = [int(flag) for flag in self.good_bands]
        for name in PER_BAND:
            if name != "band_names" and len(set(members.get(name, ()))) == 1:
                members[name] = members[name][0]
            elif name in NUMBER_LISTS and (short := float32_spelling(members.get(name, ()))):
                members[name] = min(members[name], {"float32": short}, key=lambda v: len(str(v)))
        if self.band_names:
            members["band_names"] = _pattern(self.band_names, self.wavelengths) or self.band_names
        if not math.isfinite(self.nodata or 0):
            members["nodata"] = str(self.nodata)
        return json.dumps(members, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes, *, bands: int) -> Self:
        """Read what `to_json` wrote for a cube of this many bands. The text is not trusted."""
        try:
            members = _fields_from_json(text, bands)
        except (ValueError, TypeError, IndexError, OverflowError, RecursionError):
            raise InputError(
                "The metadata is not a JSON object of known fields; it is damaged."
            ) from None
        metadata = cls(**members)
        metadata._check_lengths(bands)
        return metadata

    def _check_lengths(self, bands: int) -> None:
        lists = [(name, getattr(self, name)) for name in PER_BAND]
        for name, values in (*lists, *self.band_attributes.items()):
            if values is not None and len(values) != bands:
                raise InputError(
                    f"The metadata has {len(values)} {name} for {bands} bands; give one per band."
                )


def to_plain(value: Any, depth: int = 0) -> Any:
    """A library's value as standard JSON, or else a ValueError. Arrays of one become scalars."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufSUOT":
        value = value.item() if value.size == 1 else value.tolist()
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        value = value.encode(errors="surrogateescape")  # h5py escapes what is not UTF-8.
    if isinstance(value, bytes):
        value = value.decode() if value.isascii() else decode_text(value)
    if isinstance(value, str):
        return str(value.replace("\0", ""))
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**64):
        return value
    if depth < _MAX_DEPTH and isinstance(value, list | tuple):
        return [to_plain(item, depth + 1) for item in value]
    if depth < _MAX_DEPTH and isinstance(value, Mapping):
        return {to_plain(str(key)): to_plain(item, depth + 1) for key, item in value.items()}
    raise ValueError(value)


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


def float32_spelling(values: Iterable[float]) -> list[float] | None:
    """Shorter decimals that round to the same float32 values; None if these are not float32."""
    given = list(values)
    if any(storable(value, np.dtype("float32")) != value for value in given):
        return None
    short = [float(str(np.float32(value))) for value in given]
    return None if short == given else short


def _valid(value: Any, condition: bool) -> Any:
    if not condition:
        raise ValueError(value)
    return value


def _sample(value: Any) -> int | float:
    _valid(value, isinstance(value, numbers.Real) and not isinstance(value, bool))
    if isinstance(value, numbers.Integral) and abs(int(value)) < 1 << 64:
        return int(value)
    # Always the same NaN object, so that equal metadata compares equal.
    return math.nan if math.isnan(value) else float(value)


def _finite_sample(value: Any) -> int | float:
    return _sample(_valid(value, math.isfinite(_sample(value))))


def _finite(value: Any) -> float:
    return float(_finite_sample(value))


def _text(value: Any) -> str:
    """Text that every format can store: valid Unicode without NUL."""
    return str(_valid(value, isinstance(value, str))).replace("\0", "").encode().decode()


def _each(convert: Callable[[Any], Any]) -> Callable[[Iterable[Any]], tuple[Any, ...]]:
    return lambda items: tuple(map(convert, _valid(items, not isinstance(items, str | Mapping))))


def _named(convert: Callable[[Any], Any]) -> Callable[[Any], dict[str, Any]]:
    def check(mapping: Any) -> dict[str, Any]:
        _valid(mapping, isinstance(mapping, Mapping))
        return {_text(key): convert(value) for key, value in mapping.items()}

    return check


def _transform(value: Any) -> tuple[float, ...]:
    terms = _each(_finite)(value)
    _valid(terms, len(terms) == 6 or terms[6:] == (0, 0, 1))  # rasterio's Affine has nine.
    return terms[:6]


def _range(value: Any) -> tuple[Any, ...]:
    low, high = _each(lambda end: None if end is None else _finite_sample(end))(value)
    return low, high


def _point(value: Any) -> tuple[float, ...]:
    terms = _each(_finite)(value)
    return (*_valid(terms, len(terms) in (4, 5)), 0.0)[:5]


def _variable(value: Any) -> dict[str, Any]:
    members = _named(to_plain)(value)
    _valid(value, members.keys() <= {"value", "attributes"})
    _valid(value, isinstance(members.get("attributes", {}), dict))
    return members


#: For each field: a function that converts a value or raises, and what the field expects.
FIELDS: dict[str, tuple[Callable[[Any], Any], str]] = {
    **dict.fromkeys(NUMBER_LISTS, (_each(_finite), "a list of finite numbers")),
    **dict.fromkeys(("wavelength_units", "crs", "coding"), (lambda v: _text(v) or None, "text")),
    **dict.fromkeys(("envi", "rpcs"), (_named(_text), "a mapping of text to text")),
    **dict.fromkeys(("tags", "attributes"), (_named(to_plain), "a mapping of text to JSON values")),
    "layout": (_named(_named(to_plain)), "what `cppca.read` recorded, or {}"),
    "band_attributes": (_named(_each(to_plain)), "a mapping of text to lists"),
    "variables": (_named(_variable), 'a mapping of text to {"value": ..., "attributes": {...}}'),
    "good_bands": (_each(lambda v: bool(_valid(v, v in (0, 1)))), "a list of True and False"),
    "band_names": (_each(_text), "a list of text"),
    "nodata": (_sample, "a number"),
    "missing_values": (lambda values: _each(_finite_sample)(values) or None, "finite numbers"),
    "valid_range": (_range, "two finite numbers, either of which may be None"),
    "reflectance_scale": (_finite, "a finite number"),
    "transform": (_transform, "six finite numbers"),
    "gcps": (lambda points: _each(_point)(points) or None, "a list of (row, col, x, y, z)"),
    "interleave": (lambda value: _valid(value, value in INTERLEAVE_ORDERS), "bsq, bil or bip"),
}


def _fields_from_json(text: str | bytes, bands: int) -> dict[str, Any]:
    """Members that make no sense raise a built-in error, or stay as they are."""
    fields = json.loads(text)
    if not isinstance(fields, dict) or fields.keys() - FIELDS.keys():
        raise ValueError(text)
    floats = FIELDS["wavelengths"][0]
    for name in PER_BAND:
        if isinstance(fields.get(name), int | float):
            fields[name] = [fields[name]] * bands
        elif name in NUMBER_LISTS and isinstance(fields.get(name), dict):
            given = floats(fields[name].get("float32", ""))
            fields[name] = [storable(value, np.dtype("float32")) for value in given]
    if fields.get("nodata") in ("nan", "inf", "-inf"):
        fields["nodata"] = float(fields["nodata"])
    if isinstance(names := fields.get("band_names"), str) and len(names) <= _MAX_PATTERN:
        fields["band_names"] = _names(names, bands, floats(fields.get("wavelengths") or ()))
    return fields


def _names(pattern: str, bands: int, wavelengths: Sequence[float] | None) -> tuple[str, ...]:
    """Band names from a pattern: {0} and {1} count bands from 0 and 1; {w} is the wavelength."""
    return tuple(
        pattern.replace("{0}", str(band))
        .replace("{1}", str(band + 1))
        .replace("{w}", str(wavelengths[band]) if wavelengths else "")
        for band in range(bands)
    )


def _pattern(names: tuple[str, ...], wavelengths: Sequence[float] | None) -> str | None:
    """The pattern that `_names` turns into these names, if there is one."""
    last = names[-1]
    if wavelengths and len(wavelengths) == len(names):
        last = last.replace(str(wavelengths[-1]), "{w}")
    else:
        wavelengths = None
    for first in (1, 0):
        pattern = last.replace(str(len(names) - 1 + first), f"{{{first}}}", 1)
        if len(pattern) <= _MAX_PATTERN and _names(pattern, len(names), wavelengths) == names:
            return pattern
    return None
