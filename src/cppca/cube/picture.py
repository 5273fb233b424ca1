"""A colour picture of a cube: three bands of every few pixels, stretched to bytes."""

import base64
import io
import math
from dataclasses import replace
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.companions import VALIDITY
from cppca.cube.metadata import Metadata
from cppca.cube.metadata.position import crs_name
from cppca.cube.validity import Validity

#: Enough to fill a screen. JPEG limits the length of a side.
MOST_PIXELS, _MOST_SIDE = 1 << 20, 65_000
# Red, green and blue; or else near infrared, red and green. A band may lie this far from each.
_COLOURS_NM, _NEAR_NM = ((640, 550, 460), (850, 660, 560)), 60
# Where to look for bands that vary, as shares of the rows, and at how many pixels.
_PROBES, _PROBE_PIXELS = (0, 1 / 2, 1 / 4, 3 / 4, 1 / 8, 3 / 8, 5 / 8, 7 / 8), 64
# The percentiles that become black and white, and how bright the median is made.
_STRETCH, _MIDDLE = (1, 99), 0.4
_STRETCH_PIXELS = 4096  # So many place those percentiles well enough.


class View:
    """Which samples of a cube are shown. It holds none, so it can go to any worker."""

    def __init__(self, cube: Any, most_pixels: int) -> None:
        n_rows, n_columns, n_bands = cube.shape
        varies = np.zeros(n_bands, bool)
        for top in (int(share * n_rows) for share in _PROBES):
            block = cube.read_rows(top, min(n_rows, top + math.ceil(_PROBE_PIXELS / n_columns)))
            values = with_nan(block, cube.validity.invalid_mask(top, block))
            varies |= np.fmax.reduce(values, (0, 1)) > np.fmin.reduce(values, (0, 1))
            if varies.mean() > 0.5:
                break
        self.bands, longest = colour_bands(cube.metadata, varies), max(n_rows, n_columns)
        self.stride = math.ceil(
            max((n_rows * n_columns / most_pixels) ** 0.5, longest / _MOST_SIDE)
        )
        masks = {name: c for name, c in cube.companions.items() if VALIDITY in c.attributes}
        self._validity = Validity(replace(cube.metadata, band_attributes={}), masks)

    def take(self, top: int, block: Array) -> Array:
        """What is shown of some rows, with NaN for invalid samples."""
        shown = np.s_[-top % self.stride :: self.stride, :: self.stride, self.bands]
        values = block[shown]
        if values.size and not self._validity.companions:  # Quicker, but a mask needs whole rows.
            return with_nan(values, self._validity.invalid_mask(top, values))
        invalid = self._validity.invalid_mask(top, block)
        return with_nan(values, None if invalid is None else invalid[shown])


def with_nan(values: Array, invalid: Array | None) -> Array:
    return (values if invalid is None else np.where(invalid, np.nan, values)).astype(np.float32)


def colour_bands(metadata: Metadata, usable: Array) -> list[int]:
    """Three of the bands that a mask calls usable: natural colours, or else spread out."""
    choices = (usable & np.array(metadata.good_bands or True), usable, ~usable)
    bands = np.flatnonzero(next(choice for choice in choices if choice.any()))
    nanometres = metadata.nanometres()
    for colours in _COLOURS_NM if nanometres else ():
        gaps = np.abs(np.array(nanometres)[bands, None] - colours)
        if gaps.min(axis=0).max() < _NEAR_NM:
            return [int(band) for band in bands[gaps.argmin(axis=0)]]
    if len(usable) == 3 and not nanometres:  # An ordinary picture.
        return [0, 1, 2]
    # In a spectrum from 400 to 2500 nm, these miss the bands that water vapour darkens.
    return [int(bands[int(share * len(bands))]) for share in (0.8, 0.4, 0.15)]


def stretch(values: Array, like: Array) -> Array:
    """(rows, cols, 3) bytes, in the contrast that suits the values `like` these. 0 is for NaN."""
    picture, blank = np.zeros(values.shape, np.uint8), np.isnan(values @ np.ones(3, values.dtype))
    for colour in range(3):
        if not (known := like[..., colour][np.isfinite(like[..., colour])]).size:
            continue
        ends, few = (known.min(), known.max()), known[:: known.size // _STRETCH_PIXELS | 1]
        # The very lowest and highest values may be undeclared fill, or saturation.
        inner = few[(few > ends[0]) & (few < ends[1])]
        low, high, median = np.percentile(inner if inner.size else few, [*_STRETCH, 50]).tolist()
        low, high = (low, high) if high > low else map(float, ends)
        levels = (np.fmax(values[..., colour], low).clip(max=high) - low) / (high - low or 1)
        # A gamma brightens ground that clouds or roofs would leave dark.
        middle = np.clip((median - low) / (high - low or 1), _MIDDLE**2, _MIDDLE)
        picture[..., colour] = 1.5 + 254 * levels ** math.log(_MIDDLE, middle)
    picture[blank] = 0
    return picture


def draw(cube: Any) -> Array:
    """The picture of a cube, of which only the rows that it shows are read."""
    view = View(cube, MOST_PIXELS)
    height = cube.read_height if view.stride == 1 else 1
    tops = range(0, len(cube), height * view.stride)
    parts = [view.take(top, cube.read_rows(top, min(top + height, len(cube)))) for top in tops]
    return stretch(values := np.concatenate(parts), like=values)


def to_png(picture: Array) -> bytes:
    """With no-data transparent."""
    from PIL import Image

    Image.fromarray(picture).save(file := io.BytesIO(), "PNG", transparency=(0, 0, 0))
    return file.getvalue()


def to_html(picture: Array, title: str, metadata: Metadata) -> str:
    from html import escape  # Its tables would slow every command.

    facts = [*title.split(", "), metadata.crs and crs_name(metadata.crs), metadata.coding]
    return (
        '<div style="display:flex;gap:1em"><img alt="Quicklook" style="width:20em;max-height:30em;'
        'object-fit:contain;image-rendering:pixelated" src="data:image/png;base64,'
        f'{base64.b64encode(to_png(picture)).decode()}">'
        f"<div>{'<br>'.join(escape(fact) for fact in facts if fact)}</div></div>"
    )
