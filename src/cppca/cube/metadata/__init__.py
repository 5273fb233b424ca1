"""What a cube carries besides its values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from cppca.cube.metadata import fields, position
from cppca.cube.metadata.fields import FIELDS, MAPPINGS, PER_BAND, storable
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


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Metadata:
    """A cube's bands, invalid values, place on the map and attributes. Every field is optional.

    Lists and arrays are accepted wherever a field is a tuple. Use `dataclasses.replace` to change
    a field.

    Parameters
    ----------
    wavelengths, fwhm, wavelength_units
        The centre and the width of each band, and their unit.
    good_bands, band_names
        One flag and one name a band. A bad band's flag is False.
    nodata, missing_values, valid_range
        The no-data value, further values that mark a sample as invalid, and the lowest and highest
        valid value (either may be None).
    scales, offsets, reflectance_scale
        Stored values are never rescaled: a band's physical value is `stored * scale + offset`, and
        a reflectance is that divided by `reflectance_scale`.
    crs
        The coordinate system of `transform` or `gcps`, as WKT or "EPSG:n".
    transform
        (a, b, c, d, e, f) in rasterio's order: a pixel's corner is at x = a·col + b·row + c,
        y = d·col + e·row + f.
    gcps, rpcs
        Ground control points as (row, col, x, y, z), and rational polynomial coefficients as
        GDAL's keys and text.
    interleave
        "bsq", "bil" or "bip": how ENVI and GeoTIFF files order the samples.
    coding
        How a decoded cube was coded, such as "lossless". It is left out of comparisons.
    tags, attributes, band_attributes
        JSON values that describe the file, the cube, and (one a band) its bands. A mapping in
        `tags` holds the attributes of a group, or a GeoTIFF's domain.
    variables
        A container's scalars and texts, and what describes its coordinates, each as
        `{"value": ..., "attributes": {...}}`.
    envi
        The other keys of an ENVI header.
    layout
        A NetCDF or Zarr source's names and order, which a copy in its format takes. It is left out
        of comparisons. Set it to `{}` for the usual names.

    Examples
    --------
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
    layout: Mapping[str, Any] = field(default_factory=dict)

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
        """Compact JSON: one object with a member for each field that is set."""
        return fields.fields_to_json(self.present())

    @classmethod
    def from_json(cls, text: str | bytes, *, bands: int) -> Self:
        """Read what `to_json` wrote for a cube of this many bands. The text is not trusted."""
        try:
            members = fields.fields_from_json(text, bands)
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
