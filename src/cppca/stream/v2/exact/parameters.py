"""The predictor that a setup carries: for each plane, what it is predicted from and how well."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cppca.arrays import Array
from cppca.modes import Bounds, LevelBound
from cppca.stream.fields import Fields, ensure, within
from cppca.stream.v2.entropy import series
from cppca.stream.v2.exact import prediction
from cppca.stream.v2.exact.curve import FIRST_WIDTH, HEIGHT, SECOND_WIDTH, START
from cppca.stream.v2.exact.levels import BITWISE, MOST_LEVEL, CodeSplit, LevelGrid, unpack_within
from cppca.stream.v2.exact.prediction import PatchModel

MOST_GUIDES = 32
MOST_TAPS = 32
GUIDE_STEP = 15
#: Spatial weights are integers over this, and growths 1 + an integer over `GROWTH_UNIT`.
SPATIAL_UNIT = 32
GROWTH_UNIT = 8
MOST_GROWTH = 16
#: Scales are stored as four codes to each doubling.
SCALE_CODES = 4
# A scale is a mean magnitude, which the entropy coder's tables cover up to 2²².
SCALES = (2.0**-12, 2.0**22)
# Limits that keep a forged predictor's arithmetic finite.
_MOST_WEIGHT, _FINITE = 2.0**40, 2.0**400


class ScaledIntegers(NamedTuple):
    """The numbers integers × 2 ** exponents."""

    integers: Array
    exponents: Array

    def values(self) -> Array:
        return np.ldexp(self.integers.astype(np.float64), self.exponents)


@dataclass(frozen=True, eq=False)
class Predictor:
    """Planes are the guides and then the bands. A band's numbers are in levels of the grid."""

    grid: LevelGrid
    #: (planes,): the value that is predicted when every tap reads 0.
    centres: ScaledIntegers
    #: (planes,): codes of the mean error in steps, and of its growth with each coarser tier.
    scales: Array
    growths: Array
    #: (prediction.N_SPATIAL, planes)
    spatial: Array
    #: (planes,)
    tap_counts: Array
    #: (MOST_TAPS, planes): the plane that each tap reads, and its weight. Unused taps have zeros.
    sources: Array
    weights: ScaledIntegers
    #: (guides, bands): makes guides from levels less their centres. Only an encoder needs it, so
    #: it is not stored; without it the guides are of no help, but the bound still holds.
    analysis: Array | None = None

    @property
    def bounds(self) -> Bounds:
        return LevelBound(self.grid.curve.percent) if self.grid.curve else self.grid.bounds

    @property
    def n_guides(self) -> int:
        return len(self.scales) - len(self.grid.bounds)

    @cached_property
    def payload(self) -> bytes:
        used, n_guides = np.arange(MOST_TAPS)[:, None] < self.tap_counts, self.n_guides
        lag, (integers, powers) = np.arange(len(self.scales)) - self.sources, self.weights
        choice = np.where(self.sources < n_guides, self.sources + 1, lag - 1 + n_guides) * (lag > 1)
        centres = self.centres.integers.tolist()
        shifts = np.diff(self.centres.exponents, prepend=0).tolist()
        expected = map(_rescaled, [0, *centres], shifts)
        lists = [self.centres.exponents, self.scales, self.growths, *self.spatial, self.tap_counts]
        return b"".join(
            [
                self.grid.payload,
                bytes([n_guides]),
                *map(series.pack_changes, lists),
                series.pack_integers(np.subtract(centres, list(expected))),
                series.pack_integers((choice >> 1 ^ -(choice & 1))[used]),
                series.pack_changes(powers[0][used[0]]),
                series.pack_integers(np.diff(powers, axis=0)[used[1:]]),
                series.pack_integers(integers[used]),
            ]
        )

    @classmethod
    def parse(cls, fields: Fields, n_bands: int, dtype: np.dtype[Any]) -> "Predictor":
        grid = LevelGrid.parse(fields, n_bands, dtype)
        (n_guides,) = fields.take(1)
        ensure(n_guides <= MOST_GUIDES, "its predictor has too many guides")
        n_planes = n_guides + n_bands
        exponents, scales = unpack_within(fields, n_planes), unpack_within(fields, n_planes)
        growths = unpack_within(fields, n_planes, 0, MOST_GROWTH)
        rows = [series.unpack_changes(fields, n_planes) for _ in range(prediction.N_SPATIAL)]
        spatial = within(np.array(rows), -SPATIAL_UNIT, SPATIAL_UNIT)
        counts = unpack_within(fields, n_planes, 0, MOST_TAPS)
        centres, centre = ScaledIntegers(series.unpack_integers(fields, n_planes), exponents), 0
        for index, rise in enumerate(np.diff(exponents, prepend=0).tolist()):
            centre = int(centres.integers[index]) + _rescaled(centre, rise)
            ensure(abs(centre) <= 1 << 53, "it has a number out of range")
            centres.integers[index] = centre

        used, plane = np.arange(MOST_TAPS)[:, None] < counts, np.arange(n_planes)
        folded, powers, integers = np.zeros((3, *used.shape), np.int64)
        n_taps, n_firsts = int(used.sum()), int(used[0].sum())
        folded[used] = within(series.unpack_integers(fields, n_taps), -n_planes, n_planes)
        powers[0][used[0]] = unpack_within(fields, n_firsts)
        powers[1:][used[1:]] = within(series.unpack_integers(fields, n_taps - n_firsts), -255, 255)
        integers[used] = series.unpack_integers(fields, n_taps)
        choice = folded << 1 ^ folded >> 63
        lag = np.where(choice > n_guides, choice + 1 - n_guides, 1)
        sources = np.where((choice > 0) & (choice <= n_guides), choice - 1, plane - lag) * used
        ensure(((sources >= 0) & (sources < plane))[used].all(), "it predicts from a later plane")
        weights = ScaledIntegers(integers, powers.cumsum(axis=0))
        return cls(grid, centres, scales, growths, spatial, counts, sources, weights)

    @cached_property
    def grids(self) -> tuple[LevelGrid, ...]:
        """The grid, and then for patches that are off its lattice, the one without it."""
        return (self.grid, replace(self.grid, lattice=None)) if self.grid.lattice else (self.grid,)

    @cached_property
    def usual(self) -> tuple[CodeSplit, PatchModel]:
        """For a patch on the first grid that needs no shift and has the whole reach."""
        origins = self.origins(self.grid)
        split = CodeSplit(origins, np.zeros_like(origins), self.grid.reaches())
        return split, self.model(self.grid, split)

    def origins(self, grid: LevelGrid) -> Array:
        return origins_for(self._centres(grid))

    def model(self, grid: LevelGrid, split: CodeSplit) -> PatchModel:
        """The same predictions, in codes of this split of this grid's levels."""
        n_guides = self.n_guides
        gains = np.concatenate([np.ones(n_guides), self.gains(grid, split)])
        planes = plane_settings(n_guides, grid, split)
        centres = np.ldexp(self._centres(grid) - split.origins, -split.shifts)
        centres = np.concatenate([self.centres.values()[:n_guides], centres])
        planes[:, prediction.CENTRE] = np.clip(centres, -prediction.MAX_CODE, prediction.MAX_CODE)
        steps = 2.0 * np.maximum(self.grid.reaches(), 0) + 1
        planes[:, prediction.SCALE] = scale_of(self.scales)
        if not grid.curve:
            planes[n_guides:, prediction.SCALE] *= steps * gains[n_guides:] / split.steps
        planes[:, prediction.SCALE] = np.clip(planes[:, prediction.SCALE], *SCALES)
        planes[:, prediction.GROWTH] = 1 + self.growths / GROWTH_UNIT
        planes[:, prediction.SPATIAL : prediction.CURVE] = self.spatial.T / SPATIAL_UNIT
        weights = np.clip(self.weights.values(), -_FINITE, _FINITE) * (gains / gains[self.sources])
        weights = np.clip(weights, -_MOST_WEIGHT, _MOST_WEIGHT).astype(np.float32)
        return PatchModel(planes.astype(np.float32), self.tap_counts, self.sources, weights)

    def gains(self, grid: LevelGrid, split: CodeSplit) -> Array:
        """For each band, how many codes make one level of the predictor's own grid."""
        return np.ldexp(self._ratios(grid), -split.shifts)

    def _ratios(self, grid: LevelGrid) -> Array:
        return np.asarray(np.clip(self.grid.units() / grid.units(), 2.0**-60, 2.0**60))

    def _centres(self, grid: LevelGrid) -> Array:
        centres = np.clip(self.centres.values()[self.n_guides :], -MOST_LEVEL, MOST_LEVEL)
        if self.grid.lattice and not grid.lattice:
            centres = centres * self._ratios(grid) + self.grid.lattice.origin / grid.units()
        return np.asarray(np.clip(centres, -MOST_LEVEL, MOST_LEVEL))


def plane_settings(n_guides: int, grid: LevelGrid, split: CodeSplit) -> Array:
    """`PatchModel.planes` with just the steps and the curves."""
    planes = np.zeros((n_guides + len(grid.bounds), prediction.N_SETTINGS))
    planes[:, prediction.STEP] = np.concatenate([np.full(n_guides, GUIDE_STEP), split.steps])
    if grid.curve:
        zeros, units = grid.code_scale(split)
        terms = grid.curve.terms.copy()
        terms[START] -= zeros
        terms[HEIGHT] -= 0 if grid.lattice else grid.bounds
        terms[[START, HEIGHT, FIRST_WIDTH, SECOND_WIDTH]] /= units
        planes[n_guides:, prediction.CURVE :] = np.clip(terms, -_MOST_WEIGHT, _MOST_WEIGHT).T
        planes[n_guides:, prediction.STEP] = split.reaches == BITWISE
    return planes


def origins_for(centres: Array) -> Array:
    """The level of code 0 in each band: 0, unless its centre is too far from that for codes."""
    centres = np.clip(centres.astype(np.float64), -MOST_LEVEL, MOST_LEVEL)
    return np.where(np.abs(centres) > prediction.MAX_CODE // 2, centres, 0).astype(np.int64)


def scale_of(codes: Any) -> Any:
    return np.ldexp(1 + codes % SCALE_CODES / SCALE_CODES, codes // SCALE_CODES)


def _rescaled(integer: int, rise: int) -> int:
    """What the previous centre suggests for the next, whose exponent is `rise` higher."""
    return 0 if abs(rise) > 8 else integer >> rise if rise > 0 else integer << -rise
