"""The one sampler: patches from all over a cube, which give neighbours and spectra alike."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import NamedTuple, TypeAlias

import numpy as np

from cppca.arrays import Array, spread_order
from cppca.cube.cube import Cube
from cppca.cube.validity import Validity
from cppca.errors import InputError
from cppca.recovery.gaussian import Map
from cppca.screening.aside import SetAside, screen
from cppca.sensing.layout import Layout
from cppca.sensing.moments import Moments
from cppca.sensing.sensor import Sensor
from cppca.sensing.strips import Strip, measure_strip

# A covariance from this many pixels costs under 1% more bits than the true one. Thousands of bands
# get fewer, to bound the memory.
_SPECTRA, _SAMPLED_VALUES = 1 << 15, 1 << 25
# A run of whole rows is read for each so many pixels, up to the most. More runs would see more of
# a scene, but take longer.
_RUN_PIXELS, _MOST_RUNS = 256, 16
# A run is tall enough to give its pixels from this many columns, but no taller than a strip.
_RUN_COLUMNS = 32
# Spectra need only their nearest neighbours, and the narrower a patch, the more of them there are.
_PAIR_WIDTH = 2
# Spectra that are summed at once, or that judge a band's grain.
_CHUNK_PIXELS = 1024


class Patches(NamedTuple):
    """Some columns of a run of rows, after screening. Columns that adjoin form a patch."""

    first_row: int
    columns: Array
    #: (rows, columns, bands) in the stored type, with stand-ins for what was set aside.
    spectra: Array
    #: (rows, columns): the pixels that are not fill.
    sensed: Array
    #: (rows, columns, bands): the samples that were not set aside.
    live: Array


#: Gives about so many pixels, in patches of at least this width.
Sampler: TypeAlias = Callable[[int, int], list[Patches]]


def sample_patches(
    cube: Cube, n_pixels: int, width: int, bad_bands: Array | None = None, map: Map = map
) -> list[Patches]:
    """About `n_pixels` sensed pixels from all over the cube, or all that it has, in row order."""
    n_rows, n_columns, _ = cube.shape
    n_runs = min(_MOST_RUNS, -(-n_pixels // _RUN_PIXELS))
    share = -(-n_pixels // n_runs)
    height = -(-share // (n_columns if n_columns <= max(width, _RUN_COLUMNS) else _RUN_COLUMNS))
    height = min(height, Layout(*cube.shape, cube.dtype).strip_height(share))
    starts = np.arange(0, n_rows, height)
    # Each run gives its rows' share of the pixels, which is all of them in a small cube.
    share = -(-n_pixels * height // min(n_rows, n_runs * height))

    def cut(start: int) -> Patches:
        block = cube.read_rows(start, min(start + height, n_rows))
        return cut_patches(start, block, cube.validity, share, width, bad_bands)

    found: list[Patches] = []
    for batch in np.split(starts[spread_order(len(starts))], range(n_runs, len(starts), n_runs)):
        found += map(cut, sorted(batch.tolist()))
        # More runs are read only if the cube is mostly fill.
        if sum(np.count_nonzero(run.sensed) for run in found) >= n_pixels / 2:
            break
    return sorted(found, key=lambda run: run.first_row)


def cut_patches(
    first_row: int,
    block: Array,
    validity: Validity,
    n_pixels: int,
    width: int,
    bad_bands: Array | None = None,
) -> Patches:
    """Screen whole rows, and take about `n_pixels` in patches of at least this width."""
    n_rows, n_columns, _ = block.shape
    spectra, aside = screen(block, validity.invalid_mask(first_row, block), bad_bands)
    sensed, live = aside.sensed(len(spectra)), np.ones(spectra.shape, bool)
    live[~sensed] = live[:, aside.constant_bands] = live.ravel()[aside.positions] = False
    sensed = sensed.reshape(n_rows, n_columns)

    places = np.minimum(np.arange(n_columns) // width, max(0, n_columns // width - 1))
    sizes = np.bincount(places, sensed.sum(axis=0))
    # Each run takes other columns than the run before.
    order = (spread_order(len(sizes)) - first_row // n_rows * 7) % len(sizes)
    order = order[sizes[order] > 0]
    count = max(1, int(np.searchsorted(np.cumsum(sizes[order]) - sizes[order] / 2, n_pixels)))
    taken = np.bincount(order[:count], minlength=len(sizes))[places]
    # Rows that are all fill still give a column, so that there is always a sample.
    columns = np.flatnonzero(taken) if order.size else np.arange(1)
    images = spectra.reshape(block.shape), sensed, live.reshape(block.shape)
    return Patches(first_row, columns, *(image.take(columns, axis=1) for image in images))


@dataclass(frozen=True, eq=False)
class PixelSample:
    """The sensed pixels of some patches, in row order."""

    #: (pixels, bands) in the stored type, with each pixel's row and column.
    spectra: Array
    rows: Array
    columns: Array
    map: Map = map

    @classmethod
    def of_cube(cls, cube: Cube, map: Map = map, n_pixels: int = _SPECTRA) -> "PixelSample":
        sampler = partial(sample_patches, cube, bad_bands=cube.validity.bad_bands, map=map)
        return cls.of(sampler, cube.shape[2], map, n_pixels)

    @classmethod
    def of(
        cls, sampler: Sampler, n_bands: int, map: Map = map, n_pixels: int = _SPECTRA
    ) -> "PixelSample":
        runs = sampler(min(n_pixels, _SAMPLED_VALUES // n_bands), _PAIR_WIDTH)
        rows = np.concatenate([run.first_row + run.sensed.nonzero()[0] for run in runs])
        columns = np.concatenate([run.columns[run.sensed.nonzero()[1]] for run in runs])
        sample = cls(np.concatenate([run.spectra[run.sensed] for run in runs]), rows, columns, map)
        if 0 < sample.peak < 1e-60:  # Higher powers of such values underflow.
            raise InputError(f"The values reach only {sample.peak:g}; multiply them by a constant.")
        return sample

    def moments(self, *, diagonal: bool = False) -> Moments:
        chunks = np.array_split(self.spectra, len(self.spectra) // _CHUNK_PIXELS + 1)
        parts = self.map(partial(Moments.of, diagonal=diagonal), chunks)
        total: Moments = reduce(operator.add, parts)
        return total

    @cached_property
    def peak(self) -> float:
        """The largest magnitude."""
        return max(abs(float(self.spectra.min(initial=0))), float(self.spectra.max(initial=0)))

    @property
    def ceiling(self) -> float:
        """The largest value, at which a sensor may saturate."""
        return float(self.spectra.max()) if self.spectra.size else -np.inf

    @property
    def grain(self) -> float:
        """The least gap between the values of a band, as in floats that hold whole numbers."""
        values = np.sort(self.spectra[:: max(1, len(self.spectra) // _CHUNK_PIXELS)], axis=0)
        gaps = np.diff(values.astype(np.float64), axis=0)
        return float(gaps[gaps > 0].min()) if gaps.any() else self.peak

    def measure(self, sensor: Sensor) -> Strip:
        """The measurements of these pixels, as a strip of one column."""
        assignment = (self.columns + sensor.shift * self.rows)[:, None] % sensor.n_partitions
        projection = sensor.projection
        matrices = sensor.weighted(projection.matrices)
        return measure_strip(0, self.spectra, SetAside(), assignment, projection, matrices)
