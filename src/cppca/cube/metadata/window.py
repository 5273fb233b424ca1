"""How positions and lists change when part of a cube is taken."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cppca.cube.metadata import map_info
from cppca.cube.metadata.map_info import Transform
from cppca.cube.metadata.text import format_number, join_list, parse_floats, split_list

SPATIAL_KEYS = (
    "map info",
    "projection info",
    "coordinate system string",
    "geo points",
    "pixel size",
    "rpc info",
    "x start",
    "y start",
)
# Lists that may have as many items as the cube has bands, by coincidence.
_NOT_PER_BAND = (
    *SPATIAL_KEYS,
    "description",
    "spectra names",
    "z plot range",
    "z plot titles",
    "geotransform",
    "valid_range",
    "missing_value",
    "flag_values",
)


class Cut(NamedTuple):
    """The pixels that are kept along one axis: `start`, `start + step`, and so on."""

    start: float
    step: float = 1

    @property
    def edge(self) -> float:
        """Where the first kept pixel begins, if it grows about its centre to fill the step."""
        return self.start + (1 - self.step) / 2


def cut_position(
    transform: Transform | None,
    gcps: Sequence[Sequence[float]] | None,
    rpcs: Mapping[str, str],
    rows: Cut,
    columns: Cut,
) -> dict[str, Any]:
    """Those three fields of Metadata, for the pixels that are kept."""
    if transform:
        a, b, c, d, e, f = map_info.shift(transform, rows.edge, columns.edge)
        transform = a * columns.step, b * rows.step, c, d * columns.step, e * rows.step, f
    points = [
        ((row - rows.edge) / rows.step, (column - columns.edge) / columns.step, *place)
        for row, column, *place in gcps or ()
    ]
    terms = dict(rpcs)
    for axis, cut in (("LINE", rows), ("SAMP", columns)):
        for key, start in ((f"{axis}_OFF", cut.start), (f"{axis}_SCALE", 0)):
            if value := parse_floats(terms.get(key, "").split()[:1]):
                terms[key] = format_number((value[0] - start) / cut.step)
    return {"transform": transform, "gcps": points, "rpcs": terms}


def select_bands(keys: Mapping[str, Any], bands: Sequence[int], n_bands: int) -> dict[str, Any]:
    """Header keys or attributes, with each per-band list cut to these bands."""
    selected: dict[str, Any] = {}
    for key, value in keys.items():
        spelled = isinstance(value, str) and value.startswith("{")
        items = split_list(value) if spelled else value if isinstance(value, list) else []
        if key == "default bands":
            renumbered = {band + 1.0: str(index + 1) for index, band in enumerate(bands)}
            shown = parse_floats(map(str, items))
            if shown and all(band in renumbered for band in shown):
                selected[key] = join_list(renumbered[band] for band in shown)
        elif items and len(items) == n_bands and key not in _NOT_PER_BAND:
            kept = [items[band] for band in bands]
            selected[key] = join_list(kept) if spelled else kept
        else:
            selected[key] = value
    return selected


def select_spectra(envi: Mapping[str, str], rows: slice) -> dict[str, str]:
    """A spectral library's keys, with only the names of these rows."""
    names = split_list(envi.get("spectra names", ""))
    return {**envi, "spectra names": join_list(names[rows])} if names != names[rows] else dict(envi)


def move_origin(envi: Mapping[str, str], top: int, left: int) -> dict[str, str]:
    """An ENVI header's keys, for a window that starts at this row and column."""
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
