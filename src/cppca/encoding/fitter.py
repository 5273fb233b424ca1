"""Fitting each plane to what the decoder will know by then, by running the coder as it goes."""

import math
from dataclasses import dataclass

import numpy as np

from cppca.arrays import Array
from cppca.encoding.taps import choose_taps
from cppca.stream.v2.bounded.parameters import (
    GROWTH_UNIT,
    MOST_GROWTH,
    SCALE_CODES,
    SCALES,
    SPATIAL_UNIT,
    scale_of,
)
from cppca.stream.v2.bounded.prediction import (
    N_SPATIAL,
    SPATIAL,
    TAP_GROUP,
    Model,
    Workspace,
    blend,
    run_planes,
)
from cppca.stream.v2.bounded.pyramid import TOP_TIER, Pyramid
from cppca.stream.v2.compiled import kernel
from cppca.stream.v2.entropy import Encoder
from cppca.stream.v2.frequencies import BELL, family

# Each tap slows both ends, and past this many they gain under a thousandth of the size each.
_MOST_TAPS = 16
# A band may read the guides and this many bands before it.
_WINDOW = 256
# The bits that a tap takes, and a change in any other number, in the two copies of the setup.
_TAP_BITS = 28
_CHANGE_BITS = 12
# The best of many useless taps seems to save about this many bits in any specimen.
_CHANCE_BITS = 6
# Rounding a number is worth it until it adds this many times the variance over all the pixels.
_ROUNDING = 2
# Errors with less variance than this, in squared steps, cost little more than none.
_FLOOR = 0.025
# The spatial weights of the two pairs of neighbours: at tier 0, on diagonals, and elsewhere.
_COLUMNS = ([0, 1], [2, 2], [3, 4])
_GROWTHS = (1 + np.arange(MOST_GROWTH + 1)[:, None] / GROWTH_UNIT) ** np.arange(TOP_TIER)


@dataclass(frozen=True, eq=False)
class PlaneFit:
    """In the plane's codes."""

    centre: float
    centre_exponent: int
    scale: int
    growth: int
    spatial: Array
    sources: Array
    integers: Array
    exponents: Array


class Fitter:
    def __init__(self, work: Workspace, order: Pyramid, n_guides: int, repeats: float) -> None:
        """`work` holds a specimen's codes, and the cube is `repeats` times as large as that."""
        n_planes, n_pixels = work.codes.shape
        self._work, self._order, self._n_guides, self._repeats = work, order, n_guides, repeats
        self._sensed = (~work.holes.all(axis=0)).astype(np.float32)
        self._count = max(float(self._sensed.sum()), 1.0)
        self._encoder = Encoder.start(family(BELL), n_pixels)
        self._model = Model(
            np.zeros((n_planes, SPATIAL + N_SPATIAL), np.float32),
            np.zeros(n_planes + 1, np.int64),
            np.zeros(n_planes * _MOST_TAPS, np.uint32),
            np.zeros(n_planes * _MOST_TAPS, np.float32),
        )
        # The planes that may be read: which each is, its mean, its beliefs less that mean, and
        # their covariance. Each new band replaces the oldest.
        n_slots = min(n_planes, n_guides + _WINDOW)
        self._planes, self._means = np.zeros(n_slots, np.int64), np.zeros(n_slots)
        self._beliefs = np.empty((n_slots, n_pixels), np.float32)
        self._products = np.zeros((n_slots, n_slots))
        passes = np.flatnonzero(np.diff(order.starts)[1:]) + 1
        self._tiers, self._starts = TOP_TIER - passes, order.starts[passes]
        none = np.zeros(0, np.int64)
        self._last = PlaneFit(0.0, 0, 0, 0, np.zeros(N_SPATIAL, np.int64), none, none, none)

    def fit(self, plane: int, step: int) -> PlaneFit:
        """Planes must be fitted in order."""
        model, work, floor = self._model, self._work, _FLOOR * step * step
        codes, live = work.codes[plane], (~work.holes[plane]).astype(np.float32)
        mean, centred = self._centred(codes)
        known = self._beliefs[:plane]
        n_paying = self._count * self._repeats
        gain = 2 ** (2 * max(_TAP_BITS / n_paying, _CHANCE_BITS / self._count))
        grain = _ROUNDING / min(n_paying, 8 * self._count)
        slots, integers, exponents, variance = choose_taps(
            self._products,
            (known @ centred).astype(np.float64) / self._count,
            float(centred @ centred) / self._count,
            floor,
            gain,
            grain,
            _MOST_TAPS,
        )
        weights, start = np.ldexp(integers, exponents), model.starts[plane]
        model.sources[start : start + len(slots)] = sources = self._planes[slots]
        model.weights[start : start + len(slots)] = weights
        model.starts[plane + 1] = start - -len(slots) // TAP_GROUP * TAP_GROUP
        exponent = round(np.log2(12 * grain * (variance + floor)) / 2)
        centre = round((mean - self._means[slots] @ weights) / 2.0**exponent) * 2.0**exponent

        base = np.empty_like(codes)
        blend(model, plane, work.beliefs, base)
        spatial = self._fit_spatial((codes - np.float32(centre) - base) * live, live, floor)
        # The scale hardly changes what is decoded, so the last plane's will do for now.
        scale, growth = scale_of(self._last.scale), 1 + self._last.growth / GROWTH_UNIT
        model.planes[plane] = step, centre, scale, growth, *spatial / SPATIAL_UNIT
        self._encoder.counts[:] = 0
        run_planes(model, range(plane, plane + 1), self._order, work, self._encoder)
        self._remember(plane)
        scales = self._fit_scale(np.abs(work.errors), live)
        self._last = PlaneFit(centre, exponent, *scales, spatial, sources, integers, exponents)
        return self._last

    def _centred(self, values: Array) -> tuple[float, Array]:
        mean = np.float32(values @ self._sensed / self._count)
        return float(mean), (values - mean) * self._sensed

    def _remember(self, plane: int) -> None:
        slot = min(plane, self._n_guides + (plane - self._n_guides) % _WINDOW)
        self._planes[slot] = plane
        self._means[slot], self._beliefs[slot] = self._centred(self._work.beliefs[plane])
        row = self._beliefs[: plane + 1] @ self._beliefs[slot] / self._count
        self._products[slot, : len(row)] = self._products[: len(row), slot] = row

    def _fit_spatial(self, details: Array, live: Array, floor: float) -> Array:
        """The weights of the neighbours' details: the last plane's, unless new ones pay."""
        sums = np.zeros((3, 7))
        _sum_products(self._order, details, live, sums)
        spatial, most = self._last.spatial.tolist(), SPATIAL_UNIT // 2
        for columns, (count, total, a, b, aa, ab, bb) in zip(_COLUMNS, sums.tolist(), strict=True):
            ridge = 1e-3 * (aa + bb) + floor
            if columns[0] == columns[1]:
                best = [(a + b) / (aa + 2 * ab + bb + ridge)] * 2
            else:
                determinant = (aa + ridge) * (bb + ridge) - ab * ab
                best = [
                    (a * (bb + ridge) - b * ab) / determinant,
                    (b * (aa + ridge) - a * ab) / determinant,
                ]
            new = [min(max(round(weight * SPATIAL_UNIT), -most), most) for weight in best]
            old = [spatial[column] for column in columns]
            if new == old:
                continue
            kept, changed = (
                max(total - 2 * (p * a + q * b) + p * p * aa + 2 * p * q * ab + q * q * bb, 0)
                + floor * (count + 1)
                for p, q in ((p / SPATIAL_UNIT, q / SPATIAL_UNIT) for p, q in (old, new))
            )
            saved = count * self._repeats * math.log2(kept / changed) / 2
            if saved > _CHANGE_BITS * len(set(columns)):
                spatial[columns[0]], spatial[columns[1]] = new
        return np.array(spatial)

    def _fit_scale(self, magnitudes: Array, live: Array) -> tuple[int, int]:
        """The codes of the mean magnitude at the finest tier, and of its growth."""
        sums, counts = np.zeros((2, TOP_TIER))
        sums[self._tiers] = np.add.reduceat(magnitudes, self._starts, dtype=np.int64)
        counts[self._tiers] = np.add.reduceat(live, self._starts)
        last = self._last
        if not counts.any():
            return last.scale, last.growth

        def bits(means: Array) -> Array:
            total: Array = np.log2(1 + means) @ counts + np.log2(1 + 1 / means) @ sums
            return total * self._repeats

        means = np.maximum(sums.sum() / (_GROWTHS @ counts), SCALES[0])
        changes = _CHANGE_BITS * (np.arange(len(means)) != last.growth)
        growth = int(np.argmin(bits(means[:, None] * _GROWTHS) + changes))
        # Codes are even in the scale within each doubling, and so lie a little above its logarithm.
        scales = np.array([last.scale, round(SCALE_CODES * math.log2(means[growth]) - 0.25)])
        kept, changed = bits(scale_of(scales)[:, None] * _GROWTHS[growth])
        return int(scales[int(kept - changed > _CHANGE_BITS)]), growth


@kernel
def _sum_products(order: Pyramid, details: Array, live: Array, sums: Array) -> None:
    """For each group of tiers, the moments of a detail and of its two pairs of neighbours."""
    neighbours = order.neighbours
    for tier in range(TOP_TIER):
        count = total = a = b = aa = ab = bb = 0.0
        first = TOP_TIER - tier
        for pixel in range(np.uint64(order.starts[first]), np.uint64(order.starts[first + 1])):
            own, weight = details[pixel], live[pixel]
            p = (details[neighbours[0, pixel]] + details[neighbours[1, pixel]]) * weight
            q = (details[neighbours[2, pixel]] + details[neighbours[3, pixel]]) * weight
            count, total, a, b = count + weight, total + own * own, a + own * p, b + own * q
            aa, ab, bb = aa + p * p, ab + p * q, bb + q * q
        group = 0 if tier == 0 else 2 - (tier & 1)
        for column, value in enumerate((count, total, a, b, aa, ab, bb)):
            sums[group, column] += value
