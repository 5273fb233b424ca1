"""How positions and lists change when part of a cube is taken."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cppca.cube.metadata.position import Transform, format_map_info, map_info_transform
from cppca.cube.metadata.text import as_text, parse_floats, split_list

#: The ENVI keys that `crs`, `transform` and `gcps` stand for; and all that place a cube.
MAP_KEYS = ("map info", "projection info", "coordinate system string", "geo points")
SPATIAL_KEYS = (*MAP_KEYS, "pixel size", "rpc info", "x start", "y start")
# Lists that may have as many items as the cube has bands, by coincidence: ENVI's, then CF's.
_NOT_PER_BAND = (*SPATIAL_KEYS, "description", "spectra names", "z plot range", "z plot titles")
_NOT_PER_BAND_CF = ("geotransform", "valid_range", "missing_value", "flag_values")


class GridAxis(NamedTuple):
    """Evenly spaced pixels: the size of each, and the outer edge of the first."""

    step: float
    edge: float


def cut_transform(transform: Transform, rows: GridAxis, columns: GridAxis) -> Transform:
    """The transform of a new grid, whose axes are given in the pixels of the old one."""
    a, b, c, d, e, f = transform
    c, f = c + a * columns.edge + b * rows.edge, f + d * columns.edge + e * rows.edge
    return a * columns.step, b * rows.step, c, d * columns.step, e * rows.step, f


def cut_position(fields: Mapping[str, Any], rows: GridAxis, columns: GridAxis) -> dict[str, Any]:
    """The `transform`, `gcps` and `rpcs` among some fields of Metadata, for such a grid."""
    transform = fields.get("transform") and cut_transform(fields["transform"], rows, columns)
    points = [
        ((row - rows.edge) / rows.step, (column - columns.edge) / columns.step, *place)
        for row, column, *place in fields.get("gcps", ())
    ]
    terms = dict(fields.get("rpcs", {}))
    for name, axis in (("LINE", rows), ("SAMP", columns)):
        first = axis.edge + (axis.step - 1) / 2  # The coefficients count from pixel centres.
        for key, start in ((f"{name}_OFF", first), (f"{name}_SCALE", 0)):
            if value := parse_floats(terms.get(key, "").split()[:1]):
                terms[key] = as_text((value[0] - start) / axis.step)
    return {"transform": transform, "gcps": points, "rpcs": terms}


def select_bands(keys: Mapping[str, Any], bands: Sequence[int], n_bands: int) -> dict[str, Any]:
    """Header keys or attributes, with each per-band list cut to these bands."""
    selected: dict[str, Any] = {}
    for key, value in keys.items():
        spelled = isinstance(value, str) and value.startswith("{")
        items = split_list(value) if spelled else value if isinstance(value, list) else []
        if key == "default bands":
            renumbered = {band + 1.0: index + 1 for index, band in enumerate(bands)}
            shown = parse_floats(map(str, items))
            if shown and all(band in renumbered for band in shown):
                selected[key] = as_text([renumbered[band] for band in shown])
        elif items and len(items) == n_bands and key not in _NOT_PER_BAND + _NOT_PER_BAND_CF:
            kept = [items[band] for band in bands]
            selected[key] = as_text(kept) if spelled else kept
        else:
            selected[key] = value
    return selected


def cut_envi_keys(envi: Mapping[str, str], rows: slice, columns: slice) -> dict[str, str]:
    """An ENVI header's keys for a window: its position, and a library's names of spectra."""
    moved, top, left = dict(envi), rows.start or 0, columns.start or 0
    if (names := split_list(envi.get("spectra names", ""))) != names[rows]:
        moved["spectra names"] = as_text(names[rows])
    if not (top or left):
        return moved
    if transform := map_info_transform(envi.get("map info", "")):
        transform = cut_transform(transform, GridAxis(1, top), GridAxis(1, left))
        moved["map info"] = format_map_info(transform, None, envi["map info"])
    # What to add to the first items of each key: tie points are (x, y, latitude, longitude).
    for key, steps in (
        ("x start", [left]),
        ("y start", [top]),
        ("rpc info", [-top, -left]),
        ("geo points", [-left, -top, 0, 0] * envi.get("geo points", "").count(",")),
    ):
        if values := parse_floats(split_list(envi.get(key, ""))):
            added = [value + step for value, step in zip(values, steps, strict=False)]
            moved[key] = as_text([*added, *values[len(added) :]] if values[1:] else added[0])
    return moved
