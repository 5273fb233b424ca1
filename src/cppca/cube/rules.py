"""What a cube says of its own samples: which are invalid, and which bands are bad."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from cppca.arrays import Array
from cppca.cube.companions import Companion, marked
from cppca.cube.metadata import Metadata


@dataclass(frozen=True, eq=False)
class Rules:
    """Unlike a cube it holds no samples, so it can go wherever a strip of them does."""

    metadata: Metadata
    companions: Mapping[str, Companion] = field(default_factory=dict)

    @property
    def nodata(self) -> float | None:
        return self.metadata.nodata

    @cached_property
    def bad_bands(self) -> Array:
        flags = self.metadata.good_bands
        # Flags that leave no good band say nothing.
        return np.flatnonzero(np.logical_not(flags) if flags and any(flags) else ())

    def marked(self, first_row: int, block: Array) -> Array | None:
        """The invalid samples of these rows, besides no-data and NaN."""
        return marked(self.metadata, self.companions, first_row, first_row + len(block), block)
