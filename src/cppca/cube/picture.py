"""A colour picture of a cube: three bands of every few pixels, stretched to bytes."""

import base64
import io
import math
from html import escape
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.cube.metadata import Metadata
from cppca.cube.place import crs_name
from cppca.cube.validity import Validity

#: Enough to fill a screen, and few enough to hold while a cube is coded. JPEG limits a side.
MOST_PIXELS, _MOST_SIDE = 1 << 19, 65_000
# Red, green and blue; or else near infrared, red and green. A band may lie this far from each.
_COLOURS_NM, _NEAR_NM = ((640, 550, 460), (850, 660, 560)), 60
# Where to look for bands that vary, as shares of the rows, and at how many pixels.
_PROBES, _PROBE_PIXELS = (0, 1 / 2, 1 / 4, 3 / 4, 1 / 8, 3 / 8, 5 / 8, 7 / 8), 64
# The percentiles that become black and white, and how bright the median is made.
_STRETCH, _MIDDLE = (1, 99), 0.4


class View(NamedTuple):
    """Which samples of a cube are shown."""

    bands: list[int]
    stride: int
    validity: Validity

    @classmethod
    def of(cls, cube: Any) -> "View":
        n_rows, n_columns, n_bands = cube.shape
        validity, varies = cube.validity, np.zeros(n_bands, bool)
        for top in (int(share * n_rows) for share in _PROBES):
            block = cube.read_rows(top, min(n_rows, top - _PROBE_PIXELS // -n_columns))
            values = _with_nan(block, validity.invalid_mask(top, block)).reshape(-1, n_bands)
            varies |= np.fmax.reduce(values) > np.fmin.reduce(values)
            if varies.mean() > 0.5:
                break
        stride = math.ceil(math.sqrt(n_rows * n_columns / MOST_PIXELS))
        stride = max(stride, math.ceil(max(n_rows, n_columns) / _MOST_SIDE))
        return cls(colour_bands(cube.metadata, varies), stride, validity)

    def take(self, top: int, block: Array) -> Array:
        """What is shown of some rows, with NaN for invalid samples."""
        shown = np.s_[-top % self.stride :: self.stride, :: self.stride, self.bands]
        invalid = self.validity.invalid_mask(top, block)
        return _with_nan(block[shown], None if invalid is None else invalid[shown])


def _with_nan(values: Array, invalid: Array | None) -> Array:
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


def stretch(values: Array, like: Array | None = None) -> Array:
    """(rows, cols, 3) bytes, as suit the values or those that are `like` them. 0 is for NaN."""
    like, picture = values if like is None else like, np.zeros(values.shape, np.uint8)
    for colour in range(3):
        known = like[..., colour][np.isfinite(like[..., colour])]
        if not known.size:
            continue
        # The very lowest and highest values may be undeclared fill, or saturation.
        inner = known[(known > known.min()) & (known < known.max())]
        low, high, median = np.percentile(inner if inner.size else known, [*_STRETCH, 50]).tolist()
        low, high = (low, high) if high > low else (float(known.min()), float(known.max()))
        levels = (np.nan_to_num(values[..., colour]).clip(low, high) - low) / (high - low or 1)
        # A gamma brightens ground that clouds or roofs would leave dark.
        middle = np.clip((median - low) / (high - low or 1), _MIDDLE**2, _MIDDLE)
        picture[..., colour] = 1.5 + 254 * levels ** math.log(_MIDDLE, middle)
    picture[np.isnan(values).any(axis=2)] = 0
    return picture


def draw(cube: Any) -> Array:
    """The picture of a cube, of which only the rows that it shows are read."""
    view, parts = View.of(cube), []
    height = cube.read_height if view.stride == 1 else 1
    for top in range(0, len(cube), height * view.stride):
        parts.append(view.take(top, cube.read_rows(top, min(top + height, len(cube)))))
    return stretch(np.concatenate(parts))


def to_png(picture: Array) -> bytes:
    """With no-data transparent."""
    from PIL import Image

    Image.fromarray(picture).save(file := io.BytesIO(), "PNG", transparency=(0, 0, 0))
    return file.getvalue()


def to_html(picture: Array, title: str, metadata: Metadata) -> str:
    facts = [*title.split(", "), metadata.crs and crs_name(metadata.crs), metadata.coding]
    return (
        '<div style="display:flex;gap:1em"><img alt="Quicklook" style="width:20em;max-height:30em;'
        'object-fit:contain;image-rendering:pixelated" src="data:image/png;base64,'
        f'{base64.b64encode(to_png(picture)).decode()}">'
        f"<div>{'<br>'.join(escape(fact) for fact in facts if fact)}</div></div>"
    )
