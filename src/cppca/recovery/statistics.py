"""Each partition's count, mean and scatter: all that fitting needs, and they add up."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.validity import is_invalid
from cppca.recovery.algebra import whiten
from cppca.recovery.gaussian import Filter
from cppca.screening.aside import SetAside
from cppca.sensing.moments import NOTHING, Moments
from cppca.sensing.strips import UNSENSED, Projection, Strip, batches

# The fields that are of all pixels together, and so simply add.
_TOTALS = ("distortion", "varying", "fill", "beside", "coding_error", "n_patches")
# Tuned shares of the mean coverage. Under the first a direction needs a smooth first guess, and
# under the second it is as good as unseen.
_LEAST_COVERAGE, _SEEN = 0.04, 0.002
# Tuned: how many patches must see each direction, or a fit takes their differences for structure.
_LEAST_LOOKS = 8


@dataclass(frozen=True, eq=False)
class Statistics:
    """Moments of the values of `projection`, in float64."""

    projection: Projection
    #: (partitions,)
    counts: Array
    #: (partitions, measurements)
    means: Array
    #: (partitions, measurements, measurements): summed outer products about the means.
    scatter: Array
    #: (measurements,): summed squared quantisation error.
    distortion: Array
    #: (bands,): whether a band varied in any strip.
    varying: Array
    #: Pixels of undeclared fill, which no fit uses but an SNR counts.
    fill: Moments
    #: (3, bands): the count, sum and summed square of the values of constant and flagged bands.
    beside: Array | float = 0.0
    #: The summed squared error of coding as the encoder measured it, or NaN if it did not.
    coding_error: float = np.nan
    #: Connected areas of one partition. The pixels of one are alike, and tell little more than one.
    n_patches: float = 0.0

    @classmethod
    def of(cls, strip: Strip) -> "Statistics":
        n_partitions, n_bands, n_measurements = strip.projection.matrices.shape
        vectors, n_planes = np.ascontiguousarray(strip.vectors), strip.values.shape[2]
        counts = np.zeros(n_partitions)
        origins, sums = np.zeros((2, n_partitions, n_measurements))
        scatter = np.zeros((n_partitions, n_measurements, n_measurements))
        for partitions, pixels, distinct in batches(strip.assignment, n_planes):
            values = vectors.take(pixels, axis=0).astype(np.float64, copy=False)
            # Moments about a real pixel lose no digits to a large offset. That pixel is the
            # last, so its repeats in a short row count for nothing.
            if not counts[partitions].any():
                origins[partitions, :n_planes] = values[:, -1]
            values -= origins[partitions, None, :n_planes]
            counts[partitions] += distinct
            sums[partitions, :n_planes] += np.ones(values.shape[1]) @ values
            scatter[partitions, :n_planes, :n_planes] += values.mT @ values
        shifts = sums / np.maximum(counts, 1)[:, None]
        scatter -= sums[:, :, None] * shifts[:, None]
        distortion = np.zeros(n_measurements) if strip.distortion is None else strip.distortion
        varying = np.full(n_bands, counts.any())
        if counts.sum() > 1:
            varying[strip.aside.constant_bands] = False
        varying[strip.aside.flagged_bands] = False
        sensed, coded = strip.assignment != UNSENSED, strip.coding_errors
        fill = _fill_moments(strip.aside, n_bands)
        beside = _aside_band_sums(strip.aside, sensed.ravel(), n_bands)
        error = float(coded[sensed].sum()) if coded is not None else np.nan if sensed.any() else 0.0
        totals = distortion * counts.sum(), varying, fill, beside, error
        n_patches = count_patches(strip.assignment, strip.first_row)
        return cls(strip.projection, counts, origins + shifts, scatter, *totals, n_patches)

    @cached_property
    def n_pixels(self) -> int:
        return int(self.counts.sum())

    def __add__(self, other: "Statistics") -> "Statistics":
        """With more pixels of the same sensor; `pool` takes any."""
        if not other.n_pixels or not self.n_pixels:
            return replace(self if self.n_pixels else other, **_totals([self, other]))
        other = other.expressed_in(self.projection)
        counts = self.counts + other.counts
        share = (other.counts / np.maximum(counts, 1))[:, None]
        gap = other.means - self.means
        scatter = (gap * share * self.counts[:, None])[:, :, None] * gap[:, None]
        scatter += self.scatter
        scatter += other.scatter
        means = self.means + share * gap
        return Statistics(self.projection, counts, means, scatter, **_totals([self, other]))

    def unquantised(self) -> "Statistics":
        """The expected moments of the true values, with lost variance restored.

        Coarse quantisation takes variance from a plane, which is given back here. Fine
        quantisation adds white noise, which a model may as well take for part of the scene.
        """
        if not self.distortion.any():
            return self
        kept = np.einsum("jkk->k", self.scatter)
        taken = self.distortion * (self.distortion / np.maximum(self.distortion + kept, 1e-300))
        scatter = self.scatter.copy()
        diagonals = np.einsum("jkk->jk", scatter)
        diagonals += np.outer(self.counts / max(1, self.n_pixels), taken) * self.projection.used
        return replace(self, scatter=scatter, distortion=np.zeros_like(self.distortion))

    def occupied(self) -> "Statistics":
        """The statistics of the partitions that have pixels."""
        return self if self.counts.all() else self.select(np.flatnonzero(self.counts))

    def select(self, partitions: Array | slice) -> "Statistics":
        """The statistics of some partitions only. A slice copies nothing."""
        counts = self.counts[partitions]
        share = counts.sum() / max(1, self.n_pixels)
        return replace(
            self,
            projection=self.projection.select(partitions),
            counts=counts,
            means=self.means[partitions],
            scatter=self.scatter[partitions],
            distortion=self.distortion * share,
            coding_error=self.coding_error * share,
            n_patches=self.n_patches * share,
        )

    @cached_property
    def shares(self) -> list["Statistics"]:
        """The partitions in runs, for threads to work on."""
        return [replace(self.select(run), projection=part) for run, part in self.projection.shares]

    def gaps(self, mean: Array) -> Array:
        """How far each partition's mean lies from that of the spectrum `mean`."""
        return np.asarray(self.means - self.projection.values_of(mean))

    def scatter_about(self, mean: Array) -> Array:
        """Each partition's summed outer products about the spectrum `mean`."""
        gaps = self.gaps(mean)
        return np.asarray(self.scatter + (self.counts[:, None] * gaps)[:, :, None] * gaps[:, None])

    @cached_property
    def coverage(self) -> Array:
        """The mean over pixels of P Pᵀ: how much of each direction is measured."""
        n_bands = self.projection.matrices.shape[1]
        total = np.zeros((n_bands, n_bands))
        for share in self.shares:
            weights = np.sqrt(share.counts / max(1, self.n_pixels), dtype=np.float32)
            rows = (share.projection.single_rows * weights[:, None, None]).reshape(-1, n_bands)
            total += rows.T @ rows
        return total

    @cached_property
    def covered(self) -> bool:
        """Whether every direction is measured well enough to need no guess of what it holds."""
        return self._covers(_LEAST_COVERAGE)

    def _covers(self, share: float) -> bool:
        least = share * self.coverage.diagonal().mean()
        try:
            np.linalg.cholesky(self.coverage - least * np.eye(len(self.coverage)))
        except np.linalg.LinAlgError:
            return False
        return True

    @property
    def n_samples(self) -> float:
        """About how many independent spectra relate one matrix's view to another's."""
        _, n_bands, n_measurements = self.projection.matrices.shape
        n_partitions = int(np.count_nonzero(self.counts))
        one_view = n_partitions == 1 or n_measurements == n_bands
        return self.n_pixels if one_view else max(self.n_patches, n_partitions)

    @property
    def well_posed(self) -> bool:
        """Whether the measurements fix the covariance, with no help from a prior."""
        _, n_bands, n_measurements = self.projection.matrices.shape
        enough = self.n_samples * n_measurements >= _LEAST_LOOKS * n_bands
        return self.projection.invertible or (enough and (self.covered or self._covers(_SEEN)))

    def least_squares_mean(self) -> Array:
        """The spectrum whose projections lie nearest to the partitions' means."""
        matrices, mean = self.projection.matrices, self.projection.offset
        n_bands, weights = len(mean), self.counts[:, None] / max(1, self.n_pixels)

        def gradient(mean: Array) -> Array:
            return np.asarray((matrices @ (self.gaps(mean) * weights)[..., None]).sum(axis=0)[:, 0])

        if self.projection.invertible:
            return np.asarray(mean + gradient(mean))
        normal = self.coverage
        if not self.well_posed:
            # A roughness penalty, or chance would set the mean where it is hardly measured.
            steps = np.diff(np.eye(n_bands), axis=0)
            roughness = steps.T @ steps + 1e-4 * np.eye(n_bands)
            normal = normal + normal.diagonal().mean() * roughness
        whitener = whiten(normal + 1e-12 * np.eye(n_bands))
        for _ in range(3):  # Iterative refinement, for what rounding leaves of a large offset.
            mean = mean + whitener @ gradient(mean) @ whitener
        return mean

    def filtered(self, linear: Filter) -> Moments:
        """Of what a filter makes of these pixels."""
        means = np.vecdot(self.means[:, None], linear.gains.mT) + linear.offsets
        mean = self.counts @ means / max(1, self.n_pixels)
        between = (means - mean).T * self.counts @ (means - mean)
        within = np.tensordot(linear.gains, self.scatter @ linear.gains, axes=([0, 1], [0, 1]))
        return Moments(self.n_pixels, mean, within + between)

    def expressed_in(self, projection: Projection) -> "Statistics":
        """The same moments in another basis of the same subspaces."""
        own = self.projection
        if own.matches(projection):
            return self
        return self.mapped(own.turn_to(projection), projection.values_of(own.offset), projection)

    def mapped(self, matrices: Array, offsets: Array, projection: Projection) -> "Statistics":
        """Of values @ matrices + offsets in each partition, which are those of `projection`."""
        means = np.vecdot(self.means[:, None], matrices.mT) + offsets
        scatter = matrices.mT @ self.scatter @ matrices
        lost = (self.distortion @ matrices**2).mean(axis=0)
        return replace(self, projection=projection, means=means, scatter=scatter, distortion=lost)


def pool(parts: Iterable[Statistics]) -> Statistics:
    """The sum of statistics of any sensors. Different sensors give a union of partitions."""
    groups: list[Statistics] = []
    for part in parts:
        for place, group in enumerate(groups):
            empty = not (part.n_pixels and group.n_pixels)
            if empty or group.projection.spans_like(part.projection):
                groups[place] += part
                break
        else:
            groups.append(part)
    if len(groups) == 1:
        return groups[0]
    union = Projection.union([group.projection for group in groups])
    counts = np.concatenate([group.counts for group in groups])
    means = np.concatenate([group.gaps(union.offset) for group in groups])
    scatter = np.concatenate([group.scatter for group in groups])
    return Statistics(union, counts, means, scatter, **_totals(groups))


def _totals(parts: list[Statistics]) -> dict[str, Any]:
    return {name: reduce(operator.add, (getattr(p, name) for p in parts)) for name in _TOTALS}


def count_patches(own: Array, first_row: int) -> int:
    """In an assignment, by their top left corners. Any in its first row may go on from above."""
    corners = own != UNSENSED
    corners[:1] &= first_row == 0
    corners[1:] &= (own[1:] != own[:-1]) & (own[:-1] != UNSENSED)
    corners[:, 1:] &= (own[:, 1:] != own[:, :-1]) & (own[:, :-1] != UNSENSED)
    return int(np.count_nonzero(corners))


def _fill_moments(aside: SetAside, n_bands: int) -> Moments:
    """Of fill that may be scenery: it varies by band, or lies within the other samples' range.

    Invalid samples count as 0.
    """
    total = NOTHING
    for label, fill in enumerate(aside.fills, start=1):
        valid = ~is_invalid(fill)
        ordinary = aside.limits is not None and aside.limits[0] <= fill[0] <= aside.limits[1]
        if ordinary or np.unique(fill[valid]).size > 1:
            count = int(np.count_nonzero(aside.labels == label))
            total += Moments(count, np.where(valid, fill, 0).astype(float), np.zeros(n_bands))
    return total


def _aside_band_sums(aside: SetAside, sensed: Array, n_bands: int) -> Array:
    """(3, bands): the count, sum and summed square of the values of constant and flagged bands."""
    sums, count = np.zeros((3, n_bands)), np.count_nonzero(sensed)
    valid = ~is_invalid(aside.constants)
    constants = aside.constants[valid].astype(np.float64)
    sums[:, aside.constant_bands[valid]] = count * constants ** np.arange(3)[:, None]
    if aside.flagged_bands.size:
        values = aside.flagged[sensed].astype(np.float64)
        sums[:, aside.flagged_bands] = [(values**power).sum(axis=0) for power in range(3)]
    return sums
