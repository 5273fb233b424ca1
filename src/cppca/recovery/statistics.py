"""Each partition's count, mean and scatter: all that fitting needs, and they add up."""

from dataclasses import dataclass, replace

import numpy as np

from cppca.arrays import Array
from cppca.sensing.moments import Moments
from cppca.sensing.partitions import batches
from cppca.sensing.strips import Projection, Strip


@dataclass(frozen=True, eq=False)
class Statistics:
    """Moments of the values of `projection`, in float64."""

    projection: Projection
    #: (partitions,)
    counts: Array
    #: (partitions, planes). As in a strip, planes past the last are zero.
    means: Array
    #: (partitions, planes, planes): summed outer products about the means.
    scatter: Array
    #: (measurements,): summed squared quantisation error.
    distortion: Array
    #: (bands,): whether a band varied in any strip.
    varying: Array
    #: Pixels of undeclared fill, which no fit uses but an SNR counts.
    fill: Moments

    @classmethod
    def of(cls, strip: Strip) -> "Statistics":
        n_partitions, n_bands, n_measurements = strip.projection.matrices.shape
        vectors = strip.vectors
        n_planes = vectors.shape[1]
        counts = np.zeros(n_partitions)
        origins, sums = np.zeros((2, n_partitions, n_planes))
        scatter = np.zeros((n_partitions, n_planes, n_planes))
        for partitions, pixels, distinct in batches(strip.assignment, n_planes):
            values = vectors.take(pixels, axis=0).astype(np.float64, copy=False)
            # Moments about a real pixel lose no digits to a large offset. That pixel is the
            # last, so its repeats in a short row count for nothing.
            if not counts[partitions].any():
                origins[partitions] = values[:, -1]
            values -= origins[partitions, None]
            counts[partitions] += distinct
            sums[partitions] += np.ones(values.shape[1]) @ values
            scatter[partitions] += values.mT @ values
        shifts = sums / np.maximum(counts, 1)[:, None]
        scatter -= sums[:, :, None] * shifts[:, None]
        distortion = np.zeros(n_measurements) if strip.distortion is None else strip.distortion
        varying = np.full(n_bands, counts.any())
        if counts.sum() > 1:
            varying[strip.aside.constant_bands] = False
        varying[strip.aside.flagged_bands] = False
        total = distortion * counts.sum()
        fill = strip.aside.scenery(n_bands)
        return cls(strip.projection, counts, origins + shifts, scatter, total, varying, fill)

    @property
    def n_pixels(self) -> int:
        return int(self.counts.sum())

    def __add__(self, other: "Statistics") -> "Statistics":
        fill = self.fill + other.fill
        if not other.n_pixels or not self.n_pixels:
            return replace(self if self.n_pixels else other, fill=fill)
        other = other.expressed_in(self.projection)
        n_planes = max(self.means.shape[1], other.means.shape[1])
        first, second = self._padded(n_planes), other._padded(n_planes)
        counts = first.counts + second.counts
        share = (second.counts / np.maximum(counts, 1))[:, None]
        gap = second.means - first.means
        scatter = (gap * share * first.counts[:, None])[:, :, None] * gap[:, None]
        scatter += first.scatter
        scatter += second.scatter
        distortion, varying = self.distortion + other.distortion, self.varying | other.varying
        means = first.means + share * gap
        return Statistics(self.projection, counts, means, scatter, distortion, varying, fill)

    def unquantised(self) -> "Statistics":
        """The expected moments of the true values: every plane, with lost variance restored.

        Coarse quantisation takes variance from a plane, which is given back here. Fine
        quantisation adds white noise, which a model may as well take for part of the scene.
        """
        full = self._padded(len(self.distortion))
        if not self.distortion.any():
            return full
        kept = np.einsum("jkk->k", full.scatter)
        taken = self.distortion * (self.distortion / np.maximum(self.distortion + kept, 1e-300))
        shares = self.counts / max(1, self.n_pixels)
        scatter = full.scatter + shares[:, None, None] * np.diag(taken)
        return replace(full, scatter=scatter, distortion=np.zeros_like(self.distortion))

    def occupied(self) -> "Statistics":
        """The statistics of the partitions that have pixels."""
        return self if self.counts.all() else self.select(np.flatnonzero(self.counts))

    def select(self, partitions: Array | slice) -> "Statistics":
        """The statistics of some partitions only. A slice copies nothing."""
        whole = self.projection
        noise = None if whole.noise is None else whole.noise[partitions]
        projection = replace(whole, matrices=whole.matrices[partitions], noise=noise)
        counts = self.counts[partitions]
        distortion = self.distortion * counts.sum() / max(1, self.n_pixels)
        means, scatter = self.means[partitions], self.scatter[partitions]
        return Statistics(projection, counts, means, scatter, distortion, self.varying, self.fill)

    def gaps(self, mean: Array) -> Array:
        """How far each partition's mean lies from that of the spectrum `mean`."""
        projection = self.projection
        gaps: Array = (projection.offset - mean) @ projection.matrices
        gaps[:, : self.means.shape[1]] += self.means
        return gaps

    def scatter_about(self, mean: Array) -> Array:
        """Each partition's summed outer products about the spectrum `mean`."""
        gaps = self.gaps(mean)
        scatter: Array = self.scatter + (self.counts[:, None] * gaps)[:, :, None] * gaps[:, None]
        return scatter

    def least_squares_mean(self) -> Array:
        """The spectrum whose projections lie nearest to the partitions' means."""
        matrices = self.projection.matrices
        weights = np.sqrt(self.counts / max(1, self.n_pixels))[:, None]
        rows = (matrices.mT * weights[..., None]).reshape(-1, matrices.shape[1])
        # Directions that no partition measures stay level with the rest of the spectrum.
        n_bands = rows.shape[1]
        normal = rows.T @ rows + 1e-9 * (np.eye(n_bands) - (1 - 1e-6) / n_bands)
        mean = self.projection.offset
        for _ in range(2):  # The second round removes what the ridge took from a large offset.
            mean = mean + np.linalg.solve(normal, (self.gaps(mean) * weights).ravel() @ rows)
        return mean

    def _padded(self, n_planes: int) -> "Statistics":
        extra = (0, n_planes - self.means.shape[1])
        if not extra[1]:
            return self
        means = np.pad(self.means, ((0, 0), extra))
        return replace(self, means=means, scatter=np.pad(self.scatter, ((0, 0), extra, extra)))

    def expressed_in(self, projection: Projection) -> "Statistics":
        """The same moments in another basis of the same subspaces."""
        own = self.projection
        if own.matches(projection):
            return self
        rotations = own.turn_to(projection)
        leading = rotations[:, : self.means.shape[1]]
        offsets = (own.offset - projection.offset) @ projection.matrices
        means = np.vecdot(self.means[:, None], leading.mT) + offsets
        scatter = leading.mT @ self.scatter @ leading
        distortion = (self.distortion @ rotations**2).mean(axis=0)
        return Statistics(
            projection, self.counts, means, scatter, distortion, self.varying, self.fill
        )
