"""A sample of a cube's valid spectra, and the sensor that a request calls for."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.lazy import Cube
from cppca.cube.metadata import Metadata
from cppca.errors import InputError
from cppca.recovery.model import Map
from cppca.sensing.layout import Layout
from cppca.sensing.moments import Moments
from cppca.sensing.partitions import multiply
from cppca.sensing.screening import screen
from cppca.sensing.sensor import Sensor, check_weights
from cppca.sensing.strips import Strip

#: Enough for a covariance that costs about 1% more bits than the true one.
SAMPLE_PIXELS = 1 << 14
_MOST_RUNS = 24


@dataclass(frozen=True)
class Screen:
    """What a cube's metadata says to set aside."""

    nodata: float | None
    bad_bands: Array

    @classmethod
    def of(cls, metadata: Metadata) -> "Screen":
        flags = metadata.good_bands
        # Flags that leave no good band say nothing.
        bad = np.logical_not(flags) if flags and any(flags) else ()
        return cls(metadata.nodata, np.flatnonzero(bad))


def layout_of(cube: Cube) -> Layout:
    return Layout(*cube.shape, cube.dtype, cube.flat, cube.metadata.to_json())


@dataclass(frozen=True, eq=False)
class Sample:
    #: (pixels, bands) in the stored type, screened, with each pixel's row and column.
    spectra: Array
    rows: Array
    columns: Array
    #: Whether these are all the cube's valid pixels.
    whole: bool = True
    map: Map = map

    @classmethod
    def of_cube(cls, cube: Cube, n_pixels: int, map: Map = map) -> "Sample":
        """About `n_pixels` from rows spread down the cube, or all of a cube not much larger."""
        n_rows, n_columns, _ = cube.shape
        strips, rules = layout_of(cube).strips(), Screen.of(cube.metadata)

        def gather(spans: list[range], stride: int, whole: bool) -> "Sample":
            together = max(1, cube.read_height // len(spans[0]))
            groups = (spans[start : start + together] for start in range(0, len(spans), together))
            blocks = (
                (
                    np.concatenate(group),
                    np.concatenate([cube.read_rows(s.start, s.stop) for s in group]),
                )
                for group in groups
            )
            return replace(cls.of_blocks(blocks, rules, stride), whole=whole, map=map)

        if n_rows * n_columns <= 2 * n_pixels:
            return gather(strips, 1, True)
        n_runs = min(_MOST_RUNS, n_rows, max(4, n_pixels // 512))
        height = min(max(1, n_pixels // (n_runs * n_columns)), n_rows // n_runs)
        # Golden-ratio offsets, so that no period in the scene lines up with the runs.
        places = np.arange(n_runs) + np.arange(1, n_runs + 1) * 0.618034 % 1
        starts = (places / n_runs * (n_rows - height)).astype(int).tolist()
        runs = [range(start, start + height) for start in starts]
        sample = gather(runs, max(1, n_runs * n_columns // n_pixels), False)
        if len(sample.spectra) >= n_pixels // 8:
            return sample
        share = max(len(sample.spectra), 64) / n_pixels  # Mostly fill, so look at every strip.
        stride = max(1, int(n_rows * n_columns * share / n_pixels))
        return gather(strips, stride, stride == 1)

    @classmethod
    def of_blocks(
        cls, blocks: Iterable[tuple[Array, Array]], rules: Screen, stride: int = 1
    ) -> "Sample":
        """Every `stride`-th valid pixel of some (row numbers, block) pairs."""
        parts, places = [], []
        for numbers, block in blocks:
            spectra, aside = screen(block, rules.nodata, rules.bad_bands)
            sensed = (
                np.flatnonzero(aside.labels == 0) if len(aside.fills) else np.arange(len(spectra))
            )
            row, column = np.divmod(sensed[::stride], block.shape[1])
            parts.append(spectra.take(sensed[::stride], axis=0))
            places.append((numbers[row], column))
        rows, columns = np.concatenate(places, axis=1)
        sample = cls(np.concatenate(parts), rows, columns)
        if 0 < sample.peak < 1e-60:
            raise InputError(f"The values reach only {sample.peak:g}; multiply them by a constant.")
        return sample

    @cached_property
    def bands(self) -> Moments:
        """Each band's mean and variance, from a few thousand pixels."""
        return Moments.of(self.spectra[:: max(1, len(self.spectra) // 1024)], diagonal=True)

    @cached_property
    def moments(self) -> Moments:
        chunks = np.array_split(self.spectra, len(self.spectra) // 1024 + 1)
        total: Moments = reduce(operator.add, self.map(Moments.of, chunks))
        return total

    @cached_property
    def peak(self) -> float:
        return max(abs(float(self.spectra.min(initial=0))), float(self.spectra.max(initial=0)))

    def measure(self, sensor: Sensor) -> Strip:
        """The sample's measurements, as one column of pixels."""
        assignment = (self.columns + sensor.shift * self.rows) % sensor.n_partitions
        values = multiply(self.spectra, assignment, sensor.weighted(sensor.projection.matrices))
        return Strip(0, values[:, None], assignment[:, None], sensor.projection)

    def weights(self, asked: Any) -> Array | None:
        """Per-band weights as given, or for "equal" those that give every band the same spread."""
        if asked is None:
            return None
        if isinstance(asked, str):
            if asked != "equal":
                raise InputError(f"weights is {asked!r}; give 'equal', or one number per band.")
            spreads = np.sqrt(np.diagonal(self.moments.covariance))
            largest = spreads.max() or 1.0
            asked = 1 / np.where(spreads > 0, np.maximum(spreads, 1e-6 * largest), largest)
        return check_weights(asked, self.spectra.shape[1])
