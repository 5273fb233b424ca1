"""Samples of a cube: its valid spectra, or whole blocks of it."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.cube import Cube
from cppca.cube.validity import Validity
from cppca.errors import InputError
from cppca.recovery.model import Map
from cppca.screening.aside import screen
from cppca.sensing.layout import STRIP_ROWS, Layout
from cppca.sensing.moments import Moments
from cppca.sensing.partitions import multiply
from cppca.sensing.sensor import Sensor, check_weights
from cppca.sensing.strips import Strip

#: Enough for a covariance that costs about 1% more bits than the true one.
SAMPLE_PIXELS = 1 << 14
_MOST_RUNS, _MOST_BLOCKS = 24, 8


def _spread_out(count: int, room: int) -> list[int]:
    """Places from 0 to `room`, at golden-ratio offsets so that no period lines up with them."""
    places = np.arange(count) + np.arange(1, count + 1) * 0.618034 % 1
    return [int(place) for place in places / count * room]


def sample_blocks(cube: Cube, map: Map = map) -> list[tuple[Array, Array | None]]:
    """Blocks of neighbouring pixels from all over the cube, or all of a small one, and marks."""
    layout, validity = layout_of(cube), cube.validity
    spans, width = layout.strips(), layout.n_columns
    if layout.n_pixels > 2 * SAMPLE_PIXELS:
        spans = [spans[index] for index in _spread_out(min(_MOST_BLOCKS, len(spans)), len(spans))]
        spans = [rows[: max(STRIP_ROWS, SAMPLE_PIXELS // (len(spans) * width))] for rows in spans]
        width = min(width, SAMPLE_PIXELS // (len(spans) * len(spans[0])))

    def read(number: int) -> tuple[Array, Array | None]:
        block = cube.read_rows(spans[number].start, spans[number].stop)
        marked = validity.invalid_mask(spans[number].start, block)
        # Of a few places across the strip, the first that is not mostly fill.
        starts = np.roll(_spread_out(_MOST_BLOCKS, block.shape[1] - width), -3 * number)
        image = block[..., layout.n_bands // 2].view(f"u{block.itemsize}")
        changes = [np.count_nonzero(np.diff(image[:, at : at + width], axis=0)) for at in starts]
        start = starts[np.argmax(np.multiply(changes, 2) >= max(changes))]
        if marked is not None:
            marked = np.broadcast_to(marked, block.shape)[:, start : start + width].copy()
        return block[:, start : start + width].copy(), marked

    return list(map(read, range(len(spans))))


def layout_of(cube: Cube) -> Layout:
    return Layout(*cube.shape, cube.dtype, cube.flat, cube.metadata.to_json())


@dataclass(frozen=True, eq=False)
class PixelSample:
    #: (pixels, bands) in the stored type, screened, with each pixel's row and column.
    spectra: Array
    rows: Array
    columns: Array
    #: Whether these are all the cube's valid pixels.
    whole: bool = True
    map: Map = map

    @classmethod
    def of_cube(cls, cube: Cube, n_pixels: int, map: Map = map) -> "PixelSample":
        """About `n_pixels` from rows spread down the cube, or all of a cube not much larger."""
        n_rows, n_columns, _ = cube.shape
        strips, validity = layout_of(cube).strips(), cube.validity

        def gather(spans: list[range], stride: int, whole: bool) -> "PixelSample":
            together = max(1, cube.read_height // len(spans[0]))
            groups = (spans[start : start + together] for start in range(0, len(spans), together))
            blocks = (
                [(s.start, cube.read_rows(s.start, s.stop)) for s in group] for group in groups
            )
            return replace(cls.of_blocks(blocks, validity, stride), whole=whole, map=map)

        if n_rows * n_columns <= 2 * n_pixels:
            return gather(strips, 1, True)
        n_runs = min(_MOST_RUNS, n_rows, max(4, n_pixels // 512))
        height = min(max(1, n_pixels // (n_runs * n_columns)), n_rows // n_runs)
        runs = [range(start, start + height) for start in _spread_out(n_runs, n_rows - height)]
        sample = gather(runs, max(1, n_runs * n_columns // n_pixels), False)
        if len(sample.spectra) >= n_pixels // 8:
            return sample
        share = max(len(sample.spectra), 64) / n_pixels  # Mostly fill, so look at every strip.
        stride = max(1, int(n_rows * n_columns * share / n_pixels))
        return gather(strips, stride, stride == 1)

    @classmethod
    def of_blocks(
        cls, groups: Iterable[Sequence[tuple[int, Array]]], validity: Validity, stride: int = 1
    ) -> "PixelSample":
        """One valid pixel in `stride` of some (first row, block) pairs, screened in groups."""
        parts, places = [], []
        for group in groups:
            numbers = np.concatenate([first + np.arange(len(block)) for first, block in group])
            block, marked = np.concatenate([block for _, block in group]), None
            marks = [(validity.invalid_mask(*pair), pair[1].shape) for pair in group]
            if any(mark is not None for mark, _ in marks):
                marked = np.concatenate([np.zeros(s, bool) if m is None else m for m, s in marks])
            spectra, aside = screen(block, marked, validity.bad_bands)
            sensed = (
                np.flatnonzero(aside.labels == 0) if len(aside.fills) else np.arange(len(spectra))
            )
            # In runs of four, which show how smooth the scene is.
            chosen = sensed[np.arange(len(sensed)) // 4 % stride == 0]
            row, column = np.divmod(chosen, block.shape[1])
            parts.append(spectra.take(chosen, axis=0))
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
        return self.moments_of(diagonal=False)

    def moments_of(self, *, diagonal: bool) -> Moments:
        chunks = np.array_split(self.spectra, len(self.spectra) // 1024 + 1)
        total: Moments = reduce(
            operator.add, self.map(partial(Moments.of, diagonal=diagonal), chunks)
        )
        return total

    def thinned(self, n_samples: int) -> "PixelSample":
        """With about this many samples, or all that it has."""
        kept = slice(None, None, max(1, self.spectra.size // n_samples) | 1)
        return replace(
            self, spectra=self.spectra[kept], rows=self.rows[kept], columns=self.columns[kept]
        )

    @cached_property
    def peak(self) -> float:
        return max(abs(float(self.spectra.min(initial=0))), float(self.spectra.max(initial=0)))

    @cached_property
    def grain(self) -> float:
        """The least gap between the values of a band, as in floats that hold whole numbers."""
        values = np.sort(self.spectra[:: max(1, len(self.spectra) // 1024)], axis=0)
        gaps = np.diff(values.astype(np.float64), axis=0)
        return float(gaps[gaps > 0].min()) if gaps.any() else self.peak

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
            spreads = np.sqrt(self.moments_of(diagonal=True).covariance)
            largest = spreads.max() or 1.0
            asked = 1 / np.where(spreads > 0, np.maximum(spreads, 1e-6 * largest), largest)
        return check_weights(asked, self.spectra.shape[1])
