"""The gain and the dark level of each element of a push-broom detector."""

from dataclasses import dataclass

import numpy as np

from cppca.arrays import Array


@dataclass(frozen=True, eq=False)
class DetectorTables:
    """count = gain × light + dark. Each table is (columns, bands)."""

    gains: Array
    darks: Array
    #: The elements whose counts say nothing of the light. An encoder sets their samples aside.
    dead: Array

    def at(self, columns: Array | range | slice) -> "DetectorTables":
        chosen = slice(columns.start, columns.stop) if isinstance(columns, range) else columns
        return DetectorTables(self.gains[chosen], self.darks[chosen], self.dead[chosen])

    def with_dead(self, invalid: Array | None, shape: tuple[int, ...]) -> Array | None:
        """A block's invalid mask, and its dead elements too."""
        if not self.dead.any():
            return invalid
        return np.broadcast_to(self.dead, shape) if invalid is None else invalid | self.dead

    def to_light(self, counts: Array) -> Array:
        """Of (..., columns, bands)."""
        working = np.result_type(counts.dtype, np.float32)
        with np.errstate(all="ignore"):  # Fill may be anything.
            light: Array = np.subtract(counts, self.darks.astype(working), dtype=working)
            light /= self.gains.astype(working)
        return light

    def to_counts(self, light: Array) -> Array:
        """In place, for the (pixels, bands) floats of whole rows."""
        rows = light.reshape(-1, *self.gains.shape)
        rows *= self.gains.astype(light.dtype)
        rows += self.darks.astype(light.dtype)
        return light
