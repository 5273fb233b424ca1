"""What is known of a cube apart from its values, and how its rows are cut into strips."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from cppca.cube.cube import Cube

#: The block of rows that the spatial transform and the error map work in.
STRIP_ROWS = 16
# Of a strip. The first bounds memory. Past the second, a strip's side data and edges cost under 1%.
_STRIP_SAMPLES, _EFFICIENT_PIXELS = 1 << 22, 1 << 13
# A small cube is still cut into this many strips for threads to share, down to this size. A fitted
# model can change only between strips, so measurements get more.
_SHARED_STRIPS, _FITTED_STRIPS, _LEAST_PIXELS = 8, 32, 1 << 11


@dataclass(frozen=True)
class Layout:
    """A cube's geometry and type. `n_rows` is 0 while a sensor is still scanning."""

    n_rows: int
    n_columns: int
    n_bands: int
    dtype: np.dtype[Any]
    #: Whether the source was (samples, bands), held here as one column.
    flat: bool = False
    #: The metadata as JSON, which the mathematics carries without reading.
    metadata: str = "{}"

    @classmethod
    def of(cls, cube: Cube) -> "Layout":
        return cls(*cube.shape, cube.dtype, cube.flat, cube.metadata.to_json())

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.n_rows, self.n_columns, self.n_bands

    @property
    def n_pixels(self) -> int:
        return self.n_rows * self.n_columns

    @property
    def n_samples(self) -> int:
        return self.n_pixels * self.n_bands

    def strips(self, *, fitted: bool = True) -> list[range]:
        """The rows of each strip: 16 or so, fewer if they are very long and more if short."""
        share = self.n_pixels // (_FITTED_STRIPS if fitted else _SHARED_STRIPS)
        fewest = min(max(_LEAST_PIXELS, share), _EFFICIENT_PIXELS)
        # At least three strips, so that either half of a damaged file holds a whole one.
        wanted = self.strip_height(fewest + STRIP_ROWS // 2 * self.n_columns)
        height = min(wanted, max(self.n_rows // 3, fewest // 2 // self.n_columns, 1))
        height = height // STRIP_ROWS * STRIP_ROWS or self.strip_height(1)
        # A few rows that are left over would not pay for a strip of their own.
        starts = range(0, max(1, self.n_rows - height // 4), height)
        return [range(*ends) for ends in pairwise([*starts, self.n_rows])]

    def strip_height(self, fewest_pixels: int) -> int:
        wanted = max(STRIP_ROWS, fewest_pixels // self.n_columns)
        return max(1, min(wanted, _STRIP_SAMPLES // (self.n_columns * self.n_bands)))
