"""Fitting each plane to what the decoder will know by then, by running the coder as it goes."""

from dataclasses import dataclass

import numpy as np

from cppca.arrays import Array
from cppca.encoding.taps import choose_taps
from cppca.stream.v2.bounded.parameters import (
    GROWTH_UNIT,
    MOST_GROWTH,
    SCALE_CODES,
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
from cppca.stream.v2.bounded.pyramid import TOP_LEVEL, Pyramid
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
# Errors with less variance than this, in squared steps, cost little more than none.
_FLOOR = 0.0125
_GROWTHS = (1 + np.arange(MOST_GROWTH + 1)[:, None] / GROWTH_UNIT) ** np.arange(TOP_LEVEL)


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
        grain = 2 / min(n_paying, 8 * self._count)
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

        details = np.empty_like(codes)
        blend(model, plane, work.beliefs, details)
        details = (codes - np.float32(centre) - details) * live
        spatial, errors = self._fit_spatial(details, live, floor)
        scale, growth = self._fit_scale(np.abs(np.rint(errors / np.float32(step))), live)
        settings = step, centre, scale_of(np.array(scale)), 1 + growth / GROWTH_UNIT
        model.planes[plane] = *settings, *spatial / SPATIAL_UNIT
        self._encoder.counts[:] = 0
        run_planes(model, range(plane, plane + 1), self._order, work, self._encoder)
        self._remember(plane)
        self._last = PlaneFit(
            centre, exponent, scale, growth, spatial, sources, integers, exponents
        )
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

    def _fit_spatial(self, details: Array, live: Array, floor: float) -> tuple[Array, Array]:
        """The weights of the neighbours' details, and the errors that they leave."""
        around = details.take(self._order.neighbours)
        rows = np.stack([details, (around[0] + around[1]) * live, (around[2] + around[3]) * live])
        starts = self._order.starts.tolist()
        runs = [slice(*starts[TOP_LEVEL - level :][:2]) for level in range(TOP_LEVEL)]
        products = np.array([np.einsum("in,jn", rows[:, run], rows[:, run]) for run in runs], float)
        spatial, errors = self._last.spatial.copy(), details.copy()
        for levels, columns in _SPATIAL_GROUPS:
            (total, a, b), (_, aa, ab), (_, _, bb) = products[levels].sum(axis=0).tolist()
            count = sum(run.stop - run.start for run in runs[levels])
            if columns[0] == columns[1]:
                best = [(a + b) / (aa + 2 * ab + bb + floor)] * 2
            else:
                ridge = 1e-3 * (aa + bb) + floor
                determinant = (aa + ridge) * (bb + ridge) - ab * ab
                best = [a * (bb + ridge) - b * ab, b * (aa + ridge) - a * ab]
                best = [weight / determinant for weight in best]
            half = SPATIAL_UNIT // 2
            options = [
                spatial[columns].tolist(),
                [min(max(round(w * SPATIAL_UNIT), -half), half) for w in best],
            ]
            kept, changed = (
                max(total - 2 * (p * a + q * b) + p * p * aa + 2 * p * q * ab + q * q * bb, 0)
                + floor * (count + 1)
                for p, q in np.divide(options, SPATIAL_UNIT).tolist()
            )
            if count * self._repeats * np.log2(kept / changed) / 2 > _CHANGE_BITS * len(
                set(columns)
            ):
                spatial[columns] = options[1]
            weights = (spatial[columns] / SPATIAL_UNIT).astype(np.float32)
            for run in runs[levels]:
                errors[run] -= weights @ rows[1:, run]
        return spatial, errors

    def _fit_scale(self, magnitudes: Array, live: Array) -> tuple[int, int]:
        """The codes of the mean magnitude at the finest level, and of its growth."""
        starts = self._order.starts
        sums, counts = (
            np.add.reduceat(np.append(values, 0), starts[1:-1])[::-1] * (np.diff(starts)[:0:-1] > 0)
            for values in (magnitudes, live)
        )
        last = self._last
        if not counts.any():
            return last.scale, last.growth

        def bits(means: Array) -> Array:
            each = counts * np.log2(1 + means) + sums * np.log2(1 + 1 / means)
            total: Array = each.sum(axis=-1) * self._repeats
            return total

        means = np.maximum(sums.sum() / (_GROWTHS @ counts), 2.0**-10)
        changes = _CHANGE_BITS * (np.arange(len(means)) != last.growth)
        growth = int(np.argmin(bits(means[:, None] * _GROWTHS) + changes))
        scales = np.array([last.scale, round(SCALE_CODES * np.log2(means[growth]) - 0.3)])
        kept, changed = bits(scale_of(scales)[:, None] * _GROWTHS[growth])
        return int(scales[int(kept - changed > _CHANGE_BITS)]), growth


# The levels that share weights, and the columns that hold those of their two pairs of neighbours.
_SPATIAL_GROUPS = ((slice(0, 1), [0, 1]), (slice(1, None, 2), [2, 2]), (slice(2, None, 2), [3, 4]))
